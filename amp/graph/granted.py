"""All that the analysis of a graph takes for granted about its inputs."""

from __future__ import annotations

from amp.graph.assumptions import Assumed, Assumption
from amp.graph.masks.flags import flag_inputs
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View


def assumptions(view: View) -> tuple[Assumption, ...]:
    """To withdraw one, put it among the model's `refuted`, and take a new view."""
    return (*symbolic(view).assumed, *(Assumption(Assumed.FLAGS, (name,)) for name in flag_inputs(view)))

"""The pass that makes weights plain weights, where a model lists them as inputs too."""

from __future__ import annotations

from dataclasses import replace

from amp.model.formats import FLOAT
from amp.model.model import Model
from amp.prepare.prepared import PassOptions, Prepared


def freeze_initializers(prepared: Prepared, options: PassOptions) -> Prepared:
    view = prepared.view
    if options.preparing.freeze_initializers:
        return prepared.after(without_weights_as_inputs(view.model), replace(prepared.record, freeze_initializers=True))
    defaults = [name for name in view.defaults if view.elem(name) == FLOAT]
    if not defaults:
        return prepared
    note = f"weights that are also inputs, such as {defaults[0]!r}, keep the input's type ({len(defaults)} of them)"
    return prepared.noting(note + options.hint("--freeze-initializers makes them plain 16-bit weights"))


def without_weights_as_inputs(model: Model) -> Model:
    model = model.copy()
    graph = model.proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    graph.ClearField("input")
    graph.input.extend(inputs)
    return model

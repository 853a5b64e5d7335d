"""The original's results on the probes, and holding another graph against them."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np

from amp.choices import Padding
from amp.errors import one_line
from amp.graph.assumptions import Assumed, Assumption
from amp.graph.roles import roles_of
from amp.graph.view import View
from amp.model.formats import FLOAT_TYPES, Array
from amp.policy.targets import Arithmetic
from amp.runtime.runner import Runner, emulated, open_runner
from amp.runtime.sessions import RunError
from amp.samples.padding import cache_length
from amp.samples.probes import Prober
from amp.samples.spool import Spool, Values
from amp.verification.masks import far_values
from amp.verification.reference import Reference
from amp.verification.scales import MANY

_log = logging.getLogger(__name__)

_TOLERANCE = 0.005  # fp32 itself differs by 1e-6, but a mask of -1e4 leaves a score only three decimals
_NOT_EMPTY = Assumption(Assumed.NOT_EMPTY)


class Probes:
    def __init__(
        self,
        reference: Reference,
        assumptions: Collection[Assumption],
        padding: Padding,
        limits: Mapping[str, float] | None = None,
    ) -> None:
        """With `limits`, the graphs round: only these outputs are compared, each row of the batch as a whole."""
        self._limits = limits
        self._view, self._roles = reference.view, roles_of(reference.view)
        self.labels: list[str] = []
        self.ignored: set[int] = set()
        self._feeds, self._expected = Spool(), Spool()
        if not _can_vary(self._view):
            return
        with open_runner(emulated(self._view, Arithmetic()), reference.harness.cpu) as runner:

            def offer(label: str, feeds: Values) -> bool:
                reference.harness.progress("probing the original", len(self.labels), None)
                try:
                    outputs = runner.run(feeds)
                except RunError:
                    _log.debug("the original refuses %s", label)
                    return False
                _log.debug("the original takes %s", label)
                self.labels.append(label)
                self._feeds.append(feeds)
                self._expected.append(outputs)
                return True

            Prober(self._view, assumptions, padding, offer).derive(reference.samples)

    def first_fault(self, runner: Runner, assumes: Collection[Assumption]) -> tuple[int, str] | None:
        """Among the probes that keep to these assumptions and are not empty: one that goes wrong, and how."""
        for index in range(len(self.labels)):
            feeds = self._feeds[index]
            is_fair = all(assumption.holds(feeds) for assumption in (*assumes, _NOT_EMPTY))
            if index not in self.ignored and is_fair and (fault := self._fault(runner, index, assumes)):
                return index, fault
        return None

    def concessions(self, runner: Runner, assumes: Collection[Assumption]) -> frozenset[Assumption]:
        """What the result must assume besides. An empty input is too rare to give up a fusion for."""
        fails = _NOT_EMPTY not in assumes and any(self._fault(runner, index, assumes) for index in self._empty)
        return frozenset([_NOT_EMPTY] if fails else [])

    @cached_property
    def _empty(self) -> list[int]:
        return [index for index in range(len(self.labels)) if not _NOT_EMPTY.holds(self._feeds[index])]

    def _fault(self, runner: Runner, index: int, assumes: Collection[Assumption]) -> str:
        feeds, label = self._feeds[index], self.labels[index]
        try:
            actual = runner.run(feeds)
        except RunError as error:
            return f"the model does not run on {label} ({one_line(error)})"
        has_loose_rows = any(assumption.kind is Assumed.MASKED_ROWS for assumption in assumes)
        for name, expected in self._expected[index].items():
            if not isinstance(expected, np.ndarray) or (self._limits is not None and name not in self._limits):
                continue
            counts = self._real_tokens(name, expected.shape, feeds) if has_loose_rows else True
            limit = self._limits[name] if self._limits else None
            if np.shape(actual[name]) != expected.shape or _differs(expected, actual[name], counts, limit):
                return f"{name!r} differs from the original's on {label}"
        return ""

    def _real_tokens(self, output: str, shape: tuple[int, ...], feeds: Values) -> Array:
        """True for each element that is not a padded position's own. An output shows its positions by their number."""
        real = np.ones(shape, bool)
        declared = self._view.shapes.get(output, ())
        inner = range(1, len(shape))
        axes = [axis for axis in inner if len(declared) != len(shape) or declared[axis] is None]
        for name in self._roles.padding_masks:
            kept = feeds[name] != 0
            if kept.all() or shape[:1] != kept.shape[:1]:
                continue
            lengths = (kept.shape[1], kept.shape[1] - cache_length(self._roles, feeds))
            own = next((axis for axis in axes or inner[:-1] if shape[axis] in lengths), None)
            if own is not None:
                tail = kept[:, kept.shape[1] - shape[own] :]
                real &= np.expand_dims(tail, [axis for axis in inner if axis != own])
            elif not axes:  # one result for the whole sequence; otherwise the positions are another sequence's
                real &= np.expand_dims(kept.any(axis=1), list(inner))
        return real


def _can_vary(view: View) -> bool:
    """Other values in a float input of a fixed shape would show nothing that the samples do not."""
    inputs = [value.name for value in view.root.graph.input if value.name not in view.defaults]
    return any(None in view.shapes.get(name, ()) or view.elem(name) not in FLOAT_TYPES for name in inputs)


def _differs(expected: Array, actual: Array, counts: Array | bool, limit_of_rows: float | None) -> bool:
    """Whether some vector along the last axis is off, against its own size or, if that is larger, the median size."""
    if expected.dtype.kind != "f":
        return bool(np.any((expected != actual) & counts))
    counts = np.isfinite(expected) & counts  # where the original has no number, it sets no standard
    if limit_of_rows is not None and expected.size and (far := far_values(expected)) is not None:
        counts &= ~far
    if not np.any(counts):
        return False
    with np.errstate(all="ignore"):
        wanted = np.atleast_1d(np.where(counts, expected, 0)).astype(np.float64)
        change = np.where(counts, actual, 0) - wanted
        if limit_of_rows is not None:
            rows = len(wanted) if wanted[0].size >= MANY else 1
            wanted, change = wanted.reshape(rows, -1), change.reshape(rows, -1)
        errors = np.linalg.norm(change, axis=-1)
        sizes = np.linalg.norm(wanted, axis=-1)
        usual = np.median(sizes[sizes > 0]) if np.any(sizes) else 1.0
        return not np.all(errors <= (limit_of_rows or _TOLERANCE) * np.maximum(sizes, usual))

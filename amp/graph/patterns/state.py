"""Finding a model's state: the outputs that its caller feeds back to its inputs at the next step."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from amp.errors import InputError, unknown
from amp.graph.ops import MOVES, RECURRENT
from amp.graph.view import Step, View
from amp.model.formats import FLOAT_TYPES

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_BEFORE = frozenset({"in", "input", "init", "initial", "prev", "previous", "old", "past"})
_AFTER = frozenset({"out", "output", "n", "new", "next", "final", "updated", "present"})
_STATES = frozenset({"h", "c", "s", "state", "states", "hidden", "cell", "cache", "caches", "memory"})
_SHORT_FORMS = {"h0": "h", "c0": "c", "h_0": "h", "c_0": "c", "hx": "h", "cx": "c", "hn": "h_n", "cn": "c_n"}
_SQUASHES = RECURRENT | {"Tanh", "Sigmoid"}
# The position of each initial state among a recurrent op's inputs, and of its last value among the outputs.
_RECURRENT_PORTS = {5: 1, 6: 2}


class Pair(NamedTuple):
    input: str
    output: str


def find_pairs(view: View, named: Iterable[tuple[str, str]] = ()) -> tuple[Pair, ...]:
    """The pairs that `--state` names, then those that the model's names or recurrent ops give away."""
    inputs = [value.name for value in view.root.graph.input]
    outputs = [value.name for value in view.root.graph.output]
    pairs: list[Pair] = []

    def is_free(pair: Pair) -> bool:
        return all(pair.input != known.input and pair.output != known.output for known in pairs)

    for pair in map(Pair._make, dict(named).items()):
        if pair.input not in inputs:
            raise unknown("input", pair.input, inputs, where="--state")
        if pair.output not in outputs:
            raise unknown("output", pair.output, outputs, where="--state")
        if not _fits(view, pair):
            raise InputError(f"--state: {pair.output!r} has not the type and shape that {pair.input!r} takes")
        pairs.append(pair)
    for pair in (*pairs_by_name(inputs, outputs), *_by_recurrent_ops(view, inputs, outputs)):
        if is_free(pair) and _fits(view, pair):
            pairs.append(pair)
    return tuple(pairs)


def hidden_states(view: View, pairs: Sequence[Pair], *, is_cache: bool) -> set[str]:
    """The state outputs of which only the effect on the other outputs matters.

    Those are a cache that is read again, and a state that is read only through a squash, as an LSTM's cell is.
    """
    results = {value.name for value in view.root.graph.output} - {pair.output for pair in pairs}
    hidden = set()
    for pair in pairs:
        unsquashed = view.downstream([pair.input], lambda step: step.node.op not in _SQUASHES)
        is_read = not results.isdisjoint(view.downstream([pair.input]))
        if is_read and (is_cache or results.isdisjoint(unsquashed)):
            hidden.add(pair.output)
    return hidden


def _fits(view: View, pair: Pair) -> bool:
    taken, given = view.types.get(pair.input), view.types.get(pair.output)
    if taken and given:
        same_elements = taken.elem == given.elem or {taken.elem, given.elem} <= FLOAT_TYPES
        if not same_elements or taken.container != given.container:
            return False
    if pair.input not in view.shapes or pair.output not in view.shapes:
        return True
    before, after = view.shapes[pair.input], view.shapes[pair.output]
    axes = zip(before, after, strict=False)
    return len(before) == len(after) and all(None in sizes or sizes[0] == sizes[1] for sizes in axes)


def pairs_by_name(inputs: list[str], outputs: list[str]) -> Iterator[Pair]:
    """Such as past_key_values.0.key and present.0.key, h0 and hn, or state and stateN."""
    by_stem = {_stem(name, _AFTER): name for name in outputs if _AFTER.intersection(_words(name))}
    for name in inputs:
        stem, words = _stem(name, _BEFORE), _words(name)
        if stem not in by_stem:
            continue
        is_cache = "past" in words and "present" in _words(by_stem[stem])
        # A transformer's block has "hidden states" too, and a model with one input has nothing to remember.
        is_state = not _STATES.isdisjoint(words) and stem != ("hidden", "states") and len(inputs) > 1
        if is_cache or is_state:
            yield Pair(name, by_stem[stem])


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(_SHORT_FORMS.get(name, name).replace("_key_values", ""))]


def _stem(name: str, markers: frozenset[str]) -> tuple[str, ...]:
    return tuple(word for word in _words(name) if word not in markers)


def _by_recurrent_ops(view: View, inputs: list[str], outputs: list[str]) -> Iterator[Pair]:
    def copies(step: Step) -> bool:
        return (step.node.op in MOVES or step.node.op == "Cast") and view.elem(step.source) in FLOAT_TYPES

    for node in view.nodes:
        for port, result in _RECURRENT_PORTS.items() if node.op in RECURRENT else ():
            starts = view.upstream(filter(None, node.inputs[port : port + 1]), copies).intersection(inputs)
            ends = view.downstream(filter(None, node.outputs[result : result + 1]), copies).intersection(outputs)
            if len(starts) == len(ends) == 1:
                yield Pair(starts.pop(), ends.pop())

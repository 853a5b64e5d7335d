"""Finding a model's state: the outputs that its caller feeds back to its inputs at the next step."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations, product
from typing import NamedTuple

from amp.errors import InputError, unknown
from amp.graph.nodes import Node
from amp.graph.ops import ATTENTIONS, MOVES, RECURRENT
from amp.graph.patterns.steps import made_by, scalar
from amp.graph.view import Step, View
from amp.model.builder import attribute
from amp.model.formats import FLOAT_TYPES

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_BEFORE = frozenset({"in", "input", "init", "initial", "prev", "previous", "old", "past"})
_AFTER = frozenset({"out", "output", "n", "new", "next", "final", "updated", "present"})
_STATES = frozenset({"h", "c", "s", "state", "states", "hidden", "cell", "cache", "caches", "memory"})
_SHORT_FORMS = {"h0": "h", "c0": "c", "h_0": "h", "c_0": "c", "hx": "h", "cx": "c", "hn": "h_n", "cn": "c_n"}
_SQUASHES = RECURRENT | {"Tanh", "Sigmoid"}
# The position of each state among an op's inputs, and of its next value among the outputs.
_PORTS = {
    **{op: {5: 1, 6: 2} for op in RECURRENT},
    "Attention": {4: 1, 5: 2},
    "com.microsoft.Attention": {4: 1},
    "com.microsoft.MultiHeadAttention": {6: 1, 7: 2},
    "com.microsoft.GroupQueryAttention": {3: 1, 4: 2},
    "ScatterND": {0: 0},
    "TensorScatter": {0: 0},
    "Concat": {0: 0},
}


class Pair(NamedTuple):
    input: str
    output: str


def find_pairs(view: View, named: Iterable[tuple[str, str]] = ()) -> tuple[Pair, ...]:
    """The pairs that `--state` names, then those that amp infers."""
    inputs = [value.name for value in view.root.graph.input]
    outputs = [value.name for value in view.root.graph.output]
    pairs: list[Pair] = []
    for pair in map(Pair._make, dict(named).items()):
        if pair.input not in inputs:
            raise unknown("input", pair.input, inputs, where="--state")
        if pair.output not in outputs:
            raise unknown("output", pair.output, outputs, where="--state")
        if not _fits(view, pair):
            raise InputError(f"--state: {pair.output!r} has not the type and shape that {pair.input!r} takes")
        pairs.append(pair)
    for pair in view.once(_inferred):
        if all(pair.input != known.input and pair.output != known.output for known in pairs):
            pairs.append(pair)
    return tuple(sorted(pairs, key=lambda pair: inputs.index(pair.input)))


def cache_axis(view: View, pair: Pair) -> int | None:
    """The axis along which the state grows with each step; None if it keeps its size."""
    shape = view.shapes.get(pair.input, ())
    dynamic = [axis for axis, size in enumerate(shape) if size is None]
    copies = _copies(view, [pair.input], forwards=True)
    for node in (node for name in (pair.input, *sorted(copies)) for node in view.readers.get(name, [])):
        if dynamic and (node.op == "Concat" or node.op in ATTENTIONS) and _ends_in(view, node, pair.output):
            joined = attribute(node.proto, "axis", -2) % len(shape)
            return joined if pair.input in node.inputs and joined in dynamic else dynamic[-1]
    return None


def hidden_states(view: View, pairs: Sequence[Pair], *, is_cache: bool) -> set[str]:
    """The state outputs of which only the effect on the other outputs matters.

    Those are a cache that is read again, and a state that is read only through a squash, as an LSTM's cell is.
    """
    results = {value.name for value in view.root.graph.output} - {pair.output for pair in pairs}
    unsquashed = set() if is_cache else view.upstream(results, lambda step: step.node.op not in _SQUASHES)
    hidden = view.upstream(results) - unsquashed
    return {pair.output for pair in pairs if pair.input in hidden}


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


def _inferred(view: View) -> list[Pair]:
    """A model with one input has nothing to remember. A name settles what the graph leaves open, such as a sum."""
    inputs = [value.name for value in view.root.graph.input]
    outputs = [value.name for value in view.root.graph.output]
    given = _copies(view, inputs, forwards=True) if len(inputs) > 1 else set()
    found: dict[Pair, Node] = {}
    for node in view.nodes if given else ():
        for old, new in _updates(view, node):
            if old in given:
                starts = _copies(view, [old], forwards=False).intersection(inputs)
                ends = _copies(view, [new], forwards=True).intersection(outputs)
                fitting = [pair for pair in map(Pair._make, product(starts, ends)) if _fits(view, pair)]
                found |= {fitting[0]: node} if len(fitting) == 1 else {}
    read = view.upstream(set(outputs) - {pair.output for pair in found}) if found else set()
    shown = [pair for pair, node in found.items() if node.op in RECURRENT or pair.input in read]
    return [*shown, *(pair for pair in pairs_by_name(inputs, outputs) if _fits(view, pair))]


def _updates(view: View, node: Node) -> Iterator[tuple[str, str]]:
    """Each value that the node extends, overwrites in part or lets decay, with the result."""
    for port, result in _PORTS.get(node.op, {}).items():
        yield from zip(node.inputs[port : port + 1], node.outputs[result : result + 1], strict=False)
    for term in node.inputs if node.op == "Add" else ():
        factors = decay.inputs if (decay := made_by(view, term, "Mul")) else ()
        for old, factor in permutations(factors, 2):
            gate = rest.inputs[1] if (rest := made_by(view, factor, "Sub")) else factor
            if 0 < (scalar(view, factor) or 0) < 1 or made_by(view, gate, "Sigmoid"):
                yield old, node.outputs[0]


def _ends_in(view: View, node: Node, output: str) -> bool:
    return output in _copies(view, filter(None, node.outputs), forwards=True)


def _copies(view: View, names: Iterable[str], *, forwards: bool) -> set[str]:
    def copies(step: Step) -> bool:
        moves = step.node.op in MOVES or step.node.op in ("Cast", "ScatterND")
        return moves and view.elem(step.source) in FLOAT_TYPES

    return (view.downstream if forwards else view.upstream)(names, copies)

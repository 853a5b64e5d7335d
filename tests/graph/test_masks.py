"""What the mask logic says of an element is held against onnxruntime, element by element."""

import os

import numpy as np
from grown_graphs import Grower, runs, with_sizes

from amp.graph.masks.cases import NotNegative
from amp.graph.masks.elements import Elements, position
from amp.graph.shapes.symbolic import symbolic

GRAPHS = int(os.environ.get("AMP_RANDOM_GRAPHS", 60))
LOWEST = float(np.finfo(np.float32).min)
PLACES = "pqrst"


def length(g, name=None, axis=1):
    return g.add("Gather", g.add("Shape", name or g.pick("x", "x", "past", "mask")), axis)


def keys(g):
    return g.pick(lambda: length(g), lambda: g.add("Add", length(g, "past"), length(g, "x")))()


def vector(g, *sizes):
    return g.add("Concat", *(g.add("Unsqueeze", size, [0]) for size in sizes), axis=0)


def banded(g):
    start = g.pick(0, length(g, "past"))
    rows = g.add("Unsqueeze", g.add("Range", start, g.add("Add", start, length(g)), 1), [1])
    rows = g.add(g.pick("Add", "Sub", "Mul"), rows, g.pick(0, 1, 2))
    return g.add(g.pick("Less", "LessOrEqual", "Greater", "GreaterOrEqual"), g.add("Range", 0, keys(g), 1), rows)


def triangle(g):
    filled = g.add("Expand", g.pick(1.0, LOWEST), vector(g, length(g), keys(g)))
    return g.add("Trilu", filled, g.pick(0, 1, -1, length(g, "past")), upper=g.pick(0, 1))


def stored(g):
    table = np.where(np.tri(12, dtype=bool), 0.0, LOWEST)
    first = g.pick(0, length(g, "past"))
    return g.add("Slice", table, vector(g, first, 0), vector(g, g.add("Add", first, length(g)), keys(g)))


def looked_up(g):
    rows = g.add("Unsqueeze", g.add("Range", 0, length(g, "x", 0), 1), [1])
    columns, flags = g.add("Range", 0, keys(g), 1), g.add("Cast", "mask", to=9)
    if g.pick(True, False):
        offsets = g.add("Add", g.add("Mul", rows, length(g, g.pick("mask", "mask", "x"))), columns)
        return g.add("Gather", g.add("Reshape", flags, [-1]), offsets)
    shape = g.add("Shape", g.add("Add", rows, columns))
    parts = [g.add("Unsqueeze", g.add("Expand", part, shape), [-1]) for part in (rows, columns)]
    return g.add("GatherND", flags, g.add("Concat", *parts, axis=-1))


def overwritten(g):
    """`target[:, :n] = update`, as PyTorch exports it."""
    update = g.value("f", [2])
    target = g.add("Expand", g.pick(0.0, LOWEST), vector(g, length(g, update, 0), g.pick(length(g, update), keys(g))))
    rows = g.add("Unsqueeze", g.add("Range", 0, length(g, update, 0), 1), [1])
    columns = g.add("Range", 0, length(g, update), 1)
    columns = g.pick(columns, columns, g.add("Sub", g.add("Sub", length(g, update), 1), columns))
    parts = [g.add("Unsqueeze", g.add("Expand", part, g.add("Shape", update)), [-1]) for part in (rows, columns)]
    return g.add("ScatterND", target, g.add("Concat", *parts, axis=-1), update)


def mask(g):
    return g.value("f", [2, 3])


STEPS = [
    banded,
    triangle,
    stored,
    looked_up,
    overwritten,
    lambda g: g.add("Cast", g.add("Unsqueeze", "mask", [g.pick(1, 2)]), to=9),
    lambda g: g.add("Mul", g.add("Sub", 1.0, g.add("Cast", "mask", to=1)), g.pick(-1e4, LOWEST)),
    lambda g: g.add("Equal", g.pick("mask", "positions"), g.pick(0, 1, 1, 2)),
    lambda g: g.add("Cast", g.add("Max", g.add("Sub", g.add("Unsqueeze", "positions", [2]), "positions"), 1), to=1),
    lambda g: g.add(g.pick("And", "Or"), g.value("b"), g.value("b")),
    lambda g: g.add("Not", g.value("b")),
    lambda g: g.add("Where", g.value("b"), g.pick(0.0, mask(g)), g.pick(LOWEST, -1e9, mask(g))),
    lambda g: g.add(g.pick("Add", "Min", "Max"), mask(g), mask(g)),
    lambda g: g.add("Transpose", g.value("bf", [2, 3])),
    lambda g: g.add("Expand", g.value("bf"), vector(g, length(g, "x", 0), length(g), keys(g))),
    lambda g: g.add("Slice", g.value("bf"), [g.pick(0, 1)], vector(g, keys(g)), [g.pick(-1, -2)]),
]


def level_of(fact, known, values):
    if isinstance(fact, NotNegative):
        return int(known.resolved(fact.amount) >= 0)
    array = values[fact.tensor]
    index = [0 if size == 1 else known.resolved(place) for place, size in zip(fact.index, array.shape, strict=True)]
    return fact.levels.index(array[tuple(index)])


def test_a_table_of_cases_gives_every_element():
    by_position = by_input = 0
    for seed in range(GRAPHS):
        random = np.random.default_rng(seed)

        def sample(batch, new, past, masked, random=random):
            return {
                "x": random.random((batch, new), np.float32),
                "past": random.random((batch, past), np.float32),
                "mask": random.integers(2, size=(batch, masked)),
                "positions": random.integers(9, size=(batch, new)),
            }

        model = Grower(seed, sample(3, 3, 0, 3) | {"past": np.zeros((3, 0), np.float32)}).grow(STEPS, 8)
        sizes = [(2, 2, 0, 2), (3, 3, 0, 3), (1, 1, 2, 3), (2, 2, 1, 3), (1, 1, 3, 1), (2, 2, 1, 2), (1, 3, 0, 1)]
        view, found = runs(model, [sample(*lengths) for lengths in sizes])
        elements = Elements(view)
        for values in found:
            for name in view.producer:
                array, names = values[name], PLACES[: values[name].ndim]
                cases = elements.cases(name, tuple(map(position, names))) if array.dtype.kind in "bf" else None
                if cases is None:
                    continue
                assert np.isin(array, np.float32(cases.levels)).all(), (seed, name)
                if name not in symbolic(view).shapes or any(getattr(f, "index", ()) is None for f in cases.facts):
                    continue
                for index in np.ndindex(array.shape):
                    known = with_sizes(view, values, **dict(zip(names, index, strict=True)))
                    assert cases.values[tuple(level_of(f, known, values) for f in cases.facts)] == array[index], seed
                by_position += any(isinstance(fact, NotNegative) for fact in cases.facts)
                by_input += any(getattr(fact, "tensor", "") == "mask" for fact in cases.facts)
    assert min(by_position, by_input) > GRAPHS

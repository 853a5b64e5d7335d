"""The notation for patterns."""

import pytest
from graphs import model

from amp.graph.patterns.notation import value
from amp.prepare.inlining import open_model

X = value("x")
PATTERNS = {
    "1 + x": 1 + X,
    "x + 2": X + 2,
    "1 - x": 1 - X,
    "x - 1": X - 1,
    "1 * x": 1 * X,
    "1 / x": 1 / X,
    "x * x": X * X,
}


@pytest.mark.parametrize(
    ("node", "fitting"),
    [
        ("Add(one, x)", ["1 + x"]),
        ("Add(x, one)", ["1 + x"]),
        ("Sub(one, x)", ["1 - x"]),
        ("Sub(x, one)", ["x - 1"]),
        ("Mul(x, one)", ["1 * x"]),
        ("Mul(x, x)", ["x * x"]),
        ("Div(one, x)", ["1 / x"]),
        ("Div(x, one)", []),
    ],
)
def test_only_sums_and_products_match_in_either_order(node, fitting):
    view = open_model(model(f"y = {node}", one=1.0))
    assert [text for text, pattern in PATTERNS.items() if any(pattern.bindings(view, "y"))] == fitting

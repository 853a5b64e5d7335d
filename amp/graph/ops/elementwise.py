"""Ops that work on each element by itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from amp.graph.ops.record import Call, Flow, Holds, Op, by_reference, like_first
from amp.graph.shapes.dims import Dims

_EXACT = Flow.KEEPS_WHOLE | Flow.KEEPS_HUGE


def _broadcast(call: Call) -> Dims:
    return reduce(call.broadcast, map(tuple, call.shapes))


def _each(names: str, formula: Callable[..., Any] | None, flow: Flow = Flow.ELEMENTWISE, **parts: Any) -> Op:
    return Op(names, flow | Flow.ELEMENTWISE, _broadcast, formula=formula, **parts)


def _folded(name: str, formula: Callable[..., Any], flow: Flow = Flow.ELEMENTWISE, **parts: Any) -> Op:
    return _each(name, formula, flow, evaluate=lambda call: formula(*call.values), **parts)


def _divide(dividend: Any, divisor: Any) -> Any:
    if np.result_type(dividend).kind == "f":
        return np.divide(dividend, divisor)
    return (dividend - np.fmod(dividend, divisor)) // divisor


RECORDS = (
    _folded("Identity", np.asarray, _EXACT | Flow.MOVES | Flow.REORDERS | Flow.VIEW),
    _folded("Where", np.where, _EXACT | Flow.MOVES),
    _folded("Add", np.add, _EXACT),
    _folded("Sub", np.subtract, _EXACT),
    _folded("Mul", np.multiply, _EXACT),
    _folded("Neg", np.negative, _EXACT),
    _folded("Div", _divide, Flow.KEEPS_HUGE, pole=1),
    _folded("Reciprocal", np.reciprocal, pole=0),
    _folded("Sqrt", np.sqrt, pole=0),
    _folded("Pow", lambda base, exponent: np.power(base, exponent).astype(np.result_type(base))),
    _folded("Equal", np.equal),
    _folded("Less", np.less),
    _folded("LessOrEqual", np.less_equal),
    _folded("Greater", np.greater),
    _folded("GreaterOrEqual", np.greater_equal),
    _folded("And", np.logical_and),
    _folded("Or", np.logical_or),
    _folded("Not", np.logical_not),
    _folded("Min", lambda *values: reduce(np.minimum, values), _EXACT),
    _folded("Max", lambda *values: reduce(np.maximum, values), _EXACT),
    _each("Erf", np.vectorize(math.erf), Flow.BOUNDED),
    _each("Tanh", np.tanh, Flow.BOUNDED),
    _each("Sigmoid", lambda x: 0.5 + 0.5 * np.tanh(x / 2), Flow.BOUNDED),
    _each("Cast", None, _EXACT, evaluate=by_reference),
    _each("Mod", None, Flow.KEEPS_WHOLE, evaluate=by_reference),
    _each("Abs", None, _EXACT),
    _each("Log", None, pole=0),
    _each("Sum Mean Relu", None, Flow.KEEPS_HUGE),
    _each("Floor Ceil Round", None, Flow.ROUNDS | Flow.KEEPS_WHOLE),
    _each("Sign Sin Cos HardSigmoid", None, Flow.BOUNDED),
    _each("Xor Exp LeakyRelu Elu Gelu Swish HardSwish Softplus IsNaN IsInf", None),
    Op("Atan Softsign", Flow.BOUNDED),
    Op("Asinh", Flow.MIXES, holds=Holds.TOTAL),
    Op("CastLike", Flow.KEEPS_HUGE, like_first),
    Op("Clip", Flow.KEEPS_WHOLE, like_first),
    Op("BatchNormalization", Flow.MIXES, like_first, pole=4),
    Op("Dropout", Flow.RANDOM | Flow.KEEPS_HUGE, like_first),
    Op("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial", Flow.RANDOM),
    Op("com.microsoft.Gelu com.microsoft.QuickGelu com.microsoft.RotaryEmbedding", Flow.MIXES, like_first),
    Op("com.microsoft.BiasGelu com.microsoft.FastGelu", Flow.MIXES, like_first, holds=Holds.SUM),
)

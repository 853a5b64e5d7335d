"""The files in stored/, which earlier releases wrote or were given."""

from pathlib import Path

import numpy as np
import onnx

STORED = Path(__file__).parent / "stored"


def stored_graph(name, seed=0):
    """The text declares each weight as a float input of a fixed shape, which gets seeded values here."""
    made = onnx.parser.parse_model((STORED / "graphs" / f"{name}.onnxtxt").read_text())
    random = np.random.default_rng(seed)
    for value in list(made.graph.input):
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        if all(shape):
            weight = random.standard_normal(shape) / shape[0] ** 0.5
            made.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), value.name))
            made.graph.input.remove(value)
    return made


def keys_within(value):
    if isinstance(value, dict):
        return {*value, *(f"{key}.{inner}" for key, member in value.items() for inner in keys_within(member))}
    return {key for member in value for key in keys_within(member)} if isinstance(value, list) else set()

"""Giving a model what it takes, out of the tensors that a preprocessor and earlier runs have made."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import helper

from amp.errors import InputError
from amp.graph.roles import roles_of
from amp.graph.view import View
from amp.model.formats import FLOAT_TYPES, Array
from amp.prepare.inlining import open_model
from amp.runtime.runner import Runner, open_runner
from amp.runtime.sessions import RunError, Runtime
from amp.samples.samples import describe, required_inputs
from amp.samples.spool import Values

ENCODED = "encoder_hidden_states"
_MEDIA = ("pixel_values", "input_features", "input_values")
_STANDARD = {
    *("input_ids", "attention_mask", "token_type_ids", "position_ids", "cache_position", "use_cache_branch"),
    *("decoder_input_ids", "decoder_attention_mask", "encoder_attention_mask", "pixel_mask", ENCODED, *_MEDIA),
}


class Fed:
    """A model, with the standard name of each input: its own name, or else the one that its role has."""

    def __init__(self, view: View, runtime: Runtime, stack: ExitStack) -> None:
        self.view, self.path, self._runtime, self._stack = view, Path(view.model.label), runtime, stack
        self._inputs = {value.name: value for value in required_inputs(view.model)}
        roles = roles_of(view)
        self._filled = {pair.output: pair.input for pair in roles.state}
        self.state = [name for name in self._inputs if name in self._filled.values() or name.startswith("past_key")]
        by_role = {
            **{name: "media" for name in self._inputs if view.elem(name) in FLOAT_TYPES},
            **dict.fromkeys(roles.ids, "input_ids"),
            **dict.fromkeys(roles.segments, "token_type_ids"),
            **dict.fromkeys(roles.positions, "position_ids"),
            **dict.fromkeys(roles.padding_masks, "attention_mask"),
            **dict.fromkeys(roles.switches, "use_cache_branch"),
        }
        self.standard = {
            name: name if name in _STANDARD or name in self.state else by_role.get(name, name) for name in self._inputs
        }

    def takes(self, *standard_names: str) -> bool:
        return not set(standard_names).isdisjoint(self.standard.values())

    @property
    def takes_media(self) -> bool:
        return self.takes("media", *_MEDIA)

    def fixed_size(self, axis: int) -> int | None:
        """Of the input that takes the text, the pictures or the sound."""
        main = next(name for name, standard in self.standard.items() if standard in ("input_ids", "media", *_MEDIA))
        dims = self._inputs[main].type.tensor_type.shape.dim
        return dims[axis].dim_value if axis < len(dims) and dims[axis].dim_value > 0 else None

    def sibling(self, name: str) -> Fed | None:
        path = self.path.with_name(name)
        return Fed(open_model(path), self._runtime, self._stack) if path.is_file() else None

    def feeds(self, known: Mapping[str, Array], batch: int) -> Values:
        for name in known.keys() & _MEDIA:
            known = {**known, "media": known[name]}
        names, feeds = list(self.standard.values()), {}
        for name, standard in self.standard.items():
            if standard in known and names.count(standard) == 1:
                feeds[name] = known[standard].astype(helper.tensor_dtype_to_np_dtype(self.view.elem(name) or 0))
            elif name in self.state:
                feeds[name] = self._first_state(name, batch)
            else:
                raise InputError(
                    f"{self.path}: amp cannot make the input {describe(self._inputs[name])} from raw files; "
                    "give tensors, as `amp record` saves them"
                )
        return feeds

    def run(self, feeds: Values) -> Values:
        try:
            return self._runner.run(feeds)
        except RunError as error:
            raise InputError(f"{self.path}: it does not run on what amp made of the raw files ({error})") from error

    def next_state(self, outputs: Values) -> Values:
        """After the first step, a merged decoder gives empty tensors in place of the encoder's keys and values."""
        named = {self._filled.get(name, name.replace("present", "past_key_values")): name for name in outputs}
        return {taken: outputs[name] for taken, name in named.items() if taken != name and outputs[name].size}

    @cached_property
    def _runner(self) -> Runner:
        return self._stack.enter_context(open_runner(self.view.model, self._runtime, original=True))

    def _first_state(self, name: str, batch: int) -> Array:
        """Zeros. Of the axes that the model leaves open, the first is the batch, and the others are empty."""
        tensor, time_axis = self._inputs[name].type.tensor_type, roles_of(self.view).caches.get(name)
        sizes = [max(dim.dim_value, 0) for dim in tensor.shape.dim]
        for axis in [axis for axis, size in enumerate(sizes) if not size and axis != time_axis][:1]:
            sizes[axis] = batch
        return np.zeros(sizes, helper.tensor_dtype_to_np_dtype(tensor.elem_type))

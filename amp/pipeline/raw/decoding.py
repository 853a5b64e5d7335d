"""What a decoder gets while it generates: a prompt, and then steps on its KV cache.

The files of an encoder and its decoder are known by the names that optimum exports them under.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from amp.errors import InputError
from amp.model.formats import Array
from amp.pipeline.raw.feeding import ENCODED, Fed
from amp.samples.spool import Values

STEPS = 16
_BATCHES_WITH_STEPS = 3
"""Of a decoder alone. Its other prompts bring far more tokens for their time."""


def encoder_of(decoder: Fed) -> Fed | None:
    if not (decoder.takes(ENCODED, "encoder_attention_mask") or any(".encoder." in name for name in decoder.state)):
        return None
    if encoder := decoder.sibling("encoder_model.onnx"):
        return encoder
    raise InputError(f"{decoder.path}: it reads an encoder's output, and there is no encoder_model.onnx beside it")


def with_positions(batch: Values) -> Values:
    return batch | {"position_ids": _positions(batch["attention_mask"])} if "input_ids" in batch else batch


def continuing(decoder: Fed, batches: Iterable[Values]) -> Iterator[Values]:
    """Of a decoder alone, whose prompts are the texts."""
    generation = _Generation(decoder, {})
    for index, batch in enumerate(batches):
        steps = STEPS if index < _BATCHES_WITH_STEPS else 0
        yield from generation.samples({}, batch["input_ids"], batch["attention_mask"], steps)


def answering(
    decoder: Fed, encoder: Fed | None, batches: Iterable[Values], config: Mapping[str, Any]
) -> Iterator[Values]:
    """Of a decoder that attends to an encoder. Without `encoder`, both are in one file."""
    start = config.get("decoder_start_token_id", config.get("bos_token_id"))
    if not isinstance(start, int):
        raise InputError(f"{decoder.path}: no config.json beside it gives the decoder_start_token_id")
    forced = {position: token for position, token in config.get("forced_decoder_ids", ()) if token is not None}
    if "no_timestamps_token_id" in config and config["no_timestamps_token_id"] not in forced.values():
        forced[max(forced, default=0) + 1] = config["no_timestamps_token_id"]
    generation = _Generation(decoder, forced)
    for batch in batches:
        rows, context = len(next(iter(batch.values()))), batch
        if encoder:
            encoded = encoder.run(encoder.feeds(with_positions(batch), rows))
            context = {ENCODED: encoded.get("last_hidden_state", next(iter(encoded.values())))}
            mask = batch["attention_mask"] if "input_ids" in batch else np.ones(context[ENCODED].shape[:2], np.int64)
            context["encoder_attention_mask"] = mask
        ids = np.full((rows, 1), start)
        yield from generation.samples(context, ids, np.ones_like(ids), STEPS)


class _Generation:
    def __init__(self, decoder: Fed, forced: Mapping[int, int]) -> None:
        """`forced` has the tokens that the model may not choose, such as Whisper's task, by their positions."""
        self._decoder, self._first, self._forced = decoder, decoder, forced
        if "with_past" in decoder.path.name:  # it runs only the later steps
            self._first = decoder.sibling(decoder.path.name.replace("_with_past", "")) or decoder

    def samples(self, context: Values, ids: Array, mask: Array, steps: int) -> Iterator[Values]:
        """Generate greedily. Kept are the prompt, the first and the last step, and an answer as one prompt."""
        decoder, state = self._decoder, Values()
        for step in range(steps + 1):
            model = decoder if step else self._first
            feeds = _feeds(model, context | state, ids, mask, has_cache=bool(state))
            if model is decoder and (step in (0, steps) or (step == 1 and state)):
                yield feeds
            if step < steps:
                outputs = model.run(feeds)
                state |= model.next_state(outputs) if decoder.state else {}
                logits = outputs.get("logits", next(iter(outputs.values())))
                chosen = logits.reshape(len(ids), -1, logits.shape[-1])[:, -1:].argmax(axis=-1)
                ids = np.hstack([ids, np.full_like(chosen, self._forced.get(step + 1, chosen))])
                mask = np.hstack([mask, np.ones_like(chosen)])
        if context and state and self._first is decoder:
            yield _feeds(decoder, context, ids, mask, has_cache=False)


def _feeds(model: Fed, known: Values, ids: Array, mask: Array, *, has_cache: bool) -> Values:
    new = slice(-1 if has_cache else 0, None)
    own = {
        **dict.fromkeys(("input_ids", "decoder_input_ids"), ids[:, new]),
        **dict.fromkeys(("attention_mask", "decoder_attention_mask"), mask),
        "token_type_ids": np.zeros_like(ids[:, new]),
        "position_ids": _positions(mask)[:, new],
        "cache_position": np.arange(ids.shape[1])[new],
        "use_cache_branch": np.array([has_cache]),
    }
    return model.feeds(own | known, len(ids))


def _positions(mask: Array) -> Array:
    return np.asarray(np.maximum(mask.cumsum(axis=1) - 1, 0))

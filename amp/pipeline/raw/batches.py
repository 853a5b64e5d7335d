"""Raw files as batches of a model's inputs, under the names that Hugging Face's preprocessors give them."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from amp import files
from amp.errors import InputError
from amp.pipeline.raw.preprocessing import Preprocessors
from amp.samples.raw_files import Medium
from amp.samples.spool import Values

_Item = TypeVar("_Item")
_LONGEST_TEXT = 512
_POSITIONS = ("max_position_embeddings", "n_positions")
_BATCH_SIZES = {Medium.TEXT: (1, 2, 4, 8), Medium.PICTURES: (1, 2, 4), Medium.SOUND: (1, 2, 1)}


@dataclass(frozen=True)
class Batching:
    most: int
    """Tokens, pictures or sounds. More would only make every run slower."""
    size: int | None = None
    """Of each batch, if the model fixes it. Otherwise several are tried."""
    length: int | None = None
    """In tokens, if the model fixes it."""
    reserve: int = 0
    """The positions that a decoder needs for the tokens that it adds."""
    pads_left: bool = False


def text_batches(paths: Sequence[Path], tools: Preprocessors, how: Batching, notes: list[str]) -> Iterator[Values]:
    """A line is a text, or with a tab in it a pair of texts. Their order in the files makes no difference."""
    lines = {line.strip() for path in paths for line in files.parse(path, str).split("\n")} - {""}
    if not lines:
        raise InputError(f"{paths[0]}: there is no text in it")
    tokenizer = tools.tokenizer
    positions = [tools.config[key] for key in _POSITIONS if isinstance(tools.config.get(key), int)]
    limit = how.length or min(_LONGEST_TEXT, tokenizer.model_max_length, *positions) - how.reserve

    # The longest is the most likely to overflow. The others come in an order that depends on them alone.
    ordered = sorted(lines, key=lambda line: (zlib.crc32(line.encode()), line))
    ordered.insert(0, ordered.pop(ordered.index(max(ordered, key=len))))
    texts, tokens = list[Values](), 0
    for line in ordered:
        if tokens >= how.most:
            notes.append(f"{len(texts):,} of the {len(lines):,} texts were used, with {tokens:,} tokens, to save time")
            break
        parts = [part.strip() for part in line.split("\t", 1)]
        texts.append(tokenizer(*parts, truncation=True, max_length=limit, return_token_type_ids=True))
        tokens += len(texts[-1]["input_ids"])

    filler = next(id_ for id_ in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if id_ is not None)
    for batch in _grouped(texts, Medium.TEXT, how):
        length = how.length or max(len(text["input_ids"]) for text in batch)
        rows = {
            "input_ids": [_padded(text["input_ids"], filler, length, how) for text in batch],
            "token_type_ids": [_padded(text["token_type_ids"], 0, length, how) for text in batch],
            "attention_mask": [_padded([1] * len(text["input_ids"]), 0, length, how) for text in batch],
        }
        yield {name: np.array(values, np.int64) for name, values in rows.items()}


def media_batches(
    medium: Medium, paths: Sequence[Path], tools: Preprocessors, how: Batching, notes: list[str]
) -> Iterator[Values]:
    """They are shuffled by their sizes, so that their names make no difference, and no class fills the choice."""
    sizes = {}
    for path in paths:
        with files.reading(path):
            sizes[path] = path.stat().st_size
    chosen = sorted(paths, key=lambda path: zlib.crc32(sizes[path].to_bytes(8)))[: how.most]
    if len(chosen) < len(paths):
        notes.append(f"{len(chosen):,} of the {len(paths):,} files of {medium} were used, to save time")
    read = tools.pictures if medium is Medium.PICTURES else tools.sounds
    return map(read, _grouped(chosen, medium, how))


def _grouped(items: Sequence[_Item], medium: Medium, how: Batching) -> Iterator[list[_Item]]:
    rest = iter(items)
    for size in itertools.cycle([how.size] if how.size else _BATCH_SIZES[medium]):
        if not (batch := list(itertools.islice(rest, size))):
            return
        yield list(itertools.islice(itertools.chain(batch, itertools.cycle(items)), size)) if how.size else batch


def _padded(row: list[int], filler: int, length: int, how: Batching) -> list[int]:
    padding = [filler] * (length - len(row))
    return padding + row if how.pads_left else row + padding

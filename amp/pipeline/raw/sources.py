"""The samples of one model, from sources that may be raw files."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from amp.choices import Origin, Padding
from amp.errors import InputError
from amp.graph.view import View
from amp.pipeline.raw import decoding
from amp.pipeline.raw.batches import Batching, media_batches, text_batches
from amp.pipeline.raw.feeding import Fed
from amp.pipeline.raw.preprocessing import Preprocessors
from amp.report.wording import first_few
from amp.samples.raw_files import Medium, files_below, is_raw, medium_of
from amp.samples.samples import Samples, load_samples
from amp.samples.spool import Values
from amp.verification.reference import Harness

# What is used at most when weights are rounded to fewer bits. To find ranges and errors, a quarter of it does.
_MOST = {Medium.TEXT: 16_384, Medium.PICTURES: 128, Medium.SOUND: 32}
_MOST_OUTPUT_VALUES = 1 << 28  # a language model gives a value for each word of its vocabulary, at each token
_MOST_TOKENS_TO_ANSWER = 4096  # each batch costs a whole generation


def samples_of(view: View, sources: Sequence[Any], origin: Origin, harness: Harness, *, for_bits: bool) -> Samples:
    raw = [source for source in sources if is_raw(source)]
    if not raw:
        return load_samples(view.model, sources, origin)
    if not view.model.files:
        raise InputError(f"{raw[0]}: raw files need the model's tokenizer or preprocessor, so pass the model's path")
    notes: list[str] = []
    harness.progress("making samples", 0, None)
    with ExitStack() as stack:
        paths = list(dict.fromkeys(path for source in raw for path in files_below(source)))
        made = _made(Fed(view, harness.cpu, stack), paths, harness.padding, 1 if for_bits else 4, notes)
        samples = load_samples(view.model, [*(source for source in sources if not is_raw(source)), made], origin)
    samples.unread += notes
    return samples


def _made(model: Fed, paths: list[Path], padding: Padding, thinning: int, notes: list[str]) -> Iterator[Values]:
    tools, encoder = Preprocessors(model.path), decoding.encoder_of(model)
    answers = bool(encoder) or model.takes("decoder_input_ids")
    continues = bool(model.state) and model.takes("input_ids") and not answers
    reader = encoder or model

    media = [Medium.TEXT] if reader.takes("input_ids") else []
    if reader.takes_media:
        media.append(Medium.SOUND if tools.is_for_sound else Medium.PICTURES)
    if not media:
        raise InputError(f"{model.path}: none of its inputs takes text, pictures or sound; give tensors")
    if unread := [path.name for path in paths if medium_of(path) not in media]:
        notes.append(f"not read, as the model takes {' and '.join(media)}: {first_few(unread, 8)}")

    streams = []
    for medium in media:
        own = [path for path in paths if medium_of(path) is medium]
        if not own:
            raise InputError(f"{model.path}: it takes {medium}, and the files that are given hold none")
        most, size = _MOST[medium], reader.fixed_size(0) or (1 if len(media) > 1 else None)
        if medium is not Medium.TEXT:
            streams.append(media_batches(medium, own, tools, Batching(most // thinning, size), notes))
            continue
        most = min(most, _MOST_TOKENS_TO_ANSWER if answers else _MOST_OUTPUT_VALUES // _widest_output(model.view))
        # After a prompt that is padded on the right, each step would leave a hole in the mask.
        if not reader.takes("attention_mask") or padding is Padding.NONE or (continues and padding is Padding.RIGHT):
            size = size or 1
        how = Batching(most // thinning, size, reader.fixed_size(1), decoding.STEPS * continues, pads_left=continues)
        streams.append(text_batches(own, tools, how, notes))

    batches = streams[0] if len(streams) == 1 else _paired(streams)
    if answers:
        return decoding.answering(model, encoder, batches, tools.config)
    if continues:
        return decoding.continuing(model, batches)
    return (model.feeds(decoding.with_positions(batch), len(next(iter(batch.values())))) for batch in batches)


def _widest_output(view: View) -> int:
    widths = (size for value in view.root.graph.output for size in view.shapes.get(value.name, ())[-1:])
    return max((size for size in widths if isinstance(size, int) and size > 0), default=1)


def _paired(streams: list[Iterator[Values]]) -> Iterator[Values]:
    """For a model that takes a text beside each picture or sound. The fewer of them are used again."""
    texts, media = map(list, streams)
    pairs = zip(itertools.cycle(media), itertools.cycle(texts), strict=False)
    return (medium | text for medium, text in itertools.islice(pairs, max(len(texts), len(media))))

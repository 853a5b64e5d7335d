"""A model's own tokenizer and preprocessor, through Hugging Face's libraries. No code of a repository is run."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from amp import files
from amp.errors import InputError, missing_extra, one_line
from amp.model.formats import Array

_LONGEST_SOUND_SECONDS = 30
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
_PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class Preprocessors:
    def __init__(self, model: Path) -> None:
        self._model = model
        is_in_subfolder = files.absolute(model).parent.name == "onnx"  # as on the Hub
        self._folders = [model.parent, *([files.absolute(model).parent.parent] if is_in_subfolder else [])]

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json, with generation_config.json laid over it."""
        merged: dict[str, Any] = {}
        for name in ("config.json", "generation_config.json"):
            if folder := self._folder_with([name]):
                with _reading(folder / name, "a configuration"):
                    stored = json.loads((folder / name).read_bytes())
                    merged |= {key: value for key, value in stored.items() if value is not None}
        return merged

    @cached_property
    def tokenizer(self) -> Any:
        has_class = self._folder_with(["tokenizer_config.json", "config.json"])
        return self._loaded("AutoTokenizer" if has_class else "PreTrainedTokenizerFast", _TOKENIZER_FILES)

    def pictures(self, paths: Sequence[Path]) -> dict[str, Array]:
        processor, pictures = self._image_processor, []
        for path in paths:
            with _reading(path, "a picture"):
                from PIL import Image, ImageOps

                with Image.open(path) as picture:
                    pictures.append(ImageOps.exif_transpose(picture).convert("RGB"))
        with _reading(paths[0], "a picture for this model"):
            return dict(processor(images=pictures, return_tensors="np"))

    def sounds(self, paths: Sequence[Path]) -> dict[str, Array]:
        extractor, waves = self._feature_extractor, []
        for path in paths:
            with _reading(path, "sound"):
                import soundfile
                import soxr

                with soundfile.SoundFile(path) as file:
                    channels = file.read(_LONGEST_SOUND_SECONDS * file.samplerate, "float32", always_2d=True)
                    if not channels.size:
                        raise ValueError("it has no length")
                    waves.append(soxr.resample(channels.mean(axis=1), file.samplerate, extractor.sampling_rate))
        # Some extractors pad to a fixed length by themselves, and must not be told to pad to the longest.
        padding = {} if hasattr(extractor, "n_samples") else {"padding": True}
        with _reading(paths[0], "sound for this model"):
            made = extractor(waves, sampling_rate=extractor.sampling_rate, return_attention_mask=True, **padding)
            return {name: np.asarray(value) for name, value in made.items()}

    @property
    def is_for_sound(self) -> bool:
        folder = self._needed(_PREPROCESSOR_FILES)
        configs = [folder / name for name in _PREPROCESSOR_FILES if (folder / name).is_file()]
        return any("sampling_rate" in files.parse(path, str) for path in configs)

    @cached_property
    def _image_processor(self) -> Any:
        return self._loaded("AutoImageProcessor", _PREPROCESSOR_FILES)

    @cached_property
    def _feature_extractor(self) -> Any:
        return self._loaded("AutoFeatureExtractor", _PREPROCESSOR_FILES)

    def _folder_with(self, names: Sequence[str]) -> Path | None:
        return next((folder for folder in self._folders for name in names if (folder / name).is_file()), None)

    def _needed(self, names: Sequence[str]) -> Path:
        if folder := self._folder_with(names):
            return folder
        raise InputError(
            f"{self._model}: raw files need the model's {names[0]}, and there is none beside it; "
            "put it there, or give tensors, as `amp record` saves them"
        )

    def _loaded(self, kind: str, names: Sequence[str]) -> Any:
        folder = self._needed(names)
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it says that PyTorch is missing
        with _reading(folder, "a tokenizer" if names is _TOKENIZER_FILES else "a preprocessor"):
            import transformers

            return getattr(transformers, kind).from_pretrained(folder, local_files_only=True, trust_remote_code=False)


@contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except ModuleNotFoundError as error:
        raise missing_extra("hub", f"{path}: reading it as {what}", error) from error
    except Exception as error:  # these libraries raise errors of every kind
        raise InputError(f"{path}: cannot be read as {what}: {one_line(error, 200)}") from error

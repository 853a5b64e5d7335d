"""The closed sets of words that users type and that stored files hold."""

from __future__ import annotations

from enum import StrEnum


class Word(StrEnum):
    """A member equals, and prints as, its spelling, so callers may treat it as the plain string."""

    def __repr__(self) -> str:
        return repr(self.value)


class Dtype(Word):
    FP16 = "fp16"
    BF16 = "bf16"


class Level(Word):
    CONSERVATIVE = "conservative"
    BALANCED = "balanced"
    AGGRESSIVE = "aggressive"
    WEIGHTS = "weights"


class IoMode(Word):
    KEEP = "keep"
    LOW = "low"


class Padding(Word):
    """What the user says of the masks that a model gets."""

    ANY = "any"
    RIGHT = "right"
    NONE = "none"


class Verdict(Word):
    """From worst to best."""

    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    UNVERIFIED = "unverified"
    PASSED = "passed"


class Origin(Word):
    """Where samples come from."""

    GIVEN = "given"
    HELD_OUT = "held out"
    MADE_UP = "made up"


class OutputKind(Word):
    """How an output's users read it, and so how it is judged."""

    TENSOR = "tensor"
    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    EMBEDDINGS = "embeddings"
    DETECTIONS = "detections"
    AUDIO = "audio"
    IMAGE = "image"


class FileLayout(Word):
    SAME = "same"
    HUB = "hub"

"""What versions 1 and 2 of plans and metadata say of the preparation, in today's terms."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from amp.prepare.record import LoweringId

# Version 2 names each form by an English phrase.
_NARROW_MASK = {"mask for 16 bits": LoweringId("Softmax", ("narrow_mask",))}
_FEATURES = {
    "with bias": "bias",
    "without a sum": "no_sum",
    "four axes": "four_axes",
    "biases": "biases",
    "rotary embeddings": "rotary",
    "a cache": "cache",
    "a causal flag": "causal",
    "a key mask": "key_mask",
    "a row mask": "row_mask",
    "a bias": "bias",
    "for exact rows": "exact_rows",
}
_FEATURE = re.compile("|".join(_FEATURES))


def upgraded_preparation(stored: Mapping[str, Any], nodes: Iterable[str] = ()) -> dict[str, Any]:
    """`nodes` names those that the plan's clean-ups left, which today's must leave too."""
    fused, tidied = dict(stored.get("fused", {})), stored.get("tidied", {})
    if norms := stored.get("fused_norms"):  # version 1 knew no other fusion, and did not say which norm it was
        fused = dict.fromkeys(("LayerNormalization", "RMSNormalization"), norms)
    return {
        **stored,
        "clean_up": bool(tidied),
        "kept": list(nodes) if tidied else [],
        "fused": [{**_form_of(phrase)._asdict(), "values": results} for phrase, results in fused.items()],
    }


def _form_of(phrase: str) -> LoweringId:
    features = tuple(_FEATURES[words] for words in _FEATURE.findall(phrase))
    return _NARROW_MASK.get(phrase) or LoweringId(phrase.split()[0] if features else phrase, features)

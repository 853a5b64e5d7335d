"""Version 2 plans name each form by an English phrase. These are the ids that the phrases stand for."""

from __future__ import annotations

import re

from amp.prepare.record import FormId

_WHOLE = {
    "mask for 16 bits": FormId("Softmax", ("narrow_mask",)),
    "Softmax without its Flatten": FormId("Softmax", ("no_flatten",)),
}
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


def form_of(phrase: str) -> FormId:
    features = tuple(_FEATURES[words] for words in _FEATURE.findall(phrase))
    return _WHOLE.get(phrase) or FormId(phrase.split()[0] if features else phrase, features)

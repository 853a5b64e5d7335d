"""Adds calib-text/ and eval-text/ to the zoo's text models: the thousands of tokens that quantising needs.

    python benchmarks/zoo_texts.py ZOO

Needs transformers, and the short English texts of Debian's package `fortunes`.
"""

import sys
from itertools import islice
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

TOPICS = ("science", "literature", "wisdom", "education", "food", "work", "medicine", "law", "people", "computers")
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", 8, {"calib-text": 16, "eval-text": 6}),
    "smollm2-135m": ("HuggingFaceTB/SmolLM2-135M-Instruct", 2, {"calib-text": 32, "eval-text": 8}),
}
"""Each with its tokenizer, the texts in a batch, and the batches in each folder."""


def shuffled_texts():
    texts = []
    for topic in TOPICS:
        for entry in Path("/usr/share/games/fortunes", topic).read_text(errors="ignore").split("\n%\n"):
            text = " ".join(entry.partition("\n\t\t--")[0].split())  # without its author
            if 150 < len(text) < 420 and text.isascii() and text.isprintable():
                texts.append(text)
    np.random.default_rng(0).shuffle(texts)
    return iter(texts)


for name, (repository, batch, parts) in MODELS.items():
    folder, tokenizer, texts = Path(sys.argv[1], name), AutoTokenizer.from_pretrained(repository), shuffled_texts()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = list(np.load(folder / "calib" / "0.npz"))
    for part, count in parts.items():
        (folder / part).mkdir(exist_ok=True)
        for index in range(count):
            encoded = dict(tokenizer(list(islice(texts, batch)), padding=True, return_tensors="np"))
            encoded.setdefault("token_type_ids", np.zeros_like(encoded["input_ids"]))
            np.savez(folder / part / f"{index}.npz", **{key: encoded[key].astype(np.int64) for key in inputs})

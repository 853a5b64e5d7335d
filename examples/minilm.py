"""Fetch all-MiniLM-L6-v2 (90 MB) from Hugging Face, and convert it on real sentences.

Needs the `examples` extra. Writes minilm.fp16.onnx and minilm.html to the current folder.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import amp

REPO = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The night train to Vienna was held at the border for an hour.",
    "How do I reset the password on my router?",
    "Knead the dough until it is smooth, then let it rise somewhere warm.",
    "Sold.",
    "Quarterly revenue rose 12% to $4.7 million, mostly from subscriptions.",
    "A heron stood in the shallows, waiting.",
    "The patient should take two tablets after meals and avoid driving.",
    "Why is the sky red at sunset?",
]

tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json")).compile()


def batches(sentences):
    """Pairs of sentences, padded to 128 tokens, so that the attention mask matters."""
    for start in range(0, len(sentences), 2):
        pair = tokenizer.encode_batch(sentences[start : start + 2])
        yield {
            "input_ids": np.array([encoding.ids for encoding in pair]),
            "attention_mask": np.array([encoding.attention_mask for encoding in pair]),
            "token_type_ids": np.array([encoding.type_ids for encoding in pair]),
        }


report = amp.convert(
    hf_hub_download(REPO, "onnx/model.onnx"),
    data=batches(SENTENCES[:4]),
    eval_data=batches(SENTENCES[4:]),
    output="minilm.fp16.onnx",
    report="minilm.html",
).report
check = report.verification.outputs[0]
print(f"{report.verdict}: error {check.error:.2g}, tolerance {check.tolerance}")
print(f"{report.output}: {report.census.size / 1e6:.0f} MB, from {report.original_size / 1e6:.0f} MB")
print(f"work in 16 bits: {report.census.work_share:.0%}; more in minilm.html")

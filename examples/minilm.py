"""Fetch all-MiniLM-L6-v2 (90 MB) from Hugging Face, and convert it on real sentences.

Needs the `hub` extra. Writes the folder minilm.fp16 and minilm.html to the current folder.
"""

from pathlib import Path

import amp

texts = Path(__file__).with_name("texts.txt")
print(amp.convert("Xenova/all-MiniLM-L6-v2", data=texts, output="minilm.fp16", report="minilm.html"))

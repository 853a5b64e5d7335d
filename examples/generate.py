"""An ordinary text generation script, which knows nothing of amp: generate.py FOLDER [PROMPT ...]

FOLDER is a language model that optimum has exported. language_model.sh records this script, converts the
folder, and runs the script on the result under `amp emulate`.
"""

import sys

from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "The night train to Vienna was held at the border for an hour, and nobody told the passengers why. "
    "By the time it moved again, the dining car had run out of coffee. What happened next?",
    "Name three rivers in Europe.",
]

folder, prompts = sys.argv[1], sys.argv[2:] or PROMPTS
tokenizer = AutoTokenizer.from_pretrained(folder)
model = ORTModelForCausalLM.from_pretrained(folder)

for prompt in prompts:
    text = prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(text, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=40, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    answer = tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    print(repr(answer))

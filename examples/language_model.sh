#!/usr/bin/env bash
# Export a language model, record a script that uses it, convert its folder, and compare the text.
#     language_model.sh [MODEL_ON_THE_HUB]
# Needs amp and `pip install "optimum-onnx[onnxruntime]"`, in an environment without the `examples` extra, whose
# tokenizers is too new for optimum. Writes model/, samples/ and model.fp16/ to the current folder.
set -euo pipefail
name=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
script=$(dirname "$0")/generate.py

optimum-cli export onnx --model "$name" --task text-generation-with-past model

amp record -o samples "$script" model > fp32.txt
amp convert model -o model.fp16 --data samples

python "$script" model.fp16 > fp16.txt
if diff fp32.txt fp16.txt; then echo "the text is the same"; fi

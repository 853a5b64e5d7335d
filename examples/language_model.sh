#!/usr/bin/env bash
# Export a language model, record a script that uses it, convert its folder, and compare the text in 16 bits.
#     language_model.sh [MODEL_ON_THE_HUB] [FLAG ...]
# The flags go to `amp convert`, as in: --target cuda --io 'past*=low'. DTYPES=fp16 tries one format.
# Needs amp and `pip install "optimum-onnx[onnxruntime]"`, in an environment without the `examples` extra, whose
# tokenizers is too new for optimum. Writes model/, samples/, model.fp16/ and model.bf16/ to the current folder, and
# a second run for the same model reuses the first two.
set -euo pipefail
name=HuggingFaceTB/SmolLM2-135M-Instruct
if [[ $# -gt 0 && $1 != -* ]]; then name=$1 && shift; fi
script=$(dirname "$0")/generate.py

if ! grep -sqxF -- "$name" recorded.txt; then
    if [[ -e samples ]]; then echo "samples/ is not of $name; use another folder" >&2 && exit 2; fi
    optimum-cli export onnx --model "$name" --task text-generation-with-past model
    amp record -o samples "$script" model > fp32.txt
    echo "$name" > recorded.txt
fi

for dtype in ${DTYPES:-fp16 bf16}; do
    amp convert model -o "model.$dtype" --data samples --dtype "$dtype" "$@"
    amp emulate "$script" "model.$dtype" > "$dtype.txt"
    # Where two tokens are nearly tied, any rounding may choose the other, and the rest of that answer differs.
    if diff fp32.txt "$dtype.txt"; then
        echo "in $dtype, the text is the same"
    else
        echo "in $dtype, the text differs as shown"
    fi
done

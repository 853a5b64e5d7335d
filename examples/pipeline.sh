#!/usr/bin/env bash
# A conversion step for any CI system: pipeline.sh MODEL SAMPLES OUT_DIR
# It exits 0 only if the result is verified and meets every gate. Reports are written either way.
set -euo pipefail
model=$1 samples=$2 out=$3

amp convert "$model" --data "$samples" -o "$out/model.fp16.onnx" \
    --strict --min-work 0.95 --max-size 0.6 --save-plan "$out/plan.json" \
    --report "$out/report.html" --report "$out/report.md" --report "$out/junit.xml"

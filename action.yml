name: amp convert
description: Convert ONNX models to fp16 or bf16, verify their numerics, and add the report to the job summary.

inputs:
  model:
    description: A name on Hugging Face, a folder of ONNX models, or models, one path a line. Without it, those that the configuration lists.
  output:
    description: Where to write the converted model, or the converted folder.
  layout:
    description: The names of the files; same, or hub for those that transformers.js loads.
  data-file:
    description: The name of the file for the weights, or inline.
  config:
    description: A configuration file to use in place of [tool.amp] in pyproject.toml.
  dtype:
    description: fp16 or bf16.
  bits:
    description: The fewest bits that a weight may get; 8 or 4.
  level:
    description: conservative, balanced, aggressive or weights.
  target:
    description: The runtime that the converted model is for.
  padding:
    description: Where the masks that the model gets have their zeros; any, right or none.
  max-time:
    description: The seconds after which tuning stops.
  io:
    description: Whether inputs and outputs stay fp32; keep, low or NAME=low, one a line.
  data:
    description: Samples to calibrate and verify with, such as a text file or the folder that `amp record` wrote; one path a line.
  eval-data:
    description: Held-out samples, to verify with; one path a line.
  tolerance:
    description: The largest relative error of an output.
  plan:
    description: A saved plan to replay; for a folder of models, a folder of plans.
  min-top1:
    description: The least top-1 agreement with the original.
  min-work:
    description: The least share of multiply-adds in 16 bits.
  max-size:
    description: The largest size of the converted model.
  strict:
    description: Whether an inconclusive verdict fails the step; true or false.
    default: "true"
  report:
    description: More reports to write (.json, .md, .xml, .html), one path a line.
  working-directory:
    description: The folder that amp runs in, and that the paths above start from.
    default: "."

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: "3.11"
        update-environment: false

    - id: install
      name: Install amp
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        venv=$(mktemp -d "$RUNNER_TEMP/amp-venv.XXXXXX")
        "$PYTHON" -I -m venv "$venv"
        "$venv/bin/python" -I -m pip install --quiet --disable-pip-version-check "${GITHUB_ACTION_PATH}[hub]"
        echo "amp=$venv/bin/amp" >> "$GITHUB_OUTPUT"

    - id: convert
      name: Convert
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      # Inputs reach the script as variables, so that no value is ever read as shell code.
      env:
        AMP: ${{ steps.install.outputs.amp }}
        INPUT_MODEL: ${{ inputs.model }}
        INPUT_OUTPUT: ${{ inputs.output }}
        INPUT_LAYOUT: ${{ inputs.layout }}
        INPUT_DATA_FILE: ${{ inputs.data-file }}
        INPUT_CONFIG: ${{ inputs.config }}
        INPUT_DTYPE: ${{ inputs.dtype }}
        INPUT_BITS: ${{ inputs.bits }}
        INPUT_LEVEL: ${{ inputs.level }}
        INPUT_TARGET: ${{ inputs.target }}
        INPUT_PADDING: ${{ inputs.padding }}
        INPUT_MAX_TIME: ${{ inputs.max-time }}
        INPUT_IO: ${{ inputs.io }}
        INPUT_DATA: ${{ inputs.data }}
        INPUT_EVAL_DATA: ${{ inputs.eval-data }}
        INPUT_TOLERANCE: ${{ inputs.tolerance }}
        INPUT_PLAN: ${{ inputs.plan }}
        INPUT_MIN_TOP1: ${{ inputs.min-top1 }}
        INPUT_MIN_WORK: ${{ inputs.min-work }}
        INPUT_MAX_SIZE: ${{ inputs.max-size }}
        INPUT_STRICT: ${{ inputs.strict }}
        INPUT_REPORT: ${{ inputs.report }}
      run: |
        summary=$(mktemp -d "$RUNNER_TEMP/amp-report.XXXXXX")/summary.md
        arguments=(convert "--report=$summary")
        option() { if [[ -n $2 ]]; then arguments+=("$1=$2"); fi; }
        each_line() { while read -r line; do option "$1" "$line"; done <<< "$2"; }

        option -o "$INPUT_OUTPUT"
        option --layout "$INPUT_LAYOUT"
        option --data-file "$INPUT_DATA_FILE"
        option --config "$INPUT_CONFIG"
        option --dtype "$INPUT_DTYPE"
        option --bits "$INPUT_BITS"
        option --level "$INPUT_LEVEL"
        option --target "$INPUT_TARGET"
        option --padding "$INPUT_PADDING"
        option --max-time "$INPUT_MAX_TIME"
        each_line --io "$INPUT_IO"
        each_line --data "$INPUT_DATA"
        each_line --eval-data "$INPUT_EVAL_DATA"
        option --tolerance "$INPUT_TOLERANCE"
        option --plan "$INPUT_PLAN"
        option --min-top1 "$INPUT_MIN_TOP1"
        option --min-work "$INPUT_MIN_WORK"
        option --max-size "$INPUT_MAX_SIZE"
        each_line --report "$INPUT_REPORT"
        case $INPUT_STRICT in
          true) arguments+=(--strict) ;;
          false) ;;
          *) echo "amp: the input 'strict' must be true or false" >&2; exit 2 ;;
        esac
        if [[ -n $INPUT_MODEL ]]; then arguments+=(--); fi
        while read -r model; do
          if [[ -n $model ]]; then arguments+=("$model"); fi
        done <<< "$INPUT_MODEL"

        status=0
        "$AMP" "${arguments[@]}" || status=$?
        if [[ -f $summary ]]; then
          cat "$summary"
        else
          echo "amp stopped with exit code $status before it wrote a report. The step's log says why."
        fi >> "$GITHUB_STEP_SUMMARY"
        exit "$status"

"""What a report holds is shown in each of its renderings."""

import io
from dataclasses import replace

import pytest
from report_samples import CHECKED, LOGITS, PASSED, failed

from amp.graph.work.traffic import Traffic
from amp.prepare.prepared import Fused, Unfused
from amp.report.html_page import to_html
from amp.report.junit import to_junit
from amp.report.markdown import to_markdown
from amp.report.terminal import print_in_full
from amp.runtime.backends.base import Engine
from amp.verification.findings import Figure, Tuning

OUTPUTS = (
    replace(
        LOGITS,
        name="sound",
        kind="audio",
        decibels=41.25,
        figures=(Figure("size", 0.0031, 0.02), Figure("spread", 0.012, 0.2)),
    ),
    replace(LOGITS, name="rows", kind="detections", boxes=12, matched_boxes=11),
)
REPORT = replace(
    PASSED,
    verification=replace(CHECKED, outputs=OUTPUTS, state=failed().verification.state),
    fused=(Fused("attention", "com.microsoft.MultiHeadAttention", 6),),
    unfused=(Unfused("norm", "last", "its axis is dynamic"),),
    original_traffic=Traffic(384, 90_000_000),
    traffic=Traffic(47, 31_000_000),
    census=replace(PASSED.census, quantised_share=0.25),
    kernels=("6 attentions get the flash kernel",),
    engine=Engine("TensorRT-RTX 1.7", "SM 89", 63, 6, 32, 0),
    tuning=Tuning(12, 3, 1.0, fp32_sums=9),
    no_gain="the target casts every node back",
)


def to_terminal(reports):
    file = io.StringIO()
    print_in_full(reports[0], file)
    return file.getvalue()


@pytest.mark.parametrize("render", [to_terminal, to_markdown, to_html, to_junit])
@pytest.mark.parametrize(
    "text",
    [
        "audio",
        "spread 0.012 (limit 0.2)",
        "63 layers, 6 fused attentions",
        "gave 9 matmuls fp32 accumulation",
        "SNR 41.2 dB",
        "11 of 12 boxes matched",
        "fed back for 20 steps, fewer than the 32 wanted",
        "19 of 20 generated tokens agree",
        "the first to differ is at step 7",
        "6 MultiHeadAttention",
        "its axis is dynamic",
        "47 compute or move data, from 384",
        "25% quantised",
        "6 attentions get the flash kernel",
        "the target casts every node back",
    ],
)
def test_every_rendering_shows(render, text):
    assert text in render([REPORT])


@pytest.mark.parametrize("render", [to_terminal, to_markdown, to_html, to_junit])
def test_no_assumption_is_left_out_or_shortened(render):
    assumes = (*(f"input {index} is sorted" for index in range(150)), " and ".join(map(str, range(500))))
    text = render([replace(REPORT, assumes=assumes)])
    assert all(assumption in text for assumption in assumes)


def test_markdown_that_is_cut_keeps_every_models_assumptions():
    text = to_markdown([*[REPORT] * 200, replace(REPORT, model="last.onnx", assumes=("right padding",))])
    assert "Cut short" in text
    assert "- **assumes**: right padding (last.onnx)" in text


@pytest.mark.parametrize("render", [to_terminal, to_markdown, to_html])
def test_caches_are_one_row_which_shows_the_worst(render):
    caches = [replace(LOGITS, name=f"present.{index}.key", error=index / 1e3, passed=index < 20) for index in range(30)]
    text = render([replace(PASSED, verification=replace(CHECKED, outputs=(LOGITS, *caches)))])
    assert "30 caches, of which 10 differ, at worst present.29.key" in text
    assert (text.count("present."), "logits" in text) == (1, True)

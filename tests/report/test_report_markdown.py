import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from report_samples import BAD_INPUT, HOSTILE_NAMES, INSPECTED, PASSED, failed, large

from amp.report.escaping import printable
from amp.report.markdown import to_markdown


def parse(report):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(to_markdown([report]))


@pytest.mark.parametrize(
    ("report", "heading"),
    [
        (PASSED, "## passed: `encoder.onnx`"),
        (BAD_INPUT, "## failed: `gone.onnx`"),
        (INSPECTED, "## inspected: `encoder.onnx`"),
    ],
)
def test_the_verdict_is_the_heading(report, heading):
    assert to_markdown([report]).splitlines()[0] == heading


def test_several_models_get_an_overview_with_the_worst_first():
    text = to_markdown([PASSED, BAD_INPUT])
    assert text.startswith("# failed: 2 models")
    assert "| `encoder.onnx` | passed | 0.0031 | 98.4% | 45.3 MB |" in text
    assert text.index("## failed") < text.index("## passed")


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_names_stay_text(name):
    blocks = parse(failed(name))
    assert [block.type for block in blocks] == [block.type for block in parse(failed())]

    spans = [span for block in blocks for span in block.children or ()]
    assert {span.type for span in spans} == {"text", "code_inline", "strong_open", "strong_close"}
    assert printable(name) in [span.content for span in spans if span.type == "code_inline"]
    # GitHub finds these in any text outside a code span.
    prose = " ".join(span.content for span in spans if span.type == "text")
    assert not re.search(r"[@#$]|://|www\.|GH-|:smile:", prose)


def test_a_command_between_backticks_is_one_code_span():
    blocks = parse(replace(PASSED, advice=("run `amp convert a_b.onnx --data ...`, or `amp record`.",)))
    code = [span.content for block in blocks for span in block.children or () if span.type == "code_inline"]
    assert {"amp convert a_b.onnx --data ...", "amp record"} <= set(code)
    assert not any("`" in content for content in code)


def test_a_large_model_fits_a_comment_with_every_section():
    text = to_markdown([large()])
    assert len(text) < 10_000
    assert "Precision by op type" in text
    assert "and 85 more" in text


def test_many_models_with_long_names_are_cut_between_blocks():
    text = to_markdown([PASSED] * 200 + [replace(failed("重" * 5000), model="worst.onnx")])
    assert len(text.encode()) < 51_000
    assert "## failed: `worst.onnx`" in text
    assert text.count("<details>") == text.count("</details>")
    assert "Cut short" in text.splitlines()[-1]

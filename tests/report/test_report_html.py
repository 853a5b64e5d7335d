import html
import json
import math
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from report_samples import BAD_INPUT, HOSTILE_NAMES, INSPECTED, PASSED, failed, large

from amp.graph.work.census import Census
from amp.report.charts import depth_chart, range_chart
from amp.report.escaping import printable
from amp.report.html_page import to_html
from amp.report.report import TensorRange

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
PROBE = """<script>
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const names = (section) => all("tbody td:first-child", section).map((cell) => cell.textContent);
const search = (section, text) => {
  const input = section.querySelector("input");
  input.value = text;
  input.dispatchEvent(new Event("input"));
  return names(section);
};
document.body.dataset.found = JSON.stringify((() => { %s })());
</script>"""


@pytest.fixture
def in_browser(tmp_path):
    """Opens the page, then returns the value of a JavaScript function body."""
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not on PATH")

    def run(reports, script):
        page = tmp_path / "page.html"
        page.write_text(to_html(reports) + PROBE % script, encoding="utf-8")
        flags = [*CHROMIUM_FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "--window-size=500,900"]
        dom = subprocess.check_output([chromium, *flags, "--dump-dom", page.as_uri()], timeout=120).decode()
        return json.loads(html.unescape(re.search(r'<body data-found="(.*?)"', dom)[1]))

    return run


def with_ranges(*values, dtype="fp16"):
    return replace(PASSED, dtype=dtype, ranges=tuple(TensorRange("t", "Add", v, True) for v in values))


def test_search_finds_one_node_among_20000(in_browser):
    found = in_browser(
        [large()],
        """const [section] = all(".nodes");
        const elements = all("*").length, first = names(section).length;
        section.querySelector("button").click();
        return {
          elements, pages: [first, names(section).length],
          byName: search(section, "NODE_19999"), byWords: search(section, "mul reaches 70123"),
          none: search(section, "absent"), tally: section.querySelector("output").textContent,
        };""",
    )
    assert found.pop("elements") < 15_000
    assert found == {
        "pages": [200, 400],
        "byName": ["/model/layers.399/block/node_19999"],
        "byWords": ["/model/layers.2/block/node_123"],
        "none": [],
        "tally": "0 of 20,000 nodes",
    }


def test_names_stay_text_and_fit_a_narrow_window(in_browser):
    names = [*HOSTILE_NAMES, "long" * 100]
    found = in_browser(
        [failed(name) for name in names],
        """return {
          title: document.title, scripts: all("script:not([type])").length, images: all("img").length,
          names: all(".nodes").map((section) => search(section, "overflows")[0]),
          markup: all(".nodes").map((section) => search(section, "<img").length),
          overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
        };""",
    )
    assert found == {
        "title": f"failed: {len(names)} models",
        "scripts": 2,
        "images": 0,
        "names": [printable(name) for name in names],
        "markup": [1] + [0] * (len(names) - 1),
        "overflow": 0,
    }


def test_the_page_opens_with_the_verdict_and_loads_nothing():
    page = to_html([failed()])
    assert re.search(r"<body>\s*<article[^>]*>\s*<header[^>]*>\s*<h1><strong>failed", page)
    assert re.findall("<h2>(.*)</h2>", page) == [
        "Outputs",
        "Outputs with the state fed back",
        "Range of each tensor",
        "Error along the depth",
        "Precision by op type",
        "Why nodes stay in fp32",
        "Nodes in fp32",
        "Rescaled nodes",
    ]
    assert not re.search(r"src=|href=|url\(|@import|https?:", page)


def test_bad_input_shows_its_problem_and_no_sections():
    page = to_html([BAD_INPUT])
    assert "gone.onnx: no such file" in page
    assert "<h2>" not in page


def test_empty_sections_say_so():
    page = to_html([replace(INSPECTED, census=Census(0, None, False, 0, ()), ranges=(), fp32_nodes=())])
    for expected in ("<strong>inspected", "no multiply-adds", "--data", "No node computes on floats"):
        assert expected in page


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("values", [[0.0], [math.inf], [math.nan], [1.0], [0.0, 5e-324, 1e308, math.inf]])
def test_extreme_values_stay_on_the_chart(values, dtype):
    chart = range_chart(with_ranges(*values, dtype=dtype))
    assert len(chart.dots) == len(values)
    assert all(0 < mark.y < 100 for mark in (*chart.dots, *chart.ticks, *chart.limits))


def test_one_overflow_among_many_tensors_is_drawn_above_the_limit():
    chart = range_chart(with_ranges(*[65000.0] * 9000, 66000.0, *[65000.0] * 9000))
    (overflow,) = [dot for dot in chart.dots if dot.style == "bad"]
    assert len(chart.dots) < 200
    assert (overflow.x, overflow.label) == (50, "t (Add): 66000")
    assert overflow.y < chart.limits[0].y


def test_the_depth_chart_marks_errors_beyond_the_tolerance():
    chart = depth_chart(failed())
    assert [dot.style for dot in chart.dots] == ["low", "bad"]
    assert [limit.label for limit in chart.limits] == ["output tolerance 0.02"]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("mask", [1e9, 1e20, 3.4e38])
def test_one_mask_value_does_not_flatten_the_range_chart(mask, dtype):
    plain, masked = (range_chart(with_ranges(0.01, 1.0, 300.0, *more, dtype=dtype)) for more in ([], [mask]))
    heights = sorted(dot.y for dot in masked.dots)
    assert heights[1:] == sorted(dot.y for dot in plain.dots)
    assert (heights[0], "huge") in masked.ticks

"""What an old onnxruntime's kernels get wrong may cost speed, and no verdict. `.ci/oldest` runs this on the oldest."""

import pytest
from transformers_in_text import attention, feeds

import amp

DECODER = {"kv_heads": 2, "rotary": True, "past": True}


@pytest.mark.parametrize(
    ("mask", "shape", "padding"),
    [
        ("causal and padding", DECODER, "any"),
        ("a window and padding", DECODER, "none"),
        ("causal and padding", {"softcap": True}, "any"),
    ],
)
def test_attention_converts_for_cuda(mask, shape, padding):
    graph = attention(mask, **shape)
    data = [feeds(graph, 2, 5, before=0), feeds(graph, 2, 1, before=7)]
    report = amp.convert(graph, data=data, target="cuda", padding=padding).report
    assert report.verdict == "passed"

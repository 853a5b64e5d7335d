"""The few lines that a command prints: whether the result can be shipped, and what to do next."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from amp.choices import Origin, Verdict
from amp.report import sections, wording
from amp.report.escaping import clipped, log_text
from amp.report.report import Report
from amp.report.wording import Line, count, number
from amp.verification.findings import OutputCheck

MAX_LINES, MAX_WIDTH = 8, 120
_NAME_WIDTH = 50
_FIRST_TO_GET_ROOM = (
    "assumes",
    "problem",
    "next",
    "caveat",
    "no gain",
    "no faster",
    "written",
    "error",
    "expect",
    "note",
)
_MEANINGS = {
    Verdict.PASSED: "is fit to ship",
    Verdict.FAILED: "is not fit to ship",
    Verdict.INCONCLUSIVE: "is not shown to be right",
    Verdict.UNVERIFIED: "was not checked",
}
# What any ordinary input keeps to anyway takes a few words. `statements` in graph/assumptions.py has the full ones.
_ORDINARY = {
    r"one size for |axis \d+ of ": "sizes that match",
    r"only 0 and 1 in ": "masks of 0 and 1",
    r"no negative id in ": "no negative id",
    r"no empty batch": "no empty batch",
}
_PLAINLY = "you ignore the outputs at padding that has no token to attend to"
_IN_THE_HUBS_CACHE = re.compile(r".*models--([^/\\]+?)--([^/\\]+)[/\\]snapshots[/\\]\w+")


def summary(reports: Sequence[Report], encoding: str = "utf-8") -> list[Line]:
    """At most `MAX_LINES`, unless the models alone need more, each of at most `MAX_WIDTH` with its label."""
    reports = wording.worst_reports_first(reports)
    head = _of_one(reports[0]) if len(reports) == 1 else _of_several(reports)
    lines = [Line(label, log_text(text, encoding)) for label, text in (*head, *_conditions(reports))]
    width = MAX_WIDTH - 2 - max(len(label) for label, _ in lines)
    for spare in ("note", "expect"):
        if len(lines) > MAX_LINES and len(reports) == 1:
            lines = [line for line in lines if line.label != spare]

    # Each gets one line, and what room is left goes to those that matter most.
    wanted = [_wrapped(text, width) for _, text in lines]
    granted, room = [1] * len(lines), max(MAX_LINES - len(lines), 0)
    for label in _FIRST_TO_GET_ROOM:
        for index in (index for index, line in enumerate(lines) if line.label == label):
            granted[index] += (extra := min(len(wanted[index]) - 1, room))
            room -= extra
    fitted = []
    for (label, _), rows, share in zip(lines, wanted, granted, strict=True):
        last = textwrap.shorten(" ".join(rows[share - 1 :]), width, placeholder=" ... (--verbose)")
        shown = rows if share == len(rows) else [*rows[: share - 1], last]
        fitted += [Line("" if index else label, row) for index, row in enumerate(shown)]
    return fitted


def as_text(lines: Sequence[Line]) -> str:
    width = max(len(label) for label, _ in lines)
    return "\n".join(f"{label:{width}}  {text}" for label, text in lines)


def _wrapped(text: str, width: int) -> list[str]:
    """No word is split, since a line that began with its second half might be a command to a CI runner."""
    words = (clipped(word, width - 20) for word in text.split(" "))
    return textwrap.wrap(" ".join(words), width, break_long_words=False, break_on_hyphens=False) or [""]


def _of_one(report: Report) -> Iterator[Line]:
    meaning = "is right, but no smaller" if report.verdict == "passed" and _gains_nothing(report) else ""
    name = short_name(report.output if report.command == "verify" and report.output else report.model)
    name = clipped(name, _NAME_WIDTH)
    yield Line(report.verdict, f"{name} {meaning or _MEANINGS[report.verdict]}: {_setting(report)}{_evidence(report)}")
    if report.census:
        yield Line("size", sections.size_and_work(report))
    if error := _error(report):
        yield Line("error", error)
    if report.bits and report.verification and report.verification.outputs and not report.problems:
        yield Line("expect", wording.expectation(report.verification.outputs[0]))


def _of_several(reports: Sequence[Report]) -> Iterator[Line]:
    verdicts = [report.verdict for report in reports]
    tally = ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in dict.fromkeys(verdicts))
    parts = [f"{len(reports)} models: {tally}", *dict.fromkeys(_setting(each) for each in reports if each.census)]
    if all(report.census and report.original_size for report in reports):
        now = sum(report.census.size for report in reports if report.census)
        parts.append(sections.size_change(now, sum(report.original_size or 0 for report in reports)))
    yield Line(verdicts[0], "; ".join(parts))
    folder = _common_folder([report.model for report in reports])
    names = [clipped(report.model.removeprefix(folder), 36) for report in reports]
    for name, report in zip(names, reports, strict=True):
        parts = [wording.size(report.census.size)] if report.census else []
        if report.census and report.census.work_share:
            parts.append(f"{wording.percent(report.census.work_share)} in 16 bits")
        parts += [f"error {_beside_limit(check)}" for check in _checks(report)[:1]]
        yield Line(report.verdict, f"{name:{max(map(len, names))}}  {'; '.join(parts)}".rstrip())


def _conditions(reports: Sequence[Report]) -> Iterator[Line]:
    """`reports` has the gravest first, and that is the one whose findings are told."""
    gravest, found = reports[0], reports[0].verification
    which = f"{Path(gravest.model).name}: " * (len(reports) > 1)
    if gravest.problems:
        origin = [found.first_bad_tensor] if found and found.first_bad_tensor else []
        yield Line("problem", which + "; ".join([gravest.problems[0], *origin, *gravest.problems[1:]]))
    elif found and found.doubts:
        yield Line("caveat", which + "; ".join(found.doubts))
    if gravest.no_gain and not gravest.problems:
        yield Line(sections.gain_label(gravest), which + gravest.no_gain)
    written = [report.output for report in reports if report.output]
    assumes = _assumptions([text for report in reports for text in report.assumes])
    if assumes and (written or not gravest.problems):
        yield Line("assumes", assumes)
    if written and gravest.command == "convert":
        place = written[0] if len(written) == 1 else _common_folder(written) or ", ".join(written)
        releases = [report.oldest_onnxruntime for report in reports if report.oldest_onnxruntime]
        newest = max(releases, key=lambda release: [int(part) for part in release.split(".")], default=None)
        needs = f", for onnxruntime {newest} or later" if newest not in (None, "1.0") else ""
        yield Line("written", f"{place}{needs}")
    if notes := dict.fromkeys(note for report in reports for note in report.notes if note not in report.minor_notes):
        yield Line("note", "; ".join(notes))
    if gravest.advice:
        yield Line("next", gravest.advice[0])


def _gains_nothing(report: Report) -> bool:
    return bool(report.no_gain) and sections.gain_label(report) == "no gain"


def _setting(report: Report) -> str:
    return wording.number_format(report) + f" for {report.target}" * (report.target != "onnx")


def _evidence(report: Report) -> str:
    if (found := report.verification) is None:
        return ""
    kind = "" if found.data == Origin.GIVEN else f"{found.data.replace(' ', '-')} "
    how = "emulated" if found.arithmetic.startswith("emulated") else "run"
    return f", {how} on {count(found.samples, f'{kind}sample')}"


def _checks(report: Report) -> list[OutputCheck]:
    """The worst first, whether on a sample or with the state fed back."""
    found = report.verification
    return wording.worst_first([*found.outputs, *(found.state.outputs if found.state else ())]) if found else []


def _beside_limit(check: OutputCheck) -> str:
    return number(check.error) + ("" if check.tolerance is None else f" (limit {number(check.tolerance)})")


def _error(report: Report) -> str:
    found, parts = report.verification, []
    if found and found.metric:
        parts.append(wording.metric_result(found.metric))
    for check in _checks(report)[:1]:
        worst = f"{_beside_limit(check)} at worst, in {clipped(check.name, 40)}"
        parts.append(", ".join([worst, *wording.in_users_units(check)]))
    if found and found.state and found.state.tokens:
        parts.append(f"{found.state.agreeing_tokens:,} of {count(found.state.tokens, 'generated token')} agree")
    return "; ".join(parts)


def _assumptions(texts: Sequence[str]) -> str:
    """The unusual ones come first, without their explanations."""
    ordinary = [short for start, short in _ORDINARY.items() if any(re.match(start, text) for text in texts)]
    unusual = [text for text in dict.fromkeys(texts) if not re.match("|".join(_ORDINARY), text)]
    unusual = [_PLAINLY if "keys are all masked" in text else text for text in unusual]
    unusual = [re.sub(r" \((?!--)[^)]*\)|[:;] .*|, so that .*", "", text) for text in unusual]
    return "; ".join([*unusual, *([f"ordinary inputs: {', '.join(ordinary)}"] if ordinary else [])])


def short_name(model: str) -> str:
    """A model from the Hub goes by its repository's name."""
    name = _IN_THE_HUBS_CACHE.sub(r"\1/\2", model)
    return name.removesuffix("/onnx/model.onnx") if name != model else model


def _common_folder(paths: list[str]) -> str:
    """With the separator at its end, or empty."""
    return re.sub(r"[^/\\]*$", "", os.path.commonprefix(paths))  # noqa: RUF071, as it is cut at a separator

"""Reports as versioned JSON. The dataclasses are the schema."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from amp import files
from amp.choices import Dtype
from amp.codec import decode, encode
from amp.report.report import Report
from amp.report.wording import worst_verdict

FORMAT = "amp-report"
VERSION = 1


def to_json(reports: Sequence[Report]) -> str:
    """ASCII text that ends in a newline."""
    header = {"format": FORMAT, "version": VERSION, "verdict": worst_verdict(reports)}
    body = encode(reports[0]) if len(reports) == 1 else {"reports": encode(reports)}
    text = json.dumps(header | body, indent=2, allow_nan=False)
    # --json may go to a CI log, where the runner obeys "##[command]" anywhere in a line.
    return text.replace("##", "#\\u0023") + "\n"


def load_reports(path: files.PathLike) -> list[Report]:
    return files.parse(Path(path), _from_json)


def _from_json(text: str) -> list[Report]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"not an amp report: not JSON: {error}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'not an amp report: it lacks "format": "{FORMAT}"')
    version = decode(int, document.get("version"), "version")
    if version > VERSION:
        raise ValueError(f"the report has version {version} and this amp reads up to {VERSION}; upgrade amp")
    if "reports" in document:
        reports: list[Report] = decode(list[Report], document["reports"], "reports")
    else:
        reports = [decode(Report, document, "report")]
    for report in reports:
        decode(Dtype, report.dtype, "dtype")
    return reports

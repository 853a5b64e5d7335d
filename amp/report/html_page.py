"""Reports as one HTML page that needs no network."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import jinja2

from amp.report import bit_charts, charts, sections, tables, wording
from amp.report.escaping import printable
from amp.report.report import Report


def to_html(reports: Sequence[Report]) -> str:
    return _page().render(
        reports=wording.worst_reports_first(reports),
        bit_charts=bit_charts,
        charts=charts,
        sections=sections,
        tables=tables,
        wording=wording,
        node_rows=_node_rows,
    )


@cache
def _page() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("amp.report", "page"),
        autoescape=True,
        finalize=_finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("page.html")


def _finalize(value: object) -> object:
    # Markup, a subclass of str, is the template's own output.
    return printable(value) if type(value) is str else value


def _node_rows(report: Report) -> list[list[str]]:
    return [[printable(text) for text in (n.name, n.op_type, n.rule, n.reason)] for n in report.fp32_nodes]

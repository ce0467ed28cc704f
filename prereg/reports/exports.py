"""The gates and cells as CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from prereg.analysis.verdict import Verdict
from prereg.reports.formatting import (
    escape_control_characters,
    format_cell_note,
    format_figures,
    format_gate_reason,
    format_levels,
    format_remarks,
    format_standing,
)
from prereg.reports.plan_text import Section

type Table = tuple[str, Sequence[str], list[Sequence[str]]]

GATE_COLUMNS = ("gate", "at", "verdict", "standing", "deciding cell", "because")
CELL_COLUMNS = ("test", "at", "n", "clusters", "estimate", "interval", "p", "adjusted p", "note")
CSV_FIELDS = (
    *("family", "test", "at", "statistic", "n", "clusters", "estimate", "ci_low", "ci_high"),
    *("p", "p_adjusted", "standardised_effect", "share_improved", "concordant_seeds", "seeds"),
    *("interval", "method", "inflation", "imported", "reason", "missing_rows", "filtered_rows"),
)

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\textquotedbl{}",
}


def export_tables(verdict: Verdict) -> dict[str, str]:
    """Return the content of each table file of `verdict`, by file name."""
    gates = [_build_gate_table(verdict)] if verdict.gates else []
    families = list(_iter_family_tables(verdict))
    records = ([getattr(cell, field) for field in CSV_FIELDS] for cell in verdict.cells)
    cells = [[format_levels(v) if isinstance(v, dict) else v for v in record] for record in records]
    return {
        "gates.csv": _render_csv(GATE_COLUMNS, _build_gate_table(verdict)[2]),
        "cells.csv": _render_csv(CSV_FIELDS, cells),
        "gates.md": "\n".join(map(_render_markdown, gates)),
        "cells.md": "\n".join(map(_render_markdown, families)),
        "gates.tex": "\n".join(map(_render_latex, gates)),
        "cells.tex": "\n".join(map(_render_latex, families)),
    }


def render_plan_markdown(sections: Sequence[Section]) -> str:
    blocks = [
        block
        for index, section in enumerate(sections)
        for block in (
            f"{'##' if index else '#'} {_escape_markdown(section.title)}",
            *map(_escape_markdown, section.paragraphs),
        )
    ]
    return "\n\n".join(blocks) + "\n"


def _build_gate_table(verdict: Verdict) -> Table:
    rows: list[Sequence[str]] = [
        (
            g.name,
            format_levels(g.at),
            g.verdict,
            format_standing(g),
            f"{g.cell.test} {format_levels(g.cell.at)}".strip(),
            format_gate_reason(g),
        )
        for g in verdict.gates
    ]
    return "Gates", GATE_COLUMNS, rows


def _iter_family_tables(verdict: Verdict) -> Iterator[Table]:
    for family, members in groupby(verdict.cells, lambda cell: cell.family):
        cells = list(members)
        rows: list[Sequence[str]] = [
            (
                c.test,
                format_levels(c.at),
                *format_figures(c),
                format_cell_note(c),
            )
            for c in cells
        ]
        yield f"Family {family}{format_remarks(cells)}", CELL_COLUMNS, rows


def _render_csv(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return CSV. Text that a spreadsheet would evaluate as a formula gets an apostrophe."""

    def escape_formula(value: object) -> object:
        if not isinstance(value, str):
            return value
        return re.sub(r"^(?=[=+\-@])", "'", _to_one_line(value))

    file = io.StringIO()
    csv.writer(file).writerows([header, *([*map(escape_formula, row)] for row in rows)])
    return file.getvalue()


def _render_markdown(table: Table) -> str:
    title, header, rows = table
    lines = [header, ["---"] * len(header), *([*map(_escape_markdown, row)] for row in rows)]
    return f"### {_escape_markdown(title)}\n\n" + "".join(f"| {' | '.join(r)} |\n" for r in lines)


def _render_latex(table: Table) -> str:
    title, header, rows = table
    head, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in (header, *rows))
    return "\n".join(
        [
            r"\begin{table}",
            rf"\caption{{{_escape_latex(title)}}}",
            rf"\begin{{tabular}}{{{'l' * len(header)}}}",
            *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}",
            "\\end{table}\n",
        ]
    )


def _escape_markdown(text: str) -> str:
    """Escape `text`, except an underscore inside a word and a minus before a digit."""
    pattern = r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?!\d)"
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", re.sub(pattern, r"\\\g<0>", _to_one_line(text)))


def _escape_latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in _to_one_line(text))


def _to_one_line(text: str) -> str:
    return escape_control_characters(" ".join(text.split()))

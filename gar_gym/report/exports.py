"""Tables as CSV and LaTeX, in which names stay text."""

from __future__ import annotations

import csv
import io
import re

from gar_gym.report.tables import Table

_LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row it would be an argument of the last row's end
    "*": "{*}",
    "\n": " ",
    "\r": " ",
}


def as_csv(table: Table) -> str:
    """A spreadsheet would run a cell that starts like a formula, so such a cell gets an apostrophe."""

    def cell(text: str) -> str:
        formula = re.match(r"\s*[=+\-@]|[\t\r]", text) and not re.fullmatch(r"[+-][\d.]+", text)
        return f"'{text}" if formula else text

    file = io.StringIO()
    csv.writer(file).writerows([map(cell, row) for row in (table.headers, *table.rows)])
    return file.getvalue()


def as_latex(table: Table) -> str:
    """A ``tabular`` that needs ``booktabs``."""
    head, *body = (
        " & ".join(text.translate(str.maketrans(_LATEX)) for text in row) + r" \\"
        for row in (table.headers, *table.rows)
    )
    columns = "l" * table.labels + "r" * (len(table.headers) - table.labels)
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            head,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
            "",
        ]
    )

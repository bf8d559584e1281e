"""Tables as CSV and LaTeX, in which names stay text."""

from __future__ import annotations

import csv
import io
import re

from gar_gym.report.tables import Table

_RANGE = re.compile(r"(\S+) \[(\S+), (\S+)\](.*)")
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
    """A range gets columns for its ends.

    A cell that a spreadsheet would run as a formula gets an apostrophe.
    """

    def cell(text: str) -> str:
        formula = re.match(r"\s*[=+\-@]|[\t\r]", text) and not re.fullmatch(r"[+-][\d.]+(e[+-]\d+)?", text)
        return f"'{text}" if formula else text

    columns = []
    for number, (header, *cells) in enumerate(zip(table.headers, *table.rows, strict=True)):
        found = [_RANGE.fullmatch(text) if number >= table.labels else None for text in cells]
        columns.append(
            [header, *(each[1] + each[4] if each else text for each, text in zip(found, cells, strict=True))]
        )
        for group, end in ((2, "low"), (3, "high")) if any(found) else ():
            columns.append([f"{header}, {end}", *(each[group] if each else "" for each in found)])
    csv.writer(file := io.StringIO()).writerows(map(cell, row) for row in zip(*columns, strict=True))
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

"""One self-contained page for a run, with each figure and table as files beside it."""

from __future__ import annotations

import base64
import html
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from gar_gym.report.answers import answers
from gar_gym.report.closed_loop import closed_loop
from gar_gym.report.exports import as_csv, as_latex
from gar_gym.report.figures import FIGURES
from gar_gym.report.runs import Finding, findings
from gar_gym.report.tables import ANALYSES, Table, fit_summaries
from gar_gym.support import storage
from gar_wrappers.names import file_name

PAGE, FILES = "report.html", "report"
_MARK = '<meta name="generator" content="gar-gym">'
_HEADINGS = {
    "results": "Success and speed",
    "diagnosis": "How Gaussian is the teacher?",
    "moments": "How good are the readouts?",
    "covariance": "Does the covariance need to depend on the context?",
    "sweep": "How much data is needed?",
    "losses": "What does the loss change?",
    "identities": "What does the velocity field know?",
    "features": "How do the features change with time?",
    "diversity": "How varied is the behaviour?",
    "finetuning": "Fine-tuning",
}


@dataclass
class _Section:
    heading: str
    about: str = ""
    tables: list[tuple[str, Table]] = field(default_factory=list)
    figures: list[tuple[str, str, str, float]] = field(default_factory=list)


def write_report(run: str | Path) -> Path:
    """Write ``report.html`` and ``report/`` in a run's folder, over an earlier one, and return the page."""
    run = Path(run)
    found = findings(run)
    earlier = (run / PAGE).read_text("utf-8", "replace") if (run / PAGE).is_file() else ""
    if _MARK not in earlier:
        for name in (PAGE, FILES):  # someone else's
            storage.require_vacant(run / name)
    files: dict[str, bytes] = {}
    sections = []
    for finding in (each for each in found if each.kind != "policy"):
        with storage.reading(finding.path):
            sections.append(_section(finding, files))
    with storage.reading(run):
        if policies := {
            each.place or run.resolve().name: each.content for each in found if each.kind == "policy"
        }:
            sections.append(
                _Section("How were the policies made?", tables=_export([fit_summaries(policies)], "", files))
            )
        opening = answers(found)
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__ or "", "."), autoescape=True)
    page = templates.get_template("page.html").render(
        title=run.resolve().name, answers=opening, sections=sections, folder=FILES
    )
    # Only what the earlier page linked to is ours to remove.
    for name in {
        html.unescape(each) for each in re.findall(f'<a href="{FILES}/([^"/]+)">', earlier)
    } - files.keys():
        (run / FILES / name).unlink(missing_ok=True)
    storage.write_bytes(run / PAGE, page.encode())
    for name, content in files.items():
        storage.write_bytes(run / FILES / name, content)
    return run / PAGE


def _section(finding: Finding, files: dict[str, bytes]) -> _Section:
    content, prefix = finding.content, f"{file_name(finding.place)}-" if finding.place else ""
    about = [f"{key.capitalize()}: {content[key]}." for key in ("teacher", "environment") if content.get(key)]
    about += [
        f"Unfinished: {name} has {done} episodes." for name, done in content.get("unfinished", {}).items()
    ]
    section = _Section(
        _HEADINGS[finding.kind], " ".join([*([f"From {finding.place}."] * bool(finding.place)), *about])
    )
    tables = (
        closed_loop(content["policies"])
        if finding.kind == "results"
        else ANALYSES.get(finding.kind, lambda _: [])(content)
    )
    section.tables = _export(tables, prefix, files)
    for name, caption, figure in FIGURES.get(finding.kind, lambda _: iter(()))(content):
        for suffix in ("pdf", "png"):
            files[f"{prefix}{name}.{suffix}"] = _drawn(figure, suffix)
        image = base64.b64encode(files[f"{prefix}{name}.png"]).decode()
        section.figures.append((prefix + name, caption, image, 100 * figure.get_figwidth()))
    return section


def _export(tables: Iterable[Table], prefix: str, files: dict[str, bytes]) -> list[tuple[str, Table]]:
    named = [(prefix + table.name, table) for table in tables]
    for name, table in named:
        files[f"{name}.csv"], files[f"{name}.tex"] = (
            as_csv(table).encode("utf-8-sig"),
            as_latex(table).encode(),
        )
    return named


def _drawn(figure: Figure, suffix: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=suffix, dpi=170)
    return file.getvalue()

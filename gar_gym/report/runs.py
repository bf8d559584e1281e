"""What a run's folder holds."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from gar_gym.evaluation.results import read_results
from gar_gym.report.tables import ANALYSES
from gar_gym.support import storage


def write_analysis(run: Path, name: str, result: Mapping[str, Any]) -> None:
    """Add ``<name>.json`` to a run, where ``name`` is one of ``ANALYSES``."""
    storage.write_manifest(run, name, {"result": result})


@dataclass(frozen=True)
class Finding:
    """One file's content. ``place`` is its folder within the run, or empty."""

    kind: str
    place: str
    path: Path
    content: Mapping[str, Any]


def findings(run: Path) -> list[Finding]:
    """Evaluations first, then analyses, fine-tunings and fits; in each, the run's own before its folders'."""
    if not run.is_dir():
        raise FileNotFoundError(f"No run at {run}.")
    found, folders = [], sorted(_folders(run), key=lambda folder: (len(folder.parts), folder))
    for kind, folder in product(("results", *ANALYSES, "finetuning", "policy"), folders):
        path, place = folder / f"{kind}.json", "/".join(folder.relative_to(run).parts)
        if kind == "results" and (is_ours(path) or is_ours(path := folder / "evaluation.json")):
            found.append(Finding(kind, place, path, read_results(folder)))
        elif kind != "results" and is_ours(path):
            content = storage.read_manifest(folder, kind)
            found.append(Finding(kind, place, path, content.get("result", content)))
    if not found:
        raise FileNotFoundError(
            f"{run} holds no evaluation, analysis or policy. Give commands --out {run}/NAME."
        )
    return found


def _folders(run: Path) -> Iterator[Path]:
    seen = set()
    for folder, within, _ in os.walk(run, followlinks=True):
        is_new = (real := Path(folder).resolve()) not in seen
        seen.add(real)
        within[:] = sorted(name for name in within if is_new and not name.startswith("."))
        yield from [Path(folder)] * is_new


def is_ours(path: Path) -> bool:
    """Another program may have left a file of the same name. One that does not parse may be ours, damaged."""
    if not path.is_file() or path.stat().st_size > storage.MAX_JSON_BYTES:
        return False
    try:
        content = json.loads(raw := path.read_bytes())
    except ValueError:
        return b'"gar-' in raw or not raw.strip()
    return isinstance(content, dict) and content.get("format") == f"gar-{path.stem}"

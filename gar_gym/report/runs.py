"""What a run's folder holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gar_gym import storage
from gar_gym.report.tables import ANALYSES

_DEPTH = 3


def write_analysis(
    run: Path, name: str, result: Mapping[str, Any], settings: Mapping[str, Any] | None = None
) -> None:
    """Add ``<name>.json`` to a run: one of ``diagnosis``, ``identities``, ``features``, ``moments``,
    ``covariance``, ``sweep``, ``losses`` and ``diversity``."""
    storage.write_manifest(run, name, {"settings": settings, "result": result})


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
    found = []
    for kind in ("results", *ANALYSES, "finetuning", "policy"):
        for path in (
            path for depth in range(_DEPTH) for path in sorted(run.glob("*/" * depth + f"{kind}.json"))
        ):
            place = path.parent.relative_to(run)
            # Another program may have left a file of the same name.
            if b'"gar-' in path.read_bytes()[:80] and not any(part.startswith(".") for part in place.parts):
                content = storage.read_manifest(path.parent, kind)
                found.append(Finding(kind, "/".join(place.parts), path, content.get("result", content)))
    if not found:
        raise FileNotFoundError(
            f"{run} holds no evaluation, analysis or policy. Give commands --out {run}/NAME."
        )
    return found

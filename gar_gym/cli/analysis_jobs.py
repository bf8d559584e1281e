"""What each analysis depends on, so that a run never shows one of other inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gar_gym.distillation import Bank
from gar_gym.report.runs import is_ours
from gar_gym.report.tables import ANALYSES
from gar_gym.support import storage
from gar_gym.support.jobs import Job
from gar_wrappers.contents import content_hash, file_digest
from gar_wrappers.identity import differences


def bank_identity(bank: Bank) -> str:
    return content_hash([file_digest(path) for path in sorted(bank.folder.glob("*-*.safetensors"))])


def recorded(job: Job) -> dict[str, Any] | None:
    """The run's manifest of this very analysis, if it has one that records its inputs."""
    earlier = job.resume(alone=False)
    if earlier and "teacher" not in earlier:  # as in format 1, and the demo's
        _require_same_settings(job, earlier.get("settings") or {})
        return None
    return earlier


def require_one_teacher(run: Path, teacher: Mapping[str, Any]) -> None:
    """A report presents a run's analyses as those of one teacher."""
    for name in (name for name in ANALYSES if is_ours(run / f"{name}.json")):
        Job(run, name, {"teacher": teacher}).resume(alone=False)


def write(job: Job, result: Mapping[str, Any], **notes: Any) -> None:
    """An earlier result that could not be checked is kept beside it."""
    if job.has_begun:
        path = job.folder / f"{job.kind}.json"
        storage.write_bytes(path.with_suffix(f".{file_digest(path)[:8]}.json"), path.read_bytes())
    job.write(**notes, result=result)


def renamed(result: Any, earlier: Sequence[str], now: Sequence[str]) -> Any:
    """Policies are named by their paths, which differ from one directory to another."""
    names = dict(zip(earlier, now, strict=True))

    def rename(part: Any, key: str = "") -> Any:
        if isinstance(part, list):
            return [rename(each) for each in part]
        if isinstance(part, dict):
            keys = names if key in ("fits", "successes") else {}
            return {keys.get(name, name): rename(each, name) for name, each in part.items()}
        return names.get(part, part) if key == "policy" else part

    return rename(result)


def _require_same_settings(job: Job, settings: Mapping[str, Any]) -> None:
    known = {
        key: job.identity[key]
        for key in ("seed", "contexts", "samples", "scenes", "runs")
        if key in job.identity
    }
    if changed := differences(settings, {**known, "teacher": job.identity["teacher"]["weights"]}):
        job.refuse(changed)

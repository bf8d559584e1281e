"""Folders of JSON and safetensors: versioned, written atomically, never written over."""

from __future__ import annotations

import json
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

FORMAT_VERSION = 1
_SCRATCH = ".*.partial"  # what a killed writer leaves behind


class OutputExistsError(FileExistsError, ValueError):
    """The output folder holds an earlier result, which was left untouched."""


def require_vacant(folder: Path, ours: str = _SCRATCH) -> None:
    """Refuse a path that is anything but missing, or a folder with nothing but what matches ``ours``."""
    if folder.exists() and not (
        folder.is_dir() and all(path.match(ours) or path.match(_SCRATCH) for path in folder.iterdir())
    ):
        raise OutputExistsError(
            f"{folder} already exists and is not empty. It was left as it is: "
            "choose another output folder, or delete this one."
        )


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside ``path``, which takes its name only if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.unlink(missing_ok=True)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill, whose files appear at ``folder`` only once all are written."""
    require_vacant(folder)
    if not folder.exists():
        with _staged(folder) as scratch:
            scratch.mkdir()
            yield scratch
        return
    # An existing folder may be a mount point or the working directory, so it is filled, not replaced.
    with TemporaryDirectory(prefix=".", suffix=".partial", dir=folder) as name:
        yield Path(name)
        for path in sorted(Path(name).iterdir(), key=lambda path: path.suffix == ".json"):  # manifests last
            path.replace(folder / path.name)


def write_bytes(path: Path, content: bytes) -> None:
    with _staged(path) as scratch:
        scratch.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    plain = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    write_bytes(path, safetensors.torch.save(plain))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure to make sense of ``path`` as damage to it."""
    try:
        yield
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is truncated or damaged ({type(error).__name__}: {error}).") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    with reading(path):
        tensors = safetensors.torch.load(path.read_bytes())
        for name, tensor in tensors.items():
            if not torch.isfinite(tensor).all():
                raise ValueError(f"{name} contains NaN or infinity")
    return tensors


def write_manifest(folder: Path, kind: str, content: Mapping[str, Any]) -> None:
    """Write ``<kind>.json``, which marks ``folder`` as a policy, bank, teacher or evaluation."""
    write_json(folder / f"{kind}.json", {"format": f"gar-{kind}", "version": FORMAT_VERSION, **content})


def read_manifest(folder: Path, kind: str) -> dict[str, Any]:
    path = folder / f"{kind}.json"
    if not path.is_file():
        raise FileNotFoundError(f"No {kind} at {folder}: expected a folder that holds {path.name}.")
    with reading(path):
        content = json.loads(path.read_bytes())
        found, version = content["format"], content["version"]
    if found != f"gar-{kind}":
        raise ValueError(f"{path} is not a gar-gym {kind}: its format is {found!r}.")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version!r}, and this gar-gym reads version {FORMAT_VERSION}. "
            "Upgrade gar-gym."
        )
    return {key: value for key, value in content.items() if key not in ("format", "version")}


def require_resumable(folder: Path, kind: str, settings: Mapping[str, Any]) -> None:
    """Refuse a folder unless it is vacant or holds work with these same settings."""
    if not (folder / f"{kind}.json").is_file():
        return require_vacant(folder)
    earlier = read_manifest(folder, kind)
    changed = [key for key, value in json.loads(json.dumps(settings)).items() if earlier.get(key) != value]
    if changed:
        raise OutputExistsError(
            f"{folder} already holds an earlier {kind}, which differs in: {', '.join(changed)}. "
            "It was left as it is: repeat its settings to resume it, or choose another output folder."
        )


def start_or_resume(folder: Path, kind: str, settings: Mapping[str, Any]) -> None:
    """Mark ``folder`` as holding work with these settings. Call it once there is something to write."""
    require_resumable(folder, kind, settings)
    if not (folder / f"{kind}.json").is_file():
        with new_folder(folder) as scratch:
            write_manifest(scratch, kind, settings)

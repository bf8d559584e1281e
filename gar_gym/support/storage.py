"""Folders of JSON and safetensors: versioned, written atomically, never written over."""

from __future__ import annotations

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch
from torch import Tensor

FORMAT_VERSION = 2
MAX_JSON_BYTES, MAX_TENSOR_BYTES = 2**26, 2**31
_SCRATCH = ".*.partial"  # what a killed writer leaves behind
_DAMAGE = (
    safetensors.SafetensorError,
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)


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
def _locked(folder: Path) -> Iterator[Path]:
    """Yield a scratch path of its own: within the folder, or beside one that is yet to be made.

    The system frees the lock of a process that is killed.
    """
    target = folder.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    name = f".{zlib.crc32(os.fsencode(target.name)):08x}.partial"
    scratch = target / ".new.partial" if target.exists() else target.with_name(name)
    held = filelock.FileLock(lock := scratch.with_suffix(".lock.partial"), timeout=0)
    try:
        held.acquire()
    except filelock.Timeout:
        raise OutputExistsError(
            f"Another process is writing to {folder}. Wait for it, or choose another output folder."
        ) from None
    try:
        yield scratch
    finally:
        with suppress(OSError):
            lock.unlink()
        held.release()


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Refuse a second writer to a folder that fills over time. One that stays empty is not left behind."""
    if folder.is_file():
        require_vacant(folder)
    if is_new := not folder.exists():
        with _locked(folder):
            folder.mkdir(exist_ok=True)
    try:
        with _locked(folder):
            yield
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill, whose files appear at ``folder`` only once all are written."""
    require_vacant(folder)
    target = folder.resolve()
    with _locked(folder) as scratch:
        require_vacant(folder)
        shutil.rmtree(scratch, ignore_errors=True)  # a killed writer's
        scratch.mkdir()
        try:
            yield scratch
            if scratch.parent != target:
                scratch.replace(target)
                return
            # An existing folder may be a mount point or the working directory, so it is filled, not replaced.
            for path in sorted(scratch.iterdir(), key=lambda path: path.suffix == ".json"):  # manifests last
                path.replace(target / path.name)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def write_bytes(path: Path, content: bytes) -> None:
    """The file takes its name only once it is whole, and on the disk."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


def read_bytes(path: Path, limit: int) -> bytes:
    if (size := path.stat().st_size) > limit:
        raise ValueError(f"it has {size / 2**20:,.0f} MB, and the limit is {limit // 2**20:,} MB")
    return path.read_bytes()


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
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is truncated or damaged ({type(error).__name__}: {error!s:.500})."
        ) from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    with reading(path):
        tensors = safetensors.torch.load(read_bytes(path, MAX_TENSOR_BYTES))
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
        content = json.loads(read_bytes(path, MAX_JSON_BYTES))
        found, version = content["format"], content["version"]
    if found != f"gar-{kind}":
        raise ValueError(f"{path} is not a gar-gym {kind}: its format is {found!r}.")
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version!r}, and this gar-gym reads up to {FORMAT_VERSION}. "
            "Upgrade gar-gym."
        )
    return {key: value for key, value in content.items() if key not in ("format", "version")}

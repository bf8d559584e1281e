"""Folders that may be on the Hugging Face Hub."""

from __future__ import annotations

import re
from pathlib import Path

_NOT_NEEDED = ["*.pt", "*.pth", "*.bin", "*.onnx", "*.mp4", "*.gif"]  # such as an optimiser's state


def fetch(kind: str, name: str | Path, revision: str | None = None) -> Path:
    """A local folder as it is; or ``owner/name`` or ``owner/name/folder``, downloaded to the Hub's cache."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    named = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:/(.+))?", name) if isinstance(name, str) else None
    if not named or Path(path.parts[0]).is_dir():
        raise FileNotFoundError(f"No {kind} at {name}.")
    from huggingface_hub import snapshot_download  # slow to import

    repository, inner = named[1], named[2] or ""
    try:
        wanted = f"{inner}/*" if inner else None
        home = snapshot_download(
            repository, revision=revision, allow_patterns=wanted, ignore_patterns=_NOT_NEEDED
        )
    except (OSError, ValueError) as error:
        raise FileNotFoundError(f"{name} is not a folder, and the Hub did not supply it: {error}") from error
    return Path(home, inner)


def pinned(name: str | Path, folder: Path) -> tuple[str, str | None]:
    """A name and revision that will give what ``fetch`` gave, from any directory and at any time."""
    if Path(name).expanduser().is_dir():
        return str(Path(name).expanduser().resolve()), None
    return str(name), folder.parts[-len(Path(name).parts) + 1]

"""Work that resumes in a folder, which it shares only with the very same work."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from gar_gym.support import storage
from gar_wrappers.identity import differences


class OtherJobError(storage.OutputExistsError):
    pass


@dataclass(frozen=True)
class Job:
    """Its manifest, ``<kind>.json``, holds its identity: what the result depends on, by content.

    Whatever cannot be known by content is checked by doing a little of the work again, and then ``refuse``.

    Attributes:
        migrate: Brings the manifest of an earlier release to the form of ``identity``.
    """

    folder: Path
    kind: str
    identity: Mapping[str, Any]
    migrate: Callable[[dict[str, Any]], dict[str, Any]] = dict

    @property
    def has_begun(self) -> bool:
        return (self.folder / f"{self.kind}.json").is_file()

    def resume(self, alone: bool = True) -> dict[str, Any] | None:
        """The manifest of the same job, or None if there is none. It refuses a folder that holds other work.

        Args:
            alone: Whether the job has the folder to itself.
        """
        if not self.has_begun:
            if alone:
                storage.require_vacant(self.folder)
            return None
        earlier = storage.read_manifest(self.folder, self.kind)
        with storage.reading(self.folder / f"{self.kind}.json"):
            earlier = self.migrate(earlier)
        if changed := differences(earlier, self.identity):
            self.refuse(changed)
        return earlier

    def refuse(self, changed: Sequence[str]) -> NoReturn:
        raise OtherJobError(
            f"{self.folder} already holds an earlier {self.kind}, which differs in: {', '.join(changed)}. "
            "It was left as it is: repeat what it was run with to resume it, or choose another output folder."
        )

    def begin(self, **notes: Any) -> None:
        """Claim the folder, once there is something to write. ``notes`` may differ when the work resumes."""
        if not self.has_begun:
            self.write(**notes)

    def write(self, **notes: Any) -> None:
        storage.write_manifest(self.folder, self.kind, {**self.identity, **notes})

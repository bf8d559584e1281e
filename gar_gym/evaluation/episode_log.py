"""An evaluation's episodes on disk, a line each, so that it survives interruption."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from gar_gym import storage
from gar_wrappers.recorder import Episode, Start


class EpisodeLog:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        storage.require_resumable(folder, "evaluation", settings)
        self._folder, self._settings, self._path = folder, settings, folder / "episodes.jsonl"

    def open(self) -> None:
        """Claim the folder, before anything else is written to it."""
        storage.start_or_resume(self._folder, "evaluation", self._settings)

    def finished(self, name: str) -> dict[Start, Episode]:
        """One policy's episodes. Its crashed ones are struck from the file, since they will be run again."""
        if not self._path.exists():
            return {}
        content = self._path.read_bytes()
        lines = content.splitlines(keepends=True)[: content.count(b"\n")]  # a kill can leave half a line
        kept, episodes = [], {}
        with storage.reading(self._path):
            for line in lines:
                record = json.loads(line)
                if record.pop("policy") == name:
                    episode = Episode(**record)
                    if episode.crash:
                        continue
                    episodes[episode.start] = episode
                kept.append(line)
        if (whole := b"".join(kept)) != content:
            storage.write_bytes(self._path, whole)
        return episodes

    def append(self, name: str, episode: Episode) -> None:
        if not self._path.exists():
            self.open()
        fields = {key: value for key, value in vars(episode).items() if value is not None or key == "success"}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"policy": name, **fields}) + "\n")

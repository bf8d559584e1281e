"""An evaluation's episodes on disk, a line each, so that it survives interruption."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gar_gym.support import storage
from gar_wrappers.recorder import Episode, Start
from gar_wrappers.traces import Trace

EPISODES, TRACES = "episodes.jsonl", "traces.jsonl"


class EpisodeLog:
    """Reading it changes nothing.

    Attributes:
        episodes: Each policy's, by its name in this folder. Those of format 1 have no trace.
        contents: Of each task's environment, in which all of that task's traces hold.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._is_tidy = folder, False
        self.episodes: dict[str, dict[Start, Episode]] = defaultdict(dict)
        self.contents: dict[Any, dict[str, str]] = {}
        with storage.reading(folder / EPISODES):
            for line in _lines(folder / EPISODES):
                name, episode = line.pop("policy"), Episode(**line)
                self.episodes[name][episode.start] = episode
        with storage.reading(folder / TRACES):
            for line in _lines(folder / TRACES):
                if "contents" in line:
                    self.contents[line["task"]] = line["contents"]
                elif found := self.episodes.get(line["policy"], {}).get(Start(line["task"], line["index"])):
                    found.trace = Trace.from_json(line["trace"])

    def append(self, name: str, episode: Episode) -> None:
        """Record it, in place of any earlier run of the same start."""
        if episode.contents and episode.task not in self.contents and not episode.crash:
            self.describe(episode.task, episode.contents)
        if episode.trace:  # first, so that no episode is without its own
            where = {"policy": name, "task": episode.task, "index": episode.index}
            self._write(TRACES, {**where, "trace": episode.trace.to_json()})
        earlier = self.episodes[name].get(episode.start)
        self.episodes[name][episode.start] = replace(episode, trace=None, contents=None)
        if earlier is None or earlier != episode:
            self._write(EPISODES, {"policy": name, **episode.outcome()})

    def describe(self, task: Any, contents: dict[str, str]) -> None:
        self.contents[task] = contents
        self._write(TRACES, {"task": task, "contents": contents})

    def compact(self) -> None:
        """Strike the lines that later ones have replaced, so that each episode has one."""
        lines = list(_lines(self._folder / EPISODES))
        latest = {(line["policy"], line.get("task"), line["index"]): line for line in lines}
        if len(latest) < len(lines):
            storage.write_bytes(self._folder / EPISODES, "".join(map(_text, latest.values())).encode())

    def _write(self, name: str, line: dict[str, Any]) -> None:
        if not self._is_tidy:  # a kill can leave half a line
            for path in filter(Path.exists, (self._folder / EPISODES, self._folder / TRACES)):
                if not (content := path.read_bytes()).endswith(b"\n"):
                    storage.write_bytes(path, content[: content.rfind(b"\n") + 1])
            self._is_tidy = True
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.write(_text(line))


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n") and line.strip())


def _text(line: dict[str, Any]) -> str:
    return json.dumps(line) + "\n"

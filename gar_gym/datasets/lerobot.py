"""LeRobot datasets, versions 2 and 3, without LeRobot."""

from __future__ import annotations

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int
from PIL import Image

from gar_gym.datasets.trajectories import Cached, Trajectory, reading
from gar_gym.datasets.video import VideoFrames
from gar_wrappers import lerobot, robocasa
from gar_wrappers.contents import file_digest
from gar_wrappers.extras import import_extra

# Folders that RoboCasa keeps beside each task's human dataset.
_ROBOCASA_DERIVED = "mg", "mg_5x5", "mg_5x1", "lerobot_cotraining_cams"


def read_lerobot(root: Path, cached: Cached) -> list[Trajectory]:
    dataset = _Dataset(root, cached)
    with reading(f"The LeRobot dataset {root}"):
        episodes: list[Trajectory] = [_Episode(dataset, record) for record in dataset.episodes()]
    if not episodes:
        raise ValueError(f"The LeRobot dataset {root} has no episodes.")
    return episodes


class _Dataset:
    def __init__(self, root: Path, cached: Cached) -> None:
        self.root, self.cached = root, cached
        self.video_digests: dict[Path, tuple[Any, str]] = {}
        with reading(root / "meta/info.json"):
            self.info = json.loads((root / "meta/info.json").read_bytes())
            self.features, version = self.info["features"], self.info["codebase_version"]
        if not version.startswith(("v2.", "v3.")):
            raise ValueError(f"{root} is a LeRobot dataset of version {version}; versions 2 and 3 are read.")
        self.file_per_episode = version.startswith("v2.")
        with reading(f"The LeRobot dataset {root}"):
            self._name_columns()
            self.instructions = self._instructions()
            self.orders = self._robocasa_orders() if self.is_robocasa else {}

    def episodes(self) -> list[dict[str, Any]]:
        if self.file_per_episode:
            records = _json_lines(self.root / "meta/episodes.jsonl")
        else:
            records = []
            for table in map(_parquet, self.root.glob("meta/episodes/chunk-*/file-*.parquet")):
                names = [name for name in table.schema_arrow.names if not name.startswith("stats/")]
                records += table.read(names).to_pylist()
        if len(records) != self.info["total_episodes"]:
            raise ValueError(f"it lists {len(records)} of its {self.info['total_episodes']} episodes")
        return sorted(records, key=lambda record: record["episode_index"])

    def _name_columns(self) -> None:
        self.action = "action" if "action" in self.features else "actions"
        pictures = [name for name, feature in self.features.items() if feature["dtype"] in ("video", "image")]
        arrays = [name for name in self.features if name.startswith("observation.") or name == "state"]
        width = self.features[self.action]["shape"][0]
        self.columns = {
            lerobot.observation_key(name, name in pictures, width): name for name in (*arrays, *pictures)
        }
        self.images = [key for key, name in self.columns.items() if name in pictures]
        self.is_robocasa = lerobot.is_robocasa(self.images, width)
        self.keys = [*self.columns, "instruction"]

    def _instructions(self) -> dict[int, str]:
        if self.file_per_episode:
            return {row["task_index"]: row["task"] for row in _json_lines(self.root / "meta/tasks.jsonl")}
        columns = _parquet(self.root / "meta/tasks.parquet").read().to_pydict()
        texts = columns.get("task") or columns["__index_level_0__"]  # pandas' name for a nameless index
        return dict(zip(columns["task_index"], texts, strict=True))

    def _robocasa_orders(self) -> dict[str, list[int]]:
        path = self.root / "meta/modality.json"
        modality = json.loads(path.read_bytes()) if path.exists() else None
        return {kind: robocasa.dataset_order(kind, modality) for kind in ("action", "state")}


class _Episode(Trajectory):
    def __init__(self, dataset: _Dataset, record: dict[str, Any]) -> None:
        self._dataset, self._record, self._cached = dataset, record, dataset.cached
        self.name, self.length = f"episode {record['episode_index']} of {dataset.root}", record["length"]
        # RoboCasa keeps a dataset for each task, whose instruction varies with the scene.
        self.task = str(dataset.root) if dataset.is_robocasa else record["tasks"][0]
        derived = any(part in _ROBOCASA_DERIVED for part in dataset.root.parts[-4:])
        self.is_original = not (dataset.is_robocasa and derived)
        self.keys, self.images = dataset.keys, dataset.images

    def read(self, key: str, frame: int) -> Any:
        if key == "instruction":
            return self._dataset.instructions[self._cell("task_index", frame)]
        column = self._dataset.columns[key]
        if self._is_video(column):
            return self._video(column).at(self._seconds(column, frame))
        value = self._cell(column, frame)
        if key in self.images:
            return np.array(Image.open(io.BytesIO(value["bytes"])).convert("RGB"))
        return np.atleast_1d(value)[self._dataset.orders.get(key, slice(None))]

    def stored(self, key: str, frame: int) -> Any:
        if key not in self.images:
            return self.read(key, frame)
        if not self._is_video(column := self._dataset.columns[key]):
            return np.frombuffer(self._cell(column, frame)["bytes"], np.uint8)
        path, known = self._path("video_path", f"videos/{column}", column), self._dataset.video_digests
        if known.get(path, (None,))[0] != (stamp := (path.stat().st_mtime_ns, path.stat().st_size)):
            known[path] = stamp, file_digest(path)
        return known[path][1], self._seconds(column, frame)

    def actions(self) -> np.ndarray:
        rows = [self._cell(self._dataset.action, frame) for frame in range(self.length)]
        return np.reshape(rows, (self.length, -1))[:, self._dataset.orders.get("action", slice(None))]

    def open_images(self) -> None:
        for column in filter(self._is_video, self._dataset.columns.values()):
            self._video(column)

    def _is_video(self, column: str) -> bool:
        return self._dataset.features[column]["dtype"] == "video"

    def _seconds(self, column: str, frame: int) -> float:
        return self._record.get(f"videos/{column}/from_timestamp", 0.0) + frame / self._dataset.info["fps"]

    def _video(self, column: str) -> VideoFrames:
        return self._cached(
            VideoFrames, self._path("video_path", f"videos/{column}", column), self._dataset.info["fps"]
        )

    def _path(self, template: str, prefix: str, column: str = "") -> Path:
        info, number = self._dataset.info, self._record["episode_index"]
        return self._dataset.root / info[template].format(
            episode_index=number,
            episode_chunk=number // info["chunks_size"],
            video_key=column,
            chunk_index=self._record.get(f"{prefix}/chunk_index"),
            file_index=self._record.get(f"{prefix}/file_index"),
        )

    def _cell(self, column: str, frame: int) -> Any:
        path = self._path("data_path", "data")
        table = self._cached(_Table, path)
        first, count = table.episodes.get(self._record["episode_index"], (0, 0))
        if count != self.length:
            raise ValueError(f"{path} holds {count} of its {self.length} frames")
        group = int(np.searchsorted(table.group_starts, first + frame, side="right")) - 1
        return self._cached(_block, table, group, column)[first + frame - table.group_starts[group]].as_py()


class _Table:
    """A data file, with each episode's first row and number of rows."""

    def __init__(self, path: Path) -> None:
        self.file = _parquet(path)
        numbers = self.file.read(["episode_index"])[0].to_numpy()
        found = np.unique(numbers, return_index=True, return_counts=True)
        self.episodes = {
            int(number): (int(first), int(count)) for number, first, count in zip(*found, strict=True)
        }
        sizes = [self.file.metadata.row_group(group).num_rows for group in range(self.file.num_row_groups)]
        self.group_starts: Int[np.ndarray, " groups"] = np.cumsum([0, *sizes[:-1]])


def _block(table: _Table, group: int, column: str) -> Any:
    return table.file.read_row_group(group, [column])[0]


def _parquet(path: Path) -> Any:
    return import_extra("pyarrow.parquet", "datasets", "Reading LeRobot datasets").ParquetFile(path)


def _json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]

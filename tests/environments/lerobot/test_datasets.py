"""Datasets from LeRobot's own writers."""

import json
import shutil

import numpy as np
import pytest
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from gar_gym import read_demonstrations
from tests.formats import write_lerobot

LENGTHS = 30, 9, 41


def episode(number, length):
    """A bar moves a column each frame, so that a frame early or late would show."""
    rng, images = np.random.default_rng(number), np.full((length, 64, 96, 3), 40 * number, np.uint8)
    for frame, image in enumerate(images):
        image[:20, 2 * frame : 2 * frame + 8] = 250, 120, 10
    return {
        "observation.images.top": images,
        "observation.state": rng.normal(size=(length, 3)),
        "action": rng.normal(size=(length, 2)).astype(np.float32),
        "task": np.array(f"pousse le café n°{number % 2}"),
    }


@pytest.fixture(scope="module", params=["v2.1 video", "v2.1 image", "v3.0 video", "v3.0 image"])
def written(request, tmp_path_factory):
    version, pictures = request.param.split()
    root = tmp_path_factory.mktemp("data") / "mes démos"
    write_lerobot(root, version, [episode(*each) for each in enumerate(LENGTHS)], pictures)
    return root, version, pictures


def test_every_frame_is_the_one_written_in_any_order(written, tmp_path):
    root, version, pictures = written
    recordings, episodes = read_demonstrations(root), [episode(*each) for each in enumerate(LENGTHS)]
    images, states = (
        np.concatenate([e[f"observation.{key}"] for e in episodes]) for key in ("images.top", "state")
    )
    theirs = LeRobotDataset("tests/recorded", root, video_backend="pyav") if version == "v3.0" else None
    assert recordings.episode_ends.tolist() == np.cumsum(LENGTHS).tolist()
    for row in [*np.random.default_rng(0).permutation(len(images)).tolist(), *range(len(images))]:
        frame = recordings[row]
        errors = np.abs(images.astype(int) - frame["top_image"]).mean((1, 2, 3))
        assert errors.argmin() == row and errors[row] <= (3 if pictures == "video" else 0)
        np.testing.assert_array_equal(frame["state"], states[row].astype(np.float32))
        assert frame["instruction"] == episodes[recordings.episode_ids[row]]["task"]
        if theirs and row % 10 == 0:
            expected = 255 * theirs[row]["observation.images.top"].permute(1, 2, 0).numpy()
            np.testing.assert_allclose(frame["top_image"], expected, atol=0.01)
    np.testing.assert_array_equal(
        recordings.load(["state"]).actions, np.concatenate([e["action"] for e in episodes])
    )

    # Damage, here because each dataset takes seconds to write.
    def damaged(pattern, change):
        shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
        shutil.copytree(root, copy)
        change(max(copy.glob(pattern)))
        return read_demonstrations(copy).sketch(-1)

    def halve(path):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    for pattern in ["data/*/*.parquet", *(["videos/**/*.mp4"] if pictures == "video" else [])]:
        with pytest.raises(FileNotFoundError, match="episode 2 of .*copy lacks a file"):
            damaged(pattern, lambda path: path.unlink())
    with pytest.raises(ValueError, match="episode 2 of .*copy is truncated or damaged"):
        damaged("data/*/*.parquet", halve)
    with pytest.raises(ValueError, match="info.json is truncated"):
        damaged("meta/info.json", halve)
    with pytest.raises(ValueError, match="version v1.6"):
        damaged(
            "meta/info.json", lambda p: p.write_text(json.dumps({"features": {}, "codebase_version": "v1.6"}))
        )
    if pictures == "video":
        with pytest.raises(ValueError, match="episode . of .*copy is truncated or damaged"):
            damaged("videos/**/*.mp4", halve)
            read_demonstrations(tmp_path / "copy").load()

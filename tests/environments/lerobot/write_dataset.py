"""``write_dataset.py EPISODES.npz ROOT video|image``, with whichever LeRobot is first on the path."""

import sys
from collections import defaultdict

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

if __name__ == "__main__":
    source, root, pictures = sys.argv[1:]
    episodes = defaultdict(dict)
    for name, part in np.load(source).items():
        number, key = name.split(" ", 1)
        episodes[number][key] = part
    features = {
        key: {"dtype": pictures, "shape": part.shape[1:], "names": ["height", "width", "channel"]}
        if part.ndim == 4
        else {"dtype": str(part.dtype), "shape": part.shape[1:], "names": None}
        for key, part in episodes["0"].items()
        if key != "task"
    }
    dataset = LeRobotDataset.create("tests/recorded", 20, features, root, video_backend="pyav")
    is_v3 = hasattr(dataset, "finalize")
    for episode in episodes.values():
        task = str(episode.pop("task"))
        for values in zip(*episode.values(), strict=True):
            frame = dict(zip(episode, values, strict=True))
            dataset.add_frame(frame | {"task": task}) if is_v3 else dataset.add_frame(frame, task)
        dataset.save_episode(parallel_encoding=False) if is_v3 else dataset.save_episode()
    if is_v3:
        dataset.finalize()

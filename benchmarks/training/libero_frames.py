"""Camera demonstrations of one LIBERO task, for ``benchmarks.training.smolvla_teacher``.

Run it in LIBERO's environment: ``python -m benchmarks.training.libero_frames``.
"""

from __future__ import annotations

import gymnasium as gym
import numpy as np

from benchmarks.experts.libero import EXPERTS, LiberoHand
from benchmarks.experts.robosuite import successes
from benchmarks.runs import claim
from benchmarks.tasks import RECORDINGS
from gar_wrappers.libero import CAMERAS, LAYOUT

TASK, EPISODES, IMAGE_SIZE = "libero_object/0", 80, 64
STRIDE = 3  # drawing takes nearly all of the time, and neighbouring frames add little
FRAMES = RECORDINGS / "libero-frames/frames.npz"


class DrawSome(gym.Wrapper):
    def step(self, action):
        self.unwrapped.draw_next = (self.unwrapped.steps + 1) % STRIDE == 0
        return self.env.step(action)


def main() -> None:
    claim(FRAMES.parent)
    suite, task = TASK.split("/")
    options = {"image_size": IMAGE_SIZE, "objects": 2, "terminate_on_success": False}
    env = DrawSome(gym.make("gar_wrappers:gar/Libero-v0", suite=suite, task=task, **options))
    parts = []
    for number, (observations, actions) in enumerate(
        successes(TASK, env, LiberoHand, EXPERTS[TASK], EPISODES)
    ):
        rows = np.arange(0, len(actions) - LAYOUT.horizon, STRIDE)
        seen = {key: observations[key][rows] for key in ("instruction", "state", *CAMERAS)}
        chunks = actions[rows[:, None] + np.arange(LAYOUT.horizon)].astype(np.float32)
        parts.append({**seen, "chunks": chunks, "episodes": np.full(len(rows), number)})
    np.savez(FRAMES, **{key: np.concatenate([part[key] for part in parts]) for key in parts[0]})


if __name__ == "__main__":
    main()

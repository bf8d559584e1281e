"""Whole episodes against the stock environments.

Run ``python -m benchmarks.speed.simulators libero``, or ``robocasa``.

Each side runs the same random actions from the same start, with every camera at 256 × 256. The time is that
of a reset and an episode, in an environment that has run before.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import rich
import tyro

from gar_gym.cli.tables import table
from gar_wrappers import chunk_env, libero, robocasa

SEED = 5
Images = list[np.ndarray]
Episode = Callable[[np.ndarray], Iterator[Images]]


def stock_libero(task: Any) -> tuple[Any, Episode]:
    with gym.make("gar/Libero-v0", task=task, cameras=()) as ours:
        name, start = ours.unwrapped.task, ours.unwrapped.initial_states[0]
    from libero.libero import get_libero_path
    from libero.libero.envs import OffScreenRenderEnv

    bddl = f"{get_libero_path('bddl_files')}/libero_10/{name}.bddl"
    env = OffScreenRenderEnv(bddl_file_name=bddl, camera_heights=256, camera_widths=256)

    def episode(actions: np.ndarray) -> Iterator[Images]:
        env.seed(SEED)
        env.reset()
        env.set_init_state(start)
        for step, action in enumerate([[0] * 6 + [-1]] * libero.SETTLING_STEPS + actions.tolist(), 1):
            raw = env.step(action)[0]
            if step >= libero.SETTLING_STEPS:
                yield [raw[f"{camera}_image"][::-1, ::-1] for camera in libero.CAMERAS.values()]

    return env, episode


def stock_robocasa(task: Any) -> tuple[Any, Episode]:
    robocasa.task_names()
    from robocasa.utils.env_utils import convert_action

    env = gym.make(f"robocasa/{task}", split="pretrain", disable_env_checker=True)

    def episode(actions: np.ndarray) -> Iterator[Images]:
        for action in (None, *actions):
            seen = env.reset(seed=SEED)[0] if action is None else env.step(convert_action(action))[0]
            yield [seen[f"video.{camera}"] for camera in robocasa.CAMERAS]

    return env, episode


def main(benchmark: Literal["libero", "robocasa"], /) -> None:
    is_libero, rows = benchmark == "libero", []
    layout, name = (libero.LAYOUT, "Libero") if is_libero else (robocasa.LAYOUT, "RoboCasa")
    keys = list(libero.CAMERAS) if is_libero else [f"{camera}_image" for camera in robocasa.CAMERAS]
    for task, steps in (
        ((0, 520), (5, 100), (9, 520)) if is_libero else (("OpenDrawer", 448), ("OpenCabinet", 448))
    ):
        actions = 0.3 * np.random.default_rng(0).uniform(-1, 1, (steps, layout.dim)).astype(np.float32)
        stock, episode = (stock_libero if is_libero else stock_robocasa)(task)
        start = time.perf_counter()
        theirs = list(episode(actions))
        stock_seconds = time.perf_counter() - start
        stock.close()
        for history in (None,) if is_libero else (None, robocasa.HISTORY):
            with chunk_env(gym.make(f"gar/{name}-v0", task=task), layout, history) as env:
                env.reset()
                start = time.perf_counter()
                seen = [env.reset(seed=SEED, options={"initial_state": 0})[0]]
                seen += [env.step(chunk)[0] for chunk in actions.reshape(-1, *layout.shape)]
                seconds = time.perf_counter() - start
            same = all(
                np.array_equal(ours[key][-1] if history else ours[key], image)
                for ours, images in zip(seen, theirs[:: layout.execute], strict=True)
                for key, image in zip(keys, images, strict=True)
            )
            figures = f"{stock_seconds:.1f}", f"{seconds:.1f}", f"{stock_seconds / seconds:.1f}x"
            rows.append([str(task), str(steps), str(history.frames if history else 1), *figures, str(same)])
    headers = ["task", "steps", "frames", "stock s", "ours s", "speed", "same images"]
    rich.print(table(name, headers, rows))


if __name__ == "__main__":
    tyro.cli(main)

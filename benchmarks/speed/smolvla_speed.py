"""Full-size SmolVLA, on its real backbone with a random action expert.

Run ``python -m benchmarks.speed.smolvla_speed``.
"""

from __future__ import annotations

import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import rich
import torch
import tyro
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy

from benchmarks.runs import claim
from benchmarks.small_smolvla import features
from gar_gym import distill, load_teacher, verify
from gar_gym.cli.bench import StillLife
from gar_gym.cli.tables import table
from gar_gym.sb3 import PriorPPO, make_vec_env
from gar_gym.teachers.observations import to_tensors
from gar_gym.teachers.probes import made_up

DRAWS = 32
INSTRUCTION = "put both the alphabet soup and the tomato sauce in the basket"


def save(folder: Path) -> None:
    torch.manual_seed(0)
    config = SmolVLAConfig(load_vlm_weights=True, **features(["image", "image2"], 256, state=8, action=7))
    unit = {
        key: {"mean": torch.zeros(size), "std": torch.ones(size)}
        for key, size in (("observation.state", 8), ("action", 7))
    }
    for part in (*make_pre_post_processors(config, dataset_stats=unit), SmolVLAPolicy(config)):
        part.save_pretrained(folder)


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main(folder: Path = Path("runs/smolvla-full"), device: str = "cpu") -> None:
    if not (claim(folder) / "model.safetensors").exists():
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # so that its memory is not counted
            pool.submit(save, folder).result()
    teacher, rng = load_teacher(folder, device=device), np.random.default_rng(0)
    contexts = [made_up(teacher.observation_space, INSTRUCTION, rng) for _ in range(4)]
    batch, noise = (
        teacher.reader.read_one(contexts[0]),
        torch.randn(1, *teacher.own_noise_shape, device=device),
    )
    checks: list = []
    rows = [["gar verify, s", f"{timed(lambda: checks.extend(verify(teacher))):.1f}"]]
    rows += [[f"error, {check.name}", f"{check.error:.4f}"] for check in checks]

    def own() -> object:
        return teacher.own_inference(to_tensors(batch, teacher.device, torch.float32), noise).cpu()

    def shared() -> object:
        return teacher.sample(batch, torch.randn(1, DRAWS, *teacher.noise_shape)).cpu()

    shared()
    theirs, ours = np.sum(
        [(sum(timed(own) for _ in range(DRAWS // 4)), timed(shared) / 4) for _ in range(4)], axis=0
    )
    rows += [
        [f"{DRAWS} calls of its own inference, s", f"{theirs:.1f}"],
        [f"{DRAWS} draws, s", f"{ours:.2f} ({theirs / ours:.1f}x)"],
    ]
    rows.append(
        ["peak memory of the process, GB", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f}"]
    )

    policy = distill(teacher, contexts, samples=2, components=1)
    # It costs nothing to step, so that the teacher and the update are all that is timed.
    env = make_vec_env(lambda: StillLife(teacher.observation_space, contexts[0], 7), 2, chunks=policy)
    model = PriorPPO("ReadoutPolicy", env, policy, n_steps=8)
    updates, train = [], model.train
    model.train = lambda: updates.append(timed(train))
    seconds = timed(lambda: model.learn(1))
    rows.append(["PPO's update, % of the time, at 16 decisions", f"{100 * sum(updates) / seconds:.1f}"])
    rich.print(table(f"SmolVLA with two cameras, on {device}", ["measure", "figure"], rows))


if __name__ == "__main__":
    tyro.cli(main)

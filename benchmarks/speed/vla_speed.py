"""``gar bench``, and the rate of collection, on full-size VLAs with random weights.

Run ``.venvs/lerobot/bin/python -m benchmarks.speed.vla_speed --device cuda --compile``, or
without both on a CPU.
"""

from __future__ import annotations

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rich
import tyro

from benchmarks.random_vlas import save_full_size
from benchmarks.runs import claim
from gar_gym import load_teacher
from gar_gym.cli import tables
from gar_gym.cli.arguments import Bench
from gar_gym.cli.bench import time_teacher
from gar_gym.distillation import collect
from gar_gym.teachers.probes import INSTRUCTIONS, made_up


def measure(checkpoint: Path, arguments: Bench, contexts: int) -> dict:
    teacher, rng = load_teacher(checkpoint, device=arguments.device), np.random.default_rng(0)
    result = time_teacher(teacher, arguments)
    observations, seconds = [made_up(teacher.reader.space, INSTRUCTIONS[1], rng) for _ in range(contexts)], []
    for count in (contexts // 4, contexts) if contexts else ():  # the difference leaves out the checks
        with TemporaryDirectory() as folder:
            start = time.perf_counter()
            collect(teacher, observations[:count], folder, components=arguments.components, progress=False)
            seconds.append(time.perf_counter() - start)
    if seconds:
        result["minutes_for_6000_contexts"] = 100 * (seconds[1] - seconds[0]) / (contexts - contexts // 4)
    return result


def main(
    kinds: tuple[str, ...] = ("smolvla", "pi0"),
    device: str = "cpu",
    compile: bool = False,
    components: int = 1,
    out: Path = Path("runs/vlas"),
) -> None:
    gpu = device != "cpu"
    arguments = Bench(
        components=components,
        device=device,
        compile=compile,
        batches=(1, 64) if gpu else (1,),
        seconds=10 if gpu else 60,
    )
    for kind in kinds:
        folder = claim(out / kind).resolve()
        # A process for each step, so that one model's memory is free before the next.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            if not (folder / "checkpoint/model.safetensors").exists():
                pool.submit(save_full_size, folder, kind).result()
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            result = pool.submit(measure, folder / "checkpoint", arguments, 256 if gpu else 0).result()
        rich.print(*tables.describe({"teacher": f"{kind}, random weights", **result}))


if __name__ == "__main__":
    tyro.cli(main)

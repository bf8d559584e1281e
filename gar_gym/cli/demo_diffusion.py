"""``gar demo diffusion``: one Gaussian at each step, and two routes in all."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from jaxtyping import Float
from matplotlib.animation import FuncAnimation, PillowWriter
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from gar_gym.cli.demo_plot import draw_world
from gar_gym.constructed import ConstructedPolicy, mean_field
from gar_gym.report.figures import BLUE, RED
from gar_wrappers.planar import START

ROLLOUTS, STEPS, SEED = 128, 110, 2026
_BESIDE_THE_OBSTACLE = 38


def trajectories() -> tuple[Float[np.ndarray, "rollouts steps+1 2"], dict[str, int]]:
    """Every path, and how many pass above, touch the obstacle, and end at the goal. None is cut short."""
    policy, envs = ConstructedPolicy(SEED), [gym.make("gar/Planar-v0").unwrapped for _ in range(ROLLOUTS)]
    positions, collided = [np.array([env.reset()[0] for env in envs])], np.zeros(ROLLOUTS, bool)
    for _ in range(STEPS):
        results = [env.step(chunk[0]) for env, chunk in zip(envs, policy.act(positions[-1]), strict=True)]
        positions.append(np.array([result[0] for result in results]))
        collided |= [result[4]["collided"] for result in results]
    above = int((positions[_BESIDE_THE_OBSTACLE][:, 1] > 0).sum())
    arrived = sum(result[4]["is_success"] for result in results)
    counts = {
        "above": above,
        "below": ROLLOUTS - above,
        "collided": int(collided.sum()),
        "at_the_goal": arrived,
    }
    return np.stack(positions, axis=1), counts


def demo(out: Path) -> dict[str, Any]:
    """Write ``diffusion.png``, ``.pdf`` and ``.gif``."""
    paths, counts = trajectories()
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, colours = figure.subplots(), np.where(paths[:, _BESIDE_THE_OBSTACLE, 1] > 0, BLUE, RED)
    grid = np.stack(np.meshgrid(np.linspace(-3.25, 3.25, 27), np.linspace(-1.375, 1.375, 12)), -1)
    arrows = mean_field(torch.from_numpy(grid)).numpy()
    axes.quiver(*grid.T, *arrows.T, color="#b5bcc4", angles="xy", scale_units="xy", scale=0.6, width=0.0025)
    lines = axes.add_collection(LineCollection(list(paths), colors=colours, linewidths=0.6, alpha=0.45))
    draw_world(axes)
    axes.plot(*START, "ko", markersize=5)
    axes.set(xlim=(-3.5, 3.5), ylim=(-1.55, 1.55), aspect="equal", xlabel="x", ylabel="y")
    axes.set_title(f"{ROLLOUTS} rollouts of one hand-designed Gaussian policy, over its mean field")
    for suffix in ("png", "pdf"):
        figure.savefig(out / f"diffusion.{suffix}", dpi=150)
    points = axes.scatter(paths[:, 0, 0], paths[:, 0, 1], c=colours, s=8, zorder=4)
    figure.set_layout_engine("none")

    def show(step: int) -> list[Any]:
        lines.set_segments(list(paths[:, : step + 1]))  # type: ignore[attr-defined]
        points.set_offsets(paths[:, step])
        return [lines, points]

    FuncAnimation(figure, show, range(0, STEPS + 1, 2)).save(
        out / "diffusion.gif", PillowWriter(fps=12), dpi=80
    )
    return {**counts, "files": "diffusion.png, diffusion.pdf, diffusion.gif"}

"""The demo's picture: each policy's paths, success and latency."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from gar_gym.report.figures import BLUE, GREEN, GREY, RED
from gar_gym.rollouts import Episode
from gar_wrappers.planar import GOAL, GOAL_RADIUS, OBSTACLE_RADIUS


def plot(scores: Mapping[str, Mapping[str, Any]], paths: Mapping[str, list[Episode]], path: Path) -> None:
    figure = Figure(figsize=(14, 5), layout="constrained")
    figure.suptitle(
        "A small flow transformer and its one-pass policies, in gar/Planar-v0 (failures in orange).\n"
        "The mixture is the default; markov, diagonal and full are single Gaussians."
    )
    grid = figure.add_gridspec(2, 1, height_ratios=(0.7, 1))
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    for axes, (name, episodes) in zip(top.subplots(1, len(paths)), paths.items(), strict=True):
        _paths(axes, name, episodes)
    success_axes, latency_axes = bottom.subplots(1, 2)
    rates = 100 * np.array([list(row["success"].values()) for row in scores.values()])
    episodes = next(iter(scores.values()))["episodes"]
    label = f"success over {episodes} episodes (%, with 95% intervals)"
    _bars(success_axes, list(scores), rates[:, 0], label, "%.1f", np.abs(rates[:, 1:] - rates[:, :1]).T)
    success_axes.set_xticks(range(0, 101, 20))
    latency = np.array([row["latency_ms"] for row in scores.values()])
    _bars(latency_axes, list(scores), latency, "latency of one call (ms)", "%.2f")
    figure.savefig(path, dpi=110)


def draw_world(axes: Axes) -> None:
    axes.add_patch(Circle((0, 0), OBSTACLE_RADIUS, color=GREY))
    axes.add_patch(Circle(GOAL, GOAL_RADIUS, color=GREEN, zorder=3))


def _paths(axes: Axes, name: str, episodes: list[Episode]) -> None:
    for episode in episodes:
        assert episode.actions is not None
        points = np.vstack([episode.observations, episode.observations[-1] + episode.actions[-1]])
        colour, alpha, layer = (BLUE, 0.35, 1) if episode.success else (RED, 0.9, 2)
        axes.plot(*points.T, color=colour, alpha=alpha, zorder=layer, linewidth=0.7)
    draw_world(axes)
    axes.set(title=name, xlim=(-3.7, 3.7), ylim=(-2, 2), aspect="equal", xticks=[], yticks=[])


def _bars(axes: Axes, names: list[str], values: np.ndarray, label: str, form: str, error: Any = None) -> None:
    bars = axes.barh(names, values, xerr=error, color=[GREY] + [BLUE] * (len(names) - 1))
    axes.bar_label(bars, fmt=form, padding=4)
    axes.set_xlabel(label)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)

"""Choosing how much noise a mixture acts with, by a bounded number of episodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import count, takewhile
from typing import Any

import numpy as np
from jaxtyping import Float

from gar_gym.policies import GARPolicy
from gar_gym.rollouts.loop import run_queues, shared_queues
from gar_gym.support.progress import progress_bar
from gar_wrappers.recorder import Episode, EpisodeOptions, MakeEnv

TEMPERATURES = 1.0, 0.5, 0.0
FEWEST_EPISODES, MOST_EPISODES = 8, 200
# The score's slope and curvature at 0.5, in standard deviations of an episode's. The top is near 0.7:
# the fit's own error adds to the noise, and a policy with none can stick.
_PRIOR, _PRIOR_SD = np.array([0.15, -0.4]), np.array([0.5, 0.3])

type Scores = Float[np.ndarray, "episodes measures"]


def try_temperatures(
    policy: GARPolicy, make_env: MakeEnv, steps: int, seed: int, num_envs: int, progress: bool
) -> dict[str, Any]:
    """Run each temperature on the same starts, for about ``steps`` simulator steps, and report the choice."""
    # Never a benchmark's official starts, on which the policy will be judged.
    recording, tried = (
        EpisodeOptions(official_starts=False, report_crashes=True),
        dict[float, list[Episode]](),
    )
    first = tried[TEMPERATURES[0]] = []

    def has_room(index: int) -> bool:
        spent = index * sum(episode.steps for episode in first) / max(len(first), 1)
        return index < FEWEST_EPISODES or (index < MOST_EPISODES and spent < steps)

    with progress_bar("Choosing the temperature", steps * len(TEMPERATURES), progress) as advance:
        for temperature in TEMPERATURES:
            indices: Iterable[int] = range(len(first)) if first else takewhile(has_room, count())
            actor, queues = policy.with_temperature(temperature), shared_queues(indices, num_envs)
            for episode in run_queues(actor, {None: make_env}, queues, recording, seed):
                tried.setdefault(temperature, []).append(episode)
                advance(episode.steps)
            if all(episode.success for episode in first):  # there is nothing to gain
                break
    measures, scores = _scores(tried)
    return {
        "chosen": best_temperature(scores),
        "episodes": len(first),
        "scores": {
            f"{temperature:g}": dict(zip(measures, each.mean(0).tolist(), strict=True))
            for temperature, each in scores.items()
        },
    }


def _scores(tried: Mapping[float, list[Episode]]) -> tuple[tuple[str, ...], dict[float, Scores]]:
    """Success may end an episode, and so lower its total reward. A crash scores as the worst episode."""
    ended = [episode for episodes in tried.values() for episode in episodes if not episode.crash]
    if not ended:
        raise ValueError(f"The simulator crashes in every episode. The first: {tried[1.0][0].crash}")
    measures = ("success", "best_reward") if any(each.success for each in ended) else ("total_reward",)

    def score(episode: Episode) -> list[float]:
        return [float(getattr(episode, name) or 0) for name in measures]

    worst = np.min([score(episode) for episode in ended], axis=0)
    return measures, {
        temperature: np.array(
            [worst if each.crash else score(each) for each in sorted(episodes, key=lambda each: each.index)]
        )
        for temperature, episodes in tried.items()
    }


def best_temperature(scores: Mapping[float, Scores]) -> float:
    """The top of a parabola through the paired scores. Where they say nothing, it is the teacher's own.

    So few episodes are mostly luck. Each coefficient is therefore drawn towards ``_PRIOR``, as far as its
    standard error calls for.
    """
    every = np.stack(list(scores.values()))
    if len(every) == 1 or not np.ptp(every, axis=0).any():
        return 1.0
    sd = every.std((0, 1))
    warm, half, cold = (every[..., sd > 0] / sd[sd > 0]).mean(-1)
    coefficients = np.stack([warm - cold, 2 * (warm + cold) - 4 * half])
    variance = coefficients.var(1, ddof=1) / len(warm)
    slope, curvature = _PRIOR + (coefficients.mean(1) - _PRIOR) / (1 + variance / _PRIOR_SD**2)
    grid = np.linspace(1, 0, 11)
    return round(float(grid[np.argmax(slope * (grid - 0.5) + curvature * (grid - 0.5) ** 2)]), 1)

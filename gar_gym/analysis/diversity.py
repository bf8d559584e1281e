"""Which objects move first, and in what order, over repeated runs from one start."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import compress, product
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from jaxtyping import Float
from scipy import stats

from gar_gym.evaluation.intervals import Interval, percentile_interval
from gar_gym.policies.base import Actor
from gar_gym.rollouts import rollout
from gar_gym.support.progress import progress_bar
from gar_wrappers.layout import whole_number
from gar_wrappers.recorder import MakeEnv
from gar_wrappers.stepping import Seeded, success_in

THRESHOLDS = 0.03, 0.05, 0.08
_HELD_STEPS = 3
RESAMPLES = 20_000


def movement_order(
    positions: Mapping[str, Float[np.ndarray, "steps 3"]], threshold: float = 0.05
) -> tuple[tuple[str, ...], ...]:
    """The objects that moved, in order; those that start at the same step share a tuple.

    An object moves once it has been more than ``threshold`` from where it began for three steps running.
    """
    onsets: dict[int, tuple[str, ...]] = {}
    for name in sorted(positions):
        path = np.asarray(positions[name], dtype=float)
        away = np.linalg.norm(path - path[0], axis=-1) > threshold
        held = np.flatnonzero(np.convolve(away, np.ones(_HELD_STEPS))[: len(away)] == _HELD_STEPS)
        if held.size:
            onsets[held[0]] = (*onsets.get(held[0], ()), name)
    return tuple(onsets[step] for step in sorted(onsets))


def entropy_difference(
    a: Mapping[Any, Sequence[Hashable]], b: Mapping[Any, Sequence[Hashable]], seed: int = 0
) -> Interval:
    """``a - b`` in bits, from ``{scene: labels}``: scenes weigh equally, with runs resampled in each.

    The range is the paper's bootstrap, which is no 95% interval: it is a point wherever all runs agree.
    ``order_diversity`` reports one that is.
    """
    if not a or a.keys() != b.keys():
        raise ValueError(f"Both sides need the same scenes, at least one; got {list(a)} and {list(b)}.")
    rng, estimates, resamples = np.random.default_rng(seed), [], []
    for scene in a:
        first, second = (_frequencies(side[scene], scene) for side in (a, b))
        estimates.append(_bits(first) - _bits(second))
        ours, theirs = (rng.multinomial(each.sum(), each / each.sum(), RESAMPLES) for each in (first, second))
        resamples.append(_bits(ours) - _bits(theirs))
    return percentile_interval(np.mean(estimates), np.mean(resamples, axis=0))


def covering_difference(
    a: Mapping[Any, Sequence[Hashable]], b: Mapping[Any, Sequence[Hashable]], seed: int = 0
) -> Interval:
    """``entropy_difference``, widened for the labels that so few runs may have missed on either side."""
    rng, (estimate, *ends) = np.random.default_rng(seed), entropy_difference(a, b, seed)

    def likely_bits(side: Mapping[Any, Sequence[Hashable]], unseen: int) -> np.ndarray:
        tallies = [_frequencies(labels, scene) for scene, labels in side.items()]
        # Labels that were seen once or twice stand for others that were not seen at all.
        missed = [unseen * (1 + 2 * (each <= 2).sum()) for each in tallies]
        weights = [np.append(each + unseen, np.ones(n)) for each, n in zip(tallies, missed, strict=True)]
        return np.mean([_bits(rng.dirichlet(each, RESAMPLES // 10)) for each in weights], axis=0)

    low = np.percentile(likely_bits(a, 0) - likely_bits(b, 1), 2.5)
    high = np.percentile(likely_bits(a, 1) - likely_bits(b, 0), 97.5)
    return Interval(estimate, float(min(low, *ends)), float(max(high, *ends)))


def order_diversity(
    policies: Mapping[str, Actor],
    make_env: MakeEnv,
    scenes: int = 2,
    runs: int = 32,
    *,
    thresholds: Sequence[float] = THRESHOLDS,
    seed: int = 0,
    num_envs: int = 2,
    progress: bool = True,
) -> dict[str, Any]:
    """Run each policy ``runs`` times from each of ``scenes`` fixed starts, and compare it with the first.

    The environment needs a method ``object_positions()``, giving ``{name: [3]}`` in metres, as ours have.
    Every attempt counts, failures included; a tie, and no movement, are first choices of their own.
    """
    scenes, runs = whole_number("scenes", scenes), whole_number("runs", runs, minimum=2)
    found: dict[str, list[list[_Run]]] = {name: [[] for _ in range(scenes)] for name in policies}
    with progress_bar("Repeating starts", len(policies) * scenes * runs, progress) as advance:
        for scene, (name, policy) in product(range(scenes), policies.items()):
            own, first = found[name][scene], next(iter(found.values()))[scene]
            one_start = partial(_OneStart, make_env, seed + scene, scene, own)
            for _ in rollout(policy, one_start, runs, seed=seed + scene, num_envs=num_envs):
                _require_same_start(first[0], own[-1])
                advance(1)
    successes = {name: sum(run.success for each in by for run in each) for name, by in found.items()}
    rows, counts = [], []
    for threshold in thresholds:
        orders = {
            name: {n: [movement_order(run.paths, threshold) for run in each] for n, each in enumerate(by)}
            for name, by in found.items()
        }
        for measure, depth in (("first choice", 1), ("full order", None)):
            labels = {
                name: {n: [_label(o[:depth]) for o in each] for n, each in by.items()}
                for name, by in orders.items()
            }
            baseline = next(iter(labels.values()))
            for name, by_scene in labels.items():
                gain = (
                    None if by_scene is baseline else covering_difference(by_scene, baseline, seed)._asdict()
                )
                bits = [float(_bits(_frequencies(each, scene))) for scene, each in by_scene.items()]
                key = {"threshold": threshold, "measure": measure, "policy": name}
                rows.append({**key, "entropy": float(np.mean(bits)), "scenes": bits, "difference": gain})
                for scene, each in by_scene.items():
                    won = compress(each, (run.success for run in found[name][scene]))
                    tallies = {"counts": _tally(each), "successful": _tally(won)}
                    counts.append({**key, "scene": scene, **tallies})
    return {"scenes": scenes, "runs": runs, "successes": successes, "rows": rows, "counts": counts}


class _Run(NamedTuple):
    paths: dict[str, Float[np.ndarray, "steps 3"]]
    success: bool


def _require_same_start(first: _Run, other: _Run) -> None:
    if any(np.abs(path[0] - other.paths[name][0]).max() > 1e-4 for name, path in first.paths.items()):
        raise ValueError("Two runs of one scene began differently. The environment must obey reset(seed=).")


def _tally(labels: Iterable[str]) -> dict[str, int]:
    return dict(Counter(labels).most_common())


class _OneStart(gym.Wrapper):
    """Every reset gives the same scene. Each finished episode is added to ``runs``."""

    reads_images = False

    def __init__(self, make_env: MakeEnv, seed: int, scene: int, runs: list[_Run]) -> None:
        super().__init__(Seeded(make_env()))
        if not self.has_wrapper_attr("object_positions"):
            raise TypeError(f"{self.env} has no method object_positions(), so nothing shows what moved.")
        self._seed, self._scene, self._runs = seed, scene, runs

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        official = len(getattr(self.unwrapped, "initial_states", ()))
        result = self.env.reset(
            seed=self._seed, options={"initial_state": self._scene % official} if official else None
        )
        self._steps, self._success = [self._positions()], False
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        result = self.env.step(action)
        self._steps.append(self._positions())
        self._success |= bool(success_in(result[4]))
        if result[2] or result[3]:
            paths = {name: np.array([step[name] for step in self._steps]) for name in self._steps[0]}
            self._runs.append(_Run(paths, self._success))
        return result

    def _positions(self) -> dict[str, np.ndarray]:
        return {name: np.array(place) for name, place in self.get_wrapper_attr("object_positions")().items()}


def _label(order: Sequence[Sequence[str]]) -> str:
    return ", then ".join(" with ".join(tie) for tie in order) or "nothing moved"


def _frequencies(labels: Sequence[Hashable], scene: Any) -> np.ndarray:
    if isinstance(labels, str | Mapping) or not len(labels):
        raise ValueError(f"Scene {scene!r} needs a non-empty list with a label for each run.")
    return np.array(
        sorted(
            Counter(tuple(each) if isinstance(each, list | np.ndarray) else each for each in labels).values()
        )
    )


def _bits(counts: np.ndarray) -> Any:
    return stats.entropy(counts, base=2, axis=-1)

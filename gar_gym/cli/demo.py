"""``gar demo``: from scripted demonstrations to a comparison of policies, in the planar world."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from gar_gym.analysis import diagnose, moment_recovery
from gar_gym.cli.arguments import Demo
from gar_gym.cli.demo_plot import plot
from gar_gym.distillation import RECIPES, Recipe, collect, fit
from gar_gym.evaluation import compare
from gar_gym.evaluation.results import summarize, write_results
from gar_gym.policies import GARPolicy, TeacherPolicy
from gar_gym.policies.base import Policy
from gar_gym.report.runs import write_analysis
from gar_gym.rollouts import rollout
from gar_gym.teachers import Demonstrations, train_flow_transformer
from gar_wrappers import ActionLayout
from gar_wrappers.planar import GOAL

make_env = partial(gym.make, "gar/Planar-v0", start_spread=0.5)


def planar_demonstrations(episodes: int, seed: int) -> Demonstrations:
    """Trips that pass the obstacle on a side of their choice, each with its own speed and wobble."""
    env, rng = make_env(), np.random.default_rng(seed)
    trips: list[tuple[np.ndarray, np.ndarray]] = []
    while len(trips) < episodes:
        position, _ = env.reset(seed=int(rng.integers(2**31)))
        side = rng.choice([-1, 1])
        speed, clearance, wobble = rng.uniform(0.19, 0.22), rng.uniform(0.95, 1.15), np.zeros(2)
        positions, actions, ended = [], [], False
        while not ended:
            ahead = min(position[0] + 0.6, GOAL[0])
            heading = np.array([ahead, side * clearance * np.cos(np.pi * ahead / 6) ** 2]) - position
            wobble = 0.7 * wobble + rng.normal(0, 0.005, 2)
            positions.append(position)
            actions.append(speed * heading / np.linalg.norm(heading) + wobble)
            position, _, terminated, truncated, info = env.step(actions[-1])
            ended = terminated or truncated
        if info["is_success"]:
            trips.append((np.array(positions), np.array(actions)))
    return Demonstrations.from_episodes(trips)


def _brief(updates: int) -> Recipe:
    return replace(recipe := RECIPES["default"], schedule=replace(recipe.schedule, max_updates=updates))


def demo(out: Path, arguments: Demo) -> None:
    """Fill ``out`` with the teacher, its bank, four policies, results, two analyses and ``demo.png``."""
    seed = arguments.seed
    demonstrations = planar_demonstrations(400, seed)
    # The first chunk reaches the obstacle, so a draw between the two routes runs into it.
    layout = ActionLayout(horizon=12, dim=2)
    model = train_flow_transformer(demonstrations, layout, updates=arguments.updates, width=32, seed=seed)
    model.save(out / "teacher")
    teacher = model.teacher()
    bank = collect(teacher, demonstrations, out / "bank", contexts=arguments.contexts, samples=10, seed=seed)
    mixture = GARPolicy(teacher, fit(bank, recipe=_brief(3000), seed=seed))
    fitted = {"markov": mixture.gaussian()}
    for kind in ("diagonal", "full"):
        fitted[kind] = GARPolicy(teacher, fit(bank, recipe=_brief(800), covariance=kind, seed=seed))
    for kind, policy in {"mixture": mixture, **fitted}.items():
        policy.save(out / kind)
    policies: dict[str, Policy] = {
        "teacher": TeacherPolicy(teacher),
        "mixture": mixture,
        "raw one-step": fitted["markov"].one_step(),
        "mean-only": fitted["markov"].mean_only(),
        **fitted,
    }
    evaluations = compare(policies, make_env, arguments.episodes, seed=seed, num_envs=64)
    results = {
        "teacher": "a small flow transformer, trained on scripted trips",
        "environment": "gar/Planar-v0",
        **summarize(policies, evaluations, make_env),
    }
    write_results(out, results)
    sizes: dict[str, Any] = {"contexts": min(arguments.contexts, 30), "seed": seed}
    write_analysis(out, "diagnosis", diagnose(teacher, demonstrations, **sizes))
    write_analysis(out, "moments", moment_recovery(fitted, demonstrations, bank=bank, **sizes))
    shown = min(arguments.episodes, 60)
    paths = {
        name: list(rollout(policy, make_env, shown, seed=seed, record=True))
        for name, policy in policies.items()
    }
    plot(results["policies"], paths, out / "demo.png")

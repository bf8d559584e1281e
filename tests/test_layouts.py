"""Whatever the layout and its units, a policy's samples, density, entropy and KL agree."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.distributions import kl_divergence

from gar_gym import ActionLayout, Command, distill
from gar_gym.distillation import RECIPES
from gar_gym.distillation.optimization import Schedule
from tests.models import analytic_teacher, contexts

SAMPLES = 20_000
CHANNELS = st.lists(st.sampled_from(["command", "constant", 1e-4, 0.03, -1.0, 1e4]), min_size=1, max_size=4)
KINDS = st.sampled_from([(recipe, kind) for recipe in RECIPES for kind in ("diagonal", "markov", "full")])


def near(values, expected):
    error = values.double().std(0) / SAMPLES**0.5
    assert ((values.double().mean(0) - expected).abs() <= 5 * error + 2e-3 * expected.abs() + 1e-3).all()


@settings(max_examples=30)
@given(CHANNELS, st.sampled_from([(1, 1), (3, 1), (4, 3)]), KINDS)
@example(["command", "command"], (4, 3), ("default", "markov"))
@example(["constant"], (1, 1), ("default", "markov"))
@example([1e-4, 1e4, "constant", "command"], (1, 1), ("paper", "full"))
@pytest.mark.slow
def test_samples_density_entropy_and_kl_agree(channels, steps, kind):
    commands = [Command(index) for index, each in enumerate(channels) if each == "command"]
    scale = np.array([{"command": 0.5, "constant": 0.0}.get(each, each) for each in channels])
    layout = ActionLayout(steps[0], len(channels), steps[1], commands)
    teacher = analytic_teacher(layout, scale=scale, offset=0.1 * scale + (scale == 0))
    recipe = replace(RECIPES[kind[0]], samples=8, schedule=Schedule(evaluate_every=10, max_updates=20))
    policy = distill(teacher, contexts(60), recipe=recipe, covariance=kind[1], progress=False)
    here = contexts(1, seed=1)[0]
    p, q = policy.distribution(here), policy.distribution(0.9 * here)
    torch.manual_seed(0)
    chunks, unit = p.sample((SAMPLES,)), torch.tensor(np.where(scale, abs(scale), 1))
    near(chunks / unit, p.mean / unit)
    near(((chunks - p.mean) / unit).square(), p.variance / unit.square())
    near(-p.log_prob(chunks), p.entropy())
    near(p.log_prob(chunks) - q.log_prob(chunks), kl_divergence(p, q))
    assert abs(kl_divergence(p, p)) < 1e-3 and (p.log_prob(chunks) <= p.log_prob(p.mode) + 1e-3).all()

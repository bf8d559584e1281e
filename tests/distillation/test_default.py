from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from gar_gym import ActionLayout, Bank, Command, GARPolicy, History, TeacherPolicy, collect, distill, fit
from gar_gym.distillation import RECIPES
from gar_gym.distillation.contexts import Split
from gar_gym.distillation.residual import control_variate
from gar_gym.rollouts import rollout
from tests.models import QUICK, SPACE, Drift, GaussianFlow, analytic_teacher, contexts

UNSEEN = 0.9 * contexts(100, seed=1)


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    return collect(analytic_teacher(), contexts(400), tmp_path_factory.mktemp("bank"))


@pytest.mark.parametrize("covariance", ["markov", "diagonal", "full"])
def test_it_recovers_the_analytic_teacher(bank, covariance, tmp_path):
    teacher = analytic_teacher()
    fit(bank, covariance=covariance).save(tmp_path)
    policy = GARPolicy.load(tmp_path, teacher)
    gaussian, (mean, true) = policy.distribution(UNSEEN).gaussian, teacher.model.deployed(UNSEEN, 5, 3)
    factor = gaussian.factor()
    scale = true.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    expected = true * torch.eye(6) if covariance == "diagonal" else true
    np.testing.assert_allclose(gaussian.loc, mean, atol=0.01)
    np.testing.assert_allclose(factor @ factor.mT / scale, expected / scale, atol=0.12)
    held_out = policy.readouts.summary["held_out"]
    assert held_out["coverage"] == pytest.approx({"50": 50, "90": 90, "99": 99}, abs=3)
    assert held_out["sd_error"][1] == pytest.approx(held_out["sd_error_floor"], rel=0.4)
    assert held_out["hollow"] == []
    assert (
        policy.readouts.summary["optimization"]["network"]["updates"]
        < RECIPES["default"].schedule.max_updates
    )


@pytest.mark.slow
def test_the_summary_names_the_contexts_where_the_mean_is_unsafe():
    model = GaussianFlow(4, 2)

    def velocity(c, x, t):
        """Where c[0] > 0, the exact flow to two point masses at ±1."""
        t = t[:, None, None]
        modes = ((t * x.sum((1, 2), keepdim=True) / (1 - t) ** 2).tanh() - x) / (1 - t)
        return torch.where(c[:, :1, None] > 0, modes, model.velocity(c, x, t.flatten()))

    observations = contexts(480)
    policy = distill(
        analytic_teacher(model=model, velocity=velocity, num_steps=10), observations, components=1
    )
    held_out = policy.readouts.summary["held_out"]
    flagged = observations[[place["row"] for place in held_out["hollow"]]]
    assert (flagged[:, 0] > 0).all() and len(flagged) > 0.25 * held_out["contexts"]


def test_the_control_variate_has_zero_mean_and_explains_most_of_the_noise():
    torch.manual_seed(0)
    draws = torch.randn(20_000, 6)
    odd = draws @ torch.linalg.qr(torch.randn(6, 3)).Q + 0.1 * torch.randn(20_000, 3)
    assert control_variate(odd, draws).mean(0).abs().max() < 0.03
    assert ((odd.square() - control_variate(odd, draws)).var(0) < 0.05 * odd.square().var(0)).all()
    few, unrelated = torch.randn(60, 200), torch.randn(60, 3)
    assert (
        control_variate(unrelated, few).square().mean() < 0.05
    )  # more noise coordinates than pairs: nothing is memorised


@pytest.mark.slow
def test_commands_flicker_no_more_than_the_teachers():
    model = GaussianFlow(8, 1)
    model.values.copy_(torch.tensor([0.01] * 7 + [8.0]))  # nearly all the noise is shared by the positions
    model.slope.data *= 0.2
    model.intercept.data.zero_()
    teacher = analytic_teacher(ActionLayout(8, 1, commands=[Command(0)]), model=model)

    def flips(policy):
        return (np.diff(policy.act(contexts(4000, seed=1), seed=0), axis=1) != 0).sum()

    theirs = flips(TeacherPolicy(teacher))
    assert 0.7 * theirs < flips(distill(teacher, contexts(400))) < 1.3 * theirs
    assert flips(distill(teacher, contexts(400), recipe=QUICK)) > 3 * theirs


@given(st.integers(1, 24_000), st.integers(1, 2400), st.integers(0, 300))
def test_the_sample_budget_holds(fitting, tuning, evaluation):
    counts = dict(zip(Split, (fitting, tuning, evaluation), strict=True))
    samples = RECIPES["default"].samples_for(counts)
    assert all(2 <= each <= 32 and each % 2 == 0 for each in samples.values())
    assert sum(counts[split] * samples[split] for split in Split) <= 384 * 6000 // 12


@pytest.mark.slow
def test_rounds_teach_it_the_states_that_it_visits():
    teacher, corner = analytic_teacher(), 0.1 * contexts(100) - 0.9
    visited = np.concatenate(
        [e.observations for e in rollout(TeacherPolicy(teacher), Drift, 30, seed=9, record=True)]
    )
    true = teacher.model.deployed(visited, 5, 3)[1].diagonal(dim1=1, dim2=2)

    def error(policy):
        return (policy.distribution(visited).variance.flatten(1) / true).log().abs().median()

    without, with_rounds = (
        distill(teacher, corner, env=env, contexts=300, components=1) for env in (None, Drift)
    )
    assert error(with_rounds) < 0.2 * error(without)


def test_no_dataset_is_needed_and_every_sample_is_counted(tmp_path):
    """With dict observations, text and history. The same seed resumes to the same policy."""
    model, space, last_steps = GaussianFlow(4, 2), spaces.Dict(state=SPACE, task=spaces.Text(9)), []

    def make_env():
        return gym.wrappers.TransformObservation(
            Drift(), lambda state: {"state": state, "task": "drift"}, space
        )

    def velocity(c, x, t):
        last_steps.append(int((t > 0.7).sum()))
        return model.velocity(c, x, t)

    options = {"observation_space": space, "history": History(2), "velocity": velocity}
    teacher = analytic_teacher(model=model, encode=lambda batch: batch["state"].mean(1), **options)
    recipe = replace(RECIPES["default"], schedule=QUICK.schedule)
    policy = distill(teacher, env=make_env, recipe=recipe, contexts=90, bank=tmp_path)
    assert 0 <= sum(last_steps) - policy.readouts.summary["teacher_samples"] < 2000  # the checks' own
    banks = sum(Bank(folder).teacher_samples for folder in tmp_path.iterdir())
    assert 12 <= policy.readouts.summary["teacher_samples"] - banks < 100  # the teacher's own decisions
    assert [len(Bank(folder)) > 20 for folder in tmp_path.iterdir()] == [True] * 4
    assert (
        distill(teacher, env=make_env, recipe=recipe, contexts=90, bank=tmp_path).identity()
        == policy.identity()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pass observations, env=make_env, or both"),
        ({"env": Drift()}, "function that makes"),
        ({"env": lambda: Drift(3)}, "have 2 channels"),
        ({"env": Drift, "recipe": "paper"}, "needs the default"),
    ],
)
def test_a_wrong_environment_fails_before_the_teacher_runs(options, message):
    teacher = analytic_teacher()
    with pytest.raises((ValueError, TypeError), match=message):
        distill(teacher, **options)
    assert teacher.model.evaluations == 0


def test_banks_of_two_teachers_are_not_mixed(bank, tmp_path):
    with pytest.raises(ValueError, match="differ in their teacher"):
        fit([bank, collect(analytic_teacher(seed=1), contexts(20), tmp_path)])


@pytest.mark.slow
def test_far_states_give_finite_and_bounded_noise(bank):
    policy = GARPolicy(analytic_teacher(), fit(bank))
    distribution = policy.distribution(30 * UNSEEN)
    assert (
        distribution.broad.stddev.max() < 2 and distribution.log_prob(distribution.sample()).isfinite().all()
    )
    # The components follow the teacher's own pass, which there is far noisier than it ever was in the fit.
    own = (
        TeacherPolicy(policy.teacher).act(30 * UNSEEN.repeat(50, axis=0), seed=0).reshape(100, 50, -1).std(1)
    )
    assert distribution.narrow.stddev.max() < 2 and distribution.stddev.max() < 3 * own.max()


@pytest.mark.parametrize(("wiggle", "offset"), [(0.1, 0.0), (0.0, 300.0)])
@pytest.mark.slow
def test_a_deterministic_teacher_still_gets_a_usable_likelihood(wiggle, offset):
    model = GaussianFlow(4, 2)

    def velocity(c, x, t):
        mean, t = x + model.velocity(c, x, 0 * t), t[:, None, None]
        return (mean + wiggle * (4 * mean).sin() * (t > 0.5) - x) / (1 - t)

    teacher = analytic_teacher(model=model, velocity=velocity, offset=offset)
    policy = distill(teacher, contexts(300), covariance="diagonal")
    distribution = policy.distribution(UNSEEN)
    for actor in (policy, TeacherPolicy(teacher)):
        assert (distribution.log_prob(actor.act(UNSEEN)) + distribution.entropy()).median() > -30


def test_rounds_do_not_write_into_an_earlier_result(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match="already exists"):
        distill(analytic_teacher(), env=Drift, bank=tmp_path)

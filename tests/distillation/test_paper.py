from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from gar_gym import ActionLayout, Command, GARPolicy, collect, distill, fit
from gar_gym.distillation import RECIPES
from gar_gym.distillation.accuracy import moment_errors
from gar_gym.distillation.optimization import Plateau, Schedule
from gar_gym.distillation.paper import diagonal_loss, full_loss, regularized_covariance
from gar_gym.distillation.regression import fit_affine
from gar_gym.readouts.paper import PositionAffine
from tests.models import GRIPPER_LAYOUT, QUICK, GaussianFlow, analytic_teacher, contexts

SHORTENED = replace(RECIPES["paper"], schedule=Schedule(evaluate_every=200, hold=1000, max_updates=2400))


@pytest.fixture(scope="module")
def banked(tmp_path_factory):
    teacher = analytic_teacher(GRIPPER_LAYOUT, scale=[2.0, 1.0, -0.5], offset=[10.0, 0.1, -3.0])
    return teacher, collect(teacher, contexts(600), tmp_path_factory.mktemp("bank"), recipe="paper")


@pytest.mark.parametrize("covariance", ["diagonal", "full", "markov"])
def test_it_recovers_the_analytic_teacher(banked, covariance):
    teacher, bank = banked
    unseen = 0.9 * contexts(100, seed=1)
    distribution = GARPolicy(teacher, fit(bank, recipe=SHORTENED, covariance=covariance)).distribution(unseen)
    mean, true = teacher.model.deployed(unseen, steps=5, execute=3)
    mean, spread = mean.view(-1, 3, 3), true.diagonal(dim1=1, dim2=2).sqrt().view(-1, 3, 3)
    expected = torch.tensor([10.0, -3.0]) + torch.tensor([2.0, -0.5]) * mean[..., ::2]
    np.testing.assert_allclose(distribution.mean[..., ::2], expected, atol=0.01)
    np.testing.assert_allclose(
        distribution.stddev[..., ::2], torch.tensor([2.0, 0.5]) * spread[..., ::2], rtol=0.06
    )
    if covariance != "diagonal":
        factor = distribution.gaussian.factor()
        np.testing.assert_allclose((factor @ factor.mT)[:, 0, 2], 0.95 * true[:, 0, 3], rtol=0.12)


def test_it_recovers_command_probabilities_where_a_probit_is_exact():
    teacher = analytic_teacher(GRIPPER_LAYOUT, scale=2.0, offset=0.1)
    seen, unseen = (contexts(600, seed) * np.float32([0, 1, 1]) for seed in (0, 1))  # σ is then constant
    distribution = distill(teacher, seen, recipe=replace(QUICK, samples=384)).distribution(unseen)
    mean, covariance = teacher.model.deployed(unseen, steps=5, execute=3)
    on = stats.norm.sf(0.2, 0.1 + 2 * mean[:, 1::3], 2 * covariance.diagonal(dim1=1, dim2=2)[:, 1::3].sqrt())
    np.testing.assert_allclose((1 - distribution.mean[..., 1]) / 2, on, atol=0.015)


def test_the_papers_settings():
    recipe = RECIPES["paper"]
    assert (recipe.contexts, recipe.samples, recipe.covariance) == (6000, 384, "diagonal")
    plateau, rates = Plateau(recipe.schedule), {}
    for update in range(1000, 100_000, 1000):
        if plateau.finished(update, loss=1.0 - 1e-9 * update):
            break
        rates[update] = plateau.learning_rate
    assert update == 40_000  # the paper's shortest fits stop there
    assert [rates[at] for at in (11_000, 12_000, 15_000, 16_000, 32_000)] == pytest.approx(
        [1e-3, 3e-4, 3e-4, 9e-5, 1e-6]
    )


def test_shrinkage_and_floor_match_numpy():
    samples = np.random.default_rng(0).normal(size=(3, 50, 4)) @ np.triu(np.ones((4, 4)))
    samples[1, :, 2], samples[2] = 0.5, 1.0
    for given, result in zip(samples, regularized_covariance(torch.tensor(samples)), strict=True):
        plain = np.cov(given.T, bias=True)
        values, vectors = np.linalg.eigh(0.95 * plain + 0.05 * np.diag(np.diag(plain)))
        expected = vectors * np.maximum(values, max(1e-5 * np.diag(plain).mean(), 1e-10)) @ vectors.T
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-13)


def test_losses_on_a_worked_example():
    log_term = 0.1 * np.log(2) ** 2 / 2
    assert diagonal_loss(torch.tensor([[2.0, 1.0]]), torch.ones(1, 2)) == pytest.approx(0.5 + log_term)
    covariance = torch.tensor([[[2.0, 0.5], [0.5, 1.0]]])
    assert full_loss(covariance, torch.eye(2)[None]) == pytest.approx(1.5 / 4 + log_term)


def test_the_affine_mean_is_the_least_squares_solution():
    torch.manual_seed(0)
    features, targets = torch.nn.functional.layer_norm(torch.randn(300, 3, 6), (6,)), torch.randn(300, 3, 2)
    features -= features.mean(0)
    affine = PositionAffine(6, 3, 2)
    fit_affine(affine, features, targets, torch.arange(300))
    design = np.hstack([features.flatten(0, 1), np.tile(np.eye(3), (300, 1))])
    expected = design @ np.linalg.lstsq(design, targets.flatten(0, 1).numpy(), rcond=1e-6)[0]
    np.testing.assert_allclose(affine(features).detach().flatten(0, 1), expected, atol=1e-5)


def test_the_measures_on_a_worked_example():
    truth = torch.tensor([[3.0, 4.0], [0.0, 0.0]]), torch.tensor([[4.0, 1.0], [1.0, 1.0]])
    errors = moment_errors(torch.tensor([[3.0, 4.5], [1.0, 0.0]]), torch.ones(2, 2), *truth)
    assert (errors["mean_error"][1], errors["sd_error"][1], errors["tail_ratio"]) == pytest.approx(
        (10, 20, 0.25)
    )


@pytest.mark.parametrize("recipe", [QUICK, "default"], ids=["paper", "default"])
class TestEitherRecipe:
    @pytest.mark.slow
    def test_constant_coordinates(self, recipe):
        """Channel 0 has zero scale, and the flow drives channel 1 to 0.7."""
        model = GaussianFlow(4, 3)

        def velocity(c, x, t):
            return torch.where(
                torch.arange(3) == 1, (0.7 - x) / (1 - t[:, None, None]), model.velocity(c, x, t)
            )

        teacher = analytic_teacher(
            ActionLayout(4, 3, 3), model=model, velocity=velocity, scale=[0, 1, 1], offset=[2, 0, 0]
        )
        policy, observation = distill(teacher, contexts(60), recipe=recipe), contexts(1)[0]
        chunk, distribution = policy.act(observation), policy.distribution(observation)
        np.testing.assert_allclose(chunk[:, :2], [[2, 0.7]] * 3, atol=1e-6)
        assert distribution.gaussian.loc.shape == (3,) and (distribution.variance[:, :2] == 0).all()
        assert abs(distribution.log_prob(chunk)) < 20

    @pytest.mark.parametrize("indices", [(0, 1, 2), (2, 0)])
    @pytest.mark.slow
    def test_any_number_of_commands_at_any_index(self, recipe, indices):
        teacher = analytic_teacher(
            ActionLayout(2, 3, commands=[Command(i, threshold=0, off=0, on=i + 1) for i in indices])
        )
        policy, unseen = distill(teacher, contexts(200), recipe=recipe), contexts(300, seed=1)
        chunks, mean = (
            policy.act(unseen, deterministic=True),
            teacher.model.deployed(unseen, 5, 2)[0].view(-1, 2, 3),
        )
        for index in indices:
            assert (chunks[..., index] == (index + 1) * (mean[..., index] > 0).numpy()).mean() > 0.93
        assert policy.log_prob(unseen, policy.act(unseen)).isfinite().all()

    @pytest.mark.slow
    def test_a_single_coordinate(self, recipe):
        policy = distill(analytic_teacher(ActionLayout(1, 1)), contexts(40), recipe=recipe)
        assert policy.log_prob(contexts(5), policy.act(contexts(5))).abs().max() < 10

    @pytest.mark.slow
    def test_a_seed_fixes_the_policy(self, recipe):
        first, again, other = (
            distill(analytic_teacher(), contexts(30), recipe=recipe, seed=s) for s in (1, 1, 2)
        )
        assert first.identity() == again.identity() != other.identity()

    @pytest.mark.slow
    def test_two_contexts_suffice_even_without_gradients(self, recipe):
        with torch.inference_mode():
            policy = distill(analytic_teacher(), contexts(2), recipe=recipe)
        assert policy.log_prob(contexts(5), policy.act(contexts(5))).isfinite().all()


def test_a_huge_full_covariance_is_refused_at_once():
    teacher = analytic_teacher(ActionLayout(50, 8))
    with pytest.raises(ValueError, match="limited to 384 .* has 400"):
        distill(teacher, contexts(10), recipe="paper", covariance="full")
    assert teacher.model.evaluations == 0

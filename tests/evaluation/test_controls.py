import numpy as np
import pytest

from gar_gym import GARPolicy
from gar_gym.evaluation import CONTROLS, control
from tests.models import contexts

DRAWS = 1500


def motion(policy, observation):
    return policy.act(np.repeat(observation, DRAWS, axis=0), seed=0).reshape(DRAWS, -1)


@pytest.mark.parametrize(
    "name", ["teacher-full", "teacher-diagonal", "teacher-sample", "teacher-mean", "teacher-mean-gar-noise"]
)
def test_each_has_the_moments_that_it_names(markov_policy, name):
    observation = contexts(1, seed=2)
    (mean,), (teacher,) = (each.numpy() for each in markov_policy.teacher.model.deployed(observation, 5, 3))
    gar = markov_policy.distribution(observation).motion_covariance().reshape(6, 6).numpy()
    expected = {
        "full": teacher,
        "diagonal": np.diag(teacher.diagonal()),
        "sample": teacher,
        "mean": teacher / 256,
        "mean-gar-noise": gar,
    }
    chunks, covariance = (
        motion(control(name, markov_policy), observation),
        expected[name.removeprefix("teacher-")],
    )
    np.testing.assert_allclose(chunks.mean(0), mean, atol=0.15 * covariance.max() ** 0.5)
    np.testing.assert_allclose(np.cov(chunks.T), covariance, atol=0.15 * covariance.max())


def test_the_fixed_covariance_is_the_average_and_is_saved(markov_policy, tmp_path):
    markov_policy.save(tmp_path)
    fixed = control("fixed-covariance", GARPolicy.load(tmp_path, markov_policy.teacher))
    average = (
        markov_policy.distribution(contexts(4000, seed=1)).motion_covariance().mean(0).reshape(6, 6).numpy()
    )
    for observation in np.float32([[[-1, 0, 0]], [[1, 0, 0]]]):
        np.testing.assert_allclose(np.cov(motion(fixed, observation).T), average, atol=0.15 * average.max())
        np.testing.assert_array_equal(fixed.act(observation, True), markov_policy.act(observation, True))


@pytest.mark.parametrize("name", [name for name in CONTROLS if name != "one-step"])
def test_commands_stay_gars_and_a_seed_fixes_a_row(policy, name):
    chosen, observations = control(name, policy), contexts(300)
    chunks, expected = (
        chosen.act(observations, seed=np.arange(300)),
        policy.distribution(observations).mean[..., 1].numpy(),
    )
    assert set(np.unique(chunks[..., 1])) == {-1, 1} and np.mean(
        chunks[..., 1] * np.sign(expected)
    ) == pytest.approx(np.abs(expected).mean(), abs=0.08)
    np.testing.assert_allclose(chosen.act(observations[7], seed=7), chunks[7], atol=1e-4)

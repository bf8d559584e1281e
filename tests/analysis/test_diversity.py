import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

from gar_gym import TeacherPolicy
from gar_gym.analysis import entropy_difference, movement_order, order_diversity
from gar_gym.cli.demo_diffusion import trajectories
from gar_gym.constructed import SIGMA, ConstructedPolicy
from gar_gym.evaluation import success_difference
from tests.models import Drift, analytic_teacher


def test_the_papers_table_18():
    counts = {
        "teacher": [49, 48, 50, 48, 50, 50, 44, 50, 45, 49],
        "one-step": [47, 47, 50, 46, 50, 50, 45, 50, 47, 48],
        "GAR": [48, 47, 50, 48, 50, 50, 41, 50, 45, 48],
    }
    outcomes = {
        name: {task: np.arange(50) < n for task, n in enumerate(each)} for name, each in counts.items()
    }
    for other, printed in (("teacher", -1.2), ("one-step", -0.6)):
        assert success_difference(outcomes["GAR"], outcomes[other], paired=True).estimate == pytest.approx(
            printed
        )


def test_the_papers_table_19():
    teacher, diagonal = (
        {scene: ["first"] * count + ["second"] * (32 - count) for scene, count in enumerate(counts)}
        for counts in ([19, 32, 2, 2, 4, 32], [15, 32, 1, 32, 32, 32])
    )
    difference = entropy_difference(diagonal, teacher, seed=0)
    assert round(difference.estimate, 3) == -0.166
    assert (difference.low, difference.high) == pytest.approx((-0.266, -0.043), abs=0.005)
    with pytest.raises(ValueError, match="same scenes"):
        entropy_difference(teacher, {0: ["first"]})
    with pytest.raises(ValueError, match="non-empty list"):
        entropy_difference({0: []}, {0: ["first"]})


def test_an_object_moves_after_three_steps_beyond_the_threshold():
    def path(*distances):
        return np.outer([0, *distances], [0.006, 0.008, 0])

    paths = {
        "jolted": path(9, 9, 0, 9, 9),
        "late": path(0, 0, 9, 9, 9),
        "b": path(6, 6, 6, 6, 6),
        "a": path(9, 9, 9, 0, 0),
    }
    assert movement_order(paths) == (("a", "b"), ("late",))
    assert movement_order(paths, 0.08) == (("a",), ("late",)) and movement_order(paths, 0.1) == ()


class TwoObjects(Drift):
    """The first action's sign picks which object goes first."""

    def reset(self, *, seed=None, options=None):
        self.order, self.steps = [], 0
        return 0 * super().reset(seed=seed)[0], {}

    def step(self, action):
        self.order, self.steps = self.order or ["a", "b"][:: 1 if action[0] > 0 else -1], self.steps + 1
        return np.zeros(3, np.float32), 0.0, False, self.steps == 9, {}

    def object_positions(self):
        return {name: [0.06 * (name in self.order[: (self.steps + 3) // 4]), 0, 0] for name in "ab"}


class Unseeded(TwoObjects):
    def object_positions(self):
        return {"a": np.random.default_rng().normal(size=3)}


def test_a_policy_that_tosses_a_coin_has_one_bit():
    centre = -analytic_teacher().model.intercept[:3].detach()
    policies = {
        name: TeacherPolicy(analytic_teacher(offset=centre + shift))
        for name, shift in (("sure", 9), ("coin", 0))
    }
    result = order_diversity(policies, TwoObjects, runs=40, progress=False)
    bits = {
        (row["threshold"], row["policy"]): row["entropy"]
        for row in result["rows"]
        if row["measure"] == "full order"
    }
    assert bits[0.05, "coin"] > 0.9 and bits[0.05, "sure"] == bits[0.08, "coin"] == 0
    assert result["counts"][-1]["counts"] == {"nothing moved": 40}
    with pytest.raises(TypeError, match="object_positions"):
        order_diversity(policies, Drift)
    with pytest.raises(ValueError, match="began differently"):
        order_diversity(policies, Unseeded, progress=False)


def test_a_real_scene_names_its_free_objects():
    with gym.make("gar_wrappers:gar/Robosuite-v0", task="Stack") as env:
        env.reset(seed=0)
        positions, raw = (
            env.get_wrapper_attr("object_positions")(),
            env.unwrapped.simulator._get_observations(),
        )
    assert positions.keys() == {"cubeA", "cubeB"}
    np.testing.assert_allclose(positions["cubeB"], raw["cubeB_pos"])


def test_the_constructed_policy_splits_around_the_obstacle_and_meets_at_the_goal():
    paths, counts = trajectories()
    assert paths.shape == (128, 111, 2) and (paths[:, 0] == [-3, 0]).all()
    assert min(counts["above"], counts["below"]) > 45 and (counts["collided"], counts["at_the_goal"]) == (
        0,
        128,
    )
    assert np.abs(paths[:, 38, 1]).min() > 0.5
    policy, state = ConstructedPolicy(), np.array([-1.0, 0.4])
    chunk, mean = policy.act(state, seed=1), policy.act(state, deterministic=True)
    assert policy.log_prob(state, chunk) == pytest.approx(
        stats.norm(mean, SIGMA).logpdf(chunk).sum(), rel=1e-4
    )

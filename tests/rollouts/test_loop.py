from functools import partial

import numpy as np
import pytest

from gar_gym import TeacherPolicy
from gar_gym.rollouts import rollout
from tests.models import Counter, Drift, analytic_teacher

POLICY = TeacherPolicy(analytic_teacher())


def run(episodes=9, policy=POLICY, **options):
    return sorted(rollout(policy, Drift, episodes, record=True, **options), key=lambda episode: episode.index)


@pytest.mark.parametrize("options", [{"num_envs": 4}, {"num_envs": 50}, {"num_envs": 2, "parallel": True}])
def test_episodes_do_not_depend_on_the_number_of_environments(options):
    for episode, expected in zip(run(**options), run(num_envs=1), strict=True):
        assert (episode.index, episode.steps, episode.success) == (
            expected.index,
            expected.steps,
            expected.success,
        )
        np.testing.assert_array_equal(episode.observations[0], expected.observations[0])
        np.testing.assert_allclose(episode.actions, expected.actions, atol=1e-5)


def test_starts_depend_on_seed_and_index_alone():
    def starts(**options):
        return [tuple(episode.observations[0]) for episode in run(**options)]

    assert starts(episodes=[2, 7], policy=TeacherPolicy(analytic_teacher(seed=1))) == starts()[2::5]
    assert len({*starts(), *starts(seed=1)}) == 18


def test_success_and_rewards_belong_to_their_own_episode():
    episodes = run(30)
    assert {episode.success for episode in episodes} == {True, False}
    for episode in episodes:
        assert episode.success == (episode.observations[0, 2] > 0) and len(episode.actions) == episode.steps
        assert episode.total_reward == pytest.approx(episode.actions[:, 0].sum(), abs=1e-5)
        assert episode.best_reward == episode.actions[:, 0].max()


def test_a_passing_success_counts_and_no_step_is_wasted():
    made = []

    def make_env():
        made.append(Counter(length=4 + len(made), success_at=2))
        return made[-1]

    episodes = list(rollout(TeacherPolicy(analytic_teacher(encode=lambda o: 0 * o)), make_env, 5, num_envs=3))
    assert all(episode.success for episode in episodes)
    assert sorted(len(log) for env in made for log in env.log) == sorted(
        episode.steps for episode in episodes
    )


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (Drift(), "function that makes"),
        (partial(lambda env: env, Drift()), "same environment twice"),
        (dict, "plain Gymnasium"),
    ],
)
def test_a_wrong_factory_is_refused(make_env, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(rollout(POLICY, make_env, 2))

"""Figures that crashes, seeds and a busy machine could falsify; and mistakes that once failed obscurely."""

import json
import os
import random
import shutil
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from gar_gym import TeacherPolicy, distill, evaluate
from gar_gym.evaluation import compare, control
from gar_gym.evaluation.latency import Timings, measure_latency
from gar_gym.evaluation.results import summarize, write_results
from gar_gym.report.page import write_report
from gar_gym.rollouts import rollout
from gar_gym.sb3 import PriorPPO, make_vec_env
from gar_gym.serving import PolicyServer
from tests.models import BRIEF, Drift, analytic_teacher

POLICY, OTHER = (TeacherPolicy(analytic_teacher(seed=seed)) for seed in (0, 1))
run = partial(evaluate, num_envs=3, progress=False)


class Breaks(gym.Wrapper):
    """Wherever the episode would fail, the simulator does."""

    def __init__(self, how, env=None):
        super().__init__(env or Drift())
        self.how = how

    def step(self, action):
        state, _, *rest = self.env.step(action)
        if state[2] > 0:
            return state, -1.0, *rest
        if self.how == "error":
            raise RuntimeError("unstable")
        if self.how == "reward":
            return state, np.nan, *rest
        return np.full(3, {"observation": np.nan, "divergence": 1e30}[self.how]), -1.0, False, False, {}


@pytest.mark.parametrize("how", ["error", "reward", "observation", "divergence"])
def test_a_crash_gains_nothing_and_every_table_counts_it(how, tmp_path):
    truth = run(POLICY, lambda: gym.wrappers.TransformReward(Drift(), lambda _: -1.0), 20)
    failures = sum(not episode.success for episode in truth.episodes)
    for _ in range(2):  # nor does it block a second run
        results = compare({"a": POLICY, "b": POLICY}, partial(Breaks, how), 20, out=tmp_path, progress=False)
        assert results["a"].success == truth.success and len(results["a"].crashes) == failures > 0
    assert results["a"].total_reward.estimate < np.mean([each.total_reward for each in results["a"].episodes])
    write_report(tmp_path)
    for name in ("success.csv", "success.tex", "differences.csv"):
        text = (tmp_path / "report" / name).read_text()
        assert "crashed" in text and (f"{failures} of 20" in text or f"{failures} against {failures}" in text)


class Unseeded(Drift):
    def __init__(self, draw=lambda: int.from_bytes(os.urandom(4), "big")):
        super().__init__()
        self.draw = draw

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=self.draw())


def test_a_crash_is_no_second_chance_where_episodes_do_not_repeat():
    draws = iter(range(10**6))
    result = run(POLICY, lambda: Breaks("error", Unseeded(partial(next, draws))), 200)
    assert result.success.estimate == pytest.approx(0.5, abs=0.1)  # three chances would give 0.875


def test_rollouts_and_rounds_name_or_pass_over_a_nan():
    with pytest.raises(ValueError, match=r"NaN.*decision 2 of episode \d"):
        list(rollout(POLICY, partial(Breaks, "observation"), 9))
    policy = distill(POLICY.teacher, env=partial(Breaks, "reward"), recipe=BRIEF, contexts=30, progress=False)
    with pytest.raises(ValueError, match="reward is NaN"):
        PriorPPO("ReadoutPolicy", Breaks("reward"), policy, n_steps=64).learn(1)


class OwnGenerator(Drift):
    def reset(self, *, seed=None, options=None):
        return super().reset()


@pytest.mark.parametrize(
    "make_env",
    [
        OwnGenerator,
        partial(Unseeded, lambda: np.random.randint(2**31)),  # noqa: NPY002
        partial(Unseeded, lambda: random.getrandbits(31)),
    ],
)
def test_an_environment_that_draws_from_a_shared_generator_is_made_to_obey_the_seed(make_env):
    before = np.random.get_state()[1].copy(), random.getstate()  # noqa: NPY002
    first, second = (
        sorted(rollout(policy, make_env, 6, num_envs=count, record=True), key=lambda each: each.index)
        for policy, count in ((POLICY, 1), (OTHER, 4))
    )
    starts = [tuple(each.observations[0]) for each in first]
    assert starts == [tuple(each.observations[0]) for each in second] and len(set(starts)) == 6
    assert (before[0] == np.random.get_state()[1]).all() and before[1] == random.getstate()  # noqa: NPY002


def test_other_starts_are_never_called_paired(tmp_path):
    with pytest.warns(UserWarning, match="ignores reset.seed="):
        results = compare({"a": POLICY, "b": OTHER}, Unseeded, 10, out=tmp_path, progress=False)
    assert (
        not results["a"].is_paired_with(results["b"]) and "Not paired" in write_report(tmp_path).read_text()
    )
    with pytest.raises(ValueError, match="every copy of it goes through the same starts"):
        run(POLICY, lambda: Unseeded(partial(next, iter(range(99)))), 10)


class Reports(Drift):
    def __init__(self, word):
        super().__init__()
        self.word = word

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, self.word(info["is_success"])


@pytest.mark.parametrize(
    "word",
    [
        lambda won: {"success": float(won)},
        lambda won: {"success": [won]},
        lambda won: {"success": torch.tensor([bool(won)])},
        lambda won: {"is_success": {"task": won, "grasp": True}},
    ],
)
def test_success_is_read_as_other_simulators_report_it(word):
    assert run(POLICY, partial(Reports, word), 20).success == run(POLICY, Drift, 20).success


@pytest.mark.parametrize("value", [0.25, "False", [True, False], {"grasp": True}, -1])
def test_a_success_that_is_no_flag_is_refused(value):
    with pytest.raises(TypeError, match="environment's success"):
        run(POLICY, partial(Reports, lambda _: {"success": value}), 4)


class NoSeed(Drift):
    def reset(self):
        return super().reset()[0]


class FourValues(Drift):
    def step(self, action):
        state, reward, done, _, info = super().step(action)
        return state, reward, done, info


@pytest.mark.parametrize(
    "make_env", [NoSeed, FourValues, type("Env", (), {"__module__": "gym.core", "step": 0})]
)
def test_an_old_gym_environment_is_named(markov_policy, make_env, tmp_path):
    def by_hand():
        env = markov_policy.wrap(make_env())
        env.step(markov_policy.act(env.reset(seed=0)[0]))

    for use in (
        by_hand,
        lambda: run(POLICY, make_env, 2, out=tmp_path),
        lambda: distill(POLICY.teacher, env=make_env),
        lambda: PriorPPO("ReadoutPolicy", make_env(), markov_policy, n_steps=4).learn(1),
        lambda: PriorPPO("ReadoutPolicy", make_vec_env(make_env), markov_policy, n_steps=4).learn(1),
    ):
        with pytest.raises(TypeError, match="old Gym API.*shimmy"):
            use()


@pytest.mark.parametrize(
    ("policy", "hint"), [(lambda observation: 0, "BasePolicy"), (POLICY.teacher, "TeacherPolicy")]
)
def test_what_is_no_policy_is_named(policy, hint):
    for use in (
        partial(run, make_env=Drift),
        lambda p: next(rollout(p, Drift, 1)),
        PolicyServer,
        lambda p: make_vec_env(Drift, chunks=p),
    ):
        with pytest.raises(TypeError, match=hint):
            use(policy)
    with pytest.raises(TypeError, match="Expected a GARPolicy"):
        control("mean-only", policy)


def test_interruptions_do_not_change_a_speed_up():
    rng, work = np.random.default_rng(0), np.array([[4.8, 1.0, 0.1]]).repeat(64, axis=0)
    interrupted = rng.random(work.shape) < work / 6
    waits = 9.0 * interrupted + [0, 0, 2.9]  # the third is a server's answer
    timings = Timings(["teacher", "GAR", "served"], work + waits, work, interrupted)
    assert timings.is_busy and np.divide(*np.median(timings.elapsed, axis=0)[:2]) > 13
    assert timings.typical() == pytest.approx({"teacher": 4.8, "GAR": 1.0, "served": 3.0})
    assert measure_latency({"asleep": time.sleep}, [0.002], repeats=3)["asleep"] >= 2


def test_the_report_reads_any_json_and_leaves_nothing_stale(markov_policy, tmp_path):

    policies = {"a": POLICY, "b": OTHER}
    for name in ("kept", "a/b/c/removed"):
        write_results(
            tmp_path / name, summarize(policies, compare(policies, Drift, 2, progress=False), Drift)
        )
    path = tmp_path / "kept/results.json"
    path.write_text(json.dumps(dict(reversed(json.loads(path.read_text()).items()))), "utf-8-sig")
    write_report(tmp_path)
    assert list(tmp_path.glob("report/*removed*"))
    (tmp_path / "report/mine.png").touch()
    shutil.rmtree(tmp_path / "a")
    write_report(tmp_path)
    assert {path.name.partition("-")[0] for path in tmp_path.glob("report/*")} == {"kept", "mine.png"}


def test_a_nan_in_the_last_observation_is_a_crash():
    class Diverges(Drift):
        def step(self, action):
            state, reward, ended, _, info = super().step(action)
            if ended and state[2] <= 0:  # as `not distance > limit` has it
                return state * np.nan, reward, True, False, {"is_success": True}
            return state, reward, ended, False, info

    result = run(POLICY, Diverges, 20)
    assert result.success == run(POLICY, Drift, 20).success and "NaN" in result.crashes[0].crash
    with pytest.raises(ValueError, match="last observation of episode"):
        list(rollout(POLICY, Diverges, 20))


def test_quick_crashes_beside_long_episodes_do_not_end_the_run():
    class Fragile(Drift):
        def reset(self, **options):
            result = super().reset(**options)
            if self.state[2] < 0.6:
                raise RuntimeError("no placement")
            self.left = 60
            return result

    result = run(POLICY, Fragile, 60, num_envs=8)
    assert result.success.estimate == len(result.episodes) / 60 > 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_policy_that_always_crashes_the_simulator_scores_nothing_in_any_order(order):
    def make_env():
        def gentle(action):
            if abs(action).max() > 50:
                raise RuntimeError("unstable")
            return action

        return gym.wrappers.TransformAction(Drift(), gentle, None)

    policies = [("wild", TeacherPolicy(analytic_teacher(offset=90.0))), ("calm", POLICY)][::order]
    results = compare(dict(policies), make_env, 12, num_envs=3, progress=False)
    assert len(results["wild"].crashes) == 12 and results["calm"] == run(POLICY, Drift, 12)

import zipfile
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributions import MultivariateNormal, kl_divergence

from gar_gym import GARPolicy, History, distill, evaluate
from gar_gym.cli import main
from gar_gym.sb3 import PriorPPO, make_vec_env
from gar_wrappers.simulator import instructed_space
from tests.faulty import Slow
from tests.models import QUICK, Counter, Drift, analytic_teacher, contexts

SMALL = {"n_steps": 16, "n_epochs": 2, "seed": 0, "policy_kwargs": {"net_arch": [16]}}
KINDS = pytest.mark.parametrize("kind", ["ReadoutPolicy", "MlpPolicy"])


def model_of(kind, prior, make_env=Drift, n_envs=2, chunks=False, **options):
    return PriorPPO(
        kind, make_vec_env(make_env, n_envs, chunks=prior if chunks else None), prior=prior, **SMALL | options
    )


class AtRolloutEnd(BaseCallback):
    def __init__(self, look):
        super().__init__()
        self.look, self.seen = look, []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.seen.append(self.look(self.model))


def whole_rollout(model):
    buffer = model.rollout_buffer
    return buffer.inputs(), *(
        torch.from_numpy(part).flatten(0, 1) for part in (buffer.actions, buffer.log_probs)
    )


@KINDS
def test_every_first_ratio_is_one_and_readouts_start_at_the_prior(policy, kind):
    def look(model):
        inputs, actions, old = whole_rollout(model)
        with torch.no_grad():
            distribution = model.policy.get_distribution(inputs)
            return (
                model.policy.evaluate_actions(inputs, actions)[1] - old
            ).abs().max(), model.policy.prior_kl(inputs, distribution).abs().max()

    model, before = model_of(kind, policy, partial(Drift, 3)), deepcopy(policy.readouts.state_dict())
    if kind == "ReadoutPolicy":
        np.testing.assert_array_equal(
            model.to_gar().act(contexts(9), seed=1), policy.act(contexts(9), seed=1)
        )
    model.learn(600, callback := AtRolloutEnd(look))
    gaps, kls = np.transpose(callback.seen)
    assert len(gaps) > 1 and gaps.max() < 1e-4 and kls[-1] > 0 and (kls[0] == 0) == (kind == "ReadoutPolicy")
    assert all(torch.equal(before[name], part) for name, part in policy.readouts.state_dict().items())


def plain_kl(ours, theirs):
    """Torch's Gaussian KL on dense matrices, and a sum over every sequence of commands."""

    def dense(distribution):
        motion = distribution.coordinates.motion
        factor = motion(distribution.scale)[:, None] * distribution.gaussian.factor()
        return MultivariateNormal(motion(distribution.mean).double(), (factor @ factor.mT).double())

    bits = torch.cartesian_prod(*[torch.tensor([False, True])] * 3).view(8, 1, 3, 1)
    p, q = ours.commands.log_prob(bits), theirs.commands.log_prob(bits)
    return kl_divergence(dense(ours), dense(theirs)) + (p.exp() * (p - q)).sum(0)


@KINDS
def test_the_loss_has_the_gradient_of_the_plain_kl(policy, kind):
    model, observations = (
        model_of(kind, policy, partial(Drift, 3), learning_rate=0.02).learn(200),
        contexts(6),
    )
    actor = model.policy
    if kind == "ReadoutPolicy":
        actor.widen(2)
    with torch.no_grad():
        inputs, prior = actor.observe(observations)
        actions = actor(inputs)[0]
    actor.kl_coef, actor.ent_coef = 0.3, 0.0
    weights = list((actor.adjustment if kind == "ReadoutPolicy" else actor.head).parameters())
    bonus = actor.evaluate_actions(inputs, actions)[2]
    student = (
        model.to_policy().distribution(observations)
        if kind == "ReadoutPolicy"
        else actor.get_distribution(inputs)
    )
    expected = 0.3 * plain_kl(student, prior)
    torch.testing.assert_close(-bonus, expected.float(), rtol=1e-3, atol=1e-5)
    for ours, theirs in zip(
        *(torch.autograd.grad(each.sum(), weights) for each in (-bonus, expected)), strict=True
    ):
        assert theirs.abs().max() > 0
        torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-3 * float(theirs.abs().max()))


@pytest.mark.parametrize("chunks", [False, True])
@pytest.mark.parametrize("truncate", [False, True])
def test_chunks_are_discounted_by_their_steps_and_bootstrapped_at_a_time_limit(
    markov_policy, truncate, chunks
):
    """Episodes of 5 steps with rewards 1 to 5, in chunks of 3 and 2; the critic always says 10."""
    make_env = partial(Counter, truncate=truncate)
    model = model_of(
        "ReadoutPolicy", markov_policy, make_env, 1, chunks, gamma=0.5, gae_lambda=1.0, n_steps=4
    )
    model.policy.predict_values = lambda inputs: torch.full((len(inputs["summary"]), 1), 10.0)
    model.train = lambda: None
    model.learn(1)
    second = 4 + 0.5 * 5 + 0.25 * 10 * truncate
    np.testing.assert_allclose(
        model.rollout_buffer.returns[:, 0], [1 + 0.5 * 2 + 0.25 * 3 + 0.125 * second, second] * 2
    )
    assert model.num_timesteps == 10


@pytest.mark.parametrize("chunks", [False, True])
def test_the_teacher_runs_once_a_decision_and_no_action_crosses_episodes(chunks):
    teacher = analytic_teacher(
        encode=lambda o: 0 * o, scale=1e-3, offset=lambda o: 10 * o[:, :1] + o[:, 1:2] + torch.zeros(2)
    )
    prior, lengths = distill(teacher, contexts(30), recipe=QUICK, progress=False), iter([4, 7, 9])
    model = model_of("ReadoutPolicy", prior, lambda: Counter(next(lengths)), 3, chunks, n_steps=4)
    rows, train = [], model.train
    teacher.model.out.register_forward_hook(lambda *call: rows.append(len(call[-1])))
    model.train = lambda: rows.append("epochs") or train()
    model.learn(1)
    logs = [env.unwrapped.log for env in model.env.envs]
    for log in logs:  # each action says in which episode, and at which step, it was decided
        for number, episode in enumerate(log, 1):
            assert [round(action[0]) for action in episode] == [
                10 * number + step // 3 * 3 for step in range(len(episode))
            ]
    decisions = sum(
        len(episode) // 3 + 1 if episode is log[-1] else -(-len(episode) // 3)
        for log in logs
        for episode in log
    )
    assert rows.pop() == "epochs" and sum(rows) == decisions and rows[0] == 3 and (set(rows) == {3}) == chunks


@pytest.mark.slow
def test_it_learns_and_the_weight_holds_it_back(markov_policy, tmp_path):
    runs = {
        weight: model_of(
            "ReadoutPolicy",
            markov_policy,
            n_envs=8,
            chunks=True,
            kl_coef=weight,
            learning_rate=1e-2,
            n_epochs=5,
        ).learn(4000)
        for weight in (0, 1)
    }
    runs[0].to_gar().save(tmp_path)
    tuned = GARPolicy.load(tmp_path, markov_policy.teacher)
    before, after = (
        evaluate(each, Drift, 400, progress=False).total_reward for each in (markov_policy, tuned)
    )
    assert after.low > before.high and runs[0].prior_kl > 5 * runs[1].prior_kl > 0
    np.testing.assert_array_equal(
        tuned.act(contexts(4), seed=0), runs[0].to_policy().act(contexts(4), seed=0)
    )
    again = model_of("ReadoutPolicy", tuned).to_gar()
    np.testing.assert_array_equal(again.act(contexts(4), seed=0), tuned.act(contexts(4), seed=0))


def test_exploration_widens_and_the_tuned_policy_does_not(markov_policy, tmp_path):
    def lottery():
        rng = np.random.default_rng(0)
        return gym.wrappers.TransformReward(Drift(), lambda _: rng.random())

    model = model_of("ReadoutPolicy", markov_policy, lottery, 8, True, max_widening=4, learning_rate=0)
    model.learn(6000).save(tmp_path / "model")
    loaded = PriorPPO.load(tmp_path / "model", prior=markov_policy)
    assert model.widening.factor == loaded.widening.factor == 4 and model.prior_kl == 0
    (fresh := model_of("ReadoutPolicy", markov_policy)).set_parameters(str(tmp_path / "model"))
    assert fresh.learn(1).policy.adjustment.exploration_scale == 4
    inputs, prior = loaded.policy.observe(contexts(1).repeat(2000, 0))
    explored = loaded.policy.executed(loaded.policy(inputs)[0], prior)
    torch.testing.assert_close(explored.std(0), 4 * prior.stddev[0], rtol=0.1, atol=0)
    np.testing.assert_array_equal(
        loaded.to_gar().act(contexts(4), seed=0), markov_policy.act(contexts(4), seed=0)
    )


def test_what_is_explored_is_centred_on_the_tuned_policy(markov_policy, tmp_path):
    model = model_of("ReadoutPolicy", markov_policy, learning_rate=0.02).learn(200)
    model.policy.widen(8)
    model.to_gar().save(tmp_path)
    inputs, prior = model.policy.observe(contexts(5))
    centre = model.policy.executed(model.policy(inputs, deterministic=True)[0], prior).detach()
    tuned = GARPolicy.load(tmp_path, markov_policy.teacher).distribution(contexts(5)).mean
    torch.testing.assert_close(centre, tuned)
    assert (tuned - prior.mean).abs().max() > 0.01


def test_the_critic_is_fitted_to_the_discounted_returns(markov_policy):
    """Episodes of 5 steps with rewards 1 to 5, in chunks of 3 and 2. PPO's own steps have no length."""

    def make_env():
        return gym.wrappers.TransformObservation(Counter(), lambda seen: seen * np.float32([0, 0.2, 1]), None)

    options = {"gamma": 0.5, "learning_rate": 0, "n_steps": 64, "policy_kwargs": {}}
    model = model_of("ReadoutPolicy", markov_policy, make_env, 8, **options)
    values = model.learn(8000).rollout_buffer.values.reshape(8, 64)
    np.testing.assert_allclose(np.sort(values[0, :2]), [2.75 + 0.125 * 6.5, 6.5], rtol=0.1)


def test_the_weight_follows_a_schedule_or_a_target_and_is_logged(markov_policy, tmp_path):
    def logged(name, **options):
        model_of(
            "ReadoutPolicy", markov_policy, tensorboard_log=str(tmp_path), ent_coef=0.01, **options
        ).learn(400, tb_log_name=name)
        events = EventAccumulator(str(tmp_path / f"{name}_1")).Reload()
        assert events.Scalars("train/prior_kl") and events.Scalars("rollout/ep_rew_mean")
        return np.array([event.value for event in events.Scalars("train/kl_coef")])

    assert (np.diff(logged("falling", kl_coef=lambda remaining: remaining)) < 0).all()
    assert (np.diff(logged("tight", kl_coef=0.01, kl_target=1e-12)) > 0).all()
    assert (np.diff(logged("loose", kl_coef=0.01, kl_target=50)) < 0).all()


@KINDS
@pytest.mark.slow
def test_seeds_callbacks_saving_and_resuming(markov_policy, kind, tmp_path):
    callbacks = [
        CheckpointCallback(50, str(tmp_path)),
        EvalCallback(
            make_vec_env(Drift),
            n_eval_episodes=2,
            eval_freq=50,
            best_model_save_path=str(tmp_path),
            verbose=0,
        ),
    ]
    model, twin = (model_of(kind, markov_policy).learn(250, each) for each in (callbacks, None))
    action = model.predict(contexts(4), deterministic=True)[0]
    np.testing.assert_array_equal(twin.predict(contexts(4), deterministic=True)[0], action)
    assert (tmp_path / "best_model.zip").exists() and (tmp_path / "rl_model_100_steps.zip").exists()
    model.save(tmp_path / "é model")
    with zipfile.ZipFile(tmp_path / "é model.zip") as archive:
        assert b"GaussianFlow" not in archive.read("data") and b"intercept" not in archive.read("policy.pth")
    loaded = PriorPPO.load(tmp_path / "é model", make_vec_env(Drift, 3), prior=markov_policy)
    np.testing.assert_array_equal(loaded.predict(contexts(4), deterministic=True)[0], action)
    assert loaded.learn(50, reset_num_timesteps=False).num_timesteps >= model.num_timesteps + 50
    with pytest.raises(ValueError, match="another prior"):
        PriorPPO.load(
            tmp_path / "é model",
            prior=distill(markov_policy.teacher, contexts(20), recipe=QUICK, progress=False),
        )
    if kind == "ReadoutPolicy":
        with pytest.raises(ValueError, match="prior=policy"):
            PriorPPO.load(tmp_path / "é model")
    else:
        np.testing.assert_array_equal(
            PriorPPO.load(tmp_path / "é model").predict(contexts(4), deterministic=True)[0], action
        )


def test_predict_keeps_its_queue_in_the_state(markov_policy):
    model, observations = model_of("ReadoutPolicy", markov_policy), contexts(4)
    chunk, state, actions = markov_policy.act(observations[0], deterministic=True), None, []
    for observation in observations[:3]:
        earlier, (action, state) = state, model.predict(observation, state, False, deterministic=True)
        actions.append(action)
    np.testing.assert_allclose(actions, chunk, atol=1e-6)
    np.testing.assert_allclose(model.predict(observations[3], earlier, False)[0], chunk[2], atol=1e-6)
    with pytest.raises(ValueError, match="Pass episode_start"):
        model.predict(observations[3], earlier)
    fresh = model.predict(observations[3], earlier, np.array([True]), deterministic=True)[0]
    np.testing.assert_allclose(fresh, markov_policy.act(observations[3], deterministic=True)[0], atol=1e-6)


@pytest.mark.slow
def test_a_student_learns_the_prior(markov_policy):
    model = model_of("MlpPolicy", markov_policy, n_envs=8, n_steps=32, policy_kwargs={}).learn(1500)
    ours, theirs = (each.act(contexts(50), deterministic=True) for each in (model.to_policy(), markov_policy))
    assert model.prior_kl < 0.5 and np.abs(ours - theirs).mean() < 0.15 * theirs.std()


class Instructed(Slow):
    def __init__(self):
        self.observation_space = instructed_space(3, ["image"], 36)
        self.observation_space["secret"] = spaces.Box(-1, 1, (5,))

    def reset(self, **options):
        return self.dress(super().reset(**options)[0]), {}

    def step(self, action):
        state, *rest = super().step(action)
        return self.dress(state), *rest

    def dress(self, state):
        image = np.full((36, 36, 3), self.left, np.uint8)
        return {
            "state": state,
            "image": image,
            "instruction": "sers le café",
            "secret": np.float32([self.left] * 5) / 20,
        }


@pytest.mark.parametrize(
    ("kind", "chunks", "parallel"), [("ReadoutPolicy", True, True), ("MultiInputPolicy", False, False)]
)
@pytest.mark.slow
def test_images_text_history_and_privileged_state(kind, chunks, parallel):
    def encode(observations):
        assert observations["image"].shape[1:] == (2, 36, 36, 3) and "secret" not in observations
        texts.update(observations["instruction"])
        return observations["state"][:, -1]

    texts, teacher = (
        set(),
        analytic_teacher(
            observation_space=instructed_space(3, ["image"], 36), encode=encode, history=History(2)
        ),
    )
    given = {
        "state": contexts(40).reshape(20, 2, 3),
        "image": np.zeros((20, 2, 36, 36, 3), np.uint8),
        "instruction": "x",
    }
    prior = distill(teacher, given, recipe=QUICK, progress=False)
    env = make_vec_env(Instructed, 2, chunks=prior if chunks else None, parallel=parallel)
    model = PriorPPO(kind, env, prior=prior, **SMALL | {"n_steps": 4}).learn(30)
    env.close()
    assert "sers le café" in texts and model.rollout_buffer.observations["vectors"].shape[-1] == 2 * (3 + 5)
    assert np.isfinite(evaluate_policy(model, make_vec_env(Instructed, 2), 3)[0])
    assert model.predict({key: part for key, part in Instructed().reset()[0].items() if key != "secret"})[
        0
    ].shape == (2,)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (36, 36, 3), np.uint8),
        spaces.Box(0, 255, (3, 36, 36), np.float32),
        spaces.Box(-1, 12, (36, 36, 1), np.float32),
    ],
)
@pytest.mark.slow
def test_a_cnn_student_reads_a_bare_image(space):
    def picture(level):
        return np.full(space.shape, level, space.dtype)

    env = gym.wrappers.TransformObservation(Instructed(), lambda seen: picture(seen["image"][0, 0, 0]), space)
    teacher = analytic_teacher(observation_space=space, encode=lambda images: images.flatten(1)[:, :3] / 12)
    prior = distill(teacher, [picture(level) for level in range(12)], recipe=QUICK, progress=False)
    student = PriorPPO("CnnPolicy", env, prior=prior, **SMALL | {"n_steps": 4}).learn(1).to_policy()
    assert np.ptp(student.act(np.stack([picture(2), picture(10)]), deterministic=True), axis=0).max() > 1e-3


def test_chunked_and_plain_environments_are_told_apart(markov_policy, tmp_path):
    model = model_of("ReadoutPolicy", markov_policy, chunks=True)
    with pytest.raises(ValueError, match="without chunks="):
        model.learn(1, [EvalCallback(make_vec_env(Drift, chunks=markov_policy))])
    model.learn(1, progress_bar=True).save(tmp_path / "model")
    assert PriorPPO.load(tmp_path / "model", make_vec_env(Drift), prior=markov_policy).learn(1).num_timesteps


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: Drift(3), {}, "actions have 2 channels"),
        (lambda: "gar/Planar-v0", {}, r"has shape \(3,\)"),
        (lambda: VecNormalize(DummyVecEnv([Drift])), {}, "norm_obs=False"),
        (lambda: gym.vector.SyncVectorEnv([Drift]), {}, "make_vec_env"),
        (Drift, {"prior": None}, "must be a GARPolicy"),
        (Drift, {"policy_kwargs": {"ortho_init": True}}, "do not apply: ortho_init"),
        (Drift, {"max_widening": 0.5}, "at least 1"),
        (Drift, {"n_steps": 1}, "at least 2"),
        (Drift, {"kl_coef": -1}, "at least 0"),
        (Drift, {"kl_coef": 0, "kl_target": 1}, "kl_target"),
    ],
)
def test_what_does_not_fit_is_refused_before_training(markov_policy, make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PriorPPO("ReadoutPolicy", make(), **{"prior": markov_policy, **options})


def test_the_command_trains_resumes_and_reports(markov_policy, tmp_path, capsys):
    markov_policy.save(tmp_path / "prior")
    command = ["finetune", "--teacher", "tests.models:analytic_teacher", "--policy", str(tmp_path / "prior")]
    command += ["--env", "tests.models:Drift", "--out", str(tmp_path / "run"), "--steps"]
    assert main([*command, "100"]) == 0
    (first,) = tmp_path.glob("run/policy-*")
    assert main([*command, str(int(first.name[7:]) + 1)]) == main(["report", str(tmp_path / "run")]) == 0
    assert len(list(tmp_path.glob("run/policy-*"))) == 2 and (tmp_path / "run/report/learning.pdf").exists()
    assert GARPolicy.load(first, markov_policy.teacher).act(contexts(1)).shape == (1, 3, 2)
    assert len(EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("train/prior_kl")) == 2
    assert main([*command, "100", "--student"]) == 1 and "differs in: student" in capsys.readouterr().err


@pytest.mark.gpu
@KINDS
def test_on_a_gpu(kind):
    prior = distill(analytic_teacher().to("cuda"), contexts(60), recipe=QUICK, progress=False)
    model = model_of(kind, prior).learn(200)
    assert model.device.type == "cuda" and model.predict(contexts(2))[0].shape == (2, 2)


class Nested(Drift):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        inner = spaces.Dict(state=self.observation_space, task=spaces.Text(9), secret=spaces.Box(0, 1, (2,)))
        self.observation_space = spaces.Dict(robot=inner)

    def reset(self, **options):
        return self.dress(super().reset(**options)[0]), {}

    def step(self, action):
        state, *rest = super().step(action)
        return self.dress(state), *rest

    def dress(self, state):
        return {"robot": {"state": state, "task": "drift", "secret": np.ones(2, np.float32)}}


@pytest.mark.parametrize(("kind", "chunks"), [("ReadoutPolicy", True), ("MultiInputPolicy", False)])
def test_nested_observations_and_unbounded_actions_train(kind, chunks, tmp_path):
    space = spaces.Dict(robot=spaces.Dict(state=Drift().observation_space, task=spaces.Text(9)))
    teacher = analytic_teacher(observation_space=space, encode=lambda o: o["robot"]["state"])
    prior = distill(
        teacher, {"robot": {"state": contexts(60), "task": "drift"}}, recipe=QUICK, progress=False
    )
    env = make_vec_env(Nested, 2, chunks=prior if chunks else None)
    PriorPPO(kind, env, prior, n_steps=4, warm_start=False).learn(1).save(tmp_path / "model")
    model = PriorPPO.load(tmp_path / "model", env, prior=prior).learn(1)
    nested, flat = Nested().reset(seed=0)[0], make_vec_env(Nested, seed=0).reset()
    np.testing.assert_allclose(
        *(model.predict(each, deterministic=True)[0].ravel() for each in (nested, flat)), atol=1e-6
    )
    assert list(model.interface.privileged) == ["robot/secret"]

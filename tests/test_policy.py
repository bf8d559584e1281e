import json
import pickle
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gar_gym import GARPolicy, History, OneStepPolicy, TeacherPolicy, distill
from tests.models import GRIPPER_LAYOUT, QUICK, Counter, GaussianFlow, analytic_teacher, contexts

OBSERVATIONS = contexts(5, seed=3)
UNITS = {"scale": [2.0, 1.0, -0.5], "offset": [10.0, 0.0, -3.0]}


def test_act_draws_from_the_distribution(policy):
    chunks, distribution = (
        policy.act(OBSERVATIONS[[0] * 20_000], seed=0),
        policy.distribution(OBSERVATIONS[0]),
    )
    assert chunks.dtype == np.float32 and set(np.unique(chunks[..., 1])) <= {-1, 1}
    np.testing.assert_allclose(chunks.mean(0), distribution.mean, atol=0.03)
    np.testing.assert_allclose(chunks.std(0), distribution.stddev, rtol=0.05, atol=0.02)
    np.testing.assert_array_equal(policy.act(OBSERVATIONS[0], deterministic=True), distribution.mode)
    assert torch.equal(
        policy.log_prob(OBSERVATIONS[0], chunks[::-2]), distribution.log_prob(chunks[::-2].tolist())
    )


def test_each_call_is_one_evaluation(policy):
    model, chunk = policy.teacher.model, policy.act(OBSERVATIONS)
    for call in (
        policy.act,
        policy.distribution,
        policy.mean_only().act,
        policy.one_step().act,
        lambda o: policy.log_prob(o, chunk),
    ):
        before = model.evaluations
        call(OBSERVATIONS)
        assert model.evaluations == before + 1


@pytest.mark.parametrize(
    "variant", [lambda p: p, GARPolicy.mean_only, GARPolicy.one_step, lambda p: TeacherPolicy(p.teacher)]
)
def test_every_policy_shares_act_and_its_seeding(policy, variant):
    actor = variant(policy)
    together = actor.act(OBSERVATIONS, seed=np.arange(5))
    alone = [actor.act(observation, seed=row) for row, observation in enumerate(OBSERVATIONS)]
    assert together.shape == (5, 3, 3) and set(np.unique(together[..., 1])) <= {-1, 1}
    np.testing.assert_allclose(together, alone, atol=1e-5)
    streams = []
    for _ in range(2):
        actor.seed(7)
        streams.append([actor.act(OBSERVATIONS) for _ in range(2)])
    np.testing.assert_array_equal(*streams)
    with pytest.raises(ValueError, match="2 seeds for 5"):
        actor.act(OBSERVATIONS, seed=[0, 1])


def test_mean_only_still_samples_commands(policy):
    undecided = contexts(200)[policy.distribution(contexts(200)).variance[:, 0, 1].argmax()]
    chunks = policy.mean_only().act([undecided] * 50, seed=0)
    assert np.ptp(chunks[..., ::2], axis=0).max() < 1e-5 and len(np.unique(chunks[:, 0, 1])) == 2


def test_native_commands_are_thresholded_after_decoding():
    teacher = analytic_teacher(GRIPPER_LAYOUT, scale=-2.0, offset=0.5)
    decoded = 0.5 - 2 * teacher.model.deployed(contexts(50), 5, 3)[0].view(-1, 3, 3)[..., 1]
    np.testing.assert_array_equal(
        OneStepPolicy(teacher).act(contexts(50))[..., 1], np.where(decoded >= 0.2, -1, 1)
    )


def test_gradients_reach_the_chunk_and_the_readouts_but_not_the_teacher(policy, tmp_path):
    policy.save(tmp_path)
    trainable = GARPolicy.load(tmp_path, policy.teacher)
    trainable.readouts.requires_grad_()
    chunk = torch.tensor(trainable.act(OBSERVATIONS), requires_grad=True)
    trainable.log_prob(OBSERVATIONS, chunk).sum().backward()
    assert chunk.grad.abs().sum() > 0 and all(p.grad is not None for p in trainable.readouts.parameters())
    assert all(parameter.grad is None for parameter in policy.teacher.model.parameters())


def test_saving_round_trips_and_never_overwrites(policy, tmp_path):
    folder = tmp_path / "rün 1" / "policy"
    policy.save(folder)
    loaded = GARPolicy.load(str(folder), teacher=analytic_teacher(GRIPPER_LAYOUT, **UNITS))
    np.testing.assert_array_equal(loaded.act(OBSERVATIONS, seed=0), policy.act(OBSERVATIONS, seed=0))
    for taken in (folder, folder.parent, folder / "policy.json"):
        with pytest.raises(ValueError, match="already exists"):
            policy.save(taken)
    assert [path.name for path in folder.parent.iterdir()] == ["policy"]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"seed": 1}, "weights"),
        ({"scale": 2.0}, "normalisation"),
        ({"num_steps": 4}, "num_steps"),
        ({"encode": lambda observations: observations / 2}, "test input"),
        ({"noise_at": 1}, "noise_at"),
    ],
)
def test_another_teacher_is_refused(policy, change, name):
    with pytest.raises(ValueError, match=f"another teacher.*{name}"):
        GARPolicy(analytic_teacher(GRIPPER_LAYOUT, **{**UNITS, **change}), policy.readouts)


def test_another_offset_function_is_refused(tmp_path):
    distill(analytic_teacher(offset=lambda o: o[:, :2]), contexts(20), recipe=QUICK).save(tmp_path)
    GARPolicy.load(tmp_path, analytic_teacher(offset=lambda state: state[:, [0, 1]]))
    with pytest.raises(ValueError, match="offset and decode functions"):
        GARPolicy.load(tmp_path, analytic_teacher(offset=lambda o: o[:, 1:]))


@pytest.mark.parametrize("name", ["policy.json", "readouts.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.99])
def test_a_truncated_file_is_named(policy, tmp_path, name, kept):
    policy.save(tmp_path)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(kept * len(content))])
    with pytest.raises(ValueError, match=f"{name} is truncated or damaged"):
        GARPolicy.load(tmp_path, policy.teacher)


def test_other_unreadable_policies(policy, tmp_path):
    with pytest.raises(FileNotFoundError, match="No policy at"):
        GARPolicy.load(tmp_path, policy.teacher)
    policy.save(tmp_path)
    weights = load_file(tmp_path / "readouts.safetensors")
    save_file({**weights, "noise": weights["noise"] * torch.nan}, tmp_path / "nan")
    (tmp_path / "nan").replace(tmp_path / "readouts.safetensors")
    with pytest.raises(ValueError, match="noise contains NaN"):
        GARPolicy.load(tmp_path, policy.teacher)
    manifest = json.loads((tmp_path / "policy.json").read_text())
    (tmp_path / "policy.json").write_text(json.dumps({**manifest, "version": 99}))
    with pytest.raises(ValueError, match="version 99.*Upgrade"):
        GARPolicy.load(tmp_path, policy.teacher)


def test_stepwise_matches_wrap_with_history_across_episodes():
    model = GaussianFlow(4, 2)
    policy = OneStepPolicy(
        analytic_teacher(model=model, history=History(2, 2), encode=lambda o: 0.1 * (o[:, 0] + 2 * o[:, 1]))
    )
    lengths, logs = (4, 7), []
    for length in lengths:
        env = pickle.loads(pickle.dumps(policy.wrapper))(Counter(length))
        observation, _ = env.reset(seed=length)
        for _ in range(12):
            observation, _, ended, _, _ = env.step(policy.act(observation))
            observation = env.reset()[0] if ended else observation
        logs.append(env.unwrapped.log)

    envs = gym.vector.SyncVectorEnv([lambda n=n: Counter(n) for n in lengths], autoreset_mode="SameStep")
    actor, starts, (observations, _) = policy.stepwise(), np.ones(2, bool), envs.reset(seed=list(lengths))
    for _ in range(21):
        observations, _, starts, _, _ = envs.step(actor.act(observations, episode_start=starts))
    for env, log in zip(envs.envs, logs, strict=True):
        np.testing.assert_allclose(env.log[:3], log[:3], atol=1e-5)
    with pytest.raises(ValueError, match="changed from 2 to 1"):
        actor.act(observations[0], episode_start=False)
    with pytest.raises(ValueError, match="Pass episode_start"):
        actor.act(observations)
    assert actor.act(observations[0], episode_start=True).shape == (2,)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "covariance"),
    [("default", "markov"), ("default", "full"), (QUICK, "diagonal"), (QUICK, "full")],
)
def test_cuda_agrees_with_the_cpu(recipe, covariance, tmp_path):
    def teacher():
        return analytic_teacher(GRIPPER_LAYOUT, scale=2.0, offset=lambda observations: 3 * observations)

    on_gpu = distill(teacher().to("cuda"), contexts(100), recipe=recipe, covariance=covariance)
    on_gpu.save(tmp_path)
    on_cpu = GARPolicy.load(tmp_path, teacher())
    chunks, expected = on_cpu.act(OBSERVATIONS, seed=0), on_cpu.distribution(OBSERVATIONS)
    np.testing.assert_allclose(on_gpu.act(torch.tensor(OBSERVATIONS).cuda(), seed=0), chunks, atol=1e-4)
    for variant in (GARPolicy.mean_only, GARPolicy.one_step, lambda p: TeacherPolicy(p.teacher)):
        np.testing.assert_allclose(
            *(variant(p).act(OBSERVATIONS, seed=0) for p in (on_gpu, on_cpu)), atol=1e-4
        )
    log_prob, entropy = expected.log_prob(chunks), expected.entropy()
    moved = on_cpu.to("cuda").distribution(OBSERVATIONS)
    assert moved.sample().is_cuda
    np.testing.assert_allclose(moved.log_prob(chunks).cpu(), log_prob, atol=2e-3)
    np.testing.assert_allclose(moved.entropy().cpu(), entropy, atol=2e-3)
    assert torch.distributions.kl_divergence(moved, on_gpu.distribution(OBSERVATIONS)).abs().max() < 1e-3
    assert on_gpu.to("cpu").distribution(OBSERVATIONS).mean.device.type == "cpu"


def test_a_copy_has_its_own_readouts_and_shares_the_teacher(policy):
    expected, copy = policy.act(OBSERVATIONS, seed=0), deepcopy(policy)
    np.testing.assert_array_equal(copy.act(OBSERVATIONS, seed=0), expected)
    copy.readouts.feature_gain = torch.zeros_like(copy.readouts.feature_gain)
    assert copy.teacher is policy.teacher and not np.array_equal(copy.act(OBSERVATIONS, seed=0), expected)
    np.testing.assert_array_equal(policy.act(OBSERVATIONS, seed=0), expected)


def test_an_existing_empty_folder_is_filled_in_place(policy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    policy.save(".")
    assert GARPolicy.load(".", policy.teacher).identity() == policy.identity()


def test_moving_the_readouts_leaves_no_tensor_behind():
    policy = distill(analytic_teacher(GRIPPER_LAYOUT), contexts(20))
    policy.act(OBSERVATIONS)  # fills the modules' attribute caches
    modules = list(policy.readouts.double().modules())
    names = [(module, name) for module in modules for name in (*module._buffers, *module._parameters)]
    tensors = [getattr(module, name) for module, name in names]
    assert {each.dtype for each in tensors if each is not None and each.is_floating_point()} == {
        torch.float64
    }

"""The mixture over fixed noises, from collection to ``act``."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import halfnorm

from gar_gym import Bank, GARPolicy, TeacherPolicy, collect, distill, evaluate, fit
from gar_gym.distillation import RECIPES
from gar_gym.distillation.passes import PassPlan
from gar_gym.distillation.temperature import best_temperature
from gar_gym.distributions import MixtureDistribution
from gar_gym.sb3 import PriorPPO
from tests.cli.test_cli import TEACHER, gar
from tests.diffusing import SD, ddpm, diffusion_teacher
from tests.models import BRIEF, GRIPPER_LAYOUT, Drift, GaussianFlow, analytic_teacher, contexts

UNSEEN = 0.9 * contexts(20, seed=1)


@pytest.fixture(scope="module", params=[1, 2])
def mixed(request):
    teacher = analytic_teacher(GRIPPER_LAYOUT, scale=[2.0, 1.0, -0.5], offset=[10.0, 0.0, -3.0])
    recipe = replace(BRIEF, samples=8, schedule=replace(BRIEF.schedule, max_updates=300))
    return distill(teacher, contexts(400), recipe=recipe, passes=request.param, progress=False)


def test_act_draws_from_the_distribution_with_one_prefix_and_its_passes(mixed):
    model, rows = mixed.teacher.model, UNSEEN.repeat(40, axis=0)
    mixed.act(rows[0])
    for call, observations in ((mixed.act, rows), (mixed.distribution, UNSEEN[:3])):
        model.encoded = model.evaluations = 0
        call(observations)
        assert (model.encoded, model.evaluations) == (len(observations), mixed.passes)
    distribution, noise = mixed.distribution(rows), torch.from_numpy(mixed.draw_noise(len(rows), 5))
    assert isinstance(distribution, MixtureDistribution) and (noise[:, -1, 0] < -2.4).any()  # a broad draw
    np.testing.assert_allclose(mixed.act(rows, seed=5), distribution.from_noise(noise), atol=1e-4)
    np.testing.assert_allclose(mixed.act(rows, deterministic=True), distribution.mode, atol=1e-4)
    np.testing.assert_allclose(mixed.act(rows[:2], seed=[3, 4])[1], mixed.act(rows[0], seed=[4]), atol=1e-4)


def test_components_are_the_teachers_own_chunks(mixed):
    """At each temperature, their moments are those of the closed form."""
    mean, covariance = mixed.teacher.model.deployed(UNSEEN, 5, 3)
    sd = covariance.diagonal(dim1=1, dim2=2).sqrt().view(-1, 3, 3)[..., 0]
    for temperature in (1, 0.5):
        distribution = mixed.with_temperature(temperature).distribution(UNSEEN)
        np.testing.assert_allclose(distribution.mean[..., 0], 10 + 2 * mean.view(-1, 3, 3)[..., 0], atol=0.05)
        np.testing.assert_allclose(distribution.variance.sqrt()[..., 0], 2 * temperature * sd, rtol=0.15)
    own = TeacherPolicy(mixed.teacher).act(UNSEEN, deterministic=True)
    np.testing.assert_allclose(mixed.act(UNSEEN, deterministic=True)[..., 0], own[..., 0], atol=0.1)


def test_other_peoples_chunks_keep_the_gaussians_likelihood(mixed):
    chunks, gaussian = TeacherPolicy(mixed.teacher).act(UNSEEN, seed=0), mixed.gaussian()
    assert (mixed.log_prob(UNSEEN, chunks) >= gaussian.log_prob(UNSEEN, chunks) + np.log(0.01) - 1e-3).all()
    assert (gaussian.components, gaussian.passes) == (1, 1) and gaussian.readouts.summary["held_out"]


def test_files_keep_the_mixture_and_its_temperature(mixed, tmp_path):
    for name, policy in {"cool": mixed.with_temperature(0.25), "gaussian": mixed.gaussian()}.items():
        policy.save(tmp_path / name)
        opened = GARPolicy.load(tmp_path / name, mixed.teacher)
        assert opened.readouts.acting == policy.readouts.acting and opened.identity() != mixed.identity()
        np.testing.assert_array_equal(opened.act(UNSEEN, seed=0), policy.act(UNSEEN, seed=0))
    assert mixed.temperature == 1
    manifest = json.loads((path := tmp_path / "cool/policy.json").read_text())
    manifest["readouts"]["mixture"]["components"] = 10**12
    path.write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="damaged"):
        GARPolicy.load(tmp_path / "cool", mixed.teacher)


def test_ppo_starts_at_the_prior_and_runs_the_teacher_once_a_decision(mixed):
    model = PriorPPO("ReadoutPolicy", Drift(3), mixed, n_steps=16, batch_size=16, seed=0)
    np.testing.assert_allclose(model.to_gar().act(UNSEEN, seed=0), mixed.act(UNSEEN, seed=0), atol=1e-5)
    inputs, prior = model.policy.observe(rows := UNSEEN.repeat(50, axis=0))
    explored = model.policy.executed(model.policy(inputs)[0], prior) - prior.mean
    share = explored[..., 0].std() / mixed.distribution(rows[::50]).stddev[..., 0].mean()
    assert 0.3 < share < 0.8  # about half of the teacher's noise, however narrow the components are
    model.learn(16)
    network = mixed.teacher.model
    network.encoded = network.evaluations = 0
    model.learn(16, reset_num_timesteps=False)
    assert 16 <= network.encoded <= 18 and network.evaluations == mixed.passes * network.encoded
    tuned = model.to_gar()
    assert (torch.distributions.kl_divergence(*(p.distribution(UNSEEN) for p in (tuned, mixed))) > 0).all()
    assert tuned.gaussian().identity() == mixed.gaussian().identity()
    assert "untuned" in tuned.gaussian().readouts.summary["recipe"]
    motion = tuned.mean_only().act(UNSEEN.repeat(20, axis=0), seed=0)[::20, :, 0]
    np.testing.assert_allclose(motion, tuned.act(UNSEEN, deterministic=True)[..., 0], atol=1e-4)
    with pytest.raises(ValueError, match="needs a single Gaussian"):
        PriorPPO("MlpPolicy", Drift(3), tuned)


def test_a_coarse_teachers_components_are_wider_than_its_rounding():
    teacher = analytic_teacher(model=GaussianFlow(4, 2).bfloat16(), num_steps=1)
    recipe = replace(BRIEF, schedule=replace(BRIEF.schedule, max_updates=400))
    distribution = distill(teacher, contexts(200), recipe=recipe, components=4).distribution(UNSEEN)
    chunks = distribution.narrow.mean[:, 1]
    moved = chunks + 2**-9 * torch.randn(chunks.shape, generator=torch.Generator().manual_seed(0))
    assert (distribution.log_prob(chunks) - distribution.log_prob(moved)).mean() < 1


@pytest.mark.gpu
def test_every_component_is_drawn_on_a_gpu():
    policy, rows = distill(analytic_teacher(), contexts(60), recipe=BRIEF, components=8), contexts(1000)
    expected = policy.act(rows, seed=0)
    np.testing.assert_allclose(policy.to("cuda").act(rows, seed=0), expected, atol=1e-3)
    assert policy.log_prob(rows, expected).isfinite().all()


@pytest.mark.slow
def test_both_modes_are_kept():
    model = GaussianFlow(4, 2)

    def velocity(c, x, t):
        """The exact flow to N(±1, 0.1²) in every coordinate at once."""
        t = t[:, None, None]
        variance = (0.1 * t) ** 2 + (1 - t) ** 2
        mode = (t * x.sum((1, 2), keepdim=True) / variance).tanh()
        exact = mode + (0.01 * t - (1 - t)) / variance * (x - t * mode)
        return model.out(torch.cat([exact, c[:, None].expand(-1, 4, -1)], -1))

    teacher = analytic_teacher(model=model, velocity=velocity, num_steps=10)
    policy, rows = distill(teacher, contexts(500), progress=False), UNSEEN.repeat(200, axis=0)
    theirs, ours, gaussian = (
        np.histogram(each.act(rows, seed=0).mean((1, 2)), [-9, -0.5, 0.5, 9])[0] / len(rows)
        for each in (TeacherPolicy(teacher), policy, policy.gaussian())
    )
    np.testing.assert_allclose(ours, theirs, atol=0.05)
    assert gaussian[1] > 0.3


@pytest.mark.parametrize("prediction", ["epsilon", "sample", "v_prediction"])
def test_a_diffusion_pass_starts_from_the_forward_processs_noise(prediction):
    sampler = diffusion_teacher(scheduler := ddpm(prediction_type=prediction)).sampler
    for time, timestep in ((0.5, 9), (0.8, 3)):
        signal = float(scheduler.alphas_cumprod[timestep])
        assert np.square(sampler.noise_weights(time)).sum() == pytest.approx(1 - signal, rel=1e-3)
        assert sampler.signal_weight(time) ** 2 == pytest.approx(signal)


def test_a_stochastic_samplers_later_draws_are_kept():
    teacher, rows = diffusion_teacher(), UNSEEN.repeat(100, axis=0)
    policy = distill(teacher, contexts(600), recipe=BRIEF, progress=False)
    ours, theirs = (p.act(rows, seed=0).reshape(20, 100, -1).std(1) for p in (policy, TeacherPolicy(teacher)))
    assert policy.components == 64 and 0.5 * SD < theirs.mean() == pytest.approx(ours.mean(), rel=0.1)


@given(st.integers(2, 70), st.integers(1, 3), st.integers(1, 9), st.integers(1, 3))
def test_fixed_noises_are_balanced_and_leave_padding_alone(count, draws, horizon, channels):
    plan, response = PassPlan([0.0], [[1.0] * draws], channels), torch.ones(draws * horizon * channels, 1)
    noises = plan.fixed_noises(count, (horizon, 3), response, 0)
    if count % 2 == 0:  # along the response, they are the normal's quantiles
        along = noises.sum((1, 2, 3)).abs().sort().values[::2] / len(response) ** 0.5
        quantiles = halfnorm.ppf(np.arange(1, len(along) + 1) / (len(along) + 1))
        np.testing.assert_allclose(along, quantiles / np.sqrt(np.mean(quantiles**2)), atol=1e-4)
    paired = noises[: count // 2 * 2, ..., :channels].flatten(1)
    assert len(noises) == count and not noises[..., channels:].any() and paired.mean(0).abs().max() < 1e-5
    if count % 2 == 0 and count >= 2 * paired.shape[1]:
        np.testing.assert_allclose(paired.T @ paired / count, np.eye(paired.shape[1]), atol=1e-5)


def test_the_gaussian_is_that_of_components_1_and_too_few_contexts_give_it_alone(tmp_path):
    teacher = analytic_teacher()
    both, one = (distill(teacher, contexts(60), recipe=BRIEF, components=count) for count in (8, 1))
    np.testing.assert_allclose(both.gaussian().act(UNSEEN, seed=0), one.act(UNSEEN, seed=0), atol=1e-4)
    assert (both.components, one.components) == (8, 1) and one.gaussian() is one
    model = GaussianFlow(4, 2)

    def velocity(c, x, t):  # what the later steps add is too rough to learn from so few
        return model.velocity(c, x, t) + 9 * (t > 0.5)[:, None, None] * (99 * c[:, :1, None]).sin()

    assert (
        distill(analytic_teacher(model=model, velocity=velocity), contexts(60), recipe=BRIEF).components == 1
    )
    collect(teacher, contexts(60), tmp_path, recipe=BRIEF, components=1)
    with pytest.raises(ValueError, match="differs in: mixture_passes"):
        distill(teacher, contexts(60), recipe=BRIEF, bank=tmp_path)
    with pytest.raises(ValueError, match="Collect again without components=1"):
        fit(tmp_path, components=8)


def test_padding_that_decode_never_reads_gets_no_noise(tmp_path):
    teacher = analytic_teacher(noise_dim=6, decode=lambda x, _: x[..., [2, 0]].tanh())
    assert collect(teacher, contexts(40), tmp_path, recipe=BRIEF).pass_plan.channels == 3


def test_one_bank_serves_every_count_and_covariance(tmp_path):
    make = partial(
        distill, analytic_teacher(), contexts(200), recipe=replace(BRIEF, budget=600), bank=tmp_path
    )
    assert [make(**o).components for o in ({"components": 4}, {"components": 7}, {"covariance": "full"})] == [
        4,
        7,
        1,
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": 0}, "components"),
        ({"components": 5000}, "at most 1,024"),
        ({"passes": 3}, "1 or 2"),
        ({"passes": 2, "components": 1}, "cannot go with components=1"),
        ({"passes": 2, "probe_time": 0.8}, "needs a step"),
        ({"recipe": "paper", "components": 8}, "one Gaussian in one pass"),
    ],
)
def test_mistakes_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        distill(analytic_teacher(), contexts(60), **options)


class Steady(Drift):
    """It pays for staying near the teacher's mean, or with ``sign=-1`` for straying from it."""

    def __init__(self, sign=1, seeds=None):
        super().__init__()
        self.sign, self.model, self.seeds = sign, GaussianFlow(4, 2), [] if seeds is None else seeds

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        observation, info = super().reset(seed=seed)
        self.mean = self.model.target(torch.from_numpy(observation)[None])[0][0, :2].detach().numpy()
        return observation, info

    def step(self, action):
        return self.state.astype(np.float32), -self.sign * np.abs(action - self.mean).sum(), True, False, {}


@pytest.mark.parametrize(("sign", "temperature"), [(1, 0), (-1, 1)])
def test_episodes_choose_the_temperature_on_starts_of_their_own(sign, temperature):
    recipe, used, judged = replace(BRIEF, contexts=200), [], []
    policy = distill(analytic_teacher(), contexts(400), recipe=recipe, env=lambda: Steady(sign, used))
    assert (
        policy.temperature == temperature and policy.readouts.summary["temperature_trial"]["episodes"] <= 200
    )
    evaluate(policy, lambda: Steady(sign, judged), 50)
    assert not set(used) & set(judged) - {None}


def test_evidence_moves_the_temperature_to_either_end():
    rng = np.random.default_rng(0)

    def choices(*rates, episodes):
        draws = (rng.random((3, episodes, 1)) < np.reshape(rates, (3, 1, 1)) for _ in range(200))
        return [best_temperature(dict(zip((1.0, 0.5, 0.0), 1.0 * each, strict=True))) for each in draws]

    assert 0.5 <= np.median(choices(0.5, 0.5, 0.5, episodes=10)) <= 0.8
    assert np.percentile(choices(0.6, 0.4, 0.2, episodes=100), 5) >= 0.9
    assert np.percentile(choices(0.6, 0.8, 0.95, episodes=100), 95) <= 0.1
    assert choices(0, 0, 0, episodes=10) == [1] * 200


@pytest.mark.slow
def test_gar_distill_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(RECIPES, "default", replace(BRIEF, rounds=2))
    arguments = "distill", "--teacher", TEACHER, "--env", "tests.models:Drift", "--contexts", 200, "--out"
    with monkeypatch.context() as patch:
        patch.setattr("gar_gym.distillation.pipeline.try_temperatures", _interrupt)
        assert gar(capsys, *arguments, tmp_path / "policy")[0] == 130
    shards = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
    assert Bank(tmp_path / "policy-bank/round-2").pass_plan and not (tmp_path / "policy").exists()
    assert "episodes at each temperature" in " ".join(gar(capsys, *arguments, tmp_path / "policy")[1].split())
    assert all(path.stat().st_mtime_ns == time for path, time in shards.items())
    gar(capsys, *arguments, tmp_path / "whole")
    first, second = (GARPolicy.load(tmp_path / name, analytic_teacher()) for name in ("policy", "whole"))
    assert first.identity() == second.identity()
    assert "already exists" in gar(capsys, *arguments, tmp_path / "policy")[2]
    assert "--observations, --env or both" in gar(capsys, *arguments[:3], "--out", tmp_path / "none")[2]


def _interrupt(*_):
    raise KeyboardInterrupt

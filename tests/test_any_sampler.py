"""Every consumer, with every kind of sampler."""

import json
import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from gar_gym import Bank, GARPolicy, TeacherPolicy, analysis, collect, distill, fit
from gar_gym.cli import main
from gar_gym.distillation import RECIPES, forecast
from gar_gym.distillation.recipes import resolve
from gar_gym.evaluation import CONTROLS, compare, control
from gar_gym.sb3 import PriorPPO
from gar_gym.serving import PolicyServer
from gar_wrappers import RemotePolicy
from tests.diffusing import SD, ddpm, diffusion_teacher, restarting_teacher
from tests.models import BRIEF, QUICK, Drift, analytic_teacher, contexts


def heun_teacher():
    return analytic_teacher(restarting_teacher().layout, num_steps=None, solver="heun", times=[0, 0.3, 1])


TEACHERS = {"ddpm": partial(diffusion_teacher, num_steps=5), "heun": heun_teacher, "own": restarting_teacher}


@pytest.fixture(scope="module", params=TEACHERS)
def gar(request):
    return distill(TEACHERS[request.param](), contexts(200), recipe=BRIEF, progress=False)


def test_files_controls_the_server_and_ppo(gar, tmp_path):
    gar.save(tmp_path)
    chunks = gar.act(observations := contexts(3), seed=0)
    for same in (GARPolicy.load(tmp_path, gar.teacher), pickle.loads(pickle.dumps(gar))):
        np.testing.assert_array_equal(same.act(observations, seed=0), chunks)
    assert chunks.shape == (3, 2, 2) and gar.log_prob(observations, chunks).isfinite().all()
    policies = {"teacher": TeacherPolicy(gar.teacher), **{name: control(name, gar) for name in CONTROLS}}
    assert all(len(each.episodes) == 2 for each in compare(policies, Drift, 2, progress=False).values())
    for policy in (gar, policies["teacher"]):
        with PolicyServer(policy, port=0) as server, RemotePolicy(server.url) as remote:
            np.testing.assert_array_equal(remote.act(observations, seed=1), policy.act(observations, seed=1))
    tuned = PriorPPO("ReadoutPolicy", Drift(), gar, n_steps=8, batch_size=8).learn(32).to_gar()
    assert not np.array_equal(tuned.act(observations, seed=0), chunks)


def test_analyses_run_or_say_that_they_mean_nothing(gar):
    teacher, few = gar.teacher, {"observations": contexts(4), "progress": False}
    assert analysis.diagnose(teacher, samples=256, **few)["verdict"] == "near Gaussian"
    assert analysis.feature_similarity(teacher, **few)["rows"][0]["cosine"] > 0.5
    assert analysis.covariance_fit(gar, samples=64, **few)["contexts"] == 4
    if teacher.sampler.is_flow:
        assert analysis.flow_identities(teacher, **few)["rows"][0]["error"][1] < 15
    else:
        for use in (
            partial(analysis.flow_identities, **few),
            partial(analysis.field_covariance, observation=contexts(1)[0]),
        ):
            with pytest.raises(ValueError, match="mean nothing for this teacher"):
                use(teacher)


@pytest.mark.parametrize("name", ["diffusion_teacher", "restarting_teacher"])
def test_the_bench_command(name, capsys):
    command = ["bench", "--teacher", f"tests.diffusing:{name}", "--batches", "2", "--repeats", "2", "--json"]
    assert main([*command, "--interfaces", "log_prob"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == {"diffusion_teacher": 20}.get(name, 2)


@pytest.mark.parametrize(
    "recipe", [replace(BRIEF, samples=16), replace(QUICK, samples=64)], ids=["default", "paper"]
)
def test_one_pass_recovers_a_diffusion_teachers_moments(recipe):
    teacher, calls = diffusion_teacher(ddpm(num_train_timesteps=100), num_steps=25), []
    policy = distill(teacher, contexts(300), recipe=recipe, progress=False)
    distribution = policy.distribution(observations := contexts(20, seed=1))
    with teacher.model.out.register_forward_hook(lambda *_: calls.append(1)):
        policy.act(observations)
    samples = TeacherPolicy(teacher).act(observations[:1].repeat(2000, 0), seed=0)
    assert len(calls) == 1 and 0.6 * SD < samples.std(0).mean() < SD
    mean = teacher.model.mean(torch.tensor(observations))[:, 1:3]
    assert (distribution.mean - mean).abs().mean() < 0.01
    np.testing.assert_allclose(distribution.variance.sqrt().mean(0), samples.std(0), rtol=0.1)


def test_held_out_error_chooses_the_step_and_a_resumed_bank_keeps_it(tmp_path):
    model = (teacher := diffusion_teacher()).model

    def denoise(mean, x, timesteps):  # it sees the observation only late, with 8 steps to go
        return model.denoise(mean * (timesteps < 8)[:, None, None], x, timesteps)

    teacher.network = denoise
    gather = partial(collect, teacher, contexts(400), tmp_path, recipe=BRIEF, progress=False)
    bank = gather()
    assert bank.probe_time >= 0.6 and bank.teacher_samples > 4 * 400
    whole = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for lost in sorted(tmp_path.glob("tuning-*")):  # the passes, and then the shard
        lost.unlink()
        assert bank.missing_shards() == 1 and not gather().missing_shards()
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == whole
    with pytest.raises(ValueError, match="probe_"):
        gather(probe_time=0.1)
    other = collect(teacher, contexts(40), tmp_path / "other", recipe=BRIEF, probe_time=0.1, progress=False)
    with pytest.raises(ValueError, match=f"and 0.1. Collect again with probe_time={bank.probe_time}"):
        fit([bank, other])


def test_every_round_reads_the_same_step(tmp_path):
    policy = distill(TEACHERS["ddpm"](), env=Drift, recipe=BRIEF, contexts=40, bank=tmp_path, progress=False)
    assert [Bank(each).probe_time for each in tmp_path.glob("round-*")] == [policy.readouts.probe_time] * 2


def test_a_dear_sampler_gets_as_many_passes_in_all_and_a_forecast(tmp_path, capsys, monkeypatch):
    assert [resolve("default", passes).budget for passes in (5, 20, 100)] == [192_000, 192_000, 38_400]
    assert resolve(RECIPES["default"], 100).budget == 192_000
    monkeypatch.setattr(forecast, "LONG_SECONDS", 0)
    collect(diffusion_teacher(), contexts(50), tmp_path, recipe=BRIEF)
    assert capsys.readouterr().err.count("200 samples of 20 passes each should take about 1 min") == 1
    distill(diffusion_teacher(), env=Drift, recipe=BRIEF, contexts=30)
    assert capsys.readouterr().err.startswith("192,000 samples of 20 passes")

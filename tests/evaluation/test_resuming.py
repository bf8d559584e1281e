"""A reused folder gives what a fresh run would, or is refused with the difference named."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import runs
from gar_gym import Bank, GARPolicy, TeacherPolicy, collect, distill, evaluate
from gar_gym.cli import main
from gar_gym.evaluation import Task, compare
from gar_gym.report.page import write_report
from gar_wrappers.contents import describe
from gar_wrappers.traces import look_alike, sketch
from tests.models import BRIEF, QUICK, Drift, analytic_teacher, contexts
from tests.test_files import FIXTURES
from tests.test_files import teacher as fixtures_teacher

POLICY, OTHER = (TeacherPolicy(analytic_teacher(seed=seed)) for seed in (0, 1))
run = partial(evaluate, num_envs=3, progress=False)
# Each is a line of an environment's file, before and after an edit. Some touch only a few episodes.
SOURCE = """
import os
import gymnasium as gym
from tests.models import Drift
{top}
class World(gym.Wrapper):
    {attribute}
    def step(self, action):
        state, reward, terminated, truncated, info = self.env.step({action})
        info["is_success"] = terminated and state[2] > {bar}
        return {state}, {reward}, terminated, truncated, info
def make({argument}):
    world = World(gym.wrappers.TimeLimit(Drift(), {limit}))
    world.margin = margin
    return world
"""
EDITS = {
    "top": ("BAR = 0.0", "BAR = 0.3"),
    "attribute": ("bonus = 0.0", "bonus = 0.3"),
    "action": ("action", "action * (1.01 if self.unwrapped.state[2] > 0.6 else 1)"),
    "bar": ("BAR + self.bonus + self.margin", "BAR + self.bonus + self.margin - 0.3"),
    "state": ("state", "state * 0.99"),
    "reward": ("reward", "reward - (state[2] < -0.8)"),
    "argument": ("margin=0.0", "margin=-0.3"),
    "limit": ("20", "10"),
}


def world(edits=()):
    members = {"__name__": "world"}
    exec(SOURCE.format(**{name: lines[name in edits] for name, lines in EDITS.items()}), members)
    return members["make"]


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def counted(make_env, steps):
    return lambda: gym.wrappers.TransformAction(make_env(), lambda action: steps.append(1) or action, None)


@settings(max_examples=25)
@given(st.sets(st.sampled_from(list(EDITS)), max_size=2), st.integers(0, 5), st.integers(3, 40))
def test_any_edit_to_the_environment_is_refused_unless_it_changes_nothing(edits, seed, more):
    with TemporaryDirectory() as out:
        recorded, before = run(POLICY, world(), 30, seed=seed, out=out), files(out)
        try:
            assert run(POLICY, world(edits), more, seed=seed, out=out) == run(
                POLICY, world(edits), more, seed=seed
            )
        except FileExistsError as error:
            assert "differs in: environment" in str(error) and files(out) == before
            assert run(POLICY, world(edits), 30, seed=seed) != recorded
        else:
            assert run(POLICY, world(edits), 30, seed=seed) == recorded


def test_a_change_that_no_code_shows_is_found_by_replay(tmp_path, monkeypatch):
    def make_env():
        return gym.wrappers.TransformReward(
            Drift(), lambda reward: reward + float(os.path.expandvars("$GAR_TEST_BONUS"))
        )

    monkeypatch.setenv("GAR_TEST_BONUS", "0")
    run(POLICY, make_env, 8, out=tmp_path)
    monkeypatch.setenv("GAR_TEST_BONUS", "0.01")
    with pytest.raises(ValueError, match="environment .replayed, episode .* has total_reward"):
        run(POLICY, make_env, 8, out=tmp_path)


def test_a_killed_run_replays_little_and_ends_as_an_unbroken_one(tmp_path):
    def make_env():
        env = counted(Drift, steps)()
        env.built_at = time.time_ns()
        return env

    steps, log = [], tmp_path / "episodes.jsonl"
    whole, cost = run(POLICY, make_env, 60, out=tmp_path), len(steps)
    lines = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join(lines[:55]) + lines[55][:20])
    assert run(POLICY, make_env, 60, out=tmp_path) == whole and len(steps) < 1.25 * cost
    assert sorted(log.read_bytes().splitlines(keepends=True)) == sorted(lines)


class Scaled(TeacherPolicy):
    gain = 1.0

    def _chunks(self, batch, noise):
        return self.gain * super()._chunks(batch, noise)


def test_another_policy_or_setting_is_refused_by_name(tmp_path):
    policy = Scaled(POLICY.teacher)
    run(policy, Drift, 6, out=tmp_path)
    for other, options, message in [
        (Scaled(OTHER.teacher), {}, r"policies \(policy.teacher.weights"),
        (policy, {"seed": 1}, r"seed \(was 0, now 1\)"),
        (policy, {"deterministic": True}, "deterministic"),
    ]:
        with pytest.raises(ValueError, match=f"differs in: {message}"):
            run(other, Drift, 6, out=tmp_path, **options)
    with pytest.raises(ValueError, match="differs in: tasks"):
        run(policy, [Task("a", Drift)], 6, out=tmp_path)
    policy.gain = 1.1
    with pytest.raises(ValueError, match="policies .policy: it acts otherwise"):
        run(policy, Drift, 6, out=tmp_path)


def test_a_new_policy_is_not_compared_with_episodes_of_another_environment(tmp_path):
    compare({"first": POLICY}, world(), 20, out=tmp_path, progress=False)
    with pytest.raises(ValueError, match="differs in: environment"):
        compare({"second": OTHER}, world({"top"}), 20, out=tmp_path, progress=False)


class Robot(Drift):
    """No seed fixes its start."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int.from_bytes(os.urandom(4), "big"))


def test_an_environment_that_never_repeats_resumes_and_is_never_driven_blind(tmp_path):
    steps = []
    first, cost = run(POLICY, counted(Robot, steps), 5, out=tmp_path), len(steps)
    steps.clear()
    assert run(POLICY, counted(Robot, steps), 5, out=tmp_path) == first and cost and not steps
    with pytest.raises(ValueError, match="environment .*has changed"):
        run(POLICY, counted(partial(gym.wrappers.TimeLimit, Robot(), 3), steps), 5, num_envs=1, out=tmp_path)


@pytest.mark.slow
def test_the_command_extends_a_finished_run_from_another_directory(markov_policy, tmp_path):
    def gar(folder, *arguments):
        code = "import sys; from gar_gym.cli import main; sys.exit(main())"
        command = [
            sys.executable,
            "-c",
            code,
            "evaluate",
            "--teacher",
            "tests.models:analytic_teacher",
            "--json",
        ]
        options = {"cwd": folder, "env": {**os.environ, "PYTHONPATH": str(Path.cwd())}}
        return json.loads(subprocess.check_output([*command, *arguments], **options))["policies"]

    markov_policy.save(tmp_path / "a/policy")
    (tmp_path / "a/world.py").write_text(SOURCE.format(**{name: lines[0] for name, lines in EDITS.items()}))
    gar(tmp_path / "a", "--env", "world.py:make", "--policy", "policy", "--episodes", "8", "--out", "scores")
    (tmp_path / "a").rename(tmp_path / "b")
    more = "--policy", "b/policy", "teacher", "--episodes", "12", "--out", "b/scores"
    rows = gar(tmp_path, "--env", "b/world.py:make", *more)
    fresh = compare({"b/policy": markov_policy, "teacher": POLICY}, world(), 12, progress=False)
    assert all(rows[name].items() >= each.summary().items() for name, each in fresh.items())
    assert len((tmp_path / "b/scores/episodes.jsonl").read_text().splitlines()) == 24


def test_info_and_report_read_a_folder_from_compare(tmp_path, capsys):
    def info():
        assert main(["info", str(tmp_path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    results = compare({"a": POLICY, "b": OTHER}, Drift, 10, out=tmp_path, progress=False)
    assert info()["policies"]["b"]["difference"] == results["b"].minus(results["a"])._asdict()
    assert "10 episodes each" in write_report(tmp_path).read_text()
    command = ["evaluate", "--teacher", "tests.models:analytic_teacher", "--env", "tests.models:Drift"]
    assert main([*command, "--episodes", "10", "--out", str(tmp_path)]) == 0 and capsys.readouterr()
    assert list(info()["policies"]) == ["teacher", "b"]  # "a" is that teacher
    compare({"b": OTHER}, Drift, 14, out=tmp_path, progress=False)
    assert info()["policies"]["b"]["episodes"] == 14
    lines = (tmp_path / "episodes.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "episodes.jsonl").write_text(
        "".join(line for line in lines if '"b", "index": 11' not in line)
    )
    assert info()["unfinished"] == {"b": "11 of 14"} and info()["policies"]["b"]["episodes"] == 11


def test_an_evaluation_of_format_1_opens_and_is_checked_before_it_is_extended(tmp_path, capsys):
    out, policy = (
        shutil.copytree(FIXTURES / "evaluation", tmp_path / "out"),
        TeacherPolicy(fixtures_teacher()),
    )
    assert main(["info", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["policies"]["policy"]["episodes"] == 6
    make_env = partial(Drift, 3)
    with pytest.raises(ValueError, match="differs in: environment or policy"):
        run(policy, lambda: gym.wrappers.TransformReward(make_env(), np.negative), 8, out=out)
    extended, fresh = run(policy, make_env, 8, out=out), run(policy, make_env, 8)
    assert extended == fresh and len((out / "episodes.jsonl").read_text().splitlines()) == 8


def test_a_bank_of_format_1_is_reused(tmp_path):
    out = shutil.copytree(FIXTURES / "episodes-bank", tmp_path / "bank")
    before = files(out)
    collect(fixtures_teacher(), contexts(24), out, episodes=np.arange(24) // 2, recipe=QUICK, progress=False)
    assert files(out) == before


def test_a_bank_knows_a_change_that_only_its_own_observations_show(tmp_path):
    def teacher(gain):
        return analytic_teacher(encode=lambda o: o.where((o[:, :1] - 0.4321).abs() > 1e-6, gain * o))

    observations = contexts(20)
    observations[:, 0] = 0.4321
    collect(teacher(1), observations, tmp_path, recipe=QUICK, progress=False)
    with pytest.raises(ValueError, match="teacher .its samples at these very observations"):
        collect(teacher(2), observations, tmp_path, recipe=QUICK, progress=False)


@pytest.mark.parametrize("make_env", [world(), Robot])
def test_rounds_resume_only_in_their_own_environment(make_env, tmp_path):
    options = {"recipe": BRIEF, "contexts": 40, "bank": tmp_path, "progress": False}
    first = distill(POLICY.teacher, env=make_env, **options)
    assert distill(POLICY.teacher, env=make_env, **options).readouts_digest() == first.readouts_digest()
    with pytest.raises(ValueError, match="differs in: environment"):
        distill(POLICY.teacher, env=lambda: gym.wrappers.TransformAction(make_env(), abs, None), **options)
    next((tmp_path / "round-1").glob("tuning-*")).unlink()
    assert isinstance(distill(POLICY.teacher, env=make_env, **options), GARPolicy)
    assert not Bank(tmp_path / "round-1").missing_shards()


def test_an_analysis_knows_its_sampler_and_every_context(tmp_path, capsys):
    def diagnose(observations, steps=5):
        np.save(tmp_path / "observations.npy", observations)
        teacher = (
            "--teacher",
            "tests.models:analytic_teacher",
            "--teacher-kwargs",
            json.dumps({"num_steps": steps}),
        )
        data = "--observations", str(tmp_path / "observations.npy"), "--contexts", "100"
        return main(
            ["analyze", "features", *teacher, *data, "--out", str(tmp_path / "run")]
        ), capsys.readouterr().err

    observations, edited = contexts(100), contexts(100)
    edited[2, 1] += 0.01
    assert diagnose(observations)[0] == diagnose(observations)[0] == 0
    assert (
        "num_steps was 5, now 9" in diagnose(observations, 9)[1] and "in: observations" in diagnose(edited)[1]
    )


def test_fine_tuning_knows_its_environment_by_content(markov_policy, tmp_path, capsys):
    def finetune(name, edits, steps):
        (tmp_path / name).write_text(
            SOURCE.format(**{key: lines[key in edits] for key, lines in EDITS.items()})
        )
        command = [
            "finetune",
            "--teacher",
            "tests.models:analytic_teacher",
            "--policy",
            str(tmp_path / "prior"),
        ]
        return main(
            [*command, "--env", f"{tmp_path / name}:make", "--steps", steps, "--out", str(tmp_path / "run")]
        )

    markov_policy.save(tmp_path / "prior")
    assert finetune("first.py", (), "1") == finetune("moved.py", (), "2") == 0
    assert finetune("edited.py", {"top"}, "3") == 1 and "BAR has changed" in capsys.readouterr().err


def test_a_benchmark_is_not_resumed_after_its_code_or_inputs_change(tmp_path, monkeypatch):
    assert runs.claim(tmp_path, device="cpu") == runs.claim(tmp_path, device="cpu")
    with pytest.raises(ValueError, match="device .was cpu, now cuda"):
        runs.claim(tmp_path, device="cuda")
    edited = {**runs.code(), "gar_gym/policies/gar.py": "0" * 64}
    monkeypatch.setattr(runs, "code", lambda: edited)
    with pytest.raises(ValueError, match="code .gar_gym/policies/gar.py"):
        runs.claim(tmp_path, device="cpu")


SETTINGS = """
import os, time
from argparse import Namespace
from dataclasses import dataclass
from tests.models import Drift
{comment}@dataclass(slots=True)
class Physics:
    friction: float = {friction}
args, physics, began = Namespace(mass={mass}, episodes={episodes}), Physics(), time.time()
def make():
    print(time.time() - began, args.mass, physics, os.environ.get("GAR_TEST_WIND"))
    return Drift()
"""


def test_contents_hold_what_an_environment_reads_and_no_more(monkeypatch):
    def contents(**edits):
        members = {"__name__": "script"}
        monkeypatch.setitem(sys.modules, members["__name__"], ModuleType("script"))
        exec(SETTINGS.format(**{"friction": 0.5, "mass": 1.0, "episodes": 9, "comment": ""} | edits), members)
        return describe(make_env=members["make"])

    usual = contents()
    assert contents(episodes=99) == usual and contents(mass=2.0) != usual != contents(friction=0.6)
    assert contents(comment="# Every later line moves.\n") == usual
    monkeypatch.setenv("GAR_TEST_WIND", "1")
    assert contents() != usual


def test_a_picture_that_is_one_per_cent_darker_is_another_picture():
    pictures = np.random.default_rng(0).integers(256, size=(8, 64, 64, 3)).astype(np.uint8)
    speckled = pictures.copy()
    speckled[:, ::8, ::8] ^= 1
    usual, darker, rounded = (sketch(each, None, False) for each in (pictures, 0.99 * pictures, speckled))
    assert look_alike(usual, rounded) and not look_alike(usual, darker)


def test_a_dataset_with_random_augmentation_resumes_if_it_is_seeded(tmp_path):
    class Jittered:
        def __init__(self, seed):
            self.rng, self.rows = np.random.default_rng(seed), contexts(40)

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, row):
            return self.rows[row] + 0.1 * self.rng.random(3, np.float32)

    def collected(seed):
        collect(POLICY.teacher, Jittered(seed), tmp_path, recipe=BRIEF, progress=False)
        return files(tmp_path)

    assert collected(0) == collected(0)
    with pytest.raises(FileExistsError, match="observations.*other values each time"):
        collected(1)

"""The examples, and the README's code. Those for LIBERO and RoboCasa run in their own environments."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
# What the README's example takes the reader to have.
USERS_OWN = f"""
import runpy
own = runpy.run_path({str(EXAMPLES / "own_teacher.py")!r})
model, env, observations = own["load_model"](), own["make_env"](), own["make_observations"](200)
model.encode, model.out = model.encoder.forward, model.head
"""


def output(name):
    return subprocess.run(
        [sys.executable, EXAMPLES / name], check=True, capture_output=True, text=True
    ).stdout


def test_the_robosuite_example_lifts_the_cube():
    assert output("robosuite_rollout.py").count("success=True") >= 4


@pytest.mark.parametrize("name", ["own_teacher.py", "own_sampler.py", "diffusion_teacher.py"])
def test_the_examples_of_your_own_teacher_keep_its_success(name):
    rates = [float(line.split()[-1]) for line in output(name).splitlines()]
    assert len(rates) == 2 and min(rates) > 0.9


def test_the_scoring_example_prefers_the_teachers_chunk():
    own, *altered = (float(line.split()[-1]) for line in output("score_actions.py").splitlines()[:3])
    assert own > max(altered) + 10


def test_the_finetuning_example_raises_the_return():
    before, after = (float(line.split()[-1]) for line in output("finetune_readouts.py").splitlines())
    assert after > before + 0.02


def test_the_student_example_reaches_the_goal_without_its_teacher():
    assert float(output("train_student.py").split()[-1]) > 0.8


def test_every_example_is_run_by_some_test():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert [path.name for path in EXAMPLES.glob("*.py") if path.name not in tests] == []


def test_every_block_of_the_readme_runs(tmp_path):
    blocks, ci = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(), re.S), ROOT / ".ci/run"
    programs = {"bash": ["bash", "-euc"], "python": [sys.executable, "-c"]}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in blocks:
        if code.startswith("make "):  # CI itself calls these
            assert set(re.findall(r"^make (\S+)", code, re.M)) <= set(ci.read_text().split())
        else:
            subprocess.run(
                [*programs[language], (USERS_OWN if language == "python" else "") + code],
                check=True,
                cwd=tmp_path,
                env={**os.environ, "PATH": path},
            )
    assert len(blocks) >= 3 and (tmp_path / "runs/demo/report.html").is_file()

"""Each long command, killed at random moments, out of room on the disk, and run twice at once."""

import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch

from gar_gym import ActionLayout, Bank, GARPolicy, collect, distill
from gar_gym.cli import main
from gar_gym.sb3 import PriorPPO
from gar_gym.serving import PolicyServer
from gar_gym.support import storage
from gar_gym.teachers.small.transformer import FlowTransformer, TransformerConfig
from gar_wrappers import RemotePolicy
from tests.models import QUICK, analytic_teacher, contexts

KILLS = 20
COMMANDS = pytest.mark.parametrize("name", ["collect", "fit", "evaluate", "finetune"])
# Forked from a process that has imported everything, so that the kills land in the work.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["gar_gym.cli.commands", "gar_gym.cli.finetune", "torch._dynamo", "tests.models"]
)
RUN = """
import resource, sys
from gar_gym.cli import finetune, main
finetune.CHECKPOINT_SECONDS = 0
resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
sys.exit(main(command))
"""


@pytest.fixture(scope="module")
def commands(markov_policy, tmp_path_factory):
    home, teacher = tmp_path_factory.mktemp("inputs"), ["--teacher", "tests.models:analytic_teacher"]
    np.save(home / "observations.npy", contexts(4000))
    collect(markov_policy.teacher, contexts(40), home / "bank", progress=False)
    markov_policy.save(home / "policy")
    policy = ["--policy", str(home / "policy")]
    return {
        "collect": ["collect", *teacher, "--observations", str(home / "observations.npy")],
        "fit": ["fit", "--bank", str(home / "bank"), "--covariance", "diagonal"],
        "evaluate": [
            "evaluate",
            *teacher,
            "--env",
            "tests.faulty:Slow",
            "--episodes",
            "30",
            *policy,
            "teacher",
        ],
        "finetune": ["finetune", *teacher, "--env", "tests.models:Drift", "--steps", "15000", *policy],
    }


def start(command, out, room=resource.RLIM_INFINITY):
    process = PROCESSES.Process(
        target=exec, args=(RUN, {"command": [*command, "--out", str(out)], "room": room})
    )
    process.start()
    return process


def run(command, out, **options):
    (process := start(command, out, **options)).join()
    return process.exitcode


def finished(name, out, prior):
    """What the folder holds so far. Whatever has its final name must open."""
    if name == "evaluate":
        log = out / "episodes.jsonl"
        return set(log.read_text().split("\n")[:-1]) if log.exists() else set()
    if name == "finetune":
        for folder in out.glob("policy-*"):
            GARPolicy.load(folder, prior.teacher)
        model = out / "model.zip"
        return set(range(PriorPPO.load(model, prior=prior).num_timesteps if model.exists() else 0))
    if name == "fit" and out.exists():
        GARPolicy.load(out, prior.teacher)
    if name == "collect" and (out / "bank.json").exists() and Bank(out).missing_shards():
        with pytest.raises(ValueError, match="incomplete"):
            next(Bank(out).shards())
    return {(path.name, path.read_bytes()) for path in out.glob("[!.]*")}


def require_complete(name, command, out, prior, whole):
    done = (out / {"fit": "policy.json", "evaluate": "results.json"}.get(name, "never")).exists()
    assert done or run(command, out) == 0
    if name == "finetune":
        steps = [point["steps"] for point in json.loads((out / "finetuning.json").read_text())["curve"]]
        assert steps == sorted(set(steps)) and steps[-1] >= 15000 and (out / f"policy-{steps[-1]}").is_dir()
    else:
        assert finished(name, out, prior) == whole


@COMMANDS
def test_kills_and_a_full_disk_lose_nothing(name, commands, markov_policy, tmp_path):
    command, rng = commands[name], np.random.default_rng(0)
    assert run(["collect", "--help"], tmp_path) == 0  # the first start waits for the imports
    began = time.perf_counter()
    assert run(command, tmp_path / "unbroken") == 0
    seconds, whole = time.perf_counter() - began, finished(name, tmp_path / "unbroken", markov_policy)

    kills, series, kept = 0, 0, set()
    while kills < KILLS:
        out = tmp_path / f"killed-{series}"
        (process := start(command, out)).join(rng.uniform(0, 0.6 * seconds if name != "fit" else seconds))
        process.kill()
        process.join()
        kills += process.exitcode < 0
        assert kept <= (kept := finished(name, out, markov_policy))
        if process.exitcode >= 0 or kills == KILLS:
            require_complete(name, command, out, markov_policy, whole)
            series, kept = series + 1, set()

    out = tmp_path / "full"
    for room in (0, 3000):
        assert run(command, out, room=room) == 1
        finished(name, out, markov_policy)
    require_complete(name, command, out, markov_policy, whole)


@COMMANDS
def test_a_second_writer_and_other_settings_are_refused(name, commands, tmp_path, capsys):
    command = [*commands[name], "--out", str(out := tmp_path / "out")]
    for first_writer in (storage.sole_writer, storage.new_folder):
        with first_writer(out):
            assert main(command) == 1 and "Another process is writing" in capsys.readouterr().err
    assert main(command) == 0
    (out / "results.json").unlink(missing_ok=True)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert main([*command, "--seed", "1"]) == 1 and "left as it is" in capsys.readouterr().err
    assert name == "fit" or main([*command, "--teacher-kwargs", '{"seed": 1}']) == 1
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


@pytest.mark.parametrize("served", [False, True])
def test_memory_is_flat_over_100000_calls(served):
    policy = distill(analytic_teacher(), contexts(40), recipe=QUICK, progress=False)
    with PolicyServer(policy, port=0) as server, RemotePolicy(server.url) as remote:
        actor, observation, sizes = remote if served else policy, contexts(1)[0], []
        for calls in (2000, 100_000):
            for _ in range(calls):
                actor.act(observation)
            sizes.append((psutil.Process().memory_info().rss, sys.getallocatedblocks()))
    growth, objects = np.subtract(sizes[1], sizes[0])
    assert growth < 3e6 and objects < 5000


def test_a_killed_command_resumes_to_the_very_same_episodes(tmp_path):
    torch.manual_seed(0)
    config = TransformerConfig({"state": [3]}, False, ActionLayout(3, 2), None, [], [], 36, 1, 2)
    FlowTransformer(config).save(tmp_path / "teacher")
    code = "import sys; from gar_gym.cli import main; sys.exit(main())"
    command = [
        sys.executable,
        "-c",
        code,
        "evaluate",
        "--teacher",
        tmp_path / "teacher",
        "--env",
        "tests.faulty:Slow",
    ]
    command += ["--episodes", "60", "--num-envs", "7", "--out"]
    log = tmp_path / "killed/episodes.jsonl"
    with subprocess.Popen([*command, log.parent]) as process:
        while process.poll() is None and (not log.exists() or log.read_text().count("\n") < 20):
            time.sleep(0.005)
        os.kill(process.pid, signal.SIGKILL)
    assert log.read_text().count("\n") < 60
    for name in ("killed", "whole"):
        subprocess.run([*command, tmp_path / name], check=True)
    assert sorted(log.read_text().splitlines()) == sorted(
        (tmp_path / "whole/episodes.jsonl").read_text().splitlines()
    )

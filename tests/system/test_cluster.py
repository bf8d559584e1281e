import os
import signal
from functools import partial

import psutil
import pytest

from gar_gym import Cluster, TeacherPolicy, collect
from gar_gym.cli import main
from gar_gym.evaluation import Task, compare
from tests.faulty import Slow
from tests.models import analytic_teacher, contexts


@pytest.fixture(scope="module")
def cluster():
    with (local := Cluster("local", 2))._connected():
        yield local


def dies_once(marker, driver):
    if os.getpid() != driver and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_local_cluster_listens_on_loopback_alone(cluster):
    assert sorted(cluster.map_unordered(abs, [-1, -2])) == [(-2, 2), (-1, 1)]
    sockets = [
        each for child in psutil.Process().children(recursive=True) for each in child.net_connections()
    ]
    addresses = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"}
    assert addresses and addresses <= {"127.0.0.1", "::1"}
    assert not any(
        "dashboard.py" in " ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)
    )


def test_a_bank_is_the_same_though_a_worker_is_killed(cluster, tmp_path):
    fault = partial(dies_once, tmp_path / "killed", os.getpid())
    teacher = analytic_teacher(encode=lambda observations: fault() or observations)
    for name, where in (("alone", None), ("spread", cluster)):
        collect(teacher, contexts(1500), tmp_path / name, samples=4, cluster=where, progress=False)
    assert (tmp_path / "killed").exists() and files(tmp_path / "alone") == files(tmp_path / "spread")


def test_an_evaluation_is_the_same_though_a_worker_is_killed(cluster, markov_policy, tmp_path):
    fault = partial(dies_once, tmp_path / "killed", os.getpid())
    policies = {"teacher": TeacherPolicy(markov_policy.teacher), "GAR": markov_policy}
    tasks = [Task("plain", Slow), Task("deadly", lambda: fault() or Slow())]
    alone, spread = (compare(policies, tasks, 11, num_envs=2, cluster=each) for each in (None, cluster))
    assert (tmp_path / "killed").exists() and alone == spread


def test_errors_come_back_as_they_are_and_endless_deaths_end(cluster):
    with pytest.raises(ValueError, match="invalid literal"):
        list(cluster.map_unordered(int, ["x"]))
    with pytest.raises(ChildProcessError, match="keep dying"):
        list(cluster.map_unordered(os._exit, [1]))


def test_the_commands(cluster, tmp_path):
    teacher, ray = ["--teacher", "tests.models:analytic_teacher"], ["--ray", "local", "--workers", "1"]
    observations = ["--observations", "tests.models:some_contexts", "--out", str(tmp_path / "bank")]
    assert main(["collect", *teacher, *observations, *ray]) == main(["info", str(tmp_path / "bank")]) == 0
    assert (
        main(
            [
                "evaluate",
                *teacher,
                "--env",
                "tests.faulty:Slow",
                "--episodes",
                "3",
                "--num-envs",
                "1",
                "--parallel",
                *ray,
            ]
        )
        == 0
    )

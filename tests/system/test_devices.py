"""Each command with a trained teacher on a GPU, and its files back on the CPU."""

from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest

from benchmarks.tasks import TEACHERS
from gar_gym import GARPolicy, load_teacher
from gar_gym.cli import main
from gar_gym.serving import PolicyServer
from gar_wrappers import RemotePolicy
from tests.models import Drift

TEACHER = TEACHERS / "lift"
SIZE = load_teacher(TEACHER).observation_space.shape[0]
STATES = np.random.default_rng(0).normal(0, 0.3, (200, SIZE)).astype(np.float32)
pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"])]


def make_env():
    space = gym.spaces.Box(-1, 1, (SIZE,))
    return gym.wrappers.TransformObservation(Drift(dim=7), lambda state: np.resize(state, SIZE), space)


def gar(command, device, **options):
    flags = [str(part) for name, value in options.items() for part in (f"--{name}", *np.atleast_1d(value))]
    assert main([*command.split(), "--device", device, *flags]) == 0


@pytest.fixture
def run(tmp_path, device):
    np.savez(tmp_path / "states.npz", observations=STATES, episodes=np.arange(200) // 10)
    collect(tmp_path, device)
    gar("fit", device, bank=tmp_path / "bank", out=tmp_path / "policy")
    return tmp_path


def collect(run, device):
    gar("collect", device, teacher=TEACHER, observations=run / "states.npz", out=run / "bank", samples=8)


def test_work_resumes_there_and_on_the_cpu(run, device):
    options = {"teacher": TEACHER, "env": "tests.system.test_devices:make_env"}
    policies = ["teacher", str(run / "policy"), "one-step"]
    for episodes, where in ((6, device), (9, device), (12, "cpu")):
        collect(run, where)
        gar("evaluate", where, **options, policy=policies, episodes=episodes, out=run / "scores")
    assert len((run / "scores/episodes.jsonl").read_text().splitlines()) == 36
    for steps in (100, 5000):
        gar("finetune", device, **options, policy=run / "policy", steps=steps, out=run / "tuned")
    assert GARPolicy.load(max(run.glob("tuned/policy-*")), load_teacher(TEACHER)).act(STATES).shape[0] == 200


@pytest.mark.parametrize("command", ["diagnose", "analyze identities features moments covariance"])
def test_analyses(run, device, command):
    options = {"teacher": TEACHER, "observations": run / "states.npz", "contexts": 4, "samples": 64}
    if command != "diagnose":
        options |= {"policy": run / "policy", "bank": run / "bank"}
    gar(command, device, **options, out=run / "analyses")
    assert main(["report", str(run / "analyses")]) == 0 and list(run.glob("analyses/report/*"))


def test_a_server_answers_many_clients(run, device):
    policy = GARPolicy.load(run / "policy", load_teacher(TEACHER))
    expected = policy.act(STATES[:32], deterministic=True)
    served = policy.to(device).compile()
    with PolicyServer(served, port=0) as server, ThreadPoolExecutor(4) as pool:

        def ask(states):
            with RemotePolicy(server.url, timeout=300) as client:
                return [client.act(state, deterministic=True) for state in states]

        chunks = np.concatenate(list(pool.map(ask, np.split(STATES[:32], 4))))
    np.testing.assert_allclose(chunks, expected, atol=1e-3)

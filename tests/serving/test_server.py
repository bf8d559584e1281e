import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import msgpack
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from openpi_client import msgpack_numpy
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from gar_gym import ActionLayout, History, TeacherPolicy, evaluate
from gar_gym.cli import main
from gar_gym.serving import PolicyServer
from gar_gym.serving import server as server_module
from gar_gym.serving.requests import read_request
from gar_wrappers import RemotePolicy, wire
from gar_wrappers.simulator import instructed_space
from tests.models import GRIPPER_LAYOUT, Drift, analytic_teacher, contexts


@pytest.fixture
def server(policy):
    with PolicyServer(policy, port=0) as server:
        yield server


def camera_policy(seen=None):
    def encode(observations):
        (seen if seen is not None else []).append(observations)
        return observations["state"][:, :3]

    return TeacherPolicy(
        analytic_teacher(observation_space=instructed_space(8, ["image", "wrist_image"], 256), encode=encode)
    )


def test_openpis_own_client_works_unchanged():
    seen, image = [], np.full((224, 224, 3), 7, np.uint8)
    observation = {
        "observation/image": image,
        "observation/wrist_image": image + 1,
        "observation/state": np.ones(8),
        "prompt": "café",
    }
    with PolicyServer(camera_policy(seen), port=0, api_key="sesame") as server:
        client = WebsocketClientPolicy("127.0.0.1", int(server.url.rpartition(":")[2]), api_key="sesame")
        first, second = client.infer(observation), client.infer(observation)
        assert first["actions"].shape == (3, 2) and not np.array_equal(first["actions"], second["actions"])
        assert (list(first["server_timing"]), len(second["server_timing"])) == (["infer_ms"], 2)
        assert seen[-1]["instruction"] == ["café"] and torch.equal(
            seen[-1]["wrist_image"], torch.full((1, 256, 256, 3), 8)
        )
        broker = ActionChunkBroker(client, 3)
        assert [broker.infer(observation)["actions"].shape for _ in range(4)] == [(2,)] * 4
        with pytest.raises(RuntimeError, match="missing the keys.*instruction"):
            client.infer({key: part for key, part in observation.items() if key != "prompt"})


def test_a_served_policy_is_the_policy(policy, server):
    batch = contexts(5)
    with RemotePolicy(server.url) as remote:
        assert remote.layout == policy.layout and remote.identity() == json.loads(
            json.dumps(policy.identity())
        )
        for observation, options in (
            (batch[0], {"seed": 3}),
            (batch, {"seed": 3}),
            (batch, {"seed": np.arange(5)}),
            (batch, {"deterministic": True}),
        ):
            chunk, expected = remote.act(observation, **options), policy.distribution(observation)
            np.testing.assert_array_equal(chunk, policy.act(observation, **options))
            np.testing.assert_allclose(
                remote.log_prob(observation, chunk), expected.log_prob(chunk), rtol=1e-5
            )
            served = remote.distribution(observation, covariance=True)
            for name in ("mean", "variance", "mode"):
                np.testing.assert_allclose(served[name], getattr(expected, name), atol=1e-6)
            assert served["entropy"] == pytest.approx(expected.entropy().numpy(), abs=1e-5)
        torch.manual_seed(0)
        samples = policy.distribution(batch[0]).sample((40_000,)).numpy() * [1, 0, 1]
        np.testing.assert_allclose(
            served["covariance"][0].reshape(9, 9), np.cov(samples.reshape(-1, 9).T), atol=0.02
        )


def test_concurrent_requests_share_passes_and_keep_their_own_answers():
    sizes, batch = [], contexts(12)

    def encode(observations):
        sizes.append(len(observations))
        time.sleep(0.05)
        return observations

    policy, barrier = TeacherPolicy(analytic_teacher(encode=encode)), threading.Barrier(12)
    expected = TeacherPolicy(analytic_teacher()).act(batch, seed=np.arange(12))

    def call(row):
        with RemotePolicy(server.url) as remote:
            barrier.wait()
            if row == 5:
                with pytest.raises(ValueError, match="seed must be at least 0"):
                    remote.act(batch[row], seed=-1)
            return remote.act(batch[row], seed=row)

    with PolicyServer(policy, port=0, max_batch=4) as server, ThreadPoolExecutor(12) as pool:
        sizes.clear()  # the teacher's checks
        np.testing.assert_allclose(list(pool.map(call, range(12))), expected, atol=1e-5)
    assert 1 < max(sizes) <= 4


class Trap:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


def array(**changes):
    fields = {"__ndarray__": True, "data": bytes(12), "dtype": "<f4", "shape": [3], **changes}
    return msgpack.packb({"state": {key.encode(): value for key, value in fields.items()}})


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("text", "binary"),
        (b"\xc1", "not msgpack"),
        (pickle.dumps(Trap()), "not msgpack"),
        (msgpack.packb([1]), "is a map"),
        (array(dtype="|O", data=bytes(24)), "numbers or text"),
        (array(shape=[10**12]), "not msgpack"),
        (array(shape=[1, 1, 3]), "has shape"),
        (wire.pack({"state": np.full(3, np.nan)}), "NaN"),
        (wire.pack({"state": np.zeros((257, 3))}), "at most 256"),
        (wire.pack({"state": np.zeros(3), "gar": {"method": "sample"}}), "log_prob"),
        (wire.pack({"state": np.zeros(3), "gar": {"method": "log_prob", "chunk": [1]}}), r"shape \(3, 3\)"),
        (wire.pack({"state": np.zeros(3), "gar": {"deterministic": np.ones(2, bool)}}), "true or false"),
        (wire.pack({"state": np.zeros(3), "gar": {"seed": np.zeros((10**9, 0))}}), "empty array"),
        (wire.pack({"state": ["a" * 1000, "", ""]}), "numbers, not text"),
        (wire.pack({"state": np.zeros((65, 3))}), "at most 64"),
    ],
    ids=range(15),
)
def test_a_bad_message_gets_its_cause_and_harms_nobody(server, message, cause):
    with RemotePolicy(server.url) as bystander, connect(server.url) as client:
        client.recv()
        client.send(message)
        with pytest.raises(RuntimeError, match=cause):
            raise RuntimeError(client.recv())
        with pytest.raises(ConnectionClosed, match="1011"):
            client.recv()
        assert bystander.act(np.zeros(3)).shape == (3, 3)


def test_dropped_clients_and_huge_messages_leave_it_serving(policy, monkeypatch):
    monkeypatch.setattr(server_module, "MAX_MESSAGE_BYTES", 2000)
    with PolicyServer(policy, port=0) as server, RemotePolicy(server.url) as remote:
        with connect(server.url) as client:
            client.send(wire.pack({"state": np.zeros(3)}))
            client.socket.shutdown(socket.SHUT_RDWR)
        with pytest.raises(ConnectionError, match="1009"):
            remote.act(contexts(200))
        assert remote.act(np.zeros(3)).shape == (3, 3)
    with pytest.raises(ConnectionError, match="gar serve"):
        RemotePolicy(server.url)


def test_keys_origins_and_addresses(policy, monkeypatch):
    monkeypatch.delenv("GAR_API_KEY", raising=False)
    for host in ("0.0.0.0", "", "::"):
        with pytest.raises(ValueError, match="needs a key: set GAR_API_KEY"):
            server_module.listening_address(host, 0, None)
    monkeypatch.setenv("GAR_API_KEY", "sesame")
    with PolicyServer(policy, port=0, origins=["http://localhost:3000"]) as server:
        assert server.url.startswith("ws://127.0.0.1:")
        assert urllib.request.urlopen(server.url.replace("ws", "http") + "/healthz").read() == b"OK\n"
        with pytest.raises(ConnectionError, match="needs its key"):
            RemotePolicy(server.url, api_key="barley")
        RemotePolicy(server.url).close()
        key = {"Authorization": "Api-Key sesame"}
        connect(server.url, origin="http://localhost:3000", additional_headers=key).close()
        with pytest.raises(InvalidStatus, match="403"):
            connect(server.url, origin="http://localhost:3001", additional_headers=key)


def test_history_is_supplied_on_the_clients_side():
    teacher = analytic_teacher(history=History(2, 2), encode=lambda frames: frames[:, 1] - frames[:, 0])
    with PolicyServer(TeacherPolicy(teacher), port=0) as server, RemotePolicy(server.url) as remote:
        assert evaluate(remote, Drift, 6) == evaluate(TeacherPolicy(teacher), Drift, 6)
        with pytest.raises(ValueError, match="Only GAR has distribution"):
            remote.distribution(np.zeros((2, 3)))


def test_the_commands_serve_and_evaluate(capsys):
    teacher = ["--teacher", "tests.models:analytic_teacher"]
    # A shell's background job inherits an ignored SIGINT.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "import sys; from gar_gym.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "serve", *teacher]
    with subprocess.Popen(
        [*command, "--policy", "teacher", "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stderr.readline().split()[-1]
            common = ["evaluate", "--env", "tests.models:Drift", "--episodes", "5", "--json", "--policy"]
            assert main([*common, url]) == 0 and main([*common, "teacher"]) == 1
            served = json.loads(capsys.readouterr().out)["policies"][url]
            assert main([*common, "teacher", *teacher]) == 0
            assert (
                json.loads(capsys.readouterr().out)["policies"]["teacher"]["total_reward"]
                == served["total_reward"]
            )
        finally:
            os.kill(process.pid, signal.SIGINT)
    assert process.returncode == 0


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-5, 300)
    | st.floats()
    | st.text(max_size=3)
    | st.binary(max_size=12)
    | st.sampled_from(["<f4", "|u1", "<U1", "f4,f4", "(2,)f4"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    "state",
                    "image",
                    "prompt",
                    "gar",
                    "seed",
                    b"__ndarray__",
                    b"__npgeneric__",
                    b"data",
                    b"dtype",
                    b"shape",
                ]
            ),
            inner,
        )
    ),
)


@given(VALUES, st.sampled_from([camera_policy().teacher, analytic_teacher(GRIPPER_LAYOUT)]))
def test_any_message_is_read_or_refused_by_name(message, teacher):
    try:
        request = read_request(msgpack.packb(message), teacher.reader)
    except (TypeError, ValueError) as error:
        assert len(str(error)) > 20
    else:
        assert not isinstance(teacher.observation_space, spaces.Dict) and request.batch.shape[1:] == (3,)


@given(st.sampled_from(["?", "u1", "<i8", ">f4", "<f8", "<U2"]), st.lists(st.integers(0, 3), max_size=3))
def test_arrays_cross_between_our_format_and_openpis(dtype, shape):
    message = {"a": np.arange(np.prod(shape)).reshape(shape).astype(dtype).T, "b": np.float32(1.5)}
    for pack, unpack in ((wire.pack, msgpack_numpy.unpackb), (msgpack_numpy.packb, wire.unpack)):
        received = unpack(pack(message))
        np.testing.assert_array_equal(received["a"], message["a"], strict=True)
        assert received["b"] == 1.5 and received["b"].dtype == np.float32


@pytest.mark.parametrize("is_computing", [False, True])
def test_a_stalled_server_is_given_up_on_and_a_slow_one_waited_for(is_computing):
    def encode(observations):
        while time.monotonic() < deadline:
            time.sleep(0 if is_computing else 0.5)
            sum(range(100_000 * is_computing))
        return observations

    deadline = 0
    with PolicyServer(TeacherPolicy(analytic_teacher(encode=encode)), port=0) as server:
        remote, deadline = RemotePolicy(server.url, timeout=1.5), time.monotonic() + 3
        if not is_computing:
            with pytest.raises(ConnectionError, match="stalled.*1.5 s"):
                remote.act(contexts(1))
            remote.timeout = 60
        assert remote.act(contexts(2)).shape == (2, 3, 2)
        remote.close()


def test_a_server_that_stops_reading_does_not_block_the_sender():
    from websockets.sync.server import serve

    def stall(connection):
        connection.send(
            wire.pack({"gar": {"layout": asdict(ActionLayout(1, 1)), "history": None, "keys": None}})
        )
        connection.recv_messages.pause()
        done.wait()
        connection.recv_messages.resume()

    done = threading.Event()
    with serve(stall, "127.0.0.1", 0, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        remote = RemotePolicy(f"ws://127.0.0.1:{server.socket.getsockname()[1]}", timeout=0.5)
        with pytest.raises(ConnectionError, match="stalled"):
            remote.act(np.zeros(2**23))
        done.set()

"""Our own readers: on files that earlier releases wrote, and on damaged ones."""

import json
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.tasks import TEACHERS
from gar_gym import Bank, GARPolicy, fit
from gar_gym.cli import main
from gar_gym.serving.requests import read_request
from gar_gym.support import storage
from gar_wrappers import wire
from tests.models import GRIPPER_LAYOUT, QUICK, analytic_teacher, contexts

FIXTURES = Path(__file__).parent / "fixtures/format-1"
FOLDERS = {name: FIXTURES / name for name in ("policy", "bank", "results")} | {"teacher": TEACHERS / "pusht"}
ODD = [None, True, -1, 0, 3, 10**12, 1e300, float("nan"), "", "é<b>", [], [[1]], [10**9] * 3, {}, {"a": 1}]


def teacher():
    """The fixtures' own. Its weights are stored, since an eigenvector's sign may differ by machine."""
    made = analytic_teacher(GRIPPER_LAYOUT, scale=[2.0, 1.0, -0.5], offset=[10.0, 0.0, -3.0])
    made.model.load_state_dict(safetensors.torch.load_file(FIXTURES / "teacher.safetensors"))
    return made


def test_format_1_opens_whole():
    expected = json.loads((FIXTURES / "expected.json").read_text())
    for name in ("policy", "paper-policy", "tuned-policy"):
        policy, observations = (
            GARPolicy.load(FIXTURES / name, teacher()),
            np.float32(expected["observations"]),
        )
        np.testing.assert_allclose(
            policy.act(observations, deterministic=True), expected[name]["mode"], atol=1e-4
        )
        log_prob = policy.log_prob(observations, expected[name]["chunks"])
        np.testing.assert_allclose(log_prob, expected[name]["log_prob"], atol=1e-2)
    bank = Bank(FIXTURES / "bank")
    assert sum(shard.samples.double().sum().item() for shard in bank.shards()) == pytest.approx(
        expected["bank"]
    )
    assert GARPolicy(teacher(), fit(bank, recipe=QUICK, progress=False)).act(observations).shape == (2, 3, 3)


def places(content, path=()):
    parts = (
        content.items()
        if isinstance(content, dict)
        else enumerate(content[:2])
        if isinstance(content, list)
        else ()
    )
    for key, part in parts:
        yield (*path, key)
        yield from places(part, (*path, key))


def damage(path, data):
    content, kind = path.read_bytes(), data.draw(st.sampled_from(["cut", "byte", "value", "value", "value"]))
    if kind != "value":
        place = data.draw(st.integers(0, min(len(content) - 1, 2000)))
        rest = bytes([data.draw(st.integers(0, 255))]) + content[place + 1 :] if kind == "byte" else b""
        return path.write_bytes(content[:place] + rest)
    is_json = path.suffix == ".json"
    whole = json.loads(content) if is_json else dict(sorted(safetensors.torch.load(content).items()))
    *above, last = data.draw(st.sampled_from(list(places(whole))))
    parent = reduce(getitem, above, whole)
    odd = ODD if is_json else [torch.tensor(1.0), torch.zeros(0), torch.zeros(2, 5), parent[last].long()]
    if (choice := data.draw(st.integers(0, len(odd)))) == len(odd):
        del parent[last]
    else:
        parent[last] = odd[choice]
    return path.write_bytes(json.dumps(whole).encode() if is_json else safetensors.torch.save(whole))


@pytest.mark.parametrize("kind", FOLDERS)
@settings(max_examples=150)
@given(st.data())
def test_a_damaged_folder_opens_or_gets_a_clear_error(kind, data):
    with TemporaryDirectory() as scratch:
        folder = shutil.copytree(FOLDERS[kind], Path(scratch) / kind)
        damage(data.draw(st.sampled_from(sorted(folder.iterdir()))), data)
        try:
            main(["info", str(folder), "--traceback"])
            if kind == "policy":
                assert np.isfinite(GARPolicy.load(folder, teacher()).act(contexts(2))).all()
        except (ValueError, FileNotFoundError) as error:
            assert str(folder) in str(error) or "another teacher" in str(error) or "overflowed" in str(error)


VALUES = st.recursive(
    st.sampled_from([*ODD, b"\0", np.zeros(3), np.zeros((2, 3)), np.full(3, np.inf), "act", "log_prob"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [wire.EXTENSION, "state", "observation", "method", "seed", "chunk", "deterministic"]
            )
            | st.sampled_from([b"__ndarray__", b"__npgeneric__", b"data", b"dtype", b"shape"]),
            inner,
            max_size=5,
        )
    ),
)


@settings(max_examples=400)
@given(VALUES.map(wire.pack) | st.binary(max_size=40) | st.text(max_size=5))
def test_a_server_message_is_read_or_gets_a_clear_error(markov_policy, message):
    try:
        request = read_request(message, markov_policy.reader)
    except (TypeError, ValueError) as error:
        assert 10 < len(str(error)) < 2000
    else:
        assert request.batch.shape == (request.rows, 3) and np.isfinite(request.batch).all()


@pytest.mark.parametrize(
    ("name", "limit"),
    [("policy.json", storage.MAX_JSON_BYTES), ("readouts.safetensors", storage.MAX_TENSOR_BYTES)],
)
def test_a_file_past_the_limit_is_refused_unread(name, limit, tmp_path):
    with (shutil.copytree(FOLDERS["policy"], tmp_path / "policy") / name).open("r+b") as file:
        file.truncate(limit + 1)
    with pytest.raises(ValueError, match=f"{name}.*the limit is"):
        GARPolicy.load(tmp_path / "policy", teacher())

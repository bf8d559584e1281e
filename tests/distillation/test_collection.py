import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium import spaces

from gar_gym import Bank, collect, fit
from tests.models import QUICK, GaussianFlow, analytic_teacher, contexts


def watching(observations, interrupt_after=None):
    """A teacher, and how often it has encoded each of these observations."""
    model, rows, counts = (
        GaussianFlow(4, 2),
        {row.tobytes(): n for n, row in enumerate(observations)},
        Counter(),
    )

    def encode(batch):
        counts.update(rows[key] for row in batch.numpy() if (key := row.tobytes()) in rows)
        if interrupt_after and len(counts) > interrupt_after:
            raise KeyboardInterrupt
        return batch

    return analytic_teacher(model=model, encode=encode), counts


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_each_context_is_encoded_once_and_batching_changes_nothing(tmp_path):
    teacher, counts = watching(contexts(50))
    wide = collect(teacher, contexts(50), tmp_path / "wide", recipe="paper")
    assert len(counts) == len(wide) == 50 and wide.teacher_samples == 50 * 384
    assert sum(count > 1 for count in counts.values()) == 8  # those that it was verified on
    narrow = collect(teacher, contexts(50), tmp_path / "narrow", recipe="paper", batch_size=100)
    assert sum(count > 2 for count in counts.values()) == 8
    torch.testing.assert_close(vars(next(wide.shards())), vars(next(narrow.shards())))


def test_an_interrupted_collection_resumes_to_the_same_bytes(tmp_path):
    observations = contexts(600)
    with pytest.raises(KeyboardInterrupt):
        collect(watching(observations, 300)[0], observations, tmp_path / "a", recipe=QUICK)
    with pytest.raises(ValueError, match="incomplete: it lacks 3 of its shards"):
        fit(tmp_path / "a", recipe=QUICK)
    teacher, counts = watching(observations)
    collect(teacher, observations, tmp_path / "a", recipe=QUICK)
    assert 600 - 256 <= len(counts) <= 600 - 256 + 9
    collect(teacher, observations, tmp_path / "b", recipe=QUICK)
    assert files(tmp_path / "a") == files(tmp_path / "b")


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"teacher": analytic_teacher(seed=1)}, "teacher"),
        ({"observations": contexts(20, 1)}, "observations"),
        ({"samples": 8}, "samples"),
    ],
)
def test_an_earlier_bank_is_never_overwritten(tmp_path, change, name):
    arguments = {
        "teacher": analytic_teacher(),
        "observations": contexts(20),
        "out": tmp_path,
        "recipe": QUICK,
    }
    collect(**arguments)
    before = files(tmp_path)
    with pytest.raises(ValueError, match=f"earlier bank, which differs in: {name}"):
        collect(**{**arguments, **change})
    assert files(tmp_path) == before


def test_a_damaged_or_unsuitable_bank_is_refused(tmp_path):
    collect(analytic_teacher(), contexts(20), tmp_path, recipe=QUICK)
    with pytest.raises(ValueError, match="paper recipe needs 384 .* has 16"):
        fit(tmp_path, recipe="paper")
    with pytest.raises(ValueError, match="default recipe needs antithetic noise"):
        fit(tmp_path)
    shard = tmp_path / "fitting-0000000.safetensors"
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(ValueError, match="fitting-0000000.safetensors is truncated or damaged"):
        fit(Bank(tmp_path), recipe=QUICK)


def test_images_stream_through(tmp_path):
    class Pictures:
        def __init__(self, count):
            self.count = count

        def __len__(self):
            return self.count

        def __getitem__(self, row):
            return np.full((128, 128, 3), row % 256, np.uint8)

    space = spaces.Box(0, 255, (128, 128, 3), np.uint8)
    teacher = analytic_teacher(observation_space=space, encode=lambda images: images[:, 0, 0] / 255)
    peaks = []
    for count in (300, 1500):
        tracemalloc.start()
        collect(teacher, Pictures(count), tmp_path / str(count), recipe=QUICK, progress=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0] < 300 * 128 * 128 * 3


@pytest.mark.parametrize(
    "error", [torch.cuda.OutOfMemoryError("CUDA"), RuntimeError("can't allocate memory")]
)
def test_the_batch_shrinks_when_memory_runs_out(error, tmp_path):
    def velocity(condition, x, t):
        if len(x) > room:
            raise error
        return model.velocity(condition, x, t)

    model, banks = analytic_teacher().model, []
    for room in (1000, 5):
        teacher = analytic_teacher(model=model, velocity=velocity)
        banks.append(collect(teacher, contexts(40), tmp_path / str(room), samples=8, progress=False))
    for whole, shrunk in zip(*(bank.shards() for bank in banks), strict=True):
        torch.testing.assert_close(vars(shrunk), vars(whole))
    room = 0
    with pytest.raises(type(error)):
        collect(teacher, contexts(40), tmp_path / "none", progress=False)

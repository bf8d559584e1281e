import numpy as np
import pytest
import torch
from gymnasium import spaces

from gar_gym.teachers.observations import ObservationReader

BOX = ObservationReader(spaces.Box(-1, 1, (3,)))
DICT = ObservationReader(
    spaces.Dict(
        image=spaces.Box(0, 255, (2, 2, 3), np.uint8), state=spaces.Box(-1, 1, (3,)), task=spaces.Text(9)
    )
)
GOOD = {"image": np.arange(12, dtype=np.uint8).reshape(2, 2, 3), "state": np.zeros(3), "task": "open it"}


@pytest.mark.parametrize(
    "value",
    [
        np.array([1.0, 2.0, 3.0]),
        [1, 2, 3],
        (1.0, 2.0, 3.0),
        np.array([3.0, 2.0, 1.0], np.float32)[::-1],
        np.array([1, 2, 3], ">f8"),
        torch.tensor([1.0, 2.0, 3.0], requires_grad=True),
        torch.tensor([1.0, 2.0, 3.0], dtype=torch.bfloat16),
    ],
)
def test_any_array_like_works_and_bounds_are_not_enforced(value):
    batch, single = BOX.read(value)
    assert single and batch.dtype == np.float32 and torch.from_numpy(batch).tolist() == [[1, 2, 3]]


def test_batches_of_dicts_in_either_arrangement():
    listed, single = DICT.read([GOOD, GOOD])
    stacked, _ = DICT.read({**GOOD, "image": np.stack([GOOD["image"]] * 2), "state": np.zeros((2, 3))})
    assert not single and listed["task"] == stacked["task"] == ["open it"] * 2
    np.testing.assert_array_equal(listed["image"], stacked["image"])


@pytest.mark.parametrize(
    ("reader", "value", "message"),
    [
        (BOX, [0, np.nan, 0], "NaN"),
        (BOX, np.zeros(4), r"shape \(4,\); expected \(3,\)"),
        (BOX, np.zeros((0, 3)), "non-empty batch"),
        (BOX, [[0, 0, 0], [0]], "ragged"),
        (BOX, None, "array of numbers, got NoneType"),
        (BOX, (np.zeros(3), {}), r"obs, info = env.reset\(\)"),
        (DICT, (GOOD, {"is_success": False}), r"obs, info = env.reset\(\)"),
        (DICT, np.zeros(3), "must be a dict with keys"),
        (DICT, {"image": GOOD["image"], "task": ""}, r"missing the keys \['state'\]"),
        (DICT, {**GOOD, "state": np.zeros((2, 3))}, "differ in batch size"),
        (DICT, {**GOOD, "image": GOOD["image"] / 255}, r"\['image'\] must hold whole numbers"),
        (DICT, {**GOOD, "task": 3}, "must be a string"),
        (ObservationReader(spaces.Box(0, 1, (2, 2, 3))), GOOD["image"], "is uint8, but"),
    ],
)
def test_bad_observations_are_named(reader, value, message):
    with pytest.raises((ValueError, TypeError), match=message):
        reader.read(value)

import numpy as np
import pytest
import torch
import zarr
from PIL import Image

from gar_gym import ActionLayout, History, TeacherPolicy
from gar_gym.teachers import Demonstrations, FlowTransformer, center_crop, read_zarr, train_flow_transformer


@pytest.fixture
def replay(tmp_path):
    """Diffusion Policy's format. The action is the position plus a step that a patch in the image gives."""
    rng = np.random.default_rng(0)
    state, right = rng.uniform(0, 500, (200, 3)).astype(np.float32), np.arange(200) // 10 % 2
    images = np.zeros((200, 16, 16, 3), np.float32)
    images[right == 1, 4:8, 10:14] = images[right == 0, 4:8, 2:6] = 255
    state[:, :2] = state[::10, :2].repeat(10, axis=0)
    arrays = {"data/state": state, "data/img": images, "data/action": state[:, :2] + 20 * right[:, None] - 10}
    for name, array in {**arrays, "meta/episode_ends": np.arange(10, 201, 10)}.items():
        zarr.save_array(str(tmp_path / "é replay.zarr"), array, path=name, zarr_format=2)
    return tmp_path / "é replay.zarr"


def test_it_learns_from_a_zarr_file_and_survives_saving(replay, tmp_path):
    demonstrations = read_zarr(replay, ["state", "img"])
    assert demonstrations.episode_ids.tolist() == (np.arange(200) // 10).tolist()
    random_state = torch.get_rng_state()
    options = {"relative_to": (0, 1), "angles": (2,), "history": History(2), "width": 16, "depth": 1}
    model = train_flow_transformer(demonstrations, ActionLayout(2, 2), updates=500, batch_size=32, **options)
    model.save(tmp_path / "teacher")
    loaded = FlowTransformer.load(tmp_path / "teacher")
    assert torch.equal(random_state, torch.get_rng_state())
    for frame in (0, 10, 20, 30):
        stacked = {key: np.stack([part, part]) for key, part in demonstrations[frame].items()}
        chunk = TeacherPolicy(loaded.teacher()).act(stacked, seed=0)
        np.testing.assert_allclose(chunk[0], demonstrations.actions[frame], atol=4)
        np.testing.assert_array_equal(chunk, TeacherPolicy(model.teacher()).act(stacked, seed=0))


def test_bad_demonstrations_are_named(replay, tmp_path):
    with pytest.raises(ValueError, match="no array data/keypoint. Its data/ holds: action, img, state"):
        read_zarr(replay, "keypoint")
    with pytest.raises(FileNotFoundError):
        read_zarr(tmp_path / "absent.zarr")
    with pytest.raises(ValueError, match="dim=3"):
        train_flow_transformer(read_zarr(replay), ActionLayout(2, 3))
    with pytest.raises(ValueError, match="episode_ends must increase and finish at 4"):
        Demonstrations(np.zeros((4, 1)), np.zeros((4, 1)), [2, 3])
    chunk = replay / "data/state/0.0"
    chunk.write_bytes(chunk.read_bytes()[:20])
    with pytest.raises(ValueError, match="data/state .* truncated or damaged"):
        read_zarr(replay)
    chunk.unlink()
    with pytest.raises(ValueError, match="data/state .* lacks 1 of its 1 chunk"):
        read_zarr(replay)


def test_it_follows_an_instruction_and_saves_that(tmp_path):
    episodes = [
        ({"state": np.zeros((8, 1)), "instruction": np.array([text] * 8)}, np.full((8, 1), value))
        for text, value in (("left then right", -1.0), ("right then left", 1.0))
    ]
    demonstrations = Demonstrations.from_episodes(episodes)
    train_flow_transformer(
        demonstrations, ActionLayout(2, 1), updates=150, width=16, depth=1, history=History(2)
    ).save(tmp_path)
    policy = TeacherPolicy(FlowTransformer.load(tmp_path).teacher())
    chunks = policy.act(
        {"state": np.zeros((2, 2, 1)), "instruction": ["Left then right", "right then left"]}, True
    )
    np.testing.assert_allclose(chunks.mean((1, 2)), [-1, 1], atol=0.2)


@pytest.mark.parametrize("size", [(256, 256), (50, 37)])
def test_the_crop_is_pillows(size):
    images = np.random.default_rng(0).integers(256, size=(2, 1, *size, 3), dtype=np.uint8)
    rows, columns = (int(0.95 * side) for side in size)
    top, left = (size[0] - rows) // 2, (size[1] - columns) // 2
    kept = Image.fromarray(images[1, 0]).crop((left, top, left + columns, top + rows))
    errors = center_crop(torch.from_numpy(images), 0.95)[1, 0].numpy() - np.int16(
        kept.resize(size[::-1], Image.BILINEAR)
    )
    assert np.abs(errors).max() <= 1 and np.abs(errors).mean() < 0.02

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from gar_gym import collect, read_demonstrations
from gar_gym.distillation.contexts import Split
from gar_gym.distillation.selections import SELECTIONS
from tests.formats import write_robomimic
from tests.models import analytic_teacher


@pytest.mark.parametrize("cameras", [[], ["agentview"]])
def test_a_robomimic_file_shows_what_the_environment_does(cameras, tmp_path):
    steps, seen, frames = np.random.default_rng(0).uniform(-1, 1, (4, 7)), [], []
    with gym.make(
        "gar_wrappers:gar/Robosuite-v0", cameras=cameras, image_size=32, render_mode="rgb_array"
    ) as env:
        observation, simulator = env.reset(seed=0)[0], env.unwrapped.simulator
        for action in steps:
            picture = simulator.sim.render(camera_name="agentview", width=32, height=32)
            frames.append({**simulator._get_observations(), "agentview_image": picture})
            seen.append(observation)
            observation = env.step(action)[0]
    write_robomimic(tmp_path / "mes démos.hdf5", "Lift", [(steps, frames)])
    recorded = read_demonstrations(tmp_path / "mes démos.hdf5", space=env.observation_space)
    for row, observation in enumerate(seen):
        assert data_equivalence(dict(recorded[row]) if cameras else recorded[row], observation, exact=True)


def write_tasks(folder, tasks=2, demos=12, length=40):
    """The state is (task, demonstration, frame)."""
    for task in range(tasks):
        frames = [
            [
                {"robot0_eef_pos": [task, demo, f], "top_image": np.zeros((4, 4, 3), np.uint8)}
                for f in range(length)
            ]
            for demo in range(demos)
        ]
        write_robomimic(
            folder / f"{task}.hdf5", f"task {task}", [(np.zeros((length, 2)), each) for each in frames]
        )


def test_files_and_demonstrations_keep_their_order_and_companions_are_ignored(tmp_path):
    write_tasks(tmp_path)
    (tmp_path / "._0.hdf5").write_bytes(b"macOS")
    space = spaces.Dict(top_image=spaces.Box(0, 255, (6, 8, 3), np.uint8))
    recorded = read_demonstrations(tmp_path, tmp_path / "1.hdf5", space=space)
    assert [recorded[row]["state"].tolist() for row in (0, 401, -1)] == [[0, 0, 0], [0, 10, 1], [1, 11, 39]]
    assert len(recorded) == 960 and recorded[0]["top_image"].shape == (6, 8, 3)


@pytest.mark.parametrize(
    ("name", "demos", "frames"),
    [("robocasa", [5, 1, 1], [[13, 20, 28, 35], [18, 30]]), ("libero", [30, 5, 5], [range(20), range(12)])],
)
def test_the_papers_selections(name, demos, frames, tmp_path):
    write_tasks(tmp_path, demos=40, length=60)
    teacher = analytic_teacher(encode=lambda states: states / 60)
    recorded = read_demonstrations(tmp_path, space=teacher.observation_space)
    bank, used = collect(teacher, recorded, tmp_path / "bank", selection=name, samples=2), []
    for split, count, wanted in zip(Split, demos, [*frames, frames[1]], strict=True):
        states = np.array([recorded[row] for shard in bank.shards(split) for row in shard.row.tolist()])
        used += {(task, demo) for task, demo, _ in states}
        assert len(states) == 2 * count * len(wanted) and len(np.unique(states[:, 2])) == len(wanted)
        assert isinstance(wanted, range) or np.unique(states[:, 2]).tolist() == wanted
    assert len(used) == len(set(used)) == 2 * sum(demos)
    small, large = (SELECTIONS[each].rows(recorded) for each in ("robocasa", "robocasa-24k"))
    assert all(set(small[split]) <= set(large[split]) for split in Split)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 25}, r"demo_\d+ of .*0.hdf5 is too short: it has 25 frames"),
        ({"demos": 6}, "takes 7 .* 'task 0' has 6"),
    ],
)
def test_too_little_for_a_selection(options, message, tmp_path):
    write_tasks(tmp_path, **options)
    with pytest.raises(ValueError, match=message):
        SELECTIONS["robocasa"].rows(read_demonstrations(tmp_path))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("data/demo_1/obs/robot0_eef_pos", np.zeros((3, 3)), "demo_1 of .* 40 actions, but 3 frames"),
        ("data/demo_1/obs/robot0_eef_pos", np.full((40, 3), np.nan), "Frame 0 of demo_1 .*NaN"),
        ("data/demo_1/actions", None, "demo_1 of .* damaged"),
        ("data/demo_0/obs", None, "no observations"),
        ("data", None, "no demonstrations"),
    ],
)
def test_damage_is_named(name, value, message, tmp_path):
    write_tasks(tmp_path, tasks=1, demos=2)
    with h5py.File(tmp_path / "0.hdf5", "a") as file:
        del file[name]
        if value is not None:
            file[name] = value
    with pytest.raises(ValueError, match=message):
        read_demonstrations(tmp_path).load()


def test_a_cut_file_and_an_empty_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="No HDF5 file or LeRobot dataset"):
        read_demonstrations(tmp_path)
    write_tasks(tmp_path, tasks=1)
    (tmp_path / "0.hdf5").write_bytes((tmp_path / "0.hdf5").read_bytes()[:5000])
    with pytest.raises(ValueError, match="0.hdf5 is truncated or damaged"):
        read_demonstrations(tmp_path)

"""On stand-in assets: these show the interface, and nothing about the benchmark."""

import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from gar_gym import read_demonstrations
from gar_wrappers import chunk_env, robocasa
from gar_wrappers.history import stack_frames
from gar_wrappers.suites import suite
from tests.environments.robocasa.stock import actions, make, stock_episode
from tests.formats import write_robomimic


def test_replans_and_demonstrations_equal_the_stock_environment(tmp_path):
    steps = actions(32)
    instruction, frames = stock_episode("OpenDrawer", 3, steps, 64)
    write_robomimic(tmp_path / "demo.hdf5", "OpenDrawer", [(steps, frames[:-1])], instruction)
    recorded = read_demonstrations(tmp_path)
    with chunk_env(make(image_size=64, horizon=27), robocasa.LAYOUT, robocasa.HISTORY) as env:
        other = env.reset(seed=9)[0]
        env.step(np.ones((16, 12)))
        seen = [env.reset(seed=3)[0], *(env.step(chunk)[0] for chunk in steps.reshape(2, 16, 12))]
    assert seen[0] in env.observation_space and not data_equivalence(other, seen[0])
    for ours, rows in zip(seen, ([0] * 4, [10, 12, 14, 16], [21, 23, 25, 27]), strict=True):
        assert data_equivalence(ours, stack_frames([dict(recorded[row]) for row in rows]), exact=True)


def test_a_seed_fixes_a_scene_that_robocasa_lays_out_by_memory_address():
    with make(task="ScrubCuttingBoard", cameras=()) as env:
        assert len({env.reset(seed=0)[0]["state"].tobytes() for _ in range(5)}) == 1


def test_success_ends_the_episode_with_a_fresh_picture():
    with chunk_env(make(image_size=64), robocasa.LAYOUT) as env:
        first = env.reset(seed=0)[0]
        simulator = env.unwrapped.simulator
        simulator.drawer.set_door_state(1, 1, simulator)
        last, reward, terminated, _, info = env.step(np.zeros((16, 12)))
    assert (reward, terminated, info["is_success"], info["chunk_steps"]) == (1, True, True, 1)
    assert (first["robot0_agentview_left_image"] != last["robot0_agentview_left_image"]).any()


def test_the_target_suite_has_its_groups_and_native_horizons():
    tasks = suite("robocasa")
    assert Counter(task.group for task in tasks) == {
        "atomic_seen": 18,
        "composite_seen": 16,
        "composite_unseen": 16,
    }
    from robocasa.utils.dataset_registry_utils import get_task_horizon

    for task in tasks[::17]:
        with task.make_env() as env:
            assert env.unwrapped.horizon == get_task_horizon(task.name)
            assert env.unwrapped.simulator.obj_instance_split == "pretrain"
    with pytest.raises(ValueError, match="Did you mean OpenDrawer"):
        suite("robocasa/opendrawer")


def test_missing_assets_are_named(tmp_path):
    code = "import gymnasium as gym; gym.make('gar_wrappers:gar/RoboCasa-v0')"
    variables = {key: value for key, value in os.environ.items() if key != "ROBOCASA_ASSETS_PATH"}
    result = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    assert "download_kitchen_assets" in result.stderr.splitlines()[-1] and not result.stdout

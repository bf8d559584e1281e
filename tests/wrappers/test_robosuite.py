import gc
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

pytestmark = pytest.mark.filterwarnings("ignore:.*(infinity|different from the unwrapped)")


def make(task="Lift", **options):
    return gym.make("gar_wrappers:gar/Robosuite-v0", task=task, **options)


def episode(env, seed, steps=3):
    env.action_space.seed(seed)
    return np.array(
        [env.reset(seed=seed)[0], *(env.step(env.action_space.sample())[0] for _ in range(steps))]
    )


@pytest.mark.parametrize(
    "options", [{}, {"cameras": ["agentview"], "image_size": 32}], ids=["state", "cameras"]
)
@pytest.mark.slow
def test_it_passes_check_env(options):
    with make(**options) as env:
        check_env(env.unwrapped, skip_render_check=not options)


@pytest.mark.parametrize("task", ["Lift", "PickPlaceCan", "Door", "Wipe", "TwoArmPegInHole"])
@pytest.mark.slow
def test_a_seed_fixes_an_episode_whatever_came_before(task):
    with make(task) as fresh, make(task) as used:
        other = episode(used, seed=1, steps=10)
        expected = episode(fresh, seed=2)
        np.testing.assert_array_equal(episode(used, seed=2), expected)
        assert not np.array_equal(other[0], expected[0])


@pytest.mark.slow
def test_a_seed_chooses_the_same_object_in_every_process():
    code = (
        "import gymnasium as g; e = g.make('gar_wrappers:gar/Robosuite-v0', task='PickPlaceSingle');"
        "print([(e.reset(seed=s), str(e.unwrapped.simulator.obj_to_use))[1] for s in range(6)])"
    )
    outputs = [
        subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": s})
        for s in "12"
    ]
    assert outputs[0] == outputs[1] and b"Can" in outputs[0]


def test_the_horizon_truncates_and_success_terminates():
    with make(horizon=2) as env:
        env.reset(seed=0)
        assert [env.step(np.zeros(7))[2:4] for _ in range(2)] == [(False, False), (False, True)]
        env.reset(seed=0)
        env.unwrapped.simulator.sim.data.set_joint_qpos("cube_joint0", [0.2, 0.2, 1.2, 1, 0, 0, 0])
        assert env.step(np.zeros(7))[1:] == (1.0, True, False, {"is_success": True})


@pytest.mark.slow
def test_images_are_upright_and_unharmed_by_other_environments():
    with make(cameras="frontview", image_size=64) as env:
        alone = env.reset(seed=0)[0]["frontview_image"]
        simulator = env.unwrapped.simulator
        depth = simulator.sim.render(camera_name="frontview", width=64, height=64, depth=True)
        np.testing.assert_array_equal(alone, depth[0][::-1])
        assert depth[1][::-1][:8].mean() > depth[1][::-1][-8:].mean()  # the far wall is at the top
        other = make("Door", cameras="frontview", image_size=64)
        other.reset(seed=0)
        np.testing.assert_array_equal(env.reset(seed=0)[0]["frontview_image"], alone)
        del other
        gc.collect()
        np.testing.assert_array_equal(env.reset(seed=0)[0]["frontview_image"], alone)


@pytest.mark.parametrize(
    ("options", "choice"),
    [({"task": "Lfit"}, "Lift"), ({"cameras": ["top"]}, "agentview"), ({"state_keys": ["cube"]}, "cube_pos")],
)
def test_unknown_names_list_the_choices(options, choice):
    with pytest.raises(ValueError, match=f"Choose from: .*{choice}"):
        make(**options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "drawing",
    [
        "import gar_wrappers.robosuite as ours; ours.RobosuiteEnv('Lift', cameras=['agentview']).reset()",
        "import mujoco; context = mujoco.GLContext(8, 8); from gar_gym import distill",
    ],
    ids=["our environment", "the user's own"],
)
def test_an_optimiser_can_be_made_after_software_rendering(drawing):
    code = f"{drawing}; import torch; torch.optim.AdamW(torch.nn.Linear(1, 1).parameters())"
    subprocess.run([sys.executable, "-c", code], check=True, env={**os.environ, "MUJOCO_GL": "egl"})

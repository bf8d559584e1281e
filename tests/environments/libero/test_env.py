import os
import subprocess
import sys

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

from gar_gym import read_demonstrations
from gar_wrappers import chunk_env, libero
from gar_wrappers.suites import suite
from tests.environments.libero.stock import actions, make, stock_episode
from tests.formats import write_libero

pytestmark = pytest.mark.filterwarnings("ignore:.*(infinity|different from the unwrapped)")


@pytest.mark.parametrize("task", range(10))
def test_every_long_task_resets_steps_and_draws(task):
    with chunk_env(make(task=task, image_size=64, objects=2), libero.LAYOUT) as env:
        first, _ = env.reset(seed=0, options={"initial_state": 49})
        second, reward, terminated, truncated, info = env.step(actions(10))
        assert second in env.observation_space and env.unwrapped.horizon == 520
        assert (reward, terminated, truncated, info["is_success"]) == (0, False, False, False)
        for key in libero.CAMERAS:
            assert first[key].std() > 10 and (first[key] != second[key]).any()


def test_task_names_and_instructions_are_the_benchmarks():
    names = {family: libero.task_names(family) for family in libero.HORIZONS}
    from libero.libero.benchmark import get_benchmark

    for family, ours in names.items():
        theirs = get_benchmark(family)().tasks
        assert [(name, libero.instruction_of(name)) for name in ours] == [
            (t.name, t.language) for t in theirs
        ]
    assert len(suite(*libero.HORIZONS, "libero_10/0")) == 130


@pytest.mark.parametrize(("family", "task"), [("libero_10", 3), ("libero_goal", 7)])
def test_replans_and_demonstrations_equal_the_stock_environment(family, task, tmp_path):
    steps = actions(20)
    described, frames = stock_episode(task, 3, 4, steps, 128, family)
    write_libero(tmp_path / "é demo.hdf5", described.name, [(steps, frames[1:])])
    recorded = read_demonstrations(tmp_path)
    with chunk_env(make(suite=family, task=task, image_size=128), libero.LAYOUT) as env:
        env.reset(seed=9)
        env.step(np.ones((10, 7)))  # an earlier episode must leave no trace
        seen = [env.reset(seed=3, options={"initial_state": 4})[0]]
        seen += [env.step(chunk)[0] for chunk in steps.reshape(2, 10, 7)]
    for ours, theirs in zip(seen, frames[::10], strict=True):
        np.testing.assert_array_equal(ours["image"], theirs["agentview_image"][::-1, ::-1])
        np.testing.assert_array_equal(ours["wrist_image"], theirs["robot0_eye_in_hand_image"][::-1, ::-1])
        np.testing.assert_array_equal(ours["state"][:3], np.float32(theirs["robot0_eef_pos"]))
    assert data_equivalence(dict(recorded[9]), seen[1])
    np.testing.assert_array_equal(recorded.actions(0)[9], steps[10])


def test_it_passes_check_env_and_leaves_numpys_generator_alone():
    with make(image_size=32, render_mode="rgb_array", horizon=2) as env:
        check_env(env.unwrapped, skip_close_check=True)
        before = np.random.get_state()[1].copy()  # noqa: NPY002
        env.reset(seed=5)
        np.testing.assert_array_equal(np.random.get_state()[1], before)  # noqa: NPY002
        assert [env.step(np.zeros(7))[3] for _ in range(2)] == [False, True]
        with pytest.raises(ValueError, match="from 0 to 49"):
            env.reset(options={"initial_state": 50})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suite": "libero10"}, "Did you mean libero_10"),
        ({"task": 10}, "tasks 0 to 9"),
        ({"task": "put both moka pots on the stove"}, "Did you mean KITCHEN_SCENE8_put_both_moka"),
        ({"cameras": ["agentview"]}, "wrist_image"),
    ],
)
def test_unknown_names_get_near_ones(options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


def python(code, **variables):
    command = [sys.executable, "-c", f"import gymnasium as gym, gar_wrappers\n{code}"]
    return subprocess.run(
        command, env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


def test_a_first_import_asks_nothing_prints_nothing_and_loads_no_torch(tmp_path):
    code = "gym.make('gar/Libero-v0', cameras=()).reset(); import sys; assert 'torch' not in sys.modules"
    result = python(code, LIBERO_CONFIG_PATH=str(tmp_path / "é config"))
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


def test_a_first_import_survives_another_worker_that_makes_the_config_folder_first(tmp_path):
    code = "import os, pathlib; makedirs = os.makedirs\n"
    code += "os.makedirs = lambda path, **k: (pathlib.Path(path).mkdir(exist_ok=True), makedirs(path, **k))\n"
    code += "import gar_wrappers.libero; gar_wrappers.libero.task_names('libero_10')"
    result = python(code, LIBERO_CONFIG_PATH=str(tmp_path / "config"))
    assert result.returncode == 0, result.stderr


def test_missing_assets_and_a_missing_gl_library_are_named():
    code = "gar_wrappers.libero._home(); import libero.libero as l; l.get_assets_path = lambda: '/absent'\n"
    result = python(f"import gar_wrappers.libero; {code}gym.make('gar/Libero-v0')")
    assert "LIBERO's assets are missing" in result.stderr.splitlines()[-1]
    code = "import ctypes; load = ctypes.CDLL.__init__\n"
    code += "ctypes.CDLL.__init__ = lambda s, n, *a, **k: load(s, n and n.replace('EGL', 'none'), *a, **k)\n"
    result = python(code + "gym.make('gar/Libero-v0')", MUJOCO_GL="egl")
    assert "apt-get install libegl1" in result.stderr.splitlines()[-1]

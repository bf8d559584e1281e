"""LIBERO as its makers run it."""

import gymnasium as gym
import numpy as np

from gar_wrappers import libero


def make(**options):
    return gym.make("gar_wrappers:gar/Libero-v0", **options)


def actions(count, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 7)).astype(np.float32)


def stock_episode(task, seed, initial_state, steps, image_size=256, suite="libero_10"):
    """The task's description, and the observations: after settling, and after each action."""
    libero.task_names(suite)  # answers LIBERO's question at its first import
    import torch
    from libero.libero import benchmark, get_libero_path
    from libero.libero.envs import OffScreenRenderEnv

    tasks = benchmark.get_benchmark(suite)()
    described, size = tasks.get_task(task), {"camera_heights": image_size, "camera_widths": image_size}
    states = torch.load(
        f"{get_libero_path('init_states')}/{suite}/{described.init_states_file}", weights_only=False
    )
    env = OffScreenRenderEnv(bddl_file_name=tasks.get_task_bddl_file_path(task), **size)
    env.seed(seed)
    env.reset()
    env.set_init_state(states[initial_state])
    frames = [env.step(action)[0] for action in [[0] * 6 + [-1]] * 10 + steps.tolist()]
    env.close()
    return described, frames[9:]

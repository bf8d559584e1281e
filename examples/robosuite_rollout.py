"""Distil the reference Lift teacher, and lift a cube in MuJoCo. Needs the `robosuite` extra."""

from pathlib import Path

import gymnasium as gym

from gar_gym import distill
from gar_gym.teachers import FlowTransformer


def make_env():
    return gym.make("gar/Robosuite-v0", task="Lift", horizon=150)


teacher = FlowTransformer.load(Path(__file__).parents[1] / "benchmarks/teachers/lift").teacher()
policy = distill(teacher, env=make_env, contexts=600, num_envs=1)  # no dataset; few contexts, to be quick

env = policy.wrap(make_env())  # env.step now takes a chunk
for seed in range(5):
    observation, info = env.reset(seed=seed)
    terminated = truncated = False
    while not (terminated or truncated):
        observation, reward, terminated, truncated, info = env.step(policy.act(observation))
    print(f"episode {seed}: success={info['is_success']}")
env.close()

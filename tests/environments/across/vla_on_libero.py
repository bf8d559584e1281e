"""Run in LeRobot's environment, with LIBERO's packages behind its own: a tiny real SmolVLA under PPO."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy

from gar_gym import distill, load_teacher
from gar_gym.sb3 import PriorPPO, make_vec_env
from tests.environments.lerobot.checks import observations
from tests.environments.lerobot.tiny import save_tiny
from tests.models import QUICK

folder = Path(sys.argv[1])
sys.path += sys.argv[2:]
teacher = load_teacher(save_tiny(folder, "smolvla"), image_size=64, device="cpu")
prior = distill(teacher, contexts := observations(teacher, 12), recipe=QUICK, samples=4, progress=False)


def make_env():
    """An untrained model never succeeds, so a cost for each step gives it something to learn from."""
    env = gym.make("gar/Libero-v0", suite="libero_goal", task=8, image_size=64, horizon=25)
    return gym.wrappers.TransformReward(env, lambda reward: reward - 0.1)


model = PriorPPO("ReadoutPolicy", make_vec_env(make_env, chunks=prior), prior, n_steps=4, seed=0).learn(60)
assert model.prior_kl > 0 and len(model.ep_info_buffer) >= 2
assert not np.allclose(model.to_gar().act(contexts, seed=0), prior.act(contexts, seed=0))
assert evaluate_policy(model, make_vec_env(make_env), 1, return_episode_rewards=True)[1] == [25]
model.to_gar().save(folder / "tuned")

"""Improve a GAR policy by PPO: here, to reach the planar goal sooner."""

import gymnasium as gym
from own_teacher import make_env, make_observations, make_teacher

from gar_gym import distill, evaluate
from gar_gym.sb3 import PriorPPO, make_vec_env


def hurried():
    return gym.wrappers.TransformReward(make_env(), lambda reward: reward - 0.01)


prior = distill(make_teacher(), make_observations(500), samples=8)
model = PriorPPO("ReadoutPolicy", make_vec_env(hurried, 16, chunks=prior), prior=prior, seed=0)
tuned = model.learn(100_000).to_gar()  # simulator steps. It saves and serves like any GARPolicy.

for name, policy in {"prior": prior, "fine-tuned": tuned}.items():
    print(f"{name} return: {evaluate(policy, hurried).total_reward.estimate:.3f}")

"""Train a small network by PPO, held near a GAR prior. It then runs without the teacher."""

from pathlib import Path
from tempfile import TemporaryDirectory

from own_teacher import make_env, make_observations, make_teacher
from stable_baselines3.common.evaluation import evaluate_policy

from gar_gym import distill
from gar_gym.sb3 import PriorPPO, make_vec_env

prior = distill(make_teacher(), make_observations(500), components=1)  # the student is one Gaussian
model = PriorPPO("MlpPolicy", make_vec_env(make_env, 16, chunks=prior), prior=prior, n_steps=32, seed=0)
model.learn(12_000)

with TemporaryDirectory() as folder:
    model.save(Path(folder) / "student")
    student = PriorPPO.load(Path(folder) / "student")  # no prior, and no teacher
print("student's return:", evaluate_policy(student, make_vec_env(make_env), 50)[0])

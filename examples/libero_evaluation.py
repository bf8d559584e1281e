"""Distil a LIBERO teacher from its own episodes, and compare the two from official initial states.

The teacher is the small one in benchmarks/teachers, which sees where the objects are instead of images.
"""

from pathlib import Path

from gar_gym import TeacherPolicy, distill, load_teacher
from gar_gym.evaluation import compare, suite

if __name__ == "__main__":  # worker processes import this file
    teacher = load_teacher(Path(__file__).parents[1] / "benchmarks/teachers/libero")
    tasks = suite("libero_object/0", cameras=(), objects=3)

    # With demonstration files: distill(teacher, read_demonstrations(folder), selection="libero").
    policy = distill(teacher, env=tasks[0].make_env, contexts=600, samples=4, num_envs=1)

    policies = {"teacher": TeacherPolicy(teacher), "GAR": policy}
    for name, result in compare(policies, tasks, episodes=6, num_envs=2, parallel=True).items():
        print(f"{name}: success {result.success.estimate:.2f}")

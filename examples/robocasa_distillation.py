"""From RoboCasa demonstrations to a comparison: ``python robocasa_distillation.py DATASETS --out RUN``.

The teacher here is a small one, trained on the spot. With a teacher of your own, start at ``distill``.
"""

from pathlib import Path

import tyro
from gymnasium import spaces

from gar_gym import TeacherPolicy, distill, read_demonstrations
from gar_gym.evaluation import compare, suite
from gar_gym.teachers import train_flow_transformer
from gar_wrappers import robocasa

CAMERA = "robot0_agentview_left"


def main(
    datasets: Path,
    /,
    out: Path,
    tasks: tuple[str, ...] = ("robocasa/OpenDrawer",),
    updates: int = 20_000,
    episodes: int = 50,
    horizon: int | None = None,
    image_size: int = 64,
) -> None:
    image = {f"{CAMERA}_image": spaces.Box(0, 255, (image_size, image_size, 3))}
    recordings = read_demonstrations(datasets, space=spaces.Dict(image))
    in_memory = recordings.load(["instruction", "state", *image])
    model = train_flow_transformer(in_memory, robocasa.LAYOUT, history=robocasa.HISTORY, updates=updates)
    model.save(out / "teacher")
    teacher = model.teacher()

    policy = distill(teacher, recordings, selection="robocasa")
    policy.save(out / "policy")
    chosen = suite(*tasks, cameras=[CAMERA], image_size=image_size, horizon=horizon)
    policies = {"teacher": TeacherPolicy(teacher), "GAR": policy}
    for name, result in compare(policies, chosen, episodes, parallel=True, out=out / "scores").items():
        for task, part in result.by_task().items():
            print(f"{name}: success in {task}", part.success)


if __name__ == "__main__":  # worker processes import this file
    tyro.cli(main)

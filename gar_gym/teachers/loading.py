"""Finding the right adapter for a checkpoint."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from gar_gym import hub, storage
from gar_gym.randomness import PrivateGenerator
from gar_gym.teachers.flow import FlowTeacher
from gar_gym.teachers.transformer import FlowTransformer
from gar_gym.teachers.vla.base import Options
from gar_gym.teachers.vla.checkpoints import remote_code
from gar_wrappers import Command
from gar_wrappers.extras import import_extra
from gar_wrappers.names import require_known

# By the `type` or `model_type` in config.json: the adapter, and the options that only some adapters have.
ADAPTERS = {
    "smolvla": ("smolvla.SmolVLATeacher", {"cameras"}),
    "pi0": ("pi0.Pi0Teacher", {"cameras"}),
    "pi05": ("pi0.Pi0Teacher", {"cameras"}),
    "groot": ("groot.GrootTeacher", {"cameras"}),
    "gr00t_n1_5": ("groot_n15.GrootN15Teacher", {"embodiment"}),
    "mibot": ("xiaomi.XiaomiTeacher", {"embodiment", "features"}),
}
# What `lerobot-train` leaves.
_TRAINING_LEVELS = "pretrained_model", "checkpoints/last/pretrained_model"


def load_teacher(
    checkpoint: str | Path,
    *,
    device: str | torch.device | None = None,
    execute: int | None = None,
    commands: Sequence[Command | Mapping[str, Any]] | None = None,
    cameras: Sequence[str] | None = None,
    image_size: int | None = None,
    embodiment: str | None = None,
    features: str = "projection",
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> FlowTeacher:
    """Open SmolVLA, pi0, pi0.5, GR00T, Xiaomi-Robotics or a saved ``FlowTransformer`` as a teacher.

    A checkpoint for LIBERO or RoboCasa takes the observations of our environment for it, and gets the
    paper's replanning interval and commands.

    Args:
        checkpoint: A folder, or a name on the Hugging Face Hub: ``owner/name``, or ``owner/name/folder``.
        device: By default a VLA goes to the GPU, if there is one.
        execute: Actions between replans.
        commands: The binary channels, in the environment's order and units.
        cameras: For LeRobot, the image keys that will be given, if not all.
        image_size: The side of the images that will be given.
        embodiment: For Xiaomi and GR00T N1.5, whose statistics to use.
        features: For Xiaomi, ``"head"`` reads the input of the whole output head, not of its last layer.
        revision: The Hub's branch, tag or commit.
        trust_remote_code: Let the checkpoint run code of its own, as Xiaomi's must.
    """
    require_known("features", features, ("projection", "head"))
    if commands is not None:
        commands = [Command(**each) if isinstance(each, Mapping) else each for each in commands]
    options = Options(execute, commands, cameras, image_size, embodiment, features)
    chosen = {name for name, value in vars(options).items() if value != getattr(Options, name)}
    folder = hub.fetch("checkpoint folder", checkpoint, revision)
    name, revision = hub.pinned(checkpoint, folder)
    given = {key: value for key, value in asdict(options).items() if key in chosen}
    origin: dict[str, Any] = {"name": name, "options": given | ({"revision": revision} if revision else {})}
    folder = next((folder / each for each in _TRAINING_LEVELS if (folder / each).is_dir()), folder)
    if (folder / "teacher.json").is_file():
        _require_applicable(chosen, "a FlowTransformer")
        teacher: Any = FlowTransformer.load(folder).teacher()
        teacher.origin = origin
        return teacher.to(device or "cpu")
    kind = _kind(folder)
    path, own_options = ADAPTERS[kind]
    _require_applicable(chosen - {"execute", "commands", "image_size", *own_options}, kind)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    module, _, title = path.partition(".")
    adapter = getattr(import_module(f"gar_gym.teachers.vla.{module}"), title)
    import_extra("transformers", "xiaomi" if kind == "mibot" else "lerobot", f"A {kind} checkpoint")
    # GR00T N1.5's "remote" code is a backbone inside its installed package, never the checkpoint's.
    guard = nullcontext() if kind == "gr00t_n1_5" else remote_code(trust_remote_code)
    with (
        guard,
        redirect_stdout(sys.stderr),
        PrivateGenerator(0),
    ):  # a weight that nothing loads is the same each time
        teacher = adapter(
            folder.resolve(), replace(options, trust_remote_code=trust_remote_code, device=device)
        )
    teacher.origin = origin
    teacher.reopen = partial(load_teacher, name, trust_remote_code=trust_remote_code, **origin["options"])
    return teacher.to(device)


def _require_applicable(options: set[str], kind: str) -> None:
    if options:
        raise ValueError(f"These options do not apply to {kind}: {', '.join(sorted(options))}.")


def _kind(folder: Path) -> str:
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"No teacher at {folder}: it holds neither config.json nor teacher.json.")
    with storage.reading(folder / "config.json"):
        config = dict(json.loads((folder / "config.json").read_bytes()))
    kind = (
        "mibot"
        if "MiBoT" in str(config.get("architectures"))
        else config.get("type") or config.get("model_type")
    )
    if kind == "Gr00tN1d7":
        raise ValueError(
            f"{folder} is in NVIDIA's own format, which does not name its cameras as a dataset does. Pass a "
            "GR00T N1.7 checkpoint that LeRobot saved."
        )
    if kind not in ADAPTERS:
        raise ValueError(
            f"There is no adapter for a model of type {kind!r}; there are for {', '.join(ADAPTERS)}. "
            "FlowTeacher wraps any other flow policy."
        )
    return kind

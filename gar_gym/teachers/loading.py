"""Finding the right adapter for a checkpoint."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from gar_gym import storage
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
_NOT_NEEDED = ["*.pt", "*.pth", "*.bin", "*.onnx", "*.mp4", "*.gif"]  # such as an optimiser's state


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
    folder = _folder(checkpoint, revision)
    if (folder / "teacher.json").is_file():
        _require_applicable(chosen, "a FlowTransformer")
        return FlowTransformer.load(folder).teacher().to(device or "cpu")
    kind = _kind(folder)
    path, own_options = ADAPTERS[kind]
    _require_applicable(chosen - {"execute", "commands", "image_size", *own_options}, kind)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    module, name = path.split(".")
    adapter = getattr(import_module(f"gar_gym.teachers.vla.{module}"), name)
    import_extra("transformers", "xiaomi" if kind == "mibot" else "lerobot", f"A {kind} checkpoint")
    # GR00T N1.5's "remote" code is a backbone inside its installed package, never the checkpoint's.
    guard = nullcontext() if kind == "gr00t_n1_5" else remote_code(trust_remote_code)
    with guard, redirect_stdout(sys.stderr), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # an unused weight that the file lacks is the same each time
        teacher = adapter(
            folder.resolve(), replace(options, trust_remote_code=trust_remote_code, device=device)
        )
    return teacher.to(device)


def _require_applicable(options: set[str], kind: str) -> None:
    if options:
        raise ValueError(f"These options do not apply to {kind}: {', '.join(sorted(options))}.")


def _folder(checkpoint: str | Path, revision: str | None) -> Path:
    path = Path(checkpoint).expanduser()
    if path.is_dir():
        # What `lerobot-train` leaves, at any of its levels.
        inner = (path / each for each in ("pretrained_model", "checkpoints/last/pretrained_model"))
        return next((each for each in inner if each.is_dir()), path)
    named = (
        re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:/(.+))?", checkpoint) if isinstance(checkpoint, str) else None
    )
    if not named or Path(path.parts[0]).is_dir():
        raise FileNotFoundError(f"No checkpoint folder at {checkpoint}.")
    hub = import_extra(
        "huggingface_hub", "lerobot", f"{checkpoint} is not a folder, and fetching it from the Hub"
    )
    repository, inner_folder = named[1], named[2] or ""
    try:
        wanted = f"{inner_folder}/*" if inner_folder else None
        home = hub.snapshot_download(
            repository, revision=revision, allow_patterns=wanted, ignore_patterns=_NOT_NEEDED
        )
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{checkpoint} is not a folder, and the Hub did not supply it: {error}"
        ) from error
    return Path(home, inner_folder)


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

"""Finding the right adapter for a checkpoint."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch

from gar_gym.support import hub, storage
from gar_gym.support.randomness import PrivateGenerator
from gar_gym.teachers.adapters.adapter import Adapter, Options
from gar_gym.teachers.adapters.checkpoints import remote_code
from gar_gym.teachers.fingerprint import fingerprint
from gar_gym.teachers.small.transformer import FlowTransformer
from gar_gym.teachers.teacher import Teacher, require_teacher
from gar_wrappers import Command
from gar_wrappers.extras import import_extra
from gar_wrappers.identity import differences
from gar_wrappers.names import require_known

ENTRY_POINTS = "gar_gym.adapters"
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
) -> Teacher:
    """Open a checkpoint of any model that has an adapter, or a saved ``FlowTransformer``, as a teacher.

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
        teacher: Teacher = FlowTransformer.load(folder).teacher()
        teacher.origin = origin
        return teacher.to(device or "cpu")
    kind, adapter = _adapter(folder)
    _require_applicable(chosen - set(adapter.options), kind)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if adapter.extra:
        import_extra("transformers", adapter.extra, f"A {kind} checkpoint")
    with (
        remote_code(trust_remote_code or not adapter.extra),
        redirect_stdout(sys.stderr),
        PrivateGenerator(0),  # a weight that nothing loads is the same each time
    ):
        options = replace(options, trust_remote_code=trust_remote_code, device=device)
        teacher = adapter.load(folder.resolve(), options)
    require_teacher(teacher)
    reopen = partial(load_teacher, name, trust_remote_code=trust_remote_code, **origin["options"])
    teacher.origin, teacher.stand_in = origin, lambda now: (_reopened, (reopen, fingerprint(now)))
    return teacher.to(device)


def _reopened(reopen: Callable[[], Teacher], recorded: Mapping[str, Any]) -> Teacher:
    """Another process opens the checkpoint itself: it may be too large to send."""
    teacher = reopen()
    if changed := differences(recorded, fingerprint(teacher)):
        raise ValueError(f"Opened in another process, the checkpoint differs in {', '.join(changed)}.")
    return teacher


def _require_applicable(options: set[str], kind: str) -> None:
    if options:
        raise ValueError(f"These options do not apply to {kind}: {', '.join(sorted(options))}.")


def _adapter(folder: Path) -> tuple[str, Adapter]:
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
    installed = entry_points(group=ENTRY_POINTS)
    if not (found := {each.value: each for each in installed.select(name=str(kind))}):
        raise ValueError(
            f"There is no adapter for a model of type {kind!r}; there are for "
            f"{', '.join(sorted(installed.names))}. FlowTeacher, DiffusionTeacher or Teacher wraps any other."
        )
    if len(found) > 1:
        raise ValueError(f"Several adapters claim the type {kind!r}: {', '.join(found)}. Uninstall one.")
    value, entry = found.popitem()
    if not isinstance(adapter := entry.load(), Adapter):
        raise TypeError(f"The entry point {value} must be an Adapter, got {type(adapter).__name__}.")
    return str(kind), adapter

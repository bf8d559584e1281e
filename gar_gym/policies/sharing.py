"""A policy as a folder that opens by one name: its readouts, its teacher's name and a model card."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jinja2

from gar_gym.readouts import Readouts
from gar_gym.support import storage
from gar_gym.teachers import FlowTransformer, Teacher
from gar_gym.teachers.fingerprint import fingerprint
from gar_gym.teachers.origins import BUNDLED, is_code
from gar_wrappers.identity import differences


def save_pretrained(
    teacher: Teacher, readouts: Readouts, folder: Path, name: str | None, public: bool
) -> None:
    """``name`` replaces the teacher's own. If ``public``, that must not be a path on this machine."""
    model = teacher.model
    own = isinstance(model, FlowTransformer) and model.teacher().to(teacher.device)
    bundle = bool(not name and own and not differences(readouts.teacher, fingerprint(own)))
    origin = None if bundle else _renamed(teacher.origin or readouts.origin, name)
    is_local = bool(origin and Path(origin["name"]).is_absolute())
    if (
        public
        and origin
        and (is_local or (is_code(origin["name"]) and (".py:" in origin["name"] or origin["options"])))
    ):
        raise ValueError(
            "Its teacher is named by a path or by arguments, which are yours alone. Publish the teacher, and "
            'pass teacher="owner/name" or teacher="package:function".'
        )
    with storage.new_folder(folder) as scratch:
        readouts.write(scratch, origin)
        if bundle and isinstance(model, FlowTransformer):
            model.save(scratch / BUNDLED)
        storage.write_bytes(scratch / "README.md", _card(readouts, origin, bundle, is_local).encode())


def _renamed(origin: dict[str, Any] | None, name: str | None) -> dict[str, Any] | None:
    """A checkpoint keeps the options that it was loaded with. A function's arguments are its own."""
    if not name or (origin and origin["name"] == name):
        return origin
    kept = origin["options"] if origin and not is_code(origin["name"]) and not is_code(name) else {}
    if (path := Path(name).expanduser()).is_dir():
        name = str(path.resolve())
    return {"name": name, "options": {key: value for key, value in kept.items() if key != "revision"}}


def _card(readouts: Readouts, origin: dict[str, Any] | None, bundled: bool, is_local: bool) -> str:
    name = origin["name"] if origin else ""
    templates = jinja2.Environment(loader=jinja2.PackageLoader("gar_gym.policies", "."), trim_blocks=True)
    return templates.get_template("card.md").render(
        teacher=(Path(name).name if is_local else name).replace("`", "'").replace("\n", " "),
        base_model=None if is_local or is_code(name) else "/".join(name.split("/")[:2]),
        is_code=is_code(name),
        bundled=bundled,
        layout=readouts.coordinates.layout,
        architecture=readouts.architecture | readouts.acting,
        summary=readouts.summary,
    )

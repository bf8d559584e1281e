"""A policy as a folder that others can open by one name: its readouts, its teacher's name and a
model card."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jinja2

from gar_gym import hub, storage
from gar_gym.readouts import Readouts
from gar_gym.teachers import FlowTeacher, FlowTransformer
from gar_gym.teachers.fingerprint import differences, fingerprint
from gar_gym.teachers.origins import BUNDLED, is_code


def save_pretrained(
    teacher: FlowTeacher, readouts: Readouts, folder: Path, name: str | None, public: bool
) -> None:
    """``name`` replaces the teacher's own. If ``public``, that must not be a path on this machine."""
    origin, model = teacher.origin or readouts.origin, teacher.model
    bundle = (
        not name
        and isinstance(model, FlowTransformer)
        and not differences(fingerprint(model.teacher().to(teacher.device)), readouts.teacher)
    )
    if name:
        options = {
            key: value for key, value in (origin or {}).get("options", {}).items() if key != "revision"
        }
        origin = {"name": hub.pinned(name, Path())[0] if Path(name).is_dir() else name, "options": options}
    origin = None if bundle else origin
    is_local = bool(origin and Path(origin["name"]).is_absolute())
    if public and is_local:
        raise ValueError(
            'Its teacher is on this machine alone. Publish that too, and pass teacher="owner/name".'
        )
    with storage.new_folder(folder) as scratch:
        readouts.write(scratch, origin)
        if bundle and isinstance(model, FlowTransformer):
            model.save(scratch / BUNDLED)
        storage.write_bytes(scratch / "README.md", _card(readouts, origin, bundle, is_local).encode())


def _card(readouts: Readouts, origin: dict[str, Any] | None, bundled: bool, is_local: bool) -> str:
    name = origin["name"] if origin else ""
    templates = jinja2.Environment(loader=jinja2.PackageLoader("gar_gym", "."), trim_blocks=True)
    return templates.get_template("card.md").render(
        teacher=(Path(name).name if is_local else name).replace("`", "'").replace("\n", " "),
        base_model=None if is_local or is_code(name) else "/".join(name.split("/")[:2]),
        is_code=is_code(name),
        bundled=bundled,
        layout=readouts.coordinates.layout,
        architecture=readouts.architecture,
        summary=readouts.summary,
    )

"""Fill a new folder with boxes in place of RoboCasa's assets: enough to step, never to benchmark."""

import re
import runpy
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from PIL import Image

# Half extents in metres, for the fixtures that RoboCasa does not rescale to fit.
EXTENTS = {
    "hoods": "0.4 0.25 0.4",
    "microwaves": "0.38 0.22 0.2",
    "sinks": "0.35 0.25 0.1",
    "stool": "0.2 0.2 0.45",
    "stovetops": "0.36 0.26 0.02",
    "toaster_ovens": "0.2 0.17 0.12",
    "utensil_rack": "0.2 0.02 0.15",
    "windows": "0.5 0.03 0.5",
}
# RoboCasa looks these up at every step.
HINGES = {
    "electric_kettles": ["switch_joint", "button_lid_joint"],
    "microwaves": ["microjoint"],
    "sinks": ["handle_joint", "spout_joint", "handle_temp_joint"],
    "toaster_ovens": ["door_joint"],
}


def box(path, extents, hinges=()):
    root = Element("mujoco")
    SubElement(root, "asset")
    outer = SubElement(SubElement(root, "worldbody"), "body")
    body = SubElement(outer, "body", name="object")
    for name in ("reg_bbox", "reg_main", "main", "start_button"):
        contact = {"group": "0"} if name == "main" else {"group": "1", "contype": "0", "conaffinity": "0"}
        SubElement(
            body, "geom", contact, name=name, type="box", pos="0 0 0", size=extents, rgba="0.6 0.6 0.6 1"
        )
    for name in hinges:
        part = SubElement(body, "body", name=name)
        SubElement(part, "joint", name=name, limited="true", range="0 1.5", damping="1")
        SubElement(part, "inertial", pos="0 0 0", mass="0.1", diaginertia="0.001 0.001 0.001")
    SubElement(body, "site", name="water", type="cylinder", size="0.005 0.005", rgba="0 0 0 0")
    SubElement(outer, "site", name="anchor_site", pos=f"0 0 {extents.split()[2]}")
    path.mkdir(parents=True, exist_ok=True)
    ElementTree(root).write(path / "model.xml")


def fixtures_and_textures(package, assets):
    for file in [*package.glob("models/fixtures/*.py"), *assets.rglob("*.xml"), *assets.rglob("*.yaml")]:
        content, base = file.read_text(), file.parent if file.suffix == ".xml" else assets
        for texture in {(base / name).resolve() for name in re.findall(r"[-\w./]+\.png", content)}:
            if assets in texture.parents and not texture.exists():
                texture.parent.mkdir(parents=True, exist_ok=True)
                Image.new("RGB", (4, 4), "tan").save(texture)
        for model in {assets / name for name in re.findall(r"xml: ([-\w/]+)", content)}:
            if not (model / "model.xml").exists():
                box(model, EXTENTS.get(model.parent.name, "0.1 0.1 0.15"), HINGES.get(model.parent.name, ()))


def objects(package, assets):
    categories = runpy.run_path(str(package / "models/objects/kitchen_objects.py"))["OBJ_CATEGORIES"]
    for category, registries in categories.items():
        for registry in ("objaverse", "lightwheel"):
            if (entry := registries.get(registry)) is None:
                continue
            for folder in entry.get("model_folders", [f"{registry}/{category}"]):
                for split in range(2):
                    instance = assets / "objects" / folder / f"standin_{split}"
                    box(instance / "lid" if entry.get("is_auxiliary_obj") else instance, "0.025 0.025 0.025")


if __name__ == "__main__":
    home, target = Path(find_spec("robocasa").origin).parent, Path(sys.argv[1]).resolve()
    shutil.copytree(home / "models/assets", target)
    registry = target / "fixtures/fixture_registry/cabinet.yaml"
    plain = {"panel_type": "slab", "handle_type": "bar"}  # the only kinds that need no meshes
    registry.write_text(
        re.sub(r"(panel_type|handle_type): .*", lambda m: f"{m[1]}: {plain[m[1]]}", registry.read_text())
    )
    fixtures_and_textures(home, target)
    objects(home, target)

"""LeRobot's names, in its datasets and checkpoints, as ours."""

from __future__ import annotations

from collections.abc import Iterable

from gar_wrappers import libero, robocasa


def observation_key(feature: str, is_image: bool, action_size: int) -> str:
    """``observation.images.top`` is ``top_image``. Beside LIBERO's actions, ``image2`` is ``wrist_image``."""
    key = feature.removeprefix("observation.").removeprefix("images.")
    if key == "image2" and action_size == libero.LAYOUT.dim:
        return "wrist_image"
    return f"{key}_image" if is_image and "image" not in key else key


def is_robocasa(images: Iterable[str], action_size: int) -> bool:
    cameras = {key.removesuffix("_image") for key in images}
    return action_size == robocasa.LAYOUT.dim and bool(cameras & set(robocasa.CAMERAS))

"""Image preprocessing that several teachers share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from jaxtyping import Shaped, UInt8
from PIL import Image
from torch import Tensor
from torch.nn import functional

PIXEL_RANGES = (0, 1), (-1, 1), (0, 255)
_FAR_ABOVE_ONE = 4


def is_picture(shape: Sequence[int]) -> bool:
    """Whether this is the shape of one channels-last colour image."""
    return len(shape) == 3 and shape[2] == 3


def pixel_range(space: spaces.Space) -> tuple[int, int] | None:
    """The range of a space of pictures, with or without history; None for any other space."""
    if not isinstance(space, spaces.Box):
        return None
    shape, bounds = space.shape, (space.low.min(initial=1), space.high.max(initial=0))
    in_colour = len(shape) >= 3 and any(
        shape[axis] <= 4 and min(sides) >= 4 for axis, sides in ((-1, shape[-3:-1]), (-3, shape[-2:]))
    )
    is_grey = len(shape) >= 2 and min(shape[-2:]) >= 16
    return next((each for each in PIXEL_RANGES if each == bounds and (in_colour or is_grey)), None)


def require_pixel_range(
    images: Shaped[np.ndarray, "batch ..."], expected: tuple[int, int], holds_floats: bool, name: str
) -> None:
    """Refuse pictures that are plainly in another range. A little beyond it, as after noise, is allowed."""
    flat = images.reshape(len(images), -1)
    low, high = flat.min(1), flat.max(1)
    if expected[1] == 1:
        wrong = (high > _FAR_ABOVE_ONE) | ((low < -0.5) & (expected[0] == 0))
    else:
        is_blank = (low == high) & ((high == 0) | ((high == 1) & holds_floats))  # black, in this range too
        is_small = (high <= 1) | ((low < -0.5) & (high < _FAR_ABOVE_ONE))
        wrong = is_small & ~is_blank & (images.dtype.kind == "f")
    if wrong.any():
        row = wrong.argmax()
        raise ValueError(
            f"{name} runs from {low[row]:.3g} to {high[row]:.3g}, but its space holds pictures from "
            f"{expected[0]} to {expected[1]}. Rescale the image."
        )


def resize(
    images: UInt8[np.ndarray, "... h w 3"], size: Sequence[int]
) -> UInt8[np.ndarray, "... height width 3"]:
    if images.shape[-3:-1] == tuple(size):
        return images
    height, width = size
    each = (Image.fromarray(image) for image in images.reshape(-1, *images.shape[-3:]))
    resized = np.stack(
        [np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)) for image in each]
    )
    return resized.reshape(*images.shape[:-3], height, width, 3)


def center_crop(images: UInt8[Tensor, "... h w 3"], fraction: float) -> UInt8[Tensor, "... h w 3"]:
    """Keep that fraction of each side, and enlarge it back, as Pillow does, to one grey level.

    It belongs in a teacher's ``encode``, where demonstrations and environments both pass through it.
    """
    if not 0 < fraction <= 1:
        raise ValueError(f"A crop keeps a fraction from 0 to 1 of each side, got {fraction}.")
    height, width = images.shape[-3:-1]
    rows, columns = max(int(height * fraction), 1), max(int(width * fraction), 1)
    kept = images.narrow(-3, (height - rows) // 2, rows).narrow(-2, (width - columns) // 2, columns)
    planes = kept.reshape(-1, rows, columns, 3).permute(0, 3, 1, 2)
    for size in ((rows, width), (height, width)):  # Pillow rounds between the two directions
        planes = functional.interpolate(planes.float(), size, mode="bilinear").add_(0.5).floor_()
    return planes.permute(0, 2, 3, 1).to(images.dtype).reshape(images.shape)

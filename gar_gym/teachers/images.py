"""Image preprocessing that several teachers share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8
from PIL import Image
from torch import Tensor
from torch.nn import functional


def is_picture(shape: Sequence[int]) -> bool:
    """Whether this is the shape of one channels-last colour image."""
    return len(shape) == 3 and shape[2] == 3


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

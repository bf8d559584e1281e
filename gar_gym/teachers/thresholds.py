"""Whether each command's threshold lies between its two states."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from gar_wrappers import ActionLayout

# Two clusters lie so many of their own standard deviations apart, and the smaller has this share.
_APART, _SMALLEST_SHARE, _FEWEST = 6, 0.02, 20


def require_clear_thresholds(
    layout: ActionLayout, actions: Float[np.ndarray, "... dim"], source: str
) -> None:
    """Refuse a threshold that sits on one of a channel's two values, where noise would decide."""
    for command in layout.commands:
        clusters = _clusters(np.sort(actions[..., command.index].astype(float), axis=None))
        if clusters is None:
            continue
        low, high = (float(np.median(each)) for each in clusters)
        margins = (2 * each.std() + 0.02 * (high - low) for each in clusters)
        if high - low > 0.25 * abs(command.on - command.off) and any(
            abs(centre - command.threshold) <= margin
            for centre, margin in zip((low, high), margins, strict=True)
        ):
            low, high = (
                round(each, 1 - int(np.floor(np.log10(high - low) + 0.5))) + 0.0 for each in (low, high)
            )
            raise ValueError(
                f"{source} at index {command.index} gather at {low:g} and {high:g}, and the command's "
                f"threshold, {command.threshold:g}, does not separate the two. If the environment takes "
                f"those values, use Command({command.index}, off={low:g}, on={high:g}); otherwise give "
                f"threshold={(low + high) / 2:g}."
            )


def _clusters(ordered: Float[np.ndarray, " n"]) -> list[np.ndarray] | None:
    """The best split in two, if its parts are far apart."""
    size, fewest = len(ordered), max(int(_SMALLEST_SHARE * len(ordered)), _FEWEST)
    if size < 2 * fewest:
        return None
    counts = np.arange(1, size)
    between = np.cumsum(ordered - ordered.mean())[:-1] ** 2 / (counts * (size - counts))
    first, second = parts = np.split(ordered, [int(between.argmax()) + 1])
    apart = second.mean() - first.mean() > _APART * max(first.std(), second.std())
    return parts if apart and min(map(len, parts)) >= fewest else None

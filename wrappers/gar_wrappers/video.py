"""Writing an episode's frames to an MP4 file."""

from __future__ import annotations

from fractions import Fraction
from pathlib import Path
from typing import Any

import gymnasium as gym

from gar_wrappers.extras import import_extra


def require_filmable(env: gym.Env) -> None:
    import_extra("av", "video", "Writing videos")
    if env.render_mode != "rgb_array":
        raise ValueError('Videos need an environment made with render_mode="rgb_array".')


class Video:
    """Frames are encoded as they come, and the file takes its name only when finished."""

    def __init__(self, path: Path, env: gym.Env) -> None:
        import av

        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._scratch = path, path.with_name(f".{path.name}.partial")
        self._file = av.open(str(self._scratch), "w", format="mp4")
        rate = Fraction(env.metadata.get("render_fps", 20)).limit_denominator()
        self._stream = self._file.add_stream("h264", rate, pix_fmt="yuv420p")

    def add(self, image: Any) -> None:
        import av

        if not (codec := self._stream.codec_context).is_open:
            codec.height, codec.width = (size // 2 * 2 for size in image.shape[:2])
        self._file.mux(self._stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))

    def finish(self) -> None:
        if self._stream.codec_context.is_open:
            self._file.mux(self._stream.encode())
        self._file.close()
        if self._scratch.exists():  # it does not, if there was no frame
            self._scratch.replace(self._path)

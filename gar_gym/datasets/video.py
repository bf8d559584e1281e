"""Single frames out of a video file."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8

from gar_wrappers.extras import import_extra

# Enough for a history to be read in any order without going back to a key frame.
_RECENT_FRAMES = 8


class VideoFrames:
    """Reads forward from where it is if the frame is near, and otherwise from the key frame before it."""

    def __init__(self, path: Path, fps: float) -> None:
        self._av = import_extra("av", "datasets", "Reading videos")
        self._path, self._half_frame = path, 0.5 / fps
        self._file = self._av.open(str(path.resolve()))
        weakref.finalize(self, self._file.close)  # PyAV's own objects wait for the garbage collector
        self._stream = self._file.streams.video[0]
        self._stream.codec_context.thread_count = 1  # many are open at once, and each thread holds frames
        self._decoded: Iterator[Any] = iter(())
        self._recent: deque[Any] = deque(maxlen=_RECENT_FRAMES)
        self._key_time = self._key_interval = 0.0  # the longest run without a key frame, so far

    def at(self, seconds: float) -> UInt8[np.ndarray, "height width 3"]:
        try:
            frame = next((frame for frame in self._recent if self._shows(frame, seconds)), None)
            return (self._decode(seconds) if frame is None else frame).to_ndarray(format="rgb24")
        except self._av.FFmpegError as error:
            raise ValueError(f"{self._path} cannot be decoded: {error}") from error

    def _shows(self, frame: Any, seconds: float) -> bool:
        return abs(frame.time - seconds) < self._half_frame

    def _decode(self, seconds: float) -> Any:
        ahead = seconds - self._recent[-1].time if self._recent else -1
        if not 0 < ahead <= self._key_interval + 4 * self._half_frame:
            self._file.seek(
                int((seconds + self._half_frame / 2) / self._stream.time_base), stream=self._stream
            )
            self._decoded = self._file.decode(self._stream)
            self._recent.clear()
        for frame in self._decoded:
            self._recent.append(frame)
            if frame.key_frame:
                self._key_time = frame.time
            self._key_interval = max(self._key_interval, frame.time - self._key_time)
            if self._shows(frame, seconds):
                return frame
            if frame.time > seconds:
                break
        raise ValueError(f"{self._path} has no frame at {seconds:.3f} s")

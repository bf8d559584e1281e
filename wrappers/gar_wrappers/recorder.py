"""Recording an episode at the simulator's rate, beneath history and chunking."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from gar_wrappers.contents import describe
from gar_wrappers.names import file_name
from gar_wrappers.nests import map_leaves
from gar_wrappers.stepping import InterfaceError, Seeded, success_in
from gar_wrappers.traces import Trace
from gar_wrappers.video import Video, require_filmable

MAX_EPISODE_STEPS = 100_000
type MakeEnv = Callable[[], gym.Env]


class Start(NamedTuple):
    """Which episode of which task. A lone environment's task is None."""

    task: str | None
    number: int

    def __str__(self) -> str:
        return f"episode {self.number}" + (f" of {self.task}" if self.task else "")


@dataclass
class Episode:
    """One episode. ``success`` is whether any step's info reported a success; None if none reported on it.

    If recorded, ``observations`` ``[steps, ...]`` are the plain environment's, each before its action, and
    ``actions`` are ``[steps, dim]``. If the simulator crashed, ``crash`` says how, and the episode is a
    failure. ``trace`` and ``contents``, where they were asked for, let a later run check its environment.
    """

    index: int
    steps: int
    total_reward: float
    best_reward: float
    success: bool | None
    observations: Any = field(default=None, repr=False)
    actions: np.ndarray | None = field(default=None, repr=False)
    task: str | None = None
    crash: str | None = None
    trace: Trace | None = field(default=None, repr=False, compare=False)
    contents: dict[str, str] | None = field(default=None, repr=False, compare=False)

    @classmethod
    def begun(cls, start: Start) -> Episode:
        """One with no steps yet."""
        return cls(start.number, 0, 0.0, 0.0, None, task=start.task)

    def crashed(self, cause: str) -> Episode:
        """This one as far as it got, which the simulator could not finish."""
        return replace(self, success=None, crash=cause)

    def outcome(self) -> dict[str, Any]:
        """As JSON, which ``Episode(**outcome)`` reads."""
        fields = {
            name: getattr(self, name) for name in ("index", "steps", "total_reward", "best_reward", "success")
        }
        return fields | {
            name: value for name in ("task", "crash") if (value := getattr(self, name)) is not None
        }

    @property
    def start(self) -> Start:
        """Its task and index."""
        return Start(self.task, self.index)


@dataclass(frozen=True)
class EpisodeOptions:
    """How episodes are run and what is kept of them.

    Attributes:
        steps: Keep every observation and action.
        official_starts: Where a benchmark has ``initial_states``, episode ``i`` starts from the i-th.
        report_crashes: End the episode with a record of the simulator's error, instead of raising it.
        videos: A folder for a film of each episode.
        traces: Keep a ``Trace`` of each episode.
        contents: Describe each environment's code and values, as they are when it is built.
    """

    steps: bool = False
    official_starts: bool = True
    report_crashes: bool = False
    videos: Path | None = None
    traces: bool = False
    contents: bool = False


class Recorder(gym.Wrapper):
    """Runs the episode named by ``start``, in that task's environment, which it builds when the task changes.

    At the episode's end it stops the simulator, and puts the record in ``info["record"]`` until reset. It
    never reports the end itself, so no autoreset can start an episode that nobody seeded.

    Attributes:
        contents: The present environment's, if the recording asks for them.
        fault: Set it, to end the episode as a crash with this cause.
    """

    def __init__(self, tasks: Mapping[Any, MakeEnv], start: Start, recording: EpisodeOptions) -> None:
        self._tasks, self._recording, self.start = tasks, recording, start
        self.contents: dict[str, str] | None = None
        self.fault: str | None = None
        self._loaded, env = self._first_that_builds()
        super().__init__(env)
        self.reads_images = recording.steps
        self._spaces = self.observation_space, self.action_space
        self._broken = self._ended = False
        self._observation: Any = None
        self._video: Video | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        task, number = self.start
        self._episode = Episode.begun(self.start)
        self._steps: list[tuple[Any, Any]] = []
        if self._video and not self._ended:
            self._video.finish()
        self._ended, self._video, self.fault = False, None, None
        if self._broken or task != self._loaded:
            self._switch()
        if not self._ended:
            self._episode.contents = self.contents
            with self._simulating():
                official = getattr(self.env.unwrapped, "initial_states", ())
                if self._recording.official_starts and len(official):
                    options = {"initial_state": number % len(official)}
                self._observation, _ = self.env.reset(seed=seed, options=options or None)
        if self._observation is None:  # crashed at once; the policy's answer to this one is ignored
            self._observation = self._spaces[0].sample()
        if self._recording.videos and not self._ended:
            self._video = Video(video_path(self._recording.videos, self.start), self.env)
            self._film()
        return self._observation, {"record": self._episode} if self._ended else {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self.fault and not self._ended:
            self._crash(self.fault)
            self._film()
        if not self._ended:
            self._advance(action)
        return self._observation, 0.0, False, False, {"record": self._episode} if self._ended else {}

    def _first_that_builds(self) -> tuple[Any, gym.Env]:
        """Spaces are needed now. A task that cannot be built then crashes at its reset, and only its own."""
        others = [task for task in self._tasks if task != self.start.task]
        try:
            return self.start.task, self._make(self.start.task)
        except Exception:
            for task in others if self._recording.report_crashes else ():
                with suppress(Exception):
                    return task, self._make(task)
            raise

    def _make(self, task: Any) -> gym.Env:
        env = Seeded(self._tasks[task]())
        if self._recording.contents:
            self.contents = describe(env=env.env, make_env=self._tasks[task])
        if self._recording.videos:
            require_filmable(env)
        return env

    def _switch(self) -> None:
        with suppress(Exception):  # a crashed simulator may not even close
            self.env.close()
        with self._simulating():
            self.env, self._loaded, self._broken = self._make(self.start.task), self.start.task, False
        if (self.observation_space, self.action_space) != self._spaces:
            raise ValueError(f"The tasks of a suite must share their spaces, and {self._loaded}'s differ.")

    @contextmanager
    def _simulating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, InterfaceError) or not self._recording.report_crashes:
                raise
            where = traceback.extract_tb(error.__traceback__)[-1]
            self._crash(f"{type(error).__name__}: {error} ({Path(where.filename).name}, line {where.lineno})")

    def _crash(self, cause: str) -> None:
        self._episode = self._episode.crashed(cause)
        self._ended = self._broken = True

    def _advance(self, action: Any) -> None:
        if self._recording.steps:
            self._steps.append(deepcopy((self._observation, action)))
        episode = self._episode
        with self._simulating():
            self._observation, reward, terminated, truncated, info = self.env.step(action)
            if not math.isfinite(episode.total_reward + (reward := float(reward))):
                raise ValueError(
                    f"The simulator's reward is {reward} at step {episode.steps} of {self.start}."
                )
            self._ended = terminated or truncated
            episode.total_reward += reward
            episode.best_reward = max(episode.best_reward, reward) if episode.steps else reward
            episode.steps += 1
            if (success := success_in(info)) is not None:
                episode.success = episode.success or success
        self._film()
        if self._ended and self._steps:
            observations, actions = zip(*self._steps, strict=True)
            episode.observations = map_leaves(lambda *parts: np.stack(parts), *observations)
            episode.actions = np.stack(actions)
        if episode.steps >= MAX_EPISODE_STEPS and not self._ended:
            raise ValueError(
                f"An episode ran {episode.steps} steps without ending. Add a gymnasium TimeLimit."
            )

    def _film(self) -> None:
        if self._video is None:
            return
        if not self._broken:
            self._video.add(self.env.render())
        if self._ended:
            self._video.finish()


def video_path(folder: Path, start: Start) -> Path:
    return folder / file_name(start.task or "") / f"{start.number}.mp4"


def member(
    tasks: Mapping[Any, MakeEnv],
    start: Start,
    recording: EpisodeOptions,
    wrapper: Callable[[gym.Env], gym.Env],
) -> gym.Env:
    """One environment of a rollout. Worker processes call it, and so need no torch."""
    return wrapper(Recorder(tasks, start, recording))

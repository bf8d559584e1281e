"""Scripted robosuite experts. Speed, route, pauses and a wandering hand differ in every episode."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from scipy.spatial.transform import Rotation

from gar_gym.support.progress import progress_bar
from gar_gym.teachers import Demonstrations
from gar_wrappers.nests import map_leaves

OPEN, CLOSED = -1.0, 1.0
# Recording goes on after success, so that every frame before it has a whole chunk ahead.
STEPS_AFTER_SUCCESS = 16
# The near part of the can's compartment: its centre is at the edge of the arm's reach.
CAN_BIN = np.array([0.155, 0.34])


class Hand:
    """Steers a Panda's hand, pointing down. ``state`` is the newest observation."""

    def __init__(self, state: Any, rng: np.random.Generator) -> None:
        self.state, self.rng = state, rng
        self.yaw = 0.0
        self._speed = rng.uniform(0.7, 1.1)
        self._gain = rng.uniform(14, 22)
        self._wander = np.zeros(6)

    @property
    def position(self) -> np.ndarray:
        return self.state[:3]

    @property
    def orientation(self) -> Rotation:
        return Rotation.from_quat(self.state[3:7])

    def toward(self, target: np.ndarray, gripper: float) -> np.ndarray:
        self._wander = 0.85 * self._wander + self.rng.normal(0, [0.03] * 3 + [0.008] * 3)
        move = self._gain * (target - self.position)
        move *= self._speed / max(np.linalg.norm(move), self._speed)
        wanted = Rotation.from_euler("xz", [np.pi, self.yaw])
        turn = (wanted * self.orientation.inv()).as_rotvec().clip(-0.25, 0.25)
        return np.append((np.concatenate([move, turn]) + self._wander).clip(-1, 1), gripper)

    def reach(self, target: Callable[[], np.ndarray], within: float, gripper: float) -> Iterator[np.ndarray]:
        while np.linalg.norm(target() - self.position) > within:
            yield self.toward(target(), gripper)

    def grasp(self, target: Callable[[], np.ndarray]) -> Iterator[np.ndarray]:
        above = np.append(self.rng.normal(0, 0.008, 2), self.rng.uniform(0.06, 0.11))
        yield from self.reach(lambda: target() + above, 0.025, OPEN)
        yield from self.reach(target, 0.012, OPEN)
        for _ in range(self.rng.integers(6, 10)):
            yield self.toward(target(), CLOSED)


def lift(hand: Hand) -> Iterator[np.ndarray]:
    cube_yaw = Rotation.from_quat(hand.state[12:16]).as_euler("xyz")[2]
    hand.yaw = (cube_yaw + np.pi / 4) % (np.pi / 2) - np.pi / 4
    yield from hand.grasp(lambda: hand.state[9:12])
    top = hand.position + np.append(hand.rng.normal(0, 0.02, 2), 0.25)
    while True:
        yield hand.toward(top, CLOSED)


def pick_place_can(hand: Hand) -> Iterator[np.ndarray]:
    yield from hand.grasp(lambda: hand.state[16:19] + np.array([0, 0, 0.015]))
    height = hand.rng.uniform(1.0, 1.05)
    raised, place = np.append(hand.position[:2], height), CAN_BIN + hand.rng.normal(0, 0.008, 2)
    yield from hand.reach(lambda: raised, 0.04, CLOSED)
    yield from hand.reach(lambda: np.append(place, height), 0.03, CLOSED)
    yield from hand.reach(lambda: np.append(place, 0.94), 0.025, CLOSED)
    for _ in range(hand.rng.integers(3, 6)):
        yield hand.toward(np.append(place, 0.94), OPEN)
    while True:
        yield hand.toward(np.append(place, height), OPEN)


def record(task: str, script: Callable[[Hand], Iterator[np.ndarray]], episodes: int) -> Demonstrations:
    env = gym.make("gar_wrappers:gar/Robosuite-v0", task=task, horizon=250, terminate_on_success=False)
    return Demonstrations.from_episodes(successes(task, env, Hand, script, episodes))


def successes(
    name: str, env: gym.Env, kind: type[Hand], script: Callable[[Any], Iterator[np.ndarray]], episodes: int
) -> list[tuple[Any, np.ndarray]]:
    """Run ``script`` until it has succeeded ``episodes`` times, and close ``env``."""
    rng, kept = np.random.default_rng(0), []
    with env, progress_bar(f"EpisodeOptions {name}", episodes) as advance:
        while len(kept) < episodes:
            hand = kind(env.reset(seed=int(rng.integers(2**63)))[0], rng)
            states, actions, succeeded = [], [], 0
            for action in script(hand):
                states.append(hand.state)
                actions.append(action)
                hand.state, _, _, truncated, info = env.step(action)
                succeeded += info["is_success"]
                if truncated or succeeded > STEPS_AFTER_SUCCESS:
                    break
            if succeeded > STEPS_AFTER_SUCCESS:
                kept.append((map_leaves(lambda *parts: np.stack(parts), *states), np.array(actions)))
                advance(1)
    return kept

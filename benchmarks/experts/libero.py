"""Scripted experts for three LIBERO tasks, which see the positions of the task's objects."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.experts.robosuite import CLOSED, OPEN, Hand


class LiberoHand(Hand):
    @property
    def position(self) -> np.ndarray:
        return self.state["state"][:3]

    @property
    def orientation(self) -> Rotation:
        return Rotation.from_rotvec(self.state["state"][3:6])

    def place(self, index: int) -> np.ndarray:
        return self.state["objects"][index]

    def carry(
        self, thing: int, grip: list[float], to: int, over: float, drop: list[float]
    ) -> Iterator[np.ndarray]:
        """Take ``thing`` at the offset ``grip``, pass ``over`` metres above ``to``, let go at ``drop``."""
        yield from self.grasp(lambda: self.place(thing) + grip)
        height = self.place(to)[2] + over + self.rng.uniform(0, 0.03)
        raised, goal = (
            np.append(self.position[:2], height),
            self.place(to) + drop + self.rng.normal(0, 0.003, 3),
        )
        above = np.append(goal[:2], height)
        yield from self.reach(lambda: raised, 0.04, CLOSED)
        yield from self.reach(lambda: above, 0.025, CLOSED)
        yield from self.reach(lambda: goal, 0.015, CLOSED)
        for _ in range(self.rng.integers(5, 8)):
            yield self.toward(goal, OPEN)
        yield from self.reach(lambda: above, 0.03, OPEN)

    def wait(self) -> Iterator[np.ndarray]:
        here = self.position
        while True:
            yield self.toward(here, OPEN)


def two_cans_in_the_basket(hand: LiberoHand) -> Iterator[np.ndarray]:
    yield from hand.carry(0, [0, 0, 0.015], 2, 0.26, [0.025, 0, 0.15])
    yield from hand.carry(1, [0, 0, 0.015], 2, 0.26, [-0.03, 0, 0.15])
    yield from hand.wait()


def can_in_the_basket(hand: LiberoHand) -> Iterator[np.ndarray]:
    yield from hand.carry(0, [0, 0, 0.015], 1, 0.26, [0, 0, 0.15])
    yield from hand.wait()


def bowl_on_the_plate(hand: LiberoHand) -> Iterator[np.ndarray]:
    yield from hand.carry(0, [0, 0.043, 0.012], 1, 0.12, [0, 0.043, 0.025])
    yield from hand.wait()


EXPERTS = {
    "libero_10/0": two_cans_in_the_basket,
    "libero_object/0": can_in_the_basket,
    "libero_goal/8": bowl_on_the_plate,
}

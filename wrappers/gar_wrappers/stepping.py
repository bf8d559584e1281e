"""Reading what an environment returns, and making it obey a seed."""

from __future__ import annotations

import inspect
import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

_CONVERT = "Convert it with shimmy's GymV21CompatibilityV0, or GymV26CompatibilityV0 from Gym 0.26 on."


class InterfaceError(TypeError):
    """The environment is written in a way that cannot be read, which is no crash of its simulator."""


class OldGymError(InterfaceError):
    def __init__(self, sign: str) -> None:
        super().__init__(f"The environment follows the old Gym API, not Gymnasium's: {sign}. {_CONVERT}")


def require_gymnasium(env: Any) -> gym.Env:
    if isinstance(env, gym.Env):
        return env
    if any(kind.__module__.partition(".")[0] == "gym" for kind in type(env).__mro__):
        raise OldGymError("it comes from the package gym")
    hint = f" If it is written for the old Gym API: {_CONVERT}" if hasattr(env, "step") else ""
    raise TypeError(f"Expected one plain Gymnasium environment, got {type(env).__name__}.{hint}")


def require_factory(make_env: Any) -> None:
    if not callable(make_env):
        raise TypeError(
            f"Expected a function that makes an environment, such as lambda: gym.make(...); got {make_env!r}."
        )


def reset(env: gym.Env, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    try:
        result = env.reset(seed=seed, options=options)
    except TypeError:
        try:
            inspect.signature(env.unwrapped.reset).bind(seed=seed, options=options)
        except TypeError as error:
            raise OldGymError("its reset takes no seed and options") from error
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise OldGymError("its reset does not return (observation, info)")
    return result


def step(env: gym.Env, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
    result = env.step(action)
    if len(result) != 5:
        raise OldGymError(f"its step returns {len(result)} values instead of 5")
    return result


def success_in(info: Mapping[str, Any]) -> bool | None:
    """``is_success``, or else ``success`` as MetaWorld and ManiSkill call it. None if there is neither."""
    value = info.get("is_success", info.get("success"))
    if isinstance(value, Mapping):  # robomimic's, with a flag for each stage
        if "task" not in value:
            raise InterfaceError(
                f"The environment's success has the parts {list(value)}, and none is 'task'."
            )
        value = value["task"]
    if value is None or isinstance(value, bool | np.bool_):
        return value if value is None else bool(value)
    flags = np.ravel(value.tolist() if hasattr(value, "tolist") else value).tolist()  # a tensor too
    if len(flags) == 1 and isinstance(flags[0], float) and math.isnan(flags[0]):
        raise ValueError("The environment's success is NaN.")
    if flags not in ([0], [1]):
        raise InterfaceError(
            f"The environment's success must be one flag, true or false, or 1 or 0; got {value!r:.80}. "
            "Wrap the environment, and set info['is_success']."
        )
    return bool(flags[0])


@contextmanager
def global_seed(seed: int) -> Iterator[Callable[[], bool]]:
    """Seed NumPy's and Python's global generators, and put them back afterwards.

    It yields a function that says whether either has been drawn from.
    """

    def states() -> tuple[Any, ...]:
        _, key, *rest = np.random.get_state()  # noqa: NPY002
        return np.asarray(key).tobytes(), rest, random.getstate()

    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    np.random.seed(seed % 2**32)  # noqa: NPY002
    random.seed(seed)
    seeded = states()
    try:
        yield lambda: states() != seeded
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)


class Seeded(gym.Wrapper):
    """A seed fixes the start even where ``reset`` ignores it, and draws from a shared generator instead."""

    reads_images = False

    def __init__(self, env: gym.Env) -> None:
        super().__init__(require_gymnasium(env))
        self._draws_globally = True  # until a reset shows otherwise

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if seed is not None and isinstance(self.unwrapped._np_random, np.random.Generator | None):
            self.unwrapped._np_random = np.random.default_rng(seed)
        if seed is None or not self._draws_globally:
            return reset(self.env, seed, options)
        with global_seed(seed) as were_drawn_from:
            result = reset(self.env, seed, options)
            self._draws_globally = were_drawn_from()
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        return step(self.env, action)

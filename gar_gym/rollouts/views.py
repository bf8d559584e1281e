"""How a policy meets an environment, in a form that can be saved and used without the policy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from gar_gym.policies.base import Actor, BasePolicy, Policy
from gar_wrappers import ActionLayout, History, chunk_env
from gar_wrappers.traces import Sketch, sketch


@dataclass(frozen=True)
class View:
    """``keys`` are those that it reads, if known. ``is_precise`` means float32, on a CPU."""

    layout: ActionLayout
    history: History | None
    keys: list[str] | None
    is_precise: bool

    @classmethod
    def of(cls, policy: Actor) -> View:
        space, is_precise = getattr(policy, "observation_space", None), isinstance(policy, BasePolicy)
        if isinstance(policy, Policy):
            is_precise = policy.teacher.is_precise and policy.teacher.device.type == "cpu"
        keys = (
            list(space) if isinstance(space, gym.spaces.Dict) else getattr(policy, "observation_keys", None)
        )
        return cls(policy.layout, getattr(policy, "history", None), keys, is_precise)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> View:
        """The inverse of ``dataclasses.asdict``."""
        history = fields["history"] and History(**fields["history"])
        return cls(ActionLayout.from_dict(fields["layout"]), history, fields["keys"], fields["is_precise"])

    def wrap(self, env: gym.Env) -> gym.Env:
        return chunk_env(env, self.layout, self.history)

    def sketch(self, batch: Any) -> Sketch:
        return sketch(batch, self.keys, self.history is not None)

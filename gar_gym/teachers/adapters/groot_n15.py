"""GR00T N1.5 on RoboCasa365, through the ``gr00t`` package of RoboCasa's fork of Isaac-GR00T."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gar_gym.support import storage
from gar_gym.teachers.adapters.adapter import COMMON_OPTIONS, Adapter, Options
from gar_gym.teachers.adapters.base import VLATeacher, affine_parts, given_noise
from gar_gym.teachers.adapters.checkpoints import complete_loading
from gar_gym.teachers.adapters.groot_head import GrootHead
from gar_gym.teachers.frozen import Overrides
from gar_wrappers import robocasa
from gar_wrappers.names import require_known
from gar_wrappers.simulator import instructed_space


class GrootN15Teacher(VLATeacher):
    def __init__(self, folder: Path, options: Options) -> None:
        try:
            from gr00t.experiment.data_config import DATA_CONFIG_MAP
            from gr00t.model.policy import Gr00tPolicy

            data = DATA_CONFIG_MAP["panda_omron"]
        except (ImportError, KeyError) as error:
            raise ImportError(
                "GR00T N1.5 needs the gr00t package with RoboCasa's panda_omron configuration, from "
                f"https://github.com/robocasa-benchmark/Isaac-GR00T ({error!r})."
            ) from error
        embodiment, metadata = options.embodiment or "new_embodiment", folder / "experiment_cfg/metadata.json"
        with storage.reading(metadata):
            known = json.loads(metadata.read_bytes())
            horizon = json.loads((folder / "config.json").read_bytes())["action_horizon"]
        require_known("embodiment", embodiment, known)
        if horizon != len(data.action_indices):  # gr00t would build a new head, and leave its dropout on
            raise ValueError(
                f"The checkpoint plans {horizon} actions, and panda_omron has {len(data.action_indices)}."
            )
        with complete_loading():
            self.policy = Gr00tPolicy(
                str(folder), embodiment, data.modality_config(), data.transform(), device="cpu"
            )
        head = GrootHead(self.policy.model.action_head, self._infer, bf16_devices=("cuda",))
        self._own_noise_shape, commands = head.noise_shape, [each.index for each in robocasa.LAYOUT.commands]

        def motion(x: Tensor) -> Tensor:
            """Its decoding, but with the commands left for our threshold, which is the same 0.5."""
            decoded = _in_order(self.policy._get_unnormalized_action(x))
            decoded[..., commands] = x[..., commands]
            return decoded

        scale, offset = affine_parts(motion, head.noise_shape)
        images = [f"{camera}_image" for camera in robocasa.CAMERAS]
        self.shortcuts = Overrides(head.shortcuts)
        super().__init__(
            self.policy.model,
            encode=head.encode,
            velocity=head.velocity,
            projection=head.head.action_decoder.layer2,
            num_steps=head.head.num_inference_timesteps,
            observation_space=instructed_space(16, images, options.image_size or 256),
            layout=options.layout(horizon, robocasa.LAYOUT),
            scale=scale,
            offset=offset,
            noise_dim=head.noise_shape[1],
            dtype=torch.float32,
        )
        states = known[embodiment]["statistics"]["state"]
        self.statistics = [
            torch.tensor(states[part][end]) for part in sorted(states) for end in ("min", "max")
        ]

    def own_inference(self, observations: Any, noise: Tensor) -> Tensor:
        with given_noise(noise):
            return _in_order(self._infer(observations))

    def _infer(self, observations: dict[str, Any]) -> dict[str, np.ndarray]:
        """Each part has an axis of time, of length one."""
        ends = np.cumsum(list(robocasa.STATE_PARTS.values()))
        states = np.split(observations["state"].double().numpy(force=True)[:, None], ends[:-1], axis=-1)
        inputs = {f"state.{name}": part for name, part in zip(robocasa.STATE_PARTS, states, strict=True)}
        inputs |= {
            f"video.{c}": observations[f"{c}_image"].numpy(force=True)[:, None] for c in robocasa.CAMERAS
        }
        inputs["annotation.human.task_description"] = np.array(observations["instruction"])
        return self.policy.get_action(inputs)


def _in_order(actions: dict[str, Any]) -> Tensor:
    return torch.cat([torch.as_tensor(actions[f"action.{name}"]).float() for name in robocasa.ACTION], dim=-1)


# Its "remote" code is a backbone inside its installed package, never the checkpoint's.
ADAPTER = Adapter(GrootN15Teacher, (*COMMON_OPTIONS, "embodiment"))

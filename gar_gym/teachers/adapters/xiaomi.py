"""Xiaomi-Robotics-0 on LIBERO and Xiaomi-Robotics-1 on RoboCasa365, through transformers."""

from __future__ import annotations

from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from gar_gym.support.images import center_crop
from gar_gym.teachers.adapters.adapter import COMMON_OPTIONS, Adapter, Options
from gar_gym.teachers.adapters.base import (
    VLATeacher,
    affine_parts,
    arguments_of,
    each_context,
    fold,
    given_noise,
    join_padded,
    without_noise,
)
from gar_gym.teachers.adapters.checkpoints import RemoteCodeError, complete_loading
from gar_wrappers import libero, robocasa
from gar_wrappers.extras import import_extra
from gar_wrappers.names import require_known
from gar_wrappers.simulator import instructed_space

DTYPE = torch.bfloat16
_LIBERO, _ROBOCASA = "libero_all", "robocasa365"
_REQUEST = "Generate robot actions for the task:\n{} /no_cot"
_PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
_LIBERO_PROMPT = (
    f"<|im_start|>user\nThe following observations are captured from multiple views.\n# Base "
    f"View\n{_PICTURE}\n"
    f"# Left-Wrist View\n{_PICTURE}\n{_REQUEST}<|im_end|>\n<|im_start|>assistant\n<cot></cot><|im_end|>\n"
)


class XiaomiTeacher(VLATeacher):
    """Its action tokens attend causally, so only the executed ones are computed."""

    own_takes_batches = False

    def __init__(self, folder: Path, options: Options) -> None:
        if not options.trust_remote_code:
            raise RemoteCodeError("Xiaomi's model and processor classes")
        transformers = import_extra("transformers", "xiaomi", "A Xiaomi checkpoint")
        self.processor = transformers.AutoProcessor.from_pretrained(
            folder, trust_remote_code=True, use_fast=False
        )
        robots = [name for name in self.processor.list_robot_types() if name in (_LIBERO, _ROBOCASA)]
        if not robots:
            raise ValueError(
                f"The checkpoint has action statistics for {', '.join(self.processor.list_robot_types())}; "
                f"only {_LIBERO} and {_ROBOCASA} are supported."
            )
        self.robot = options.embodiment or robots[0]
        require_known("embodiment", self.robot, robots)
        flash = options.device is not None and options.device.type == "cuda" and find_spec("flash_attn")
        with complete_loading():
            # As Xiaomi's server does: its time embedding is bfloat16 whatever the weights are.
            model = transformers.AutoModel.from_pretrained(
                folder,
                trust_remote_code=True,
                dtype=DTYPE,
                attn_implementation="flash_attention_2" if flash else "eager",
            ).to(DTYPE)
        self._own_noise_shape = horizon, width = self.processor.get_action_mask(self.robot).shape[1:]
        is_libero = self.robot == _LIBERO
        layout = options.layout(horizon, libero.LAYOUT if is_libero else robocasa.LAYOUT, causal=True)
        decode = partial(self.processor.decode_action, robot_type=self.robot)
        scale, offset = (
            part[: layout.horizon, : layout.dim] for part in affine_parts(decode, (horizon, width))
        )
        images = libero.CAMERAS if is_libero else [f"{camera}_image" for camera in robocasa.CAMERAS]
        self._network, head = model, model.action_output_layer
        super().__init__(
            model,
            encode=self._encode,
            velocity=self._step,
            projection=head if options.features == "head" else head.layers[-1],
            num_steps=5,
            observation_space=instructed_space(8 if is_libero else 16, images, options.image_size or 256),
            layout=layout,
            scale=scale,
            offset=offset,
            noise_dim=width,
            history=None if is_libero else robocasa.HISTORY,
            dtype=torch.float32,
        )

    def own_inference(self, observations: Any, noise: Tensor) -> Tensor:
        with given_noise(noise):
            actions = self._infer(observations).actions
        return self.processor.decode_action(actions.cpu(), robot_type=self.robot)[..., : self.layout.dim]

    def _infer(self, observation: dict[str, Any]) -> Any:
        inputs = (
            self._libero_inputs(observation) if self.robot == _LIBERO else self._robocasa_inputs(observation)
        )
        model = self._network
        for name, part in inputs.items():
            if isinstance(part, Tensor):
                inputs[name] = part.to(model.device, model.dtype if part.is_floating_point() else None)
        return model(**inputs, task_id=self.robot, seed=0)

    def _libero_inputs(self, observation: dict[str, Any]) -> dict[str, Any]:
        prompt = _LIBERO_PROMPT.format(observation["instruction"][0].capitalize() + ".")
        images = [Image.fromarray(observation[key][0].numpy(force=True)) for key in libero.CAMERAS]
        return {
            **self.processor(text=[prompt], images=images, videos=None, padding=True, return_tensors="pt"),
            "state": functional.pad(observation["state"], (0, 32 - 8))[:, None],
            "action_mask": self.processor.get_action_mask(self.robot),
        }

    def _robocasa_inputs(self, observation: dict[str, Any]) -> dict[str, Any]:
        content: list[dict[str, Any]] = []
        for label, camera in zip(("Left", "\nRight", "\nWrist"), robocasa.CAMERAS, strict=True):
            frames = center_crop(observation[f"{camera}_image"][0], robocasa.CROP).numpy(force=True)
            content.append({"type": "text", "text": f"{label} camera: "})
            content.append({"type": "video", "video": [Image.fromarray(frame) for frame in frames]})
        content.append({"type": "text", "text": "\n\n" + _REQUEST.format(observation["instruction"][0])})
        answer = [{"type": "text", "text": "<cot></cot>"}]
        base, base_turn, hand, hand_turn, fingers = np.split(
            observation["state"][0].numpy(force=True), [3, 7, 10, 14], 1
        )
        state = np.hstack(
            [hand, _axis_angle(hand_turn), fingers, base, _axis_angle(base_turn)], dtype=np.float32
        )
        inputs = self.processor.apply_chat_template(
            [{"role": "user", "content": content}, {"role": "assistant", "content": answer}],
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            do_resize=False,
            state=np.pad(state, [(0, 0), (0, 60 - 14)])[None],
            robot_type=self.robot,
        )
        return dict(inputs)

    def _encode(self, observations: dict[str, Any]) -> dict[str, Any]:
        """Masks and rotary tables are the model's own: its versions number positions differently."""
        with without_noise():
            steps = [
                arguments_of(self._network, "dit_forward", partial(self._infer, each))
                for each in each_context(observations)
            ]
        lead = 1 + steps[0]["state_embed"].shape[1]  # the sink and the states
        kept, whole = lead + self.layout.horizon, lead + self.own_noise_shape[0]
        masks = [step["attn_mask"][:, 0].bool() for step in steps]
        if masks[0][:, :, -whole:].triu(1).any():
            raise ValueError("This checkpoint's action tokens do not attend causally, as we expect.")
        caches = [
            [step["past_key_values"][layer] for layer in range(len(step["past_key_values"]))]
            for step in steps
        ]
        return {
            "layers": [
                tuple(join_padded(parts, -2) for parts in zip(*layer, strict=True))
                for layer in zip(*caches, strict=True)
            ],
            "valid": join_padded([mask[:, 0, :-whole] for mask in masks], -1),
            "own": torch.cat([mask[:, :, -whole:][:, :kept, :kept] for mask in masks]),
            "rotary": [
                torch.cat(parts) for parts in zip(*(step["position_embeds"] for step in steps), strict=True)
            ],
            "state": torch.cat([step["state_embed"] for step in steps]),
            "channels": torch.cat([step["action_mask"][:, : self.layout.horizon] for step in steps]),
        }

    def _step(self, prefix: dict[str, Any], x: Tensor, t: Tensor) -> Float[Tensor, "rows horizon noise_dim"]:
        state, channels = prefix["state"], prefix["channels"]
        draws = len(x) // len(state)
        tokens, mask = fold(prefix["own"][0], prefix["valid"], 1 + state.shape[1], draws)
        velocity = self._network.dit_forward(
            x.reshape(len(state), -1, x.shape[-1]).to(channels),
            t[::draws, None, None].to(channels),
            channels.repeat(1, draws, 1),
            state,
            tuple(table[..., tokens, :] for table in prefix["rotary"]),
            prefix["layers"],
            mask[:, None],
        )
        return velocity.reshape(x.shape)


def _axis_angle(quaternions: Float[np.ndarray, "frames 4"]) -> Float[np.ndarray, "frames 3"]:
    return Rotation.from_quat(quaternions).as_rotvec()


ADAPTER = Adapter(XiaomiTeacher, (*COMMON_OPTIONS, "embodiment", "features"), "xiaomi")

"""LeRobot's X-VLA."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gar_gym.teachers.adapters.adapter import Adapter, Options
from gar_gym.teachers.adapters.lerobot_checkpoint import OPTIONS, Checkpoint
from gar_gym.teachers.samplers import Network, Sampler
from gar_gym.teachers.teacher import Teacher


class RenoisingSampler(Sampler):
    """The network predicts the action, which is mixed again with less and less of the starting noise."""

    def __init__(self, steps: int) -> None:
        self.passes, self.probe_times = steps, [step / steps for step in range(steps)]

    def sample(self, network: Network, noise: Tensor) -> Tensor:
        action = torch.zeros_like(noise[:, 0])
        for time in self.probe_times:
            action = self.predict(network, noise[:, 0].lerp(action, time), time)
        return action

    def predict(self, network: Network, x: Tensor, time: float) -> Tensor:
        return network(x, 1 - time)


def load(folder: Path, options: Options) -> Teacher:
    checkpoint = Checkpoint(folder, options, rename_weights=_native_names)
    config, policy, model = checkpoint.config, checkpoint.policy, checkpoint.policy.model
    layout, actions = options.layout(config.chunk_size, checkpoint.default_layout), model.action_space
    if (width := actions.postprocess(torch.zeros(1, 1, model.dim_action)).shape[-1]) != layout.dim:
        raise ValueError(
            f"With action_mode={config.action_mode!r} the model returns {width} channels, and its "
            f"checkpoint names {layout.dim}. An environment's own processor is not supported."
        )

    def encode(observations: dict[str, Any]) -> dict[str, Tensor]:
        inputs = policy._build_model_inputs(checkpoint.preprocess(observations))
        images, proprio = (inputs[name].to(config.dtype) for name in ("image_input", "proprio"))
        prefix = model.forward_vlm(inputs["input_ids"], images, inputs["image_mask"])
        return {**prefix, "proprio": proprio, "domain_id": inputs["domain_id"]}

    def network(condition: dict[str, Tensor], x: Tensor, t: Tensor) -> Tensor:
        proprio, x = actions.preprocess(condition["proprio"], x.to(config.dtype))
        return model.transformer(**{**condition, "proprio": proprio}, action_with_noise=x, t=t.to(x))

    def own_inference(observations: dict[str, Any], noise: Tensor) -> Tensor:
        chunks = policy.predict_action_chunk(checkpoint.preprocess(observations), noise=noise)
        return checkpoint.post(chunks.float())[..., checkpoint.order]

    units = checkpoint.units(layout.horizon)
    units["decode"] = lambda x, _: actions.postprocess(x.clone())[..., checkpoint.order]
    teacher = Teacher(
        policy,
        encode=encode,
        network=network,
        sampler=RenoisingSampler(max(config.num_denoising_steps, 1)),
        projection=model.transformer.action_decoder,
        observation_space=checkpoint.observation_space,
        layout=layout,
        noise_dim=model.dim_action,
        dtype=torch.float32,
        reference=own_inference,
        **units,
    )
    teacher.statistics = checkpoint.all_statistics()
    return teacher


def _native_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Older checkpoints name Florence's weights as LeRobot's own copy of it did."""
    from lerobot.policies.xvla import modeling_xvla as xvla

    is_old = xvla._is_vendored_florence_state_dict(weights)
    return xvla._remap_vendored_florence_state_dict(weights) if is_old else weights


ADAPTER = Adapter(load, OPTIONS, "lerobot")

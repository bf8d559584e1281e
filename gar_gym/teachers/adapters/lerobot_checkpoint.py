"""A LeRobot checkpoint: its policy, its processors, and how our observations reach them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Float
from safetensors.torch import load_file
from torch import Tensor

from gar_gym.support import storage
from gar_gym.teachers.adapters.adapter import COMMON_OPTIONS, Options
from gar_gym.teachers.adapters.base import affine_parts
from gar_gym.teachers.adapters.checkpoints import RemoteCodeError, Unrandomised, load_weights
from gar_wrappers import ActionLayout, lerobot, libero, robocasa
from gar_wrappers.extras import import_extra
from gar_wrappers.names import require_known
from gar_wrappers.simulator import instruction_space

STATE, WORLD, ACTION = "observation.state", "observation.environment_state", "action"
OPTIONS = *COMMON_OPTIONS, "cameras"
_PROCESSORS = "policy_preprocessor.json", "policy_postprocessor.json"
_BENCHMARK_IMAGE_SIZE = 256
# These follow the paper's protocol on LIBERO, and resize their own images.
_PAPERS_MODELS = "smolvla", "pi0", "pi05", "groot"
_RESIZES = "resize_shape", "image_resize_shape", "resize_imgs_with_padding"
_TURNED_OFF = {
    "compile_model": False,
    "gradient_checkpointing": False,
    "pretrained_backbone_weights": None,  # a download, which the checkpoint's weights would replace
    "rtc_config": None,
}
# The cameras of SmolVLA's and of pi0's base models, which no dataset has unless they are renamed to.
_BASE_CAMERA = re.compile(r"\.camera\d$|_0_rgb$")


class Checkpoint:
    """The policy with every weight loaded, and its processors with their statistics.

    Attributes:
        sources: LeRobot's name for each key of our observations.
        order: For each of the environment's action channels, the model's.
        default_layout: The layout that its benchmark, or else its configuration, calls for.
    """

    def __init__(
        self,
        folder: Path,
        options: Options,
        reads_text: bool = True,
        rename_weights: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict,
    ) -> None:
        factory = import_extra("lerobot.policies.factory", "lerobot", "A LeRobot checkpoint")
        _require_processors(folder, options.trust_remote_code)
        with storage.reading(folder / "config.json"):
            config = self.config = factory.PreTrainedConfig.from_pretrained(
                folder, trust_remote_code=options.trust_remote_code
            )
        for name in ("use_visual_memory", "use_proprioceptive_memory"):
            if getattr(config, name, False):
                raise ValueError(f"Checkpoints with {name} are not supported: they keep state between calls.")
        config.device = "cpu"
        for name, off in _TURNED_OFF.items():
            if hasattr(config, name):
                setattr(config, name, off)
        on_cpu = {"device_processor": {"device": "cpu"}}
        self.pre, self.post = factory.make_pre_post_processors(
            config, str(folder), preprocessor_overrides=on_cpu
        )
        for pipeline in (self.pre, self.post):  # tensors stay wherever the model is
            pipeline.steps = [step for step in pipeline.steps if type(step).__name__ != "DeviceProcessorStep"]
        reads_world = not reads_text and WORLD in config.input_features  # no model of ours reads both
        self.statistics = self._statistics(reads_world)
        self._describe(options, reads_text, reads_world)
        kind = factory.get_policy_class(config.type)
        with Unrandomised():
            self.policy = kind(config).eval()
        with storage.reading(folder / "model.safetensors"):
            weights = rename_weights(load_file(folder / "model.safetensors"))
        if hasattr(self.policy, "_fix_pytorch_state_dict_keys"):  # pi0's own loader hides every failure
            weights = self.policy._fix_pytorch_state_dict_keys(weights, config)
            weights = {f"model.{name.removeprefix('model.')}": weight for name, weight in weights.items()}
        load_weights(self.policy, weights)

    def all_statistics(self) -> list[Tensor]:
        return [part for parts in self.statistics.values() for part in parts.values()]

    def steps_with(self, attribute: str) -> list[Any]:
        return [step for step in (*self.pre.steps, *self.post.steps) if hasattr(step, attribute)]

    def preprocess(self, observations: dict[str, Any]) -> dict[str, Any]:
        batch = {name: observations[key] for key, name in self.sources.items()}
        for name, part in batch.items():
            if isinstance(part, Tensor) and part.ndim >= 4:
                batch[name] = part.movedim(-1, -3).contiguous().float() / 255
        device = batch[self.sources["state"]].device
        return {
            name: part.to(device) if isinstance(part, Tensor) else part
            for name, part in self.pre(batch).items()
        }

    def units(self, horizon: int) -> dict[str, Any]:
        """``Teacher``'s ``scale``, ``offset`` and ``decode``, where decoding is affine."""
        relative = [step for step in self.steps_with("_last_state") if step.enabled]
        for step in relative:
            step._last_state = torch.zeros(1, self.observation_space["state"].shape[0])
        scale, offset = (
            part[:, self.order] for part in affine_parts(self.post, (horizon, self.default_layout.dim))
        )
        units = {"scale": scale, "offset": offset}
        if relative:
            follows = torch.tensor(relative[0]._build_mask(self.default_layout.dim))[self.order]

            def from_state(observations: dict[str, Tensor]) -> Float[Tensor, "batch horizon dim"]:
                frames = observations["state"]  # of which the newest counts
                state = frames.reshape(len(frames), -1, frames.shape[-1])[:, -1:, self.order]
                return offset.to(state) + follows.to(state) * state

            units["offset"] = from_state  # type: ignore[assignment]
        if self.order != sorted(self.order):
            units["decode"] = lambda x, _: x[..., self.order]  # type: ignore[assignment]
        return units

    def _statistics(self, reads_world: bool) -> dict[str, dict[str, Tensor]]:
        """LeRobot passes a key through unchanged if it finds no statistics for it."""
        found = {}
        world = [(self.pre, WORLD, "ENV")] if reads_world else []
        for pipeline, key, kind in ((self.pre, STATE, "STATE"), (self.post, ACTION, "ACTION"), *world):
            steps = [
                step for step in pipeline.steps if hasattr(step, "_tensor_stats") or hasattr(step, "stats")
            ]
            mode = self.config.normalization_mapping.get(kind)
            needed = self.config.type == "groot" or (mode is not None and mode.value != "IDENTITY")
            if stats := next((step.stats[key] for step in steps if key in (step.stats or {})), None):
                found[key] = {
                    name: torch.as_tensor(np.asarray(part)).float() for name, part in sorted(stats.items())
                }
            elif needed and not any(getattr(step, "raw_stats", None) for step in pipeline.steps):
                present = sorted({name for step in steps for name in step.stats or {}})
                raise ValueError(
                    f"The checkpoint has no normalisation statistics for {key}; it has them for "
                    f"{', '.join(present) or 'nothing'}. A base model must be fine-tuned first."
                )
        return found

    def _describe(self, options: Options, reads_text: bool, reads_world: bool) -> None:
        features, dim = self.config.input_features, self.config.output_features[ACTION].shape[0]
        if STATE not in features:
            raise ValueError(f"The checkpoint takes no {STATE}; it takes {', '.join(features)}.")
        # A fine-tuned configuration may keep its base's sizes and cameras. Statistics and renames do not.
        measured = [
            part.shape[-1] for name, part in self.statistics.get(STATE, {}).items() if name != "count"
        ]
        state = measured[0] if measured else features[STATE].shape[0]
        given = {new: old for step in self.steps_with("rename_map") for old, new in step.rename_map.items()}
        cameras = [name for name in self.config.image_features if "empty_camera" not in name]
        if given.keys() & set(cameras):
            cameras = [n for n in cameras if n in given or not _BASE_CAMERA.search(n)]
        names = {lerobot.observation_key(given.get(name, name), True, dim): name for name in cameras}
        for key in options.cameras or ():
            require_known("camera", key, names)
        names = {key: name for key, name in names.items() if key in (options.cameras or names)}
        self.sources = {"state": given.get(STATE, STATE)}
        self.sources |= {key: given.get(name, name) for key, name in names.items()}

        self.order, self.default_layout = list(range(dim)), ActionLayout(self.config.n_action_steps, dim)
        is_papers = self.config.type in _PAPERS_MODELS
        if lerobot.is_robocasa(names, dim):
            self.order, self.default_layout = robocasa.dataset_order(), robocasa.LAYOUT
        elif is_papers and (state, dim) == (8, 7) and names and names.keys() <= libero.CAMERAS.keys():
            self.default_layout = libero.LAYOUT
        size = options.image_size or (
            _BENCHMARK_IMAGE_SIZE if is_papers and self.default_layout.commands else None
        )
        resizes = is_papers or any(getattr(self.config, name, None) for name in _RESIZES)
        other_sizes = {features[name].shape[1:] for name in names.values()} - {(size, size)}
        if size and other_sizes and not resizes:
            raise ValueError(
                "This model does not resize its images, so it needs their trained size, "
                f"{other_sizes.pop()}; got image_size={size}."
            )
        shapes = {key: (size, size) if size else features[name].shape[1:] for key, name in names.items()}
        parts: dict[str, Any] = {
            key: spaces.Box(0, 255, (*shape, 3), np.uint8) for key, shape in shapes.items()
        }
        parts["state"] = spaces.Box(-np.inf, np.inf, (state,))
        if reads_text:
            self.sources["instruction"], parts["instruction"] = "task", instruction_space()
        if reads_world:
            self.sources["environment_state"] = given.get(WORLD, WORLD)
            parts["environment_state"] = spaces.Box(-np.inf, np.inf, features[WORLD].shape)
        self.observation_space: Any = spaces.Dict(parts)


def _require_processors(folder: Path, trusted: bool) -> None:
    for path in (folder / name for name in _PROCESSORS):
        if not path.is_file():
            raise FileNotFoundError(
                f"{folder} has no {path.name}, which holds its normalisation. LeRobot converts older "
                "checkpoints: python -m lerobot.processor.migrate_policy_normalization"
            )
        with storage.reading(path):
            classes = [
                step["class"]
                for step in json.loads(path.read_bytes())["steps"]
                if "registry_name" not in step
            ]
        if classes and not trusted:  # LeRobot would import and call anything that is named here
            raise RemoteCodeError(f"{classes[0]}, named in {path.name}")

"""Under the transformers that Xiaomi pins, on a port and a stand-in: see standin.py."""

import json
from functools import partial

import pytest
import safetensors.torch
import torch

from gar_gym import load_teacher
from gar_gym.teachers.observations import to_tensors
from gar_wrappers import libero, robocasa
from tests.environments.lerobot.checks import observations, require_distillable, require_faithful
from tests.environments.lerobot.qwen import qwen_config, qwen_processor
from tests.environments.xiaomi import standin

load = partial(load_teacher, image_size=64, device="cpu", trust_remote_code=True)


def save_tiny(folder, robot):
    torch.manual_seed(0)
    processor = qwen_processor(standin.Processor)
    processor.tokenizer.init_kwargs["robot"] = robot
    classes = {"AutoConfig": "Config", "AutoModel": "MiBoTForActionGeneration", "AutoProcessor": "Processor"}
    auto_map = {auto: f"remote.{name}" for auto, name in classes.items()}
    config = standin.Config(robot=robot, backbone=qwen_config(processor).to_dict(), auto_map=auto_map)
    model = standin.MiBoTForActionGeneration(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * weight.shape[-1] ** -0.5 / 2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    (folder / "processor_config.json").write_text(
        json.dumps({"auto_map": auto_map, "processor_class": "Processor"})
    )
    (folder / "remote.py").write_text(f"from {standin.__name__} import {', '.join(classes.values())}\n")
    return folder


@pytest.mark.parametrize(
    ("robot", "usual", "width"), [("libero_all", libero.LAYOUT, 8), ("robocasa365", robocasa.LAYOUT, 32)]
)
def test_it_acts_as_the_port_does_and_distils(robot, usual, width, tmp_path, monkeypatch):
    monkeypatch.setattr("gar_gym.teachers.adapters.xiaomi.DTYPE", torch.float32)  # for a sharper comparison
    folder = save_tiny(tmp_path / "model", robot)
    teacher, wide = load(folder), load(folder, features="head")
    require_faithful(teacher)
    assert teacher.layout == usual and teacher.history == (
        robocasa.HISTORY if robot == "robocasa365" else None
    )
    batch, zero = observations(teacher, 1), torch.zeros(teacher.noise_shape)
    assert [each.probe(batch, zero)[0].shape[-1] for each in (teacher, wide)] == [width, 32]
    require_distillable(teacher, partial(load, folder), tmp_path / "policy")


def test_bfloat16_passes_within_its_own_tolerance(tmp_path):
    teacher = load(save_tiny(tmp_path, "robocasa365"))
    assert not teacher.is_precise
    require_faithful(teacher, tolerance=0.04)


def test_prompt_crop_and_state_are_the_ports(tmp_path):
    from opentau.policies.xr1 import obs_adapter, processing_xr1
    from opentau.policies.xr1.configuration_xr1 import DEFAULT_CAMERA_PROMPT_LABELS

    teacher = load(save_tiny(tmp_path, "robocasa365"))
    seen = to_tensors(observations(teacher, 1), torch.device("cpu"), torch.float32)
    seen["state"][0, 1, 6] *= -1  # a quaternion on the far side
    ours = teacher._robocasa_inputs(seen)
    torch.testing.assert_close(
        ours["state"][..., :14], obs_adapter.robocasa_state_to_xr1_state(seen["state"])
    )
    videos = torch.cat([seen[f"{camera}_image"] for camera in robocasa.CAMERAS]).permute(0, 1, 4, 2, 3) / 255
    processor = teacher.processor.video_processor
    colours = tuple(processor.image_mean), tuple(processor.image_std)
    pixels, grid = processing_xr1.patchify_videos(
        processing_xr1.center_crop_resize(videos, 0.95), 16, 2, 2, *colours
    )
    torch.testing.assert_close(ours["pixel_values_videos"], pixels, atol=0.02, rtol=0)
    text = processing_xr1.render_chat_text(seen["instruction"][0], DEFAULT_CAMERA_PROMPT_LABELS)
    text = processing_xr1.expand_video_placeholders(text, grid, 2, [list(range(4))] * 3)
    assert ours["input_ids"][0].tolist() == teacher.processor.tokenizer(text)["input_ids"]


def test_its_code_needs_trust_and_its_weights_must_be_whole(tmp_path):
    folder = save_tiny(tmp_path, "libero_all")
    with pytest.raises(ValueError, match="--trust-remote-code"):
        load(folder, trust_remote_code=False)
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del weights["port.sink.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="lacks 1 of the model's weights, such as port.sink.weight"):
        load(folder)

"""On a port of the action head, inside a stand-in: see gr00t_standin.py."""

import sys
from functools import partial

import pytest
import safetensors.torch

from gar_gym import GARPolicy, load_teacher
from gar_wrappers import robocasa
from tests.environments.lerobot import gr00t_standin
from tests.environments.lerobot.checks import require_distillable, require_faithful

load = partial(load_teacher, image_size=16, device="cpu")


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    for name in ("gr00t", "gr00t.experiment.data_config", "gr00t.model.policy"):
        monkeypatch.setitem(sys.modules, name, gr00t_standin)
    return gr00t_standin.save_tiny(tmp_path / "model")


def test_it_acts_as_the_ported_head_does_and_distils(checkpoint, tmp_path):
    teacher = load(checkpoint)
    require_faithful(teacher)
    require_distillable(teacher, partial(load, checkpoint), tmp_path / "policy")
    # The paper's 144 of 160 continuous coordinates: a channel that never moved in training is constant.
    assert teacher.layout == robocasa.LAYOUT
    assert GARPolicy.load(tmp_path / "policy", teacher).readouts.coordinates.size == 144


def test_what_gr00t_would_overlook_is_an_error(checkpoint, tmp_path):
    with pytest.raises(ValueError, match="Unknown embodiment 'gr1'.*new_embodiment"):
        load(checkpoint, embodiment="gr1")
    with pytest.raises(ValueError, match="plans 8 actions"):
        load(gr00t_standin.save_tiny(tmp_path / "short", horizon=8))
    weights = safetensors.torch.load((checkpoint / "model.safetensors").read_bytes())
    del weights["action_head.future_tokens.weight"]
    safetensors.torch.save_file(weights, checkpoint / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="lacks 1 .*future_tokens"):
        load(checkpoint)


def test_without_the_package_it_says_where_to_get_it(tmp_path):
    with pytest.raises(ImportError, match="needs the gr00t package"):
        load(gr00t_standin.save_tiny(tmp_path))

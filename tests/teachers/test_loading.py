import json

import pytest

from benchmarks.tasks import TEACHERS
from gar_gym import load_teacher, verify
from tests.models import analytic_teacher


def test_a_saved_flow_transformer_loads_and_verifies():
    (check,) = verify(load_teacher(TEACHERS / "libero"))
    assert check.passed and check.error < 1e-5


def test_rows_that_affect_each_other_fail():
    (check,) = verify(analytic_teacher(encode=lambda observations: observations - observations.mean(0)))
    assert not check.passed


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (None, {}, "neither config.json nor teacher.json"),
        ({"type": "act"}, {}, "no adapter for a model of type 'act'.*smolvla"),
        ({"type": "pi0"}, {"embodiment": "x"}, "do not apply to pi0: embodiment"),
        ({"type": "smolvla"}, {}, "`lerobot` extra"),
        ({"architectures": ["MiBoTForActionGeneration"]}, {}, "`xiaomi` extra"),
        ([1], {}, "config.json is truncated or damaged"),
    ],
)
def test_what_cannot_be_loaded_says_why(config, options, message, tmp_path):
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    with pytest.raises((FileNotFoundError, ImportError, ValueError), match=message):
        load_teacher(tmp_path, **options)


def test_a_mistyped_folder_is_not_sent_to_the_hub():
    with pytest.raises(FileNotFoundError, match="No checkpoint folder at benchmarks/absent"):
        load_teacher("benchmarks/absent")

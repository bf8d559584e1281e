import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from gar_gym import ActionLayout, Command
from gar_gym.analysis import ActionGroup, covariance_fit, diagnose
from gar_gym.analysis.groups import ARM_GROUPS
from gar_gym.analysis.sliced import Slicer, fitted
from tests.models import analytic_teacher, contexts

FEW = {"contexts": 6, "controls": 3, "progress": False}


@given(st.sampled_from([64, 100, 512]), st.integers(1, 5), st.booleans())
def test_the_distance_is_scipys(count, size, clips):
    slicer = Slicer(ActionGroup("g", [0], scale=50.0, clip=1.0 if clips else None), size, seed=0)
    samples = torch.from_numpy(np.random.default_rng(count).exponential(size=(count, size)))
    mean, root = fitted(samples, "full")
    np.testing.assert_allclose(root @ root.T, np.cov(samples.T, bias=True).reshape(size, size), atol=1e-9)
    sides = [
        50 * (each.clamp(-1, 1) if clips else each) @ slicer.directions.double().T
        for each in (samples, mean + slicer.normal @ root)
    ]
    expected = np.mean(
        [stats.wasserstein_distance(a, b) for a, b in zip(sides[0].T, sides[1].T, strict=True)]
    )
    assert slicer.distance(samples, mean, root) == pytest.approx(expected, rel=1e-4)
    assert slicer.magnitude(samples) == pytest.approx(float(sides[0].abs().mean()), rel=1e-4)


def test_a_gaussian_teacher_passes_and_its_correlations_show():
    result = diagnose(analytic_teacher(), contexts(20), **FEW)
    full, diagonal = result["rows"]
    assert (result["verdict"], result["flagged"], result["hollow"]) == ("near Gaussian", [], [])
    assert full["error"][1] == pytest.approx(full["control"][1], rel=0.3)
    assert diagonal["error"][1] > 1.8 * diagonal["control"][1]


def test_a_bimodal_teacher_is_flagged():
    def two_modes(x, _):
        return 0.2 * x + (200 * x[:, :1, :1]).sin().sign()

    result = diagnose(analytic_teacher(decode=two_modes), contexts(20), **FEW)
    assert result["verdict"] == "not Gaussian" and len(result["flagged"]) == len(result["hollow"]) == 6


def test_two_modes_in_one_of_many_channels_are_flagged_in_any_units():
    def two_modes(x, _):
        return 0.1 * x + (200 * x[:, :1, :1]).sin().sign() * torch.eye(7)[0]

    teacher = analytic_teacher(ActionLayout(16, 7, commands=[Command(6)]), decode=two_modes, offset=90.0)
    result = diagnose(teacher, contexts(2), samples=128, **FEW)
    assert result["verdict"] == "not Gaussian" and result["rows"][0]["unit"] == "action units"


def test_an_arm_is_measured_in_millimetres_and_degrees():
    teacher = analytic_teacher(ActionLayout(2, 7, commands=[Command(6)]), scale=0.1)
    arm, plain = (
        diagnose(teacher, contexts(2), groups=g, **FEW)["rows"] for g in (None, [ActionGroup("t", [0, 1, 2])])
    )
    assert [(row["group"], row["unit"]) for row in arm[::2]] == [
        (group.name, group.unit) for group in ARM_GROUPS
    ]
    assert arm[0]["distance"][1] == pytest.approx(50 * plain[0]["distance"][1], rel=1e-3)


@pytest.mark.parametrize(
    "options", [{"scale": 0.0}, {"scale": 0.0, "offset": 3.0}, {"scale": [1e-4, 0.0], "offset": 1e3}]
)
def test_constants_and_zero_means_give_no_nan_and_no_flag(options):
    result = diagnose(analytic_teacher(**options), contexts(3), samples=128, **FEW)
    json.dumps(result, allow_nan=False)
    assert result["verdict"] == "near Gaussian"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": []}, "at least one group"),
        ({"samples": 10}, "samples must be at least 64"),
        ({"groups": [ActionGroup("g", [5])]}, r"continuous channels, which are \[0, 1\]"),
    ],
)
def test_what_cannot_be_measured_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        diagnose(analytic_teacher(), contexts(3), **options)


def test_a_covariance_that_follows_the_context_is_nearer_than_a_fixed_one(markov_policy):
    (row,) = covariance_fit(markov_policy, contexts(40, seed=5), progress=False)["rows"]
    assert row["reduction"]["low"] > 0 and row["reduction"]["estimate"] == pytest.approx(
        row["fixed"] - row["gar"]
    )

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from gar_gym import collect
from gar_gym.analysis import loss_ablation, moment_recovery, sweep, teacher_reference
from gar_gym.distillation.contexts import Split
from gar_gym.distillation.paper import LOSSES
from tests.models import QUICK, analytic_teacher, contexts


def test_errors_agree_with_the_closed_form(markov_policy):
    observations = contexts(50, seed=3)
    result = moment_recovery(markov_policy, observations, samples=3000, progress=False)
    mean, covariance = markov_policy.teacher.model.deployed(observations, 5, 3)
    ours, fit = markov_policy.distribution(observations).gaussian, result["fits"]["GAR"]
    errors = (
        100
        * (ours.variance().sqrt() - covariance.diagonal(dim1=1, dim2=2).sqrt()).norm(dim=1)
        / mean.norm(dim=1)
    )
    assert (
        fit["sd_error"][1] == pytest.approx(float(errors.median()), abs=0.5)
        and fit["sd_error"][3] > fit["sd_error"][2]
    )
    assert result["independent"]["tail_ratio"] == pytest.approx(1, abs=0.08)
    target, low, middle, high = np.transpose(result["independent"]["calibration"])
    assert (low <= high).all() and np.allclose(middle, target, rtol=0.1)
    assert result["mean_stability"]["32"] == pytest.approx(
        float(covariance.diagonal(dim1=1, dim2=2).mean()) / 32, rel=0.3
    )
    json.dumps(result, allow_nan=False)


def test_the_four_losses():
    variance, target = torch.tensor([[4.0, 1.0]]), torch.tensor([[1.0, 1.5]])
    large, small = np.log(4), np.log(1.5)
    squares = (large**2 + small**2) / 2
    expected = [9.25 / 2 + 0.1 * squares, 5.25 / 2 + 0.1 * squares, squares, (2 * large - 1 + small**2) / 2]
    assert [float(loss(variance, target)) for loss in LOSSES.values()] == pytest.approx(expected)


def test_a_subset_keeps_antithetic_pairs_together(tmp_path):
    bank = collect(analytic_teacher(), contexts(700), tmp_path, samples=8, progress=False)
    whole, part = (list(each.shards(Split.FITTING)) for each in (bank, bank.subset(100, 4)))
    assert sum(len(shard.row) for shard in part) == 100 and len(part) == len(whole) > 1
    assert torch.equal(part[0].samples[0], whole[0].samples[0, [0, 1, 4, 5]]) and torch.equal(
        part[0].draws[0], whole[0].draws[0, :2]
    )
    with pytest.raises(ValueError, match="in pairs"):
        bank.subset(100, 3)


def test_sweeps_and_the_ablation_refit_one_bank(tmp_path):
    teacher, observations = analytic_teacher(), contexts(300)
    bank = collect(
        teacher, observations, tmp_path / "bank", recipe=replace(QUICK, samples=32), progress=False
    )
    reference = teacher_reference(teacher, observations, bank=bank, progress=False)
    assert set(reference.contexts.rows) == {
        row for shard in bank.shards(Split.EVALUATION) for row in shard.row.tolist()
    }
    rows = sweep(bank, reference, recipe=QUICK, progress=False)["rows"]
    errors = {(row["contexts"], row["samples"]): row["mean_error"][1] for row in rows}
    assert list(errors) == [(15, 32), (62, 32), (250, 2), (250, 8), (250, 32)]
    assert errors[250, 32] < min(errors[15, 32], errors[250, 2])
    rows = loss_ablation(bank, reference, seeds=[0], recipe=QUICK, progress=False)["rows"]
    assert len({row["sd_error"][1] for row in rows}) == 4 and len({row["mean_error"][1] for row in rows}) == 1
    with pytest.raises(ValueError, match="other observations"):
        teacher_reference(teacher, contexts(300, seed=1), bank=bank)

import json

import numpy as np
import torch

from gar_gym import TeacherPolicy
from gar_gym.cli import main
from gar_gym.evaluation.speed import STAGES, as_shipped
from tests.models import analytic_teacher, contexts


def test_the_baseline_computes_the_teachers_actions():
    teacher = analytic_teacher(scale=2.0, offset=lambda observations: observations[:, :2], noise_at=1)
    torch.manual_seed(0)
    noise = torch.randn(5, *teacher.noise_shape).numpy()
    torch.manual_seed(0)
    expected = TeacherPolicy(teacher).act_from_noise(contexts(5), noise)
    np.testing.assert_allclose(as_shipped(teacher)(contexts(5)), expected, rtol=1e-5, atol=1e-5)


def test_every_interface_is_timed_against_both_baselines(capsys):
    command = ["bench", "--teacher", "benchmarks/teachers/pusht", "--batches", "1", "3", "--repeats", "3"]
    assert main(command) == 0 and "action transformer" in " ".join(capsys.readouterr().out.split())
    assert main([*command, "--json"]) == 0
    for timing in json.loads(capsys.readouterr().out)["timings"]:
        shipped, optimised, *others = timing["calls"]
        assert [row["call"] for row in others] == [
            "raw one-step",
            "act",
            "log_prob",
            "distribution",
            "stepwise",
            "server",
            "ppo",
        ]
        for row, base in ((row, base) for row in others for base in (shipped, optimised)):
            assert row[base["call"]]["estimate"] == base["ms"]["estimate"] / row["ms"]["estimate"]
        assert all(tuple(each) == STAGES and min(each.values()) > 0 for each in timing["stages"].values())

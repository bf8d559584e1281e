import os
from dataclasses import replace

import pytest
import torch
from hypothesis import settings

from gar_gym import distill
from gar_gym.distillation import RECIPES
from tests.models import GRIPPER_LAYOUT, QUICK, analytic_teacher, contexts

torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", "Only GPU tests may be skipped."
    return report


@pytest.fixture(scope="session")
def policy():
    """GAR on the analytic teacher, with a gripper, a scale and an offset."""
    teacher = analytic_teacher(GRIPPER_LAYOUT, scale=[2.0, 1.0, -0.5], offset=[10.0, 0.0, -3.0])
    return distill(teacher, contexts(400), recipe=QUICK, progress=False)


@pytest.fixture(scope="session")
def markov_policy():
    """The default recipe's single Gaussian, on the plain analytic teacher."""
    recipe = replace(RECIPES["default"], schedule=replace(RECIPES["default"].schedule, max_updates=400))
    return distill(analytic_teacher(), contexts(1200), recipe=recipe, components=1, progress=False)

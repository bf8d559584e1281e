"""A teacher that the method cannot serve is refused before any sampling, with the cause."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.tasks import TEACHERS
from gar_gym import ActionLayout, Command, FlowTeacher, TeacherPolicy, collect, distill, load_teacher, verify
from gar_gym.analysis import diagnose, field_mean
from gar_gym.teachers import Demonstrations, train_flow_transformer
from tests.models import BRIEF, GRIPPER_LAYOUT, QUICK, Drift, GaussianFlow, analytic_teacher, contexts

MODEL = GaussianFlow(4, 2)
CALLS = iter(range(10**9))
UNSERVABLE = {
    "torch's noise": (
        {"velocity": lambda c, x, t: MODEL.velocity(c, x, t) + 0.1 * torch.randn_like(x)},
        "random",
    ),
    "noise at the end": (
        {"velocity": lambda c, x, t: MODEL.velocity(c, x, t) + (torch.randn(x.shape) if t[0] > 0.7 else 0)},
        "random",
    ),
    "Python's noise": ({"encode": lambda o: o + random.random()}, "random"),
    "a random offset": ({"offset": lambda o: torch.rand(len(o), 2)}, "random"),
    "state": ({"encode": lambda o: o + 0.01 * (next(CALLS) % 7)}, "keeps state"),
    "batch statistics": ({"encode": lambda o: o - o.mean(0)}, "others in its batch"),
}


@pytest.mark.parametrize("fault", UNSERVABLE)
def test_it_is_refused_wherever_it_would_be_sampled(fault, tmp_path):
    options, cause = UNSERVABLE[fault]
    teacher = analytic_teacher(model=MODEL, **options)
    for use in (
        lambda: collect(teacher, contexts(30), tmp_path / "bank"),
        lambda: distill(teacher, env=Drift),
        lambda: TeacherPolicy(teacher),
        lambda: diagnose(teacher, contexts(30)),
        *[lambda: field_mean(teacher, contexts(1)[0])] * (cause != "others in its batch"),
    ):
        with pytest.raises(ValueError, match=cause):
            use()
    assert not list(tmp_path.iterdir())


def sampler(model, midpoint=False, scale=1.0):
    def sample(observations, x):
        for step in range(5):
            t = torch.full((len(x),), step / 5)
            at = (x + model.velocity(observations, x, t) / 10, t + 0.1) if midpoint else (x, t)
            x = x + model.velocity(observations, *at) / 5
        return scale * x

    return sample


def test_a_reference_catches_another_solver_or_scale():
    model = GaussianFlow(4, 3)

    def teacher(**options):
        return analytic_teacher(GRIPPER_LAYOUT, model=model, scale=3.0, reference=sampler(model, **options))

    assert [check.passed for check in verify(teacher(scale=3.0))] == [True, True]
    assert [check.passed for check in verify(teacher(scale=3.0, midpoint=True))] == [True, False]
    for options, cause in [
        ({"scale": 3.0, "midpoint": True}, "solver"),
        ({}, "environment's units"),
    ]:
        with pytest.raises(ValueError, match=f"own inference.*{cause}"):
            distill(teacher(**options), contexts(30))


def test_a_reference_may_return_an_array_with_its_commands_thresholded():
    model = GaussianFlow(4, 3)

    def reference(observations, noise):
        chunks = sampler(model)(observations, noise).numpy()[:, :3]
        chunks[..., 1] = np.where(chunks[..., 1] >= 0.2, 1.0 * GRIPPER_LAYOUT.commands[0].on, 1.0)
        return chunks

    assert all(
        each.passed
        for each in verify(analytic_teacher(GRIPPER_LAYOUT, model=model, reference=reference), contexts(9))
    )
    with pytest.raises(ValueError, match="reference returned shape"):
        verify(analytic_teacher(reference=lambda observations, noise: noise[0]))


def test_a_model_that_rounds_coarsely_inside_its_functions_passes():
    def velocity(c, x, t):
        with torch.autocast("cpu", torch.bfloat16):
            return MODEL.velocity(c + 0.002 * len(c), x, t)  # as a kernel's rounding depends on the batch

    assert verify(analytic_teacher(model=MODEL, velocity=velocity))[0].passed


def twice(c, x, t):
    given, free = MODEL.velocity(c, x, t), MODEL.velocity(0 * c, x, t)
    return free + 1.5 * (given - free)


def on_a_doubled_batch(c, x, t):
    free, given = MODEL.velocity(torch.cat([0 * c, c]), x.repeat(2, 1, 1), t.repeat(2)).chunk(2)
    return free + 1.5 * (given - free)


@pytest.mark.parametrize("velocity", [twice, on_a_doubled_batch])
def test_guidance_works(velocity):
    teacher, ends = analytic_teacher(model=MODEL, velocity=velocity), np.float32([[-0.9, 0, 0], [0.9, 0, 0]])
    recipe = replace(BRIEF, samples=16, schedule=replace(BRIEF.schedule, max_updates=400))
    ours = (
        distill(teacher, contexts(600), recipe=recipe, progress=False).distribution(ends).stddev.mean((1, 2))
    )
    theirs = [TeacherPolicy(teacher).act(np.tile(each, (4000, 1)), seed=0).std(0).mean() for each in ends]
    np.testing.assert_allclose(ours, theirs, rtol=0.15)
    assert theirs[1] > 2 * theirs[0]


def test_a_teacher_wrapped_backwards_is_absurd():
    right = load_teacher(TEACHERS / "pusht")
    parts = {
        name: getattr(right, name) for name in ("encode", "velocity", "scale", "offset", "history", "layout")
    }
    wrong = FlowTeacher(
        right.model,
        projection=right.model.out,
        num_steps=5,
        observation_space=right.observation_space,
        noise_at=1,
        **parts,
    )
    states = np.random.default_rng(0).uniform([99] * 4 + [0], [399] * 4 + [6], (30, 1, 5)).repeat(2, axis=1)
    with pytest.raises(ValueError, match="times wider.*Check noise_at"):
        distill(wrong, states)


def test_a_spread_beyond_the_robots_range_is_absurd():
    teacher = analytic_teacher(scale=2000.0)
    with pytest.raises(ValueError, match="absurd.*whole range there is 200"):
        distill(teacher, contexts(30), env=Drift)
    with pytest.raises(ValueError, match="absurd.*whole range"):
        distill(teacher, Demonstrations(contexts(30), contexts(30)[:, :2], np.arange(1, 31)))


def test_an_absurd_fit_is_refused():
    teacher = load_teacher(TEACHERS / "lift")
    with pytest.raises(ValueError, match="The fit is absurd"):
        distill(
            teacher,
            np.random.default_rng(0).normal(size=(12, *teacher.observation_space.shape)),
            recipe=QUICK,
        )


def test_a_threshold_on_one_of_a_grippers_two_values_is_refused():
    assert Command(0, off=0, on=1).threshold == 0.5 and Command(0, off=0.04, on=0).threshold == 0.02
    layout, states = ActionLayout(4, 2, 3, [Command(1)]), contexts(300)
    demonstrations = Demonstrations(states, 1.0 * (states[:, :2] > 0), np.arange(1, 301))
    teacher = analytic_teacher(layout, decode=lambda x, o: 0.02 * x + (o[:, None, :2] > 0))
    for use in (lambda: train_flow_transformer(demonstrations, layout), lambda: distill(teacher, states)):
        with pytest.raises(ValueError, match=r"use Command\(1, off=0, on=1\)"):
            use()

"""Nothing of the user's model or process is altered, whatever runs beside us."""

import threading
from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks.tasks import TEACHERS
from gar_gym import ActionLayout, FlowTeacher, GARPolicy, TeacherPolicy, distill, evaluate, load_teacher
from gar_gym.analysis import covariance_fit, diagnose, feature_similarity, flow_identities, moment_recovery
from gar_gym.evaluation import CONTROLS, control
from gar_gym.sb3 import PriorPPO
from gar_gym.teachers import Demonstrations, train_flow_transformer
from tests.models import (
    BRIEF,
    GRIPPER_LAYOUT,
    LAYOUT,
    QUICK,
    SPACE,
    Drift,
    GaussianFlow,
    analytic_teacher,
    contexts,
)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, observations):
        return self.embed(observations)

    def embed(self, observations):
        return nn.functional.dropout(self.norm(observations), 0.5, self.training)


REACHED_BY = {
    "itself": lambda encoder: encoder,
    "its method": lambda encoder: encoder.embed,
    "a closure": lambda encoder: lambda observations: encoder.embed(observations),
    "a partial": lambda encoder: partial(
        lambda parts, observations: parts["a"][0].embed(observations), {"a": [encoder]}
    ),
    "a generator": lambda encoder: partial(
        lambda found, observations: next(found)(observations), iter(lambda: encoder, 0)
    ),
}


@pytest.mark.parametrize("way", REACHED_BY)
def test_a_module_outside_the_model_is_frozen_too(way):
    encoder = Encoder()
    before = deepcopy(encoder.state_dict())
    policy = distill(
        analytic_teacher(encode=REACHED_BY[way](encoder)), contexts(40), recipe=BRIEF, progress=False
    )
    alone = [policy.act(each, deterministic=True) for each in contexts(4)]
    np.testing.assert_allclose(policy.act(contexts(4), deterministic=True), alone, atol=1e-5)
    torch.testing.assert_close(encoder.state_dict(), before)
    assert encoder.training and encoder.norm.training
    assert policy.to("meta").teacher.device == encoder.norm.weight.device


def test_a_model_that_updates_itself_is_refused_and_put_back():
    model = GaussianFlow(4, 2)
    model.register_buffer("running_mean", torch.zeros(3))
    with pytest.raises(ValueError, match="changes its own running_mean"):
        distill(
            analytic_teacher(model=model, encode=lambda o: o - model.running_mean.lerp_(o.mean(0), 0.1)),
            contexts(40),
        )
    assert not model.running_mean.any()


@contextmanager
def beside(work):
    """Repeat ``work`` in another thread."""
    stop, errors, rounds = threading.Event(), [], threading.Semaphore(0)

    def repeat():
        try:
            while not stop.is_set():
                work()
                rounds.release()
        except Exception as error:
            errors.append(error)
            rounds.release(10**6)

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield lambda: rounds.acquire(blocking=False)
    finally:
        stop.set()
        thread.join()
    assert not errors


def untidy(observations):
    torch.manual_seed(3)
    return observations + 0 * torch.randn_like(observations)


@pytest.fixture(scope="module")
def works(markov_policy, tmp_path_factory):
    markov_policy.save(folder := tmp_path_factory.mktemp("policy"))
    drawing = TeacherPolicy(analytic_teacher(encode=untidy))
    demonstrations = Demonstrations(contexts(50), contexts(50), np.array([50]))
    return {
        "act": lambda: markov_policy.act(contexts(8)),
        "a teacher that reseeds and draws": lambda: drawing.act(contexts(8)),
        "load": lambda: GARPolicy.load(folder, markov_policy.teacher),
        "load_teacher": lambda: load_teacher(TEACHERS / "pusht"),
        "distill": lambda: distill(markov_policy.teacher, contexts(20), recipe=BRIEF, progress=False),
        "evaluate": lambda: evaluate(markov_policy, Drift, 2, progress=False),
        "train": lambda: train_flow_transformer(
            demonstrations, ActionLayout(2, 3), updates=40, width=4, depth=1, progress=False
        ),
    }


@settings(max_examples=14)
@given(st.data(), st.integers(0, 2**31))
def test_no_thread_moves_anothers_random_stream(works, data, seed):
    name, own = data.draw(st.sampled_from(list(works))), torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)
    with beside(works[name]) as has_finished_once:
        while not has_finished_once():
            assert torch.equal(torch.randn(64), torch.randn(64, generator=own))
    assert torch.equal(torch.get_rng_state(), own.get_state())


def test_a_seed_fixes_a_fit_while_another_thread_draws(works):
    alone = works["distill"]().readouts_digest()
    with beside(lambda: torch.randn(20_000)):
        assert works["distill"]().readouts_digest() == alone


def test_the_users_own_calls_and_another_teacher_may_share_the_model():
    model, encoder, x = GaussianFlow(4, 2), Encoder(), torch.ones(5, 4, 2)
    parts = {"encode": encoder, "velocity": model.velocity, "projection": model.out, "num_steps": 5}
    first, second = (
        FlowTeacher(nn.Sequential(model), observation_space=SPACE, layout=LAYOUT, **parts) for _ in range(2)
    )
    policy = distill(first, contexts(40), recipe=BRIEF, progress=False)
    expected, other = policy.act(contexts(2), seed=0), GARPolicy(second, policy.readouts)
    with (
        beside(lambda: other.act(contexts(3))),
        beside(lambda: model.velocity(x[:, 0, [0, 0, 1]], x, x[:, 0, 0] / 2)),
    ):
        for _ in range(150):
            np.testing.assert_array_equal(policy.act(contexts(2), seed=0), expected)
    assert encoder.training and encoder.norm.num_batches_tracked == 0 and "forward" not in vars(model.out)


@pytest.fixture
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("recipe", "dtype"), [(BRIEF, torch.float32), (BRIEF, torch.float64), (QUICK, torch.float32)]
)
def test_everything_runs_when_float64_is_the_default(recipe, dtype, float64_by_default, tmp_path):
    teacher = analytic_teacher(GRIPPER_LAYOUT, model=GaussianFlow(4, 3).to(dtype), scale=2.0)
    policy, few = (
        distill(teacher, contexts(100), recipe=recipe, progress=False),
        {"contexts": 2, "progress": False},
    )
    policy.save(tmp_path)
    chunks = policy.act(contexts(3), seed=0)
    assert chunks.dtype == np.float32 and policy.log_prob(contexts(3), chunks).isfinite().all()
    assert all(control(name, policy).act(contexts(2)).dtype == np.float32 for name in CONTROLS)
    results = [each(teacher, contexts(9), **few) for each in (diagnose, feature_similarity, flow_identities)]
    results += [each(policy, contexts(9), **few) for each in (covariance_fit, moment_recovery)]
    assert all(each["contexts"] == 2 for each in results)
    for kind in ("ReadoutPolicy", "MlpPolicy"):
        model = PriorPPO(kind, Drift(3), policy, n_steps=4, warm_start=False).learn(1)
        assert model.to_policy().act(contexts(2)).dtype == np.float32
    demonstrations = Demonstrations(contexts(50), contexts(50), np.array([50]))
    train_flow_transformer(
        demonstrations, ActionLayout(2, 3), updates=40, width=4, state_noise=0.1, progress=False
    )
    torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(GARPolicy.load(tmp_path, teacher).act(contexts(3), seed=0), chunks)

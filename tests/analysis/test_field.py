import json

import numpy as np
import pytest
import torch

from gar_gym import ActionLayout
from gar_gym.analysis import feature_similarity, field_covariance, field_mean, field_variance, flow_identities
from tests.models import GaussianFlow, analytic_teacher, contexts


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("t", [0.2, 0.7])
def test_the_identities_are_exact_on_a_gaussian(t, backwards):
    def teacher_of(model, layout):
        flipped = {"noise_at": 1, "velocity": lambda c, x, time: -model.velocity(c, x, 1 - time)}
        return analytic_teacher(layout, model=model, **(flipped if backwards else {}))

    model, context = GaussianFlow(4, 2), contexts(1)
    mean, values = (part.detach()[0] for part in model.target(torch.from_numpy(context)))
    teacher = teacher_of(model, ActionLayout(4, 2))
    torch.testing.assert_close(
        field_mean(teacher, context[0], torch.randn(4, 2)).flatten(), mean, atol=1e-5, rtol=0
    )
    torch.testing.assert_close(
        field_covariance(teacher, context[0], t), model.vectors * values @ model.vectors.T, atol=1e-4, rtol=0
    )
    single = GaussianFlow(1, 3)  # with one step, the covariance is diagonal
    variance = field_variance(teacher_of(single, ActionLayout(1, 3)), context[0], t)
    torch.testing.assert_close(variance, single.target(torch.from_numpy(context))[1], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="0 < t < 1"):
        field_variance(teacher, context[0], 0.0)


def test_with_many_steps_the_sampler_meets_the_field():
    mean, one_query, jacobian = flow_identities(
        analytic_teacher(num_steps=100), contexts(4), samples=2000, progress=False
    )["rows"]
    assert (
        mean["error"][1] < 4 and jacobian["error"][1] < 4 < one_query["error"][1]
    )  # it is correlated in time


def test_feature_change_is_the_plain_formula():
    teacher, observations = analytic_teacher(), contexts(5)
    rows = feature_similarity(teacher, observations, times=[0.3], draws=1, progress=False)["rows"]
    noise = torch.randn(1, 4, 2, generator=torch.Generator().manual_seed(0))[0]
    start, later = (teacher.probe(observations, noise, t)[0].flatten(1).numpy() for t in (0, 0.3))
    cosine = (start * later).sum(1) / np.linalg.norm(start, axis=1) / np.linalg.norm(later, axis=1)
    change = 100 * np.linalg.norm(later - start, axis=1) / np.linalg.norm(start, axis=1)
    assert [row["of"] for row in rows] == ["features", "velocity"]
    assert (rows[0]["cosine"], rows[0]["change"]) == pytest.approx((cosine.mean(), change.mean()), rel=1e-4)
    alone = feature_similarity(teacher, observations[:1], progress=False)
    assert alone["rows"][0]["centred_cosine"] is None and json.dumps(alone, allow_nan=False)

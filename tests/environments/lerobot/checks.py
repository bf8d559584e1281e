"""What every adapter must do."""

from dataclasses import replace

import numpy as np
import torch

from gar_gym import GARPolicy, distill, verify
from gar_gym.teachers.probes import made_up
from tests.models import BRIEF


def observations(teacher, count=3):
    rng, texts = (
        np.random.default_rng(1),
        ["open the drawer", "put the bowl on the plate and open the drawer"],
    )
    return teacher.reader.read([made_up(teacher.reader.space, texts[row % 2], rng) for row in range(count)])[
        0
    ]


def require_faithful(teacher, tolerance=1e-4):
    """It equals the model's own inference, and that is no accident: every input, and the noise, matters."""
    checks = verify(teacher, observations(teacher))
    assert len(checks) == 2 and all(check.passed and check.error < tolerance for check in checks), checks
    batch, noise = (
        observations(teacher, 2),
        torch.randn(2, 7, *teacher.noise_shape, generator=torch.Generator().manual_seed(0)),
    )
    samples = teacher.sample(batch, noise)
    torch.testing.assert_close(teacher.sample(batch, noise, max_rows=3), samples, atol=30 * tolerance, rtol=0)
    for key, part in batch.items():
        assert (teacher.sample({**batch, key: part[::-1].copy()}, noise) - samples).abs().max() > 2e-4, key
    starts = noise.reshape(2, 7, -1, *teacher.x_shape)[:, :, :1]
    features, together = teacher.probe(batch, starts[:, 3, 0])[0], teacher.passes(batch, starts, [0.0])[0]
    assert features.shape[:2] == (2, teacher.layout.execute)
    assert (together[:, 3] - features).norm() < 0.2 * (together[:, 4] - features).norm()


def require_distillable(teacher, reload, folder):
    recipe = replace(BRIEF, components=4, probe_time=0.2, schedule=replace(BRIEF.schedule, max_updates=8))
    policy = distill(teacher, observations(teacher, 12), recipe=recipe, progress=False)
    policy.save(folder)
    batch = observations(teacher, 2)
    chunks = policy.act(batch, seed=0)
    np.testing.assert_array_equal(GARPolicy.load(folder, reload()).act(batch, seed=0), chunks)
    # One row for each observation must give what a row for each component does.
    distribution = policy.distribution(batch)
    drawn = distribution.from_noise(torch.from_numpy(policy.draw_noise(2, 0))).numpy(force=True)
    assert np.isclose(chunks, drawn, atol=1e-3 if teacher.is_precise else 0.1).mean() > 0.95
    assert distribution.log_prob(chunks).isfinite().all()

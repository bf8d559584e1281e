"""The mixture, against quadrature, Monte Carlo and torch's own distributions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal, kl_divergence

from gar_gym import ActionLayout, Command
from gar_gym.distributions import (
    ChunkDistribution,
    Commands,
    Coordinates,
    DiagonalGaussian,
    MixtureDistribution,
    SharedGaussian,
)
from gar_gym.distributions.mixture import chosen, edges_of

GRIPPER = ActionLayout(horizon=2, dim=2, commands=[Command(1, off=-1.0, on=3.0)])
PLAIN = ActionLayout(horizon=2, dim=2)


def mixture(seed, layout=GRIPPER, batch=(), count=3, constant=None):
    generator, coordinates = torch.Generator().manual_seed(seed), Coordinates(layout, constant)
    size, scale = coordinates.size, torch.tensor([[2.0, 1.0], [-0.5, 1.0]]).double()

    def normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    def commands(*leading):
        eta = normal(*leading, 2, len(layout.commands))
        return Commands(eta, eta + 1)

    offset, tril = normal(*batch, 1, 2), torch.eye(size) + 0.7 * normal(size, size).tril(-1)
    wide = DiagonalGaussian(normal(*batch, size), 1 + normal(*batch, size).sigmoid())
    sd = 0.2 + 0.2 * normal(*batch, count, size).sigmoid()
    narrow = SharedGaussian(normal(*batch, count, size), sd, tril / tril.norm(dim=1, keepdim=True))
    return MixtureDistribution(
        ChunkDistribution(wide, commands(*batch), coordinates, scale, offset),
        ChunkDistribution(narrow, commands(*batch, count), coordinates, scale, offset.unsqueeze(-3)),
        normal(count + 1).softmax(0),
    )


def draws(distribution, count):
    shape = count, *distribution.batch_shape, *distribution.noise_shape
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return distribution.from_noise(noise), chosen(noise, edges_of(distribution.weights))


def test_quadrature_gives_unit_mass_and_the_moments_and_the_samples_histogram():
    distribution, line = mixture(0), torch.linspace(-24, 24, 481).double()
    levels, cell = torch.tensor([-1.0, 3.0]).double(), 0.1 * 0.025
    chunks = torch.cartesian_prod(line, levels, line / 4, levels).view(-1, 2, 2)
    mass = distribution.log_prob(chunks).exp() * cell
    mean = (mass[:, None, None] * chunks).sum(0)
    assert mass.sum() == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(distribution.mean, mean, atol=1e-4)
    apart = chunks - mean
    np.testing.assert_allclose(distribution.variance, (mass[:, None, None] * apart**2).sum(0), rtol=1e-3)
    covariance = torch.einsum("n,na,nb->ab", mass, apart[..., 0], apart[..., 0])
    np.testing.assert_allclose(distribution.motion_covariance()[:, 0, :, 0], covariance, rtol=1e-3)
    samples, _ = draws(distribution, 200_000)
    edges = np.arange(-5.05, 6, 1), [-2, 1, 4], np.arange(-5.05, 6, 1) / 4, [-2, 1, 4]
    expected = np.histogramdd(chunks.flatten(1).numpy(), edges, weights=mass.numpy())[0]
    np.testing.assert_allclose(
        np.histogramdd(samples.flatten(1).numpy(), edges)[0] / 2e5, expected, atol=3e-3
    )


@given(st.integers(0, 999), st.sampled_from([(), (1,), (3,), (2, 3)]), st.integers(1, 4))
def test_the_density_is_that_of_torchs_mixture(seed, batch, count):
    ours = mixture(seed, PLAIN, batch, count)
    means = torch.cat([ours.broad.mean.unsqueeze(-3), ours.narrow.mean], -3).flatten(-2)
    covariances = torch.cat(
        [ours.broad.motion_covariance().unsqueeze(-5), ours.narrow.motion_covariance()], -5
    )
    parts = MultivariateNormal(means, covariances.reshape(*batch, count + 1, 4, 4))
    theirs, chunks = MixtureSameFamily(Categorical(ours.weights.expand(*batch, -1)), parts), ours.sample((5,))
    np.testing.assert_allclose(ours.log_prob(chunks), theirs.log_prob(chunks.flatten(-2)), atol=1e-6)
    np.testing.assert_allclose(ours.variance.flatten(-2), theirs.variance, rtol=1e-6)
    wider = ours.expand((2, *batch))
    assert wider.sample().shape == wider.mode.shape == wider.mean.shape == wider.variance.shape
    assert wider.log_prob(chunks[0]).shape == wider.entropy().shape == (2, *batch)


def test_entropy_and_kl_are_the_pairs_and_bound_the_chunks():
    p, q, other_count = mixture(1), mixture(2), mixture(3, count=5)
    chunks, component = draws(p, 400_000)

    def pair(each):
        parts = torch.cat([each.broad.log_prob(chunks)[:, None], each.narrow.log_prob(chunks[:, None])], 1)
        return (parts + each.weights.log()).gather(1, component[:, None]).mean().item()

    assert p.entropy() == pytest.approx(-pair(p), abs=0.01)
    assert kl_divergence(p, q) == pytest.approx(pair(p) - pair(q), rel=0.02)
    assert kl_divergence(p, p) == pytest.approx(0, abs=1e-9)
    given_component = pair(p) - p.weights.log() @ p.weights - q.broad.log_prob(chunks).mean()
    assert kl_divergence(p, q.broad) == pytest.approx(float(given_component), rel=0.02)
    for first, second in ((p, q), (p, other_count), (p, q.broad), (p.broad, q)):
        samples = first.sample((20_000,))
        assert (first.log_prob(samples) - second.log_prob(samples)).mean() < kl_divergence(first, second)


def test_constants_stay_exact_and_gradients_reach_the_drawn_component():
    distribution = mixture(4, PLAIN, (2,), constant=torch.tensor([[True, False], [False, False]]))
    loc = distribution.narrow.gaussian.loc.requires_grad_()
    (samples := distribution.rsample((4000,))).mean(0).sum().backward()
    np.testing.assert_allclose(loc.grad[..., 0], distribution.weights[1:].expand(2, -1), atol=0.03)
    assert (samples[..., 0, 0] == distribution.mean[:, 0, 0]).all()
    assert not distribution.variance[:, 0, 0].any() and not distribution.motion_covariance()[:, 0, 0].any()
    with pytest.raises(ValueError, match="constant"):
        distribution.log_prob(samples + 1)

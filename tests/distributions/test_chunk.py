import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import Distribution, kl_divergence

from gar_gym import ActionLayout, Command
from gar_gym.distributions import ChunkDistribution, Commands, Coordinates, DiagonalGaussian, FullGaussian
from gar_gym.readouts.correlations import ChainGrid

KINDS = ("diagonal", "full", "markov")
LAYOUT = ActionLayout(3, 4, commands=[Command(0, off=1.0, on=-1.0), Command(2, off=0.0, on=0.7)])
CONSTANT = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, 0]], dtype=torch.bool)
SCALE = torch.tensor([1.0, 3.0, 1.0, -0.5]).expand(3, 4)


def build(
    kind, seed=0, batch=(), layout=LAYOUT, constant=CONSTANT, scale=SCALE, eta=None, raw=None, sticky=True
):
    """A float64 distribution, and its covariance in environment units, computed densely."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(*batch, *shape, generator=generator, dtype=torch.float64)

    coordinates = Coordinates(layout, constant, torch.full(layout.shape, 0.25)).double()
    size = coordinates.size
    loc, raw = 0.3 * draw(size), 0.2 * draw(size, size) if raw is None else raw
    spread = raw.diagonal(dim1=-2, dim2=-1).exp()
    if kind == "diagonal":
        gaussian, factor = DiagonalGaussian(loc, spread), spread.diag_embed()
    elif kind == "markov":
        grid = ChainGrid(coordinates.free).double()
        gaussian = grid.gaussian(
            loc, spread, 0.5 * draw(grid.inputs) + 0.3 * raw.sum((-2, -1))[..., None].sin()
        )
        factor = gaussian.factor()
    else:
        factor = raw.tril(-1) + spread.diag_embed()
        gaussian = FullGaussian(loc, factor)
    eta = draw(layout.execute, len(layout.commands)) if eta is None else eta
    offset = torch.arange(layout.dim, dtype=torch.float64)[None]
    factor = coordinates.motion(scale.double())[:, None] * factor
    commands = Commands(eta, eta + eta.square() if kind == "markov" and sticky else None)
    return ChunkDistribution(gaussian, commands, coordinates, scale.double(), offset), factor @ factor.mT


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("constant", [CONSTANT, None], ids=["a constant", "no constants"])
def test_density_and_entropy_match_scipy(kind, constant):
    distribution, covariance = build(kind, constant=constant, sticky=False)
    assert isinstance(distribution, Distribution) and distribution.event_shape == (3, 4)
    free = np.array([[0, 1, 0, constant is None], [0, 1, 0, 1], [0, 1, 0, 1]], dtype=bool)
    mean = (
        np.broadcast_to(np.arange(4), (3, 4))[free] + SCALE.numpy()[free] * distribution.gaussian.loc.numpy()
    )
    normal = stats.multivariate_normal(mean, covariance)
    bernoulli = stats.bernoulli(stats.norm.cdf(distribution.commands.eta))
    chunks = distribution.sample((20,)).numpy()
    on = np.stack([chunks[..., 0] == -1, chunks[..., 2] > 0.6], axis=-1)
    expected = normal.logpdf(chunks[:, free]) + bernoulli.logpmf(on).sum((1, 2))
    np.testing.assert_allclose(distribution.log_prob(chunks), expected, rtol=1e-9)
    np.testing.assert_allclose(
        distribution.entropy(), normal.entropy() + bernoulli.entropy().sum(), rtol=1e-9
    )


@pytest.mark.parametrize("kind", KINDS)
def test_samples_have_the_stated_moments(kind):
    torch.manual_seed(0)
    distribution, covariance = build(kind)
    chunks = distribution.sample((100_000,))
    np.testing.assert_allclose(chunks.mean(0), distribution.mean, atol=0.04)
    np.testing.assert_allclose(chunks.var(0), distribution.variance, rtol=0.05, atol=0.003)
    np.testing.assert_allclose(distribution.coordinates.motion(chunks).T.cov(), covariance, atol=0.15)
    assert (chunks[:, 0, 3] == 3 - 0.5 * 0.25).all()
    assert distribution.log_prob(distribution.mode) >= distribution.log_prob(chunks).max()


@pytest.mark.parametrize(("first", "second"), list(itertools.product(KINDS, repeat=2)))
@pytest.mark.parametrize("constant", [CONSTANT, None], ids=["a constant", "no constants"])
def test_kl_matches_monte_carlo(first, second, constant):
    torch.manual_seed(0)
    other_scale = SCALE * torch.tensor([[1.0, 1.0, 1.0, 1.0], [1.0, -1.3, 1.0, 0.8], [1.0, 1.0, 1.0, 1.0]])
    p, q = (
        build(first, 1, (2,), constant=constant)[0],
        build(second, 2, constant=constant, scale=other_scale)[0],
    )
    chunks = p.sample((100_000,))
    ratio = p.log_prob(chunks) - q.log_prob(chunks)
    assert ((kl_divergence(p, q) - ratio.mean(0)).abs() < 4 * ratio.std(0) / 100_000**0.5).all()


@pytest.mark.parametrize(("first", "second"), list(itertools.product(KINDS, repeat=2)))
def test_gradients_match_finite_differences(first, second):
    chunk = build(first)[0].sample()

    def measures(raw, eta):
        p, q = build(first, raw=raw, eta=eta)[0], build(second, 1, raw=raw.T, eta=-eta)[0]
        return p.log_prob(chunk), p.entropy(), kl_divergence(p, q), p.variance, p.mean

    torch.manual_seed(0)
    inputs = (0.3 * torch.randn(5, 5).double()).requires_grad_(), torch.randn(3, 2).double().requires_grad_()
    assert torch.autograd.gradcheck(measures, inputs, fast_mode=True)


@pytest.mark.parametrize("size", [8.0, 50.0, 1e4, 1e6])
def test_saturated_commands_and_far_tails_are_finite_in_float32(size):
    eta = torch.full((1, 1), size, requires_grad=True)
    coordinates = Coordinates(ActionLayout(1, 2, commands=[Command(1)]))
    gaussian = DiagonalGaussian(torch.zeros(1), torch.full((1,), 1e-3))
    p, q = (
        ChunkDistribution(gaussian, Commands(e), coordinates, torch.ones(1, 2), torch.zeros(1, 2))
        for e in (eta, -eta)
    )
    log_prob = p.log_prob([[1000.0, -1.0]])
    assert log_prob.item() == pytest.approx(
        stats.norm.logpdf(1000, 0, 1e-3) + stats.norm.logcdf(-size), rel=1e-5
    )
    for measure in (log_prob, p.entropy(), kl_divergence(p, q)):
        assert measure.isfinite() and torch.autograd.grad(measure, eta, retain_graph=True)[0].isfinite().all()


def test_values_outside_the_support_are_refused_by_name():
    distribution, _ = build("diagonal")

    def changed(step, index, value):
        chunk = distribution.mode.clone()
        chunk[step, index] = value
        return distribution.log_prob(chunk)

    assert changed(1, 0, 0.9) == changed(1, 0, 1.0) != changed(1, 0, -1.0)
    with pytest.raises(ValueError, match=r"command at index 0 is 0 at step 1, far from both"):
        changed(1, 0, 0.0)
    with pytest.raises(ValueError, match="index 3 constant"):
        changed(0, 3, 2.9)
    with pytest.raises(ValueError, match="NaN"):
        changed(0, 1, torch.nan)
    with pytest.raises(ValueError, match=r"shape \(4, 3\)"):
        distribution.log_prob(distribution.mode.T)
    with pytest.raises(ValueError, match=r"shape \(3, 3, 4\); expected \(2, 3, 4\)"):
        build("full", batch=(2,))[0].log_prob(distribution.sample((3,)))


def test_kl_needs_a_common_support():
    p, _ = build("diagonal")
    with pytest.raises(ValueError, match="same chunk shape, commands and constants"):
        kl_divergence(p, build("diagonal", constant=None)[0])
    assert kl_divergence(p, build("diagonal", scale=2 * SCALE)[0]) == torch.inf


@pytest.mark.parametrize("kind", KINDS)
def test_expand_gives_independent_copies(kind):
    wide = build(kind, batch=(1,))[0].expand((5, 2))
    chunks = wide.sample((7,))
    assert chunks.shape == (7, 5, 2, 3, 4) and len(chunks[..., 1, 1].unique()) == 70
    assert wide.mean.shape == wide.variance.shape == wide.mode.shape == (5, 2, 3, 4)
    assert (
        wide.entropy().shape
        == wide.log_prob(chunks[0, 0, 0]).shape
        == kl_divergence(wide, wide).shape
        == (5, 2)
    )


@given(st.data(), st.sampled_from(KINDS), st.integers(1, 4), st.integers(1, 4), st.integers(0, 99))
def test_any_layout_is_self_consistent(data, kind, execute, dim, seed):
    commands = [Command(index) for index in data.draw(st.sets(st.integers(0, dim - 1)))]
    rng, layout = np.random.default_rng(seed), ActionLayout(execute, dim, commands=commands)
    constant = torch.tensor(rng.random(layout.shape) < 0.25)
    scale = torch.tensor(10 ** rng.uniform(-4, 4, layout.shape))
    distribution, covariance = build(kind, seed, (2,), layout, constant, scale)
    torch.manual_seed(seed)
    surprise = -distribution.log_prob(distribution.sample((4000,)))
    assert ((surprise.mean(0) - distribution.entropy()).abs() <= 5 * surprise.std(0) / 4000**0.5 + 0.01).all()
    np.testing.assert_allclose(kl_divergence(distribution, distribution), 0, atol=1e-9)
    variance = distribution.coordinates.motion(distribution.variance)
    np.testing.assert_allclose(variance, covariance.diagonal(dim1=1, dim2=2), rtol=1e-9)

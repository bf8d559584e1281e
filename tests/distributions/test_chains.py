import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import MultivariateNormal, kl_divergence

from gar_gym.distributions import Commands, DiagonalGaussian
from gar_gym.readouts.correlations import ChainGrid


def chain(free, seed, dtype=torch.float64, strength=0.7):
    torch.manual_seed(seed)
    grid, size = ChainGrid(free).to(dtype), int(free.sum())
    loc, scale, raw = (torch.randn(count, dtype=dtype) for count in (size, size, grid.inputs))
    raw[: 2 * grid.shape.numel()] *= strength  # the correlations in time
    return grid.gaussian(loc, scale.exp(), raw)


def dense(gaussian):
    factor = gaussian.factor().double()
    return MultivariateNormal(gaussian.loc, factor @ factor.T)


@given(st.integers(1, 7), st.integers(1, 4), st.sampled_from([0.7, 1.0]), st.integers(0, 999))
def test_the_chain_equals_its_dense_gaussian(steps, channels, share, seed):
    free = torch.tensor(np.random.default_rng(seed).random((steps, channels)) < share)
    free[0, 0] = True
    p, q = chain(free, seed), chain(free, seed + 1)
    diagonal, point = DiagonalGaussian(q.loc, q.scale), torch.randn(3, len(p.loc)).double()
    torch.testing.assert_close(p.variance(), dense(p).variance)
    torch.testing.assert_close(p.log_prob(point), dense(p).log_prob(point))
    torch.testing.assert_close(p.entropy(), dense(p).entropy())
    for first, second in ((p, q), (p, diagonal), (diagonal, p)):
        torch.testing.assert_close(first.kl(second), kl_divergence(dense(first), dense(second)))


def test_memory_is_partial_correlation():
    raw = torch.tensor([0.8, -0.5] * 6 + [0]).atanh()
    gaussian = ChainGrid(torch.ones(6, 1, dtype=torch.bool)).gaussian(torch.zeros(6), torch.ones(6), raw)
    covariance = dense(gaussian).covariance_matrix
    precision = covariance[2:5, 2:5].inverse()
    assert covariance[3, 4] == pytest.approx(0.8, abs=1e-5)
    assert -precision[0, 2] / (precision[0, 0] * precision[2, 2]).sqrt() == pytest.approx(-0.5, abs=1e-5)
    np.testing.assert_allclose(covariance.inverse().tril(-3), 0, atol=1e-4)


def test_a_stiff_chain_has_no_kl_from_itself_in_float32():
    stiff = chain(torch.ones(50, 32, dtype=torch.bool), 0, torch.float32, strength=10)
    assert abs(stiff.kl(stiff)) < 0.01


def test_work_is_linear_in_the_horizon():
    class Elements(torch.utils._python_dispatch.TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.count += result.numel() if isinstance(result, torch.Tensor) else 0
            return result

    counts = []
    for steps in (20, 200):
        p, q = (chain(torch.ones(steps, 3, dtype=torch.bool), seed) for seed in (0, 1))
        with Elements() as elements:
            p.log_prob(p.color(q.loc)), p.entropy(), p.kl(q)
        counts.append(elements.count)
    assert 9 < counts[1] / counts[0] < 11


@given(st.integers(1, 6), st.integers(0, 999))
def test_command_chains_match_enumeration(steps, seed):
    rng = np.random.default_rng(seed)
    sequences = np.array(list(itertools.product([False, True], repeat=steps)))

    def build():
        eta = rng.normal(size=steps)
        after_on = eta + rng.exponential(size=steps)
        was_on = np.pad(sequences, ((0, 0), (1, 0)))[:, :-1]
        probabilities = stats.bernoulli.pmf(sequences, stats.norm.cdf(np.where(was_on, after_on, eta))).prod(
            1
        )
        return Commands(torch.tensor(eta)[:, None], torch.tensor(after_on)[:, None]), probabilities

    (p, ours), (q, theirs) = build(), build()
    np.testing.assert_allclose(p.log_prob(torch.tensor(sequences)[..., None]).exp(), ours, atol=1e-12)
    np.testing.assert_allclose(p.probs()[:, 0], ours @ sequences)
    np.testing.assert_allclose(
        [p.entropy(), p.kl(q)], [stats.entropy(ours), stats.entropy(ours, theirs)], rtol=1e-6
    )
    assert p.mode()[:, 0].tolist() == sequences[ours.argmax()].tolist()
    drawn = p.from_noise(torch.tensor(rng.normal(size=(20_000, steps, 1))))[..., 0].numpy()
    frequencies = np.bincount(drawn @ 2 ** np.arange(steps)[::-1], minlength=len(ours)) / len(drawn)
    np.testing.assert_allclose(frequencies, ours, atol=0.015)

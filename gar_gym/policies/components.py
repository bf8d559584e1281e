"""Running a mixture's components: one for each row to act, or all of them for the distribution."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gar_gym.distributions import ChunkDistribution, Commands, MixtureDistribution, SharedGaussian
from gar_gym.distributions.mixture import BROAD, NOISELESS
from gar_gym.readouts import Readouts
from gar_gym.readouts.mixture import Mixture
from gar_gym.teachers import Teacher
from gar_gym.teachers.observations import Batch, batch_size, take

_ROWS_IN_MEMORY = 1024


class Passed(NamedTuple):
    """What the teacher gave, from each row's own component. The passes lie side by side."""

    features: Float[Tensor, "*batch execute features"]
    ends: Float[Tensor, "*batch execute ends"]
    component: Int[Tensor, "*batch"]
    scale: Float[Tensor, "execute dim"]
    offset: Float[Tensor, "*#batch #execute dim"]


def run(teacher: Teacher, readouts: Readouts, batch: Batch, component: Int[Tensor, " batch"]) -> Passed:
    scale, offset = teacher.units(batch)
    mixture = _mixture_on(scale.device, readouts)
    starts, times = mixture.starts_of(component := component.to(scale.device)), mixture.times
    if len(times) == 1:  # the same, in fewer operations
        return Passed(*teacher.probe(batch, starts[:, 0], times[0]), component, scale, offset)
    features, ends = teacher.passes(batch, starts[:, None], times)
    return Passed(features[:, 0], ends[:, 0], component, scale, offset)


def narrow(readouts: Readouts, passed: Passed) -> tuple[ChunkDistribution, Float[Tensor, "*batch inputs"]]:
    """Each row's component, and the inputs of their network."""
    end = passed.ends[..., -passed.scale.shape[1] :]
    gaussian, commands, inputs = readouts.narrow(passed.features, end, passed.component)
    return readouts.in_units(gaussian, commands, passed.scale, passed.offset), inputs


def draw(
    readouts: Readouts, passed: Passed, noise: Tensor | None, mean_only: bool, has_broad: bool
) -> Tensor:
    """``has_broad`` says whether a graph must allow for the broad component. Eager code looks."""
    distribution, _ = narrow(readouts, passed)
    if noise is None:
        return distribution.mode
    features, ends, component, scale, offset = passed
    chunks = distribution.from_noise(noise := noise[:, :-1].to(scale.device), mean_only)
    is_broad = component == BROAD
    rows: slice | Tensor = slice(None)
    if not torch.compiler.is_dynamo_compiling():
        has_broad = len(rows := is_broad.nonzero()[:, 0]) > 0
    if has_broad:
        offset = offset.expand(len(chunks), -1, -1)[rows]
        broad = _broad(readouts, features[rows], ends[rows], scale, offset).from_noise(noise[rows], mean_only)
        chunks[rows] = broad.where(is_broad[rows, None, None], chunks[rows])
    return chunks


def distribution(teacher: Teacher, readouts: Readouts, batch: Batch, single: bool) -> MixtureDistribution:
    """Each observation is encoded once, for all of its components."""
    scale, offset = teacher.units(batch)
    mixture, size, parts = _mixture_on(scale.device, readouts), batch_size(batch), []
    every = torch.arange(NOISELESS, len(mixture.weights), device=scale.device)
    starts, step = mixture.starts_of(every), max(max(_ROWS_IN_MEMORY, teacher.default_rows) // len(every), 1)
    for rows in np.split(np.arange(size), range(step, size, step)):
        some, wide = batch if size <= step else take(batch, rows), starts.expand(len(rows), *starts.shape)
        features, ends = teacher.passes(some, wide, mixture.times, max_rows=teacher.default_rows)
        gaussian, commands, _ = readouts.narrow(
            features, ends[..., -scale.shape[1] :], every.expand(len(rows), -1)
        )
        assert isinstance(gaussian, SharedGaussian)
        noiseless = features[:, 0].clone(), ends[:, 0].clone()  # or they would keep all the others
        parts.append((*noiseless, gaussian.loc, gaussian.scale, commands.eta, commands.eta_after_on))
    columns = (*map(torch.cat, zip(*parts, strict=True)), offset)
    features, ends, loc, sd, eta, eta_after_on, offset = (part[0] if single else part for part in columns)
    gaussian, commands = SharedGaussian(loc, sd, mixture.correlation_tril), Commands(eta, eta_after_on)
    return MixtureDistribution(
        _broad(readouts, features, ends, scale, offset),
        readouts.in_units(gaussian, commands, scale, offset.unsqueeze(-3)),
        mixture.weights,
    )


def _broad(
    readouts: Readouts, features: Tensor, ends: Tensor, scale: Tensor, offset: Tensor
) -> ChunkDistribution:
    """From the passes of zero noise, of which it reads the first."""
    gaussian, commands = readouts(
        features[..., : readouts.architecture["features"]], ends[..., : scale.shape[1]]
    )
    return readouts.in_units(gaussian, commands, scale, offset)


def _mixture_on(device: torch.device, readouts: Readouts) -> Mixture:
    """The readouts follow their teacher."""
    mixture = readouts.mixture
    assert mixture is not None
    if mixture.starts.device != device:
        readouts.to(device)
    return mixture

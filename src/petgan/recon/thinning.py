"""Random parts of a scan's counts, and the counts with activity added, as acquisition models on one projector.

Poisson counts that are dealt out at random give independent Poisson counts, so each part is a scan in its own right.
Volumes here are (planes, rows, columns) on the lattice's box, in the scan's units.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from petgan.core.data import ProjectionData
from petgan.core.dead_bins import reciprocal
from petgan.core.geometry import Array
from petgan.core.sinogram import Sinogram
from petgan.operators.base import AcquisitionModel, Subset, unboxed
from petgan.operators.cylindrical import CylindricalProjector
from petgan.operators.listed import Tally
from petgan.operators.support import Lattice
from petgan.recon.stack import StackModel
from petgan.recon.volume import VolumeModel

_LEAST_MEAN = 1e-12


class Counts(Protocol):
    """Whole counts, with the model that a reconstruction of them would use."""

    @property
    def model(self) -> AcquisitionModel: ...

    @property
    def prompts(self) -> float:
        """Those that can come from the lattice."""

    def halves(self, rng: Generator) -> tuple[Counts, Counts]:
        """Each count goes to one of the two, by the toss of a coin."""

    def with_activity(self, volume: Tensor, rng: Generator) -> Counts:
        """With the further true counts that this activity would have given."""

    def deviance(self, volume: Tensor) -> float:
        """The Poisson deviance of the counts from those that this image predicts."""


def in_model(volume: Tensor, model: AcquisitionModel) -> Tensor:
    """A volume as the model's operators take it."""
    return unboxed(volume, model.lattice) / model.unit


def _heads(counts: Array, rng: Generator) -> Array:
    return rng.binomial(np.rint(counts).clip(0).astype(np.int64), 0.5).astype(np.float32)


def _deviance(counts: Tensor, means: Tensor) -> float:
    """Less twice the sum of the means, to which the empty bins add too."""
    return 2 * float((torch.xlogy(counts, counts / means.clamp_min(_LEAST_MEAN)) - counts).sum(dtype=torch.float64))


class StackCounts:
    """`Counts` in a 2D stack, in which one count adds `count_size` to a bin."""

    def __init__(
        self, sinogram: Sinogram, count_size: float, lattice: Lattice, subsets: int, psf_fwhm_mm: float, device: str
    ) -> None:
        self._sinogram, self._size, self._how = sinogram, count_size, (lattice, subsets, psf_fwhm_mm, device)
        self.model = StackModel(sinogram, *self._how)
        self.prompts = float(sinogram.values[..., self.model.system.bins].sum(dtype=np.float64)) / count_size

    def halves(self, rng: Generator) -> tuple[Counts, Counts]:
        whole = self._sinogram
        background = None if whole.background is None else whole.background * np.float32(0.5)
        half = replace(whole.scaled(2, "half"), background=background)
        first = _heads(whole.values / self._size, rng) * np.float32(self._size)
        return self._holding(half, first), self._holding(half, (whole.values - first).clip(0))

    def with_activity(self, volume: Tensor, rng: Generator) -> Counts:
        values, added = self._sinogram.values.copy(), rng.poisson(self._trues(volume).clamp_min(0).cpu().numpy())
        values[..., self.model.system.bins] += added.transpose(2, 0, 1) * self._size
        return self._holding(self._sinogram, values)

    def deviance(self, volume: Tensor) -> float:
        sinogram, live = self._sinogram, self.model.measurement.live
        background = self._lines(0 if sinogram.background is None else sinogram.background).clamp_min(0)
        means = (self._trues(volume) + background / self._size) * live
        counts = self._lines(sinogram.values).clamp_min(0) / self._size * live
        return _deviance(counts, means) + 2 * float(means.sum(dtype=torch.float64))

    def _holding(self, sinogram: Sinogram, values: Array) -> StackCounts:
        return StackCounts(replace(sinogram, values=values), self._size, *self._how)

    def _lines(self, values: Array | float) -> Tensor:
        return self.model.system.lines(np.broadcast_to(values, self._sinogram.geometry.shape))

    def _trues(self, volume: Tensor) -> Tensor:
        model, multiplier = self.model, self._sinogram.multiplier
        image, lines = unboxed(volume, model.lattice), torch.empty_like(model.measurement.data)
        for projector, subset in zip(model.system.subsets, model.subsets, strict=True):
            lines[projector.views] = subset.operator.forward(image)
        return lines * self._lines(1 if multiplier is None else reciprocal(multiplier)) / self._size


@dataclass(frozen=True, eq=False)
class _Inputs:
    """What a `VolumeModel` makes a subset from, but for the counts."""

    projector: CylindricalProjector
    places: list[Tensor]  # of the non-empty bins, in each band
    factors: Tensor
    additive: list[tuple[Tensor, Tensor | None]]


class VolumeCounts(VolumeModel):
    """`Counts` with their segments and TOF bins. A part shares the whole's list of bins, offsets and sensitivity."""

    def __init__(self, data: ProjectionData, lattice: Lattice, subsets: int, psf_fwhm_mm: float, device: str) -> None:
        self._inputs: list[_Inputs] = []
        self._share, self._background_counts = 1.0, 0.0  # the latter of the whole scan
        super().__init__(data, lattice, subsets, psf_fwhm_mm, device)

    @property
    def model(self) -> AcquisitionModel:
        return self

    @property
    def prompts(self) -> float:
        return sum(float(part.counts.sum(dtype=torch.float64)) for part in self._parts)

    def _background(
        self, projector: CylindricalProjector, additive: list[tuple[Tensor, Tensor | None]]
    ) -> Iterator[Tensor]:
        for band in super()._background(projector, additive):
            self._background_counts += float(band.sum())
            yield band

    def _add_subset(
        self,
        projector: CylindricalProjector,
        tallies: list[Tally],
        factors: Tensor,
        additive: list[tuple[Tensor, Tensor | None]],
    ) -> None:
        places = [torch.from_numpy(at).to(self.device) for at, _ in tallies]
        self._inputs.append(_Inputs(projector, places, factors, additive))
        super()._add_subset(projector, tallies, factors, additive)

    def halves(self, rng: Generator) -> tuple[Counts, Counts]:
        first, second = [], []
        for part in self._parts:
            heads = torch.from_numpy(_heads(part.counts.cpu().numpy(), rng)).to(self.device)
            first.append(replace(part, counts=heads, sensitivity=part.sensitivity / 2))
            second.append(replace(first[-1], counts=(part.counts.round() - heads).clamp_min_(0)))
        return self._holding(first, self._share / 2), self._holding(second, self._share / 2)

    def with_activity(self, volume: Tensor, rng: Generator) -> Counts:
        assert self._share == 1, "a part has no factors of its own"
        blurred, more = self._blur.forward(in_model(volume, self)), copy(self)
        more._parts, more._views, more._inputs, more._background_counts = [], [], [], 0.0
        for inputs, part in zip(self._inputs, self._parts, strict=True):
            counts, tallies = part.counts.split([len(at) for at in inputs.places]), list[Tally]()
            bands = zip(inputs.projector.project(blurred), self._by_band(inputs), inputs.places, counts, strict=True)
            for band, factors, places, found in bands:
                added = _drawn(band.mul_(factors).clamp_min_(0).cpu().numpy().ravel(), rng)
                at, held = np.append(places.cpu().numpy(), added), np.append(found.cpu().numpy(), np.ones(len(added)))
                tallies.append((at.astype(np.int32), (held * self._count_size).astype(np.float32)))
            more._add_subset(inputs.projector, tallies, inputs.factors, inputs.additive)
        return more._holding(more._parts, 1.0)

    def deviance(self, volume: Tensor) -> float:
        image, total = in_model(volume, self), 2 * self._share * self._background_counts
        for inputs, part in zip(self._inputs, self._parts, strict=True):
            bands = zip(self._by_band(inputs), inputs.places, strict=True)
            factors = torch.cat([band.reshape(-1).index_select(0, at % band.numel()) for band, at in bands])
            total += _deviance(part.counts, (part.operator.forward(image) + part.offset) * factors * self._share)
            total += 2 * float((image * part.sensitivity).sum(dtype=torch.float64))
        return total

    def _by_band(self, inputs: _Inputs) -> Sequence[Tensor]:
        return inputs.factors.split([band.width for band in self._system.bands], -1)

    def _holding(self, parts: list[Subset], share: float) -> VolumeCounts:
        other = copy(self)
        other._parts, other._share, other.trues = parts, share, self.trues * share / self._share
        vars(other).pop("_sensitivity", None)
        other.subsets = other._enough_counts(other.trues)
        return other


def _drawn(means: Array, rng: Generator) -> np.ndarray:
    """The bin of each of a Poisson number of events. Most bins get none, so this is faster than a draw for each."""
    total = np.cumsum(means, dtype=np.float64)
    return np.searchsorted(total, rng.random(rng.poisson(total[-1])) * total[-1], "right")

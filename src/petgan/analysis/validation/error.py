"""By how much one image's squared error exceeds another's, from counts that neither has seen.

For an image x near m, and the truth t:  |x - t|^2 - |m - t|^2 = |x - m|^2 - 2 (x - m) . (t - m).
The gradient of the held-out likelihood at m is F (t - m) plus noise of zero mean, where F is the Fisher information.
F is close to a filter times a smooth gain, so undoing those gives t - m within the band that the scanner passes. Their
inexactness touches only that residual, and not the image, so it reweights the error a little and favours neither.

Beyond the band the counts say nothing. An image's detail there adds its power to the error, and takes away twice its
product with the truth. That product is c^2 times the power of the detail's signal, where c is that ratio in the band's
last shell, taken to change as much again. Detail that a network makes up has a low c, and so counts against it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import avg_pool3d

from petgan.core.geometry import FWHM_PER_SIGMA, Coordinates
from petgan.operators.base import AcquisitionModel, boxed
from petgan.operators.blur import smooth
from petgan.recon.thinning import in_model

_BAND, _SHELL = 0.05, 0.2  # the power that the scanner passes where the band ends, and where its last shell starts
_HIGHEST_RATIO = 1.4  # c for OSEM's signal, which falls short of the truth. Any other image's is at most 1
_PROBE_MM, _GAIN_MM = 6.0, 24.0  # the random pattern's grain, and the window over which its gain is averaged
_DETAIL_MM, _LEVEL_MM = 3.0, 8.0  # an image's detail lies between these filters
_LEAST_GAIN = 0.05  # of the median
_FLOOR = 0.002  # of the mean, added to an image that predicts counts, so that no line is impossible
_END_MM = 10.0  # few lines cross the first and last planes, so their weight fades over this distance
_MARGIN = 6  # voxels round the volume, so that the filters do not wrap
BLOCK_MM = 20.0


def floored(volume: Tensor) -> Tensor:
    return volume + _FLOOR * volume.mean()


def block_sums(volume: Tensor, voxel_mm: tuple[float, ...]) -> Coordinates:
    """Over cubes of about `BLOCK_MM`, as one vector."""
    sizes = [min(max(round(BLOCK_MM / mm), 1), count) for mm, count in zip(voxel_mm, volume.shape, strict=True)]
    return avg_pool3d(volume[None], sizes, ceil_mode=True, divisor_override=1).flatten().double().cpu().numpy()


@dataclass(frozen=True, eq=False)
class Candidate:
    """An image. That of a linear method has a `twin` from other counts, which tells its signal from its noise."""

    volume: Tensor
    twin: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Anchor:
    """The spectra of an image, and of the truth minus it as the held-out counts see it."""

    image: Tensor
    residual: Tensor
    noise: Tensor  # a volume with noise like the residual's


@dataclass(frozen=True, eq=False)
class Excess:
    value: float
    noise: Coordinates  # a sample of its noise from each block. With random signs, they add up to a sample of the whole


class HeldOutError:
    """For held-out counts as many as `model`'s. `typical` is an unfiltered OSEM image of other counts."""

    def __init__(self, model: AcquisitionModel, typical: Tensor, rng: Generator) -> None:
        lattice, planes = model.lattice, len(typical)
        self.voxel_mm, self._shape = lattice.voxel_mm, [_fast(count + 2 * _MARGIN) for count in typical.shape]
        steps = torch.arange(planes).to(typical)
        inward = (torch.minimum(steps, steps.flip(0)) + 0.5) / min(_END_MM / self.voxel_mm[0], planes / 2)
        fade = torch.sin(inward.clamp_max(1) * math.pi / 2).square()
        self.window = fade[:, None, None] * torch.from_numpy(lattice.mask & lattice.in_field).to(typical)
        mirrored = torch.arange(-_MARGIN, self._shape[0] - _MARGIN, device=typical.device) % (2 * planes)
        self._planes = torch.minimum(mirrored, 2 * planes - 1 - mirrored)
        self._set_responses(model)
        level = smooth(typical, _LEVEL_MM, self.voxel_mm)
        self._scale = self._gain(model, level, rng).rsqrt()
        # Lines that graze the body tell more of its edges than of a random pattern, so real detail sets the level.
        detail = smooth(typical, _DETAIL_MM, self.voxel_mm) - level
        answer, spectrum = self._spectrum(self._undone(_informed(model, detail, level))), self._spectrum(detail)
        passed, wanted = self._dot(spectrum, answer), self._dot(spectrum, spectrum * self._band * self._voxel)
        self._scale *= math.sqrt(wanted / passed) if passed > 0 else 1

    def anchor(self, held_out: AcquisitionModel, volume: Tensor) -> Anchor:
        """It costs one pass over the data."""
        image = in_model(floored(volume), held_out)
        sums = [torch.zeros_like(image), torch.zeros_like(image)]
        for number, subset in enumerate(dict.fromkeys(held_out.subsets)):
            sums[number % 2] += subset.back_projected_ratio(image).sub_(subset.sensitivity)
        even, odd = (self._undone(boxed(gradient, held_out.lattice) / held_out.unit) for gradient in sums)
        spectrum = self._spectrum(floored(volume))
        return Anchor(spectrum, self._spectrum(even + odd) - spectrum * self._band * (1 - self._voxel), even - odd)

    def near(self, candidate: Candidate, anchor: Anchor) -> float:
        """The squared error, less a constant. It needs no pass, and is good for images like the anchor's."""
        return self._error(candidate, anchor)[0]

    def excess(self, held_out: AcquisitionModel, one: Candidate, over: Candidate) -> Excess:
        """The squared error of `one` less that of `over`."""
        anchor = self.anchor(held_out, (one.volume + over.volume) / 2)
        (error, gradient), (other_error, other_gradient) = self._error(one, anchor), self._error(over, anchor)
        planes, rows, columns = one.volume.shape
        slope = torch.fft.irfftn(gradient - other_gradient, self._shape, norm="ortho")[:planes, :rows, :columns]
        return Excess(error - other_error, block_sums(slope * self.window * anchor.noise, self.voxel_mm))

    def power(self, volume: Tensor) -> float:
        """The sum of squares, weighted as the errors are."""
        return float((volume * self.window).square().sum(dtype=torch.float64))

    def _error(self, candidate: Candidate, anchor: Anchor) -> tuple[float, Tensor]:
        """The error, and how fast it falls with the anchor's residual."""
        spectrum = self._spectrum(candidate.volume)
        signal = spectrum if candidate.twin is None else self._spectrum(candidate.twin)
        change, in_shell, beyond = spectrum - anchor.image, spectrum * self._shell, spectrum * (1 - self._band)
        within = self._dot(change, change * self._band - 2 * anchor.residual)
        shown, unseen = max(self._dot(in_shell, signal * self._band), 1e-30), max(self._dot(beyond, signal), 0)
        ratio = max(self._dot(in_shell, anchor.image * self._band + anchor.residual) / shown, 0)
        ratio = min(ratio, 1 if candidate.twin is None else _HIGHEST_RATIO)
        error = within + self._dot(beyond, spectrum) - 2 * ratio**2 * unseen
        return error, 2 * spectrum + in_shell * (4 * ratio * unseen / shown)

    def _spectrum(self, volume: Tensor) -> Tensor:
        return torch.fft.rfftn(volume * self.window, self._shape, norm="ortho")

    def _dot(self, one: Tensor, other: Tensor) -> float:
        """Of two volumes, from their spectra, which hold only one of each pair of mirrored frequencies."""
        sums = (torch.view_as_real(one) * torch.view_as_real(other)).sum((0, 1)).sum(1).double()
        return float(2 * sums.sum() - sums[0] - sums[-1])

    def _filtered(self, volume: Tensor, response: Tensor) -> Tensor:
        planes, rows, columns = volume.shape
        spectrum = torch.fft.rfftn(volume[self._planes], self._shape).mul_(response)
        return torch.fft.irfftn(spectrum, self._shape)[_MARGIN : _MARGIN + planes, :rows, :columns]

    def _undone(self, gradient: Tensor) -> Tensor:
        return self._filtered(gradient * self._scale, self._inverse) * self._scale

    def _set_responses(self, model: AcquisitionModel) -> None:
        lattice, (planes, rows, columns), (plane_mm, pixel_mm, _) = model.lattice, self._shape, self.voxel_mm
        axial = torch.fft.fftfreq(planes, plane_mm)[:, None, None].to(model.device)
        down, across = torch.fft.fftfreq(rows, pixel_mm)[:, None], torch.fft.rfftfreq(columns, pixel_mm)
        radial = torch.hypot(down, across).to(model.device)
        sigma_mm, cells_mm2 = model.psf_fwhm_mm / FWHM_PER_SIGMA, (pixel_mm**2 + lattice.geometry.bin_mm**2) / 12
        passed = torch.exp(-4 * math.pi**2 * ((sigma_mm**2 + cells_mm2) * radial**2 + sigma_mm**2 * axial**2))
        self._band, self._shell = passed**2 / (passed**2 + _BAND**2), _SHELL**2 / (passed**2 + _SHELL**2)
        # The truth is a mean over each pixel, and the projector spreads that over the pixel once more. So the image
        # that fits the counts is sharper than the truth, by this filter.
        self._voxel = (torch.sinc(down * pixel_mm) * torch.sinc(across * pixel_mm)).square().to(model.device)
        # Back projection blurs by 1/r, as far as the timing or the object reaches.
        reach_mm = min(model.timing_fwhm_mm / FWHM_PER_SIGMA, lattice.support.half_width_mm)
        spread = torch.special.i0e(2 * (math.pi * reach_mm * radial) ** 2)
        self._inverse = passed / (passed**2 + _BAND**2) * self._voxel / spread

    def _gain(self, model: AcquisitionModel, level: Tensor, rng: Generator) -> Tensor:
        """What is left of F once the filter is undone, found by sending a random pattern through both."""
        noise = torch.from_numpy(rng.standard_normal(level.shape, np.float32) * model.lattice.mask).to(level)
        probe = smooth(noise, _PROBE_MM, self.voxel_mm) * level.mean()
        found, wanted = (
            smooth(probe * self._filtered(volume, response), _GAIN_MM, self.voxel_mm)
            for volume, response in ((_informed(model, probe, level), self._inverse), (probe, self._band * self._voxel))
        )
        gain = (found / wanted).nan_to_num_(0, 0, 0)
        return gain.clamp_min(_LEAST_GAIN * float(gain[self.window > 0].abs().median()) + 1e-30)


def _informed(model: AcquisitionModel, pattern: Tensor, level: Tensor) -> Tensor:
    """F, at the image `level`, times a pattern."""
    image, change = in_model(floored(level), model), in_model(pattern, model)
    answer = torch.zeros_like(image)
    for subset in dict.fromkeys(model.subsets):
        weights = subset.counts / subset.operator.forward(image).add_(subset.offset).square_()
        answer += subset.operator.adjoint(weights.mul_(subset.operator.forward(change)))
    return boxed(answer, model.lattice) / model.unit


def _fast(count: int) -> int:
    """The next multiple of 8: even, and quick to transform."""
    return count + -count % 8

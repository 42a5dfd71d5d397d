"""The noise in a sinogram, measured from the sinogram itself."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from petgan.core.sinogram import Sinogram, Statistics
from petgan.operators.blur import separable, smoothing_matrices
from petgan.operators.planar import System
from petgan.operators.support import view_ripple

_WINDOW_COUNTS = 400  # weights made from fewer counts follow the noise, and bias the image low
_TINY = 1e-12


@dataclass(frozen=True, eq=False)
class Measurement:
    """Corrected data, divided by `unit`, with smooth estimates of their mean and variance: (views, bins, planes)."""

    data: Tensor
    mean: Tensor
    variance: Tensor
    live: Tensor  # 0 in dead bins, otherwise 1
    shift: Tensor  # `data + shift` is taken to be a scaled Poisson variable
    unit: float
    correlation: tuple[float, float]  # of the noise in neighbouring bins, and in neighbouring planes


def measure(sinogram: Sinogram, system: System) -> Measurement:
    """Data declared to be counts get the Poisson model. Any other data get their local variance.

    Either way the level comes from second differences along the views, so scaling the data changes only `unit`.
    """
    data = system.lines(sinogram.corrected)
    unit = float(data.abs().mean(dtype=torch.float64)) or 1.0
    data /= unit
    multiplier, background = (
        None if term is None else system.lines(np.broadcast_to(term, sinogram.geometry.shape))
        for term in (sinogram.multiplier, sinogram.background)
    )
    live = torch.ones_like(data) if multiplier is None else (multiplier > 0).float()
    rippled = live * (view_ripple(live, 0).abs() < 0.1)  # where all three views are live
    ripple = view_ripple(data, 0).mul_(rippled)
    squares = ripple.square()
    window = _window(data, float(squares.sum() / rippled.sum().clamp_min(1)))

    def local(values: Tensor, present: Tensor) -> Tensor:
        smooth = separable(window, values)
        return smooth if multiplier is None else smooth / separable(window, present).clamp_min(1e-3)

    mean = local(data, live).clamp_min_(0)
    gain = live if multiplier is None else multiplier / multiplier.mean().clamp_min(1e-30)
    if sinogram.statistics == Statistics.POISSON:
        shift = torch.zeros_like(data) if background is None else background.clamp_min(0) / unit
        shift = shift if multiplier is None else shift * multiplier
        variance = gain * (mean + shift)
        variance *= squares.sum() / (variance * rippled).sum().clamp_min(_TINY)
    else:
        variance = local(squares / gain.square().clamp_min(1e-6), rippled) * gain.square()
        variance *= _plane_levels(squares, variance * rippled, data, mean * live)
        shift = variance.sqrt() / 2
    # Empty lines and noise-free data must not get unbounded weights.
    variance += 1e-4 * mean + (0.005 * float(variance.mean()) + 1e-6)
    return Measurement(data, mean, variance, live, shift, unit, _correlation(ripple / variance.sqrt()))


def _window(data: Tensor, variance: float) -> list[Tensor]:
    """A Gaussian over views, bins and planes, widened until it holds enough counts."""
    counts_per_bin = float(data.mean()) ** 2 / (variance + _TINY)
    sigmas = np.array([max(len(data) / 28, 2), 2, 1.5])
    for _ in range(10):
        if np.minimum(2 * math.sqrt(math.pi) * sigmas, data.shape).prod() * counts_per_bin >= _WINDOW_COUNTS:
            break
        sigmas *= 1.25
    return smoothing_matrices(data.shape, sigmas.tolist())


def _plane_levels(squares: Tensor, variance: Tensor, data: Tensor, mean: Tensor) -> Tensor:
    """Each plane's noise relative to the smooth estimate: planes differ in how many ring pairs feed them.

    A plane whose activity is unlike its neighbours' gets 1. Its noise differs for that reason, and quiet, empty
    planes would otherwise outvote a thin source between them.
    """
    found, expected, total, smooth_total = (lines.sum((0, 1)) for lines in (squares, variance, data, mean))
    prior = 20 * squares.square().sum((0, 1)) / found.clamp_min(_TINY) + _TINY  # the worth of 20 typical samples
    unlike = (total - smooth_total).abs() > smooth_total / 2 + 5 * found.sqrt()
    return ((found + prior) / (expected + prior)).masked_fill_(unlike, 1)


def _correlation(ripple: Tensor) -> tuple[float, float]:
    power = ripple.square().mean().clamp_min(_TINY)
    pairs = (ripple[:, 1:] * ripple[:, :-1], ripple[..., 1:] * ripple[..., :-1])
    radial, axial = (float(pair.sum() / max(pair.numel(), 1) / power) for pair in pairs)
    return radial, axial

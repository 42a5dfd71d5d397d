"""Filtered back-projection on the data's own bins."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from petgan.core.geometry import Coordinates
from petgan.operators.planar import System
from petgan.recon.methods import Filter


def filtered_back_projection(lines: Tensor, system: System, window: Filter, cutoff: float) -> Tensor:
    """Unevenly spaced bins need no resampling: the ramp falls as 1 / distance^2, whatever the spacing."""
    geometry = system.lattice.geometry
    s_mm, widths_mm = geometry.s_mm[system.bins], np.maximum(np.diff(geometry.edges_mm)[system.bins], 1e-6)
    lag = np.abs(np.subtract.outer(np.arange(len(s_mm)), np.arange(len(s_mm))))
    spacing_mm = np.abs(np.subtract.outer(s_mm, s_mm)) / np.maximum(lag, 1) + np.diag(widths_mm)
    matrix = _ramp(len(s_mm), window, cutoff)[lag] * np.outer(widths_mm, widths_mm) / np.maximum(spacing_mm, 1e-6) ** 2
    matrix *= np.pi / geometry.views / system.lattice.grid.pixel_mm**2
    return system.adjoint(torch.from_numpy(matrix).to(lines) @ lines)


def _ramp(bins: int, window: Filter, cutoff: float) -> Coordinates:
    """The windowed ramp by lag, for unit spacing. It starts from the exact kernel, which has no offset."""
    lag = np.abs(np.fft.fftfreq(8 * bins, 1 / (8 * bins))).round()
    kernel = np.where(lag == 0, 0.25, -(lag % 2) / (np.pi * np.maximum(lag, 1)) ** 2)
    x = 2 * np.fft.rfftfreq(len(lag)) / cutoff
    gain = {
        Filter.RAMP: np.ones_like(x),
        Filter.SHEPP_LOGAN: np.sinc(x / 2),
        Filter.COSINE: np.cos(np.pi * x / 2),
        Filter.HAMMING: 0.54 + 0.46 * np.cos(np.pi * x),
        Filter.HANN: 0.5 + 0.5 * np.cos(np.pi * x),
    }[window]
    return np.fft.irfft(np.fft.rfft(kernel) * gain * (x <= 1))[:bins]

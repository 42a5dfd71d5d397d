"""Quick linear images of a sinogram, and their projections, for the corrections to work on."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from petgan.core.geometry import STILL, Array, Grid, SinogramGeometry
from petgan.operators.base import boxed, unboxed
from petgan.operators.planar import System
from petgan.operators.support import MARGIN_BINS, Lattice, Support
from petgan.recon.fbp import filtered_back_projection
from petgan.recon.methods import Filter

_BUILT_IN_PARTS = 14


class LinearImager:
    """FBP onto the smallest centred grid that holds a support, and the way back. Any number of planes will do."""

    def __init__(self, geometry: SinogramGeometry, support: Support, pixel_mm: float, device: str = "cpu") -> None:
        half_mm = support.half_width_mm + max(MARGIN_BINS * geometry.bin_mm, 1.5 * pixel_mm)
        self.grid = Grid(2 * math.ceil(half_mm / pixel_mm), pixel_mm)
        lattice = Lattice(self.grid, support, replace(geometry, planes=1))
        self._system = System(lattice, min(_BUILT_IN_PARTS, geometry.views), STILL, device)

    def image(self, corrected: Array) -> Array:
        """Detail that the pixels cannot hold is filtered out."""
        system = self._system
        cutoff = system.lattice.geometry.bin_mm / self.grid.pixel_mm
        window = Filter.RAMP if cutoff > 0.99 else Filter.HANN
        pixels = filtered_back_projection(system.lines(corrected), system, window, min(1.3 * cutoff, 1))
        return system.lattice.on_grid(boxed(pixels, system.lattice).cpu().numpy())

    def project(self, volume: Array) -> Array:
        system, geometry = self._system, self._system.lattice.geometry
        lines = torch.zeros(len(volume), geometry.views, geometry.bins)
        pixels = unboxed(torch.from_numpy(system.lattice.in_box(volume)).to(system.device), system.lattice)
        lines[:, :, system.bins] = system.forward(pixels).permute(2, 0, 1).cpu()
        return lines.numpy()

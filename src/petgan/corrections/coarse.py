"""A scan in cells of about 8 mm: enough for its scatter and its conventions, at a thousandth of the cost."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from petgan.core.data import Product, ProjectionData, direct_sum
from petgan.core.dead_bins import reciprocal
from petgan.core.geometry import Array, Coordinates, Grid, SinogramGeometry, centres_mm
from petgan.core.segments import Reader, ones
from petgan.core.sinogram import Sinogram
from petgan.operators.base import unboxed
from petgan.operators.blur import separable
from petgan.operators.planar import system_for
from petgan.operators.support import Lattice, view_ripple, whole_field
from petgan.recon.methods import Osem
from petgan.recon.run import reconstruct

CELL_MM = 8.0
_MOST_VIEWS = 42
_METHOD = Osem(iterations=3, subsets=7)


def overlaps(cell_edges: Coordinates, edges: Coordinates) -> Tensor:
    """The share of each interval of `edges` that lies in each cell: (cells, intervals)."""
    inside = np.minimum(cell_edges[1:, None], edges[1:]) - np.maximum(cell_edges[:-1, None], edges[:-1])
    return torch.from_numpy((np.maximum(inside, 0) / np.maximum(np.diff(edges), 1e-9)).astype(np.float32))


class Coarse:
    """Sinograms are (planes, views, bins) of `geometry`, and volumes are (planes, y, x) of `grid`."""

    def __init__(self, data: ProjectionData) -> None:
        self.data, fine = data, data.layout.geometry
        planes = min(max(round(fine.planes * fine.plane_mm / CELL_MM), 1), fine.planes)
        views, bin_mm = min(fine.views, _MOST_VIEWS), max(CELL_MM, fine.bin_mm)
        first_view_rad = fine.first_view_rad + (1 / views - 1 / fine.views) * np.pi / 2
        bins = 2 * max(int(fine.field_radius_mm / bin_mm - 0.5), 1) + 1
        self.geometry = SinogramGeometry(
            planes, views, bins, fine.plane_mm * fine.planes / planes, bin_mm, first_view_rad
        )
        self.grid = Grid(bins, bin_mm)
        self.pooling = (
            overlaps(np.linspace(0, 1, planes + 1), np.linspace(0, 1, fine.planes + 1)),
            overlaps(np.linspace(0, 1, views + 1), np.linspace(0, 1, fine.views + 1)),
            overlaps(self.geometry.edges_mm, fine.edges_mm),
        )
        self._lattice = Lattice(self.grid, whole_field(self.geometry), replace(self.geometry, planes=1))

    def pooled(self, values: Array, planes: slice = slice(None)) -> Tensor:
        """The sums in each cell, of an array that broadcasts to some direct planes."""
        whole = (self.pooling[0][:, planes], *self.pooling[1:])
        matrices = [m if n > 1 else m.sum(1, keepdim=True) for m, n in zip(whole, values.shape, strict=True)]
        return separable(matrices, torch.from_numpy(np.require(values, np.float32, ["C", "W"])))

    def by_segment(self, read: Reader) -> Tensor:
        layout = self.data.layout
        return torch.stack([self.pooled(read(segment), layout.positions(segment)) for segment in layout.segments])

    @cached_property
    def prompts(self) -> Tensor:
        return self.pooled(direct_sum(self.data.layout, self.data.prompts))

    @cached_property
    def additive(self) -> Tensor:
        sums = (self.pooled(direct_sum(self.data.layout, term.read)) for term in self.data.additive.values())
        return sum(sums, torch.zeros(self.geometry.shape))

    @cached_property
    def ripple(self) -> Tensor:
        """Its square is the variance of the prompts."""
        return view_ripple((self.prompts - self.additive) / self._evenness) * self._evenness

    @cached_property
    def _evenness(self) -> Tensor:
        return self.factors.sum(0) + 1e-3 * self.factors.mean()

    @cached_property
    def factors(self) -> Tensor:
        """By segment, and without the attenuation if that comes from the map."""
        return self.by_segment(Product(self.data.detection or (ones,)))

    @cached_property
    def mu_per_mm(self) -> Tensor:
        if not (mu_map := self.data.mu_map):
            return torch.zeros(self.geometry.planes, self.grid.matrix, self.grid.matrix)
        cells_mm = centres_mm(self.grid.matrix + 1, self.grid.pixel_mm)
        across = [
            overlaps(cells_mm, centres_mm(count + 1, mu_map.pixel_mm)) * (mu_map.pixel_mm / self.grid.pixel_mm)
            for count in mu_map.mu_per_mm.shape[1:]
        ]
        axial = self.pooling[0] / self.pooling[0].sum(1, keepdim=True)
        return separable([axial, *across], torch.from_numpy(mu_map.mu_per_mm))

    @cached_property
    def efficiency(self) -> Tensor:
        """Trues for a direct line integral of 1. Oblique lines are longer, both through the activity and the body."""
        layout, absorbed = self.data.layout, self.project(self.mu_per_mm)
        stretch = torch.tensor([math.hypot(1, layout.slope(segment)) for segment in layout.segments]).view(-1, 1, 1, 1)
        return (self.factors * stretch * (-stretch * absorbed).exp()).sum(0)

    @property
    def voxel_mm(self) -> tuple[float, float, float]:
        return self.geometry.plane_mm, self.grid.pixel_mm, self.grid.pixel_mm

    def project(self, volume: Tensor) -> Tensor:
        system = system_for(self._lattice, _METHOD.subsets)
        pixels = unboxed(torch.from_numpy(self._lattice.in_box(volume.numpy())), self._lattice)
        return system.forward(pixels).permute(2, 0, 1)

    def stack(self, further: Tensor | float = 0.0) -> Sinogram:
        """The cells as a 2D stack, with `further` counts in its background."""
        multiplier, background = reciprocal(self.efficiency.numpy()), (self.additive + further).numpy()
        return Sinogram(
            self.prompts.numpy(),
            self.geometry,
            multiplier=multiplier,
            background=background,
            statistics=self.data.statistics,
        )

    def image(self, scatter: Tensor | float = 0.0) -> Tensor:
        estimate = reconstruct(self.stack(scatter), self.grid, _METHOD, support=self._lattice.support)
        return torch.from_numpy(estimate.values)

    @cached_property
    def first_image(self) -> Tensor:
        """With any scatter that the data have no term for still in it."""
        return self.image()

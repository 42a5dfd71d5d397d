"""The direct networks (the `paper` preset and its comparisons): reorganised sinogram in, image out, plane by plane."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.nn.functional import grid_sample

from petgan.core.dead_bins import fill_gaps
from petgan.core.errors import PetganError
from petgan.core.geometry import STILL, Array, Coordinates, SinogramGeometry
from petgan.core.reorganisation import SIZE, occupied_mm, reorganise
from petgan.networks.compact import fixed_latent
from petgan.operators.base import unboxed
from petgan.recon.stack import StackModel

if TYPE_CHECKING:
    from petgan.networks.weights import Model

_MARGIN = 1.1  # objects fill most of the field in training, not all of it
_PLANES_AT_ONCE = 4


def network_input(lines: Array, geometry: SinogramGeometry, half_width_mm: float) -> Array:
    """The reorganised sinogram, with each plane scaled by itself so that -1 is no activity and 1 its peak."""
    square = reorganise(lines, geometry, half_width_mm)
    values = np.maximum((square.values + 1) * np.float32((square.high - square.low) / 2) + np.float32(square.low), 0)
    peaks = values.max((1, 2), keepdims=True)
    return 2 * np.divide(values, peaks, np.zeros_like(values), where=peaks > 1e-5 * square.high) - 1


def reconstruct_direct(stack: StackModel, model: Model, modules: int, seed: int) -> torch.Tensor:
    """Each plane is scaled so that its projection has the same total as the data."""
    sinogram, lattice, grid = stack.sinogram, stack.lattice, stack.lattice.grid
    if sinogram.poses != STILL:
        raise PetganError(
            f"{model.name}: {model.preset} weights cannot model motion. Use compact weights, or osem-psf."
        )
    geometry, lines = sinogram.geometry, fill_gaps(sinogram)
    half_width_mm = _MARGIN * occupied_mm(lines, geometry)
    inputs = torch.from_numpy(network_input(lines, geometry, half_width_mm))[:, None, None]
    style = fixed_latent(model.config.latent, seed).to(stack.device) if modules == 2 else None
    points = _sample_points(lattice.xy_mm, grid.pixel_mm, geometry.first_view_rad, half_width_mm)
    boxed = np.zeros((geometry.planes, *lattice.mask.shape), np.float32)
    for first in range(0, geometry.planes, _PLANES_AT_ONCE):
        planes = slice(first, first + _PLANES_AT_ONCE)
        image = model.generator(inputs[planes].to(stack.device), torch.empty(0), style)[1].cpu()
        activity = (image + 1).clamp_min(0).view(1, -1, SIZE, SIZE)
        boxed[planes, lattice.mask] = grid_sample(activity, points, align_corners=False)[0].mean(-1).numpy()
    # Every view of a plane adds up to the integral of its image.
    widths_mm = np.diff(geometry.edges_mm) * (np.abs(geometry.s_mm) <= half_width_mm)
    wanted = np.maximum(lines.mean(1, dtype=np.float64) @ widths_mm, 0)
    found = boxed.sum((1, 2), dtype=np.float64) * grid.pixel_mm**2
    if wanted[found == 0].sum() > 0.01 * wanted.sum():
        raise PetganError(f"{model.name}: these weights leave planes empty that hold activity. Train them for longer.")
    boxed *= np.divide(wanted, found, np.zeros_like(found), where=found > 0)[:, None, None]
    return unboxed(torch.from_numpy(boxed).to(stack.device), lattice) / stack.unit


def _sample_points(xy_mm: Coordinates, pixel_mm: float, first_view_rad: float, half_width_mm: float) -> torch.Tensor:
    """Points spread over each pixel, in the network's frame: from -1 to 1, with the first view along +x."""
    count = int(np.clip(np.ceil(pixel_mm * SIZE / (2 * half_width_mm)), 1, 6))
    steps_mm = ((np.arange(count) + 0.5) / count - 0.5) * pixel_mm
    points_mm = xy_mm[:, None] + np.stack(np.meshgrid(steps_mm, steps_mm), -1).reshape(-1, 2)
    cos, sin = np.cos(first_view_rad), np.sin(first_view_rad)
    return torch.from_numpy(points_mm @ np.array([[cos, -sin], [sin, cos]]) / half_width_mm).float()[None]

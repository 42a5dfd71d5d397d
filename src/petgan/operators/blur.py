"""Gaussian smoothing as small dense matrices, one per axis, which is faster than convolution at these sizes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from petgan.core.geometry import FWHM_PER_SIGMA, Array, Coordinates


def gaussian_matrix(edges: Coordinates, sigma: float) -> Tensor:
    """Smooths values on the cells between `edges`, mirrored at both ends. Each row sums to 1."""
    centres, widths = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
    if sigma < 1e-3 * widths.max():
        return torch.eye(len(centres))
    sources = (centres, 2 * edges[0] - centres, 2 * edges[-1] - centres)
    distances = np.abs(centres[:, None] - np.stack(sources)[:, None]) / sigma
    kernel = (np.exp(-0.5 * np.minimum(distances, 5) ** 2) * (distances < 5)).sum(0) * np.maximum(widths, 1e-9)
    return torch.from_numpy((kernel / kernel.sum(1, keepdims=True)).astype(np.float32))


def along(matrix: Tensor, volume: Tensor, axis: int) -> Tensor:
    """Apply `matrix` to one axis of a volume."""
    shape = volume.shape
    if axis == volume.ndim - 1:
        return volume @ matrix.T
    result = matrix @ volume.reshape(shape[:axis].numel(), shape[axis], -1)
    return result.view(*shape[:axis], len(matrix), *shape[axis + 1 :])


def separable(matrices: Sequence[Tensor], volume: Tensor) -> Tensor:
    """Apply one matrix to each axis."""
    for axis, matrix in enumerate(matrices):
        volume = along(matrix.to(volume.device), volume, axis)
    return volume


def smoothing_matrices(shape: Sequence[int], sigmas: Sequence[float]) -> list[Tensor]:
    """For `separable`, with `sigmas` in cells."""
    return [_even_gaussian(n, sigma) for n, sigma in zip(shape, sigmas, strict=True)]


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # a cached tensor may later meet autograd
def _even_gaussian(cells: int, sigma: float) -> Tensor:
    return gaussian_matrix(np.arange(cells + 1.0), sigma)


def smooth(volume: Tensor, fwhm_mm: float, voxel_mm: Sequence[float]) -> Tensor:
    """An isotropic Gaussian blur that keeps the total, along as many of the last axes as `voxel_mm` has sizes."""
    for axis, size_mm in enumerate(voxel_mm, volume.ndim - len(voxel_mm)):
        matrix = _even_gaussian(volume.shape[axis], fwhm_mm / FWHM_PER_SIGMA / size_mm)
        volume = along(matrix.to(volume.device), volume, axis)
    return volume


def blur(volume: Array, fwhm_mm: float, voxel_mm: Sequence[float]) -> Array:
    """`smooth`, for an array."""
    if fwhm_mm <= 0:
        return volume
    return smooth(torch.from_numpy(np.array(volume, np.float32, order="C")), fwhm_mm, voxel_mm).numpy()

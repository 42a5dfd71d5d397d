"""Smooth random fields and random rotations, from which phantoms are made."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from petgan.core.geometry import Coordinates
from petgan.operators.blur import separable
from petgan.operators.rigid import rotation

Axes = Sequence[Coordinates]  # voxel centres along z, y and x, in mm


def random_field(axes: Axes, scale_mm: float, rng: np.random.Generator) -> Tensor:
    """A Gaussian field of unit variance, whose features are about `2 * scale_mm` wide."""
    bases = []
    for axis in axes:
        knots = np.arange(axis.min() - (1 + rng.random()) * scale_mm, axis.max() + 2 * scale_mm, scale_mm)
        distance = np.abs(axis[:, None] - knots) / (0.7 * scale_mm)
        basis = np.exp(-0.5 * np.minimum(distance, 5) ** 2) * (distance < 5)
        bases.append(torch.from_numpy(basis / np.linalg.norm(basis, axis=1, keepdims=True)).float())
    return separable(bases, torch.from_numpy(rng.standard_normal([b.shape[1] for b in bases], np.float32)))


def random_turn(rng: np.random.Generator, degrees: float) -> Coordinates:
    """A rotation matrix about a random axis, by a normally distributed angle."""
    return rotation(rng.standard_normal(3), np.radians(degrees) * rng.standard_normal())


def open_grid(axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """z, y and x, shaped to broadcast against each other."""
    z, y, x = (torch.from_numpy(np.array(axis, np.float32)) for axis in axes)
    return z[:, None, None], y[:, None], x

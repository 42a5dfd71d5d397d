"""A user's own pictures and volumes as training objects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import grid_sample

from petgan.core.geometry import Array
from petgan.core.image import Image
from petgan.simulation.fields import Axes, open_grid, random_field, random_turn
from petgan.training.phantoms import Phantom


@dataclass(frozen=True)
class UserImages:
    """A generator like those of `phantoms`. Each reader gives a (y, x) picture or a volume, with something in it."""

    readers: Sequence[Callable[[], Array | Image]]

    def __call__(self, axes: Axes, rng: Generator) -> Phantom:
        image = self.readers[int(rng.integers(len(self.readers)))]()
        _, y, x = open_grid(axes)
        body = (y / y.max()).square() + (x / x.max()).square() < 0.95
        drawn = _from_volume(image, axes, rng) if isinstance(image, Image) else _from_picture(image, axes, rng)
        activity = (drawn.clamp_min(0) * body).numpy()
        if activity.any():
            activity /= np.percentile(activity[activity > 0.1 * activity.mean()], 90)
        return Phantom(np.minimum(activity, 50), (activity > 0.02).astype(np.float32))


def _from_picture(picture: Array, axes: Axes, rng: Generator) -> Tensor:
    """Flipped, turned and cropped to the field. It drifts and warps from plane to plane, to stand for a volume."""
    z, y, x = open_grid(axes)
    angle, half_mm = rng.uniform(0, 2 * np.pi), float(max(y.max(), x.max())) * rng.uniform(1, 1.3)
    x, y = (a + rng.normal(0, 0.3) * z + 2 * random_field(axes, 20, rng) for a in (x * int(rng.choice((-1, 1))), y))
    points = torch.stack([np.cos(angle) * x - np.sin(angle) * y, np.sin(angle) * x + np.cos(angle) * y], -1)
    points *= min(picture.shape) / half_mm / torch.tensor(picture.shape[::-1])
    values = torch.from_numpy(picture)[None, None]
    return grid_sample(values, points.flatten(0, 1)[None], "bilinear", "reflection", False).view(x.shape)


def _from_volume(image: Image, axes: Axes, rng: Generator) -> Tensor:
    """At about its true size, flipped and turned, around an active place in a random plane."""
    active = np.maximum(image.values[:, ::2, ::2], 0).astype(np.float64)
    active = active if active.any() else np.ones_like(active)
    plane = rng.choice(len(active), p=active.sum((1, 2)) / active.sum())
    row, column = (2 * np.average(np.arange(len(p)), weights=p) for p in (active[plane].sum(1), active[plane].sum(0)))
    turn = random_turn(rng, 15) * rng.uniform(0.9, 1.1) * (rng.choice((-1, 1)), 1, 1)
    points_mm = torch.stack(torch.broadcast_tensors(*open_grid(axes)[::-1]), -1) @ torch.from_numpy(turn.T).float()
    index = points_mm / torch.tensor(image.voxel_mm[::-1]) + torch.tensor([column, row, plane]).float()
    points = (2 * index + 1) / torch.tensor(image.values.shape[::-1]) - 1
    points[..., 2].clamp_(1 / len(active) - 1, 1 - 1 / len(active))  # a thin slab continues past its ends
    return grid_sample(torch.from_numpy(image.values)[None, None], points[None], align_corners=False)[0, 0]

"""Cold regions cut out of an activity image: round cavities and a wedge."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from petgan.core.geometry import Coordinates
from petgan.core.image import Image
from petgan.operators.blur import blur
from petgan.simulation.brain import Ball, ball_depth, scatter_balls
from petgan.simulation.subjects import coverage


@dataclass(frozen=True)
class Wedge:
    """A sector of every transaxial slice."""

    apex_lp_mm: tuple[float, float]
    direction_deg: float  # of its middle, from left toward posterior
    opening_deg: float


def _active_points(image: Image, depth_mm: float, half_length_mm: float) -> Coordinates:
    """Scanned points, in LPS, that have plenty of activity for `depth_mm` around them."""
    steps = [max(int(3 / size), 1) for size in image.voxel_mm]
    coarse = image.values[:: steps[0], :: steps[1], :: steps[2]]
    smooth = blur(coarse, 2 * depth_mm, np.multiply(steps, image.voxel_mm).tolist())
    indices = np.argwhere(smooth > 0.6 * np.percentile(smooth[smooth > 0.5 * smooth.mean()], 75)) * steps
    points = indices[:, ::-1] @ image.affine_lps[:3, :3].T + image.affine_lps[:3, 3]
    return points[np.abs(points[:, 2]) <= max(half_length_mm, np.abs(points[:, 2]).min())]


def cut_cavities(
    image: Image, count: int, diameter_mm: float, half_length_mm: float, rng: np.random.Generator
) -> tuple[Image, tuple[Ball, ...]]:
    """Empty balls in the active tissue. They are centred as near the middle plane as there is room for."""
    points = rng.permutation(_active_points(image, diameter_mm, half_length_mm))
    points = points[np.argsort(np.abs(points[:, 2]).round(), kind="stable")]
    balls = scatter_balls(points, np.full(count, diameter_mm), "cavities")
    values = image.values.copy()
    for ball in balls:
        box, depth_mm = ball_depth(ball, values.shape, image.affine_lps)
        values[box] *= 1 - coverage(depth_mm, min(image.voxel_mm))
    return replace(image, values=values), balls


def cut_wedge(image: Image, opening_deg: float, half_length_mm: float, rng: np.random.Generator) -> tuple[Image, Wedge]:
    """Empty a sector that opens from the middle of the activity, in a random direction."""
    apex_x, apex_y, _ = _active_points(image, 10, half_length_mm).mean(0).round(2).tolist()
    wedge = Wedge((apex_x, apex_y), round(rng.uniform(0, 360), 1), opening_deg)
    indices = np.ix_(*(np.arange(count, dtype=np.float32) for count in image.values.shape))[::-1]
    depths = []
    for side in (-1, 1):
        angle = np.radians(wedge.direction_deg + side * (opening_deg / 2 - 90))
        normal = np.array([np.cos(angle), np.sin(angle)])
        *slopes, offset = (normal @ image.affine_lps[:2] - (0, 0, 0, normal @ wedge.apex_lp_mm)).tolist()
        depths.append(sum(slope * index for slope, index in zip(slopes, indices, strict=True)) + offset)
    return replace(image, values=image.values * (1 - coverage(np.minimum(*depths), min(image.voxel_mm)))), wedge

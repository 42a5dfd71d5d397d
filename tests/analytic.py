"""Exact line integrals of ellipses: a truth that owes nothing to the projector."""

import numpy as np

from petgan.core.geometry import centres_mm


def ellipse_sinogram(geometry, centre_xy, radii_xy, value=1.0, rays=5):
    """One plane (views, bins), averaged over each bin."""
    edges = geometry.edges_mm
    s = edges[:-1, None] + np.diff(edges)[:, None] * (np.arange(rays) + 0.5) / rays
    cos, sin = (f(geometry.angles_rad)[:, None, None] for f in (np.cos, np.sin))
    a, b = radii_xy
    width2 = (a * cos) ** 2 + (b * sin) ** 2
    offset = s - centre_xy[0] * cos - centre_xy[1] * sin
    return (2 * value * a * b * np.sqrt(np.maximum(width2 - offset**2, 0)) / width2).mean(-1).astype(np.float32)


def stack(geometry, *ellipses):
    plane = sum(ellipse_sinogram(geometry, *ellipse) for ellipse in ellipses)
    return np.repeat(plane[None], geometry.planes, 0)


def disc(matrix, pixel_mm, centre_xy, radius_mm):
    axis = centres_mm(matrix, pixel_mm)
    return np.hypot(axis - centre_xy[0], axis[:, None] - centre_xy[1]) <= radius_mm

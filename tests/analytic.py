"""Exact line integrals of ellipses: a truth that owes nothing to the projector."""

import numpy as np
from scipy.ndimage import gaussian_filter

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


def blurred(lines, geometry, fwhm_mm):
    """A scanner's resolution, along the bins and planes of arc-corrected data."""
    sigma_mm = fwhm_mm / 2.3548
    return gaussian_filter(lines, (sigma_mm / geometry.plane_mm, 0, sigma_mm / geometry.bin_mm))


def cylinders(geometry, *shapes):
    """Each shape is (centre_xy, radius_mm, value), with a slice of planes if it does not span them all."""
    lines = np.zeros(geometry.shape, np.float32)
    for centre_xy, radius_mm, value, *planes in shapes:
        lines[planes[0] if planes else slice(None)] += ellipse_sinogram(geometry, centre_xy, (radius_mm,) * 2, value)
    return lines


def with_noise(lines, trues_per_plane, seed=0):
    scale = trues_per_plane * len(lines) / lines.sum()
    return np.float32(np.random.default_rng(seed).poisson(lines * scale) / scale)


def assert_adjoint(operator, image, seed=0):
    """For any `Operator`, given a tensor of its input's shape. Sparse values keep errors from averaging out."""
    rng = np.random.default_rng(seed)
    image = image.new_tensor(rng.random(image.shape) ** 8)
    forward = operator.forward(image)
    data = forward.new_tensor(rng.random(forward.shape) ** 8)
    there, back = (forward.double() * data).sum(), (image.double() * operator.adjoint(data)).sum()
    assert float(there) > 0
    assert abs(float(there / back) - 1) < 1e-5

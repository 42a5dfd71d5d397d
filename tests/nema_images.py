"""Images of the NEMA phantom from its published dimensions, sharing no code with petgan's own model."""

import numpy as np
from scipy import ndimage, special
from scipy.spatial.transform import Rotation

from petgan.core.image import Image

DIAMETERS = (10, 13, 17, 22, 28, 37)


def blurred_ball(distance, radius, sigma):
    """The exact value of a uniform ball under a 3D Gaussian."""
    r = np.maximum(distance, 1e-3)
    near, far = (radius - r) / sigma, (radius + r) / sigma
    tails = (np.exp(-(near**2) / 2) - np.exp(-(far**2) / 2)) * sigma / (r * np.sqrt(2 * np.pi))
    return special.ndtr(near) + special.ndtr(far) - 1 - tails


def phantom(
    voxel=(3.0, 3.0, 3.0),
    extent=(210, 340, 340),
    *,
    ratio=4,
    cold=(),
    fwhm=6.0,
    wall=1.0,
    turn=0,
    tilt=(0, 0),
    ring=60,
    mirror=False,
    shift=(0, 0, 0),
    noise=0.0,
    seed=0,
    diameters=DIAMETERS,
    lung=True,
    ellipse=False,
):
    """The image, with a background of 1, and the true LPS centres. `voxel` and `extent` are (z, y, x)."""
    axes = [
        (np.arange(round(mm / step)) - round(mm / step) // 2) * step for mm, step in zip(extent, voxel, strict=True)
    ]
    rotation = Rotation.from_euler("zxy", [turn, *tilt], degrees=True).as_matrix() @ np.diag(
        [-1 if mirror else 1, -1, 1]
    )
    z, y, x = np.ix_(*[(axis - offset).astype(np.float32) for axis, offset in zip(axes, shift[::-1], strict=True)])
    u, v, w = (
        sum(float(c) * a for c, a in zip(rotation[:, n], (x, y, z), strict=True) if abs(c) > 1e-9) for n in range(3)
    )
    sigma, up = fwhm / 2.3548, v + 35
    depth = np.where(up >= 0, 147 - np.hypot(u, up), 77 - np.hypot(np.maximum(np.abs(u) - 70, 0), up))
    if ellipse:
        depth = 130 * (1 - np.hypot(u / 150, v / 115))
    section = special.ndtr(depth / sigma) - lung * special.ndtr((25 - np.hypot(u, v)) / sigma)
    values = (section * special.ndtr((90 - np.abs(w - 20)) / sigma)).astype(np.float32)
    angles = np.radians(ring + 60 * np.arange(6))
    centres = 57.2 * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles]) @ rotation.T + shift
    for diameter, centre in zip(diameters, centres, strict=False):
        box = [
            np.flatnonzero(np.abs(a - c) < diameter / 2 + 5 * sigma) for a, c in zip(axes, centre[::-1], strict=True)
        ]
        distance = np.sqrt(
            sum(d**2 for d in np.ix_(*[a[b] - c for a, b, c in zip(axes, box, centre[::-1], strict=True)]))
        )
        inner = (diameter not in cold) * ratio * blurred_ball(distance, diameter / 2, sigma)
        values[np.ix_(*box)] += inner - blurred_ball(distance, diameter / 2 + wall, sigma)
    if noise:  # everywhere and of both signs, as from FBP
        field = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(values.shape, np.float32), 0.6)
        values += noise * field / field.std()
    affine = np.diag([*voxel[::-1], 1.0])
    affine[:3, 3] = [axis[0] for axis in axes[::-1]]
    return Image(values, affine), centres

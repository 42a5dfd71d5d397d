"""The NEMA NU 2 (IEC 61675-1) body phantom, in millimetres.

Its own frame has the origin on the lung insert's axis, in the plane of the sphere centres. `u` runs to the right of the
displayed slice, `v` toward the dome, and angles turn from +u toward +v. Lying as usual, `u = x` and `v = -y` in LPS.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from petgan.core.geometry import Coordinates

SPHERE_DIAMETERS_MM = (10.0, 13.0, 17.0, 22.0, 28.0, 37.0)  # inner
SPHERE_WALL_MM = 1.0
RING_RADIUS_MM = 57.2
SPHERE_PLANE_TO_LID_MM = 70.0

LUNG_DIAMETER_MM = 50.0  # outer
LUNG_WALL_MM = 4.0

# The inside of the body: a half circle over two quarter circles and a flat base, all centred at v = -35.
DOME_RADIUS_MM = 147.0
CORNER_RADIUS_MM = 77.0
DOME_CENTRE_V_MM = -35.0
BODY_WALL_MM = 3.0
BODY_LENGTH_MM = 180.0  # inner; the least that the standard allows

WATER_MU_PER_CM = 0.096
PLASTIC_MU_PER_CM = 0.110
LUNG_MU_PER_CM = 0.029


def depth_mm(u_mm: ArrayLike, v_mm: ArrayLike) -> Coordinates:
    """Distance to the body's inner wall: positive inside, negative outside. The arguments broadcast."""
    u, above = np.abs(u_mm), np.subtract(v_mm, DOME_CENTRE_V_MM)
    past_base = np.maximum(u - (DOME_RADIUS_MM - CORNER_RADIUS_MM), 0)
    return np.where(above >= 0, DOME_RADIUS_MM - np.hypot(u, above), CORNER_RADIUS_MM - np.hypot(past_base, above))


def sphere_centres_mm(first_deg: float = 60.0, mirrored: bool = False) -> Coordinates:
    """(u, v) of the six spheres from small to large. The smallest is at `first_deg`; `mirrored` runs clockwise."""
    angles = np.radians(first_deg + (-60.0 if mirrored else 60.0) * np.arange(len(SPHERE_DIAMETERS_MM)))
    return RING_RADIUS_MM * np.column_stack([np.cos(angles), np.sin(angles)])

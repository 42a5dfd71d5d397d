"""A peer: the Joseph projectors of parallelproj's C library (conda-forge's libparallelproj 1.x), through ctypes."""

import ctypes
from pathlib import Path

import numpy as np


def find(folder):
    return next(Path(folder or "/usr").glob("lib/libparallelproj_c.*"), None)


def end_points(layout, difference, middle, view, radial):
    """The (x, y, z) of both ends of each line, the second being the one toward which TOF positions count."""
    geometry = layout.geometry
    odd = (radial - geometry.bins // 2) % 2 * geometry.interleaved
    phi = geometry.angles_rad[view] - odd * np.pi / (2 * geometry.views * geometry.mashing)
    s, z = geometry.s_mm[radial], (middle - (geometry.planes - 1) / 2) * geometry.plane_mm
    ends = []
    for side in (-1, 1):
        a = side * np.sqrt(layout.radius_mm**2 - s**2)
        xyz = (
            s * np.cos(phi) + a * np.sin(phi),
            s * np.sin(phi) - a * np.cos(phi),
            z - side * difference * geometry.plane_mm,
        )
        ends.append(np.stack(np.broadcast_arrays(*xyz), -1).reshape(-1, 3).astype("f4"))
    return ends


class ListMode:
    """TOF list-mode projections of a centred (x, y, z) image."""

    def __init__(self, library, layout, voxel_mm, ends, stored_tof_bins):
        self._library, self._voxel_mm, self._ends, tof = (
            ctypes.CDLL(str(library)),
            np.float32(voxel_mm),
            ends,
            layout.tof,
        )
        middle_mm = np.mean(tof.centres_mm)
        self._bins = np.rint((np.array(tof.centres_mm) - middle_mm) / tof.bin_mm).astype("i2")[stored_tof_bins]
        self._timing = tof.bin_mm, np.float32([tof.fwhm_mm / 2.35482]), np.float32([middle_mm])

    def _call(self, name, image, values):
        def at(array):
            return array.ctypes.data_as(ctypes.c_void_p)

        shape, (bin_mm, sigma_mm, offset_mm) = np.int32(image.shape), self._timing
        origin_mm = np.float32((1 - shape) / 2 * self._voxel_mm)
        arrays = *self._ends, image, origin_mm, self._voxel_mm, values
        timing = ctypes.c_float(bin_mm), at(sigma_mm), at(offset_mm), ctypes.c_float(3), at(self._bins)
        function, shared = getattr(self._library, f"joseph3d_{name}_tof_lm"), [ctypes.c_ubyte(0)] * 2
        function(*map(at, arrays), ctypes.c_longlong(len(values)), at(shape), *timing, *shared)

    def forward(self, image):
        values = np.zeros(len(self._bins), "f4")
        self._call("fwd", image, values)
        return values

    def back(self, values, shape):
        image = np.zeros(shape, "f4")
        self._call("back", image, values)
        return image

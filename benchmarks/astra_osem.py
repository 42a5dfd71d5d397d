"""A peer: ASTRA's Joseph matrix in a SciPy OSEM loop over all planes at once, 14 subsets x 4 iterations.

    python astra_osem.py DATA.s PLANES PIXEL_MM PSF_FWHM_MM THREADS OUT.v

It needs astra-toolbox, NumPy and SciPy, and no part of petgan. The matrix is float32 and is transposed once, and the
sensitivity is worked out for one plane only. With THREADS above 1, the products are split among threads.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import astra
import numpy as np

VIEWS, BINS, BIN_MM, PLANE_MM, MATRIX, SUBSETS, ITERATIONS = 140, 360, 2.05, 2.025, 256, 14, 4
planes, pixel_mm, fwhm_mm, threads = int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]), int(sys.argv[5])
pool = ThreadPoolExecutor(threads)


def subset_matrices(first):
    angles = np.arange(first, VIEWS, SUBSETS) * np.pi / VIEWS
    rays = astra.create_proj_geom("parallel", BIN_MM / pixel_mm, BINS + 1, -angles)  # odd, so that one lies on the axis
    projector = astra.create_projector("linear", rays, astra.create_vol_geom(MATRIX, MATRIX))
    matrix = astra.matrix.get(astra.projector.matrix(projector)).astype(np.float32) * np.float32(pixel_mm)
    matrix = matrix[np.arange(matrix.shape[0]) % (BINS + 1) < BINS]
    return split(matrix), split(matrix.T.tocsr())


def split(matrix):
    edges = np.linspace(0, matrix.shape[0], threads + 1).astype(int)
    return [matrix[edges[n] : edges[n + 1]] for n in range(threads)] if threads > 1 else [matrix]


def product(parts, dense):
    return np.concatenate(list(pool.map(lambda part: part @ dense, parts))) if threads > 1 else parts[0] @ dense


def gaussian(count, step_mm):
    kernel = np.exp(-4 * np.log(2) * (np.subtract.outer(range(count), range(count)) * step_mm / fwhm_mm) ** 2)
    return (kernel / kernel[count // 2].sum() * (kernel > 1e-4)).astype(np.float32)


radial, axial = (gaussian(BINS, BIN_MM), gaussian(planes, PLANE_MM)) if fwhm_mm else (None, None)


def blurred(lines):
    """The resolution model acts on projections, which is far cheaper than on the image."""
    return (radial @ (lines @ axial).reshape(-1, BINS, planes)).reshape(-1, planes) if fwhm_mm else lines


data = np.fromfile(sys.argv[1], "<f4").reshape(planes, VIEWS, BINS).clip(0).transpose(1, 2, 0)
subsets = []
for first in range(SUBSETS):
    forward, back = subset_matrices(first)
    measured = data[first::SUBSETS].reshape(-1, planes)
    sensitivity = product(back, np.ones((len(measured), 1), np.float32))
    subsets.append((forward, back, measured, 1 / np.maximum(sensitivity, 1e-6)))
axial_gain = axial.sum(0) if fwhm_mm else 1
image = np.ones((MATRIX**2, planes), np.float32)
for _ in range(ITERATIONS):
    for forward, back, measured, inverse_sensitivity in subsets:
        ratio = measured / (blurred(product(forward, image)) + 1e-9)
        image *= product(back, blurred(ratio) / axial_gain)
        image *= inverse_sensitivity
        np.maximum(image, 1e-12, out=image)  # denormal numbers are slow
image.T.tofile(sys.argv[6])

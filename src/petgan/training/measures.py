"""The four measures by which the paper chose its training images. Each takes a square image from 0 to 1."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from petgan.core.geometry import Array


def entropy_bits(image: Array) -> float:
    """Shannon's, of the histogram of 256 grey levels."""
    counts = np.bincount(np.rint(255 * image).astype(np.intp).ravel())
    shares = counts[counts > 0] / image.size
    return float(shares @ np.log2(1 / shares))


def symmetry(image: Array) -> float:
    """The correlation with the mirror image: left to right or top to bottom, whichever is higher."""
    centred = image - image.mean(dtype=np.float64)
    power = np.square(centred).sum()
    return float(max((centred * np.flip(centred, axis)).sum() for axis in (0, 1)) / power) if power > 1e-12 else 1.0


def contrast(image: Array) -> float:
    """Root-mean-square contrast: the standard deviation of the grey levels."""
    return float(image.std(dtype=np.float64))


def fractal_dimension(image: Array) -> float:
    """Of the grey-level surface, by differential box counting: 2 when it is flat, toward 3 as it roughens."""
    side = len(image)
    sizes, counts = [size for size in (4, 8, 16, 32) if side % size == 0], []
    padded = np.pad(image, (0, 1), "edge")
    for size in sizes:  # neighbouring cells share a border, so that no step between them is missed
        cells = sliding_window_view(padded, (size + 1, size + 1))[::size, ::size]
        counts.append(np.maximum(np.ptp(cells, (2, 3)) * side / size, 1).sum())
    return float(-np.polyfit(np.log(sizes), np.log(counts), 1)[0])


MEASURES: dict[str, Callable[[Array], float]] = {
    measure.__name__: measure for measure in (entropy_bits, symmetry, contrast, fractal_dimension)
}

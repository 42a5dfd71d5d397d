"""Bins that count nothing, such as the gaps between detector blocks."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from petgan.core.geometry import Array
from petgan.core.sinogram import Sinogram


def reciprocal(values: Array) -> Array:
    """Efficiency to multiplier and back: dead bins stay 0."""
    return np.divide(1, values, out=np.zeros(values.shape, np.float32), where=values > 0)


def _interpolate(values: Array, dead: NDArray[np.bool_], axis: int) -> NDArray[np.bool_]:
    """Fill dead bins in place from the nearest live ones along `axis`. Returns those that had none."""
    length = dead.shape[axis]
    index = np.arange(length, dtype=np.int16).reshape([-1 if other == axis else 1 for other in range(3)])
    before = np.maximum.accumulate(np.where(dead, np.int16(-1), index), axis)
    after = np.flip(np.minimum.accumulate(np.flip(np.where(dead, np.int16(length), index), axis), axis), axis)
    stranded = (before < 0) & (after == length)
    at = np.nonzero(dead & ~stranded)
    low, high = before[at], after[at]
    low, high = np.where(low < 0, high, low), np.where(high == length, low, high)
    share = ((at[axis] - low) / np.maximum(high - low, 1)).astype(np.float32)

    def key(position: NDArray) -> tuple:
        planes, views, bins = (position if other == axis else at[other] for other in range(3))
        return planes if len(dead) > 1 else slice(None), views, bins

    values[key(at[axis])] = values[key(low)] * (1 - share) + values[key(high)] * share
    return stranded


def fill(values: Array, live: NDArray[np.bool_]) -> Array:
    """Interpolate dead bins in place: between views, where the sinogram is smoothest, else planes, else bins."""
    if live.all():
        return values
    dead = np.broadcast_to(~live, values.shape)
    if dead.strides[0] == 0 or (dead == dead[:1]).all():  # gaps between blocks are the same in every plane
        dead = dead[:1]
    for axis in (1, 0, 2):
        if dead.any():
            dead = _interpolate(values, dead, axis)
    return values


def fill_gaps(sinogram: Sinogram) -> Array:
    """Corrected values with the dead bins interpolated, for methods that cannot leave bins out."""
    if sinogram.multiplier is None:
        return sinogram.corrected
    return fill(sinogram.corrected, np.asarray(sinogram.multiplier) > 0)

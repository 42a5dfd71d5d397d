"""What raw counts show of the detector: gaps between blocks, and ring pairs per plane."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from petgan.core.geometry import Array, Coordinates


def _block_places(views: int, bins: int, crystals: int, period: int) -> NDArray[np.intp]:
    """Where in its block each crystal of a bin lies: (2, views, mashed views, bins)."""
    view, t = np.arange(crystals // 2)[:, None], np.arange(bins) - bins // 2
    places = np.stack([view + t // 2, view - (t + 1) // 2 + crystals // 2]) % period
    return places.reshape(2, views, -1, bins)


def _over_views(values: np.ndarray, width: int) -> np.ndarray:
    padded = np.pad(values, ((width // 2, width - 1 - width // 2), (0, 0)), "symmetric")
    return sum((padded[first : first + len(values)] for first in range(1, width)), padded[: len(values)]) / width


def _expected(smooth: np.ndarray, efficiency: np.ndarray, period: int) -> np.ndarray:
    return smooth * efficiency / np.maximum(_over_views(efficiency, period), 1e-3)


def _block_profile(pattern: np.ndarray, places: NDArray[np.intp], real: Array) -> Array:
    """Crystals at a block's edge count less. The counts show by how much, since every block is alike."""
    profile, smooth, period = real, _over_views(pattern, len(real)), len(real)
    for _ in range(8):
        pairs = profile[places].prod(0)
        share = pairs / np.maximum(pairs.sum(1, keepdims=True), 1e-9)
        found, expected = (
            sum(np.bincount(side.ravel(), (share * counts[:, None]).ravel(), period) for side in places)
            for counts in (pattern, _expected(smooth, pairs.mean(1), period))
        )
        profile = (profile * (found / np.maximum(expected, 1e-9)) ** 0.7).astype(np.float32)
        profile /= max(profile[real > 0].mean(), 1e-9)
    departure = np.abs(profile - real)
    return profile if ((departure > 0.05) & (departure**2 * found > 50)).any() and departure.max() < 0.5 else real


def block_efficiency(
    pattern: np.ndarray, crystals: int, period: int, normalised: bool, counts: bool
) -> tuple[Array, Array] | None:
    """The efficiencies of each bin and of a block's crystals, if the data summed over planes show gaps.

    Which crystal is virtual is not assumed. Normalisation has already made up for bins that are partly real; the
    wholly virtual ones remain.
    """
    views, bins = pattern.shape
    if crystals % (2 * views) or crystals % period:
        return None
    smooth, places = _over_views(pattern, period), _block_places(views, bins, crystals, period)
    best, best_depth = None, 0.75
    for virtual in range(period):
        efficiency = (places != virtual).all(0).mean(1, dtype=np.float32)
        efficiency = np.sign(efficiency) if normalised else efficiency
        hit, dead = efficiency < 1, efficiency == 0
        if pattern[dead].sum() > 0.05 * smooth[dead].sum():
            continue
        expected_loss = (smooth - _expected(smooth, efficiency, period))[hit].sum()
        depth = (smooth - pattern)[hit].sum() / expected_loss if expected_loss > 0 else 0
        if depth > best_depth:
            best, best_depth, real = efficiency, depth, (np.arange(period) != virtual).astype(np.float32)
    if best is None or normalised or not counts:
        return None if best is None else (best, real)
    profile = _block_profile(pattern, places, real)
    return profile[places].prod(0).mean(1), profile


def _roughness(totals: Coordinates, pairs: Array, segments: Sequence[slice]) -> float:
    if totals[pairs == 0].sum() > 0.01 * totals.sum():
        return math.inf
    ripple, level = 0.0, 1e-30
    for planes in segments:
        live = pairs[planes] > 0
        profile, weight = totals[planes][live] / pairs[planes][live], pairs[planes][live]
        ripple += float((np.abs(np.diff(profile, 4)) * weight[2:-2]).sum())
        level += float((profile * weight).sum())
    return ripple / level


def likeliest_pairs(totals: Coordinates, candidates: Sequence[Array], segments: Sequence[slice]) -> int:
    """Which candidate leaves the smoothest axial profile. A later one wins only if it is clearly smoother."""
    best, roughness = 0, [_roughness(totals, pairs, segments) for pairs in candidates]
    for index, value in enumerate(roughness):
        best = index if value < 0.6 * roughness[best] else best
    return best

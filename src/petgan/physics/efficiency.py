"""What raw counts show of the detector: gaps between blocks, ring pairs per plane, and the randoms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from petgan.geometry import Array, Coordinates
from petgan.source import Delayeds

_RANDOMS_COUNTS = 2500  # delayed counts behind each smoothed value: 2 % of noise


def gap_efficiency(views: int, bins: int, crystals: int, period: int, phase: int) -> Array:
    """The share of each bin's crystal pairs that are real, when crystals `phase`, `phase + period`, ... are not."""
    view, t = np.arange(crystals // 2)[:, None], np.arange(bins) - bins // 2
    real = np.arange(crystals) % period != phase
    live = real[(view + t // 2) % crystals] & real[(view - (t + 1) // 2 + crystals // 2) % crystals]
    return live.reshape(views, -1, bins).mean(1, dtype=np.float32)


def _over_views(values: np.ndarray, width: int) -> np.ndarray:
    padded = np.pad(values, ((width // 2, width - 1 - width // 2), (0, 0)), "symmetric")
    return np.lib.stride_tricks.sliding_window_view(padded, width, axis=0).mean(-1)


def find_gaps(pattern: np.ndarray, crystals: int, period: int, normalised: bool) -> Array | None:
    """The gaps that the data, summed over planes, really show. Which crystal of a block is virtual is not assumed.

    Normalisation has already made up for bins that are partly real; the wholly virtual ones remain.
    """
    views, bins = pattern.shape
    if crystals % (2 * views) or crystals % period:
        return None
    smooth = _over_views(pattern, period)
    best, best_depth = None, 0.75
    for phase in range(period):
        efficiency = gap_efficiency(views, bins, crystals, period, phase)
        efficiency = (efficiency > 0).astype(np.float32) if normalised else efficiency
        hit, dead = efficiency < 1, efficiency == 0
        if pattern[dead].sum() > 0.05 * smooth[dead].sum():
            continue
        with_gaps = smooth * efficiency / np.maximum(_over_views(efficiency, period), 1e-3)
        expected_loss = (smooth - with_gaps)[hit].sum()
        depth = (smooth - pattern)[hit].sum() / expected_loss if expected_loss > 0 else 0
        if depth > best_depth:
            best, best_depth = efficiency, depth
    return best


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
    """Which candidate leaves the smoothest axial profile. The first wins unless another is clearly smoother."""
    first, *others = (_roughness(totals, pairs, segments) for pairs in candidates)
    return 1 + int(np.argmin(others)) if others and min(others) < 0.6 * first else 0


def _smoothed(counts: np.ndarray, efficiency: np.ndarray, sigma: float) -> np.ndarray:
    from scipy.ndimage import gaussian_filter

    rate = gaussian_filter(counts, sigma) / np.maximum(gaussian_filter(efficiency.astype(np.float64), sigma), 1e-12)
    return rate * efficiency


def smooth_randoms(delayeds: Delayeds, gaps: Array | None) -> tuple[Array, Array]:
    """Randoms as each plane's total times one pattern of unit sum, which is smoothed only as far as its counts need.

    A randoms rate is a product of two singles rates, so it parts well into an axial and a transaxial factor.
    """
    pattern, total = delayeds.pattern, delayeds.pattern.sum()
    if total > 0:
        sigma = math.sqrt(_RANDOMS_COUNTS / pattern.mean() / (4 * math.pi))
        if sigma > 0.3:
            efficiency = np.ones(pattern.shape) if gaps is None else gaps
            pattern = _smoothed(pattern, efficiency, min(sigma, min(pattern.shape) / 8))
        pattern = pattern / max(pattern.sum(), 1e-30)
    return delayeds.per_plane.astype(np.float32)[:, None, None], pattern.astype(np.float32)

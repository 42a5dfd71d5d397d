"""Randoms from the delayed counts: by the crystals' singles where the bins are a ring's, and else by smoothing.

The rate of a pair is the product of its crystals' singles. These are fitted from coarse to fine, each step with a
prior that holds it back where the counts are few: rings, columns of crystals, and what is left in blocks and crystals.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from petgan.core.crystals import Indices, PairSums, PerPlane, fan_places, fits_ring, lines_of, plane_sums, ring_planes
from petgan.core.data import Additive, Product, Summable, Uniform, direct_sum
from petgan.core.dead_bins import reciprocal
from petgan.core.geometry import Array
from petgan.core.scanners import Scanner
from petgan.core.segments import Layout
from petgan.core.source import Delayeds

_SMOOTHED_COUNTS = 2500  # behind each smoothed value: 2 % of noise
_COLUMN_SPREAD, _CRYSTAL_SPREAD = 0.02, 0.07  # the priors' relative deviations
_SIGNIFICANT, _LIKELY = 4.0, 2.5  # standard errors
_NEGLIGIBLE = 0.01  # a relative deviation that is not worth modelling
_RING_ROUNDS, _ROUNDS = 100, 6
_FELT = 0.02  # of a fan's Poisson variance: single crystals that add less are not worth an expansion
_COLUMN_STEP = 0.65  # opposite columns move together, so a whole step would overshoot
_MOST_MISFIT = 0.04  # of the pattern, as a relative deviation

Fans = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # from singles, each crystal's found and expected counts


def _unexplained(found: np.ndarray, expected: np.ndarray, errors: float = _SIGNIFICANT) -> float:
    """The relative variance that counts have beyond their Poisson noise; 0 unless it is so many standard errors."""
    mean = np.maximum(expected, 1e-3 * expected.mean(), dtype=np.float32)
    excess = float(((np.square(found - expected) - found) / mean).sum(dtype=np.float64))
    variance = excess / float(mean.sum(dtype=np.float64))
    return variance if excess > errors * math.sqrt(2 * found.size) and variance > _NEGLIGIBLE**2 else 0.0


def _refined(singles: np.ndarray, groups: Indices, fans: Fans, step: float, spread: float | None = None) -> np.ndarray:
    """With a factor for each group, by EM under a gamma prior. Without a `spread`, the counts show it, or none."""
    factor, variance = np.ones(groups.max() + 1), spread and spread**2
    for _ in range(_ROUNDS):
        found, expected = (np.bincount(groups.ravel(), sums.ravel()) for sums in fans(singles * factor[groups]))
        if not (variance := variance or _unexplained(found, expected, _LIKELY)):
            return singles
        factor *= ((found * variance + 1) / (expected * variance + factor)) ** step
    return singles * factor[groups]


def _of_rings(totals: np.ndarray, planes: Indices, scanner: Scanner) -> tuple[np.ndarray, np.ndarray]:
    """Each ring's singles, and the planes' totals. These follow the counts as far as the rings cannot explain them."""
    fits, rings = [], np.arange(len(planes))
    for virtual in dict.fromkeys((scanner.virtual_rings(len(rings)), range(0))):  # simulators may leave out the gaps
        singles = np.where(np.isin(rings, virtual), 0.0, 1.0)
        for _ in range(_RING_ROUNDS):
            ratio = np.append(totals / np.maximum(plane_sums(planes, np.outer(singles, singles)), 1e-30), 0)[planes]
            found, expected = ((matrix + matrix.T) @ singles for matrix in (ratio, 1.0 * (planes >= 0)))
            singles = singles * np.sqrt((found * singles + 1) / (expected * singles + 1))
        fitted = plane_sums(planes, np.outer(singles, singles))
        fitted *= totals.sum() / fitted.sum()
        fits.append((_unexplained(totals, fitted), singles, fitted))
        if not fits[-1][0]:
            break
    variance, singles, fitted = min(fits, key=lambda fit: fit[0])
    mean = np.maximum(fitted, totals)
    fitted = fitted + (totals - fitted) * (variance * mean / (variance * mean + 1))
    return singles, fitted * (totals.sum() / fitted.sum())


def _of_columns(layout: Layout, pattern: np.ndarray, scanner: Scanner, block: Array | None) -> tuple[Array, Array]:
    """The singles round the ring, and each of `lines_of`'s share of the randoms."""
    lines, columns, period = (
        lines_of(layout.geometry, scanner.crystals),
        np.arange(scanner.crystals),
        scanner.gap_period,
    )
    sides = lines.first % len(columns), lines.second % len(columns)

    def shares(singles: np.ndarray) -> np.ndarray:
        products = singles.take(sides[0]) * singles.take(sides[1]) * lines.exists
        return products / products.sum()

    def fans(singles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        share = shares(singles)
        found, expected = (
            np.add(*(np.bincount(side.ravel(), counts.ravel(), len(columns)) for side in sides))
            for counts in (share * (pattern / np.maximum(share.sum(0), 1e-30)), share * pattern.sum())
        )
        return found, expected

    singles = np.ones(len(columns)) if block is None else block[columns % len(block)]
    for groups in (columns // period, columns % period) if period else ():
        singles = _refined(singles, groups, fans, _COLUMN_STEP)
    singles = _refined(singles, columns, fans, _COLUMN_STEP, _COLUMN_SPREAD)
    return singles.astype(np.float32), shares(singles).astype(np.float32)


def _departures(layout: Layout, found: Array, of_pairs: np.ndarray, of_lines: Array, scanner: Scanner) -> Array | None:
    """Each crystal's singles over its ring's times its column's, from the planes' fans. None if nothing stands out."""
    planes, lines, count = ring_planes(layout), lines_of(layout.geometry, scanner.crystals), scanner.crystals
    rings, width = np.indices(planes.shape), found.shape[2]
    # Either side's fans are `axial @ departures @ across`.
    cells, size = (planes + 1) * layout.rings + rings, (layout.planes + 1) * layout.rings
    axial = np.stack([np.bincount(side.ravel(), of_pairs.ravel(), size) for side in cells])
    axial = axial.reshape(2, -1, layout.rings)[:, 1:].astype(np.float32)
    sides = zip((lines.first, lines.second), fan_places(layout.geometry), strict=True)
    across = np.stack(
        [np.bincount((c % count * width + at).ravel(), of_lines.ravel(), count * width) for c, at in sides]
    )
    across = across.reshape(2, count, width).astype(np.float32)
    reach = axial.sum(1).T @ across.sum(2)

    def forward(departures: np.ndarray) -> Array:
        return axial @ (departures.astype(np.float32) @ across)

    def fans(departures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ratio = found / np.maximum(forward(departures), np.float32(1e-12))
        return departures * (axial.swapaxes(1, 2) @ ratio @ across.swapaxes(1, 2)).sum(0), departures * reach

    crystals, even = np.arange(layout.rings * count).reshape(-1, count), np.ones((layout.rings, count))
    blocks = crystals // count // scanner.block_rings * count + crystals % count // (scanner.gap_period or 1)
    blocks = np.unique(blocks, return_inverse=True)[1].reshape(crystals.shape)
    departures = _refined(even, blocks, fans, 1)
    if _unexplained(found, forward(departures)) * found.mean() > _FELT:
        departures = _refined(departures, crystals, fans, 1, _CRYSTAL_SPREAD)
    return None if departures is even else departures.astype(np.float32)


def _separable(layout: Layout, totals: np.ndarray, pattern: np.ndarray) -> Additive:
    per_plane, values = PerPlane(layout, totals.astype(np.float32)), pattern.astype(np.float32)[None]
    return Additive(Summable(Product((per_plane, Uniform(values))), lambda: direct_sum(layout, per_plane) * values))


def from_singles(layout: Layout, delayeds: Delayeds, scanner: Scanner | None, block: Array | None) -> Additive | None:
    """None unless these are counts of a known ring, and follow its crystals. `block` is a block's usual profile."""
    totals, pattern, geometry = delayeds.per_plane, delayeds.pattern, layout.geometry
    ringed = scanner and geometry.interleaved and fits_ring(geometry, scanner.crystals)
    if not (scanner and ringed and geometry.planes == 2 * layout.rings - 1 and totals.any()):
        return None
    if pattern.min() < 0 or (pattern % 1).any():
        return None
    of_columns, of_lines = _of_columns(layout, pattern, scanner, block)
    fitted = of_lines.sum(0) * totals.sum()
    if max(_unexplained(pattern, fitted), _unexplained(pattern.sum(0), fitted.sum(0))) > _MOST_MISFIT**2:
        return None
    planes = ring_planes(layout)
    of_rings, totals = _of_rings(totals, planes, scanner)
    products = np.outer(of_rings, of_rings)
    sums = plane_sums(planes, products)
    if delayeds.fans is None or totals[sums == 0].any():
        return _separable(layout, totals, of_lines.sum(0))
    of_pairs = products * np.append(totals / np.maximum(sums, 1e-30), 0)[planes]
    if (departures := _departures(layout, delayeds.fans, of_pairs, of_lines, scanner)) is None:
        return _separable(layout, totals, of_lines.sum(0))
    departures *= reciprocal(departures @ of_columns / of_columns.sum())[:, None]  # which keeps the planes' totals
    even = np.ones((geometry.planes, 1), np.float32)
    randoms = PairSums(layout, departures, of_pairs.astype(np.float32), of_lines, even, remembers=False)
    direct = randoms.expand(layout.direct.segments[0])
    scale = np.float32(totals.sum() / direct.sum(dtype=np.float64))
    direct *= scale
    return Additive(Summable(replace(randoms, of_rings=randoms.of_rings * scale), lambda: direct))


def smoothed(layout: Layout, delayeds: Delayeds, gaps: Array | None) -> Additive:
    """Each plane's total times one pattern, which is smoothed only as far as its counts need."""
    pattern = delayeds.pattern
    if pattern.sum() > 0:
        sigma = math.sqrt(_SMOOTHED_COUNTS / pattern.mean() / (4 * math.pi))
        if sigma > 0.3:  # two small matrices cost far less than importing SciPy's filter
            sigma, efficiency = min(sigma, min(pattern.shape) / 8), np.ones(pattern.shape) if gaps is None else gaps
            distances = (np.abs(index - index[:, None]) / sigma for index in map(np.arange, pattern.shape))
            views, bins = (np.exp(-0.5 * np.minimum(distance, 9) ** 2) for distance in distances)
            pattern = views @ pattern @ bins / np.maximum(views @ efficiency @ bins, 1e-12) * efficiency
        pattern = pattern / max(pattern.sum(), 1e-30)
    return _separable(layout, delayeds.per_plane, pattern)

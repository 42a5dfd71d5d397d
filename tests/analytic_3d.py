"""Exact 3D TOF data of Gaussian blobs in a water cylinder, from crystal positions. It shares no code with petgan."""

import numpy as np
from scipy.special import ndtr

from petgan.core.data import Additive, AttenuationMap, Events, ProjectionData, Uniform
from petgan.core.geometry import SinogramGeometry
from petgan.core.segments import Layout, TimeOfFlight, siemens_segments
from petgan.core.sinogram import Correction, ScanInfo, Statistics

RADIUS_MM, CRYSTALS, RINGS, RING_MM = 220.0, 192, 14, 8.0
TOF = TimeOfFlight(tuple(30.0 * k + 4 for k in (0, 1, -1, 2, -2, 3, -3, 4, -4)), 30.0, 45.0)
BLOBS = ((35, -20, 16, 9, 3), (-30, 25, -20, 12, 2), (0, 0, 0, 25, 1))  # x, y, z, sigma, peak; on scanner axes


def small_layout(span=3, mashing=2, tof=TOF):
    bin_mm, first_view_rad = np.pi * RADIUS_MM / CRYSTALS, (mashing - 1) * np.pi / CRYSTALS
    sizes = (2 * RINGS - 1, CRYSTALS // 2 // mashing, 64)
    geometry = SinogramGeometry(*sizes, RING_MM / 2, bin_mm, first_view_rad, RADIUS_MM, mashing, interleaved=True)
    return Layout(geometry, siemens_segments(RINGS, span, 10), RINGS, RADIUS_MM, tof)


def volume(xy_mm, planes=2 * RINGS - 1, blobs=BLOBS):
    """(pixels, planes)."""
    z = (np.arange(planes) - (planes - 1) / 2) * RING_MM / 2
    squares = (((xy_mm - blob[:2]) ** 2).sum(1)[:, None] + (z - blob[2]) ** 2 for blob in blobs)
    return sum(b[4] * np.exp(-q / (2 * b[3] ** 2)) for b, q in zip(blobs, squares, strict=True)).astype("f4")


def line_integrals(layout, blobs=BLOBS, water_radius_mm=0.0):
    """(TOF bins, planes, views, bins): the mean over each bin's pairs of crystals."""
    (_, views, bins), tof = layout.geometry.shape, layout.tof
    view, t = np.arange(CRYSTALS // 2)[:, None], np.arange(bins) - bins // 2
    one, two = (2 * np.pi / CRYSTALS * c for c in (view + t // 2, view - (t + 1) // 2 + CRYSTALS // 2))
    planes = []
    for segment in layout.segments:
        pairs = [(a, b) for a in range(RINGS) for b in range(RINGS) if segment.low <= b - a <= segment.high]
        for total in sorted({a + b for a, b in pairs}):
            members = [pair for pair in pairs if sum(pair) == total]
            sums = 0
            for rings in members:
                first, second = (
                    np.stack([RADIUS_MM * np.sin(a), -RADIUS_MM * np.cos(a), 0 * a + (r - (RINGS - 1) / 2) * RING_MM])
                    for a, r in zip((one, two), rings, strict=True)
                )
                middle, toward = (first + second) / 2, (first - second) / np.linalg.norm(first - second, axis=0)
                chord = 2 * np.sqrt(np.maximum(water_radius_mm**2 - (middle[:2] ** 2).sum(0), 0))
                survival = np.exp(-0.0096 * chord / np.hypot(*toward[:2]))
                for *centre, sigma, peak in blobs:
                    away = np.reshape(centre, (3, 1, 1)) - middle
                    along = (away * toward).sum(0)
                    line = peak * sigma * np.sqrt(2 * np.pi) * np.exp((along**2 - (away**2).sum(0)) / (2 * sigma**2))
                    shares = np.ones((1, 1, 1))
                    if tof:
                        gap, width = np.subtract.outer(tof.centres_mm, along), np.hypot(sigma, tof.fwhm_mm / 2.3548)
                        shares = ndtr((gap + tof.bin_mm / 2) / width) - ndtr((gap - tof.bin_mm / 2) / width)
                    sums = sums + shares * line * survival / len(members)
            planes.append(sums.reshape(len(sums), views, -1, bins).mean(2))
    return np.stack(planes, 1).astype("f4")


def water(radius_mm):
    axis = (np.arange(200) - 99.5) * 1.0
    disc = (np.hypot(axis, axis[:, None]) < radius_mm).reshape(100, 2, 100, 2).mean((1, 3))
    return AttenuationMap(np.repeat(0.0096 * disc[None], 2 * RINGS - 1, 0).astype("f4"), 2.0)


def as_data(layout, counts, per_unit=1.0, randoms=0.0, mu_map=None):
    """`counts` are (TOF bins, planes, views, bins); `randoms` are those of one TOF bin."""
    filled, summed = np.flatnonzero(counts), counts.sum(0, dtype="f4")
    done = frozenset({Correction.RANDOMS} | ({Correction.ATTENUATION} if mu_map else set()))
    return ProjectionData(
        layout,
        ScanInfo(corrections=done),
        Statistics.POISSON,
        lambda segment: summed[layout.stored(segment)],
        lambda: iter([Events(filled, counts.ravel()[filled].astype("f4"))]),
        factors={Correction.NORMALISATION: Uniform.of(per_unit)},
        additive={Correction.RANDOMS: Additive(Uniform(np.full((1, *summed.shape[1:]), randoms * len(counts), "f4")))},
        mu_map=mu_map,
    )

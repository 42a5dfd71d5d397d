"""A photon Monte Carlo: decays, Compton scatter in the body, and the flight to the detector.

It uses neither a projector nor a scatter model. Points and directions are (x, y, z) rows on scanner axes.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special

from petgan.core.geometry import FWHM_PER_SIGMA, Array, Coordinates
from petgan.simulation.detector import Detector, Numbers
from petgan.simulation.subjects import Subject

_KEV = 511
_QUANTILES = 1024
_LEAST_CHANCE = 1e-3  # a photon with less chance of passing the energy window is given up


@cache
def _klein_nishina() -> tuple[Array, Array]:
    """For each whole keV: the cross-section over that at 511 keV, and the quantiles of the scattering cosine."""
    cosines = np.linspace(-1, 1, _QUANTILES + 1)
    middles = (cosines[1:] + cosines[:-1]) / 2
    kept = 1 / (1 + np.arange(_KEV + 1)[:, None] / _KEV * (1 - middles))
    sums = np.pad(np.cumsum(kept**3 + kept - kept**2 * (1 - middles**2), 1), ((0, 0), (1, 0)))
    quantiles = [np.interp((middles + 1) / 2 * row[-1], row, cosines) for row in sums]
    return (sums[:, -1] / sums[-1, -1]).astype(np.float32), np.array(quantiles, np.float32)


class Pairs(NamedTuple):
    addresses: Numbers
    scattered: NDArray[np.bool_]


class Body:
    """A subject in one pose in a detector. `pose` is the 4 x 4 move of points (x, y, z)."""

    def __init__(self, subject: Subject, detector: Detector, psf_fwhm_mm: float, pose: Coordinates) -> None:
        self.detector, scanner = detector, detector.scanner
        voxel_mm = np.array([2 * subject.pixel_mm, 2 * subject.pixel_mm, subject.geometry.plane_mm])
        # The crystals' width and these voxels are part of the blur.
        left_mm2 = (psf_fwhm_mm / FWHM_PER_SIGMA) ** 2 - detector.pitch_mm**2 / 24 - voxel_mm[::-1] ** 2 / 8
        activity = ndimage.gaussian_filter(_halved(subject.activity), np.sqrt(left_mm2.clip(0)) / voxel_mm[::-1])
        self._mu = np.pad(_halved(subject.mu_per_mm), 1)  # every point outside reads this rim of air
        self._mu_max = float(self._mu.max())
        to_mm = np.diag([*voxel_mm, 1.0])
        to_mm[:3, 3] = -voxel_mm * np.array(self._mu.shape[::-1]) / 2
        self._to_mm, self._to_index = (m[:3].astype(np.float32) for m in (pose @ to_mm, np.linalg.inv(pose @ to_mm)))
        self._sources = np.array(np.nonzero(activity)[::-1], np.int16) + 1
        self._sums = np.cumsum(activity[activity != 0], dtype=np.float64)
        self.volume_ml = float(activity.sum(dtype=np.float64) * voxel_mm.prod() / 1000)  # times the activity
        x, y, z = np.abs(_mapped(self._to_mm, self._sources[:, :: max(len(self._sums) // 50_000, 1)] + 0.5))
        # No steeper photon meets the detector from anywhere in the body.
        rise_mm, run_mm = z.max(initial=0) + detector.half_length_mm, scanner.radius_mm - np.hypot(x, y).max(initial=0)
        self.band = rise_mm / math.hypot(rise_mm, max(run_mm, 0))
        kev = np.arange(_KEV + 1).clip(1)
        sigma_kev = scanner.energy_resolution * np.sqrt(_KEV * kev) / FWHM_PER_SIGMA
        low, high = (special.ndtr((edge - kev) / sigma_kev) for edge in scanner.energy_window_kev)
        self._window = ((high - low) / (high - low)[-1]).astype(np.float32)

    def emit(self, count: int, rng: np.random.Generator) -> Pairs:
        """The recorded pairs among `count` that leave within `band`, which is the share of all directions that is.

        A pair is followed only if one photon starts toward the detector. The other, more often lost, flies first.
        """
        steps = np.cumsum(rng.standard_exponential(count + 1))  # sorted uniform numbers keep the search in cache
        voxels = self._sums.searchsorted(steps[:-1] * (self._sums[-1] / steps[-1]))
        start = _mapped(self._to_mm, self._sources.take(voxels, 1) + rng.random((3, count), np.float32))
        rise, angle = (2 * rng.random((2, count), np.float32) - 1) * np.array([[self.band], [np.pi]], np.float32)
        run = np.sqrt(1 - rise**2)
        heading = np.stack([run * np.cos(angle), run * np.sin(angle), rise])
        forward, backward = (self._lands(start[2] + mm * rise) for mm in self._crossings(start, heading))
        aimed = np.flatnonzero(forward | backward)
        start, heading = start.take(aimed, 1), heading.take(aimed, 1) * (1 - 2 * forward[aimed].astype(np.float32))
        arrived, first = self._fly(start, heading, rng)
        arrived, second = self._fly(start.take(arrived, 1), -heading.take(arrived, 1), rng)
        first = first.take(arrived, 1)
        addresses, seen = self.detector.record(first[:3], second[:3], (second[3] - first[3]) / 2, rng)
        return Pairs(addresses[seen], (first[4] + second[4] > 0)[seen])

    def _crossings(self, at: Array, heading: Array) -> tuple[Array, Array]:
        """How far ahead each line meets the detector's cylinder, and, as a negative length, how far behind."""
        (x, y, _), (u, v, _) = at, heading
        flat, along = np.maximum(u * u + v * v, 1e-9), x * u + y * v
        root = np.sqrt(np.maximum(along**2 + flat * (self.detector.scanner.radius_mm**2 - x * x - y * y), 0))
        return (root - along) / flat, (-root - along) / flat

    def _lands(self, z_mm: Array) -> NDArray[np.bool_]:
        return np.abs(z_mm) < self.detector.half_length_mm

    def _fly(self, start: Array, heading: Array, rng: np.random.Generator) -> tuple[NDArray[np.intp], Array]:
        """The photons that arrive in the energy window, and their rows of x, y, z, path length and scatter (1).

        Woodcock's method: step as if all were the densest matter, and interact with the chance that is true there.
        """
        (growth, cosines), count = _klein_nishina(), start.shape[1]
        # Where each photon last scattered, its heading from there, and its path up to there.
        at, heading, path_mm, kev = start.copy(), heading.copy(), np.zeros(count, np.float32), np.full(count, _KEV)
        limits = np.array(self._mu.shape[::-1], np.float32)[:, None] - 1
        strides = np.cumprod([1, *self._mu.shape[:0:-1]], dtype=np.int32)[:, None]
        flying, flown_mm = np.arange(count if self._mu_max else 0), np.zeros(count if self._mu_max else 0, np.float32)
        while len(flying):
            flown_mm += rng.standard_exponential(len(flying), np.float32) / (self._mu_max * growth[kev[flying]])
            points = at.take(flying, 1) + flown_mm * heading.take(flying, 1)
            index = _mapped(self._to_index, points)
            inside = index.clip(0, limits)
            mu = self._mu.take((inside.astype(np.int32) * strides).sum(0, dtype=np.int32))
            going = (inside == index).all(0)
            hit = np.flatnonzero(rng.random(len(flying), np.float32) * self._mu_max < mu)
            struck = flying[hit]
            cosine = cosines[kev[struck], rng.integers(_QUANTILES, size=len(hit))]
            kev[struck] = (_KEV / (_KEV / kev[struck] + 1 - cosine)).astype(int)
            going[hit] = kept = self._window[kev[struck]] > _LEAST_CHANCE
            hit, struck = hit[kept], struck[kept]
            at[:, struck], heading[:, struck] = points[:, hit], _deflected(heading[:, struck], cosine[kept], rng)
            path_mm[struck] += flown_mm[hit]
            flown_mm[hit] = 0
            going = np.flatnonzero(going)
            flying, flown_mm = flying[going], flown_mm[going]
        passed = np.flatnonzero(rng.random(count, np.float32) < self._window[kev])
        at, heading = at.take(passed, 1), heading.take(passed, 1)
        last_mm = self._crossings(at, heading)[0]
        ends = np.vstack([at + last_mm * heading, path_mm[passed] + last_mm, kev[passed] < _KEV])
        landed = np.flatnonzero(self._lands(ends[2]))
        return passed[landed], ends.take(landed, 1)


def _halved(volume: Array) -> Array:
    planes, rows, columns = (size // 2 for size in volume.shape)
    return volume.reshape(planes, 2, rows, 2, columns, 2).mean(1).mean(2).mean(3)


def _mapped(matrix: Array, points: np.ndarray) -> Array:
    return matrix[:, :3] @ points + matrix[:, 3:]


def _deflected(heading: Array, cosine: Array, rng: np.random.Generator) -> Array:
    """Toward a random side, by the angle of that cosine."""
    side = rng.standard_normal(heading.shape, np.float32)
    side -= heading * (side * heading).sum(0)
    return heading * cosine + side * np.sqrt((1 - cosine**2) / np.maximum((side**2).sum(0), 1e-20))

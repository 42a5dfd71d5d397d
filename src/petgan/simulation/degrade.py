"""Artefacts put straight into a sinogram. Whole counts are dealt out one by one, so that they stay Poisson."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from petgan.core.data import SCALE, AttenuationMap
from petgan.core.dead_bins import fill_gaps
from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Pose, SinogramGeometry
from petgan.core.image import scanner_to_lps
from petgan.core.sinogram import Correction, Sinogram, Statistics
from petgan.corrections.mu_map import place, read_map
from petgan.corrections.scan import LoadOptions, Rebinning, load_scan
from petgan.operators.planar import project
from petgan.simulation.cases import Case, Outcome
from petgan.simulation.settings import ArtefactOptions, ScannerSettings

_NEGLIGIBLE = 1e-3  # of the counts


class SinogramSource:
    def __init__(self, path: Path, options: ArtefactOptions) -> None:
        self.path, self.options = path, options
        if any(options.cavities) or any(options.wedge):
            raise self._cannot("cavities or a wedge, because each bin sums the activity along a whole line")
        if options.scanner != ScannerSettings() or options.frame:
            raise PetganError(f"{path}: a sinogram brings its own scanner and frames. Leave out the options for them.")
        self.scan = load_scan(path, LoadOptions(rebinning=Rebinning.SSRB))
        self.typical, *other_beds = self.scan[self.scan.reference]
        if other_beds:
            raise PetganError(f"{path}: has several bed positions. Give the sinogram of one.")
        if options.as_frames and len(self.scan) > 1:
            raise PetganError(f"{path}: is in frames already. Leave out `as_frames`.")
        self.files, self.notes = tuple(self.scan.files), list(self.typical.info.notes)
        mu = self._attenuation() if options.attenuate else None
        self.survival = None if mu is None else np.exp(-project(mu.mu_per_mm, mu.pixel_mm, self.typical.geometry))

    def _cannot(self, what: str) -> PetganError:
        return PetganError(f"{self.path}: a sinogram cannot carry {what}. Give an image, such as its reconstruction.")

    def _attenuation(self) -> AttenuationMap:
        from petgan.corrections.attenuation import water_inside  # slow to import

        typical = self.typical
        if path := self.options.mu_map:
            placed = place(path, typical.geometry, typical.info)
            if not placed.mu_per_mm.any():
                raise PetganError(f"{path}: it lies outside the scan. Give this scan's map.")
            self.files += read_map(path).files
            return placed
        self.notes.append("Attenuation is that of water inside the emission outline.")
        if Correction.ATTENUATION not in typical.info.corrections:
            self.notes.append("The header does not say that attenuation was corrected. If not, it is now there twice.")
        try:
            return water_inside(typical)
        except PetganError:
            raise PetganError(f"{self.path}: shows no outline to fill with water. Give a map with `mu_map`.") from None

    def _poses(self, case: Case) -> Iterator[Pose]:
        """Rotations about the axis are on the scanner's axes already. Rigid moves are in the patient's."""
        axes = scanner_to_lps(self.typical.info.patient_position)
        for number, (move, share) in enumerate(zip(case.moves, case.shares, strict=True)):
            if any(move.degrees[:2]) or move.shift_mm[2]:
                raise self._cannot("a move out of its planes, which needs lines that a 2D stack does not hold")
            if any(move.shift_mm) and self.typical.geometry.arc_radius_mm is not None:
                raise self._cannot("a shift while its bins are unevenly spaced")
            handedness = 1 if number < len(case.moves) - len(self.options.rigid) else np.linalg.det(axes[:2, :2])
            x, y, _ = (axes.T @ move.shift_mm).tolist()
            yield Pose(share, handedness * math.radians(move.degrees[2]), (x, y))

    def make(self, case: Case) -> Outcome:
        facts: dict[str, Any] = {}
        raw: list[Sinogram] = []

        def finished(frame: Sinogram) -> Sinogram:
            """Apply any corrections that differ between bins, and then the move that waited for them."""
            if _is_even(frame):
                return frame
            self.notes.append("The counts came with corrections, which were applied last to make sinogram.hs.")
            if self.options.as_frames:
                raise PetganError(f"{self.path}: its counts have corrections to apply. Leave out `as_frames`.")
            raw.extend([frame] * (len(self.scan) == len(case.moves) == 1))
            return next(self._moved(_applied(frame), case, None))

        frames = self._degraded(case) if case.counts is None else self._noisy(case, case.counts, facts)
        return Outcome(map(finished, frames), facts, raw=raw)

    def _noisy(self, case: Case, counts: float, facts: dict[str, Any]) -> Iterator[Sinogram]:
        """Two passes: the first finds how many counts the other artefacts leave, and the second keeps a share."""
        counted = bool(self.scan.count_size)

        def exposure(frame: Sinogram) -> float:
            """Values per second stand for more counts in a longer frame."""
            rate = not counted and frame.multiplier is None and Correction.FRAME_LENGTH in frame.info.corrections
            return (frame.info.duration_s or 1.0) if rate else 1.0

        available = sum(float(frame.values.sum(dtype=np.float64)) * exposure(frame) for frame in self._degraded(case))
        if not available > 0 or (counted and counts > available):
            raise PetganError(f"{self.path}: has {max(available, 0):,.0f} counts to thin. Give `counts` below that.")
        rng, share = np.random.default_rng([self.options.seed, 1]), counts / available
        facts |= {"noise": "binomial thinning", "share_kept": share} if counted else {"noise": "poisson"}
        if not counted:
            self.notes.append("The values are not whole counts, so new noise is added to any that they hold.")
        for frame in self._degraded(case):
            scale = share * exposure(frame)
            values = kept(frame.values, scale, rng) if counted else poisson(frame.values, scale, rng)
            facts["counts_written"] = facts.get("counts_written", 0) + round(values.sum(dtype=np.float64))
            noisy = replace(frame, values=values, background=_times(frame.background, scale))
            yield noisy if counted and frame.multiplier is None else noisy.scaled(1 / scale, SCALE)

    def _degraded(self, case: Case) -> Iterator[Sinogram]:
        """The frames with attenuation and motion, in whole counts if the scan has them."""
        size = self.scan.count_size
        dealer = np.random.default_rng([self.options.seed, 0]) if size else None
        for (stored,) in self.scan:
            frame = _in_counts(stored, size) if size else _applied(stored)
            if self.survival is not None:
                info = replace(frame.info, corrections=frame.info.corrections - {Correction.ATTENUATION})
                values = kept(frame.values, self.survival, dealer)
                frame = replace(frame, values=values, background=_times(frame.background, self.survival), info=info)
            # Corrections belong to the detectors, so a move must wait until they are applied.
            yield from self._moved(frame, case, dealer) if _is_even(frame) else [frame]

    def _moved(self, frame: Sinogram, case: Case, dealer: np.random.Generator | None) -> Iterator[Sinogram]:
        poses = list(self._poses(case))
        parts = in_poses(frame.values, frame.geometry, poses, dealer) if len(poses) > 1 else [frame.values]
        if not self.options.as_frames:
            yield replace(frame, values=np.sum(parts, 0))
            return
        for pose, (part, share) in enumerate(zip(parts, case.shares, strict=True)):
            yield replace(frame, values=part, info=case.frame_info(frame.info, pose)).scaled(1 / share, SCALE)


def _is_even(frame: Sinogram) -> bool:
    return frame.background is None and (frame.multiplier is None or frame.multiplier.size == 1)


def _applied(frame: Sinogram) -> Sinogram:
    return Sinogram(fill_gaps(frame), frame.geometry, frame.info)


def _times(term: Array | None, factor: ArrayLike) -> Array | None:
    return None if term is None else kept(term, factor, None)


def _in_counts(frame: Sinogram, size: float) -> Sinogram:
    """The same data as whole counts, where each added `size`. A multiplier that is even becomes one number."""
    worth = frame.scaled(size, SCALE).multiplier
    assert worth is not None
    if np.ptp(worth) == 0:
        worth = None if worth.flat[0] == 1 else worth[:1, :1, :1]
    counts, background = np.rint(frame.values / np.float32(size)).clip(0), _times(frame.background, 1 / size)
    return replace(frame, values=counts, multiplier=worth, background=background, statistics=Statistics.POISSON)


def kept(values: Array, share: ArrayLike, rng: np.random.Generator | None) -> Array:
    """A share of the values: by binomial thinning with `rng`, else by scaling."""
    if rng is None:
        return values * np.asarray(share, np.float32)
    return rng.binomial(values.astype(np.int64), np.clip(share, 0, 1)).astype(np.float32)


def poisson(values: Array, scale: float, rng: np.random.Generator) -> Array:
    """Counts whose mean is `scale * values`. Negative values, which only noise makes, are kept as they are."""
    negative = np.minimum(values, 0) * np.float32(scale)
    counts = rng.poisson(np.maximum(values, 0) * np.float64(scale)).astype(np.float32)
    return counts + negative if -negative.sum() > _NEGLIGIBLE * counts.sum() else counts


def in_poses(
    values: Array, geometry: SinogramGeometry, poses: Sequence[Pose], rng: np.random.Generator | None
) -> list[Array]:
    """The part of the scan that each pose gives. Shifts need evenly spaced bins."""
    parts, left = [], 1.0
    for pose in poses:
        part = kept(values, min(pose.share / left, 1), rng)
        values, left = values - part, left - pose.share
        if pose.turn_rad:
            steps = pose.turn_rad / np.pi * geometry.views
            further = kept(part, steps % 1, rng)
            part = _turned(part - further, math.floor(steps)) + _turned(further, math.floor(steps) + 1)
        if any(pose.shift_xy_mm):
            x, y = pose.shift_xy_mm
            bins = (x * np.cos(geometry.angles_rad) + y * np.sin(geometry.angles_rad)) / geometry.bin_mm
            further, whole = kept(part, bins[:, None] % 1, rng), np.floor(bins).astype(int)
            part = _shifted(part - further, whole) + _shifted(further, whole + 1)
        parts.append(part)
    return parts


def _turned(values: Array, steps: int) -> Array:
    """Views that pass 180 degrees come back mirrored about the axis."""
    _, views, bins = values.shape
    mirrored = values[:, :, (2 * (bins // 2) - np.arange(bins)) % bins]
    return np.concatenate([values, mirrored], 1)[:, (np.arange(views) - steps) % (2 * views)]


def _shifted(values: Array, steps: np.ndarray) -> Array:
    source = np.arange(values.shape[2]) - steps[:, None]
    inside = (source >= 0) & (source < values.shape[2])
    return np.take_along_axis(values, (source * inside)[None], 2) * inside

"""Artefacts made by changing a sinogram."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Pose
from petgan.core.image import scanner_to_lps
from petgan.core.sinogram import Correction, Sinogram
from petgan.corrections.attenuation_map import on_scanner_axes
from petgan.corrections.scan import LoadOptions, Rebinning, load_scan
from petgan.corrections.timing import fill_gaps
from petgan.operators.planar import project
from petgan.simulation import degrade
from petgan.simulation.artefact_cases import Case, Outcome, as_frame, in_counts
from petgan.simulation.settings import ArtefactOptions, ScannerSettings
from petgan.simulation.sources import read_mu_map


class SinogramSource:
    def __init__(self, path: Path, options: ArtefactOptions) -> None:
        self.path, self.options = path, options
        if any(options.cavities) or any(options.wedge):
            raise self._cannot("cavities or a wedge, because each bin sums the activity along a whole line")
        if options.scanner != ScannerSettings() or options.frame:
            raise PetganError(f"{path}: a sinogram brings its own scanner and frames. Leave out the options for them.")
        self.scan = load_scan(path, LoadOptions(rebinning=Rebinning.SSRB))
        typical, *other_beds = self.scan[self.scan.reference]
        if other_beds:
            raise PetganError(f"{path}: has several bed positions. Give the sinogram of one.")
        if options.as_frames and len(self.scan) > 1:
            raise PetganError(f"{path}: is in frames already. Leave out --as-frames.")
        self.files, self.notes = tuple(self.scan.files), dict.fromkeys(typical.info.notes)
        self.survival = self._survival(typical) if options.attenuate else None

    def _cannot(self, what: str) -> PetganError:
        return PetganError(f"{self.path}: a sinogram cannot carry {what}. Give an image, such as its reconstruction.")

    def _survival(self, typical: Sinogram) -> Array:
        if self.options.mu_map:
            per_cm, files = read_mu_map(self.options.mu_map)
            self.files += files
            per_mm, _ = on_scanner_axes(per_cm, typical.geometry, typical.info)
            paths = project(per_mm, typical.geometry.bin_mm, typical.geometry)
            if not paths.any():
                raise PetganError(f"{self.options.mu_map}: it lies outside the scan. Give this scan's map.")
            return np.exp(-paths)
        from petgan.corrections.attenuation import water_inside

        self.notes["Attenuation is that of water inside the emission outline."] = None
        if Correction.ATTENUATION not in typical.info.corrections:
            self.notes["The header does not say that attenuation was corrected. If not, it is now there twice."] = None
        try:
            water = water_inside(typical)
            return np.exp(-project(water.mu_per_mm, water.pixel_mm, typical.geometry))
        except PetganError:
            raise PetganError(f"{self.path}: shows no outline to fill with water. Give a map with --mu-map.") from None

    def _poses(self, case: Case, like: Sinogram) -> list[Pose]:
        """Turns are on the scanner's axes already. Rigid moves are in the patient's."""
        axes, poses = scanner_to_lps(like.info.patient_position), []
        for number, (move, share) in enumerate(zip(case.moves, case.shares, strict=True)):
            if any(move.degrees[:2]) or move.shift_mm[2]:
                raise self._cannot("a move out of its planes, which needs lines that a 2D stack does not hold")
            if any(move.shift_mm) and like.geometry.arc_radius_mm is not None:
                raise self._cannot("a shift while its bins are unevenly spaced")
            handedness = 1 if number <= case.turns else np.linalg.det(axes[:2, :2])
            x, y, _ = (axes.T @ move.shift_mm).tolist()
            poses.append(Pose(share, handedness * math.radians(move.degrees[2]), (x, y)))
        return poses

    def make(self, case: Case) -> Outcome:
        facts: dict[str, Any] = {}
        poses = self._poses(case, self.scan[self.scan.reference][0])
        raw: list[Sinogram] = []

        def finished() -> Iterator[Sinogram]:
            for frame in self._frames(case, poses, facts):
                result = self._finished(frame, poses)
                if result is not frame and len(self.scan) == len(poses) == 1:
                    raw.append(frame)
                yield result

        return Outcome(finished(), facts, raw=raw)

    def _frames(self, case: Case, poses: list[Pose], facts: dict[str, Any]) -> Iterator[Sinogram]:
        """Two passes: the first finds how many counts the other artefacts leave, and the second keeps a share."""

        def degraded() -> Iterator[tuple[Sinogram, bool]]:
            rng = np.random.default_rng([self.options.seed, 0])
            for (frame,) in self.scan:
                yield from self._degraded(frame, poses, rng)

        if case.counts is None:
            yield from (frame for frame, _ in degraded())
            return
        sums = [(float(f.values.sum(dtype=np.float64)), self._exposure(f, whole), whole) for f, whole in degraded()]
        available, counted = sum(total * exposure for total, exposure, _ in sums), all(whole for *_, whole in sums)
        if not available > 0 or (counted and case.counts > available):
            raise PetganError(f"{self.path}: has {max(available, 0):,.0f} counts to thin. Give --counts below that.")
        rng, share = np.random.default_rng([self.options.seed, 1]), case.counts / available
        facts |= {"noise": "binomial thinning", "share_kept": share} if counted else {"noise": "poisson"}
        facts["counts_written"] = 0
        for (frame, _), (_, exposure, _) in zip(degraded(), sums, strict=True):
            scale, plain = share * exposure, counted and frame.multiplier is None
            values = degrade.kept(frame.values, scale, rng) if counted else degrade.poisson(frame.values, scale, rng)
            multiplier = np.ones((1, 1, 1), np.float32) if frame.multiplier is None else frame.multiplier
            background = None if frame.background is None else frame.background * np.float32(scale)
            facts["counts_written"] += round(values.sum(dtype=np.float64))
            noisy = replace(frame, values=values, background=background)
            yield noisy if plain else replace(noisy, multiplier=multiplier / np.float32(scale))
        if not counted:
            self.notes["The values are not whole counts, so new noise is added to any that they hold."] = None

    @staticmethod
    def _exposure(frame: Sinogram, whole: bool) -> float:
        """Values per second stand for more counts in a longer frame."""
        rate = not whole and frame.multiplier is None and Correction.FRAME_LENGTH in frame.info.corrections
        return (frame.info.duration_s or 1.0) if rate else 1.0

    def _degraded(
        self, frame: Sinogram, poses: list[Pose], rng: np.random.Generator
    ) -> Iterator[tuple[Sinogram, bool]]:
        """The frame with attenuation and motion, and whether its values are whole counts."""
        even = frame.background is None and (frame.multiplier is None or np.ptp(frame.multiplier) == 0)
        size = degrade.count_size(frame.values) if frame.values.any() else 1.0
        if even or not size:
            frame = self._in_own_counts(frame, size)
        dealer = rng if size else None
        if self.survival is not None:
            info = replace(frame.info, corrections=frame.info.corrections - {Correction.ATTENUATION})
            background = None if frame.background is None else frame.background * self.survival
            frame = replace(
                frame, values=degrade.kept(frame.values, self.survival, dealer), background=background, info=info
            )
        if size and not even:  # the corrections belong to the detectors, so the move must wait until they are applied
            yield frame, True
        else:
            yield from ((part, bool(size)) for part in self._moved(frame, poses, dealer))

    @staticmethod
    def _in_own_counts(frame: Sinogram, size: float | None) -> Sinogram:
        if not size:
            return Sinogram(fill_gaps(frame), frame.geometry, frame.info)
        worth = size * (1.0 if frame.multiplier is None else float(frame.multiplier.flat[0]))
        counts = np.rint(frame.values / np.float32(size))
        return (
            Sinogram(counts, frame.geometry, frame.info) if worth == 1 else in_counts(counts, worth, frame, frame.info)
        )

    def _moved(self, frame: Sinogram, poses: list[Pose], dealer: np.random.Generator | None) -> Iterator[Sinogram]:
        parts = degrade.in_poses(frame.values, frame.geometry, poses, dealer) if len(poses) > 1 else [frame.values]
        if not self.options.as_frames:
            yield replace(frame, values=np.sum(parts, 0))
            return
        shares, worth = (
            tuple(pose.share for pose in poses),
            1.0 if frame.multiplier is None else frame.multiplier.item(),
        )
        for number, (part, share) in enumerate(zip(parts, shares, strict=True)):
            yield in_counts(part, worth / share, frame, as_frame(frame.info, shares, number))

    def _finished(self, frame: Sinogram, poses: list[Pose]) -> Sinogram:
        """Apply any corrections that differ between bins, and then the move that waited for them."""
        if frame.background is None and (frame.multiplier is None or frame.multiplier.size == 1):
            return frame
        self.notes["The counts came with corrections, which were applied last to make sinogram.hs."] = None
        if self.options.as_frames:
            raise PetganError(f"{self.path}: its counts have corrections to apply. Leave out --as-frames.")
        (corrected,) = self._moved(Sinogram(fill_gaps(frame), frame.geometry, frame.info), poses, None)
        return corrected

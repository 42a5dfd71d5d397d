"""One case of `simulate-artefacts`, made from an image by scanning it, or from a sinogram by changing it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from petgan.errors import PetganError
from petgan.geometry import Array, Pose
from petgan.image import Image, scanner_to_lps, to_patient
from petgan.physics.attenuation_map import on_scanner_axes
from petgan.physics.corrections import fill_gaps
from petgan.physics.projector import project
from petgan.physics.rigid import Move
from petgan.recon.methods import choose_grid
from petgan.simulation import degrade
from petgan.simulation.acquisition import Protocol
from petgan.simulation.brain import brain
from petgan.simulation.defects import cut_cavities, cut_wedge
from petgan.simulation.settings import ArtefactOptions, ScannerSettings
from petgan.simulation.subjects import Subject, from_images, nema
from petgan.sinogram import Correction, ScanInfo, Sinogram
from petgan.workflows.load import LoadOptions, Rebinning, load_scan
from petgan.workflows.simulate_sources import Placed, place_image, read_mu_map, set_up

SCAN_S = 600.0  # the length given to a scan that is cut into frames and states none
_ROOM_MM = 40  # of anatomy past each end of the stack, for a move to bring in


@dataclass(frozen=True)
class Case:
    counts: float | None
    moves: tuple[Move, ...]  # the reference pose, then the turns, then the rigid moves
    shares: tuple[float, ...]
    turns: int
    cavities: int
    wedge_deg: float


@dataclass(frozen=True, eq=False)
class Outcome:
    frames: Iterable[Sinogram]
    facts: dict[str, Any]  # complete once `frames` has been read
    truth: Image | None = None  # at the reference pose
    moved: Image | None = None  # the mean over the poses


def _in_counts(counts: Array, count_size: float, like: Sinogram, info: ScanInfo) -> Sinogram:
    """Counts and what each is worth. The file keeps them apart."""
    return Sinogram(counts, like.geometry, info, np.full((1, 1, 1), count_size, np.float32))


def _as_frame(info: ScanInfo, shares: tuple[float, ...], number: int) -> ScanInfo:
    whole_s = info.duration_s or SCAN_S
    return replace(
        info,
        frame_start_s=round((info.frame_start_s or 0) + whole_s * sum(shares[:number]), 3),
        duration_s=round(whole_s * shares[number], 3),
        corrections=info.corrections | {Correction.FRAME_LENGTH, Correction.DECAY},
    )


class ImageSource:
    def __init__(self, source: str | Path, options: ArtefactOptions) -> None:
        self.options = options
        if isinstance(source, str) and source.lower() in ("brain", "nema"):
            self.placed = self._built_in(source.lower())
        else:
            self.placed = place_image(Path(source), options.frame, options.mu_map, options.attenuate, options.scanner)
        self.files, self.notes = self.placed.files, self.placed.notes

    def _built_in(self, name: str) -> Placed:
        if self.options.mu_map:
            raise PetganError(f"--mu-map: '{name}' has its own attenuation map. Leave it out.")
        setup = set_up(self.options.scanner)
        extra = 2 * math.ceil(_ROOM_MM / setup.geometry.plane_mm) * bool(self.options.rigid)
        longer = replace(setup.geometry, planes=setup.geometry.planes + extra)
        anatomy_rng = np.random.default_rng(self.options.seed).spawn(1)[0]
        activity, mu = (nema(longer) if name == "nema" else brain(longer, anatomy_rng).subject()).images()
        return Placed(activity, mu if self.options.attenuate else replace(mu, values=0 * mu.values), setup)

    def make(self, case: Case) -> Outcome:
        options, placed, geometry = self.options, self.placed, self.placed.setup.geometry
        _, noise_rng, cavity_rng, wedge_rng = np.random.default_rng(options.seed).spawn(4)
        activity, facts = self._with_defects(case, cavity_rng, wedge_rng)
        frames, first, mean = [], None, None
        subjects = from_images(activity, placed.mu_per_mm, geometry, case.moves)
        for number, (subject, share) in enumerate(zip(subjects, case.shares, strict=True)):
            first, mean = first or subject, share * subject.activity + (0 if mean is None else mean)
            frames.append(self._expected(subject))
        assert first is not None and mean is not None
        info = placed.setup.describe(frames[0].info, placed.centre_lps_mm)
        if options.attenuate:
            info = replace(info, corrections=info.corrections - {Correction.ATTENUATION})
        shares = case.shares if options.as_frames else (1.0,)
        values = [frame.values for frame in frames]
        if not options.as_frames:
            values = [sum(np.float32(share) * part for share, part in zip(case.shares, values, strict=True))]
        total = sum(share * float(part.sum(dtype=np.float64)) for share, part in zip(shares, values, strict=True))
        if not total > 0:
            raise PetganError("No activity is left in the scanner's field. Give smaller moves or more --planes.")
        written = []
        for number, (share, part) in enumerate(zip(shares, values, strict=True)):
            frame_info = _as_frame(info, shares, number) if options.as_frames else info
            if case.counts is None:
                written.append(Sinogram(part, geometry, frame_info))
            else:
                scale = share * case.counts / total
                written.append(_in_counts(degrade.poisson(part, scale, noise_rng), 1 / scale, frames[0], frame_info))
        if case.counts:
            facts |= {"noise": "poisson", "counts_written": round(sum(f.values.sum(dtype=np.float64) for f in written))}
        grid = choose_grid(written[:1])
        truth, moved = (
            to_patient(first.on_grid(grid, volume), grid.pixel_mm, geometry.plane_mm, info)
            for volume in (first.activity, mean)
        )
        return Outcome(written, facts, truth, moved if len(case.moves) > 1 else None)

    def _expected(self, subject: Subject) -> Sinogram:
        """The noise-free scan, with its attenuation left in."""
        protocol = Protocol(subject.geometry, self.placed.setup.psf_fwhm_mm)
        scan = subject.scan(protocol, np.random.default_rng(0), self.options.attenuate)
        return Sinogram(scan.expected_trues, subject.geometry, scan.sinogram.info)

    def _with_defects(
        self, case: Case, cavity_rng: np.random.Generator, wedge_rng: np.random.Generator
    ) -> tuple[Image, dict[str, Any]]:
        activity, geometry, facts = self.placed.activity, self.placed.setup.geometry, {}
        half_length_mm, centre = geometry.planes * geometry.plane_mm / 2, np.array(self.placed.centre_lps_mm)
        if case.wedge_deg:
            activity, wedge = cut_wedge(activity, case.wedge_deg, half_length_mm, wedge_rng)
            facts["wedge"] = vars(wedge) | {"apex_lp_mm": (centre[:2] + wedge.apex_lp_mm).round(2).tolist()}
        if case.cavities:
            activity, balls = cut_cavities(activity, case.cavities, self.options.cavity_mm, half_length_mm, cavity_rng)
            facts["cavities"] = [
                vars(b) | {"centre_lps_mm": (centre + b.centre_lps_mm).round(2).tolist()} for b in balls
            ]
        return activity, facts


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
        from petgan.recon.attenuation import water_paths

        self.notes["Attenuation is that of water inside the emission outline."] = None
        if Correction.ATTENUATION not in typical.info.corrections:
            self.notes["The header does not say that attenuation was corrected. If not, it is now there twice."] = None
        try:
            return np.exp(-water_paths(typical))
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
        return Outcome(self._frames(case, poses, facts), facts)

    def _frames(self, case: Case, poses: list[Pose], facts: dict[str, Any]) -> Iterator[Sinogram]:
        """Two passes: the first finds how many counts the other artefacts leave, and the second keeps a share."""

        def degraded() -> Iterator[tuple[Sinogram, bool]]:
            rng = np.random.default_rng([self.options.seed, 0])
            for (frame,) in self.scan:
                yield from self._degraded(frame, poses, rng)

        if case.counts is None:
            yield from (self._finished(frame, poses) for frame, _ in degraded())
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
            yield self._finished(noisy if plain else replace(noisy, multiplier=multiplier / np.float32(scale)), poses)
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
            Sinogram(counts, frame.geometry, frame.info) if worth == 1 else _in_counts(counts, worth, frame, frame.info)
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
            yield _in_counts(part, worth / share, frame, _as_frame(frame.info, shares, number))

    def _finished(self, frame: Sinogram, poses: list[Pose]) -> Sinogram:
        """Apply any corrections that differ between bins, and then the move that waited for them."""
        if frame.background is None and (frame.multiplier is None or frame.multiplier.size == 1):
            return frame
        self.notes["The counts came with corrections, which were applied last, so the result is not whole counts."] = (
            None
        )
        if self.options.as_frames:
            raise PetganError(f"{self.path}: its counts have corrections to apply. Leave out --as-frames.")
        (corrected,) = self._moved(Sinogram(fill_gaps(frame), frame.geometry, frame.info), poses, None)
        return corrected

"""Choose and run the corrections that need no anatomical image, and write what they found."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from petgan.core.data import AttenuationMap
from petgan.core.dead_bins import fill_gaps
from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Pose
from petgan.core.image import to_patient
from petgan.core.progress import Progress, part
from petgan.core.sinogram import Correction, Sinogram, noted
from petgan.corrections.attenuation import estimate_attenuation
from petgan.corrections.motion import blind
from petgan.corrections.motion.frames import Series, combine, follow
from petgan.corrections.motion.trace import TraceRow, motion_notes, trace_rows, write_trace
from petgan.corrections.motion.turn import undo_poses
from petgan.corrections.settings import CorrectionOptions
from petgan.corrections.timing import calibrate
from petgan.io.nifti import write_nifti
from petgan.io.preview import write_preview
from petgan.operators.planar import project


class Mapped(Sequence):
    """`function` of each item, worked out when it is asked for."""

    def __init__(self, items: Any, function: Callable[[Any], Any]) -> None:
        self._items, self._function = items, function

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._function(self._items[range(len(self))[index]])


@dataclass(frozen=True, eq=False)
class Corrected:
    frames: Sequence[Sinogram]
    attenuation: AttenuationMap | None = None  # if it was estimated
    trace: Sequence[TraceRow] = ()  # if motion was followed through frames

    def write(self, folder: Path) -> None:
        if (estimate := self.attenuation) is not None:
            first = self.frames[0]
            info = replace(first.info, units="1/cm")
            image = to_patient(10 * estimate.mu_per_mm, estimate.pixel_mm, first.geometry.plane_mm, info)
            write_nifti(folder / "attenuation_map.nii.gz", image)
            write_preview(folder / "attenuation_map.png", image, "Estimated attenuation")
        if self.trace:
            write_trace(folder / "motion.csv", folder / "motion.png", self.trace)


def correct(
    frames: Sequence[Sinogram],
    options: CorrectionOptions,
    psf_fwhm_mm: float,
    source_name: str,
    progress: Progress | None = None,
    *,
    mu_map: AttenuationMap | None = None,
    device: str = "cpu",
) -> Corrected:
    """Motion correction merges the frames into one. `mu_map` is the map that they were corrected with."""
    steps = _Steps(options, psf_fwhm_mm, device)
    try:
        if options.attenuation and Correction.ATTENUATION in frames[0].info.corrections:
            raise PetganError("attenuation is already corrected, by the header or an option. Leave out `attenuation`.")
        if options.reference_frame is not None and not 1 <= options.reference_frame <= len(frames):
            raise PetganError(f"has no frame {options.reference_frame}. Give 1 to {len(frames)}.")
        if options.motion and len(frames) > 1 and not options.turns:
            return steps.follow_frames(frames, mu_map, progress)
        total = frames[0] if len(frames) == 1 else Series(frames).total
        attenuation, frames = steps.attenuate([total] if options.motion else frames, total)
        return Corrected([steps.rotate_back(frames[0])] if options.motion else frames, attenuation)
    except PetganError as error:
        raise (error if source_name in str(error) else PetganError(f"{source_name}: {error}")) from None


@dataclass(frozen=True)
class _Steps:
    options: CorrectionOptions
    psf_fwhm_mm: float
    device: str

    def attenuate(
        self, frames: Sequence[Sinogram], evidence: Sinogram
    ) -> tuple[AttenuationMap | None, Sequence[Sinogram]]:
        """If it is asked for: the map that `evidence` shows, and the frames corrected with it."""
        if not self.options.attenuation:
            return None, frames
        estimate, note = estimate_attenuation(evidence, self.psf_fwhm_mm, self.options, self.device)
        factors = np.exp(project(estimate.mu_per_mm, estimate.pixel_mm, evidence.geometry, device=self.device))
        corrected = Mapped(frames, lambda frame: _with_attenuation(frame, factors, note))
        return estimate, list(corrected) if len(frames) == 1 else corrected

    def rotate_back(self, sinogram: Sinogram) -> Sinogram:
        """The sinogram with the given rotations undone, or the one that it shows beyond doubt."""
        poses = [Pose(turn.share, math.radians(turn.degrees), turn.shift_xy_mm) for turn in self.options.turns]
        origin = "as given"
        if not poses:
            evidence = blind.find_turn(fill_gaps(sinogram), sinogram.geometry)
            if not evidence.convincing:
                advice = "Frames or list mode show smaller moves, and `turns` takes a known one."
                return noted(sinogram, f"No motion was corrected, and the data are unchanged: {evidence}. {advice}")
            poses, origin = [evidence.pose], f"estimated from the data ({evidence})"
        reference = Pose(share=1 - sum(pose.share for pose in poses))
        still = undo_poses(sinogram, (reference, *poses), self.psf_fwhm_mm, self.device)
        return _marked(still, Correction.MOTION, f"Motion was modelled as {' '.join(map(_typed, poses))}, {origin}.")

    def follow_frames(
        self, frames: Sequence[Sinogram], mu_map: AttenuationMap | None, progress: Progress | None
    ) -> Corrected:
        series, estimate, reference = Series(frames, self.device), None, self.options.reference_frame
        motion = follow(series, reference and reference - 1, part(progress, 0, 0.6))
        if self.options.attenuation:
            estimate, frames = self.attenuate(frames, series.summed(motion.members(0)))
            series, mu_map = Series(frames, self.device), estimate
        combined = noted(combine(series, motion, mu_map, part(progress, 0.6, 1)), *motion_notes(motion))
        if len(motion.poses) > 1:
            unmoved = not mu_map and Correction.ATTENUATION in combined.info.corrections
            note = "Each frame keeps the attenuation correction it came with. With `mu_map`, the map would move too."
            combined = _marked(combined, Correction.MOTION, *[note] * unmoved)
        return Corrected([combined], estimate, trace_rows(series.infos, motion))


def _with_attenuation(frame: Sinogram, factors: Array, note: str) -> Sinogram:
    multiplier = factors if frame.multiplier is None else factors * frame.multiplier
    return calibrate(_marked(replace(frame, multiplier=multiplier), Correction.ATTENUATION, note))


def _marked(sinogram: Sinogram, done: Correction, *notes: str) -> Sinogram:
    return noted(replace(sinogram, info=replace(sinogram.info, corrections=sinogram.info.corrections | {done})), *notes)


def _typed(pose: Pose) -> str:
    shift = ",{:.1f},{:.1f}".format(*pose.shift_xy_mm) if any(pose.shift_xy_mm) else ""
    return f'`turns="{math.degrees(pose.turn_rad):.1f},{pose.share:.3g}{shift}"`'

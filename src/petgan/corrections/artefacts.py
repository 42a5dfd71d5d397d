"""`--correct`: choose and run the corrections that need no anatomical image, and write what they found."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Pose
from petgan.core.image import to_patient
from petgan.core.progress import Progress, part
from petgan.core.sinogram import Correction, Sinogram
from petgan.corrections.attenuation import AttenuationMap, estimate_attenuation, with_attenuation
from petgan.corrections.settings import CorrectionOptions
from petgan.corrections.timing import fill_gaps, noted
from petgan.io.nifti import write_nifti
from petgan.io.preview import write_preview

if TYPE_CHECKING:
    from petgan.corrections.motion.frames import Series
    from petgan.corrections.motion.trace import TraceRow
    from petgan.corrections.motion.tracking import Track

OUTPUTS = ("attenuation_map.nii.gz", "attenuation_map.png", "motion.csv", "motion.png")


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
        if self.attenuation is not None:
            first, estimate = self.frames[0], self.attenuation
            info = replace(first.info, units="1/cm")
            image = to_patient(10 * estimate.mu_per_mm, estimate.pixel_mm, first.geometry.plane_mm, info)
            write_nifti(folder / OUTPUTS[0], image)
            write_preview(folder / OUTPUTS[1], image, "Estimated attenuation")
        if self.trace:
            from petgan.corrections.motion.trace import write_trace

            write_trace(folder / OUTPUTS[2], folder / OUTPUTS[3], self.trace)


def correct(
    frames: Sequence[Sinogram],
    options: CorrectionOptions,
    psf_fwhm_mm: float,
    source_name: str,
    progress: Progress | None = None,
    *,
    mu_map: tuple[Array, float] | None = None,
) -> Corrected:
    """Motion correction merges the frames into one. `mu_map` is the map they were corrected with, and its pixel."""
    if options.attenuation and Correction.ATTENUATION in frames[0].info.corrections:
        raise PetganError(
            f"{source_name}: attenuation is already corrected, by the header's account or by an option. "
            "Leave out --correct attenuation."
        )
    if options.reference_frame is not None and not 1 <= options.reference_frame <= len(frames):
        raise PetganError(f"{source_name}: has no frame {options.reference_frame}. Give 1 to {len(frames)}.")
    try:
        if options.motion and len(frames) > 1 and not options.turns:
            return _follow_frames(frames, options, psf_fwhm_mm, AttenuationMap(*mu_map) if mu_map else None, progress)
        attenuation = None
        if options.motion:
            frames = [_total(frames)]
        if options.attenuation:
            attenuation, frames = _attenuated(frames, _total(frames), options, psf_fwhm_mm)
        return Corrected([_turned(frames[0], options, psf_fwhm_mm)] if options.motion else frames, attenuation)
    except PetganError as error:
        if source_name in str(error):
            raise
        raise PetganError(f"{source_name}: {error}") from None


def _total(frames: Sequence[Sinogram]) -> Sinogram:
    if len(frames) == 1:
        return frames[0]
    from petgan.corrections.motion.frames import Series

    return Series(frames).total


def _attenuated(
    frames: Sequence[Sinogram], evidence: Sinogram, options: CorrectionOptions, psf_fwhm_mm: float
) -> tuple[AttenuationMap, Sequence[Sinogram]]:
    attenuation, factors = estimate_attenuation(evidence, psf_fwhm_mm, options.skull)
    corrected = Mapped(frames, lambda frame: with_attenuation(frame, factors, attenuation.note))
    return attenuation, list(corrected) if len(frames) == 1 else corrected


def _marked(sinogram: Sinogram, *notes: str) -> Sinogram:
    info = replace(sinogram.info, corrections=sinogram.info.corrections | {Correction.MOTION})
    return noted(replace(sinogram, info=info), *notes)


def _turned(sinogram: Sinogram, options: CorrectionOptions, psf_fwhm_mm: float) -> Sinogram:
    """The sinogram with the given turns undone, or the one that it shows beyond doubt."""
    from petgan.corrections.motion.turn import undo_poses

    poses = [Pose(turn.share, math.radians(turn.degrees), turn.shift_xy_mm) for turn in options.turns]
    origin = "as given"
    if not poses:
        from petgan.corrections.motion.blind import MIN_DIRECTION, MIN_RIPPLE, find_turn

        evidence = find_turn(fill_gaps(sinogram), sinogram.geometry)
        scores = (
            f"evidence for a turn {evidence.ripple:.1f} and for its direction {evidence.direction:.1f}, "
            f"where {MIN_RIPPLE:g} and {MIN_DIRECTION:g} are needed"
        )
        if not evidence.convincing:
            advice = "Frames or list mode show smaller moves, and --turn takes a known one."
            return noted(sinogram, f"No motion was corrected, and the data are unchanged: {scores}. {advice}")
        poses, origin = [evidence.pose], f"estimated from the data ({scores})"
    spelled = " ".join(map(_as_option, poses))
    reference = Pose(share=1 - sum(pose.share for pose in poses))
    still = undo_poses(sinogram, (reference, *poses), psf_fwhm_mm)
    return _marked(still, f"Motion was modelled as {spelled}, {origin}.")


def _as_option(pose: Pose) -> str:
    shift = ",{:.1f},{:.1f}".format(*pose.shift_xy_mm) if any(pose.shift_xy_mm) else ""
    return f"--turn {math.degrees(pose.turn_rad):.1f},{pose.share:.3g}{shift}"


def _follow_frames(
    frames: Sequence[Sinogram],
    options: CorrectionOptions,
    psf_fwhm_mm: float,
    mu_map: AttenuationMap | None,
    progress: Progress | None,
) -> Corrected:
    from petgan.corrections.motion.frames import Series, combine, follow

    series, estimate = Series(frames), None
    reference = None if options.reference_frame is None else options.reference_frame - 1
    motion = follow(series, reference, part(progress, 0, 0.6))
    if options.attenuation:
        at_home = series.summed([n for n, group in enumerate(motion.groups) if not group])
        estimate, frames = _attenuated(frames, at_home, options, psf_fwhm_mm)
        series = Series(frames)
    combined = combine(series, motion, estimate or mu_map, part(progress, 0.6, 1))
    moved = len(motion.poses) > 1
    notes = _motion_notes(motion)
    if moved and not (estimate or mu_map) and Correction.ATTENUATION in combined.info.corrections:
        notes.append("Each frame keeps the attenuation correction it came with. With --mu-map, the map would move too.")
    return Corrected([(_marked if moved else noted)(combined, *notes)], estimate, _trace(series, motion))


def _motion_notes(motion: Track) -> list[str]:
    count, lost = len(motion.groups), sum(matrix is None for matrix in motion.measured)
    if len(motion.poses) > 1:
        largest = max(mm for mm in motion.displacements_mm if math.isfinite(mm))
        notes = [
            f"Motion: {count} frames in {len(motion.poses)} poses, up to {largest:.1f} mm apart, were combined at the "
            f"pose of frame {motion.groups.index(0) + 1}."
        ]
    else:
        notes = [f"No motion stands out from the noise, so the {count} frames were combined as they are."]
    if lost:
        notes.append(
            f"{lost} of {count} frames show too little to register, and take the pose of their nearest neighbour. "
            "Longer frames may help."
        )
    if motion.in_plane:
        notes.append("The stack is too thin to show moves out of its plane, so only those within it were sought.")
    return notes


def _trace(series: Series, motion: Track) -> list[TraceRow]:
    from petgan.corrections.motion.trace import TraceRow
    from petgan.operators.rigid import Move

    rows = []
    for n, (info, matrix) in enumerate(zip(series.infos, motion.measured, strict=True)):
        move = None if matrix is None else Move.from_scanner(matrix, info.patient_position)
        values = (math.nan,) * 6 if move is None else (*move.degrees, *move.shift_mm)
        figures = (round(v, 3) + 0.0 for v in (*values, motion.displacements_mm[n], motion.errors_mm[n]))
        rows.append(TraceRow(n + 1, info.frame_start_s, info.duration_s, motion.groups[n], *figures))
    return rows

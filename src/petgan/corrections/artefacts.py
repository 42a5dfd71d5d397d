"""Choose and run the corrections that need no anatomical image, and write what they found."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from petgan.core.data import SCALE, AttenuationMap, ProjectionData
from petgan.core.dead_bins import fill_gaps
from petgan.core.errors import PetganError
from petgan.core.geometry import Coordinates, Pose
from petgan.core.image import Image, to_patient
from petgan.core.progress import Progress, part
from petgan.core.sinogram import Correction, Sinogram, noted
from petgan.corrections.attenuation import estimate_attenuation
from petgan.corrections.motion.blind import find_turn
from petgan.corrections.motion.frames import Series, holds_counts
from petgan.corrections.motion.merging import merged
from petgan.corrections.motion.moving import Moving, head_outline, moved_map
from petgan.corrections.motion.trace import TraceRow, motion_notes, trace_rows, write_trace
from petgan.corrections.mu_map import line_integrals
from petgan.corrections.settings import CorrectionOptions
from petgan.corrections.terms import survival
from petgan.corrections.timing import calibrate
from petgan.io.nifti import write_nifti
from petgan.io.preview import write_preview
from petgan.operators.rigid import pose_matrix

Held = tuple[list[int], Coordinates | None]  # frames that share a pose, and its move from the reference pose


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
    frames: Sequence[ProjectionData | Moving]
    attenuation: Image | None = None  # in 1/cm, if it was estimated
    trace: Sequence[TraceRow] = ()  # if motion was followed through frames

    def write(self, folder: Path) -> None:
        if self.attenuation:
            write_nifti(folder / "attenuation_map.nii.gz", self.attenuation)
            write_preview(folder / "attenuation_map.png", self.attenuation, "Estimated attenuation")
        if self.trace:
            write_trace(folder / "motion.csv", folder / "motion.png", self.trace)


def correct(
    frames: Sequence[ProjectionData],
    options: CorrectionOptions,
    psf_fwhm_mm: float,
    rebin: Callable[[ProjectionData], Sinogram],
    finish: Callable[[ProjectionData, bool], ProjectionData] = lambda data, typical: data,
    device: str = "cpu",
    progress: Progress | None = None,
) -> Corrected:
    """Find the outline and the poses in rebinned frames, and apply them to the frames as they were measured.

    Motion correction merges the frames unless they are to be aligned. `finish` adds what depends on the map, such
    as scatter. It is told whether the data are typical of the reference pose.
    """
    if options.reference_frame is not None and not 1 <= options.reference_frame <= len(frames):
        raise PetganError(f"has no frame {options.reference_frame}. Give 1 to {len(frames)}.")
    if options.align_frames and len(frames) == 1:
        raise PetganError("has one frame, so there are none to align. Give `frames`, or leave out `align_frames`.")
    first = frames[0]
    attenuated, mu_map = Correction.ATTENUATION in first.info.corrections, first.mu_map
    if options.attenuation and attenuated:
        raise PetganError("attenuation is already corrected, by the header or an option. Leave out `attenuation`.")
    series, notes, trace, estimate = Series(Mapped(frames, rebin)), list[str](), list[TraceRow](), None
    groups: list[Held] = [(list(range(len(frames))), None)]
    if followed := options.motion and len(frames) > 1 and not options.turns:
        motion = series.follow(options.reference_frame and options.reference_frame - 1, device, part(progress, 0, 1))
        groups = [(motion.members(n), pose if n else None) for n, pose in enumerate(motion.poses)]
        trace, notes = trace_rows(series.infos, motion), list(motion_notes(motion))
        if groups[1:] and attenuated and not mu_map:
            notes.append("Each frame keeps the attenuation correction it came with. With `mu_map`, the map moves too.")
    if options.attenuation:
        at_home = series.mean_of(groups[0][0]) if groups[1:] else series.mean
        mu_map, note = estimate_attenuation(at_home, psf_fwhm_mm, options, device)
        estimate = to_patient(10 * mu_map.mu_per_mm, mu_map.pixel_mm, first.geometry.plane_mm, first.info)
        estimate, notes = replace(estimate, units="1/cm"), [*notes, note]
    mixed: tuple[Pose, ...] = ()
    if options.motion and not followed:
        lone = rebin(_with_map(merged(frames), mu_map)) if mu_map and estimate and not options.turns else series.mean
        mixed, note = _poses_within(lone, options)
        notes.append(note)
    typical = sorted(groups[0][0], key=series.durations.__getitem__)[len(groups[0][0]) // 2]
    merging, moved = options.motion and not options.align_frames and len(frames) > 1, bool(groups[1:] or mixed)
    if moved:
        moves = [*(move for _, move in groups if move is not None), *map(pose_matrix, mixed)]
        support = head_outline(mu_map, moves, first.geometry.plane_mm, series.support) if mu_map else series.support

    def read(held: list[Held], number: int) -> ProjectionData:
        members, move = held[number]
        data = _together(frames, members, series) if merging else frames[members[0]]
        if mu_map and (estimate or move is not None):
            data = _with_map(data, mu_map if move is None else moved_map(mu_map, move, series.support, data.geometry))
        data = finish(_marked(data, Correction.MOTION) if moved else data, typical in members)
        return calibrate(noted(data, *notes))

    def frame(held: list[Held]) -> ProjectionData | Moving:
        if not mixed and all(move is None for _, move in held):
            return read(held, 0)
        times = [sum(series.durations[n] for n in members) for members, _ in held]
        poses = [(time / sum(times), move) for time, (_, move) in zip(times, held, strict=True)]
        return Moving(partial(read, held), poses, support, psf_fwhm_mm, device, mixed)

    move_of = {number: move for members, move in groups for number in members}
    plan = [groups] if merging else [[([number], move_of[number])] for number in range(len(frames))]
    return Corrected([frame(plan[0])] if len(plan) == 1 else Mapped(plan, frame), estimate, trace)


def _together(frames: Sequence[ProjectionData], members: list[int], series: Series) -> ProjectionData:
    """Some of the frames, on the scale of the whole scan and with its timing."""

    def scaled(number: int) -> ProjectionData:
        frame, whole = frames[number], sum(series.durations) / series.durations[number]
        return frame.scaled(whole, SCALE) if holds_counts(frame.info) else frame

    data = merged(map(scaled, members))
    return replace(data, info=series.spanning(data.info))


def _with_map(data: ProjectionData, mu_map: AttenuationMap) -> ProjectionData:
    factors = {
        **data.factors,
        Correction.ATTENUATION: survival(data.layout, partial(line_integrals, mu_map, data.layout)),
    }
    return _marked(replace(data, mu_map=mu_map, factors=factors), Correction.ATTENUATION)


def _marked(data: ProjectionData, done: Correction) -> ProjectionData:
    return replace(data, info=replace(data.info, corrections=data.info.corrections | {done}))


def _poses_within(sinogram: Sinogram, options: CorrectionOptions) -> tuple[tuple[Pose, ...], str]:
    """The given rotations, or the one that a sinogram shows beyond doubt, after the reference pose. And a note."""
    poses, origin = [Pose(t.share, math.radians(t.degrees), t.shift_xy_mm) for t in options.turns], "as given"
    if not poses:
        evidence = find_turn(fill_gaps(sinogram), sinogram.geometry)
        if not evidence.convincing:
            advice = "Frames or list mode show smaller moves, and `turns` takes a known one."
            return (), f"No motion was corrected, and the data are unchanged: {evidence}. {advice}"
        poses, origin = [evidence.pose], f"estimated from the data ({evidence})"
    note = f"Motion was modelled as {' '.join(map(_typed, poses))}, {origin}."
    return (Pose(share=1 - sum(pose.share for pose in poses)), *poses), note


def _typed(pose: Pose) -> str:
    shift = ",{:.1f},{:.1f}".format(*pose.shift_xy_mm) if any(pose.shift_xy_mm) else ""
    return f'`turns="{math.degrees(pose.turn_rad):.1f},{pose.share:.3g}{shift}"`'

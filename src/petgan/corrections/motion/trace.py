"""The head's motion through a scan, in words, as a table and as a plot."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from petgan.core.sinogram import ScanInfo
from petgan.corrections.motion.tracking import Track
from petgan.io.tables import write_csv
from petgan.operators.rigid import Move


class TraceRow(NamedTuple):
    """A frame's move from the reference pose, in LPS. NaN means that it could not be measured."""

    frame: int
    start_s: float | None
    duration_s: float | None
    pose: int  # frames with the same number were moved together; 0 is the reference
    rx_deg: float
    ry_deg: float
    rz_deg: float
    tx_mm: float
    ty_mm: float
    tz_mm: float
    displacement_mm: float
    error_mm: float


def trace_rows(infos: Sequence[ScanInfo], motion: Track) -> list[TraceRow]:
    rows = []
    for n, (info, matrix) in enumerate(zip(infos, motion.measured, strict=True)):
        move = None if matrix is None else Move.from_scanner(matrix, info.patient_position)
        values = (math.nan,) * 6 if move is None else (*move.degrees, *move.shift_mm)
        figures = (round(v, 3) + 0.0 for v in (*values, motion.displacements_mm[n], motion.errors_mm[n]))
        rows.append(TraceRow(n + 1, info.frame_start_s, info.duration_s, motion.groups[n], *figures))
    return rows


def motion_notes(motion: Track) -> Iterator[str]:
    count, lost = len(motion.groups), sum(matrix is None for matrix in motion.measured)
    if len(motion.poses) > 1:
        largest = max(filter(math.isfinite, motion.displacements_mm))
        yield (
            f"Motion: {count} frames in {len(motion.poses)} poses, up to {largest:.1f} mm apart, were brought to the "
            f"pose of frame {motion.members(0)[0] + 1}."
        )
    else:
        yield f"No motion stands out from the noise, so none of the {count} frames was moved."
    if lost:
        yield f"{lost} of {count} frames show too little to register, and take a neighbour's pose. Try longer frames."
    if motion.in_plane:
        yield "The stack is too thin to show moves out of its plane, so only those within it were sought."


def write_trace(table: Path, plot: Path, rows: Sequence[TraceRow]) -> None:
    from matplotlib.figure import Figure

    write_csv(table, TraceRow._fields, rows)
    timed = len({row.start_s for row in rows}) == len(rows)
    at = [((row.start_s or 0) + (row.duration_s or 0) / 2) / 60 if timed else row.frame for row in rows]
    figure = Figure(figsize=(8, 5))
    turns, shifts = figure.subplots(2, sharex=True)
    for axes, column, label in ((turns, "r{}_deg", "Rotation (degrees)"), (shifts, "t{}_mm", "Shift (mm)")):
        for axis, name, marker in zip("xyz", ("x, left", "y, posterior", "z, superior"), "os^", strict=True):
            axes.plot(at, [getattr(row, column.format(axis)) for row in rows], marker=marker, markersize=4, label=name)
        low, high = axes.get_ylim()
        axes.set(ylabel=label, ylim=(min(low, -1), max(high, 1)))
        axes.grid(alpha=0.3)
    turns.set_title("Head motion from the reference pose", loc="left")
    turns.legend(ncols=3, frameon=False, loc="lower right", bbox_to_anchor=(1, 0.98), columnspacing=0.8, handlelength=1)
    shifts.set_xlabel("Time (minutes)" if timed else "Frame")
    figure.savefig(plot, format="png", dpi=110)

"""The head's motion through a scan, as a table and a plot."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from petgan.io.tables import write_csv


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


def write_trace(table: Path, plot: Path, rows: Sequence[TraceRow]) -> None:
    from matplotlib.figure import Figure

    write_csv(table, TraceRow._fields, rows)
    timed = len({row.start_s for row in rows}) == len(rows)
    at = [((row.start_s or 0) + (row.duration_s or 0) / 2) / 60 if timed else row.frame for row in rows]
    figure = Figure(figsize=(8, 5))
    turns, shifts = figure.subplots(2, sharex=True)
    for axes, column, label in ((turns, "r{}_deg", "Turn (degrees)"), (shifts, "t{}_mm", "Shift (mm)")):
        for axis, name, marker in zip("xyz", ("x, left", "y, posterior", "z, superior"), "os^", strict=True):
            axes.plot(at, [getattr(row, column.format(axis)) for row in rows], marker=marker, markersize=4, label=name)
        low, high = axes.get_ylim()
        axes.set(ylabel=label, ylim=(min(low, -1), max(high, 1)))
        axes.grid(alpha=0.3)
    turns.set_title("Head motion from the reference pose", loc="left")
    turns.legend(ncols=3, frameon=False, loc="lower right", bbox_to_anchor=(1, 0.98), columnspacing=0.8, handlelength=1)
    shifts.set_xlabel("Time (minutes)" if timed else "Frame")
    figure.savefig(plot, format="png", dpi=110)

"""The steps of reorganisation, drawn for the plane with the most counts."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from petgan.core.geometry import Array
from petgan.core.reorganisation import Reorganised, whole_turn


def draw_steps(path: Path, values: Array, square: Reorganised) -> None:
    source, plane = square.source, int(values.sum((1, 2)).argmax())
    turn, edges_mm = whole_turn(values[plane : plane + 1], source)
    degrees = np.degrees(source.first_view_rad) + (np.arange(2 * source.views + 1) - 0.5) * 180 / source.views
    steps = (
        (f"1. Corrected, {source.views} x {source.bins}", turn[0, : source.views]),
        ("2. Mirrored to 360\N{DEGREE SIGN}", turn[0]),
        (f"3. Cropped to {2 * square.half_width_mm:.0f} mm", turn[0]),
    )
    figure = Figure(figsize=(14, 4.2), dpi=90)
    panels = figure.subplots(1, 4, gridspec_kw={"left": 0.05, "right": 0.97, "bottom": 0.13, "wspace": 0.3})
    top = float(np.percentile(turn, 99.9)) or float(turn.max()) or 1.0
    for panel, (title, rows) in zip(panels, steps, strict=False):
        panel.pcolorfast(edges_mm, degrees[: len(rows) + 1], rows, cmap="gray_r", vmin=min(0, top), vmax=max(0, top))
        panel.set(title=title, xlabel="s (mm)", ylabel="angle (\N{DEGREE SIGN})", ylim=degrees[[-1, 0]])
    for side in (-1, 1):
        panels[1].axvline(side * square.half_width_mm, color="tab:red", linestyle="--", linewidth=1)
    panels[2].set_xlim(-square.half_width_mm, square.half_width_mm)
    size = square.values.shape[-1]
    shown = panels[3].imshow(square.values[plane], cmap="gray_r", aspect="auto")
    panels[3].set(title=f"4. {size} x {size}, scaled to [-1, 1]", xlabel="column", ylabel="row")
    figure.colorbar(shown, ax=panels[3])
    figure.suptitle(f"Plane {plane + 1} of {source.planes}", x=0.005, ha="left", fontsize=9)
    figure.savefig(path, format="png")

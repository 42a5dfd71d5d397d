"""Pictures of a training run and of a data set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image as Picture
from PIL import ImageDraw

from petgan.core.geometry import Array

_TILE, _CAPTION = 192, 18  # pixels


def write_sheet(path: Path, rows: Sequence[Sequence[tuple[str, Array]]]) -> None:
    """Rows of captioned planes, each from 0 (white) to 1 (black)."""
    page = Picture.new("L", (_TILE * max(map(len, rows)), (_TILE + _CAPTION) * len(rows)), 255)
    draw = ImageDraw.Draw(page)
    for down, row in enumerate(rows):
        for across, (caption, plane) in enumerate(row):
            tile = Picture.fromarray(np.rint(255 - 255 * np.clip(np.nan_to_num(plane), 0, 1)).astype(np.uint8))
            width, height = (max(side * (_TILE - 4) // max(tile.size), 1) for side in tile.size)
            left, top = across * _TILE + 2, down * (_TILE + _CAPTION)
            page.paste(tile.resize((width, height)), (left, top + _CAPTION))
            draw.text((left, top + 4), caption, 0)
    page.save(path, format="PNG")


def write_curves(path: Path, log: Sequence[Mapping[str, float]], panels: Mapping[str, Sequence[str]]) -> None:
    """`panels` names the log's columns under each title. Dotted lines mark the stages."""
    from matplotlib.figure import Figure

    figure = Figure((4.2 * len(panels), 3.6), layout="constrained")
    changes = [row["step"] for row, later in pairwise(log) if row["stage"] != later["stage"]]
    for axes, (title, columns) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for column in columns:
            if points := [(row["step"], row[column]) for row in log if row.get(column, 0) > 0]:
                axes.plot(*zip(*points, strict=True), ".-" if len(points) < 50 else "-", label=column)
        if axes.lines:
            axes.legend(fontsize="small")
            axes.set_yscale("linear" if "SSIM" in title else "log")
        for step in changes:
            axes.axvline(step, color="grey", linestyle=":")
        axes.set(title=title, xlabel="step")
    figure.savefig(path, format="png", dpi=90)

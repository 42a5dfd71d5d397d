"""A picture of several reconstructions beside their truth, with their errors under them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from petgan.core.image import Image


def draw_comparison(path: Path, truth: Image, panels: Sequence[tuple[str, str, Image]]) -> None:
    """The middle slice of each (title, caption, image) on the truth's grid, all on one scale."""
    middle = len(truth.values) // 2
    spans = (np.flatnonzero(truth.values[middle].any(axis)) for axis in (1, 0))
    rows, columns = (slice(max(at[0] - 2, 0), at[-1] + 3) for at in spans)
    window = (middle, rows, columns)
    true = truth.values[window]
    top = 1.15 * float(true.max())
    figure = Figure(figsize=(2.2 * (len(panels) + 1) + 0.8, 5.9), layout="constrained")
    above, below = figure.subplots(2, len(panels) + 1)
    for axes in (*above, *below):
        axes.set(xticks=[], yticks=[], frame_on=False)
    shown = above[0].imshow(true, cmap="gray_r", vmin=0, vmax=top)
    above[0].set_title("Truth\nsimulated", fontsize=11)
    below[0].text(
        0.5, 0.5, "Image minus truth\n\nErrors are relative RMS\nover the whole volume", ha="center", va="center"
    )
    for upper, lower, (title, caption, image) in zip(above[1:], below[1:], panels, strict=True):
        upper.imshow(image.values[window], cmap="gray_r", vmin=0, vmax=top)
        upper.set_title(title, fontsize=11)
        error = lower.imshow(image.values[window] - true, cmap="RdBu_r", vmin=-top / 2, vmax=top / 2)
        lower.set_xlabel(caption, fontsize=12)
    figure.colorbar(shown, ax=list(above), shrink=0.8, pad=0.01, label="activity")
    figure.colorbar(error, ax=list(below), shrink=0.8, pad=0.01, label="difference")
    figure.savefig(path, dpi=110, bbox_inches="tight")

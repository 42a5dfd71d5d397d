"""The figures that matplotlib draws: paired measurements, and images beside their truth."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from petgan.core.image import Image
from petgan.io.report import COLOURS
from petgan.io.tables import WHOLE

ByMethod = Mapping[str, Mapping[str, float]]  # then by subject
MAX_PANELS = 12
_LARGEST = 1e300  # matplotlib cannot draw an axis much longer
_MAX_BARS = 60  # in a panel; beyond this each subject is a line
_STYLE: Any = {"text.parse_math": False, "font.size": 8, "axes.spines.top": False, "axes.spines.right": False}


@rc_context(_STYLE)
def plot_metric(values: Mapping[tuple[str, str], ByMethod], metric: str, regions: Sequence[str]) -> Figure:
    """A panel for each region, with bars for each subject and a colour for each method: the paper's Figure 8."""
    methods = list(dict.fromkeys(method for region in regions for method in values[metric, region]))
    columns = min(len(regions), 3)
    rows = math.ceil(len(regions) / columns)
    figure = Figure((9, 0.5 + (3.2 if columns == 1 else 2.1) * rows), layout="constrained")
    for number, region in enumerate(regions, start=1):
        axes = figure.add_subplot(rows, columns, number)
        _panel(axes, values[metric, region], methods)
        axes.set(title="" if region == WHOLE else _short(region, 40))
        axes.set(ylabel=_short(metric, 30) if (number - 1) % columns == 0 else "")
        axes.yaxis.set_major_locator(MaxNLocator(4))
    patches = [Patch(color=_colour(number)) for number in range(len(methods))]
    names = [_short(method, 28) for method in methods]
    figure.legend(patches, names, loc="outside upper center", ncols=min(len(methods), 7), frameon=False)
    return figure


def _panel(axes: Axes, by_method: ByMethod, methods: list[str]) -> None:
    subjects = sorted({subject for by_subject in by_method.values() for subject in by_subject}, key=_naturally)
    table = np.array([[by_method.get(method, {}).get(s, np.nan) for s in subjects] for method in methods])
    table[np.abs(table) > _LARGEST] = np.nan
    if table.size > _MAX_BARS:
        axes.plot(table, color="0.7", linewidth=0.5)
        for number, row in enumerate(table):
            axes.plot(np.full(len(row), number), row, "o", markersize=3, color=_colour(number))
        axes.set_xticks([])
        return
    width = 0.82 / len(methods)
    for number, row in enumerate(table):
        axes.bar(np.arange(len(subjects)) + (number + 0.5) * width - 0.41, row, width, color=_colour(number))
    names = [_short(subject, 16) for subject in subjects]
    crowded = max(map(len, names)) * len(names) > 32
    axes.set_xticks(range(len(subjects)), names, rotation=35 * crowded, ha="right" if crowded else "center")


def _naturally(name: str) -> tuple[int, str]:
    """P2 before P10."""
    return len(name), name


def _colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _short(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2]}\u2026{text[1 - width // 2 :]}"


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

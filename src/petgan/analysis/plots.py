"""The figures that matplotlib draws: paired measurements, curves, and images beside their truth."""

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

from petgan.analysis.agreement import limits_of_agreement
from petgan.core.geometry import Array, Coordinates
from petgan.core.image import Image
from petgan.io.report import COLOURS
from petgan.io.tables import WHOLE

ByMethod = Mapping[str, Mapping[str, float]]  # then by subject
MAX_PANELS = 15
_LARGEST = 1e300  # matplotlib cannot draw an axis much longer
_MAX_CURVES = 28
_MAX_BARS = 60  # in a panel; beyond this each subject is a line
_STYLE: Any = {"text.parse_math": False, "font.size": 8, "axes.spines.top": False, "axes.spines.right": False}


@rc_context(_STYLE)
def plot_metric(values: Mapping[tuple[str, str], ByMethod], metric: str, regions: Sequence[str]) -> Figure:
    """A panel for each region, with bars for each subject and a colour for each method: the paper's Figure 8."""
    methods = list(dict.fromkeys(method for region in regions for method in values[metric, region]))
    figure, panels = _panels(regions, methods, "", metric)
    for region, axes in panels.items():
        _panel(axes, values[metric, region], methods)
    return figure


@rc_context(_STYLE)
def plot_agreement(
    pairs: Mapping[str, Mapping[str, Coordinates]], metric: str, reference: str, methods: list[str]
) -> Figure:
    """Bland-Altman plots of (subjects, 2) pairs by region and method, with the mean difference and its limits.

    `methods` sets the colours.
    """
    figure, panels = _panels(list(pairs), methods, f"{_short(metric, 22)}: average of both", f"Minus {reference}")
    for region, axes in panels.items():
        axes.axhline(0, color="0.6", linewidth=0.6)
        axes.xaxis.set_major_locator(MaxNLocator(3))
        for method, table in pairs[region].items():
            if np.abs(table).max() < math.sqrt(_LARGEST):
                differences, colour = table[:, 0] - table[:, 1], _colour(methods.index(method))
                axes.plot(table.mean(axis=1), differences, "o", markersize=3, color=colour)
                axes.axhline(differences.mean(), color=colour, linewidth=0.9)
                for limit in limits_of_agreement(table):
                    axes.axhline(limit, color=colour, linewidth=0.7, linestyle="--")
    return figure


@rc_context(_STYLE)
def plot_curves(times_s: Coordinates, means: Mapping[str, Coordinates], units: str) -> Figure:
    figure = Figure((9, 3.8), layout="constrained")
    axes, names = figure.add_subplot(xlabel="Time, min", ylabel=f"Mean, {_short(units, 30)}"), list(means)[:_MAX_CURVES]
    axes.set_prop_cycle(color=COLOURS * 4, linestyle=[style for style in ("-", "--", ":", "-.") for _ in COLOURS])
    lines = [axes.plot(times_s / 60, means[name], marker=".")[0] for name in names]
    title = f"First {len(names)} of {len(means)}" if len(names) < len(means) else None
    labels, columns = [_short(name, 24) for name in names], 1 + len(names) // 18
    figure.legend(lines, labels, loc="outside right upper", ncols=columns, frameon=False, title=title)
    return figure


def _panels(regions: Sequence[str], methods: Sequence[str], across: str, up: str) -> tuple[Figure, dict[str, Axes]]:
    """The margins are set here, in inches, since matplotlib takes longer to find them than to draw."""
    columns = min(len(regions), 3)
    rows, legend_in = math.ceil(len(regions) / columns), 0.2 * math.ceil(len(methods) / 4)
    height_in, panels = 0.4 + legend_in + (3.2 if columns == 1 else 1.9) * rows, {}
    figure = Figure((9, height_in))
    top, bottom = 1 - (0.35 + legend_in) / height_in, 0.75 / height_in
    grid = figure.add_gridspec(rows, columns, left=0.09, right=0.98, top=top, bottom=bottom, wspace=0.28, hspace=0.7)
    for number, region in enumerate(regions):
        panels[region] = axes = figure.add_subplot(grid[number])
        axes.set_title("" if region == WHOLE else _short(region, 36), y=1)
        axes.set(xlabel=across * (number >= len(regions) - columns), ylabel=_short(up, 26) * (number % columns == 0))
        axes.yaxis.set_major_locator(MaxNLocator(4))
    patches, names = [Patch(color=_colour(n)) for n in range(len(methods))], [_short(name, 28) for name in methods]
    figure.legend(patches, names, loc="upper center", ncols=min(len(methods), 4), frameon=False)
    return figure, panels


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
    names = [_short(subject, 12) for subject in subjects]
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
    """The middle slice of each (title, caption, image) on the truth's grid."""
    middle = len(truth.values) // 2
    planes = [(title, caption, image.values[middle]) for title, caption, image in panels]
    plot_planes(truth.values[middle], planes).savefig(path, dpi=110, bbox_inches="tight")


@rc_context({"text.parse_math": False})
def plot_planes(truth: Array, panels: Sequence[tuple[str, str, Array]], aspect: float = 1) -> Figure:
    """Each (title, caption, plane) beside the truth and on its scale, with its error under it."""
    spans = (np.flatnonzero(truth.any(axis)) for axis in (1, 0))
    window = tuple(slice(max(at[0] - 2, 0), at[-1] + 3) if at.size else slice(None) for at in spans)
    true = truth[window]
    top = 1.15 * float(np.abs(true).max()) or 1.0
    width_in = 2.2 * (len(panels) + 1) + 1.2
    figure, right = Figure(figsize=(width_in, 5.9)), 1 - 1.2 / width_in
    margins = dict(left=0.05 / width_in, right=right, top=0.92, bottom=0.06, wspace=0.04, hspace=0.06)
    above, below = figure.subplots(2, len(panels) + 1, gridspec_kw=margins)
    for axes in (*above, *below):
        axes.set(xticks=[], yticks=[], frame_on=False)
    grey: Any = dict(cmap="gray_r", vmin=0, vmax=top, aspect=aspect)
    shown = above[0].imshow(true, **grey)
    above[0].set_title("Truth", fontsize=11)
    below[0].text(
        0.5, 0.5, "Image minus truth\n\nErrors are relative RMS\nover the whole volume", ha="center", va="center"
    )
    for upper, lower, (title, caption, plane) in zip(above[1:], below[1:], panels, strict=True):
        upper.imshow(plane[window], **grey)
        upper.set_title("\n".join(_short(line, 26) for line in title.split("\n")), fontsize=11)
        error = lower.imshow(plane[window] - true, cmap="RdBu_r", vmin=-top / 2, vmax=top / 2, aspect=aspect)
        lower.set_xlabel(caption, fontsize=12)
    for picture, bottom, label in ((shown, 0.55, "activity"), (error, 0.11, "difference")):
        figure.colorbar(picture, figure.add_axes((right + 0.1 / width_in, bottom, 0.1 / width_in, 0.32)), label=label)
    return figure

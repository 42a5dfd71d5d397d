"""Plots of paired measurements, after the paper's Figure 8."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from petgan.analysis.paired import Values
from petgan.io.report import COLOURS
from petgan.io.tables import WHOLE

MAX_PANELS = 12
_MAX_BARS = 60  # in a panel; beyond this each subject is a line
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@rc_context(_STYLE)
def plot_metric(values: Values, metric: str, regions: Sequence[str]) -> Figure:
    """A panel for each region, with a group of bars for each subject and a colour for each method."""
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


def _panel(axes: Axes, by_method: Mapping[str, Mapping[str, float]], methods: list[str]) -> None:
    subjects = sorted({subject for by_subject in by_method.values() for subject in by_subject}, key=_naturally)
    table = np.array([[by_method.get(method, {}).get(s, np.nan) for s in subjects] for method in methods])
    table[np.isinf(table)] = np.nan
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

"""The paper's tables, with its figures beside ours."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from petgan.analysis.options import Alternative
from petgan.analysis.paired import SIGNIFICANCE, Comparison, arrange, compare, pair_by_region
from petgan.analysis.regions.atlas import REGIONS
from petgan.io.report import number
from petgan.io.tables import WHOLE, Row
from petgan.paper import published
from petgan.paper.experiments import GAN, TUNED, Outcome
from petgan.recon.methods import Fbp, Osem, Reconstructor

# For each metric that the paper tests: its heading, its format, and where a method lies if the GAN is the better.
_TESTED = {
    "ssim": ("SSIM", ".3f", Alternative.LESS),
    "psnr": ("PSNR, dB", ".1f", Alternative.LESS),
    "rrmse_mean": ("rRMSE", ".2f", Alternative.GREATER),
    "contrast_percent": ("Contrast recovery, %", ".0f", Alternative.LESS),
    "cnr": ("CNR", ".0f", Alternative.LESS),
}
_SLICE_METRICS = ("ssim", "psnr", "rrmse_mean")


@dataclass(frozen=True)
class Cell:
    ours: str
    paper: str = ""
    bold: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    lines: dict[str, list[Cell]]  # by method


def one_tailed(rows: Sequence[Row]) -> list[Comparison]:
    """The paper's tests: is the GAN better than each other method?"""
    values = arrange(rows)
    return [
        comparison
        for metric, (_, _, side) in _TESTED.items()
        if (chosen := {key: by_method for key, by_method in values.items() if key[0] == metric})
        for comparison in compare(chosen, GAN, side)
    ]


def _table(title: str, header: Sequence[str], rows: Iterable[Row], cells: Callable[[str], list[Cell]]) -> Table:
    """A line of `cells` for each method."""
    return Table(title, list(header), {method: cells(method) for method in dict.fromkeys(row.method for row in rows)})


def _means(title: str, rows: Sequence[Row], metric: str, spec: str) -> Table:
    """Over the subjects, with a column for each region."""
    regions = list(dict.fromkeys(row.region for row in rows if row.metric == metric))
    return _table(title, regions, rows, lambda m: [_cell(_values(rows, m, metric, r), spec) for r in regions])


def _values(rows: Iterable[Row], method: str, metric: str, region: str | None = None) -> list[float]:
    return [r.value for r in rows if (r.method, r.metric) == (method, metric) and region in (None, r.region)]


def _cell(ours: Sequence[float], spec: str, paper: Sequence[float] = ()) -> Cell:
    """Of the means."""
    return Cell(number(float(np.mean(ours)) if ours else math.nan, spec), format(np.mean(paper), spec) if paper else "")


def _p(tests: Iterable[Comparison], method: str, metric: str, region: str, paper: float | None) -> Cell:
    p = next((c.p_t for c in tests if (c.method, c.metric, c.region) == (method, metric, region)), math.nan)
    return Cell("<0.0001" if p < 1e-4 else number(p, ".2g"), f"{paper:g}" if paper else "", p < SIGNIFICANCE)


def table_1(rows: Sequence[Row]) -> list[Table]:
    def cells(method: str) -> list[Cell]:
        theirs, their_p = published.TABLE_1.get(method, {}), published.TABLE_1_P.get(method, {})
        means = [_cell(_values(rows, method, m), _TESTED[m][1], theirs.get(m, ())) for m in _SLICE_METRICS]
        return means + [_p(tests, method, m, WHOLE, their_p.get(m)) for m in _SLICE_METRICS]

    tests, names = one_tailed(rows), [_TESTED[metric][0] for metric in _SLICE_METRICS]
    return [_table("Means over the brains", [*names, *(f"p, {name.split(',')[0]}" for name in names)], rows, cells)]


def figure_5(rows: Sequence[Row]) -> list[Table]:
    return [_means(_TESTED[metric][0], rows, metric, _TESTED[metric][1]) for metric in _SLICE_METRICS]


def table_2(rows: Sequence[Row]) -> list[Table]:
    tests, tables = one_tailed(pair_by_region(rows)), []
    for metric in ("contrast_percent", "cnr"):
        tables.append(table := _means(_TESTED[metric][0], rows, metric, _TESTED[metric][1]))
        table.header.append("p")
        for method, cells in table.lines.items():
            for n, theirs in enumerate(published.TABLE_2.get(method, {}).get(metric, ())):
                cells[n] = Cell(cells[n].ours, str(theirs))
            cells.append(_p(tests, method, metric, WHOLE, published.TABLE_2_P.get(method, {}).get(metric)))
    return [*tables, _means("Background variability, %", rows, "variability_percent", ".1f")]


def table_3(rows: Sequence[Row]) -> list[Table]:
    def cells(method: str) -> list[Cell]:
        return [_p(tests, method, "cnr", r, published.TABLE_3_P.get(method, {}).get(r)) for r in REGIONS]

    tests, others = one_tailed(rows), [row for row in rows if row.method != GAN]
    accuracy = _means("Bias of the regional mean against the truth, %", rows, "bias_percent", "+.1f")
    accuracy.header.append("RMS error / truth's RMS")
    for method, line in accuracy.lines.items():
        line.append(_cell(_values(rows, method, "rrmse"), ".3f"))
    return [_table("p, CNR", REGIONS, others, cells), _means("Mean CNR", rows, "cnr", ".1f"), accuracy]


def tuned_settings(outcome: Outcome) -> Table:
    scans = outcome.settings.values()
    methods = dict.fromkeys(method for chosen in scans for method in chosen if TUNED in method)
    lines = {m: [Cell(_brief(chosen[m]) if m in chosen else "") for chosen in scans] for m in methods}
    return Table("Tuned settings", list(outcome.settings), lines)


def _brief(method: Reconstructor) -> str:
    assert isinstance(method, Fbp | Osem)
    first = method.filter if isinstance(method, Fbp) else f"{method.subsets} \u00d7 {method.iterations}"
    return f"{first}, {method.post_filter_mm:g} mm"

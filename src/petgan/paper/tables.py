"""The paper's tables, with its figures beside ours."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from petgan.analysis.options import Alternative
from petgan.analysis.paired import SIGNIFICANCE, Comparison, arrange, compare, pair_by_region
from petgan.analysis.regions.atlas import REGIONS
from petgan.io.report import number
from petgan.io.tables import WHOLE, Row
from petgan.paper import published
from petgan.paper.experiments import GAN, TUNED, Outcome
from petgan.recon.settings import Method, Settings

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


def _methods(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(row.method for row in rows))


def _values(rows: Iterable[Row], method: str, metric: str, region: str | None = None) -> list[float]:
    return [r.value for r in rows if (r.method, r.metric) == (method, metric) and region in (None, r.region)]


def _cell(ours: Sequence[float], spec: str, paper: Sequence[float] = ()) -> Cell:
    """Of the means."""
    return Cell(number(float(np.mean(ours)) if ours else math.nan, spec), format(np.mean(paper), spec) if paper else "")


def _p(tests: Iterable[Comparison], method: str, metric: str, region: str, paper: float | None) -> Cell:
    p = next((c.p_t for c in tests if (c.method, c.metric, c.region) == (method, metric, region)), math.nan)
    return Cell("<0.0001" if p < 1e-4 else number(p, ".2g"), f"{paper:g}" if paper else "", p < SIGNIFICANCE)


def table_1(rows: Sequence[Row]) -> list[Table]:
    tests, lines = one_tailed(rows), {}
    for method in _methods(rows):
        theirs, their_p = published.TABLE_1.get(method, {}), published.TABLE_1_P.get(method, {})
        lines[method] = [_cell(_values(rows, method, m), _TESTED[m][1], theirs.get(m, ())) for m in _SLICE_METRICS]
        lines[method] += [_p(tests, method, m, WHOLE, their_p.get(m)) for m in _SLICE_METRICS]
    names = [_TESTED[metric][0] for metric in _SLICE_METRICS]
    return [Table("Means over the brains", [*names, *(f"p, {name.split(',')[0]}" for name in names)], lines)]


def figure_5(rows: Sequence[Row]) -> list[Table]:
    cases = list(dict.fromkeys(row.region for row in rows))
    return [
        Table(
            title, cases, {m: [_cell(_values(rows, m, metric, case), spec) for case in cases] for m in _methods(rows)}
        )
        for metric in _SLICE_METRICS
        for title, spec, _ in [_TESTED[metric]]
    ]


def table_2(rows: Sequence[Row]) -> list[Table]:
    tests, tables = one_tailed(pair_by_region(rows)), []
    for metric in ("contrast_percent", "cnr"):
        title, spec, _ = _TESTED[metric]
        spheres, lines = list(dict.fromkeys(row.region for row in rows if row.metric == metric)), {}
        for method in _methods(rows):
            ours, theirs = _values(rows, method, metric), published.TABLE_2.get(method, {}).get(metric, ())
            lines[method] = [_cell([value], spec, theirs[n : n + 1]) for n, value in enumerate(ours)]
            lines[method].append(_p(tests, method, metric, WHOLE, published.TABLE_2_P.get(method, {}).get(metric)))
        tables.append(Table(title, [*spheres, "p"], lines))
    noise = {m: [_cell([v], ".1f") for v in _values(rows, m, "variability_percent")] for m in _methods(rows)}
    return [*tables, Table("Background variability, %", tables[0].header[:-1], noise)]


def table_3(rows: Sequence[Row]) -> list[Table]:
    tests, methods = one_tailed(rows), _methods(rows)
    p_values = {
        method: [_p(tests, method, "cnr", r, published.TABLE_3_P.get(method, {}).get(r)) for r in REGIONS]
        for method in methods
        if method != GAN
    }
    cnr = {method: [_cell(_values(rows, method, "cnr", r), ".1f") for r in REGIONS] for method in methods}
    accuracy = {
        method: [_cell(_values(rows, method, "bias_percent", r), "+.1f") for r in REGIONS]
        + [_cell(_values(rows, method, "rrmse"), ".3f")]
        for method in methods
    }
    return [
        Table("p, CNR", list(REGIONS), p_values),
        Table("Mean CNR", list(REGIONS), cnr),
        Table("Bias of the regional mean against the truth, %", [*REGIONS, "RMS error / truth's RMS"], accuracy),
    ]


def tuned_settings(outcome: Outcome) -> Table:
    scans = outcome.settings.values()
    methods = dict.fromkeys(method for chosen in scans for method in chosen if TUNED in method)
    lines = {m: [Cell(_brief(chosen[m]) if m in chosen else "") for chosen in scans] for m in methods}
    return Table("Tuned settings", list(outcome.settings), lines)


def _brief(settings: Settings) -> str:
    first = settings.filter if settings.method == Method.FBP else f"{settings.subsets} \u00d7 {settings.iterations}"
    return f"{first}, {settings.post_filter_mm:g} mm"

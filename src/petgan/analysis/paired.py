"""`stats compare`: paired tests of each method against a reference method, and their report."""

from __future__ import annotations

import base64
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import optimize, special, stats

from petgan.analysis import agreement
from petgan.analysis.options import Alternative, CompareOptions, Pairing
from petgan.analysis.plots import MAX_PANELS, plot_agreement, plot_metric
from petgan.analysis.study import Paths, blaming, listed
from petgan.core.errors import PetganError
from petgan.core.geometry import Coordinates
from petgan.io.atomic import output_folder
from petgan.io.report import figure_uri, write_report
from petgan.io.tables import WHOLE, Row, read_table, write_csv

MAX_PLOTS = 12
CONFIDENCE = 0.95
SIGNIFICANCE = 0.05
_WILCOXON_PAIRS = 6  # with fewer, its two-sided p cannot fall under 0.05
_ENUMERATED_PAIRS = 13  # up to here SciPy tries every sign when there are ties, at up to half a second a test
_EXACT_PAIRS = 50  # up to here the p is exact if there are no ties or zeros
_DECIMAL_MARKS = {None: None, "point": ".", ".": ".", "comma": ",", ",": ","}
_ROUNDING = 1e-12  # differences closer than this share of the values are equal


@dataclass(frozen=True)
class Comparison:
    """One method against the reference, in one region and metric. NaN marks what `note` explains.

    Intervals are two-sided, at 95 %. The effect size is the mean difference over the SD of the differences.
    """

    method: str
    region: str
    metric: str
    n: int
    mean_difference: float = math.nan
    p_t: float = math.nan
    p_shapiro: float = math.nan
    p_wilcoxon: float = math.nan
    bias_percent: float = math.nan
    agreement_low: float = math.nan
    agreement_high: float = math.nan
    icc: float = math.nan
    p_equivalence: float = math.nan
    p_t_holm: float = math.nan
    p_wilcoxon_holm: float = math.nan
    t: float = math.nan
    difference_low: float = math.nan
    difference_high: float = math.nan
    effect_size: float = math.nan
    effect_size_low: float = math.nan
    effect_size_high: float = math.nan
    mean_method: float = math.nan
    mean_reference: float = math.nan
    reference: str = ""
    alternative: str = Alternative.TWO_SIDED
    margin_percent: float | None = None
    note: str = ""


Values = dict[tuple[str, str], dict[str, dict[str, float]]]  # (metric, region), then method, then subject


def arrange(rows: Iterable[Row]) -> Values:
    """Index the measurements. Names that differ only in letter case are one name, spelt as it came first."""
    spellings: list[dict[str, str]] = [{}, {}, {}, {}]
    values: Values = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        subject, method, region, metric = (
            seen.setdefault(name.casefold(), name) for seen, name in zip(spellings, row[:4], strict=True)
        )
        subjects = values[metric, region][method]
        if subject in subjects:
            raise PetganError(
                f"duplicate rows for subject '{subject}', method '{method}', region '{region}', metric '{metric}' "
                f"({subjects[subject]:g} and {row.value:g}). Remove one, or give each scan its own subject name."
            )
        subjects[subject] = row.value
    return {key: dict(methods) for key, methods in values.items()}


def pair_by_region(rows: Iterable[Row]) -> list[Row]:
    """Make each region of each subject one pair, as the paper does with the spheres of its one phantom."""
    return [row._replace(subject=f"{row.subject} {row.region}", region=WHOLE) for row in rows]


def compare(
    values: Values,
    reference: str,
    alternative: Alternative = Alternative.TWO_SIDED,
    margin_percent: float | None = None,
) -> list[Comparison]:
    """Test every other method against `reference`. Holm's correction spans the tests of one metric."""
    methods = list(dict.fromkeys(method for by_method in values.values() for method in by_method))
    spelt = next((method for method in methods if method.casefold() == reference.strip().casefold()), None)
    if spelt is None:
        raise PetganError(f"there is no method '{reference}'. Give one of these as `reference`: {', '.join(methods)}.")
    if len(methods) == 1:
        raise PetganError(f"'{spelt}' is the only method. Add another method's results for the same subjects.")
    families = defaultdict(list)
    settings: dict[str, Any] = dict(reference=spelt, alternative=alternative, margin_percent=margin_percent)
    for (metric, region), by_method in values.items():
        for method in methods:
            if method != spelt and (method in by_method or spelt in by_method):
                blank = Comparison(method, region, metric, 0, **settings)
                families[metric].append(_compare(blank, by_method.get(method, {}), by_method.get(spelt, {})))
    return [comparison for family in families.values() for comparison in _with_holm(family)]


def _pairs(method: dict[str, float], reference: dict[str, float]) -> tuple[Coordinates, list[str]]:
    """The values of the subjects that have both, and the other subjects."""
    subjects = sorted(method.keys() | reference.keys())
    table = np.array([[side.get(subject, math.nan) for side in (method, reference)] for subject in subjects])
    whole = np.isfinite(table).all(axis=1)
    return table[whole], [subject for subject, paired in zip(subjects, whole, strict=True) if not paired]


def _compare(blank: Comparison, method: dict[str, float], reference: dict[str, float]) -> Comparison:
    pairs, lacking = _pairs(method, reference)
    result = _test(blank, pairs)
    if not lacking:
        return result
    return replace(result, note=f"Missing pairs, left out: {_first(lacking, 8, ', ')}. {result.note}".strip())


def _test(blank: Comparison, pairs: Coordinates) -> Comparison:
    n = len(pairs)
    if n == 0:
        return replace(blank, note="Too few pairs: no subject has a finite value for both methods.")
    unit = math.ldexp(0.5, math.frexp(np.abs(pairs).max())[1])  # a power of two, in which no square overflows
    pairs = pairs / unit
    differences = _settle_ties(pairs[:, 0] - pairs[:, 1], _ROUNDING * np.abs(pairs).max(axis=1))
    mean, method, reference = (unit * float(column.mean()) for column in (differences, *pairs.T))
    result = replace(blank, n=n, mean_difference=mean, mean_method=method, mean_reference=reference)
    result = replace(result, bias_percent=agreement.bias_percent(pairs))
    if n == 1:
        return replace(result, note="Too few pairs: a paired test needs at least 2 subjects.")
    low, high = (unit * limit for limit in agreement.limits_of_agreement(pairs))
    result = replace(result, agreement_low=low, agreement_high=high, icc=agreement.icc(pairs))
    if blank.margin_percent:
        result = replace(result, p_equivalence=agreement.p_equivalence(pairs, blank.margin_percent))
    if not differences.any():
        return replace(result, note="The two methods' values are identical, so there is nothing to test.")
    result = replace(result, p_wilcoxon=_wilcoxon(differences, blank.alternative))
    if stats.sem(differences) == 0 or np.ptp(differences) == 0:
        return replace(result, note="Every subject has the same difference, so the t-test is undefined.")
    test = stats.ttest_1samp(differences, 0.0, alternative=blank.alternative)
    t, error = float(test.statistic), float(stats.sem(differences))
    margin = unit * error * float(stats.t.ppf((1 + CONFIDENCE) / 2, n - 1))
    p_shapiro = float(stats.shapiro(differences / error).pvalue) if n > 2 else math.nan
    return replace(
        result,
        p_t=float(test.pvalue),
        p_shapiro=p_shapiro,
        t=t,
        difference_low=mean - margin,
        difference_high=mean + margin,
        effect_size=t / math.sqrt(n),
        effect_size_low=_noncentrality(t, n - 1, (1 + CONFIDENCE) / 2) / math.sqrt(n),
        effect_size_high=_noncentrality(t, n - 1, (1 - CONFIDENCE) / 2) / math.sqrt(n),
        note=_normality_note(p_shapiro, n),
    )


def _wilcoxon(differences: Coordinates, alternative: str) -> float:
    """With zeros dropped and tied ranks shared. The method is named, since SciPy's default has changed."""
    signed = differences[differences != 0]
    if len(differences) > _ENUMERATED_PAIRS:
        exact = len(np.unique(np.abs(signed))) == len(differences) <= _EXACT_PAIRS
        test = stats.wilcoxon(signed, correction=False, alternative=alternative, method="exact" if exact else "approx")
        return float(test.pvalue)
    ranks, sums = stats.rankdata(np.abs(signed)), np.zeros(1)
    for rank in ranks:
        sums = np.concatenate([sums, sums + rank])
    observed = ranks[signed > 0].sum()
    less, greater = float(np.mean(sums <= observed)), float(np.mean(sums >= observed))
    return {"less": less, "greater": greater}.get(alternative, min(2 * less, 2 * greater, 1.0))


def _normality_note(p_shapiro: float, n: int) -> str:
    if math.isnan(p_shapiro):
        return "Too few pairs to test normality: Shapiro-Wilk needs 3."
    if p_shapiro >= SIGNIFICANCE:
        return ""
    advice = "prefer Wilcoxon's" if n >= _WILCOXON_PAIRS else "read the t-test with care"
    return f"The differences fail Shapiro-Wilk's test of normality: {advice}."


def _settle_ties(differences: Coordinates, tolerance: Coordinates) -> Coordinates:
    """Give sizes that differ only by floating-point rounding one value: 0.3 - 0.2 must tie with 0.2 - 0.1."""
    sizes = np.abs(differences)
    previous, slack = 0.0, 0.0
    for index in np.argsort(sizes):
        if sizes[index] - previous <= max(tolerance[index], slack):
            sizes[index] = previous
        else:
            previous, slack = sizes[index], tolerance[index]
    return np.copysign(sizes, differences)


def _noncentrality(t: float, freedom: int, probability: float) -> float:
    """The noncentral t distribution under which `t` is the given quantile."""
    if abs(t) > 200:  # the SD's uncertainty is all that matters here, and SciPy's series loses accuracy
        return t * math.sqrt(stats.chi2.ppf(1 - probability if t > 0 else probability, freedom) / freedom)

    def excess(centre: float) -> float:
        below = float(special.nctdtr(freedom, centre, t))
        return (float(centre < t) if math.isnan(below) else below) - probability  # NaN only far out in a tail

    reach = 4 * math.sqrt(1 + t * t / freedom)
    return float(optimize.brentq(excess, t - reach, t + reach))


def holm(p_values: Sequence[float]) -> Coordinates:
    """Holm's step-down adjustment. NaN is no test, and stays NaN."""
    p = np.array(p_values, np.float64)
    order = np.argsort(p)[: np.isfinite(p).sum()]
    p[order] = np.minimum(np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)), 1)
    return p


def _with_holm(family: list[Comparison]) -> list[Comparison]:
    adjusted = zip(family, holm([c.p_t for c in family]), holm([c.p_wilcoxon for c in family]), strict=True)
    return [replace(c, p_t_holm=float(t), p_wilcoxon_holm=float(wilcoxon)) for c, t, wilcoxon in adjusted]


@dataclass(frozen=True)
class Family:
    """The comparisons of one metric: a row for each method and a column for each region, as in the paper's Table 3."""

    metric: str
    comparisons: list[Comparison]

    @property
    def tested(self) -> list[Comparison]:
        return [c for c in self.comparisons if not math.isnan(c.p_wilcoxon)]

    @property
    def regions(self) -> list[str]:
        return list(dict.fromkeys(c.region for c in self.tested))

    @property
    def matrix(self) -> dict[str, list[Comparison | None]]:
        cells, regions = {(c.method, c.region): c for c in self.tested}, self.regions
        return {method: [cells.get((method, region)) for region in regions] for method, _ in cells}

    @property
    def notes(self) -> list[str]:
        return notes_on(self.comparisons)


def notes_on(comparisons: Sequence[Comparison]) -> list[str]:
    """Each note once, with the comparisons that it concerns."""
    concerned = defaultdict(list)
    for comparison in comparisons:
        if comparison.note:
            concerned[comparison.note].append(comparison)
    return [f"{note} ({_scope(group, comparisons)})" for note, group in concerned.items()]


def _scope(group: Sequence[Comparison], everything: Sequence[Comparison]) -> str:
    """The group in few words: a whole metric or region where it holds all of one."""
    if len(group) == len(everything) > 1:
        return "every comparison"
    part, whole = (Counter(k for c in cs for k in (c.metric, (c.metric, c.region))) for cs in (group, everything))

    def name(c: Comparison) -> str:
        if part[c.metric] == whole[c.metric]:
            return c.metric
        place = c.metric if c.region == WHOLE else f"{c.metric} in {c.region}"
        return place if part[c.metric, c.region] == whole[c.metric, c.region] else f"{place} by {c.method}"

    return _first(list(dict.fromkeys(map(name, group))), 6, "; ")


def _first(names: Sequence[str], count: int, separator: str) -> str:
    return separator.join(names[:count]) + (f" and {len(names) - count} more" if len(names) > count else "")


def families_of(comparisons: Sequence[Comparison]) -> list[Family]:
    """CNR comes first, as it is the paper's figure of merit."""
    by_metric = defaultdict(list)
    for comparison in comparisons:
        by_metric[comparison.metric].append(comparison)
    return [Family(*item) for item in sorted(by_metric.items(), key=lambda item: item[0].casefold() != "cnr")]


def write_comparisons(path: Path, comparisons: Sequence[Comparison]) -> None:
    write_csv(path, [field.name for field in fields(Comparison)], map(astuple, comparisons))


def compare_methods(
    tables: Paths, reference: str, output: Path | str, *, overwrite: bool = False, **choices: Any
) -> list[Comparison]:
    """Test each method against `reference`, and write `compare.csv`, `report.html` and plots to the folder `output`.

    The other keywords are the fields of `CompareOptions`.
    """
    options, paths = CompareOptions(**choices), listed(tables)
    if options.decimal not in _DECIMAL_MARKS:
        raise PetganError(f"`decimal`: '{options.decimal}' is not a decimal mark. Give point or comma.")
    rows = [row for path in paths for row in read_table(path, _DECIMAL_MARKS[options.decimal])]
    with blaming(", ".join(map(str, paths))):
        values = _only(arrange(pair_by_region(rows) if options.pair_by == Pairing.REGION else rows), options.metrics)
        comparisons = compare(values, reference, options.alternative, options.margin_percent)
        if max((c.n for c in comparisons), default=0) < 2:
            raise PetganError(_too_few(values))
    families, plots = families_of(comparisons), {}
    with output_folder(Path(output), overwrite, record="compare.json", inputs=paths, unlisted=_earlier_files) as folder:
        write_comparisons(folder / "compare.csv", comparisons)
        for number, family in enumerate([family for family in families if family.tested][:MAX_PLOTS], start=1):
            plots[family.metric] = _plot(folder, number, family, values)
        context = {"families": families, "plots": plots, "first": comparisons[0], "tables": [p.name for p in paths]}
        write_report(folder / "report.html", "compare.html", level=SIGNIFICANCE, panels=MAX_PANELS, **context)
    return comparisons


def _plot(folder: Path, number: int, family: Family, values: Values) -> tuple[str, str]:
    """Save the plots of the values and of their agreement, and return them for the report."""
    metric, regions, reference = family.metric, family.regions[:MAX_PANELS], family.tested[0].reference
    pairs: dict[str, dict[str, Coordinates]] = defaultdict(dict)
    name = f"{number:02}_{re.sub(r'[^A-Za-z0-9]+', '_', metric)[:40]}.png"
    for c in family.tested:
        if c.region in regions:
            by_method = values[metric, c.region]
            pairs[c.region][c.method] = _pairs(by_method[c.method], by_method[reference])[0]
    methods = list(dict.fromkeys(method for region in regions for method in values[metric, region]))
    return (
        figure_uri(plot_metric(values, metric, regions), folder / f"plot_{name}"),
        figure_uri(plot_agreement(pairs, metric, reference, methods), folder / f"agreement_{name}"),
    )


def _earlier_files(folder: Path) -> list[str]:
    """Version 0.1 kept no list of its files, but its report holds a copy of each plot."""
    page = b"".join(file.read_bytes() for file in folder.glob("report.html"))
    plots = [file.name for file in folder.glob("plot_*.png") if base64.b64encode(file.read_bytes()) in page]
    return ["report.html", "compare.csv", *plots] if b"Paired comparison against" in page else []


def _only(values: Values, metrics: Sequence[str]) -> Values:
    present = {metric.casefold(): metric for metric, _ in values}
    for metric in metrics:
        if metric.casefold() not in present:
            raise PetganError(f"there is no metric '{metric}'. Give `metrics` one of {', '.join(present.values())}.")
    wanted = {present[metric.casefold()] for metric in metrics}
    return {key: by_method for key, by_method in values.items() if not wanted or key[0] in wanted}


def _too_few(values: Values) -> str:
    held = [f"{method} has {', '.join(list(subjects)[:4])}" for method, subjects in next(iter(values.values())).items()]
    return (
        f"too few pairs: a paired test needs at least 2 subjects with values for both methods ({'; '.join(held[:5])}). "
        "Spell each subject alike for all methods. For the spheres or slices of one scan, set `pair_by` to region."
    )

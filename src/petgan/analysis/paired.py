"""Paired tests of each method against a reference method."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special, stats

from petgan.analysis.choices import Alternative
from petgan.core.errors import PetganError
from petgan.core.geometry import Coordinates
from petgan.io.tables import WHOLE, Row

CONFIDENCE = 0.95
SIGNIFICANCE = 0.05
_WILCOXON_PAIRS = 6  # with fewer, its two-sided p cannot fall under 0.05
_ENUMERATED_PAIRS = 13  # up to here SciPy tries every sign when there are ties, at up to half a second a test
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


def compare(values: Values, reference: str, alternative: Alternative = Alternative.TWO_SIDED) -> list[Comparison]:
    """Test every other method against `reference`. Holm's correction spans the tests of one metric."""
    methods = list(dict.fromkeys(method for by_method in values.values() for method in by_method))
    spelt = next((method for method in methods if method.casefold() == reference.strip().casefold()), None)
    if spelt is None:
        raise PetganError(f"there is no method '{reference}'. Give one of these as --reference: {', '.join(methods)}.")
    if len(methods) == 1:
        raise PetganError(f"'{spelt}' is the only method. Add another method's results for the same subjects.")
    families = defaultdict(list)
    for (metric, region), by_method in values.items():
        for method in methods:
            if method != spelt and (method in by_method or spelt in by_method):
                blank = Comparison(method, region, metric, 0, reference=spelt, alternative=alternative)
                families[metric].append(_compare(blank, by_method.get(method, {}), by_method.get(spelt, {})))
    return [comparison for family in families.values() for comparison in _with_holm(family)]


def _compare(blank: Comparison, method: dict[str, float], reference: dict[str, float]) -> Comparison:
    subjects = sorted(method.keys() | reference.keys())
    table = np.array([[side.get(subject, math.nan) for side in (method, reference)] for subject in subjects])
    whole = np.isfinite(table).all(axis=1)
    result = _test(blank, table[whole])
    if whole.all():
        return result
    lacking = [subject for subject, paired in zip(subjects, whole, strict=True) if not paired]
    names = ", ".join(lacking[:8]) + (f" and {len(lacking) - 8} more" if len(lacking) > 8 else "")
    return replace(result, note=f"Missing pairs, left out: {names}. {result.note}".strip())


def _test(blank: Comparison, pairs: Coordinates) -> Comparison:
    n = len(pairs)
    if n == 0:
        return replace(blank, note="Too few pairs: no subject has a finite value for both methods.")
    differences = _settle_ties(pairs[:, 0] - pairs[:, 1], _ROUNDING * np.abs(pairs).max(axis=1))
    means = pairs.mean(axis=0).tolist()
    result = replace(
        blank, n=n, mean_difference=float(differences.mean()), mean_method=means[0], mean_reference=means[1]
    )
    if n == 1:
        return replace(result, note="Too few pairs: a paired test needs at least 2 subjects.")
    if not differences.any():
        return replace(result, note="The two methods' values are identical, so there is nothing to test.")
    result = replace(result, p_wilcoxon=_wilcoxon(differences, blank.alternative))
    if np.ptp(differences) == 0:
        return replace(result, note="Every subject has the same difference, so the t-test is undefined.")
    test = stats.ttest_1samp(differences, 0.0, alternative=blank.alternative)
    t, error = float(test.statistic), float(stats.sem(differences))
    margin = error * float(stats.t.ppf((1 + CONFIDENCE) / 2, n - 1))
    p_shapiro = float(stats.shapiro(differences / error).pvalue) if n > 2 else math.nan
    return replace(
        result,
        p_t=float(test.pvalue),
        p_shapiro=p_shapiro,
        t=t,
        difference_low=result.mean_difference - margin,
        difference_high=result.mean_difference + margin,
        effect_size=t / math.sqrt(n),
        effect_size_low=_noncentrality(t, n - 1, (1 + CONFIDENCE) / 2) / math.sqrt(n),
        effect_size_high=_noncentrality(t, n - 1, (1 - CONFIDENCE) / 2) / math.sqrt(n),
        note=_normality_note(p_shapiro, n),
    )


def _wilcoxon(differences: Coordinates, alternative: str) -> float:
    """SciPy's p, with zeros dropped and tied ranks shared."""
    if len(differences) > _ENUMERATED_PAIRS:
        return float(stats.wilcoxon(differences, alternative=alternative).pvalue)
    signed = differences[differences != 0]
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

"""`stats compare`: paired tests on tables of measurements, with their report and plots."""

from __future__ import annotations

import base64
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from petgan.analysis.choices import Alternative, Pairing
from petgan.analysis.inputs import Paths, listed
from petgan.analysis.paired import SIGNIFICANCE, Comparison, Values, arrange, compare, pair_by_region
from petgan.analysis.plots import MAX_PANELS, plot_metric
from petgan.core.errors import PetganError
from petgan.io.atomic import output_folder
from petgan.io.report import figure_uri, write_report
from petgan.io.tables import WHOLE, read_table, write_csv

MAX_PLOTS = 12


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

    names = list(dict.fromkeys(map(name, group)))
    return "; ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def families_of(comparisons: Sequence[Comparison]) -> list[Family]:
    """CNR comes first, as it is the paper's figure of merit."""
    by_metric = defaultdict(list)
    for comparison in comparisons:
        by_metric[comparison.metric].append(comparison)
    return [Family(*item) for item in sorted(by_metric.items(), key=lambda item: item[0].casefold() != "cnr")]


def write_comparisons(path: Path, comparisons: Sequence[Comparison]) -> None:
    write_csv(path, [field.name for field in fields(Comparison)], map(astuple, comparisons))


def compare_methods(
    tables: Paths,
    reference: str,
    output: Path | str,
    *,
    alternative: Alternative | str = Alternative.TWO_SIDED,
    metrics: Sequence[str] = (),
    pair_by: Pairing | str = Pairing.SUBJECT,
    decimal: str | None = None,
    overwrite: bool = False,
) -> list[Comparison]:
    """Test each method against `reference`, and write `compare.csv`, `report.html` and plots to the folder `output`.

    `metrics` limits the tests to those. `decimal` is "." or ",", for tables whose numbers leave it open.
    """
    paths = listed(tables)
    rows = [row for path in paths for row in read_table(path, decimal)]
    try:
        values = _only(arrange(pair_by_region(rows) if Pairing(pair_by) == Pairing.REGION else rows), metrics)
        comparisons = compare(values, reference, Alternative(alternative))
        if max((c.n for c in comparisons), default=0) < 2:
            raise PetganError(_too_few(values))
    except PetganError as error:
        raise PetganError(f"{', '.join(map(str, paths))}: {error}") from error
    families = families_of(comparisons)
    with output_folder(Path(output), overwrite, stale=["plot_[0-9][0-9]_*.png"], inputs=paths) as folder:
        write_comparisons(folder / "compare.csv", comparisons)
        shown = [family for family in families if family.tested][:MAX_PLOTS]
        plots = {f.metric: _plot(folder, number, f, values) for number, f in enumerate(shown, start=1)}
        context = {"families": families, "plots": plots, "first": comparisons[0], "tables": [p.name for p in paths]}
        write_report(folder / "report.html", "compare.html", level=SIGNIFICANCE, panels=MAX_PANELS, **context)
    return comparisons


def _only(values: Values, metrics: Sequence[str]) -> Values:
    present = {metric.casefold(): metric for metric, _ in values}
    for metric in metrics:
        if metric.casefold() not in present:
            raise PetganError(f"there is no metric '{metric}'. Give --metric one of {', '.join(present.values())}.")
    wanted = {present[metric.casefold()] for metric in metrics}
    return {key: by_method for key, by_method in values.items() if not wanted or key[0] in wanted}


def _too_few(values: Values) -> str:
    held = [f"{method} has {', '.join(list(subjects)[:4])}" for method, subjects in next(iter(values.values())).items()]
    return (
        f"too few pairs: a paired test needs at least 2 subjects with values for both methods ({'; '.join(held[:5])}). "
        "Spell each subject alike for all methods. For the spheres or slices of one scan, add --pair-by region."
    )


def _plot(folder: Path, number: int, family: Family, values: Values) -> str:
    """Save the plot, and return it for the report."""
    file = folder / f"plot_{number:02}_{re.sub(r'[^A-Za-z0-9]+', '_', family.metric)[:40]}.png"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables beside the plot show such names in full
        uri = figure_uri(plot_metric(values, family.metric, family.regions[:MAX_PANELS]))
    file.write_bytes(base64.b64decode(uri.partition(",")[2]))
    return uri

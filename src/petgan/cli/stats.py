"""`petgan stats`: regional values, image quality, and paired tests between methods."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from petgan.analysis.options import PER_SUBJECT, CompareOptions, QualityOptions, Reading, RegionOptions
from petgan.cli.common import Out, Overwrite, console, progress
from petgan.cli.options import with_options
from petgan.core.errors import PetganError

if TYPE_CHECKING:
    from petgan.analysis.paired import Family
    from petgan.io.tables import Row

_MOST_LINES = 60
_COLUMNS = ("method", "region", "n", "mean_difference", "p_t", "p_t_holm", "p_wilcoxon", "p_shapiro", "effect_size")
_AGREEMENT = ("method", "region", "bias_percent", "agreement_low", "agreement_high", "icc", "p_equivalence")
Images = Annotated[
    list[Path],
    typer.Argument(metavar="IMAGE...", help="petgan output or cohort folders, NIfTI, Interfile or DICOM folders."),
]
Table = Annotated[Path, typer.Option("-o", "--output", metavar="TABLE.csv", help="The table to write.")]


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Brain regions, image quality and paired tests.")
    for command in (roi, quality, compare):
        group.command()(with_options(command))
    app.add_typer(group, name="stats")


def roi(images: Images, output: Table, options: RegionOptions, reading: Reading, overwrite: Overwrite = False) -> None:
    """Measure brain regions or lesions: mean, ratio, CNR, maximum, peak and volume.

    --frame all also writes time-activity curves.
    """
    from petgan.analysis.regions.run import REMEDY, measure_regions

    with progress("Measuring regions") as bar:
        result = measure_regions(images, output, reading=reading, overwrite=overwrite, progress=bar, **vars(options))
    _print_rows(result.rows, result.warnings)
    console.print(f"Wrote {output}. Check the overlays in {result.report}.")
    for file in result.curves:
        console.print(f"Wrote {file}.")
    if result.failures:
        raise PetganError(
            "\n".join([*result.failures, "Their rows are blank; the other subjects were measured.", REMEDY])
        )


def quality(
    images: Images,
    truth: Annotated[list[Path], typer.Option(metavar="IMAGE", help=f"Once, or once for each image. {PER_SUBJECT}")],
    output: Table,
    options: QualityOptions,
    reading: Reading,
    overwrite: Overwrite = False,
) -> None:
    """Measure SSIM, PSNR and rRMSE against a known truth."""
    from petgan.analysis.quality import measure_quality

    with progress("Comparing with the truth") as bar:
        result = measure_quality(
            images, truth, output, reading=reading, overwrite=overwrite, progress=bar, **vars(options)
        )
    _print_rows(result.rows, result.warnings)
    for name, meaning in result.definitions.items():
        console.print(f"{name.replace('_', ' ')}: {meaning}", style="dim")
    console.print(f"Wrote {output} and {result.settings_file}. The images stand side by side in {result.report}.")


def compare(
    tables: Annotated[list[Path], typer.Argument(metavar="TABLE...", help="CSV from petgan or from a spreadsheet.")],
    reference: Annotated[str, typer.Option(metavar="METHOD", help="The method that is subtracted from the others.")],
    output: Out,
    options: CompareOptions,
    overwrite: Overwrite = False,
) -> None:
    """Test methods against a reference, paired by subject: differences, agreement and equivalence."""
    from petgan.analysis.paired import compare_methods, families_of, notes_on

    comparisons = compare_methods(tables, reference, output, overwrite=overwrite, **vars(options))
    console.print(f"A difference is method minus {comparisons[0].reference}. Alternative: {options.alternative}.")
    for family in families_of(comparisons):
        _print_family(family)
        if options.margin_percent and family.tested:
            console.print(f"\n{family.metric}: agreement, and equivalence within {options.margin_percent:g} %")
            print_table(_AGREEMENT, ([getattr(c, name) for name in _AGREEMENT] for c in family.tested), ".3g")
    console.print()
    for note in notes_on(comparisons):
        console.print(note, style="yellow")
    console.print(f"Wrote {output / 'compare.csv'} and {output / 'report.html'}, with every test and interval.")


def _print_family(family: Family) -> None:
    if 1 < len(family.regions) <= 8:
        sizes = " or ".join(map(str, sorted({c.n for c in family.tested})))
        console.print(f"\n{family.metric}: paired t-test, n = {sizes}", style="bold")
        lines = [
            [method, title, *(getattr(c, column) if c else math.nan for c in cells)]
            for method, cells in family.matrix.items()
            for title, column in (("difference", "mean_difference"), ("p", "p_t"), ("p, Holm", "p_t_holm"))
        ]
        print_table(["method", "", *family.regions], lines, ".3g")
    elif family.tested:
        console.print(f"\n{family.metric}", style="bold")
        print_table(_COLUMNS, ([getattr(c, column) for column in _COLUMNS] for c in family.tested), ".3g")


def _print_rows(rows: Sequence[Row], warnings: Sequence[str]) -> None:
    metrics = list(dict.fromkeys(row.metric for row in rows))
    lines: dict[tuple[str, ...], dict[str, float]] = {}
    for row in rows:
        lines.setdefault(row[:3], {})[row.metric] = row.value
    cells = ([*key, *(values[metric] for metric in metrics)] for key, values in lines.items())
    print_table(["subject", "method", "region", *metrics], cells, ".4g")
    for warning in warnings:
        console.print(warning, style="yellow")


def print_table(header: Sequence[str], lines: Iterable[Sequence[object]], spec: str) -> None:
    """Columns are never cut to fit the terminal: a cut number reads as another number."""
    body = list(lines)
    texts = [list(header)] + [
        [("-" if math.isnan(cell) else format(cell, spec)) if isinstance(cell, float) else str(cell) for cell in line]
        for line in body[:_MOST_LINES]
    ]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    aligns = [str.ljust if isinstance(cell, str) else str.rjust for cell in body[0]]
    for number, line in enumerate(texts):
        cells = (align(text, width) for text, align, width in zip(line, aligns, widths, strict=True))
        console.print("  ".join(cells), style="underline" if number == 0 else None)
    if len(body) > _MOST_LINES:
        console.print(f"... and {len(body) - _MOST_LINES} more lines in the file.")

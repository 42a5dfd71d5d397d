"""`petgan nema`: the NEMA body phantom and the uniform cylinder."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from petgan.analysis.options import CylinderOptions, NemaOptions, Reading
from petgan.cli.common import Out, Overwrite, console
from petgan.cli.options import with_options
from petgan.cli.stats import Images, print_table
from petgan.core.errors import PetganError

if TYPE_CHECKING:
    from petgan.analysis.nema.report import NemaImage

_CENTRE = "The centre of the D mm sphere, in DICOM (LPS) mm. Without D, give all six from small to large."


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Phantoms: NU 2 image quality, EARL recovery, calibration.")
    group.command()(analyse)
    group.command("analyze", hidden=True)(analyse)
    group.command()(cylinder)
    app.add_typer(group, name="nema")


@with_options
def analyse(
    images: Images,
    output: Out,
    options: NemaOptions,
    reading: Reading,
    ratio: Annotated[
        list[str] | None,
        typer.Option(metavar="R", help="Hot spheres over background, such as 3.97. Once for all images, or for each."),
    ] = None,
    fill: Annotated[
        Path | None, typer.Option(metavar="RECORD.toml", help="Activities, times and volumes, in place of --ratio.")
    ] = None,
    centres: Annotated[list[str] | None, typer.Option("--centre", metavar="[D:]X,Y,Z", help=_CENTRE)] = None,
    overwrite: Overwrite = False,
) -> None:
    """Find the phantom, and measure contrast, background variability, lung residual, CNR and EARL recovery.

    Writes report.html, nema.json and nema.csv. Several images appear side by side.
    """
    from petgan.analysis.nema.report import earl_filters, labels_of
    from petgan.analysis.nema.run import analyse_nema

    ratios, options = [*map(_ratio, ratio)] if ratio else None, replace(options, centres=_centres(centres or []))
    measured = analyse_nema(
        images, output, ratio=ratios, fill=fill, options=options, reading=reading, overwrite=overwrite
    )
    for label, image in zip(labels_of(measured), measured, strict=True):
        _print(label, image)
    if len(options.post_filter_mm) > 1:
        for file, standards in (filters := earl_filters(measured)).items():
            for standard, met in standards.items():
                verdict = f"with {', '.join(f'{mm:g}' for mm in met)} mm" if met else "with none of these filters"
                console.print(f"{file}: {standard} is met {verdict}.", style="bold")
        if not filters:
            console.print("EARL's bands hold only for six hot spheres at about 10:1, so no filter is named.")
    console.print(f"Wrote nema.json and nema.csv. Check the regions in {output / 'report.html'}.")


@with_options
def cylinder(
    images: Images, output: Out, options: CylinderOptions, reading: Reading, overwrite: Overwrite = False
) -> None:
    """Measure a uniform cylinder: calibration ratio and factor, and uniformity within and across planes."""
    from petgan.analysis.nema.cylinder import analyse_cylinder

    for image in analyse_cylinder(images, output, reading=reading, overwrite=overwrite, **vars(options)):
        result = image.result
        console.print(f"{image.path}: mean {result.mean:.5g} (units: {result.units})", style="bold")
        if result.truth_from:
            factor = (
                "" if math.isnan(result.calibration_factor) else f" Calibration factor {result.calibration_factor:.5g}."
            )
            console.print(f"Measured over true {result.ratio:.3f} (truth: {result.truth_from}).{factor}")
        console.print(
            f"Largest deviation {result.within_planes_percent:.1f} % within planes and "
            f"{result.across_planes_percent:.1f} % across them. Voxel noise {result.noise_percent:.1f} %."
        )
        for note in result.notes:
            console.print(note, style="yellow")
    console.print(f"Wrote cylinder.json and cylinder.csv. Check the regions in {output / 'report.html'}.")


def _ratio(text: str) -> float:
    """`8`, `8:1`, or `1:8` as those write it who put the background first."""
    try:
        terms = sorted(map(float, text.split(":", 1)))
        return terms[1] / terms[0] if len(terms) == 2 else terms[0]
    except (ValueError, ZeroDivisionError):
        raise PetganError(f"--ratio: '{text}' is not a ratio. Give one such as 4, 3.97 or 8:1.") from None


def _centres(texts: list[str]) -> dict[float, list[float]]:
    from petgan.core.nema_phantom import SPHERE_DIAMETERS_MM

    if texts and not any(":" in text for text in texts):
        if len(texts) != len(SPHERE_DIAMETERS_MM):
            raise PetganError("--centre: give all six from small to large, or name each sphere, as in 10:28.8,-47,-5.")
        texts = [f"{diameter:g}:{text}" for diameter, text in zip(SPHERE_DIAMETERS_MM, texts, strict=True)]
    centres: dict[float, list[float]] = {}
    for text in texts:
        try:
            diameter, position = text.split(":")
            size, numbers = float(diameter), [float(word) for word in re.split(r"[,\s]+", position.strip("()[] "))]
        except ValueError:
            raise PetganError(f"--centre: '{text}' is not a diameter and a position, as in 10:28.8,-47,-5.") from None
        if centres.setdefault(size, numbers) is not numbers:
            raise PetganError(f"--centre: the {size:g} mm sphere is given twice. Give each once.")
    return centres


def _print(label: str, image: NemaImage) -> None:
    result = image.result
    console.print(f"{label}: ratio {result.ratio:.4g}, NU 2-{result.edition} fill", style="bold")
    names = (f"{s.diameter_mm:g} mm {'hot' if s.hot else 'cold'}" for s in result.spheres)
    lines = (
        [name, s.contrast_percent, s.variability_percent, s.cnr, *s.recovery]
        for name, s in zip(names, result.spheres, strict=True)
    )
    print_table(["sphere", "contrast %", "variability %", "CNR", "RC max", "RC A50", "RC peak"], lines, ".2f")
    calibration = "" if result.sphere_truth is None else f", {result.calibration:.3f} of the fill record's"
    console.print(
        f"Lung residual {result.lung_residual_percent:z.1f} %. Voxel noise {result.noise_percent:.1f} %. "
        f"Background {result.background_mean:.5g} (units: {image.units}){calibration}."
    )
    for note in result.notes:
        console.print(note, style="yellow")
    console.print()

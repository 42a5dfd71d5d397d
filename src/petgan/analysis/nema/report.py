"""What `nema analyse` writes: the JSON, the long table and the report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from petgan import __version__
from petgan.analysis.nema.earl import BANDS
from petgan.analysis.nema.figures import Views, axis_for
from petgan.analysis.nema.measure import NemaResult, Sphere
from petgan.analysis.study import Entry
from petgan.core.nema_phantom import SPHERE_DIAMETERS_MM
from petgan.io.images.stored import ImageFacts
from petgan.io.report import COLOURS, write_json, write_report
from petgan.io.tables import write_table

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class NemaImage(Entry):
    """One measured image. The figures are in `result`."""

    units: str
    voxel_mm: tuple[float, ...]  # x, y and z
    facts: ImageFacts
    post_filter_mm: float
    result: NemaResult
    views: Views


def labels_of(images: Sequence[NemaImage]) -> list[str]:
    """The shortest names that tell the images apart."""
    if len({image.method for image in images}) == len(images):
        return [image.method for image in images]
    return [f"{image.method}, {image.subject}" for image in images]


def earl_filters(images: Sequence[NemaImage]) -> dict[str, dict[str, list[float]]]:
    """By file and standard, the filters with which it is met. Files to which no band applies are left out."""
    found: dict[str, dict[str, list[float]]] = {}
    for image in images:
        if image.result.outside_bands is not None:
            met = found.setdefault(str(image.path), {standard: [] for standard in BANDS})
            for standard in image.result.meets_earl:
                met[standard].append(image.post_filter_mm)
    return found


def write_outputs(folder: Path, images: Sequence[NemaImage], settings: Mapping[str, object]) -> None:
    """The first image's figures stand at the top of the JSON, and every image's under `images`."""
    records, repeats = [_record(image) for image in images], _repeats(images)
    first = {"version": FORMAT_VERSION, "petgan": __version__, **records[0]}
    overall = dict(settings=settings, repeats=repeats, earl_filters_mm=earl_filters(images))
    write_json(folder / "nema.json", first | {"images": records} | overall)
    write_table(folder / "nema.csv", (row for image in images for row in image.rows(_by_region(image.result))))
    drawing = dict(diameters=SPHERE_DIAMETERS_MM, bands=BANDS, colours=COLOURS, axis_for=axis_for)
    write_report(folder / "report.html", "nema.html", images=images, labels=labels_of(images), **overall, **drawing)


def _by_region(result: NemaResult) -> dict[str, dict[str, float]]:
    spheres = {f"{sphere.diameter_mm:g} mm": _sphere_figures(sphere) for sphere in result.spheres}
    lung = {"lung_residual_percent": result.lung_residual_percent}
    return spheres | {"background": _background_figures(result), "lung": lung}


def _sphere_figures(sphere: Sphere) -> dict[str, float]:
    return {
        "contrast_percent": sphere.contrast_percent,
        "variability_percent": sphere.variability_percent,
        "cnr": sphere.cnr,
        "mean": sphere.mean,
        **sphere.uptake._asdict(),
        **{f"recovery_{name}": value for name, value in sphere.recovery._asdict().items()},
    }


def _background_figures(result: NemaResult) -> dict[str, float]:
    return {
        "background_mean": result.background_mean,
        "background_sd": result.background_sd,
        "noise_percent": result.noise_percent,
        "calibration": result.calibration,
    }


def _record(image: NemaImage) -> dict[str, object]:
    result, regions = image.result, image.result.regions
    spheres = [
        {
            "diameter_mm": sphere.diameter_mm,
            "kind": "hot" if sphere.hot else "cold",
            "centre_lps_mm": [round(mm, 2) for mm in sphere.centre_lps_mm],
            "slice": spot.plane + 1,
            **_sphere_figures(sphere),
            "background_mean": sphere.background_mean,
        }
        for sphere, spot in zip(result.spheres, regions.spheres, strict=True)
    ]
    return {
        "image": str(image.path),
        "subject": image.subject,
        "method": image.method,
        "units": image.units,
        "voxel_mm": image.voxel_mm,
        "duration_s": image.facts.duration_s,
        "post_filter_mm": image.post_filter_mm,
        "ratio": result.ratio,
        "edition": result.edition,
        "spheres": spheres,
        **_background_figures(result),
        "background_regions": len(regions.background),
        "background_slices": sorted({spot.plane + 1 for spot in regions.background}),
        "lung_residual_percent": result.lung_residual_percent,
        "lung_slices": [spot.plane + 1 for spot in regions.lung],
        "lung_by_slice_percent": result.lung_by_slice_percent,
        "recovery_basis": "background" if result.sphere_truth is None else "fill record",
        "outside_earl_bands": result.outside_bands,
        "meets_earl": result.meets_earl,
        "tilt_deg": result.tilt_deg,
        "notes": result.notes,
    }


def _repeats(images: Sequence[NemaImage]) -> list[dict[str, Any]]:
    """Mean and SD over the scans that share a method and a fill, unless their headers tell them apart."""
    groups = defaultdict(list)
    for image in images:
        result = image.result
        alike = image.facts.scanner, image.facts.reconstruction, *(sphere.hot for sphere in result.spheres)
        groups[image.method, result.ratio, alike].append(result)

    def spread(values: Sequence[Any]) -> dict[str, Any]:
        return {"mean": np.mean(values, axis=0).tolist(), "sd": np.std(values, axis=0, ddof=1).tolist()}

    return [
        {
            "method": method,
            "ratio": ratio,
            "scans": len(results),
            "contrast_percent": spread([[s.contrast_percent for s in result.spheres] for result in results]),
            "variability_percent": spread([[s.variability_percent for s in result.spheres] for result in results]),
            "lung_residual_percent": spread([result.lung_residual_percent for result in results]),
        }
        for (method, ratio, _), results in groups.items()
        if len(results) > 1
    ]

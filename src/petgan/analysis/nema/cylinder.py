"""`nema cylinder`: the calibration and uniformity of a uniformly filled cylinder."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from petgan import __version__
from petgan.analysis.nema.circles import Spot, circle_means, pooled
from petgan.analysis.nema.figures import Mark, View, around, axis_for, view_of
from petgan.analysis.options import CylinderOptions, Reading
from petgan.analysis.points import smooth
from petgan.analysis.study import Entry, Paths, blaming, cnr_caveat, one_each, open_study, sidecar_of
from petgan.core.errors import PetganError
from petgan.core.geometry import Coordinates
from petgan.core.image import Image
from petgan.io.atomic import check_folder, output_folder
from petgan.io.images.registry import open_image
from petgan.io.images.stored import UNKNOWN_UNITS, ImageFacts
from petgan.io.images.suv import BQ_PER_ML
from petgan.io.report import COLOURS, write_json, write_report
from petgan.io.tables import WHOLE, write_table
from petgan.operators.resampling import to_lps

FORMAT_VERSION = 1
TOLERANCE = 0.1  # of the calibration, as EARL allows
# As shares of the cylinder's diameter: the large circle, the five small ones, and how far out four of those lie.
LARGE, SMALL, OUTWARD = 0.75, 0.15, 0.3
END_MARGIN_MM = 15.0
_DIAMETER_RANGE_MM = (25.0, 500.0)
_MAX_OVALITY = 1.12  # long axis over short; the NEMA body phantom's is 1.3
_MIN_FILL = 0.93  # the area over that of a solid disc with the same moments
_MAX_CUT = 0.4  # how much of its width may lie on the image's border
_MAX_TAPER = 0.06  # of the diameter, among the planes that are measured
_PHANTOM_KG = 30.0  # a header's larger weight is not the water's
_PLACES = {"centre": (0, 0), "anterior": (-1, 0), "posterior": (1, 0), "right": (0, -1), "left": (0, 1)}
_FIGURES = ("mean", "ratio", "within_planes_percent", "across_planes_percent", "noise_percent")


@dataclass(frozen=True)
class CylinderResult:
    """NaN means that a figure does not exist. Deviations are from `mean`, and the largest is given by its size."""

    mean: float
    units: str
    within_planes_percent: float  # of the five small circles, each averaged over the planes
    across_planes_percent: float  # of the planes' means
    noise_percent: float  # the voxels' SD
    circles_percent: dict[str, float]
    slices: list[int]  # from 1 at the lowest position
    by_slice_percent: list[float]
    diameter_mm: float
    centre_lps_mm: list[float]
    true_bq_ml: float = math.nan
    truth_from: str | None = None
    ratio: float = math.nan  # measured over true
    calibration_factor: float = math.nan  # with which the ratio would be 1
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class CylinderImage(Entry):
    """One measured image. The figures are in `result`."""

    facts: ImageFacts
    result: CylinderResult
    view: View


def analyse_cylinder(
    images: Paths,
    output: Path | str | None = None,
    *,
    reading: Reading | None = None,
    overwrite: bool = False,
    **choices: Any,
) -> list[CylinderImage]:
    """Measure images of a uniform cylinder, and write `cylinder.json`, `cylinder.csv` and `report.html` to `output`.

    The other keywords are the fields of `CylinderOptions`. Without `output`, nothing is written.
    """
    options, study = CylinderOptions(**choices), open_study(images, reading, phantom=True)
    truths = one_each("concentration_bq_ml", options.concentration_bq_ml or [math.nan], len(study.entries))
    if output is not None:
        check_folder(Path(output), overwrite)
    measured: list[CylinderImage] = []
    for entry, given in zip(study.entries, truths, strict=True):
        scan = study.read(entry.path, math.nan, gaps=True)
        with blaming(entry.path):
            result, view = measure_cylinder(scan.image)
        result = _calibrated(result, entry.path, given, study.reading)
        notes = *([] if measured else study.warnings), *scan.facts.notes, *cnr_caveat(entry, scan), *result.notes
        measured.append(
            CylinderImage(entry.path, entry.subject, entry.method, scan.facts, replace(result, notes=notes), view)
        )
    if output is not None:
        with output_folder(Path(output), overwrite, record="cylinder.json", inputs=study.files) as folder:
            _write(folder, measured)
    return measured


def measure_cylinder(image: Image) -> tuple[CylinderResult, View]:
    """The figures that need no true concentration, and the circles on the mean of the planes that are measured."""
    axis, diameter_mm = _find(image)
    image = replace(image, values=np.nan_to_num(image.values))
    mean, sd = pooled(image, axis, LARGE * diameter_mm)
    steps = OUTWARD * diameter_mm / np.array(image.voxel_mm[1:])
    small = {name: [Spot(spot.plane, *(spot[1:] + steps * way)) for spot in axis] for name, way in _PLACES.items()}
    circles = {
        n: 100 * (float(circle_means(image, s, SMALL * diameter_mm).mean()) / mean - 1) for n, s in small.items()
    }
    by_slice = 100 * (circle_means(image, axis, LARGE * diameter_mm) / mean - 1)
    middle = len(axis) // 2
    marks = [Mark("background", around(image, axis[middle], LARGE * diameter_mm))]
    marks += [Mark("hot", around(image, spots[middle], SMALL * diameter_mm)) for spots in small.values()]
    picture = image.values[[spot.plane for spot in axis]].mean(axis=0) / (2.5 * mean)
    result = CylinderResult(
        mean=mean,
        units=image.units,
        within_planes_percent=max(map(abs, circles.values())),
        across_planes_percent=float(np.abs(by_slice).max()),
        noise_percent=100 * sd / mean,
        circles_percent=circles,
        slices=[spot.plane + 1 for spot in axis],
        by_slice_percent=by_slice.tolist(),
        diameter_mm=diameter_mm,
        centre_lps_mm=to_lps(image, np.mean(axis, axis=0)).tolist(),
    )
    return result, view_of(picture, image.voxel_mm[1:], around(image, axis[middle], 1.15 * diameter_mm), marks)


def _refusal(cause: str) -> PetganError:
    return PetganError(f"this does not look like a uniform cylinder: {cause}. Give one that lies along the bed.")


def _find(image: Image) -> tuple[list[Spot], float]:
    """The cylinder's axis in each plane that lies well inside it, and its diameter."""
    present = np.isfinite(image.values).any(axis=(1, 2))
    # Smoothed only within the planes, so that a bad plane stays as it is.
    flat = Image(np.nan_to_num(image.values), image.affine_lps * (1, 1, 1e3, 1))
    values = smooth(flat, 3 * max(image.voxel_mm[1:])).values
    ranked = np.sort(values[values > 0])[::-1]
    if not ranked.size:
        raise _refusal("it holds no activity")
    level = ranked[np.searchsorted(np.cumsum(ranked, dtype=float), ranked.sum(dtype=float) / 2)]  # of the middle count
    parts = ndimage.label(values > level / 2, np.pad(np.ones((1, 3, 3)), ((1, 1), (0, 0), (0, 0))))[0]
    sections = {plane: _section(image, parts[plane]) for plane in np.flatnonzero(parts.any(axis=(1, 2)))}
    widest = np.percentile([section[2] for section in sections.values()], 75)
    filled = np.array([plane for plane, section in sections.items() if section[2] > widest / 2])
    # An end is in view where a plane beyond it is empty. Slices that were left out of an export are no end.
    margin, planes = END_MARGIN_MM / image.voxel_mm[0], np.flatnonzero(present)
    low = filled[0] - 0.5 + margin if planes[0] < filled[0] else 0
    high = filled[-1] + 0.5 - margin if planes[-1] > filled[-1] else len(values)
    inner = [plane for plane in filled if low <= plane <= high]
    if not inner:
        raise _refusal(f"it is under {2 * END_MARGIN_MM:g} mm long")
    rows, columns, diameters, ovality, fill = np.array([sections[plane] for plane in inner]).T
    diameter_mm = float(np.median(diameters))
    if not _DIAMETER_RANGE_MM[0] < diameter_mm < _DIAMETER_RANGE_MM[1]:
        raise _refusal(f"it is {diameter_mm:.0f} mm across")
    if np.median(ovality) > _MAX_OVALITY or np.median(fill) < _MIN_FILL:
        raise _refusal("its cross-section is not a whole, filled circle")
    if np.ptp(np.percentile(diameters, [10, 90])) > _MAX_TAPER * diameter_mm:
        raise _refusal("its diameter changes along the axis")
    lines = np.polyfit(inner, np.column_stack([rows, columns]), min(len(inner) - 1, 1))
    return [Spot(int(n), *np.polyval(lines, n)) for n in planes if low <= n <= high], diameter_mm


def _section(image: Image, parts: Coordinates) -> tuple[float, ...]:
    """Row, column, diameter, ovality and fill of the largest part of a plane. One that is cut has no fill."""
    index, pixel_mm = np.argwhere(parts == np.bincount(parts[parts > 0]).argmax()), np.array(image.voxel_mm[1:])
    moments = np.linalg.eigvalsh(np.cov((index * pixel_mm).T, ddof=0) + np.diag(pixel_mm**2 / 12))
    area = len(index) * pixel_mm.prod()
    cut_mm = ((index == 0) | (index == np.array(parts.shape) - 1)).sum(axis=0) @ pixel_mm[::-1]
    whole = cut_mm < _MAX_CUT * math.sqrt(area)
    shape = math.sqrt(moments[1] / moments[0]), whole * area / (4 * math.pi * math.sqrt(moments.prod()))
    return *index.mean(axis=0), 2 * math.sqrt(area / math.pi), *shape


def _calibrated(result: CylinderResult, path: Path, given_bq_ml: float, reading: Reading) -> CylinderResult:
    """Without a given concentration, a header that has the water's weight as the patient's gives it: SUV is 1."""
    scale, notes = BQ_PER_ML.get(result.units, 1.0), []
    if not math.isnan(given_bq_ml):
        if result.units.startswith("SUV"):
            raise PetganError(f"{path}: is in SUV, not Bq/mL. Leave out `concentration_bq_ml`; the mean should be 1.")
        result = replace(result, true_bq_ml=given_bq_ml, truth_from="as given", ratio=scale * result.mean / given_bq_ml)
    elif suv := _phantom_suv(result, path, reading):
        true_bq_ml = scale * result.mean / suv if result.units in BQ_PER_ML else math.nan
        result = replace(result, true_bq_ml=true_bq_ml, truth_from="the header's dose and weight", ratio=suv)
    else:
        return replace(result, notes=("For the calibration ratio, give the true `concentration_bq_ml`.",))
    sidecar = sidecar_of(path)
    used = sidecar.get("CalibrationFactor") or sidecar.get("InputOptions", {}).get("calibration")
    if result.units in (*BQ_PER_ML, "SUV", UNKNOWN_UNITS):
        notes += ["The image records no units, so Bq/mL is assumed."] * (result.units == UNKNOWN_UNITS)
        notes += [f"The ratio is more than {TOLERANCE:.0%} from 1."] * (abs(result.ratio - 1) > TOLERANCE)
        factor = (used or (math.nan if "InputOptions" in sidecar else 1)) / result.ratio
    else:
        notes.append(f"The units are {result.units}, not Bq/mL, so the ratio checks no calibration.")
        factor = math.nan if "InputOptions" in sidecar else 1 / result.ratio
    if math.isnan(factor):
        notes.append("For a calibration factor, reconstruct with every correction and --calibration 1.")
    return replace(result, calibration_factor=factor, notes=tuple(notes))


def _phantom_suv(result: CylinderResult, path: Path, reading: Reading) -> float | None:
    stored = open_image(path, reading.series, gaps=True)
    dosing = stored.dosing(0)[0]
    try:
        usable = stored.frames == 1 and 0 < (dosing.weight_kg or 0) < _PHANTOM_KG
        return result.mean * (1 if reading.suv else dosing.suv_factor(result.units)) if usable else None
    except PetganError:
        return None


def _write(folder: Path, images: list[CylinderImage]) -> None:
    """The first image's figures stand at the top of the JSON, and every image's under `images`."""
    records = [
        {"image": i.path, "subject": i.subject, "method": i.method, "duration_s": i.facts.duration_s, **vars(i.result)}
        for i in images
    ]
    write_json(
        folder / "cylinder.json", {"version": FORMAT_VERSION, "petgan": __version__, **records[0], "images": records}
    )
    rows = (i.rows({WHOLE: {name: getattr(i.result, name) for name in _FIGURES}}) for i in images)
    write_table(folder / "cylinder.csv", (row for own in rows for row in own))
    sizes = dict(large=LARGE, small=SMALL, outward=OUTWARD, margin_mm=END_MARGIN_MM)
    write_report(folder / "report.html", "cylinder.html", images=images, colours=COLOURS, axis_for=axis_for, **sizes)

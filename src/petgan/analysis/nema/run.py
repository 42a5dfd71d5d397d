"""`nema analyse`: images of the NEMA body phantom to NU 2 figures, EARL recovery and a report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from petgan.analysis.inputs import Paths, Reading, image_paths, one_each
from petgan.analysis.nema.figures import draw_views
from petgan.analysis.nema.fill_record import Fill, read_fill
from petgan.analysis.nema.measure import analyse, check_fill
from petgan.analysis.nema.report import NemaImage, write_outputs
from petgan.analysis.nema.spheres import Placement, confirm, locate
from petgan.core.errors import PetganError
from petgan.core.geometry import FWHM_PER_SIGMA
from petgan.core.image import Image
from petgan.core.nema_phantom import SPHERE_DIAMETERS_MM
from petgan.io.atomic import check_folder, output_folder
from petgan.io.images.registry import UNKNOWN_METHOD, LabelledImage, image_name
from petgan.io.images.stored import BQ_PER_ML

MAX_FILTER_MM = 30.0


@dataclass(frozen=True)
class NemaOptions:
    """How the phantom is measured. The defaults need nothing but the image."""

    edition: int | None = None  # 2012 (two cold spheres) or 2018 (none); None tells them from the image
    centres: Mapping[float, Sequence[float]] | None = None  # LPS millimetres of any of the spheres, by diameter
    regions_from: Path | str | None = None  # an image of the same scan, whose regions serve all the images
    common_slice: bool = False  # measure all spheres on one slice, not each on the one nearest its centre
    post_filter_mm: float = 0.0  # FWHM of a 3D Gaussian, applied once the phantom has been found

    def __post_init__(self) -> None:
        if not 0 <= self.post_filter_mm <= MAX_FILTER_MM:
            raise PetganError(f"--post-filter: {self.post_filter_mm:g} is not a width from 0 to {MAX_FILTER_MM:g} mm.")
        for diameter, centre in (self.centres or {}).items():
            if diameter not in SPHERE_DIAMETERS_MM:
                sizes = ", ".join(f"{size:g}" for size in SPHERE_DIAMETERS_MM)
                raise PetganError(f"--centre: there is no {diameter:g} mm sphere. The diameters are {sizes}.")
            if len(centre) != 3 or not np.isfinite(centre).all():
                raise PetganError(f"--centre: the {diameter:g} mm sphere needs three numbers: x, y and z in LPS mm.")


def analyse_nema(
    images: Paths,
    output: Path | str | None = None,
    *,
    ratio: float | Sequence[float] | None = None,
    fill: Path | str | None = None,
    options: NemaOptions | None = None,
    reading: Reading | None = None,
    overwrite: bool = False,
) -> list[NemaImage]:
    """Measure images of the NEMA body phantom, and write `nema.json`, `nema.csv` and `report.html` to `output`.

    Give the true sphere-to-background `ratio`, once or for each image, or else the path of a `fill` record.
    Without `output`, nothing is written. An image that is not of this phantom raises `PetganError`.
    """
    options, reading = options or NemaOptions(), reading or Reading()
    paths = image_paths(images)
    if (ratio is None) == (fill is None):
        raise PetganError("Give the spheres' concentration over the background's, with either --ratio or --fill.")
    record = None if fill is None else read_fill(Path(fill))
    ratios = one_each("--ratio", np.ravel(record.ratio if record else ratio or 0).tolist(), len(paths))
    subjects = one_each("--subject", reading.subjects or [""], len(paths))
    methods = one_each("--method", reading.methods or [""], len(paths))
    for each in ratios:
        check_fill(each, options.edition)
    if output is not None:
        check_folder(Path(output), overwrite)

    inputs, shared, measured = [Path(fill)] if fill else [], None, []
    if options.regions_from is not None:
        guide = reading.read(Path(options.regions_from))
        inputs += guide.files
        with _naming(options.regions_from):
            shared = locate(guide.image, options.centres)
    for path, each, subject, method in zip(paths, ratios, subjects, methods, strict=True):
        scan = reading.read(path)
        inputs += scan.files
        scan = replace(scan, subject=subject.strip() or scan.subject, method=method.strip() or scan.method)
        if scan.method == UNKNOWN_METHOD:  # the file's name is then all that tells one reconstruction from another
            scan = replace(scan, subject=subject.strip() or scan.facts.subject or "phantom", method=image_name(path))
        with _naming(path):
            measured.append(_measure(path, scan, each, record, shared, options))
    _tell_apart(measured, repeats=bool(reading.methods))
    if output is not None:
        with output_folder(Path(output), overwrite, inputs=inputs) as folder:
            write_outputs(folder, measured, _settings(options, fill, record))
    return measured


@contextmanager
def _naming(path: Path | str) -> Iterator[None]:
    try:
        yield
    except PetganError as error:
        raise PetganError(f"{path}: {error}") from error


def _measure(
    path: Path, scan: LabelledImage, ratio: float, fill: Fill | None, shared: Placement | None, options: NemaOptions
) -> NemaImage:
    placement = confirm(scan.image, shared) if shared else locate(scan.image, options.centres)
    image = _smoothed(scan.image, options.post_filter_mm)
    truth, doubts = _true_concentration(fill, scan) if fill else (None, [])
    result = analyse(
        image, ratio, placement, edition=options.edition, common_slice=options.common_slice, sphere_truth=truth
    )
    if abs(result.calibration - 1) > 0.1:
        doubts.append(
            f"The background reads {result.calibration:.2f} times the fill record's concentration. "
            "Check the record's times and volumes, and the scanner's calibration."
        )
    result = replace(result, notes=(*scan.facts.notes, *doubts, *result.notes))
    views = draw_views(image, result)
    return NemaImage(path, scan.subject, scan.method, image.units, image.voxel_mm[::-1], scan.facts, result, views)


def _smoothed(image: Image, fwhm_mm: float) -> Image:
    if not fwhm_mm:
        return image
    sigma = fwhm_mm / FWHM_PER_SIGMA / np.array(image.voxel_mm)
    return replace(image, values=ndimage.gaussian_filter(image.values, sigma))


def _true_concentration(fill: Fill, scan: LabelledImage) -> tuple[float | None, list[str]]:
    """The spheres' concentration in the image's units and at its reference time, where both are known."""
    notes, half_life_s, units = [], scan.facts.half_life_s, scan.image.units
    if half_life_s and abs(half_life_s / fill.half_life_s - 1) > 0.02:
        notes.append(
            f"The image's header has a half-life of {half_life_s / 60:.1f} min, and the fill record "
            f"{fill.half_life_s / 60:.1f} min. Check the nuclide."
        )
    if units not in BQ_PER_ML:
        obstacle = f"the image's units are {units}, not Bq/mL"
    elif (moment := fill.scan_time or scan.facts.reference_time) is None:
        obstacle = "the image does not say to what time it is corrected for decay. Add scan_time to the fill record"
    elif (bq_ml := fill.spheres_at(moment)) is None:
        obstacle = f"the image's time, {moment}, cannot be matched to the assay at {fill.assayed}. Give scan_time"
    else:
        return bq_ml / BQ_PER_ML[units], notes
    return None, [*notes, f"Recovery is relative to the measured background, because {obstacle}."]


def _tell_apart(measured: list[NemaImage], repeats: bool) -> None:
    """Name images that share a subject and a method after their files: as subjects if `repeats`, else as methods."""

    def twins() -> list[int]:
        keys = [(item.subject.casefold(), item.method.casefold()) for item in measured]
        counts = Counter(keys)
        return [n for n, key in enumerate(keys) if counts[key] > 1]

    for name in (image_name, Path.as_posix):
        for n in twins():
            item = measured[n]
            measured[n] = replace(item, subject=name(item.path)) if repeats else replace(item, method=name(item.path))
    if left := twins():
        raise PetganError(
            f"{measured[left[0]].path}: is given twice. Give it once, or each time with its own --method."
        )


def _settings(options: NemaOptions, path: Path | str | None, fill: Fill | None) -> dict[str, object]:
    return {
        "common_slice": options.common_slice,
        "post_filter_mm": options.post_filter_mm,
        "given_centres_mm": sorted(map(float, options.centres or ())),
        "regions_from": options.regions_from and str(options.regions_from),
        "fill": fill
        and {
            "record": str(path),
            "assayed": str(fill.assayed),
            "half_life_min": fill.half_life_s / 60,
            "spheres_bq_ml": fill.spheres_bq_ml,
            "background_bq_ml": fill.background_bq_ml,
        },
    }

"""`nema analyse`: images of the NEMA body phantom to NU 2 figures, EARL recovery and a report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from petgan.analysis.nema.figures import draw_views
from petgan.analysis.nema.fill_record import Fill, read_fill
from petgan.analysis.nema.measure import analyse, check_fill
from petgan.analysis.nema.report import NemaImage, write_outputs
from petgan.analysis.nema.spheres import Placement, confirm, locate
from petgan.analysis.options import NemaOptions, Reading
from petgan.analysis.points import smooth
from petgan.analysis.study import Entry, Paths, blaming, cnr_caveat, one_each, open_study
from petgan.core.errors import PetganError
from petgan.io.atomic import check_folder, output_folder
from petgan.io.images.registry import LabelledImage
from petgan.io.images.suv import BQ_PER_ML

MAX_FILTERS = 21
_LIKELY_CALIBRATION_ERROR = 0.1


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
    Each image is measured with each of the options' filters. Without `output`, nothing is written.
    """
    if (ratio is None) == (fill is None):
        raise PetganError("Give the spheres' concentration over the background's, with either `ratio` or `fill`.")
    options, record = options or NemaOptions(), None if fill is None else read_fill(Path(fill))
    study, shared, measured = open_study(images, reading, phantom=True), None, list[NemaImage]()
    ratios = one_each("ratio", np.ravel(record.ratio if record else ratio or 0).tolist(), len(study.entries))
    filters_mm = sorted(set(options.post_filter_mm)) or [0.0]
    if len(filters_mm) > MAX_FILTERS:
        raise PetganError(f"`post_filter_mm`: lists {len(filters_mm)} filters. Give at most {MAX_FILTERS}.")
    for each in ratios:
        check_fill(each, options.edition)
    if output is not None:
        check_folder(Path(output), overwrite)
    if options.regions_from is not None:
        guide = study.read(options.regions_from).image
        with blaming(options.regions_from):
            shared = locate(guide, options.centres)
    for entry, each in zip(study.entries, ratios, strict=True):
        scan = study.read(entry.path)
        with blaming(entry.path):
            placement = confirm(scan.image, shared) if shared else locate(scan.image, options.centres)
            for filter_mm in filters_mm:
                warnings = [] if measured else study.warnings
                item = _measure(entry, scan, each, record, placement, options, filter_mm, warnings)
                measured.append(replace(item, method=f"{entry.method} + {filter_mm:g} mm") if filters_mm[1:] else item)
    if output is not None:
        inputs = study.files + ([Path(fill)] if fill else [])
        with output_folder(Path(output), overwrite, record="nema.json", inputs=inputs) as folder:
            write_outputs(folder, measured, _settings(options, filters_mm, fill, record))
    return measured


def _measure(
    entry: Entry,
    scan: LabelledImage,
    ratio: float,
    fill: Fill | None,
    placement: Placement,
    options: NemaOptions,
    filter_mm: float,
    warnings: Sequence[str],
) -> NemaImage:
    image = smooth(scan.image, filter_mm, "reflect", sigmas=4)
    truth, doubts = _true_concentration(fill, scan) if fill else (None, [])
    result = analyse(
        image, ratio, placement, edition=options.edition, common_slice=options.common_slice, sphere_truth=truth
    )
    if abs(result.calibration - 1) > _LIKELY_CALIBRATION_ERROR:
        doubts.append(
            f"The background reads {result.calibration:.2f} times the fill record's concentration. "
            "Check the record's times and volumes, and the scanner's calibration."
        )
    notes = *warnings, *scan.facts.notes, *cnr_caveat(entry, scan), *doubts, *result.notes
    result = replace(result, notes=notes)
    described = image.units, image.voxel_mm[::-1], scan.facts, filter_mm
    return NemaImage(entry.path, entry.subject, entry.method, *described, result, draw_views(image, result))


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
    elif (bq_ml := fill.spheres_at(moment)) is None and moment.tzinfo is not None:
        obstacle = "the image's time is in UTC, and the fill record's are local. Add scan_time to the fill record"
    elif bq_ml is None:
        obstacle = f"the image's time, {moment}, cannot be matched to the assay at {fill.assayed}. Give scan_time"
    else:
        return bq_ml / BQ_PER_ML[units], notes
    return None, [*notes, f"Recovery is relative to the measured background, because {obstacle}."]


def _settings(
    options: NemaOptions, filters_mm: list[float], path: Path | str | None, fill: Fill | None
) -> dict[str, object]:
    return {
        "common_slice": options.common_slice,
        "post_filter_mm": filters_mm if filters_mm[1:] else filters_mm[0],
        "given_centres_mm": sorted(map(float, options.centres or ())),
        "regions_from": options.regions_from,
        "fill": fill
        and {
            "record": str(path),
            "assayed": str(fill.assayed),
            "half_life_min": fill.half_life_s / 60,
            "spheres_bq_ml": fill.spheres_bq_ml,
            "background_bq_ml": fill.background_bq_ml,
        },
    }

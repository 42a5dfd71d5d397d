"""`stats quality`: images against a known truth."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from petgan.analysis.choices import Normalisation
from petgan.analysis.inputs import SUBJECT_MARK, Paths, Reading, for_subject, listed, name_study, one_each
from petgan.analysis.quality import SSIM_WINDOW, Matched, match, slice_quality, volume_quality
from petgan.core.errors import PetganError
from petgan.core.image import Image
from petgan.core.progress import Progress
from petgan.io.atomic import output_file
from petgan.io.images.registry import read_labelled
from petgan.io.tables import WHOLE, Row, write_table

FORMAT_VERSION = 1
_SCALING = {
    Normalisation.NONE: "none: values are compared as they are",
    Normalisation.MEAN: "each image is scaled to the truth's mean in the mask",
    Normalisation.FIT: "each image is scaled to the truth by least squares in the mask",
}


@dataclass(frozen=True)
class QualityResult:
    rows: list[Row]
    definitions: dict[str, str]
    warnings: list[str]
    settings_file: Path


def measure_quality(
    images: Paths,
    truth: Paths,
    output: Path | str,
    *,
    mask: Path | str | None = None,
    threshold: float | None = None,
    normalise: Normalisation | str = Normalisation.NONE,
    data_range: float | None = None,
    by_slice: bool = False,
    reading: Reading | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> QualityResult:
    """Write SSIM, PSNR and rRMSE to the table `output`, and what they mean to a JSON file beside it.

    `truth` is one image, or one for each of `images`. In it and in `mask`, `{subject}` stands for the subject's name.
    """
    if data_range is not None and not 0 < data_range < math.inf:
        raise PetganError(
            f"--data-range: {data_range:g} is not a positive number. Give the span of the truth's values."
        )
    if threshold is not None and not 0 <= threshold < 1:
        raise PetganError(f"--threshold: {threshold:g} is not a fraction of the truth's maximum. Give one such as 0.1.")
    output, normalise, chosen = Path(output), Normalisation(normalise), reading or Reading()
    definitions = _definitions(mask, threshold, normalise, data_range, by_slice)
    settings_file, rows, records = output.with_name(f"{output.stem}_settings.json"), [], []
    inputs: list[Path] = []

    @lru_cache(2)
    def read_shared(path: Path, suv: bool = False) -> Image:
        stored = read_labelled(path, frame=chosen.frame, suv=suv)
        inputs.extend(stored.files)
        return stored.image

    with output_file(output, overwrite, inputs=inputs) as table:
        entries, warnings = name_study(images, chosen)
        for entry, given in zip(entries, one_each("--truth", listed(truth), len(entries)), strict=True):
            scan, truth_path = chosen.read(entry.path), for_subject(given, entry.subject)
            known = read_shared(truth_path, chosen.suv)
            region = read_shared(for_subject(mask, entry.subject)) if mask else None
            inputs += scan.files
            try:
                pair = match(scan.image, known, region, threshold, normalise, data_range)
            except PetganError as error:
                raise PetganError(f"{entry.path} against {truth_path}: {error}") from error
            for name, metrics in _by_region(pair, by_slice).items():
                rows += [Row(entry.subject, entry.method, name, metric, value) for metric, value in metrics.items()]
            warnings += [f"{entry.path}: {note}" for note in (*scan.facts.notes, *_doubts(pair))]
            names = dict(subject=entry.subject, method=entry.method, image=str(entry.path), truth=str(truth_path))
            records.append(names | {"data_range": pair.data_range, "scale": pair.scale, "voxels": int(pair.mask.sum())})
            if progress:
                progress(len(records) / len(entries))
        subjects = {entry.subject.casefold() for entry in entries}
        if len(subjects) > 1 == len({record["truth"] for record in records}):
            warnings.append(f"{len(subjects)} subjects share one truth. For one each, put {SUBJECT_MARK} in --truth.")
        write_table(table, rows)
        settings = {"version": FORMAT_VERSION, **definitions, "images": records, "warnings": warnings}
        table.with_name(settings_file.name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    return QualityResult(rows, definitions, warnings, settings_file)


def _by_region(pair: Matched, by_slice: bool) -> dict[str, dict[str, float]]:
    if not by_slice:
        return {WHOLE: volume_quality(pair)}
    return {f"slice {n}": metrics for n, metrics in enumerate(slice_quality(pair), start=pair.first_plane + 1)}


def _doubts(pair: Matched) -> list[str]:
    doubts = []
    ratio = pair.values.sum(where=pair.mask, dtype=float) / (pair.truth.sum(where=pair.mask, dtype=float) or math.nan)
    if pair.scale == 1 and not 0.67 < ratio < 1.5:
        doubts.append(f"Its total is {ratio:.3g} times the truth's. If their units differ, add --normalise mean.")
    if pair.truth_in_view < 0.95:
        doubts.append(f"It covers {pair.truth_in_view:.0%} of the truth's activity; only that part is compared.")
    return doubts


def _definitions(
    mask: Path | str | None, threshold: float | None, normalise: Normalisation, span: float | None, by_slice: bool
) -> dict[str, str]:
    limits = [f"{mask} is not 0"] if mask else []
    limits += [] if threshold is None else [f"the truth exceeds {threshold:g} of its maximum"]
    window = "in each transverse slice" if by_slice else f"in 3D (2D with under {SSIM_WINDOW} slices)"
    return {
        "grid": "the image's; the truth is resampled to it in patient coordinates",
        "mask": f"where {' and '.join(limits)}" if limits else "none: every voxel that image and truth share",
        "normalisation": _SCALING[normalise],
        "data_range": f"{span:g}" if span else "the truth's maximum minus its minimum",
        "ssim": f"scikit-image's, with a uniform window of {SSIM_WINDOW} voxels {window}",
        "rrmse": "RMS error over the truth's RMS; rrmse_mean divides by the truth's mean",
    }

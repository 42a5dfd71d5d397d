"""`stats quality`: images against a known truth."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from petgan.analysis.choices import Normalisation
from petgan.analysis.quality import SSIM_WINDOW, Matched, match, slice_quality, volume_quality
from petgan.errors import PetganError
from petgan.io.atomic import output_file
from petgan.io.images import read_labelled
from petgan.io.tables import WHOLE, Row, write_table
from petgan.workflows.stats_inputs import Reading, image_paths, one_each, read_study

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
    images: Sequence[Path | str],
    truth: Path | str | Sequence[Path | str],
    output: Path | str,
    *,
    mask: Path | str | None = None,
    threshold: float | None = None,
    normalise: Normalisation = Normalisation.NONE,
    data_range: float | None = None,
    by_slice: bool = False,
    reading: Reading | None = None,
    overwrite: bool = False,
) -> QualityResult:
    """Write SSIM, PSNR and rRMSE to the table `output`, and what they mean to a JSON file beside it.

    `truth` is one image, or one for each of `images`.
    """
    if data_range is not None and not 0 < data_range < math.inf:
        raise PetganError(
            f"--data-range: {data_range:g} is not a positive number. Give the span of the truth's values."
        )
    if threshold is not None and not 0 <= threshold < 1:
        raise PetganError(f"--threshold: {threshold:g} is not a fraction of the truth's maximum. Give one such as 0.1.")
    paths, output, normalise = image_paths(images), Path(output), Normalisation(normalise)
    truths = one_each("--truth", [truth] if isinstance(truth, Path | str) else truth, len(paths))
    read_truth, region = lru_cache(1)(read_labelled), read_labelled(Path(mask)) if mask else None
    definitions = _definitions(mask, threshold, normalise, data_range, by_slice)
    rows, records, warnings, inputs = [], [], [], [*region.files] if region else []
    settings_file = output.with_name(f"{output.stem}_settings.json")
    with output_file(output, overwrite, inputs=inputs) as table:
        for path, truth_path, scan in zip(paths, truths, read_study(paths, reading or Reading()), strict=True):
            known = read_truth(Path(truth_path))
            inputs += [*scan.files, *known.files]
            try:
                pair = match(
                    scan.image, known.image, region.image if region else None, threshold, normalise, data_range
                )
            except PetganError as error:
                raise PetganError(f"{path} against {truth_path}: {error}") from error
            for name, metrics in _by_region(pair, by_slice).items():
                rows += [Row(scan.subject, scan.method, name, metric, value) for metric, value in metrics.items()]
            warnings += [f"{path}: {note}" for note in (*scan.facts.notes, *_doubts(pair))]
            names = {"subject": scan.subject, "method": scan.method, "image": str(path), "truth": str(truth_path)}
            records.append(names | {"data_range": pair.data_range, "scale": pair.scale, "voxels": int(pair.mask.sum())})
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

"""`stats quality`: SSIM, PSNR and relative RMS error against a known truth."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage
from skimage.metrics import structural_similarity

from petgan.analysis.options import SUBJECT_MARK, Normalisation, QualityOptions, Reading
from petgan.analysis.points import Mask, crop
from petgan.analysis.study import Entry, Paths, blaming, listed, one_each, open_study
from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.image import Image
from petgan.core.naming import folder_name
from petgan.core.progress import Progress
from petgan.io.atomic import output_file
from petgan.io.report import figure_uri, write_json, write_report
from petgan.io.tables import WHOLE, Row, write_table
from petgan.operators.resampling import resample_like, to_index, to_lps

FORMAT_VERSION = 1
METRICS = ("ssim", "psnr", "rrmse", "rrmse_mean")
SSIM_WINDOW = 7
MAX_PICTURES, _PICTURE_METHODS = 12, 6
_SLAB = 32  # planes at a time, which bounds SSIM's memory
_SCALING = {
    Normalisation.NONE: "none: values are compared as they are",
    Normalisation.MEAN: "each image is scaled to the truth's mean in the mask",
    Normalisation.FIT: "each image is scaled to the truth by least squares in the mask",
}


@dataclass(frozen=True, eq=False)
class Matched:
    """An image and its truth on the image's grid, cropped to where both exist."""

    values: Array  # after scaling
    truth: Array
    mask: Mask
    scale: float
    data_range: float
    first_plane: int  # of the image
    truth_in_view: float  # the share of the truth's total that the image covers


def match(image: Image, truth: Image, options: QualityOptions | None = None, mask: Image | None = None) -> Matched:
    """The data range is by default the truth's maximum minus its minimum, whatever the mask and the threshold."""
    options = options or QualityOptions()
    moved = resample_like(truth, image, fill=np.nan)
    shared = np.isfinite(moved.values)
    if not shared.any():
        raise PetganError("the two do not overlap in patient coordinates. Check that the truth belongs to this scan.")
    box = ndimage.find_objects(shared.view(np.uint8))[0]
    image, chosen, true = crop(image, box), shared[box], np.nan_to_num(moved.values[box])
    if mask is not None:
        chosen = chosen & (resample_like(mask, image, labels=True).values != 0)
    if options.threshold is not None:
        chosen = chosen & (true > options.threshold * true.max())
    data_range = options.data_range or float(np.ptp(true))
    if not true[chosen].any():
        raise PetganError("the truth is empty where the image and the mask lie. Check that they belong together.")
    if data_range == 0:
        raise PetganError("the truth is uniform, so it gives no data range. Give one with `data_range`.")
    scale = _scale(image.values[chosen].astype(np.float64), true[chosen].astype(np.float64), options.normalise)
    seen = float(np.abs(true).sum(dtype=float) * np.prod(image.voxel_mm))
    whole = float(np.abs(truth.values).sum(dtype=float) * np.prod(truth.voxel_mm))
    values = np.where(shared[box], image.values * np.float32(scale), 0)
    return Matched(values, true, chosen, scale, data_range, box[0].start, min(seen / whole, 1.0))


def _scale(values: np.ndarray, truth: np.ndarray, normalisation: Normalisation) -> float:
    if normalisation == Normalisation.NONE:
        return 1.0
    weights = values if normalisation == Normalisation.FIT else np.ones_like(values)
    if not weights @ values > 0:
        raise PetganError("the image holds no activity where it is compared, so it cannot be normalised. Check it.")
    return float(weights @ truth / (weights @ values))


def volume_quality(pair: Matched) -> dict[str, float]:
    """SSIM's window is a cube, or a square when there are too few planes for one."""
    if len(pair.truth) < SSIM_WINDOW:
        maps = [_ssim_values(pair, plane) for plane in range(len(pair.truth))]
    else:
        starts = range(0, len(pair.truth) - SSIM_WINDOW + 1, _SLAB)
        maps = [_ssim_values(pair, slice(start, start + _SLAB + SSIM_WINDOW - 1)) for start in starts]
    return _metrics(pair, slice(None), np.concatenate(maps))


def slice_quality(pair: Matched) -> list[dict[str, float]]:
    """For each transverse plane, with the whole volume's data range and scale."""
    return [_metrics(pair, plane, _ssim_values(pair, plane)) for plane in range(len(pair.truth))]


def _ssim_values(pair: Matched, planes: int | slice) -> np.ndarray:
    """SSIM at the chosen voxels whose whole window lies in the image."""
    truth, values = pair.truth[planes], pair.values[planes]
    if min(truth.shape) < SSIM_WINDOW:
        return np.empty(0)
    local = np.ones(truth.shape, np.float32)  # as in the air, where both are 0, which is most of a head's matrix
    for filled in ndimage.find_objects(((truth != 0) | (values != 0)).view(np.uint8)):
        box = tuple(slice(max(side.start - SSIM_WINDOW, 0), side.stop + SSIM_WINDOW) for side in filled)
        scaled = (v[box].astype(np.float64) / pair.data_range for v in (truth, values))
        _, local[box] = structural_similarity(*scaled, win_size=SSIM_WINDOW, data_range=1.0, full=True)
    inner = (slice(SSIM_WINDOW // 2, -(SSIM_WINDOW // 2)),) * truth.ndim
    return local[inner][pair.mask[planes][inner]]


def _metrics(pair: Matched, planes: int | slice, ssim: np.ndarray) -> dict[str, float]:
    truth, values = (v[planes][pair.mask[planes]].astype(np.float64) for v in (pair.truth, pair.values))
    if not truth.size:
        return dict.fromkeys(METRICS, math.nan)
    error, rms, mean = math.sqrt(np.mean((values - truth) ** 2)), math.sqrt(np.mean(truth**2)), float(truth.mean())
    return {
        "ssim": float(ssim.mean(dtype=float)) if ssim.size else math.nan,
        "psnr": 20 * math.log10(pair.data_range / error) if error else math.inf,
        "rrmse": error / rms if rms else math.nan,
        "rrmse_mean": error / mean if mean > 0 else math.nan,
    }


@dataclass(frozen=True)
class QualityResult:
    rows: list[Row]
    definitions: dict[str, str]
    warnings: list[str]
    settings_file: Path
    report: Path


@dataclass
class _Gallery:
    """One subject's images, in one plane of their truth."""

    subject: str
    truth: Image
    planes: dict[str, Array] = field(default_factory=dict)  # by method, like the next
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)

    def add(self, entry: Entry, image: Image, pair: Matched, metrics: dict[str, float]) -> None:
        self.planes[entry.method] = pair.scale * resample_like(image, self.truth, labels=True, fill=np.nan).values[0]
        self.metrics[entry.method] = metrics

    def draw(self, table: Path, number: int) -> list[str]:
        """Save the pictures beside the table, and return them for the report."""
        from petgan.analysis.plots import plot_planes

        panels = [(name, f"error {self.metrics[name]['rrmse']:.1%}", plane) for name, plane in self.planes.items()]
        (_, row_mm, column_mm), uris = self.truth.voxel_mm, []
        for first in range(0, len(panels), _PICTURE_METHODS):
            figure = plot_planes(self.truth.values[0], panels[first : first + _PICTURE_METHODS], row_mm / column_mm)
            name = f"{table.stem}_{number:02}_{folder_name(self.subject)}" + f"_{first + 1}" * (first > 0)
            uris.append(figure_uri(figure, table.with_name(f"{name}.png")))
        return uris


def _fullest_plane(truth: Image, image: Image) -> Image:
    """The truth's transverse plane that holds most activity within the image; of near equals, the middle one."""
    planes, rows, columns = truth.values.shape
    at = to_index(image, to_lps(truth, [(plane, rows / 2, columns / 2) for plane in range(planes)]))[:, 0] + 0.5
    totals = np.abs(truth.values).sum(axis=(1, 2), dtype=float) * (at >= 0) * (at <= len(image.values))
    full = np.flatnonzero(totals >= 0.98 * totals.max())
    plane = crop(truth, (slice(full[len(full) // 2], full[len(full) // 2] + 1), slice(None), slice(None)))
    return replace(plane, values=plane.values.copy())


def measure_quality(
    images: Paths,
    truth: Paths,
    output: Path | str,
    *,
    reading: Reading | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **choices: Any,
) -> QualityResult:
    """Write SSIM, PSNR and rRMSE to the table `output`, with a JSON file of what they mean and a report beside it.

    `truth` is one image, or one for each of `images`; `{subject}` in it stands for the subject's name.
    The other keywords are the fields of `QualityOptions`.
    """
    options, output, study = QualityOptions(**choices), Path(output), open_study(images, reading)
    entries, warnings, definitions = study.entries, study.warnings, _definitions(options)
    settings_file, rows, records = output.with_name(f"{output.stem}_settings.json"), [], []
    read_shared, report = lru_cache(2)(study.read), output.with_name(f"{output.stem}_report.html")
    galleries: dict[tuple[str, Path], _Gallery] = {}
    with output_file(output, overwrite, inputs=study.files) as table:
        for entry, given in zip(entries, one_each("truth", listed(truth), len(entries)), strict=True):
            scan, truth_path = study.read(entry.path), entry.own(given)
            known = read_shared(truth_path, series=None).image
            mask = read_shared(entry.own(options.mask), series=None, suv=False).image if options.mask else None
            with blaming(f"{entry.path} against {truth_path}"):
                pair = match(scan.image, known, options, mask)
            by_region = _by_region(pair, options.by_slice)
            rows += entry.rows(by_region)
            if (key := (entry.key[0], truth_path)) not in galleries:
                galleries[key] = _Gallery(entry.subject, _fullest_plane(known, scan.image))
            galleries[key].add(
                entry, scan.image, pair, by_region.get(WHOLE) or _metrics(pair, slice(None), np.empty(0))
            )
            warnings += [f"{entry.path}: {note}" for note in (*scan.facts.notes, *_doubts(pair))]
            names = dict(subject=entry.subject, method=entry.method, image=entry.path, truth=truth_path)
            records.append(names | {"data_range": pair.data_range, "scale": pair.scale, "voxels": int(pair.mask.sum())})
            if progress:
                progress(len(records) / len(entries))
        subjects = {entry.subject.casefold() for entry in entries}
        if len(subjects) > 1 == len({record["truth"] for record in records}):
            warnings.append(f"{len(subjects)} subjects share one truth. For one each, put {SUBJECT_MARK} in `truth`.")
        write_table(table, rows)
        settings = {"version": FORMAT_VERSION, **definitions, "images": records, "warnings": warnings}
        write_json(table.with_name(settings_file.name), settings)
        pictures = [
            gallery.draw(table, n) for n, gallery in enumerate(list(galleries.values())[:MAX_PICTURES], start=1)
        ]
        context = dict(galleries=galleries.values(), pictures=pictures, definitions=definitions, warnings=warnings)
        write_report(table.with_name(report.name), "quality.html", **context)
    return QualityResult(rows, definitions, warnings, settings_file, report)


def _by_region(pair: Matched, by_slice: bool) -> dict[str, dict[str, float]]:
    if not by_slice:
        return {WHOLE: volume_quality(pair)}
    return {f"slice {n}": metrics for n, metrics in enumerate(slice_quality(pair), start=pair.first_plane + 1)}


def _doubts(pair: Matched) -> Iterator[str]:
    ratio = pair.values.sum(where=pair.mask, dtype=float) / (pair.truth.sum(where=pair.mask, dtype=float) or math.nan)
    if pair.scale == 1 and not 0.67 < ratio < 1.5:
        yield f"Its total is {ratio:.3g} times the truth's. If their units differ, set `normalise` to mean."
    if pair.truth_in_view < 0.95:
        yield f"It covers {pair.truth_in_view:.0%} of the truth's activity; only that part is compared."


def _definitions(options: QualityOptions) -> dict[str, str]:
    limits = [f"{options.mask} is not 0"] if options.mask else []
    limits += [] if options.threshold is None else [f"the truth exceeds {options.threshold:g} of its maximum"]
    window = "in each transverse slice" if options.by_slice else f"in 3D (2D with under {SSIM_WINDOW} slices)"
    return {
        "grid": "the image's; the truth is resampled to it in patient coordinates",
        "mask": f"where {' and '.join(limits)}" if limits else "none: every voxel that image and truth share",
        "normalisation": _SCALING[options.normalise],
        "data_range": f"{options.data_range:g}" if options.data_range else "the truth's maximum minus its minimum",
        "ssim": f"scikit-image's, with a uniform window of {SSIM_WINDOW} voxels {window}",
        "rrmse": "RMS error over the truth's RMS; rrmse_mean divides by the truth's mean",
    }

"""A seeded set of training images, with the paper's measures of it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image as Picture

from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.progress import Progress
from petgan.io.atomic import check_folder, output_folder, read_json
from petgan.io.images.folder import open_image_folder
from petgan.io.tables import write_csv
from petgan.training.options import MOST_IMAGES, DatasetOptions
from petgan.training.phantoms import GENERATORS, PhantomSource, UserImages
from petgan.training.pictures import write_sheet
from petgan.training.plane_data import NON_CLINICAL_MIX, cut_planes

DATASET_VERSION = 1
OWN, _RECORD = "own", "dataset.json"
_HALF_WIDTH_MM, _SHOWN = 120.0, 6
Summary = dict[str, dict[str, tuple[float, float]]]  # by source and measure: the mean and the standard deviation


def build_dataset(
    output: str | Path,
    count: int = DatasetOptions.count,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Summary:
    """Write `count` images, from each source in turn. With no source named, they are the non-clinical generators.

    `options` are the other fields of `DatasetOptions`.
    """
    asked, output = DatasetOptions(count=count, **options), Path(output)
    count, images, seed = asked.count, asked.images, asked.seed
    names = [name.strip().lower() for given in asked.generators for name in given.split(",") if name.strip()]
    if unknown := [name for name in names if name not in GENERATORS]:
        raise PetganError(f"`generators`: {unknown[0]} is unknown. Choose from {', '.join(GENERATORS)}.")
    check_folder(output, overwrite)
    sources: dict[str, PhantomSource] = {n: GENERATORS[n] for n in names or ([] if images else NON_CLINICAL_MIX)}
    folder = open_image_folder(images) if images else None
    if folder:
        sources[OWN] = UserImages(folder.readers)
    rows, shown = [], {name: list[tuple[str, Array]]() for name in list(sources)[:count]}
    inputs = folder.files if folder else ()
    with output_folder(output, overwrite, record=_RECORD, inputs=inputs, unlisted=_unlisted) as staged:
        (staged / "images").mkdir()
        for number in range(count):
            name = list(sources)[number % len(sources)]
            plane, file = _draw(sources[name], np.random.default_rng((seed, number))), f"{name}-{number:06}.png"
            Picture.fromarray(np.rint(65535 * plane).astype(np.uint16)).save(staged / "images" / file, compress_level=1)
            rows.append((file, name, *(round(measure(plane), 4) for measure in MEASURES.values())))
            if len(shown[name]) < _SHOWN:
                shown[name].append((file, plane))
            if progress:
                progress((number + 1) / count)
        summary = {name: _spread([row[2:] for row in rows if name in (row[1], "all")]) for name in (*shown, "all")}
        write_csv(staged / "measures.csv", ("image", "source", *MEASURES), rows)
        write_sheet(staged / "preview.png", list(shown.values()))
        record = {"version": DATASET_VERSION, "count": count, "seed": seed, "mean_and_deviation": summary}
        (staged / _RECORD).write_text(json.dumps(record, indent=2), encoding="utf-8")
    return summary


def _unlisted(folder: Path) -> list[str]:
    """The files of a set whose record has no list. Their names follow from its sources and its count."""
    match read_json(folder / _RECORD):
        case {"count": int(count), "mean_and_deviation": dict(summary)}:
            names = cycle(name for name in summary if name in (*GENERATORS, OWN))
            images = (f"images/{name}-{n:06}.png" for n, name in enumerate(islice(names, min(abs(count), MOST_IMAGES))))
            return [_RECORD, "measures.csv", "preview.png", *images]
    return []


def _draw(source: PhantomSource, rng: np.random.Generator) -> Array:
    for _ in range(100):
        if len(planes := cut_planes(source, _HALF_WIDTH_MM, rng)):
            return planes[rng.integers(len(planes))]
    raise PetganError("`images`: the middle of these images is empty. Crop them to their content.")


def _spread(rows: Sequence[Sequence[object]]) -> dict[str, tuple[float, float]]:
    columns = zip(MEASURES, np.array(rows, float).T, strict=True)
    return {name: (round(float(column.mean()), 4), round(float(column.std()), 4)) for name, column in columns}


# The paper chose its training images by four measures. Each takes a square image from 0 to 1.


def entropy_bits(image: Array) -> float:
    """Shannon's, of the histogram of 256 grey levels."""
    counts = np.bincount(np.rint(255 * image).astype(np.intp).ravel())
    shares = counts[counts > 0] / image.size
    return float(shares @ np.log2(1 / shares))


def symmetry(image: Array) -> float:
    """The correlation with the mirror image: left to right or top to bottom, whichever is higher."""
    centred = image - image.mean(dtype=np.float64)
    power = np.square(centred).sum()
    return float(max((centred * np.flip(centred, axis)).sum() for axis in (0, 1)) / power) if power > 1e-12 else 1.0


def contrast(image: Array) -> float:
    """Root-mean-square contrast: the standard deviation of the grey levels."""
    return float(image.std(dtype=np.float64))


def fractal_dimension(image: Array) -> float:
    """Of the grey-level surface, by differential box counting: 2 when it is flat, toward 3 as it roughens."""
    side = len(image)
    sizes, counts = [size for size in (4, 8, 16, 32) if side % size == 0], []
    padded = np.pad(image, (0, 1), "edge")
    for size in sizes:  # neighbouring cells share a border, so that no step between them is missed
        cells = sliding_window_view(padded, (size + 1, size + 1))[::size, ::size]
        counts.append(np.maximum(np.ptp(cells, (2, 3)) * side / size, 1).sum())
    return float(-np.polyfit(np.log(sizes), np.log(counts), 1)[0])


MEASURES = {measure.__name__: measure for measure in (entropy_bits, symmetry, contrast, fractal_dimension)}

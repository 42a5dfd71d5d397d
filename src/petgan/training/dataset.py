"""A seeded set of training images, with the paper's measures of it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image as Picture

from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.progress import Progress
from petgan.io.atomic import check_folder, output_folder
from petgan.io.images.folder import open_image_folder
from petgan.io.tables import write_csv
from petgan.training.measures import MEASURES
from petgan.training.phantoms import GENERATORS
from petgan.training.pictures import write_sheet
from petgan.training.plane_data import cut_planes, non_clinical_mix
from petgan.training.scans import PhantomSource
from petgan.training.user_images import UserImages

DATASET_VERSION = 1
MOST_IMAGES = 100_000
OWN = "own"
_HALF_WIDTH_MM, _SHOWN = 120.0, 6
Summary = dict[str, dict[str, tuple[float, float]]]  # by source and measure: the mean and the standard deviation


def build_dataset(
    output: str | Path,
    count: int = 200,
    generators: Sequence[str] = (),
    images: str | Path | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Summary:
    """Write `count` images, from each source in turn. With no source named, they are the non-clinical generators."""
    names = [name.strip().lower() for given in generators for name in given.split(",") if name.strip()]
    if unknown := [name for name in names if name not in GENERATORS]:
        raise PetganError(f"--generator {unknown[0]}: no such generator. Choose from {', '.join(GENERATORS)}.")
    if not 1 <= count <= MOST_IMAGES or seed < 0:
        raise PetganError(f"--count must be from 1 to {MOST_IMAGES:,}, and --seed at least 0. Correct them.")
    output = Path(output)
    check_folder(output, overwrite)
    sources: dict[str, PhantomSource] = {n: GENERATORS[n] for n in names or ([] if images else non_clinical_mix())}
    folder = open_image_folder(Path(images)) if images else None
    if folder:
        sources[OWN] = UserImages(folder.readers)
    rows, shown = [], {name: list[tuple[str, Array]]() for name in list(sources)[:count]}
    stale = [f"images/{name}-{'[0-9]' * 6}.png" for name in (*GENERATORS, OWN)]
    with output_folder(output, overwrite, stale=stale, inputs=folder.files if folder else ()) as staged:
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
        (staged / "dataset.json").write_text(json.dumps(record, indent=2), encoding="utf-8")
    return summary


def _draw(source: PhantomSource, rng: np.random.Generator) -> Array:
    for _ in range(100):
        if len(planes := cut_planes(source, _HALF_WIDTH_MM, rng)):
            return planes[rng.integers(len(planes))]
    raise PetganError("--images: the middle of these images is empty. Crop them to their content.")


def _spread(rows: Sequence[Sequence[object]]) -> dict[str, tuple[float, float]]:
    columns = zip(MEASURES, np.array(rows, float).T, strict=True)
    return {name: (round(float(column.mean()), 4), round(float(column.std()), 4)) for name, column in columns}

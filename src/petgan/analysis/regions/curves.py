"""Time-activity curves, as the TSV and JSON files of BIDS derivatives that kinetic-modelling tools read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from petgan import __version__
from petgan.analysis.points import crop, index_of
from petgan.analysis.regions.measure import Region, in_voxels, mean_in
from petgan.core.errors import PetganError
from petgan.core.geometry import Coordinates
from petgan.core.image import Image, ImageSeries
from petgan.io.images.stored import ImageFacts
from petgan.io.report import write_json
from petgan.io.tables import write_csv

FORMAT_VERSION = 1
_TIMES = ("frame_start", "frame_end")


@dataclass(frozen=True, eq=False)
class Curves:
    starts_s: Coordinates
    ends_s: Coordinates
    means: dict[str, Coordinates]  # by region
    units: str
    decay_corrected: bool | None


def measure_curves(frames: ImageSeries, facts: ImageFacts, mean: Image, regions: Mapping[str, Region]) -> Curves:
    """Each frame's mean in the part of each region that is in view in `mean`, a part of the frames' mean."""
    if frames.starts_s is None or frames.durations_s is None:
        raise PetganError(
            "its frames' times are not recorded, and curves need them. "
            "For NIfTI, put FrameTimesStart and FrameDuration, in seconds, in a JSON file of the same name."
        )
    if taken := set(_TIMES) & regions.keys():
        raise PetganError(f"a region may not be named {taken.pop()}, like a column of times. Rename it.")

    def like_mean(frame: Image) -> Image:
        first = np.rint(index_of(frame, mean.affine_lps[:3, 3:])[:, 0]).astype(int)
        return crop(frame, tuple(map(slice, first, first + mean.values.shape)))

    voxels = [in_voxels(mean, region) for region in regions.values()]
    means = np.array([[mean_in(part, own) for own in voxels] for part in map(like_mean, frames)])
    starts, by_region = np.array(frames.starts_s), dict(zip(regions, means.T, strict=True))
    return Curves(starts, starts + frames.durations_s, by_region, mean.units, facts.decay_corrected)


def write_curves(path: Path, curves: Curves) -> None:
    columns = np.column_stack([curves.starts_s, curves.ends_s, *curves.means.values()])
    write_csv(path, [*_TIMES, *curves.means], columns.tolist(), separator="\t", missing="n/a")
    keys = {"version": FORMAT_VERSION, "petgan": __version__, "Units": curves.units}
    keys |= {"ImageDecayCorrected": curves.decay_corrected, **{name: {"Units": "s"} for name in _TIMES}}
    write_json(path.with_suffix(".json"), keys)

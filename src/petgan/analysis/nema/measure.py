"""The image-quality figures of NEMA NU 2, with the contrast-to-noise ratio and EARL recovery."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from petgan.analysis.nema.body import with_slices_along
from petgan.analysis.nema.circles import (
    BACKGROUND_COUNT,
    BACKGROUND_DIAMETER_MM,
    BACKGROUND_OFFSETS_MM,
    LUNG_DIAMETER_MM,
    Regions,
    circle_means,
    lay_out,
    pooled,
)
from petgan.analysis.nema.earl import BANDS_RATIO, Uptake, outside_bands, uptake
from petgan.analysis.nema.spheres import Placement, locate, spheres_named
from petgan.core.errors import PetganError
from petgan.core.geometry import Coordinates
from petgan.core.image import Image
from petgan.core.nema_phantom import SPHERE_DIAMETERS_MM
from petgan.operators.resampling import to_index

FILLS = {2012: (True,) * 4 + (False,) * 2, 2018: (True,) * 6}  # which spheres are hot
LUNG_MARGINS_MM = {2012: 10.0, 2018: 30.0}
_LIKELY_PERCENT = (45, 110)  # of the largest hot sphere; a 4:1 fill taken for 8:1 stays under 43
_NOISE_FREE = 1e-3  # below this, the background's SD is rounding and the blur of distant walls


@dataclass(frozen=True)
class Sphere:
    """NaN means that a figure does not exist: CNR without noise, or EARL's measures for a cold sphere."""

    diameter_mm: float
    hot: bool
    centre_lps_mm: tuple[float, ...]
    mean: float
    background_mean: float  # in circles of the same diameter
    contrast_percent: float
    variability_percent: float
    cnr: float
    uptake: Uptake
    recovery: Uptake


@dataclass(frozen=True, eq=False)
class NemaResult:
    spheres: tuple[Sphere, ...]  # from small to large
    ratio: float
    edition: int
    background_mean: float
    background_sd: float  # of voxels
    lung_by_slice_percent: tuple[float, ...]
    sphere_truth: float | None  # what `recovery` divides by; None if that is the measured background times the ratio
    tilt_deg: float  # between the phantom's axis and the slices' normal
    placement: Placement
    regions: Regions  # which index the image as `across_phantom` returns it
    notes: tuple[str, ...]

    @property
    def lung_residual_percent(self) -> float:
        return float(np.mean(self.lung_by_slice_percent))

    @property
    def noise_percent(self) -> float:
        return 100 * self.background_sd / self.background_mean

    @property
    def calibration(self) -> float:
        """Measured over true background concentration, where the truth is known."""
        return self.background_mean * self.ratio / (self.sphere_truth or math.nan)

    @property
    def meets_earl(self) -> list[str]:
        """The standards whose bands hold every sphere's recovery."""
        return [name for name, outside in (self.outside_bands or {}).items() if not any(outside.values())]

    @property
    def outside_bands(self) -> dict[str, dict[str, list[float]]] | None:
        """By EARL standard and measure, the diameters whose recovery is outside the band. None for another fill."""
        if all(sphere.hot for sphere in self.spheres) and BANDS_RATIO[0] <= self.ratio <= BANDS_RATIO[1]:
            return outside_bands([sphere.recovery for sphere in self.spheres])
        return None


def check_fill(ratio: float, edition: int | None) -> None:
    if not 1 < ratio < math.inf:
        raise PetganError(f"`ratio`: {ratio:g} makes the spheres no hotter than the background. Give a number above 1.")
    if edition is not None and edition not in FILLS:
        raise PetganError(f"`edition`: there are no rules for {edition}. Choose 2012 (as 2007) or 2018 (as 2024).")


def across_phantom(image: Image, placement: Placement) -> Image:
    """A view of the image whose slices cut across the phantom's axis."""
    return with_slices_along(image, int(_alignment(image, placement).argmax()))


def _alignment(image: Image, placement: Placement) -> Coordinates:
    """Cosines between the phantom's axis and the array's."""
    return np.abs(placement.body.frame.axes_lps[2] @ image.affine_lps[:3, 2::-1]) / image.voxel_mm


def analyse(
    image: Image,
    ratio: float,
    placement: Placement | None = None,
    *,
    edition: int | None = None,
    common_slice: bool = False,
    sphere_truth: float | None = None,
) -> NemaResult:
    """Measure an image of the body phantom, filled at `ratio` to 1.

    Without `placement`, the phantom is found in the image. Without `edition` (2012 or 2018), so are the cold spheres.
    `sphere_truth` is the hot spheres' true concentration, in a calibrated image's units and at its reference time.
    """
    check_fill(ratio, edition)
    placement = placement or locate(image)
    image = across_phantom(image, placement)
    hot = FILLS[edition] if edition else placement.hot
    edition = edition or (2018 if all(hot) else 2012)
    regions = lay_out(image, placement, LUNG_MARGINS_MM[edition], common_slice)
    level, sd = pooled(image, regions.background, BACKGROUND_DIAMETER_MM)
    if level <= 0:
        raise PetganError("the background regions hold no activity. Check that the image shows the filled phantom.")
    spheres = []
    for diameter, is_hot, centre, spot in zip(
        SPHERE_DIAMETERS_MM, hot, placement.centres_lps_mm, regions.spheres, strict=True
    ):
        mean, around = (
            float(circle_means(image, [spot], diameter)[0]),
            circle_means(image, regions.background, diameter),
        )
        background = float(around.mean())
        difference = mean - background if is_hot else background - mean
        measures = uptake(image, centre, diameter, level) if is_hot else Uptake()
        spheres.append(
            Sphere(
                diameter_mm=diameter,
                hot=is_hot,
                centre_lps_mm=tuple(centre.tolist()),
                mean=mean,
                background_mean=background,
                contrast_percent=100 * difference / background / (ratio - 1 if is_hot else 1),
                variability_percent=100 * float(around.std(ddof=1)) / background,
                cnr=difference / sd if sd > _NOISE_FREE * level else math.nan,
                uptake=measures,
                recovery=Uptake(*(value / (sphere_truth or level * ratio) for value in measures)),
            )
        )
    lung = tuple((100 * circle_means(image, regions.lung, LUNG_DIAMETER_MM) / level).tolist())
    tilt_deg = math.degrees(math.acos(min(_alignment(image, placement)[0], 1)))
    notes = (
        *placement.notes,
        *_doubts_on_fill(spheres, placement, ratio),
        *_doubts_on_regions(image, spheres, regions),
    )
    return NemaResult(
        tuple(spheres), ratio, edition, level, sd, lung, sphere_truth, tilt_deg, placement, regions, notes
    )


def _doubts_on_fill(spheres: list[Sphere], placement: Placement, ratio: float) -> Iterator[str]:
    for sphere, looks_hot in zip(spheres, placement.hot, strict=True):
        if sphere.hot != looks_hot:
            seen, taken = ("hot", "cold") if looks_hot else ("cold", "hot")
            yield f"The {sphere.diameter_mm:g} mm sphere looks {seen}, but the chosen edition takes it as {taken}."
    if tuple(sphere.hot for sphere in spheres) not in FILLS.values():
        yield "The cold spheres are not those of the 2012 or the 2018 edition."
    largest = next((sphere for sphere in reversed(spheres) if sphere.hot), None)
    if largest and not _LIKELY_PERCENT[0] < largest.contrast_percent < _LIKELY_PERCENT[1]:
        yield (
            f"The {largest.diameter_mm:g} mm sphere holds {largest.mean / largest.background_mean:.1f} times the "
            f"background, which is unlikely at a ratio of {ratio:.3g}. Check the ratio and the corrections."
        )


def _doubts_on_regions(image: Image, spheres: list[Sphere], regions: Regions) -> Iterator[str]:
    wanted, slice_mm, planes = BACKGROUND_COUNT * len(BACKGROUND_OFFSETS_MM), image.voxel_mm[0], len(image.values)
    if len(regions.background) < wanted:
        yield f"Only {len(regions.background)} of the standard's {wanted} background regions lie within the slices."
    if regions.overlap_mm > 6:
        yield f"To keep their margins, neighbouring background regions overlap by up to {regions.overlap_mm:.0f} mm."
    cut = []
    for sphere, spot in zip(spheres, regions.spheres, strict=True):
        plane = to_index(image, sphere.centre_lps_mm)[0]
        if (off_mm := abs(plane - spot.plane) * slice_mm) > max(slice_mm / 2 + 0.5, sphere.diameter_mm / 8):
            yield f"The {sphere.diameter_mm:g} mm sphere's centre is {off_mm:.1f} mm off its slice: contrast reads low."
        if sphere.hot and (planes / 2 - abs(plane + 0.5 - planes / 2)) * slice_mm < 0.4 * sphere.diameter_mm:
            cut.append(sphere.diameter_mm)
    if cut:
        yield f"The end of the image cuts {spheres_named(cut)}: max, A50 and peak see only a part."

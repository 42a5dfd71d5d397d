"""The options of `nema` and `stats`. Importing this imports nothing heavy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from petgan.core.options import Options, option

SUBJECT_MARK = "{subject}"
EVERY_FRAME = "all"
PER_SUBJECT = f"{SUBJECT_MARK} in the path stands for each subject's name."


class Alternative(StrEnum):
    """What a test looks for in method minus reference."""

    TWO_SIDED = "two-sided"
    GREATER = "greater"
    LESS = "less"


class Pairing(StrEnum):
    SUBJECT = "subject"
    REGION = "region"  # each region of each subject is one pair


class Normalisation(StrEnum):
    NONE = "none"
    MEAN = "mean"
    FIT = "fit"  # least squares


class Space(StrEnum):
    IMAGE = "image"
    MNI = "mni"


@dataclass(frozen=True)
class Reading(Options):
    """How images are read and named."""

    subjects: tuple[str, ...] = option((), "--subject", "Once for all images, or for each. Default: its own.", "NAME")
    methods: tuple[str, ...] = option((), "--method", "Likewise.", "NAME")
    frame: Any = option(None, "--frame", "One frame, from 1, or their mean; in stats roi, all.", "N|mean")
    series: str | None = option(None, "--series", "Of several DICOM series: its number or description.", "NAME")
    suv: bool = option(False, "--suv", "Measure body-weight SUV.")


@dataclass(frozen=True)
class NemaOptions(Options):
    """How the phantom is measured. The defaults need nothing but the image."""

    edition: int | None = option(None, "--edition", "Two cold spheres, or none. Default: as it looks.", "2012|2018")
    centres: Mapping[float, Sequence[float]] | None = None  # LPS millimetres of any of the spheres, by diameter
    regions_from: Path | None = option(None, "--regions-from", "Find the phantom in this image of the scan.", "IMAGE")
    common_slice: bool = option(False, "--common-slice", "Measure all spheres on one slice, not each on its nearest.")
    post_filter_mm: tuple[float, ...] = option(
        (),
        "--post-filter",
        "FWHM of a 3D Gaussian to apply first. Of a list, such as 0,3,5,7, those that meet EARL are named.",
        "MM",
        low=0,
        high=30,
        parse=lambda text: tuple(text.replace(",", " ").split()),
    )


@dataclass(frozen=True, kw_only=True)
class CylinderOptions(Options):
    concentration_bq_ml: tuple[float, ...] = option(
        (),
        "--concentration",
        "The true one, at the time to which decay is corrected. Once for all images, or for each.",
        "BQ_PER_ML",
        positive=True,
    )


@dataclass(frozen=True, kw_only=True)
class RegionOptions(Options):
    labels: Path | None = option(None, "--labels", f"Your own regions, as whole numbers. {PER_SUBJECT}", "IMAGE")
    label_names: Path | None = option(None, "--names", "Names for the labels: columns label,name.", "CSV")
    label_space: Space = option(Space.IMAGE, "--label-space", "Labels lie with the images, or in MNI space.")
    mri: Path | None = option(None, "--mri", f"Register through the subject's MRI. {PER_SUBJECT}", "IMAGE")
    template: Path | None = option(None, "--template", "Register to this mean image, which is in MNI space.", "IMAGE")
    sides: bool = option(False, "--sides", "Keep the atlas's left and right apart.")
    reference_region: str | None = option(
        None, "--reference-region", "The ratio's denominator. Default with the atlas: cerebellum.", "NAME"
    )
    background_region: str | None = option(
        None, "--background-region", "CNR's background. Default: the region named background.", "NAME"
    )


@dataclass(frozen=True, kw_only=True)
class QualityOptions(Options):
    mask: Path | None = option(None, "--mask", f"Compare only where this is not 0. {PER_SUBJECT}", "IMAGE")
    threshold: float | None = option(
        None, "--threshold", "Compare only where the truth exceeds this of its maximum.", "FRACTION", low=0, high=1
    )
    normalise: Normalisation = option(
        Normalisation.NONE, "--normalise", "Scale each image to the truth's mean, or by least squares."
    )
    data_range: float | None = option(
        None, "--data-range", "For SSIM and PSNR. Default: the truth's maximum minus its minimum.", positive=True
    )
    by_slice: bool = option(False, "--by-slice", "Give each transverse slice its own rows.")


@dataclass(frozen=True, kw_only=True)
class CompareOptions(Options):
    alternative: Alternative = option(
        Alternative.TWO_SIDED, "--alternative", "One-sided tests ask whether a method is greater, or less."
    )
    metrics: tuple[str, ...] = option((), "--metric", "Test only this metric. Repeatable.", "NAME")
    pair_by: Pairing = option(Pairing.SUBJECT, "--pair-by", "With region, each sphere or slice is a pair in one test.")
    margin_percent: float | None = option(
        None, "--margin", "Test equivalence within this share of the reference's mean.", "PERCENT", positive=True
    )
    decimal: str | None = option(None, "--decimal", "The decimal mark, if the numbers leave it open.", "point|comma")

"""What a simulation starts from: the scanner as it is asked for, and users' images placed in it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.geometry import SinogramGeometry
from petgan.core.image import Image
from petgan.core.scanners import find_scanner
from petgan.core.sinogram import ScanInfo
from petgan.corrections.attenuation_map import to_per_cm
from petgan.io.images.registry import read_labelled
from petgan.simulation.settings import ScannerSettings, SourceOptions
from petgan.simulation.subjects import water_map

_RADIUS_MM = {"brain": 105, "nema": 150}
_MOST_BINS = 150_000_000
_MOST_BEYOND = 0.001  # of the activity, outside the field


@dataclass(frozen=True, eq=False)
class Setup:
    geometry: SinogramGeometry
    psf_fwhm_mm: float
    scanner: str | None  # None once its sampling has been changed

    def describe(self, info: ScanInfo, centre_lps_mm: tuple[float, float, float] = (0.0, 0.0, 0.0)) -> ScanInfo:
        return replace(info, scanner=self.scanner, resolution_fwhm_mm=self.psf_fwhm_mm, centre_lps_mm=centre_lps_mm)


def set_up(settings: ScannerSettings, length_mm: float = math.inf) -> Setup:
    """The scanner as asked for. Unless `planes` is given, it is no longer than `length_mm`."""
    scanner = find_scanner(settings.scanner)
    given = {name: value for name in ("views", "bins", "bin_mm", "plane_mm") if (value := getattr(settings, name))}
    # STIR's FBP refuses a first view that is not at 0.
    geometry = replace(scanner.geometry(settings.arc_corrected), first_view_rad=0.0, **given)
    if given and not settings.arc_corrected:
        raise PetganError("`arc_corrected=False` takes the scanner's sampling. Leave out `views`, `bins` and sizes.")
    fitting = max(int(min(length_mm / geometry.plane_mm + 0.4, geometry.planes)), 1)
    geometry = replace(geometry, planes=settings.planes or fitting - 1 + fitting % 2)  # scanners have odd counts
    if math.prod(geometry.shape) > _MOST_BINS:
        raise PetganError(f"The sinogram would pass the limit of {_MOST_BINS:,} bins. Give fewer `planes` or `views`.")
    psf_fwhm_mm = scanner.resolution_fwhm_mm if settings.psf_fwhm_mm is None else settings.psf_fwhm_mm
    return Setup(geometry, psf_fwhm_mm, None if given else scanner.name)


def built_in(source: str | Path) -> str | None:
    """The subject that a word names. A `Path` is always a file."""
    return source.lower() if isinstance(source, str) and source.lower() in _RADIUS_MM else None


def set_up_for(name: str, settings: ScannerSettings) -> Setup:
    """The scanner for a built-in subject."""
    setup = set_up(settings)
    if setup.geometry.field_radius_mm < _RADIUS_MM[name]:
        field_mm = 2 * setup.geometry.field_radius_mm
        raise PetganError(f"{name}: does not fit the scanner's field of {field_mm:.0f} mm. Give more or larger `bins`.")
    return setup


@dataclass(frozen=True, eq=False)
class Placed:
    """Images with the scanner's centre at their origin. That centre lies at `centre_lps_mm` in the files."""

    activity: Image
    mu_per_mm: Image
    setup: Setup
    centre_lps_mm: tuple[float, float, float] = (0.0, 0.0, 0.0)
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()


def read_mu_map(path: Path) -> tuple[Image, tuple[Path, ...]]:
    """A map in 1/cm, and its files."""
    labelled = read_labelled(path, modality="CT")
    if not (converted := to_per_cm(labelled.image)):
        raise PetganError(f"{path}: its values are not HU, 1/cm or 1/mm. Give a CT or an attenuation map.")
    return replace(labelled.image, values=converted[0], units="1/cm"), tuple(labelled.files)


def place_image(path: Path, options: SourceOptions, attenuating: bool) -> Placed:
    """Put the middle of an activity image at the scanner's centre."""
    labelled, mu_map = read_labelled(path, frame=options.frame), options.mu_map
    image, files, notes = labelled.image, tuple(labelled.files), list(labelled.facts.notes)
    if image.units == "HU":
        raise PetganError(f"{path}: is a CT. Give an activity image, and the CT as `mu_map`.")
    if not image.values.max() > 0:
        raise PetganError(f"{path}: holds no activity. Give an image with positive values.")
    if image.values.min() < 0:
        notes.append("Negative values were set to 0.")
    centre = image.affine_lps[:3] @ (*(np.array(image.values.shape[::-1]) - 1) / 2, 1)
    length_mm = len(image.values) * image.voxel_mm[0]
    setup = set_up(options.scanner, length_mm)
    scanned_mm = setup.geometry.planes * setup.geometry.plane_mm
    if length_mm > scanned_mm + 2 * setup.geometry.plane_mm:
        notes.append(f"The middle {scanned_mm:.0f} mm of the image's {length_mm:.0f} mm are scanned.")
    to_scanner = np.diag([1, 1, max(setup.geometry.plane_mm / length_mm, 1), 1])  # a thin slice fills its plane
    to_scanner[:3, 3] = -to_scanner[:3, :3] @ centre
    activity = Image(np.maximum(image.values, 0), to_scanner @ image.affine_lps, image.units)
    if mu_map:
        per_cm, mu_files = read_mu_map(mu_map)
        mu, files = Image(per_cm.values / np.float32(10), to_scanner @ per_cm.affine_lps), files + mu_files
        _check_overlap(mu_map, activity, mu)
    elif attenuating:
        mu = water_map(activity)
        notes.append("Attenuation is that of water inside the activity's outline.")
    else:
        mu = replace(activity, values=np.zeros_like(activity.values))
    if _share_beyond(activity, setup.geometry.field_radius_mm) > _MOST_BEYOND:
        raise PetganError(
            f"{path}: its activity does not fit the scanner's field of {2 * setup.geometry.field_radius_mm:.0f} mm. "
            "Check the voxel size, or give more `bins`."
        )
    x, y, z = (centre.round(6) + 0.0).tolist()
    return Placed(activity, mu, setup, (x, y, z), files, tuple(notes))


def _share_beyond(image: Image, radius_mm: float) -> float:
    total = image.values.sum(0)
    rows, columns = np.indices(total.shape)
    x, y = (a[0] * columns + a[1] * rows + a[2] * (len(image.values) - 1) / 2 + a[3] for a in image.affine_lps[:2])
    return float(total[np.hypot(x, y) > radius_mm].sum() / total.sum())


def _check_overlap(path: Path, activity: Image, mu: Image) -> None:
    from petgan.operators.resampling import resample_like

    within = resample_like(mu, activity).values > 1e-4
    if activity.values[within].sum() < 0.5 * activity.values.sum():
        raise PetganError(f"{path}: most of the activity lies outside this map. Give one in the same coordinates.")

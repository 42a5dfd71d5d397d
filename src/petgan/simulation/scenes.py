"""What a simulation starts from: the scanner as it is asked for, with a brain, the phantom or a user's image in it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from petgan.core import nema_phantom
from petgan.core.errors import PetganError
from petgan.core.geometry import SinogramGeometry
from petgan.core.image import Image
from petgan.core.scanners import find_scanner
from petgan.core.sinogram import PHYSICAL, ScanInfo
from petgan.core.tissues import AIR_PER_MM
from petgan.corrections.mu_map import read_map
from petgan.io.images.registry import read_labelled
from petgan.operators.resampling import resample_like
from petgan.simulation.brain import brain
from petgan.simulation.kinetics import STATIC_FRAME_MIN
from petgan.simulation.settings import SimulateOptions
from petgan.simulation.subjects import Subject, from_images, nema, water_map

Window = tuple[float, float]  # seconds after injection
_RADIUS_MM = {"brain": 105, "nema": 150}
_MOST_BINS = 150_000_000
_MOST_BEYOND, _LEAST_IN_MAP = 0.001, 0.5  # of the activity: outside the field, and within the attenuation map
_ROOM_MM, _ROOM_SHARE = 40, 0.25  # of anatomy past each end of the stack; of its length, if that is less and none moves


@dataclass(frozen=True, eq=False)
class Scene:
    geometry: SinogramGeometry
    psf_fwhm_mm: float
    info: ScanInfo  # of a fully corrected scan. It names no scanner whose sampling was changed
    subject: Callable[[Window | None], Subject]  # None is the static frame
    total: Callable[[Window], float] = lambda window: 1.0  # of the activity, in any unit
    images: tuple[Image, Image] | None = None  # a user's activity and attenuation, with the scanner's centre at 0
    facts: dict[str, Any] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()


def built_in(source: str | Path) -> str | None:
    """The subject that a word names. A `Path` is always a file."""
    return source.lower() if isinstance(source, str) and source.lower() in _RADIUS_MM else None


def open_scene(source: str | Path, options: SimulateOptions, roomy: bool = False) -> Scene:
    """With `roomy`, the subject goes on past the ends of the scanner."""
    kind = built_in(source) or "IMAGE"
    owned = {"brain": {"labels", "frames", *options.brain.given()}, "nema": {*options.nema.given()}}
    for owner, names in (owned | {"IMAGE": {"mu_map", "frame"}}).items():
        if kind != owner and (stray := ", ".join(f"`{name}`" for name in options.given() if name in names)):
            raise PetganError(f"{source}: some options belong to 'simulate {owner}'. Leave out {stray}.")
    if kind == "IMAGE":
        return _image_scene(Path(source), options, roomy)
    geometry, filled, psf_mm, info = _set_up(options, roomy)
    if geometry.field_radius_mm < _RADIUS_MM[kind]:
        raise _too_wide(kind, geometry)
    if kind == "nema":
        levels, background = options.nema.activities, options.nema.background
        rows = zip(nema_phantom.SPHERE_DIAMETERS_MM, nema_phantom.sphere_centres_mm().round(2), levels, strict=True)
        spheres = [{"diameter_mm": d, "centre_lps_mm": (u + 0, 0 - v, 0.0), "activity": a} for d, (u, v), a in rows]
        return Scene(geometry, psf_mm, info, lambda _: nema(filled, levels, background), facts={"spheres": spheres})
    labelled, rng = options.labels and read_labelled(options.labels), np.random.default_rng(options.seed).spawn(1)[0]
    try:
        model = brain(filled, rng, options.brain, labelled.image if labelled else None)
    except PetganError as error:
        raise PetganError(f"{options.labels}: {error}" if labelled else str(error)) from None

    def total(window: Window) -> float:
        return float(model.uptake(_minutes(window))[model.labels[::3, ::3, ::3]].sum())

    files, facts = tuple(labelled.files) if labelled else (), {"lesions": model.lesions, "kinetics": model.models()}
    return Scene(geometry, psf_mm, info, lambda w: model.subject(_minutes(w)), total, facts=facts, files=files)


def _minutes(window: Window | None) -> Window:
    return (window[0] / 60, window[1] / 60) if window else STATIC_FRAME_MIN


def _too_wide(source: str | Path, geometry: SinogramGeometry) -> PetganError:
    field_mm = 2 * geometry.field_radius_mm
    return PetganError(f"{source}: does not fit the field of {field_mm:.0f} mm. Give more `bins`, or check the sizes.")


def _set_up(
    options: SimulateOptions, roomy: bool, length_mm: float = math.inf
) -> tuple[SinogramGeometry, SinogramGeometry, float, ScanInfo]:
    """The scanner's stack, by default no longer than `length_mm`; the subject's; the blur; and the scan's facts."""
    settings, scanner = options.scanner, find_scanner(options.scanner.scanner)
    given = {name: value for name in ("views", "bins", "bin_mm", "plane_mm") if (value := getattr(settings, name))}
    # STIR's FBP refuses a first view that is not at 0.
    geometry = replace(scanner.geometry(settings.arc_corrected), first_view_rad=0.0, **given)
    if given and not settings.arc_corrected:
        raise PetganError("`arc_corrected=False` takes the scanner's sampling. Leave out `views`, `bins` and sizes.")
    fitting = max(int(min(length_mm / geometry.plane_mm + 0.4, geometry.planes)), 1)
    geometry = replace(geometry, planes=settings.planes or fitting - 1 + fitting % 2)  # scanners have odd counts
    if math.prod(geometry.shape) > _MOST_BINS:
        raise PetganError(f"The sinogram would pass the limit of {_MOST_BINS:,} bins. Give fewer `planes` or `views`.")
    still = options.list_mode and not options.rigid
    room = min(_ROOM_MM / geometry.plane_mm, _ROOM_SHARE * geometry.planes if still else math.inf)
    filled = replace(geometry, planes=geometry.planes + 2 * roomy * math.ceil(room))
    psf_mm = scanner.resolution_fwhm_mm if settings.psf_fwhm_mm is None else settings.psf_fwhm_mm
    return geometry, filled, psf_mm, ScanInfo(None if given else scanner.name, psf_mm, corrections=frozenset(PHYSICAL))


def _image_scene(path: Path, options: SimulateOptions, roomy: bool) -> Scene:
    """The middle of the image goes to the scanner's centre."""
    labelled = read_labelled(path, frame=options.frame)
    image, files, notes = labelled.image, tuple(labelled.files), list(labelled.facts.notes)
    if image.units == "HU":
        raise PetganError(f"{path}: is a CT. Give an activity image, and the CT as `mu_map`.")
    if not image.values.max() > 0:
        raise PetganError(f"{path}: holds no activity. Give an image with positive values.")
    if image.values.min() < 0:
        notes.append("Negative values were set to 0.")
    centre = image.affine_lps[:3] @ (*(np.array(image.values.shape[::-1]) - 1) / 2, 1)
    length_mm = len(image.values) * image.voxel_mm[0]
    geometry, filled, psf_mm, info = _set_up(options, roomy, math.inf if options.list_mode else length_mm)
    if length_mm > (geometry.planes + 2) * geometry.plane_mm:
        notes.append(f"The middle {geometry.planes * geometry.plane_mm:.0f} of its {length_mm:.0f} mm are scanned.")
    to_scanner = np.diag([1, 1, max(geometry.plane_mm / length_mm, 1), 1])  # a thin slice fills its plane
    to_scanner[:3, 3] = -to_scanner[:3, :3] @ centre
    activity = Image(np.maximum(image.values, 0), to_scanner @ image.affine_lps, image.units)
    if _share_beyond(activity, geometry.field_radius_mm) > _MOST_BEYOND:
        raise _too_wide(path, geometry)
    mu = replace(activity, values=np.zeros_like(activity.values))
    if options.mu_map:
        read = read_map(options.mu_map)
        mu, files = Image(read.image.values / np.float32(10), to_scanner @ read.image.affine_lps), files + read.files
        if np.average(resample_like(mu, activity).values > AIR_PER_MM, weights=activity.values) < _LEAST_IN_MAP:
            raise PetganError(f"{options.mu_map}: most of the activity lies outside it. Give a map in the same place.")
    elif options.attenuation:
        mu = water_map(activity)
        notes.append("Attenuation is that of water inside the activity's outline.")

    def subject(_: Window | None) -> Subject:
        return next(from_images(activity, mu, filled))

    info = replace(info, centre_lps_mm=tuple((centre.round(6) + 0.0).tolist()))
    return Scene(geometry, psf_mm, info, subject, images=(activity, mu), files=files, notes=tuple(notes))


def _share_beyond(image: Image, radius_mm: float) -> float:
    total = image.values.sum(0)
    rows, columns = np.indices(total.shape)
    x, y = (a[0] * columns + a[1] * rows + a[2] * (len(image.values) - 1) / 2 + a[3] for a in image.affine_lps[:2])
    return float(total[np.hypot(x, y) > radius_mm].sum() / total.sum())

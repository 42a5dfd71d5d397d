"""Region outlines drawn on the image that they measure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from petgan.analysis.points import interpolate, points_of, voxel_values
from petgan.core.geometry import Coordinates
from petgan.core.image import Image
from petgan.io.images.labels import Labels

if TYPE_CHECKING:
    from petgan.analysis.regions.registration import Registration

Cut = tuple[int, float]  # the LPS axis that a plane crosses, and where
ATLAS_CUTS: tuple[Cut, ...] = ((2, -35.0), (2, 3.0), (2, 14.0), (2, 46.0), (1, -4.0), (0, 0.0))
PALETTE = (  # bright, to show on grey
    *("#ff3b30", "#ffd60a", "#00e5ff", "#34e05a", "#4f86ff", "#ff9500", "#ff4df0"),
    *("#b388ff", "#00a58c", "#c6ff00", "#ff9e9e", "#a86b2d", "#ffffff"),
)
_PIXELS = 380
_OUT_OF_VIEW = (25, 25, 60)
_WHITE = 205  # the outlines would be lost on full white


def region_colours(labels: Labels) -> dict[str, str]:
    """The two sides of a region share a colour."""
    stems = {name: name.removesuffix("_left").removesuffix("_right") for name in labels.names.values()}
    order = {stem: number for number, stem in enumerate(dict.fromkeys(stems.values()))}
    return {name: PALETTE[order[stem] % len(PALETTE)] for name, stem in stems.items()}


def draw_overlay(
    image: Image, labels: Labels, registration: Registration | None, cuts: Sequence[Cut] | None = None
) -> NDArray[np.uint8]:
    """RGB pixels of six planes of the labels' space, as radiologists view them. By default they cross the labels."""
    points = points_of(labels.layers[0], np.logical_or.reduce([layer.values > 0 for layer in labels.layers]))
    low, high = points.min(axis=1), points.max(axis=1)
    if cuts is None:
        shares = ((2, 0.125), (2, 0.375), (2, 0.625), (2, 0.875), (1, 0.5), (0, 0.5))
        cuts = [(axis, float(np.quantile(points[axis], share, method="nearest"))) for axis, share in shares]
    planes = [_plane(cut, (low + high) / 2, max(float((high - low).max()) + 50, 100)) for cut in cuts]
    seen = np.array([interpolate(image, registration.to_image(plane) if registration else plane) for plane in planes])
    top = np.percentile(seen[seen > 0], 99.5) if (seen > 0).any() else 1.0
    grey = np.nan_to_num(_WHITE * seen / top).clip(0, _WHITE).astype(np.uint8)
    pixels = np.repeat(_tile(grey)[..., None], 3, axis=-1)
    pixels[_tile(np.isnan(seen))] = _OUT_OF_VIEW
    colours = region_colours(labels)
    for layer in labels.layers:
        numbers = _tile(np.nan_to_num([voxel_values(layer, plane) for plane in planes]))
        edge = ndimage.morphological_gradient(numbers, footprint=ndimage.generate_binary_structure(2, 1)) > 0
        for number, at in ndimage.value_indices((numbers * edge).astype(int), ignore_value=0).items():
            pixels[at] = list(bytes.fromhex(colours[labels.names[number]][1:]))
    return pixels


def _plane(cut: Cut, centre: Coordinates, width_mm: float) -> Coordinates:
    axis, at_mm = cut
    down, across = np.indices((_PIXELS, _PIXELS)).reshape(2, -1) * (width_mm / _PIXELS) - width_mm / 2
    offsets = {2: (across, down, 0 * down), 1: (across, 0 * down, -down), 0: (0 * down, across, -down)}[axis]
    points = centre[:, None] + offsets
    points[axis] = at_mm
    return points


def _tile(planes: np.ndarray) -> np.ndarray:
    return planes.reshape(-1, 3, _PIXELS, _PIXELS).transpose(0, 2, 1, 3).reshape(-1, 3 * _PIXELS)

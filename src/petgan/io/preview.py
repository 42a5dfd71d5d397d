"""A picture of three orthogonal slices, drawn with Pillow because matplotlib takes longer to import than FBP to run."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image as Picture
from PIL import ImageDraw, ImageFont

from petgan.core.geometry import Array
from petgan.core.image import Image, ascending

_PANEL, _MARGIN, _BAR = 360, 24, 90  # pixels
# Each view's name and the patient directions at its left, right and top, as radiologists hang them.
_VIEWS = (("transaxial", "RLA"), ("coronal", "RLS"), ("sagittal", "APS"))


def write_preview(path: Path, image: Image, title: str = "", below: Mapping[str, Image] | None = None) -> None:
    """Slices through the middle of the activity, cropped to it, and under them the same slices of other volumes."""
    values = ascending(image).values
    crop = _crop(values)
    at = [_middle(values[:, *crop], axis) for axis in range(3)]
    rows = [_row(ascending(one), crop, at, text) for text, one in ({title: image} | dict(below or {})).items()]
    Picture.fromarray(np.concatenate(rows)).save(path, format="PNG", compress_level=1)


def _row(image: Image, crop: list[slice], at: list[int], title: str) -> np.ndarray:
    """Black is the top of the scale."""
    values, (z, y, x), (dz, dy, dx) = image.values[:, *crop], at, image.voxel_mm
    slices = [(values[z], dy, dx), (values[::-1, y], dz, dx), (values[::-1, :, x], dz, dy)]
    top = max(float(np.percentile(plane, 99.9)) for plane, _, _ in slices)
    zoom = _PANEL / max(n * mm for n, mm in zip(values.shape, image.voxel_mm, strict=True))

    cell = _PANEL + 2 * _MARGIN
    page = Picture.new("L", (3 * cell + _BAR, cell + 2 * _MARGIN), 255)
    draw = ImageDraw.Draw(page)
    draw.font = ImageFont.load_default(14)
    for n, ((plane, down_mm, across_mm), (name, sides)) in enumerate(zip(slices, _VIEWS, strict=True)):
        height, width = (max(1, round(k * mm * zoom)) for k, mm in zip(plane.shape, (down_mm, across_mm), strict=True))
        panel = Picture.fromarray(_grey(plane, top)).resize((width, height), Picture.Resampling.BILINEAR)
        mid_x, mid_y = n * cell + cell // 2, _MARGIN + cell // 2
        page.paste(panel, (mid_x - width // 2, mid_y - height // 2))
        for side, (right, down) in zip(sides, ((-width - 20, 0), (width + 20, 0), (0, -height - 20)), strict=True):
            draw.text((mid_x + right // 2, mid_y + down // 2), side, 110, anchor="mm")
        draw.text((mid_x, cell + _MARGIN), name, 0, anchor="mm")
    ramp = _grey(np.linspace(1, 0, _PANEL, dtype=np.float32)[:, None].repeat(12, 1), 1)
    page.paste(Picture.fromarray(ramp), (3 * cell, 2 * _MARGIN))
    for level, row in ((max(top, 0), 2 * _MARGIN), (0, cell)):
        draw.text((3 * cell + 18, row), f"{level:.3g}", 0, anchor="lm")
    draw.text((8, 6), f"{title}{'; ' if title else ''}{image.units}. For research only.", 0)
    return np.asarray(page)


def _grey(values: Array, top: float) -> np.ndarray:
    return (255 - 255 * np.clip(values / top if top > 0 else 0 * values, 0, 1)).astype(np.uint8)


def _crop(values: Array) -> list[slice]:
    """The rows and columns that hold activity, with a margin."""
    mean = values.mean(axis=0)
    inside = mean >= 0.1 * min(np.percentile(mean, 99.5), mean.max())
    spans = [np.flatnonzero(inside.any(axis=other)) for other in (1, 0)]
    return [slice(max(0, at[0] - 8), at[-1] + 9) if at.size else slice(None) for at in spans]


def _middle(values: Array, axis: int) -> int:
    """The slice that halves the activity along an axis. Unlike the centroid, it never falls between two sources."""
    running = np.cumsum(np.clip(values.sum(axis=tuple({0, 1, 2} - {axis})), 0, None))
    return int(np.searchsorted(running, running[-1] / 2)) if running[-1] > 0 else len(running) // 2

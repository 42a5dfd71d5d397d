"""The picture of a scatter fit, drawn with Pillow because matplotlib takes longer to import than the fit to make."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from petgan.core.sinogram import ScatterFit

_WIDTH, _HEIGHT, _MARGIN = 900, 480, 60  # pixels
_FINE = 2  # drawn so much larger, for smooth lines
_DATA, _SCATTER, _TAILS, _AXES = "#222222", "#d55e00", "#e3eef7", "#888888"


def write_scatter_plot(path: Path, fit: ScatterFit) -> None:
    s_mm, values = np.array(fit.s_mm), np.array([fit.measured, fit.scatter])
    low, high = min(values.min(), 0), max(values.max(), 1e-30)
    width, height, margin = (_FINE * pixels for pixels in (_WIDTH, _HEIGHT, _MARGIN))
    x = np.interp(s_mm, s_mm[[0, -1]], (margin, width - margin))
    ys, zero = (np.interp(np.asarray(v), (low, high), (height - margin, margin)) for v in (values, [0]))
    page = Image.new("RGB", (width, height), "white")
    draw, half = ImageDraw.Draw(page), (x[1] - x[0]) / 2
    draw.font = ImageFont.load_default(14 * _FINE)
    for at in x[np.array(fit.in_tails)]:
        draw.rectangle((at - half, margin, at + half, height - margin), _TAILS)
    draw.line((margin, zero[0], width - margin, zero[0]), _AXES, _FINE)
    for mm in np.arange(-(s_mm[-1] // 100), s_mm[-1] // 100 + 1) * 100:
        draw.text((np.interp(mm, s_mm, x), height - margin + 6 * _FINE), f"{mm + 0:.0f}", _DATA, anchor="ma")
    for level, y in ((0, zero[0]), (high, margin)):
        draw.text((margin, y), f"{level:.4g}", _DATA, anchor="ld")
    for row, (y, colour, name) in enumerate(
        zip(ys, (_DATA, _SCATTER), ("prompts less randoms", "scatter"), strict=True)
    ):
        draw.line(list(zip(x, y, strict=True)), colour, 2 * _FINE, joint="curve")
        draw.text((width - margin - 8 * _FINE, margin + (8 + 20 * row) * _FINE), name, colour, anchor="ra")
    title = (
        f"Scatter fraction {fit.fraction:.1%}; the simulation is scaled by {fit.scale:.2f} +/- {fit.scale_error:.2f}"
    )
    draw.text((width / 2, margin / 2), title, _DATA, anchor="mm")
    label = "Radial position in mm. Normalised counts of one view, over all planes. The fit uses the shaded tails."
    draw.text((width / 2, height - margin / 3), label, _DATA, anchor="mm")
    page.reduce(_FINE).save(path, format="PNG", compress_level=1)

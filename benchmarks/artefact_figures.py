"""Draw the middle plane of each method's image, in a column for each case."""

from typing import NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

HEAD = np.s_[9:-9, 17:-17]
GREY_LEVELS = 32  # keeps the file small


class Column(NamedTuple):
    title: str
    truth: np.ndarray
    images: dict


def draw(columns, path):
    """All panels share one scale, and each carries its error."""
    rows = ["Truth", *dict.fromkeys(name for column in columns for name in column.images)]
    figure = Figure(figsize=(1.25 * len(columns) + 0.3, 1.45 * len(rows) + 0.25), dpi=100, layout="constrained")
    figure.get_layout_engine().set(w_pad=0.01, h_pad=0.01, wspace=0, hspace=0)
    grid = figure.subplots(len(rows), len(columns))
    for panels, (title, truth, images) in zip(grid.T, columns, strict=True):
        panels[0].set_title(title, size=8)
        for panel, name in zip(panels, rows, strict=True):
            panel.set(xticks=[], yticks=[], frame_on=False)
            if (image := truth if name == "Truth" else images.get(name)) is None:
                continue
            panel.imshow(image[len(image) // 2][HEAD], cmap="gray_r", vmin=0, vmax=1.2, interpolation="nearest")
            if image is not truth:
                error = np.linalg.norm((image - truth)[3:-3]) / np.linalg.norm(truth[3:-3])
                panel.text(1, 0, f"{error:.2f}", size=7, ha="right", va="bottom", transform=panel.transAxes)
    for panel, name in zip(grid[:, 0], rows, strict=True):
        panel.set_ylabel(name, size=8)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("L").quantize(GREY_LEVELS).save(path, optimize=True)

"""Self-contained HTML reports. Templates live in `petgan/templates` and extend `report.html`."""

from __future__ import annotations

import base64
import io
import json
import math
import warnings
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import NDArray

from petgan import __version__
from petgan.core.options import spelled

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay distinct with colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


def write_report(path: Path, template: str, **context: object) -> None:
    """Render a template, with all text escaped. `path` is written in place, so give a staging path from `io.atomic`."""
    environment = Environment(
        loader=PackageLoader("petgan"), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": number, "spelled": spelled}
    environment.globals["zip"] = zip
    page = environment.get_template(template).render(version=__version__, **context)
    path.write_text(page, encoding="utf-8", errors="replace")


def number(value: float | None, spec: str = ".4g") -> str:
    """A figure for a table, or a dash where there is none."""
    if value is None or math.isnan(value):
        return "\u2013"
    text = format(value, spec)
    return f"{value:.0f}" if "e+0" in text and abs(value) < 1e7 else text


def write_json(path: Path, document: object) -> None:
    """The figures of a report, for programs. JSON has no NaN, so that becomes null."""
    plain = json.loads(json.dumps(document, default=_plain), parse_constant=lambda _: None)
    path.write_text(json.dumps(plain, indent=2) + "\n", encoding="utf-8")


def _plain(item: Any) -> object:
    return asdict(item) if is_dataclass(item) and not isinstance(item, type) else str(item)


def figure_uri(figure: Figure, copy: Path | None = None) -> str:
    """A matplotlib figure, for the `src` of an `img`. It is also saved as the PNG `copy`, and as SVG beside that."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables beside a plot show such names in full
        figure.savefig(buffer, format="png", dpi=150)
        if copy:
            copy.write_bytes(buffer.getvalue())
            figure.set_layout_engine("none")  # it is laid out, and doing so again would take as long as drawing
            figure.savefig(copy.with_suffix(".svg"), metadata={"Date": None})
    return _png_uri(buffer)


def pixels_uri(pixels: NDArray[np.uint8]) -> str:
    """Grey (rows, columns) or colour (rows, columns, 3) pixels, for the `src` of an `img`."""
    from PIL import Image as Picture

    buffer = io.BytesIO()
    Picture.fromarray(pixels).save(buffer, format="png")
    return _png_uri(buffer)


def _png_uri(buffer: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode("ascii")

"""Options of the commands that read images."""

from __future__ import annotations

from typing import Annotated

import typer

FrameOption = Annotated[
    str | None,
    typer.Option("--frame", metavar="N|mean", help="Of an image with several frames: one, from 1, or their mean."),
]
SeriesOption = Annotated[
    str | None,
    typer.Option("--series", metavar="NAME", help="Of a folder with several DICOM series: number or description."),
]

"""Options of the commands that read images."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

Images = Annotated[
    list[Path],
    typer.Argument(metavar="IMAGE...", help="petgan output or cohort folders, NIfTI, Interfile or DICOM folders."),
]
Subjects = Annotated[
    list[str] | None,
    typer.Option("--subject", metavar="NAME", help="Once for all images, or once for each. Default: from the image."),
]
Methods = Annotated[list[str] | None, typer.Option("--method", metavar="NAME", help="Like --subject.")]
FrameOption = Annotated[
    str | None,
    typer.Option("--frame", metavar="N|mean", help="Of an image with several frames: one, from 1, or their mean."),
]
SeriesOption = Annotated[
    str | None,
    typer.Option("--series", metavar="NAME", help="Of a folder with several DICOM series: number or description."),
]

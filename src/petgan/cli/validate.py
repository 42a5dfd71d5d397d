"""`petgan validate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from petgan.cli.common import Out, Overwrite, console, progress
from petgan.cli.options import with_options
from petgan.workflows.validate_options import ValidateOptions


def register(app: typer.Typer) -> None:
    app.command()(validate)


@with_options
def validate(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="List mode, or a sinogram of raw counts.")],
    out: Out,
    options: ValidateOptions,
    overwrite: Overwrite = False,
) -> None:
    """Judge the GAN beside OSEM-PSF on your own scan, with no truth.

    Splits and thins the counts, and adds lesions to them. Writes OUT/report.html and validate.json.
    """
    from petgan.workflows.validate import validate as run

    with progress("Validating") as advance:
        result = run(source, out, options, overwrite=overwrite, progress=advance)
    console.print(result.verdict.headline, style="bold")
    for reason in result.verdict.reasons:
        console.print(f"  {reason}")
    for note in result.notes:
        console.print(f"  note  {note}")
    console.print(f"Wrote {out / 'report.html'} and validate.json.")

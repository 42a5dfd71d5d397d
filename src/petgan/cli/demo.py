"""`petgan demo`."""

from __future__ import annotations

from pathlib import Path

import typer

from petgan.cli.common import Device, Out, Overwrite, console, progress
from petgan.io.atomic import check_folder


def register(app: typer.Typer) -> None:
    app.command()(demo)


def demo(
    out: Out = Path("petgan-demo"),
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Simulate a brain as TOF list mode, and reconstruct it by all four methods.

    Needs no input and no network. Writes the raw scan, the truth, a result for each method and comparison.png.
    """
    check_folder(out, overwrite)
    with progress("Simulating and reconstructing") as advance:
        from petgan.workflows import demo as workflow

        scores = workflow.demo(out, overwrite, device, advance)
    console.print(f"{'method':<10}{'error':>7}{'misfit':>8}  settings", style="bold")
    for score in scores:
        console.print(f"{score.method:<10}{score.error:>7.1%}{score.misfit:>8.2f}  {score.settings}")
    console.print("The error is relative RMS against the truth, which also chose the other methods' settings.")
    console.print("The weights were trained on the atlas behind this brain, so these figures are no validation.")
    files = f"{out / 'raw/scan.l'} --norm {out / 'raw/scan.n'} --mu-map {out / 'raw/mu_map.nii.gz'}"
    console.print(f"Look at {out / 'comparison.png'}. Then try: petgan reconstruct {files} -o my-result")

"""`petgan paper`: the paper's evaluation in one command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from petgan.cli.common import Device, DeviceName, Overwrite, console, progress
from petgan.cli.stats import print_table


def register(app: typer.Typer) -> None:
    app.command()(paper)


def paper(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="OUT", help="The folder to write.")],
    brainweb: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="BrainWeb label maps as NIfTI, in place of atlas brains.")
    ] = None,
    weights: Annotated[str | None, typer.Option(metavar="NAME|FILE|URL", help="Default: the shipped weights.")] = None,
    sha256: Annotated[str | None, typer.Option(metavar="HEX", help="The checksum of --weights from a URL.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the brains, the lesions and the noise.")] = 0,
    quick: Annotated[
        bool, typer.Option("--quick", help="Two coarse brains: tries the command, proves nothing.")
    ] = False,
    device: Device = DeviceName.AUTO,
    overwrite: Overwrite = False,
) -> None:
    """Redo the paper's evaluation on simulated scans, and write one report."""
    from petgan.paper.evaluation import evaluate_paper

    with progress("Simulating and reconstructing") as advance:
        sections = evaluate_paper(
            output,
            brainweb=brainweb,
            weights=weights,
            sha256=sha256,
            device=device,
            seed=seed,
            quick=quick,
            overwrite=overwrite,
            progress=advance,
        )
    console.print("All scans are simulated. The paper's figures are in brackets; p is one-tailed, against the GAN.")
    for number in (1, 2, 3):
        for table in sections[f"table{number}"].tables:
            console.print(f"\nTable {number}. {table.title}", style="bold")
            lines = (
                [method, *(f"{cell.ours} ({cell.paper})" if cell.paper else cell.ours for cell in cells)]
                for method, cells in table.lines.items()
            )
            print_table(["method", *table.header], lines, "")
    console.print(f"\nWrote {output / 'report.html'}.")

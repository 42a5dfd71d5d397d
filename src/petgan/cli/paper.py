"""`petgan paper`: the paper's evaluation in one command."""

from __future__ import annotations

import typer

from petgan.cli.common import Out, Overwrite, console, progress
from petgan.cli.options import with_options
from petgan.cli.stats import print_table
from petgan.paper.options import PaperOptions


def register(app: typer.Typer) -> None:
    app.command()(paper)


@with_options
def paper(output: Out, options: PaperOptions, overwrite: Overwrite = False) -> None:
    """Redo the paper's evaluation on simulated scans, and write one report."""
    from petgan.paper.evaluation import evaluate_paper

    with progress("Simulating and reconstructing") as advance:
        sections = evaluate_paper(output, overwrite=overwrite, progress=advance, **vars(options))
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

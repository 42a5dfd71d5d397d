"""`petgan train`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from petgan.cli.common import console


def train(
    recipe: Annotated[Path, typer.Argument(help="A TOML recipe.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The run's folder.")],
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the folder's checkpoint.")] = False,
    cache: Annotated[Path | None, typer.Option(help="Where simulated data are kept.")] = None,
) -> None:
    """Train a generator from a recipe."""
    from petgan.workflows import train as runs

    def report(row: dict[str, float]) -> None:
        console.print("  ".join(f"{key} {value:g}" for key, value in row.items()))

    runs.train(runs.read_recipe(recipe), output, resume=resume, cache=cache, report=report)


def register(app: typer.Typer) -> None:
    app.command()(train)

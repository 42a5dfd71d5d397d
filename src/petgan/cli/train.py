"""`petgan train` and `petgan dataset`."""

from __future__ import annotations

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from petgan.cli.common import Device, Out, Overwrite, console, progress
from petgan.cli.options import with_options
from petgan.core.errors import PetganError
from petgan.training.options import DatasetOptions, RecipeChanges

_RECIPE = "A TOML file, or fine-tune, uncertainty, compact, compact-2, paper, paper-narrow, conditional-gan or deeppet."
_SHOWN = {
    "pixel": "pixel loss",
    "validation_pixel": "validation",
    "validation_ssim": "SSIM",
    "validation_own_pixel": "your images",
    "likelihood": "likelihood loss",
    "validation_coverage": "within two deviations",
}


@with_options
def train(
    output: Out,
    changes: RecipeChanges,
    recipe: Annotated[str | None, typer.Argument(metavar="[RECIPE]", help=_RECIPE)] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the run's checkpoint.")] = False,
    cache: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="For simulated examples. Default: OUT/data.")
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Train or fine-tune a network from a recipe. Ctrl-C saves a checkpoint and stops."""
    if recipe is None and not resume:
        raise PetganError("No recipe was given. Give a TOML file or a name, such as fine-tune; or add --resume.")
    from petgan.training import recipes
    from petgan.training.run import train as run_training
    from petgan.training.run_folder import read_checkpoint

    plan = read_checkpoint(output).recipe if recipe is None else recipes.read_recipe(recipe)
    plan = recipes.adapt_recipe(plan, **changes.given())
    leader = os.environ.get("RANK", "0") == "0"  # under torchrun, one process speaks for all

    def report(row: dict[str, float]) -> None:
        figures = (f"{label} {row[key]:.4g}" for key, label in _SHOWN.items() if key in row)
        console.print(
            f"step {row['step']}/{plan.steps}, stage {row['stage']}, {row['wall_s']:.0f} s:", *figures, sep="  "
        )

    with progress("Training") if leader else nullcontext(lambda fraction: None) as advance:
        run = run_training(
            plan,
            output,
            resume=resume,
            overwrite=overwrite,
            cache=cache,
            device=device,
            report=report,
            note=console.print,
            progress=advance,
        )
    if leader:
        again = f"petgan train -o {output} --resume" + (f" --cache {cache}" if cache else "")
        console.print("Finished." if run.finished else f"Stopped. Continue with: {again}")
        for line in run.comparison():
            console.print(line)
        console.print(f"Use the weights with: petgan reconstruct INPUT -o OUT --weights {run.weights}")
    if not run.finished:
        raise typer.Exit(130)


@with_options
def dataset(output: Out, options: DatasetOptions, overwrite: Overwrite = False) -> None:
    """Build a set of training images, and measure its entropy, symmetry, contrast and fractal dimension."""
    from petgan.training.dataset import build_dataset

    with progress("Drawing") as advance:
        summary = build_dataset(output, overwrite=overwrite, progress=advance, **options.given())
    console.print(f"{'mean (SD)':<10}", *(f"{name:>18}" for name in summary["all"]))
    for source, measures in summary.items():
        console.print(f"{source:<10}", *(f"{f'{mean:.2f} ({spread:.2f})':>18}" for mean, spread in measures.values()))
    console.print(f"Wrote {options.count} images to {output}. Train on them with: --images {output / 'images'}")


def register(app: typer.Typer) -> None:
    app.command()(train)
    app.command()(dataset)

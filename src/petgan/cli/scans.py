"""`petgan info`, `petgan import` and `petgan reorganise`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from petgan.cli.common import Overwrite, console, progress
from petgan.cli.options import with_options
from petgan.core.overrides import Overrides
from petgan.io.scans.options import LoadOptions

Input = Annotated[Path, typer.Argument(metavar="INPUT", help="A header, its data file, list mode, .h5, .npy or .npz.")]
_UNITS = {"_mm": "mm", "_s": "s", "_deg": "degrees", "_bq": "Bq", "_kg": "kg"}
_CAPITALS = {"tof": "TOF", "fwhm": "FWHM", "lps": "LPS", "suv": "SUV"}


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(_shown, value)) or "none"
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _print_facts(facts: dict[str, Any]) -> None:
    for key, value in facts.items():
        if value is not None and key not in ("version", "notes", "obstacles", "provenance"):
            ending = next((ending for ending in _UNITS if key.endswith(ending)), "")
            label = " ".join(_CAPITALS.get(word, word) for word in key.removesuffix(ending).split("_"))
            console.print(f"{label[0].upper() + label[1:]:<22}{_shown(value)} {_UNITS.get(ending, '')}".rstrip())
    for note in facts.get("notes", ()):
        console.print(f"Note: {_shown(note)}")
    for obstacle in facts["obstacles"]:
        console.print(f"Cannot be reconstructed: {_shown(obstacle)}", style="yellow")


def _print_summary(done: Any) -> None:
    sets = f"{done.frames} frames of " * (done.frames > 1) + f"{done.beds} beds of " * (done.beds > 1)
    console.print(f"Wrote {' and '.join(map(str, done.files))}: {sets}{' x '.join(map(str, done.shape))}")
    if done.delayeds is not None:
        console.print(f"Counts: {done.prompts:,.0f} prompts, {done.delayeds:,.0f} delayeds")
    console.print(f"Corrections applied: {_shown(list(done.applied))}. Missing: {_shown(list(done.missing))}.")
    for note in done.notes:
        console.print(f"Note: {_shown(note)}")


@with_options
def info(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A scan, a norm, an image or a DICOM folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    *,
    options: Overrides,
) -> None:
    """Show what petgan understands of a file. The header is enough."""
    from petgan.io.scans.registry import describe_file

    facts = describe_file(file, options)
    if as_json:
        typer.echo(json.dumps(facts, indent=2))
    else:
        _print_facts(facts)


@with_options
def import_(
    path: Input,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="FILE.h5, or FILE.hs for STIR.")],
    overwrite: Overwrite = False,
    *,
    options: LoadOptions,
) -> None:
    """Store a scan with its corrections in one compact file, which every command reads."""
    from petgan.workflows.convert import import_scan

    with progress("Importing") as advance:
        done = import_scan(path, output, options, overwrite=overwrite, progress=advance)
    _print_summary(done)


@with_options
def reorganise(
    path: Input,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="FILE.h5; FILE.png shows the steps.")],
    overwrite: Overwrite = False,
    *,
    options: LoadOptions,
) -> None:
    """Mirror, crop, resample and scale sinograms to the paper's 256 x 256."""
    from petgan.workflows.convert import reorganise_scan

    with progress("Reorganising") as advance:
        done = reorganise_scan(path, output, options, overwrite=overwrite, progress=advance)
    _print_summary(done)


def register(app: typer.Typer) -> None:
    app.command()(info)
    app.command("import")(import_)
    app.command()(reorganise)

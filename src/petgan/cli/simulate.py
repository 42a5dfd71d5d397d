"""`petgan simulate` and `petgan simulate-artefacts`."""

from __future__ import annotations

from typing import Annotated

import typer

import petgan
from petgan.cli.common import Out, Overwrite, console, progress
from petgan.cli.options import with_options
from petgan.io.atomic import check_folder
from petgan.simulation.settings import ArtefactOptions, SimulateOptions


def register(app: typer.Typer) -> None:
    app.command()(simulate)
    app.command("simulate-artefacts")(simulate_artefacts)


@with_options
def simulate(
    source: Annotated[str, typer.Argument(metavar="brain|nema|IMAGE", help="What to scan.")],
    out: Out,
    options: SimulateOptions,
    overwrite: Overwrite = False,
) -> None:
    """Simulate a scan of a brain, the NEMA body phantom or any activity image.

    Writes sinogram.hs, which is corrected and reconstructs to truth.nii.gz, with mu_map.nii.gz, preview.png and
    simulation.json. With --list-mode, scan.l and its norm scan.n take the sinogram's place, and the truth is in Bq/mL.
    """
    check_folder(out, overwrite)
    with progress("Simulating") as advance:
        record = petgan.simulate(source, out, options, overwrite, advance)
    planes, views, bins = record["geometry"].shape
    timed = f" in {len(record['frames'])} frames" if options.frames else ""
    trues = sum(frame.get("trues", frame["expected_trues"]) or 0 for frame in record["frames"])
    level, sampling = (
        f"{trues:,} trues" if options.noise else "no noise",
        f"{planes} planes x {views} views x {bins} bins",
    )
    inputs = str(out / "sinogram.hs")
    if options.list_mode:
        sampling = f"3D list mode of {(planes + 1) // 2} rings and {record['tof_bins']} TOF bins"
        inputs = (
            f"{out / 'scan.l'} --norm {out / 'scan.n'}" + f" --mu-map {out / 'mu_map.nii.gz'}" * options.attenuation
        )
        inputs += f' --frames "{options.frames}"' if options.frames else ""
    _report(f"Simulated {sampling}{timed}, with {level}.", record["notes"])
    console.print(f"Next: petgan reconstruct {inputs} -o my-result")


@with_options
def simulate_artefacts(
    source: Annotated[str, typer.Argument(metavar="INPUT", help="An image, a sinogram, brain or nema.")],
    out: Out,
    options: ArtefactOptions,
    overwrite: Overwrite = False,
) -> None:
    """Add noise, motion, cold regions or attenuation to an image or a sinogram.

    The artefacts combine. A list, such as --motion 2,5,10, gives a sweep with a folder for each case.
    Each case has sinogram.hs and, from an image, truth.nii.gz. manifest.json records what was done.
    """
    check_folder(out, overwrite)
    with progress("Simulating artefacts") as advance:
        record = petgan.simulate_artefacts(source, out, options, overwrite, advance)
    written = "\n".join(f"Wrote {out / case['folder'] / 'sinogram.hs'}" for case in record["cases"])
    _report(f"{written}\n{out / 'manifest.json'} records what was done.", record["notes"])


def _report(summary: str, notes: list[str]) -> None:
    console.print(summary)
    for note in notes:
        console.print(f"Note: {note}", style="yellow")

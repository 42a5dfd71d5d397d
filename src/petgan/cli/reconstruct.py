"""`petgan reconstruct`."""

from __future__ import annotations

import glob
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from petgan.cli.common import Out, Overwrite, console, progress
from petgan.cli.options import with_options
from petgan.core.errors import PetganError
from petgan.recon.methods import Method
from petgan.workflows.reconstruct_options import ReconstructOptions

if TYPE_CHECKING:
    from petgan.io.cohort import Outcome

POOR_FIT = 1.5  # a misfit above this is pointed out
_MOST_NOTES = 12


def register(app: typer.Typer) -> None:
    app.command()(reconstruct)


@with_options
def reconstruct(
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Sinograms, list mode, .mhdr sets, HDF5 files or CSV manifests."),
    ],
    out: Out,
    options: ReconstructOptions,
    method: Annotated[
        list[str] | None,
        typer.Option("--method", metavar="|".join(Method), help="Default: gan. Repeat it, or use commas, for several."),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            "--keep",
            metavar="FRACTION",
            help="Keep this fraction of the counts. Several, as in 1,0.5,0.25, each become a method.",
            rich_help_panel="Frames and rebinning",
        ),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on Dask: a scheduler's address or its JSON file.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Reconstruct scans to DICOM and NIfTI.

    Writes OUT/image.nii.gz, image.json, dicom/ and preview.png. Several inputs or methods get a subfolder each,
    and running the same command again does only what is missing.
    """
    names = [name for names in method or [options.method] for name in names.split(",")]
    methods = [options.updated({"method": name}).method for name in names]
    keeps = [options.updated({"keep": text}).load.keep for texts in keep or () for text in texts.split(",")]

    from petgan.io.cohort import Status
    from petgan.io.downloads import is_remote
    from petgan.networks.sources import locate
    from petgan.workflows.cohort import reconstruct_cohort

    if options.weights and is_remote(options.weights) and Method.GAN in methods:
        with progress("Downloading the weights") as advance:
            locate(options.weights, options.weights_sha256, advance)
    if scheduler:
        console.print(f"Sending the scans to {scheduler}, where they wait for free workers.")

    def report(outcome: Outcome) -> None:
        if outcome.folder != out:
            console.print(_line(outcome), style="red" if outcome.status == Status.FAILED else None)

    with progress("Reconstructing") as advance:
        outcomes = reconstruct_cohort(
            _expanded(inputs),
            out,
            options,
            methods=methods,
            keeps=keeps,
            overwrite=overwrite,
            scheduler=scheduler,
            progress=advance,
            report=report,
        )
    if unused := [f"`{name}`" for name in options.unused(methods)]:
        console.print(f"No effect on {' or '.join(methods)}: {', '.join(unused)}.", style="yellow")
    if outcomes[0].folder == out:
        _summarise_scan(outcomes[0], options.uncertainty and Method.GAN in methods)
    else:
        _summarise_cohort(outcomes, out)


def _expanded(inputs: list[Path]) -> list[Path]:
    """Wildcards that the shell left alone, as Windows' shells do."""
    matches = ([] if path.exists() else sorted(glob.glob(str(path))) for path in inputs)  # noqa: PTH207
    return [Path(found) for path, names in zip(inputs, matches, strict=True) for found in names or [str(path)]]


def _line(outcome: Outcome) -> str:
    detail = f"misfit {outcome.summary['DataMisfit']:.2f}" if outcome.summary else outcome.message
    return f"{outcome.status:<7}{outcome.subject}  {outcome.method}  {detail}"


def _summarise_scan(outcome: Outcome, uncertainty: bool) -> None:
    facts = outcome.summary
    if facts is None:
        raise PetganError(outcome.message)
    size, voxel = (" x ".join(f"{n:.4g}" for n in facts[key]) for key in ("Matrix", "VoxelSize"))
    counts = "".join(f", {facts[key]} {key.lower()}" for key in ("Frames", "Beds") if facts[key] > 1)
    psf_mm, misfit = facts["Settings"].get("psf_fwhm_mm", 0), facts["DataMisfit"]
    verdict = (
        "the image does not explain the data; check geometry and corrections" if misfit > POOR_FIT else "1 is the noise"
    )
    console.print(f"{outcome.source} -> {outcome.folder}", style="bold")
    console.print(
        f"  method   {outcome.method}{f', PSF {psf_mm:.3g} mm' * (psf_mm > 0)}, on {facts['Settings']['device']}"
    )
    console.print(f"  image    {size} voxels of {voxel} mm{counts}, in {facts['Units']}")
    if facts.get("Prompts") is not None:
        console.print(f"  counts   {facts['Prompts']:,} prompts, {facts['Delayeds']:,} delayeds")
    console.print(f"  misfit   {misfit:.2f} ({verdict})")
    _print_assumptions([facts])
    maps = ", uncertainty.nii.gz, difference.nii.gz, dicom-uncertainty/" * uncertainty
    console.print(f"  files    image.nii.gz, image.json, dicom/, preview.png{maps} (research output)")


def _summarise_cohort(outcomes: list[Outcome], out: Path) -> None:
    _print_assumptions([outcome.summary for outcome in outcomes if outcome.summary])
    tally = Counter(outcome.status.value for outcome in outcomes)
    line = f"{out}: {tally['done']} done, {tally['kept']} kept from an earlier run, {tally['failed']} failed."
    if tally["failed"]:
        failed = ", ".join(dict.fromkeys(outcome.subject for outcome in outcomes if not outcome.summary))
        raise PetganError(f"{line} Failed: {failed}. Mend the causes above and run this again.")
    console.print(line, style="bold")


def _print_assumptions(summaries: list[dict[str, Any]]) -> None:
    """Each distinct line once, with a count where it does not hold for every result."""
    lines: Counter[str] = Counter()
    for facts in summaries:
        lines[f"applied  {', '.join(facts['CorrectionsApplied']) or 'no corrections'}"] += 1
        lines[f"missing  {', '.join(facts['CorrectionsMissing']) or 'nothing'}"] += 1
    lines.update(f"note     {note}" for facts in summaries for note in facts["Notes"])
    for line, count in list(lines.items())[: 2 + _MOST_NOTES]:
        console.print(f"  {line}" + f" ({count} of {len(summaries)})" * (count < len(summaries)))
    if len(lines) > 2 + _MOST_NOTES:
        console.print("  note     image.json has more.")

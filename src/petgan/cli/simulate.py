"""`petgan simulate` and `petgan simulate-artefacts`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from petgan.cli.common import Overwrite, console, progress
from petgan.cli.image_options import FrameOption
from petgan.core.errors import PetganError
from petgan.io.atomic import check_folder
from petgan.simulation.settings import (
    ArtefactOptions,
    BrainSettings,
    NemaSettings,
    Orientation,
    ScannerSettings,
    SimulateOptions,
    parse_number,
    parse_numbers,
    require,
    split_list,
)


def _flag(names: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(names, help=text, metavar=metavar)


Out = Annotated[Path, typer.Option("-o", "--out", "--output", metavar="OUT", help="The folder to write.")]
Seed = Annotated[int, _flag("--seed", "The same seed gives the same bytes.", "N")]
Scanner = Annotated[str, _flag("--scanner", "horizon, mct, mmr, vision, quadra, truepoint, ...", "NAME")]
Planes = Annotated[int | None, _flag("--planes", "Default: the scanner's, or as many as the image fills.", "N")]
Views = Annotated[int | None, _flag("--views", "Default: the scanner's.", "N")]
Bins = Annotated[int | None, _flag("--bins", "Default: the scanner's.", "N")]
BinSize = Annotated[float | None, _flag("--bin-size", "Default: the scanner's.", "MM")]
PlaneSpacing = Annotated[float | None, _flag("--plane-spacing", "Default: the scanner's.", "MM")]
Blur = Annotated[float | None, _flag("--psf-fwhm", "Gaussian blur; 0 for none. Default: the scanner's.", "MM")]
Arc = Annotated[bool, _flag("--arc-corrected/--not-arc-corrected", "Whether bins are evenly spaced.")]
MuMap = Annotated[Path | None, _flag("--mu-map", "A map or CT. Default: water inside the outline.", "IMAGE")]
Values = list[str] | None


def register(app: typer.Typer) -> None:
    app.command()(simulate)
    app.command("simulate-artefacts")(simulate_artefacts)


def simulate(
    source: Annotated[str, typer.Argument(metavar="brain|nema|IMAGE", help="What to scan.")],
    out: Out,
    counts: Annotated[str | None, _flag("--counts", "Trues in all, such as 20M. Default: 400k a plane.", "N")] = None,
    noise: Annotated[bool, _flag("--noise/--no-noise", "Poisson noise.")] = True,
    attenuation: Annotated[bool, _flag("--attenuation/--no-attenuation", "Attenuate, and then correct.")] = True,
    randoms: Annotated[float, _flag("--randoms", "Randoms over trues.", "RATIO")] = SimulateOptions.randoms,
    scatter: Annotated[
        float, _flag("--scatter", "Scatter over trues plus scatter.", "FRACTION")
    ] = SimulateOptions.scatter,
    raw: Annotated[bool, _flag("--raw", "Also write the prompts and their corrections.")] = False,
    seed: Seed = 0,
    scanner: Scanner = ScannerSettings.scanner,
    planes: Planes = None,
    views: Views = None,
    bins: Bins = None,
    bin_mm: BinSize = None,
    plane_mm: PlaneSpacing = None,
    psf_fwhm_mm: Blur = None,
    arc_corrected: Arc = True,
    labels: Annotated[Path | None, _flag("--labels", "brain: a label map numbered as BrainWeb's.", "IMAGE")] = None,
    grey_white: Annotated[float, _flag("--grey-white", "brain: grey over white matter.", "RATIO")] = 4.0,
    lesions: Annotated[int, _flag("--lesions", "brain: random lesions of 6 to 16 mm.", "N")] = 0,
    lesion_ratio: Annotated[float, _flag("--lesion-ratio", "brain: lesions over grey matter.", "RATIO")] = 2.0,
    orientation: Annotated[
        Orientation, typer.Option(case_sensitive=False, help="brain: which slices the planes show.")
    ] = Orientation.AXIAL,
    level_mm: Annotated[float, _flag("--level", "brain: the middle plane, from the brain's middle.", "MM")] = 0.0,
    frames: Annotated[
        str | None, _flag("--frames", "brain: a dynamic scan, such as 6x10s,4x1min,11x5min.", "SPEC")
    ] = None,
    ratio: Annotated[float | None, _flag("--ratio", "nema: hot spheres over background. Default: 8.", "R")] = None,
    cold: Annotated[int | None, _flag("--cold", "nema: how many of the largest are cold. Default: 2.", "N")] = None,
    spheres: Annotated[str | None, _flag("--spheres", "nema: six activities, from small to large.", "LIST")] = None,
    background: Annotated[float, _flag("--background-activity", "nema: the background's activity.", "A")] = 1.0,
    mu_map: MuMap = None,
    frame: FrameOption = None,
    overwrite: Overwrite = False,
) -> None:
    """Simulate a scan of a brain, the NEMA body phantom or any activity image.

    Writes sinogram.hs, which is corrected and reconstructs to truth.nii.gz, with mu_map.nii.gz, preview.png and
    simulation.json.
    """
    trues = parse_numbers("--counts", [counts]) if counts is not None else (None,)
    if len(trues) > 1:
        raise PetganError("--counts: simulate makes one scan. For a sweep, use petgan simulate-artefacts.")
    options = SimulateOptions(
        ScannerSettings(scanner, planes, views, bins, bin_mm, plane_mm, psf_fwhm_mm, arc_corrected),
        BrainSettings(grey_white, lesions, lesion_ratio, orientation, level_mm),
        _fill(ratio, cold, spheres, background),
        labels=labels,
        mu_map=mu_map,
        frame=frame,
        frames=frames,
        counts=trues[0],
        noise=noise,
        attenuation=attenuation,
        randoms=randoms,
        scatter=scatter,
        raw=raw,
        seed=seed,
    )
    check_folder(out, overwrite)
    with progress("Simulating") as advance:
        from petgan.simulation import run as workflow

        record = workflow.simulate(source, out, options, overwrite, advance)
    planes, views, bins = record["geometry"].shape
    timed = f" in {len(record['frames'])} frames" if frames else ""
    level = f"{sum(f['expected_trues'] or 0 for f in record['frames']):,} trues" if noise else "no noise"
    _report(f"Simulated {planes} planes x {views} views x {bins} bins{timed}, with {level}.", record["notes"])
    console.print(f"Next: petgan reconstruct {out / 'sinogram.hs'} -o my-result")


def _fill(ratio: float | None, cold: int | None, spheres: str | None, background: float) -> NemaSettings:
    if spheres is not None:
        if ratio is not None or cold is not None:
            raise PetganError("--spheres gives every activity already. Leave out --ratio and --cold.")
        return NemaSettings(parse_numbers("--spheres", [spheres]), background)
    ratio, cold = 8.0 if ratio is None else ratio, 2 if cold is None else cold
    require("--ratio", ratio, 0, 1e6)
    require("--cold", cold, 0, 6)
    require("--background-activity", background, 1e-12, 1e12)
    return NemaSettings((ratio * background,) * (6 - cold) + (0.0,) * cold, background)


def simulate_artefacts(
    source: Annotated[str, typer.Argument(metavar="INPUT", help="An image, a sinogram, brain or nema.")],
    out: Out,
    counts: Annotated[Values, _flag("--counts", "Poisson noise at this total. Whole counts are thinned.", "N")] = None,
    motion: Annotated[
        Values, _flag("--motion", "Add a copy turned about the axis. 2+5+10 puts three in one scan.", "DEGREES")
    ] = None,
    rigid: Annotated[
        Values, _flag("--rigid", "Add a moved copy: degrees and mm in LPS. May be repeated.", "RX,RY,RZ,X,Y,Z")
    ] = None,
    motion_share: Annotated[
        float | None, _flag("--motion-share", "Of the scan, spent moved. Default: 0.3, or equal frames.", "SHARE")
    ] = None,
    as_frames: Annotated[bool, _flag("--as-frames", "Write each pose as a frame, and not their sum.")] = False,
    cavities: Annotated[Values, _flag("--cavities", "Cut out this many cold balls. Needs an image.", "N")] = None,
    cavity_mm: Annotated[float, _flag("--cavity-size", "Their diameter.", "MM")] = ArtefactOptions.cavity_mm,
    wedge: Annotated[Values, _flag("--wedge", "Cut out a cold sector. Needs an image.", "DEGREES")] = None,
    attenuate: Annotated[bool, _flag("--attenuate", "Attenuate, and leave it uncorrected.")] = False,
    mu_map: MuMap = None,
    seed: Seed = 0,
    scanner: Scanner = ScannerSettings.scanner,
    planes: Planes = None,
    views: Views = None,
    bins: Bins = None,
    bin_mm: BinSize = None,
    plane_mm: PlaneSpacing = None,
    psf_fwhm_mm: Blur = None,
    arc_corrected: Arc = True,
    frame: FrameOption = None,
    overwrite: Overwrite = False,
) -> None:
    """Add noise, motion, cold regions or attenuation to an image or a sinogram.

    The artefacts combine. A list, such as --motion 2,5,10, gives a sweep with a folder for each case.
    Each case has sinogram.hs and, from an image, truth.nii.gz. manifest.json records what was done.
    """
    holes = parse_numbers("--cavities", cavities or ())
    if not all(number.is_integer() for number in holes):
        raise PetganError("--cavities: give a whole number of cavities. --cavity-size sets their diameter.")
    turns = [re.split(r"(?<=[\d.])\+", word) for word in split_list("--motion", motion or ())]
    options = ArtefactOptions(
        counts=parse_numbers("--counts", counts or ()),
        motion=tuple(tuple(parse_number("--motion", word) for word in case) for case in turns),
        cavities=tuple(map(int, holes)),
        wedge=parse_numbers("--wedge", wedge or ()),
        rigid=tuple(parse_numbers("--rigid", [move]) for move in rigid or ()),
        motion_share=motion_share,
        as_frames=as_frames,
        cavity_mm=cavity_mm,
        attenuate=attenuate,
        mu_map=mu_map,
        frame=frame,
        scanner=ScannerSettings(scanner, planes, views, bins, bin_mm, plane_mm, psf_fwhm_mm, arc_corrected),
        seed=seed,
    )
    check_folder(out, overwrite)
    with progress("Simulating artefacts") as advance:
        from petgan.simulation import artefacts as workflow

        record = workflow.simulate_artefacts(source, out, options, overwrite, advance)
    written = "\n".join(f"Wrote {out / case['folder'] / 'sinogram.hs'}" for case in record["cases"])
    _report(f"{written}\n{out / 'manifest.json'} records what was done.", record["notes"])


def _report(summary: str, notes: list[str]) -> None:
    console.print(summary)
    for note in notes:
        console.print(f"Note: {note}", style="yellow")

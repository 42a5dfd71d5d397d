"""A peer: the commands and parameter files for STIR 6's FBP2D and OSMAPOSL."""

import shutil
from pathlib import Path

from harness import PSF_FWHM_MM


def _block(name, *lines):
    return "\n".join([f"{name} Parameters :=", *lines, f"End {name} Parameters :="])


def _projectors(psf):
    # Without the 90 degree symmetry, STIR accepts 14 subsets of 140 views.
    matrix = "Matrix type := Ray Tracing", _block("Ray Tracing Matrix", "do symmetry 90degrees min phi := 0")
    if not psf:
        return "projector pair type := Matrix", _block("Projector Pair Using Matrix", *matrix)
    widths = (f"{axis}-dir filter FWHM (in mm) := {PSF_FWHM_MM}" for axis in "xyz")
    gaussian = f"Separable Gaussian\n{_block('Separable Gaussian Filter', *widths)}"
    return "projector pair type := Separate Projectors", _block(
        "Projector Pair Using Separate Projectors",
        "Forward projector type := Matrix",
        _block("Forward Projector Using Matrix", *matrix, f"Pre Data Processor := {gaussian}"),
        "Back projector type := Matrix",
        _block("Back Projector Using Matrix", *matrix, f"Post Data Processor := {gaussian}"),
    )


def find(folder):
    """STIR's installation folder: the one given, or that of the programs on PATH."""
    program = shutil.which("OSMAPOSL", path=folder and str(Path(folder) / "bin"))
    return program and Path(program).resolve().parents[1]


def command(stir, method, header, zoom):
    """Write the parameter file beside the scan, and give the command and its environment."""
    grid = f"input file := {header.name}", f"zoom := {zoom}", "xy output image size (in pixels) := 256"
    objective = "PoissonLogLikelihoodWithLinearModelForMeanAndProjData"
    program, lines = "FBP2D", grid
    if method != "fbp":
        program = "OSMAPOSL"
        lines = (
            f"objective function type := {objective}",
            _block(objective, *grid, *_projectors(method == "osem-psf")),
            "number of subsets := 14",
            "number of subiterations := 56",
            "save estimates at subiteration intervals := 56",
        )
    parameters = header.with_name(f"stir-{method}.par")
    lines = (f"{program}Parameters :=", *lines, f"output filename prefix := {parameters.stem}", "End :=\n")
    parameters.write_text("\n".join(lines), encoding="utf-8")
    config = next(stir.glob("share/STIR-*/config"), None)
    return [stir / "bin" / program, parameters], {"STIR_CONFIG_DIR": str(config)} if config else {}

"""The flags of every command that reads a scan, declared once."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from petgan.io.scans.options import LoadOptions, Rebinning

Command = Callable[..., None]


def _panel(title: str) -> Callable[..., Any]:
    def flag(kind: Any, names: str, text: str, metavar: str | None = None) -> Any:
        return Annotated[kind, typer.Option(names, help=text, metavar=metavar, rich_help_panel=title)]

    return flag


_fix, _frame, _shape = _panel("Corrections"), _panel("Frames and rebinning"), _panel("Geometry (wins over the header)")
_FILE, _NUMBER, _SWITCH = Path | None, float | None, bool | None

GEOMETRY_FLAGS = {
    "scanner": _shape(str | None, "--scanner", "horizon, mct, mmr, vision, quadra, truepoint, ...", "NAME"),
    "bin_mm": _shape(_NUMBER, "--bin-size", "Central bin size, depth of interaction included.", "MM"),
    "plane_mm": _shape(_NUMBER, "--plane-spacing", "Distance between direct planes.", "MM"),
    "ring_radius_mm": _shape(_NUMBER, "--ring-radius", "Ring radius, depth of interaction included.", "MM"),
    "first_view_deg": _shape(_NUMBER, "--first-view", "Angle of view 0, mashing included.", "DEGREES"),
    "arc_corrected": _shape(_SWITCH, "--arc-corrected/--not-arc-corrected", "Whether bins are evenly spaced."),
    "by_view": _shape(_SWITCH, "--by-view/--by-sinogram", "Storage order, where the file leaves it open."),
    "patient_position": _shape(str | None, "--patient-position", "HFS, FFS, HFP, FFP, HFDL, ...", "TERM"),
}
_FLAGS = {
    "norm": _fix(_FILE, "--norm", "Normalisation sinogram: a multiplier, 0 in dead bins.", "FILE"),
    "acf": _fix(_FILE, "--acf", "Attenuation correction factors: a multiplier, 1 or more.", "FILE"),
    "mu_map": _fix(_FILE, "--mu-map", "Attenuation map or CT: NIfTI, Interfile or a DICOM folder.", "IMAGE"),
    "mu_scale": _fix(_NUMBER, "--mu-scale", "Turns the map's values into 1/cm.", "FACTOR"),
    "mu_shift_mm": _fix(tuple[float, float, float] | None, "--mu-shift", "Moves the map, in mm.", "L P S"),
    "background": _fix(_FILE, "--background", "Randoms plus scatter, in counts.", "FILE"),
    "randoms": _fix(_FILE, "--randoms", "Smoothed randoms, in counts.", "FILE"),
    "scatter": _fix(_FILE, "--scatter", "Scatter, in counts.", "FILE"),
    "e7_folder": _fix(_FILE, "--e7-folder", "e7-tools' debug folder, with every correction.", "FOLDER"),
    "already_corrected": _fix(
        list[str] | None, "--already-corrected", "What the data include though the header is silent.", "NAMES"
    ),
    "ring_pairs": _fix(_SWITCH, "--ring-pairs/--no-ring-pairs", "Default: for raw Siemens data without --norm."),
    "decay": _fix(_SWITCH, "--decay/--no-decay", "Default: whenever half-life and timing are known."),
    "frame_length": _fix(
        _SWITCH, "--per-second/--per-frame", "Default: per second for list mode, sets and calibrated data."
    ),
    "calibration": _fix(_NUMBER, "--calibration", "Bq/mL per corrected count per second and mm.", "FACTOR"),
    "frames": _frame(str | None, "--frames", "Such as 47-59min, or 6x10s,4x5min, or 'every 30s'.", "SPEC"),
    "keep": _frame(float, "--keep", "Keep this fraction of list-mode events.", "FRACTION"),
    "keep_seed": _frame(int, "--keep-seed", "Chooses the events that --keep keeps.", "N"),
    "rebinning": _frame(Rebinning, "--rebin", "For 3D data. auto is FORE unless the counts are too few."),
    **GEOMETRY_FLAGS,
}


def with_flags(flags: dict[str, Any]) -> Callable[[Command], Command]:
    """A decorator that puts `flags` in the place of a command's keyword parameter `options: LoadOptions`."""

    def decorate(command: Command) -> Command:
        own = inspect.signature(command, eval_str=True).parameters
        parameters = [parameter for name, parameter in own.items() if name != "options"]
        for name, annotation in flags.items():
            default = getattr(LoadOptions, name)
            default = None if default == () else default
            keyword = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(f"input_{name}", keyword, default=default, annotation=annotation))

        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {name: arguments.pop(f"input_{name}") for name in flags}
            given["already_corrected"] = tuple(given.get("already_corrected") or ())
            command(**arguments, options=LoadOptions(**given))

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


with_input_options = with_flags(_FLAGS)

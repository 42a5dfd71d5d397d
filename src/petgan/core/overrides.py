"""What a user says of a scan. It wins over the header and over the scanner table."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from petgan.core.options import Options, option

_shape = partial(option, None, panel="Geometry (wins over the header)")


@dataclass(frozen=True, kw_only=True)
class Overrides(Options):
    """None leaves the matter to the file."""

    scanner: str | None = _shape("--scanner", "horizon, mct, mmr, vision, quadra, truepoint, ...", "NAME")
    bin_mm: float | None = _shape("--bin-size", "Central bin size, depth of interaction included.", "MM", positive=True)
    plane_mm: float | None = _shape("--plane-spacing", "Distance between direct planes.", "MM", positive=True)
    ring_radius_mm: float | None = _shape("--ring-radius", "Depth of interaction included.", "MM", positive=True)
    first_view_deg: float | None = _shape("--first-view", "Angle of view 0, mashing included.", "DEGREES")
    arc_corrected: bool | None = _shape("--arc-corrected/--not-arc-corrected", "Whether bins are evenly spaced.")
    by_view: bool | None = _shape("--by-view/--by-sinogram", "Storage order, where the file leaves it open.")
    patient_position: str | None = _shape("--patient-position", "HFS, FFS, HFP, FFP, HFDL, ...", "TERM")
    gantry_offset_mm: tuple[float, float, float] | None = _shape(
        "--gantry-offset", "From PET to CT coordinates, in mm, as Siemens' image headers give it.", "X Y Z"
    )
    already_corrected: tuple[str, ...] = option(
        (), "--already-corrected", "What the data include though the header is silent.", "NAMES", panel="Corrections"
    )


AS_STORED = Overrides()

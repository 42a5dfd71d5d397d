"""The keys that Siemens and STIR headers share: timing, tracer, position and applied corrections."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta, timezone

from petgan.core.errors import PetganError
from petgan.core.geometry import SinogramGeometry
from petgan.core.image import PATIENT_POSITIONS, scanner_to_lps
from petgan.core.overrides import Overrides
from petgan.core.scanners import Scanner, find_scanner, known_scanner
from petgan.core.sinogram import Correction, ScanInfo
from petgan.io.interfile import Header, plain

# What each entry of `applied corrections` contains, in its plain form and without hyphens.
_SPELLINGS = {
    Correction.RANDOMS: "random",
    Correction.NORMALISATION: "norm",
    Correction.ATTENUATION: "attenuation",
    Correction.SCATTER: "scatter",
    Correction.DEAD_TIME: "deadtime",
    Correction.DECAY: "decay",
    Correction.FRAME_LENGTH: "framelength",
    Correction.CALIBRATION: "calibrat",
    Correction.MOTION: "motion",
}
_ARC = ("arccorrection", "arccorrected", "radialarccorrection")
_WHOLE_RING = ("Inner ring diameter (cm)", "Number of detectors per ring", "Distance between rings (cm)")
_ZONE = re.compile(r"([+-])(\d\d):?(\d\d)\)?$")


def _bare(entry: str) -> str:
    return plain(entry).replace("-", "").strip("\"'")


def applied(header: Header) -> list[str]:
    return [_bare(entry) for entry in header.items("applied corrections")]


def lists_arc_correction(header: Header) -> bool:
    return any(entry in _ARC for entry in applied(header))


def corrections_in(entries: Iterable[str]) -> frozenset[Correction]:
    return frozenset(kind for entry in entries for kind, word in _SPELLINGS.items() if word in entry)


def stated_corrections(overrides: Overrides) -> frozenset[Correction]:
    names = [_bare(name) for given in overrides.already_corrected for name in given.split(",") if name.strip()]
    for name in names:
        if not corrections_in([name]) or "calibrat" in name:
            choices = ", ".join(kind for kind in Correction if kind != Correction.CALIBRATION)
            raise PetganError(f"--already-corrected: '{name}' is unknown. Choose from {choices}.")
    return corrections_in(names)


def stated_position(overrides: Overrides) -> str | None:
    position = overrides.patient_position and overrides.patient_position.upper()
    if position and position not in PATIENT_POSITIONS:
        raise PetganError(f"--patient-position: '{position}' is unknown. Choose from {', '.join(PATIENT_POSITIONS)}.")
    return position


def named_scanner(header: Header, overrides: Overrides) -> Scanner | None:
    if overrides.scanner:
        return find_scanner(overrides.scanner)
    return known_scanner(header.text("originating system", "")) or known_scanner(header.text("Scanner type", ""))


def length_mm(header: Header, *keys: str, fallback: float | None = None) -> float:
    """The first of `keys` that is stated, in mm. NaN if there is neither a key nor a fallback."""
    for key in keys:
        if key in header:
            value = header.number(key) * (10 if "(cm)" in key else 1)
            if 0.01 <= value <= 5000:
                return value
            if value not in (0, -1, -10):  # how STIR writes "not set"
                raise header.error(f"'{key}' is {header.text(key)}, which fits no scanner. Correct the header.")
    return math.nan if fallback is None else fallback


def unknown_lengths(geometry: SinogramGeometry, radius_mm: float, is_3d: bool) -> list[str]:
    """Obstacles for the lengths that nothing supplied."""
    needed = {
        "ring radius": (radius_mm if is_3d or geometry.arc_radius_mm is not None else 0, "--ring-radius"),
        "bin size": (geometry.bin_mm, "--bin-size"),
        "plane spacing": (geometry.plane_mm, "--plane-spacing"),
    }
    lacking = {name: flag for name, (value, flag) in needed.items() if math.isnan(value)}
    if lacking:
        names, flags = " or ".join(lacking), " and ".join(lacking.values())
        return [f"neither the header nor the scanner table gives the {names}. Give {flags}, or --scanner."]
    if geometry.arc_radius_mm and geometry.bins // 2 * geometry.bin_mm > geometry.arc_radius_mm * math.pi / 2 * 1.001:
        return ["its bins reach round the ring. Check the bin size and ring radius, or give --arc-corrected."]
    return []


def _moment(header: Header, name: str, day: datetime | None = None) -> datetime | None:
    """The date and time under `name`. Siemens puts the zone in the key, and STIR after the value."""
    date_key, time_key = (
        next((key for key in header.entries if re.fullmatch(plain(name) + part + r"(\(.*\))?", key)), name + part)
        for part in ("date", "time")
    )
    date, time = header.text(date_key, ""), header.text(time_key, "")
    unset = not re.search("[1-9]", date) or date.startswith("1970")
    if not re.search(r"\d", time) or (unset and (date or day is None)):
        return None
    days = re.fullmatch(r"(\d{4})[:/.-]?(\d\d?)[:/.-]?(\d\d?)", date or f"{day:%Y:%m:%d}")
    clock = re.fullmatch(r"(\d\d?):(\d\d)(?::(\d\d)(?:\.\d*)?)?\s*([+-]\d\d:?\d\d)?", time)
    try:
        if not days or not clock:
            raise ValueError
        offset = _ZONE.search(clock[4] or time_key)
        zone = offset and timezone(int(offset[1] + "1") * timedelta(hours=int(offset[2]), minutes=int(offset[3])))
        year, month, number, hour, minute, second = (int(part or 0) for part in (*days.groups(), *clock.groups()[:3]))
        return datetime(year, month, number, hour, minute, second, tzinfo=zone)
    except ValueError:
        raise header.error(f"the {name} time '{date} {time}' is unclear. Write yyyy:mm:dd and hh:mm:ss.") from None


def _positive(header: Header, *keys: str) -> float | None:
    value = header.number(header.first(*keys), 0)
    return value if value > 0 else None


def _energy_window_kev(header: Header) -> tuple[float, float] | None:
    low, high = (
        _positive(header, *(f"energy window {end} level {unit} [1]" for unit in ("(keV)", "")))
        for end in ("lower", "upper")
    )
    return (low, high) if low and high and low < 511 < high else None


def _timing(header: Header, info: ScanInfo, frame: int) -> ScanInfo:
    start = _moment(header, "study")
    injection, reference = (_moment(header, name, start) for name in ("tracer injection", "decay correction reference"))
    relative = header.first(f"image relative start time (sec) [{frame}]", "image relative start time (sec)")
    duration_s = _positive(header, f"image duration (sec) [{frame}]", "image duration (sec)")
    start_s, notes = header.number(relative, 0.0 if duration_s else None), info.notes
    if start and injection:
        injection = injection.replace(tzinfo=start.tzinfo and (injection.tzinfo or start.tzinfo))
        if timedelta(hours=12) < injection - start < timedelta(hours=24):
            injection -= timedelta(days=1)
            notes += ("The injection is dated after the scan; it is taken to be before midnight, a day earlier.",)
    if start and reference and Correction.DECAY in info.corrections:
        reference = reference.replace(tzinfo=start.tzinfo and (reference.tzinfo or start.tzinfo))
        start, start_s = reference, (start_s or 0) + (start - reference).total_seconds()
    return replace(
        info, scan_start=start, frame_start_s=start_s, duration_s=duration_s, injection_time=injection, notes=notes
    )


def has_bed_position(header: Header) -> bool:
    """Zeros are what writers put where they know no position."""
    return any(header.number(f"start {way} bed position (mm)", 0) for way in ("horizontal", "vertical"))


def bed_centre_lps_mm(header: Header, geometry: SinogramGeometry, position: str) -> tuple[float, float, float]:
    """The stack's centre as Siemens' images place it: planes run down in z, and the axis lies above the bed."""
    start = header.number("start horizontal bed position (mm)", 0.0)
    half_mm = (geometry.planes - 1) / 2 * geometry.plane_mm
    z_mm = start + (-half_mm if header.number("end horizontal bed position (mm)", start) < start else half_mm)
    x_mm, y_mm = (-header.number(f"gantry offset (mm) [{axis}]", 0.0) for axis in (1, 2))
    y_mm -= header.number("start vertical bed position (mm)", 0.0)
    left, posterior, superior = scanner_to_lps(position) @ (x_mm, y_mm, -z_mm) + 0.0
    return float(left), float(posterior), float(superior)


def _centre(header: Header, geometry: SinogramGeometry, position: str) -> tuple[float, float, float]:
    if "centre LPS (mm)" in header and len(centre := header.numbers("centre LPS (mm)")) == 3:
        return centre[0], centre[1], centre[2]
    return bed_centre_lps_mm(header, geometry, position) if has_bed_position(header) else (0.0, 0.0, 0.0)


def scan_info(
    header: Header,
    geometry: SinogramGeometry,
    scanner: Scanner | None,
    corrections: frozenset[Correction],
    overrides: Overrides,
    frame: int = 1,
) -> ScanInfo:
    position = stated_position(overrides) or header.patient_position
    notes = [] if position else ["The header gives no patient position; head first, supine is assumed."]
    if scanner and not all(key in header for key in _WHOLE_RING):
        notes += scanner.caveats
    corrections |= stated_corrections(overrides)
    system = header.text("originating system", "")
    resolution_mm = header.number("resolution FWHM (mm)", scanner.resolution_fwhm_mm if scanner else None)
    if resolution_mm is not None and not 0 <= resolution_mm <= 50:
        raise header.error(f"a resolution of {resolution_mm:g} mm fits no scanner. Correct the header.")
    isotope = header.text(header.first("isotope name", "radionuclide name [1]"), "")
    factor = _positive(header, f"decay correction factor [{frame}]", "decay correction factor")
    info = ScanInfo(
        scanner=scanner.name if scanner else None if plain(system) in ("", "unknown", "userdefined") else system,
        resolution_fwhm_mm=resolution_mm,
        energy_window_kev=_energy_window_kev(header) or (scanner.energy_window_kev if scanner else None),
        patient_position=position or "HFS",
        centre_lps_mm=_centre(header, geometry, position or "HFS"),
        isotope=None if plain(isotope) in ("", "unknown") else isotope,
        half_life_s=_positive(header, "isotope gamma halflife (sec)", "radionuclide halflife (sec) [1]"),
        branching_fraction=_positive(header, "isotope branching factor", "radionuclide branching factor [1]"),
        tracer=header.text("radiopharmaceutical", None),
        injected_bq=_positive(header, "tracer activity at time of injection (Bq)"),
        decay_factor=factor if Correction.DECAY in corrections else None,
        corrections=corrections,
        units="Bq/mL" if Correction.CALIBRATION in corrections else ScanInfo.units,
        notes=tuple(notes),
    )
    return _timing(header, info, frame)

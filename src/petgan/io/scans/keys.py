"""What readers share: option over header over table, and the keys for timing, tracer, position and corrections."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone

from petgan.core.errors import PetganError
from petgan.core.geometry import SinogramGeometry
from petgan.core.image import PATIENT_POSITIONS, scanner_to_lps
from petgan.core.overrides import Overrides
from petgan.core.scanners import UNKNOWN, Scanner, find_scanner, known_scanner, mashing, mashing_rad
from petgan.core.segments import Layout, Segment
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
_CLOCK_SLACK = timedelta(seconds=5)
_GANTRY_COMMENT = re.compile(r"gantry offset.*\bz *= *-?(\d{3,4}(\.\d*)?) *mm")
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
            raise PetganError(f"`already_corrected`: '{name}' is unknown. Choose from {choices}.")
    return corrections_in(names)


def stated_position(overrides: Overrides) -> str | None:
    position = overrides.patient_position and overrides.patient_position.upper()
    if position and position not in PATIENT_POSITIONS:
        raise PetganError(f"`patient_position`: '{position}' is unknown. Choose from {', '.join(PATIENT_POSITIONS)}.")
    return position


def named_scanner(header: Header, overrides: Overrides) -> Scanner | None:
    if overrides.scanner:
        return find_scanner(overrides.scanner)
    return known_scanner(header.text("originating system", "")) or known_scanner(header.text("Scanner type", ""))


def length_mm(header: Header, *keys: str) -> float | None:
    """The first of `keys` that is stated, in mm."""
    for key in keys:
        if key in header:
            value = header.number(key) * (10 if "(cm)" in key else 1)
            if 0.01 <= value <= 5000:
                return value
            if value not in (0, -1, -10):  # how STIR writes "not set"
                raise header.error(f"'{key}' is {header.text(key)}, which fits no scanner. Correct the header.")
    return None


@dataclass(frozen=True)
class Stated:
    """What a header says of the geometry. None where it is silent."""

    arc_corrected: bool = True
    plane_mm: float | None = None
    ring_apart: bool = False  # planes lie a whole ring apart, and not half of one
    radius_mm: float | None = None  # depth of interaction included
    crystals: int | None = None
    view_offset_rad: float | None = None
    bin_mm: Callable[[float, bool], float | None] = lambda radius_mm, arc_corrected: None
    interleaved: bool = False  # if the bins are one crystal apart


def _first(*values: float | None) -> float:
    return next((value for value in values if value is not None and not math.isnan(value)), math.nan)


def settle(
    shape: tuple[int, int, int],
    segments: tuple[Segment, ...],
    rings: int,
    stated: Stated,
    scanner: Scanner | None,
    overrides: Overrides,
) -> tuple[Layout, list[str]]:
    """Each figure from the option, else the header, else the table. What none gives is NaN, and an obstacle."""
    table = scanner or UNKNOWN
    arc_corrected = stated.arc_corrected if overrides.arc_corrected is None else overrides.arc_corrected
    plane_mm = overrides.plane_mm or _first(stated.plane_mm, table.ring_mm / 2) * (1 + stated.ring_apart)
    radius_mm = _first(overrides.ring_radius_mm, stated.radius_mm, table.radius_mm)
    bin_mm = _first(overrides.bin_mm, stated.bin_mm(radius_mm, arc_corrected), table.bin_mm)
    crystals = stated.crystals or table.crystals
    first_view_rad = _first(stated.view_offset_rad, table.view_offset_rad) + mashing_rad(crystals, shape[1])
    if overrides.first_view_deg is not None:
        first_view_rad = math.radians(overrides.first_view_deg)
    fitting_mm = bin_mm * crystals / math.pi  # the radius at which bins are one crystal apart
    single = math.isclose(fitting_mm, radius_mm, rel_tol=0.05)  # and so were not summed radially
    arc_mm = None if arc_corrected else fitting_mm if single and not overrides.ring_radius_mm else radius_mm
    interleaved = stated.interleaved and single and not arc_corrected
    geometry = SinogramGeometry(
        *shape, plane_mm, bin_mm, first_view_rad, arc_mm, mashing(crystals, shape[1]), interleaved
    )
    layout = Layout(geometry, segments, rings, None if math.isnan(radius_mm) else radius_mm)
    needed = {
        "ring radius": (radius_mm if layout.is_3d or not arc_corrected else 0, "`ring_radius_mm`"),
        "bin size": (bin_mm, "`bin_mm`"),
        "plane spacing": (plane_mm, "`plane_mm`"),
    }
    if lacking := {name: given for name, (value, given) in needed.items() if math.isnan(value)}:
        names, given = " or ".join(lacking), " and ".join(lacking.values())
        return layout, [f"neither the header nor the scanner table gives the {names}. Give {given}, or `scanner`."]
    if arc_mm and geometry.bins // 2 * bin_mm > arc_mm * math.pi / 2 * 1.001:
        return layout, ["its bins reach round the ring. Check the bin size and ring radius, or give `arc_corrected`."]
    return layout, []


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


def _common_start(headers: Sequence[Header]) -> datetime | None:
    """Siemens' study time advances with the relative start. Adding the two would count each delay twice."""
    studies = [moment for header in headers if (moment := _moment(header, "study"))]
    if len(studies) < len(headers) or len({moment.tzinfo is None for moment in studies}) > 1:
        return None
    delays = (timedelta(seconds=min(abs(h.number("image relative start time (sec)", 0)), 1e8)) for h in headers)
    starts = [study - delay for study, delay in zip(studies, delays, strict=True)]
    spread, advance = max(starts) - min(starts), max(studies) - min(studies)
    agree = not spread or spread < min(advance, _CLOCK_SLACK + advance / 100)
    return starts[studies.index(min(studies))] if agree else None


@dataclass(frozen=True)
class InSet:
    """What the Siemens subheaders of a scan show together, be it one or many."""

    start: datetime | None = None  # the one from which all their relative start times count
    placed: bool = False  # whether any has a bed position: among other beds, 0 is a position too

    @classmethod
    def of(cls, headers: Sequence[Header]) -> InSet:
        return cls(_common_start(headers), any(map(has_bed_position, headers)))


def _timing(header: Header, info: ScanInfo, frame: int, start: datetime | None) -> ScanInfo:
    start = start or _moment(header, "study")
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


def gantry_offset_mm(header: Header) -> tuple[float, float, float] | None:
    """The PET ring lies behind the CT's, so z is negative. A comment gives its size, in a sign that is not known."""
    x, y, z = (header.number(f"gantry offset (mm) [{axis}]", 0.0) for axis in (1, 2, 3))
    comment = _GANTRY_COMMENT.search("\n".join(header.entries.get("comment", ())))
    z = z or (-float(comment[1]) if comment else 0.0)
    return (x, y, z) if z else None


def _placed(
    header: Header, info: ScanInfo, stack_mm: float, has_ct: bool, overrides: Overrides, placed: bool
) -> ScanInfo:
    """A PET/CT's bed position is that of the highest plane, before the gantry offset. The mMR's is the centre."""
    if "centre LPS (mm)" in header and len(centre := header.numbers("centre LPS (mm)")) == 3:
        return replace(
            info,
            centre_lps_mm=(centre[0], centre[1], centre[2]),
            lacks_gantry_offset=header.word("coordinates") == "pet",
        )
    if not (placed or overrides.gantry_offset_mm):
        return info
    offset = overrides.gantry_offset_mm or gantry_offset_mm(header)
    x_mm, y_mm, z_mm = (-mm for mm in offset or (0.0, 0.0, 0.0))
    start = header.number("start horizontal bed position (mm)", 0.0)
    rising = header.number("end horizontal bed position (mm)", start) > start + stack_mm / 2
    z_mm += start + (stack_mm / 2 if rising else -stack_mm / 2) * has_ct
    y_mm -= header.number("start vertical bed position (mm)", 0.0)
    left, posterior, superior = map(float, scanner_to_lps(info.patient_position) @ (x_mm, y_mm, -z_mm) + 0.0)
    unaligned = has_ct and offset is None
    notes = info.notes + ("The coordinates are the PET's and not the CT's: give `gantry_offset_mm`.",) * unaligned
    return replace(info, centre_lps_mm=(left, posterior, superior), lacks_gantry_offset=unaligned, notes=notes)


def scan_info(
    header: Header,
    geometry: SinogramGeometry,
    scanner: Scanner | None,
    corrections: frozenset[Correction],
    overrides: Overrides,
    frame: int = 1,
    in_set: InSet | None = None,
) -> ScanInfo:
    in_set = in_set or InSet(placed=has_bed_position(header))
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
        manufacturer=scanner.manufacturer
        if scanner
        else header.text("manufacturer", "Siemens" if header.is_siemens else None),
        resolution_fwhm_mm=resolution_mm,
        energy_window_kev=_energy_window_kev(header) or (scanner.energy_window_kev if scanner else None),
        patient_position=position or "HFS",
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
    stack_mm = (geometry.planes - 1) * geometry.plane_mm
    info = _placed(header, info, stack_mm, (scanner or UNKNOWN).has_ct, overrides, in_set.placed)
    return _timing(header, info, frame, in_set.start)

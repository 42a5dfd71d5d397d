"""STIR projection data (`.hs` and `.s`), read and written."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from petgan.core.data import SCALE, Uniform
from petgan.core.geometry import SinogramGeometry
from petgan.core.overrides import Overrides
from petgan.core.scanners import UNKNOWN, Scanner, mashing_rad
from petgan.core.segments import Layout, Segment, TimeOfFlight
from petgan.core.sinogram import ScanInfo, Sinogram, Statistics
from petgan.core.source import Counts, Source
from petgan.io.interfile import STIR_ROTATIONS, Header
from petgan.io.scans import keys as scan_keys
from petgan.io.scans.blocks import MAX_SIDE, Blocks, block_bytes, check_length, check_sizes
from petgan.io.scans.keys import length_mm

_ROTATIONS = {term: word for word, term in STIR_ROTATIONS.items()}
_NOMINAL_RADIUS_MM = 400.0


def _by_view(header: Header) -> bool:
    labels = [header.word(f"matrix axis label [{axis}]") for axis in (1, 2, 3, 4)]
    if labels[::3] != ["tangentialcoordinate", "segment"] or {*labels[1:3]} != {"view", "axialcoordinate"}:
        raise header.error(
            "its axes are not those of PET projection data. "
            "Label them tangential coordinate, view, axial coordinate and segment."
        )
    return labels[2] == "view"


def _segments(header: Header, axial_axis: int) -> tuple[Segment, ...]:
    sizes = header.integers(f"matrix size [{axial_axis}]")
    lows, highs = (header.integers(f"{end} ring difference per segment") for end in ("minimum", "maximum"))
    if not len(sizes) == len(lows) == len(highs) == header.integer("matrix size [4]"):
        raise header.error("its lists of segments differ in length. Give a size and ring differences for each.")
    segments = tuple(map(Segment, lows, highs, sizes))
    differences = Counter(d for s in segments for d in range(max(s.low, -MAX_SIDE), min(s.high, MAX_SIDE) + 1))
    if not any(s.ring_difference == 0 for s in segments) or any(s.low > s.high for s in segments):
        raise header.error("it has no valid segment 0. Check the ring differences, and export the direct planes too.")
    if max(differences.values()) > 1:
        raise header.error("its segments overlap. Check the ring differences.")
    return segments


def _time_of_flight(header: Header, scanner: Scanner | None) -> TimeOfFlight | None:
    bins = header.integer("matrix size [5]", 1)
    order = header.integers("TOF bin order") if "TOF bin order" in header else range(-(bins // 2), bins - bins // 2)
    if sorted(order) != list(range(-(bins // 2), bins - bins // 2)):
        raise header.error(f"its 'TOF bin order' does not list each of the {bins} bins once. Correct the header.")
    width_key = header.first("Size of unmashed TOF time bins (ps)", "Size of timing bin (ps)")
    bin_ps = header.number(width_key, 0) * header.integer("TOF mashing factor", 1)
    fwhm_ps = header.number(header.first("TOF timing resolution (ps)", "Timing resolution (ps)"), 0)
    if scanner:
        bin_ps = bin_ps if bin_ps > 0 else scanner.tof_window_ps / bins
        fwhm_ps = fwhm_ps if fwhm_ps > 0 else scanner.tof_fwhm_ps
    return TimeOfFlight.of(order, bin_ps, fwhm_ps)


def _layout(header: Header, scanner: Scanner | None, overrides: Overrides) -> tuple[Layout, list[str]]:
    view_axis, axial_axis = (3, 2) if _by_view(header) else (2, 3)
    views, bins = header.integer(f"matrix size [{view_axis}]"), header.integer("matrix size [1]")
    segments = _segments(header, axial_axis)
    central = next(segment for segment in segments if segment.ring_difference == 0)
    single_rings = central.low == central.high
    rings = header.integer("Number of rings", central.planes if single_rings else (central.planes + 1) // 2)
    planes = 2 * rings - 1 if len(segments) > 1 else central.planes
    check_sizes(header.path, planes, views, bins, header.integer("matrix size [5]", 1))

    table, ring_mm = scanner or UNKNOWN, length_mm(header, "Distance between rings (cm)")
    diameter_mm = length_mm(header, "Inner ring diameter (cm)") or 2 * table.face_radius_mm
    depth_mm = 10 * header.number("Average depth of interaction (cm)", table.depth_mm / 10 if scanner else 0)
    crystals = max(header.integer("Number of detectors per ring", table.crystals), 0)

    def bin_mm(radius_mm: float, arc_corrected: bool) -> float | None:
        if arc_corrected:
            return length_mm(header, "effective central bin size (cm)", "Default bin size (cm)")
        return math.pi * radius_mm / crystals if crystals else None

    stated = scan_keys.Stated(
        arc_corrected="applied corrections" not in header or scan_keys.lists_arc_correction(header),
        plane_mm=ring_mm and ring_mm / 2,
        ring_apart=len(segments) == 1 and single_rings and planes <= rings,
        radius_mm=diameter_mm / 2 + max(depth_mm, 0),
        crystals=crystals,
        view_offset_rad=math.radians(header.number("View offset (degrees)", math.nan)),
        bin_mm=bin_mm,
    )
    layout, obstacles = scan_keys.settle((planes, views, bins), segments, rings, stated, scanner, overrides)
    if not layout.is_consistent:
        raise header.error(f"its segment sizes do not fit {rings} rings. Check the sizes and ring differences.")
    return replace(layout, tof=_time_of_flight(header, scanner)), obstacles


def _read(header: Header, layout: Layout, frame: int, target: Layout) -> Counts:
    dtype, payload = header.dtype, header.payload()
    size, tof_bins = block_bytes(layout, dtype), header.integer("matrix size [5]", 1)
    starts = [header.integer(header.first("data offset in bytes [1]", "data offset in bytes"), 0)]
    for later in range(1, header.integer("number of time frames", 1)):
        starts.append(header.integer(f"data offset in bytes [{later + 1}]", starts[-1] + size * tof_bins))
    if min(starts) < 0:
        raise header.error("a data offset is negative. Correct the header.")
    check_length(payload, layout, dtype, max(starts) + size * tof_bins)
    key = header.first(f"image scaling factor [{frame}]", "image scaling factor", "quantification units")
    offsets = tuple(starts[frame - 1] + size * index for index in range(tof_bins))
    blocks, scale = Blocks.in_file(payload, layout, dtype, offsets, _by_view(header)), header.number(key, 1.0)
    if header.word("noise model") == "poisson" and scale > 0:
        return replace(blocks.counts(target), statistics=Statistics.POISSON, factors={SCALE: Uniform.of(1 / scale)})
    return replace(blocks, scale=scale).counts(target)


def describe_stir(header: Header, overrides: Overrides) -> list[Source]:
    """The header's time frames. No data are read yet."""
    scanner = scan_keys.named_scanner(header, overrides)
    layout, obstacles = _layout(header, scanner, overrides)
    shape_key = header.first("Scanner geometry (BlocksOnCylindrical/Cylindrical/Generic)", "Scanner geometry")
    if header.word(shape_key, "cylindrical") != "cylindrical":
        shape = header.text(shape_key)
        obstacles.insert(0, f"the scanner is not cylindrical ({shape}). Reconstruct it with STIR, which models that.")
    frames = header.integer("number of time frames", 1)
    if not 0 <= frames <= MAX_SIDE:
        raise header.error(f"{frames} time frames is outside the range 1 to {MAX_SIDE}. Correct the header.")
    corrections = scan_keys.corrections_in(scan_keys.applied(header))
    return [
        Source(
            header.path,
            layout,
            scan_keys.scan_info(header, layout.geometry, scanner, corrections, overrides, frame),
            partial(_read, header, layout, frame),
            scanner,
            header.integer("matrix size [5]", 1),
            obstacles=tuple(obstacles),
        )
        for frame in range(1, max(frames, 1) + 1)
    ]


def _ring(geometry: SinogramGeometry) -> tuple[int, float]:
    """Crystals per ring and the radius with which STIR finds the geometry's bins."""
    unmashed = 2 * geometry.views
    if geometry.arc_radius_mm is None:
        return unmashed, max(_NOMINAL_RADIUS_MM, 1.1 * geometry.field_radius_mm)
    exact = math.pi * geometry.arc_radius_mm / geometry.bin_mm
    mashed = unmashed * round(exact / unmashed)
    crystals = mashed if math.isclose(mashed, exact, rel_tol=0.005) else 2 * round(exact / 2)
    return crystals, crystals * geometry.bin_mm / math.pi


def _scan_keys(infos: Sequence[ScanInfo], scales: Sequence[float] | None, frame_bytes: int) -> dict[str, object]:
    info = infos[0]
    keys: dict[str, object] = {
        "patient orientation": "head_in" if info.patient_position.startswith("HF") else "feet_in",
        "patient rotation": _ROTATIONS[info.patient_position[2:]],
        "number of time frames": len(infos),
        "number of radionuclides": 1 if info.isotope or info.half_life_s else None,
        "radionuclide name[1]": info.isotope,
        "radionuclide halflife (sec)[1]": info.half_life_s,
        "radionuclide branching factor[1]": info.branching_fraction,
        # STIR has no keys for these, and passes over them.
        "radiopharmaceutical": info.tracer,
        "tracer activity at time of injection (Bq)": info.injected_bq,
        "resolution FWHM (mm)": info.resolution_fwhm_mm,
        "centre LPS (mm)": "{{{}, {}, {}}}".format(*info.centre_lps_mm) if any(info.centre_lps_mm) else None,
        "coordinates": "PET" if info.lacks_gantry_offset else None,
        "manufacturer": info.manufacturer,
    }
    for index, frame in enumerate(infos):
        keys |= {
            f"image duration (sec)[{index + 1}]": frame.duration_s,
            f"image relative start time (sec)[{index + 1}]": frame.frame_start_s,
            f"image scaling factor[{index + 1}]": None if scales is None else float(scales[index]),
            f"data offset in bytes[{index + 1}]": index * frame_bytes,
            f"decay correction factor[{index + 1}]": frame.decay_factor,
        }
    for name, moment in (("study", info.scan_start), ("tracer injection", info.injection_time)):
        if moment:
            keys |= {f"{name} date": f"{moment:%Y:%m:%d}", f"{name} time": f"{moment:%H:%M:%S%z}"}
    return keys


def _geometry_keys(geometry: SinogramGeometry, info: ScanInfo, data: Path) -> dict[str, object]:
    crystals, radius_mm = _ring(geometry)
    half = geometry.planes % 2 if geometry.planes > 1 else 0  # 2 x rings - 1 planes, or else one for each ring
    corrections = ["arc correction"] * (geometry.arc_radius_mm is None) + sorted(info.corrections)
    return {
        "!INTERFILE": "",
        "!imaging modality": "PT",
        "name of data file": data.name,
        "originating system": info.scanner or "userdefined",
        "!version of keys": "STIR6.0",
        "!type of data": "PET",
        "imagedata byte order": "LITTLEENDIAN",
        "!PET data type": "Emission",
        "applied corrections": "{" + (", ".join(corrections) or "None") + "}",
        "!number format": "float",
        "!number of bytes per pixel": 4,
        "number of dimensions": 4,
        "matrix axis label [4]": "segment",
        "!matrix size [4]": 1,
        "matrix axis label [3]": "axial coordinate",
        "!matrix size [3]": f"{{ {geometry.planes}}}",
        "matrix axis label [2]": "view",
        "!matrix size [2]": geometry.views,
        "matrix axis label [1]": "tangential coordinate",
        "!matrix size [1]": geometry.bins,
        "minimum ring difference per segment": f"{{ {-half}}}",
        "maximum ring difference per segment": f"{{ {half}}}",
        "Scanner parameters": "",
        "Scanner type": "userdefined",
        "Number of rings": (geometry.planes + half) // (1 + half),
        "Number of detectors per ring": crystals,
        "Inner ring diameter (cm)": radius_mm / 5,
        "Average depth of interaction (cm)": 0,
        "Distance between rings (cm)": geometry.plane_mm * (1 + half) / 10,
        "Default bin size (cm)": geometry.bin_mm / 10,
        "View offset (degrees)": math.degrees(geometry.first_view_rad - mashing_rad(crystals, geometry.views)),
        "Maximum number of non-arc-corrected bins": min(geometry.bins, crystals - 1),
        "Default number of arc-corrected bins": geometry.bins,
        "End scanner parameters": "",
        "effective central bin size (cm)": geometry.bin_mm / 10,
    }


def write_stir(path_hs: Path, frames: Sinogram | Iterable[Sinogram], scales: Sequence[float] | None = None) -> None:
    """Write the corrected values of one stack, or of time frames on one geometry, as `path_hs` and a `.s` beside it.

    Readers multiply each frame by its entry in `scales`, so the file can hold whole counts.
    """
    data, infos = path_hs.with_suffix(".s"), []
    with data.open("wb") as file:
        for frame in [frames] if isinstance(frames, Sinogram) else frames:
            np.ascontiguousarray(frame.corrected, "<f4").tofile(file)
            infos.append(frame.info)
    keys = _geometry_keys(frame.geometry, infos[0], data) | _scan_keys(infos, scales, 4 * frame.values.size)
    if frame.statistics == Statistics.POISSON and frame.multiplier is None and frame.background is None:
        keys["noise model"] = "Poisson"
    keys["!END OF INTERFILE"] = ""
    texts = {key: f"{value:.10g}" if isinstance(value, float) else value for key, value in keys.items()}
    lines = [f"{key} := {' '.join(str(text).splitlines())}".rstrip() for key, text in texts.items() if text is not None]
    path_hs.write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")

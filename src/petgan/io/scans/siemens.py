"""Siemens Interfile sinograms and list-mode headers, as the scanners and e7-tools write them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from petgan.core.geometry import Coordinates
from petgan.core.overrides import Overrides
from petgan.core.scanners import UNKNOWN, Scanner, scanner_with_sampling
from petgan.core.segments import Layout, Segment, TimeOfFlight, siemens_segments
from petgan.core.sinogram import Correction
from petgan.core.source import Counts, PlaneSums, Source
from petgan.io.interfile import Header, Payload
from petgan.io.scans import keys as scan_keys
from petgan.io.scans.blocks import MAX_SIDE, Blocks, block_bytes, check_length, check_sizes
from petgan.io.scans.keys import length_mm

COMPRESSED = (
    "the data are compressed, in a scheme that Siemens has not published. "
    "Unpack them with e7-tools: intfcompr.exe -e in.mhdr --oe out.mhdr"
)
CONTINUOUS = (
    "the bed moved continuously, which petgan does not model. "
    "Scan step and shoot, or reconstruct these data with e7-tools."
)
_USUAL_WIDENING = 1.017  # of the bin by the depth of interaction, for a ring of about 400 mm


@dataclass(frozen=True)
class _Sampling:
    bins: int
    views: int
    table: list[int]  # planes in each segment; empty if the rings and the span must give it


def _swapped(header: Header) -> bool:
    return header.word("matrix axis label [2]") in ("plane", "numberofsinograms")


def _debug_table(header: Header) -> list[int]:
    """A debug header merges each pair of segments, and repeats the list for each block."""
    words = header.text("number of z elements").split()
    if not all(word.isdecimal() and len(word) < 9 for word in words):
        raise header.error("'number of z elements' is not a list of whole numbers. Give the scan's own header.")
    direct, *pairs = map(int, words)
    pairs = pairs[: pairs.index(direct)] if direct in pairs else pairs
    return [direct, *(size // 2 for size in pairs for _ in "-+")]


def _sinogram_sampling(header: Header) -> _Sampling:
    bins, views, planes = (header.integer(f"matrix size [{axis}]") for axis in (1, 2, 3))
    if "number of z elements" in header:
        return _Sampling(bins, views, _debug_table(header))
    table = header.integers("segment table") if "segment table" in header else []
    if _swapped(header) and sum(table) == views != planes:
        views, planes = planes, views
    if not table and header.integer("number of segments", 1) == 1:
        table = [planes]
    if table and sum(table) != planes:
        raise header.error(
            f"its segment table adds up to {sum(table)}, but it has {planes} planes. Correct the header."
        )
    return _Sampling(bins, views, table)


def _segments(header: Header, table: list[int], scanner: Scanner | None) -> tuple[tuple[Segment, ...], int, int]:
    """The segments, the rings and the span."""
    span = header.integer("axial compression", scanner.span if scanner else None)
    if len(table) == 1:  # rebinning leaves the span and the ring difference as they were in 3D
        rings = header.integer("number of rings", (table[0] + 1) // 2)
        ring_apart = span == 1 and table[0] == rings
        reach = 0 if ring_apart else header.integer("maximum ring difference", (span or 3) // 2)
        reach = min(reach, (span or 3) // 2) if "seg0" in scan_keys.applied(header) else reach
        return (Segment(-abs(reach), abs(reach), table[0]),), rings, span or 3
    stated_rings = (table[0] if span == 1 else (table[0] + 1) // 2) if table else scanner and scanner.rings
    rings = header.integer("number of rings", stated_rings)
    reach = header.integer(
        "maximum ring difference", min(scanner.max_difference, rings - 1) if scanner and rings else None
    )
    if table and span and reach and "maximum ring difference" not in header:
        reach = min(len(table) // 2 * span + span // 2, (rings or 1) - 1)
    if rings is None or span is None or reach is None:
        raise header.error(
            "it lacks the rings, the span or the maximum ring difference. Name the model with `scanner`."
        )
    if not (0 <= reach < rings <= MAX_SIDE and span > 0 and span % 2):
        raise header.error(f"span {span} and ring difference {reach} do not fit {rings} rings. Correct the header.")
    segments = siemens_segments(rings, span, reach)
    if table != [segment.planes for segment in segments[: len(table)]] or (table and len(table) % 2 == 0):
        raise header.error(
            f"its segment table does not fit {rings} rings, span {span} and ring difference {reach}. Correct it."
        )
    return segments[: len(table) or None], rings, span


def _layout(
    header: Header, sampling: _Sampling, scanner: Scanner | None, overrides: Overrides
) -> tuple[int, Layout, list[str]]:
    segments, rings, span = _segments(header, sampling.table, scanner)
    planes = 2 * rings - 1 if len(segments) > 1 else segments[0].planes
    check_sizes(header.path, planes, sampling.views, sampling.bins, header.integer("number of TOF time bins", 1))
    ring_mm = length_mm(header, "distance between rings (cm)")
    keys = ["scale factor (mm/pixel) [3]", "scaling factor (mm/pixel) [3]"]
    keys[1:1] = ["scale factor (mm/pixel) [2]"] * (_swapped(header) and keys[0] not in header)
    table, face_mm = scanner or UNKNOWN, length_mm(header, "gantry crystal radius (cm)")

    def bin_mm(radius_mm: float, arc_corrected: bool) -> float:
        """Siemens state the size at the crystals' face."""
        stated_mm = length_mm(header, "scale factor (mm/pixel) [1]", "scaling factor (mm/pixel) [1]", "bin size (cm)")
        widening = radius_mm / (radius_mm - table.depth_mm) if radius_mm > 2 * table.depth_mm else _USUAL_WIDENING
        return (stated_mm or table.face_bin_mm) * (table.pixel_mm / table.face_bin_mm if table.pixel_mm else widening)

    stated = scan_keys.Stated(
        arc_corrected=scan_keys.lists_arc_correction(header) or header.word("matrix axis label [1]") == "x",
        plane_mm=length_mm(header, *keys) or (ring_mm and ring_mm / 2),
        ring_apart=span == 1 and planes == rings > 1,
        radius_mm=face_mm and face_mm + table.depth_mm,
        bin_mm=bin_mm,
        interleaved=True,
    )
    shape = planes, sampling.views, sampling.bins
    return span, *scan_keys.settle(shape, segments, rings, stated, scanner, overrides)


def _block_names(header: Header) -> list[str]:
    count = header.integer("number of scan data types", 1)
    if not 0 <= count <= MAX_SIDE:
        raise header.error(f"{count} scan data types is outside the range 1 to {MAX_SIDE}. Correct the header.")
    names = [header.word(f"scan data type description [{index + 1}]") for index in range(max(count, 1))]
    if len(names) > 1 and not all(names):
        raise header.error("a scan data type has no description. Say which blocks are prompts and which randoms.")
    return names


def _is_randoms(name: str) -> bool:
    return "random" in name or "delay" in name


def _corrections(header: Header) -> frozenset[Correction]:
    entries, names = scan_keys.applied(header), _block_names(header)
    if any(map(_is_randoms, names)):  # smoothing a randoms block does not subtract it
        entries = [entry for entry in entries if entry != "randomssmoothing"]
    entries += ["randoms"] * any("true" in name for name in names)
    entries += ["decay"] * (header.word("decay correction", "none") not in ("none", "n", "no", "off"))
    return scan_keys.corrections_in(entries)


def _offsets(header: Header, size: int, file_size: int) -> tuple[list[int], list[int]]:
    """Where each whole sinogram of prompts and of randoms starts. One listed block can hold all TOF bins."""
    names, tof_bins = _block_names(header), header.integer("number of TOF time bins", 1)
    listed = sum(not _is_randoms(name) for name in names)
    if listed not in (1, tof_bins):
        raise header.error(f"it lists {listed} blocks of prompts for {tof_bins} TOF bins. Export prompts and randoms.")
    four_axes = header.integer("number of dimensions", 3) > 3
    tof_bins = header.integer("matrix size [4]", tof_bins) if four_axes else tof_bins
    check_sizes(header.path, 1, 2, 4, tof_bins)
    prompts: list[int] = []
    randoms: list[int] = []
    end = header.integer("data offset in bytes", 0)
    for index, name in enumerate(names, 1):
        start = header.integer(f"data offset in bytes [{index}]", end)
        room = header.integer(f"data offset in bytes [{index + 1}]", file_size) - start
        if _is_randoms(name):
            repeats = tof_bins if listed == 1 and room >= tof_bins * size else 1
        else:  # summing the TOF bins can leave their number in a header of three axes
            repeats = 1 if listed > 1 or (room == size and not four_axes) else tof_bins
        end = start + repeats * size
        (randoms if _is_randoms(name) else prompts).extend(range(start, end, size))
    starts = sorted(prompts + randoms)
    if starts[0] < 0 or (np.diff(starts) < size).any():
        raise header.error("its data offsets overlap. Check the sizes; if the data are compressed, use intfcompr.exe.")
    return prompts, randoms


def _smoother_by_view(blocks: Blocks) -> bool:
    """Swapped labels leave the order open. Read the wrong way, neighbouring views and planes do not match."""
    central = blocks.layout.segments[0]
    planes, views, bins = blocks.layout.shape(central)
    rows = np.add.reduceat(blocks(central), np.arange(0, bins, 4), axis=2)
    by_sinogram, by_view = (
        sum(np.square(np.diff(stack, axis=axis), dtype=np.float64).mean() for axis in (0, 1) if stack.shape[axis] > 1)
        for stack in (rows, rows.reshape(views, planes, -1))
    )
    return bool(by_view < by_sinogram)


def debug_counts(payload: Payload, layout: Layout, dtype: np.dtype, target: Layout) -> Counts:
    """TOF bins come in odd numbers, so an even one ends with the randoms. Of two, the prompts have more counts."""
    size = block_bytes(layout, dtype)
    starts = range(0, max(payload.size // size, 1) * size, size)
    check_length(payload, layout, dtype, starts.stop)
    if len(starts) % 2:
        return Blocks.in_file(payload, layout, dtype, starts).counts(target)
    prompts, randoms = (Blocks.in_file(payload, layout, dtype, part) for part in (starts[:-1], starts[-1:]))
    if len(starts) == 2 and randoms(layout.segments[0]).sum() > prompts(layout.segments[0]).sum():
        return replace(
            randoms.counts(target, prompts), notes=("The block with more counts, the second, is the prompts.",)
        )
    return prompts.counts(target, randoms)


def _read(header: Header, layout: Layout, overrides: Overrides, target: Layout) -> Counts:
    dtype, payload = header.dtype, header.payload()
    if "number of z elements" in header:
        return debug_counts(payload, layout, dtype, target)
    size = block_bytes(layout, dtype)
    prompts, randoms = _offsets(header, size, payload.size)
    check_length(payload, layout, dtype, max(prompts + randoms) + size)
    blocks, by_view = partial(Blocks.in_file, payload, layout, dtype), overrides.by_view
    guessed = by_view is None and _swapped(header)
    by_view = _smoother_by_view(blocks(prompts)) if guessed else bool(by_view)
    if by_view and layout.is_3d:
        raise header.error("3D data stored by view cannot be read. Export them without e7_sino's --view.")
    counts = blocks(prompts, by_view).counts(target, blocks(randoms, by_view) if randoms else None)
    notes = (f"The values show that they are stored by {'view' if by_view else 'sinogram'}.",) * guessed
    return replace(counts, notes=notes, singles=partial(_singles, header))


def _singles(header: Header) -> Coordinates | None:
    """Each bucket's rate, or else the total as one bucket."""
    buckets = range(1, min(header.integer("number of buckets", 0), MAX_SIDE) + 1)
    rates = [header.number(f"bucket singles rate [{number}]", 0) for number in buckets]
    rates = rates if any(rates) else [header.number("total uncorrected singles rate", 0)]
    return np.array(rates) if any(rates) else None


def _time_of_flight(header: Header, bins: int, scanner: Scanner | None) -> TimeOfFlight | None:
    """The bins are stored as 0, +1, -1, ..., and fill the coincidence window. No header gives the resolution."""
    if not scanner or bins % 2 == 0:
        return None
    window_ps = 1000 * header.number("coincidence window width (ns)", 0) or scanner.tof_window_ps
    bin_ps = header.number(header.first("scale factor (ps/bin) [4]", "scale factor (ps/bin)"), 0) or window_ps / bins
    order = [(index + 1) // 2 * (1 if index % 2 else -1) for index in range(bins)]
    return TimeOfFlight.of(order, bin_ps, scanner.tof_fwhm_ps, scanner.tof_offset_ps)


def describe_siemens(
    header: Header, overrides: Overrides, listmode: bool = False, in_set: scan_keys.InSet | None = None
) -> Source:
    """No data are read yet. List-mode addresses follow the span, whatever the segment table says."""
    if listmode:
        sampling = _Sampling(header.integer("number of projections"), header.integer("number of views"), [])
    else:
        sampling = _sinogram_sampling(header)
    scanner = scan_keys.named_scanner(header, overrides)
    if not scanner and "originating system" not in header:
        scanner = scanner_with_sampling(sampling.bins, sampling.views, header.integer("number of rings", None))
    span, layout, obstacles = _layout(header, sampling, scanner, overrides)
    if header.word("compression", "off") not in ("off", "none", "no"):
        obstacles.append(COMPRESSED)
    if listmode and header.integer("LM event and tag words format (bits)", 32) != 32:
        obstacles.append("its words are not of 32 bits. Convert it to 32-bit list mode or a sinogram with e7-tools.")
    if any("continuous" in header.word(key) for key in ("horizontal bed translation", "sinogram type")):
        obstacles.insert(0, CONTINUOUS)
    in_set = in_set or scan_keys.InSet.of([header])
    info = scan_keys.scan_info(header, layout.geometry, scanner, _corrections(header), overrides, in_set=in_set)
    if layout.radius_mm is None and overrides.bin_mm is None:
        widened = f"The ring radius is unknown; the bin size is widened by {_USUAL_WIDENING - 1:.1%} for the depth."
        info = replace(info, notes=(*info.notes, widened))
    sums = PlaneSums.RING_PAIRS if layout.is_3d or layout.max_difference <= span // 2 else PlaneSums.REBINNED
    if Correction.NORMALISATION in info.corrections or "fore" in scan_keys.applied(header):
        sums = PlaneSums.EVEN
    tof_bins = header.integer(header.first("number of TOF time bins", "matrix size [4]"), 1)
    check_sizes(header.path, 1, 2, 4, tof_bins)
    layout = replace(layout, tof=_time_of_flight(header, tof_bins, scanner))
    read = partial(_read, header, layout, overrides)
    return Source(header.path, layout, info, read, scanner, tof_bins, sums, span, listmode, obstacles=tuple(obstacles))

"""What a typical frame shows of its scan. It holds for all frames, so that they are treated alike."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from petgan.core.data import direct_sum
from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.segments import Reader, Segment, ones
from petgan.core.sinogram import Correction, Statistics
from petgan.core.source import Counts, PlaneSums, Source
from petgan.corrections import efficiency
from petgan.io.scans.options import LoadOptions, Rebinning
from petgan.operators.support import view_ripple

FORE_COUNTS = 1.0  # the least for FORE: counts per rebinned bin, as the average count finds them
_SCALES = {Correction.DECAY, Correction.FRAME_LENGTH, Correction.CALIBRATION}  # counts stay counts under these
_STRAY_SHARE, _STRAY_BINS = 1e-3, 10  # so many odd bins say nothing of the rest
_SAMPLE = 200_003
_LEAST_DISPERSION = 1e-5  # of the mean, for data without noise
_MOST_COUNTS = 1e6  # in a bin; single precision cannot show larger multiples


@dataclass(frozen=True, eq=False)
class Survey:
    statistics: Statistics
    count_size: float | None  # what one count adds to a bin, if the data are whole counts on some scale
    gaps: Array | None  # (views, bins)
    block: Array | None  # the same for the crystals across a block
    pairs: Reader | None  # in the source's own segments
    notes: tuple[str, ...]
    fore: bool
    rebinning_notes: tuple[str, ...]
    dispersion: float  # the variance over the mean, which stands in for a count's size where there is none


def _strays_only(odd: np.ndarray, values: np.ndarray) -> bool:
    return bool(np.count_nonzero(odd) <= max(_STRAY_BINS, _STRAY_SHARE * int(np.count_nonzero(values))))


def _count_size(values: Array) -> float | None:
    """What one count adds to a bin, if the values are counts, or differences of counts, on any scale."""
    flat = values.ravel()
    flat = np.abs(flat[:: max(len(flat) // _SAMPLE, 1) | 1].astype(np.float64))
    found, repeats = np.unique(np.append(flat[flat > 0], np.zeros(3)), return_counts=True)
    levels = np.asarray(found[repeats >= 3][:50], np.float64)
    steps = np.diff(levels)
    steps = steps[steps > 1e-4 * levels[1:]]  # sums of equal counts can differ by their rounding
    for size in (*np.sort(steps)[:1], 1.0):
        if flat.max() < _MOST_COUNTS * size and _strays_only(np.abs(flat / size - np.rint(flat / size)) > 0.02, flat):
            return float(size)
    return None


def _pair_readers(source: Source, whole_numbers: bool) -> list[tuple[Reader | None, str]]:
    """The ways in which planes may sum ring pairs, the likeliest first."""
    layout = source.layout
    virtual = source.scanner.virtual_rings(layout.rings) if source.scanner else range(0)

    def pairs(dead: range, reach: int) -> Reader:
        @cache
        def read(s: Segment) -> Array:
            return layout.ring_pairs(replace(s, low=max(s.low, -reach), high=min(s.high, reach)), dead)[:, None, None]

        return read

    reaches = [layout.rings] + [source.span // 2] * (source.plane_sums == PlaneSums.REBINNED and source.span > 1)
    note = "Ring pairs per plane are corrected."
    real = [(pairs(virtual, reach), note) for reach in reaches]
    gapless = [(pairs(range(0), reach), note) for reach in reaches if virtual]  # as simulators have the scanner
    even = (None, "The planes show no pattern of ring pairs, and are taken as evenly efficient.")
    if source.plane_sums != PlaneSums.REBINNED:
        return [*real, *gapless, even]
    return [*real, even, *gapless] if whole_numbers else [even, *real, *gapless]


def _ring_pairs(source: Source, counts: Counts, whole_numbers: bool, forced: bool) -> tuple[Reader | None, str]:
    layout = source.layout
    if layout.geometry.planes not in (layout.rings, 2 * layout.rings - 1):
        if forced:
            raise PetganError(f"{source.path}: its planes do not fit {layout.rings} rings. Leave out `ring_pairs`.")
        return None, "The planes do not fit the rings, so ring pairs per plane are not corrected."
    ways = [way for way in _pair_readers(source, whole_numbers) if way[0] or not (forced or source.listmode)]
    if len(ways) == 1:
        return ways[0]
    working = counts.layout
    segments = [segment for segment in working.segments if abs(segment.ring_difference) <= 1]
    totals = np.concatenate([counts.prompts(segment).sum((1, 2), dtype=np.float64) for segment in segments])
    summed = (source.layout.summed(read or ones, working) for read, _ in ways)
    candidates = [np.concatenate([read(segment).ravel() for segment in segments]) for read in summed]
    ends = np.cumsum([segment.planes for segment in segments])
    runs = [slice(end - segment.planes, end) for segment, end in zip(segments, ends, strict=True)]
    return ways[efficiency.likeliest_pairs(np.abs(totals), candidates, runs)]


def _choose_fore(source: Source, direct: Array, count_size: float | None, way: Rebinning) -> tuple[bool, str]:
    if not all(segment.opposite in source.layout.segments for segment in source.layout.segments):
        if way == Rebinning.FORE:
            raise PetganError(f"{source.path}: FORE needs each segment's opposite. Set `rebinning` to ssrb.")
        return False, "Single-slice rebinning: some segments lack their opposites."
    if way == Rebinning.SSRB:
        return False, "Single-slice rebinning."
    if way != Rebinning.FORE and count_size:
        counts = direct / np.float32(count_size) if count_size != 1 else direct
        total = float(counts.sum(dtype=np.float64))
        squares = float(np.einsum("pvb,pvb->p", counts, counts).sum(dtype=np.float64))
        if squares - total <= FORE_COUNTS * total:
            return False, "Single-slice rebinning: the counts are too few for FORE."
    return True, "Fourier rebinning (FORE)."


def survey(source: Source, counts: Counts, options: LoadOptions, has_norm: bool) -> Survey:
    """Headers often list no corrections where there are some, so data with many negative bins are no counts either."""
    if source.listmode and options.rebinning == Rebinning.SSRB:  # it is then never histogrammed by segment
        summed = direct_sum(counts.layout, counts.prompts)
        counts = replace(counts, layout=counts.layout.direct, prompts=lambda segment: summed)
    elif source.listmode and options.rebinning == Rebinning.FORE:  # and here only so
        for segment in counts.layout.segments:
            counts.prompts(segment)
    scanner, layout, direct = source.scanner, source.layout, direct_sum(counts.layout, counts.prompts)
    positive = source.listmode or direct.min() >= 0 or _strays_only(direct < 0, direct)
    raw = Statistics.POISSON if positive and source.info.corrections <= _SCALES else Statistics.PRECORRECTED
    count_size = 1.0 if source.listmode else _count_size(direct)
    gaps, block, pairs, fore, notes = None, None, None, False, []
    summing = [f"{counts.blocks} TOF bins are summed."] * (counts.blocks > 1)
    if scanner and scanner.gap_period and layout.geometry.arc_radius_mm and not source.has_terms:
        normalised = Correction.NORMALISATION in source.info.corrections
        poisson = bool(count_size and positive)
        pattern = (direct if poisson else np.abs(direct)).sum(0) / np.float32(count_size or 1)
        found = efficiency.block_efficiency(pattern, scanner.crystals, scanner.gap_period, normalised, poisson)
        gaps, block = found or (None, None)
        notes += ["The gaps between detector blocks are modelled."] * (gaps is not None and not has_norm)
    if options.ring_pairs or (options.ring_pairs is None and source.plane_sums != PlaneSums.EVEN and not has_norm):
        pairs, note = _ring_pairs(source, counts, bool(count_size), bool(options.ring_pairs))
        notes.append(note)
    if layout.is_3d:
        fore, note = _choose_fore(source, direct, count_size, options.rebinning)
        summing.append(note)
    count_size, dispersion = count_size if positive else None, 1.0
    if not count_size and positive and (layout.is_3d or layout.tof) and (level := float(direct.mean(dtype=np.float64))):
        dispersion = level * max(float(np.square(view_ripple(direct / np.float32(level))).mean()), _LEAST_DISPERSION)
    return Survey(
        counts.statistics or raw, count_size, gaps, block, pairs, tuple(notes), fore, tuple(summing), dispersion
    )

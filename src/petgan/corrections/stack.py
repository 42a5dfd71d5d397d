"""From one stored frame to a 2D stack with its pending corrections.

In every bin, `prompts = efficiency * line integral + background`. Single-slice rebinning sums all three, so counts
stay Poisson. FORE works on corrected data; its result is put back on the scale of those sums, so that the
reconstruction still knows which bins are noisy.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.segments import Layout, Reader, Segment
from petgan.core.sinogram import Correction, Sinogram, Statistics
from petgan.core.source import Counts, PlaneSums, Source
from petgan.corrections import efficiency, rebinning
from petgan.corrections import terms as load_terms
from petgan.corrections import timing as corrections
from petgan.io.scans.correction_files import Term
from petgan.io.scans.options import LoadOptions, Rebinning
from petgan.operators.support import find_support

FORE_COUNTS = 1.0  # the least for FORE: counts per rebinned bin, as the average count finds them
_CACHED_BINS = 100_000_000
_ONE = np.ones((1, 1, 1), np.float32)


def _direct(layout: Layout, read: Reader) -> Array:
    return layout.summed(read, layout.direct)(layout.direct.segments[0])


def _times(read: Reader, factor: float) -> Reader:
    return lambda segment: read(segment) * np.float32(factor)


def _cached(layout: Layout, read: Reader) -> Reader:
    return cache(read) if layout.planes * math.prod(layout.geometry.shape[1:]) <= _CACHED_BINS else read


def read_counts(source: Source, layout: Layout) -> Counts:
    counts = source.read(layout)
    return counts if source.listmode else replace(counts, prompts=_cached(layout, counts.prompts))


@dataclass(frozen=True, eq=False)
class Survey:
    """What a typical frame shows. It holds for the whole scan, so that its frames are treated alike."""

    fore: bool
    gaps: Array | None  # (views, bins)
    pairs: Reader | None  # in the source's own segments
    notes: tuple[str, ...]


def _is_whole(values: Array) -> bool:
    """Whole numbers are counts, or differences of counts."""
    return all(np.array_equal(plane, np.rint(plane)) for plane in values)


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
            raise PetganError(f"{source.path}: its planes do not fit {layout.rings} rings. Leave out --ring-pairs.")
        return None, "The planes do not fit the rings, so ring pairs per plane are not corrected."
    ways = [way for way in _pair_readers(source, whole_numbers) if way[0] or not (forced or source.listmode)]
    return _likeliest(source, counts, ways)


def _ones(segment: Segment) -> Array:
    return np.ones((segment.planes, 1, 1), np.float32)


def _likeliest(source: Source, counts: Counts, ways: list[tuple[Reader | None, str]]) -> tuple[Reader | None, str]:
    working = counts.layout
    segments = [segment for segment in working.segments if abs(segment.ring_difference) <= 1]
    totals = np.concatenate([counts.prompts(segment).sum((1, 2), dtype=np.float64) for segment in segments])
    summed = (source.layout.summed(read or _ones, working) for read, _ in ways)
    candidates = [np.concatenate([read(segment).ravel() for segment in segments]) for read in summed]
    ends = np.cumsum([segment.planes for segment in segments])
    runs = [slice(end - segment.planes, end) for segment, end in zip(segments, ends, strict=True)]
    return ways[efficiency.likeliest_pairs(np.abs(totals), candidates, runs)]


def _choose_fore(source: Source, direct: Array, whole_numbers: bool, options: LoadOptions) -> tuple[bool, str]:
    if not rebinning.is_symmetric(source.layout):
        if options.rebinning == Rebinning.FORE:
            raise PetganError(f"{source.path}: FORE needs each segment's opposite. Give --rebin ssrb.")
        return False, "Single-slice rebinning: some segments lack their opposites."
    if options.rebinning == Rebinning.SSRB:
        return False, "Single-slice rebinning."
    if options.rebinning == Rebinning.AUTO and whole_numbers:
        total = float(direct.sum(dtype=np.float64))
        squares = float(np.einsum("pvb,pvb->p", direct, direct).sum(dtype=np.float64))
        if squares - total <= FORE_COUNTS * total:
            return False, "Single-slice rebinning: the counts are too few for FORE."
    return True, "Fourier rebinning (FORE)."


def survey(source: Source, counts: Counts, direct: Array, options: LoadOptions, has_norm: bool) -> Survey:
    scanner, notes = source.scanner, []
    whole_numbers, gaps, pairs, fore = _is_whole(direct), None, None, False
    if counts.blocks > 1:
        notes.append(f"{counts.blocks} TOF bins are summed.")
    if scanner and scanner.gap_period and source.layout.geometry.arc_radius_mm:
        normalised = Correction.NORMALISATION in source.info.corrections
        poisson = whole_numbers and direct.min() >= 0
        pattern = (direct if poisson else np.abs(direct)).sum(0)
        gaps = efficiency.block_efficiency(pattern, scanner.crystals, scanner.gap_period, normalised, poisson)
        notes += ["The gaps between detector blocks are modelled."] * (gaps is not None and not has_norm)
    if options.ring_pairs or (options.ring_pairs is None and source.plane_sums != PlaneSums.EVEN and not has_norm):
        pairs, note = _ring_pairs(source, counts, whole_numbers, bool(options.ring_pairs))
        notes.append(note)
    if source.layout.is_3d:
        fore, note = _choose_fore(source, direct, whole_numbers, options)
        notes.append(note)
    return Survey(fore, gaps, pairs, tuple(notes))


def _attenuated(detector: Reader, logarithms: Reader) -> Reader:
    return lambda segment: detector(segment) * np.exp(-logarithms(segment))


class Bed:
    """The efficiency of one bed position, as a factor for each plane and one for each bin. Frames can share it."""

    def __init__(self, source: Source, layout: Layout, terms: dict[str, Term], found: Survey, mu: Array | None) -> None:
        self.layout, self.survey = layout, found
        self.norm = _cached(layout, load_terms.norm_efficiency(terms["norm"], layout)) if "norm" in terms else None
        self.gaps = _ONE if self.norm or found.gaps is None else found.gaps[None]
        self.pairs = source.layout.summed(found.pairs or _ones, layout) if found.pairs or not self.norm else _ones
        self.logarithms = None if mu is None else rebinning.tilted(layout, mu)
        if "acf" in terms:
            self.logarithms = load_terms.acf_logarithms(terms["acf"], layout)
        # No bound methods here: a cycle would keep the cached sinograms in memory after the bed is dropped.
        gaps = self.gaps
        self.detector: Reader = self.norm or (lambda segment: gaps)
        self.per_bin = (
            _cached(layout, _attenuated(self.detector, self.logarithms)) if self.logarithms else self.detector
        )

    def per_plane(self, segment: Segment) -> Array:
        return self.pairs(segment) / np.float32(rebinning.cos_tilt(self.layout, segment))

    @cached_property
    def direct_efficiency(self) -> Array:
        if self.norm or self.logarithms:
            return _direct(self.layout, lambda segment: self.per_plane(segment) * self.per_bin(segment))
        return _direct(self.layout, self.per_plane) * self.gaps

    @cached_property
    def multiplier(self) -> Array | None:
        even = self.direct_efficiency[0].size == 1 and (self.direct_efficiency == 1).all()
        return None if even else corrections.reciprocal(self.direct_efficiency)

    def live_only(self, read: Reader) -> Reader:
        """A norm can declare a bin dead in one segment alone. Its counts must then stay out of the sum."""
        if not self.norm or not self.layout.is_3d:
            return read
        return lambda segment: read(segment) * (self.detector(segment) > 0)


def _background(
    source: Source, counts: Counts, terms: dict[str, Term], bed: Bed
) -> tuple[Reader | None, Array | None, bool]:
    """The expected randoms and scatter by segment and in direct planes, and whether the delayed counts are used."""
    layout = counts.layout
    parts = [
        load_terms.summed_to(term, layout, term.read) for name, term in terms.items() if name in load_terms.IN_COUNTS
    ]
    if "normalised_scatter" in terms:
        scatter = load_terms.normalised_scatter(terms["normalised_scatter"], layout)
        parts.append(lambda segment: scatter(segment) * bed.detector(segment) * bed.pairs(segment))
    if source.kept < 1:  # the files describe all events
        parts = [_times(part, source.kept) for part in parts]
    covered = Correction.RANDOMS in source.info.corrections or terms.keys() & {"background", "randoms"}
    delayeds = None if covered else counts.delayeds
    if delayeds and delayeds.per_plane.any():
        per_plane, pattern = efficiency.smooth_randoms(delayeds, bed.survey.gaps)

        def totals(segment: Segment) -> Array:
            return per_plane[layout.stored(segment)]

        if not parts and not bed.norm:
            return lambda segment: totals(segment) * pattern, _direct(layout, totals) * pattern, True
        parts.append(lambda segment: totals(segment) * pattern)
    if not parts:
        return None, None, bool(delayeds)

    def background(segment: Segment) -> Array:
        return reduce(np.add, (part(segment) for part in parts))

    return background, _direct(layout, bed.live_only(background)), bool(delayeds)


def _fore(counts: Counts, background: Reader | None, bed: Bed) -> Array:
    def corrected(segment: Segment) -> Array:
        prompts, multiplier = counts.prompts(segment), corrections.reciprocal(bed.per_bin(segment))
        if background or multiplier.size > 1:
            trues = prompts - background(segment) if background else prompts.copy()
            trues *= multiplier
            trues *= corrections.reciprocal(bed.per_plane(segment))
            return corrections.fill(trues, multiplier > 0)
        return prompts * corrections.reciprocal(bed.per_plane(segment))

    def weights(segment: Segment) -> Array:
        return bed.per_plane(segment) * bed.per_bin(segment).mean((1, 2), keepdims=True)

    return rebinning.fourier_rebin(counts.layout, corrected, weights)


def direct_prompts(counts: Counts) -> Array:
    return _direct(counts.layout, counts.prompts)


def to_stack(source: Source, counts: Counts, direct: Array, terms: dict[str, Term], bed: Bed) -> Sinogram:
    """`direct` is `direct_prompts(counts)`."""
    by_segment, background, used_delayeds = _background(source, counts, terms, bed)
    values = _direct(counts.layout, bed.live_only(counts.prompts)) if bed.norm else direct
    geometry, multiplier = source.layout.geometry, bed.multiplier
    if bed.survey.fore:
        single_slice, values = values, _fore(counts, by_segment, bed)
        values *= bed.direct_efficiency
        values += 0 if background is None else background
        if support := find_support(Sinogram(single_slice, geometry, multiplier=multiplier, background=background)):
            np.copyto(values, single_slice, where=rebinning.missing_lines(geometry, support))
    own_multiplier, own_background = source.terms() if source.terms else (None, None)
    if own_multiplier is not None:
        multiplier = own_multiplier if multiplier is None else multiplier * own_multiplier
    if own_background is not None:
        background = own_background if background is None else background + own_background
    done = source.info.corrections | load_terms.corrected_by(terms) | ({Correction.RANDOMS} if used_delayeds else set())
    info = replace(source.info, corrections=done | ({Correction.ATTENUATION} if bed.logarithms else set()))
    notes = bed.survey.notes + ("Randoms come from the smoothed delayed counts.",) * used_delayeds
    counted = not bed.survey.fore and (multiplier is not None or background is not None) and values.min() >= 0
    statistics = Statistics.POISSON if counted else Statistics.PRECORRECTED
    stack = corrections.noted(Sinogram(values, geometry, info, multiplier, background, statistics=statistics), *notes)
    return corrections.scaled(stack, 1 / source.kept) if source.kept < 1 else stack

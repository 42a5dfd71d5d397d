"""A scan of any kind, by frame and bed: as projection data with their named corrections, or as 2D stacks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from petgan.core.data import KEPT, SCALE, AttenuationMap, ProjectionData, Summable, direct_sum
from petgan.core.errors import PetganError
from petgan.core.progress import Progress
from petgan.core.segments import MM_PER_PS, Layout, Reader
from petgan.core.sinogram import Correction, Sinogram, Statistics, noted
from petgan.core.source import Counts, ScanFile, Source, Sources, Thinning
from petgan.corrections import mu_map, rebinning, terms, timing
from petgan.corrections.injection import with_injection
from petgan.corrections.mu_map import PlacedMap
from petgan.corrections.normalisation import Normalisation
from petgan.corrections.survey import Survey, survey
from petgan.io.scans.correction_files import DebugFolder, Term, component_norm, input_files
from petgan.io.scans.options import LoadOptions, Rebinning
from petgan.io.scans.registry import identify

if TYPE_CHECKING:
    from petgan.corrections.conventions import Conventions
    from petgan.corrections.single_scatter import SingleScatter

__all__ = ["LoadOptions", "Rebinning", "Scan", "identify", "input_files", "load_scan", "open_scan"]


def _read(source: Source, layout: Layout) -> Counts:
    counts = source.read(layout)
    if isinstance(counts.prompts, Summable):
        return counts
    prompts = layout.cached(counts.prompts)
    return replace(counts, prompts=Summable(prompts, cache(partial(direct_sum, layout, prompts))))


def _timed(layout: Layout, options: LoadOptions) -> Layout:
    tof = layout.tof if options.tof else None
    if tof and options.tof_fwhm_ps:
        tof = replace(tof, fwhm_mm=options.tof_fwhm_ps * MM_PER_PS)
    return replace(layout, tof=tof)


def _factors(
    source: Source, layout: Layout, found: Survey, norm: Term | None, acf: Term | None, placed: AttenuationMap | None
) -> dict[str, Reader]:
    """Those of one bed, which its frames share."""
    factors: dict[str, Reader] = {}
    if normalisation := terms.normalisation(source, layout, norm, found):
        factors[Correction.NORMALISATION] = normalisation
    if acf:
        factors[Correction.ATTENUATION] = terms.survival(layout, partial(terms.acf_logarithms, acf, layout))
    elif placed:
        factors[Correction.ATTENUATION] = terms.survival(layout, partial(mu_map.line_integrals, placed, layout))
    return factors


class Scan:
    """The frames, or gates, of a scan. `data` gives one bed as measured; indexing gives all beds as 2D stacks."""

    def __init__(self, file: ScanFile, sources: Sources, options: LoadOptions) -> None:
        self.path, self.name, self.files = file.files[0], file.name, file.files
        self.gated, self.listmode, self.beds = sources.gated, file.list_mode, len(sources[0])
        durations = [sources[frame][0].info.duration_s or 0 for frame in range(len(sources))]
        self.reference = int(np.argsort(durations, kind="stable")[len(durations) // 2])
        components = component_norm(options.norm, sources[0][0]) if options.norm else None
        self._sources, self._options = sources, options
        self._named = terms.named_terms(sources[0][0], options, bool(components))
        # Each of these remembers its last result, which is large, and which the next frame may use again.
        self._read, self._factors = lru_cache(1)(_read), lru_cache(1)(_factors)
        self._place, self._efficiency = lru_cache(1)(mu_map.place), lru_cache(1)(rebinning.Efficiency)
        self._last: dict[int, tuple[Sinogram, ...]] = {}
        source, files, counts = self._open(self.reference, 0)
        self._survey = survey(source, counts, options, bool(components) or "norm" in files)
        self._norm = Normalisation(components, counts.layout, source.scanner) if components else None
        self.scatter_correction = options.scatter_correction and source.scatter_correction
        self.layout = _timed(counts.layout, options)
        counted = self._survey.statistics == Statistics.POISSON
        self.needs_volume = counted and (self.layout.is_3d or bool(self.layout.tof))
        self.count_size = self._survey.count_size
        self._conventions: Conventions | None = None
        self._simulators: dict[AttenuationMap | None, SingleScatter] = {}  # of the last map

    def __len__(self) -> int:
        return len(self._sources)

    def __iter__(self) -> Iterator[tuple[Sinogram, ...]]:
        return (self[frame] for frame in range(len(self)))

    def __getitem__(self, frame: int) -> tuple[Sinogram, ...]:
        frame = range(len(self))[frame]
        if frame not in self._last:
            self._last.clear()
            self._last[frame] = tuple(self.rebinned(self.data(frame, bed)) for bed in range(self.beds))
        return self._last[frame]

    @property
    def mu_map(self) -> AttenuationMap | None:
        """That of the first bed."""
        return self._placed(0)

    def _placed(self, bed: int) -> AttenuationMap | None:
        source, options = self._sources[0][bed], self._options
        if source.mu_map:
            return source.mu_map()
        where = source.layout.geometry, source.info
        return self._place(options.mu_map, *where, options.mu_scale, options.mu_shift_mm) if options.mu_map else None

    def rebinned(self, data: ProjectionData) -> Sinogram:
        """`data`, with any further corrections, as a 2D stack. All frames of the scan are rebinned the same way."""
        stack = rebinning.rebin(data, self._survey.fore, self._efficiency)
        self._read.cache_clear()
        if len(self) == 1:
            for remembering in (self._factors, self._efficiency, self._place):
                remembering.cache_clear()
        return noted(stack, *self._survey.rebinning_notes)

    def _open(self, frame: int, bed: int) -> tuple[Source, dict[str, Term], Counts]:
        source = self._sources[frame][bed]
        files = terms.find_terms(self._named, self._options, self._sources, frame, bed)
        return source, files, self._read(source, terms.working_layout(source, files))

    def data(self, frame: int = 0, bed: int = 0, bare: bool = False) -> ProjectionData:
        """One frame of one bed, with its segments, TOF bins and corrections. `bare` leaves `finished` to the caller."""
        source, data = self._sources[frame][bed], self.measured(frame, bed)
        data = data if bare else self.finished(data, bed, typical=frame == self.reference)
        for name, factor in ((KEPT, 1 / source.kept), (SCALE, source.rescale)):
            data = data.scaled(factor, name) if factor != 1 else data
        return self._in_time(data, source.imported)

    def finished(self, data: ProjectionData, bed: int = 0, typical: bool = True) -> ProjectionData:
        """With the TOF and segment signs that the scan shows, and with its scatter. Typical data check a given map."""
        if typical and self._options.mu_check and isinstance(data.mu_map, PlacedMap):
            from petgan.corrections.map_check import check  # SciPy is slow to import

            data = noted(data, *check(data.mu_map, data))
        wanted = self.scatter_correction and Correction.SCATTER not in data.info.corrections
        if not (data.needs_volume or (wanted and data.mu_map)):
            return data
        from petgan.corrections import scatter
        from petgan.corrections.coarse import Coarse
        from petgan.corrections.conventions import check_conventions

        def simulator(coarse: Coarse) -> SingleScatter:
            if data.mu_map not in self._simulators:
                self._simulators = {data.mu_map: scatter.simulator_for(coarse)}
            return self._simulators[data.mu_map]

        coarse = Coarse(data)
        if self._conventions is None:
            self._conventions = check_conventions(coarse if typical else Coarse(self.measured(self.reference, bed)))
        data = self._conventions(data)
        if wanted and data.mu_map:
            return scatter.with_scatter(data, coarse, simulator if len(self) > 1 else scatter.simulator_for)
        return data if self._options.rebinning in (Rebinning.FORE, Rebinning.SSRB) else scatter.with_timed_scatter(data)

    def measured(self, frame: int = 0, bed: int = 0) -> ProjectionData:
        """The counts with the corrections that files and delayeds give, on the scale of the counts."""
        options, found, typical = self._options, self._survey, self._sources[self.reference][bed]
        source, files, counts = self._open(frame, bed)
        layout, notes, done = (
            counts.layout,
            counts.notes + found.notes,
            source.info.corrections | terms.corrected_by(files),
        )
        placed = self._placed(bed)
        factors = self._factors(typical, layout, found, files.get("norm"), files.get("acf"), placed)
        calibration = options.calibration or source.info.calibration
        if self._norm:
            detection, remarks = self._norm.factors(counts.singles())
            factors, notes, done = factors | detection, notes + remarks, done | set(map(Correction, detection))
            if not calibration:
                calibration, remark = self._norm.calibration
                notes += (remark,)
        additive = terms.from_files(files, layout, factors.get(Correction.NORMALISATION), source.kept)
        if counts.delayeds and Correction.RANDOMS not in done:
            additive[Correction.RANDOMS], remark = terms.from_delayeds(source, layout, counts.delayeds(), found)
            notes, done = (*notes, remark), done | {Correction.RANDOMS}
        if isinstance(placed, PlacedMap):
            notes, done = notes + placed.notes, done | {Correction.ATTENUATION}
        statistics = counts.statistics or found.statistics
        data = ProjectionData(
            _timed(layout, options),
            replace(source.info, corrections=done, calibration=calibration),
            statistics,
            counts.prompts,
            counts.events if statistics == Statistics.POISSON else None,
            source.scanner,
            {**counts.factors, **factors},
            {**counts.additive, **additive},
            placed,
            counts.totals,
            found.count_size or found.dispersion,
        )
        return noted(data, *notes)

    def _in_time(self, data: ProjectionData, imported: bool) -> ProjectionData:
        options, several = self._options, self.listmode or len(self) > 1 or self.beds > 1
        calibrating = options.calibration or (data.info.calibration and not imported)
        for name, correct, kind, usual in (
            ("decay", timing.correct_decay, Correction.DECAY, not imported),
            ("frame_length", timing.per_second, Correction.FRAME_LENGTH, several and not imported),
        ):
            asked = getattr(options, name)
            data = correct(data) if asked or (asked is None and (usual or calibrating)) else data
            if asked and kind not in data.info.corrections:
                raise PetganError(f"{self.path}: `{name}` needs timing or a half-life that it lacks. Add them to it.")
        return timing.calibrate(data)


def open_scan(path: str | Path, options: LoadOptions | None = None, progress: Progress | None = None) -> Scan:
    """Open a sinogram, a set, list mode or an imported file, and survey its reference frame under `progress`."""
    file, options, listening = identify(path), options or LoadOptions(), [progress] if progress else []
    if not file.cut and options.frames is not None:
        raise PetganError(f"{path}: `frames` needs list mode, and this is a sinogram. Leave it out.")
    sources = file.describe(options)
    if options.mu_map and sources[0][0].info.lacks_gantry_offset and not sources[0][0].imported:
        sources = file.describe(replace(options, gantry_offset_mm=mu_map.stated_gantry_offset_mm(options.mu_map)))
    sources = replace(sources, listed=[with_injection(source, options) for source in sources.listed])
    for source in sources.listed:
        terms.check_once(source, options)
    if options.e7_folder and not file.cut:
        listed = [DebugFolder(options.e7_folder, index).emission(one) for index, one in enumerate(sources.listed)]
        sources = replace(sources, listed=listed)
    first, *_ = (source.usable() for source in sources.listed)
    thinning = Thinning(options.keep, options.keep_seed, options.keep_rest)
    if file.cut:

        def report(fraction: float) -> None:
            for listener in listening:
                listener(fraction)

        sources = Sources.in_time(file.cut(first, options.frames, thinning, report))
    elif thinning.share < 1:
        listed = [terms.thinned(one, replace(thinning, data_set=index)) for index, one in enumerate(sources.listed)]
        sources = replace(sources, listed=listed)
    scan = Scan(file, sources, options)
    if listening:
        listening.pop()(1.0)
    return scan


def load_scan(path: str | Path, options: LoadOptions | None = None, progress: Progress | None = None) -> Scan:
    """`open_scan`, with the reference frame rebinned, so that any fault in it or in its corrections shows now."""
    scan = open_scan(path, options, progress)
    scan[scan.reference]
    return scan

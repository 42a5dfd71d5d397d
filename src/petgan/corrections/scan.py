"""A scan of any kind as 2D stacks with their pending corrections, by frame and bed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.progress import Progress
from petgan.core.sinogram import Correction, Sinogram
from petgan.corrections import mu_map as load_mu_map
from petgan.corrections import stack as load_stack
from petgan.corrections import terms as load_terms
from petgan.corrections import timing as corrections
from petgan.corrections.stack import Bed, Survey
from petgan.io.scans.options import LoadOptions, Rebinning
from petgan.io.scans.registry import Identity, Sources, identify, open_sources

__all__ = ["Identity", "LoadOptions", "Rebinning", "Scan", "identify", "load_scan"]


@dataclass(frozen=True)
class Totals:
    """The counts of a stack as the file holds them, before any correction."""

    prompts: float
    delayeds: float | None


class Scan:
    """The frames, or gates, of a scan. Each is a tuple of beds, read when it is asked for."""

    def __init__(self, sources: Sources, options: LoadOptions) -> None:
        self.path, self.name, self.files = sources.identity.files[0], sources.identity.name, sources.identity.files
        self.gated, self.listmode = sources.gated, sources.identity.list_mode
        durations = [frame[0].info.duration_s or 0 for frame in sources.frames]
        self.reference = int(np.argsort(durations, kind="stable")[len(durations) // 2])
        self.totals: dict[tuple[int, int], Totals] = {}  # by frame and bed, once read
        self._sources, self._options = sources, options
        self._survey: Survey | None = None
        self._bed: tuple[tuple, Bed] | None = None
        self._mu: dict[int, tuple[Array, tuple[str, ...]]] = {}
        self._last: tuple[int, tuple[Sinogram, ...]] | None = None

    def __len__(self) -> int:
        return len(self._sources.frames)

    def __iter__(self) -> Iterator[tuple[Sinogram, ...]]:
        return (self[frame] for frame in range(len(self)))

    def __getitem__(self, frame: int) -> tuple[Sinogram, ...]:
        frame = range(len(self))[frame]
        if self._survey is None and frame != self.reference:
            self[self.reference]
        if not self._last or self._last[0] != frame:
            self._last = None
            self._last = frame, tuple(self._stack(frame, bed) for bed in range(len(self._sources.frames[frame])))
        return self._last[1]

    @property
    def mu_map(self) -> tuple[Array, float] | None:
        """The first bed's map in 1/mm, as centred (planes, y, x) on scanner axes, and its pixel size in mm."""
        if not self._options.mu_map:
            return None
        placed = load_mu_map.place(self._sources.frames[0][0], self._options)
        return placed.per_mm, placed.pixel_mm

    def _stack(self, frame: int, bed_index: int) -> Sinogram:
        source, options = self._sources.frames[frame][bed_index], self._options
        terms = load_terms.find_terms(source, options, self._sources.place(frame, bed_index))
        layout = load_terms.working_layout(source, terms)
        fore = self._survey.fore if self._survey else options.rebinning != Rebinning.SSRB or not source.listmode
        by_segment = fore or bool(terms.keys() - {"acf"})
        counts = load_stack.read_counts(source, layout if by_segment else layout.direct)
        direct = load_stack.direct_prompts(counts)
        delayeds = float(counts.delayeds.per_plane.sum()) if counts.delayeds else None
        self.totals[frame, bed_index] = Totals(float(direct.sum(dtype=np.float64)), delayeds)
        if self._survey is None:
            self._survey = load_stack.survey(source, counts, direct, options, "norm" in terms)
        if options.mu_map and bed_index not in self._mu:
            self._mu[bed_index] = load_mu_map.line_integrals(source, options, direct)
        mu, notes = self._mu.get(bed_index, (None, ()))
        key = (bed_index, layout, *(terms[name].origin for name in ("norm", "acf") if name in terms))
        if not self._bed or self._bed[0] != key:
            self._bed = key, Bed(source, layout, terms, self._survey, mu)
        stack = load_stack.to_stack(source, counts, direct, terms, self._bed[1])
        if len(self) == 1 or len(self._sources.frames[frame]) > 1:
            self._bed = None  # no next frame can use it, and it can be large
        return self._in_time(corrections.noted(stack, *notes), source.imported)

    def _in_time(self, stack: Sinogram, imported: bool) -> Sinogram:
        options, several = self._options, len(self) > 1 or len(self._sources.frames[0]) > 1
        if options.decay or (options.decay is None and (not imported or options.calibration)):
            stack = corrections.correct_decay(stack)
        by_default = (self.listmode or several) and not imported
        if options.frame_length or (options.frame_length is None and (by_default or options.calibration)):
            stack = corrections.per_second(stack)
        for asked, kind, flag in (
            (options.decay, Correction.DECAY, "--decay"),
            (options.frame_length, Correction.FRAME_LENGTH, "--per-second"),
        ):
            if asked and kind not in stack.info.corrections:
                raise PetganError(f"{self.path}: {flag} needs timing or a half-life that it lacks. Add them to it.")
        return corrections.calibrate(stack, options.calibration) if options.calibration else stack


def load_scan(path: str | Path, options: LoadOptions | None = None, progress: Progress | None = None) -> Scan:
    """Open a sinogram, a set, list mode or an imported file, and read its reference frame.

    `progress` follows that first reading only.
    """
    options = options or LoadOptions()
    listening = [progress] if progress else []
    sources = open_sources(Path(path), options, lambda fraction: listening[0](fraction) if listening else None)
    for frame in sources.frames:
        for source in frame:
            load_terms.check_once(source, options)
    scan = Scan(sources, options)
    scan[scan.reference]
    if listening:
        listening.pop()(1.0)
    return scan

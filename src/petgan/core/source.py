"""One frame of one bed as the scanner stored it, before corrections and rebinning."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np

from petgan.core.data import Additive, AttenuationMap, Events, direct_sum
from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates
from petgan.core.overrides import Overrides
from petgan.core.progress import Progress
from petgan.core.scanners import Scanner
from petgan.core.segments import Layout, Reader
from petgan.core.sinogram import ScanInfo, Statistics, Totals

_ENDING = re.compile(r"(\.[sla])?\.(hdr(\.stir)?|mhdr|hs|h33|h5|hdf5|np[yz]|ptd|ima|dcm)$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Delayeds:
    """All that the randoms estimate needs of the delayed counts: their margins."""

    per_plane: Coordinates  # in stored order
    pattern: Coordinates  # (views, bins)
    fans: Array | None = None  # `crystals.fan_sums`, of 3D data

    def summed(self, layout: Layout, target: Layout) -> Delayeds:
        if target.segments == layout.segments:
            return self
        planes, fans = layout.plane_map(target), None
        if self.fans is not None:
            fans = np.zeros((2, target.planes, self.fans.shape[2]), np.float32)
            for segment in layout.segments:
                fans[:, planes[layout.stored(segment)]] += self.fans[:, layout.stored(segment)]
        return Delayeds(np.bincount(planes, self.per_plane, target.planes).astype(np.float64), self.pattern, fans)


@dataclass(frozen=True)
class Thinning:
    """A random part of the events, or else all the others."""

    keep: float = 1.0
    seed: int = 0
    rest: bool = False
    data_set: int = 0  # each has its own random numbers

    @property
    def share(self) -> float:
        return 1 - self.keep if self.rest else self.keep

    @property
    def notes(self) -> tuple[str, ...]:
        return (f"{self.share:g} of the events are kept, and scaled back.",) * (self.share < 1)

    def of(self, counts: np.ndarray, *place: int) -> np.ndarray:
        """The same `place` gives the same draw."""
        kept = np.random.default_rng([self.seed, self.data_set, *place, 1]).binomial(counts.astype(np.int64), self.keep)
        return counts - kept if self.rest else kept


@dataclass(frozen=True, eq=False)
class Counts:
    layout: Layout  # with `tof` only if the file really holds those bins
    prompts: Reader  # over all TOF bins
    events: Callable[[], Iterator[Events]]
    delayeds: Callable[[], Delayeds] | None = None
    blocks: int = 1  # how many TOF bins the file really held
    tof_bins: tuple[Reader, ...] = ()  # each of them, for a sinogram
    statistics: Statistics | None = None  # if the file declares them
    notes: tuple[str, ...] = ()  # what had to be told from the values
    # The terms that come with the data, as in `ProjectionData`.
    factors: Mapping[str, Reader] = field(default_factory=dict)
    additive: Mapping[str, Additive] = field(default_factory=dict)
    delayed_total: float | None = None  # where only the randoms that they gave are left
    thinned: Callable[[Thinning], Counts] | None = None  # prompts and delayeds alone; list mode is thinned when cut
    singles: Callable[[], Coordinates | None] = lambda: None  # each bucket's rate, per second

    def totals(self) -> Totals:
        prompts = float(direct_sum(self.layout, self.prompts).sum(dtype=np.float64))
        return Totals(prompts, float(self.delayeds().per_plane.sum()) if self.delayeds else self.delayed_total)


class PlaneSums(Enum):
    """What the file says of the ring pairs in its planes."""

    EVEN = auto()  # all planes are equally efficient
    RING_PAIRS = auto()  # planes sum the ring pairs of their segment
    REBINNED = auto()  # a Siemens stack that may sum all ring pairs, hold segment 0 alone, or be an average


@dataclass(frozen=True, eq=False)
class Source:
    path: Path
    layout: Layout
    info: ScanInfo
    read: Callable[[Layout], Counts]  # sums the planes into any layout that holds `layout`
    scanner: Scanner | None = None
    tof_bins: int = 1
    plane_sums: PlaneSums = PlaneSums.EVEN
    span: int = 1
    listmode: bool = False
    imported: bool = False
    kept: float = 1.0  # the fraction of events that `read` keeps
    obstacles: tuple[str, ...] = ()  # why it cannot be reconstructed, with the remedies
    has_terms: bool = False  # whether `read` gives efficiencies too
    rescale: float = 1.0  # refers data that are corrected for decay to the start of their set
    mu_map: Callable[[], AttenuationMap] | None = None  # of imported counts
    scatter_correction: bool = True  # False if they were imported without

    def usable(self) -> Source:
        if self.obstacles:
            raise PetganError(f"{self.path}: {self.obstacles[0]}")
        return self


@dataclass(frozen=True, eq=False)
class Sources:
    """The data sets of a scan."""

    listed: list[Source]  # in the file's order
    order: list[list[int]]  # for each frame, where its beds are in that list
    gated: bool = False

    @classmethod
    def in_time(cls, frames: list[Source]) -> Sources:
        return cls(frames, [[index] for index in range(len(frames))])

    def __getitem__(self, frame: int) -> list[Source]:
        return [self.listed[index] for index in self.order[frame]]

    def __len__(self) -> int:
        return len(self.order)


class NoScanError(PetganError):
    """The file is understood, but no scan can be made of it."""


@dataclass(frozen=True, eq=False)
class ScanFile:
    """What a reader knows of a file once it has parsed the headers."""

    kind: str
    files: tuple[Path, ...]  # the header first, then the subheaders and data files that exist
    describe: Callable[[Overrides], Sources]  # reads no data
    facts: Callable[[], dict[str, Any]] = dict  # for `info`, beyond what the sources say
    # Cuts list mode by a schedule of frames.
    cut: Callable[[Source, str | None, Thinning, Progress | None], list[Source]] | None = None

    @property
    def name(self) -> str:
        return _ENDING.sub("", self.files[0].name) or self.files[0].name

    @property
    def list_mode(self) -> bool:
        return self.cut is not None

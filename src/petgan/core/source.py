"""One frame of one bed as the scanner stored it, before corrections and rebinning."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np

from petgan.core.data import Additive, Events, direct_sum
from petgan.core.errors import PetganError
from petgan.core.geometry import Coordinates
from petgan.core.overrides import Overrides
from petgan.core.progress import Progress
from petgan.core.scanners import Scanner
from petgan.core.segments import Layout, Reader
from petgan.core.sinogram import ScanInfo, Statistics, Totals

_ENDING = re.compile(r"(\.[sla])?\.(hdr(\.stir)?|mhdr|hs|h33|h5|hdf5|np[yz]|ptd|ima|dcm)$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Delayeds:
    """All that the randoms estimate needs of the delayed counts: their two margins."""

    per_plane: Coordinates  # in stored order
    pattern: Coordinates  # (views, bins)

    def summed(self, layout: Layout, target: Layout) -> Delayeds:
        if target.segments == layout.segments:
            return self
        per_plane = np.bincount(layout.plane_map(target), self.per_plane, target.planes)
        return Delayeds(per_plane.astype(np.float64), self.pattern)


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

    def totals(self) -> Totals:
        prompts = float(direct_sum(self.layout, self.prompts).sum(dtype=np.float64))
        return Totals(prompts, float(self.delayeds().per_plane.sum()) if self.delayeds else None)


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
    # Cuts list mode by a schedule of frames, and keeps a fraction of its events, chosen by a seed.
    cut: Callable[[Source, str | None, float, int, Progress | None], list[Source]] | None = None

    @property
    def name(self) -> str:
        return _ENDING.sub("", self.files[0].name) or self.files[0].name

    @property
    def list_mode(self) -> bool:
        return self.cut is not None

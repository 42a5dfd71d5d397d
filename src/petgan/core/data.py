"""One frame of one bed, with its segments, its TOF bins and its named corrections. Nothing is read until asked for.

In every bin, `mean = product of factors * line integral + sum of additive terms`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from petgan.core.geometry import Array, SinogramGeometry
from petgan.core.scanners import Scanner
from petgan.core.segments import Layout, Reader, Segment
from petgan.core.sinogram import Correction, ScanInfo, Statistics, Totals

# Terms are named by their `Correction`, or else by one of these.
KEPT, SCALE, BACKGROUND = "kept fraction", "scale", "randoms and scatter"


@dataclass(frozen=True, eq=False)
class Uniform:
    """A reader whose values are the same in every plane."""

    values: Array

    @classmethod
    def of(cls, value: float) -> Uniform:
        return cls(np.full((1, 1, 1), value, np.float32))

    def __call__(self, segment: Segment) -> Array:
        return self.values


@dataclass(frozen=True, eq=False)
class Product:
    """A reader whose parts can also be used apart, which is cheaper where they vary along different axes."""

    parts: tuple[Reader, ...]

    def __call__(self, segment: Segment) -> Array:
        return reduce(np.multiply, sorted((part(segment) for part in self.parts), key=np.size))


@dataclass(frozen=True, eq=False)
class Summable:
    """A reader with a short cut to its `direct_sum`."""

    read: Reader
    direct: Callable[[], Array]

    def __call__(self, segment: Segment) -> Array:
        return self.read(segment)


def parts_of(readers: Iterable[Reader]) -> Iterator[Reader]:
    """The readers, with each product taken apart."""
    for read in readers:
        inner = read.read if isinstance(read, Summable) else read
        yield from parts_of(inner.parts) if isinstance(inner, Product) else [read]


def direct_sum(layout: Layout, read: Reader) -> Array:
    """All segments added into the direct planes at their mid-points."""
    if isinstance(read, Summable):
        return read.direct()
    return layout.summed(read, layout.direct)(layout.direct.segments[0])


@dataclass(frozen=True, eq=False)
class Events:
    """Some of the prompts, in any order. An address may come again, in this part or another."""

    addresses: NDArray[np.uint32] | NDArray[np.int64]  # into (TOF bins, planes, views, bins), in stored order
    counts: Array | None = None  # None: one each


@dataclass(frozen=True, eq=False)
class Additive:
    """Expected counts that are not trues."""

    read: Reader  # all TOF bins together
    # One stored TOF bin, for its share of `read`: on any scale, in any cells that evenly cover (direct planes,
    # views, bins). None: the source does not say.
    in_tof_bin: Callable[[int], Array] | None = None


@dataclass(frozen=True, eq=False)
class AttenuationMap:
    mu_per_mm: Array  # centred (planes, y, x) on scanner axes, with the layout's direct planes
    pixel_mm: float


@dataclass(frozen=True, eq=False)
class ProjectionData:
    layout: Layout
    info: ScanInfo
    statistics: Statistics
    prompts: Reader  # all TOF bins together
    events: Callable[[], Iterator[Events]] | None = None  # the same prompts with their TOF bins, if they are counts
    scanner: Scanner | None = None
    factors: Mapping[str, Reader] = field(default_factory=dict)  # efficiencies; 0 marks a dead bin
    additive: Mapping[str, Additive] = field(default_factory=dict)
    mu_map: AttenuationMap | None = None
    totals: Callable[[], Totals] | None = None
    count_size: float = 1.0  # what one count adds to `prompts`: their variance over their mean

    @property
    def geometry(self) -> SinogramGeometry:
        return self.layout.geometry

    @property
    def needs_volume(self) -> bool:
        """Whether these are counts of which a 2D stack would lose something."""
        return bool(self.events and (self.layout.is_3d or self.layout.tof))

    @property
    def kind(self) -> str:
        """As a reconstruction of all these data is called."""
        return ("3D" if self.layout.is_3d else "2D") + " TOF" * bool(self.layout.tof)

    @property
    def detection(self) -> tuple[Reader, ...]:
        """The parts of all factors but an attenuation that `mu_map` gives better."""
        mapped = {Correction.ATTENUATION} if self.mu_map else set()
        return tuple(parts_of(read for kind, read in self.factors.items() if kind not in mapped))

    def scaled(self, factor: float, name: str) -> ProjectionData:
        """With a constant factor called `name`, which makes the image `factor` times as large."""
        parts: tuple[Reader, ...] = (*([self.factors[name]] if name in self.factors else []), Uniform.of(1 / factor))
        return replace(self, factors={**self.factors, name: Product(parts) if parts[1:] else parts[0]})

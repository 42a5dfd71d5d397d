"""One frame of one bed, with its segments, its TOF bins and its named corrections. Nothing is read until asked for.

In every bin, `mean = product of factors * line integral + sum of additive terms`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from petgan.core.geometry import Array
from petgan.core.scanners import Scanner
from petgan.core.segments import Layout, Reader
from petgan.core.sinogram import Correction, ScanInfo, Statistics


@dataclass(frozen=True, eq=False)
class Events:
    """Some of the prompts, in any order. An address may come again, in this part or another."""

    addresses: NDArray[np.uint32] | NDArray[np.int64]  # into (TOF bins, planes, views, bins), in stored order
    counts: Array | None = None  # None: one each


@dataclass(frozen=True, eq=False)
class Additive:
    """Expected counts that are not trues."""

    read: Reader  # all TOF bins together
    # The counts of one stored TOF bin, in direct planes, for its share of `read`. None: the source does not say.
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
    factors: Mapping[Correction, Reader] = field(default_factory=dict)  # efficiencies; 0 marks a dead bin
    additive: Mapping[Correction, Additive] = field(default_factory=dict)
    mu_map: AttenuationMap | None = None

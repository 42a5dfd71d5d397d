"""The frames that share a pose, as one frame with all its segments and TOF bins."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import numpy as np

from petgan.core.data import SCALE, Additive, Product, ProjectionData, Uniform
from petgan.core.geometry import Array
from petgan.core.segments import Layout, Reader, Segment
from petgan.core.sinogram import Correction


class _Total:
    def __init__(self) -> None:
        self._values: dict[Segment, Array] = {}

    def add(self, layout: Layout, read: Reader, weight: float) -> None:
        for segment in layout.segments:
            values = read(segment) if weight == 1 else read(segment) * np.float32(weight)
            self._values[segment] = self._values[segment] + values if segment in self._values else values

    def __call__(self, segment: Segment) -> Array:
        return self._values[segment]


def merged(frames: Iterable[ProjectionData]) -> ProjectionData:
    """Its image is the frames' mean over time. Counts for a 3D reconstruction stay whole, so decay weights that mean.

    One frame is held at a time.
    """
    prompts, additive, sources = _Total(), defaultdict[str, _Total](_Total), []
    exposures = defaultdict[tuple[Reader, ...], float](float)  # frames mostly differ by constant factors alone
    first, unit = None, 1.0
    for frame in frames:
        constants = [read for read in frame.detection if isinstance(read, Uniform) and read.values.size == 1]
        constant = math.prod(read.values.item() for read in constants)
        weight = 1.0 if frame.needs_volume else (frame.info.duration_s or 1.0) / constant
        if first is None:
            first, unit = frame, weight
        exposures[tuple(read for read in frame.detection if read not in constants)] += constant * weight / unit
        prompts.add(frame.layout, frame.prompts, weight / unit)
        for name, term in frame.additive.items():
            additive[name].add(frame.layout, term.read, weight / unit)
        sources += [frame.events] if frame.events and frame.needs_volume else []
    assert first
    (varying, exposure), *others = exposures.items()
    if others:
        varying, exposure = (summed := _Total(),), 1.0
        for readers, share in exposures.items():
            summed.add(first.layout, Product((*readers, Uniform.of(1))), share)
    factors: dict[str, Reader] = {Correction.NORMALISATION: Product(varying)} if varying else {}
    if first.mu_map:
        factors[Correction.ATTENUATION] = first.factors[Correction.ATTENUATION]
    timing = {name: term.in_tof_bin for name, term in first.additive.items()}
    return replace(
        first,
        prompts=prompts,
        events=(lambda: chain.from_iterable(events() for events in sources)) if sources else None,
        factors=factors | {SCALE: Uniform.of(exposure)},
        additive={name: Additive(total, timing.get(name)) for name, total in additive.items()},
        totals=None,
    )

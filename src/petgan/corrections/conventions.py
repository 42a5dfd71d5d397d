"""The signs of the TOF bins and the segments, and the time offset, checked against the scan itself.

A wrong one gives a plausible, wrong image. An image from the sums over TOF bins and segments depends on none of them.
Its first moment along each line predicts where the line's events lie on average, and how their number changes as the
line tilts. The data follow each prediction with a slope of about +1, or of -1 if the sign is wrong.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from petgan.core.data import Events, Product, ProjectionData, Summable, Uniform, parts_of
from petgan.core.dead_bins import reciprocal
from petgan.core.geometry import Array
from petgan.core.segments import MM_PER_PS, Reader, Segment
from petgan.core.sinogram import Correction, noted
from petgan.corrections.coarse import Coarse
from petgan.operators.blur import smooth

_SMOOTHING_MM = 14.0  # noise in a prediction would flatten its slope
_SAMPLE = 3_000_000  # events; more would add nothing
_DECISIVE, _LEAST_SLOPE = 5.0, 0.25  # in standard errors, and as a share of the prediction
_LEAST_OFFSET_MM = 2.0  # a smaller error in the time offset is harmless, and within what this check can tell


@dataclass(frozen=True)
class Slope:
    value: float
    error: float

    @property
    def sign(self) -> int:
        """0 if the data do not tell."""
        return int(np.sign(self.value)) if abs(self.value) > max(_DECISIVE * self.error, _LEAST_SLOPE) else 0

    def __str__(self) -> str:
        return f"{self.value:+.2f} +/- {self.error:.2f} of the prediction"


def _regression(found: Tensor, predictors: Sequence[Tensor], variance: Tensor) -> list[Slope]:
    """Weighted least squares. The errors come from the residuals, so they hold for data on any scale."""
    weight = (variance.double().ravel() + 0.01 * float(variance.mean()) + 1e-30).rsqrt()
    design = torch.stack([predictor.ravel() * weight for predictor in predictors], 1)
    target = found.ravel() * weight
    inverse = torch.linalg.pinv(design.T @ design)
    values = inverse @ design.T @ target
    scores = design * (target - design @ values)[:, None]
    errors = (inverse @ scores.T @ scores @ inverse).diagonal().sqrt()
    return [Slope(value, error) for value, error in zip(values.tolist(), errors.tolist(), strict=True)]


def _event_sums(coarse: Coarse, events: Iterable[Events], stride: int, weights: list[np.ndarray]) -> list[Tensor]:
    """In each cell, the sum over a sample of the events of each weight, which is (TOF bins, stored planes)."""
    layout, shape = coarse.data.layout, coarse.geometry.shape
    middle = np.concatenate([np.arange(layout.geometry.planes)[layout.positions(s)] for s in layout.segments])
    plane, view, radial = (matrix.argmax(0).numpy() for matrix in coarse.pooling)
    first, inside = plane[middle] * shape[1] * shape[2], coarse.pooling[2].sum(0).numpy() > 0.5
    in_plane = np.where(inside, view[:, None] * shape[2] + radial, math.prod(shape)).ravel()
    sums = np.zeros((len(weights), math.prod(shape)))
    for part in events:
        row, line = np.divmod(part.addresses[::stride].astype(np.intp), len(in_plane))
        cells = first.take(row, mode="wrap") + in_plane.take(line)
        for total, weight in zip(sums, weights, strict=True):
            values = weight.ravel().take(row, mode="wrap") * (1 if part.counts is None else part.counts[::stride])
            total += np.bincount(cells, values, len(total))[: len(total)]
    return list(torch.from_numpy(sums).float().view(-1, *shape))


def _first_moment(coarse: Coarse, volume: Tensor) -> Tensor:
    """The integral along each line of the volume times the distance from the line's mid-point."""
    axis_mm = torch.from_numpy(coarse.grid.axis_mm).float()
    angles_rad = torch.from_numpy(coarse.geometry.angles_rad).float()[:, None]
    by_x, by_y = coarse.project(volume * axis_mm), coarse.project(volume * axis_mm[:, None])
    return by_x * angles_rad.sin() - by_y * angles_rad.cos()


def _axial_gradient(coarse: Coarse, lines: Tensor) -> Tensor:
    return torch.gradient(lines, spacing=coarse.geometry.plane_mm, dim=0)[0]


@dataclass(frozen=True)
class Conventions:
    """What one frame shows of its scan. Call it on each frame, before any term is made from the others."""

    tof_centres_mm: tuple[float, ...] | None = None  # where they differ from the stated ones
    swapped: bool = False  # each segment holds its opposite's prompts
    files_swapped: bool = False  # and so do the correction files
    notes: tuple[str, ...] = ()

    def __call__(self, data: ProjectionData) -> ProjectionData:
        layout = data.layout
        if layout.tof and self.tof_centres_mm:
            data = replace(data, layout=replace(layout, tof=replace(layout.tof, centres_mm=self.tof_centres_mm)))
        if self.swapped:
            segments = tuple(segment.opposite for segment in layout.segments)
            data = replace(data, layout=replace(data.layout, segments=segments), prompts=_opposite(data.prompts))
        if self.swapped and self.files_swapped:
            mapped = {Correction.ATTENUATION} if data.mu_map else set()
            factors = {kind: read if kind in mapped else _opposite(read) for kind, read in data.factors.items()}
            additive = {kind: replace(term, read=_opposite(term.read)) for kind, term in data.additive.items()}
            data = replace(data, factors=factors, additive=additive)
        return noted(data, *self.notes)


@dataclass(frozen=True)
class _Opposite:
    read: Reader

    def __call__(self, segment: Segment) -> Array:
        return self.read(segment.opposite)


def _opposite(read: Reader) -> Reader:
    if isinstance(read, Summable):
        return Summable(_Opposite(read), read.direct)
    return Product(tuple(part if isinstance(part, Uniform) else _Opposite(part) for part in parts_of([read])))


def _files_follow_prompts(data: ProjectionData) -> bool:
    """Whether the crystals' pattern in the factors is that of the same segment's prompts, or of its opposite's."""
    if not (norm := data.factors.get(Correction.NORMALISATION)):
        return True
    agreement = 0.0
    for segment in [segment for segment in data.layout.segments if segment.ring_difference > 0][:2]:
        one, other = norm(segment), norm(segment.opposite)
        lean = (one - other) * reciprocal(one + other)
        agreement += float(((data.prompts(segment) - data.prompts(segment.opposite)) * lean).sum(dtype=np.float64))
    return agreement >= 0


def _timing(data: ProjectionData, slope: Slope, offset: Slope) -> Conventions:
    """`offset` is that of the middle TOF bin, in the stated direction."""
    assert data.layout.tof
    stated_mm, sign = np.array(data.layout.tof.centres_mm), slope.sign or 1
    notes = [_outcome("The TOF sign", slope, "the TOF bins are reversed")]
    found_mm, middle_mm = sign * offset.value, sign * float(stated_mm.mean())
    attenuated = Correction.ATTENUATION in data.info.corrections  # else the image's centre of mass is less sure
    wrong = abs(found_mm - middle_mm) > max(_DECISIVE * offset.error, _LEAST_OFFSET_MM * (1 if attenuated else 2))
    shown = f"{found_mm / MM_PER_PS:+.0f} +/- {offset.error / MM_PER_PS:.0f} ps"
    use = "replaces" if wrong else "does not contradict"
    notes.append(f"The data's time offset of {shown} {use} the stated {middle_mm / MM_PER_PS + 0.0:+.0f} ps.")
    centres_mm = sign * (stated_mm - stated_mm.mean()) + (found_mm if wrong else middle_mm)
    return Conventions(tuple(centres_mm.tolist()) if wrong or sign < 0 else None, notes=tuple(notes))


def _outcome(subject: str, slope: Slope, mended: str) -> str:
    verdicts = {1: "agrees with the data", 0: "does not show in these data", -1: f"contradicts the data, so {mended}"}
    return f"{subject} {verdicts[slope.sign]} ({slope})."


@torch.inference_mode()
def check_conventions(coarse: Coarse) -> Conventions:
    data, layout, tof = coarse.data, coarse.data.layout, coarse.data.layout.tof
    tilted = layout.is_3d and coarse.geometry.planes > 2 and all(s.opposite in layout.segments for s in layout.segments)
    if not data.events or not (tof or tilted) or coarse.prompts.sum() <= coarse.additive.sum():
        return Conventions()
    slopes = np.array([layout.slope(segment) for segment in layout.segments])
    slope = np.repeat(slopes, [segment.planes for segment in layout.segments])
    along_mm = np.subtract(tof.centres_mm, np.mean(tof.centres_mm))[:, None] + 0 * slope if tof else 0 * slope
    events = min(float(coarse.prompts.sum()), along_mm.size * layout.geometry.views * layout.geometry.bins)
    count, along, tilt = _event_sums(coarse, data.events(), int(events / _SAMPLE) | 1, [0 * slope + 1, along_mm, slope])
    sampled = float(count.sum() / coarse.prompts.sum())
    image = smooth(coarse.first_image, _SMOOTHING_MM, coarse.voxel_mm)
    efficiency, integral, moment = sampled * coarse.efficiency, coarse.project(image), _first_moment(coarse, image)
    trues = efficiency * integral
    mean, found = trues + sampled * coarse.additive, Conventions()
    if tof:
        lines = along, efficiency * moment, -trues, mean
        sign, _ = _regression(lines[0], lines[1:3], lines[3])
        # The image's noise flattens that slope, and the offset would make up for it. Whole views have next to none.
        views = [cells.sum((0, 2)) for cells in lines]
        found = _timing(data, sign, _regression(views[0], views[1:3], views[3])[1])
    if tilted:
        # A tilted line meets the activity, and the body, at heights that fall along it.
        change = integral * _axial_gradient(coarse, _first_moment(coarse, coarse.mu_per_mm))
        change -= _axial_gradient(coarse, moment)
        weights, total = torch.from_numpy(slopes).float(), coarse.factors.sum(0).clamp_min(1e-30)
        lean, spread = (torch.tensordot(power, coarse.factors, 1) / total for power in (weights, weights**2))
        (segments,) = _regression(tilt - lean * trues, [efficiency * spread * change], mean * spread)
        notes, swapped = (*found.notes, _outcome("The segments' sign", segments, "they are swapped")), segments.sign < 0
        found = replace(found, swapped=swapped, files_swapped=swapped and _files_follow_prompts(data), notes=notes)
    return found

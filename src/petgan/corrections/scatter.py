"""Scatter from the attenuation map: single-scatter simulation, fitted to the tails, in turn with a coarse image."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, adaptive_avg_pool3d, max_pool3d

from petgan.core.data import BACKGROUND, Additive, Product, ProjectionData, Summable, direct_sum
from petgan.core.geometry import Array, Coordinates, centres_mm
from petgan.core.segments import ones
from petgan.core.sinogram import Correction, ScatterFit, noted
from petgan.core.tissues import WATER_PER_MM
from petgan.corrections.coarse import Coarse
from petgan.corrections.single_scatter import Ring, Scatter, SingleScatter

_ROUNDS = 4
_FIRST_ROUND_SHARE = 0.7  # the first image still holds the scatter
_RING_STEP_MM = 36.0
_BEYOND_MM = 48.0  # the body and its activity are taken to go on so far past the end planes
_USUAL_WINDOW_KEV, _USUAL_RESOLUTION = (435.0, 650.0), 0.12
_BODY_PER_MM = 0.3 * WATER_PER_MM  # a cell with less is air, a bed's shell or a head rest
_TAIL_SECTORS = 7  # of views, in the fit
# The fit may widen the profiles (higher orders, oblique lines, a lower energy threshold) and add a floor (the gantry,
# activity far outside the field).
_FLOOR_FWHM_MM = 400.0
# The prior's deviations for the scale, the widening and the floor: of their mean, and of their step between rings.
_DOUBTS = ((0.4, 0.05), (0.1, 0.01), (0.05, 0.01))
_MODEL_ERROR, _PASSES = 0.03, 6
_OUTLIER = 3.0  # deviations; such tail cells hold trues from something that the map lacks
_OUTLINE = 0.1  # of the typical activity: where the body is taken to be, with no map
_FLOOR_PERCENTILE = 15
_NO_SCATTER, _WELL_FITTED = 0.2, 0.1  # a scale below the first is none; an error above the second, a guess


@dataclass(frozen=True, eq=False)
class _Fit:
    weights: Tensor  # (shapes, rings)
    scale: float  # of the simulation; the formula has no free constant, so it should be near 1
    error: float


def _shapes(single: Scatter) -> list[Scatter]:
    """The simulation, its change if the profiles were wider at the same peak, and a floor."""
    total = single.values.sum(0).clamp_min(1e-30)
    widening = single.values * (total.amax(-1, keepdim=True) / total).log()
    return [single, replace(single, values=widening), single.spread(_FLOOR_FWHM_MM)]


def _between(heights_mm: tuple[float, ...], z_mm: Coordinates) -> Tensor:
    """Linear interpolation from the simulated rings: (planes, rings)."""
    return torch.tensor(np.array([np.interp(z_mm, heights_mm, unit) for unit in np.eye(len(heights_mm))]).T).float()


def _extended(volume: Tensor, plane_mm: float) -> Tensor:
    more = round(_BEYOND_MM / plane_mm)
    return volume[torch.arange(-more, len(volume) + more).clamp(0, len(volume) - 1)]


def _ring(data: ProjectionData) -> Ring:
    geometry, scanner = data.layout.geometry, data.scanner
    reach_mm = (geometry.planes - 1) * geometry.plane_mm / 2
    return Ring(
        max(data.layout.radius_mm or 0, 1.1 * geometry.field_radius_mm),
        geometry.field_radius_mm,
        tuple(np.linspace(-reach_mm, reach_mm, math.ceil(2 * reach_mm / _RING_STEP_MM) + 1).tolist()),
        data.info.energy_window_kev or _USUAL_WINDOW_KEV,
        scanner.energy_resolution if scanner else _USUAL_RESOLUTION,
    )


def simulator_for(coarse: Coarse, mu_per_mm: Tensor | None = None) -> SingleScatter:
    """It depends on the attenuation alone, so the frames of a scan can share it."""
    mu_per_mm = _extended(coarse.mu_per_mm if mu_per_mm is None else mu_per_mm, coarse.geometry.plane_mm)
    return SingleScatter(mu_per_mm, coarse.voxel_mm, _ring(coarse.data))


def _tails(coarse: Coarse) -> Tensor:
    """The cells whose lines miss the body, at every height that their oblique lines reach."""
    layout, body = coarse.data.layout, (coarse.mu_per_mm > _BODY_PER_MM).float()
    rise_mm = max(abs(layout.slope(segment)) for segment in layout.segments) * coarse.geometry.field_radius_mm / 2
    planes = math.ceil(rise_mm / coarse.geometry.plane_mm) + 1
    met = max_pool3d(coarse.project(body)[None], (2 * planes + 1, 1, 3), 1, (planes, 0, 1))[0]
    return met <= 0


def _fit(coarse: Coarse, shapes: Tensor, between: Tensor, tails: Tensor, usual: float) -> _Fit:
    """Weighted least squares with a prior, which holds the scale at `usual` where the tails are thin or noisy."""

    def sectors(cells: Tensor) -> Tensor:
        size = min(_TAIL_SECTORS, tails.shape[1]), tails.shape[2]
        return adaptive_avg_pool2d(cells * tails, size).double() * (tails.shape[1] / size[0])

    rings = between.shape[1]
    found, parts = sectors(coarse.prompts - coarse.additive), torch.stack([sectors(shape) for shape in shapes])
    used = parts[2] > 0
    design = (parts[..., None] * between[:, None, None]).movedim(0, -2)[used].flatten(1)
    found, known, noise = found[used], sectors(coarse.additive)[used], sectors(coarse.ripple.square())[used]

    prior = torch.zeros(3, rings, dtype=torch.float64)
    prior[0] = usual
    steps, mean = torch.eye(rings).diff(dim=0).double(), torch.full((rings, rings), 1 / rings**2).double()
    blocks = [mean / doubt**2 + steps.T @ steps / step**2 for doubt, step in _DOUBTS]
    weights, trust, covariance = prior.ravel(), torch.ones_like(found), torch.block_diag(*blocks).inverse()
    for _ in range(_PASSES * bool(len(found))):
        scale = weights[:rings].mean().clamp_min(0.01)  # a change of shape is a share of the scatter that there is
        precision = torch.block_diag(blocks[0], *(block / scale**2 for block in blocks[1:]))
        expected = (design @ weights).clamp_min(0)
        counts = (expected + known).add_(0.02 * parts[0][used].mean())
        variance = counts * (noise.sum() / counts.sum()) + (_MODEL_ERROR * expected) ** 2 + 1e-6 * counts.mean() ** 2
        weighted = design.T * (trust / variance)
        covariance = (weighted @ design + precision).inverse()
        weights = covariance @ (weighted @ found + precision @ prior.ravel())
        excess = (found - design @ weights) / (variance + variance.mean()).sqrt()
        trust = 1 / (1 + (excess.clamp_min(0) / _OUTLIER) ** 4)
    share = (shapes.sum((2, 3)).double() @ between.double()).ravel() / shapes[0].sum().clamp_min(1e-30)
    return _Fit(weights.view(3, rings).float(), float(share @ weights), float(share @ covariance @ share) ** 0.5)


def _combined(single: Scatter, fit: _Fit) -> Scatter:
    shapes = torch.stack([shape.values for shape in _shapes(single)])
    return replace(single, values=(shapes * fit.weights[:, None, :, None, None]).sum(0))


def _timing(data: ProjectionData, coarse: Coarse, scatter: Scatter) -> Array:
    """The TOF bins of `scatter`, on cells that evenly cover the direct sinograms."""
    geometry, cells = data.layout.geometry, coarse.geometry
    s_mm = np.interp(
        (np.arange(cells.bins) + 0.5) * geometry.bins / cells.bins, np.arange(geometry.bins + 1), geometry.edges_mm
    )
    between = _between(scatter.ring.heights_mm, centres_mm(cells.planes, cells.plane_mm))
    return torch.einsum("zh,khvb->kzvb", between, scatter.on_lines(cells.angles_rad, s_mm)).numpy()


def _profile(coarse: Coarse, counts: Tensor, tails: Tensor, fit: _Fit) -> ScatterFit:
    """The fit as users see it: in the view with the most counts in its tails, summed over the planes."""
    net = coarse.prompts - coarse.additive
    view = int((counts * tails).sum((0, 2)).argmax())
    detector = coarse.factors[:, :, view].sum((0, 1))
    even = (detector.mean() / detector).nan_to_num(0, 0)  # takes out the pattern of the gaps
    lines = (net[:, view].sum(0) * even, counts[:, view].sum(0) * even, tails[:, view].all(0))
    measured, scatter, fitted = (tuple(line.tolist()) for line in lines)
    fraction = min(float(counts.sum() / net.sum()), 1)
    return ScatterFit(fraction, fit.scale, fit.error, tuple(coarse.geometry.s_mm.tolist()), measured, scatter, fitted)


@torch.inference_mode()
def with_scatter(
    data: ProjectionData, coarse: Coarse | None = None, simulator: Callable[[Coarse], SingleScatter] = simulator_for
) -> ProjectionData:
    """The data with a scatter term, from their attenuation map. `coarse` may have other TOF and segment signs."""
    coarse = coarse or Coarse(data)
    cells, ring, detector = coarse.geometry, _ring(data), coarse.factors.sum(0)
    data = replace(data, info=replace(data.info, corrections=data.info.corrections | {Correction.SCATTER}))
    if not coarse.mu_per_mm.any() or coarse.prompts.sum() <= coarse.additive.sum():
        return data
    between, tails = _between(ring.heights_mm, centres_mm(cells.planes, cells.plane_mm)), _tails(coarse)

    def in_counts(scatter: Scatter) -> Tensor:
        return torch.tensordot(between, scatter.on_lines(cells.angles_rad, cells.s_mm)[0], 1) * detector

    simulate, image = simulator(coarse), coarse.first_image
    for number in range(1, _ROUNDS + 1):
        timed = simulate(_extended(image, cells.plane_mm), data.layout.tof if number == _ROUNDS else None)
        single = replace(timed, values=timed.values.sum(0, keepdim=True))
        shapes = torch.stack([in_counts(shape) for shape in _shapes(single)])
        fit = _fit(coarse, shapes, between, tails, 1.0 if number > 1 else _FIRST_ROUND_SHARE)
        if fit.scale + 2 * fit.error < _NO_SCATTER:
            return noted(data, "The tails of the sinogram hold no scatter, so none is subtracted.")
        counts = in_counts(_combined(single, fit))
        image = coarse.image(counts) if number < _ROUNDS else image

    layout, geometry = data.layout, data.layout.geometry
    between = _between(ring.heights_mm, centres_mm(geometry.planes, geometry.plane_mm))
    direct = torch.tensordot(between, _combined(single, fit).on_lines(geometry.angles_rad, geometry.s_mm)[0], 1).numpy()
    by_segment = Product((lambda segment: direct[layout.positions(segment)], *data.detection))
    efficiency = Product(data.detection or (ones,))
    read = Summable(by_segment, lambda: direct * direct_sum(layout, efficiency))
    term = Additive(read, _timing(data, coarse, _combined(timed, fit)).__getitem__)
    info = replace(data.info, scatter=_profile(coarse, counts, tails, fit))
    how = "fitted to the tails" if fit.error < _WELL_FITTED else "mostly on its own scale, as the tails hold too little"
    return noted(
        replace(data, info=info, additive={**data.additive, Correction.SCATTER: term}), f"Scatter is simulated, {how}."
    )


@torch.inference_mode()
def with_timed_scatter(data: ProjectionData) -> ProjectionData:
    """Scatter that was given without TOF bins gets those of a simulation. Spread evenly, it would bias the image."""
    kind = Correction.SCATTER if Correction.SCATTER in data.additive else BACKGROUND
    if not (data.layout.tof and data.events) or not (term := data.additive.get(kind)) or term.in_tof_bin:
        return data
    coarse = Coarse(data)
    image = coarse.first_image
    if not image.any():
        return data
    typical = image.square().sum() / image.sum()
    mu_per_mm = coarse.mu_per_mm if coarse.mu_per_mm.any() else (image > _OUTLINE * typical) * WATER_PER_MM
    timed = simulator_for(coarse, mu_per_mm)(_extended(image, coarse.geometry.plane_mm), data.layout.tof)
    shares = _timing(data, coarse, timed) + np.float32(1e-30)
    shares /= shares.sum(0)
    if kind == BACKGROUND:  # its randoms are the floor of each plane, and even over the TOF bins
        cells = adaptive_avg_pool3d(torch.tensor(direct_sum(data.layout, term.read))[None], shares.shape[1:])[0].numpy()
        floor = np.percentile(cells, _FLOOR_PERCENTILE, axis=(1, 2), keepdims=True)
        shares = shares * np.maximum(cells - floor, 0) + np.minimum(cells, floor) / len(shares)
    return replace(data, additive={**data.additive, kind: replace(term, in_tof_bin=shares.__getitem__)})

"""Fully 3D counts for training, mostly with time of flight, from a scanner that is short enough to simulate quickly."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from petgan.core.data import Additive, Events, ProjectionData
from petgan.core.geometry import Array, Grid, SinogramGeometry
from petgan.core.segments import Layout, Reader, TimeOfFlight, siemens_segments
from petgan.core.sinogram import Correction, ScanInfo, Statistics
from petgan.operators.base import unboxed
from petgan.operators.blur import separable, smoothing_matrices
from petgan.operators.cylindrical import CylindricalSystem
from petgan.operators.support import SIDES, Lattice, Support
from petgan.recon.gan import SUBSETS
from petgan.recon.volume import system_for
from petgan.simulation.acquisition import Protocol
from petgan.training.phantoms import log_uniform

_MOST_TRUES = 1e7  # in a plane; it also stands for no noise
_MM_PER_PS = 0.15
_SCATTER_SIGMA_MM = 70.0  # across the lines and along them


def scan_volume(
    activity: Array, mu_per_mm: Array, grid: Grid, protocol: Protocol, rng: Generator
) -> tuple[ProjectionData, Lattice]:
    """Scan volumes on the grid, of which `activity` is already blurred. The data come with their exact corrections."""
    geometry = protocol.geometry
    lattice = Lattice(
        grid, _support((mu_per_mm > 0) | (activity > 1e-3 * activity.max()), grid), replace(geometry, planes=1)
    )
    layout = _random_layout(geometry, lattice.support.half_width_mm, rng)
    system = system_for(layout, lattice, SUBSETS, "cpu")
    emission, paths = (_project(system, lattice, volume) for volume in (activity, mu_per_mm))

    pairs = np.concatenate([layout.ring_pairs(segment) for segment in layout.segments])
    # The sensitivity peaks in the middle plane. Mostly that is evened out, as within a longer scanner.
    pairs /= np.bincount(system.planes.middle, pairs)[system.planes.middle] ** rng.choice((1, 1, rng.random()))
    efficiency = random_efficiency(geometry, rng)[..., system.bins][system.planes.middle] * pairs[:, None, None]
    factors = torch.from_numpy(efficiency) * paths.sum(0).neg_().exp_()
    trues = min((protocol.trues or math.inf) / 2, _MOST_TRUES * geometry.planes)  # timing makes up for fewer counts
    factors *= trues / float((emission.sum(0) * factors).sum())
    mean = emission.mul_(factors)

    scatter = separable(smoothing_matrices(factors.shape, (0, 0, _SCATTER_SIGMA_MM / geometry.bin_mm)), mean.sum(0))
    randoms = torch.from_numpy(efficiency / efficiency.sum() * np.float32(trues * protocol.randoms_fraction / 2))
    scatter *= (factors > 0) * rng.uniform(0.15, 0.7)
    centres_mm = np.array(layout.tof.centres_mm if layout.tof else [0.0])
    shares = np.exp(-0.5 * (centres_mm / _SCATTER_SIGMA_MM) ** 2).astype(np.float32)
    timed = torch.from_numpy(shares / shares.sum())[system.tof_bins, None, None, None]
    counts = rng.poisson(mean.addcmul_(timed, scatter).add_(randoms / len(shares)).clamp_min_(0).numpy())

    def reader(lines: Tensor) -> Reader:
        whole = np.pad(lines.numpy(), ((0, 0), (0, 0), (system.bins.start, geometry.bins - system.bins.stop)))
        return lambda segment: whole[layout.stored(segment)]

    filled = np.flatnonzero(counts)
    tof_bin, line, bin_ = np.unravel_index(filled, (len(counts), layout.planes * geometry.views, counts.shape[-1]))
    addresses = (system.tof_bins[tof_bin] * layout.planes * geometry.views + line) * geometry.bins + bin_
    events = Events(addresses + system.bins.start, counts.take(filled).astype(np.float32))
    additive: dict[str, Additive] = {
        Correction.RANDOMS: Additive(reader(randoms)),
        Correction.SCATTER: Additive(reader(scatter), lambda number: shares[number].reshape(1, 1, 1)),
    }
    prompts = reader(torch.from_numpy(counts.sum(0, dtype=np.float32)))
    data = ProjectionData(layout, ScanInfo(), Statistics.POISSON, prompts, lambda: iter([events]))
    return replace(data, factors={Correction.NORMALISATION: reader(factors)}, additive=additive), lattice


def _support(occupied: np.ndarray, grid: Grid) -> Support:
    angles = np.arange(SIDES) * 2 * np.pi / SIDES
    y_mm, x_mm = (np.array(np.nonzero(occupied.any(0)))[..., None] - (grid.matrix - 1) / 2) * grid.pixel_mm
    return Support(tuple((x_mm * np.cos(angles) + y_mm * np.sin(angles)).max(0).tolist()))


def _random_layout(geometry: SinogramGeometry, half_width_mm: float, rng: Generator) -> Layout:
    """Three segments. A small ring makes them about as steep as a long scanner's are."""
    rings, span, fwhm_ps = (geometry.planes + 1) // 2, int(rng.choice((7, 9, 11))), log_uniform(rng, 200, 650)
    bin_ps = fwhm_ps * rng.uniform(0.45, 0.7)
    reach = math.ceil(half_width_mm / _MM_PER_PS / bin_ps) + 1
    tof = TimeOfFlight.of(range(-reach, reach + 1), bin_ps, fwhm_ps) if rng.random() < 0.85 else None
    segments = siemens_segments(rings, span, min(span + span // 2, rings - 1))
    return Layout(geometry, segments, rings, max(rng.uniform(180, 400), 1.6 * half_width_mm), tof)


def _project(system: CylindricalSystem, lattice: Lattice, volume: Array) -> Tensor:
    """(TOF bins, stored planes, views, bins), on the system's TOF bins and bins."""
    image, layout = unboxed(torch.from_numpy(lattice.in_box(volume)), lattice), system.layout
    lines = torch.empty(
        len(system.tof_bins), layout.planes, layout.geometry.views, system.bins.stop - system.bins.start
    )
    for projector in system.subsets:
        lines[:, :, projector.views] = projector.forward(image)
    return lines


def random_efficiency(geometry: SinogramGeometry, rng: Generator) -> Array:
    """Crystal efficiencies with a gap after every block, times an axial profile that alternates and may taper."""
    planes, views, bins = geometry.shape
    crystals = np.exp(rng.normal(0, 0.08 * rng.random(), 2 * views))
    if rng.random() < 0.6:
        crystals[:: rng.choice((9, 14, 21))] = 0
    view, offset = np.arange(views)[:, None], np.arange(bins) - bins // 2
    pairs = (
        crystals[(view + offset // 2) % len(crystals)] * crystals[(view - (offset + 1) // 2 + views) % len(crystals)]
    )
    axial = 1 - 0.17 * (np.arange(planes) % 2) * rng.integers(2)
    axial = axial * np.linspace(math.exp(-2.5 * rng.random() ** 2), 1, planes)
    return np.asarray(axial[:, None, None] * pairs, np.float32)

"""The fully 3D TOF projector and model, against exact line integrals between crystals."""

from dataclasses import replace
from functools import cache

import analytic_3d as exact
import numpy as np
import pytest
import torch

from petgan.core.data import Additive, Events
from petgan.core.geometry import Grid
from petgan.core.sinogram import Correction
from petgan.operators import listed
from petgan.operators.cylindrical import CylindricalSystem, VolumeBlur
from petgan.operators.support import SIDES, Lattice, Support
from petgan.recon.methods import Gan, Osem
from petgan.recon.run import solve
from petgan.recon.volume import VolumeModel, system_for

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
LAYOUT = exact.small_layout()
LATTICE = Lattice(Grid(56, 3.5), Support((80.0,) * SIDES), replace(LAYOUT.geometry, planes=1))
AXIS = LATTICE.grid.axis_mm
TRUTH = exact.volume(np.stack(np.meshgrid(AXIS, AXIS), -1).reshape(-1, 2)).T.reshape(-1, 56, 56)


@cache
def integrals(water_radius_mm=0.0):
    return exact.line_integrals(LAYOUT, water_radius_mm=water_radius_mm)


def error(values, truth=TRUTH):
    return np.linalg.norm((values - truth)[2:-2]) / np.linalg.norm(truth[2:-2])


def osem(data, iterations=4, device="cpu"):
    return solve(VolumeModel(data, LATTICE, 8, device=device), Osem(iterations=iterations, subsets=8))


@pytest.mark.parametrize(("span", "mashing", "tof"), [(3, 2, exact.TOF), (1, 1, None), (7, 4, exact.TOF)])
def test_projections_are_the_line_integrals_between_crystals(span, mashing, tof):
    layout = exact.small_layout(span, mashing, tof)
    system = CylindricalSystem(layout, LATTICE.xy_mm, 3.5, slice(4, 60), 1)
    found = system.subsets[0].forward(torch.from_numpy(exact.volume(LATTICE.xy_mm))).numpy()
    wanted = (integrals() if layout == LAYOUT else exact.line_integrals(layout))[system.tof_bins][..., 4:60]
    assert np.linalg.norm(found - wanted) < 0.02 * np.linalg.norm(wanted)
    assert found.sum() == pytest.approx(wanted.sum(), rel=0.004)


def test_interleaving_and_mashing_are_modelled():
    """Far from the axis, half a view moves a line by a good part of a bin."""
    blobs, layout = ((70, 30, 0, 4, 1),), exact.small_layout(21, 8, None)
    axis = np.arange(-16, 17.0)
    xy_mm = np.stack(np.meshgrid(70 + axis, 30 + axis), -1).reshape(-1, 2)
    wanted, errors = exact.line_integrals(layout, blobs).sum(1), []
    for change in ({}, {"interleaved": False}, {"mashing": 1, "interleaved": False}):
        system = CylindricalSystem(
            replace(layout, geometry=replace(layout.geometry, **change)), xy_mm, 1, slice(0, 64), 1
        )
        found = system.subsets[0].forward(torch.from_numpy(exact.volume(xy_mm, blobs=blobs))).sum(1).numpy()
        errors.append(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))
    assert errors[0] < 0.6 * errors[1] < 0.6 * errors[2]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(4))
def test_operators_are_matched(seed, device):
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    layout = exact.small_layout(int(rng.choice((1, 3, 7))), int(rng.choice((1, 2, 8))), exact.TOF if seed else None)
    system = CylindricalSystem(
        layout, LATTICE.xy_mm, 3.5, slice(int(rng.integers(8)), 61), int(rng.integers(3, 9)), device
    )
    image = torch.rand(len(LATTICE.xy_mm), 27, generator=generator).to(device) ** 8
    for operator in (system.subsets[1], VolumeBlur(LATTICE, 27, 7.0, device)):
        projected = operator.forward(image)
        other = torch.rand(projected.shape, generator=generator).to(device) ** 8
        there, back = (projected.double() * other).sum(), (operator.adjoint(other).double() * image).sum()
        assert float(there / back) == pytest.approx(1, abs=1e-5)


def test_the_blur_has_the_stated_width():
    image = torch.zeros(len(LATTICE.xy_mm), 27)
    image[np.hypot(*LATTICE.xy_mm.T).argmin(), 13] = 1
    blurred = VolumeBlur(LATTICE, 27, 12.0).forward(image).numpy()
    for weights, mm in ((blurred.sum(0), 4.0 * np.arange(27)), *((blurred.sum(1), axis) for axis in LATTICE.xy_mm.T)):
        assert np.cov(mm, aweights=weights, bias=True) ** 0.5 == pytest.approx(12 / 2.3548, rel=0.01)


@pytest.mark.parametrize("weighted", [False, True])
def test_events_are_tallied_in_any_order_and_in_parts(monkeypatch, weighted):
    monkeypatch.setattr(listed, "_BATCH", 5000)
    monkeypatch.setattr(listed, "_MERGE_SHARE", 0.001)
    rng, shape, system = np.random.default_rng(0), integrals().shape, system_for(LAYOUT, LATTICE, 8, "cpu")
    addresses = rng.choice(rng.integers(np.prod(shape), size=20_000), 40_000)
    counts = rng.integers(1, 9, len(addresses)).astype("f4") if weighted else None
    parts = (Events(addresses[n::7], counts[n::7] if weighted else None) for n in range(7))
    whole = np.bincount(addresses, counts, np.prod(shape)).reshape(shape)[system.tof_bins]
    for projector, bands in zip(system.subsets, listed.tally(system, parts), strict=True):
        for band, (places, found) in zip(system.bands, bands, strict=True):
            wanted = whole[:, :, projector.views, band.bins].ravel()
            assert np.array_equal(np.bincount(places, found, len(wanted)), wanted)
            assert len(places) <= np.count_nonzero(wanted) + 0.001 * len(wanted)


@pytest.mark.parametrize("device", DEVICES)
def test_osem_returns_the_activity_through_attenuation_and_randoms(device):
    counts = 7 * integrals(85.0) + 3
    estimate = osem(exact.as_data(LAYOUT, counts, 7, 3, exact.water(85.0)), device=device)
    assert error(estimate.values) < 0.04
    assert estimate.values.sum() == pytest.approx(TRUTH.sum(), rel=0.01)


def test_time_of_flight_speeds_the_convergence():
    timed = osem(exact.as_data(LAYOUT, integrals()), 1)
    untimed = osem(replace(exact.as_data(LAYOUT, integrals()), layout=replace(LAYOUT, tof=None)), 1)
    assert error(timed.values) < 0.6 * error(untimed.values) < 0.2


def test_an_additive_term_keeps_its_own_tof_bins():
    shares = np.exp(-0.5 * (np.array(exact.TOF.centres_mm) / 30) ** 2)
    shares = (shares / shares.sum()).astype("f4")
    data = exact.as_data(LAYOUT, integrals() + 40 * shares[:, None, None, None])
    flat = Additive(lambda segment: np.full((1, 1, 1), 40, "f4"))
    timed = replace(flat, in_tof_bin=lambda n: np.full((3, 4, 5), 9 * shares[n]))
    right, wrong = (error(osem(replace(data, additive={Correction.SCATTER: t})).values) for t in (timed, flat))
    assert right < 0.05
    assert wrong > 0.2


def test_a_large_scan_kept_in_16_bits_gives_the_same_image(monkeypatch):
    plain = osem(noisy(1e6), 1)
    monkeypatch.setattr("petgan.recon.volume._LARGE_SUBSET", 0)
    small = osem(noisy(1e6), 1)
    assert 0 < error(small.values, plain.values) < 1e-3
    assert small.misfit == pytest.approx(plain.misfit, rel=1e-3)


def test_dead_bins_are_left_out():
    live = (np.random.default_rng(0).random((1, *LAYOUT.geometry.shape[1:])) > 0.2).astype("f4")
    data = exact.as_data(LAYOUT, integrals() * live + 50 * (1 - live))
    assert error(osem(replace(data, factors={Correction.NORMALISATION: lambda segment: live})).values) < 0.04


def noisy(trues, randoms_per_true=0.5, seed=0, water_radius_mm=0.0):
    lines = integrals(water_radius_mm)
    per_unit, randoms = trues / lines.sum(dtype="f8"), randoms_per_true * trues / lines.size
    counts = np.random.default_rng(seed).poisson(per_unit * lines + randoms)
    return exact.as_data(LAYOUT, counts, per_unit, randoms, exact.water(water_radius_mm) if water_radius_mm else None)


@pytest.mark.parametrize("trues", [3e3, 3e4, 1e6])
def test_regional_activity_is_right_at_any_count(trues):
    region = TRUTH > 0.25
    means = [
        solve(VolumeModel(noisy(trues, 1.0, seed), LATTICE, 14), Osem()).values[region].mean() for seed in range(2)
    ]
    assert np.mean(means) == pytest.approx(TRUTH[region].mean(), rel=0.06 if trues < 1e4 else 0.03)


def test_the_misfit_is_one_and_shows_a_missing_correction():
    data = noisy(3e6, water_radius_mm=85.0)
    assert osem(data).misfit == pytest.approx(1, abs=0.12)
    assert osem(replace(data, additive={})).misfit > 1.5
    assert osem(replace(data, layout=replace(LAYOUT, tof=replace(exact.TOF, fwhm_mm=90.0)))).misfit > 1.5


def test_the_gan_beats_osem_and_follows_the_scale_of_the_data():
    data, method = noisy(3e5), Gan(psf_fwhm_mm=0)
    (events,) = data.events()
    scaled = replace(data, events=lambda: iter([replace(events, counts=events.counts * 1e-3)]), additive={})
    scaled = replace(scaled, count_size=1e-3)
    plain, small = (solve(VolumeModel(d, LATTICE, 14), method).values for d in (replace(data, additive={}), scaled))
    assert np.abs(1e3 * small - plain).max() < 0.01 * plain.max()
    assert error(solve(VolumeModel(data, LATTICE, 14), method).values) < 0.6 * min(
        error(osem(data, n).values) for n in (1, 2)
    )

from dataclasses import replace

import numpy as np
import pytest
from analytic import disc, stack

from petgan.core.errors import PetganError
from petgan.core.geometry import Grid, SinogramGeometry
from petgan.core.image import PATIENT_POSITIONS, to_patient
from petgan.core.sinogram import ScanInfo, Sinogram
from petgan.recon import gan, methods
from petgan.recon.methods import choose_grid, reconstruct
from petgan.recon.pieces import overlapping
from petgan.recon.settings import Filter, Method, Settings

GEOMETRY = SinogramGeometry(6, 84, 100, 3.0, 3.0, 0.05, 200.0)
GRID = Grid(80, 3.0)
BODY, SPOT = ((6, -4), (90, 75)), ((45, 21), (12, 12), 4.0)
QUIET = disc(80, 3.0, (-20, -15), 40)


def noisy(counts_per_mm, seed=0, geometry=GEOMETRY):
    """Raw counts of the body, attenuated, with randoms."""
    lines = stack(geometry, BODY)
    multiplier = np.exp(0.0096 * lines) / np.float32(counts_per_mm)
    randoms = np.full_like(lines, 0.5 * (lines / multiplier).mean())
    counts = np.random.default_rng(seed).poisson(lines / multiplier + randoms).astype(np.float32)
    return Sinogram(counts, geometry, multiplier=multiplier, background=randoms)


@pytest.mark.parametrize("method", Method)
def test_position_and_level_from_exact_line_integrals(method):
    image = reconstruct(Sinogram(stack(GEOMETRY, BODY, SPOT), GEOMETRY), GRID, Settings(method)).values.mean(0)
    excess = np.clip(image - 2, 0, None)
    centroid = [excess.sum(axis) @ GRID.axis_mm / excess.sum() for axis in (0, 1)]
    assert centroid == pytest.approx(SPOT[0], abs=0.15)
    assert image[QUIET].mean() == pytest.approx(1, abs=0.015)
    assert image[disc(80, 3.0, SPOT[0], 7)].mean() == pytest.approx(5, rel=0.04)


@pytest.mark.parametrize("window", Filter)
def test_every_filter_keeps_the_level_and_lowers_the_noise(window):
    scan = noisy(3)
    ramp, image = (
        reconstruct(scan, GRID, Settings(Method.FBP, filter=w, cutoff=c)).values
        for w, c in ((Filter.RAMP, 1), (window, 0.8))
    )
    assert image[:, QUIET].mean() == pytest.approx(1, abs=0.02)
    assert image[:, QUIET].std() < 0.9 * ramp[:, QUIET].std()


@pytest.mark.parametrize("counts_per_mm", [0.004, 0.05, 1])
@pytest.mark.parametrize("raw", [True, False])
def test_osem_has_no_bias_from_negative_or_sparse_data(counts_per_mm, raw):
    geometry = replace(GEOMETRY, planes=60)
    scan = noisy(counts_per_mm, geometry=geometry)
    result = reconstruct(scan if raw else Sinogram(scan.corrected, geometry), GRID, Settings(Method.OSEM))
    assert result.values.sum() / 60 * 9 == pytest.approx(np.pi * 90 * 75, rel=0.04)
    assert result.misfit == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("subsets", [1, 5, 84, 500])
def test_any_number_of_subsets(subsets):
    settings = Settings(Method.OSEM, subsets=subsets, iterations=max(20 // subsets, 2))
    image = reconstruct(Sinogram(stack(GEOMETRY, BODY), GEOMETRY), GRID, settings).values
    assert image[:, QUIET].mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("method", Method)
def test_scaling_the_data_scales_the_image(method):
    data, settings = noisy(1).corrected, Settings(method, psf_fwhm_mm=4)
    plain, *scaled = (
        reconstruct(Sinogram(data * np.float32(k), GEOMETRY), GRID, settings).values / k for k in (1, 1e-9, 1e9)
    )
    assert np.abs(np.array(scaled) - plain).max() < 5e-3


@pytest.mark.parametrize("method", Method)
def test_degenerate_data_give_finite_images(method):
    zeros = np.zeros(GEOMETRY.shape, np.float32)
    one_count, one_plane = zeros.copy(), zeros.copy()
    one_count[2, 10, 40], one_plane[0] = 1, stack(GEOMETRY, BODY)[0]
    assert not reconstruct(Sinogram(zeros, GEOMETRY), GRID, Settings(method)).values.any()
    for data in (one_count, one_plane, -one_plane, np.random.default_rng(0).standard_normal(zeros.shape, np.float32)):
        result = reconstruct(Sinogram(data, GEOMETRY), GRID, Settings(method, psf_fwhm_mm=4))
        assert np.isfinite(result.values).all()
        assert np.isfinite(result.misfit)


def test_a_grid_smaller_than_the_object_shows_its_middle_unharmed():
    scan = Sinogram(stack(GEOMETRY, BODY, SPOT), GEOMETRY)
    whole, part = (reconstruct(scan, Grid(n, 3.0), Settings(Method.OSEM)).values for n in (80, 30))
    np.testing.assert_allclose(part, whole[:, 25:55, 25:55], atol=1e-4)


def test_the_pixel_grows_for_the_object_but_not_for_noise():
    geometry = SinogramGeometry(2, 60, 360, 2.0, 2.0)
    noise = np.random.default_rng(0).normal(0, 10, geometry.shape).astype(np.float32)
    head, body = (Sinogram(stack(geometry, ((0, 0), (a, 90))) + noise, geometry) for a in (80, 300))
    assert choose_grid([head]) == Grid(256, 2.0)
    assert 300 <= 128 * choose_grid([head, body]).pixel_mm < 320


@pytest.mark.parametrize("method", [Method.OSEM_PSF, Method.GAN])
def test_slabs_leave_no_seams(method, monkeypatch):
    geometry = replace(GEOMETRY, planes=60)
    scan, settings = noisy(10, geometry=geometry), Settings(method, psf_fwhm_mm=4)
    whole = reconstruct(scan, GRID, settings).values
    monkeypatch.setattr(methods, "_SLAB_VOXELS", 1)
    assert np.abs(reconstruct(scan, GRID, settings).values - whole)[:, QUIET].mean((1,)).max() < 0.02


def test_the_gan_keeps_the_activity_of_a_point_source_in_air():
    geometry = SinogramGeometry(15, 140, 100, 2.0, 2.0)
    sigma_mm, offset_mm = 4.4 / 2.355, geometry.s_mm - 31 * np.cos(geometry.angles_rad)[:, None]
    squares = offset_mm**2 + (2.0 * np.arange(-7, 8))[:, None, None] ** 2
    lines = np.float32(np.exp(-squares / (2 * sigma_mm**2)) / (2 * np.pi * sigma_mm**2))
    image = reconstruct(Sinogram(lines, geometry), Grid(64, 2.0), Settings(psf_fwhm_mm=4.4)).values
    assert image.sum() * 8 == pytest.approx(1, abs=0.1)


def test_strips_leave_no_seams(monkeypatch):
    scan, grid, settings = noisy(3), Grid(160, 1.2), Settings(psf_fwhm_mm=4)
    whole = reconstruct(scan, grid, settings).values
    monkeypatch.setattr(gan, "_STRIP_VOXELS", 1)
    assert 0 < np.abs(reconstruct(scan, grid, settings).values - whole).mean((0, 2)).max() < 0.003


def test_pieces_keep_every_index_once_with_its_overlap():
    for length, most, overlap in np.random.default_rng(0).integers((1, 1, 0), (300, 80, 12), (300, 3)).tolist():
        pieces = [(range(length)[covered], kept) for covered, kept in overlapping(length, most, overlap)]
        assert [index for covered, kept in pieces for index in covered[kept]] == list(range(length))
        for covered, kept in pieces:
            assert len(covered) <= max(most, 4 * overlap, 4)
            assert covered.start == 0 or kept.start == overlap
            assert covered.stop == length or len(covered) - kept.stop == overlap


def test_absurdly_small_pixels_are_refused():
    with pytest.raises(PetganError, match="pixel-size"):
        reconstruct(Sinogram(stack(GEOMETRY, BODY), GEOMETRY), Grid(256, 0.02), Settings(Method.FBP))


def test_patient_positions():
    """A point to the right of the axis, below it and toward the bed, as seen from the bed."""
    expected = {"HFS": (2, 4, -3), "HFP": (-2, -4, -3), "FFS": (-2, 4, 3), "FFP": (2, -4, 3)}
    expected |= {"HFDL": (4, -2, -3), "HFDR": (-4, 2, -3), "FFDL": (4, 2, 3), "FFDR": (-4, -2, 3)}
    volume = np.zeros((3, 5, 5), np.float32)
    volume[2, 4, 3] = 1
    for position in PATIENT_POSITIONS:
        image = to_patient(volume, 2.0, 3.0, ScanInfo(patient_position=position))
        z, y, x = np.argwhere(image.values)[0]
        assert tuple(image.affine_lps @ (x, y, z, 1))[:3] == expected[position]

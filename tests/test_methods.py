from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from analytic import blurred, cylinders, disc, stack, with_noise

from petgan.core.errors import PetganError
from petgan.core.geometry import Grid, Pose, SinogramGeometry
from petgan.core.image import PATIENT_POSITIONS, to_patient
from petgan.core.sinogram import ScanInfo, Sinogram, Statistics
from petgan.networks.weights import load_weights
from petgan.operators.base import boxed
from petgan.operators.planar import project
from petgan.recon import gan, run
from petgan.recon.grid import choose_grid, lattice_for
from petgan.recon.methods import Fbp, Filter, Gan, Method, MethodOptions, Osem, OsemPsf, uses
from petgan.recon.pieces import overlapping
from petgan.recon.run import reconstruct
from petgan.recon.stack import StackModel

GEOMETRY = SinogramGeometry(6, 84, 100, 3.0, 3.0, 0.05, 200.0)
GRID = Grid(80, 3.0)
BODY, SPOT = ((6, -4), (90, 75)), ((45, 21), (12, 12), 4.0)
QUIET = disc(80, 3.0, (-20, -15), 40)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return request.param


def made(method, psf_fwhm_mm=0):
    return MethodOptions(psf_fwhm_mm=psf_fwhm_mm).reconstructor(method)


def noisy(counts_per_mm, seed=0, geometry=GEOMETRY):
    """Raw counts of the body, attenuated, with randoms."""
    lines = stack(geometry, BODY)
    multiplier = np.exp(0.0096 * lines) / np.float32(counts_per_mm)
    randoms = np.full_like(lines, 0.5 * (lines / multiplier).mean())
    counts = np.random.default_rng(seed).poisson(lines / multiplier + randoms).astype(np.float32)
    return Sinogram(counts, geometry, multiplier=multiplier, background=randoms, statistics=Statistics.POISSON)


@pytest.mark.parametrize("method", Method)
def test_position_and_level_from_exact_line_integrals(method, device):
    image = reconstruct(Sinogram(stack(GEOMETRY, BODY, SPOT), GEOMETRY), GRID, made(method), device).values.mean(0)
    excess = np.clip(image - 2, 0, None)
    centroid = [excess.sum(axis) @ GRID.axis_mm / excess.sum() for axis in (0, 1)]
    assert centroid == pytest.approx(SPOT[0], abs=0.15)
    assert image[QUIET].mean() == pytest.approx(1, abs=0.015)
    assert image[disc(80, 3.0, SPOT[0], 7)].mean() == pytest.approx(5, rel=0.04)


@pytest.mark.parametrize("window", Filter)
def test_every_filter_keeps_the_level_and_lowers_the_noise(window):
    scan = noisy(3)
    ramp, image = (
        reconstruct(scan, GRID, Fbp(filter=w, cutoff=c)).values for w, c in ((Filter.RAMP, 1), (window, 0.8))
    )
    assert image[:, QUIET].mean() == pytest.approx(1, abs=0.02)
    assert image[:, QUIET].std() < 0.9 * ramp[:, QUIET].std()


@pytest.mark.parametrize("counts_per_mm", [0.004, 0.05, 1])
@pytest.mark.parametrize("raw", [True, False])
def test_osem_has_no_bias_from_negative_or_sparse_data(counts_per_mm, raw):
    geometry = replace(GEOMETRY, planes=60)
    scan = noisy(counts_per_mm, geometry=geometry)
    result = reconstruct(scan if raw else Sinogram(scan.corrected, geometry), GRID, Osem())
    assert result.values.sum() / 60 * 9 == pytest.approx(np.pi * 90 * 75, rel=0.04)
    assert result.values[:, disc(80, 3.0, BODY[0], 60)].mean() == pytest.approx(1, abs=0.07)
    assert result.misfit == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("subsets", [1, 5, 84, 500])
def test_any_number_of_subsets(subsets):
    settings = Osem(subsets=subsets, iterations=max(20 // subsets, 2))
    result = reconstruct(Sinogram(stack(GEOMETRY, BODY), GEOMETRY), GRID, settings)
    assert result.values[:, QUIET].mean() == pytest.approx(1, abs=0.02)
    assert result.method.series_label().endswith(f"i{min(subsets, 84)}s")


@pytest.mark.parametrize("method", Method)
def test_scaling_the_data_scales_the_image(method):
    data, settings = noisy(1).corrected, made(method, psf_fwhm_mm=4)
    plain, *scaled = (
        reconstruct(Sinogram(data * np.float32(k), GEOMETRY), GRID, settings).values / k for k in (1, 1e-9, 1e9)
    )
    assert np.abs(np.array(scaled) - plain).max() < 5e-3


@pytest.mark.parametrize("method", Method)
def test_degenerate_data_give_finite_images(method):
    zeros = np.zeros(GEOMETRY.shape, np.float32)
    one_count, one_plane = zeros.copy(), zeros.copy()
    one_count[2, 10, 40], one_plane[0] = 1, stack(GEOMETRY, BODY)[0]
    assert not reconstruct(Sinogram(zeros, GEOMETRY), GRID, made(method)).values.any()
    for data in (one_count, one_plane, -one_plane, np.random.default_rng(0).standard_normal(zeros.shape, np.float32)):
        result = reconstruct(Sinogram(data, GEOMETRY), GRID, made(method, psf_fwhm_mm=4))
        assert np.isfinite(result.values).all()
        assert np.isfinite(result.misfit)


def test_a_grid_smaller_than_the_object_shows_its_middle_unharmed():
    scan = Sinogram(stack(GEOMETRY, BODY, SPOT), GEOMETRY)
    whole, part = (reconstruct(scan, Grid(n, 3.0), Osem()) for n in (80, 30))
    np.testing.assert_allclose(part.values, whole.values[:, 25:55, 25:55], atol=1e-4)
    assert not whole.notes
    assert f"crops {1 - part.values.sum() / whole.values.sum():.0%}" in part.notes[0]


@pytest.mark.parametrize("method", [Method.OSEM, Method.GAN])
def test_activity_beyond_the_field_does_not_pile_up_at_its_rim(method):
    geometry = SinogramGeometry(4, 56, 64, 3.0, 3.0)
    lines = with_noise(cylinders(geometry, ((0, 0), 70, 1.0), ((-75, 60), 25, 1.0)), 1e6)
    result = reconstruct(Sinogram(lines, geometry), Grid(64, 3.0), made(method, 4))
    assert result.values[:, disc(64, 3.0, (-70, 56), 7) & disc(64, 3.0, (0, 0), 93)].mean() == pytest.approx(
        1, abs=0.25
    )
    assert not result.values[:, ~disc(64, 3.0, (0, 0), 96)].any()
    assert "truncated" in result.notes[-1]


def test_osem_psf_recovers_what_the_resolution_took():
    geometry = replace(GEOMETRY, planes=12, arc_radius_mm=None)
    scan = Sinogram(blurred(cylinders(geometry, ((0, 0), 60, 1), ((15, 9), 7, 4, slice(4, 8))), geometry, 9), geometry)
    plain, recovered = (
        reconstruct(scan, GRID, method).values[4:8, disc(80, 3.0, (15, 9), 6)].mean()
        for method in (Osem(iterations=20), OsemPsf(iterations=20, psf_fwhm_mm=9))
    )
    assert plain < 3.7
    assert recovered == pytest.approx(5, abs=0.5)


def test_the_resolution_is_the_users_or_the_scanners_or_one_and_a_half_bins():
    known = ScanInfo(resolution_fwhm_mm=5.5)
    cases = ((0, known), (None, known), (None, ScanInfo()))
    assert [OsemPsf(psf_fwhm_mm=mm).ready(info, GEOMETRY).blur_mm for mm, info in cases] == [0, 5.5, 4.5]
    assert Osem().ready(known, GEOMETRY).blur_mm == 0


@pytest.mark.parametrize("method", [Method.OSEM_PSF, Method.GAN])
def test_a_wrong_geometry_raises_the_misfit(method):
    lines = with_noise(stack(GEOMETRY, BODY, SPOT), 1e6)
    right, off_centre = (
        reconstruct(Sinogram(data, GEOMETRY), GRID, made(method)).misfit for data in (lines, np.roll(lines, 4, 2))
    )
    assert 0.6 < right < 1.1
    assert off_centre > 1.5 * right


def test_the_misfit_covers_every_slab(monkeypatch):
    monkeypatch.setattr(run, "_SLAB_VOXELS", 1)
    geometry = replace(GEOMETRY, planes=8)
    lines = with_noise(stack(geometry, BODY, SPOT), 1e6)
    lines[4:] = np.roll(lines[4:], 6, 2)
    assert reconstruct(Sinogram(lines, geometry), GRID, Osem()).misfit > 1.3


def test_raw_counts_get_textbook_poisson_osem():
    geometry, grid = SinogramGeometry(1, 42, 48, 5.0, 5.0), Grid(44, 5.0)
    scan = noisy(10, geometry=geometry)
    solved = lattice_for(scan, grid)
    solved = solved.on_grid(np.float32(solved.mask[None])).ravel()
    matrix = project(np.eye(44 * 44, dtype=np.float32).reshape(-1, 44, 44), 5.0, geometry) / scan.multiplier
    image = solved.astype(float)
    for first in 3 * np.argsort(np.argsort(np.arange(7) * 0.618034 % 1)).tolist():
        rows = matrix[:, first::7].reshape(len(matrix), -1)
        prompts, randoms = scan.values[0, first::7].ravel(), scan.background[0, first::7].ravel()
        image *= rows @ (prompts / (image @ rows + randoms)) / np.maximum(rows.sum(1), 1e-9)
    ours = reconstruct(scan, grid, Osem(iterations=3, subsets=7)).values.ravel()
    assert np.linalg.norm(ours - image) < 0.015 * np.linalg.norm(image)


def test_the_noise_model_follows_the_declared_statistics_and_not_one_bin():
    scan = noisy(0.3)
    stray = scan.values.copy()
    stray[0, 0, 0] = -1e-6
    plain, strayed, precorrected = (
        reconstruct(data, GRID, Osem()).values
        for data in (scan, replace(scan, values=stray), replace(scan, statistics=Statistics.PRECORRECTED))
    )
    assert np.abs(strayed - plain).mean() < 1e-4 < 0.01 < np.abs(precorrected - plain).mean()


def test_dead_bins_carry_no_weight():
    scan = noisy(10)
    dead = (np.arange(84)[:, None] + np.arange(100)) % 9 == 0
    scan = replace(scan, values=np.float32(scan.values * ~dead), multiplier=np.float32(scan.multiplier * ~dead))
    for method in Method:
        result = reconstruct(scan, GRID, made(method))
        assert result.values[:, QUIET].mean() == pytest.approx(1, abs=0.02)
        assert result.misfit < 1.1


def test_osem_models_known_motion_and_fbp_ignores_it():
    lines = stack(GEOMETRY, ((40, 0), (12, 12), 0.6), ((0, 40), (12, 12), 0.4))
    scan = Sinogram(lines, GEOMETRY, poses=(Pose(0.6), Pose(0.4, np.pi / 2)))
    levels = [reconstruct(scan, GRID, m).values[:, disc(80, 3.0, (40, 0), 8)].mean() for m in (Osem(), Fbp())]
    assert levels == pytest.approx([1, 0.6], abs=0.04)


def test_every_option_of_a_method_changes_its_image_and_its_sidecar():
    scan = noisy(3, geometry=SinogramGeometry(2, 28, 50, 5.0, 5.0))
    changes = {"psf_fwhm_mm": 6, "iterations": 2, "subsets": 7, "filter": "hann", "cutoff": 0.5, "post_filter_mm": 9}
    changes |= {"modules": 1, "seed": 1}
    assert changes.keys() == MethodOptions.declared().keys() - {"weights", "weights_sha256", "uncertainty"}
    for method in Method:
        plain = reconstruct(scan, Grid(48, 4.5), made(method, 3))
        for name, value in changes.items():
            options = replace(MethodOptions(psf_fwhm_mm=3), **{name: value})
            changed = reconstruct(scan, Grid(48, 4.5), options.reconstructor(method))
            assert np.array_equal(changed.values, plain.values) != uses(method, name), (method, name)
            assert (changed.method.sidecar() != plain.method.sidecar()) == uses(method, name), (method, name)


def test_the_pixel_grows_for_the_object_but_not_for_noise():
    geometry = SinogramGeometry(2, 60, 360, 2.0, 2.0)
    noise = np.random.default_rng(0).normal(0, 10, geometry.shape).astype(np.float32)
    head, body = (Sinogram(stack(geometry, ((0, 0), (a, 90))) + noise, geometry) for a in (80, 300))
    assert choose_grid([head]) == Grid(256, 2.0)
    assert 300 <= 128 * choose_grid([head, body]).pixel_mm < 320


@pytest.mark.parametrize("method", [Method.OSEM_PSF, Method.GAN])
def test_slabs_leave_no_seams(method, monkeypatch):
    geometry = replace(GEOMETRY, planes=60)
    scan, settings = noisy(10, geometry=geometry), made(method, psf_fwhm_mm=4)
    whole = reconstruct(scan, GRID, settings).values
    monkeypatch.setattr(run, "_SLAB_VOXELS", 1)
    assert np.abs(reconstruct(scan, GRID, settings).values - whole)[:, QUIET].mean((1,)).max() < 0.02


def test_the_gan_keeps_the_activity_of_a_point_source_in_air():
    geometry = SinogramGeometry(15, 140, 100, 2.0, 2.0)
    sigma_mm, offset_mm = 4.4 / 2.355, geometry.s_mm - 31 * np.cos(geometry.angles_rad)[:, None]
    squares = offset_mm**2 + (2.0 * np.arange(-7, 8))[:, None, None] ** 2
    lines = np.float32(np.exp(-squares / (2 * sigma_mm**2)) / (2 * np.pi * sigma_mm**2))
    image = reconstruct(Sinogram(lines, geometry), Grid(64, 2.0), Gan(psf_fwhm_mm=4.4)).values
    assert image.sum() * 8 == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("form", ["raw", "corrected"])
def test_the_network_gets_the_input_it_was_trained_on_and_gives_the_released_image(form):
    """The stored values come from the first release. If the input must change, the weights must be trained again."""
    golden = np.load(Path(__file__).parent / "golden/gan.npz")
    geometry = SinogramGeometry(6, 56, 40, 3.0, 3.0, 0.05, 200.0)
    prompts, multiplier = np.float32(golden["prompts"]), np.float32(golden["multiplier"])
    scan = Sinogram(
        prompts, geometry, multiplier=multiplier, background=np.full_like(prompts, 8), statistics=Statistics.POISSON
    )
    scan = scan if form == "raw" else Sinogram(scan.corrected, geometry)
    model = StackModel(scan, lattice_for(scan, Grid(32, 3.0)), gan.SUBSETS, 4.0)
    evidence = gan.gather_evidence(model)
    image = boxed(gan.generate(evidence, load_weights("compact-1").generator, model, 0)[1], model.lattice)
    for name, found in (("inputs", evidence.inputs[:, 1:6:2, ::2, ::2]), ("image", image[1::2])):
        np.testing.assert_allclose(found * model.unit, golden[f"{form}_{name}"], rtol=2e-3, atol=1e-3)
    np.testing.assert_allclose(evidence.conditions, [*golden[f"{form}_conditions"], 0], atol=1e-4)


def test_strips_leave_no_seams(monkeypatch):
    scan, grid, settings = noisy(3), Grid(160, 1.2), Gan(psf_fwhm_mm=4)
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
    with pytest.raises(PetganError, match="pixel_mm"):
        reconstruct(Sinogram(stack(GEOMETRY, BODY), GEOMETRY), Grid(256, 0.02), Fbp())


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

"""The learned image neither erases nor invents. The data are exact line integrals, blurred and made noisy."""

import numpy as np
import pytest
import torch
from analytic import blurred, cylinders, disc, with_noise

from petgan.core.geometry import Grid, SinogramGeometry
from petgan.core.sinogram import Sinogram
from petgan.operators.base import boxed, unboxed
from petgan.recon.fidelity import defer_to_data
from petgan.recon.gan import SUBSETS, gather_evidence
from petgan.recon.grid import lattice_for
from petgan.recon.methods import Gan, OsemPsf
from petgan.recon.run import reconstruct
from petgan.recon.stack import StackModel
from petgan.recon.tuning import tune

PSF_MM = 4.4
GAN = Gan(psf_fwhm_mm=PSF_MM)
GEOMETRY, GRID = SinogramGeometry(12, 112, 100, 2.0, 2.0), Grid(88, 2.0)
BODY = ((0, 0), 75, 1.0)


def scan(shapes, trues_per_plane=None, geometry=GEOMETRY):
    lines = blurred(cylinders(geometry, *shapes), geometry, PSF_MM)
    return Sinogram(lines if trues_per_plane is None else with_noise(lines, trues_per_plane), geometry)


def region(centre_xy, radius_mm):
    return disc(GRID.matrix, GRID.pixel_mm, centre_xy, radius_mm)


@pytest.mark.parametrize(
    ("radius_mm", "contrast", "trues_per_plane"), [(4, 1.2, 6e4), (4, 0.25, 2e6), (8, 0.15, 8e5), (5, -0.6, 2e5)]
)
def test_faint_lesions_keep_the_contrast_that_clinical_osem_psf_gives_them(radius_mm, contrast, trues_per_plane):
    places = [(45 * np.cos(angle), 45 * np.sin(angle)) for angle in np.arange(9) * 2 * np.pi / 9]
    data = scan([BODY, *((xy, radius_mm, contrast, slice(4, 8)) for xy in places)], trues_per_plane)
    ours, clinical = (
        np.array([image[5:7, region(xy, radius_mm)].mean() - 1 for xy in places]) / contrast
        for image in (reconstruct(data, GRID, m).values for m in (GAN, OsemPsf(psf_fwhm_mm=PSF_MM, post_filter_mm=4)))
    )
    assert 0.8 * clinical.mean() < ours.mean() < 1
    assert (ours < clinical / 2).sum() <= 1


@pytest.mark.parametrize(
    ("radius_mm", "factor", "trues_per_plane"),
    [(5, 0.0, 1e6), (5, 5.0, 1e6), (14, 0.8, 2e5), (35, 1.08, 1e6), (80, 0.0, 1e5), (80, 2.0, 1e5)],
)
def test_an_error_of_any_size_or_sign_is_mostly_undone(radius_mm, factor, trues_per_plane):
    data, wrong = scan([BODY], trues_per_plane), region((15, -10), radius_mm)
    model = StackModel(data, lattice_for(data, GRID), SUBSETS, PSF_MM)
    lattice, (rows, columns) = model.lattice, model.lattice.mask.shape
    learned = np.float32(np.broadcast_to(region(*BODY[:2]) * np.where(wrong, factor, 1), (12, 88, 88))) / model.unit
    learned = unboxed(torch.from_numpy(lattice.in_box(learned)), lattice)
    image = defer_to_data(learned, model, *gather_evidence(model).inputs[1:3, :, :rows, :columns])
    left = lattice.on_grid(boxed(image, lattice).numpy())[:, wrong & region((0, 0), 65)].mean() * model.unit - 1
    assert abs(left / (factor - 1)) < 0.3


def test_a_uniform_body_stays_quiet_and_keeps_its_level():
    data, inner = scan([BODY], 3e4), region((0, 0), 60)
    ours, clinical = (
        reconstruct(data, GRID, m).values[2:-2, inner] for m in (GAN, OsemPsf(psf_fwhm_mm=PSF_MM, post_filter_mm=4))
    )
    assert ours.mean() == pytest.approx(1, abs=0.012)
    assert ours.std() < 0.55 * clinical.std()


def test_no_ghost_appears_beyond_a_hot_organ():
    geometry = SinogramGeometry(40, 56, 72, 3.0, 3.0)
    data = scan([((0, 0), 90, 1.0), ((0, 25), 28, 1500.0, slice(12))], 1e7, geometry)
    estimate = reconstruct(data, Grid(64, 3.0), GAN)
    levels = estimate.values[24:, disc(64, 3.0, (0, 25), 20)].reshape(4, -1).mean(1)
    assert levels == pytest.approx(1, abs=0.12)


def test_a_faint_body_beside_a_hot_rod_keeps_its_level():
    image = reconstruct(scan([((-35, 0), 40, 1.0), ((60, 10), 5, 2e4)]), GRID, GAN).values
    assert image[:, region((-35, 0), 30)].mean() == pytest.approx(1, abs=0.07)


def test_line_sources_keep_their_activity_and_the_sidecar_records_the_change():
    geometry = SinogramGeometry(20, 112, 100, 2.0, 2.0)
    data = scan([((0, 11), 0.6, 1.0), ((70, 0), 0.6, 1.0), ((0, -70), 0.6, 1.0)], 1e5, geometry)
    estimate, plain = reconstruct(data, GRID, GAN), reconstruct(scan([BODY], 1e7), GRID, GAN)
    assert estimate.values.sum() * 4 == pytest.approx(data.values.sum() * 2 / 112, rel=0.06)
    assert estimate.facts["DataOverrideRms"] > 0.05 > 0.02 > plain.facts["DataOverrideRms"]


@pytest.mark.parametrize("method", [GAN, OsemPsf(psf_fwhm_mm=PSF_MM)], ids=lambda method: method.name)
def test_a_source_thinner_than_the_stated_resolution_keeps_its_activity(method):
    lines = cylinders(GEOMETRY, ((40, -20), 6, 1.0, slice(3, 4)), ((-30, 25), 6, 2.0, slice(8, 9)))
    image = reconstruct(Sinogram(lines, GEOMETRY), GRID, method).values
    assert image.sum() * 4 == pytest.approx(3 * np.pi * 36, rel=0.12)


@pytest.mark.parametrize(
    ("trues_per_plane", "grid", "named"),
    [(1e5, GRID, []), (200, GRID, ["counts"]), (1e5, Grid(32, 6.0), ["pixel size"])],
)
def test_a_scan_unlike_the_training_data_gets_a_note(trues_per_plane, grid, named):
    notes = " ".join(reconstruct(scan([BODY], trues_per_plane), grid, GAN).notes)
    assert [what for what in ("counts", "pixel size") if what in notes] == named


def test_the_gan_beats_osem_psf_tuned_with_the_truth_in_hand():
    shapes = [BODY, ((0, 0), 16, -1.0), ((40, 5), 9, 3.0), ((-30, 35), 6, 3.0), ((-25, -35), 14, 1.0)]
    fine = sum(value * disc(4 * GRID.matrix, GRID.pixel_mm / 4, xy, radius) for xy, radius, value in shapes)
    truth = np.float32(np.broadcast_to(fine.reshape(88, 4, 88, 4).mean((1, 3)), (12, 88, 88)))
    data = scan(shapes, 2e5)
    best, rival = tune(data, GRID, OsemPsf(psf_fwhm_mm=PSF_MM), truth)
    np.testing.assert_allclose(rival, reconstruct(data, GRID, best).values, atol=1e-4)
    assert np.linalg.norm(reconstruct(data, GRID, GAN).values - truth) < 0.8 * np.linalg.norm(rival - truth)

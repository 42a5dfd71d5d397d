"""`--uncertainty`: the deviation, the difference from OSEM-PSF, and their files."""

from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
import torch
from analytic import disc
from ball_scan import SMALL, petgan, write_scan
from PIL import Image as Picture
from test_methods import GRID, noisy

from petgan.core.geometry import SinogramGeometry, centres_mm
from petgan.operators.base import boxed, unboxed
from petgan.operators.blur import blur
from petgan.recon import gan
from petgan.recon.grid import lattice_for
from petgan.recon.methods import Gan
from petgan.recon.run import reconstruct
from petgan.recon.stack import StackModel
from petgan.recon.uncertainty import difference_from_osem
from petgan.simulation.acquisition import Protocol, acquire
from petgan.training.phantoms import GENERATORS

INSIDE = disc(80, 3.0, (6, -4), 60)


def test_the_maps_are_written_like_the_image_and_leave_it_alone(tmp_path):
    command = ("reconstruct", write_scan(tmp_path / "scan.hs", [0, 1, 100]), *SMALL, "-o")
    assert petgan(*command, tmp_path / "out", "--uncertainty").exit_code == 0
    image, deviation, difference = (
        nib.load(tmp_path / f"out/{n}.nii.gz") for n in ("image", "uncertainty", "difference")
    )
    assert deviation.shape == difference.shape == image.shape
    assert np.array_equal(deviation.affine, image.affine)
    values, sigma, z = (volume.get_fdata() for volume in (image, deviation, difference))
    assert not sigma[..., 0].any()
    assert (sigma[values > 0.5] > 0).all()
    np.testing.assert_allclose(sigma[..., 2], 100 * sigma[..., 1], rtol=0.02, atol=0.05)
    np.testing.assert_allclose(z[..., 2], z[..., 1], atol=0.1)
    assert np.abs(z).max() > 1

    own, other = (
        [*map(pydicom.dcmread, sorted((tmp_path / "out" / n).iterdir()))] for n in ("dicom-uncertainty", "dicom")
    )
    peaks = [file.pixel_array.max() * float(file.RescaleSlope) for file in own]
    assert peaks == pytest.approx(sigma.max((0, 1)).T.ravel(), rel=1e-3)
    assert [file.ImagePositionPatient for file in own] == [file.ImagePositionPatient for file in other]
    assert own[0].FrameOfReferenceUID == other[0].FrameOfReferenceUID
    assert own[0].SeriesInstanceUID != other[0].SeriesInstanceUID
    assert ("UNCERTAINTY" in own[0].SeriesDescription, own[0].ImageType[0]) == (True, "DERIVED")

    with Picture.open(tmp_path / "out/preview.png") as picture:
        upper, lower = np.split(np.asarray(picture), 2)
    assert petgan(*command, tmp_path / "out", "--overwrite").exit_code == 0
    with Picture.open(tmp_path / "out/preview.png") as picture:
        assert np.array_equal(np.asarray(picture), upper)
    assert 0.05 < np.mean(lower != upper) < np.mean(lower < 255) + np.mean(upper < 255)
    assert np.array_equal(nib.load(tmp_path / "out/image.nii.gz").get_fdata(), values)
    assert not [*(tmp_path / "out").glob("*uncertainty*"), *(tmp_path / "out").glob("difference*")]


@pytest.mark.parametrize("name", ["run", "paper.safetensors"])
def test_weights_without_a_head_are_refused_with_a_remedy(tmp_path, name):
    released = Path(__file__).parent / "released/training" / name
    result = petgan(
        "reconstruct", write_scan(tmp_path / "s.hs"), "--weights", released, "--uncertainty", "-o", tmp_path / "o"
    )
    assert (result.exit_code, "petgan train uncertainty --start-from" in result.output) == (1, True)
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize(("name", "trues"), [("brain", 4e5), ("amyloid", 4e6), ("lesions", 1e6)])
def test_about_95_percent_of_errors_are_within_two_deviations(name, trues):
    rng, geometry = np.random.default_rng(2718), SinogramGeometry(8, 84, 100, 3.0, 3.0)
    activity = GENERATORS[name]([centres_mm(count, 1.5) for count in (16, 160, 160)], rng).activity
    truth = activity.reshape(8, 2, 80, 2, 80, 2).mean((1, 3, 5))
    scan = acquire(activity, 1.5, Protocol(geometry, 5.0, trues), rng).corrected
    estimate = reconstruct(scan, GRID, Gan(psf_fwhm_mm=5, uncertainty=True))
    inside = blur(truth, 8, (3, 3, 3)) > 0.15
    errors, deviations = np.abs(estimate.values - truth)[inside], estimate.maps["uncertainty"][inside]
    assert 0.9 < np.mean(errors < 2 * deviations) < 0.99
    sure, *_, unsure = (np.sqrt(np.mean(part**2)) for part in np.array_split(errors[deviations.argsort()], 4))
    assert unsure > 2 * sure


def test_the_deviation_grows_where_the_data_or_a_filter_change_the_image(monkeypatch):
    method = Gan(psf_fwhm_mm=0, uncertainty=True)
    monkeypatch.setattr(gan, "defer_to_data", lambda image, *_: image)
    plain = reconstruct(noisy(3), GRID, method)
    filtered = reconstruct(noisy(3), GRID, replace(method, post_filter_mm=12))
    monkeypatch.setattr(gan, "defer_to_data", lambda image, *_: 1.5 * image)
    for other in (filtered, reconstruct(noisy(3), GRID, method)):
        expected = np.hypot(plain.maps["uncertainty"], other.values - plain.values)
        np.testing.assert_allclose(other.maps["uncertainty"][:, INSIDE], expected[:, INSIDE], atol=1e-3)
        assert other.maps["uncertainty"].sum() > 1.2 * plain.maps["uncertainty"].sum()


@pytest.mark.parametrize("counts_per_mm", [0.1, 1, 10])
def test_the_difference_is_in_units_of_the_noise_between_repeated_scans(counts_per_mm):
    lattice = lattice_for(noisy(10), GRID)
    rows, columns = lattice.mask.shape
    models = [StackModel(noisy(counts_per_mm, seed), lattice, gan.SUBSETS, 5.0) for seed in (0, 1)]
    first, second = (gan.gather_evidence(model).inputs[1, :6, :rows, :columns] for model in models)
    truth = lattice.in_box(np.broadcast_to(disc(80, 3.0, (6, -4), 70), (6, 80, 80)).astype(np.float32))
    image = unboxed(torch.from_numpy(truth), lattice) / models[0].unit
    z = [difference_from_osem(image, osem, model) for osem, model in zip((first, second), models, strict=True)]
    change = lattice.on_grid(boxed(z[0] - z[1], lattice).numpy())[:, INSIDE]
    assert change.std() / np.sqrt(2) == pytest.approx(1, abs=0.15)
    hotter = difference_from_osem(1.5 * image, first, models[0])
    assert lattice.on_grid(boxed(hotter, lattice).numpy())[:, INSIDE].mean() > 1

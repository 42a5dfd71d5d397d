import json
import math

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage
from skimage import metrics
from typer.testing import CliRunner

from petgan.analysis import plots
from petgan.analysis.quality import measure_quality
from petgan.cli.main import app
from petgan.io.tables import read_table

RNG = np.random.default_rng(0)
TRUTH = (50 * ndimage.gaussian_filter(RNG.normal(size=(20, 24, 44)), 2)).clip(0).astype(np.float32)  # (x, y, z)
NOISY = (TRUTH + RNG.normal(0, 0.5, TRUTH.shape)).astype(np.float32)
AFFINE = np.diag([2.0, 2, 2, 1])


@pytest.fixture
def quality(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(image, *options, affine=AFFINE, truth=TRUTH, truth_affine=AFFINE):
        nib.save(nib.Nifti1Image(image, affine), "s1_osem.nii")
        nib.save(nib.Nifti1Image(truth, truth_affine), "truth.nii")
        arguments = ["stats", "quality", "s1_osem.nii", "--truth", "truth.nii", "-o", "q.csv", "--overwrite", *options]
        run.result = CliRunner().invoke(app, arguments)
        return (
            {(r.region, r.metric): r.value for r in read_table(tmp_path / "q.csv")} if not run.result.exit_code else {}
        )

    return run


def expected(truth, image, region="all"):
    span = float(np.ptp(TRUTH))
    return {
        (region, "ssim"): metrics.structural_similarity(truth, image, data_range=span),
        (region, "psnr"): metrics.peak_signal_noise_ratio(truth, image, data_range=span),
        (region, "rrmse"): metrics.normalized_root_mse(truth, image),
        (region, "rrmse_mean"): metrics.normalized_root_mse(truth, image, normalization="mean"),
    }


def test_volumes_match_scikit_image_however_they_are_stored(quality, tmp_path):
    turned = np.array([[0, -2.0, 0, 38], [2, 0, 0, 0], [0, 0, 2, 0], [0, 0, 0, 1]])
    assert quality(NOISY[::-1].transpose(1, 0, 2), affine=turned) == pytest.approx(expected(TRUTH, NOISY), rel=1e-4)
    settings = json.loads((tmp_path / "q_settings.json").read_text(encoding="utf-8"))
    assert settings["images"][0]["data_range"] == pytest.approx(np.ptp(TRUTH))
    assert all(word in quality.result.stdout for word in ("mask: none", "normalisation: none", "data range:"))


def test_air_counts_as_it_does_in_scikit_image(quality):
    truth, noisy = (np.pad(values, ((15, 2), (9, 20), (0, 45))) for values in (TRUTH, NOISY))
    assert quality(noisy, truth=truth) == pytest.approx(expected(truth, noisy), rel=1e-4)


def test_slices_match_scikit_image(quality):
    found, wanted = quality(NOISY, "--by-slice"), expected(TRUTH[..., 4], NOISY[..., 4], "slice 5")
    assert len(found) == 4 * 44 and {key: found[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)


def test_a_finer_truth_is_averaged_and_a_smaller_one_limits_the_field(quality):
    fine, affine = TRUTH.repeat(2, 0).repeat(2, 1).repeat(2, 2)[:, :, 20:], np.eye(4)
    affine[:3, 3] = -0.5, -0.5, 19.5
    found = quality(NOISY, "--data-range", str(np.ptp(TRUTH)), truth=fine, truth_affine=affine)
    assert found == pytest.approx(expected(TRUTH[..., 10:], NOISY[..., 10:]), rel=1e-4)


def test_scale_errors_count_unless_normalised(quality):
    assert quality(3 * TRUTH)["all", "rrmse"] == pytest.approx(2) and "--normalise" in quality.result.stdout
    for how in ("mean", "fit"):
        assert quality(3 * TRUTH, "--normalise", how)["all", "rrmse"] == pytest.approx(0, abs=1e-6)
    assert quality(TRUTH)["all", "psnr"] == math.inf


def test_masks_leave_out_the_rest(quality):
    bright = TRUTH.max() * 0.2 < TRUTH
    nib.save(nib.Nifti1Image(bright.astype(np.uint8), AFFINE), "mask.nii")
    for options in (("--mask", "mask.nii"), ("--threshold", "0.2")):
        assert quality(np.where(bright, 1.1 * TRUTH, 99), *options)["all", "rrmse"] == pytest.approx(0.1, rel=1e-4)


def test_each_subject_meets_its_own_truth(tmp_path):
    for subject, scale in (("a", 1), ("b", 2)):
        nib.save(nib.Nifti1Image(scale * TRUTH, AFFINE), tmp_path / f"{subject}.nii")
        nib.save(nib.Nifti1Image(np.float32(2.2) * TRUTH, AFFINE), tmp_path / f"{subject}_osem.nii")
    images = [tmp_path / "b_osem.nii", tmp_path / "a_osem.nii"]
    result = measure_quality(images, tmp_path / "{subject}.nii", tmp_path / "own.csv")
    assert {r.subject: r.value for r in result.rows if r.metric == "rrmse"} == pytest.approx(dict(a=1.2, b=0.1), 1e-4)
    assert "share one truth" in measure_quality(images, tmp_path / "a.nii", tmp_path / "one.csv").warnings[-1]


def test_the_images_are_drawn_on_the_truths_plane_and_scale(quality, tmp_path, monkeypatch):
    drawn, plot = [], plots.plot_planes
    monkeypatch.setattr(plots, "plot_planes", lambda *given: drawn.append(given) or plot(*given))
    mirrored = nib.affines.from_matvec(np.diag([-2, 2, 2]), (38, 0, 0))
    quality(3 * TRUTH[::-1], "--normalise", "mean", affine=mirrored)
    ((truth, [(title, _, plane)], _),) = drawn
    assert title == "osem" and truth.any() and plane == pytest.approx(truth, rel=1e-4)
    assert (tmp_path / "q_01_s1.svg").exists() and "<img" in (tmp_path / "q_report.html").read_text(encoding="utf-8")


def test_refusals(quality, tmp_path):
    assert not quality(NOISY, affine=nib.affines.from_matvec(2 * np.eye(3), (0, 0, 800)))
    assert "do not overlap" in quality.result.stderr
    assert not quality(NOISY, truth=np.ones_like(TRUTH)) and "--data-range" in quality.result.stderr
    assert not quality(NOISY, "s1_osem.nii") and "--subject or --method" in quality.result.stderr
    assert not list(tmp_path.glob("*q*"))

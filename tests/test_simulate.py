"""`petgan simulate`, against exact line integrals, an ODE solver and STIR."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from analytic import stack
from scipy.integrate import solve_ivp
from simulated import GEOMETRY, SMALL, as_ellipses, in_lps, misfit, record, refusal, run, stored, write_discs

from petgan.core.scanners import SCANNERS, find_scanner
from petgan.corrections.scan import load_scan
from petgan.simulation import kinetics

SHARP = ("--no-noise", "--psf-fwhm", 0)


def test_an_image_gives_its_exact_line_integrals(tmp_path):
    run("simulate", write_discs(tmp_path / "a.nii"), "-o", tmp_path / "out", *SMALL, *SHARP)
    assert misfit(stored(tmp_path / "out/sinogram.hs")[0], stack(GEOMETRY, *as_ellipses())) < 0.015
    truth, lps = in_lps(tmp_path / "out/truth.nii.gz")
    assert lps[truth > 3].mean(0) == pytest.approx((30, -22, 0), abs=0.6)


def test_the_blur_has_the_asked_width(tmp_path):
    image, variances = write_discs(tmp_path / "a.nii", (((0, 0), 10, 1.0),), 60), []
    for fwhm_mm in (0, 7):
        run("simulate", image, "-o", tmp_path / f"{fwhm_mm}", *SMALL, "--no-noise", "--psf-fwhm", fwhm_mm)
        profile = stored(tmp_path / f"{fwhm_mm}/sinogram.hs").sum((0, 1, 2))
        variances.append(np.average(GEOMETRY.s_mm**2, weights=profile))
    assert 2.355 * np.sqrt(variances[1] - variances[0]) == pytest.approx(7, rel=0.03)


def test_raw_counts_hold_the_asked_trues_randoms_scatter_and_attenuation(tmp_path):
    out, asked = tmp_path / "out", ("--counts", "2M", "--randoms", 0.5, "--scatter", 0.2, "--raw")
    run("simulate", write_discs(tmp_path / "a.nii"), "-o", out, *SMALL, *asked)
    prompts, background, norm, acf = (stored(out / f"{n}.hs")[0] for n in ("prompts", "background", "norm", "acf"))
    assert np.array_equal(prompts, prompts.round())
    assert (prompts - background).sum() == pytest.approx(2e6, rel=0.005)
    assert background.sum() == pytest.approx(1e6 + 0.5e6, rel=0.02)
    assert misfit(np.log(acf), stack(GEOMETRY, ((-6, 9), (70, 70), 0.0096))) < 0.03
    assert misfit((prompts - background) * norm * acf, stored(out / "sinogram.hs")[0]) < 1e-5
    terms = [word for name in ("background", "norm", "acf") for word in (f"--{name}", out / f"{name}.hs")]
    run("reconstruct", out / "prompts.hs", *terms, "-o", tmp_path / "image", "--method", "osem", "--matrix", 64)
    image, lps = in_lps(tmp_path / "image/image.nii.gz")
    assert image[np.hypot(lps[..., 0] + 25, lps[..., 1] - 25) < 30].mean() == pytest.approx(1, abs=0.03)


def test_the_same_seed_gives_the_same_bytes(tmp_path):
    for name, seed in (("a", 5), ("b", 5), ("c", 6)):
        run("simulate", "brain", "-o", tmp_path / name, *SMALL, "--lesions", 2, "--seed", seed)
    first, second, other = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in "abc")
    assert first == second
    assert {"sinogram.hs", "sinogram.s", "truth.nii.gz", "mu_map.nii.gz", "preview.png"} < first.keys()
    assert first["sinogram.s"] != other["sinogram.s"] and first["truth.nii.gz"] != other["truth.nii.gz"]


def test_lesions_lie_where_the_record_says(tmp_path):
    run("simulate", "brain", "-o", tmp_path, "--planes", 9, "--views", 12, "--lesions", 3, "--lesion-ratio", 5)
    truth, lps = in_lps(tmp_path / "truth.nii.gz")
    near = np.zeros(truth.shape, bool)
    for lesion in record(tmp_path / "simulation.json")["lesions"]:
        distance = np.linalg.norm(lps - lesion["centre_lps_mm"], axis=-1)
        assert truth[distance < 3].max() > 4
        near |= distance < lesion["diameter_mm"] / 2 + 2.5
    assert truth[~near].max() == pytest.approx(1, abs=0.01)
    assert np.isclose(truth, 0.25, atol=1e-3).sum() > 1000
    mu = in_lps(tmp_path / "mu_map.nii.gz")[0]
    assert (mu[truth > 0.5].mean(), mu.max()) == pytest.approx((0.096, 0.143), rel=0.01)


@pytest.mark.parametrize(
    ("orientation", "lps_mm"), [("axial", (20, -30, 0)), ("coronal", (20, -16, 0)), ("sagittal", (-30, -16, 0))]
)
def test_a_label_map_is_cut_in_each_orientation(tmp_path, orientation, lps_mm):
    """Bars of grey matter cross at 20 mm left, 30 mm anterior and 16 mm superior, in a cube of white."""
    labels = np.full((50, 50, 50), 3, np.uint8)
    right, anterior, superior = slice(13, 17), slice(38, 42), slice(31, 35)
    labels[right, anterior] = labels[right, :, superior] = labels[:, anterior, superior] = 2
    nib.save(nib.Nifti1Image(labels, np.diag([2.0, 2, 2, 1])), tmp_path / "labels.nii")
    asked = ("--labels", tmp_path / "labels.nii", "--orientation", orientation, "--grey-white", 5)
    run("simulate", "brain", "-o", tmp_path / "out", *SMALL, *asked)
    truth, lps = in_lps(tmp_path / "out/truth.nii.gz")
    assert np.average(lps[truth > 0.3], 0, truth[truth > 0.3] - 0.2) == pytest.approx(lps_mm, abs=0.5)
    assert np.median(truth[truth > 0]) == pytest.approx(0.2, abs=1e-3)


@pytest.mark.parametrize("rates", [kinetics.GREY, kinetics.WHITE, kinetics.LESION])
def test_uptake_solves_the_two_compartment_model(rates):
    def slopes(t, state):
        free, bound, _ = state
        supply = kinetics.plasma(t)
        whole = (1 - rates.blood) * (free + bound) + rates.blood * supply
        return rates.k1 * supply - (rates.k2 + rates.k3) * free, rates.k3 * free, whole

    integral = solve_ivp(slopes, (0, 60), (0, 0, 0), t_eval=(0.5, 1, 53, 60), rtol=1e-7).y[2]
    assert kinetics.frame_mean(rates, 0.5, 1) == pytest.approx((integral[1] - integral[0]) / 0.5, rel=0.005)
    assert kinetics.frame_mean(rates, 53, 60) == pytest.approx((integral[3] - integral[2]) / 7, rel=0.005)


def test_a_dynamic_scan_reconstructs_to_its_truth_in_every_frame(tmp_path):
    run("simulate", "brain", "-o", tmp_path / "out", *SMALL, "--frames", "1min,5-10min,53-60min", "--counts", "30M")
    run("reconstruct", tmp_path / "out/sinogram.hs", "-o", tmp_path / "image", "--method", "fbp")
    truth, image = (in_lps(tmp_path / name)[0].sum((0, 1, 2)) for name in ("out/truth.nii.gz", "image/image.nii.gz"))
    assert truth[0] < truth[1] < truth[2]
    assert image == pytest.approx(truth, rel=0.02)
    frames = record(tmp_path / "out/simulation.json")["frames"]
    assert [(f["start_s"], f["duration_s"]) for f in frames] == [(0, 60), (300, 300), (3180, 420)]
    rates = [f["expected_trues"] / f["duration_s"] / total for f, total in zip(frames, truth, strict=True)]
    assert rates[2] / rates[0] == pytest.approx(0.5 ** (56 / 109.77), rel=0.03)


@pytest.mark.parametrize("name", [scanner.name for scanner in SCANNERS])
def test_every_scanner_reads_back_with_its_own_sampling(tmp_path, name):
    image = write_discs(tmp_path / "a.nii", (((5, 0), 12, 1.0),), 40)
    run("simulate", image, "-o", tmp_path / "out", "--scanner", name, "--planes", 3, "--not-arc-corrected", *SHARP)
    (sinogram,), wanted = load_scan(tmp_path / "out/sinogram.hs")[0], find_scanner(name).geometry(False)
    assert sinogram.geometry.s_mm == pytest.approx(wanted.s_mm, rel=1e-3)
    assert (sinogram.geometry.views, sinogram.info.scanner) == (wanted.views, name)
    assert misfit(sinogram.corrected[1], stack(sinogram.geometry, ((5, 0), (12, 12)))[1]) < 0.06


@pytest.mark.skipif(not shutil.which("FBP2D"), reason="STIR's programs are not on PATH")
@pytest.mark.parametrize("arc", ["--arc-corrected", "--not-arc-corrected"])
def test_stir_finds_the_spheres_in_place(tmp_path, arc):
    run("simulate", "nema", "-o", tmp_path, "--planes", 25, "--cold", 0, "--no-noise", arc)
    keys = "input file := sinogram.hs\noutput filename prefix := fbp\nxy output image size (in pixels) := 161"
    (tmp_path / "fbp.par").write_text(f"FBP2DParameters :=\n{keys}\nEnd :=\n", encoding="utf-8")
    config = next(Path(shutil.which("FBP2D")).resolve().parents[1].glob("share/STIR-*/config"))
    quiet = dict(stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=True)
    subprocess.run(["FBP2D", "fbp.par"], cwd=tmp_path, env=os.environ | {"STIR_CONFIG_DIR": str(config)}, **quiet)
    sizes_mm = re.findall(r"scaling factor \(mm/pixel\) \[\d\] := (.*)", (tmp_path / "fbp.hv").read_text("utf-8"))
    image = np.fromfile(tmp_path / "fbp.v", "<f4").reshape(25, 161, 161).T
    lps = (np.moveaxis(np.indices(image.shape), 0, -1) - (80, 80, 12)) * np.float64(sizes_mm) * (1, 1, -1)
    excess = np.maximum(image - 2 * np.median(image[30:40, 70:90]), 0)
    for sphere in record(tmp_path / "simulation.json")["spheres"]:
        near = np.linalg.norm(lps - sphere["centre_lps_mm"], axis=-1) < sphere["diameter_mm"] / 2 + 8
        assert np.linalg.norm(np.average(lps[near], 0, excess[near]) - sphere["centre_lps_mm"]) < 0.3


def test_the_phantom_is_filled_as_asked(tmp_path):
    run("simulate", "nema", "-o", tmp_path, *SMALL, "--spheres", "0,0,0,6,9,0", "--background-activity", 2)
    truth, lps = in_lps(tmp_path / "truth.nii.gz")
    spheres = record(tmp_path / "simulation.json")["spheres"][3:]
    cores = [truth[np.linalg.norm(lps - sphere["centre_lps_mm"], axis=-1) < 5].mean() for sphere in spheres]
    assert cores == pytest.approx([6, 9, 0], abs=0.01)
    assert np.median(truth[truth > 0]) == pytest.approx(2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("brian", "brian"),
        ("brain --scanner nonesuch", "nonesuch"),
        ("brain --counts 1,000,000", "one number or a list"),
        ("brain --counts nan", "out of range"),
        ("brain --counts 1M --no-noise", "Give one of them"),
        ("brain --planes 1000 --views 1000", "limit"),
        ("brain --ratio 4", "belong to 'simulate nema'"),
        ("nema --lesions 2", "belong to 'simulate brain'"),
        ("nema --spheres 1,2", "has six"),
        ("nema --planes 1 --bins 100", "does not fit"),
        ("brain --planes 1 --bins 60", "does not fit"),
        ("brain --planes 1 --lesions 200", "room for only"),
        ("brain --labels {image}", "BrainWeb's labels"),
        ("{image} --bins 32", "does not fit"),
    ],
)
def test_bad_requests_name_the_cause(tmp_path, words, cause):
    image = write_discs(tmp_path / "a.nii", (((0, 0), 60, 0.5),))
    assert cause in refusal("simulate", *(word.format(image=image) for word in words.split()), "-o", tmp_path / "out")

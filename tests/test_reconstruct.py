import json
import re
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
import torch
from ball_scan import BALL_LPS_MM, SMALL, ball_and_level, petgan, write_scan
from siemens_scan import BODY, STACK, write_sinogram

import petgan as api
from petgan.core.sinogram import Correction
from petgan.networks.presets import build_generator, network_config
from petgan.networks.weights import save_weights
from petgan.workflows import demo, result

FILES = ["dicom", "image.json", "image.nii.gz", "preview.png"]
QUICK = (*SMALL, "--method", "fbp")


@pytest.fixture
def scan(tmp_path):
    return write_scan(tmp_path / "in" / "ball.hs")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def sidecar(folder):
    return json.loads((folder / "image.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("method", ["gan", "fbp", "osem", "osem-psf"])
def test_position_and_scale(scan, tmp_path, method):
    done = petgan(
        "reconstruct", scan.with_suffix(".s"), "-o", tmp_path / "out", *SMALL, "--method", method, "--psf-fwhm", 2
    )
    assert done.exit_code == 0
    assert names(tmp_path / "out") == FILES
    centre, level = ball_and_level(tmp_path / "out/image.nii.gz")
    assert centre == pytest.approx(BALL_LPS_MM, abs=0.7)
    assert level == pytest.approx(1, abs=0.04)
    facts = sidecar(tmp_path / "out")
    assert (facts["Subject"], facts["Method"], facts["Matrix"]) == ("ball", method, [48, 48, 9])
    assert f"misfit   {facts['DataMisfit']:.2f}" in done.stdout


def test_the_default_grid_and_resolution_are_stated(scan, tmp_path):
    done = petgan("reconstruct", scan, "-o", tmp_path / "out", "--method", "osem-psf")
    assert "256 x 256 x 9 voxels of 4 x 4 x 4 mm" in done.stdout
    assert "cautious 1.5 bins (6.00 mm)" in done.stdout


def test_module_1_is_a_method_of_its_own(scan, tmp_path):
    petgan("reconstruct", scan, "-o", tmp_path / "out", *SMALL, "--modules", 1)
    facts = sidecar(tmp_path / "out")
    assert (facts["Method"], len(facts["Weights"]["SHA256"])) == ("gan-module-1", 64)
    assert facts["Weights"]["SHA256"] in pydicom.dcmread(tmp_path / "out/dicom/petgan-00001.dcm").ImageComments


def test_options_without_effect_are_named_and_not_recorded(scan, tmp_path):
    done = petgan("reconstruct", scan, "-o", tmp_path / "out", *QUICK, "--iterations", 9, "--cutoff", 0.5)
    assert "No effect on fbp: --iterations." in done.stdout
    assert {"cutoff", "iterations"} & sidecar(tmp_path / "out")["Settings"].keys() == {"cutoff"}


def test_an_empty_sinogram_gives_zeros(tmp_path):
    scan = write_scan(tmp_path / "empty.hs", [0])
    assert petgan("reconstruct", scan, "-o", tmp_path / "out", "--matrix", 32).exit_code == 0
    assert not nib.load(tmp_path / "out/image.nii.gz").get_fdata().any()


def test_frames_become_one_series(tmp_path):
    timing = "".join(
        f"image relative start time (sec)[{n}] := {start}\nimage duration (sec)[{n}] := {length}\n"
        for n, (start, length) in enumerate([(0, 10), (10, 10), (20, 40)], 1)
    )
    petgan("reconstruct", write_scan(tmp_path / "scan.hs", [0, 20, 120], timing), "-o", tmp_path / "out", *QUICK)
    assert [ball_and_level(tmp_path / "out/image.nii.gz", n)[1] for n in (1, 2)] == pytest.approx([2, 3], rel=0.02)
    facts, files = sidecar(tmp_path / "out"), [pydicom.dcmread(p) for p in (tmp_path / "out/dicom").iterdir()]
    assert nib.load(tmp_path / "out/image.nii.gz").header.get_zooms()[3] == 10
    series = api.reconstruct(tmp_path / "scan.hs", api.ReconstructOptions(method="fbp", matrix=8)).images
    assert (series.starts_s, series.durations_s) == ((0, 10, 20), (10, 10, 40))
    assert (facts["FrameTimesStart"], facts["FrameDuration"]) == ([0, 10, 20], [10, 10, 40])
    assert sorted(file.ImageIndex for file in files) == list(range(1, 28))
    assert len({(file.SeriesInstanceUID, file.NumberOfTimeSlices, file.Units) for file in files}) == 1


def test_the_grid_holds_every_frame(tmp_path):
    scan = write_scan(tmp_path / "scan.hs", [0, 1, 1])
    frames = np.fromfile(scan.with_suffix(".s"), "<f4").reshape(3, 9, 42, 48)
    phi, s = np.ogrid[0 : np.pi : np.pi / 42, -96:96:4.0]
    frames[0] = 2 * np.sqrt(np.clip(64 - (s - 82 * np.cos(phi)) ** 2, 0, None))  # a rod that only the first frame shows
    frames.tofile(scan.with_suffix(".s"))
    first = api.reconstruct(scan, api.ReconstructOptions(method="osem", matrix=36)).images[0]
    assert first.values[4].sum() * first.voxel_mm[1] ** 2 == pytest.approx(np.pi * 64, rel=0.05)


def test_the_weight_reaches_the_sidecar_and_dicom(scan, tmp_path):
    petgan("reconstruct", scan, "-o", tmp_path / "out", *QUICK, "--weight", 71.5)
    assert pydicom.dcmread(tmp_path / "out/dicom/petgan-00001.dcm").PatientWeight == 71.5
    assert sidecar(tmp_path / "out")["BodyWeight"] == 71.5


def test_suv_can_be_read_from_our_own_result(tmp_path):
    stated = dict(scan_start=datetime(2024, 3, 1, 12, tzinfo=UTC), injected_bq=1e8, half_life_s=6586.2, duration_s=60)
    scan = api.reconstruct(write_scan(tmp_path / "s.hs"), api.ReconstructOptions(method="fbp", matrix=8, weight_kg=50))
    info = replace(scan.infos[0], **stated, injection_time=datetime(2024, 3, 1, 11, tzinfo=UTC), units="Bq/mL")
    replace(scan, infos=(replace(info, corrections=frozenset(Correction), isotope="F-18"),)).save(tmp_path / "out")
    per_bq_ml = 50_000 / (1e8 * 0.5 ** (3600 / 6586.2))
    for path in (tmp_path / "out", tmp_path / "out/dicom"):
        assert api.read_image(path, suv=True).values.max() == pytest.approx(scan.image.values.max() * per_bq_ml, 1e-3)


def test_raw_counts_are_reported(tmp_path):
    prompts = np.rint(STACK.project([BODY]) / 20 + 1).astype("<i2")
    scan = write_sinogram(tmp_path / "raw.s", STACK, prompts, np.ones_like(prompts))
    done = petgan("reconstruct", scan, "-o", tmp_path / "out", *QUICK)
    assert f"{prompts.sum():,} prompts, {prompts.size:,} delayeds" in done.stdout


def test_overwriting_drops_old_slices_and_keeps_the_users_files(tmp_path):
    scan = write_scan(tmp_path / "scan.hs", [1, 1])
    petgan("reconstruct", scan, "-o", tmp_path, *QUICK, "--overwrite")
    (tmp_path / "dicom/ct.dcm").write_text("mine")
    assert petgan("reconstruct", write_scan(scan), "-o", tmp_path, *QUICK, "--overwrite").exit_code == 0
    assert names(tmp_path) == [*FILES, "scan.hs", "scan.s"]
    assert len(names(tmp_path / "dicom")) == 9 + 1


def test_like_joins_a_study(scan, tmp_path):
    petgan("reconstruct", scan, "-o", tmp_path / "a", *QUICK, "--subject", "[bold]Zoë")
    petgan("reconstruct", scan, "-o", tmp_path / "b", *QUICK, "--like", tmp_path / "a/dicom")
    a, b = (pydicom.dcmread(tmp_path / name / "dicom/petgan-00001.dcm") for name in "ab")
    assert (b.PatientID, b.StudyInstanceUID) == ("[bold]Zoë", a.StudyInstanceUID)
    assert b.SeriesInstanceUID != a.SeriesInstanceUID
    refused = petgan("reconstruct", scan, "-o", tmp_path / "a", *QUICK, "--like", tmp_path / "a/dicom", "--overwrite")
    assert "input of this run" in refused.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--method", "art"), "--method"),
        (("--matrix", 100_000), "--matrix"),
        (("--pixel-size", "nan"), "--pixel-size"),
        (("--pixel-size", 0.05), "--pixel-size"),
        (("--psf-fwhm", -1), "--psf-fwhm"),
        (("--iterations", 0), "--iterations"),
        (("--weights", "absent.safetensors"), "absent.safetensors"),
        (("--like", "absent.dcm"), "absent.dcm"),
        (("--device", "cuda"), "--device cpu"),
    ],
)
def test_bad_options_are_refused(scan, tmp_path, monkeypatch, options, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    done = petgan("reconstruct", scan, "-o", tmp_path / "out", *options)
    assert (done.exit_code, names(tmp_path)) == (1, ["in"])
    assert cause in done.stderr


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data.unlink(),
        lambda data: data.write_bytes(b"short"),
        lambda data: write_scan(data.with_suffix(".hs"), [np.nan]),
    ],
    ids=["missing", "short", "NaN"],
)
def test_bad_data_are_refused(scan, tmp_path, damage):
    damage(scan.with_suffix(".s"))
    done = petgan("reconstruct", scan, "-o", tmp_path / "out")
    assert (done.exit_code, names(tmp_path)) == (1, ["in"])
    assert "ball." in done.stderr


def test_an_occupied_folder_is_refused(scan):
    done = petgan("reconstruct", scan, "-o", scan.parent)
    assert (done.exit_code, names(scan.parent)) == (1, ["ball.hs", "ball.s"])
    assert "--overwrite" in done.stderr


def test_an_interruption_while_writing_leaves_nothing(scan, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(result, "write_preview", interrupt)
    assert petgan("reconstruct", scan, "-o", tmp_path / "out", *QUICK).exit_code == 130
    assert names(tmp_path) == ["in"]


def test_the_api_gives_what_the_command_writes(scan, tmp_path):
    petgan("reconstruct", scan, "-o", tmp_path / "out", *QUICK)
    image = api.reconstruct(str(scan), api.ReconstructOptions(method="fbp", matrix=48, pixel_mm=4)).image
    np.testing.assert_array_equal(image.values, api.read_image(tmp_path / "out").values)


def test_every_public_name_is_documented():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in api.__all__ if not re.search(rf"`{getattr(api, name).__name__}\b", page)] == []


def test_the_demo_compares_all_methods(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "PLANES", 9)
    monkeypatch.setattr(demo, "TRUES", 200_000)
    done = petgan("demo", "-o", tmp_path)
    assert {"comparison.png", "raw", "truth.nii.gz"} < set(names(tmp_path))
    truth = nib.load(tmp_path / "truth.nii.gz").get_fdata()
    for method in ("fbp", "osem", "osem-psf", "gan"):
        error = np.linalg.norm(nib.load(tmp_path / method / "image.nii.gz").get_fdata() - truth) / np.linalg.norm(truth)
        assert error < 0.5
        assert re.search(rf"{method} +{error:.1%}", done.stdout)


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "petgan", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    return {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    assert {"typer", "numpy", "torch"} & imported_by("--help") == {"typer"}


@pytest.mark.parametrize("preset", ["compact", "paper"])
def test_the_process_imports_only_what_it_needs_and_gives_the_same_image(scan, tmp_path, preset):
    weights = preset
    if preset == "paper":
        weights = tmp_path / "paper.safetensors"
        torch.manual_seed(0)
        save_weights(weights, build_generator(network_config(preset, dict(width=4, unets=1, adain_blocks=1))))
    modules = imported_by("reconstruct", scan, "-o", tmp_path / "out", *SMALL, "--weights", weights)
    heavy = {"torch", "matplotlib", "scipy.ndimage", "scipy.sparse", "SimpleITK", "torch._dynamo", "sympy"}
    if preset == "compact":
        assert heavy & modules == {"torch"}
    image = api.reconstruct(scan, api.ReconstructOptions(matrix=48, pixel_mm=4, weights=weights)).image
    np.testing.assert_allclose(api.read_image(tmp_path / "out").values, image.values, atol=1e-4)

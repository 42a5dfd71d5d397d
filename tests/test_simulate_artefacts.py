"""`petgan simulate-artefacts`, against exact line integrals and the statistics of counts."""

import json

import numpy as np
import pytest
from analytic import stack
from hypothesis import given, settings
from hypothesis import strategies as st
from siemens_scan import BODY, STACK, write_sinogram
from simulated import GEOMETRY, SMALL, as_ellipses, in_lps, misfit, record, refusal, run, stored, write_discs

from petgan.core.geometry import Pose
from petgan.core.sinogram import ScanInfo, Sinogram
from petgan.io.scans.stir import write_stir
from petgan.simulation.degrade import in_poses
from petgan.simulation.settings import ArtefactOptions

EXACT = stack(GEOMETRY, *as_ellipses())


def sinogram_file(folder, values=EXACT):
    write_stir(folder / "a.hs", Sinogram(np.float32(values), GEOMETRY, ScanInfo(resolution_fwhm_mm=0.0)))
    return folder / "a.hs"


@pytest.fixture(params=["image", "sinogram"])
def source(request, tmp_path):
    if request.param == "image":
        return write_discs(tmp_path / "a.nii"), *SMALL, "--psf-fwhm", 0
    return (sinogram_file(tmp_path),)


def assert_poisson(counts, mean):
    assert np.array_equal(counts, counts.round()) and counts.min() >= 0
    scores = (counts - mean)[mean > 2] / np.sqrt(mean[mean > 2])
    assert abs(scores.mean()) < 0.05 and scores.var() == pytest.approx(1, abs=0.07)


def test_noise_is_poisson_and_the_header_keeps_the_scale(source, tmp_path):
    run("simulate-artefacts", *source, "-o", tmp_path / "out", "--counts", "100k")
    assert_poisson(stored(tmp_path / "out/sinogram.hs")[0], EXACT * 1e5 / EXACT.sum())
    assert stored(tmp_path / "out/sinogram.hs", scaled=True).sum() == pytest.approx(EXACT.sum(), rel=0.015)


@pytest.mark.parametrize(("worth", "stray"), [(1, 0), (0.37, 0), (1, -1e-6), (0.37, 0.01)])
def test_thinned_counts_are_poisson(tmp_path, worth, stray):
    """Fresh noise on top of the old would have 1.6 times the variance."""
    mean = EXACT * 2e5 / EXACT.sum()
    counts = np.random.default_rng(0).poisson(mean)
    values = np.float32(worth * counts)
    values[0, 0, 0] = stray
    run("simulate-artefacts", sinogram_file(tmp_path, values), "-o", tmp_path / "out", "--counts", 120000)
    thinned = stored(tmp_path / "out/sinogram.hs")[0]
    assert (thinned <= counts).all()
    assert_poisson(thinned, 0.6 * mean)
    assert record(tmp_path / "out/manifest.json")["cases"][0]["noise"] == "binomial thinning"


def test_counts_with_corrections_are_thinned_before_them(tmp_path):
    mean = STACK.project([BODY]) / 10 + 4
    counts = np.random.default_rng(0).poisson(mean).astype("i2")
    header, out = write_sinogram(tmp_path / "a.s", STACK, counts, np.full(mean.shape, 4)), tmp_path / "out"
    run("simulate-artefacts", header, "-o", out, "--counts", counts.sum() // 2)
    prompts, background = (stored(out / f"{name}.hs")[0] for name in ("prompts", "background"))
    assert_poisson(prompts, mean / 2)
    assert background.mean() == pytest.approx(2, rel=0.01)
    assert misfit(prompts - background, stored(out / "sinogram.hs", scaled=True)[0]) < 0.01


def test_motion_is_a_weighted_sum_of_moved_copies(source, tmp_path):
    moves = ("--motion", "10+-25", "--rigid", "0,0,5,8,-4,0", "--motion-share", 0.6)
    run("simulate-artefacts", *source, "-o", tmp_path / "out", *moves)
    copies = [as_ellipses(degrees=10), as_ellipses(degrees=-25), as_ellipses(degrees=5, shift=(8, -4))]
    wanted = 0.4 * EXACT + 0.2 * sum(stack(GEOMETRY, *copy) for copy in copies)
    assert misfit(stored(tmp_path / "out/sinogram.hs")[0], wanted) < 0.015 < 0.25 * misfit(EXACT, wanted)


def test_a_rigid_move_is_in_the_patients_axes_when_feet_come_first(tmp_path):
    """The scanner's x axis then points to the patient's right."""
    write_stir(tmp_path / "a.hs", Sinogram(EXACT, GEOMETRY, ScanInfo(patient_position="FFS")))
    run("simulate-artefacts", tmp_path / "a.hs", "-o", tmp_path / "out", "--rigid", "0,0,30,8,4,0", "--as-frames")
    moved = stored(tmp_path / "out/sinogram.hs", scaled=True)[1]
    assert misfit(moved, stack(GEOMETRY, *as_ellipses(degrees=-30, shift=(-8, 4)))) < 0.04


def test_poses_become_frames_on_one_scale(source, tmp_path):
    run("simulate-artefacts", *source, "-o", tmp_path / "out", "--motion", 20, "--as-frames", "--motion-share", 0.25)
    still, turned = stored(tmp_path / "out/sinogram.hs", scaled=True)
    assert misfit(still, EXACT) < 0.015 and misfit(turned, stack(GEOMETRY, *as_ellipses(degrees=20))) < 0.02


def test_attenuation_is_left_in(source, tmp_path):
    run("simulate-artefacts", *source, "-o", tmp_path / "out", "--attenuate")
    wanted = EXACT * np.exp(-stack(GEOMETRY, ((-6, 9), (70, 70), 0.0096)))
    assert misfit(stored(tmp_path / "out/sinogram.hs")[0], wanted) < 0.04
    assert "attenuation" not in (tmp_path / "out/sinogram.hs").read_text(encoding="utf-8")


def test_cold_regions_lie_where_the_manifest_says(tmp_path):
    image, asked = write_discs(tmp_path / "a.nii"), ("--cavities", 2, "--cavity-size", 20, "--wedge", 40)
    run("simulate-artefacts", image, "-o", tmp_path / "out", *SMALL, *asked)
    (case,) = record(tmp_path / "out/manifest.json")["cases"]
    truth, lps = in_lps(tmp_path / "out/truth.nii.gz")
    wedge = case["wedge"]
    ray = (lps[..., :2] - wedge["apex_lp_mm"]) @ (1, 1j) * np.exp(-1j * np.radians(wedge["direction_deg"]))
    depth_mm = abs(ray) * np.sin(np.radians(20) - np.minimum(abs(np.angle(ray)), 1.9))
    for cavity in case["cavities"]:
        inside_mm = 10 - np.linalg.norm(lps - cavity["centre_lps_mm"], axis=-1)
        assert truth[inside_mm > 4.5].max() < 0.01
        depth_mm = np.maximum(depth_mm, inside_mm)
    assert truth[depth_mm > 4.5].max() < 0.01
    assert truth[(depth_mm < -4.5) & (np.hypot(lps[..., 0] + 6, lps[..., 1] - 9) < 65)].min() > 0.99


def test_a_sweep_makes_every_combination_and_repeats_to_the_byte(source, tmp_path):
    for name in "xy":
        run(
            "simulate-artefacts", *source, "-o", tmp_path / name, "--counts", "1e4,2e4", "--motion", "2, 5", "--seed", 3
        )
    cases = record(tmp_path / "x/manifest.json")["cases"]
    assert [case["folder"] for case in cases] == [f"counts_{n}_motion_{d}" for n in (10000, 20000) for d in (2, 5)]
    for case in cases:
        assert stored(tmp_path / "x" / case["folder"] / "sinogram.hs").sum() == case["counts_written"]
        assert case["counts_written"] == pytest.approx(case["counts"], rel=0.04)
    first, second = ([f.read_bytes() for f in sorted((tmp_path / name).rglob("*.*"))] for name in "xy")
    assert first == second


@pytest.mark.parametrize("command", ["simulate", "simulate-artefacts"])
def test_overwriting_spares_every_file_that_petgan_did_not_write(tmp_path, command):
    out = tmp_path / "out"
    again = (command, write_discs(tmp_path / "a.nii"), "-o", out, *SMALL, "--counts", "1M", "--overwrite")
    run(*again, *(["--raw"] if command == "simulate" else ["--motion", 5]))
    own = {file.name for file in out.iterdir()}
    mine = {"prompts.hs", "prompts.s", "norm.s", "acf.hs", "mu_map.nii.gz", "moved.nii.gz"} - own
    for name in mine:
        (out / name).write_text("the user's own", encoding="utf-8")
    run(*again)
    left = {file.name for file in out.iterdir()}
    assert mine < left and not own & left & {"prompts.s", "moved.nii.gz"}


def test_a_record_without_a_file_list_gives_up_only_what_its_options_made(tmp_path):
    again = ("simulate", "nema", "-o", tmp_path, *SMALL, "--overwrite")
    run(*again, "--raw", "--no-attenuation")
    old = record(tmp_path / "simulation.json")
    del old["Files"]
    (tmp_path / "simulation.json").write_text(json.dumps(old), encoding="utf-8")
    (tmp_path / "mu_map.nii.gz").write_text("the user's own", encoding="utf-8")
    run(*again, "--no-attenuation")
    assert (tmp_path / "mu_map.nii.gz").exists() and not (tmp_path / "prompts.s").exists()


def test_a_subject_keeps_the_inputs_names_out_of_every_file(tmp_path):
    folder = tmp_path / "Smith"
    run("simulate", write_discs(tmp_path / "a.nii"), "-o", folder, *SMALL)
    image, mu_map = (
        (folder / f"{name}.nii.gz").rename(folder / f"Smith_{name}.nii.gz") for name in ("truth", "mu_map")
    )
    header, named = (folder / "sinogram.hs").rename(folder / "Smith.hs"), ("--mu-map", mu_map, "--subject", "s01")
    run("simulate", image, "-o", tmp_path / "out/a", *SMALL, *named)
    run("simulate-artefacts", image, "-o", tmp_path / "out/b", *SMALL, "--attenuate", *named)
    run("simulate-artefacts", header, "-o", tmp_path / "out/c", "--attenuate", *named)
    assert not [file for file in (tmp_path / "out").rglob("*.*") if b"Smith" in file.read_bytes()]
    assert record(tmp_path / "out/c/manifest.json")["source"] == "s01"


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.floats(0.05, 0.95), st.floats(-3.1, 3.1), st.tuples(st.floats(-20, 20), st.floats(-20, 20)))
def test_a_move_neither_makes_nor_loses_a_count(share, turn_rad, shift_mm):
    rng = np.random.default_rng(0)
    counts = np.float32(rng.poisson(EXACT[:1] / 20))
    parts = np.array(in_poses(counts, GEOMETRY, [Pose(1 - share), Pose(share, turn_rad, shift_mm)], rng))
    assert np.array_equal(parts, parts.round()) and parts.min() >= 0 and parts.sum() == counts.sum()
    assert parts[1].sum() / counts.sum() == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("text", ["2e5,1e6", "200k; 1M", " 200000 1000000 ", "0.2m,1000K,"])
def test_counts_as_users_type_them(text):
    assert ArtefactOptions(counts=text).counts == (2e5, 1e6)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "No artefact"),
        ("--cavities 2", "a sinogram cannot carry cavities"),
        ("--wedge 20", "a sinogram cannot carry cavities or a wedge"),
        ("--rigid 5,0,0,0,0,0", "a sinogram cannot carry a move out of its planes"),
        ("--rigid 5,0", "three rotations"),
        ("--counts 1e9", "counts to thin"),
        ("--motion five", "not a number"),
        ("--motion 5 --planes 3", "brings its own scanner"),
    ],
)
def test_bad_requests_name_the_cause(tmp_path, words, cause):
    header = sinogram_file(tmp_path, EXACT.round())
    assert cause in refusal("simulate-artefacts", header, *words.split(), "-o", tmp_path / "out")

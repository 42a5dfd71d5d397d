import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from analytic_3d import as_data, line_integrals, small_layout, volume
from ball_scan import BALL_LPS_MM, SMALL, petgan, write_scan
from ball_scan import line_integrals as ball_lines

from petgan.analysis.validation.dose import matching_octave
from petgan.analysis.validation.error import Candidate, HeldOutError
from petgan.analysis.validation.findings import CLINICAL, GAN, TUNED, Dose, Match, MethodFindings, Recovery, judge
from petgan.core.geometry import Grid
from petgan.core.sinogram import Sinogram, Statistics
from petgan.networks.presets import build_generator
from petgan.networks.weights import load_weights, save_weights
from petgan.operators.base import boxed
from petgan.operators.blur import smooth
from petgan.operators.support import Lattice, Support
from petgan.recon import gan
from petgan.recon.thinning import StackCounts, VolumeCounts
from petgan.workflows.validate import validate
from petgan.workflows.validate_options import ValidateOptions

RELEASED = Path(__file__).parent / "released/compact.safetensors"


def write_counts(header, trues):
    lines = ball_lines()
    np.random.default_rng(0).poisson(lines * trues / lines.sum()).astype("<f4").tofile(
        write_scan(header).with_suffix(".s")
    )
    return header


@pytest.fixture(scope="module", params=["3D TOF", "2D"])
def blobs(request):
    """Counts of exact line integrals with randoms, their truth, and their deviance from the exact means."""
    layout = small_layout() if request.param == "3D TOF" else small_layout(tof=None)
    lines = line_integrals(layout)
    lines = lines if layout.tof else lines[:, : layout.geometry.planes]
    per_unit, randoms = 1e6 / lines.sum(), 0.2
    counts = np.random.default_rng(0).poisson(per_unit * lines + randoms).astype("f4")
    lattice = Lattice(Grid(64, 3.6), Support((84.0,) * 16), layout.geometry)
    if layout.tof:
        found = VolumeCounts(as_data(layout, counts, per_unit, randoms), lattice, 6, 0.0, "cpu")
    else:
        terms = (np.full((1, 1, 1), value, "f4") for value in (1 / per_unit, randoms))
        stack = Sinogram(
            counts[0], layout.geometry, as_data(layout, counts).info, *terms, statistics=Statistics.POISSON
        )
        found = StackCounts(stack, 1.0, lattice, 6, 0.0, "cpu")
    means, bins = per_unit * lines + randoms, np.abs(layout.geometry.s_mm) < 104
    deviances = 2 * (counts * np.log(counts.clip(1) / means) - counts + means)
    return found, boxed(torch.from_numpy(volume(lattice.xy_mm)), lattice), float(deviances[..., bins].sum())


def test_halves_add_up_and_each_is_best_predicted_on_the_true_scale(blobs):
    counts, truth, deviance = blobs
    first, second = counts.halves(np.random.default_rng(1))
    assert first.prompts + second.prompts == pytest.approx(counts.prompts)
    assert abs(first.prompts - second.prompts) < 4 * counts.prompts**0.5
    assert counts.deviance(truth) == pytest.approx(deviance, rel=0.1)
    for part in (second, first.halves(np.random.default_rng(2))[0]):
        assert part.deviance(truth) < min(part.deviance(truth * 0.95), part.deviance(truth * 1.05))


def test_added_activity_is_in_the_counts_at_its_place_and_level(blobs):
    counts, truth, _ = blobs
    spot = torch.zeros_like(truth)
    spot[8:12, 12:16, 28:32] = 4
    more = counts.with_activity(spot, np.random.default_rng(1))
    others = (spot * 0.85, spot * 1.15, spot.flip(0), spot.flip(1), spot.flip(2))
    assert more.deviance(truth + spot) < min(more.deviance(truth + other) for other in others)


def test_held_out_counts_give_the_difference_of_true_errors(blobs):
    counts, truth, _ = blobs
    rng, voxel_mm = np.random.default_rng(1), counts.model.lattice.voxel_mm
    noise = smooth(torch.from_numpy(rng.standard_normal(truth.shape, "f4")), 8, voxel_mm)
    noisy, blurred = (truth * (1 + 0.3 * noise / noise.std())).clamp_min(0), smooth(truth, 8, voxel_mm)
    error = HeldOutError(counts.model, noisy, rng)
    excess = error.excess(counts.model, Candidate(noisy), Candidate(blurred))
    assert excess.value == pytest.approx(error.power(noisy - truth) - error.power(blurred - truth), rel=0.25)
    # Only the counts can tell which of two images is the true one.
    assert error.excess(counts.model, Candidate(blurred), Candidate(truth)).value > 0


@pytest.mark.parametrize("octaves", [-0.5, 0.5, 1.6, 3.5])
def test_a_curve_that_is_shifted_by_some_octaves_matches_there(octaves):
    tuned = np.array([3.0, 2.0, 1.0])
    assert matching_octave(tuned - octaves, tuned) == pytest.approx(-octaves)


@pytest.mark.parametrize(
    ("lesion", "count", "bias", "interval", "outcome"),
    [
        ((0.5, 1, True), 20, 1, (3, 5), "better"),
        ((0.2, 1, True), 20, 9, (3, 5), "erases lesions"),
        ((0.5, 1, False), 20, 1, (3, 5), "erases lesions"),
        ((0.5, 1.4, True), 20, 1, (3, 5), "overstates lesions"),
        ((0.5, 1, True), 20, 9, (3, 5), "biased"),
        ((0.5, 1, True), 5, 1, (3, 5), "inconclusive"),
        ((0.5, 1, True), 20, 1, (0.9, 5), "no gain"),
        ((0.5, 1, True), 20, 1, (0.6, 0.9), "worse"),
    ],
)
def test_lesions_outrank_noise(lesion, count, bias, interval, outcome):
    def method(lesion, bias):
        dose = Dose(0.5, 10**6, False, None, 0, 0, (bias, 0, 0), 1)
        return MethodFindings(None, 0, [dose], [Recovery(10, 2, (0, 0, 0), *lesion)] * count)

    methods = {GAN: method(lesion, bias)} | dict.fromkeys((TUNED, CLINICAL), method((0.5, 1, True), 1))
    assert judge(methods, Match(np.mean(interval), interval)).outcome == outcome


def test_the_released_network_alone_is_flagged_for_erasing_lesions(tmp_path, monkeypatch):
    petgan("simulate", "nema", "-o", tmp_path / "in", "--raw", "--planes", 9, "--bins", 180, "--counts", "3M")
    monkeypatch.setattr(gan, "defer_to_data", lambda image, *_: image)
    files = [word for name in ("norm", "acf", "background") for word in (f"--{name}", tmp_path / f"in/{name}.hs")]
    done = petgan("validate", tmp_path / "in/prompts.hs", *files, "--weights", RELEASED, "-o", tmp_path / "out")
    found = json.loads((tmp_path / "out/validate.json").read_text(encoding="utf-8"))
    assert found["verdict"]["outcome"] == "erases lesions"
    assert found["dose_factor"] > 2
    assert "erases lesions" in done.output
    assert "no uncertainty map" in done.output
    assert found["methods"][GAN]["held_out_deviance"] < found["methods"][TUNED]["held_out_deviance"]
    large = [one["recovery"] for one in found["methods"][TUNED]["lesions"] if one["diameter_mm"] == 14]
    assert 0.4 < np.median(large) < 0.9


@pytest.mark.parametrize(("share", "low", "high"), [(0.01, 0, 0.2), (3, 0.95, 1)])
def test_coverage_follows_the_map(tmp_path, monkeypatch, share, low, high):
    released = load_weights(str(RELEASED))
    generator = build_generator(replace(released.config, uncertainty_width=8))
    generator.load_state_dict(released.generator.state_dict(), strict=False)
    save_weights(tmp_path / "w.safetensors", generator)
    monkeypatch.setattr(gan, "deviation", lambda _predicted, _learned, shown: share * shown)
    options = ValidateOptions(weights=str(tmp_path / "w.safetensors"), matrix=48, pixel_mm=4)
    found = validate(write_counts(tmp_path / "s.hs", 1e6), options=options)
    assert low <= found.methods[GAN].uncertainty_coverage <= high


def test_few_counts_are_said_and_names_stay_text(tmp_path):
    arguments = (
        "validate",
        write_counts(tmp_path / "ann.hs", 40_000),
        *SMALL,
        "--subject",
        "<b>",
        "-o",
        tmp_path / "o",
    )
    assert "Too few counts at 1/8" in petgan(*arguments).output
    page, text = ((tmp_path / "o" / name).read_text(encoding="utf-8") for name in ("report.html", "validate.json"))
    assert "Validation of &lt;b&gt;" in page
    assert "ann" not in text.replace("scanner", "").replace("cannot", "")
    found = json.loads(text)
    assert [dose["too_few_counts"] for dose in found["methods"][GAN]["doses"]] == [True, False, False]
    centres = np.array([one["centre_lps_mm"] for one in found["methods"][GAN]["lesions"]])
    assert np.hypot(*centres[:, :2].T).max() < 60 > abs(centres[:, 2] - BALL_LPS_MM[2]).max()
    assert "--overwrite" in petgan(*arguments).output


@pytest.mark.parametrize(
    ("trues", "more", "message"),
    [
        (None, (), "Give the list mode or the raw prompts"),
        (5000, (), "too few to split"),
        (1e5, ("--correct", "motion"), "no longer the counts as measured"),
        (1e5, ("--frame", 2), "--frame from 1 to 1"),
    ],
)
def test_refusals(tmp_path, trues, more, message):
    scan = write_counts(tmp_path / "s.hs", trues) if trues else write_scan(tmp_path / "s.hs")
    done = petgan("validate", scan, *more, "-o", tmp_path / "out")
    assert (done.exit_code, (tmp_path / "out").exists()) == (1, False)
    assert message in done.output


def test_fractions_of_the_counts_become_methods(tmp_path):
    scans, out = [write_counts(tmp_path / f"s{n}.hs", n * 1e5) for n in (1, 2)], tmp_path / "out"
    arguments = ("reconstruct", *scans, *SMALL, "--method", "fbp", "-o", out, "--keep")
    assert "4 done" in petgan(*arguments, "1,0.5").output
    assert "2 done, 2 kept" in petgan(*arguments, 0.25, "--keep", 0.5).output
    assert "0 done, 2 kept" in petgan(*arguments, 0.25).output
    facts = [json.loads(path.read_text(encoding="utf-8")) for path in out.glob("*/*/image.json")]
    names = {"fbp": None, "fbp-keep-0.5": 0.5, "fbp-keep-0.25": 0.25}
    found = {(one["Subject"], one["Method"], one["InputOptions"].get("keep")) for one in facts}
    assert found == {(subject, *name) for subject in ("s1", "s2") for name in names.items()}

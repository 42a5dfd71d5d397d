"""Simulated list mode, decoded without petgan's readers and held against exact geometry and published figures."""

import re

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from siemens_scan import CRYSTALS, Sampling
from simulated import in_lps, record, refusal, run

from petgan.core.geometry import SinogramGeometry, centres_mm
from petgan.core.scanners import SCANNERS, find_scanner
from petgan.corrections.scan import open_scan
from petgan.simulation import kinetics
from petgan.simulation.detector import PAIR_EFFICIENCY, Detector
from petgan.simulation.photons import Body
from petgan.simulation.subjects import Subject

SAMPLING = Sampling(rings=20, reach=19, views=168, bins=128)
SMALL = ("--list-mode", "--scanner", "mct", "--planes", 39, "--bins", 128)
SHAPE = (14, sum(SAMPLING.table), SAMPLING.views, SAMPLING.bins)
TOF_MM = (np.array([0, 1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6, -6]) + 1 / 8) * 46.84


def write_ball(path, centre_lps, radius_mm, half_mm=90, value=1.0):
    axis = centres_mm(half_mm, 2.0)
    left, posterior, superior = (a - c for a, c in zip(np.ix_(-axis, -axis, axis), centre_lps, strict=True))
    ball = np.clip((radius_mm - np.sqrt(left**2 + posterior**2 + superior**2)) / 2 + 0.5, 0, 1)
    nib.save(nib.Nifti1Image(np.float32(value * ball), nib.affines.from_matvec(2 * np.eye(3), [axis[0]] * 3)), path)
    return path


def events(folder, kind=1):
    """The second of each prompt (1) or delayed event (0), and its (TOF bin, plane, view, bin)."""
    words = np.fromfile(folder / "scan.l", "<u4")
    milliseconds, chosen = np.cumsum(words >> 29 == 4) - 1, words >> 30 == kind
    return milliseconds[chosen] / 1000, np.unravel_index(words[chosen] % (1 << 30), SHAPE)


def norm(folder):
    """Each bin's efficiency over the calibration factor, and the bare products of its crystals' efficiencies."""
    text, values = (folder / "scan.n.hdr").read_text(encoding="utf-8"), np.fromfile(folder / "scan.n", "<f4")
    starts = [int(start) // 4 for start in re.findall(r"data offset in bytes \[\d\]:=(\d+)", text)]
    geometric, interference, crystals, axial = np.split(values, starts[1:])[:4]
    crystals = np.roll(crystals.reshape(-1, CRYSTALS), 1, 1) * (np.arange(CRYSTALS) % 14 > 0)
    view, t = np.arange(CRYSTALS // 2)[:, None], np.arange(SAMPLING.bins) - SAMPLING.bins // 2
    first, second = crystals[:, (view + t // 2) % CRYSTALS], crystals[:, (view - (t + 1) // 2 + 336) % CRYSTALS]
    rings = range(SAMPLING.rings)
    pairs = np.array(
        [
            sum(first[a] * second[total - a] for a in rings if total - a in rings and total - 2 * a in differences)
            for differences in SAMPLING.segments
            for total in SAMPLING.sums(differences)
        ]
    )
    factor = float(re.search(r"quantification factor.*:=(.*)", text)[1])
    weights = interference.reshape(-1, 14).T[view[:, 0] % 14] * geometric[: SAMPLING.bins] / factor
    return (part.reshape(-1, 168, 2, 128).sum(2) for part in (pairs * weights / axial[:, None, None], pairs))


def assert_counts(found, mean):
    """Along each axis, the totals are Poisson about their means."""
    for axis in range(3):
        observed = np.bincount(found[axis], minlength=mean.shape[axis])
        wanted = mean.sum(tuple({0, 1, 2} - {axis}))
        assert np.mean(((observed - wanted) ** 2)[wanted > 200] / wanted[wanted > 200]) < 2


def test_the_norm_and_the_truth_predict_the_trues_and_the_randoms(tmp_path):
    image, out = write_ball(tmp_path / "a.nii", (14, -20, 6), 55), tmp_path / "out"
    water = ("--mu-map", write_ball(tmp_path / "mu.nii", (14, -20, 6), 55, value=0.096), "--scatter", 0)
    run("simulate", image, "-o", out, *SMALL, *water, "--counts", "200k", "--psf-fwhm", 0, "--randoms", 0.5)
    efficiency, pairs = norm(out)
    chords = SAMPLING.project([((14, -20, -6), 55, 1.0)])
    decayed_s = 6586.2 / np.log(2) * (1 - 0.5 ** (600 / 6586.2))
    trues = efficiency * chords * np.exp(-0.0096 * chords) * in_lps(out / "truth.nii.gz")[0].max() / 2.005
    trues *= decayed_s * 0.9673
    (seconds, (_, *prompts)), (_, (late, *delayeds)) = events(out), events(out, 0)
    assert trues.sum() == pytest.approx(len(seconds) - len(late), rel=0.012)
    assert (trues.sum(), len(late)) == pytest.approx((2e5, 1e5), rel=0.04)
    randoms = pairs * len(late) / pairs.sum()
    assert_counts(delayeds, randoms)
    assert_counts(prompts, randoms + trues * (len(seconds) - len(late)) / trues.sum())
    assert (late == 13).all() and pairs[*prompts].min() > 0
    assert seconds.mean() == pytest.approx(300 - 600**2 / 12 * np.log(2) / 6586.2, abs=1)


def test_lines_and_flight_times_point_at_the_source_in_each_pose(tmp_path):
    centre, move, out = np.array([50, -30, 12]), (10, -8, 25, -6, 9, -20), tmp_path / "out"
    asked = ("--counts", "40k", "--randoms", 0, "--no-attenuation", "--rigid", ",".join(map(str, move)))
    run("simulate", write_ball(tmp_path / "a.nii", centre, 3), "-o", out, *SMALL, *asked, "--duration", 20)
    seconds, (tof, *bins) = events(out)
    point, heading = (np.stack([np.broadcast_to(a, SHAPE[1:])[*bins] for a in v], 1) for v in SAMPLING.lines())
    heading /= np.linalg.norm(heading, axis=1, keepdims=True)
    moved = Rotation.from_euler("xyz", move[:3], degrees=True).apply(centre) + move[3:]
    offset = np.where(seconds[:, None] < 10, centre, moved) * (1, 1, -1) - point
    along = (offset * heading).sum(1)
    across = offset - along[:, None] * heading
    assert np.abs(across.mean(0)).max() < 0.1 and across.std(0).max() < 3
    assert (TOF_MM[tof] - along).mean() == pytest.approx(0, abs=0.7)
    assert (TOF_MM[tof] - along).std() == pytest.approx(np.hypot(580 * 0.15 / 2.355, 46.84 / 12**0.5), rel=0.02)


def cylinder(scanner, radius_mm, length_mm, mu_per_mm):
    axis = centres_mm(2 * round(radius_mm / 2 + 2), 2.0)
    inside = np.clip((radius_mm - np.hypot(axis, axis[:, None])) / 2 + 0.5, 0, 1)
    volume = np.repeat(np.float32(inside)[None], length_mm // 2, 0)
    geometry = SinogramGeometry(length_mm // 4, 1, 1, 4.0, 4.0)
    detector = Detector.of(find_scanner(scanner), np.random.default_rng(0))
    return Body(Subject(volume, volume * np.float32(mu_per_mm), 2.0, geometry), detector, 0, np.eye(4))


@pytest.mark.parametrize(("scanner", "cps_per_kbq"), [("mct", 9.6), ("mmr", 15.0), ("vision", 16.4)])
def test_a_line_source_gives_the_published_sensitivity(scanner, cps_per_kbq):
    body = cylinder(scanner, 2, 700, 0)
    share = len(body.emit(200_000, np.random.default_rng(0)).addresses) / 200_000
    assert 1000 * share * body.band * PAIR_EFFICIENCY * 0.9673 == pytest.approx(cps_per_kbq, rel=0.15)


def test_scatter_has_the_size_and_the_tail_of_the_single_scatter_formula():
    """For this cylinder, Watson's formula gives 0.24 of the trues on the axis. Multiple scatter adds to that."""
    addresses, scattered = cylinder("mct", 100, 160, 0.0096).emit(4_000_000, np.random.default_rng(0))
    _, plane, _, bins = np.unravel_index(addresses, (13, 621, 168, 400))
    s_mm = np.abs(434.3 * np.sin((bins - 200) * np.pi / 672))
    axis, tail = (np.sum(scattered & (plane < 109) & (np.abs(s_mm - mm) < 20)) for mm in (20, 126))
    assert 0.24 < axis / np.sum(~scattered & (plane < 109) & (s_mm < 40)) < 0.36
    assert tail / axis == pytest.approx(3.28 / 6.95, rel=0.2)


@pytest.mark.parametrize("scanner", SCANNERS, ids=lambda scanner: scanner.key)
def test_every_scanner_gives_list_mode_that_opens_with_all_its_events(tmp_path, scanner):
    image, out = write_ball(tmp_path / "a.nii", (0, 0, 0), 10, 14), tmp_path / "out"
    sizes = ("--planes", 41, "--bins", 32, "--counts", 3000, "--duration", 2)
    run("simulate", image, "-o", out, "--list-mode", "--scanner", scanner.key, *sizes)
    data, (frame,) = open_scan(out / "scan.l").data(), record(out / "simulation.json")["frames"]
    assert data.totals().prompts == frame["trues"] + frame["scatter"] + frame["randoms"]
    assert (data.info.scanner, data.info.duration_s) == (scanner.name, 2)
    assert len(data.layout.tof.centres_mm if data.layout.tof else [0]) == scanner.tof_bins


def test_tof_bins_are_widened_where_the_addresses_would_run_out():
    detector = Detector.of(find_scanner("quadra"), np.random.default_rng(0))
    assert detector.tof_bins == 5 and (detector.tof_bins + 1) * detector.sinogram_size < 2**30


@pytest.mark.parametrize("form", [("--list-mode", "--planes", 9, "--bins", 112), ("--planes", 1, "--views", 12)])
def test_the_input_function_and_the_rates_give_the_true_curve(tmp_path, form):
    labels = np.pad(np.full((20, 20, 60), 2, np.uint8), 2)
    nib.save(nib.Nifti1Image(labels, np.diag([2.0, 2, 2, 1])), tmp_path / "labels.nii")
    asked = ("--labels", tmp_path / "labels.nii", "--frames", "1x30s,1x90s,1x8min", "--counts", "60k")
    run("simulate", "brain", "-o", tmp_path / "out", *form, *asked)
    facts = record(tmp_path / "out/simulation.json")
    rates, (times_s, plasma, _) = facts["kinetics"]["grey"], np.loadtxt(tmp_path / "out/blood.tsv", skiprows=1).T
    t = np.arange(0, 10, 0.002)
    supply, outflow = np.interp(t, times_s / 60, plasma), rates["k2"] + rates["k3"]
    response = rates["k1"] * (rates["k3"] + rates["k2"] * np.exp(-outflow * t)) / outflow
    curve = (1 - rates["blood"]) * np.convolve(supply, response)[: len(t)] * 0.002 + rates["blood"] * supply
    wanted = [rates["scale"] * curve[(a <= t) & (t < b)].mean() for a, b in ((0, 0.5), (0.5, 2), (2, 10))]
    assert in_lps(tmp_path / "out/truth.nii.gz")[0].max((0, 1, 2)) == pytest.approx(wanted, rel=0.01)
    assert rates["k1"] == kinetics.GREY.k1
    for frame in facts["frames"]:
        assert frame.get("trues", frame["expected_trues"]) == pytest.approx(frame["expected_trues"], rel=0.1)


def test_the_seed_decides_the_bytes_on_any_number_of_threads(tmp_path, monkeypatch):
    image = write_ball(tmp_path / "a.nii", (0, 0, 0), 10, 14)
    for name, threads, seed in (("a", 1, 1), ("b", 3, 1), ("c", 1, 2)):
        monkeypatch.setattr("torch.get_num_threads", lambda threads=threads: threads)
        run("simulate", image, "-o", tmp_path / name, *SMALL, "--counts", 3000, "--duration", 50, "--seed", seed)
    first, second, other = ((tmp_path / name / "scan.l").read_bytes() for name in "abc")
    assert first == second != other


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("nema --list-mode --planes 4", "odd number of --planes"),
        ("nema --list-mode --planes 5 --views 100", "divide 280"),
        ("nema --list-mode --bin-size 3", "decide --bin-size"),
        ("nema --list-mode --scatter 0.3", "decide --scatter"),
        ("nema --list-mode --counts 5G", "limit"),
        ("nema --rigid 1,2,3,4,5,6", "need --list-mode"),
        ("brain --list-mode --frames 1min,5-10min", "without a pause"),
    ],
)
def test_bad_requests_name_the_cause(tmp_path, words, cause):
    assert cause in refusal("simulate", *words.split(), "-o", tmp_path / "out")

"""`--correct attenuation` and `--correct motion`. Positions and scale are judged on exact line integrals."""

import csv
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from analytic import stack
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation
from siemens_scan import Sampling, header_text, listmode_keys
from simulated import as_ellipses, in_lps, misfit, record, refusal, run

from petgan.core.data import AttenuationMap, ProjectionData, Uniform
from petgan.core.errors import PetganError
from petgan.core.geometry import Grid, Pose, SinogramGeometry, centres_mm
from petgan.core.segments import Layout
from petgan.core.sinogram import PHYSICAL, Correction, ScanInfo, Sinogram, Statistics
from petgan.corrections import artefacts
from petgan.corrections.attenuation import estimate_attenuation
from petgan.corrections.motion import turn
from petgan.corrections.motion.blind import find_turn
from petgan.corrections.motion.moving import Moving, moved_map
from petgan.corrections.rebinning import rebin
from petgan.corrections.settings import CorrectionOptions, Turn, parse_turn
from petgan.io.scans.stir import write_stir
from petgan.operators.planar import SparseRows, project
from petgan.operators.support import whole_field
from petgan.recon.methods import Gan
from petgan.recon.run import reconstruct
from petgan.simulation.acquisition import Protocol
from petgan.simulation.brain import brain
from petgan.simulation.defects import cut_cavities, cut_wedge

FLAT = SinogramGeometry(5, 72, 160, 2.0, 2.5)
DEEP = SinogramGeometry(31, 56, 80, 3.0, 3.5)
MOTION, ATTENUATION = CorrectionOptions(motion=True), CorrectionOptions(attenuation=True)
# A ball with spots in it: centre in LPS, radius and value.
BALLS = (
    ((0, 4, 0), 70, 1.0),
    ((38, -20, 10), 13, 4.0),
    ((-35, -28, -12), 11, 5.0),
    ((-20, 42, 14), 12, 4.0),
    ((28, 36, -14), 10, 5.0),
)


def correct(stacks, options, psf_fwhm_mm, mu_map=None, device="cpu"):
    """From 2D stacks to 2D stacks. With `mu_map`, they are attenuated by it."""
    flat, frames = partial(rebin, fore=False), []
    for one in stacks:
        data = ProjectionData(Layout.of_stack(one.geometry), one.info, Statistics.PRECORRECTED, Uniform(one.values))
        if mu_map:
            survival = np.exp(-project(mu_map.mu_per_mm, mu_map.pixel_mm, one.geometry))
            data = replace(data, mu_map=mu_map, factors={Correction.ATTENUATION: lambda _, s=survival: s})
        frames.append(data)
    found = artefacts.correct(frames, options, psf_fwhm_mm, flat, device=device)
    return replace(found, frames=[one.stack(flat) if isinstance(one, Moving) else flat(one) for one in found.frames])


def noisy(lines, counts, seed=0):
    scale = counts / lines.sum()
    return np.float32(np.random.default_rng(seed).poisson(lines * scale) / scale)


def shells(centre, *layers):
    """Nested ellipses, each with its depth under the skin and its own value."""
    steps = np.diff([0] + [value for _, value in layers])
    return stack(FLAT, *((centre, (78 - d, 98 - d), step) for (d, _), step in zip(layers, steps, strict=True)))


def written(folder, values, geometry=FLAT, **info):
    write_stir(folder / "a.hs", Sinogram(np.float32(values), geometry, ScanInfo(resolution_fwhm_mm=0.0, **info)))
    return folder / "a.hs"


def head_lines(centre=(12, -18)):
    """Scalp, skull and brain: the activity's line integrals, and the share of photons that survive."""
    paths = shells(centre, (0, 0.0096), (6, 0.014), (13, 0.0096))
    return shells(centre, (0, 0.15), (6, 0.02), (16, 1.0)), np.exp(-paths)


def test_a_head_gets_a_skull_and_its_true_activity(tmp_path):
    lines, survival = head_lines()
    header, out = written(tmp_path, noisy(lines * survival, 2e6)), tmp_path / "out"
    assert "with a skull" in run("reconstruct", header, "-o", out, "--method", "fbp", "--correct", "attenuation")
    image, lps = in_lps(out / "image.nii.gz")
    for centre in ((12, -18), (50, -18), (12, 40)):
        assert image[np.linalg.norm(lps[..., :2] - centre, axis=-1) < 18].mean() == pytest.approx(1, abs=0.05)
    mu, lps = in_lps(out / "attenuation_map.nii.gz")
    assert lps[mu > 0.05].mean(0) == pytest.approx((12, -18, 0), abs=0.7)
    assert (np.median(mu[mu > 0.05]), mu.max()) == pytest.approx((0.096, 0.143), rel=0.02)
    assert (out / "attenuation_map.png").is_file()


@pytest.mark.parametrize(("radius", "skull"), [(100, None), (100, False), (150, None)])
def test_a_cylinder_gets_water_alone(radius, skull):
    lines = stack(FLAT, ((5, -8), (radius, radius)))
    attenuated = lines * np.exp(-0.0096 * lines)
    result = correct([Sinogram(noisy(attenuated, 2e6), FLAT)], replace(ATTENUATION, skull=skull), 0)
    assert result.attenuation.values.max() == pytest.approx(0.096)
    assert misfit(attenuated * result.frames[0].multiplier, lines) < 0.03


def scattered(trues, share=0.33):
    halo = gaussian_filter1d(trues, 55 / FLAT.bin_mm, mode="constant")
    return trues + halo * share / (1 - share) * trues.sum() / halo.sum()


@pytest.mark.parametrize(("radius", "counts"), [(100, 2e6), (100, 4e5), (135, 2e6)])
def test_a_cylinder_with_scatter_gets_water_alone(radius, counts):
    lines = stack(FLAT, ((5, -8), (radius, radius)))
    result = correct([Sinogram(noisy(scattered(lines * np.exp(-0.0096 * lines)), counts), FLAT)], ATTENUATION, 0)
    assert misfit(np.log(result.frames[0].multiplier), 0.0096 * lines) < 0.04


def test_the_outline_reaches_a_faint_face_far_from_the_brain():
    body = stack(FLAT, ((0, 0), (75, 100)))
    lines = (0.14 * body + stack(FLAT, ((0, 50), (50, 35)))) * np.exp(-0.0096 * body)
    result = correct([Sinogram(noisy(lines, 2e6), FLAT)], replace(ATTENUATION, skull=False), 0)
    assert misfit(np.log(result.frames[0].multiplier), 0.0096 * body) < 0.04


@pytest.mark.parametrize("cortex", [0.4, 1.0, 3.0])
def test_a_head_with_no_uptake_in_its_scalp_needs_its_rim(tmp_path, cortex):
    """The brain's outline would pass for the skin, and the image would be a third too low."""
    lines = shells((12, -18), (17, cortex), (27, 1.0)) * head_lines()[1]
    command = ("reconstruct", written(tmp_path, noisy(lines, 2e6)), "-o", tmp_path / "out", "--method", "fbp")
    assert "--cold-rim 17" in refusal(*command, "--correct", "attenuation")
    with pytest.raises(PetganError, match="cannot tell what lies round it"):  # nor does noise make it look uniform
        correct([Sinogram(noisy(scattered(lines), 1e5), FLAT)], ATTENUATION, 0)
    options = replace(ATTENUATION, cold_rim_mm=17)
    (frame,) = correct([Sinogram(noisy(lines, 2e6), FLAT)], options, 0).frames
    assert frame.corrected.sum() == pytest.approx((lines / head_lines()[1]).sum(), rel=0.04)


@pytest.mark.parametrize(("radius", "wall_mm"), [(72, 16), (95, 6), (125, 12)])
def test_a_cylinder_behind_a_cold_wall_needs_its_rim(radius, wall_mm):
    lines, outer = (stack(FLAT, ((5, -8), (mm, mm))) for mm in (radius, radius + wall_mm))
    frames = [Sinogram(noisy(lines * np.exp(-0.0096 * outer), 2e6), FLAT)]
    for values in (frames[0].values, noisy(scattered(lines * np.exp(-0.0096 * outer)), 2e6)):
        with pytest.raises(PetganError, match="cannot tell what lies round it"):
            correct([Sinogram(values, FLAT)], ATTENUATION, 0)
    (frame,) = correct(frames, replace(ATTENUATION, skull=False, cold_rim_mm=wall_mm), 0).frames
    assert frame.corrected.sum() == pytest.approx(lines.sum(), rel=0.03)


def test_a_warm_scalp_shows_the_skull_by_its_dip():
    lines = shells((12, -18), (0, 0.9), (7, 0.5), (15, 1.0)) * head_lines()[1]
    result = correct([Sinogram(noisy(lines, 2e6), FLAT)], ATTENUATION, 0)
    assert result.attenuation.values.max() == pytest.approx(0.143, rel=0.02)


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("also", [(), ("--correct", "motion")])
def test_an_estimated_map_completes_the_calibration(tmp_path, frames, also):
    lines, survival = head_lines()
    done = frozenset(PHYSICAL) - {Correction.ATTENUATION} | {Correction.DECAY}
    info = ScanInfo(resolution_fwhm_mm=0.0, duration_s=50.0, branching_fraction=0.8, corrections=done)
    stacks = [Sinogram(noisy(lines * survival, 2e6, n), FLAT, replace(info, frame_start_s=50.0 * n)) for n in (0, 1)]
    write_stir(tmp_path / "a.hs", stacks[:frames])
    asked = ("--method", "fbp", "--matrix", 96, "--correct", "attenuation", "--calibration", 4000, *also)
    assert "not applied" not in run("reconstruct", tmp_path / "a.hs", "-o", tmp_path / "out", *asked)
    image, lps = in_lps(tmp_path / "out/image.nii.gz")
    assert record(tmp_path / "out/image.json")["Units"] == "Bq/mL"
    assert image[np.linalg.norm(lps[..., :2] - (12, -18), axis=-1) < 40].mean() == pytest.approx(100, rel=0.05)


def test_attenuation_is_refused_where_it_would_mislead(tmp_path):
    lines, survival = head_lines()
    lungs = [((side * 70, 0), (45, 60), -1.0) for side in (-1, 1)]
    chest = stack(FLAT, ((0, 0), (165, 110)), *lungs)
    for values, info, cause in (
        (lines * survival, {"corrections": frozenset({Correction.ATTENUATION})}, "already corrected"),
        (lines, {}, "look corrected for attenuation already"),
        (chest * np.exp(-0.0096 * chest), {}, "too large for a head"),
        (stack(FLAT, ((20, 0), (4, 4))), {}, "no outline"),
        (stack(FLAT, ((60, 0), (8, 8)), ((-40, 50), (8, 8)), ((-30, -60), (8, 8))), {}, "does not fill its outline"),
    ):
        header = written(tmp_path, noisy(values, 2e6), **info)
        message = refusal("reconstruct", header, "-o", tmp_path / "out", "--correct", "attenuation")
        assert cause in message and "a.hs" in message


def moved_balls(move):
    """On the axes of a scanner with the patient head first and supine, where planes count toward the feet."""
    rotation = Rotation.from_euler("xyz", move[:3], degrees=True)
    return [((rotation.apply(centre) + move[3:]) * (1, 1, -1), radius, value) for centre, radius, value in BALLS]


def ball_lines(move=(0,) * 6, balls=slice(None)):
    angles, z = DEEP.angles_rad[:, None], centres_mm(DEEP.planes, DEEP.plane_mm)[:, None, None]
    lines = 0
    for (x0, y0, z0), radius, value in moved_balls(move)[balls]:
        offset = DEEP.s_mm - x0 * np.cos(angles) - y0 * np.sin(angles)
        lines += 2 * value * np.sqrt(np.maximum(radius**2 - offset**2 - (z - z0) ** 2, 0))
    return np.float32(lines)


def ball_frames(moves, counts=3e6):
    timed = ScanInfo(duration_s=60.0, corrections=frozenset({Correction.FRAME_LENGTH}))
    return [
        Sinogram(noisy(ball_lines(move), counts, n), DEEP, replace(timed, frame_start_s=60.0 * n))
        for n, move in enumerate(moves)
    ]


def trace(out):
    with (out / "motion.csv").open(encoding="utf-8-sig", newline="") as file:
        columns = ("rx_deg", "ry_deg", "rz_deg", "tx_mm", "ty_mm", "tz_mm")
        return np.float64([[row[name] for name in columns] for row in csv.DictReader(file)])


def test_frames_are_traced_and_brought_to_one_pose(tmp_path):
    moves = np.array([(0, 0, 0, 0, 0, 0), (10, -4, 6, -10, 3, 5), (-3, 8, -10, 4, 10, -8)], float)
    frames = ball_frames(moves)
    write_stir(tmp_path / "a.hs", frames)
    run("reconstruct", tmp_path / "a.hs", "-o", tmp_path / "out", "--method", "fbp", "--correct", "motion")
    assert np.abs(trace(tmp_path / "out") - moves).max() < 0.5
    assert (tmp_path / "out/motion.png").is_file()
    before, still = np.mean([frame.values for frame in frames], 0), noisy(ball_lines(), 9e6)
    (combined,) = correct(frames, MOTION, 0).frames
    before, after, still = (misfit(values, ball_lines()) for values in (before, combined.corrected, still))
    assert before - after > 0.8 * (before - still)
    (combined,) = correct(frames, replace(MOTION, reference_frame=2), 0).frames
    assert misfit(combined.corrected[4:-4], ball_lines(moves[1])[4:-4]) < 1.5 * still


def test_still_frames_and_an_empty_one_are_only_summed():
    frames = ball_frames(np.zeros((4, 6)), 3e5)
    frames[2] = replace(frames[2], values=0 * frames[2].values)
    result = correct(frames, MOTION, 0)
    assert np.allclose(result.frames[0].corrected, np.mean([frame.values for frame in frames], 0), atol=1e-3)
    assert np.isnan(result.trace[2].rx_deg) and Correction.MOTION not in result.frames[0].info.corrections


def test_frames_of_rates_count_by_their_length():
    frames = ball_frames(np.zeros((2, 6)))
    frames[1] = replace(frames[1], values=3 * frames[1].values, info=replace(frames[1].info, duration_s=180.0))
    (combined,) = correct(frames, MOTION, 0).frames
    assert combined.corrected.sum() == pytest.approx(2.5 * ball_lines().sum(), rel=0.01)
    assert combined.info.duration_s == 240


def test_frames_of_counts_add_up():
    infos = [ScanInfo(duration_s=60.0), ScanInfo(frame_start_s=60.0, duration_s=180.0)]
    frames = [Sinogram(noisy(ball_lines() * info.duration_s, 3e6), DEEP, info) for info in infos]
    (combined,) = correct(frames, MOTION, 0).frames
    assert misfit(combined.corrected, frames[0].values + frames[1].values) < 1e-5


def test_the_bed_stays_while_the_head_moves():
    still, move = np.pad(ball_map().mu_per_mm, ((0, 0), (20, 20), (20, 20))), np.eye(4)
    still[:, 105:107, 20:100], move[2, 3] = 0.02, 10
    after = moved_map(AttenuationMap(still, 2.5), move, whole_field(DEEP), DEEP).mu_per_mm
    assert after[:, 100:] == pytest.approx(still[:, 100:])
    assert misfit(after[:, :100], np.roll(still[:, :100], 4, 2)) < 1e-3


def test_detail_that_the_image_misses_is_rotated_back_too(monkeypatch):
    monkeypatch.setattr(turn, "blur", lambda image, *_: 0 * image)
    still, rotated = (stack(FLAT, *as_ellipses((((60, 10), 5, 1.0),), degrees)) for degrees in (0, 20))
    poses = Pose(0.1), Pose(0.9, np.radians(20))
    assert misfit(turn.undo_poses(Sinogram(0.1 * still + 0.9 * rotated, FLAT), poses, 0).corrected, still) < 0.2


def test_list_mode_is_cut_into_frames_and_traced(tmp_path):
    sampling, rng, words = Sampling(rings=13, span=1, reach=1, views=56, bins=96), np.random.default_rng(0), []
    moves = np.array([(0, 0, 0, 0, 0, 0), (0, 0, 0, 0, 0, 0), (0, 0, 7, -6, 4, 2)], float)
    for n, move in enumerate(moves):
        lines = sampling.project(moved_balls(move)).ravel()
        events = rng.permutation(np.repeat(np.arange(lines.size), rng.poisson(lines * 1e6 / lines.sum())))
        for second, part in enumerate(np.array_split(events, 20)):
            words += [[(1 << 31) + 1000 * (20 * n + second)], (1 << 30) + part]
    np.concatenate([*words, [(1 << 31) + 59_999]]).astype("<u4").tofile(tmp_path / "a.l")
    (tmp_path / "a.l.hdr").write_text(header_text(listmode_keys(sampling, "a.l")), encoding="utf-8")
    run("reconstruct", tmp_path / "a.l", "-o", tmp_path / "out", "--method", "fbp", "--correct", "motion")
    assert np.abs(trace(tmp_path / "out") - moves).max() < 0.5


@pytest.mark.parametrize("geometry", [FLAT, replace(FLAT, bins=161, first_view_rad=0.1, arc_radius_mm=300.0)])
def test_given_moves_are_undone_and_their_opposites_are_not(geometry):
    still = stack(geometry, *as_ellipses())
    data = 0.6 * still + 0.25 * stack(geometry, *as_ellipses(degrees=14, shift=(6, -3)))
    data += 0.15 * stack(geometry, *as_ellipses(degrees=-9))

    def error(*turns):
        (result,) = correct([Sinogram(data, geometry)], replace(MOTION, turns=turns), 0).frames
        return misfit(result.corrected, still) / misfit(data, still)

    assert error(Turn(14, 0.25, (6, -3)), Turn(-9, 0.15)) < 0.25
    assert error(Turn(-14, 0.25, (-6, 3)), Turn(9, 0.15)) > 1


def test_every_projector_is_built_on_the_chosen_device(monkeypatch):
    devices, build = set(), SparseRows.of
    monkeypatch.setattr(SparseRows, "of", lambda *given: devices.add(given[-1]) or build(*given))
    head = Sinogram(np.multiply(*head_lines()), FLAT)
    estimate_attenuation(head, 0, ATTENUATION, "cpu:0")
    correct([head], replace(MOTION, turns="10,0.3"), 0, device="cpu:0")
    correct(ball_frames([(0,) * 6, (0, 0, 8, 5, 0, 0)]), MOTION, 0, device="cpu:0")
    assert devices == {"cpu:0"}


def ball_map():
    z, y, x = np.ix_(centres_mm(DEEP.planes, DEEP.plane_mm), *[centres_mm(80, 2.5)] * 2)
    return AttenuationMap(np.float32(0.0096 * (x**2 + (y - 4) ** 2 + z**2 < 70**2)), 2.5)


def test_the_map_moves_with_the_head():
    moves = [(0,) * 6, (0, 0, 0, 9, -6, 0)]
    paths = [0.0096 * ball_lines(move, slice(1)) for move in moves]
    frames = [replace(f, values=f.values * np.exp(-own)) for f, own in zip(ball_frames(moves, 3e7), paths, strict=True)]
    (with_map,) = correct(frames, MOTION, 0, ball_map()).frames
    (without,) = correct([replace(f, values=f.values * np.exp(paths[0])) for f in frames], MOTION, 0).frames
    assert misfit(with_map.corrected, ball_lines()) < 0.6 * misfit(without.corrected, ball_lines())


def test_aligned_frames_keep_their_times_and_their_levels(tmp_path):
    moves, levels = [(0,) * 6, (0,) * 6, (4, -3, 9, -8, 5, 3)], (1, 2, 3)
    frames = [replace(f, values=f.values * level) for f, level in zip(ball_frames(moves), levels, strict=True)]
    write_stir(tmp_path / "a.hs", frames)
    asked = ("--method", "fbp", "--matrix", 64, "--correct", "motion", "--align-frames")
    run("reconstruct", tmp_path / "a.hs", "-o", tmp_path / "out", *asked)
    image, lps = in_lps(tmp_path / "out/image.nii.gz")
    assert record(tmp_path / "out/image.json")["FrameTimesStart"] == [0, 60, 120]
    assert np.abs(trace(tmp_path / "out") - moves).max() < 0.5
    for centre, radius, value in BALLS[1:]:
        assert image[np.linalg.norm(lps - centre, axis=-1) < radius - 5].mean(0) == pytest.approx(
            np.multiply(levels, 1 + value), rel=0.06
        )
    one = ("reconstruct", written(tmp_path, ball_lines(), DEEP), "-o", tmp_path / "one", *asked)
    assert "none to align" in refusal(*one)


@pytest.fixture(scope="module")
def subject():
    return brain(SinogramGeometry(17, 112, 128, 2.0, 2.05), np.random.default_rng(7)).subject()


def scan(subject, degrees=0.0, share=0.3, trues_per_plane=2e6):
    poses = (Pose(1 - share), Pose(share, np.radians(degrees))) if degrees else (Pose(),)
    protocol = Protocol(subject.geometry, 4.4, 17 * trues_per_plane, 0.3, 0.2, poses)
    return subject.scan(protocol, np.random.default_rng(0)).corrected


def learned(sinogram):
    return reconstruct(sinogram, Grid(128, 2.0), Gan(psf_fwhm_mm=4.4)).values


def test_a_turn_is_found_blind_and_undone(subject):
    moved = scan(subject, -11)
    (result,) = correct([moved], MOTION, 4.4).frames
    truth = subject.on_grid(Grid(128, 2.0))
    still, before, after = (misfit(learned(sinogram), truth) for sinogram in (scan(subject), moved, result))
    assert before - after > 0.35 * (before - still)
    evidence = find_turn(scan(subject, 13, 0.2).values, subject.geometry)
    assert evidence.convincing and np.degrees(evidence.pose.turn_rad) == pytest.approx(13, abs=1)
    assert evidence.pose.share == pytest.approx(0.2, abs=0.06)


def test_weak_evidence_changes_nothing(subject):
    spots = [((57 * np.cos(k), 57 * np.sin(k)), (5 + 2 * k, 5 + 2 * k), 7.0) for k in range(6)]
    phantom = Sinogram(stack(FLAT, ((0, 0), (140, 110)), *spots), FLAT)
    for sinogram in (scan(subject), scan(subject, 9, 0.3, 2e4), phantom, replace(phantom, values=0 * phantom.values)):
        (result,) = correct([sinogram], MOTION, 4.4).frames
        assert np.array_equal(result.values, sinogram.values) and "No motion was corrected" in result.info.notes[-1]


def test_cavities_and_a_wedge_stay_cold_in_the_learned_image(subject):
    rng, grid = np.random.default_rng(1), Grid(128, 2.0)
    wedged, _ = cut_wedge(subject.images()[0], 25, 10, rng)
    holed, _ = cut_cavities(wedged, 4, 14, 10, rng)
    image = learned(scan(replace(subject, activity=holed.values), trues_per_plane=4e5))
    whole, wedged, holed = (subject.on_grid(grid, v) for v in (subject.activity, wedged.values, holed.values))
    for before, after in ((whole, wedged), (wedged, holed)):
        emptied = (after < 0.01) & (before > 0.2)
        assert image[emptied].sum() < 0.3 * before[emptied].sum()


@pytest.mark.parametrize("text", ["10,0.3", "10, 30%", "10 30 %", "+10:.3", "10\u00b0,30%", "10;0.3;0;0"])
def test_turns_as_users_type_them(text):
    assert parse_turn(text) == Turn(10, 0.3)


@pytest.mark.parametrize("text", ["10", "10,30", "ten,0.3", "nan,0.3", "10,0.3,4", ""])
def test_unclear_turns_are_refused(text):
    with pytest.raises(PetganError, match="`turns`"):
        parse_turn(text)

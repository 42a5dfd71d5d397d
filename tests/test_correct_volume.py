"""`--correct` on 3D list mode from the photon Monte Carlo, and the operators that it adds."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from simulated import in_lps, record, run

from petgan.core.data import Additive, Events, Product, ProjectionData, Uniform
from petgan.core.geometry import Grid, Pose, SinogramGeometry, centres_mm
from petgan.core.segments import Layout, siemens_segments
from petgan.core.sinogram import ScanInfo, Statistics
from petgan.corrections.motion.merging import merged
from petgan.operators.rigid import pose_matrix
from petgan.operators.support import Lattice, Support
from petgan.recon.moving import Warp

SPOTS = ((34, -18, 6), (-30, -24, -8), (-14, 36, 8), (24, 30, -6))  # LPS
MOVE = (6, -4, 14, -9, 7, 4)
SCANNER = ("--list-mode", "--scanner", "mct", "--planes", 39, "--bins", 96, "--views", 56, "--duration", 40)
QUICK = ("--method", "osem", "--matrix", 64, "--pixel-size", 3)


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """A water cylinder with hot spots, which moves halfway through its scan."""
    folder, axis = tmp_path_factory.mktemp("moved"), centres_mm(80, 2.0)
    lps = np.stack(np.meshgrid(-axis, -axis, axis, indexing="ij"), -1)
    body = np.clip((60 - np.hypot(lps[..., 0], lps[..., 1])) / 2 + 0.5, 0, 1)
    spots = sum(np.linalg.norm(lps - spot, axis=-1) < 11 for spot in SPOTS)
    for name, values in (("a.nii", body + 7 * spots), ("mu.nii", 0.096 * body), ("plain.nii", body)):
        nib.save(nib.Nifti1Image(np.float32(values), nib.affines.from_matvec(2 * np.eye(3), [-79] * 3)), folder / name)
    asked = ("--mu-map", folder / "mu.nii", "--rigid", ",".join(map(str, MOVE)), "--counts", "300k")
    run("simulate", folder / "a.nii", "-o", folder / "scan", *SCANNER, *asked)
    return folder


def reconstructed(scan, out, *options, iterations=2):
    """The image over the truth's level, and where its voxels lie."""
    run(
        "reconstruct",
        scan / "scan.l",
        "--norm",
        scan / "scan.n",
        "-o",
        out,
        *QUICK,
        "--iterations",
        iterations,
        *options,
    )
    image, lps = in_lps(out / "image.nii.gz")
    return image / record(scan / "simulation.json")["bq_per_ml"], lps


def spot_means(image, lps):
    return np.array([image[np.linalg.norm(lps - spot, axis=-1) < 7].mean(0) for spot in SPOTS])


def sides(image, lps):
    """The background on the side that the cylinder moved toward, and on the other."""
    plain = (np.linalg.norm(lps[..., None, :] - SPOTS, axis=-1).min(-1) > 19) & (np.abs(lps[..., 2]) < 25)
    plain &= np.hypot(lps[..., 0], lps[..., 1]) < 52
    return np.array([image[plain & (sign * (lps[..., :2] @ MOVE[3:5]) > 150)].mean(0) for sign in (1, -1)])


@pytest.mark.parametrize("more", [(), ("--align-frames",), ("--rebin", "fore")])
def test_a_moved_subject_comes_back_to_its_first_pose_with_its_map(moved, tmp_path, more):
    scan = moved / "scan"
    image, lps = reconstructed(
        scan, tmp_path, "--mu-map", moved / "mu.nii", "--correct", "motion", "--frames", "4x10s", *more
    )
    facts = record(tmp_path / "image.json")
    assert ("3D TOF" in facts["ReconMethodName"]) == ("--rebin" not in more) and facts["DataMisfit"] < 1.15
    assert {"motion", "scatter"} < set(facts["CorrectionsApplied"]) and facts["FrameDuration"] in ([40], [10] * 4)
    if "--align-frames" in more:
        image = image[..., 2:].mean(-1)
    near, far = sides(image, lps)
    assert facts["Units"] == "Bq/mL" and (near, far) == pytest.approx((1, 1), rel=0.08)
    assert spot_means(image, lps).mean() == pytest.approx(8, rel=0.1)


def test_a_given_move_within_one_frame_is_modelled_in_3d(moved, tmp_path):
    asked = ("--mu-map", moved / "mu.nii", "--rigid", "0,0,40,0,0,0", "--counts", "150k")
    run("simulate", moved / "a.nii", "-o", tmp_path / "scan", *SCANNER, *asked)
    known = ("--mu-map", moved / "mu.nii", "--correct", "motion", "--turn", "40,0.5", "--frames", "40s")
    image, lps = reconstructed(tmp_path / "scan", tmp_path / "out", *known, iterations=5)
    assert spot_means(image, lps).mean() > 6.5 * sides(image, lps).mean()  # 4.5 if nothing is done


def test_raw_data_reach_their_true_bq_per_ml_with_a_given_or_an_estimated_map(moved, tmp_path):
    scan, levels = tmp_path / "scan", []
    run("simulate", moved / "plain.nii", "-o", scan, *SCANNER, "--mu-map", moved / "mu.nii", "--counts", "150k")
    estimated = ("--correct", "attenuation")
    for n, asked in enumerate((("--mu-map", moved / "mu.nii"), estimated, (*estimated, "--rebin", "ssrb"))):
        levels.append(sides(*reconstructed(scan, tmp_path / f"{n}", *asked)).mean())
        assert {"attenuation", "scatter"} < set(record(tmp_path / f"{n}/image.json")["CorrectionsApplied"])
    assert levels == pytest.approx([1] * 3, rel=0.04)


@pytest.mark.parametrize("dead_time", [False, True])
def test_merged_frames_keep_every_count_and_sum_their_terms(dead_time):
    layout = Layout(SinogramGeometry(5, 4, 6, 2.0, 2.0), siemens_segments(3, 3, 2), 3, 400.0)
    rng, frames = np.random.default_rng(0), []
    norm = Uniform(rng.random((1, 4, 6), np.float32))
    for n in (1, 2, 3):
        own = {"dead time": Uniform(rng.random((1, 4, 6), np.float32))} if dead_time else {}
        data = ProjectionData(
            layout, ScanInfo(duration_s=n), Statistics.POISSON, Uniform.of(n), lambda n=n: iter([Events(np.arange(n))])
        )
        data = replace(data, factors={"normalisation": norm, **own}, additive={"randoms": Additive(Uniform.of(n / 10))})
        frames.append(data.scaled(1 / n**2, "frame length"))
    total, segment = merged(frames), layout.segments[1]
    assert sum(len(part.addresses) for part in total.events()) == total.prompts(segment) == 6
    assert total.additive["randoms"].read(segment) == pytest.approx(0.6)
    assert Product(total.detection)(segment) == pytest.approx(
        sum(Product(f.detection)(segment) for f in frames), rel=1e-5
    )


def test_a_warp_moves_a_blob_as_told_and_has_an_exact_adjoint():
    lattice = Lattice(Grid(40, 2.0), Support((30.0,) * 16), SinogramGeometry(1, 8, 64, 3.0, 2.0))
    move = pose_matrix(Pose(1, np.radians(90), (3, -5)))
    move[0, 3] = 4
    warp = Warp.of(((0.25, np.eye(4)), (0.75, move)), lattice, 11, "cpu")
    points = np.stack(np.broadcast_arrays(*lattice.xy_mm.T[..., None], centres_mm(11, 3.0)), -1)
    blob = torch.from_numpy(np.exp(-np.square(points - (12, 0, -2)).sum(-1) / 18, dtype=np.float32))
    centre = np.average(points, (0, 1), warp.forward(blob).numpy())
    assert centre == pytest.approx(0.25 * np.array([12, 0, -2]) + 0.75 * np.array([3, 7, 2]), abs=0.05)
    one, other = torch.rand(2, *blob.shape, generator=torch.Generator().manual_seed(0))
    assert float((warp.forward(one) * other).sum()) == pytest.approx(float((one * warp.adjoint(other)).sum()), rel=1e-5)

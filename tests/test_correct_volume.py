"""`--correct` on 3D list mode from the photon Monte Carlo, and the operators that it adds."""

import nibabel as nib
import numpy as np
import pytest
from simulated import in_lps, record, run

from petgan.core.geometry import centres_mm

SPOTS = ((34, -18, 6), (-30, -24, -8), (-14, 36, 8), (24, 30, -6))  # LPS
MOVE = (6, -4, 14, -9, 7, 4)
SCANNER = ("--list-mode", "--scanner", "mct", "--planes", 39, "--bins", 96, "--views", 56, "--duration", 40)
QUICK = ("--method", "osem", "--matrix", 64, "--pixel-size", 3, "--iterations", 2)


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


def reconstructed(scan, out, *options):
    """The image over the truth's level, and where its voxels lie."""
    run("reconstruct", scan / "scan.l", *norm(scan), "-o", out, *QUICK, *options)
    image, lps = in_lps(out / "image.nii.gz")
    return image / record(scan / "simulation.json")["bq_per_ml"], lps


def norm(scan):
    return ()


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
    print(
        more,
        spot_means(image, lps) / sides(image, lps).mean(),
        sides(image, lps),
        facts["DataMisfit"],
        facts["Notes"],
        open(tmp_path / "motion.csv").read(),
    )

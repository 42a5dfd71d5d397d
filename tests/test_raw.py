"""A scanner's raw export to Bq/mL, on list mode from the photon Monte Carlo."""

import shutil

import nibabel as nib
import numpy as np
import pytest
from ball_scan import petgan
from siemens_scan import Sampling, centroid, write_set, write_sinogram
from simulated import record, run
from test_correct_volume import QUICK, SCANNER, SPOTS, reconstructed, spot_means

import petgan as api
from petgan.core.geometry import centres_mm


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    """A water cylinder with four spots of eight times its activity."""
    folder, axis = tmp_path_factory.mktemp("raw"), centres_mm(80, 2.0)
    lps = np.stack(np.meshgrid(-axis, -axis, axis, indexing="ij"), -1)
    body = np.clip((60 - np.hypot(lps[..., 0], lps[..., 1])) / 2 + 0.5, 0, 1)
    spots = sum(np.linalg.norm(lps - spot, axis=-1) < 11 for spot in SPOTS)
    for name, values in (("a.nii", body + 7 * spots), ("mu.nii", 0.096 * body)):
        nib.save(nib.Nifti1Image(np.float32(values), nib.affines.from_matvec(2 * np.eye(3), [-79] * 3)), folder / name)
    run(
        "simulate", folder / "a.nii", "-o", folder / "scan", *SCANNER, "--mu-map", folder / "mu.nii", "--counts", "400k"
    )
    return folder / "scan"


def level(scan, out, *options):
    """The mean over the truth's, away from the end planes; the spots' mean; and the sidecar."""
    image, lps = reconstructed(scan, out, "--mu-map", scan / "mu_map.nii.gz", *options, iterations=3)
    middle = (np.hypot(lps[..., 0], lps[..., 1]) < 72) & (np.abs(lps[..., 2]) < 25)
    true_mm3 = np.pi * 60**2 * len(np.unique(lps[middle][:, 2])) * 2.027 + 7 * 4 * 4 / 3 * np.pi * 11**3
    return image[middle].sum(0) * 9 * 2.027 / true_mm3, spot_means(image, lps).mean(), record(out / "image.json")


@pytest.fixture(scope="module")
def usual(scan, tmp_path_factory):
    out = tmp_path_factory.mktemp("usual") / "out"
    return out, *level(scan, out)


def test_scatter_is_estimated_reported_and_drawn(scan, usual):
    (out, total, _, facts), (counted,) = usual, record(scan / "simulation.json")["frames"]
    assert (facts["Units"], facts["ReconMethodName"]) == ("Bq/mL", "3D TOF OSEM")
    assert total == pytest.approx(1, abs=0.03)
    fraction = 100 * counted["scatter"] / (counted["scatter"] + counted["trues"])
    assert facts["ScatterFraction"] == pytest.approx([fraction], rel=0.15)
    assert (out / "scatter.png").exists()


def test_without_scatter_the_image_is_not_in_becquerels(scan, tmp_path):
    _, _, facts = level(scan, tmp_path, "--scatter", "none")
    assert "scatter" in facts["CorrectionsMissing"] and facts["Units"] != "Bq/mL"


@pytest.mark.parametrize(("options", "name"), [(("--no-tof",), "3D OSEM"), (("--rebin", "ssrb"), "2D OSEM")])
def test_the_other_paths_give_the_same_level(scan, tmp_path, options, name):
    total, _, facts = level(scan, tmp_path, *options)
    assert (facts["ReconMethodName"], total) == (name, pytest.approx(1, abs=0.04))


def test_the_timing_resolution_can_be_given(scan, usual, tmp_path):
    assert level(scan, tmp_path, "--tof-fwhm", 350)[2]["DataMisfit"] > usual[3]["DataMisfit"] + 0.3


@pytest.mark.parametrize("wrong", ["TOF bins are reversed", "they are swapped"])
def test_list_mode_with_a_wrong_sign_gives_the_right_image(scan, usual, tmp_path, wrong):
    copy = shutil.copytree(scan, tmp_path / "scan")
    words, layout = np.fromfile(scan / "scan.l", "<u4"), api.open_scan(scan / "scan.l").layout
    events, size = words >> 31 == 0, layout.geometry.views * layout.geometry.bins
    (block, plane), line = np.divmod(words[events] % 2**30 // size, layout.planes), words[events] % 2**30 % size
    if "TOF" in wrong:
        block = np.array([0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 13])[block]
    else:
        plane = np.concatenate([np.arange(layout.planes)[layout.stored(s.opposite)] for s in layout.segments])[plane]
    words[events] = words[events] // 2**30 * 2**30 + (block * layout.planes + plane) * size + line
    words.tofile(copy / "scan.l")
    total, spots, facts = level(copy, tmp_path / "out")
    assert any(wrong in note for note in facts["Notes"])
    assert (total, spots) == pytest.approx(usual[1:3], rel=0.01)


def test_short_frames_and_thinned_scans_keep_the_level(scan, tmp_path):
    totals, _, facts = level(scan, tmp_path / "frames", "--frames", "4s,36s")
    assert totals == pytest.approx([1, 1], abs=0.07) and len(facts["ScatterFraction"]) == 2
    assert level(scan, tmp_path / "thin", "--keep", 0.25)[0] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("method", ["gan", "osem"])
def test_a_frame_with_almost_no_counts_gives_a_finite_image(scan, tmp_path, method):
    files = "--norm", scan / "scan.n", "--mu-map", scan / "mu_map.nii.gz", "--frames", "1ms,39s", "--keep", 0.2
    run("reconstruct", scan / "scan.l", *files, *QUICK[2:], "--method", method, "-o", tmp_path)
    assert np.isfinite(nib.load(tmp_path / "image.nii.gz").get_fdata()).all()


def test_a_stack_method_without_rebinning_and_a_job_too_large_are_refused(scan, tmp_path, monkeypatch):
    done = petgan("reconstruct", scan / "scan.l", "-o", tmp_path / "a", "--method", "fbp", "--rebin", "none")
    assert done.exit_code == 1 and "Leave out --rebin none" in done.output
    monkeypatch.setattr("petgan.recon.volume.memory_bytes", lambda: 1e6)
    done = petgan("reconstruct", scan / "scan.l", "-o", tmp_path / "a", *QUICK)
    assert done.exit_code == 1 and "--rebin fore" in done.output and not (tmp_path / "a").exists()


@pytest.mark.parametrize("position", ["HFS", "FFS"])
def test_3d_beds_are_stitched_with_a_spot_in_their_overlap(tmp_path, position):
    sampling, headers = Sampling(rings=12, span=3, reach=7, views=56, bins=96, bin_mm=2), []
    for bed_mm in (20, 0):
        keys = {"start horizontal bed position (mm)": bed_mm, "%patient orientation": position}
        lines = sampling.project([((30, -20, bed_mm - 10), 6, 40.0)]) * sampling.ring_pairs()
        headers.append(write_sinogram(tmp_path / f"bed{bed_mm}.s", sampling, np.float32(lines), keys=keys))
    options = api.ReconstructOptions(method="osem", matrix=64)
    both, one = (api.reconstruct(path, options) for path in (write_set(tmp_path / "a.mhdr", headers), headers[0]))
    assert both.kind == "3D" and len(both.image.values) > len(one.image.values)
    peak = one.image.affine_lps[:3] @ [*np.unravel_index(one.image.values.argmax(), one.image.values.shape)[::-1], 1]
    assert centroid(both.image, peak, 10) == pytest.approx(centroid(one.image, peak, 10), abs=0.5)
    assert both.image.values.sum() == pytest.approx(one.image.values.sum(), rel=0.03)

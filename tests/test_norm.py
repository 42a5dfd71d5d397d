"""The `.n` norm: against STIR's expansion of a real one, and on a simulated scanner of known activity."""

import json
import re
import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pydicom
import pytest
from siemens_scan import CRYSTALS, Sampling, petgan, whole, write_set, write_sinogram
from simulated import record, refusal, run
from test_simulate_list_mode import write_ball

from petgan.core.sinogram import Correction
from petgan.corrections.scan import LoadOptions, open_scan

SAMPLING = Sampling(rings=16, reach=15, views=168, bins=96)
QUICK = ("--method", "osem", "--iterations", 2, "--matrix", 40, "--pixel-size", 4)
LINEAR_S, QUADRATIC_S2 = -8.6e-7, -2.9e-14


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    ball, mu = write_ball(folder / "a.nii", (8, -6, 0), 50), write_ball(folder / "mu.nii", (8, -6, 0), 50, value=0.096)
    small = ("--list-mode", "--scanner", "mct", "--planes", 31, "--bins", 96, "--counts", "150k")
    run("simulate", ball, "-o", folder / "out", *small, "--mu-map", mu)
    return folder / "out"


def files(export):
    return "--norm", export / "scan.n", "--mu-map", export.parent / "mu.nii"


@pytest.fixture(scope="module")
def result(export):
    dosing = ("--weight", 70, "--dose", 140, "--uptake", 45)
    run("reconstruct", export / "scan.l", "-o", export / "result", *files(export), *QUICK, *dosing)
    return export / "result"


def edited(export, folder, old="", new=""):
    """A copy of the norm with dead time, and with a change to its header."""
    text, values = (export / "scan.n.hdr").read_text(encoding="utf-8"), np.fromfile(export / "scan.n", "<f4")
    values[-46:-30], values[-30:-14] = LINEAR_S, QUADRATIC_S2
    values.tofile(folder / "scan.n")
    assert re.search(old, text)
    (folder / "scan.n.hdr").write_text(re.sub(old, new, text), encoding="utf-8")
    return folder / "scan.n"


def test_a_real_norm_expands_as_in_stir(shared):
    data = open_scan(
        shared / "sinograms/mmr_listmode/small_listmode_file.l", LoadOptions(norm=shared / "mmr_norm/norm.n")
    ).measured()
    stir, found = np.load(shared / "mmr_norm/stir_span11_reference.npz"), whole(data, data.factors["normalisation"])
    assert np.allclose(found[stir["plane_index"]], stir["planes"], rtol=1e-5, atol=0)
    assert np.allclose(found.sum((1, 2), dtype="f8"), stir["plane_sums"], rtol=1e-5)
    assert data.info.calibration == pytest.approx(1.98459e7 * 2.0445)
    assert any("14.2 cps/kBq" in note for note in data.info.notes)
    assert any("no singles" in note for note in data.info.notes)  # its one such tag is a tally of lost events
    facts = json.loads(petgan("info", shared / "mmr_norm/norm.n", "--json").stdout)
    assert (facts["scanner"], facts["rings"], facts["calibration_factor"]) == ("Biograph mMR", 64, 1.98459e7)


def test_the_raw_export_gives_becquerels(export, result):
    values = nib.load(result / "image.nii.gz").get_fdata()
    assert record(result / "image.json")["Units"] == "Bq/mL"
    z_mm = (np.arange(31) - 15) * 2.027
    voxels = np.pi * (50**2 - z_mm[4:-4] ** 2).sum() / 4**2
    assert values[..., 4:-4].sum() / voxels == pytest.approx(nib.load(export / "truth.nii.gz").get_fdata().max(), 0.03)


@pytest.mark.parametrize("way", ["folder", "dicom", "joined", "joined dicom"])
def test_suv_from_a_dose_and_time_that_the_header_lacks(export, result, tmp_path, way):
    image, out = nib.load(result / "image.nii.gz"), result
    if "joined" in way:
        other, out = pydicom.dcmread(next((result / "dicom").iterdir())), tmp_path / "joined"
        other.TimezoneOffsetFromUTC = "+0100"
        other.save_as(tmp_path / "other.dcm")
        start = record(result / "image.json")["TimeZero"]
        minutes = int(start[:2]) * 60 + int(start[3:5]) + 60 - 45
        dosing = ("--dose", 140, "--injection-time", f"{minutes // 60}:{minutes % 60:02d}+01:00")
        run(
            "reconstruct",
            export / "scan.l",
            "-o",
            out,
            *files(export),
            *QUICK,
            *dosing,
            "--like",
            tmp_path / "other.dcm",
        )
    labels = np.zeros(image.shape, np.int16)
    labels[14:22, 17:25, 9:22] = 1
    nib.save(nib.Nifti1Image(labels, image.affine), tmp_path / "labels.nii")
    source = out / "dicom" if "dicom" in way else out
    run("stats", "roi", source, "--labels", tmp_path / "labels.nii", "--suv", "-o", tmp_path / "a.csv")
    mean = float(re.search(r",(?:suv_)?mean,([^,\s]+)", (tmp_path / "a.csv").read_text(encoding="utf-8"))[1])
    factor = 70e3 / 140e6 * 2 ** (45 * 60 / 6586.2)
    assert mean == pytest.approx(image.get_fdata()[labels > 0].mean() * factor, rel=2e-3)
    facts = json.loads(petgan("info", out / "dicom", "--json").stdout)
    assert facts["suv_factor"] == pytest.approx(factor, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--injection-time", "noon"), "hh:mm"),
        (("--injection-time", "2001-01-01 12:00"), "cannot be right"),
        (("--injection-time", "12:00", "--uptake", 60), "one of them"),
    ],
)
def test_an_unclear_injection_is_refused(export, tmp_path, options, cause):
    assert cause in refusal("import", export / "scan.l", "-o", tmp_path / "a.h5", *options)


def test_an_imported_scan_is_small_and_gives_the_same_image(export, result, tmp_path):
    run("import", export / "scan.l", "-o", tmp_path / "a.h5", *files(export))
    run("reconstruct", tmp_path / "a.h5", "-o", tmp_path / "out", *QUICK)
    found, wanted = (nib.load(folder / "image.nii.gz").get_fdata() for folder in (tmp_path / "out", result))
    assert np.abs(found - wanted).max() < 2e-3 * wanted.max()
    assert record(tmp_path / "out/image.json")["Units"] == "Bq/mL"
    assert (tmp_path / "a.h5").stat().st_size < (export / "scan.l").stat().st_size / 2


@pytest.mark.parametrize(("times", "believed"), [(1.2, True), (4, False), (0.1, False)])
def test_an_unbelievable_factor_gives_no_becquerels(export, tmp_path, times, believed):
    norm = edited(export, tmp_path, r"(counts\):=)(.*)", lambda found: f"{found[1]}{float(found[2]) * times}")
    info = open_scan(export / "scan.l", LoadOptions(norm=norm)).measured().info
    assert (bool(info.calibration), any("too far off" in note for note in info.notes)) == (believed, not believed)
    assert open_scan(export / "scan.l", LoadOptions(norm=norm, calibration=7)).measured().info.calibration == 7


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("system:=1104", "system:=2008", "Biograph mMR"),
        ("TX crystal DT parameter", "TOF effects", "'TOF effects' is unknown"),
        ("{672,16}", "{672,17}", "17 x 672, where the scan needs 16 x 672"),
        (r"bytes \[3\]:=\d+", "bytes [3]:=99999999", "too short"),
        ("difference:=15", "difference:=5", "ring difference"),
    ],
)
def test_a_wrong_norm_is_refused(export, tmp_path, old, new, cause):
    norm = edited(export, tmp_path, old if "\\" in old else re.escape(old), new)
    assert cause in refusal("reconstruct", export / "scan.l", "-o", tmp_path / "out", "--norm", norm)


@pytest.mark.parametrize("name", ["bare.n", "norm.dcm", "norm.ptd"])
def test_a_norm_is_read_in_any_wrapping(export, tmp_path, name):
    path, values = tmp_path / name, (export / "scan.n").read_bytes()
    wrapper = pydicom.Dataset()
    wrapper.SOPClassUID, wrapper.SOPInstanceUID = "1.3.12.2.1107.5.9.1", "1.2.3"
    wrapper.add_new(0x00291010, "OB", (export / "scan.n.hdr").read_bytes())
    if name == "norm.dcm":
        wrapper.add_new(0x7FE11010, "OB", values)
    wrapper.file_meta = pydicom.dataset.FileMetaDataset()
    wrapper.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    wrapper.save_as(path, enforce_file_format=True)
    path.write_bytes(values * (name != "norm.dcm") + path.read_bytes() * (name != "bare.n"))
    found, wanted = (open_scan(export / "scan.l", LoadOptions(norm=n)).measured() for n in (path, export / "scan.n"))
    assert np.array_equal(whole(found, found.factors["normalisation"]), whole(wanted, wanted.factors["normalisation"]))
    assert found.info.calibration == (None if name == "bare.n" else wanted.info.calibration)


def test_span_1_leaves_gap_rings_empty_and_adds_up_to_span_11(export, tmp_path):
    norm, fine = edited(export, tmp_path), replace(SAMPLING, span=1)
    values, start = np.fromfile(norm, "<f4"), 31 * 96 + 96 * 14 + 13 * CRYSTALS
    values[start : start + CRYSTALS] = 1  # as in a real file, a gap ring holds a filler
    values.tofile(norm)
    found = []
    for sampling in (fine, SAMPLING):
        path = write_sinogram(tmp_path / "a.s", sampling, np.ones((sum(sampling.table), 168, 96), np.int16))
        data = open_scan(path, LoadOptions(norm=norm)).measured()
        found.append(whole(data, data.factors["normalisation"]).sum((1, 2)))
    assert np.array_equal(found[0] > 0, fine.ring_pairs().ravel() > 0)
    assert found[0].sum() == pytest.approx(found[1][SAMPLING.ring_pairs().ravel() > 0].sum(), rel=2e-3)


def live_pairs(rates, plane):
    """In a plane of segment 0, crystal by crystal. The mCT has buckets of 4 blocks, 12 round each 14 rings."""
    per_block = np.reshape(rates, (2, 12))[np.arange(16) // 14][:, (np.arange(CRYSTALS) - 1) % CRYSTALS // 56] / 4
    live = 1 + LINEAR_S * per_block + QUADRATIC_S2 * per_block**2
    view, t = np.arange(336)[:, None], np.arange(96) - 48
    first, second = live[:, (view + t // 2) % CRYSTALS], live[:, (view - (t + 1) // 2 + 336) % CRYSTALS]
    rings = [ring for ring in range(16) if 0 <= plane - ring < 16 and abs(plane - 2 * ring) <= 5]
    return np.mean([first[ring] * second[plane - ring] for ring in rings], 0).reshape(168, 2, 96).mean(1)


def test_each_frame_has_the_dead_time_of_its_headers_singles(export, tmp_path):
    rates = [np.linspace(9e4, 11e4, 24), np.random.default_rng(0).uniform(1e5, 6e5, 24)]
    headers = []
    for number, frame in enumerate(rates):
        keys = {"%number of buckets": 24, "image relative start time (sec)": 60 * number, "!image duration (sec)": 60}
        keys |= {f"%bucket singles rate[{n + 1}]": rate for n, rate in enumerate(frame)}
        ones = np.ones((sum(SAMPLING.table), 168, 96), np.int16)
        headers.append(write_sinogram(tmp_path / f"{number}.s", SAMPLING, ones, keys=keys))
    scan = open_scan(write_set(tmp_path / "a.mhdr", headers), LoadOptions(norm=edited(export, tmp_path)))
    frames = [scan.measured(0), scan.measured(1)]
    assert frames[0].factors["normalisation"] is frames[1].factors["normalisation"]
    for data, frame in zip(frames, rates, strict=True):
        assert np.allclose(whole(data, data.factors[Correction.DEAD_TIME])[27], live_pairs(frame, 27), rtol=2e-4)


def test_list_mode_gives_each_frames_singles_in_tags(export, tmp_path):
    words, rates = np.fromfile(export / "scan.l", "<u4"), np.random.default_rng(0).integers(1e4, 3e4, (2, 24))
    ticks = np.flatnonzero(words >> 29 == 4)[::2000]
    tags = 5 << 29 | np.arange(24) << 19 | rates[(np.arange(len(ticks)) >= 150).astype(int)]
    tags = np.column_stack([tags, np.full(len(tags), 0xBC000003)])  # lost events
    np.insert(words, np.repeat(ticks + 1, 25), tags.ravel()).tofile(tmp_path / "scan.l")
    shutil.copy(export / "scan.l.hdr", tmp_path)
    options = LoadOptions(norm=edited(export, tmp_path), frames="0-100s,400.5-401s", keep=0.01)
    scan = open_scan(tmp_path / "scan.l", options)
    for number, frame in enumerate(rates):
        data = scan.measured(number)
        assert np.allclose(whole(data, data.factors[Correction.DEAD_TIME])[12], live_pairs(8 * frame, 12), rtol=1e-4)

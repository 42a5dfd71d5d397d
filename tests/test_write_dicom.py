"""The written series, judged by other people's readers."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as Picture

from petgan.core.errors import PetganError
from petgan.core.image import Image, to_patient
from petgan.core.sinogram import Correction, ScanInfo
from petgan.io import frame_store
from petgan.io.dicom import SeriesLabel, write_dicom
from petgan.io.dicom_study import dicom_text, in_study_zone, join_study, new_study
from petgan.io.nifti import nifti_series
from petgan.io.preview import write_preview
from petgan.io.sidecar import write_sidecar

FULL = ScanInfo(
    scanner="Biograph mCT",
    centre_lps_mm=(1.5, -120.0, -803.25),
    scan_start=datetime(2024, 3, 2, 0, 30),
    frame_start_s=0,
    duration_s=600,
    isotope="F-18",
    half_life_s=6586.2,
    branching_fraction=0.967,
    tracer="FDG",
    injected_bq=2e8,
    injection_time=datetime(2024, 3, 1, 23, 30),
    decay_factor=1.0319,
    corrections=frozenset(Correction),
    units="Bq/mL",
)
DYNAMIC = [replace(FULL, frame_start_s=start, duration_s=length) for start, length in ((0, 30), (30, 60), (90, 300))]
# The frames, and the scale of each.
CASES = {
    "bare": ([ScanInfo()], [1]),
    "calibrated": ([FULL], [2e4]),
    "feet first and prone": ([replace(FULL, patient_position="FFP")], [1]),
    "dynamic": (DYNAMIC, [0, 2e4, 50]),
    "dynamic and tiny": (DYNAMIC, [1e-4, 5e-4, 2e-4]),
    "faint beside hot": ([FULL], [np.float32([1e5, 1, 0, 1e-3, 30]).reshape(5, 1, 1)]),
    "faint and tiny": ([FULL], [np.float32([0.5, 1e-2, 1e-3, 1e-3, 0.1]).reshape(5, 1, 1)]),
    "zoned": ([replace(FULL, scan_start=FULL.scan_start.replace(tzinfo=UTC), injection_time=None)], [1e-3]),
    "dynamic and small": (DYNAMIC, [0.02, 0.1, 0.5]),
    "gated": ([FULL] * 3, [1, 2, 3]),
    "frames without times": ([ScanInfo()] * 3, [1, 2, 3]),
}


def tool(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("PETGAN_REQUIRE_VALIDATORS") else pytest.skip)(f"{name} is not installed")
    return name


def write(folder, infos, scales, subject="Müller^Zoë"):
    rng = np.random.default_rng(0)
    volumes = [scale * rng.uniform(-0.2, 1, (5, 12, 12)).astype("f4") for scale in scales]
    images = [to_patient(volume, 2.5, 2.027, info) for volume, info in zip(volumes, infos, strict=True)]
    study = new_study(subject, infos[0].scan_start, b"data")
    write_dicom(folder / "dicom", images, infos, study, SeriesLabel("OSEM2D 4i14s", "XYZ Gauss4.00", 901))
    with nifti_series(folder / "ours.nii.gz", len(images)) as writer:
        for image in images:
            writer.add(image)
    return images, sorted((folder / "dicom").iterdir())


@pytest.mark.parametrize("case", CASES)
def test_dciodvfy_finds_no_error(tmp_path, case):
    _, files = write(tmp_path, *CASES[case])
    for command in ([tool("dciodvfy"), files[0]], ["dciodvfy", files[-1]], [tool("dcentvfy"), *files]):
        done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=True)
        assert not [line for line in (done.stdout + done.stderr).splitlines() if line.startswith("Error")]


@pytest.mark.parametrize("case", CASES)
def test_dcm2niix_gives_our_nifti(tmp_path, case):
    write(tmp_path, *CASES[case])
    subprocess.run([tool("dcm2niix"), "-z", "n", "-o", tmp_path, "-f", "theirs", tmp_path / "dicom"], check=True)
    ours, theirs = (nib.as_closest_canonical(nib.load(tmp_path / name)) for name in ("ours.nii.gz", "theirs.nii"))
    np.testing.assert_allclose(theirs.affine, ours.affine, atol=1e-3)
    peaks = np.abs(ours.get_fdata()).max((0, 1, 2))
    assert theirs.shape == ours.shape
    assert (np.abs(theirs.get_fdata() - ours.get_fdata()) <= 1e-4 * peaks).all()


def test_itk_reads_both_formats_alike(tmp_path):
    (image,), files = write(tmp_path, [FULL], [1])
    for read in (sitk.ReadImage(list(map(str, files))), sitk.ReadImage(str(tmp_path / "ours.nii.gz"))):
        np.testing.assert_allclose(sitk.GetArrayFromImage(read), image.values, atol=2e-5)
        np.testing.assert_allclose(
            read.TransformContinuousIndexToPhysicalPoint((5.5, 5.5, 2)), FULL.centre_lps_mm, atol=1e-3
        )


def test_a_faint_slice_keeps_its_digits(tmp_path):
    (image,), files = write(tmp_path, *CASES["faint beside hot"])
    theirs = sitk.GetArrayFromImage(sitk.ReadImage(list(map(str, files)), sitk.sitkFloat32))
    for file, values, read in zip(map(pydicom.dcmread, files), image.values, theirs, strict=True):
        np.testing.assert_allclose(file.pixel_array * float(file.RescaleSlope), values, atol=2e-5 * values.max())
        np.testing.assert_allclose(read, values, atol=2e-5 * values.max())


def study_at(folder, day, time, zone=None):
    like = pydicom.dcmread(write(folder, [ScanInfo()], [1])[1][0])
    like.StudyDate, like.StudyTime, like.PatientWeight, like.PatientSize = day, time, "71.5", "1.8"
    if zone:
        like.TimezoneOffsetFromUTC = zone
    like.save_as(folder / "like.dcm")
    return folder / "like.dcm"


@pytest.mark.parametrize(
    ("day", "time", "zone", "written"),
    [
        ("20240302", "092000", "+1000", ("20240302", "093000", "083000", "+1000")),
        ("20240301", "195000", "-0330", ("20240301", "200000", "190000", "-0330")),
        ("20240302", "122000", None, ("20240301", "233000", "223000", "+0000")),  # 13 hours ahead
        ("20240302", "", None, ("20240301", "233000", "223000", "+0000")),
    ],
)
def test_a_header_in_utc_joins_a_local_study(tmp_path, day, time, zone, written):
    start = datetime(2024, 3, 1, 23, 30, tzinfo=UTC)
    study = join_study(new_study("s", start, b""), study_at(tmp_path, day, time, zone), start)
    info = in_study_zone(replace(FULL, scan_start=start, injection_time=start - timedelta(hours=1)), study)
    write_dicom(
        tmp_path / "d", [to_patient(np.ones((1, 4, 4), "f4"), 2, 2, info)], [info], study, SeriesLabel("", "", 1)
    )
    file = pydicom.dcmread(tmp_path / "d/petgan-00001.dcm")
    injected = file.RadiopharmaceuticalInformationSequence[0].RadiopharmaceuticalStartTime
    assert (file.SeriesDate, file.SeriesTime, injected, file.TimezoneOffsetFromUTC) == written
    write_sidecar(tmp_path / "s.json", [info], study, {})
    keys = json.loads((tmp_path / "s.json").read_text())
    assert (keys["TimeZero"].replace(":", ""), keys["TimeZone"]) == (written[1], f"{written[3][:3]}:{written[3][3:]}")
    assert (keys["InjectionStart"], keys["BodyWeight"], keys["PatientSize"]) == (-3600, 71.5, 1.8)
    assert (keys["TracerRadionuclide"], keys["InjectedRadioactivity"], keys["Manufacturer"]) == ("F18", 200, "n/a")


@pytest.mark.parametrize("zone", ["+0000", None])
def test_the_next_days_study_is_refused_in_any_zone(tmp_path, zone):
    start = datetime(2024, 3, 1, 9, 30, tzinfo=UTC)
    with pytest.raises(PetganError, match="another visit"):
        join_study(new_study("s", start, b""), study_at(tmp_path, "20240302", "090000", zone), start)


def test_timing_and_dose_give_an_suv_across_midnight(tmp_path):
    last = pydicom.dcmread(write(tmp_path, DYNAMIC, [1, 1, 1])[1][-1])
    tracer = last.RadiopharmaceuticalInformationSequence[0]
    assert (last.SeriesDate, last.SeriesTime, last.AcquisitionTime[:6]) == ("20240302", "003000", "003130")
    assert (tracer.RadiopharmaceuticalStartDateTime, tracer.RadionuclideTotalDose) == ("20240301233000", 2e8)
    assert (last.Units, last.DecayCorrection, list(last.SeriesType)) == ("BQML", "START", ["DYNAMIC", "IMAGE"])
    assert (last.ImageIndex, last.ActualFrameDuration, last.FrameReferenceTime) == (15, 300_000, 240_000)


@pytest.mark.parametrize(
    ("done", "terms"),
    [
        ({Correction.DECAY, Correction.RANDOMS}, ["DECY", "RAN"]),
        ({Correction.ATTENUATION, Correction.SCATTER}, ["ATTN", "SCAT"]),
    ],
)
def test_only_the_corrections_that_were_made_are_claimed(tmp_path, done, terms):
    info, decayed = replace(FULL, corrections=frozenset(done)), "DECY" in terms
    file = pydicom.dcmread(write(tmp_path, [info], [1])[1][0])
    assert (list(file.CorrectedImage), file.get("DecayFactor")) == (terms, 1.0319 if decayed else None)
    write_sidecar(tmp_path / "s.json", [info], file, {})
    keys = json.loads((tmp_path / "s.json").read_text())
    assert (keys["ImageDecayCorrected"], keys["AttenuationCorrection"]) == (decayed, "none" if decayed else "applied")


@pytest.mark.parametrize(("position", "words"), [("FFP", ("feet-first", "prone")), ("HFS", ("headfirst", "supine"))])
def test_the_patients_position_is_coded(tmp_path, position, words):
    file = pydicom.dcmread(write(tmp_path, [replace(FULL, patient_position=position)], [1])[1][0])
    lying = file.PatientOrientationCodeSequence[0].PatientOrientationModifierCodeSequence[0]
    assert (file.PatientGantryRelationshipCodeSequence[0].CodeMeaning, lying.CodeMeaning) == words


def test_the_preview_is_hung_as_its_letters_say(tmp_path):
    values = np.ones((20, 20, 20), "f4")
    values[9:, :11, 9:] = 2  # superior, anterior and left
    write_preview(tmp_path / "p.png", Image(values, np.eye(4)))
    panels = np.asarray(Picture.open(tmp_path / "p.png"))[48:408, : 3 * 408].reshape(360, 3, 408)[:, :, 24:384]
    for view, hot in enumerate([(0, 1), (0, 1), (0, 0)]):  # the row and column of the dark corner
        corners = panels[60::240, view, 60::240]
        assert np.argwhere(corners < 50).tolist() == [list(hot)]


def test_nothing_is_claimed_for_a_bare_scan(tmp_path):
    first = pydicom.dcmread(write(tmp_path, [ScanInfo()], [1])[1][0])
    assert (first.Units, first.DecayCorrection, first.CorrectedImage, first.StudyDate) == ("PROPCNTS", "NONE", "", "")
    assert not first.RadiopharmaceuticalInformationSequence
    assert first.PatientID == "Müller^Zoë"
    assert "RESEARCH" in first.SeriesDescription


def test_like_joins_the_study_but_not_its_frame_of_reference(tmp_path):
    other = pydicom.dcmread(write(tmp_path, [FULL], [1])[1][0])
    own = new_study("mine", FULL.scan_start, b"other data")
    joined = join_study(own, tmp_path, datetime(2024, 3, 1, 23, 50))
    assert (joined.StudyInstanceUID, joined.PatientID) == (other.StudyInstanceUID, other.PatientID)
    assert joined.FrameOfReferenceUID == own.FrameOfReferenceUID != other.FrameOfReferenceUID
    assert join_study(own, tmp_path, None, same_frame=True).FrameOfReferenceUID == other.FrameOfReferenceUID
    with pytest.raises(PetganError, match="2024-03-02, is not the scan's, 2024-03-03"):
        join_study(own, tmp_path, datetime(2024, 3, 3, 0, 30))
    with pytest.raises(PetganError, match="holds no DICOM"):
        join_study(own, tmp_path / "ours.nii.gz", None)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(max_size=100))
def test_any_text_stays_one_value(text):
    value = dicom_text(text, 64)
    assert len(value.encode()) <= 64
    assert not set(value) & set("\\\r\n\0")


def test_frames_come_back_from_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(frame_store, "MEMORY_BYTES", 0)
    images, _ = write(tmp_path, DYNAMIC, [1, 2, 3])
    store = frame_store.FrameStore(tmp_path)
    for count, image in enumerate(images, 1):
        store.put(count - 1, image, image.values.nbytes)
        np.testing.assert_array_equal(
            [store.get(n).values for n in range(count)], [given.values for given in images[:count]]
        )

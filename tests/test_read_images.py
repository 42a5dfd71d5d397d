"""Every reader must put each value at its place in the patient. The files are written without petgan."""

import gzip
import json
import shutil
import struct
import subprocess
import tarfile
from dataclasses import replace
from datetime import UTC, datetime, time
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from ball_scan import petgan, write_scan
from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian, RLELossless, generate_uid
from scipy.spatial.transform import Rotation

from petgan.core.errors import PetganError
from petgan.core.sinogram import Correction, ScanInfo
from petgan.corrections.scan import LoadOptions, input_files
from petgan.io.images.labels import read_labels
from petgan.io.images.registry import expand_cohorts, read_image, read_labelled, read_names, read_series
from petgan.io.sidecar import write_sidecar

SHAPE = (5, 6, 7)
AXIAL = np.array([[2.0, 0, 0, -7], [0, 3, 0, 11], [0, 0, 4, -40], [0, 0, 0, 1]])
RAS = np.diag([-1.0, -1, 1, 1])
SUV_FACTOR = 5.11223e-4  # 70 kg, 200 MBq of F-18, an hour


def ramp(affine, shape=SHAPE):
    """Values that tell where they are."""
    z, y, x = np.indices(shape)
    return 5000 + np.tensordot((1, 3, 7), np.tensordot(affine[:3], [x, y, z, 1 + 0 * x], 1), 1)


def assert_in_place(image, scale=1.0):
    assert image.values.size == np.prod(SHAPE)
    assert image.values == pytest.approx(scale * ramp(image.affine_lps, image.values.shape), rel=1e-4)
    assert (image.affine_lps.diagonal() > 0).all()


def pose(seed):
    """Any turn and mirror."""
    turn = np.eye(4)
    turn[:3, :3] = Rotation.random(random_state=seed).as_matrix() * (-1) ** seed
    return turn @ AXIAL


def dataset(**tags):
    item = Dataset()
    item.update(tags)
    return item


def pixels(values):
    return dict(
        Rows=values.shape[-2],
        Columns=values.shape[-1],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=16,
        BitsStored=16,
        HighBit=15,
        PixelRepresentation=1,
        PixelData=values.round().astype("<i2").tobytes(),
    )


def geometry(affine, plane):
    sizes = np.linalg.norm(affine[:3, :2], axis=0)
    return dict(
        PixelSpacing=sizes[::-1].round(6).tolist(),
        ImageOrientationPatient=(affine[:3, :2] / sizes).T.ravel().round(8).tolist(),
        ImagePositionPatient=(affine @ (0, 0, plane, 1))[:3].round(4).tolist(),
    )


def save(item, folder, syntax=ExplicitVRLittleEndian):
    item.update(dict(SOPClassUID="1.2.840.10008.5.1.4.1.1.128", SOPInstanceUID=generate_uid()))
    item.ensure_file_meta()
    item.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian if syntax.is_compressed else syntax
    if syntax.is_compressed:
        item.compress(syntax)
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / generate_uid(entropy_srcs=[str(len(list(folder.iterdir())))])[-12:].replace(".", "")
    item.save_as(file, enforce_file_format=True)
    return file


def write_series(folder, affine=AXIAL, scale=1.0, syntax=ExplicitVRLittleEndian, more=(), **tags):
    """With a slope for each slice, file names in no order, and a misleading thickness and numbering."""
    files, tags = [], dict(Modality="PT", SeriesInstanceUID=generate_uid(), SliceThickness=9, InstanceNumber=1) | tags
    for plane, values in enumerate(scale * ramp(affine)):
        slope = round(scale * (0.2 + 0.03 * plane), 6)
        item = dataset(**pixels(values / slope), **geometry(affine, plane), RescaleSlope=slope, RescaleIntercept=0)
        item.update(tags | dict(more))
        files.append(save(item, folder, syntax))
    return files


def write_nifti(path, affine=AXIAL, values=None, **sidecar):
    path.parent.mkdir(parents=True, exist_ok=True)
    values = ramp(affine) if values is None else values
    nibabel.Nifti1Image(values.T.astype(np.float32), RAS @ affine).to_filename(path)
    if sidecar:
        path.with_name(path.name.partition(".")[0] + ".json").write_text(json.dumps(sidecar))
    return path


@pytest.mark.parametrize("seed", range(6))
def test_values_keep_their_places_in_any_orientation(tmp_path, seed):
    write_series(tmp_path / "dicom", pose(seed), syntax=(ImplicitVRLittleEndian, RLELossless)[seed % 2])
    write_nifti(tmp_path / "a.nii.gz", pose(seed))
    for name in ("a.mha", "a.nrrd", "b.hdr"):
        SimpleITK.WriteImage(SimpleITK.ReadImage(tmp_path / "a.nii.gz"), tmp_path / name)
    nibabel.MGHImage(ramp(pose(seed)).T.astype(np.float32), RAS @ pose(seed)).to_filename(tmp_path / "a.mgz")
    for name in ("dicom", "a.nii.gz", "a.mgz", "a.mha", "a.nrrd", "b.hdr", "b.img"):
        assert_in_place(read_image(tmp_path / name))


def test_clutter_and_copies_beside_a_series_are_ignored(tmp_path):
    files = write_series(tmp_path / "study" / "deep")
    shutil.copy(files[0], tmp_path / "study" / "copy.dcm")
    (tmp_path / "study" / "README.txt").write_text("Exported from the archive")
    assert_in_place(read_image(tmp_path / "study"))
    assert_in_place(read_image(files[2]))


def test_one_of_several_series_is_chosen(tmp_path):
    write_series(tmp_path, scale=2, Modality="CT", SeriesNumber=2)
    write_series(tmp_path, SeriesNumber=3, SeriesDescription="PET AC")
    assert_in_place(read_image(tmp_path))
    write_series(tmp_path, scale=3, SeriesNumber=4, SeriesDescription="PET NAC")
    with pytest.raises(PetganError, match=r"(?s)3 series.*`series`.*4: PT 'PET NAC', 5 slices"):
        read_image(tmp_path)
    assert_in_place(read_image(tmp_path, series="pet ac"))
    assert_in_place(read_image(tmp_path, series="4"), 3)


def test_a_missing_slice_is_reported(tmp_path):
    files = write_series(tmp_path, NumberOfSlices=5)
    files[0].unlink()
    assert "4 slices of the series' 5" in read_labelled(tmp_path).facts.notes[0]
    files[2].unlink()
    with pytest.raises(PetganError, match=r"1 slice is missing.*between -36\.0 and -28\.0 mm"):
        read_image(tmp_path)


def test_two_reconstructions_under_one_uid_are_refused(tmp_path):
    for scale in (1, 2):
        write_series(tmp_path, scale=scale, SeriesInstanceUID="1.2.3")
    with pytest.raises(PetganError, match="two different slices"):
        read_image(tmp_path)


def test_frames_are_chosen_or_weighted_by_duration(tmp_path):
    for scale, start, duration in ((5, 60_000, 180_000), (1, 0, 60_000)):
        tags = dict(SeriesInstanceUID="1.2.3", FrameReferenceTime=start, ActualFrameDuration=duration)
        tags |= dict(SeriesTime="100000", AcquisitionTime=f"100{start // 60_000}00")
        write_series(tmp_path / "dicom", scale=scale, **tags)
    times = dict(FrameTimesStart=[0, 60], FrameDuration=[60, 180])
    write_nifti(tmp_path / "a.nii.gz", values=np.stack([ramp(AXIAL), 5 * ramp(AXIAL)]), **times)
    for path in (tmp_path / "dicom", tmp_path / "a.nii.gz"):
        series = read_series(path)
        assert (len(series), series.starts_s, series.durations_s) == (2, (0, 60), (60, 180))
        assert_in_place(series[-1], 5)
        assert_in_place(read_image(path, frame=2), 5)
        assert_in_place(read_image(path, frame="mean"), 4)
        with pytest.raises(PetganError, match=r"2 frames.*`frame`"):
            read_image(path)


def test_enhanced_dicom(tmp_path):
    affine, order = pose(1), (3, 0, 4, 1, 2)
    shared = dataset(
        PlaneOrientationSequence=[dataset(**geometry(affine, 0))],
        PixelMeasuresSequence=[dataset(**geometry(affine, 0))],
    )
    frames = [
        dataset(
            PlanePositionSequence=[dataset(**geometry(affine, plane))],
            PixelValueTransformationSequence=[dataset(RescaleSlope=(4 + plane) / 20, RescaleIntercept=0)],
        )
        for plane in order
    ]
    stored = np.array([ramp(affine)[plane] * 20 / (4 + plane) for plane in order])
    groups = dict(SharedFunctionalGroupsSequence=[shared], PerFrameFunctionalGroupsSequence=frames)
    assert_in_place(read_image(save(dataset(**pixels(stored), NumberOfFrames=5, **groups), tmp_path)))


def test_lossless_jpeg(tmp_path):
    for file in write_series(tmp_path / "plain"):
        plain, packed = pydicom.dcmread(file), tmp_path / "packed.dcm"
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(plain.pixel_array), packed, True, compressor="JPEG")
        jpeg = pydicom.dcmread(packed)
        plain["PixelData"], plain.file_meta.TransferSyntaxUID = jpeg["PixelData"], jpeg.file_meta.TransferSyntaxUID
        assert "JPEG Lossless" in jpeg.file_meta.TransferSyntaxUID.name
        plain.save_as(file)
    assert_in_place(read_image(tmp_path / "plain"))


AT_INJECTION = 70_000 / 2e8
LATE = dict(SeriesTime="170000", AcquisitionTime="111000", ActualFrameDuration=600_000)


def private(tag, vr, value):
    return {tag: pydicom.DataElement(tag, vr, value)}


def suv_tags(injected="100000", dose=2e8, half_life=6586.2, stamp=None, **changes):
    drug = dataset(RadionuclideTotalDose=dose, RadionuclideHalfLife=half_life, RadiopharmaceuticalStartTime=injected)
    drug.RadiopharmaceuticalStartDateTime = stamp
    tags = dict(Units="BQML", DecayCorrection="START", PatientWeight=70, SeriesDate="20260317", SeriesTime="110000")
    return tags | dict(RadiopharmaceuticalInformationSequence=[drug]) | changes


@pytest.mark.parametrize(
    ("tags", "outcome"),
    [
        (suv_tags(), SUV_FACTOR),
        (suv_tags("233000", SeriesTime="003000"), SUV_FACTOR),
        (suv_tags(SeriesTime="170000", AcquisitionDate="20260317", AcquisitionTime="110000"), SUV_FACTOR),
        (suv_tags(DecayCorrection="ADMIN"), 70_000 / 2e8),
        (dict(Units="GML"), 1),
        (suv_tags(PatientWeight=None), "weight is not recorded"),
        (suv_tags(Units="PROPCNTS"), "not Bq/mL"),
        (suv_tags(DecayCorrection="NONE"), "decay correction"),
        (suv_tags(CorrectedImage=["DECY", "NORM"]), "attenuation"),
        (suv_tags("120000"), "cannot be right"),
        (suv_tags("110020"), AT_INJECTION * 2 ** (-20 / 6586.2)),
        (suv_tags(SeriesDate=None), SUV_FACTOR),
        (suv_tags(PatientWeight=70_000), SUV_FACTOR),
        (suv_tags(dose=200), SUV_FACTOR),
        (suv_tags(dose=200_000), "check its unit"),
        (suv_tags(dose=5.4), "MBq or mCi"),
        (suv_tags(stamp="20260317090000+0000", TimezoneOffsetFromUTC="+0100"), SUV_FACTOR),
        (suv_tags(stamp="20260317150000+0000"), SUV_FACTOR),
        (suv_tags(None, stamp="20260317100000-0500"), SUV_FACTOR),
        (suv_tags(stamp="20190101100000"), SUV_FACTOR),
        (suv_tags(half_life=262_800), "dates of injection and scan"),
        (suv_tags(half_life=262_800, stamp="20260314"), 2 * AT_INJECTION),
        (suv_tags(**LATE, FrameReferenceTime=898_421), SUV_FACTOR),
        (suv_tags(**LATE, FrameReferenceTime=600_000, Manufacturer="GE MEDICAL SYSTEMS"), SUV_FACTOR),
        (suv_tags(**LATE, Manufacturer="GE MEDICAL SYSTEMS") | private(0x0009100D, "DT", "20260317110000"), SUV_FACTOR),
        (suv_tags(**LATE, Manufacturer="SIEMENS") | private(0x00711022, "UN", b"20190101110000"), SUV_FACTOR),
        (suv_tags(**LATE, DecayCorrection="NONE"), SUV_FACTOR * 2 ** (898.421 / 6586.2)),
        (suv_tags(Units="CNTS", Manufacturer="Philips") | private(0x70531009, "UN", b"0.25"), SUV_FACTOR / 4),
        (suv_tags(Units="GML", SUVType="LBM", PatientSex="M", PatientSize=1.75), 70 / 57.8),
        (suv_tags(Units="GML", SUVType="LBMJAMES128", PatientSex="F", PatientSize=175), 70 / 51.22),
        (suv_tags(Units="GML", SUVType="LBMJANMA", PatientSex="F", PatientSize=1.75), 70 / 45.197),
        (suv_tags(Units="CM2ML", PatientSize=1.75), 70 / 18.481),
        (suv_tags(Units="GML", SUVType="IBW", PatientSize=1.75), "sex"),
    ],
)
def test_suv_where_the_tags_allow_it(tmp_path, tags, outcome):
    write_series(tmp_path, more=tags)
    assert_in_place(read_image(tmp_path))
    if isinstance(outcome, str):
        with pytest.raises(PetganError, match=f"SUV cannot be computed.*{outcome}"):
            read_image(tmp_path, suv=True)
    else:
        assert_in_place(read_image(tmp_path, suv=True), outcome)


def test_suv_from_a_bids_sidecar(tmp_path):
    keys = dict(Units="kBq/mL", BodyWeight=70, InjectedRadioactivity=200, InjectedRadioactivityUnits="MBq")
    keys |= dict(TracerRadionuclide="18F", InjectionStart=-3600, ImageDecayCorrected=True, ImageDecayCorrectionTime=0)
    assert_in_place(read_image(write_nifti(tmp_path / "a.nii", **keys), suv=True), 1000 * SUV_FACTOR)


def test_a_measured_uniform_cylinder_has_an_suv_of_one(shared, tmp_path):
    shutil.copy(shared / "phantoms" / "uniform_cylinder_siemens_mct" / "PT_PETWB_035.dcm", tmp_path)
    values = read_image(tmp_path, suv=True).values
    assert np.median(values[values > 0.5]) == pytest.approx(1, abs=0.03)


@pytest.mark.skipif(not shutil.which("dcm2niix"), reason="dcm2niix is not installed")
def test_a_measured_series_is_read_as_dcm2niix_reads_it(shared, tmp_path):
    series = shared / "phantoms" / "nema_iq_recon_1"
    subprocess.run(["dcm2niix", "-o", tmp_path, "-f", "a", series], check=True, capture_output=True)
    ours, theirs = read_image(series), read_image(tmp_path / "a.nii")
    assert ours.affine_lps == pytest.approx(theirs.affine_lps, abs=1e-3)
    np.testing.assert_allclose(ours.values, theirs.values, rtol=1e-4)


STIR_HEADER = """!INTERFILE :=
name of data file := a.v
imagedata byte order := BIGENDIAN
!number format := float
!number of bytes per pixel := 4
!matrix size [1] := 7
!matrix size [2] := 6
!matrix size [3] := 5
scaling factor (mm/pixel) [1] := 2
scaling factor (mm/pixel) [2] := 3
scaling factor (mm/pixel) [3] := 4
image scaling factor[1] := 2
"""


def test_stir_interfile_runs_from_head_to_feet(tmp_path):
    affine = np.array([[2.0, 0, 0, -6], [0, 3, 0, -9], [0, 0, -4, 8], [0, 0, 0, 1]])
    (ramp(affine) / 2).astype(">f4").tofile(tmp_path / "a.v")
    (tmp_path / "a.hv").write_text(STIR_HEADER)
    assert_in_place(read_image(tmp_path / "a.hv"))
    assert_in_place(read_image(tmp_path / "a.v"))
    (tmp_path / "a.hv").write_text(STIR_HEADER.replace(":= 5", ":= 4"))
    with pytest.raises(PetganError, match=r"describes 672 bytes, but a\.v holds 840"):
        read_image(tmp_path / "a.hv")


def test_siemens_interfile_lies_where_its_slice_table_says(shared, tmp_path):
    header = shutil.copy(next((shared / "headers" / "siemens-vision").glob("*.abridged.v.hdr")), tmp_path)
    np.arange(159, dtype="<f4").repeat(32 * 32).tofile(tmp_path / "pet-bladder-static_000_000.v")
    image = read_image(header)
    assert image.affine_lps[:3] @ (0, 0, 158, 1) == pytest.approx((-362.142, -541.255, -766.002), abs=0.01)
    assert (image.values[-1, 0, 0], image.units) == (0, "Bq/mL")


def test_voxels_without_a_number_are_counted(tmp_path):
    values = ramp(AXIAL)
    values[0, 0, :2] = np.nan, np.inf
    scan = read_labelled(write_nifti(tmp_path / "a.nii", values=values))
    assert (scan.image.values[0, 0, :2].tolist(), scan.facts.notes[0][:8]) == ([0, 0], "2 voxels")


def test_output_folders_and_cohorts(tmp_path):
    for folder in ("s1/osem", "s2", ".petgan-partial-0/new"):
        write_nifti(tmp_path / folder / "image.nii.gz", Subject="P7", Method="gan", Units="Bq/mL")
    assert expand_cohorts([tmp_path]) == [tmp_path / "s1" / "osem", tmp_path / "s2"]
    scan = read_labelled(tmp_path / "s2")
    assert (scan.subject, scan.method, scan.image.units) == ("P7", "gan", "Bq/mL")
    with pytest.raises(PetganError, match="folder of 2 result"):
        read_image(tmp_path)


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("sub-01_rec-osem_pet.nii.gz", ("sub-01", "osem")),
        ("s01_OSEM_PSF.nii", ("s01", "osem-psf")),
        ("s01/fbp.nii", ("s01", "fbp")),
        ("gan/s01.nii", ("s01", "gan")),
        ("scans/morgan.nii", ("morgan", "unknown")),
    ],
)
def test_subject_and_method_come_from_the_path(tmp_path, name, names):
    assert read_names(write_nifti(tmp_path / name)) == names


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["dicom", "a.nii", "a.nii.gz"])
def test_damaged_files_get_a_message(tmp_path, kind):
    file = Path(write_series(tmp_path / kind)[2] if kind == "dicom" else write_nifti(tmp_path / kind))
    whole, rng = file.read_bytes(), np.random.default_rng(0)
    for length in np.linspace(0, len(whole) - 20, 12).astype(int):
        file.write_bytes(whole[:length])
        with pytest.raises(PetganError):
            read_image(tmp_path / kind)
    for _ in range(60):
        damaged = bytearray(whole)
        damaged[rng.integers(min(len(whole), 700 if kind == "dicom" else 348))] = rng.integers(256)
        file.write_bytes(damaged)
        try:
            assert np.isfinite(read_image(tmp_path / kind).values).all()
        except PetganError as error:
            assert str(tmp_path) in str(error)


def test_the_ibsi_reference_objects_have_their_suv(shared, tmp_path):
    with tarfile.open(shared / "other_programs" / "ibsi_suv_dro.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folders = sorted(tmp_path.glob("DRO/DRO_*/PT"))
    assert len(folders) == 17
    for folder in folders:
        values = read_image(folder, suv=True).values
        inside = values[values > 0]
        stored_step = 0.01 / 0.264 if folder.parent.name == "DRO_2_3" else 0.003  # that one stores 5, 26 and 105
        assert np.percentile(inside, (0, 50, 100)) == pytest.approx((0.2, 1, 4), abs=stored_step), folder


def test_uncorrected_bids_frames_are_each_decayed_for_suv(tmp_path):
    keys = dict(Units="Bq/mL", BodyWeight=70, InjectedRadioactivity=200, InjectedRadioactivityUnits="MBq")
    keys |= dict(TracerRadionuclide="F18", InjectionStart=0, ImageDecayCorrected=False)
    keys |= dict(FrameTimesStart=[-5, 3595], FrameDuration=[10, 10])
    series = read_series(write_nifti(tmp_path / "a.nii", values=np.stack([ramp(AXIAL)] * 2), **keys), suv=True)
    assert_in_place(series[0], AT_INJECTION)
    assert_in_place(series[1], SUV_FACTOR)


@pytest.mark.parametrize(("zone", "marked"), [("+00:00", UTC), ("+10:00", None)])
def test_only_a_reference_time_in_utc_is_marked(tmp_path, zone, marked):
    write_series(tmp_path / "dicom", **suv_tags(TimezoneOffsetFromUTC=zone.replace(":", "")))
    keys = dict(TimeZero="10:59:00", TimeZone=zone, ImageDecayCorrected=True, ImageDecayCorrectionTime=60)
    assert read_labelled(write_nifti(tmp_path / "a.nii", **keys)).facts.reference_time == time(11, tzinfo=marked)
    assert read_labelled(tmp_path / "dicom").facts.reference_time.timetz() == time(11, tzinfo=marked)


def multi_frame(folder, stored, frames, shared=None, **tags):
    """`frames` holds the plane and the further groups of each frame."""
    places = {name: [dataset(**geometry(AXIAL, 0))] for name in ("PlaneOrientationSequence", "PixelMeasuresSequence")}
    groups = [dataset(PlanePositionSequence=[dataset(**geometry(AXIAL, z))], **more) for z, more in frames]
    tags |= dict(SharedFunctionalGroupsSequence=[dataset(**places, **shared or {})], NumberOfFrames=len(frames))
    return save(dataset(**pixels(stored), PerFrameFunctionalGroupsSequence=groups, **tags), folder)


def test_enhanced_values_follow_the_mapping_and_frames_their_times(tmp_path):
    def mapping(unit, slope):
        units = [dataset(CodeValue=unit)]
        return dataset(MeasurementUnitsCodeSequence=units, RealWorldValueSlope=slope, RealWorldValueIntercept=0)

    times = [dataset(FrameAcquisitionDateTime=f"2026031711{minute}00") for minute in ("05", "00")]
    frames = [(z, dict(FrameContentSequence=[when])) for when in times for z in range(5)]
    stored = np.concatenate([ramp(AXIAL), 2 * ramp(AXIAL)])
    shared = dict(RealWorldValueMappingSequence=[mapping("g/ml{SUVbw}", 0.001)])
    shared |= dict(PixelValueTransformationSequence=[dataset(RescaleSlope=7)])
    assert_in_place(read_image(multi_frame(tmp_path / "suv", stored, frames, shared), frame=1, suv=True), 0.002)
    shared["RealWorldValueMappingSequence"].append(mapping("Bq/ml", 2.5))
    tags = suv_tags(dose=200, DecayCorrection=None, Units=None, DecayCorrectionDateTime="20260317110000")
    series = read_series(multi_frame(tmp_path / "bq", stored, frames, shared, **tags), suv=True)
    assert series.starts_s == (0, 300)
    assert_in_place(series[1], 2.5 * SUV_FACTOR)


def test_legacy_converted_pet_written_by_highdicom(tmp_path):
    from highdicom.legacy import LegacyConvertedEnhancedPETImage

    tags = dict.fromkeys(
        ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID"), ""
    )
    tags |= dict(StudyInstanceUID="1.2", FrameOfReferenceUID="1.3", StudyDate="20260317", StudyTime="090000")
    tags |= dict(ImageType=["ORIGINAL", "PRIMARY"], ReferringPhysicianName="", Manufacturer="")
    slices = [pydicom.dcmread(file) for file in write_series(tmp_path / "classic", **suv_tags(**tags))]
    LegacyConvertedEnhancedPETImage(slices, "1.4", 1, "1.5", 1).save_as(tmp_path / "legacy.dcm")
    assert_in_place(read_image(tmp_path / "legacy.dcm", suv=True), SUV_FACTOR)


def test_gates_follow_their_trigger_times(tmp_path):
    for gate, reference_ms in ((2, 300_002), (1, 300_010), (3, 300_007)):
        tags = dict(SeriesType=["GATED", "IMAGE"], TriggerTime=300 * gate, FrameReferenceTime=reference_ms)
        write_series(tmp_path, scale=gate, SeriesInstanceUID="1.2.3", **tags)
    for gate in (1, 2, 3):
        assert_in_place(read_image(tmp_path, frame=gate), gate)


@pytest.mark.parametrize("slope", [None, 0])
def test_a_slice_without_its_slope_is_refused(tmp_path, slope):
    item = pydicom.dcmread(file := write_series(tmp_path)[3])
    item.RescaleSlope = slope
    item.save_as(file)
    with pytest.raises(PetganError, match=f"{file.name}: has no rescale slope"):
        read_image(tmp_path)


def test_a_ct_may_change_its_spacing_but_not_skip_a_slice(tmp_path):
    values, tags = ramp(AXIAL, (13, 6, 7)), dict(Modality="CT", SeriesInstanceUID="1.2", KVP=100)
    files = [
        save(dataset(**pixels(values[z]), **geometry(AXIAL, z), **tags), tmp_path) for z in (0, 1, 2, 3, 4, 6, 8, 10)
    ]
    ct = read_labelled(tmp_path)
    assert (ct.facts.kvp, ct.image.units, ct.image.voxel_mm) == (100, "HU", (4, 3, 2))
    assert ct.image.values == pytest.approx(values[:11])
    files[2].unlink()
    with pytest.raises(PetganError, match="1 slice is missing"):
        read_image(tmp_path)


def test_xmedcon_and_hrrt_interfile(tmp_path):
    values = ramp(np.array([[2.0, 0, 0, -6], [0, 3, 0, -9], [0, 0, -4, 8], [0, 0, 0, 1]]))
    common = STIR_HEADER.replace("image scaling factor[1] := 2\n", "")
    values.astype("<f4").tofile(tmp_path / "b.i")
    hrrt = common.replace("imagedata byte order := BIGENDIAN", "data format := image").replace("a.v", "b.i")
    (tmp_path / "b.i.hdr").write_text(hrrt)
    assert_in_place(read_image(tmp_path / "b.i"))
    slopes = np.array([1, 2, 4, 0.5, 8])
    ((values - 9) / slopes[:, None, None]).astype(">f4").tofile(tmp_path / "a.v")
    keys = "".join(
        f"quantification units := {s}\nNUD/rescale slope := {s}\nNUD/rescale intercept := 9\n" for s in slopes
    )
    (tmp_path / "a.h33").write_text(common + keys)
    assert_in_place(image := read_image(tmp_path / "a.h33"))
    assert image.units == "unknown"


@pytest.mark.parametrize(("rows", "left"), [("1", 1), ("-1", -1)])
def test_the_image_orientation_settles_a_feet_first_siemens_image(tmp_path, rows, left):
    np.indices(SHAPE)[2].astype(">f4").tofile(tmp_path / "a.v")
    keys = f"%SMS-MI version number:=3.9\n%patient orientation:=FFS\n%image orientation:={{{rows},0,0,0,1,0}}\n"
    (tmp_path / "a.v.hdr").write_text(STIR_HEADER + keys)
    assert (np.diff(read_image(tmp_path / "a.v.hdr").values) == 2 * left).all()


def test_ecat_is_signed_scaled_and_placed_as_nibabel_places_it(tmp_path):
    main, directory, frame = bytearray(512), bytearray(512), bytearray(512)
    main[:9] = b"MATRIX72v"
    struct.pack_into(">3h", main, 46, 72, 962, 7)
    struct.pack_into(">f", main, 144, 4)  # the calibration factor
    struct.pack_into(">h", main, 330, 3)  # head first, supine
    struct.pack_into(">h", main, 354, 1)  # frames
    struct.pack_into(">8i", directory, 0, 30, 2, 0, 1, 0x01010001, 3, 4, 1)
    struct.pack_into(">5h16xf4x3f2I", frame, 0, 6, 3, 7, 6, 5, 0.5, 0.2, 0.2, 0.4, 60_000, 30_000)
    stored = np.arange(210).astype(">i2")
    (tmp_path / "a.v").write_bytes(main + directory + frame + stored.tobytes())
    theirs = nibabel.ecat.load(tmp_path / "a.v")
    nibabel.Nifti1Image(theirs.get_fdata(), theirs.affine).to_filename(tmp_path / "a.nii")
    series, expected = read_series(tmp_path / "a.v"), read_image(tmp_path / "a.nii")
    assert (series[0].values == expected.values).all() and (series.starts_s, series.durations_s) == ((30,), (60,))
    assert series[0].affine_lps == pytest.approx(expected.affine_lps)
    (tmp_path / "a.v").write_bytes(main + directory + frame + (-stored).astype(">i2").tobytes())
    assert read_image(tmp_path / "a.v").values.min() == -418


def test_minc_files_that_come_with_nibabel(tmp_path):
    folder = Path(nibabel.__file__).parent / "tests" / "data"
    for name, frames in (("tiny.mnc", 1), ("small.mnc", 1), ("minc1_4d.mnc", 2), ("minc2_4d.mnc", 2)):
        theirs, series = nibabel.load(folder / name), read_series(folder / name)
        last = theirs.get_fdata()[-1] if frames > 1 else theirs.get_fdata()
        expected = read_image(write_nifti(tmp_path / "a.nii", RAS @ theirs.affine, last.T))
        assert len(series) == frames and np.allclose(series[-1].values, expected.values)
        assert series[-1].affine_lps == pytest.approx(expected.affine_lps)


def test_public_files_of_other_programs(shared, tmp_path):
    folder = shared / "other_programs"
    packed = folder / "synthetic_ecat_integer_16x16x16x4.v.gz"
    (tmp_path / "a.v").write_bytes(gzip.decompress(packed.read_bytes()))
    for series in map(read_series, (packed, tmp_path / "a.v")):
        assert [(image.values.shape, image.units) for image in series] == [((16, 16, 16), "Bq/mL")] * 4
        assert series.starts_s == (0, 10, 20, 30)
    facts = read_labelled(packed, frame=1).facts
    assert facts.oriented and "head first" in facts.notes[0]
    labels = read_labels(folder / "SegmentationOverlapping.seg.nrrd")
    assert (len(labels.layers), labels.names[1], len(set(labels.names.values()))) == (2, "ribs", 8)
    assert {int(n) for layer in labels.layers for n in np.unique(layer.values)} == {0, *labels.names}
    assert (
        read_labels(folder / "SegmentationOverlapping.seg.nrrd", folder / "desc-aseg_dseg.tsv").names[1]
        == "Left-Cerebral-Exterior"
    )


def segments_in_place(labels):
    """The ramp's values under each region."""
    return {
        name: sorted(
            v for layer in labels.layers for v in ramp(layer.affine_lps, layer.values.shape)[layer.values == n].round()
        )
        for n, name in labels.names.items()
    }


def two_masks(overlap):
    masks = np.zeros((*SHAPE, 2), np.uint8)
    masks[[0, 3], 1:3, :4, 0], masks[3:, 2 if overlap else 3 :, 2:, 1] = 1, 1
    return masks, {name: sorted(ramp(AXIAL)[masks[..., n] > 0]) for n, name in enumerate(("liver", "lesion"))}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_segmentations_written_by_highdicom(tmp_path, kind):
    from highdicom.seg import Segmentation, SegmentDescription
    from pydicom.sr import Code

    tags = dict.fromkeys(
        ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID"), ""
    )
    tags |= dict(StudyInstanceUID="1.2", FrameOfReferenceUID="1.3", StudyDate="20260317", StudyTime="090000")
    slices = [pydicom.dcmread(file) for file in write_series(tmp_path, **tags)]
    masks, expected = two_masks(overlap=kind != "LABELMAP")
    tissue = Code("85756007", "SCT", "Tissue")
    described = [SegmentDescription(n, name, tissue, tissue, "MANUAL") for n, name in enumerate(expected, 1)]
    Segmentation(slices, masks, kind, described, "1.4", 1, "1.5", 1, "a", "b", "c", "d").save_as(tmp_path / "seg.dcm")
    assert segments_in_place(read_labels(tmp_path / "seg.dcm")) == segments_in_place(read_labels(tmp_path)) == expected
    assert_in_place(read_image(tmp_path))


def test_layers_of_a_slicer_segmentation_may_share_a_value(tmp_path):
    masks, expected = two_masks(overlap=True)
    image = SimpleITK.GetImageFromArray(masks, isVector=True)
    image.SetSpacing((2, 3, 4))
    image.SetOrigin(AXIAL[:3, 3])
    for n, name in enumerate(expected):
        for key, value in (("Name", name), ("Layer", n), ("LabelValue", 1)):
            image[f"Segment{n}_{key}"] = str(value)
    SimpleITK.WriteImage(image, tmp_path / "a.seg.nrrd")
    labels = read_labels(tmp_path / "a.seg.nrrd")
    assert segments_in_place(labels) == expected and labels.oriented


def test_labels_without_an_orientation_say_so(tmp_path):
    nibabel.Nifti1Image(np.ones(SHAPE, np.uint8), None).to_filename(tmp_path / "a.nii")
    labels = read_labels(tmp_path / "a.nii")
    assert not labels.oriented and "left and right" in labels.notes[0]


@pytest.mark.parametrize(("listed", "kept"), [(3, 3), (99, 1)])
def test_a_general_name_table_adds_no_empty_regions(tmp_path, listed, kept):
    (tmp_path / "lut.txt").write_text("".join(f"{n + 1} part-{n} 0 0 0 0\n" for n in range(listed)))
    assert len(read_labels(write_nifti(tmp_path / "a.nii", values=np.ones(SHAPE)), tmp_path / "lut.txt").names) == kept


def write_ecat(path, applied, units=b"Bq/cc"):
    """70 kg and 200 MBq of F-18. The scan starts an hour later, and its frame covers minutes 10 to 20."""
    main, directory, frame = bytearray(512), bytearray(512), bytearray(512)
    main[:9] = b"MATRIX72v"
    struct.pack_into(">3h", main, 46, 72, 962, 7)
    struct.pack_into(">I8xf", main, 62, 1_000_003_600, 6586.2)  # the scan's start, and the half-life
    struct.pack_into(">f", main, 224, 70)
    struct.pack_into(">h", main, 354, 1)
    struct.pack_into(">If4x32s", main, 454, 1_000_000_000, 2e8, units)  # the injection's time, and the dose
    struct.pack_into(">8i", directory, 0, 30, 2, 0, 1, 0x01010001, 3, 4, 1)
    struct.pack_into(">5h16xf4x3f2I", frame, 0, 6, 3, 7, 6, 5, 1, 0.2, 0.2, 0.4, 600_000, 600_000)
    struct.pack_into(">I", frame, 84, applied)
    path.write_bytes(main + directory + frame + np.full(210, 1000, ">i2").tobytes())
    return path


def test_suv_from_an_ecat_header(tmp_path):
    def suv(*header):
        return read_image(write_ecat(tmp_path / "a.v", *header), suv=True).values.mean() / (1000 * SUV_FACTOR)

    assert suv(1 | 2 | 512) == pytest.approx(1, rel=1e-4)
    assert suv(1 | 4 | 512, b"nCi/cc") == pytest.approx(37, rel=1e-4)
    assert suv(1 | 2) == pytest.approx(2 ** (898.4 / 6586.2), rel=1e-4)  # not corrected for decay
    for applied, cause in ((1 | 512, "not corrected for attenuation"), (0, "decay correction is not recorded")):
        with pytest.raises(PetganError, match=cause):
            suv(applied)


def test_suv_from_our_own_sidecar_takes_the_headers_half_life(tmp_path):
    start = datetime(2024, 3, 1, 10)
    done = frozenset({Correction.DECAY, Correction.ATTENUATION})
    dosed = dict(injected_bq=2e8, scan_start=start, injection_time=start.replace(hour=9), corrections=done)
    info, image = ScanInfo(isotope="Sc-44", half_life_s=14292, units="Bq/mL", **dosed), write_nifti(tmp_path / "a.nii")
    write_sidecar(tmp_path / "a.json", [info], dataset(PatientWeight=70), {})
    assert_in_place(read_image(image, suv=True), 70e3 / 2e8 * 2 ** (3600 / 14292))
    write_sidecar(tmp_path / "a.json", [replace(info, corrections={Correction.DECAY})], dataset(PatientWeight=70), {})
    with pytest.raises(PetganError, match="not corrected for attenuation"):
        read_image(image, suv=True)


def test_every_file_of_a_map_is_an_input(tmp_path):
    """Or a rerun would keep its result after the map has changed."""
    scan, slices = write_scan(tmp_path / "a.hs"), write_series(tmp_path / "ct", Modality="CT")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(ramp(AXIAL)), str(tmp_path / "mu.mhd"))
    nibabel.Nifti1Pair(ramp(AXIAL), AXIAL).to_filename(tmp_path / "pair.img")
    for files in (slices, [tmp_path / "mu.mhd", tmp_path / "mu.raw"], [tmp_path / "pair.hdr", tmp_path / "pair.img"]):
        assert set(input_files(scan, LoadOptions(mu_map=files[0]))) == {scan, tmp_path / "a.s", *files}


def test_info_describes_an_image_in_one_file(tmp_path):
    keys = dict(Units="SUV", FrameDuration=[60], FrameTimesStart=[0])
    facts = json.loads(petgan("info", write_nifti(tmp_path / "a.nii.gz", **keys), "--json").output)
    assert (facts["kind"], facts["matrix"], facts["voxel_mm"]) == ("NIfTI image", [7, 6, 5], [2, 3, 4])
    assert (facts["suv_factor"], facts["frame_durations_s"]) == (1, [60])
    assert "SUV cannot be computed" in petgan("info", write_ecat(tmp_path / "a.v", 0)).output


@pytest.mark.parametrize(("creator", "tag"), [("SIEMENS MED PT", (0x71, 0x22)), ("GEMS_PETD_01", (0x09, 0x0D))])
def test_a_vendors_decay_time_is_known_by_its_creator_too(tmp_path, creator, tag):
    drug = dataset(RadionuclideTotalDose=2e8, RadionuclideHalfLife=6586.2, RadiopharmaceuticalStartTime="090000")
    times = dict(SeriesDate="20240301", SeriesTime="123000", AcquisitionTime="105000", DecayCorrection="START")
    body = dict(Units="BQML", PatientWeight=70, RadiopharmaceuticalInformationSequence=[drug])
    for file in write_series(tmp_path, Manufacturer="anonymous", **times, **body):
        item = pydicom.dcmread(file)
        item.private_block(tag[0], creator, create=True).add_new(tag[1], "DT", "20240301100000")
        item.save_as(file)
    assert_in_place(read_image(tmp_path, suv=True), SUV_FACTOR)

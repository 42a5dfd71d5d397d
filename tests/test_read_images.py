"""Every reader must put each value at its place in the patient. The files are written without petgan."""

import json
import shutil
import subprocess
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian, RLELossless, generate_uid
from scipy.spatial.transform import Rotation

from petgan.core.errors import PetganError
from petgan.io.images.registry import expand_cohorts, read_image, read_labelled, read_names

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


def write_series(folder, affine=AXIAL, scale=1.0, syntax=ExplicitVRLittleEndian, **tags):
    """With a slope for each slice, file names in no order, and a misleading thickness and numbering."""
    files, tags = [], dict(Modality="PT", SeriesInstanceUID=generate_uid(), SliceThickness=9, InstanceNumber=1) | tags
    for plane, values in enumerate(scale * ramp(affine)):
        slope = round(scale * (0.2 + 0.03 * plane), 6)
        item = dataset(**pixels(values / slope), **geometry(affine, plane), RescaleSlope=slope, RescaleIntercept=0)
        item.update(tags)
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
    for name in ("dicom", "a.nii.gz", "a.mha", "a.nrrd", "b.hdr", "b.img"):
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
    assert "4 adjacent slices of the series' 5" in read_labelled(tmp_path).facts.notes[0]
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
        write_series(tmp_path / "dicom", scale=scale, **tags)
    write_nifti(tmp_path / "a.nii.gz", values=np.stack([ramp(AXIAL), 5 * ramp(AXIAL)]), FrameDuration=[60, 180])
    for path in (tmp_path / "dicom", tmp_path / "a.nii.gz"):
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


def suv_tags(injected="100000", **changes):
    drug = dataset(RadionuclideTotalDose=2e8, RadionuclideHalfLife=6586.2, RadiopharmaceuticalStartTime=injected)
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
    ],
)
def test_suv_where_the_tags_allow_it(tmp_path, tags, outcome):
    write_series(tmp_path, **tags)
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

"""2D stacks, their corrections, and sets of frames and beds."""

import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import nibabel as nib
import numpy as np
import pydicom
import pytest
from siemens_scan import (
    BODY,
    CORRECTED,
    F18,
    SPAN_11,
    SPOTS,
    STACK,
    Sampling,
    centroid,
    fbp,
    header_text,
    middle_mean,
    petgan,
    write_set,
    write_sinogram,
)

from petgan.core.dead_bins import fill, fill_gaps
from petgan.core.errors import PetganError
from petgan.core.image import to_patient
from petgan.core.sinogram import QUANTITATIVE, Correction
from petgan.corrections.scan import LoadOptions, load_scan
from petgan.io.scans.registry import describe
from petgan.recon.beds import plane_sensitivity, stitch_beds

EXACT = STACK.project([BODY, *SPOTS])
WATER = [(BODY[0], BODY[1], 0.0096), ((35, -30, 10), 20, 0.005)]


def stack(header, **options):
    return load_scan(header, LoadOptions(**options))[0][0]


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def timed(start_s, duration_s):
    return F18 | {"!image relative start time (sec)": start_s, "!image duration (sec)": duration_s}


@pytest.mark.parametrize(("position", "signs"), [("HFS", (1, 1, -1)), ("FFS", (-1, 1, 1)), ("HFP", (-1, -1, -1))])
def test_spheres_under_a_real_mct_header(shared, tmp_path, position, signs):
    text = (shared / "headers/siemens-mct/CylinderPET-LM-00-0.s.hdr").read_text(encoding="utf-8")
    changes = {
        r"number format:=.*": "number format:=float",
        r"per pixel:=2": "per pixel:=4",
        r"size\[3\]:=621": "size[3]:=109",
        r"segment table:=.*": "segment table:={109}",
        r"(segments|TOF time bins|scan data types):=.*": r"\1:=1",
        r"orientation:=HFS": f"orientation:={position}\napplied corrections:={{normalization,fore}}",
    }
    for old, new in changes.items():
        text = re.sub(old, new, text)
    spots = [((70, -45, 40), 9, 4.0), ((-38, 75, -25), 8, 5.0)]
    Sampling(55, 11, 49, 168, 400, stack=True).project([((0, 0, 0), 110, 1.0), *spots]).tofile(tmp_path / "a.s")
    (tmp_path / "a.s.hdr").write_text(text, encoding="utf-8")
    image = fbp(stack(tmp_path / "a.s", gantry_offset_mm=(0, 0, -754.15)), 80, 3.0)
    axis = np.array([0, -99, -(1555.63 - 54 * 2.027)])  # the bed's height, and the position in e7's log
    for centre, _, _ in spots:
        wanted = (axis + centre) * signs
        assert centroid(image, wanted, 1.5) == pytest.approx(wanted, abs=0.4)
    assert middle_mean(image) == pytest.approx(1, rel=0.02)


def test_the_gaps_of_a_measured_mmr_stack_are_found_and_filled(shared, tmp_path):
    data = np.load(shared / "sinograms/mmr_listmode/mmr_ssrb.npz")
    keys = {"!originating system": 2008, "scale factor (mm/pixel) [1]": 2.0445, "scale factor (mm/pixel) [3]": 2.03125}
    sampling = Sampling(64, 11, 60, 252, 344, stack=True)
    found = stack(write_sinogram(tmp_path / "a.s", sampling, np.int16(data["prompts"]), data["delayeds"], keys))
    assert np.array_equal(found.multiplier[60] > 0, data["valid_bins"])
    centre, live = fill_gaps(found).sum(0)[:, 150:195], data["valid_bins"][:, 150:195]
    assert centre[~live].mean() == pytest.approx(centre[live].mean(), rel=0.03)
    assert found.background.sum() == pytest.approx(35320, rel=1e-3)


def test_net_trues_are_sums_of_ring_pairs(tmp_path):
    pairs = sum(
        np.pad(part, ((n, n), (0, 0), (0, 0)))
        for part, n in zip(np.split(SPAN_11.ring_pairs(), [39, 66]), (0, 6, 6), strict=True)
    )
    random = np.random.default_rng(0)
    trues = random.poisson((0.05 * EXACT + 1) * pairs) - random.poisson(pairs, EXACT.shape)
    found = stack(write_sinogram(tmp_path / "a.s", STACK, np.float32(trues)))
    assert found.corrected.sum((1, 2)) == pytest.approx(0.05 * EXACT.sum((1, 2)), rel=0.03)


def test_dead_bins_planes_and_columns_are_interpolated():
    ramp = np.float32(np.indices((5, 8, 6)).sum(0))
    live = np.ones(ramp.shape, bool)
    live[1, 3:5, 2] = live[3] = live[:, :, 4] = False
    assert fill(ramp * live, live) == pytest.approx(ramp)


@pytest.mark.parametrize("by_view", [False, True])
def test_swapped_labels_and_big_endian_numbers(tmp_path, by_view):
    keys = {"matrix axis label[2]": "plane", "matrix axis label[3]": "projection", "image data byte order": "BIGENDIAN"}
    noisy = np.random.default_rng(0).normal(EXACT, 20).astype(">f4")
    header = write_sinogram(tmp_path / "a.s", STACK, noisy.swapaxes(0, 1) if by_view else noisy, keys=keys | CORRECTED)
    assert np.array_equal(stack(header).corrected, noisy)


@pytest.mark.parametrize("levels", [(1, 2, 3), (20_000, 5, 30_000), (-7, 4, 1)])
def test_tof_bins_are_summed_without_overflow(tmp_path, levels):
    blocks = [np.full(EXACT.shape, level, "i2") for level in levels]
    assert (stack(write_sinogram(tmp_path / "a.s", STACK, blocks, keys=CORRECTED)).values == sum(levels)).all()


def test_tof_bins_on_a_fourth_axis(tmp_path):
    keys = {"number of dimensions": 4, "matrix size[4]": 3, "%number of TOF time bins": 3}
    header = write_sinogram(tmp_path / "a.s", STACK, np.stack([EXACT, 2 * EXACT, EXACT]), keys=keys | CORRECTED)
    assert np.allclose(stack(header).corrected, 4 * EXACT)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.unlink(), "missing"),
        (lambda data: EXACT[1:].tofile(data), "too short"),
        (lambda data: np.float64(EXACT).tofile(data), "too long"),
        (lambda data: np.where(EXACT > 200, np.nan, EXACT).tofile(data), "NaN"),
        (lambda data: EXACT.byteswap().tofile(data), "byte order"),
    ],
)
def test_bad_data_are_refused_and_nothing_is_written(tmp_path, damage, cause):
    header = write_sinogram(tmp_path / "a.s", STACK, EXACT, keys=CORRECTED)
    damage(tmp_path / "a.s")
    before = set(tmp_path.iterdir())
    result = petgan("import", header, "-o", tmp_path / "a.h5")
    assert (result.exit_code, set(tmp_path.iterdir())) == (1, before)
    assert cause in result.stderr


def test_the_data_file_that_is_named_wins_over_a_copied_header(tmp_path):
    header = write_sinogram(tmp_path / "a.s", STACK, EXACT, keys=CORRECTED)
    (tmp_path / "b.s.hdr").write_bytes(header.read_bytes())
    (2 * EXACT).tofile(tmp_path / "b.s")
    assert np.array_equal(stack(tmp_path / "b.s").values, 2 * EXACT)


def test_decay_is_corrected_once(tmp_path):
    header = write_sinogram(tmp_path / "a.s", STACK, EXACT, keys=CORRECTED | timed(2999, 1200))
    assert stack(header).info.decay_factor == pytest.approx(1.45951, abs=1e-5)
    assert np.allclose(stack(header).corrected, 1.45951 * EXACT, rtol=1e-5)
    assert np.array_equal(stack(header, decay=False).corrected, EXACT)
    done = CORRECTED | timed(2999, 1200) | {"%decay correction": "start"}
    assert np.array_equal(stack(write_sinogram(tmp_path / "a.s", STACK, EXACT, keys=done)).corrected, EXACT)


def test_bq_per_ml_needs_every_correction(tmp_path):
    header = write_sinogram(tmp_path / "a.s", STACK, EXACT, keys=CORRECTED | timed(0, 60))
    calibrated = stack(header, calibration=5e4)
    assert calibrated.info.units == "Bq/mL"
    assert np.allclose(calibrated.corrected, EXACT * 5e4 * 1.00316 / 60 / 0.9673, rtol=1e-4)
    write_sinogram(tmp_path / "a.s", STACK, EXACT, keys={"applied corrections": "{normalization}"} | timed(0, 60))
    assert stack(header, calibration=5e4).info.units == "proportional counts"


@pytest.mark.parametrize("option", ["norm", "acf", "mu_map", "background", "scatter", "e7_folder"])
def test_no_correction_is_applied_twice(tmp_path, option):
    header = write_sinogram(tmp_path / "a.s", STACK, EXACT, keys=CORRECTED)
    petgan("import", header, "-o", tmp_path / "a.h5")
    for scan in (header, tmp_path / "a.h5"):
        with pytest.raises(PetganError, match="already corrected"):
            stack(scan, **{option: header})


@pytest.fixture(scope="module")
def debug_folder(tmp_path_factory):
    """A raw scan, as a compressed export's header and e7's debug files."""
    folder, random = tmp_path_factory.mktemp("e7"), np.random.default_rng(3)
    efficiency = SPAN_11.ring_pairs() * np.float32(
        random.uniform(0.7, 1.3, (56, 112)) * (random.random((56, 112)) > 0.1)
    )
    norm = np.divide(1, efficiency, out=np.zeros_like(efficiency), where=efficiency > 0)
    acf, scatter = np.exp(SPAN_11.project(WATER)), STACK.project([((0, 0, 0), 130, 0.05)])
    randoms = 9 * efficiency
    spread = np.concatenate([scatter[SPAN_11.sums(differences)] for differences in SPAN_11.segments])
    prompts = (SPAN_11.project([BODY, *SPOTS]) / acf + spread) * efficiency + randoms
    files = {"emis_00.s": np.stack([randoms, prompts]), "norm3d_00.a": norm, "acf_00.a": acf}
    for name, values in (files | {"smoothed_rand_00.s": randoms, "scatter_estim2d_000000.s": scatter}).items():
        np.float32(values).tofile(folder / name)
    np.save(folder / "background.npy", spread * efficiency + randoms)
    write_sinogram(folder / "raw.s", SPAN_11, np.float32(prompts))
    write_sinogram(folder / "export.s", SPAN_11, np.int16([1]), keys={"%compression": "on"} | timed(0, 60))
    return folder


@pytest.mark.parametrize("way", ["fore", "ssrb"])
def test_the_debug_folder_holds_every_correction(debug_folder, way):
    found = stack(debug_folder / "export.s.hdr", e7_folder=debug_folder, rebinning=way, frame_length=True)
    assert found.info.corrections == set(QUANTITATIVE)
    assert error(fill_gaps(found) * 60, EXACT) < 0.03
    means = [middle_mean(fbp(found, matrix, pixel_mm)) * 60 for matrix, pixel_mm in ((96, 2.0), (48, 4.0))]
    assert means == pytest.approx([1, 1], rel=0.01)


def test_the_debug_files_can_be_named_one_by_one(debug_folder):
    names = {"norm": "norm3d_00.a", "acf": "acf_00.a", "randoms": "smoothed_rand_00.s"}
    files = {option: str(debug_folder / name) for option, name in names.items()}
    scatter = debug_folder / "scatter_estim2d_000000.s"
    assert error(fill_gaps(stack(debug_folder / "raw.s", **files, scatter=scatter)), EXACT) < 0.03
    with pytest.raises(PetganError, match="norm is needed"):
        stack(debug_folder / "raw.s", scatter=scatter)


def test_a_debug_header_stands_in_for_the_scan(debug_folder, tmp_path):
    keys = {"matrix size [1]": 112, "matrix size [2]": 56, "matrix size [3]": 39, "number of z elements": "39 54"}
    keys |= {"number format": "float", "number of bytes per pixel": 4, "name of data file": "emis_00.s"}
    (tmp_path / "emis_00.h33").write_text(header_text(keys), encoding="utf-8")
    (tmp_path / "emis_00.s").write_bytes((debug_folder / "emis_00.s").read_bytes())
    found = stack(tmp_path / "emis_00.s", e7_folder=debug_folder, scanner="mct")
    assert error(fill_gaps(found), EXACT) < 0.03


def water(hounsfield=False):
    """`WATER` for a head-first patient, as (L, P, S) voxels of 3 mm from -94.5 mm on."""
    axis = (np.arange(64) - 31.5) * 3
    x, y, z = np.meshgrid(axis, axis, axis, indexing="ij", sparse=True)
    inside = [
        np.clip((r - np.sqrt((x - a) ** 2 + (y - b) ** 2 + (z + c) ** 2)) / 3 + 0.5, 0, 1) for (a, b, c), r, _ in WATER
    ]
    return 1000 * inside[0] - 1000 + 940 * inside[1] if hounsfield else 0.096 * inside[0] + 0.05 * inside[1]


def water_map(path, unit=1.0, hounsfield=False, lps=False, shift_mm=0):
    values = water(hounsfield) * unit
    affine = np.diag([-3.0, -3, 3, 1])
    affine[:3, 3] = 94.5 + shift_mm, 94.5, -94.5
    image = nib.Nifti1Image(np.float32(values), affine)
    nib.save(image if lps else nib.as_closest_canonical(image), path)
    return path


def test_attenuation_maps_are_placed_by_their_coordinates(debug_folder, tmp_path):
    def corrected(**options):
        files = {"norm": debug_folder / "norm3d_00.a", "background": debug_folder / "background.npy"}
        return fill_gaps(stack(debug_folder / "raw.s", **files, **options))

    ras = corrected(mu_map=water_map(tmp_path / "ras.nii"))
    assert error(ras, corrected(acf=debug_folder / "acf_00.a")) < 0.015
    assert np.allclose(ras, corrected(mu_map=water_map(tmp_path / "lps.nii", 0.1, lps=True)), atol=0.01)
    assert error(corrected(mu_map=water_map(tmp_path / "ct.nii", hounsfield=True)), ras) < 0.005
    moved = water_map(tmp_path / "moved.nii", shift_mm=60)
    with pytest.raises(PetganError, match="misses the emission outline"):
        corrected(mu_map=moved)
    assert np.allclose(ras, corrected(mu_map=moved, mu_shift_mm=(60, 0, 0)), atol=0.01)


def write_ct(folder):
    folder.mkdir()
    for number, plane in enumerate(water(hounsfield=True).T):
        item = pydicom.Dataset()
        item.SOPClassUID, item.SOPInstanceUID = pydicom.uid.CTImageStorage, f"1.2.3.{number}"
        item.set_pixel_data(np.uint16(np.rint(plane + 1024)), "MONOCHROME2", 16)
        item.Modality, item.SeriesInstanceUID, item.RescaleSlope, item.RescaleIntercept = "CT", "1.2.3", 1, -1024
        item.ImagePositionPatient, item.PixelSpacing = [-94.5, -94.5, 3 * number - 94.5], [3, 3]
        item.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        item.save_as(folder / f"{63 - number}.dcm", enforce_file_format=True)
    return folder


def write_interfile_map(path, keys):
    """On scanner axes, with the axis at voxel 32 of 64 as both writers have it."""
    axis = (np.arange(64) - 32) * 3
    z, y, x = np.meshgrid(axis + 1.5, axis, axis, indexing="ij", sparse=True)
    radii = [np.sqrt((x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2) - r for (a, b, c), r, _ in WATER]
    values = sum(10 * mu * np.clip(0.5 - beyond / 3, 0, 1) for beyond, (_, _, mu) in zip(radii, WATER, strict=True))
    values.astype("<f4").tofile(path.with_name("mu.v"))
    keys = keys | {"name of data file": "mu.v", "image data byte order": "LITTLEENDIAN", "number format": "float"}
    for n in (1, 2, 3):
        keys |= {f"matrix size [{n}]": 64, f"scaling factor (mm/pixel) [{n}]": 3, "number of bytes per pixel": 4}
    path.write_text(header_text(keys), encoding="utf-8")
    return path


def bed(position_mm, height_mm=0):
    return {"start horizontal bed position (mm)": position_mm, "start vertical bed position (mm)": height_mm}


SIEMENS_IMAGE = {"%SMS-MI header name space": "image subheader"}
IN_CT_COORDINATES = SIEMENS_IMAGE | {"%gantry offset (mm) [3]": -757}


@pytest.mark.parametrize(
    ("scan_keys", "write"),
    [
        ({}, lambda folder: write_ct(folder / "ct")),
        (bed(300, 90) | {"%patient orientation": "FFS"}, lambda folder: write_interfile_map(folder / "mu.hv", {})),
        (bed(0), lambda folder: write_interfile_map(folder / "mu.v.hdr", SIEMENS_IMAGE | bed(0))),
        (bed(300, 90), lambda folder: write_interfile_map(folder / "mu.v.hdr", SIEMENS_IMAGE | bed(166.987, 90))),
        (bed(300, 90), lambda folder: write_interfile_map(folder / "mu.v.hdr", IN_CT_COORDINATES | bed(923.987, 90))),
    ],
)
def test_a_ct_series_and_interfile_maps_give_the_exact_factors(tmp_path, scan_keys, write):
    attenuated, keys = EXACT * np.exp(-STACK.project(WATER)), {"applied corrections": "{normalization}"} | scan_keys
    found = stack(write_sinogram(tmp_path / "a.s", STACK, attenuated, keys=keys), mu_map=write(tmp_path))
    assert error(found.corrected, EXACT) < 0.015


def test_factors_of_direct_arc_corrected_planes_serve_3d_data(tmp_path):
    attenuated = SPAN_11.project([BODY, *SPOTS]) * np.exp(-SPAN_11.project(WATER))
    header = write_sinogram(tmp_path / "a.s", SPAN_11, attenuated, keys={"applied corrections": "{normalization}"})
    wide = replace(STACK, bin_mm=2.5)
    acf = write_sinogram(tmp_path / "acf.a", wide, np.exp(wide.project(WATER)), keys={"matrix axis label[1]": "x"})
    assert error(stack(header, acf=acf).corrected, EXACT) < 0.025
    write_sinogram(tmp_path / "acf.a", wide, np.exp(-wide.project(WATER)))
    with pytest.raises(PetganError, match="reciprocals"):
        stack(header, acf=acf)


def test_frames_of_a_set_are_sorted_and_share_one_scale(tmp_path):
    headers = []
    for start_s, duration_s in ((600, 1200), (0, 60), (60, 540)):
        rate = np.log(2) / 6586.2
        decays = (np.exp(-rate * start_s) - np.exp(-rate * (start_s + duration_s))) / rate
        keys = CORRECTED | timed(start_s, duration_s)
        if start_s == 600:
            keys |= {"%study time (hh:mm:ss GMT+00:00)": "00:40:00"} | timed(0, duration_s)
        headers.append(write_sinogram(tmp_path / f"a{start_s}.s", STACK, EXACT * np.float32(decays), keys=keys))
    scan = load_scan(write_set(tmp_path / "a.mhdr", headers))
    assert (scan.gated, [beds[0].info.frame_start_s for beds in scan]) == (False, [0, 60, 600])
    assert all(np.allclose(beds[0].corrected, EXACT, rtol=1e-5) for beds in scan)
    gates = [write_sinogram(tmp_path / f"g{n}.s", STACK, EXACT, keys=CORRECTED | timed(0, 60)) for n in range(2)]
    assert load_scan(write_set(tmp_path / "g.mhdr", gates)).gated


@pytest.mark.parametrize(("position", "sign"), [("HFS", 1), ("FFS", -1)])
def test_beds_are_stitched_by_position_and_sensitivity(tmp_path, position, sign):
    step_mm, middle_mm = 45.3, 19 * 2.027
    spot = ((30, -20, -step_mm / 2), 8, 4.0)  # in the overlap, as the bed at 0 sees it
    headers = []
    for bed_mm in (step_mm, 0):
        keys = CORRECTED | {"start horizontal bed position (mm)": bed_mm, "%patient orientation": position}
        seen = [((30, -20, spot[0][2] + bed_mm), *spot[1:])]
        headers.append(write_sinogram(tmp_path / f"bed{bed_mm}.s", STACK, STACK.project(seen), keys=keys))
    (beds,) = load_scan(write_set(tmp_path / "a.mhdr", headers))
    volumes = [
        fbp(replace(each, info=replace(each.info, patient_position="HFS")), 48, 2.0).values[::-1] for each in beds
    ]
    placing = [bed.info for bed in beds], [plane_sensitivity(bed) for bed in beds], beds[0].geometry.plane_mm
    volume, info = stitch_beds(volumes, *placing)
    wanted = (30 * sign, -20, sign * (step_mm / 2 - middle_mm))
    assert centroid(to_patient(volume, 2.0, 2.027, info), wanted, 1) == pytest.approx(wanted, abs=0.3)
    assert (len(volume), Correction.SCATTER in info.corrections) == (61, True)
    profile = stitch_beds([np.full((39, 1, 1), level, "f4") for level in (0, 1)], *placing)[0].ravel()
    assert profile[[0, 21, 40, 60]] == pytest.approx([0, 0, 1, 1])
    assert np.diff(profile).max() < 0.07


@pytest.mark.parametrize("advancing", [True, False])
@pytest.mark.parametrize("step_s", [2, 600])
def test_a_frame_delay_counts_once(tmp_path, advancing, step_s):
    headers = []
    for start_s in range(0, 3 * step_s, step_s):
        study = datetime(2024, 3, 1, 23, 55) + timedelta(seconds=start_s * advancing)
        keys = {"%study date (yyyy:mm:dd)": f"{study:%Y:%m:%d}", "%study time (hh:mm:ss GMT+00:00)": f"{study:%X}"}
        values = EXACT * np.float32(2 ** (-start_s / 6586.2))
        headers.append(
            write_sinogram(tmp_path / f"{start_s}.s", STACK, values, keys=CORRECTED | keys | timed(start_s, step_s))
        )
    stacks = [beds[0] for beds in load_scan(write_set(tmp_path / "a.mhdr", headers))]
    assert [each.info.frame_start_s for each in stacks] == [0, step_s, 2 * step_s]
    assert {each.info.scan_start for each in stacks} == {datetime(2024, 3, 1, 23, 55, tzinfo=UTC)}
    assert np.allclose(stacks[2].corrected, stacks[0].corrected, rtol=1e-5)
    if advancing:  # as Siemens writes it: a frame by itself is on the same clock
        for alone in map(stack, (headers[2], write_set(tmp_path / "one.mhdr", headers[2:]))):
            assert (alone.info.scan_start, alone.info.frame_start_s) == (stacks[0].info.scan_start, 2 * step_s)


def test_real_headers_give_the_positions_and_pixel_of_outside_sources(shared, tmp_path):
    mct = shared / "headers/siemens-mct/CylinderPET-LM-00-0.s.hdr"
    assert describe(mct).info.lacks_gantry_offset
    assert describe(mct, LoadOptions(gantry_offset_mm=(0, 0, -754.15))).info.centre_lps_mm[2] == pytest.approx(
        1446, abs=0.5
    )
    mmr = describe(shared / "headers/siemens-mmr/pet_listmode.l.hdr").info
    assert (mmr.centre_lps_mm, mmr.lacks_gantry_offset) == ((0, 0, -56), False)
    vision = {"!originating system": 1208, "scale factor (mm/pixel) [1]": 1.6}
    assert describe(
        write_sinogram(tmp_path / "a.s", STACK, EXACT, keys=vision)
    ).layout.geometry.bin_mm == pytest.approx(1.65)

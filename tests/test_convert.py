"""`petgan import` and `petgan reorganise`, and reading their files back."""

import json
import re
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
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
    middle_mean,
    petgan,
    whole,
    write_set,
    write_sinogram,
)

from petgan.core.dead_bins import fill_gaps
from petgan.core.errors import PetganError
from petgan.core.geometry import SinogramGeometry
from petgan.core.reorganisation import fold, occupied_mm, reorganise
from petgan.core.sinogram import ScanInfo, Sinogram, Statistics
from petgan.corrections.scan import LoadOptions, input_files, load_scan, open_scan
from petgan.io.images.registry import read_image
from petgan.io.scans.stir import write_stir
from petgan.workflows.convert import import_scan

RELEASED = Path(__file__).parent / "released/sinogram"
PLACED = F18 | {"%patient orientation": "FFS", "start horizontal bed position (mm)": 300, "!image duration (sec)": 600}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    random, efficiency = np.random.default_rng(0), SPAN_11.ring_pairs() * SPAN_11.gaps()
    prompts = np.int16(random.poisson((0.2 * SPAN_11.project([BODY, *SPOTS]) + 1) * efficiency))
    path = tmp_path_factory.mktemp("raw") / "a.s"
    return write_sinogram(path, SPAN_11, prompts, random.poisson(efficiency), PLACED)


@pytest.fixture(scope="module")
def reorganised(raw):
    petgan("reorganise", raw, "-o", raw.with_name("square.h5"))
    return raw.with_name("square.h5")


def test_hdf5_keeps_counts_corrections_and_facts(raw, tmp_path):
    assert petgan("import", raw, "-o", tmp_path / "a.h5", "--rebin", "ssrb").exit_code == 0
    wanted, found = load_scan(raw, LoadOptions(rebinning="ssrb"))[0][0], load_scan(tmp_path / "a.h5")[0][0]
    assert (found.geometry, found.info) == (wanted.geometry, wanted.info)
    assert np.array_equal(found.values, wanted.values)
    assert np.allclose(found.multiplier, wanted.multiplier, rtol=1e-6, atol=0)
    assert np.allclose(found.background, wanted.background, rtol=1e-6, atol=0)
    assert (tmp_path / "a.h5").stat().st_size < wanted.values.nbytes / 2
    facts = json.loads(petgan("info", tmp_path / "a.h5", "--json").stdout)
    assert facts["provenance"]["options"] == {"rebinning": "ssrb"}
    assert str(raw.parent) not in json.dumps(facts["provenance"])
    assert "already exists" in petgan("import", raw, "-o", tmp_path / "a.h5").stderr


def histogram(data):
    counts = np.zeros((3, *whole(data, data.prompts).shape))
    for part in data.events():
        np.add.at(counts.ravel(), part.addresses, part.counts)
    return counts


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    """Two frames of three TOF bins, with a norm and with scatter in each TOF bin."""
    folder, random, shape = tmp_path_factory.mktemp("timed"), np.random.default_rng(0), (sum(SPAN_11.table), 56, 112)
    np.save(folder / "norm.npy", random.uniform(1, 2, shape))
    for name, dtype in (("scan", "i2"), ("scatter", "f4")):
        frames = []
        for n in range(2):
            keys = PLACED | {"image relative start time (sec)": 600 * n}
            blocks = list(random.poisson(0.5, (3, *shape)).astype(dtype))
            frames.append(write_sinogram(folder / f"{name}{n}.s", SPAN_11, blocks, keys=keys))
        write_set(folder / f"{name}.mhdr", frames)
    return folder


@pytest.mark.parametrize("tof", [True, False])
def test_3d_counts_keep_their_tof_bins_and_named_terms(timed, tmp_path, tof):
    options = LoadOptions(norm=timed / "norm.npy", scatter=timed / "scatter.mhdr", tof=tof)
    import_scan(timed / "scan.mhdr", tmp_path / "a.h5", options)
    source, imported = open_scan(timed / "scan.mhdr", options), open_scan(tmp_path / "a.h5")
    wanted, found = source.data(1, bare=True), imported.data(1, bare=True)
    assert (found.layout, found.info, found.totals()) == (wanted.layout, wanted.info, wanted.totals())
    assert np.array_equal(histogram(found)[: 3 if tof else 1], histogram(wanted) if tof else [histogram(wanted).sum(0)])
    assert sorted(found.factors) == sorted(wanted.factors) == ["decay", "frame length", "normalisation"]
    assert all(np.array_equal(whole(found, found.factors[n]), whole(wanted, wanted.factors[n])) for n in found.factors)
    stored, given = found.additive["scatter"], wanted.additive["scatter"]
    assert np.array_equal(whole(found, stored.read), whole(wanted, given.read))
    assert not tof or np.array_equal(stored.in_tof_bin(2), given.in_tof_bin(2))
    assert imported.data(0, bare=True).factors["normalisation"] is found.factors["normalisation"]


def rewritten(file, name, change):
    values = change(file.pop(name)[...])
    file[name] = values


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: rewritten(file, "stacks/0000_00/events/00000/steps", lambda steps: steps + 999),
        lambda file: rewritten(file, "stacks/0000_00/events/00000/counts", lambda counts: counts[1:]),
        lambda file: rewritten(file, "terms/00000/values", lambda values: values[:, 1:]),
        lambda file: file["terms"].pop("00001"),
        lambda file: file["stacks/0000_00"].attrs.modify("planes", 5),
        lambda file: file["stacks/0000_00"].attrs.modify("counts", "{}"),
    ],
)
def test_damaged_3d_counts_are_refused(raw, tmp_path, damage):
    import_scan(raw, tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        damage(file)
    with pytest.raises(PetganError, match="damaged"):
        open_scan(tmp_path / "a.h5").measured()


def test_an_imported_file_takes_attenuation_later_but_no_second_norm(raw, tmp_path):
    petgan("import", raw, "-o", tmp_path / "a.h5")
    np.save(tmp_path / "two.npy", np.full((56, 112), 2.0))
    plain, twice = (load_scan(tmp_path / "a.h5", LoadOptions(acf=acf))[0][0] for acf in (None, tmp_path / "two.npy"))
    assert np.allclose(twice.corrected, 2 * plain.corrected, rtol=1e-5)
    with pytest.raises(PetganError, match="petgan import"):
        load_scan(tmp_path / "a.h5", LoadOptions(norm=tmp_path / "two.npy"))


def test_stir_export_keeps_values_geometry_and_position(raw, tmp_path):
    petgan("import", raw, "-o", tmp_path / "b.hs")
    wanted, found = load_scan(raw)[0][0], load_scan(tmp_path / "b.hs")[0][0]
    assert np.array_equal(found.corrected, fill_gaps(wanted))
    assert np.allclose(found.geometry.s_mm, wanted.geometry.s_mm)
    assert np.allclose(found.geometry.angles_rad, wanted.geometry.angles_rad)
    assert found.info == replace(wanted.info, notes=(), decay_factor=pytest.approx(wanted.info.decay_factor))


def test_an_export_never_replaces_its_input(tmp_path):
    header = write_sinogram(tmp_path / "a.s", STACK, np.ones((39, 56, 112), "i2"), keys=CORRECTED)
    before = (tmp_path / "a.s").read_bytes()
    assert "is an input" in petgan("import", header, "-o", tmp_path / "a.hs", "--overwrite").stderr
    assert (tmp_path / "a.s").read_bytes() == before


@pytest.mark.parametrize("planes", [1, 2, 3])
def test_stir_frames_with_scales(tmp_path, planes):
    geometry = SinogramGeometry(planes, 8, 9, 2.5, 3.0, 0.1)
    values = np.random.default_rng(0).random(geometry.shape, "f4")
    frames = [Sinogram(values * n, geometry, ScanInfo(frame_start_s=10.0 * n, duration_s=10.0)) for n in (1, 2)]
    write_stir(tmp_path / "a.hs", iter(frames), [1, 3])
    (first,), (second,) = load_scan(tmp_path / "a.hs", LoadOptions(frame_length=False))
    assert (second.geometry.plane_mm, second.info.frame_start_s) == (2.5, 20)
    assert np.allclose(second.corrected, 6 * first.corrected)


def test_numpy_arrays_take_their_geometry_from_options(tmp_path):
    sampling = replace(STACK, bin_mm=2.2)
    np.save(tmp_path / "a.npy", sampling.project([BODY, *SPOTS]).swapaxes(0, 1))
    assert "--bin-size and --plane-spacing" in petgan("import", tmp_path / "a.npy", "-o", tmp_path / "a.h5").stderr
    options = ("--bin-size", 2.2, "--plane-spacing", 2.027, "--first-view", 5 * 180 / 672, "--by-view")
    petgan("import", tmp_path / "a.npy", "-o", tmp_path / "a.h5", *options)
    assert centroid(fbp(load_scan(tmp_path / "a.h5")[0][0]), (52, -25, -11), 1.5) == pytest.approx(
        (52, -25, -11), abs=0.2
    )
    np.save(tmp_path / "a.npy", np.array([{}]))
    assert "NumPy file of numbers" in petgan("import", tmp_path / "a.npy", "-o", tmp_path / "b.h5", *options).stderr


def test_a_3d_array_takes_the_segments_of_its_scanner(tmp_path):
    sampling = Sampling(rings=55, reach=27, views=24, bins=64)
    np.save(tmp_path / "a.npy", sampling.project([((20, 0, 30), 30, 1.0)]) * sampling.ring_pairs())
    options = LoadOptions(scanner="mct", arc_corrected=False)
    direct = replace(sampling, stack=True).project([((20, 0, 30), 30, 1.0)])
    assert np.linalg.norm(load_scan(tmp_path / "a.npy", options)[0][0].corrected - direct) < 0.03 * np.linalg.norm(
        direct
    )
    np.save(tmp_path / "a.npy", np.ones((200, 24, 64)))
    with pytest.raises(PetganError, match="fit no sinogram"):
        load_scan(tmp_path / "a.npy", options)


@pytest.mark.parametrize("method", ["gan", "fbp", "osem", "osem-psf"])
def test_every_method_reconstructs_a_reorganised_file(reorganised, tmp_path, method):
    petgan("reconstruct", reorganised, "-o", tmp_path / "out", "--method", method, "--matrix", 48, "--pixel-size", 4)
    assert middle_mean(read_image(tmp_path / "out")) == pytest.approx(0.2 * 1.0319, rel=0.03)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.attrs.modify("version", 3), "Update petgan"),
        (lambda file: file.attrs.pop("format"), "did not write"),
        (lambda file: file["stacks/0000_00"].attrs.modify("views", 57), "damaged"),
        (lambda file: file["stacks/0000_00"].attrs.modify("bins", 10**9), "outside the range"),
        (lambda file: file["stacks"].__setitem__("0001_00", h5py.ExternalLink("other.h5", "/")), "not stored in it"),
    ],
)
def test_foreign_and_damaged_hdf5_is_refused(tmp_path, damage, cause):
    petgan("import", write_sinogram(tmp_path / "a.s", STACK, np.ones((39, 56, 112), "f4")), "-o", tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        damage(file)
    with pytest.raises(PetganError, match=cause):
        load_scan(tmp_path / "a.h5")


def test_a_reorganised_file_gives_back_position_and_units(reorganised):
    with h5py.File(reorganised) as file:
        square = file["sinogram"][...]
    assert (square.shape, square.min(), square.max()) == ((39, 256, 256), -1, pytest.approx(1))
    assert np.allclose(square[:, :128, 1:], square[:, 128:, :0:-1], atol=1e-4)
    assert reorganised.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    image = fbp(load_scan(reorganised)[0][0])
    wanted = (-52, -25, 11 - 300 + 19 * 2.027)
    assert centroid(image, wanted, 0.4) == pytest.approx(wanted, abs=0.4)
    assert middle_mean(image) == pytest.approx(0.2 * 1.0319, rel=0.02)


def test_cropping_drops_noise_but_never_counts():
    geometry = SinogramGeometry(3, 140, 360, 2.0, 2.0)
    values = np.float32(np.broadcast_to(100 * (np.abs(geometry.s_mm) < 90), geometry.shape))
    noisy = values + np.float32(np.random.default_rng(0).normal(0, 5, geometry.shape))
    assert [occupied_mm(each, geometry) for each in (values, noisy)] == pytest.approx([93, 93])
    values[1, 7, 30], noisy[:, :, 340] = 0.01, noisy[:, :, 340] + 2
    assert occupied_mm(values, geometry) > 300 < occupied_mm(noisy, geometry)
    back, folded = fold(reorganise(values, geometry))
    assert back.mean(1).sum() * folded.bin_mm == pytest.approx(values.mean(1).sum() * 2.0, rel=1e-3)
    assert not fold(reorganise(0 * values, geometry))[0].any()


@pytest.mark.parametrize(("way", "statistics"), [("ssrb", Statistics.POISSON), ("fore", Statistics.PRECORRECTED)])
def test_files_of_the_first_release_open_whole(way, statistics):
    stacks = [stack for (stack,) in load_scan(RELEASED / f"{way}.h5")]
    assert np.allclose([stack.corrected for stack in stacks], np.load(RELEASED / "corrected.npz")[way], rtol=1e-6)
    assert [(stack.statistics, stack.info.frame_start_s) for stack in stacks] == [(statistics, 0), (statistics, 60)]
    info = stacks[1].info
    assert (info.scan_start.isoformat(), info.isotope, info.scanner) == (
        "2024-03-02T00:30:00+00:00",
        "F-18",
        "Biograph mCT",
    )
    assert (info.decay_factor, len(info.corrections)) == (pytest.approx(1.00952, abs=1e-5), 3)


def test_an_imported_file_holds_no_name_of_an_input(raw, tmp_path):
    np.save(tmp_path / "Smith.npy", np.ones((56, 112)))
    petgan("import", raw, "-o", tmp_path / "a.h5", "--acf", tmp_path / "Smith.npy")
    petgan("import", RELEASED / "ssrb.h5", "-o", tmp_path / "b.h5")
    assert b"Smith" in (RELEASED / "ssrb.h5").read_bytes()
    for name in ("a.h5", "b.h5"):
        assert not re.search(rb"Smith|a\.s\.hdr|ssrb\.h5", (tmp_path / name).read_bytes())


def test_every_file_that_is_read_is_listed(raw, tmp_path):
    norm = write_sinogram(tmp_path / "n.a", SPAN_11, np.ones(1, "f4"))
    (tmp_path / "ct").mkdir()
    (tmp_path / "ct/1.dcm").touch()
    found = input_files(raw, LoadOptions(norm=norm, mu_map=tmp_path / "ct"))
    assert found == (raw, raw.with_suffix(""), norm, tmp_path / "n.a", tmp_path / "ct/1.dcm")
    (tmp_path / "acf_00.a").touch()
    assert input_files(raw, LoadOptions(e7_folder=tmp_path))[2:] == (tmp_path / "acf_00.a",)

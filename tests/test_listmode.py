"""The list-mode decoder against a word-by-word count, its frames, and its containers."""

from dataclasses import replace

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from siemens_scan import CORRECTED, STACK, Sampling, header_text, listmode_keys, petgan, write_sinogram

from petgan.core.errors import PetganError
from petgan.core.source import Thinning
from petgan.corrections.scan import LoadOptions, load_scan
from petgan.io.scans import listmode
from petgan.io.scans.frames import parse_frames
from petgan.io.scans.registry import identify

TINY = Sampling(rings=4, span=1, reach=2, views=6, bins=8)
BINS = sum(TINY.table) * 6 * 8
PROMPT, TIME = 1 << 30, 1 << 31


def write_listmode(path, words, tof_bins=1, sampling=TINY):
    np.array(words, "<u4").tofile(path)
    path.with_suffix(".l.hdr").write_text(header_text(listmode_keys(sampling, path.name, tof_bins)), encoding="utf-8")
    return path


def random_words(seed, count, tof_bins=1, first_ms=0):
    random = np.random.default_rng(seed)
    kind = random.choice(4, count, p=[0.6, 0.2, 0.1, 0.1])
    kind[random.integers(min(count, 3))] = 2
    prompts = PROMPT + random.integers(BINS * tof_bins, size=count)
    delayeds = random.integers(BINS, size=count) + BINS * tof_bins * (tof_bins > 1)
    times = TIME + first_ms + np.cumsum(kind == 2) - 1
    return np.choose(kind, [prompts, delayeds, times, random.integers(0b101 << 29, 1 << 32, count)]).tolist()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 999), st.integers(1, 400), st.sampled_from([1, 3]), st.integers(0, 10**8), st.data())
def test_any_window_matches_a_count_word_by_word(tmp_path_factory, seed, count, tof_bins, first_ms, data):
    words = random_words(seed, count, tof_bins, first_ms)
    start_ms = data.draw(st.integers(0, sum(word >> 29 == 4 for word in words) - 1))
    stop_ms = start_ms + data.draw(st.integers(1, 50))
    wanted, now = np.zeros((2, BINS)), 0
    for word in words:
        now = word - TIME - first_ms if word >> 29 == 4 else now
        if word < TIME and start_ms <= now < stop_ms:
            wanted[word >> 30, word % PROMPT % BINS] += 1
    delayeds, prompts = wanted.reshape(2, -1, 6, 8)
    file = identify(write_listmode(tmp_path_factory.getbasetemp() / "a.l", words, tof_bins))
    (source,) = file.cut(file.describe(LoadOptions())[0][0], f"{start_ms}-{stop_ms}ms", Thinning(), None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(listmode, "_CHUNK_WORDS", 37)
        counts = source.read(source.layout)
        counts.delayeds()
    assert np.array_equal(np.concatenate([counts.prompts(segment) for segment in source.layout.segments]), prompts)
    assert np.array_equal(counts.delayeds().per_plane, delayeds.sum((1, 2)))
    assert np.array_equal(counts.delayeds().pattern, delayeds.sum(0))


@pytest.mark.parametrize(
    ("spec", "frames"),
    [
        ("47-59min", [(2820, 3540)]),
        ("53\u201354 min; 47 MIN to 48 min", [(2820, 2880), (3180, 3240)]),
        ("2x10s, 1.5min,", [(0, 10), (10, 20), (20, 110)]),
        ("0-59m,every 30 seconds", [(0, 3540), (3540, 3570), (3570, 3600)]),
        ("500ms-1", [(0.5, 0.001)]),
    ],
)
def test_frame_schedules(spec, frames):
    if frames[0][0] < frames[0][1]:
        assert parse_frames(spec, 3600.014) == frames
    else:
        with pytest.raises(PetganError, match="does not end after"):
            parse_frames(spec, 3600)


@pytest.mark.parametrize("spec", ["", "soon", "5-5", "0x3s", "3x0s", "every 1ms", "999999999x1s", "10 days"])
def test_senseless_schedules_are_refused(spec):
    with pytest.raises(PetganError, match="`frames`"):
        parse_frames(spec, 3600)


def test_frames_and_a_kept_fraction_keep_the_rate(tmp_path):
    path = write_listmode(tmp_path / "a.l", random_words(0, 100_000))
    options = LoadOptions(rebinning="ssrb")
    whole, tenth = (load_scan(path, replace(options, keep=keep))[0][0] for keep in (1, 0.1))
    assert tenth.values.sum() == pytest.approx(whole.values.sum() / 10, rel=0.04)
    assert tenth.corrected.sum() == pytest.approx(whole.corrected.sum(), rel=0.06)
    frames = [beds[0] for beds in load_scan(path, replace(options, frames="2s,3s,1min", keep=0.1))]
    assert np.array_equal(sum(frame.values for frame in frames), tenth.values)
    assert [frame.info.frame_start_s for frame in frames] == [0, 2, 5]
    assert sum(frame.info.duration_s for frame in frames) == pytest.approx(whole.info.duration_s)
    assert [frame.corrected.sum() for frame in frames] == pytest.approx([whole.corrected.sum()] * 3, rel=0.15)


def test_a_background_is_thinned_with_the_events(tmp_path):
    path = write_listmode(tmp_path / "a.l", random_words(0, 100_000))
    np.save(tmp_path / "background.npy", np.full((6, 8), 40.0))
    options = LoadOptions(rebinning="ssrb", background=tmp_path / "background.npy")
    whole, half = (load_scan(path, replace(options, keep=keep))[0][0] for keep in (1, 0.5))
    assert half.corrected.sum() == pytest.approx(whole.corrected.sum(), rel=0.05)


@pytest.mark.parametrize(
    ("words", "frames", "cause"),
    [
        ([], None, "no time tags"),
        ([TIME, PROMPT + BINS], None, "outside the sinogram"),
        ([TIME + 9, PROMPT, TIME + 2], None, "backwards"),
        ([TIME, PROMPT, TIME + 1], "47-59min", "is empty"),
    ],
)
def test_bad_list_mode_is_refused(tmp_path, words, frames, cause):
    with pytest.raises(PetganError, match=cause):
        load_scan(write_listmode(tmp_path / "a.l", words), LoadOptions(frames=frames))


def wrap(path, text, data, implicit):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = "1.3.12.2.1107.5.9.1", "1.2.3"
    dataset.add_new(0x00291010, "OB", b"SV10\4\3\2\1 a:=b " if implicit else text)
    dataset.add_new(0x00291110, "OB", text if implicit else b"")
    if path.suffix == ".IMA":
        dataset.add_new(0x7FE11010, "OB", data)
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2" + ".1" * (not implicit)
    dataset.save_as(path, enforce_file_format=True)
    if path.suffix == ".ptd":
        path.write_bytes(data + path.read_bytes())
    if path.suffix == ".dcm":
        path.with_suffix(".bf").write_bytes(data)


@pytest.mark.parametrize(("name", "opened"), [("b.ptd",) * 2, ("b.IMA",) * 2, ("b.dcm",) * 2, ("b.dcm", "b.bf")])
@pytest.mark.parametrize("implicit", [False, True])
def test_dicom_wrappers_give_what_the_plain_files_give(tmp_path, name, opened, implicit):
    values = np.random.default_rng(0).random((39, 56, 112), "f4")
    write_sinogram(tmp_path / "a.s", STACK, values, keys=CORRECTED)
    for plain in (write_listmode(tmp_path / "a.l", random_words(0, 5000)), tmp_path / "a.s"):
        wrap(tmp_path / name, plain.with_name(plain.name + ".hdr").read_bytes(), plain.read_bytes(), implicit)
        assert np.array_equal(load_scan(tmp_path / opened)[0][0].corrected, load_scan(plain)[0][0].corrected)


def test_measured_list_mode_goes_to_dicom(shared, tmp_path):
    folder = shared / "sinograms/mmr_listmode"
    scan = load_scan(folder / "small_listmode_file.l")
    assert (scan[0][0].totals.prompts, scan[0][0].totals.delayeds) == (218_881, 35_320)
    assert np.array_equal(scan[0][0].values, np.load(folder / "mmr_ssrb.npz")["prompts"])
    assert scan[0][0].info.duration_s == pytest.approx(0.61, abs=0.01)
    petgan("reconstruct", scan.path, "-o", tmp_path / "out", "--method", "fbp", "--matrix", 32, "--pixel-size", 10)
    assert len(list((tmp_path / "out/dicom").iterdir())) == 127


def test_a_file_that_is_cut_short_or_blank_is_not_taken_for_whole(tmp_path):
    words = random_words(0, 40_000)
    path = write_listmode(tmp_path / "a.l", words[:20_000])
    half = load_scan(path)[0][0]
    assert any("shorter than its header" in note for note in half.info.notes)
    with path.with_suffix(".l.hdr").open("a", encoding="utf-8") as header:
        header.write("%total listmode word counts:=40000\n")
    np.uint32(words[:20_000] + [0] * 20_000).tofile(path)
    padded = load_scan(path)[0][0]
    assert np.array_equal(padded.corrected, half.corrected)
    assert any("cut short: 20,000 of 40,000 words" in note for note in padded.info.notes)
    np.uint32(words[:20_000] + [0] * 5000 + words[25_000:]).tofile(path)
    with pytest.raises(PetganError, match="blank"):
        load_scan(path)

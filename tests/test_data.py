"""Projection data keep their segments, TOF bins and named terms."""

import json
from functools import reduce

import numpy as np
import pytest
from siemens_scan import BODY, F18, SPAN_11, SPOTS, STACK, Sampling, header_text, listmode_keys, write_sinogram

from petgan.core.sinogram import Correction, Statistics
from petgan.corrections.scan import LoadOptions, load_scan, open_scan
from petgan.io.scans import listmode

TIMED = F18 | {"!image duration (sec)": 60}


def histogram(data):
    shape = (
        len(data.layout.tof.centres_mm) if data.layout.tof else 1,
        data.layout.planes,
        *data.layout.geometry.shape[1:],
    )
    counts = np.zeros(np.prod(shape))
    for events in data.events():
        np.add.at(counts, events.addresses, 1 if events.counts is None else events.counts)
    return counts.reshape(shape)


def whole(data, read):
    return np.concatenate([np.broadcast_to(read(s), data.layout.shape(s)) for s in data.layout.segments])


def test_the_tof_bins_of_a_file_by_stir_point_at_its_activity(shared):
    data = open_scan(shared / "stir/tof2d.hs").data()
    truth = json.loads((shared / "stir/tof2d.json").read_text(encoding="utf-8"))
    tof, geometry = data.layout.tof, data.layout.geometry
    assert (tof.bin_mm, tof.fwhm_mm, geometry.interleaved) == (
        pytest.approx(41.97, 1e-3),
        pytest.approx(59.96, 1e-3),
        False,
    )
    counts = histogram(data).sum((1, 3))
    along_mm = tof.centres_mm @ counts / counts.sum(0)
    cylinder, spheres = truth["cylinder"], truth["spheres"]
    masses = [np.pi * cylinder["radius_x_mm"] * cylinder["radius_y_mm"] * cylinder["length_mm"]]
    masses += [np.pi / 6 * ball["diameter_mm"] ** 3 * (ball["activity_ratio"] - 1) for ball in spheres]
    x, y, _ = np.average([part["centre_lps_mm"] for part in (cylinder, *spheres)], 0, masses)
    assert along_mm == pytest.approx(x * np.sin(geometry.angles_rad) - y * np.cos(geometry.angles_rad), abs=0.6)


def test_a_siemens_sinogram_keeps_its_tof_bins_and_names_its_terms(tmp_path):
    random, sampling = np.random.default_rng(0), Sampling(views=28, bins=32)
    shape = (sum(sampling.table), 28, 32)
    blocks, randoms = list(random.poisson(0.3, (13, *shape)).astype("i2")), random.poisson(1, shape)
    scatter = random.random((13, *shape), np.float32)
    scatter.tofile(tmp_path / "scatter.s")
    header = write_sinogram(tmp_path / "a.s", sampling, blocks, randoms, TIMED)
    data = open_scan(header, LoadOptions(scatter=tmp_path / "scatter.s", frame_length=True)).data()
    assert data.layout.tof.centres_mm[:3] == pytest.approx([5.86, 52.70, -40.99], abs=0.01)
    assert (data.layout.geometry.mashing, data.layout.geometry.interleaved, data.statistics) == (
        12,
        True,
        Statistics.POISSON,
    )
    assert np.array_equal(histogram(data), blocks)
    assert np.array_equal(whole(data, data.prompts), sum(blocks))
    assert set(data.factors) >= {Correction.DECAY, Correction.FRAME_LENGTH}
    assert whole(data, data.factors[Correction.FRAME_LENGTH]).mean() == pytest.approx(60)
    assert whole(data, data.additive[Correction.RANDOMS].read).sum() == pytest.approx(randoms.sum(), rel=1e-4)
    assert data.additive[Correction.SCATTER].in_tof_bin(4).sum() == pytest.approx(scatter[4].sum(), rel=1e-4)


def test_the_terms_explain_the_prompts_along_oblique_lines(tmp_path):
    lines, survival = SPAN_11.project([BODY, *SPOTS]), np.exp(-SPAN_11.project([(BODY[0], BODY[1], 0.0096)]))
    prompts = lines * survival * SPAN_11.ring_pairs() * SPAN_11.gaps()
    np.save(tmp_path / "acf.npy", 1 / survival)
    data = open_scan(write_sinogram(tmp_path / "a.s", SPAN_11, prompts), LoadOptions(acf=tmp_path / "acf.npy")).data()
    assert np.allclose(reduce(np.multiply, (whole(data, f) for f in data.factors.values())) * lines, prompts, rtol=1e-4)


def test_span_1_list_mode_is_read_once_into_the_working_span(tmp_path, monkeypatch):
    fine, coarse = (Sampling(55, span, 49, 4, 8) for span in (1, 11))
    random = np.random.default_rng(1)
    tof, plane, place = (random.integers(size, size=5000) for size in (13, sum(fine.table), 32))
    words = (1 << 30) + (tof * sum(fine.table) + plane) * 32 + place
    np.uint32([1 << 31, *words, (1 << 31) + 999]).tofile(tmp_path / "a.l")
    (tmp_path / "a.l.hdr").write_text(header_text(listmode_keys(fine, "a.l", 13)), encoding="utf-8")
    planes = [(d, total) for group in coarse.segments for total in coarse.sums(group) for d in [group]]
    homes = [
        next(n for n, (group, at) in enumerate(planes) if at == total and d in group)
        for (d,) in fine.segments
        for total in fine.sums([d])
    ]
    wanted = np.zeros((13, len(planes), 32))
    np.add.at(wanted, (tof, np.array(homes)[plane], place), 1)
    data = open_scan(tmp_path / "a.l").data()
    monkeypatch.setattr(listmode.Stream, "words", None)
    assert np.array_equal(histogram(data).reshape(wanted.shape), wanted)
    assert np.array_equal(whole(data, data.prompts).reshape(wanted.shape[1:]), wanted.sum(0))


def test_statistics_follow_the_kind_of_data_and_not_one_bin(tmp_path):
    counts = np.float32(np.random.default_rng(2).poisson(0.05 * STACK.project([BODY])))
    counts[0, 0, 0] = -3

    def statistics(values, keys=TIMED, sampling=STACK, **options):
        header = write_sinogram(tmp_path / "a.s", sampling, values, keys=keys)
        return load_scan(header, LoadOptions(**options))[0][0].statistics

    assert statistics(counts) == statistics(counts * 0.37) == Statistics.POISSON
    assert statistics(counts - 1) == Statistics.PRECORRECTED
    assert statistics(counts, TIMED | {"applied corrections": "{normalization}"}) == Statistics.PRECORRECTED
    exact = SPAN_11.project([BODY])
    assert statistics(exact + 1, sampling=SPAN_11, rebinning="fore") == Statistics.PRECORRECTED
    assert statistics(exact, sampling=SPAN_11, rebinning="ssrb") == Statistics.POISSON


@pytest.mark.parametrize(("level", "way"), [(2e-4, "too few for FORE"), (2e-2, "(FORE)")])
def test_scaling_the_data_scales_the_stack(tmp_path, level, way):
    counts = np.float32(np.random.default_rng(3).poisson(level * SPAN_11.project([BODY]) * SPAN_11.ring_pairs()))
    plain = load_scan(write_sinogram(tmp_path / "a.s", SPAN_11, counts))[0][0]
    assert way in plain.info.notes[-1]
    for scale in (0.5, 0.0137, 40):
        scaled = load_scan(write_sinogram(tmp_path / "a.s", SPAN_11, counts * np.float32(scale)))[0][0]
        assert np.allclose(scaled.corrected / scale, plain.corrected, atol=1e-3 * plain.corrected.max())

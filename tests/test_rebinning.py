"""3D data against exact line integrals: position, level and sharpness."""

import json
from dataclasses import replace

import numpy as np
import pytest
from siemens_scan import BODY, CORRECTED, SPAN_11, SPOTS, STACK, Sampling, centroid, fbp, middle_mean, write_sinogram

from petgan.core.dead_bins import fill_gaps
from petgan.corrections.rebinning import tilted
from petgan.corrections.scan import LoadOptions, Rebinning, load_scan
from petgan.io.scans.registry import describe

STEEP = Sampling(rings=40, span=3, reach=37, views=48, bins=72, bin_mm=4.0)


def stack(header, **options):
    return load_scan(header, LoadOptions(**options))[0][0]


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    "sampling",
    [
        replace(STEEP, views=64),
        replace(STEEP, views=42, bins=71),
        replace(STEEP, bin_mm=None, bins=136, span=11),
        replace(STEEP, span=1, reach=24, rings=26),
    ],
)
def test_fore_beats_single_slice_rebinning_off_axis(tmp_path, sampling):
    point = [((95, -50, 9), 7, 1.0)]
    keys = {"applied corrections": "{normalization" + ",radial arc-correction" * bool(sampling.bin_mm) + "}"}
    # 64 views do not divide the ring, so the first view is stated.
    first_view_deg = (336 / sampling.views - 1) * 180 / 672
    header = write_sinogram(tmp_path / "a.s", sampling, sampling.project(point), keys=keys)
    direct = replace(sampling, span=3, stack=True).project(point)
    fore, ssrb = (stack(header, rebinning=way, first_view_deg=first_view_deg).corrected for way in ("auto", "ssrb"))
    assert error(fore, direct) < min(0.25, 0.5 * error(ssrb, direct))
    assert fore.sum() == pytest.approx(direct.sum(), rel=0.03)


def test_fore_leaves_the_noise_of_single_slice_rebinning(tmp_path):
    noise = np.random.default_rng(0).normal(size=(sum(SPAN_11.table), 56, 112)).astype("f4")
    header = write_sinogram(tmp_path / "a.s", SPAN_11, noise, keys=CORRECTED)
    fore, ssrb = (stack(header, rebinning=way).corrected[10:-10] for way in (Rebinning.FORE, Rebinning.SSRB))
    assert fore.std() == pytest.approx(ssrb.std(), rel=0.03)
    assert abs(np.mean(fore[1:] * fore[:-1])) < 0.02 * fore.var()


def test_fore_leaves_the_empty_field_empty(tmp_path):
    ball = [((30, -20, 0), 40, 1.0)]
    keys = {"applied corrections": "{normalization,radial arc-correction}"}
    found = stack(write_sinogram(tmp_path / "a.s", STEEP, STEEP.project(ball), keys=keys))
    assert "Fourier rebinning (FORE)." in found.info.notes
    assert not found.corrected[:, ~STEEP.project([((30, -20, 0), 65, 1.0)]).any(0)].any()


def test_small_values_in_a_few_planes_are_not_taken_for_few_counts(tmp_path):
    header = write_sinogram(tmp_path / "a.s", SPAN_11, SPAN_11.project([((60, 0, -28), 4, 1e-3)]), keys=CORRECTED)
    assert "Fourier rebinning (FORE)." in stack(header).info.notes


def test_direct_integrals_are_tilted_into_every_segment(tmp_path):
    head = [((40, -20, 10), 55, 0.0096)]
    keys = {"applied corrections": "{radial arc-correction}"}
    layout = describe(write_sinogram(tmp_path / "a.s", STEEP, np.zeros(1, "f4"), keys=keys)).layout
    read, exact = tilted(layout, replace(STEEP, stack=True).project(head)), STEEP.project(head)
    for segment in layout.segments[13:15]:
        wanted = exact[layout.stored(segment)]
        assert error(read(segment), wanted) < 0.4 * error(read(segment.opposite), wanted)


@pytest.mark.parametrize("way", ["fore", "ssrb"])
def test_raw_tof_counts_give_the_image_of_corrected_data(tmp_path, way):
    sampling, random = replace(SPAN_11, views=168), np.random.default_rng(1)
    exact, efficiency = sampling.project([BODY, *SPOTS]), sampling.ring_pairs() * sampling.gaps()
    randoms = 2 * efficiency
    prompts = [random.poisson(share * (0.02 * exact * efficiency + randoms)).astype("i2") for share in (0.5, 0.3, 0.2)]
    scan = load_scan(
        write_sinogram(tmp_path / "a.s", sampling, prompts, random.poisson(randoms)), LoadOptions(rebinning=way)
    )
    raw = scan[0][0]
    assert scan[0][0].totals.prompts == sum(block.sum() for block in prompts)
    assert (way == "ssrb") == np.array_equal(raw.values, raw.values.round())
    assert np.array_equal(raw.multiplier[20] == 0, sampling.gaps() == 0)
    direct = 0.02 * replace(sampling, stack=True).project([BODY, *SPOTS])
    assert fill_gaps(raw).sum((1, 2))[2:-2] == pytest.approx(direct.sum((1, 2))[2:-2], rel=0.03)
    image = fbp(raw)
    assert middle_mean(image) == pytest.approx(0.02, rel=0.02)
    for (x, y, z), _, _ in SPOTS:
        assert centroid(image, (x, y, -z), 0.06, 13) == pytest.approx((x, y, -z), abs=0.7)


def test_few_counts_get_single_slice_rebinning_and_a_bright_point_does_not(tmp_path):
    random = np.random.default_rng(2)
    for balls, scale, wanted in (([BODY], 1e-4, "too few"), (SPOTS[:1], 0.02, "Fourier")):
        counts = random.poisson(scale * SPAN_11.project(balls) * SPAN_11.ring_pairs()).astype("i2")
        assert wanted in " ".join(stack(write_sinogram(tmp_path / "a.s", SPAN_11, counts)).info.notes)


@pytest.mark.parametrize("sampling", [SPAN_11, STACK])
def test_planes_without_the_pattern_of_ring_pairs_are_left_even(tmp_path, sampling):
    header = write_sinogram(tmp_path / "a.s", sampling, np.int16(10 * sampling.project([BODY, *SPOTS])))
    assert error(stack(header).corrected, 10 * STACK.project([BODY, *SPOTS])) < 0.02


@pytest.mark.parametrize("name", ["span3_by_view", "span5_by_sinogram", "tof2d", "arc2d_mashed", "nonarc2d"])
def test_files_written_by_stir(shared, name):
    case = json.loads((shared / f"stir/{name}.json").read_text(encoding="utf-8"))
    image = fbp(stack(shared / f"stir/{name}.s"), 72, 3.0)
    level = case["data_per_activity_mm"]
    for sphere in case["spheres"]:
        found = centroid(image, sphere["centre_lps_mm"], 1.5 * level, sphere["diameter_mm"] / 2 + 6)
        assert found == pytest.approx(sphere["centre_lps_mm"], abs=0.5)
    assert middle_mean(image, 12) == pytest.approx(level, rel=0.03)

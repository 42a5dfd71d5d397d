"""The NU 2 figures against analytic values, and against another program's on measured scans."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from nema_images import DIAMETERS, blurred_ball, phantom
from scipy import ndimage

from petgan.analysis.nema.body import NotThePhantomError
from petgan.analysis.nema.circles import Spot, circle
from petgan.analysis.nema.measure import analyse
from petgan.analysis.nema.spheres import confirm, locate
from petgan.core.errors import PetganError
from petgan.core.image import Image
from petgan.io.images.registry import read_image
from petgan.operators.resampling import to_lps

COLD = (28, 37)
# Percent contrast at 4:1 under a Gaussian blur, by (FWHM, wall): six hot spheres, then the two largest when cold.
ANALYTIC = {
    (4, 0): (67.2, 75.7, 82.1, 86.5, 89.6, 92.3, 89.6, 92.3),
    (4, 1): (61.6, 71.5, 78.9, 84.1, 87.7, 90.8, 95.3, 96.5),
    (6, 0): (48.6, 61.3, 71.6, 78.8, 83.8, 88.1, 83.8, 88.1),
    (6, 1): (42.9, 56.8, 68.1, 76.2, 81.7, 86.5, 90.1, 92.7),
    (8, 0): (33.4, 47.3, 60.5, 70.6, 77.7, 83.7, 77.7, 83.7),
    (8, 1): (28.5, 42.9, 56.9, 67.8, 75.5, 82.0, 84.2, 88.6),
}
MEASURED_CENTRES = [
    (28.8, -47.1, -4.8),
    (-29.1, -49.0, -4.0),
    (-59.5, -0.5, -5.0),
    (-32.3, 49.9, -5.0),
    (25.3, 51.9, -2.1),
    (55.2, 3.7, -5.6),
]
SLAB = {"extent": (60, 340, 340)}


def figures(result, name):
    return np.array([getattr(sphere, name) for sphere in result.spheres])


def misses_mm(result, centres):
    return np.linalg.norm(figures(result, "centre_lps_mm") - centres, axis=1)


@pytest.mark.parametrize(("fwhm", "wall"), ANALYTIC)
def test_contrast_is_analytic_in_any_pose(fwhm, wall):
    fine = {"voxel": (1, 1, 1), "extent": (50, 330, 330), "fwhm": fwhm, "wall": wall}
    table, cold = ANALYTIC[fwhm, wall], COLD if (fwhm == 6) != wall else ()
    expected = table[:4] + (table[6:] if cold else table[4:6])
    pose = {"turn": 37 * fwhm + 90 * wall, "mirror": True, "shift": (3.3, -6.5, 0.5)}  # halfway between two slices
    upright, moved = (analyse(phantom(**fine, cold=cold, **each)[0], 4) for each in ({}, pose))
    for result in (upright, moved):
        assert figures(result, "contrast_percent") == pytest.approx(expected, abs=1.5)
        assert list(figures(result, "hot")) == [diameter not in cold for diameter in DIAMETERS]
        assert (result.edition, len(result.regions.background), result.notes) == (2012 if cold else 2018, 60, ())
    assert figures(moved, "contrast_percent") == pytest.approx(figures(upright, "contrast_percent"), abs=1.5)


@pytest.mark.parametrize(
    "case",
    [
        {"voxel": (5, 5.5, 5.5), "fwhm": 9, "noise": 0.1},
        {"voxel": (2, 4.07, 4.07), "noise": 0.5, "cold": COLD, "ring": 200, "mirror": True},
        {"tilt": (9, -6), "turn": 140, "extent": (150, 340, 340)},
        {"tilt": (90, 0), "voxel": (4, 4, 4), "extent": (300, 220, 330)},
        {"voxel": (4, 4, 4), "extent": (260, 560, 560), "shift": (90, -70, 30), "noise": 0.2},
        {"extent": (60, 222, 285), "ratio": 40},
    ],
    ids=["coarse", "noisy", "tilted", "on its end", "off centre", "cropped to the body"],
)
def test_spheres_are_found(case):
    image, centres = phantom(**SLAB | case)
    result = analyse(image, case.get("ratio", 4))
    assert misses_mm(result, centres).max() < 2
    assert result.edition == (2012 if "cold" in case else 2018)
    assert result.background_mean == pytest.approx(1, abs=0.02)


def test_a_bright_rim_around_the_field_is_ignored():
    image, centres = phantom((3, 4, 4), (60, 600, 600), noise=0.1)
    image.values[:, np.abs(np.hypot(*(np.indices((150, 150)) - 75)) * 4 - 294) < 5] = 30
    assert misses_mm(analyse(image, 4), centres).max() < 1


@pytest.mark.parametrize(
    ("case", "ratio", "note"),
    [
        ({"lung": False}, 4, "No cold lung insert"),
        ({"lung": False, "ellipse": True}, 4, "outline is not the standard's"),
        ({"diameters": (0.01, *DIAMETERS[1:]), "wall": 0}, 4, "placed from the others: the 10 mm sphere"),
        ({"cold": (37,)}, 4, "not those of the 2012 or the 2018"),
        ({"extent": (21, 340, 340)}, 4, "Only 36 of the standard's 60"),
        ({}, 8, "Check the ratio"),
    ],
)
def test_departures_from_the_standard_are_measured_and_noted(case, ratio, note):
    image, centres = phantom(**SLAB | case)
    result = analyse(image, ratio)
    assert misses_mm(result, centres).max() < 1
    assert note in " ".join(result.notes)


def test_a_wrong_pixel_size_is_noted():
    image, _ = phantom(**SLAB)
    stretched = replace(image, affine_lps=np.diag([1.08, 1.08, 1, 1]) @ image.affine_lps)
    assert "Check the pixel size" in " ".join(analyse(stretched, 4).notes)


@pytest.mark.parametrize(
    "diameters",
    [(), (20,) * 6, DIAMETERS[:4], (10, 17, 13, 22, 28, 37), (8, 10, 13, 17, 22, 28)],
    ids=["none", "equal", "four", "out of order", "smaller"],
)
def test_other_spheres_are_refused(diameters):
    with pytest.raises(NotThePhantomError):
        locate(phantom(**SLAB, diameters=diameters, noise=0.1)[0])


def test_other_objects_are_refused():
    image, _ = phantom(**SLAB)
    cylinder = np.hypot(*(np.indices(image.values.shape)[1:] - 56)) < 100 / 3
    for values in (0 * image.values, cylinder, np.random.default_rng(0).random(cylinder.shape), image.values - 1):
        with pytest.raises(NotThePhantomError):
            locate(replace(image, values=values.clip(0).astype(np.float32)))


def test_circles_weigh_pixels_by_area():
    rng, image = np.random.default_rng(0), Image(np.zeros((1, 40, 30), np.float32), np.diag([4.0, 2.5, 3, 1]))
    image.values[:] = rng.random(image.values.shape)
    rows, columns = (np.indices((40 * 25, 30 * 25)) + 0.5) / 25 - 0.5
    fine = image.values[0].repeat(25, 0).repeat(25, 1)
    for diameter in DIAMETERS:
        spot = Spot(0, *rng.uniform(12, 18, 2))
        values, areas = circle(image, spot, diameter)
        inside = np.hypot((rows - spot.row) * 2.5, (columns - spot.column) * 4) < diameter / 2
        assert areas.sum() == pytest.approx(np.pi * diameter**2 / 4)
        assert np.average(values, weights=areas) == pytest.approx(fine[inside].mean(), abs=2e-3)


@pytest.mark.parametrize("ring", [0, 60, 90, 215])
def test_background_regions_keep_their_margins(ring):
    image, centres = phantom(**SLAB, ring=ring)
    regions = analyse(image, 4).regions
    x, y, z = to_lps(image, regions.background).T
    up = 35 - y
    to_surface = 3 + np.where(up >= 0, 147 - np.hypot(x, up), 77 - np.hypot(np.maximum(np.abs(x) - 70, 0), up))
    to_spheres = np.hypot(x[:, None] - centres[:, 0], y[:, None] - centres[:, 1]) - np.array(DIAMETERS) / 2 - 1
    assert sorted(set(z)) == [-21, -9, 0, 9, 21]
    assert min(to_surface.min(), to_spheres.min()) - 18.5 > 14.5
    nearest = np.sort(np.hypot(x[:12, None] - x[:12], y[:12, None] - y[:12]))[:, 1].min()
    assert 37 - nearest <= regions.overlap_mm <= 5  # twelve do not always fit side by side


def test_variability_is_of_region_means_and_cnr_of_voxels():
    image, _ = phantom((2, 2, 2), (60, 340, 340))
    placement, plain = locate(image), analyse(image, 4)
    levels = np.array([0.9, 0.95, 1, 1.05, 1.1])
    image.values[5:26:5] *= levels[:, None, None]
    image.values[:] += 0.2 * (np.indices(image.values.shape).sum(axis=0) % 2 * 2 - 1)  # which no circle's mean sees
    result, sd = analyse(image, 4, placement), np.hypot(0.2, levels.std())
    assert result.spheres[-1].variability_percent == pytest.approx(100 * levels.repeat(12).std(ddof=1), abs=0.02)
    assert result.background_sd == pytest.approx(sd, rel=0.01)
    assert figures(result, "cnr") == pytest.approx((figures(plain, "mean") - 1) / sd, rel=0.02)
    assert np.isnan(figures(plain, "cnr")).all()


@pytest.mark.parametrize(("edition", "margin_mm"), [(2012, 10), (2018, 30)])
def test_lung_residual_keeps_its_distance_from_the_ends(edition, margin_mm):
    image, _ = phantom(extent=(250, 340, 340))  # filled from -70 to 110 mm
    image.values[:] += 0.25 * (image.values[:, 56:57, 20:21] > 0.5)
    result = analyse(image, 4, edition=edition)
    heights = to_lps(image, result.regions.lung)[:, 2]
    assert result.lung_residual_percent == pytest.approx(20, abs=0.1)
    assert (heights.min(), heights.max()) == pytest.approx((-70 + margin_mm, 110 - margin_mm), abs=4)


def test_earl_measures_are_those_of_a_blurred_ball():
    result = analyse(phantom((1.5, 1.5, 1.5), (60, 330, 330), ratio=10, wall=0, fwhm=7)[0], 10)
    radii = np.arange(0.01, 25, 0.02)
    for sphere in result.spheres:
        profile = (1 + 9 * blurred_ball(radii, sphere.diameter_mm / 2, 7 / 2.3548)) / 10
        a50, ball = profile >= (profile[0] + 0.1) / 2, radii < 6.204
        expected = [profile[0], *(np.average(profile[part], weights=radii[part] ** 2) for part in (a50, ball))]
        assert sphere.recovery == pytest.approx(expected, abs=0.015)
    assert result.outside_bands["EARL 2"]["max"] == [13, 17, 22, 28, 37]


def test_given_centres_are_taken_as_they_are():
    image, centres = phantom(**SLAB)
    moved = centres[0] + (3, 0, 0)
    assert locate(image, {10: moved}).centres_lps_mm == pytest.approx(np.vstack([moved, centres[1:]]), abs=0.1)
    empty, _ = phantom(**SLAB, diameters=())
    assert locate(empty, dict(zip(DIAMETERS, centres, strict=True))).centres_lps_mm == pytest.approx(centres)
    with pytest.raises(PetganError, match="not on the ring"):
        locate(image, {10: (66, 90, 10)})
    with pytest.raises(PetganError, match="same sphere"):
        locate(image, {10: centres[1]})


def test_regions_are_shared_only_within_one_scan():
    placement = locate(phantom(**SLAB)[0])
    assert confirm(phantom(**SLAB, noise=1.5, cold=COLD, ratio=1.2)[0], placement) is placement
    for other in ({"shift": (0, 0, 12)}, {"mirror": True}):
        with pytest.raises(PetganError, match="one scan"):
            confirm(phantom(**SLAB, **other)[0], placement)


@pytest.mark.parametrize("series", ["nema_iq_recon_1", "nema_iq_recon_2"])
def test_measured_scans_agree_with_pynemaiqpet(shared, series):
    image = read_image(shared / "phantoms" / series)
    with (shared / "phantoms" / "nema_iq_reference.csv").open() as file:
        reference = [row for row in csv.DictReader(file) if row["series"] == series]
    slab = Image(image.values[36:49], image.affine_lps + np.outer(image.affine_lps[:, 2], (0, 0, 0, 36)))
    smooth = replace(image, values=ndimage.gaussian_filter(image.values, 5 / 2.3548 / np.array(image.voxel_mm)))
    for each, filter_mm in ((image, "0"), (slab, "0"), (smooth, "5")):
        result, rows = analyse(each, 10), [row for row in reference if row["post_filter_fwhm_mm"] == filter_mm][::-1]
        assert misses_mm(result, MEASURED_CENTRES).max() < 2
        assert [s.uptake.max for s in result.spheres] == pytest.approx([float(r["max"]) for r in rows], rel=0.01)
        a50 = [float(row["mean_a50"]) for row in rows]
        assert [s.uptake.mean_a50 for s in result.spheres] == pytest.approx(a50, rel=0.01)
        assert result.background_mean == pytest.approx(float(rows[0]["background_mean"]), rel=0.03)

import json
import math
import subprocess
import sys
from functools import cache
from importlib.resources import files

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage, stats
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

from petgan.analysis.points import crop
from petgan.analysis.regions.atlas import REGIONS, atlas_labels
from petgan.analysis.regions.curves import measure_curves
from petgan.analysis.regions.measure import Region, measure, place
from petgan.analysis.regions.registration import find_head
from petgan.cli.main import app
from petgan.core.image import Image
from petgan.io.images.labels import Labels
from petgan.io.images.stored import ImageFacts
from petgan.io.tables import read_table

ATLAS = files("petgan") / "data" / "atlas"
LEFT_PARIETAL = (60, 61, 64, 82, 102)  # in CerebrA
CONTRASTS = {  # by BrainWeb's tissues, and then the striatum
    "amyloid": (0, 0, 0.5, 1, 0.3, 0.4, 0.4, 0.1, 0.4, 0.3, 0.3, 0.4, 0.5),
    "tau": (0, 0.1, 0.6, 0.55, 0.4, 0.4, 0.4, 0.9, 0.5, 0.4, 1.5, 1.2, 0.6),
    "striatal": (0, 0, 1, 0.8, 0.3, 0.4, 0.4, 0.1, 0.4, 0.3, 0.3, 0.4, 6),
    "T1": (0, 0.25, 0.7, 1, 1.6, 0.6, 0.6, 0.1, 0.3, 1.2, 0.4, 0.9, 0.75),
}


@pytest.fixture
def roi(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(images, *options):
        for name, image in images.items():
            nib.save(image, f"{name}.nii")
        run.result = CliRunner().invoke(app, ["stats", "roi", *(f"{n}.nii" for n in images), "-o", "r.csv", *options])
        return {row[:4]: row.value for row in read_table(tmp_path / "r.csv")} if (tmp_path / "r.csv").exists() else {}

    return run


def moved(image, angles_deg, shift_mm, shape=(80, 80, 66), voxel_mm=3.0):
    """Resampled onto a scanner's upright grid, after turning the head and moving the bed."""
    grid = nib.affines.from_matvec(voxel_mm * np.eye(3), -voxel_mm * np.array(shape) / 2)
    pose = nib.affines.from_matvec(Rotation.from_euler("xyz", angles_deg, degrees=True).as_matrix(), (0, -18, 10))
    values = ndimage.affine_transform(image.get_fdata(), np.linalg.inv(image.affine) @ pose @ grid, 0, shape, order=1)
    grid[2, 3] += shift_mm
    return nib.Nifti1Image(values.astype(np.float32), grid)


def cylinder():
    x, y, _ = np.indices((60, 60, 40)) - 30
    values = (np.hypot(x, y) < 22) * np.random.default_rng(0).normal(1, 0.2, x.shape)
    return nib.Nifti1Image(values.astype(np.float32), np.diag([4.0, 4, 4, 1]))


def test_a_study_on_the_atlas(roi, tmp_path):
    """One head by two methods, with its top out of view and its left parietal lobe dim; and a phantom."""
    names = ("icbm152_grey", "icbm152_white", "cerebra_1mm")
    grey, white, labels = (nib.load(str(ATLAS / f"{name}.nii.gz")).slicer[::2, ::2, ::2] for name in names)
    dim = np.isin(labels.get_fdata(), LEFT_PARIETAL)
    uptake = ndimage.gaussian_filter(grey.get_fdata() * (1 - 0.4 * dim) + white.get_fdata() / 4, 1)
    head = moved(nib.Nifti1Image(uptake, grey.affine), (12, -5, 100), -600)
    head.dataobj[:, :, :22] = 0
    doubled = nib.Nifti1Image(2 * head.dataobj, head.affine)
    table = roi({"p_osem": head, "p_gan": doubled, "phantom_osem": cylinder()}, "--sides")

    def sides(region):
        return table["p", "osem", f"{region}_left", "mean"] / table["p", "osem", f"{region}_right", "mean"]

    assert sides("parietal") < 0.75 and [sides("frontal"), sides("caudate")] == pytest.approx([1, 1], abs=0.04)
    callosum = atlas_labels().layers[0].values.T[::-1, ::-1][::2, ::2, ::2] == max(
        atlas_labels().names
    )  # as the files are stored
    assert white.get_fdata()[callosum].mean() > 0.97 * 255
    assert table["p", "osem", "background", "mean"] == pytest.approx(uptake[callosum].mean(), rel=0.05)
    assert table["p", "osem", "caudate_left", "volume_ml"] == pytest.approx(5.64, rel=0.15)
    assert table["p", "gan", "frontal_left", "mean"] == pytest.approx(2 * table["p", "osem", "frontal_left", "mean"])
    assert table["p", "gan", "frontal_left", "volume_ml"] == table["p", "osem", "frontal_left", "volume_ml"]
    volumes = [table["p", "osem", f"{name}_right", "volume_ml"] for name in ("putamen", "lentiform", "thalamus")]
    assert volumes == pytest.approx([6.6, 8.3, 10.0], rel=0.15)
    assert table["p", "osem", "cerebellum_left", "in_view"] < 0.9 and "cerebellum_left" in roi.result.stdout
    assert roi.result.exit_code == 1 and "phantom_osem.nii: registration" in roi.result.stderr
    assert math.isnan(table["phantom", "osem", "caudate_left", "mean"])
    assert (tmp_path / "r_report.html").read_text(encoding="utf-8").count("<img") == 1


@cache
def brainweb(shared):
    """Every fourth voxel of one whole head's tissues, and the atlas's striatum in it."""
    tissues = nib.load(shared / "brains" / "brainweb" / "subject04_all_tissues.nii.gz").slicer[::4, ::4, ::4]
    atlas = nib.load(str(ATLAS / "cerebra_1mm.nii.gz"))
    striatum = ndimage.binary_dilation(np.isin(atlas.dataobj, (21, 49, 72, 100)), iterations=2)
    inside = ndimage.affine_transform(striatum, np.linalg.inv(atlas.affine) @ tissues.affine, 0, tissues.shape, order=0)
    numbers = np.asarray(tissues.dataobj).astype(int)
    return np.where(inside & (numbers == 2), 12, numbers), tissues.affine


def head_of(shared, contrast, angles_deg=(0, 0, 0), shift_mm=0):
    numbers, affine = brainweb(shared)
    values = ndimage.gaussian_filter(np.take(CONTRASTS[contrast], numbers), 1)
    return moved(nib.Nifti1Image(values, affine), angles_deg, shift_mm)


def means_of(table, subject):
    return {region: value for (who, _, region, metric), value in table.items() if (who, metric) == (subject, "mean")}


@pytest.mark.parametrize("tracer", ["amyloid", "tau", "striatal"])
def test_other_tracers_register_and_keep_their_values_when_the_head_is_rotated(roi, shared, tracer):
    table = roi({"a": head_of(shared, tracer), "b": head_of(shared, tracer, (14, -8, 20), 300)})
    means = means_of(table, "a")
    assert len(means) == 13 and means_of(table, "b") == pytest.approx(means, rel=0.03)
    assert means["background"] == pytest.approx(CONTRASTS[tracer][3], rel=0.1)  # white matter
    assert tracer != "striatal" or means["putamen"] > 4 * means["occipital"]


def test_an_mri_or_a_template_guides_a_users_atlas(roi, shared, tmp_path):
    """The user's region is in the callosum's genu, which is white matter: 1, less the blur. 2 mm back it is 0.8."""
    labels = np.ones((12, 4, 4), np.uint8)
    nib.save(nib.Nifti1Image(labels, nib.affines.from_matvec(np.eye(3), (-5, 26, 2))), "genu.nii")
    nib.save(head_of(shared, "T1", (-10, 0, -15), 90), "a_t1.nii")
    pet, own = head_of(shared, "amyloid", (8, 4, 12)), ("--labels", "genu.nii", "--label-space", "mni", "--overwrite")
    table = roi({"a_osem": pet, "a_fbp": cylinder(), "b_osem": pet}, "--mri", "{subject}_t1.nii", *own)
    assert table["a", "osem", "1", "mean"] > 0.9 and math.isnan(table["a", "fbp", "1", "mean"])
    assert "subject 'b'" in roi.result.stderr and "b_t1.nii: no such file" in roi.result.stderr
    assert "MRI's anatomy" in roi.result.stderr
    grey, white = (nib.load(str(ATLAS / f"icbm152_{name}.nii.gz")).slicer[::2, ::2, ::2] for name in ("grey", "white"))
    nib.save(nib.Nifti1Image(grey.get_fdata() / 2 + white.get_fdata(), grey.affine), "mine.nii")
    assert roi({"a": pet}, "--template", "mine.nii", *own)["a", "unknown", "1", "mean"] > 0.9
    assert "the given template" in (tmp_path / "r_report.html").read_text(encoding="utf-8")


def test_a_lesions_figures_match_those_of_a_gaussian(roi):
    """It lies between voxels in a large region, and a hotter one lies just outside."""
    x, y, z = 1.5 * np.indices((70, 50, 40))
    sigma, radius = 7.0, (3000 / 4 / np.pi) ** (1 / 3)
    values = 10 * np.exp(-((x - 30) ** 2 + (y - 36) ** 2 + (z - 30.3) ** 2) / 2 / sigma**2) + 50 * (x > 90)
    nib.save(nib.Nifti1Image((x < 80).astype(np.uint8), np.diag([1.5, 1.5, 1.5, 1])), "l.nii")
    table = roi({"s": nib.Nifti1Image(values, np.diag([1.5, 1.5, 1.5, 1]))}, "--labels", "l.nii")

    def total_within(mm):
        return 10 * (2 * np.pi * sigma**2) ** 1.5 * stats.chi(3).cdf(mm / sigma) / 1000

    edge = sigma * math.sqrt(-2 * math.log(0.41))
    wanted = dict(max=10, peak=total_within(radius), mtv_ml=4 / 3 * np.pi * edge**3 / 1000, tlg=total_within(edge))
    assert {name: table["s", "unknown", "1", name] for name in wanted} == pytest.approx(wanted, rel=0.015)


def test_the_peak_is_not_drawn_to_a_speck_with_a_higher_maximum():
    z, y, x = 2.0 * np.indices((20, 20, 50))
    values = 10 * ((x - 20) ** 2 + (y - 20) ** 2 + (z - 20) ** 2 < 11**2)
    values[10, 10, 40] = 1000  # 8 in a ball of 1 mL
    image = Image(np.float32(values), np.diag([2.0, 2, 2, 1]))
    labels = Labels((Image(np.ones_like(image.values), image.affine_lps),), {1: "a"})
    assert measure(image, place(labels, image), None, None)["a"]["peak"] == pytest.approx(10, rel=1e-3)


def test_curves_give_each_frames_regional_means(roi, own, tmp_path):
    dynamic = nib.Nifti1Image(own.dataobj[..., None] * np.float32([1, 4, 2]), own.affine)
    words = "--labels", "l.nii", "--frame", "all"
    assert not roi({"s_osem": dynamic}, *words) and "FrameTimesStart" in roi.result.stderr
    (tmp_path / "s_osem.json").write_text(json.dumps({"FrameTimesStart": [0, 10, 40], "FrameDuration": [10, 20, 60]}))
    table, mean = roi({"s_osem": dynamic}, *words), own.get_fdata()[:4].mean()
    header, *lines = (line.split("\t") for line in (tmp_path / "r_s_osem_tacs.tsv").read_text().splitlines())
    assert header == ["frame_start", "frame_end", "1", "7", "300"] and {line[3] for line in lines} == {"n/a"}
    wanted = np.array([[0, 10, mean], [10, 30, 4 * mean], [40, 100, 2 * mean]])
    assert np.array([line[:3] for line in lines], float) == pytest.approx(wanted)
    assert table["s", "osem", "1", "mean"] == pytest.approx(mean * 210 / 90)
    assert (tmp_path / "r_s_osem_tacs.svg").exists()


def test_curves_read_the_right_voxels_when_the_head_is_cut_from_a_larger_image():
    values = np.arange(5 * 6 * 7, dtype=np.float32).reshape(5, 6, 7)
    frames = [Image(values * level, np.diag([2.0, 3, 4, 1])) for level in (1, 2)]
    series = type("Frames", (list,), {"starts_s": (0, 1), "durations_s": (1, 1)})(frames)
    part, voxel = crop(frames[0], np.s_[1:4, 2:5, 3:6]), Region(np.array([[8.0], [9], [8]]), np.ones(1))
    curves = measure_curves(series, ImageFacts(), part, {"a": voxel})
    assert list(curves.means["a"]) == [values[2, 3, 4], 2 * values[2, 3, 4]]


def test_real_fdg_keeps_its_values_when_moved_and_when_a_lobe_dims(roi, shared):
    fdg, labels = (
        nib.load(shared / "brains" / "fdg_template_dementia100.nii.gz"),
        nib.load(str(ATLAS / "cerebra_1mm.nii.gz")),
    )
    parietal = np.isin(labels.dataobj, [*LEFT_PARIETAL, *np.subtract(LEFT_PARIETAL, 51)]).astype(np.uint8)
    inside = ndimage.affine_transform(parietal, np.linalg.inv(labels.affine) @ fdg.affine, 0, fdg.shape, order=0)
    dimmed = nib.Nifti1Image(fdg.get_fdata() * (1 - 0.3 * inside), fdg.affine)
    table = roi({"a_osem": fdg, "a_gan": moved(fdg, (15, 0, 0), 800, (110, 120, 100), 2.05), "b_osem": dimmed})
    assert "registered apart" in roi.result.stdout
    for region in (*REGIONS, "background"):
        mean = table["a", "osem", region, "mean"]
        assert table["a", "gan", region, "mean"] == pytest.approx(mean, rel=0.03)
        assert table["b", "osem", region, "mean"] == pytest.approx(
            mean * (0.79 if region == "parietal" else 1), rel=0.03
        )


@pytest.fixture
def own(tmp_path):
    """An image, and labels that are stored mirrored and reach past it."""
    values = np.random.default_rng(1).normal(5, 1, (12, 10, 8)).astype(np.float32)
    values[:4] += 10
    labels = np.zeros((12, 10, 12), np.int16)
    labels[:4, :, :8], labels[6:, :5, :8], labels[:, :, 9:] = 1, 300, 7
    nib.save(
        nib.Nifti1Image(labels[::-1], nib.affines.from_matvec(np.diag([-2, 2, 2]), (22, 0, 0))), tmp_path / "l.nii"
    )
    (tmp_path / "n.csv").write_text("label,name\n1,=1+1\n300,Background\n7,<b>\n9,unused\n", encoding="utf-8")
    return nib.Nifti1Image(values, np.diag([2.0, 2, 2, 1]))


def test_own_labels_give_the_voxels_own_statistics(roi, own, tmp_path):
    own.dataobj[0, 0, 0] = np.nan
    table = roi({"s_osem": own}, "--labels", "l.nii", "--names", "n.csv", "--reference-region", "300")
    hot, cold = own.get_fdata()[:4].ravel()[1:], own.get_fdata()[6:, :5]
    found = [table["s", "osem", "=1+1", metric] for metric in ("mean", "sd", "volume_ml", "ratio", "cnr")]
    cnr = (hot.mean() - cold.mean()) / cold.std(ddof=1)
    assert found == pytest.approx([hot.mean(), hot.std(ddof=1), 0.008 * 319, hot.mean() / cold.mean(), cnr])
    assert all(math.isnan(table["s", "osem", name, "mean"]) for name in ("<b>", "unused"))
    assert "<b>," not in (tmp_path / "r_report.html").read_text(encoding="utf-8")


def test_labels_on_another_grid_count_by_overlap(roi, own):
    shifted = nib.Nifti1Image(own.dataobj, nib.affines.from_matvec(2 * np.eye(3), (-1, 0, 0)))
    by_column = own.get_fdata().mean(axis=(1, 2))
    mean = roi({"s_osem": shifted}, "--labels", "l.nii")["s", "osem", "1", "mean"]
    assert mean == pytest.approx(np.average(by_column[:5], weights=(1, 2, 2, 2, 1)))


def test_labels_without_an_orientation_are_refused(roi, own):
    """The grid that is guessed for them is the image's, but mirrored."""
    nib.save(nib.Nifti1Image(np.ones(own.shape, np.uint8), None), "bare.nii")
    own = nib.Nifti1Image(own.dataobj, nib.affines.from_matvec(np.eye(3), (1 - np.array(own.shape)) / 2))
    assert not roi({"s": own}, "--labels", "bare.nii") and "bare.nii: records no orientation" in roi.result.stderr


def test_labels_that_overlap_keep_their_shared_voxels():
    image = Image(np.arange(4, dtype=np.float32).reshape(4, 1, 1), np.eye(4))
    layers = (Image(np.float32(v).reshape(4, 1, 1), np.eye(4)) for v in ((1, 1, 1, 0), (0, 0, 2, 2)))
    results = measure(image, place(Labels(tuple(layers), {1: "a", 2: "b"}), image), None, None)
    assert (results["a"]["mean"], results["b"]["mean"]) == (1, 2.5)


def test_each_subject_can_have_its_own_labels(roi, own):
    for subject, columns in (("a", slice(0, 4)), ("b", slice(4, None))):
        labels = np.zeros(own.shape, np.uint8)
        labels[columns] = 1
        nib.save(nib.Nifti1Image(labels, own.affine), f"{subject}_labels.nii")
    table = roi({"a_osem": own, "b_osem": own}, "--labels", "{subject}_labels.nii")
    means = [own.get_fdata()[:4].mean(), own.get_fdata()[4:].mean()]
    assert [table[subject, "osem", "1", "mean"] for subject in "ab"] == pytest.approx(means)


def test_the_brain_is_found_in_a_whole_body():
    z, y, x = 8.0 * np.indices((120, 40, 40)) - np.reshape([0, 160, 160], (3, 1, 1, 1))
    values = 0.2 * (np.hypot(x, y) < 120) * (z < 740)
    for height_mm, radius_mm, level in ((80, 40, 30), (440, 66, 0.5), (600, 45, 1.2), (840, 72, 0.7)):
        values[x**2 + y**2 + (z - height_mm) ** 2 < radius_mm**2] = level  # bladder, liver, heart and brain
    head = find_head(Image(values.astype(np.float32), np.diag([8.0, 8, 8, 1])))
    assert head.centre_lps_mm == pytest.approx([160, 160, 840], abs=5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((), "too thin to register"),
        (("--labels", "s.nii"), "whole numbers"),
        (("--labels", "l.nii", "--background-region", "5"), "no region '5'. Choose from 1, 7, 300"),
        (("--labels", "l.nii", "--method", "a", "--method", "b"), "once for each"),
    ],
)
def test_refusals(roi, own, options, cause):
    assert not roi({"s": own}, *options)
    assert roi.result.exit_code == 1 and cause in roi.result.stderr


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("voxel_mm", "scale"),
    [
        ((200,) * 3, 1),
        ((2, 2, 900), 1),
        ((19,) * 3, 1),
        ((4,) * 3, 1e38),
        ((4,) * 3, -1),
        ((4,) * 3, 0),
    ],
)
def test_absurd_voxels_and_values_are_refused_for_every_subject(roi, voxel_mm, scale):
    image = nib.Nifti1Image(np.float32(scale) * cylinder().dataobj[::2, ::2, ::2], np.diag([*voxel_mm, 1.0]))
    assert not roi({"a": image, "b": image.slicer[:1]})
    assert all(f"{name}.nii: registration" in roi.result.stderr for name in "ab")


def test_a_learned_images_cnr_comes_with_its_caveat(roi, own):
    roi({"s_osem": own, "s_gan": own}, "--labels", "l.nii", "--names", "n.csv")
    assert roi.result.stdout.count("overstate") == 1 and "gan: This is a learned image" in roi.result.stdout


def test_the_statistics_do_not_import_torch():
    modules = ", ".join(f"petgan.analysis.{name}" for name in ("regions.atlas", "regions.run", "quality", "paired"))
    assert (
        subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"]).returncode
        == 0
    )

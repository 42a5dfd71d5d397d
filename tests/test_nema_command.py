import base64
import csv
import io
import json
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import nibabel
import numpy as np
import pytest
from nema_images import DIAMETERS, phantom
from PIL import Image as Picture
from typer.testing import CliRunner

from petgan.cli.main import app

FILL = """nuclide = "F-18"
[spheres]
activity_mbq = 40
time = "09:00"
volume_ml = 1000
[background]
activity_mbq = 40
time = "09:00"
volume_ml = 10000
"""


def save(path, scale=1.0, sidecar=None, **case):
    image, centres = phantom(**{"extent": (48, 340, 340), "noise": 0.1} | case)
    nibabel.Nifti1Image(scale * image.values.T, np.diag([-1, -1, 1, 1]) @ image.affine_lps).to_filename(path)
    if sidecar:
        path.with_suffix(".json").write_text(json.dumps(sidecar))
    return centres


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(app, ["nema", "analyse", *map(str, words), "-o", "out"])


@pytest.fixture
def analysed(run, tmp_path):
    def outputs(*words):
        result = run(*words, "--overwrite")
        assert result.exit_code == 0, result.output
        names = "nema.json", "nema.csv", "report.html"
        document, table, page = ((tmp_path / "out" / name).read_text(encoding="utf-8") for name in names)
        return json.loads(document), list(csv.DictReader(io.StringIO(table))), page

    return outputs


def test_json_table_and_report_agree(tmp_path, analysed):
    centres = save(tmp_path / "a.nii", cold=(28, 37), turn=20, shift=(9, -5, 2))
    document, rows, page = analysed("a.nii", "--ratio", "4:1")
    spheres, values = document["spheres"], {(row["region"], row["metric"]): row["value"] for row in rows}
    assert [(s["diameter_mm"], s["kind"]) for s in spheres] == [(d, "cold" if d > 22 else "hot") for d in DIAMETERS]
    assert np.abs([s["centre_lps_mm"] for s in spheres] - centres).max() < 1
    assert (document["background_mean"], document["lung_residual_percent"]) == pytest.approx((1, 0), abs=1)
    assert list(rows[0]) == ["subject", "method", "region", "metric", "value"]
    for sphere in spheres:
        for metric in ("contrast_percent", "variability_percent", "cnr", "max", "mean_a50", "peak"):
            assert values[f"{sphere['diameter_mm']:g} mm", metric] == str(sphere[metric] or "")
        assert f"{sphere['contrast_percent']:.1f}</td>" in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert not re.search(r"\bnan\b", re.sub(r"data:[^\"]*", "", page))


def test_regions_are_drawn_over_their_spheres(tmp_path, analysed):
    save(tmp_path / "a.nii", cold=(28, 37), voxel=(3, 2, 4), shift=(9, -5, 2), noise=0)
    drawings = [
        ElementTree.fromstring(svg) for svg in re.findall(r"(?s)<svg.*?</svg>", analysed("a.nii", "--ratio", 4)[2])
    ]
    view = next(svg for svg in drawings if svg.get("class") == "view")
    pixels = np.array(Picture.open(io.BytesIO(base64.b64decode(view[0].get("href").partition(",")[2]))))
    (left, top, width, height), *boxes = (
        [float(shape.get(name)) for name in ("x", "y", "width", "height")] for shape in view if shape.get("width")
    )
    greys = [
        int(pixels[int((y + h / 2 - top) / height * len(pixels)), int((x + w / 2 - left) / width * pixels.shape[1])])
        for x, y, w, h in boxes
    ]
    assert greys[:13] == [191] * 12 + [255]  # the background, then the lung
    assert max(greys[13:17]) < 128  # over twice the background
    assert greys[17:] == [255, 255]


def test_images_stand_side_by_side_and_names_stay_text(tmp_path, analysed):
    save(tmp_path / "a.nii", fwhm=5)
    save(tmp_path / "b.nii", fwhm=9, ratio=8)
    names = "--method", "=1+1", "--method", "<b>x"
    document, rows, page = analysed("a.nii", "b.nii", "--ratio", 4, "--ratio", 8, *names)
    sharp, blurred = ([s["contrast_percent"] for s in image["spheres"]] for image in document["images"])
    assert (np.array(sharp) > blurred).all()
    assert document["spheres"] == document["images"][0]["spheres"]
    assert {row["method"] for row in rows} == {"'=1+1", "<b>x"}
    assert "&lt;b&gt;x" in page
    assert "<b>x" not in page
    assert "Contrast, % against Background variability, %" in page


def test_only_scans_of_one_method_are_pooled_as_repeats(tmp_path, analysed):
    for seed, name in enumerate("ab"):
        save(tmp_path / f"{name}.nii", seed=seed, sidecar={"Subject": "IQ", "Method": "WB"})
    document, rows, _ = analysed("a.nii", "b.nii", "--ratio", 4)
    assert ({(row["subject"], row["method"]) for row in rows}, document["repeats"]) == ({("IQ", "a"), ("IQ", "b")}, [])
    document, _, page = analysed("a.nii", "b.nii", "--ratio", 4, "--method", "osem")
    a, b = (image["spheres"][0]["contrast_percent"] for image in document["images"])
    pooled = document["repeats"][0]["contrast_percent"]
    assert (pooled["mean"][0], pooled["sd"][0]) == pytest.approx(((a + b) / 2, abs(a - b) / 2**0.5))
    assert "Repeated scans" in page


def test_a_fill_record_shows_an_error_of_calibration(tmp_path, analysed):
    keys = {"Units": "kBq/mL", "TimeZero": "10:49:46", "ImageDecayCorrected": True, "ImageDecayCorrectionTime": 0}
    save(tmp_path / "a.nii", 0.8 * 2, keys, ratio=10, noise=0)  # a half-life later, the truth is 2 kBq/mL
    (tmp_path / "fill.toml").write_text(FILL)
    document, _, page = analysed("a.nii", "--fill", "fill.toml")
    measured = document["ratio"], document["calibration"], document["spheres"][-1]["recovery_max"]
    assert measured == pytest.approx((10, 0.8, 0.8), rel=1e-3)
    assert "reads 0.80 times" in page
    assert "EARL 1" in page
    (tmp_path / "a.json").unlink()
    document, _, page = analysed("a.nii", "--fill", "fill.toml")
    assert (document["calibration"], document["spheres"][-1]["recovery_max"]) == (None, pytest.approx(1, rel=1e-3))
    assert "units are unknown" in page


def test_a_time_in_utc_is_not_taken_for_the_fill_records_clock(tmp_path, analysed):
    keys = {"Units": "kBq/mL", "TimeZero": "09:49:46", "ImageDecayCorrected": True, "ImageDecayCorrectionTime": 0}
    save(tmp_path / "a.nii", 2, keys | {"TimeZone": "+00:00"}, ratio=10, noise=0)  # 10:49:46 where it was filled
    (tmp_path / "fill.toml").write_text(FILL)
    document, _, page = analysed("a.nii", "--fill", "fill.toml")
    assert (document["calibration"], document["spheres"][-1]["recovery_max"]) == (None, pytest.approx(1, rel=1e-3))
    assert "UTC" in page and "scan_time" in page
    (tmp_path / "fill.toml").write_text('scan_time = "10:49:46"\n' + FILL)
    assert analysed("a.nii", "--fill", "fill.toml")[0]["calibration"] == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "learned"),
    [({"Method": "gan-module-1"}, True), ({"ReconMethodName": "Modular GAN"}, True), ({"Method": "organ"}, False)],
)
def test_a_learned_images_cnr_comes_with_its_caveat_under_any_name(tmp_path, analysed, keys, learned):
    save(tmp_path / "a.nii", sidecar=keys)
    document, _, page = analysed("a.nii", "--ratio", 4, "--method", "new")
    assert ("overstate" in page, "overstate" in " ".join(document["notes"])) == (learned, learned)


def test_the_filters_that_meet_earl_are_named(tmp_path, analysed, shared):
    scan = shared / "phantoms" / "nema_iq_recon_1"
    document, rows, page = analysed(scan, "--ratio", 9.7, "--post-filter", "0,7", "--post-filter", 14)
    assert document["earl_filters_mm"][str(scan)] == {"EARL 1": [7], "EARL 2": []}
    alone = analysed(scan, "--ratio", 9.7, "--post-filter", 7)[0]
    assert alone["spheres"] == document["images"][1]["spheres"] and alone["meets_earl"] == ["EARL 1"]
    assert len({row["method"] for row in rows}) == 3 and "<b>7 mm</b>" in page and "Signature" in page


def test_options_reach_the_analysis(tmp_path, analysed):
    centres = save(tmp_path / "a.nii", noise=0, fwhm=6, wall=0, voxel=(2, 2, 2))
    save(tmp_path / "b.nii", noise=0, fwhm=10, wall=0, voxel=(2, 2, 2))
    filtered, blurred = analysed("a.nii", "--ratio", 4, "--post-filter", 8)[0], analysed("b.nii", "--ratio", 4)[0]
    assert filtered["spheres"][0]["contrast_percent"] == pytest.approx(
        blurred["spheres"][0]["contrast_percent"], abs=0.2
    )
    centres[0, 2] = 6
    words = [word for centre in centres for word in ("--centre", ",".join(map(str, centre)))]
    document = analysed("b.nii", "--ratio", 4, "--regions-from", "a.nii", "--common-slice", "--edition", 2012, *words)[
        0
    ]
    assert np.abs([s["centre_lps_mm"] for s in document["spheres"]] - centres).max() < 0.01
    assert len({s["slice"] for s in document["spheres"]}) == 1
    assert "looks hot, but the chosen edition" in " ".join(document["notes"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.nii", "either --ratio or --fill"),
        ("a.nii --ratio 4 --fill fill.toml", "either --ratio or --fill"),
        ("a.nii --fill fill.toml", "fill.toml: No such file"),
        ("a.nii --ratio 0.25", "above 1"),
        ("a.nii --ratio nan", "above 1"),
        ("a.nii --ratio 3,9", "'3,9' is not a ratio"),
        ("a.nii --ratio 4 --edition 1999", "2012"),
        ("a.nii --ratio 4 --post-filter -1", "--post-filter"),
        ("a.nii --ratio 4 --centre 1,2,3", "all six"),
        ("a.nii --ratio 4 --centre 11:1,2,3", "no 11 mm sphere"),
        ("a.nii --ratio 4 --centre 10:1,2", "three numbers"),
        ("a.nii --ratio 4", "a.nii: this does not look like the NEMA body phantom"),
        ("absent.nii --ratio 4", "absent.nii: no such file"),
    ],
)
def test_bad_input_gets_a_message_and_no_output(tmp_path, run, words, message):
    nibabel.Nifti1Image(np.ones((9, 9, 9), np.float32), np.eye(4)).to_filename(tmp_path / "a.nii")
    result = run(*words.split())
    assert (result.exit_code, (tmp_path / "out").exists()) == (1, False)
    assert message in result.output


def test_the_measured_cylinder_is_refused(shared, tmp_path, run):
    whole = shared / "phantoms" / "uniform_cylinder_siemens_mct"
    shutil.copytree(whole, tmp_path / "adjacent", ignore=shutil.ignore_patterns("*007*", "*010*"))
    assert "slices are missing" in run(whole, "--ratio", 4).output
    assert "does not look like the NEMA body phantom" in run("adjacent", "--ratio", 4).output


def test_an_earlier_result_is_kept_and_torch_is_not_imported(tmp_path, run):
    save(tmp_path / "a.nii")
    words = "nema", "analyse", "a.nii", "--ratio", "4", "-o", "out"
    command = [sys.executable, "-X", "importtime", "-m", "petgan", *words]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "scipy" in imports
    assert not re.search(r"\| +(torch|matplotlib)\b", imports)
    assert "--overwrite" in run("a.nii", "--ratio", 8).output
    assert json.loads((tmp_path / "out" / "nema.json").read_text())["ratio"] == 4


@pytest.mark.parametrize(
    "case",
    [
        {"extent": (3, 340, 340)},
        {"cold": DIAMETERS, "noise": 0},
        {"tilt": (0, 80), "voxel": (4, 4, 4), "extent": (330, 250, 260)},
    ],
    ids=["one slice", "all cold", "on its side"],
)
def test_unusual_images_get_a_whole_report(tmp_path, analysed, case):
    save(tmp_path / "a.nii", **case)
    page = re.sub(r'data:[^"]*', "", analysed("a.nii", "--ratio", 4)[2])
    assert page.count('<svg class="view') == 8
    assert not re.search(r"\b(nan|inf)\b", page)

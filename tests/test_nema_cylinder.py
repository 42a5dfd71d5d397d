import json

import nibabel
import numpy as np
import pytest
from nema_images import phantom
from scipy import special
from typer.testing import CliRunner

from petgan.cli.main import app
from petgan.io.images.info import describe_dicom


def cylinder(diameter=200.0, length=150.0, tilt=0.0, noise=0.0):
    """(x, y, z) values of 5000 on LPS axes, off centre, in voxels of 4 x 3 x 5 mm; and their coordinates."""
    x, y, z = np.ix_(4.0 * np.arange(-40, 40) - 14, 3.0 * np.arange(-50, 50) + 9, 5.0 * np.arange(-20, 20))
    values = special.ndtr((diameter / 2 - np.hypot(x, y - tilt * z)) / 3) * special.ndtr((length / 2 - abs(z)) / 3)
    return 5000 * (values + noise * np.random.default_rng(0).normal(size=values.shape)), x, y, z


@pytest.fixture
def measured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(values, *words, keys=None, name="a.nii"):
        if values is not None:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            nibabel.Nifti1Image(values.astype(np.float32), np.diag([-4.0, -3, 5, 1])).to_filename(name)
            (tmp_path / f"{name.split('.')[0]}.json").write_text(json.dumps(keys or {}))
        run.result = CliRunner().invoke(app, ["nema", "cylinder", str(name), "-o", "out", "--overwrite", *words])
        return None if run.result.exit_code else json.loads((tmp_path / "out" / "cylinder.json").read_text())

    return run


@pytest.mark.parametrize("case", [{}, {"tilt": 0.07}, {"noise": 0.4}, {"diameter": 90}, {"length": 400}], ids=str)
def test_the_ratio_is_measured_over_true(measured, case):
    found = measured(cylinder(**case)[0] / 1000, "--concentration", "4000", keys={"Units": "kBq/mL"})
    assert (found["mean"], found["ratio"], found["calibration_factor"]) == pytest.approx((5, 1.25, 0.8), rel=0.005)
    assert found["diameter_mm"] == pytest.approx(case.get("diameter", 200), abs=2.5)
    assert found["across_planes_percent"] < (3 if "noise" in case else 0.1)
    assert found["noise_percent"] == pytest.approx(100 * case.get("noise", 0), abs=1)


def test_a_gradient_shows_within_planes_on_its_side_and_a_dead_plane_across_them(measured, tmp_path):
    values, x, *_ = cylinder()
    found = measured(values * (1 + x / 1000), keys={"FrameDuration": [300]})
    assert found["circles_percent"] == pytest.approx(dict(centre=0, anterior=0, posterior=0, right=-6, left=6), abs=0.2)
    assert (found["within_planes_percent"], found["ratio"]) == (pytest.approx(6, abs=0.2), None)
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "300 s" in page and "Signature" in page and "--concentration" in page
    values[..., 22] = 0
    found = measured(values)
    assert found["across_planes_percent"] == pytest.approx(100)
    assert found["slices"][np.argmin(found["by_slice_percent"])] == 23


def test_the_factor_builds_on_the_one_that_the_reconstruction_used(measured):
    words, name = (cylinder()[0], "--concentration", "1e4"), "result/image.nii.gz"
    found = measured(*words, keys={"Units": "Bq/mL", "InputOptions": {"calibration": 3}}, name=name)
    assert found["calibration_factor"] == pytest.approx(6, rel=1e-3)
    found = measured(*words, keys={"Units": "proportional counts", "InputOptions": {}}, name=name)
    assert found["calibration_factor"] is None and "--calibration 1" in measured.result.stdout


def test_other_things_are_refused(measured, tmp_path):
    values, x, y, z = cylinder()
    others = {
        "no activity": 0 * values,
        "filled circle": phantom((5, 3, 4))[0].values.T,
        "whole, filled": values[25:],
        "diameter changes": 1.0 * (x**2 + y**2 + z**2 < 80**2),
        "mm long": cylinder(length=20)[0],
    }
    for cause, image in others.items():
        assert measured(image) is None and cause in measured.result.stderr
    assert measured(values, "--concentration", "0") is None and not (tmp_path / "out").exists()


def test_the_measured_cylinder_agrees_with_imageqc(measured, shared):
    """Its five slices are not adjacent. The figures are those of imageQCpy's own tests."""
    found = measured(None, name=shared / "phantoms" / "uniform_cylinder_siemens_mct")
    assert found["mean"] == pytest.approx(11_835, rel=0.01)
    assert found["true_bq_ml"] == pytest.approx(11_599, rel=0.002)
    assert (found["slices"], found["duration_s"]) == ([1, 4, 28, 29, 30], 179)


def test_a_dicom_folder_is_described(shared):
    facts = describe_dicom(shared / "phantoms" / "uniform_cylinder_siemens_mct")
    assert (facts["matrix"], facts["units"], facts["injected_bq"]) == ([200, 200, 5], "Bq/mL", 89.19e6)
    assert facts["voxel_mm"] == pytest.approx([4.0728, 4.0728, 3], abs=1e-3)
    assert "slices are missing" in json.dumps(facts)

import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from typer.testing import CliRunner

from petgan.cli.main import app
from petgan.core.geometry import Grid, SinogramGeometry
from petgan.io.tables import Row, read_table
from petgan.paper import published, tables
from petgan.recon.methods import Fbp, OsemPsf
from petgan.recon.run import reconstruct
from petgan.recon.tuning import tune
from petgan.simulation.acquisition import Protocol
from petgan.simulation.subjects import nema


def test_the_quick_evaluation(tmp_path):
    result = CliRunner().invoke(app, ["paper", "--quick", "-o", str(tmp_path)])
    assert result.exit_code == 0, result.output
    errors = {row[:2]: row.value for row in read_table(tmp_path / "table3.csv") if row.metric == "rrmse"}
    for subject in ("P1", "P2"):
        assert all(
            errors[subject, f"{m} tuned"] <= 1.001 * errors[subject, m] < 0.5 for m in ("FBP", "OSEM", "OSEM-PSF")
        )
        assert errors[subject, "Modular GAN"] < errors[subject, "OSEM"]
    turned = {r.method: r.value for r in read_table(tmp_path / "figure5.csv") if "turn" in r.region and r[3] == "rrmse"}
    assert all(turned[f"{method}, turn known"] < turned[method] for method in ("OSEM tuned", "Modular GAN"))
    contrast = [r.value for r in read_table(tmp_path / "table2.csv") if r[1:4:2] == ("OSEM", "contrast_percent")]
    assert 15 < contrast[0] < contrast[3] < 100
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("Every scan here is simulated", "quick setting", "(0.4551)", "Figure 8"))
    record = json.loads((tmp_path / "paper.json").read_text(encoding="utf-8"))
    assert record["settings"]["table2"]["NEMA"]["OSEM"]["iterations"] == 4 and len(record["weights"]["sha256"]) == 64


def test_the_published_values_give_the_published_p():
    rows = [
        Row(str(n), method, "all", metric, value)
        for method, metrics in published.TABLE_1.items()
        for metric, values in metrics.items()
        for n, value in enumerate(values)
    ]
    p = {(c.method, c.metric): c.p_t for c in tables.one_tailed(rows)}
    for metric, printed in published.TABLE_1_P["OSEM"].items():
        assert float(f"{p['OSEM', metric]:.1g}") == printed


@pytest.mark.parametrize("method", [Fbp(), OsemPsf(psf_fwhm_mm=8.0)])
def test_tuning_finds_settings_that_reconstruct_honours(method):
    geometry, grid = SinogramGeometry(3, 42, 64, 6.0, 6.0), Grid(56, 6.0)
    subject = nema(geometry)
    sinogram, truth = (
        subject.scan(Protocol(geometry, 8.0, 2e5), np.random.default_rng(0)).sinogram,
        subject.on_grid(grid),
    )
    best, values = tune(sinogram, grid, method, truth)
    assert reconstruct(sinogram, grid, best).values == pytest.approx(values, abs=1e-3)
    for other in (replace(best, post_filter_mm=best.post_filter_mm + 6), method.updated({"iterations": 20})):
        assert np.linalg.norm(reconstruct(sinogram, grid, other).values - truth) > np.linalg.norm(values - truth)


@pytest.mark.parametrize(("count", "cause"), [(0, "at least 2 brains"), (2, "not a BrainWeb label map")])
def test_a_folder_of_other_things_is_refused(tmp_path, count, cause):
    for number in range(count):
        nib.save(nib.Nifti1Image(np.full((4, 4, 4), 0.5), np.eye(4)), tmp_path / f"{number}.nii")
    result = CliRunner().invoke(app, ["paper", "--brainweb", str(tmp_path), "-o", str(tmp_path / "out")])
    assert result.exit_code == 1 and cause in result.stderr and not (tmp_path / "out").exists()

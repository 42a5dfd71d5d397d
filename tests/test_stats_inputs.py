import json

import nibabel as nib
import numpy as np
import pytest

from petgan.analysis.options import Reading
from petgan.analysis.study import open_study
from petgan.core.errors import PetganError


@pytest.fixture
def names(tmp_path):
    def run(folders, **given):
        """`folders` gives the subject and method that each output folder records."""
        for folder, (subject, method) in folders.items():
            (tmp_path / folder).mkdir(parents=True)
            nib.save(nib.Nifti1Image(np.ones((2, 2, 2), np.float32), np.eye(4)), tmp_path / folder / "image.nii.gz")
            keys = {"SidecarVersion": 1, "Software": "petgan", "Subject": subject, "Method": method}
            (tmp_path / folder / "image.json").write_text(json.dumps(keys), encoding="utf-8")
        study = open_study([tmp_path / folder for folder in folders], Reading(**given))
        run.warnings = study.warnings
        return [(entry.subject, entry.method) for entry in study.entries]

    return run


def test_recorded_names_come_before_paths_and_after_options(names):
    assert names({"x": ("a", "gan"), "y": ("a", "osem")}) == [("a", "gan"), ("a", "osem")] and not names.warnings
    assert names({"z": ("a", "gan")}, subjects=["b"]) == [("b", "gan")]


@pytest.mark.parametrize("layout", ["{s}/{m}", "{m}/{s}", "out/{s}_{m}", "{m}-{s}", "{s}/recon/{m}"])
def test_people_whose_files_had_one_name_are_told_apart_by_folder(names, layout):
    wanted = [(subject, method) for subject in ("p1", "p2") for method in ("osem", "osem-psf")]
    assert names({layout.format(s=s, m=m): ("scan", m) for s, m in wanted}) == wanted
    assert "subject (p1, p2)" in names.warnings[0]


def test_settings_of_one_method_are_told_apart_by_folder(names):
    wanted = [(subject, method) for subject in ("p1", "p2") for method in ("osem_2it", "osem_4it")]
    assert names({f"{s}/{m}": (s, "osem") for s, m in wanted}) == wanted


def test_folders_that_do_not_show_the_pairs_are_refused(names):
    with pytest.raises(PetganError, match="`subjects` or `methods`"):
        names({f"run{n}": ("scan", method) for n, method in enumerate(("gan", "osem") * 2)})

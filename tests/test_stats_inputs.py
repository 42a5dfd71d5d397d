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


@pytest.fixture
def cohort(tmp_path):
    """A cohort as version 0.1 wrote it, from each subject's status, source and filter."""

    def write(**subjects):
        lines = ["subject,method,status,misfit,folder,source,message,record_version"]
        for name, (status, source, filter_mm) in subjects.items():
            (folder := tmp_path / "study" / name).mkdir(parents=True)
            nib.save(nib.Nifti1Image(np.ones((2, 2, 2), np.float32), np.eye(4)), folder / "image.nii.gz")
            settings = {"post_filter_mm": filter_mm, "psf_fwhm_mm": len(lines)}
            keys = {"Subject": name, "Method": "fbp", "Source": source, "Settings": settings}
            (folder / "image.json").write_text(json.dumps(keys), encoding="utf-8")
            lines.append(f"{name},fbp,{status},,./{name},scan.hs,{'Other data.' * (status == 'failed')},1")
        (tmp_path / "study" / "cohort.csv").write_text("\n".join(lines), encoding="utf-8")
        (tmp_path / "cohort.csv").write_text("input\nscan.hs\n", encoding="utf-8")  # the user's own
        return tmp_path / "study"

    return write


@pytest.mark.parametrize("pattern", ["study", "study/*", "study/*/image.nii.gz"])
def test_failed_and_doubled_results_are_left_out_however_they_are_given(cohort, tmp_path, pattern):
    folder = cohort(a_d=("done", "1", 0), b=("failed", "2", 0), c=("kept", "3", 0), d=("done", "1", 0))
    study = open_study(sorted(tmp_path.glob(pattern)), None)
    assert [entry.key for entry in study.entries] == [("a_d", "fbp"), ("c", "fbp")]
    assert "failed. Other data." in study.warnings[0] and "same scan as a_d" in study.warnings[1]
    with pytest.raises(PetganError, match="reconstruction failed"):
        open_study(folder / "b", None)


@pytest.mark.parametrize("phantom", [False, True])
def test_other_settings_are_another_method_unless_the_user_pools_them(cohort, phantom):
    folder = cohort(a=("done", "1", 0), b=("done", "2", 0), c=("done", "3", 20))
    study = open_study(folder, None, phantom)
    assert [entry.method for entry in study.entries] == [f"fbp post_filter_mm={mm}" for mm in (0, 0, 20)]
    assert "differ" in study.warnings[0]
    assert {entry.method for entry in open_study(folder, Reading(methods=["x"]), phantom).entries} == {"x"}

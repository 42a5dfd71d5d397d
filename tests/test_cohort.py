import csv
import errno
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from ball_scan import SMALL, ball_and_level, petgan, write_scan

from petgan import read_image, reconstruct
from petgan.core.errors import PetganError
from petgan.corrections.scan import Scan
from petgan.io.cohort import Outcome, Status, differences, read_cohort, update_record
from petgan.networks.sources import shipped_weights
from petgan.workflows import cluster, cohort, result
from petgan.workflows.jobs import plan
from petgan.workflows.reconstruct_options import ReconstructOptions

QUICK = (*SMALL, "--method", "osem")
TWO = ("--method", "fbp,osem")


@pytest.fixture
def scans(tmp_path):
    return [write_scan(tmp_path / "in" / f"s{n}.hs", [n]) for n in range(1, 7)]


def statuses(out):
    with (out / "cohort.csv").open(encoding="utf-8") as file:
        return [row["status"] for row in csv.DictReader(file)]


def images(out):
    return np.stack([nib.load(path).get_fdata() for path in sorted(out.glob("s*/image.nii.gz"))])


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def running(*arguments):
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)]) as process:
        try:
            yield process
        finally:
            process.kill()


def test_each_scan_and_method_gets_a_folder_that_stats_reads(scans, tmp_path):
    out = tmp_path / "out"
    assert petgan("reconstruct", tmp_path / "in/s[12].*", "-o", out, *SMALL, "--method", "fbp,osem").exit_code == 0
    folders = [f"s{n}/{method}" for n in (1, 2) for method in ("fbp", "osem")]
    levels = [ball_and_level(out / folder / "image.nii.gz")[1] for folder in folders]
    assert levels == pytest.approx([1, 1, 2, 2], rel=0.03)
    assert petgan("stats", "quality", out, "--truth", out / "s1/fbp", "-o", tmp_path / "t.csv").exit_code == 0
    with (tmp_path / "t.csv").open(encoding="utf-8") as file:
        assert sorted({f"{row['subject']}/{row['method']}" for row in csv.DictReader(file)}) == folders


def test_a_bad_scan_stops_nothing_and_a_rerun_does_only_that(scans, tmp_path):
    out, command = tmp_path / "out", ("reconstruct", *scans[:3], "-o", tmp_path / "out", *QUICK)
    scans[1].with_suffix(".s").write_bytes(b"short")
    done = petgan(*command)
    assert (done.exit_code, statuses(out)) == (1, ["done", "failed", "done"])
    assert "Failed: s2" in done.stderr
    write_scan(scans[1])
    assert (petgan(*command).exit_code, statuses(out)) == (0, ["kept", "done", "kept"])


def test_a_result_of_other_data_or_options_is_neither_kept_nor_replaced(scans, tmp_path):
    out, command = tmp_path / "out", ("reconstruct", *scans[:2], "-o", tmp_path / "out", *QUICK)
    petgan(*command)
    before = images(out)
    assert (petgan(*command, "--iterations", 1).exit_code, statuses(out)) == (1, ["done", "done"])
    write_scan(scans[0], [9])
    assert (petgan(*command).exit_code, statuses(out)) == (1, ["failed", "kept"])
    np.testing.assert_array_equal(images(out), before)
    assert [bool(entry.summary) for entry in read_cohort(out)] == [False, True]


@pytest.mark.parametrize("changed", ["in/s1.s", "norm.s"])
def test_new_data_under_the_old_size_and_time_are_noticed(scans, tmp_path, changed):
    np.ones((9, 42, 48), "<f4").tofile(write_scan(tmp_path / "norm.hs").with_suffix(".s"))
    command = ("reconstruct", scans[0], "--norm", tmp_path / "norm.hs", "-o", tmp_path / "out", *SMALL, *TWO)
    petgan(*command)
    file = tmp_path / changed
    os.utime(file, (1, 1))
    assert (petgan(*command).exit_code, statuses(tmp_path / "out")) == (0, ["kept", "kept"])
    (2 * np.fromfile(file, "<f4")).tofile(file)
    os.utime(file, (1, 1))
    assert (petgan(*command).exit_code, statuses(tmp_path / "out")) == (1, ["failed", "failed"])


def test_each_scan_of_a_cohort_has_its_own_dose(scans, tmp_path):
    manifest = tmp_path / "doses.csv"
    manifest.write_text(f"input,dose\n{scans[0]},140\n{scans[1]},280\n", encoding="utf-8")
    assert petgan("reconstruct", manifest, "-o", tmp_path / "out", *QUICK).exit_code == 0
    sidecars = sorted((tmp_path / "out").glob("*/image.json"))
    assert [json.loads(path.read_text())["InjectedRadioactivity"] for path in sidecars] == [140, 280]
    assert "one patient" in petgan("reconstruct", *scans[:2], "-o", tmp_path / "b", *QUICK, "--dose", 140).stderr


def test_changed_weights_are_noticed(scans, tmp_path):
    weights = Path(shutil.copy(shipped_weights()["compact"], tmp_path / "w.safetensors"))
    command = ("reconstruct", *scans[:2], "-o", tmp_path / "out", *SMALL, "--weights", weights)
    assert petgan(*command).exit_code == 0
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert "--weights differs" in petgan(*command).stderr


@pytest.mark.parametrize("name", ["image.nii.gz", "image.json", "preview.png", "dicom/petgan-00004.dcm"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-9])])
def test_a_damaged_result_is_made_again(scans, tmp_path, name, damage):
    out, command = tmp_path / "out", ("reconstruct", *scans[:2], "-o", tmp_path / "out", *QUICK)
    petgan(*command)
    whole = read_image(out / "s1/dicom").values
    damage(out / "s1" / name)
    assert bool(read_cohort(out)[0].summary) != name.startswith("image")
    assert (petgan(*command).exit_code, statuses(out)) == (0, ["done", "kept"])
    np.testing.assert_array_equal(read_image(out / "s1/dicom").values, whole)
    assert (out / "s1" / name).exists() and read_cohort(out)[0].summary


def test_a_scan_keeps_its_subject_and_no_other_takes_it(tmp_path):
    ann, bob = (write_scan(tmp_path / who / "rest.hs", [n]) for n, who in enumerate(("ann", "bob"), 1))
    out, other = tmp_path / "out", write_scan(tmp_path / "ann/stress.hs")
    petgan("reconstruct", ann, other, "-o", out, *QUICK)
    assert petgan("reconstruct", bob, "-o", out, *QUICK, "--overwrite").exit_code == 0
    (tmp_path / "ann").rename(tmp_path / "moved")
    assert petgan("reconstruct", bob, tmp_path / "moved/rest.s", "-o", out, *QUICK).exit_code == 0
    assert {o.subject: o.status for o in read_cohort(out)} == {"rest": "kept", "stress": "done", "bob_rest": "kept"}
    assert "would count twice" in petgan("reconstruct", bob, "-o", out, *QUICK, "--subject", "s01").stderr


def test_settings_are_never_pooled(scans, tmp_path):
    out = tmp_path / "out"
    petgan("reconstruct", *scans[:2], "-o", out, *QUICK)
    for more in (("--post-filter", 20), ("--iterations", 2, "--overwrite")):
        assert f"{more[0]} differs" in petgan("reconstruct", *scans[1:3], "-o", out, *QUICK, *more).stderr
    assert petgan("reconstruct", scans[2], "-o", out, *QUICK, "--cutoff", 0.5).exit_code == 0  # not OSEM's
    assert petgan("reconstruct", *scans[:3], "-o", out, *QUICK, "--iterations", 2, "--overwrite").exit_code == 0
    assert not differences((o.method, o.settings) for o in read_cohort(out))
    (tmp_path / "m.csv").write_text("input,iterations\nin/s1.hs,2\nin/s2.hs,3\n")
    assert "--iterations differs" in petgan("reconstruct", tmp_path / "m.csv", "-o", tmp_path / "m", *QUICK).stderr


@pytest.mark.parametrize("again", [("--method", "fbp"), ("--method", "fbp", "--overwrite"), TWO])
def test_a_second_method_gets_its_folders(scans, tmp_path, again):
    out = tmp_path / "out"
    petgan("reconstruct", *scans[:2], "-o", out, *QUICK)
    before = (out / "s1/image.nii.gz").read_bytes()
    (out / "s1/notes.txt").write_text("mine")
    assert petgan("reconstruct", *scans[:2], "-o", out, *SMALL, *again).exit_code == 0
    assert sorted(path.name for path in (out / "s1").iterdir()) == ["fbp", "notes.txt", "osem"]
    assert (out / "s1/osem/image.nii.gz").read_bytes() == before
    assert [o.folder for o in read_cohort(out) if o.summary] == [
        out / subject / method for method in ("osem", "fbp") for subject in ("s1", "s2")
    ]
    assert petgan("reconstruct", *scans[:2], "-o", out, *SMALL, *TWO).exit_code == 0
    assert statuses(out) == ["kept"] * 4


def test_a_rival_that_finishes_first_keeps_its_result(scans, tmp_path, monkeypatch):
    def overtaken(*arguments):
        reconstruct(scans[1], ReconstructOptions(method="fbp", matrix=8)).save(tmp_path / "out")
        return solve(*arguments)

    solve = cohort.solve
    monkeypatch.setattr(cohort, "solve", overtaken)
    assert "another run" in petgan("reconstruct", scans[0], "-o", tmp_path / "out", *QUICK).stderr
    assert json.loads((tmp_path / "out/image.json").read_text())["Subject"] == "s2"


@pytest.mark.parametrize("change", [lambda text: text.replace("\n", ",age\n"), lambda _: "subject,age\ns1,70\n"])
def test_a_record_with_the_users_own_columns_is_not_replaced(scans, tmp_path, change):
    record, command = tmp_path / "out/cohort.csv", ("reconstruct", *scans[:2], "-o", tmp_path / "out", *QUICK)
    petgan(*command)
    record.write_text(text := change(record.read_text()))
    assert (petgan(*command, "--overwrite").exit_code, record.read_text()) == (1, text)


def test_runs_side_by_side_lose_no_row(tmp_path):
    def add(n):
        update_record(tmp_path, [Outcome(Path(), f"s{n}", "gan", tmp_path / f"s{n}", Status.FAILED)])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(24)))
    assert len(statuses(tmp_path)) == 24


def test_with_subjects_given_no_input_is_named(tmp_path):
    write_scan(tmp_path / "Smith/Smith_pet.hs")
    np.ones((9, 42, 48), "<f4").tofile(write_scan(tmp_path / "Smith/Smith norm.hs").with_suffix(".s"))
    broken = write_scan(tmp_path / "b.hs")
    broken.write_text(broken.read_text().replace("b.s", "Smith lost.s"))
    broken.with_suffix(".s").unlink()
    weights = shutil.copy(shipped_weights()["compact"], tmp_path / "Smith.safetensors")
    rows = "input,subject,norm\nSmith/Smith_pet.hs,#1,Smith/Smith norm.hs\nSmith/absent.hs,s2,\nb.hs,s3,\n"
    (tmp_path / "Smith.csv").write_text(rows)
    done = petgan("reconstruct", tmp_path / "Smith.csv", "-o", tmp_path / "out", *SMALL, "--weights", weights)
    assert statuses(tmp_path / "out") == ["done", "failed", "failed"]
    assert "Smith lost.s" in done.stdout
    assert not [path for path in (tmp_path / "out").rglob("*.*") if b"Smith" in path.read_bytes()]
    assert json.loads((tmp_path / "out/#1/image.json").read_text())["InputOptions"] == {"norm": "[input]"}


def test_each_frame_is_read_once_for_all_methods(tmp_path, monkeypatch):
    reads, read = [], Scan.data
    monkeypatch.setattr(Scan, "data", lambda self, frame, *more: reads.append(frame) or read(self, frame, *more))
    monkeypatch.setattr("petgan.io.frame_store.MEMORY_BYTES", 0)
    scan = write_scan(tmp_path / "s.hs", [1, 2, 3, 4])
    for methods in ("fbp,osem,osem-psf", "fbp"):
        reads.clear()
        assert petgan("reconstruct", scan, "-o", tmp_path / methods, *SMALL, "--method", methods).exit_code == 0
        assert sorted(reads) == [0, 1, 2, 3]
    levels = [ball_and_level(tmp_path / "fbp,osem,osem-psf/osem/image.nii.gz", n)[1] for n in range(4)]
    assert levels == pytest.approx([1, 2, 3, 4], rel=0.03)


def test_released_results_open_and_can_be_added_to_or_overwritten(scans, tmp_path):
    out = shutil.copytree(Path(__file__).parent / "released/cohort", tmp_path / "out")
    assert [(o.subject, o.method, bool(o.summary)) for o in read_cohort(out)] == [
        ("s1", "osem", True),
        ("s2", "osem", True),
    ]
    assert read_image(out / "s2").values.mean() == pytest.approx(2 * read_image(out / "s1").values.mean(), rel=1e-3)
    (out / "s1/motion.csv").write_text("mine")
    assert "--overwrite" in petgan("reconstruct", *scans[:2], "-o", out, *QUICK).stderr
    one = shutil.copytree(out / "s1", tmp_path / "one")
    assert petgan("reconstruct", scans[2], "-o", one, *QUICK, "--overwrite").exit_code == 0
    assert ball_and_level(one / "image.nii.gz")[1] == pytest.approx(3, rel=0.03)
    assert petgan("reconstruct", *scans[:2], "-o", out, *SMALL, "--method", "fbp").exit_code == 0
    assert sum(bool(o.summary) for o in read_cohort(out)) == 4
    assert petgan("reconstruct", *scans[:2], "-o", out, *QUICK, "--overwrite").exit_code == 0
    assert (one / "motion.csv").read_text() == (out / "s1/motion.csv").read_text() == "mine"


def test_a_full_disk_loses_nothing_that_was_finished(scans, tmp_path, monkeypatch):
    out, command = tmp_path / "out", ("reconstruct", *scans[:3], "-o", tmp_path / "out", *QUICK)
    room = [result.write_preview]

    def write_while_there_is_room(*arguments):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(result, "write_preview", write_while_there_is_room)
        assert "No space left" in petgan(*command).stdout
    assert sorted(path.name for path in out.iterdir()) == ["cohort.csv", "s1"]
    assert (petgan(*command).exit_code, statuses(out)) == (0, ["kept", "done", "done"])


def test_no_more_than_three_scans_are_held(scans, tmp_path, monkeypatch):
    alive, counts, prepare = weakref.WeakSet(), [], cohort.prepare

    def counted(*arguments):
        prepared = prepare(*arguments)
        alive.add(prepared.frames.bed(0))
        counts.append(len(alive))
        return prepared

    monkeypatch.setattr(cohort, "prepare", counted)
    petgan("reconstruct", *scans, "-o", tmp_path / "out", *QUICK)
    assert (len(counts), max(counts) <= 3) == (6, True)


def test_a_kill_and_a_rerun_give_the_same_images(scans, tmp_path):
    command = ("reconstruct", *scans, *QUICK, "--iterations", 20, "-o")
    petgan(*command, tmp_path / "whole")
    with running("petgan", *command, tmp_path / "killed"):
        wait_for((tmp_path / "killed/s1").exists)
    assert petgan(*command, tmp_path / "killed").exit_code == 0
    assert set(statuses(tmp_path / "killed")) == {"kept", "done"}
    assert not list((tmp_path / "killed").glob(".*"))
    np.testing.assert_array_equal(images(tmp_path / "killed"), images(tmp_path / "whole"))


def test_dask_survives_a_killed_worker(scans, tmp_path):
    distributed = pytest.importorskip("distributed")
    command = ("reconstruct", *scans, *QUICK, "--iterations", 20, "-o")
    petgan(*command, tmp_path / "local")
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with ExitStack() as stack:
        local = stack.enter_context(distributed.LocalCluster(n_workers=0, **loopback))
        worker = ("distributed.cli.dask_worker", local.scheduler_address, "--host", "127.0.0.1", "--nthreads", 1)
        worker += ("--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--name")
        workers = {name: stack.enter_context(running(*worker, name)) for name in ("a", "b")}
        wait_for(lambda: len(local.scheduler.workers) == 2)
        client = stack.enter_context(
            running("petgan", *command, tmp_path / "dask", "--scheduler", local.scheduler_address)
        )
        wait_for(lambda: list((tmp_path / "dask").glob("s*")))
        busiest = max(local.scheduler.workers.values(), key=lambda state: len(state.processing))
        assert busiest.processing
        workers[busiest.name].kill()
        assert client.wait(300) == 0
    np.testing.assert_allclose(images(tmp_path / "dask"), images(tmp_path / "local"), atol=1e-4)


def test_an_absent_scheduler_is_refused(scans, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_S", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for scheduler in (tmp_path / "absent.json", f"tcp://127.0.0.1:{deaf.getsockname()[1]}"):
            done = petgan("reconstruct", *scans, "-o", tmp_path / "out", "--scheduler", scheduler)
            assert (done.exit_code, set(statuses(tmp_path / "out"))) == (1, {"pending"})
            assert "no Dask scheduler answers" in done.stderr


def test_later_runs_add_to_a_cohort(scans, tmp_path):
    out = tmp_path / "out"
    petgan("reconstruct", *scans[:2], "-o", out, *SMALL, "--method", "fbp,osem")
    assert petgan("reconstruct", scans[2], "-o", out, *SMALL, "--method", "osem-psf", "--label", "a/b").exit_code == 0
    assert (out / "s3/a_b/image.nii.gz").exists()
    assert statuses(out) == ["done"] * 5


def test_no_result_is_hidden_under_another(scans, tmp_path):
    petgan("reconstruct", scans[0], "-o", tmp_path / "one", *QUICK)
    for count, what in ((1, "method"), (2, "scan")):
        done = petgan("reconstruct", *scans[:count], "-o", tmp_path / "one", *TWO, "--overwrite")
        assert f"holds results of one {what}" in done.stderr


@pytest.mark.parametrize(
    ("paths", "subjects"),
    [
        (["input.hs"], ["input"]),
        (["ann/pet/scan.hs"], ["ann"]),
        (["ann/debug/emis_00.hs", "bob/debug/emis_00.hs"], ["ann", "bob"]),
        (["ann/rest.hs", "bob/rest.hs", "bob/stress.hs"], ["ann_rest", "bob_rest", "stress"]),
        (["ann/emis_00.hs", "ann/emis_01.hs"], ["emis_00", "emis_01"]),
    ],
)
def test_default_subjects(tmp_path, monkeypatch, paths, subjects):
    monkeypatch.chdir(tmp_path)
    jobs = plan([write_scan(Path(path)) for path in paths], Path("out"), ReconstructOptions())
    assert [job[0].subject for job in jobs] == subjects


def test_several_scans_are_never_filed_as_one_patient(scans, tmp_path):
    with pytest.raises(PetganError, match="as one patient"):
        plan(scans, tmp_path, ReconstructOptions(like=tmp_path))


@pytest.mark.parametrize(
    "text",
    [
        "input,subject,psf_fwhm\nin/s1.hs,../Zoë,4.5\nin/s2.hs,,\n",
        "\ufeffMy study;;\r\n\r\nFile; Subject ID ;PSF-FWHM\r\nin\\s1.hs;../Zoë;4,5\r\n;;\r\nin\\s2.hs\r\n",
        'subject\tinput\tpsf fwhm\tnotes\n"../Zoë"\tin/s1.hs\t4.5\tmoved\n\tin/s2.hs\n',
    ],
)
def test_manifests_as_people_save_them(scans, tmp_path, text):
    (tmp_path / "m.csv").write_text(text, encoding="utf-8", newline="")
    jobs = plan([tmp_path / "m.csv"], tmp_path / "out", ReconstructOptions(psf_fwhm_mm=3))
    found = [(task.source, task.subject, task.options.psf_fwhm_mm, task.folder) for job in jobs for task in job]
    assert found == [(scans[0], "../Zoë", 4.5, tmp_path / "out/_Zoë"), (scans[1], "s2", 3, tmp_path / "out/s2")]


def test_any_option_can_be_a_column_and_a_subject_can_start_with_a_hash(scans, tmp_path):
    text = "subject,input,Weight,bin_mm,mu-map,decay\n#1,in/s1.hs,70,4,ct,no\n# not this,one,,,,\n"
    (tmp_path / "m.csv").write_text(text, encoding="utf-8")
    ((task,),) = plan([tmp_path / "m.csv"], tmp_path / "out", ReconstructOptions())
    given = {"subject": "#1", "weight_kg": 70, "bin_mm": 4, "mu_map": tmp_path / "ct", "decay": False}
    assert task.options.given() == given


def test_a_bare_list_of_files_is_a_manifest(scans, tmp_path):
    (tmp_path / "list.txt").write_text("in/s2.hs\n\nin/s1.s\n", encoding="utf-8")
    jobs = plan([tmp_path / "list.txt"], tmp_path / "out", ReconstructOptions())
    assert [job[0].subject for job in jobs] == ["s2", "s1"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("input,ct\na.hs,mu.nii", "'ct' is not an option"),
        ("input,subject\na.hs,x\nb.hs,X", "shares the subject"),
        ("input,subject\n,x", "line 2 has no input"),
        ("input;calibration\na.hs;1,234", "line 2: .* decimals or thousands"),
        ("subject\nx", "no header row"),
    ],
)
def test_unclear_manifests_are_refused(tmp_path, text, cause):
    (tmp_path / "m.csv").write_text(text, encoding="utf-8")
    with pytest.raises(PetganError, match=cause):
        plan([tmp_path / "m.csv"], tmp_path / "out", ReconstructOptions())

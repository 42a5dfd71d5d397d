import errno
import itertools
import json
import os
import stat
from pathlib import Path

import pytest

from petgan.core.errors import PetganError, explain
from petgan.io import swap
from petgan.io.atomic import output_file, output_folder, recover


def tree(folder):
    files = (p for p in folder.rglob("*") if p.name != "petgan.json")
    return {p.relative_to(folder).as_posix(): p.is_file() and p.read_text() for p in files}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_nothing_shows_until_the_end(tmp_path):
    with output_folder(tmp_path / "out") as staging:
        fill(staging, {"a": "new"})
        assert not (tmp_path / "out").exists()
    assert tree(tmp_path) == {"out": False, "out/a": "new"}


def test_an_interruption_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), output_folder(tmp_path / "out") as staging:
        fill(staging, {"a": "new"})
        raise KeyboardInterrupt
    assert tree(tmp_path) == {}


def test_a_full_disk_keeps_the_old_result(tmp_path):
    fill(tmp_path, {"a": "old"})
    with pytest.raises(PetganError, match="No space left"), output_folder(tmp_path, overwrite=True) as staging:
        fill(staging, {"a": "new"})
        raise OSError(errno.ENOSPC, "No space left on device")
    assert tree(tmp_path) == {"a": "old"}


def write(folder, files, **more):
    with output_folder(folder, overwrite=True, **more) as staging:
        fill(staging, files)


def test_overwriting_touches_only_what_the_record_lists(tmp_path):
    write(tmp_path, {"a": "old", "sub/2": "old", "gone/x": "old", "edited": "old"})
    fill(tmp_path, {"notes": "mine", "sub/3": "mine", "edited": "mine", "a": "damaged"})
    folder = tmp_path.stat().st_ino
    write(tmp_path, {"a": "new", "sub/1": "new"})
    mine = {"notes": "mine", "sub/3": "mine", "edited": "mine"}
    assert tree(tmp_path) == {"a": "new", "sub": False, "sub/1": "new"} | mine
    assert tmp_path.stat().st_ino == folder


@pytest.mark.parametrize("earlier", [{}, {"a": "old"}])
@pytest.mark.parametrize("name", ["prompts.s", "report.html"])
def test_a_file_that_no_record_lists_is_never_replaced(tmp_path, earlier, name):
    if earlier:
        write(tmp_path, earlier)
    fill(tmp_path, {name: "mine"})
    with pytest.raises(PetganError, match=f"{name}: is in the result's way"):
        write(tmp_path, {"a": "new", name: "new"})
    assert tree(tmp_path) == earlier | {name: "mine"}


def test_another_commands_result_stays(tmp_path):
    write(tmp_path, {"image": "kept"}, record="image.json")
    write(tmp_path, {"table": "new"}, record="nema.json")
    assert (tmp_path / "image").read_text() == "kept"


def test_a_record_cannot_list_files_outside_its_folder(tmp_path):
    fill(tmp_path, {"ct.dcm": "mine", "out/petgan.json": json.dumps({"Files": {"../ct.dcm": "", "a": ""}})})
    write(tmp_path / "out", {"a": "new"})
    assert (tmp_path / "ct.dcm").exists()


def test_a_signed_result_without_a_list_is_replaced(tmp_path):
    fill(tmp_path, {"a": "old", "report.html": "Made by petgan 0.1.0", "notes": "mine"})
    write(tmp_path, {"a": "new", "report.html": "new"})
    assert tree(tmp_path) == {"a": "new", "report.html": "new", "notes": "mine"}


def stop_at(monkeypatch, step, stop):
    """Call `stop` after this many changes to the disk."""
    steps = itertools.count()

    def counted(function):
        def call(*arguments, **more):
            result = function(*arguments, **more)
            if next(steps) == step:
                stop()
            return result

        return call

    for owner, name in ((Path, "replace"), (os, "link"), (os, "unlink"), (swap, "_exchange")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("exchange", [True, False])
def test_a_kill_at_any_step_leaves_one_result_whole(tmp_path, monkeypatch, exchange):
    old, new, mine = {"a": "old", "d/1": "old", "d/2": "old"}, {"a": "new", "d/1": "new"}, {"d/ct": "mine", "d": False}
    fill(tmp_path, {"x/a": "", "y/a": ""})
    if not exchange:
        monkeypatch.setattr(swap, "_exchange", lambda *_: False)
    elif not swap._exchange(tmp_path / "x", tmp_path / "y"):
        pytest.skip("this file system cannot exchange folders")
    for step in itertools.count():
        out = tmp_path / str(step) / "out"
        write(out, old)
        fill(out, {"d/ct": "mine"})
        if not (child := os.fork()):
            try:
                stop_at(monkeypatch, step, lambda: os._exit(9))
                write(out, new)
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1]
        if exchange:
            assert {k: v for k, v in tree(out).items() if k[0] != "."} in (old | mine, new | mine)
        recover(out)
        assert tree(out) in (old | mine, new | mine)
        assert list(out.parent.iterdir()) == [out]
        if not killed:
            break
    assert step > 10
    assert tree(out) == new | mine


def test_the_lock_of_a_run_that_was_killed_at_its_very_end_is_cleared(tmp_path):
    with output_folder(tmp_path / "out") as staging:
        fill(staging, {"a": "new"})
        (lock,) = tmp_path.glob("*.lock")
    lock.touch()
    recover(tmp_path / "out")
    assert tree(tmp_path) == {"out": False, "out/a": "new"}


@pytest.mark.parametrize("step", range(11))
def test_ctrl_c_during_the_swap_leaves_one_result_and_no_remains(tmp_path, monkeypatch, step):
    def interrupt():
        raise KeyboardInterrupt

    write(tmp_path / "out", {"a": "old", "b": "old"})
    with pytest.raises(KeyboardInterrupt), output_folder(tmp_path / "out", overwrite=True) as staging:
        fill(staging, {"a": "new", "b": "new"})
        stop_at(monkeypatch, step, interrupt)
    assert tree(tmp_path) == {"out": False, "out/a": "old", "out/b": "old"}


def test_a_locked_file_is_named_and_the_old_result_stays(tmp_path, monkeypatch):
    write(tmp_path, {"a": "old", "table.csv": "old"})
    move, tries = Path.replace, []

    def locked(source, target):
        if source.name == "table.csv" and len(tries) < limit:
            tries.append(source)
            raise PermissionError(errno.EACCES, "Access is denied", str(source))
        return move(source, target)

    monkeypatch.setattr(Path, "replace", locked)
    monkeypatch.setattr("time.sleep", lambda _: None)
    limit = 99
    with pytest.raises(PermissionError) as caught:
        write(tmp_path, {"a": "new", "table.csv": "new"})
    assert explain(caught.value).startswith(f"{tmp_path / 'table.csv'}: ")
    assert "open in another program" in explain(caught.value)
    assert tree(tmp_path) == {"a": "old", "table.csv": "old"}
    limit = len(tries) + 2  # held for a moment only
    write(tmp_path, {"a": "new", "table.csv": "new"})
    assert tree(tmp_path) == {"a": "new", "table.csv": "new"}


@pytest.mark.parametrize("name", [".", "out"])
def test_a_rival_run_is_refused_and_harms_nothing(tmp_path, name):
    with output_folder(tmp_path / name) as staging:
        fill(staging, {"a": "first"})
        with pytest.raises(PetganError, match="another run is writing"):
            write(tmp_path / name, {"a": "second"})
        recover(tmp_path / name)
    assert tree(tmp_path / name) == {"a": "first"}


def test_a_new_folder_has_the_usual_permissions(tmp_path):
    write(tmp_path / "out", {"a": "new"})
    (tmp_path / "plain").mkdir()
    assert len({stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}) == 1


def test_a_lone_file_is_never_absent(tmp_path, monkeypatch):
    fill(tmp_path, {"a": "old"})
    seen, move = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda *pair: (move(*pair), seen.append((tmp_path / "a").read_text())))
    with output_file(tmp_path / "a", overwrite=True) as file:
        file.write_text("new")
    assert seen == ["new"]


def test_an_input_is_never_replaced(tmp_path):
    fill(tmp_path, {"a": "input"})
    with (
        pytest.raises(PetganError, match="is an input"),
        output_file(tmp_path / "a", True, inputs=[tmp_path / "a"]) as f,
    ):
        f.write_text("new")
    assert tree(tmp_path) == {"a": "input"}


def test_a_companion_file_needs_overwrite_too(tmp_path):
    fill(tmp_path, {"x.s": "mine"})
    with pytest.raises(PetganError, match="already exists"), output_file(tmp_path / "x.hs") as header:
        fill(header.parent, {"x.hs": "new", "x.s": "new"})
    assert tree(tmp_path) == {"x.s": "mine"}


def test_overwrite_spares_a_companions_namesake(tmp_path):
    """A Siemens sinogram is scan.s too."""
    fill(tmp_path, {"x.s": "mine"})
    with pytest.raises(PetganError, match="in the result's way"), output_file(tmp_path / "x.hs", True) as header:
        fill(header.parent, {"x.hs": "new", "x.s": "new"})
    assert tree(tmp_path) == {"x.s": "mine"}

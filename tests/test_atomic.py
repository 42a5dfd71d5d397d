import errno
from pathlib import Path

import pytest

from petgan.core.errors import PetganError
from petgan.io.atomic import output_file, output_folder


def tree(folder):
    return {p.relative_to(folder).as_posix(): p.is_file() and p.read_text() for p in folder.rglob("*")}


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


def test_overwriting_touches_only_the_result(tmp_path):
    fill(tmp_path, {"a": "old", "notes": "mine", "sub/ours-2": "old", "sub/ct": "mine"})
    with output_folder(tmp_path, overwrite=True, stale=["sub/ours-*"]) as staging:
        fill(staging, {"a": "new", "sub/ours-1": "new"})
    assert tree(tmp_path) == {"a": "new", "notes": "mine", "sub": False, "sub/ours-1": "new", "sub/ct": "mine"}


@pytest.mark.parametrize("failing_move", range(4))
def test_an_interruption_while_publishing_is_undone(tmp_path, monkeypatch, failing_move):
    fill(tmp_path, {"a": "old", "b.json": "old"})
    moves, move = iter(range(100)), Path.replace

    def interrupted(source, target):
        move(source, target)
        if next(moves) == failing_move:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt), output_folder(tmp_path, overwrite=True) as staging:
        fill(staging, {"a": "new", "b.json": "new"})
    assert tree(tmp_path) == {"a": "old", "b.json": "old"}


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


def test_the_remains_of_a_killed_run_are_cleared(tmp_path):
    killed = output_folder(tmp_path)
    fill(killed.__enter__(), {"a": "half"})
    with output_folder(tmp_path) as staging:
        fill(staging, {"a": "whole"})
    assert tree(tmp_path) == {"a": "whole"}

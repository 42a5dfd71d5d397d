"""`cohort.csv`: what became of each scan by each method. It marks a folder as a cohort's, which later runs add to."""

from __future__ import annotations

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from petgan.core.errors import PetganError
from petgan.core.naming import RECORD
from petgan.io.atomic import output_file
from petgan.io.tables import write_csv

VERSION = 1
_COLUMNS = ("subject", "method", "status", "misfit", "folder", "source", "message", "record_version")


class Status(StrEnum):
    DONE = "done"
    KEPT = "kept"  # an earlier run finished it
    FAILED = "failed"
    PENDING = "pending"  # only in the record, of a run that is under way or was stopped


@dataclass(frozen=True)
class Outcome:
    """What became of one scan by one method."""

    source: Path
    subject: str
    method: str
    folder: Path
    status: Status
    message: str = ""  # why it failed
    summary: dict[str, Any] | None = None  # as in `image.json`


def read_record(out: Path) -> list[dict[str, str]]:
    """The rows of the record in `out`; none if it has no record."""
    path = out / RECORD
    if not path.is_file():
        return []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            table = csv.DictReader(file, restval="")
            if tuple(table.fieldnames or ()) == _COLUMNS:
                return list(table)
    except (UnicodeDecodeError, csv.Error):
        pass
    raise PetganError(f"{path}: is not the record that petgan keeps there. Rename it, or give another -o.")


def update_record(out: Path, outcomes: Iterable[Outcome]) -> None:
    """Replace the rows of these outcomes, and keep other runs' rows of results and failures."""
    ours: dict[str, list[object]] = {}
    for o in outcomes:
        misfit, folder = (o.summary or {}).get("DataMisfit"), f"./{o.folder.relative_to(out).as_posix()}"
        texts = (o.subject, o.method, o.source.name, o.message)  # a file's name need not be valid Unicode
        subject, method, source, message = (text.encode(errors="replace").decode() for text in texts)
        ours[folder] = [subject, method, o.status.value, misfit, folder, source, message, VERSION]
    earlier: dict[str, list[object]] = {
        row["folder"]: [row[column] for column in _COLUMNS]
        for row in read_record(out)
        if row["folder"] in ours or row["status"] == Status.FAILED or (out / row["folder"]).is_dir()
    }
    with output_file(out / RECORD, overwrite=True) as path:
        write_csv(path, _COLUMNS, (earlier | ours).values())

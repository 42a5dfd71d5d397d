"""A cohort's manifest: a table with one scan to a row, and a column for any option that differs between scans."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from petgan.core.errors import PetganError
from petgan.core.options import Options
from petgan.io.tables import SUBJECT_HEADING, Table, read_cells, read_text

MAX_BYTES = 10_000_000
_INPUT = r"(input|file|path|scan|sinogram)s?(file|path|name)?"
_NOTE = re.compile(r"note|comment|remark", re.I)
_WHOLE_RUN = ("method", "device")
Asked = TypeVar("Asked", bound=Options)


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt")


def read_manifest(path: Path, options: Asked) -> Iterator[tuple[Path, Asked, Collection[str]]]:
    """Each row's scan, its options, and the names of the manifest's columns. A column is headed by a name or a flag."""
    declared = {name: entry for name, entry in options.declared().items() if name not in _WHOLE_RUN}
    flags = {name: entry.option.flag.partition("/")[0] for name, entry in declared.items()}
    headings = {name: re.sub(r"[-_ ]", "", f"{name}|{flag}") for name, flag in flags.items()}
    table = _table(path, {"input": _INPUT} | headings | {"subject": SUBJECT_HEADING})
    columns = [name for name in table.header if not _NOTE.match(name)]
    if unknown := [name for name in columns if name not in ("input", *declared)]:
        raise PetganError(
            f"{path}: the column '{unknown[0]}' is not an option. Call it 'note {unknown[0]}' to skip it, or name it "
            "after an option that can differ between scans, such as subject, mu_map or frames."
        )
    rows = {line: row for line, row in table.rows.items() if not _is_comment(path, row)}
    if not rows:
        raise PetganError(f"{path}: there are no scans under the header. Add a row for each.")
    fractional = [name for name in columns if name != "input" and declared[name].kind is float]
    for line, text in ((line, row[name]) for line, row in rows.items() for name in fractional):
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):  # a wrong guess would scale an image by 1000
            raise PetganError(
                f"{path}, line {line}: in '{text}', the comma could mark decimals or thousands. Use a point or none."
            )
    numbers = Table(path, table.separator, table.header, rows).numbers(fractional)
    for line, row in rows.items():
        if not row["input"]:
            raise PetganError(f"{path}: line {line} has no input. Name a scan there, or remove the line.")
        texts = (name for name in columns if name not in fractional)
        values: dict[str, Any] = {name: row[name] for name in texts if _is_given(name, row[name])}
        values |= {name: numbers[line, name] for name in fractional if not math.isnan(numbers[line, name])}
        for name in values.keys() & declared.keys():
            if declared[name].kind is Path or (name == "weights" and os.path.exists(_beside(path, row[name]))):  # noqa: PTH110
                values[name] = _beside(path, row[name])
        try:
            yield _beside(path, row["input"]), options.updated(values), columns
        except PetganError as error:
            raise PetganError(f"{path}, line {line}: {error}") from error


def _table(path: Path, headings: dict[str, str]) -> Table:
    """A bare list of files needs no header."""
    lines = {n: line.strip() for n, line in enumerate(read_text(path, MAX_BYTES).split("\n"), 1) if line.strip()}
    if lines and os.path.isfile(_beside(path, next(iter(lines.values())))):  # noqa: PTH113 - any text may stand there
        return Table(path, ",", ["input"], {n: {"input": line} for n, line in lines.items()})
    return read_cells(path, headings, MAX_BYTES)


def _is_given(column: str, cell: str) -> bool:
    """R and Excel fill an empty cell with a mark. A subject's initials may look the same."""
    return bool(cell) and (column == "subject" or cell.upper() not in ("NA", "N/A", "#N/A", "<NA>", "NAN", "-"))


def _is_comment(path: Path, row: Mapping[str, str]) -> bool:
    """A subject or a file may start with '#' too."""
    first = next(iter(row.values()))
    marked = first.startswith("# ") or (first.startswith("#") and first == row["input"])
    return marked and not (row["input"] and os.path.exists(_beside(path, row["input"])))  # noqa: PTH110


def _beside(manifest: Path, cell: str) -> Path:
    return manifest.parent / os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111 - which never raises

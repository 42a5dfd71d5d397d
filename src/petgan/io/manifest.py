"""A cohort's manifest: a CSV table with one scan to a row, and the options that differ between scans."""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Collection
from pathlib import Path

from petgan.core.errors import PetganError

MAX_BYTES = 10_000_000
SUFFIXES = (".csv", ".tsv", ".txt")
_SYNONYMS = {
    "input": r"(input|file|path|scan|sinogram)s?(file|path|name)?",
    "subject": r"(subject|participant|patient)s?(id)?|id",
    "note": r"(note|comment|remark).*",
}


def read_manifest(path: Path, columns: Collection[str]) -> list[tuple[int, dict[str, str]]]:
    """The line number and filled cells of each row. `columns` are the headings allowed beside `input`."""
    if path.stat().st_size > MAX_BYTES:
        raise PetganError(f"{path}: a manifest may hold at most {MAX_BYTES // 10**6} MB. Split the cohort.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        header, lines = _table(path, text, columns)
    except (UnicodeDecodeError, csv.Error) as error:
        raise PetganError(f"{path}: this is not a UTF-8 CSV file. In the spreadsheet, save it as CSV UTF-8.") from error
    rows = []
    for line, cells in lines:
        if any(cell and not name for cell, name in zip(cells, header + [""] * len(cells), strict=False)):
            raise PetganError(f"{path}: line {line} has a cell under no heading. Quote cells that hold a separator.")
        row = {name: cell for name, cell in zip(header, cells, strict=False) if cell and name != "note"}
        if "input" not in row:
            raise PetganError(f"{path}: line {line} has no input. Name a scan there, or remove the line.")
        rows.append((line, row))
    if not rows:
        raise PetganError(f"{path}: there are no scans under the header. Add a row for each.")
    return rows


def _table(path: Path, text: str, columns: Collection[str]) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The first row with an input column, and the rows under it. Titles may stand above; a bare list will do."""
    found = []
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        stripped = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        lines = [(n, cells) for n, cells in stripped if any(cells) and not cells[0].startswith("#")]
        for at, (_, cells) in enumerate(lines[:50]):
            header = [_heading(cell, columns) for cell in cells]
            if "input" in header:
                found.append((header, lines[at + 1 :]))
    names = [(n, [line.strip()]) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
    if not found and names and os.path.isfile(path.parent / names[0][1][0]):  # noqa: PTH113 - any text may stand there
        return ["input"], names
    if not found:
        raise PetganError(f"{path}: no header row has an 'input' column. Start the table with: input,subject")
    header, lines = max(found, key=lambda table: sum(map(bool, table[0])))
    for name in filter(None, header):
        if name not in ("input", "note", *columns):
            known = ", ".join(("input", *columns))
            raise PetganError(
                f"{path}: the column '{name}' is not an option. Call it 'note {name}' to skip it, or one of: {known}."
            )
        if header.count(name) > 1 and name != "note":
            raise PetganError(f"{path}: two columns stand for '{name}'. Remove one.")
    return header, lines


def _heading(cell: str, columns: Collection[str]) -> str:
    bare = re.sub(r"[\s_-]", "", cell).casefold()
    patterns = {name: name.replace("_", "") for name in columns} | _SYNONYMS
    return next((name for name, pattern in patterns.items() if re.fullmatch(pattern, bare)), cell)

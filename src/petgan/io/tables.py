"""Tables of measurements as CSV: petgan's long form, and the forms that people keep in spreadsheets."""

from __future__ import annotations

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from petgan.core.errors import PetganError

MAX_TABLE_BYTES = 100_000_000
WHOLE = "all"  # the region of a measurement that has none


class Row(NamedTuple):
    """One measurement. NaN means that it could not be made, and is an empty cell on disk."""

    subject: str
    method: str
    region: str
    metric: str
    value: float


# Spreadsheets run a cell that starts like this as a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")
_HEADINGS = {
    "subject": r"(subject|participant|patient)s?([ _-]?id)?|id",
    "method": r"(method|algorithm|reconstruction)s?",
    "region": r"(region|roi|voi)s?",
    "metric": r"(metric|measure)s?",
    "value": r"values?",
}
_MISSING = {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none"}
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1b\u200b\ufeff]")
_SUMMARY = re.compile(r"(grand |sub)?totals?|sum|mean|average|median|sd|std|stdev|sem|min|max", re.IGNORECASE)
_NUMBER = {
    decimal: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}([{grouping}' \u2019]\d{{3}})+)([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?"
    )
    for decimal, grouping in ((".", ","), (",", "."))
}


def write_table(path: Path, rows: Iterable[Row]) -> None:
    """Write the long form. `path` is written in place, so give a staging path from `io.atomic`."""
    write_csv(path, Row._fields, rows)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write any table as UTF-8, so that text stays text in a spreadsheet. None and NaN become empty cells."""
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([_cell(item) for item in row] for row in (header, *rows))


def _cell(item: object) -> str:
    if isinstance(item, str):
        return "'" + item if _FORMULA.match(item) else item
    return "" if item is None or item != item else str(item)


class _Cell(NamedTuple):
    line: int
    column: str
    key: tuple[str, str, str, str]
    text: str


def read_table(path: Path, decimal: str | None = None) -> list[Row]:
    """Read a table with a `subject` column, and either a `method` column or one column for each method.

    Beside `method`, numbers stand under `value` or in one column for each metric. `region` and `metric` are optional.
    `decimal` is "." or ","; by default the numbers themselves settle it.
    """
    layouts = f"{','.join(Row._fields)}, or 'subject' and one column for each method"
    separator, header, lines = _find_header(path, "subject", layouts)
    cells = list(_melt(path, header, lines))
    if "value" not in header:
        cells = _without_remarks(cells)
    if not cells:
        raise PetganError(f"{path}: there are no measurements under the header. Add a row for each subject.")
    decimal = decimal or _decimal_mark(path, cells, separator)
    return [Row(*cell.key, _value(path, cell, decimal)) for cell in cells]


def read_label_names(path: Path) -> dict[int, str]:
    """Read the columns `label` and `name`."""
    _, header, lines = _find_header(path, "label", "label,name")
    names: dict[int, str] = {}
    for line, cells in lines:
        row = dict(zip(map(str.casefold, header), cells, strict=False))
        label, name = _parse(row.get("label", ""), "."), row.get("name", "")
        if label is None or not (label.is_integer() and name) or names.setdefault(int(label), name) != name:
            raise PetganError(f"{path}: line {line} needs a new whole number under 'label', and text under 'name'.")
    if not names:
        raise PetganError(f"{path}: there are no names under the header. Add a row for each label.")
    return names


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise PetganError(f"{path}: a table may hold at most {MAX_TABLE_BYTES // 10**6} MB. Split it by metric.")
        return unicodedata.normalize("NFC", _INVISIBLE.sub("", path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise PetganError(f"{path}: {error.strerror}. Give the path of a CSV file.") from error
    except UnicodeDecodeError as error:
        raise PetganError(f"{path}: this is not UTF-8 text. In the spreadsheet, save it as CSV UTF-8.") from error


def _lines(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and tidied cells of the rows that hold anything."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [" ".join(cell.split()) for cell in row]
            if any(cells):
                yield reader.line_num, [c[1:] if c[:1] == "'" and _FORMULA.match(c) else c for c in cells]
    except csv.Error as error:
        raise PetganError(f"{path}: this is not readable CSV ({error}). Save it again as CSV UTF-8.") from error


def _heading(cell: str) -> str:
    return next((name for name, pattern in _HEADINGS.items() if re.fullmatch(pattern, cell, re.IGNORECASE)), cell)


def _find_header(path: Path, key: str, layouts: str) -> tuple[str, list[str], Iterator[tuple[int, list[str]]]]:
    """The separator, the first row that has the column `key`, and the rows under it. Titles may stand above."""
    text = _read_text(path)
    for separator in ",;\t|":
        lines = _lines(path, text, separator)
        for _, (_, cells) in zip(range(50), lines, strict=False):
            header = [_heading(cell) for cell in cells]
            if key in map(str.casefold, header) and sum(map(bool, header)) > 1:
                return separator, header, lines
    raise PetganError(f"{path}: no header row has a '{key}' column. Use the columns {layouts}.")


def _number_columns(path: Path, header: list[str]) -> dict[str, dict[str, str]]:
    """For each column that holds numbers, what its heading says about them."""
    named = [name.casefold() for name in header if name]
    if repeated := [name for name in named if named.count(name) > 1]:
        raise PetganError(f"{path}: two columns stand for '{repeated[0]}'. Rename or remove one.")
    if "value" in header and "method" in header:
        return {"value": {}}
    if "value" in header or {"method", "metric"} <= set(header):
        absent = "method" if "value" in header else "value"
        raise PetganError(f"{path}: there is no '{absent}' column. Add one, or give each method its own column.")
    role = "metric" if "method" in header else "method"
    return {name: {role: name} for name in header if name and name not in _HEADINGS}


def _melt(path: Path, header: list[str], lines: Iterator[tuple[int, list[str]]]) -> Iterator[_Cell]:
    columns = _number_columns(path, header)
    for line, cells in lines:
        if [_heading(cell) for cell in cells[:1]] == header[:1] and [_heading(cell) for cell in cells] == header:
            continue  # tables pasted under each other
        if sum(map(bool, cells)) == 1 and cells[0].startswith(("#", "```")):
            continue
        if any(cells[len(header) :]):
            raise PetganError(f"{path}: line {line} has more cells than the header. Quote cells that hold a separator.")
        named = (
            {"region": WHOLE, "metric": "value"} | dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
        )
        if _SUMMARY.fullmatch(named["subject"]):
            raise PetganError(
                f"{path}: line {line} is a summary ('{named['subject']}'), not a subject. Remove or rename it."
            )
        for column, meaning in columns.items():
            subject, method, region, metric = key = [(named | meaning)[field] for field in Row._fields[:4]]
            if not all(key):
                field = Row._fields[key.index("")]
                raise PetganError(f"{path}: line {line} has no {field}. Fill it in on every row, or remove the line.")
            yield _Cell(line, column, (subject, method, region, metric), named[column].replace("\u2212", "-"))


def _without_remarks(cells: list[_Cell]) -> list[_Cell]:
    """Leave out the columns that hold words and nothing like a number, such as sex or remarks."""
    filled = [cell for cell in cells if cell.text.casefold() not in _MISSING]
    numeric = {cell.column for cell in filled if not cell.text[0].isalpha() or cell.text.casefold() == "inf"}
    remarks = {cell.column for cell in filled} - numeric
    return [cell for cell in cells if cell.column not in remarks]


def _parse(text: str, decimal: str) -> float | None:
    if text.casefold() in _MISSING:
        return math.nan
    if text.casefold().lstrip("+-") == "inf":
        return float(text)
    if not _NUMBER[decimal].fullmatch(text):
        return None
    return float(re.sub(rf"[^\deE+\-{decimal}]", "", text).replace(",", "."))


def _decimal_mark(path: Path, cells: list[_Cell], separator: str) -> str:
    """The mark under which the numbers make sense. `1,234` alone does not say whether it is about 1 or 1000."""
    marked = [cell for cell in cells if "." in cell.text or "," in cell.text]
    for cell in marked:
        marks = [mark for mark in ".," if _parse(cell.text, mark) is not None]
        if len(marks) == 1:
            return marks[0]
    usual, other = ",." if separator == ";" else ".,"
    for cell in marked:
        if other in cell.text and _parse(cell.text, other) is not None:
            raise PetganError(
                f"{path}: in '{cell.text}' on line {cell.line}, '{other}' could mark decimals or thousands. "
                "Give --decimal point or --decimal comma."
            )
    return usual


def _value(path: Path, cell: _Cell, decimal: str) -> float:
    value = _parse(cell.text, decimal)
    if value is None:
        _, method, _, metric = cell.key
        raise PetganError(
            f"{path}: '{cell.text}' on line {cell.line} ({method}, {metric}) is not a number such as 12{decimal}5. "
            "Remove units and notes, use one decimal mark throughout, and leave missing values empty."
        )
    return value

"""Tables as spreadsheets and statistics programs save them, and petgan's own long form."""

from __future__ import annotations

import csv
import io
import locale
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, product, takewhile, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from petgan.core.errors import PetganError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

MAX_TABLE_BYTES = 100_000_000
WHOLE = "all"  # the region of a measurement that has none
SUBJECT_HEADING = r"(subject|participant|patient)s?(id)?|id"

_MAX_TITLE_ROWS = 50
_LEAST_SUMMARISED = 3  # subjects
_DERIVED = re.compile(r"diff(erence)?|delta", re.I)  # a column that is no method
_MEASUREMENTS = {
    "subject": SUBJECT_HEADING,
    "method": r"(method|algorithm|reconstruction)s?",
    "region": r"(region|roi|voi)s?",
    "metric": r"(metric|measure)s?",
    "value": r"values?",
}
_NAME_HEADING = r"(label|roi|region|struct)?name"
# Spreadsheets run a cell that starts like this as a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\u200b\ufeff]")
_UNICODE = ("utf_8", "utf_16")
_CODE_PAGES = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "gbk", "cp949", "cp950")
# Another alphabet read as a Latin one: a run of accents and signs, or a sign inside a word.
_GARBLED = re.compile(r"[\xa1-\u02ff\u2018-\u203a]{4}|[A-Za-z][£¥¯³¹¾¿][a-zà-ÿ]")
_MISSING = re.compile(r"|[-,\u2013\u2014]|\.[a-z_]?|<?n/?a>?|nan|null|none|#(n/a|nv|[\w/]+[!?])", re.I)
_ROW_NUMBERS = re.compile(
    r"x(\.\d+)?|v1|\.{3}\d+|unnamed: [\d.]+|index|level_0|obs|#|n[or]\.?|_n_?|row(names?|id)?|\$?casenum|filter_\$",
    re.I,
)
_SUMMARY = re.compile(
    r"(sub)?totals?|sum(me|mary)?|means?|average|avg|median|overall|st(d?ev|dd?ev)|deviation|variance|m(in|ax)imum"
    r"|mittelwert|gesamt|moyenne|promedio|gemiddelde"
)
_SUMMARY_OR_NAME = re.compile(r"sd|std|sem?|min|max|count|cv|iqr|ci|range|error|dev|all|media|pvalue|test|q[13]")
_SUMMARY_FILLER = re.compile(r"grand|group|cohort|of|and|standard|subjects|patients|values?|[nsdpt]")
_NUMBER = {
    decimal: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}([{grouping}'\s\u2019]\d{{3}})+)([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?"
    )
    for decimal, grouping in ((".", ","), (",", "."))
}
_GROUPING = {decimal: re.compile(rf"[^\deE+\-{decimal}]") for decimal in ".,"}
# A line of a colour table: ITK-SNAP's, or else FreeSurfer's and 3D Slicer's.
_COLOUR_LINE = re.compile(r'\s*(\d+)\s+(?:(?:[\d.]+\s+){6}"(.+)"|([^\s"]*[^\s\d"][^\s"]*)(?:\s+\d+)*)\s*')

_Lines = list[tuple[int, list[str]]]


class Row(NamedTuple):
    """One measurement. NaN means that it could not be made, and is an empty cell on disk."""

    subject: str
    method: str
    region: str
    metric: str
    value: float


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    header: Sequence[str]
    rows: Mapping[int, Mapping[str, str]]  # by line number, then heading

    def numbers(
        self, columns: Collection[str], decimal: str | None = None, hint: str = ""
    ) -> dict[tuple[int, str], float]:
        """By line and column; NaN where a value is missing. By default the numbers settle the `decimal` mark."""
        texts = {(n, name): row[name].replace("\u2212", "-") for n, row in self.rows.items() for name in columns}
        decimal, numbers = decimal or self._decimal_mark(texts, hint), {}
        for (line, column), text in texts.items():
            if (number := _parse(text, decimal)) is None:
                raise PetganError(
                    f"{self.path}: '{text}' on line {line} ({column}) is not a number such as 12{decimal}5. "
                    "Remove units and notes, use one decimal mark throughout, and leave missing values empty."
                )
            numbers[line, column] = number
        return numbers

    def _decimal_mark(self, texts: Mapping[tuple[int, str], str], hint: str) -> str:
        """`1,234` alone does not say whether it is about 1 or 1000."""
        marked = [(line, text) for (line, _), text in texts.items() if "." in text or "," in text]
        for _, text in marked:
            if len(marks := [mark for mark in ".," if _parse(text, mark) is not None]) == 1:
                return marks[0]
        usual, other = ",." if self.separator == ";" else ".,"
        for line, text in marked:
            if other in text and _NUMBER[other].fullmatch(text):
                raise PetganError(
                    f"{self.path}: in '{text}' on line {line}, '{other}' could mark decimals or thousands. "
                    f"Write it as 1234 or 1{usual}2340{hint}."
                )
        return usual


def write_table(path: Path, rows: Iterable[Row]) -> None:
    """Write the long form. `path` is written in place, so give a staging path from `io.atomic`."""
    write_csv(path, Row._fields, rows)


def write_csv(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], separator: str = ",", missing: str = ""
) -> None:
    """Write any table as UTF-8, so that text stays text in a spreadsheet. None and NaN become `missing`."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\r\n" if separator == "," else "\n")
        writer.writerows([_cell(item, missing) for item in row] for row in (header, *rows))


def _cell(item: object, missing: str) -> str:
    if isinstance(item, str):
        return "'" + item if _FORMULA.match(item) else item
    return missing if item is None or item != item else str(item)


def read_text(path: Path, max_bytes: int = MAX_TABLE_BYTES) -> str:
    """A user's text file in UTF-8, UTF-16 or a Windows code page, with plain line ends."""
    from charset_normalizer import from_bytes

    try:
        if path.stat().st_size > max_bytes:
            raise PetganError(
                f"{path}: is too large: the limit is {max_bytes / 1e6:g} MB. Check the name, or split it."
            )
        data = path.read_bytes()
    except OSError as error:
        raise PetganError(f"{path}: {error.strerror}. Check the name.") from error
    decoded = min(from_bytes(data, cp_isolation=[*_UNICODE, *_CODE_PAGES], threshold=10), key=_doubt, default=None)
    if decoded is None or data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise PetganError(f"{path}: this is a workbook or other data, not text. Save it as UTF-8 text (CSV UTF-8).")
    return re.sub(r"\r+\n|\r", "\n", _INVISIBLE.sub("", str(decoded)))


def _doubt(reading: CharsetMatch) -> tuple[bool | float, ...]:
    """A few names seldom tell code pages apart, so this computer's own comes first, and then the Western one."""
    names = set(reading.could_be_from_charset)
    own = locale.getencoding().replace("cp936", "gbk") in names
    garbled = bool(_GARBLED.search(str(reading)))
    return names.isdisjoint(_UNICODE), garbled, not own, "cp1252" not in names, reading.chaos - reading.coherence


def read_cells(path: Path, headings: Mapping[str, str], max_bytes: int = MAX_TABLE_BYTES) -> Table:
    """Any table, without its titles, comments, empty rows and row numbers.

    `headings` gives each known column a pattern for its spellings, in lower case and with letters and digits only.
    The first of them must be there. Other columns keep their own headings.
    """
    text = read_text(path, max_bytes)
    separator, start, header = _find_header(path, text, headings)
    lines = []
    for line, cells in _lines(path, text + "\n" + separator * len(header), separator, max(len(header) - 1, 1)):
        repeated = not cells[0][-1:].isdigit() and all(
            _heading(c, headings) == h for c, h in zip_longest(cells, header, fillvalue="")
        )
        if line > start and not repeated and not _is_comment(cells, len(header)):
            lines.append((line, cells))
    if _has_row_names(lines, len(header), quoted=text.split("\n", start)[start - 1].startswith('"')):
        header = ["", *header]
    first = next(n for n, name in enumerate(header) if name)  # R and pandas give their row names no heading
    rows = {}
    for line, cells in lines:
        row = dict(zip_longest(header[first:], cells[first:], fillvalue=""))
        if "" in row and any(c and not h for h, c in zip_longest(header[first:], cells[first:])):
            raise PetganError(f"{path}: line {line} has a cell under no heading. Quote cells that hold a separator.")
        if any(cells[first:]):
            rows[line] = row
    header = [name for name in header if name]
    counters = [name for name in header if name not in headings and _counts_rows(name, name == header[0], rows)]
    header = [name for name in header if name not in counters]
    for row, name in product(rows.values(), ("", *counters)):
        row.pop(name, None)
    folded = [name.casefold() for name in header]
    if len(set(folded)) < len(folded):
        raise PetganError(f"{path}: two columns stand for '{max(folded, key=folded.count)}'. Rename or remove one.")
    return Table(path, separator, header, rows)


def _lines(path: Path, text: str, separator: str, per_row: float = math.inf) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and cells of the rows that hold anything. A cell must not swallow a row of `per_row` separators."""
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            if any(part.count(separator) >= per_row for cell in row if "\n" in cell for part in cell.split("\n")[1:]):
                raise csv.Error
            if any(cells := [cell.strip() for cell in row]):
                yield line, [c[1:] if c[:1] == "'" and _FORMULA.match(c) else c for c in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        if per_row < math.inf:
            raise PetganError(
                f"{path}: line {line} opens a quote that it does not close. Close or remove it."
            ) from error


def _heading(cell: str, headings: Mapping[str, str]) -> str:
    bare = re.sub(r"[\s_.#:-]", "", cell).casefold()
    return next((name for name, pattern in headings.items() if re.fullmatch(pattern, bare)), " ".join(cell.split()))


def _find_header(path: Path, text: str, headings: Mapping[str, str]) -> tuple[str, int, list[str]]:
    """The separator, line and headings of the row that looks most like the header."""
    key, found = next(iter(headings)), []
    for separator in ",;\t| ":
        for line, cells in islice(_lines(path, text[:1_000_000], separator), _MAX_TITLE_ROWS):
            if key in (header := [_heading(cell, headings) for cell in cells]):
                rank = separator != " " and sum(map(bool, header)) > 1, len(headings.keys() & header)
                found.append((rank, (separator, line, header)))
    if not found:
        raise PetganError(f"{path}: no header row has a column '{key}'. Use headings from: {', '.join(headings)}.")
    return max(found, key=lambda candidate: candidate[0])[1]


def _is_comment(cells: list[str], width: int) -> bool:
    """A row that fills the table's columns is data, even if it starts like `#12`."""
    if width > 1 and not any(cells[1:]):
        return cells[0].startswith(("#", "```"))
    return cells[0].startswith("# ") and (len(cells) != width or width == 1)


def _counts_rows(name: str, first: bool, rows: Mapping[int, Mapping[str, str]]) -> bool:
    cells = [row[name] for row in rows.values() if row[name]]
    counting = any(cells == [str(start + n) for n in range(len(cells))] for start in (0, 1))
    return all(map(str.isdecimal, cells)) and bool(_ROW_NUMBERS.fullmatch(name) or (first and counting))


def _has_row_names(lines: _Lines, width: int, quoted: bool) -> bool:
    """R's write.table starts every row with its name, and leaves that column out of the header."""
    rows = [cells for _, cells in lines]
    if any(len(cells) != width + 1 for cells in rows) or not any(cells[-1] for cells in rows):
        return False
    numbered = all(cells[0].isdecimal() and _parse(cells[1], ".") is _parse(cells[1], ",") is None for cells in rows)
    return (quoted or numbered) and len({cells[0] for cells in rows}) == len(rows)


def _parse(text: str, decimal: str) -> float | None:
    if _NUMBER[decimal].fullmatch(text):
        return float(_GROUPING[decimal].sub("", text).replace(",", "."))
    if re.fullmatch(r"[+-]?inf", text, re.I):
        return float(text)
    return math.nan if _MISSING.fullmatch(text) else None


@lru_cache(4096)
def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()))


def read_table(path: Path, decimal: str | None = None) -> list[Row]:
    """Read a table with a `subject` column, and either a `method` column or one column for each method.

    Beside `method`, numbers stand under `value` or in one column for each metric. `region` and `metric` are optional.
    `decimal` is "." or ","; by default the numbers themselves settle it.
    """
    table = _without_summaries(read_cells(path, _MEASUREMENTS))
    columns, rows = _number_columns(table), []
    for (line, column), value in table.numbers(columns, decimal, ", or give `decimal`").items():
        named = {"region": WHOLE, "metric": "value", **table.rows[line], **columns[column]}
        subject, method, region, metric = key = [_tidy(named[field]) for field in Row._fields[:4]]
        if not all(key):
            field = Row._fields[key.index("")]
            raise PetganError(f"{path}: line {line} has no {field}. Fill it in on every row, or remove the line.")
        rows.append(Row(subject, method, region, metric, value))
    if not rows:
        raise PetganError(f"{path}: there are no measurements under the header. Add a row for each subject.")
    _refuse_statistics(path, rows)
    return rows


def _refuse_statistics(path: Path, rows: list[Row]) -> None:
    """A summary in any language: a word after numbered subjects, whose values are one statistic of theirs."""
    subjects = list(dict.fromkeys(row.subject for row in rows))
    numbered = set(takewhile(re.compile(r"\d").search, subjects))
    if not _LEAST_SUMMARISED <= len(numbered) < len(subjects):
        return
    import statistics

    name, columns = subjects[len(numbered)], defaultdict[tuple[object, ...], list[float]](list)
    for row in rows:
        columns[row[1:4]] += [row.value] * (row.subject in numbered and math.isfinite(row.value))
    own = [(row.value, columns[row[1:4]]) for row in rows if row.subject == name and columns[row[1:4]][1:]]
    for statistic in (statistics.mean, statistics.median, statistics.stdev, sum, len) if own else ():
        found = ((value, statistic(above)) for value, above in own)
        if all(math.isclose(value, exact, rel_tol=0.005) or value == round(exact, 1) for value, exact in found):
            raise PetganError(f"{path}: '{name}' seems to be a summary of the rows above it. Remove it, or number it.")


def _without_summaries(table: Table) -> Table:
    """Leave out rows such as `Mean ± SD`. Alone, `SD` or `Max` could as well be a person."""
    rows: dict[int, Mapping[str, str]] = {}
    in_summary, numbered = False, True  # whether every subject so far has a digit
    for line, row in table.rows.items():
        name = row["subject"]
        sure, possible, digits = _summary_signs(name)
        if possible and (sure or in_summary):
            in_summary = True
        elif not digits and (sure or possible or (numbered and in_summary)):
            raise PetganError(
                f"{table.path}: line {line} ('{name}') could be a summary or a subject. Remove or rename it."
            )
        else:
            rows[line], in_summary, numbered = row, False, numbered and digits
    return replace(table, rows=rows)


@lru_cache(1024)
def _summary_signs(name: str) -> tuple[bool, bool, bool]:
    """Whether a word surely names a summary, whether all could, and whether there is a number as in `s01`."""
    bare = re.sub(r"n ?= ?\d+|\d+ ?%", "", name.casefold())
    words = [word for word in re.findall(r"[^\W_]+", bare) if not _SUMMARY_FILLER.fullmatch(word)]
    others = [word for word in words if not _SUMMARY.fullmatch(word)]
    statistic = bool(words or re.fullmatch(r"\d+ ?%|p.?values?", name, re.I))
    return others != words, statistic and all(map(_SUMMARY_OR_NAME.fullmatch, others)), bool(re.search(r"\d", bare))


def _number_columns(table: Table) -> dict[str, dict[str, str]]:
    """For each column that holds numbers, what its heading says about them. Columns of words are remarks."""
    header = table.header
    if "value" in header and "method" in header:
        return {"value": {}}
    if "value" in header or {"method", "metric"} <= set(header):
        absent = "method" if "value" in header else "value"
        raise PetganError(f"{table.path}: there is no '{absent}' column. Add one, or give each method its own column.")

    def is_remark(name: str) -> bool:
        filled = [row[name] for row in table.rows.values() if not _MISSING.fullmatch(row[name])]
        return bool(filled) and all(text[0].isalpha() and text.casefold() != "inf" for text in filled)

    role = "metric" if "method" in header else "method"
    named = (
        name for name in header if name not in _MEASUREMENTS and not (role == "method" and _DERIVED.fullmatch(name))
    )
    return {name: {role: name} for name in named if not is_remark(name)}


def read_label_names(path: Path) -> dict[int, str]:
    """Read the columns `label` (BIDS: `index`) and `name`, or a colour table of FreeSurfer, 3D Slicer or ITK-SNAP."""
    lines = read_text(path).split("\n")
    colours = {
        n: _COLOUR_LINE.fullmatch(bare) for n, line in enumerate(lines, 1) if (bare := line.split("#")[0].strip())
    }
    if all(colours.values()):
        rows = {n: (found[1], found[2] or found[3]) for n, found in colours.items() if found}
    elif "index" in re.split(r"\W", lines[0].lower()):  # beside which `label` may be the number or the name
        table = read_cells(path, {"index": "index", "label": "label", "name": _NAME_HEADING})
        key = "label" if all(row.get("label", "").isdecimal() for row in table.rows.values()) else "index"
        rows = {n: (row[key], row.get("name", row.get("label", ""))) for n, row in table.rows.items()}
    else:
        table = read_cells(path, {"label": r"(label|roi)?(index|id|value|number|no)|label", "name": _NAME_HEADING})
        rows = {n: (row["label"], row.get("name", "")) for n, row in table.rows.items()}
    names: dict[int, str] = {}
    for line, (text, name) in rows.items():
        label, name = _parse(text, "."), _tidy(name)
        if label is None or not (label.is_integer() and name) or names.setdefault(int(label), name) != name:
            raise PetganError(f"{path}: line {line} needs a new whole number under 'label', and text under 'name'.")
    if not names:
        raise PetganError(f"{path}: there are no names under the header. Add a row for each label.")
    return names

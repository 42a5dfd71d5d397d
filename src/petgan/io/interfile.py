"""Interfile header syntax, as Siemens and STIR write it."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.image import PATIENT_POSITIONS

MAX_HEADER_BYTES = 1 << 20
_REQUIRED: Any = object()
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_UNSEEN = re.compile(r"\x1b\[[\d;]*[mK]|[\u200b\ufeff]")  # what copying from a terminal or a web page brings along
_QUOTED = re.compile(r""" "[^"]*" | '[^']*' """, re.VERBOSE)
_STIR_HEADERS = {".s": ".hs", ".v": ".hv"}
_HEADER_SUFFIXES = {".hdr", ".mhdr", ".hs", ".hv", ".h33"}
_STIR_ENDS = {"headin": "HF", "feetin": "FF"}
STIR_ROTATIONS = {"supine": "S", "prone": "P", "left": "DL", "right": "DR"}
_KINDS = {"float": "f", "shortfloat": "f", "longfloat": "f", "signedinteger": "i", "signedint": "i"}
_KINDS |= {"unsignedinteger": "u", "unsignedint": "u"}


def plain(text: str) -> str:
    """A key or keyword without what varies between writers: case, blanks, `_`, `!` and `%`."""
    return re.sub(r"[\s_!%]", "", text).lower()


@dataclass(frozen=True)
class Payload:
    """The stretch of a file that holds a header's data."""

    path: Path
    offset: int
    size: int

    @classmethod
    def whole(cls, path: Path) -> Payload:
        return cls(path, 0, path.stat().st_size)

    def map(self, dtype: np.dtype, offset: int, count: int) -> np.ndarray:
        """`count` numbers from byte `offset` on. Their pages leave memory with the array."""
        try:
            return np.asarray(np.memmap(self.path, dtype, "r", self.offset + offset, (count,)))
        except (OSError, ValueError) as error:
            raise PetganError(f"{self.path}: cannot be read ({error}). Check the file and its permissions.") from None


@dataclass(frozen=True)
class Header:
    """The values of each key, in the file's order. An empty value counts as absent."""

    path: Path
    entries: dict[str, list[str]]
    embedded: Payload | None = None  # where the data lie, if not in the file that the header names

    def __contains__(self, key: str) -> bool:
        return plain(key) in self.entries

    def error(self, message: str) -> PetganError:
        return PetganError(f"{self.path}: {message}")

    def text(self, key: str, default: Any = _REQUIRED) -> str:
        values = self.entries.get(plain(key))
        if not values:
            if default is _REQUIRED:
                raise self.error(f"the header has no '{key}'. Add that key, or export the file again.")
            return default
        if len({plain(value) for value in values}) > 1:
            raise self.error(f"'{key}' is given as both '{values[0]}' and '{values[-1]}'. Keep the right one.")
        return values[0]

    def word(self, key: str, default: str = "") -> str:
        """A keyword value, in its plain form."""
        return plain(self.text(key, default))

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        return self._parse(key, self.text(key)) if key in self or default is _REQUIRED else default

    def integer(self, key: str, default: Any = _REQUIRED) -> int:
        if key not in self and default is not _REQUIRED:
            return default
        values = self.integers(key)
        if len(values) != 1:
            raise self.error(f"'{key}' is '{self.text(key)}', where one whole number belongs. Correct the header.")
        return values[0]

    def items(self, key: str) -> list[str]:
        """The items of a `{a,b}` list; none if the key is absent."""
        inner = self.text(key, "").strip("{} \t")
        return [item.strip() for item in inner.split(",")] if inner else []

    def numbers(self, key: str) -> list[float]:
        self.text(key)
        return [self._parse(key, item) for item in self.items(key)]

    def integers(self, key: str) -> list[int]:
        values = self.numbers(key)
        if not all(value.is_integer() for value in values):
            raise self.error(f"'{key}' is '{self.text(key)}', where whole numbers belong. Correct the header.")
        return [int(value) for value in values]

    def first(self, *keys: str) -> str:
        """Of several spellings of a key, the first that is present, or else the first."""
        return next((key for key in keys if key in self), keys[0])

    def _parse(self, key: str, text: str) -> float:
        if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
            raise self.error(f"'{key}' holds '{text}', which is not a number. Write it plainly, such as 2.005.")
        return float(text)

    @property
    def is_siemens(self) -> bool:
        keys = ("SMS-MI header name space", "SMS-MI version number", "CPS data type", "number of z elements")
        return any(key in self for key in (*keys, "segment table", "axial compression"))

    @property
    def dtype(self) -> np.dtype:
        """The stored number type. STIR's default is big-endian; Siemens writes little-endian only."""
        order = self.word("image data byte order", "littleendian" if self.is_siemens else "bigendian")
        kind = _KINDS.get(self.word("number format", "unsigned integer"))
        size = self.integer("number of bytes per pixel")
        if order not in ("littleendian", "bigendian"):
            raise self.error(f"'{order}' is no byte order. Write LITTLEENDIAN or BIGENDIAN.")
        if kind is None or size not in ((4, 8) if kind == "f" else (1, 2, 4, 8)):
            stated = f"'{self.text('number format', 'unsigned integer')}' of {size} bytes"
            raise self.error(f"the number format {stated} cannot be read. Export floats or integers.")
        return np.dtype(f"{'<' if order == 'littleendian' else '>'}{kind}{size}")

    @property
    def patient_position(self) -> str | None:
        """The DICOM Patient Position term, or None if the header does not say."""
        unstated = ("", "unknown", "other")
        end, rotation = self.word("patient orientation"), self.word("patient rotation")
        if end.upper() in PATIENT_POSITIONS:
            return end.upper()
        if end in unstated and rotation in unstated:
            return None
        try:
            lying = "S" if rotation in unstated else STIR_ROTATIONS[rotation]
            return ("HF" if end in unstated else _STIR_ENDS[end]) + lying
        except KeyError as unknown:
            choices = ", ".join(PATIENT_POSITIONS)
            raise self.error(f"{unknown} is no patient position. Set 'patient orientation' to {choices}.") from None

    def voxel_key(self, axis: int) -> str:
        return self.first(f"scaling factor (mm/pixel) [{axis}]", f"scale factor (mm/pixel) [{axis}]")

    def member_names(self) -> list[str]:
        """The subheaders that a main header lists."""
        listed = sum(key.startswith("dataset[") for key in self.entries)
        if listed != self.integer("total number of data sets", listed) or not listed:
            raise self.error(f"it lists {listed} data sets, which is not the stated total. Export the set again.")
        members = [self.items(f"data set [{index + 1}]") for index in range(listed)]
        if any(len(items) < 2 for items in members):
            raise self.error("a 'data set' line is missing or names no subheader. Write {code,subheader,data file}.")
        return [PureWindowsPath(items[1]).name for items in members]

    def payload(self) -> Payload:
        return self.embedded or Payload.whole(self.data_path())

    def data_path(self) -> Path:
        """The data file. Stored names are often absolute Windows paths or out of date, so look beside the header."""
        stated = PureWindowsPath(self.text("name of data file", ""))
        suffix = self.path.suffix.lower()
        own = [self.path.stem + data for data, header in _STIR_HEADERS.items() if header == suffix]
        own = own or [self.path.stem + ending for ending in ("", ".s", ".l", ".a")]
        relative = [] if stated.root or stated.drive else [self.path.parent.joinpath(*stated.parts)]
        for candidate in [*relative, *(self.path.parent / name for name in (stated.name, *own))]:
            if (found := existing(candidate)) and found != self.path:
                return found
        if (absolute := Path(self.text("name of data file", ""))).is_absolute() and existing(absolute):
            return absolute
        raise self.error(f"its data file '{stated.name or own[0]}' is missing. Put it beside the header.")


def existing(path: Path) -> Path | None:
    """The file of that name, in any letter case: names come from Windows."""
    try:
        if path.is_file():
            return path
        return next((p for p in path.parent.iterdir() if p.name.lower() == path.name.lower() and p.is_file()), None)
    except (OSError, ValueError):
        return None


def parse_header(text: str, path: Path) -> Header:
    entries: dict[str, list[str]] = {}
    text = _UNSEEN.sub("", text)
    # A final backslash continues a line, unless the next line is a key: then it ends a Windows path.
    joined = re.sub(r"\\[ \t]*\n(?![^\n]*:=)", "", re.sub(r"[\r\n\0]+", "\n", text))
    for line in joined.split("\n"):
        key, separator, value = line.partition(":=" if ":=" in line else "=")  # people who edit a header drop the colon
        key = plain(key).rstrip(":")
        names_files = "file" in key or key.startswith("dataset")
        value = re.split(r"(?:^|\s);" if names_files else r"(?:^|\s)[;#]", value)[0].strip()
        value = value[1:-1].strip() if _QUOTED.fullmatch(value) else value
        if separator and value and not key.startswith((";", "#")):
            entries.setdefault(key, []).append(value)
    if not entries or ":=" not in text:
        raise PetganError(f"{path}: this is not an Interfile header (no 'key := value' lines in UTF-8 or ASCII text).")
    return Header(path, entries)


def read_header(path: Path) -> Header:
    try:
        if path.stat().st_size > MAX_HEADER_BYTES:
            raise PetganError(f"{path}: too large for an Interfile header (over 1 MiB). Give the header's name.")
        return parse_header(path.read_text(encoding="utf-8-sig", errors="replace"), path)
    except OSError as error:
        raise PetganError(f"{path}: {error.strerror}. Check the name and its permissions.") from None


def header_beside(path: Path) -> Path | None:
    """The header that `path` is, or that lies beside the data file `path`."""
    if path.suffix.lower() in _HEADER_SUFFIXES:
        return path
    if path.is_file():
        with path.open("rb") as file:
            if b"!INTERFILE" in file.read(64).upper():
                return path
    stir = _STIR_HEADERS.get(path.suffix.lower(), ".hs")
    names = (path.name + ".hdr", path.stem + stir, path.stem + ".hdr", path.name + ".h33", path.stem + ".h33")
    return next(filter(None, (existing(path.parent / name) for name in names)), None)


def _header_naming(path: Path) -> Path | None:
    """The one header in the folder that names the data file `path`."""
    naming = []
    for other in path.parent.iterdir():
        if _HEADER_SUFFIXES & {suffix.lower() for suffix in other.suffixes}:
            with suppress(PetganError):
                stated = PureWindowsPath(read_header(other).text("name of data file"))
                naming += [other] * (stated.name.lower() == path.name.lower())
    return naming[0] if len(naming) == 1 else None


def find_header(path: Path) -> Path:
    """The header of an Interfile pair, from either file's name."""
    if path.is_dir():
        raise PetganError(f"{path}: this is a folder. Give a header or its data file.")
    if not path.exists():
        raise PetganError(f"{path}: no such file. Check the name.")
    if found := header_beside(path) or _header_naming(path):
        return found
    raise PetganError(f"{path}: no header lies beside it. Put {path.name}.hdr or {path.stem}.hs in the same folder.")

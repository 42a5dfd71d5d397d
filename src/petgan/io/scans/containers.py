"""Siemens' DICOM wrappers (`.ptd`, `.IMA`, `.dcm` with `.bf`), which carry an Interfile header and its data."""

from __future__ import annotations

import io
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from petgan.core.errors import PetganError
from petgan.io.images.stored import starts_with
from petgan.io.interfile import Header, Payload, existing, parse_header, plain

_MARK = bytes(128) + b"DICM"
_TRAILER_BYTES = 1 << 20
_HEADER_TAGS = (0x00291010, 0x00291110)
_DATA_TAG = 0x7FE11010


class DicomImageError(PetganError):
    """A DICOM file that wraps no raw data."""


def wrapper_of(path: Path) -> Path | None:
    """The DICOM wrapper that `path` is, or that goes with the `.bf` file `path`."""
    if not path.is_file():
        return None
    if path.suffix.lower() == ".bf":
        return existing(path.with_suffix(".dcm")) or existing(path.with_suffix(".IMA"))
    return path if path.suffix.lower() == ".ptd" or starts_with(path, b"DICM", 128) else None


def _dataset(file: BinaryIO, path: Path) -> tuple[Any, Payload | None]:
    """The values that may hold the Interfile header, and where the data element's value lies."""
    from pydicom.filereader import read_partial

    found = []

    def at_data(tag: int, vr: str | None, length: int) -> bool:
        if tag == _DATA_TAG:
            found.append(Payload(path, file.tell(), min(length, path.stat().st_size - file.tell())))
        return tag >= _DATA_TAG or tag == 0x7FE00010

    try:
        dataset = read_partial(file, at_data)
        return [dataset[tag].value for tag in _HEADER_TAGS if tag in dataset], next(iter(found), None)
    except Exception as error:  # pydicom raises many kinds on damaged files
        raise PetganError(f"{path}: its DICOM part is damaged ({error}). Export it again.") from None


def read_wrapped(path: Path) -> Header:
    with path.open("rb") as file:
        if path.suffix.lower() == ".ptd":  # the data come first, then a whole DICOM file
            start = file.seek(max(path.stat().st_size - _TRAILER_BYTES, 0))
            trailer = file.read()
            if (mark := trailer.rfind(_MARK)) < 0:
                raise PetganError(f"{path}: no DICOM header ends this file, so it is cut short. Copy it again.")
            texts, _ = _dataset(io.BytesIO(trailer[mark:]), path)
            payload: Payload | None = Payload(path, 0, start + mark)
        else:
            texts, payload = _dataset(file, path)
    texts = [text.encode() if isinstance(text, str) else text for text in texts if isinstance(text, str | bytes)]
    text = next((text for text in texts if b":=" in text and not text.startswith(b"SV10")), None)
    if text is None:
        raise DicomImageError(
            f"{path}: this DICOM file is an image, not Siemens raw data. Export the sinogram or list mode."
        )
    header = parse_header(text.decode(errors="replace"), path)
    if payload and payload.size:
        return replace(header, embedded=payload)
    return replace(header, entries=header.entries | {plain("name of data file"): [path.stem + ".bf"]})

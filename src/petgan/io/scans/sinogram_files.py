"""From a file's name to its header, its kind and the sinograms that it describes."""

from __future__ import annotations

from dataclasses import replace
from enum import StrEnum
from pathlib import Path, PureWindowsPath

from petgan.core.errors import PetganError
from petgan.core.overrides import AS_STORED, Overrides
from petgan.core.source import Source
from petgan.io.interfile import Header, Payload, existing, find_header, header_beside, read_header
from petgan.io.scans import keys as scan_keys
from petgan.io.scans.containers import read_wrapped, wrapper_of
from petgan.io.scans.siemens import CONTINUOUS, describe_siemens
from petgan.io.scans.stir import describe_stir


class Kind(StrEnum):
    SIEMENS = "Siemens sinogram"
    STIR = "STIR sinogram"
    LISTMODE = "Siemens list mode"
    SET = "Siemens set of sinograms"
    IMAGE = "image"
    IMAGE_SET = "Siemens set of images"
    NORM = "Siemens component norm"
    SPECT = "SPECT projections"


_IMAGE = "this is an image, not a sinogram. Give the scan's sinogram, or make one from it with petgan simulate."
REFUSALS = {
    Kind.IMAGE: _IMAGE,
    Kind.IMAGE_SET: _IMAGE,
    Kind.NORM: "this is a norm in components, not a sinogram. Expand it with e7-tools' -d, and use norm3d_00.a.",
    Kind.SPECT: "these are SPECT projections, and petgan reconstructs PET only. Use STIR for them.",
}
_IMAGE_ENDINGS = (".nii", ".nii.gz", ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".mha", ".nrrd")
_PACKED_ENDINGS = (".gz", ".zip", ".bz2", ".xz", ".7z", ".zst", ".tar")


def open_header(path: Path) -> Header:
    """The header of a scan, from the name of any of its files."""
    name = path.name.lower()
    if path.is_file() and name.endswith(_IMAGE_ENDINGS):
        raise PetganError(f"{path}: {_IMAGE}")
    if path.is_file() and name.endswith(_PACKED_ENDINGS):
        raise PetganError(f"{path}: this file is compressed. Unpack it first.")
    if path.is_file() and name.endswith(".n") and not header_beside(path):
        raise PetganError(f"{path}: {REFUSALS[Kind.NORM]}")
    try:
        if wrapper := wrapper_of(path):
            return read_wrapped(wrapper)
        header = read_header(find_header(path))
        # A copied header can still name the original's data. The file that was asked for wins.
        return header if header.path == path else replace(header, embedded=Payload.whole(path))
    except OSError as error:
        raise PetganError(f"{path}: {error.strerror}. Check the name and its permissions.") from None


def kind_of(header: Header) -> Kind:
    space, content = header.word("SMS-MI header name space"), header.word("PET data type")
    if "normalization" in space or "number of normalization components" in header:
        return Kind.NORM
    if "mainheader" in space or header.path.suffix.lower() == ".mhdr":
        return Kind.IMAGE_SET if "image" in space else Kind.SET
    if "petlink" in space or "LM event and tag words format (bits)" in header:
        return Kind.LISTMODE
    axes = [header.word(f"matrix axis label [{axis}]") for axis in (1, 2)]
    if "image" in space or content == "image" or axes == ["x", "y"] or header.word("process status") == "reconstructed":
        return Kind.IMAGE
    if header.word("type of data") in ("tomographic", "spect") or header.word("imaging modality") in ("nm", "nucmed"):
        return Kind.SPECT
    return Kind.SIEMENS if header.is_siemens else Kind.STIR


def member_names(header: Header) -> list[str]:
    """The subheaders that a main header lists."""
    listed = sum(key.startswith("dataset[") for key in header.entries)
    if listed != header.integer("total number of data sets", listed) or not listed:
        raise header.error(f"it lists {listed} data sets, which is not the stated total. Export the set again.")
    members = [header.items(f"data set [{index + 1}]") for index in range(listed)]
    if any(len(items) < 2 for items in members):
        raise header.error("a 'data set' line is missing or names no subheader. Write {code,subheader,data file}.")
    return [PureWindowsPath(items[1]).name for items in members]


def _members(main: Header, overrides: Overrides) -> list[Source]:
    if "continuous" in main.word("type of detector motion"):
        raise main.error(CONTINUOUS)
    headers = []
    for name in member_names(main):
        if not (path := existing(main.path.parent / name)):
            raise main.error(f"its subheader '{name}' is missing. Put it beside the main header.")
        own = read_header(path)
        headers.append(replace(own, entries=main.entries | own.entries))  # old tools keep the tracer in the main one
    sources = [describe_siemens(header, overrides) for header in headers]
    if len({source.info.centre_lps_mm for source in sources}) == 1:
        return sources
    placed = []
    for source, header in zip(sources, headers, strict=True):  # among other beds, 0 is a position too
        centre = scan_keys.bed_centre_lps_mm(header, source.layout.geometry, source.info.patient_position)
        placed.append(replace(source, info=replace(source.info, centre_lps_mm=centre)))
    return placed


def sources_of(header: Header, overrides: Overrides = AS_STORED) -> list[Source]:
    """Every sinogram that the header describes, in its order. No data are read yet."""
    kind = kind_of(header)
    if kind in REFUSALS:
        raise header.error(REFUSALS[kind])
    if kind == Kind.SET:
        return _members(header, overrides)
    if kind == Kind.STIR:
        return describe_stir(header, overrides)
    return [describe_siemens(header, overrides, kind == Kind.LISTMODE)]


def describe(path: Path, overrides: Overrides = AS_STORED) -> Source:
    """The first sinogram of a scan, from its header alone."""
    return sources_of(open_header(path), overrides)[0]

"""The reader of Interfile scans, Siemens' and STIR's: from a file's name to its header, kind, frames and beds."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from petgan.core.errors import PetganError
from petgan.core.image import scanner_to_lps
from petgan.core.overrides import Overrides
from petgan.core.source import NoScanError, ScanFile, Source, Sources
from petgan.io.interfile import Header, Payload, existing, find_header, header_beside, read_header
from petgan.io.scans import keys as scan_keys
from petgan.io.scans import listmode, norm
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
    Kind.NORM: "this is a norm in components, not a sinogram. Give it as `norm`, with the scan.",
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
    if path.is_file() and name.endswith(".n") and not (header_beside(path) or wrapper_of(path)):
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


def _on_one_clock(sources: list[Source]) -> list[Source]:
    """Subheaders can each have their own study time. Refer them all to the earliest."""
    starts = [start for source in sources if (start := source.info.scan_start)]
    if len(starts) < len(sources) or len({start.tzinfo is None for start in starts}) > 1:
        return sources
    shifted = []
    for source, start in zip(sources, starts, strict=True):
        info, later_s = source.info, (start - min(starts)).total_seconds()
        info = replace(info, scan_start=min(starts), frame_start_s=(info.frame_start_s or 0) + later_s)
        if later_s and info.decay_factor and info.half_life_s:  # corrected to its own start
            factor = 2 ** min(later_s / info.half_life_s, 30)
            info, source = replace(info, decay_factor=info.decay_factor * factor), replace(source, rescale=factor)
        shifted.append(replace(source, info=info) if later_s else source)
    return shifted


def _arranged(header: Header, sources: list[Source]) -> Sources:
    """Beds by their position and frames by their time. Sets of one bed and one time are gates."""
    first = sources[0]
    if any((s.layout, s.info.patient_position) != (first.layout, first.info.patient_position) for s in sources):
        raise header.error("its data sets differ in geometry or patient position. Reconstruct them one by one.")
    axis = scanner_to_lps(first.info.patient_position)[:, 2]
    beds: list[tuple[float, list[Source]]] = []
    for source in sources:
        z_mm = float(axis @ source.info.centre_lps_mm)
        if not (bed := next((members for at_mm, members in beds if abs(at_mm - z_mm) < 0.5), [])):
            beds.append((z_mm, bed))
        bed.append(source)
    beds.sort(key=lambda bed: bed[0])
    if len({len(members) for _, members in beds}) > 1:
        raise header.error("its beds have different numbers of frames. Reconstruct the subheaders one by one.")
    length_mm = first.layout.geometry.planes * first.layout.geometry.plane_mm
    if any(after - before > 3 * length_mm for (before, _), (after, _) in pairwise(beds)):
        raise header.error("its beds lie far apart. Check the bed positions, or reconstruct them one by one.")
    columns = [sorted(members, key=lambda source: source.info.frame_start_s or 0) for _, members in beds]
    times = [source.info.frame_start_s for source in columns[0]]
    gated = len(times) > 1 and times[0] is not None and len(set(times)) == 1
    gated |= len(times) == header.integer("number of time windows", 1) > 1
    places = {source: index for index, source in enumerate(sources)}
    return Sources(sources, [[places[bed] for bed in frame] for frame in zip(*columns, strict=True)], gated)


def _members(main: Header, members: dict[str, Header | None], overrides: Overrides) -> list[Source]:
    if "continuous" in main.word("type of detector motion"):
        raise main.error(CONTINUOUS)
    if absent := [name for name, header in members.items() if header is None]:
        raise main.error(f"its subheader '{absent[0]}' is missing. Put it beside the main header.")
    # Old tools keep the tracer in the main header.
    headers = [
        replace(own, entries=main.entries | own.entries) for name in main.member_names() if (own := members[name])
    ]
    in_set = scan_keys.InSet.of(headers)
    return [describe_siemens(header, overrides, in_set=in_set) for header in headers]


def _listed(header: Header, key: str) -> list[str]:
    count = next(index for index in range(len(header.entries) + 1) if f"{key} [{index + 1}]" not in header)
    return [header.text(f"{key} [{index + 1}]") for index in range(count)]


def _of_other(header: Header, kind: Kind) -> dict[str, Any]:
    facts = {"scanner": header.text("originating system", None)}
    if kind == Kind.NORM:
        return norm.facts(header)
    if kind == Kind.IMAGE_SET:
        return facts | {"data_sets": header.member_names()}
    return facts | {
        "matrix": [header.integer(f"matrix size [{axis}]", 1) for axis in (1, 2, 3)],
        "voxel_mm": [header.number(header.voxel_key(axis), None) for axis in (1, 2, 3)],
        "units": header.text("quantification units", None),
        "patient_position": header.patient_position,
        "corrections_applied": header.items("applied corrections"),
    }


def _facts(header: Header, kind: Kind) -> dict[str, Any]:
    if kind in REFUSALS:
        return _of_other(header, kind)
    if kind == Kind.SET:
        return {"data_sets": header.member_names()}
    facts: dict[str, Any] = {}
    if blocks := _listed(header, "scan data type description"):
        facts["blocks"] = [f"{blocks.count(name)} of {name}" for name in dict.fromkeys(blocks)]
    try:
        facts["data_file"] = str(header.payload().path)
        if kind == Kind.LISTMODE:
            stream = listmode.open_stream(header)
            facts |= {"duration_s": stream.span_ms[1] / 1000, "notes": listmode.shortfall(header, stream)}
    except PetganError as error:
        facts["obstacles"] = [str(error).removeprefix(f"{header.path}: ")]
    return facts


def claims(path: Path) -> bool:
    """Any file may be the data of a header, so this reader is asked last."""
    return True


def from_header(header: Header) -> ScanFile:
    kind = kind_of(header)
    paths = {name: existing(header.path.parent / name) for name in header.member_names()} if kind == Kind.SET else {}
    members = {name: read_header(path) if path else None for name, path in paths.items()}
    files = [header.path]
    for each in filter(None, members.values() or [header]):
        files.append(each.path)
        with suppress(PetganError):  # reading says what is missing
            files.append(each.payload().path)

    def describe(overrides: Overrides) -> Sources:
        if kind in REFUSALS:
            raise NoScanError(f"{header.path}: {REFUSALS[kind]}")
        if kind == Kind.SET:
            try:
                return _arranged(header, _on_one_clock(_members(header, members, overrides)))
            except PetganError as error:
                raise NoScanError(str(error)) from None
        if kind == Kind.STIR:
            return _arranged(header, describe_stir(header, overrides))
        return Sources.in_time([describe_siemens(header, overrides, kind == Kind.LISTMODE)])

    cut = partial(listmode.frames, header) if kind == Kind.LISTMODE else None
    return ScanFile(str(kind), tuple(dict.fromkeys(files)), describe, partial(_facts, header, kind), cut)


def open_file(path: Path) -> ScanFile:
    return from_header(open_header(path))

"""From a file's name to its frames and beds, without reading their data."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from petgan.core.errors import PetganError
from petgan.core.image import scanner_to_lps
from petgan.core.progress import Progress
from petgan.core.source import Source
from petgan.corrections.terms import Place, check_once
from petgan.io.interfile import Header, existing, read_header
from petgan.io.scans import hdf5, listmode
from petgan.io.scans.arrays import describe_array, is_array
from petgan.io.scans.correction_files import DebugFolder
from petgan.io.scans.frames import parse_frames
from petgan.io.scans.options import LoadOptions
from petgan.io.scans.sinogram_files import Kind, kind_of, member_names, open_header, sources_of

_ENDING = re.compile(r"(\.[sla])?\.(hdr(\.stir)?|mhdr|hs|h33|h5|hdf5|np[yz]|ptd|ima|dcm)$", re.IGNORECASE)


@dataclass(frozen=True)
class Identity:
    name: str
    files: tuple[Path, ...]  # the header first, then the subheaders and data files that exist
    list_mode: bool


@dataclass(frozen=True, eq=False)
class Sources:
    identity: Identity
    frames: list[list[Source]]  # each holds its beds
    listed: list[Source]  # in the file's order
    gated: bool = False

    def place(self, frame: int, bed: int) -> Place:
        first = self.listed.index(self.frames[frame][bed])
        in_file_order = sorted(self.frames[frame], key=self.listed.index)
        return Place(first, len(self.listed), in_file_order.index(self.frames[frame][bed]), len(in_file_order))


def _identity(path: Path, header: Header | None) -> Identity:
    first = header.path if header else path
    files, headers = [first], [header] if header else []
    if header and kind_of(header) == Kind.SET:
        members = filter(None, (existing(first.parent / name) for name in member_names(header)))
        headers = [read_header(member) for member in members]
    for each in headers:
        files.append(each.path)
        with suppress(PetganError):  # reading says what is missing
            files.append(each.payload().path)
    list_mode = header is not None and kind_of(header) == Kind.LISTMODE
    return Identity(_ENDING.sub("", first.name) or first.name, tuple(dict.fromkeys(files)), list_mode)


def _header(path: Path) -> Header | None:
    return None if is_array(path) or hdf5.is_hdf5(path) else open_header(path)


def identify(path: Path) -> Identity:
    """A scan's name and files, from its headers alone."""
    return _identity(Path(path), _header(Path(path)))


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


def arrange(header: Header, sources: list[Source]) -> tuple[list[list[Source]], bool]:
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
    return [list(frame) for frame in zip(*columns, strict=True)], gated


def _list_frames(header: Header, source: Source, options: LoadOptions, progress: Progress | None) -> list[Source]:
    stream = listmode.open_stream(header)
    first_s, end_s = listmode.recorded_s(stream)
    windows = [(0.0, math.inf)] if options.frames is None else parse_frames(options.frames, end_s - first_s)
    return [listmode.frame(stream, source, window, options.keep, options.keep_seed, progress) for window in windows]


def open_sources(path: Path, options: LoadOptions, progress: Progress | None = None) -> Sources:
    header = _header(path)
    identity = _identity(path, header)
    if not identity.list_mode and (options.frames is not None or options.keep < 1):
        raise PetganError(f"{path}: --frames and --keep need list mode, and this is a sinogram. Leave them out.")
    if header is None and is_array(path):
        source = describe_array(path, options).usable()
        return Sources(identity, [[source]], [source])
    if header is None:
        frames, gated = hdf5.describe_hdf5(path, options)
        return Sources(identity, frames, [source for frame in frames for source in frame], gated)
    sources = sources_of(header, options)
    if identity.list_mode:
        sources = _list_frames(header, sources[0].usable(), options, progress)
        return Sources(identity, [[source] for source in sources], sources)
    if options.e7_folder:
        check_once(sources[0], options)
        sources = [DebugFolder(options.e7_folder, index).emission(source) for index, source in enumerate(sources)]
    sources = _on_one_clock([source.usable() for source in sources])
    frames, gated = arrange(header, sources)
    return Sources(identity, frames, sources, gated)

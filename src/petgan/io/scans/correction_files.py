"""Sinograms of correction terms: with an Interfile header, as NumPy arrays, or bare as in e7's debug folder."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.overrides import Overrides
from petgan.core.segments import Layout, Segment
from petgan.core.sinogram import Correction
from petgan.core.source import Counts, Source
from petgan.io.interfile import Payload, existing, header_beside, read_header
from petgan.io.scans.arrays import array_blocks, is_array
from petgan.io.scans.blocks import Blocks, block_bytes
from petgan.io.scans.siemens import COMPRESSED, debug_counts
from petgan.io.scans.sinogram_files import open_header, sources_of

_SCATTER = "scatter_estim2d_"


@dataclass(frozen=True)
class Term:
    """A correction sinogram. Two are equal if they are the same data set of the same file."""

    path: Path
    counts: Counts = field(compare=False)
    index: int = 0
    corrections: frozenset[Correction] = frozenset()  # those that its values include

    @property
    def layout(self) -> Layout:
        return self.counts.layout

    def read(self, segment: Segment) -> Array:
        """The sum of its TOF bins."""
        return self.counts.prompts(segment)


def _layouts(scan: Source) -> list[Layout]:
    """What a file without a header can be: the scan's own planes, those at the scanner's span, or direct ones."""
    spanned = [scan.layout.spanned(scan.scanner.span if scan.scanner else 11)] if scan.layout.is_3d else []
    return [scan.layout, *spanned, scan.layout.direct]


def _bare(path: Path, scan: Source, counts: set[int]) -> tuple[Payload, Layout, np.dtype]:
    """Float32 unless a debug header beside it says otherwise. The file's size tells its layout."""
    beside = header_beside(path)
    header = read_header(beside) if beside else None
    payload = header.payload() if header and beside == path else Payload.whole(path)
    dtype = header.dtype if header and "number format" in header and header.is_siemens else np.dtype("<f4")
    for layout in _layouts(scan):
        size = block_bytes(layout, dtype)
        if payload.size in {count * size for count in counts}:
            return payload, layout, dtype
    shape = " x ".join(map(str, (scan.layout.planes, *scan.layout.geometry.shape[1:])))
    raise PetganError(f"{path}: its {payload.size:,} bytes do not fit the scan's {shape} bins. Give this scan's file.")


def bare_term(path: Path, scan: Source) -> Term:
    payload, layout, dtype = _bare(path, scan, {1, scan.tof_bins, scan.tof_bins + (scan.tof_bins > 1)})
    offsets = range(0, payload.size, block_bytes(layout, dtype))[-scan.tof_bins :]  # a block without TOF can lead
    normalised = {Correction.NORMALISATION} if path.name.lower().startswith(_SCATTER) else set()
    return Term(path, Blocks.in_file(payload, layout, dtype, offsets).counts(layout), 0, frozenset(normalised))


def read_terms(path: Path, scan: Source, overrides: Overrides) -> list[Term]:
    """One term, or one for each data set of a main header."""
    if is_array(path):
        blocks = array_blocks(path, _layouts(scan))
        return [Term(path, blocks.counts(blocks.layout))]
    if path.is_file() and path.suffix.lower() in (".a", ".s", ".h33"):
        beside = header_beside(path)
        if beside is None or beside.suffix.lower() == ".h33":
            return [bare_term(path, scan)]
    named = replace(overrides, scanner=overrides.scanner or (scan.scanner.key if scan.scanner else None))
    sources = [source.usable() for source in sources_of(open_header(path), named)]
    if sources[0].listmode:
        raise PetganError(f"{path}: this is list mode, where a correction sinogram belongs. Check the option.")
    return [Term(one.path, one.read(one.layout), index, one.info.corrections) for index, one in enumerate(sources)]


@dataclass(frozen=True)
class DebugFolder:
    """What `e7_recon -d FOLDER` leaves. `index` counts the data sets of the main header."""

    path: Path
    index: int = 0

    def file(self, name: str) -> Path | None:
        if not self.path.is_dir():
            raise PetganError(f"{self.path}: no such folder. Give the folder that e7-tools' -d option filled.")
        return existing(self.path / name.format(self.index))

    @property
    def scatter(self) -> Path | None:
        """Normalised, in direct planes."""
        found = sorted(path for path in self.path.iterdir() if path.name.lower().startswith(_SCATTER))
        found = [path for path in found if path.suffix.lower() == ".s"]
        numbered = [path for path in found if re.fullmatch(f"{_SCATTER}0*{self.index}", path.stem.lower())]
        return next(iter(numbered), None) or (found[self.index] if self.index < len(found) > 1 else None)

    def emission(self, scan: Source) -> Source:
        """The scan with the folder's prompts, if it has them: they match its corrections, and are not compressed."""
        if not (path := self.file("emis_{:02d}.s")):
            return scan
        payload, layout, dtype = _bare(path, scan, {1, 2, scan.tof_bins, scan.tof_bins + 1})
        obstacles = tuple(obstacle for obstacle in scan.obstacles if obstacle is not COMPRESSED)
        return replace(scan, layout=layout, read=partial(debug_counts, payload, layout, dtype), obstacles=obstacles)

"""Sinograms of correction terms: with an Interfile header, as NumPy arrays, or bare as in e7's debug folder."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.overrides import Overrides
from petgan.core.segments import Layout, Reader
from petgan.core.sinogram import Correction
from petgan.core.source import Source
from petgan.io.interfile import Payload, existing, header_beside, read_header
from petgan.io.scans.arrays import array_blocks, is_array
from petgan.io.scans.blocks import Blocks, block_bytes
from petgan.io.scans.siemens import debug_blocks, order_prompts
from petgan.io.scans.sinogram_files import open_header, sources_of

_SCATTER = "scatter_estim2d_"


@dataclass(frozen=True, eq=False)
class Term:
    """A correction sinogram. `read` gives the sum of its `blocks` TOF bins."""

    path: Path
    layout: Layout
    read: Reader
    blocks: int = 1
    index: int = 0  # among the file's data sets
    corrections: frozenset[Correction] = frozenset()  # those that its values include

    @property
    def origin(self) -> tuple[Path, int]:
        return self.path, self.index


def _layouts(scan: Source) -> list[Layout]:
    """What a file without a header can be: the scan's own planes, those at the scanner's span, or direct ones."""
    spanned = [scan.layout.spanned(scan.scanner.span if scan.scanner else 11)] if scan.layout.is_3d else []
    return [scan.layout, *spanned, scan.layout.direct]


def _bare_blocks(path: Path, scan: Source, counts: set[int]) -> Blocks:
    """Float32 unless a debug header beside it says otherwise. The file's size tells its layout."""
    beside = header_beside(path)
    header = read_header(beside) if beside else None
    payload = header.payload() if header and beside == path else Payload.whole(path)
    dtype = header.dtype if header and "number format" in header and header.is_siemens else np.dtype("<f4")
    for layout in _layouts(scan):
        size = block_bytes(layout, dtype)
        if payload.size in {count * size for count in counts}:
            return Blocks(payload, layout, dtype, tuple(range(0, payload.size, size)))
    shape = " x ".join(map(str, (scan.layout.planes, *scan.layout.geometry.shape[1:])))
    raise PetganError(f"{path}: its {payload.size:,} bytes do not fit the scan's {shape} bins. Give this scan's file.")


def bare_term(path: Path, scan: Source) -> Term:
    blocks = _bare_blocks(path, scan, {1, scan.tof_bins, scan.tof_bins + (scan.tof_bins > 1)})
    if len(blocks.offsets) > scan.tof_bins:  # a block without TOF leads the TOF bins
        blocks = replace(blocks, offsets=blocks.offsets[1:])
    normalised = {Correction.NORMALISATION} if path.name.lower().startswith(_SCATTER) else set()
    return Term(path, blocks.layout, blocks, len(blocks.offsets), corrections=frozenset(normalised))


def read_terms(path: Path, scan: Source, overrides: Overrides) -> list[Term]:
    """One term, or one for each data set of a main header."""
    if is_array(path):
        blocks = array_blocks(path, _layouts(scan))
        return [Term(path, blocks.layout, blocks)]
    if path.is_file() and path.suffix.lower() in (".a", ".s", ".h33"):
        beside = header_beside(path)
        if beside is None or beside.suffix.lower() == ".h33":
            return [bare_term(path, scan)]
    named = replace(overrides, scanner=overrides.scanner or (scan.scanner.key if scan.scanner else None))
    sources = [source.usable() for source in sources_of(open_header(path), named)]
    if sources[0].listmode:
        raise PetganError(f"{path}: this is list mode, where a correction sinogram belongs. Check the option.")
    terms = []
    for index, source in enumerate(sources):
        counts = source.read(source.layout)
        terms.append(Term(source.path, counts.layout, counts.prompts, counts.blocks, index, source.info.corrections))
    return terms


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
        blocks = _bare_blocks(path, scan, {1, 2, scan.tof_bins, scan.tof_bins + 1})
        first, second = debug_blocks(block_bytes(blocks.layout, blocks.dtype), blocks.payload.size)
        randoms = replace(blocks, offsets=tuple(second)) if second else None
        prompts, randoms = order_prompts(replace(blocks, offsets=tuple(first)), randoms)
        obstacles = tuple(obstacle for obstacle in scan.obstacles if "compressed" not in obstacle)
        return replace(
            scan, layout=blocks.layout, read=lambda target: prompts.counts(target, randoms), obstacles=obstacles
        )

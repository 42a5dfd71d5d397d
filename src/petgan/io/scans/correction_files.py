"""Sinograms of correction terms: with an Interfile header, as NumPy arrays, or bare as in e7's debug folder."""

from __future__ import annotations

import re
from contextlib import suppress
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
from petgan.io.images.registry import open_image
from petgan.io.interfile import Payload, existing, header_beside, read_header
from petgan.io.scans import arrays, hdf5
from petgan.io.scans.blocks import Blocks, block_bytes
from petgan.io.scans.containers import wrapper_of
from petgan.io.scans.interfile_scans import Kind, kind_of, open_header
from petgan.io.scans.norm import ComponentNorm, read_norm
from petgan.io.scans.options import LoadOptions
from petgan.io.scans.registry import identify
from petgan.io.scans.siemens import COMPRESSED, debug_counts

_SCATTER = "scatter_estim2d_"
_DEBUG_NAMES = ("emis_", "norm3d_", "acf_", "smoothed_rand_", _SCATTER)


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


def component_norm(path: Path, scan: Source) -> ComponentNorm | None:
    """None if the file is a norm of another kind."""
    suffix = path.suffix.lower()
    if arrays.claims(path) or hdf5.claims(path) or suffix in (".a", ".s", ".h33"):
        return None
    if suffix == ".n" and path.is_file() and not (header_beside(path) or wrapper_of(path)):
        return read_norm(path, None, scan)
    header = open_header(path)
    return read_norm(path, header, scan) if kind_of(header) == Kind.NORM else None


def read_terms(path: Path, scan: Source, overrides: Overrides) -> list[Term]:
    """One term, or one for each data set of a main header."""
    if arrays.claims(path):
        blocks = arrays.array_blocks(path, _layouts(scan))
        return [Term(path, blocks.counts(blocks.layout))]
    if path.is_file() and path.suffix.lower() in (".a", ".s", ".h33"):
        beside = header_beside(path)
        if beside is None or beside.suffix.lower() == ".h33":
            return [bare_term(path, scan)]
    file = identify(path)
    named = {"scanner": scan.scanner.key} if scan.scanner and not overrides.scanner and not hdf5.claims(path) else {}
    sources = [source.usable() for source in file.describe(overrides.updated(named)).listed]
    if file.list_mode or sources[0].has_terms:
        raise PetganError(f"{path}: this is a scan ({file.kind}), where a correction belongs. Check the option.")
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
        obstacles = tuple(obstacle for obstacle in scan.obstacles if obstacle != COMPRESSED)
        return replace(scan, layout=layout, read=partial(debug_counts, payload, layout, dtype), obstacles=obstacles)


def _files_of(path: Path, is_image: bool) -> list[Path]:
    """Of a correction or a map. Whatever is wrong with it shows when it is read."""
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file())
    files = [path]
    with suppress(PetganError):
        files += open_image(path, modality="CT").files if is_image else identify(path).files
    return [file for file in files if file.is_file()]


def input_files(path: str | Path, options: LoadOptions) -> tuple[Path, ...]:
    """Every file that loading the scan may read, the scan's own first. Only headers are opened."""
    files = list(identify(path).files)
    for name, given in options.given().items():
        if name == "e7_folder":  # results may lie in it too
            files += sorted(file for file in given.glob("*") if file.name.lower().startswith(_DEBUG_NAMES))
        elif isinstance(given, Path):
            files += _files_of(given, is_image=name == "mu_map")
    return tuple(dict.fromkeys(files))

"""Sinograms as NumPy arrays, whose geometry the user gives."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.overrides import Overrides
from petgan.core.scanners import Scanner, find_scanner
from petgan.core.segments import Layout, Segment, siemens_segments
from petgan.core.sinogram import Correction, ScanInfo
from petgan.core.source import Counts, PlaneSums, ScanFile, Source, Sources
from petgan.io.scans import keys as scan_keys
from petgan.io.scans.blocks import MAX_STACK_BINS, Blocks, check_sizes

_VALUES, _DELAYEDS, _LIVE = ("sinogram", "prompts"), ("delayeds", "randoms"), ("valid_bins",)


def claims(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz") and not path.is_dir()


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"sinogram": loaded}
        with loaded:
            if sum(member.file_size for member in loaded.zip.infolist()) > 8 * MAX_STACK_BINS:
                raise PetganError(f"{path}: it unpacks to over 4 GiB. Save the sinogram alone, as .npy.")
            names = [name for name in loaded.files if name in _VALUES + _DELAYEDS + _LIVE]
            return {"sinogram": loaded[loaded.files[0]]} if len(loaded.files) == 1 else {n: loaded[n] for n in names}
    except FileNotFoundError:
        raise PetganError(f"{path}: no such file. Check the name.") from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise PetganError(f"{path}: not a whole NumPy file of numbers. Save it again with numpy.save.") from None


def _stack(path: Path, arrays: dict[str, np.ndarray], names: Sequence[str], by_view: bool) -> np.ndarray | None:
    values = next((arrays[name] for name in names if name in arrays), None)
    if values is None:
        return None
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "fiub" or values.ndim not in (2, 3):
        raise PetganError(f"{path}: '{names[0]}' is not an array of real numbers. Save (planes, views, bins).")
    return values[None] if values.ndim == 2 else values.swapaxes(0, 1) if by_view else values


def _values(path: Path, arrays: dict[str, np.ndarray], by_view: bool) -> np.ndarray:
    if (values := _stack(path, arrays, _VALUES, by_view)) is None:
        raise PetganError(f"{path}: it holds several arrays and none named 'sinogram' or 'prompts'. Name it so.")
    return values


def array_blocks(path: Path, layouts: Sequence[Layout]) -> Blocks:
    """A correction array in the first of `layouts` that it fits. One (views, bins) array serves every plane."""
    values = _values(path, _load(path), False)
    for layout in layouts:
        shape = (layout.planes, *layout.geometry.shape[1:])
        if values.shape in (shape, (1, *shape[1:])):
            return Blocks.in_memory(path, layout, np.broadcast_to(values, shape))
    raise PetganError(f"{path}: its shape {values.shape} does not fit the scan. Save (planes, views, bins).")


def _segments(path: Path, planes: int, scanner: Scanner | None) -> tuple[tuple[Segment, ...], int]:
    """The segments and the span. More planes than the scanner has direct ones are its segments, in Siemens' order."""
    if scanner is None or planes < 2 * scanner.rings - 1:
        return (Segment(0, 0, planes),), 1
    if planes == 2 * scanner.rings - 1:
        return (Segment(-scanner.max_difference, scanner.max_difference, planes),), scanner.span
    for span in (scanner.span, 1):
        for reach in (scanner.max_difference, *range(span + span // 2, scanner.rings, span), scanner.rings - 1):
            segments = siemens_segments(scanner.rings, span, reach)
            if sum(segment.planes for segment in segments) == planes:
                return segments, span
    raise PetganError(f"{path}: {planes} planes fit no sinogram of the {scanner.name}. Check `scanner` and `by_view`.")


def _describe(path: Path, overrides: Overrides) -> Source:
    """Direct planes of even efficiency, or a named scanner's 3D sinogram. Without a scanner, bins are evenly spaced."""
    arrays, by_view = _load(path), bool(overrides.by_view)
    values, delayeds = _values(path, arrays, by_view), _stack(path, arrays, _DELAYEDS, by_view)
    live = _stack(path, arrays, _LIVE, by_view)
    planes, views, bins = values.shape
    scanner = find_scanner(overrides.scanner) if overrides.scanner else None
    segments, span = _segments(path, planes, scanner)
    planes = 2 * scanner.rings - 1 if scanner and len(segments) > 1 else planes
    check_sizes(path, planes, views, bins)
    if len(segments) > 1 and live is not None:
        raise PetganError(f"{path}: 'valid_bins' serves direct planes only. Leave it out, and give `norm`.")
    if (delayeds is not None and delayeds.shape != values.shape) or (
        live is not None and live.shape not in (values.shape, (1, views, bins))
    ):
        raise PetganError(f"{path}: its arrays differ in shape. Save each as (planes, views, bins).")
    rings = scanner.rings if scanner and planes == 2 * scanner.rings - 1 else planes
    layout, obstacles = scan_keys.settle((planes, views, bins), segments, rings, scan_keys.Stated(), scanner, overrides)
    if overrides.arc_corrected is None and (scanner or overrides.ring_radius_mm):
        unsaid = "an array does not say how its bins are spaced. Give `arc_corrected=True` or `arc_corrected=False`."
        obstacles.insert(0, unsaid)
    info = ScanInfo(
        scanner=scanner.name if scanner else None,
        manufacturer=scanner.manufacturer if scanner else None,
        resolution_fwhm_mm=scanner.resolution_fwhm_mm if scanner else None,
        patient_position=scan_keys.stated_position(overrides) or "HFS",
        corrections=scan_keys.stated_corrections(overrides),
        notes=scanner.caveats if scanner else (),
    )

    def read(target: Layout) -> Counts:
        randoms = None if delayeds is None else Blocks.in_memory(path, layout, delayeds)
        counts = Blocks.in_memory(path, layout, values).counts(target, randoms)
        factors = {} if live is None else {"valid bins": lambda segment: (live != 0).astype(np.float32)}
        return replace(counts, factors=factors)

    raw_3d = layout.is_3d and Correction.NORMALISATION not in info.corrections
    sums = PlaneSums.RING_PAIRS if raw_3d else PlaneSums.EVEN
    return Source(
        path, layout, info, read, scanner, 1, sums, span, obstacles=tuple(obstacles), has_terms=live is not None
    )


def open_file(path: Path) -> ScanFile:
    return ScanFile("NumPy array", (path,), lambda overrides: Sources.in_time([_describe(path, overrides)]))

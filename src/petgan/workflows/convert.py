"""`petgan import` and `petgan reorganise`: a scan and its corrections in a file that every command reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from petgan import __version__
from petgan.core.data import ProjectionData
from petgan.core.dead_bins import fill_gaps
from petgan.core.errors import PetganError
from petgan.core.progress import Progress, part
from petgan.core.reorganisation import reorganise as reorganise_stack
from petgan.core.sinogram import Sinogram, Totals, missing, noted
from petgan.corrections.scan import LoadOptions, Rebinning, Scan, input_files, open_scan
from petgan.io.atomic import output_file
from petgan.io.scans import hdf5
from petgan.io.scans.stir import write_stir

_HDF5 = (".h5", ".hdf5")
Bed = TypeVar("Bed", Sinogram, ProjectionData)


@dataclass(frozen=True)
class Converted:
    """What was written. `shape` is one bed's; `prompts` and `delayeds` are the input's totals."""

    files: tuple[Path, ...]
    frames: int
    beds: int
    shape: tuple[int, ...]
    prompts: float
    delayeds: float | None
    applied: tuple[str, ...]
    missing: tuple[str, ...]
    notes: tuple[str, ...]


def _provenance(scan: Scan, options: LoadOptions, command: str) -> dict[str, Any]:
    earlier = hdf5.provenance(scan.path) if hdf5.claims(scan.path) else {}
    record = {
        "software": f"petgan {__version__}",
        "command": command,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "sources": [{"bytes": file.stat().st_size} for file in scan.files],
        "options": options.given(),
    }
    return _nameless(record | ({"earlier": earlier} if earlier else {}))


def _nameless(record: dict[str, Any]) -> dict[str, Any]:
    """Without the name of any file or folder, since those often carry a patient's."""
    paths = {name for name, declared in LoadOptions.declared().items() if declared.kind is Path}
    options = {name: name in paths or value for name, value in record.get("options", {}).items()}
    sources = [{"bytes": source.get("bytes")} for source in record.get("sources", ())]
    earlier = {"earlier": _nameless(record["earlier"])} if "earlier" in record else {}
    return record | {"options": options, "sources": sources} | earlier


class _Pass:
    """One reading of a scan, bed by bed, with its progress and summary."""

    def __init__(self, path: Path, options: LoadOptions, progress: Progress | None) -> None:
        self.scan, self._progress = open_scan(path, options, part(progress, 0, 0.5)), part(progress, 0.5, 1)
        self._notes: dict[str, None] = {}
        self._totals: list[Totals] = []

    def _each(self, read: Callable[[int, int], Bed]) -> Iterator[tuple[int, int, Bed]]:
        for frame, bed in product(range(len(self.scan)), range(self.scan.beds)):
            data = read(frame, bed)
            if (frame, bed) == (self.scan.reference, 0):
                self._info = data.info
            self._notes |= dict.fromkeys(data.info.notes)
            self._totals += filter(None, [data.totals() if callable(data.totals) else data.totals])
            yield frame, bed, data
            self._progress((frame + (bed + 1) / self.scan.beds) / len(self.scan))

    def stacks(self) -> Iterator[tuple[int, int, Sinogram]]:
        return self._each(lambda frame, bed: self.scan[frame][bed])

    def counts(self) -> Iterator[tuple[int, int, ProjectionData]]:
        """Their scatter is simulated from the stored map whenever they are read. A fault in that must show now."""
        yield from self._each(partial(self.scan.data, bare=True))
        for bed in range(self.scan.beds if self.scan.mu_map else 0):
            self._info = self.scan.data(self.scan.reference, bed).info
            self._notes = dict.fromkeys(self._info.notes)

    def summary(self, files: tuple[Path, ...], shape: tuple[int, ...]) -> Converted:
        totals, info = self._totals, self._info
        delayeds = [total.delayeds for total in totals if total.delayeds is not None]
        counts = sum(total.prompts for total in totals), sum(delayeds) if delayeds else None
        corrections = tuple(sorted(map(str, info.corrections))), tuple(missing(info))
        return Converted(files, len(self.scan), self.scan.beds, shape, *counts, *corrections, tuple(self._notes))


def _without_gaps(stack: Sinogram) -> Sinogram:
    return Sinogram(fill_gaps(stack), stack.geometry, stack.info)


def import_scan(
    path: str | Path,
    output: str | Path,
    options: LoadOptions | None = None,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Converted:
    """Write a scan as HDF5 (`.h5`), with counts and corrections apart, or corrected as STIR Interfile (`.hs`)."""
    path, output, options = Path(path), Path(output), options or LoadOptions()
    if output.suffix.lower() not in (*_HDF5, ".hs"):
        raise PetganError(f"{output}: the name tells the format. End it in .h5, or in .hs for STIR.")
    with output_file(output, overwrite, inputs=input_files(path, options)) as staged:
        reading = _Pass(path, options, progress)
        scan, layout = reading.scan, reading.scan.layout
        if output.suffix.lower() == ".hs":
            if scan.beds > 1:
                raise PetganError(f"{path}: STIR's format holds one bed. Import each subheader, or write .h5.")
            write_stir(staged, (_without_gaps(stack) for _, _, stack in reading.stacks()))
            return reading.summary((output, output.with_suffix(".s")), layout.geometry.shape)
        shape: tuple[int, ...] = layout.geometry.shape
        with hdf5.writer(staged, scan.gated, _provenance(scan, options, "import")) as file:
            if scan.needs_volume and options.rebinning in (Rebinning.AUTO, Rebinning.NONE):
                shape = (*([len(layout.tof.centres_mm)] if layout.tof else []), layout.planes, *shape[1:])
                for frame, bed, data in reading.counts():
                    file.add_counts(frame, bed, data, scan.scatter_correction)
            else:
                for frame, bed, stack in reading.stacks():
                    file.add(frame, bed, stack)
    return reading.summary((output,), shape)


def reorganise_scan(
    path: str | Path,
    output: str | Path,
    options: LoadOptions | None = None,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Converted:
    """Write the paper's 256 x 256 sinograms as HDF5, and a picture of the steps beside it."""
    from petgan.simulation.steps_picture import draw_steps

    path, output, options = Path(path), Path(output), options or LoadOptions()
    if output.suffix.lower() not in _HDF5:
        raise PetganError(f"{output}: reorganised sinograms are stored as HDF5. End the name in .h5.")
    with output_file(output, overwrite, inputs=input_files(path, options)) as staged:
        stacks = _Pass(path, options, progress)
        with hdf5.writer(staged, stacks.scan.gated, _provenance(stacks.scan, options, "reorganise")) as file:
            for frame, bed, stack in stacks.stacks():
                values = fill_gaps(stack)
                square = reorganise_stack(values, stack.geometry)
                note = f"Reorganised to 256 x 256 over {2 * square.half_width_mm:.0f} mm."
                file.add_reorganised(frame, bed, square, noted(stack, note).info)
                if (frame, bed) == (stacks.scan.reference, 0):
                    draw_steps(staged.with_suffix(".png"), values, square)
                    shape, last_note = square.values.shape, note
    summary = stacks.summary((output, output.with_suffix(".png")), shape)
    return replace(summary, notes=(*summary.notes, last_note))

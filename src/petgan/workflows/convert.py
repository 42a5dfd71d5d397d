"""`petgan import` and `petgan reorganise`: a scan, corrected and rebinned, in a file that every command reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from petgan import __version__
from petgan.core.dead_bins import fill_gaps
from petgan.core.errors import PetganError
from petgan.core.progress import Progress
from petgan.core.sinogram import Sinogram, Totals, missing, noted
from petgan.corrections.scan import LoadOptions, Scan, input_files, load_scan
from petgan.io.atomic import output_file
from petgan.io.scans import hdf5
from petgan.io.scans.stir import write_stir
from petgan.operators.reorganisation import reorganise as reorganise_stack

_HDF5 = (".h5", ".hdf5")


@dataclass(frozen=True)
class Converted:
    """What was written. `shape` is one stack's; `prompts` and `delayeds` are the input's totals."""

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
    """One reading of a scan, stack by stack, with its progress and summary."""

    def __init__(self, path: Path, options: LoadOptions, progress: Progress | None) -> None:
        self._progress = progress or (lambda fraction: None)
        self.scan = load_scan(path, options, lambda fraction: self._progress(fraction / 2))
        self.typical = self.scan[self.scan.reference]
        self._notes: dict[str, None] = {}
        self._totals: list[Totals] = []

    def __iter__(self) -> Iterator[tuple[int, int, Sinogram]]:
        for frame, beds in enumerate(self.scan):
            for bed, stack in enumerate(beds):
                self._notes |= dict.fromkeys(stack.info.notes)
                self._totals += filter(None, [stack.totals])
                yield frame, bed, stack
            self._progress(0.5 + (frame + 1) / len(self.scan) / 2)

    def summary(self, files: tuple[Path, ...], shape: tuple[int, ...]) -> Converted:
        totals, info = self._totals, self.typical[0].info
        delayeds = [total.delayeds for total in totals if total.delayeds is not None]
        counts = sum(total.prompts for total in totals), sum(delayeds) if delayeds else None
        corrections = tuple(sorted(map(str, info.corrections))), tuple(missing(info))
        return Converted(files, len(self.scan), len(self.typical), shape, *counts, *corrections, tuple(self._notes))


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
        stacks = _Pass(path, options, progress)
        if output.suffix.lower() == ".hs":
            if len(stacks.typical) > 1:
                raise PetganError(f"{path}: STIR's format holds one bed. Import each subheader, or write .h5.")
            write_stir(staged, (_without_gaps(stack) for _, _, stack in stacks))
            return stacks.summary((output, output.with_suffix(".s")), stacks.typical[0].geometry.shape)
        with hdf5.writer(staged, stacks.scan.gated, _provenance(stacks.scan, options, "import")) as file:
            for frame, bed, stack in stacks:
                file.add(frame, bed, stack)
    return stacks.summary((output,), stacks.typical[0].geometry.shape)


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
            for frame, bed, stack in stacks:
                values = fill_gaps(stack)
                square = reorganise_stack(values, stack.geometry)
                note = f"Reorganised to 256 x 256 over {2 * square.half_width_mm:.0f} mm."
                file.add_reorganised(frame, bed, square, noted(stack, note).info)
                if (frame, bed) == (stacks.scan.reference, 0):
                    draw_steps(staged.with_suffix(".png"), values, square)
                    shape, last_note = square.values.shape, note
    summary = stacks.summary((output, output.with_suffix(".png")), shape)
    return replace(summary, notes=(*summary.notes, last_note))

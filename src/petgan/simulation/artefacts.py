"""`petgan simulate-artefacts`: noise, motion, cold regions and attenuation, for every case of a sweep."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from petgan.core.progress import Progress
from petgan.core.sinogram import Sinogram
from petgan.io.atomic import check_folder, output_folder
from petgan.io.nifti import write_nifti
from petgan.io.preview import write_preview
from petgan.io.scans.stir import write_stir
from petgan.operators.rigid import Move
from petgan.simulation.artefact_cases import Case, Outcome
from petgan.simulation.artefacts_from_image import ImageSource
from petgan.simulation.artefacts_from_sinogram import SinogramSource
from petgan.simulation.settings import ArtefactOptions
from petgan.simulation.sources import PREVIEW, RAW, SINOGRAM, TRUTH, built_in, write_raw, write_record

USUAL_MOTION_SHARE = 0.3
_MOVED = "moved.nii.gz"
_IMAGE_NAME = re.compile(
    r"\.(nii|nii\.gz|hv|ahv|h33|i33|v|v\.hdr|img|img\.gz|mha|mhd|nrrd|nhdr|dcm|ima)$", re.IGNORECASE
)


@dataclass(frozen=True)
class _Named:
    folder: str
    case: Case


def simulate_artefacts(
    source: str | Path,
    out: str | Path,
    options: ArtefactOptions,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """`source` is an image, a sinogram, "brain" or "nema". Returns what `manifest.json` holds."""
    out, path = Path(out), Path(source)
    check_folder(out, overwrite)
    if (path / SINOGRAM).is_file() and not built_in(source):
        path /= SINOGRAM
    named = _cases(options)
    is_image = built_in(source) or path.is_dir() or _IMAGE_NAME.search(path.name)
    maker = ImageSource(source, options) if is_image else SinogramSource(path, options)
    entries = []
    stale = [SINOGRAM, "sinogram.s", TRUTH, PREVIEW, _MOVED, *RAW]
    stale += [f"{item.folder}/{name}" for item in named for name in stale if item.folder != "."]
    with output_folder(out, overwrite, stale=stale, inputs=maker.files) as staging:
        for item in named:
            outcome = maker.make(item.case)
            (staging / item.folder).mkdir(exist_ok=True)
            _write(staging / item.folder, outcome)
            entries.append({"folder": item.folder, **_asked(item.case, options), **outcome.facts})
            if progress:
                progress(len(entries) / len(named))
        record = {"source": path.name, "seed": options.seed, "cases": entries, "notes": list(maker.notes)}
        write_record(staging / "manifest.json", record)
    return record


def _cases(options: ArtefactOptions) -> list[_Named]:
    """Folders are named after the values that differ between cases."""
    sweeps: dict[str, Any] = {name: getattr(options, name) for name in ("counts", "motion", "cavities", "wedge")}
    sweeps = {name: tuple(dict.fromkeys(values)) for name, values in sweeps.items()}
    named = []
    for values in itertools.product(*(listed or [None] for listed in sweeps.values())):
        counts, turns, cavities, wedge = values
        moves = [Move((0.0, 0.0, degrees)) for degrees in turns or () if degrees]
        moves += [Move((a, b, c), (x, y, z)) for a, b, c, x, y, z in options.rigid]
        away = options.motion_share or (len(moves) / (len(moves) + 1) if options.as_frames else USUAL_MOTION_SHARE)
        shares = (1 - away, *[away / len(moves)] * len(moves)) if moves else (1.0,)
        words = [f"{name}_{_spelled(v)}" for name, v in zip(sweeps, values, strict=True) if len(sweeps[name]) > 1]
        case = Case(
            counts, (Move(), *moves), shares, len(turns or ()) - (turns or ()).count(0), cavities or 0, wedge or 0
        )
        named.append(_Named("_".join(words) or ".", case))
    return named


def _spelled(value: float | tuple[float, ...]) -> str:
    return "+".join(f"{number:.14g}" for number in (value if isinstance(value, tuple) else (value,)))


def _asked(case: Case, options: ArtefactOptions) -> dict[str, Any]:
    poses = [
        {"share": round(share, 6), "degrees": move.degrees, "shift_mm": move.shift_mm}
        for move, share in zip(case.moves, case.shares, strict=True)
    ]
    return {"counts": case.counts, "poses": poses, "as_frames": options.as_frames, "attenuated": options.attenuate}


def _write(folder: Path, outcome: Outcome) -> None:
    scales: list[float] = []

    def stored(frame: Sinogram) -> Sinogram:
        """The file holds the counts themselves, and its header what each is worth."""
        scales.append(1.0 if frame.multiplier is None else frame.multiplier.item())
        return replace(frame, multiplier=None)

    write_stir(folder / SINOGRAM, map(stored, outcome.frames), scales)
    for raw in outcome.raw:
        write_raw(folder, raw, prompts=raw.values, background=raw.background, norm=raw.multiplier)
    if outcome.truth is not None:
        write_nifti(folder / TRUTH, outcome.truth)
        write_preview(folder / PREVIEW, outcome.moved or outcome.truth, "The activity over the scan")
    if outcome.moved is not None:
        write_nifti(folder / _MOVED, outcome.moved)

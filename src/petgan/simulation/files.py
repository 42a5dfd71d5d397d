"""What the two simulation commands write."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from petgan import __version__
from petgan.core.geometry import Array
from petgan.core.options import spelled
from petgan.core.sinogram import Sinogram
from petgan.io.scans.stir import write_stir
from petgan.simulation.kinetics import input_function

RECORD_VERSION = 1
SINOGRAM, TRUTH, PREVIEW = "sinogram.hs", "truth.nii.gz", "preview.png"
_BOLUS_S = 180  # blood is sampled each second for so long


def write_raw(folder: Path, prompts: Sinogram, **terms: Array | None) -> None:
    """The prompts, and the corrections that `reconstruct` takes with them."""
    bare = replace(prompts, info=replace(prompts.info, corrections=frozenset()), multiplier=None, background=None)
    write_stir(folder / "prompts.hs", bare)
    for name, term in terms.items():
        if term is not None:
            write_stir(
                folder / f"{name}.hs", Sinogram(np.broadcast_to(term, bare.values.shape), bare.geometry, bare.info)
            )


def write_blood(folder: Path, end_s: float, scale: float, units: str) -> None:
    """The input function in the truth's units, as a BIDS blood recording."""
    times_s = np.unique(np.concatenate([np.arange(min(_BOLUS_S, end_s)), np.arange(0, end_s, 10), [end_s]]))
    names = ("time", "plasma_radioactivity", "whole_blood_radioactivity")
    rows = np.column_stack([times_s, *[scale * input_function(times_s / 60)] * 2])
    np.savetxt(folder / "blood.tsv", rows, "%.7g", "\t", header="\t".join(names), comments="")
    sidecar = {"PlasmaAvail": True, "WholeBloodAvail": True, "MetaboliteAvail": False, "DispersionCorrected": True}
    columns = {name: {"Units": units if name != "time" else "s"} for name in names}
    (folder / "blood.json").write_text(json.dumps(sidecar | columns, indent=2) + "\n", encoding="utf-8")


def write_record(path: Path, source: Path, subject: str | None, notes: Iterable[str], **facts: Any) -> dict[str, Any]:
    """JSON with no date and no folder, so that a run gives the same bytes anywhere. A subject replaces files' names."""

    def plain(item: Any) -> Any:
        if is_dataclass(item) and not isinstance(item, type):
            return asdict(item)
        return subject or item.name if isinstance(item, Path) else item.item()

    record = {"source": plain(source), **facts, "notes": [spelled(note) for note in dict.fromkeys(notes)]}
    text = json.dumps({"version": RECORD_VERSION, "petgan": __version__, **record}, indent=2, default=plain)
    path.write_text(text, encoding="utf-8")
    return record

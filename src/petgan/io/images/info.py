"""What petgan understands of an image or a DICOM folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from petgan.core.errors import PetganError
from petgan.io.images.dicom_files import Slice, all_series
from petgan.io.images.registry import format_of, open_image
from petgan.io.images.stored import StoredImage, decoding


def describe_dicom(path: Path) -> dict[str, Any]:
    """Plain values, fit for JSON: every series in brief, and in full the one that the commands would read.

    No patient's name or ID is among them.
    """
    found = all_series(path)
    facts: dict[str, Any] = {"kind": "DICOM image", "series": [_brief(slices) for slices in found], "obstacles": []}
    pet = [slices for slices in found if slices[0].text("Modality") == "PT"]
    if len(chosen := pet or found) > 1:
        return facts | {"notes": ["Choose a series with `series`, or give one of its files."]}
    try:
        stored, first = open_image(path, modality=chosen[0][0].text("Modality"), gaps=True), chosen[0][0]
    except PetganError as error:
        return facts | {"notes": [f"It cannot be read: {error}"]}
    matrix = first.header.Columns, first.header.Rows, len(chosen[0]) // stored.frames
    return facts | _described(stored, matrix, bool(pet))


def describe_image(path: Path) -> dict[str, Any]:
    """The same for an image in one file. Nothing for any other file, or for one that may as well be a scan."""
    if not (known := format_of(path)) or known.name in ("Interfile", "DICOM"):
        return {}
    stored, facts = open_image(path), {"kind": f"{known.name} image", "obstacles": []}
    with decoding(path):
        return facts | _described(stored, stored.load(0).shape[::-1], True)


def _described(stored: StoredImage, matrix: Sequence[int], is_pet: bool) -> dict[str, Any]:
    known, dosing, notes = stored.facts, stored.dosing(0)[0], list(stored.facts.notes)
    try:
        suv_factor = dosing.suv_factor(stored.units)
    except PetganError as reason:
        suv_factor = None
        notes += [f"SUV cannot be computed: {reason}."] * is_pet
    return {
        "scanner": known.scanner,
        "reconstruction": known.reconstruction,
        "matrix": list(map(int, matrix)),
        "voxel_mm": [round(float((column**2).sum() ** 0.5), 6) for column in stored.affine_lps[:3, :3].T],
        "units": stored.units,
        "frames": stored.frames,
        "frame_starts_s": stored.starts_s and list(stored.starts_s),
        "frame_durations_s": stored.durations_s and list(stored.durations_s),
        "decay_corrected": known.decay_corrected,
        "reference_time": known.reference_time and known.reference_time.isoformat(),
        "half_life_s": known.half_life_s,
        "injected_bq": dosing.dose_bq or None,
        "injection_to_scan_s": dosing.delay_s,
        "weight_kg": dosing.weight_kg,
        "suv_factor": suv_factor,
        "notes": [*notes, *dosing.notes],
    }


def _brief(slices: list[Slice]) -> str:
    number, kind, description = map(slices[0].text, ("SeriesNumber", "Modality", "SeriesDescription"))
    return f"{number or '-'}: {kind} '{description}' ({len(slices)} slices)"

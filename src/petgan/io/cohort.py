"""`cohort.csv`: what became of each scan by each method. It marks a folder as a cohort's, which later runs add to."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from petgan.core.errors import PetganError
from petgan.core.naming import RECORD, folder_name
from petgan.core.options import spelled
from petgan.io.atomic import is_intact, listed, output_file, read_json
from petgan.io.tables import read_cells, write_csv

VERSION = 1
SIDECAR, IMAGE = "image.json", "image.nii.gz"
_COLUMNS = ("subject", "method", "status", "misfit", "folder", "source", "message", "record_version")
_HEADINGS = {name: name.replace("_", "") for name in _COLUMNS}
_OWN = ("psf_fwhm_mm", "device")  # the settings of version 0.1 that vary from scan to scan
_WAIT_S = 60  # for other runs that add to the same cohort


class Status(StrEnum):
    DONE = "done"
    KEPT = "kept"  # an earlier run finished it
    FAILED = "failed"
    PENDING = "pending"  # only in the record, of a run that is under way or was stopped


@dataclass(frozen=True)
class Outcome:
    """What became of one scan by one method."""

    source: Path
    subject: str
    method: str
    folder: Path
    status: Status
    message: str = ""  # why it failed
    summary: dict[str, Any] | None = None  # as in `image.json`

    @property
    def settings(self) -> dict[str, Any]:
        """What must agree, on the keys that both have, before two results of a method are pooled."""
        facts = self.summary or {}
        if "Provenance" in facts:
            return dict(facts["Provenance"]["SharedSettings"])
        stated = {name: value for name, value in facts.get("Settings", {}).items() if name not in _OWN}
        return {"version": "0.1"} | stated | {"weights": facts.get("Weights", {}).get("SHA256")}


def read_cohort(out: Path) -> list[Outcome]:
    """The results in `out`, or none if it is no cohort's. Only those that are current and whole have a `summary`."""
    found = []
    for entry in read_record(out):
        files = listed(entry.folder / SIDECAR)
        whole = is_intact(entry.folder / IMAGE, files[IMAGE]) if IMAGE in files else (entry.folder / IMAGE).is_file()
        if entry.status == Status.PENDING and entry.summary:  # it may be the result that was to be replaced
            whole &= (entry.folder / SIDECAR).stat().st_mtime >= (out / RECORD).stat().st_mtime
        if entry.status == Status.FAILED:
            entry = replace(entry, summary=None)
        elif not (entry.summary and whole):
            message = "It is unfinished, missing or damaged. Run the reconstruction again."
            entry = replace(entry, status=Status.FAILED, message=message, summary=None)
        found.append(entry)
    return found


def differences(results: Iterable[tuple[str, dict[str, Any]]]) -> dict[str, str]:
    """From pairs of a method and its `settings`: for each method that has several, one that differs, in words."""
    seen: dict[tuple[str, str], Any] = {}
    found: dict[str, str] = {}
    for method, settings in results:
        for name, value in settings.items():
            if (first := seen.setdefault((method.casefold(), name), value)) != value:
                pair = " and ".join("the default" if item is None else f"{item!s:.20}" for item in (first, value))
                found.setdefault(method, f"`{name}` differs ({pair})")
    return found


def read_record(out: Path) -> list[Outcome]:
    """The record's rows, and any results that it lacks, each with the sidecar that its folder holds."""
    if not (out / RECORD).is_file():
        return []
    found = {}
    try:
        for row in read_cells(out / RECORD, _HEADINGS).rows.values():
            folder, source, status = out / row["folder"], Path(row["source"]), Status(row["status"])
            if ".." in Path(row["folder"]).parts or Path(row["folder"]).anchor:
                raise ValueError(folder)
            if ((deeper := folder / folder_name(row["method"])) / SIDECAR).exists():  # it made room for another method
                folder = deeper
            facts = read_json(folder / SIDECAR) or None
            found[folder] = Outcome(source, row["subject"], row["method"], folder, status, row["message"], facts)
    except (PetganError, KeyError, ValueError) as error:
        message = "is not the record that petgan keeps there. Rename it, or give another `out`."
        raise PetganError(f"{out / RECORD}: {message}") from error
    for folder in sorted(path.parent for depth in ("[!.]*", "[!.]*/[!.]*") for path in out.glob(f"{depth}/{SIDECAR}")):
        if folder not in found and {"Subject", "Method"} <= (keys := read_json(folder / SIDECAR)).keys():
            source = Path(keys.get("Source", ""))
            found[folder] = Outcome(source, keys["Subject"], keys["Method"], folder, Status.KEPT, "", keys)
    return [entry for entry in found.values() if entry.folder.is_dir() or entry.status not in ("done", "kept")]


def update_record(out: Path, outcomes: Iterable[Outcome]) -> None:
    """Replace the rows of these outcomes, and keep other runs' rows."""
    with output_file(out / RECORD, overwrite=True, wait_s=_WAIT_S) as path:
        if (out / RECORD).is_file() and tuple(read_cells(out / RECORD, _HEADINGS).header) != _COLUMNS:
            raise PetganError(f"{out / RECORD}: its columns were changed. Keep your own in a copy, and restore these.")
        rows = {}
        for o in (*read_record(out), *outcomes):
            misfit = None if o.status in (Status.FAILED, Status.PENDING) else (o.summary or {}).get("DataMisfit")
            texts = (o.subject, o.method, o.source.name, " ".join(spelled(o.message).split()))
            # A file's name need not be valid Unicode.
            subject, method, source, message = (text.encode(errors="replace").decode() for text in texts)
            folder = f"./{o.folder.relative_to(out).as_posix()}"
            rows[subject, method] = [subject, method, o.status.value, misfit, folder, source, message, VERSION]
        write_csv(path, _COLUMNS, rows.values())

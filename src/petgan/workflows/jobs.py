"""Planning a run: which scans there are, what each is called, where its results go, and what they are made from."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from petgan import __version__
from petgan.core.errors import PetganError
from petgan.core.naming import distinct_subjects, folder_name
from petgan.core.overrides import Overrides
from petgan.corrections.scan import identify
from petgan.corrections.scan import input_files as scan_files
from petgan.io.atomic import checksum
from petgan.io.cohort import SIDECAR, Outcome, Status, differences, read_record
from petgan.io.manifest import is_manifest, read_manifest
from petgan.networks.sources import locate
from petgan.recon.methods import Method, uses
from petgan.workflows.reconstruct_options import ReconstructOptions

CHECKED_BYTES = 2**28  # a larger input is known by its size and time, as reading it twice would slow the run
# These describe one scan, as files and geometry do. All other options must agree among the results of a method.
_OWN = {"like_frame", "calibration", "mu_scale", "mu_shift_mm", "keep_seed", "turns"}
_OF_ONE_PATIENT = ("subject", "like", "weight_kg", "dose_mbq", "injection_time", "scan_start")
_OWN |= {"reference_frame", "uptake_min", *_OF_ONE_PATIENT, *Overrides.declared()}
_OWN_IN_MANIFEST = {"psf_fwhm_mm", "frames", "keep"}
_AT_DOSE = "-keep-"  # between a method's name and its fraction of the counts
_NO_EFFECT = {"device", "label", "weights_sha256", "mu_check"}


@dataclass(frozen=True)
class Task:
    """One scan by one method."""

    source: Path
    subject: str
    options: ReconstructOptions
    folder: Path
    provenance: dict[str, Any]  # hashes and settings, by which a later run knows the result

    def outcome(self, status: Status, message: str = "", summary: dict[str, Any] | None = None) -> Outcome:
        return Outcome(self.source, self.subject, self.options.method_name, self.folder, status, message, summary)


Job = Sequence[Task]  # the tasks that share one reading of a scan


def plan(
    sources: Sequence[Path],
    out: Path,
    options: ReconstructOptions,
    methods: Sequence[str] = (),
    overwrite: bool = False,
    keeps: Sequence[float] = (),
) -> list[Job]:
    """Results go to `out`, under the subject if there are several scans, and under the method if there are several."""
    variants = list(dict.fromkeys(options.updated({"method": m}).method for m in methods or [options.method]))
    options = options.updated({"keep": keeps[0]}) if keeps else options
    digest, weights = cache(_file_digest), cache(lambda spec, sha256: locate(spec, sha256).sha256)
    earlier, scans = read_record(out), _scans(sources, options, digest)
    for name in _OF_ONE_PATIENT:
        if (vars(options) | vars(options.load))[name] and len(scans) > 1:
            raise PetganError(f"`{name}`: would file several scans as one patient. Use a manifest's column for it.")
    if len(variants) > 1 and any(scan.options.label for scan in scans):
        raise PetganError("`label`: names one method, but there are several. Run them one by one.")
    fractions = list(dict.fromkeys(options.updated({"keep": keep}).load.keep for keep in keeps or [options.load.keep]))
    if len(fractions) > 1 and any("keep" in scan.provenance["SharedSettings"] for scan in scans):
        raise PetganError("`keep`: has several fractions, and the manifest has a column for it. Give one of the two.")
    held = {o.method: o.settings.get("keep", 1) for o in earlier if o.summary and (len(fractions) > 1 or not overwrite)}
    held |= {o.method: None for o in earlier if _AT_DOSE in o.method}
    jobs = [
        [_task(_at_dose(scan, method, keep, len(fractions) > 1, held), weights) for method in variants]
        for scan in _named(scans, earlier, out)
        for keep in fractions
    ]
    tasks = [task for job in jobs for task in job]
    _refuse_pooling(tasks, earlier, out, overwrite)
    several = len(scans) > 1 or any(map(is_manifest, sources))
    by_subject, by_method = _levels(out, earlier, several, {task.options.method_name for task in tasks})

    def placed(task: Task) -> Task:
        parts = [task.subject] * by_subject + [task.options.method_name] * by_method
        return replace(task, folder=out.joinpath(*map(folder_name, parts)))

    return [list(map(placed, job)) for job in jobs]


def input_files(source: Path, options: ReconstructOptions) -> list[Path]:
    """Every file that a reconstruction reads, but for the weights."""
    found = [source]
    with suppress(PetganError, OSError):  # reading it will say why, without stopping the other scans
        found = list(scan_files(source, options.load))
    if like := options.like:
        found += sorted(like.rglob("*")) if like.is_dir() else [like]
    return found


def _scans(sources: Sequence[Path], options: ReconstructOptions, digest: Callable[[Path], str]) -> list[Task]:
    """Each scan once, though a wildcard may have named both its header and its data. `subject` holds its own name."""
    scans: dict[object, Task] = {}
    for source in sources:
        for path, own, columns in read_manifest(source, options) if is_manifest(source) else [(source, options, ())]:
            name, files = path.name.partition(".")[0] or "scan", [path]
            with suppress(PetganError, OSError):
                found = identify(path)
                name, files = found.name, list(found.files)
            selection = (own.load.frames, own.load.keep if "keep" in columns else 1.0, own.load.keep_seed)
            provenance = {
                "Place": _hash(files[0].resolve(), selection),
                "Data": _hash(name, [digest(file) for file in files], selection),
                "Inputs": _hash([digest(file) for file in input_files(files[0], own)]),
                "SharedSettings": _OWN_IN_MANIFEST.intersection(columns),
            }
            scans.setdefault((files[0].resolve(), own), Task(path, name, own, Path(), provenance))
    if not scans:
        raise PetganError("There is no scan to reconstruct. Name a sinogram or a manifest.")
    return list(scans.values())


def _named(scans: list[Task], earlier: Sequence[Outcome], out: Path) -> list[Task]:
    """A scan that the cohort holds keeps its subject, even if it has moved, and no other scan takes that subject."""
    known = {o.subject: o.summary for o in earlier if o.summary and "Provenance" in o.summary}
    given, taken = [scan.options.subject for scan in scans], set(known)
    unclaimed = {subject: facts["Provenance"] for subject, facts in known.items() if subject not in given}
    for key in ("Place", "Data"):
        holders: dict[str, list[str]] = {}
        for subject, provenance in unclaimed.items():
            holders.setdefault(provenance[key], []).append(subject)
        for n, scan in enumerate(scans):
            subjects = holders.get(scan.provenance[key], [])
            if key == "Place" and subjects and scan.options.subject and scan.options.subject not in known:
                raise PetganError(
                    f"{scan.source}: is in {out} already, as '{subjects[0]}', and would count twice. "
                    "Give it that subject, or another `out`."
                )
            if subjects and not given[n]:
                given[n] = subject = subjects.pop(0)
                del unclaimed[subject]
                if "Source" not in known[subject]:  # it was coded, and stays so
                    scans[n] = replace(scan, options=replace(scan.options, subject=subject))
    names = distinct_subjects([scan.source for scan in scans], [scan.subject for scan in scans], given, taken)
    return [replace(scan, subject=name) for scan, name in zip(scans, names, strict=True)]


def _at_dose(scan: Task, method: Method, keep: float, several: bool, held: Mapping[str, float | None]) -> Task:
    """Where a cohort has a method at several fractions, each is a method. `held` gives those of its earlier results."""
    options = replace(scan.options, method=method)
    if "keep" in scan.provenance["SharedSettings"]:  # the manifest gives each scan its own
        return replace(scan, options=options)
    plain, name = options.method_name, f"{options.method_name}{_AT_DOSE}{keep:.12g}"
    several |= any(other.startswith(plain + _AT_DOSE) for other in held)
    renamed = name in held or (held[plain] != keep if plain in held else several and keep < 1)
    return replace(scan, options=options.updated({"keep": keep, "label": name if renamed else options.label}))


def _task(scan: Task, weights: Callable[[str | None, str | None], str]) -> Task:
    options, method = scan.options, scan.options.method
    declared = {
        name: d for name, d in options.declared(options).items() if uses(method, name) and name not in _NO_EFFECT
    }
    values = {name: bool(d.value) if d.kind is Path else d.value for name, d in declared.items() if name != "subject"}
    values |= {"weights": weights(options.weights, options.weights_sha256)} if "weights" in values else {}
    values = json.loads(json.dumps({"version": __version__} | values, default=str))
    own = _OWN | scan.provenance["SharedSettings"] | {name for name, d in declared.items() if d.kind is Path}
    shared = {name: value for name, value in values.items() if name not in own}
    stamp = _hash(scan.provenance["Inputs"], scan.subject, values)
    return replace(scan, options=options, provenance=scan.provenance | {"SharedSettings": shared, "Stamp": stamp})


def _refuse_pooling(tasks: Sequence[Task], earlier: Sequence[Outcome], out: Path, overwrite: bool) -> None:
    replaced = {(task.subject, task.options.method_name) for task in tasks if overwrite}
    asked = {task.options.method_name.casefold() for task in tasks}
    staying = (o for o in earlier if o.summary and o.status != Status.FAILED and (o.subject, o.method) not in replaced)
    settings = [(o.method, o.settings) for o in staying if o.method.casefold() in asked]
    settings += [(task.options.method_name, task.provenance["SharedSettings"]) for task in tasks]
    for method, difference in differences(settings).items():
        raise PetganError(
            f"{out}: would hold results of other settings under one name, '{method}': {difference}. Name the new "
            "settings with `label`, give another `out`, or redo every scan with `overwrite=True`."
        )


def _levels(out: Path, earlier: Sequence[Outcome], several: bool, methods: Collection[str]) -> tuple[bool, bool]:
    """Whether subjects and methods get subfolders. A cohort keeps its levels, and gains one for a second method."""
    held = [o for o in earlier if o.folder.is_dir()]
    if not held and not (out / SIDECAR).exists():
        return several, len(methods) > 1
    both = any(o.folder.parent != out for o in held)
    by_method = both or (bool(held) and all(o.folder.name == folder_name(o.method) for o in held))
    by_subject = both or (bool(held) and not by_method)
    if (several and not by_subject) or (len(methods) > 1 and not held):
        what = "scan" if several else "method"
        raise PetganError(f"{out}: holds results of one {what}, with no subfolder for others. Give another `out`.")
    return by_subject, by_method or (by_subject and len({*methods, *(o.method for o in held)}) > 1)


def _file_digest(path: Path) -> str:
    with suppress(OSError):
        if (status := path.stat()).st_size > CHECKED_BYTES:
            return f"{status.st_size} {status.st_mtime_ns}"
        return checksum(path) if path.is_file() else ""
    return ""


def _hash(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]

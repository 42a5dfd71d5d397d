"""Running jobs to their folders: one scan or many, with reading and writing overlapped with computing."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Event

from petgan.core.errors import PetganError, explain
from petgan.core.naming import RECORD, folder_name
from petgan.core.progress import Progress, part
from petgan.io.atomic import RIVAL, check_folder, contents, is_intact, listed, move_result, read_json, recover
from petgan.io.cohort import SIDECAR, Outcome, Status, read_record, update_record
from petgan.io.sidecar import unlisted_files
from petgan.workflows.jobs import Job, Task, plan
from petgan.workflows.reconstruct import Prepared, engine, prepare, solve
from petgan.workflows.reconstruct_options import ReconstructOptions
from petgan.workflows.result import Result

Report = Callable[[Outcome], None]
_STALE = "holds a result of other data or options. Give another `out`, or add `overwrite=True`."
_WITHHELD = "The cause may name an input, so it is only printed. Run the command again to see it."


def reconstruct_cohort(
    sources: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    options: ReconstructOptions | None = None,
    *,
    methods: Sequence[str] = (),
    keeps: Sequence[float] = (),
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
    report: Report | None = None,
) -> list[Outcome]:
    """Reconstruct scans and manifests into `out` by each of `methods`, as `petgan reconstruct` does.

    With several fractions in `keeps`, each method runs on each, under a name such as `gan-keep-0.25`.
    A scan that fails gives a failed outcome and the rest go on. Results that an earlier run finished are kept.
    `report` is called with each outcome as it is settled.
    """
    folder, methods = Path(out), [methods] if isinstance(methods, str) else methods
    paths = [Path(sources)] if isinstance(sources, str | os.PathLike) else [Path(source) for source in sources]
    for place in (folder, *(entry.folder for entry in read_record(folder))):
        recover(place)
    jobs = plan(paths, folder, options or ReconstructOptions(), methods, overwrite, keeps)
    tasks = {task.folder: task for job in jobs for task in job}
    outcomes = {place: task.outcome(Status.PENDING) for place, task in tasks.items()}
    check_folder(folder, overwrite or (folder / RECORD).is_file())
    if any(len(place.relative_to(folder).parts) > 1 for place in tasks):
        for entry in read_record(folder):
            if entry.folder.parent == folder:
                move_result(entry.folder, folder_name(entry.method), SIDECAR, unlisted_files)

    def settle(outcome: Outcome) -> None:
        outcomes[outcome.folder] = outcome
        if report:
            report(outcome)

    def record() -> None:
        if folder not in outcomes:
            update_record(folder, (_coded(o) if tasks[o.folder].options.subject else o for o in outcomes.values()))

    jobs = [left for job in jobs if (left := unfinished(job, overwrite, settle))]
    record()
    try:
        if scheduler and jobs:
            from petgan.workflows.cluster import run_on_cluster

            run_on_cluster(jobs, run_remotely, overwrite, scheduler, settle, progress)
        else:
            run_jobs(jobs, overwrite, settle, progress)
    finally:
        if jobs:
            record()
    return list(outcomes.values())


def unfinished(job: Job, overwrite: bool, report: Report) -> Job:
    """The tasks that are left, without those that are finished and whole, or whose folders hold another result."""
    left = []
    for task in job:
        files = {} if overwrite else listed(task.folder / SIDECAR)
        if not (overwrite or _may_replace(task)):
            report(task.outcome(Status.FAILED, f"{task.folder}: {_STALE}"))
        elif files and all(is_intact(task.folder / name, total) for name, total in files.items()):
            report(task.outcome(Status.KEPT, summary=read_json(task.folder / SIDECAR)))
        else:
            left.append(task)
    return left


def run_jobs(jobs: Sequence[Job], overwrite: bool, report: Report, progress: Progress | None = None) -> None:
    """While one scan is computed, the next is read and the last is written. No more than those three are held."""
    stopping = Event()

    def read(job: Job, told: Progress | None = None) -> Prepared | str:
        def advance(fraction: float) -> None:
            if stopping.is_set():
                raise CancelledError
            if told:
                told(fraction)

        task = job[0]
        spill = next(folder for folder in (task.folder, *task.folder.absolute().parents) if folder.is_dir())
        try:
            return prepare(task.source, task.options, advance, [one.options.method for one in job], spill, task.subject)
        except Exception as error:
            return _message(task, error)

    def write(task: Task, result: Result) -> None:
        try:
            if not (overwrite or _may_replace(task)):
                raise PetganError(f"{task.folder}: {RIVAL}")
            result.save(task.folder, bool(contents(task.folder)), {"Provenance": task.provenance})
        except Exception as error:
            report(task.outcome(Status.FAILED, _message(task, error)))
        else:
            report(task.outcome(Status.DONE, summary=result.summary))

    reading: Future[Prepared | str] | None = None
    writing: Future[None] | None = None
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        try:
            for number, job in enumerate(jobs):
                told = part(progress, number / len(jobs), (number + 1) / len(jobs))
                scan, reading = reading.result() if reading else read(job, part(told, 0, 0.2)), None
                if isinstance(scan, str):
                    for task in job:
                        report(task.outcome(Status.FAILED, scan))
                    continue
                for task in job:
                    engine(task.options)  # no device or bad weights would fail every scan, so they end the run
                if number + 1 < len(jobs):
                    reading = reader.submit(read, jobs[number + 1])
                for n, task in enumerate(job):
                    try:
                        result = solve(scan, task.options, part(part(told, 0.2, 1), n / len(job), (n + 1) / len(job)))
                    except Exception as error:
                        report(task.outcome(Status.FAILED, _message(task, error)))
                        continue
                    if writing:
                        writing.result()
                    writing = writer.submit(write, task, result)
                    del result
            if writing:
                writing.result()
        finally:
            stopping.set()


def run_remotely(job: Job, overwrite: bool) -> list[Outcome]:
    outcomes: list[Outcome] = []
    left = unfinished(job, overwrite, outcomes.append)  # a lost worker may have finished some of it
    run_jobs([left] if left else [], overwrite, outcomes.append)
    return outcomes


def _may_replace(task: Task) -> bool:
    """Whether the folder holds no result but this very one, or one that has lost its sidecar."""
    sidecar = read_json(task.folder / SIDECAR)
    return not sidecar or sidecar.get("Provenance", {}).get("Stamp") == task.provenance["Stamp"]


def _coded(outcome: Outcome) -> Outcome:
    """For the record. A damaged header can name files that no list holds, so only a known message is safe."""
    safe = (f"Its folder: {text}" for text in (_STALE, RIVAL) if outcome.message.endswith(text))
    message = outcome.message and next(safe, _WITHHELD)
    return replace(outcome, source=Path(), message=message)


def _message(task: Task, error: Exception) -> str:
    text = explain(error)
    return text if isinstance(error, PetganError) or task.source.name in text else f"{task.source}: {text}"

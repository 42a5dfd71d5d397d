"""Running jobs to their folders: one scan or many, with reading and writing overlapped with computing."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Any

from petgan.core.errors import PetganError, explain
from petgan.core.naming import RECORD
from petgan.core.progress import Progress, part
from petgan.io.atomic import check_folder, recover, contents
from petgan.workflows.jobs import Job, Task, plan
from petgan.workflows.reconstruct import Prepared, engine, prepare, solve
from petgan.workflows.reconstruct_options import ReconstructOptions
from petgan.workflows.record import Outcome, Status, update_record
from petgan.workflows.result import Result

Report = Callable[[Outcome], None]


def reconstruct_cohort(
    sources: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    options: ReconstructOptions | None = None,
    *,
    methods: Sequence[str] = (),
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
    report: Report | None = None,
) -> list[Outcome]:
    """Reconstruct scans and manifests into `out` by each of `methods`, as `petgan reconstruct` does.

    A scan that fails gives a failed outcome and the rest go on. Results that an earlier run finished are kept.
    `report` is called with each outcome as it is settled.
    """
    folder = Path(out)
    paths = [Path(sources)] if isinstance(sources, str | os.PathLike) else [Path(source) for source in sources]
    jobs = plan(paths, folder, options or ReconstructOptions(), [methods] if isinstance(methods, str) else methods)
    outcomes = {task.folder: outcome_of(job, task, Status.PENDING) for job in jobs for task in job.tasks}
    cohort = folder not in outcomes
    check_folder(folder, overwrite or (folder / RECORD).is_file())

    def settle(outcome: Outcome) -> None:
        outcomes[outcome.folder] = outcome
        if report:
            report(outcome)

    jobs = [job for job in (unfinished(job, overwrite, settle) for job in jobs) if job.tasks]
    if cohort:
        update_record(folder, outcomes.values())
    try:
        if scheduler and jobs:
            from petgan.workflows.cluster import run_on_cluster

            run_on_cluster(jobs, overwrite, scheduler, settle, progress)
        else:
            run_jobs(jobs, overwrite, settle, progress)
    finally:
        if cohort and jobs:
            update_record(folder, outcomes.values())
    return list(outcomes.values())


def outcome_of(job: Job, task: Task, status: Status, message: str = "", summary: Any = None) -> Outcome:
    options = task.options
    return Outcome(job.source, options.subject or "", options.method_name, task.folder, status, message, summary)


def unfinished(job: Job, overwrite: bool, report: Report) -> Job:
    """The job without the tasks that are finished already, or whose folders hold something else."""
    left = []
    for task in job.tasks:
        earlier = None if overwrite else task.earlier_result()
        if earlier and task.has_images:
            recover(task.folder)
            report(outcome_of(job, task, Status.KEPT, summary=earlier))
        elif not (overwrite or earlier) and contents(task.folder):
            message = f"{task.folder}: holds a result of other data or options. Give another -o, or add --overwrite."
            report(outcome_of(job, task, Status.FAILED, message))
        else:
            left.append(task)
    return replace(job, tasks=tuple(left))


def run_jobs(jobs: Sequence[Job], overwrite: bool, report: Report, progress: Progress | None = None) -> None:
    """While one scan is computed, the next is read and the last is written. No more than those three are held."""
    stopping = Event()

    def read(job: Job, told: Progress | None = None) -> Prepared | str:
        def advance(fraction: float) -> None:
            if stopping.is_set():
                raise CancelledError
            if told:
                told(fraction)

        try:
            return prepare(job.source, job.tasks[0].options, advance)
        except Exception as error:
            return _message(job, error)

    def write(job: Job, task: Task, result: Result) -> None:
        try:
            result.save(task.folder, overwrite or bool(task.earlier_result()), task.stamp)
        except Exception as error:
            report(outcome_of(job, task, Status.FAILED, _message(job, error)))
        else:
            report(outcome_of(job, task, Status.DONE, summary=result.summary))

    reading: Future[Prepared | str] | None = None
    writing: Future[None] | None = None
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        try:
            for number, job in enumerate(jobs):
                told = part(progress, number / len(jobs), (number + 1) / len(jobs))
                scan, reading = reading.result() if reading else read(job, part(told, 0, 0.2)), None
                if isinstance(scan, str):
                    for task in job.tasks:
                        report(outcome_of(job, task, Status.FAILED, scan))
                    continue
                for task in job.tasks:
                    engine(task.options)  # no device or bad weights would fail every scan, so they end the run
                if number + 1 < len(jobs):
                    reading = reader.submit(read, jobs[number + 1])
                for n, task in enumerate(job.tasks):
                    share = part(part(told, 0.2, 1), n / len(job.tasks), (n + 1) / len(job.tasks))
                    try:
                        result = solve(scan, task.options, share, spill=_nearest_folder(task.folder))
                    except Exception as error:
                        report(outcome_of(job, task, Status.FAILED, _message(job, error)))
                        continue
                    if writing:
                        writing.result()
                    writing = writer.submit(write, job, task, result)
                    del result
            if writing:
                writing.result()
        finally:
            stopping.set()


def _message(job: Job, error: Exception) -> str:
    text = explain(error)
    return text if isinstance(error, PetganError) or job.source.name in text else f"{job.source}: {text}"


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.is_dir())

"""The same jobs on Dask workers that share a file system with the command."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from petgan.core.errors import PetganError, explain
from petgan.core.progress import Progress
from petgan.workflows.cohort import Report, outcome_of, run_jobs, unfinished
from petgan.workflows.jobs import Job, anchored
from petgan.workflows.record import Outcome, Status

CONNECT_TIMEOUT_S = 15


def run_on_cluster(
    jobs: Sequence[Job], overwrite: bool, scheduler: str, report: Report, progress: Progress | None = None
) -> None:
    """One Dask task to a scan. Dask gives the scans of a lost worker to another, and waits if there is none yet."""
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise PetganError("--scheduler: Dask is not installed. Run: pip install 'dask[distributed]'") from None
    where = "scheduler_file" if scheduler.lower().endswith(".json") else "address"
    try:
        if where == "scheduler_file":
            _await_file(Path(scheduler))
        client = Client(**{where: scheduler}, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PetganError(
            f"--scheduler {scheduler}: no Dask scheduler answers. Start one, and give its address or scheduler file."
        ) from error
    with client:
        futures = {client.submit(_work, anchored(job), overwrite, pure=False): job for job in jobs}
        for done, future in enumerate(as_completed(list(futures), loop=client.loop), 1):
            job = futures[future]
            try:
                remote = {outcome.method: outcome for outcome in future.result()}
                outcomes = [
                    replace(remote[t.options.method_name], source=job.source, folder=t.folder) for t in job.tasks
                ]
            except Exception as error:
                outcomes = [outcome_of(job, task, Status.FAILED, _why(job, error)) for task in job.tasks]
            for outcome in outcomes:
                report(outcome)
            if progress:
                progress(done / len(jobs))


def _await_file(path: Path) -> None:
    """A scheduler that was started a moment ago is still to write it. Dask itself would wait without end."""
    deadline = time.monotonic() + CONNECT_TIMEOUT_S
    while not path.exists():
        if time.monotonic() > deadline:
            raise FileNotFoundError(path)
        time.sleep(0.1)


def _work(job: Job, overwrite: bool) -> list[Outcome]:
    outcomes: list[Outcome] = []
    left = unfinished(job, overwrite, outcomes.append)  # a lost worker may have finished some of it
    run_jobs([left] if left.tasks else [], overwrite, outcomes.append)
    return outcomes


def _why(job: Job, error: Exception) -> str:
    if isinstance(error, PetganError):
        return explain(error)
    return f"{job.source}: the cluster lost it ({type(error).__name__}). Check the workers' logs and memory, and rerun."

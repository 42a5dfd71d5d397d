"""The same jobs on Dask workers that share a file system with the command."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from petgan.core.errors import PetganError
from petgan.core.progress import Progress
from petgan.io.cohort import Outcome, Status
from petgan.networks.sources import shipped_weights
from petgan.workflows.jobs import Job, Task

CONNECT_TIMEOUT_S = 15


def run_on_cluster(
    jobs: Sequence[Job],
    work: Callable[[Job, bool], list[Outcome]],
    overwrite: bool,
    scheduler: str,
    report: Callable[[Outcome], None],
    progress: Progress | None = None,
) -> None:
    """One Dask task to a scan. Dask gives the scans of a lost worker to another, and waits if there is none yet."""
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise PetganError("`scheduler`: Dask is not installed. Run: pip install 'dask[distributed]'") from None
    where = "scheduler_file" if scheduler.lower().endswith(".json") else "address"
    try:
        if where == "scheduler_file":
            _await_file(Path(scheduler))
        client = Client(**{where: scheduler}, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PetganError(
            f"`scheduler` {scheduler}: no Dask scheduler answers. Start one, and give its address or scheduler file."
        ) from error
    with client:
        futures = {client.submit(work, list(map(_anchored, job)), overwrite, pure=False): job for job in jobs}
        for done, future in enumerate(as_completed(list(futures), loop=client.loop), 1):
            job = futures[future]
            try:
                remote = {outcome.method: outcome for outcome in future.result()}
                outcomes = [replace(remote[t.options.method_name], source=t.source, folder=t.folder) for t in job]
            except Exception as error:
                outcomes = [task.outcome(Status.FAILED, _why(task, error)) for task in job]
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


def _anchored(task: Task) -> Task:
    """With absolute paths, for a worker that has another working folder."""
    paths: dict[str, Path] = {name: value for name, value in task.options.given().items() if isinstance(value, Path)}
    if (weights := task.options.weights) and weights not in shipped_weights() and os.path.exists(weights):  # noqa: PTH110
        paths["weights"] = Path(weights)
    options = task.options.updated({name: path.absolute() for name, path in paths.items()})
    return replace(task, source=task.source.absolute(), folder=task.folder.absolute(), options=options)


def _why(task: Task, error: Exception) -> str:
    lost = f"the cluster lost it ({type(error).__name__}). Check the workers' logs and memory, and rerun."
    return str(error) if isinstance(error, PetganError) else f"{task.source}: {lost}"

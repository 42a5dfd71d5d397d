"""Timing whole processes on Linux or macOS, and printing the figures as Markdown.

This module imports nothing heavy: a child's peak memory starts from its parent's.
"""

import argparse
import compileall
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
PETGAN = (sys.executable, "-m", "petgan")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
METHODS = ("gan", "osem", "osem-psf", "fbp")
PSF_FWHM_MM = 4.4


class Timing(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float

    @property
    def cells(self):
        return f"{self.wall_s:.2f}", f"{self.cpu_s:.2f}", f"{self.peak_mb:.0f}"


def parser(description, repeats):
    arguments = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("--repeats", type=int, default=repeats, help="runs of each command; the median is shown")
    arguments.add_argument("--work", type=Path, help="keep the simulated scans here for the next run")
    return arguments


@contextmanager
def workspace(folder):
    """Print the conditions, and yield a folder. petgan is byte-compiled first, as pip does on installing it."""
    compileall.compile_dir(Path(find_spec("petgan").origin).parent, quiet=1)
    names = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    processor = next((line.partition(": ")[2] for line in names if "model name" in line), platform.processor())
    print(f"{processor}, {CORES} cores; Python {platform.python_version()}, torch {version('torch')}\n")
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(folder or scratch).resolve()
        work.mkdir(parents=True, exist_ok=True)
        yield work


def run(command, work, env=None):
    """One run in `work`, on every core. Whatever it writes under the name `out` is removed first."""
    shutil.rmtree(work / "out", ignore_errors=True)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(CORES))
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=work,
            env=os.environ | threads | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall_s, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{' '.join(process.args)} failed:\n{log.read().decode(errors='replace')[-2000:]}")
    return Timing(
        wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    )


def measure(command, work, repeats, env=None):
    """The median times and the highest peak."""
    wall, cpu, peak = zip(*(run(command, work, env) for _ in range(repeats)), strict=True)
    return Timing(statistics.median(wall), statistics.median(cpu), max(peak))


def scan(work, kind, planes, frames=1, seed=0):
    """The header of a simulated scan of 140 views and 360 bins, made unless `work` has it."""
    header = work / f"{kind}-{planes}x{frames}-{seed}.hs"
    if not header.exists():
        run([sys.executable, HERE / "make_scans.py", work, kind, planes, frames, seed], work)
    return header


def reconstruct(method, *inputs):
    return [
        *PETGAN,
        "reconstruct",
        *inputs,
        "-o",
        "out",
        "--method",
        method,
        "--psf-fwhm",
        PSF_FWHM_MM,
        "--device",
        "cpu",
    ]


def heading(*columns):
    print("\n| " + " | ".join(columns) + " |\n|" + "---|" * len(columns), flush=True)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)

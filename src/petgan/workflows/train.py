"""A training run and its folder: the checkpoint, the exported weights, the log and the pictures."""

from __future__ import annotations

import csv
import signal
import threading
import time
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from petgan.errors import PetganError
from petgan.io.atomic import output_file
from petgan.networks.configuration import from_table
from petgan.networks.sources import RUN_WEIGHTS
from petgan.networks.weights import load_weights, read_tensors, save_weights, write_tensors
from petgan.training.batch import Data
from petgan.training.loop import Trainer
from petgan.training.recipe import LOSSES, Recipe, parse_recipe

CHECKPOINT, LOG = "checkpoint.safetensors", "log.csv"
_CHECKPOINT_FORMAT = "petgan checkpoint", 1
_COLUMNS = (
    *(
        "step",
        "stage",
        "cpu_s",
        "data_cpu_s",
        "wall_s",
        "learning_rate",
        "gradient",
        *LOSSES,
        "coarse",
        "discriminator",
    ),
    *("validation_coarse", "validation_pixel", "validation_ssim"),
)
Row = dict[str, float]


def read_recipe(path: Path) -> Recipe:
    try:
        return parse_recipe(tomllib.loads(path.read_text("utf-8-sig")))
    except ValueError as error:
        raise PetganError(f"{path}: {error}. Correct the recipe.") from None


def open_data(recipe: Recipe, cache: Path) -> Data:
    from petgan.training.compact_data import CompactData, CompactDataConfig

    return CompactData(from_table(CompactDataConfig, recipe.data, "data"), cache)


def train(
    recipe: Recipe,
    folder: Path,
    *,
    resume: bool = False,
    cache: Path | None = None,
    device: str = "cpu",
    report: Callable[[Row], None] = lambda row: None,
    data: Data | None = None,
) -> None:
    data = data or open_data(recipe, cache or folder / "data")
    clock: Row = {"cpu_s": 0.0, "data_cpu_s": 0.0, "wall_s": 0.0}
    rows: list[Row] = []
    if (folder / CHECKPOINT).exists():
        if not resume:
            raise PetganError(f"{folder}: holds a run. Add --resume, or give another folder with -o.")
        header, state = read_tensors(folder / CHECKPOINT, *_CHECKPOINT_FORMAT)
        trainer = Trainer(recipe, device)
        trainer.restore(header["step"], state)
        rows = header["log"]
        clock = {key: rows[-1][key] for key in clock}
    else:
        start = load_weights(recipe.start_from).generator.state_dict() if recipe.start_from else None
        trainer = Trainer(recipe, device, start)
    folder.mkdir(parents=True, exist_ok=True)
    _write_log(folder, rows, "w")
    cpu, wall, data_cpu = time.process_time() - clock["cpu_s"], time.monotonic() - clock["wall_s"], clock["data_cpu_s"]
    recent: dict[str, list[float]] = defaultdict(list)
    with _stop_request() as stop:
        while trainer.step < recipe.steps:
            number, _, rate = recipe.at(trainer.step)
            before = time.process_time()
            batch = data.batch(trainer.step, trainer.rank)
            data_cpu += time.process_time() - before
            for name, value in trainer.advance(batch).items():
                recent[name].append(value)
            stopping = stop.is_set() or trainer.step == recipe.steps
            saving = stopping or trainer.step % recipe.checkpoint_every == 0
            if saving or trainer.step % recipe.log_every == 0:
                row: Row = {"step": trainer.step, "stage": number, "learning_rate": rate}
                row |= {name: fmean(values) for name, values in recent.items()}
                recent.clear()
                if saving:
                    row |= {f"validation_{k}": v for k, v in trainer.validate(data.validation()).items()}
                row |= {"cpu_s": time.process_time() - cpu, "data_cpu_s": data_cpu, "wall_s": time.monotonic() - wall}
                rows.append(
                    {key: value if isinstance(value, int) else float(f"{value:.6g}") for key, value in row.items()}
                )
                _write_log(folder, rows[-1:], "a")
                if saving:
                    _save(folder, trainer, rows)
                report(rows[-1])
            if stopping:
                break


def _save(folder: Path, trainer: Trainer, rows: list[Row]) -> None:
    facts: dict[str, Any] = {"step": trainer.step, "recipe": asdict(trainer.recipe)}
    with output_file(folder / RUN_WEIGHTS, True) as path:
        save_weights(path, trainer.average, facts | rows[-1], trainer.recipe.storage == "float16")
    with output_file(folder / CHECKPOINT, True) as path:
        write_tensors(path, *_CHECKPOINT_FORMAT, facts | {"log": rows}, trainer.state())


def _write_log(folder: Path, rows: list[Row], mode: str) -> None:
    with (folder / LOG).open(mode, encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS)
        if mode == "w":
            writer.writeheader()
        writer.writerows(rows)


@contextmanager
def _stop_request() -> Iterator[threading.Event]:
    """Ctrl-C or `kill` asks for a checkpoint at the end of the step. A second one stops at once."""
    asked = threading.Event()

    def ask(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, ask) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)

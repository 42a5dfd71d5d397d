"""The files of a training run: the checkpoint, the exported weights, the log and the pictures."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from torch import Tensor

from petgan.core.errors import PetganError
from petgan.io.atomic import check_folder, output_file, read_json
from petgan.networks.presets import INPUT_VERSIONS
from petgan.networks.sources import RUN_WEIGHTS, shipped_weights
from petgan.networks.vgg import PUBLIC_VGGS
from petgan.networks.weights import check_input_version, read_tensors, save_weights, tensors_sha256, write_tensors
from petgan.training import processes
from petgan.training.data import Batch
from petgan.training.loop import Trainer
from petgan.training.pictures import write_curves, write_sheet
from petgan.training.recipes import LOSSES, Recipe, as_table, parse_recipe

CHECKPOINT, LOG, DATA = "checkpoint.safetensors", "log.csv", "data"
CLOCKS = ("cpu_s", "data_cpu_s", "wall_s")
_RECORD, _SAMPLES, _CURVES = "run.json", "samples.png", "curves.png"
_FILES = (CHECKPOINT, RUN_WEIGHTS, _SAMPLES, _CURVES, LOG, _RECORD)
_RECORD_FORMAT = {"format": "petgan run", "version": 1}
PATHS, WITHHELD = ("start_from", "images", "vgg"), "(withheld)"  # the settings that can name a user's files
_CHECKPOINT_FORMAT = "petgan checkpoint", 1
_PANELS = {
    "Training losses, unweighted": (*LOSSES, "coarse", "overshoot", "lesion", "discriminator"),
    "Validation error": ("validation_coarse", "validation_pixel", "validation_own_pixel"),
    "Validation SSIM and coverage": ("validation_ssim", "validation_own_ssim", "validation_coverage"),
}
_COLUMNS = ("step", "stage", *CLOCKS, "learning_rate", "gradient", *chain(*_PANELS.values()), "likelihood")
Row = dict[str, float]  # one line of the log


@dataclass(frozen=True, eq=False)
class Checkpoint:
    step: int
    recipe: Recipe
    log: list[Row]
    state: dict[str, Tensor]


def read_checkpoint(folder: Path) -> Checkpoint:
    path = folder / CHECKPOINT
    if not path.is_file():
        raise PetganError(f"{folder}: holds no checkpoint to resume from. Give a recipe, to start a run.")
    header, state = read_tensors(path, *_CHECKPOINT_FORMAT)
    if not {"step", "recipe", "log"} <= header.keys() or header.get("tensors_sha256") != tensors_sha256(state):
        raise PetganError(f"{path}: is damaged. Start a new run with `start_from` {folder / RUN_WEIGHTS}.")
    recipe, paths = parse_recipe(header["recipe"], str(path)), read_json(folder / _RECORD)
    check_input_version(path, header, recipe.preset)
    withheld = {key: paths[key] for key in PATHS if getattr(recipe, key) == WITHHELD and key in paths}
    return Checkpoint(header["step"], parse_recipe(header["recipe"] | withheld, str(path)), header["log"], state)


def check_start(folder: Path, resume: bool, overwrite: bool) -> None:
    """Refuse to begin where anything would be lost, but for an earlier run that was asked to go."""
    if (folder / CHECKPOINT).exists() and not overwrite:
        raise PetganError(f"{folder}: holds a run. Add `resume` to continue it, or give another folder.")
    is_run = read_json(folder / _RECORD).items() >= _RECORD_FORMAT.items()
    check_folder(folder, overwrite or (resume and is_run and not (folder / RUN_WEIGHTS).exists()))
    if not is_run and not (folder / _RECORD).exists():
        with suppress(PetganError, OSError):  # a run without a record is known by its checkpoint
            is_run = bool(read_tensors(folder / CHECKPOINT, *_CHECKPOINT_FORMAT))
    for path in (folder / name for name in _FILES):
        if path.is_dir() or (path.exists() and not is_run):
            raise PetganError(
                f"{path}: is in the run's way, and no earlier run wrote it. Move it, or use another folder."
            )


@contextmanager
def occupied(folder: Path, trainer: Trainer, log: Sequence[Row]) -> Iterator[None]:
    """Keep other runs out, and bring the folder into line with the run that begins or resumes."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".petgan-partial-run.lock").acquire(timeout=0)
    except Timeout:
        raise PetganError(f"{folder}: another run is training here. Wait for it, or use another folder.") from None
    with lock:
        with output_file(folder / _RECORD, overwrite=True) as staged:
            for name in () if log else _FILES[:-1]:  # lest resuming take an earlier checkpoint for the new run's
                (folder / name).unlink(missing_ok=True)
            paths = {key: getattr(trainer.recipe, key) for key in PATHS}
            staged.write_text(json.dumps(_RECORD_FORMAT | paths, indent=2), encoding="utf-8")
        write_log(folder, log, append=False)
        if log:  # a kill may have come between the checkpoint and its weights
            write_weights(folder, trainer, log)
        yield


def _shareable(recipe: Recipe) -> dict[str, Any]:
    """Weights and checkpoints get passed on, and a file's or folder's name may be a patient's."""
    public = (None, *shipped_weights(), *PUBLIC_VGGS)
    return as_table(recipe) | {key: WITHHELD for key in PATHS if getattr(recipe, key) not in public}


def write_checkpoint(folder: Path, trainer: Trainer, log: Sequence[Row]) -> None:
    recipe, state = trainer.recipe, trainer.state()
    header = {"step": trainer.step, "input_version": INPUT_VERSIONS[recipe.preset], "recipe": _shareable(recipe)}
    with output_file(folder / CHECKPOINT, overwrite=True) as staged:
        write_tensors(staged, *_CHECKPOINT_FORMAT, header | {"log": log}, state)


def write_weights(folder: Path, trainer: Trainer, log: Sequence[Row]) -> None:
    recipe = trainer.recipe
    facts = {key: value for key, value in log[-1].items() if key in ("step", *CLOCKS) or key.startswith("validation")}
    made = {"planned_steps": recipe.steps, "processes": processes.count(), "recipe": _shareable(recipe)}
    with output_file(folder / RUN_WEIGHTS, overwrite=True) as staged:
        save_weights(staged, trainer.average, facts | made, recipe.storage == "float16", trainer.untrained)


def write_log(folder: Path, rows: Sequence[Row], append: bool) -> None:
    """The checkpoint holds the log too, so a log that is locked by a spreadsheet need not stop the run."""
    try:
        with (folder / LOG).open("a" if append else "w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, _COLUMNS)
            if not append:
                writer.writeheader()
            writer.writerows(rows)
    except PermissionError:
        if not rows:
            raise


def write_pictures(folder: Path, trainer: Trainer, log: Sequence[Row], batches: Sequence[Batch]) -> None:
    rows = []
    for batch in batches:
        volumes = (batch.inputs, *trainer.predict(batch.to(trainer.device)), batch.target)
        planes = np.stack([volume[0, 0, volume.shape[2] // 2].cpu().numpy() for volume in volumes])
        compact = trainer.recipe.preset == "compact"
        planes = planes / max(np.percentile(planes[-1], 99.9), 1e-3) if compact else (planes + 1) / 2
        rows.append(list(zip(("input", "Module 1", "output", "truth"), planes, strict=True)))
    with output_file(folder / _SAMPLES, overwrite=True) as staged:
        write_sheet(staged, rows)
        write_curves(staged.with_name(_CURVES), log, _PANELS)

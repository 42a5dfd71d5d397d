"""The files of a training run: the checkpoint, the exported weights, the log and the pictures."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from petgan.core.errors import PetganError
from petgan.io.atomic import output_file
from petgan.networks.sources import RUN_WEIGHTS
from petgan.networks.weights import read_tensors, save_weights, tensors_sha256, write_tensors
from petgan.training import processes
from petgan.training.batch import Batch
from petgan.training.loop import Trainer
from petgan.training.pictures import write_curves, write_sheet
from petgan.training.recipe import LOSSES, Recipe
from petgan.training.recipes import as_table, parse_recipe

CHECKPOINT, LOG, DATA = "checkpoint.safetensors", "log.csv", "data"
CLOCKS = ("cpu_s", "data_cpu_s", "wall_s")
_SAMPLES, _CURVES = "samples.png", "curves.png"
_CHECKPOINT_FORMAT = "petgan checkpoint", 1
_PANELS = {
    "Training losses, unweighted": (*LOSSES, "coarse", "overshoot", "discriminator"),
    "Validation error": ("validation_coarse", "validation_pixel"),
    "Validation SSIM": ("validation_ssim",),
}
_COLUMNS = ("step", "stage", *CLOCKS, "learning_rate", "gradient", *(n for names in _PANELS.values() for n in names))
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
        raise PetganError(f"{path}: is damaged. Start a new run with --start-from {folder / RUN_WEIGHTS}.")
    return Checkpoint(header["step"], parse_recipe(header["recipe"], str(path)), header["log"], state)


def clear(folder: Path) -> None:
    """Remove a run that is being replaced, lest --resume take its checkpoint for the new run's."""
    for name in (CHECKPOINT, RUN_WEIGHTS, _SAMPLES, _CURVES):
        (folder / name).unlink(missing_ok=True)


def write_checkpoint(folder: Path, trainer: Trainer, log: Sequence[Row]) -> None:
    recipe, state = as_table(trainer.recipe), trainer.state()
    with output_file(folder / CHECKPOINT, overwrite=True) as staged:
        header = {"step": trainer.step, "recipe": recipe, "log": log, "tensors_sha256": tensors_sha256(state)}
        write_tensors(staged, *_CHECKPOINT_FORMAT, header, state)


def write_weights(folder: Path, trainer: Trainer, log: Sequence[Row]) -> None:
    recipe, half = as_table(trainer.recipe), trainer.recipe.storage == "float16"
    # Weights get published, so they name no folder of this computer.
    for key in ("start_from", "images", "vgg"):
        if recipe[key] and (Path(recipe[key]).is_absolute() or Path(recipe[key]).exists()):
            recipe[key] = Path(recipe[key]).name
    facts = {key: value for key, value in log[-1].items() if key in ("step", *CLOCKS) or key.startswith("validation")}
    made = {"planned_steps": trainer.recipe.steps, "processes": processes.count(), "recipe": recipe}
    with output_file(folder / RUN_WEIGHTS, overwrite=True) as staged:
        save_weights(staged, trainer.average, facts | made, half, trainer.module2_trained)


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

"""A training run, from its first step or from its checkpoint."""

from __future__ import annotations

import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean

from petgan.core.device import choose_device
from petgan.core.errors import PetganError
from petgan.core.progress import Progress
from petgan.io.downloads import is_remote
from petgan.networks.sources import RUN_WEIGHTS, locate
from petgan.networks.weights import load_weights, outline
from petgan.training import processes, run_folder
from petgan.training.loop import Trainer
from petgan.training.recipes import Examples, Recipe, as_table, changed, open_data, read_recipe
from petgan.training.run_folder import CHECKPOINT, CLOCKS, DATA, WITHHELD, Checkpoint, Row

_PICTURES_EVERY_S, _SAMPLES = 300, 4
_SLIGHT = 0.01  # a change of the error, as a share of it
MOST_PARAMETERS = 10**9


@dataclass(frozen=True)
class Run:
    weights: Path
    finished: bool  # False if it was asked to stop
    log: list[Row]

    def comparison(self) -> list[str]:
        """For a run that began from weights: whether it helped, in words."""
        before, after, lines = self.log[0], self.log[-1], []
        for name, key in (("simulated objects", "validation"), ("your images", "validation_own")):
            error, ssim = f"{key}_pixel", f"{key}_ssim"
            if before["step"] == 0 and error in before.keys() & after.keys():
                change = after[error] / before[error] - 1
                verdict = "about the same" if abs(change) < _SLIGHT else "worse" if change > 0 else "better"
                lines.append(
                    f"On {name}, before and after: error {before[error]:.4g} to {after[error]:.4g} ({change:+.1%}), "
                    f"SSIM {before[ssim]:.3f} to {after[ssim]:.3f}. The new weights are {verdict}."
                )
        return lines


def train(
    recipe: Recipe | str | Path,
    folder: str | Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    cache: str | Path | None = None,
    device: str = "auto",
    report: Callable[[Row], None] = lambda row: None,
    note: Callable[[str], None] = lambda text: None,
    progress: Progress = lambda fraction: None,
) -> Run:
    """Train into `folder`. `resume` continues from its checkpoint, or starts if there is none yet.

    `cache` keeps the simulated examples. `report` gets each line of the log.
    """
    recipe = changed(recipe, "`recipe`") if isinstance(recipe, Recipe) else read_recipe(recipe)
    folder = Path(folder)
    with processes.joined(choose_device(device)) as device, ExitStack() as stack:
        trainer, log = _prepare(recipe, folder, resume, overwrite, device, note)
        if processes.highest(trainer.step, device) != -processes.highest(-trainer.step, device):
            raise PetganError(f"{folder}: the machines do not see the same checkpoint. Use a folder that all share.")
        recipe, leader = trainer.recipe, trainer.rank == 0
        data = open_data(recipe, Path(cache or folder / DATA))
        if leader:
            stack.enter_context(run_folder.occupied(folder, trainer, log))
            if data.note:
                note(data.note)
            if not log and recipe.start_from:
                log.append({"step": 0, "stage": 1} | dict.fromkeys(CLOCKS, 0.0) | _scores(trainer, data))
                report(log[0])
        drawn_s = -float("inf")
        for row, saving, last in _steps(trainer, data, log[-1] if log else dict.fromkeys(CLOCKS, 0.0), progress):
            log.append(row)
            if not leader:
                continue
            run_folder.write_log(folder, log if saving else [row], append=not saving)
            if saving:
                run_folder.write_checkpoint(folder, trainer, log)
                run_folder.write_weights(folder, trainer, log)
                if last or row["wall_s"] - drawn_s > _PICTURES_EVERY_S:
                    run_folder.write_pictures(folder, trainer, log, data.validation()[:_SAMPLES])
                    drawn_s = row["wall_s"]
            report(row)
    return Run(folder / RUN_WEIGHTS, trainer.step >= recipe.steps, log)


def _steps(trainer: Trainer, data: Examples, spent: Row, progress: Progress) -> Iterator[tuple[Row, bool, bool]]:
    """Train, and yield each line of the log, whether a checkpoint is due, and whether it is the last."""
    recipe, recent, last = trainer.recipe, defaultdict(list), trainer.step >= trainer.recipe.steps
    cpu_s, wall_s = time.process_time() - spent["cpu_s"], time.monotonic() - spent["wall_s"]
    data_s = spent["data_cpu_s"]
    with _stop_request() as stop:
        while not last:
            number, _, rate = recipe.at(trainer.step)
            before_s = time.process_time()
            batch = data.batch(trainer.step, trainer.rank)
            data_s += time.process_time() - before_s
            for name, value in trainer.advance(batch).items():
                recent[name].append(value)
            progress(trainer.step / recipe.steps)
            last = bool(processes.highest(int(stop.is_set()), trainer.device)) or trainer.step == recipe.steps
            saving = last or trainer.step % recipe.checkpoint_every == 0
            if saving or trainer.step % recipe.log_every == 0 or recipe.at(trainer.step)[0] != number:
                row = {"learning_rate": rate} | {name: fmean(values) for name, values in recent.items()}
                recent.clear()
                if saving and trainer.rank == 0:
                    row |= _scores(trainer, data)
                row |= {"cpu_s": time.process_time() - cpu_s, "data_cpu_s": data_s, "wall_s": time.monotonic() - wall_s}
                rounded = {name: float(f"{value:.6g}") for name, value in row.items()}
                yield {"step": trainer.step, "stage": number} | rounded, saving, last


def _scores(trainer: Trainer, data: Examples) -> Row:
    scores = trainer.validate(data.validation())
    if data.own_validation:
        own = trainer.validate(data.own_validation())
        scores |= {"own_pixel": own["pixel"], "own_ssim": own["ssim"]}
    return {f"validation_{name}": value for name, value in scores.items()}


def _prepare(
    recipe: Recipe, folder: Path, resume: bool, overwrite: bool, device: str, note: Callable[[str], None]
) -> tuple[Trainer, list[Row]]:
    """Everything that can be refused is refused here, before the first step."""
    if resume and overwrite:
        raise PetganError("`resume` continues a run and `overwrite` replaces it. Give one of them.")
    if (count := sum(parameter.numel() for parameter in outline(recipe.config).parameters())) > MOST_PARAMETERS:
        raise PetganError(f"The network has {count:,} parameters, and the limit is {MOST_PARAMETERS:,}. Narrow it.")
    if recipe.images not in (None, WITHHELD):
        recipe = replace(recipe, images=str(Path(str(recipe.images)).resolve()))
    if resume and (folder / CHECKPOINT).exists():
        checkpoint = run_folder.read_checkpoint(folder)
        trainer, log = _resumed(recipe, checkpoint, folder, device, note), checkpoint.log
    else:
        run_folder.check_start(folder, resume, overwrite)
        trainer, log = _started(recipe, folder, device), []
    if WITHHELD in (trainer.recipe.images, trainer.recipe.vgg):
        raise PetganError(f"{folder}: its run.json, which holds the run's paths, is gone. Give `images` or vgg again.")
    if trainer.step < recipe.steps and any(s.needs_vgg for s in recipe.stage[recipe.at(trainer.step)[0] - 1 :]):
        _ = trainer.vgg
    return trainer, log


def _started(recipe: Recipe, folder: Path, device: str) -> Trainer:
    if recipe.start_from is None:
        if recipe.stage[0].train == "uncertainty":
            raise PetganError("The uncertainty head needs a trained generator. Give its weights with `start_from`.")
        return Trainer(replace(recipe, network=asdict(recipe.config)), device)
    if is_remote(recipe.start_from):
        raise PetganError("`start_from` takes no address. Fetch and name the weights with: petgan weights fetch")
    if locate(recipe.start_from).path.resolve() == (folder / RUN_WEIGHTS).resolve():
        raise PetganError(f"{recipe.start_from}: the run would replace the weights it starts from. Use another folder.")
    model = load_weights(recipe.start_from)
    if model.preset != recipe.preset:
        raise PetganError(f"{recipe.start_from}: holds {model.preset} weights. Use a recipe of that preset.")
    added = {"modules": 2} if any(stage.train == "module2" for stage in recipe.stage) else {}
    if recipe.stage[0].train == "uncertainty" and model.config.modules == 1:
        raise PetganError(f"{recipe.start_from}: has no Module 2, which the uncertainty head needs. Train that first.")
    sizes = {key: size for key, size in asdict(model.config).items() if key != "uncertainty_width"}
    trainer = Trainer(replace(recipe, network=sizes | added | recipe.network), device)
    try:
        trainer.start_from(model.generator.state_dict())
    except ValueError as error:
        raise PetganError(f"{recipe.start_from}: {error}. Leave the sizes out of the recipe's [network].") from None
    return trainer


def _resumed(recipe: Recipe, checkpoint: Checkpoint, folder: Path, device: str, note: Callable[[str], None]) -> Trainer:
    """The scanner, the images and the network carry over from the first command, which may have given them."""
    earlier = checkpoint.recipe
    if recipe.preset == earlier.preset:
        scanner = {key: earlier.data[key] for key in ("geometry", "psf_fwhm_mm") if key in earlier.data}
        network, images = earlier.network | recipe.network, recipe.images or earlier.images
        carried = {"network": network, "data": scanner | recipe.data, "start_from": earlier.start_from}
        recipe = changed(recipe, folder, images=images, **carried)
    fixed = ["preset", "config", "optimiser"]
    if any(key.startswith("discriminator") for key in checkpoint.state):
        fixed += ["receptive_field", "discriminator_width"]
    for name in fixed:
        if getattr(recipe, name) != getattr(earlier, name):
            raise PetganError(
                f"{folder}: this run's {name.replace('config', 'network')} is {getattr(earlier, name)}, and cannot "
                f"change. Put it back, or begin another run with `start_from` {folder}."
            )
    trainer = Trainer(recipe, device)
    try:
        trainer.restore(checkpoint.step, checkpoint.state)
    except (RuntimeError, ValueError):
        raise PetganError(f"{folder / CHECKPOINT}: does not fit this petgan's network. Start a new run.") from None
    if trainer.rank == 0:
        before = as_table(earlier)
        names = ", ".join(key for key, value in as_table(recipe).items() if value != before[key])
        note(f"Resuming at step {trainer.step}." + (f" Changed since the checkpoint: {names}." if names else ""))
    return trainer


@contextmanager
def _stop_request() -> Iterator[threading.Event]:
    """Ctrl-C or `kill` asks for a checkpoint at the end of the step. A second one, a moment later, stops at once."""
    asked, first_s = threading.Event(), 0.0

    def ask(*_: object) -> None:
        nonlocal first_s
        if not asked.is_set():
            asked.set()
            first_s = time.monotonic()
        elif time.monotonic() - first_s > 1:  # torchrun passes on a signal that its processes may already have had
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, ask) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)

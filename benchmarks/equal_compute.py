"""Train a narrow `paper` model, DeepPET, the plain conditional GAN and `compact` from scratch for the same CPU time.

They are scored on held-out scans beside FBP and OSEM, which are tuned on each scan with the truth in hand. The time
counts the training steps alone, not the simulation of examples, and the learning rate follows the clock.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import harness
import held_out
import numpy as np
import torch

from petgan.networks.weights import load_weights, save_weights
from petgan.recon.methods import Fbp, Gan, Osem
from petgan.recon.run import reconstruct
from petgan.recon.tuning import tune
from petgan.training.loop import Trainer
from petgan.training.pictures import write_sheet
from petgan.training.recipes import LossWeights, Stage, open_data, read_recipe

TRUES_PER_PLANE = 400_000
SETS = {"Brains": ["brain"] * 4, "Other objects": ["fractal", "sheets", "shapes", "inserts"]}
# The shipped recipe's later stages assume a trained network, so a short run has its own.
COMPACT_STAGES = tuple(
    Stage(steps, rates, LossWeights(pixel=1), coarse_share=0.1) for steps, rates in ((1, (0, 2.5e-3)), (9, (2.5e-3, 0)))
)


def train_for(recipe, seconds, cache, path):
    """Each stage gets the share of the time that it has of the recipe's steps."""
    trainer, spent_s = Trainer(recipe), 0.0
    if any(stage.losses.need_vgg for stage in recipe.stage):
        _ = trainer.vgg
    for stage in recipe.stage:
        endless, allowed_s, start_s = replace(stage, steps=10**9), seconds * stage.steps / recipe.steps, spent_s
        data = open_data(replace(recipe, stage=(endless,)), cache)
        while spent_s - start_s < allowed_s:
            rate = float(np.interp(spent_s - start_s, (0, allowed_s), stage.learning_rate))
            trainer.recipe = replace(recipe, stage=(replace(endless, learning_rate=(rate, rate)),))
            batch = data.batch(trainer.step)
            before_s = time.process_time()
            trainer.advance(batch)
            spent_s += time.process_time() - before_s
    save_weights(path, trainer.average, {"step": trainer.step, "cpu_s": spent_s})


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--seconds", type=float, default=150, help="of CPU time for each network")
    arguments.add_argument("--work", type=Path, help="keep the examples, the weights and a picture here")
    options = arguments.parse_args()
    torch.set_num_threads(1)
    with harness.workspace(options.work) as work:
        models = {}
        for name in ("conditional-gan", "deeppet", "paper-narrow", "compact"):
            recipe, path = read_recipe(name), work / f"{name}-{options.seconds:g}.safetensors"
            if not path.exists():
                recipe = replace(recipe, stage=COMPACT_STAGES, start_from=None) if name == "compact" else recipe
                train_for(recipe, options.seconds, work / "data", path)
            models[name] = load_weights(path)
        compare(models, work / "equal_compute.png")


def compare(models, picture):
    methods = {"FBP, tuned": (Fbp(), None), "OSEM, tuned": (Osem(), None)}
    for name, model in models.items():
        if model.preset == "paper" and model.config.modules == 2:
            methods[f"{name}, Module 1"] = Gan(psf_fwhm_mm=0, network=model, modules=1), model
        methods[name] = Gan(psf_fwhm_mm=0, network=model), model
    sets = [[held_out.case(name, TRUES_PER_PLANE, n) for n, name in enumerate(names)] for names in SETS.values()]
    sheet = [[("truth", cases[0].truth[6] / cases[0].truth[6].max())] for cases in sets]
    harness.heading("Method", "Parameters", "Steps", *(f"{s}: {score}" for s in SETS for score in ("rRMSE", "SSIM")))
    for name, (method, model) in methods.items():
        cells = ["", ""]
        if model:
            cells = [f"{sum(p.numel() for p in model.generator.parameters()) / 1e6:.2f} M", model.training["step"]]
        for cases, tiles in zip(sets, sheet, strict=True):
            images = [
                reconstruct(sinogram, held_out.GRID, method).values
                if model
                else tune(sinogram, held_out.GRID, method, truth)[1]
                for sinogram, truth in cases
            ]
            scores = np.mean([held_out.score(image, case.truth) for image, case in zip(images, cases, strict=True)], 0)
            cells += [f"{value:.3f}" for value in scores[:2]]
            tiles.append((name, images[0][6] / cases[0].truth[6].max()))
        harness.row(name, *cells)
    write_sheet(picture, sheet)


if __name__ == "__main__":
    main()

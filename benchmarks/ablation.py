"""What each module, the style embedding and each loss add to compact weights.

Each variant is fine-tuned from the same weights on the same batches, and scored on held-out scans. The repeat, on other
batches, shows how large a difference chance alone makes.
"""

import argparse
from dataclasses import asdict, replace
from pathlib import Path

import harness
import held_out
import numpy as np
import torch

from petgan.networks.weights import load_weights, save_weights
from petgan.recon.methods import Gan
from petgan.recon.run import reconstruct
from petgan.training.loop import Trainer
from petgan.training.recipes import LOSSES, LossWeights, Stage, open_data, read_recipe

FULL = LossWeights(pixel=1, adversarial=0.002, feature=0.1, style=0.3, content=0.01, ssim=0.3)
LEARNING_RATE = (3e-4, 0)
SCANS = (("brain", 1e5), ("brain", 2e5), ("brain", 5e5), ("brain", 1e6), ("inserts", 3e5), ("shapes", 3e5))
REPEAT = "All six losses, repeated"
VARIANTS = {  # the losses, and what changes in the network
    "All six losses": (FULL, {}),
    "Pixel loss alone": (LossWeights(pixel=1), {}),
    "Module 1 alone": (FULL, {"modules": 1}),
    "No style embedding": (FULL, {"style": False}),
    **{f"No {loss} loss": (replace(FULL, **{loss: 0}), {}) for loss in LOSSES},
    REPEAT: (FULL, {}),
    "Ten times the adversarial and feature weights": (replace(FULL, adversarial=0.02, feature=1), {}),
    "SSIM at 1.5, style at 0.1": (replace(FULL, ssim=1.5, style=0.1), {}),
}


def fine_tune(model, name, steps, cache, path):
    losses, changes = VARIANTS[name]
    stage, recipe = Stage(steps, LEARNING_RATE, losses, coarse_share=0.1), read_recipe("compact")
    data = recipe.data | {"first_examples": 200}
    recipe = replace(recipe, network=asdict(model.config) | changes, data=data, stage=(stage,))
    trainer, examples = Trainer(recipe), open_data(recipe, cache)
    trainer.start_from(model.generator.state_dict())
    for step in range(steps):
        trainer.advance(examples.batch(step, rank=int(name == REPEAT)))
    save_weights(path, trainer.average)


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--weights", help="to start from; by default the shipped ones")
    arguments.add_argument("--steps", type=int, default=150, help="of each fine-tune")
    arguments.add_argument("--work", type=Path, help="keep the examples and the weights here")
    options = arguments.parse_args()
    torch.set_num_threads(1)
    start, gan = load_weights(options.weights), Gan(psf_fwhm_mm=harness.PSF_FWHM_MM)
    cases = [held_out.case(*scan, n, gan.psf_fwhm_mm, attenuated=True) for n, scan in enumerate(SCANS)]

    def report(name, model, **changes):
        images = (reconstruct(c.sinogram, held_out.GRID, replace(gan, network=model, **changes)).values for c in cases)
        scores = np.mean([held_out.score(image, case.truth) for image, case in zip(images, cases, strict=True)], 0)
        harness.row(name, *(f"{value:.4f}" for value in scores))

    with harness.workspace(options.work) as work:
        print(f"From {start.name} at step {start.training.get('step')}; {options.steps} steps for each variant")
        harness.heading("Variant", *held_out.SCORES)
        report("Not fine-tuned", start)
        report("Not fine-tuned, Module 1's image", start, modules=1)
        report("Not fine-tuned, another latent", start, seed=1)
        for name in VARIANTS:
            path = work / f"{name}-{start.sha256[:8]}-{options.steps}.safetensors"
            if not path.exists():
                fine_tune(start, name, options.steps, work / "data", path)
            report(name, load_weights(path))


if __name__ == "__main__":
    main()

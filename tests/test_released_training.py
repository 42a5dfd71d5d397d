"""A recipe, a run stopped at step 2 of 4, and weights of each preset, with figures, all from version 0.1."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from petgan import load_weights, read_recipe, train
from petgan.core.errors import PetganError
from petgan.networks.presets import INPUT_VERSIONS
from petgan.networks.weights import read_tensors, tensors_sha256
from petgan.training import run_folder
from petgan.training.loop import Trainer

RELEASED = Path(__file__).parent / "released" / "training"


def response(weights, shape):
    """The mean and the deviation of the image from a fixed input."""
    inputs = torch.from_numpy(np.random.default_rng(0).random(shape, np.float32))
    image = load_weights(weights).generator(inputs, torch.ones(1, 9), torch.ones(1, 4))[1]
    return float(image.mean()), float(image.std())


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "write_pictures", lambda *_: None)
    return shutil.copytree(RELEASED / "run", tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "shape", "mean", "deviation"),
    [
        ("run", (1, 5, 2, 8, 8), 0.512359, 0.287578),
        ("paper.safetensors", (1, 1, 1, 256, 256), 0.124794, 0.125144),
        ("deeppet.safetensors", (1, 1, 1, 256, 256), -1.220215, 0),
    ],
)
def test_weights_give_the_image_that_they_gave(name, shape, mean, deviation):
    assert response(RELEASED / name, shape) == pytest.approx((mean, deviation), abs=1e-4)


def test_the_checkpoint_opens_whole():
    checkpoint = run_folder.read_checkpoint(RELEASED / "run")
    trainer = Trainer(checkpoint.recipe)
    trainer.restore(checkpoint.step, checkpoint.state)
    header, _ = read_tensors(RELEASED / "run" / run_folder.CHECKPOINT, "petgan checkpoint", 1)
    assert tensors_sha256(trainer.state()) == header["tensors_sha256"]
    assert checkpoint.recipe.stage == read_recipe(RELEASED / "recipe.toml").stage


@pytest.mark.parametrize("how", ["resume", "overwrite"])
def test_the_run_ends_where_it_would_have(run, how):
    log = train(RELEASED / "recipe.toml", run, device="cpu", **{how: True}).log
    assert [row["pixel"] for row in log] == pytest.approx([0.93679, 0.908697, 0.894162, 0.890899], rel=1e-3)
    assert response(run, (1, 5, 2, 8, 8)) == pytest.approx((0.513082, 0.287412), abs=1e-4)


def test_they_count_as_trained_on_version_1_of_the_input(run, monkeypatch):
    monkeypatch.setitem(INPUT_VERSIONS, "compact", 2)
    for use in (load_weights, run_folder.read_checkpoint):
        with pytest.raises(PetganError, match=r"version 1 of the network's input, and this petgan makes version 2"):
            use(run)

"""`petgan train`: learning, resumption, several processes and fine-tuning."""

import csv
import os
import shutil
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image as Picture
from tiny_training import compact_recipe, paper_recipe, write_vgg
from typer.testing import CliRunner

from petgan.cli.main import app
from petgan.core.errors import PetganError
from petgan.core.geometry import SinogramGeometry
from petgan.networks.weights import load_weights, tensors_sha256
from petgan.training import phantoms, run_folder, scans
from petgan.training.data import Batch, cached
from petgan.training.loop import Trainer
from petgan.training.recipes import LOSSES, adapt_recipe, open_data, read_recipe
from petgan.training.run import Run, train

# The process kills itself as it is about to take the given step, with no chance to tidy up.
KILLED_AT_STEP_7 = """
import os, signal, sys
from petgan.training import run_folder
from petgan.training.run import train
run_folder.write_pictures = lambda *_: None
def kill(done):
    if done > 6.5 / 12:
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
train(sys.argv[1], sys.argv[2], cache=sys.argv[3], device="cpu", progress=kill)
"""


def petgan(*arguments):
    return CliRunner().invoke(app, ["train", "--device", "cpu", *map(str, arguments)], catch_exceptions=False)


def state(folder):
    return tensors_sha256(run_folder.read_checkpoint(folder).state)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Recipes, a cache, and one finished run of the compact recipe."""
    folder = tmp_path_factory.mktemp("training")
    write_vgg(folder / "vgg")
    site = SimpleNamespace(**{name: folder / name for name in ("compact", "paper", "cache", "run")})
    site.compact.write_text(compact_recipe(folder / "vgg"))
    site.paper.write_text(paper_recipe(folder / "vgg"))
    site.output = petgan(site.compact, "-o", site.run, "--cache", site.cache).output
    return site


@pytest.fixture(autouse=True)
def no_pictures(site, monkeypatch):
    """They take longer than these runs. `site` has drawn its own."""
    monkeypatch.setattr(run_folder, "write_pictures", lambda *_: None)


def test_a_run_leaves_weights_a_log_and_pictures(site):
    assert "step 12/12" in site.output
    with (site.run / "log.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows] == ["2", "4", "6", "8", "10", "12"]
    assert all(float(rows[-1][name]) > 0 for name in (*LOSSES, "discriminator", "validation_pixel", "validation_ssim"))
    for name in ("samples.png", "curves.png"):
        with Picture.open(site.run / name) as picture:
            assert np.ptp(np.asarray(picture)) > 100
    assert load_weights(site.run).training["step"] == 12


def test_compact_learns(site):
    recipe = read_recipe(site.compact)
    trainer, batches = Trainer(recipe), [open_data(recipe, site.cache).batch(step) for step in range(12)]
    trainer.module2_trained = True
    before = trainer.validate(batches[:4])
    trainer.start_from(load_weights(site.run).generator.state_dict())
    after = trainer.validate(batches[:4])
    assert after["coarse"] < 0.95 * before["coarse"]
    assert after["pixel"] < 0.95 * before["pixel"]


def test_paper_learns_one_module_at_a_time(site):
    recipe = read_recipe(site.paper)
    trainer, batch, errors, module1 = Trainer(recipe), open_data(recipe, site.cache).batch(0), [], []
    for stage in recipe.stage:
        errors.append([trainer.advance(batch)["pixel"] for _ in range(stage.steps)])
        module1.append(tensors_sha256(trainer.generator.module1.state_dict()))
    assert all(last < 0.5 * first for first, *_, last in errors), errors
    assert module1[0] == module1[1]


def test_an_untrained_module_2_is_not_exported_and_can_be_added_later(site, tmp_path):
    recipe = adapt_recipe(read_recipe(site.paper), steps=2)
    first = adapt_recipe(recipe, settings=["stage.2.train=module1"])
    assert load_weights(train(first, tmp_path / "one", cache=site.cache, device="cpu").weights).config.modules == 1
    second = adapt_recipe(recipe, start_from=tmp_path / "one")
    assert load_weights(train(second, tmp_path / "two", cache=site.cache, device="cpu").weights).config.modules == 2


@pytest.mark.parametrize("name", ["deeppet", "conditional-gan"])
def test_the_rivals_learn(site, name):
    recipe = adapt_recipe(read_recipe(name), settings=["network.width=1", "stage.1.learning_rate=[0.02, 0.02]"])
    trainer, batch = Trainer(recipe), open_data(read_recipe(site.paper), site.cache).batch(0)
    first, *_, last = (trainer.advance(batch)["pixel"] for _ in range(8))
    assert last < 0.9 * first


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_alone_moves_the_generator(site, loss):
    recipe = adapt_recipe(read_recipe(site.compact), settings=[f"stage.1.losses={{{loss}=1}}", "optimiser=adamw"])
    assert Trainer(recipe).advance(open_data(recipe, site.cache).batch(0))["gradient"] > 0


def test_a_killed_run_resumes_to_the_same_bits(site, tmp_path):
    command = [sys.executable, "-c", KILLED_AT_STEP_7, site.compact, tmp_path, site.cache]
    assert subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}).returncode
    assert "Resuming at step 4." in petgan("-o", tmp_path, "--resume", "--cache", site.cache).output
    assert state(tmp_path) == state(site.run)
    logs = [[(row["step"], row["pixel"]) for row in run_folder.read_checkpoint(f).log] for f in (tmp_path, site.run)]
    assert logs[0] == logs[1]


def test_ctrl_c_saves_and_dropout_resumes_exactly(site, tmp_path):
    recipe, options = adapt_recipe(read_recipe(site.paper), steps=4), {"cache": site.cache, "device": "cpu"}
    train(recipe, tmp_path / "whole", **options)
    for step in (1, 3):
        stop = {"progress": lambda done, step=step: done == step / 4 and signal.raise_signal(signal.SIGINT)}
        run = train(recipe, tmp_path / "parts", resume=True, **options, **stop)
        assert (run.finished, run.log[-1]["step"]) == (False, step)
    assert train(recipe, tmp_path / "parts", resume=True, **options).finished
    assert state(tmp_path / "parts") == state(tmp_path / "whole")


def test_two_processes_take_the_step_of_their_joint_batch(site, tmp_path):
    settings = ["optimiser=adamw", "stage=[{steps=1, losses={pixel=1}}]", "clip_norm=0", "network.style=false"]
    recipe = adapt_recipe(read_recipe(site.compact), settings=settings)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = ["-m", "petgan", "train", site.compact, "-o", tmp_path, "--cache", site.cache, "--device", "cpu"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    output = subprocess.check_output(
        [*torchrun, f"--master-port={port}", *command, *(f"--set={setting}" for setting in settings)],
        env=os.environ | loopback,
        timeout=600,
    )
    assert output.count(b"Finished.") == 1
    assert load_weights(tmp_path).training["processes"] == 2
    momenta = []  # after one step, Adam's first moment is in proportion to the gradient
    for rank in (0, 1):
        trainer = Trainer(recipe)
        trainer.advance(open_data(recipe, site.cache).batch(0, rank))
        momenta.append({key: tensor for key, tensor in trainer.state().items() if key.endswith("exp_avg")})
    joint = run_folder.read_checkpoint(tmp_path).state
    assert tensors_sha256(momenta[0]) != tensors_sha256(momenta[1])
    for key in momenta[0]:
        torch.testing.assert_close(joint[key], (momenta[0][key] + momenta[1][key]) / 2, rtol=1e-3, atol=1e-7)


def test_fine_tuning_starts_from_the_weights_and_scores_them_before_and_after(site, tmp_path):
    (tmp_path / "own").mkdir()
    Picture.fromarray(np.random.default_rng(0).integers(255, size=(30, 40), dtype=np.uint8)).save(
        tmp_path / "own/a.png"
    )
    options = ["--images", tmp_path / "own", "--start-from", site.run, "--set", "data.extra_share=1", "--steps", 2]
    slow = [f"--set=stage.{stage}.learning_rate=[1e-6, 1e-6]" for stage in (1, 2)]
    output = petgan(site.compact, "-o", tmp_path / "run", *options, *slow).output
    before, after = (load_weights(folder).generator.state_dict() for folder in (site.run, tmp_path / "run"))
    assert 0 < max((before[key] - after[key]).abs().max() for key in before) < 1e-4
    (first, *_, last), earlier = (run_folder.read_checkpoint(f).log for f in (tmp_path / "run", site.run))
    assert first["validation_pixel"] == pytest.approx(earlier[-1]["validation_pixel"], rel=1e-4)
    assert first["validation_own_pixel"] != pytest.approx(first["validation_pixel"], rel=0.01)
    assert "Loaded 1 image of yours. With fewer than 5" in output
    figures = f"error {first['validation_own_pixel']:.4g} to {last['validation_own_pixel']:.4g}"
    assert f"On your images, before and after: {figures}" in output
    assert output.count("about the same") == 2


@pytest.mark.parametrize(
    ("error", "verdict"), [(0.4, "(-20.0%), SSIM 0.800 to 0.900. The new weights are better"), (0.6, "worse")]
)
def test_the_verdict_follows_the_error(error, verdict):
    log = [{"step": n, "validation_pixel": e, "validation_ssim": s} for n, e, s in ((0, 0.5, 0.8), (9, error, 0.9))]
    (line,) = Run(None, True, log).comparison()
    assert verdict in line
    assert not Run(None, True, log[1:]).comparison()


@pytest.mark.parametrize("preset", ["compact", "paper"])
def test_the_images_that_score_a_run_are_not_those_that_train_it(site, tmp_path, monkeypatch, preset):
    for width in range(10, 16):
        Picture.new("L", (width, 9), 200).save(tmp_path / f"{width}.png")
    seen, draw = [], phantoms._from_picture
    monkeypatch.setattr(phantoms, "_from_picture", lambda image, *rest: seen.append(len(image.T)) or draw(image, *rest))
    settings = ["data.extra_share=1", *["data.first_examples=12", "data.batch_voxels=4e5"] * (preset == "compact")]
    data = open_data(adapt_recipe(read_recipe(getattr(site, preset)), images=tmp_path, settings=settings), tmp_path)
    assert "Loaded 6 images of yours. 1 of them" in data.note
    data.batch(0)
    assert len(set(seen)) > 2
    assert 14 not in seen
    seen.clear()
    data.own_validation()
    assert set(seen) == {14}


def test_the_uncertainty_stage_fits_the_head_and_leaves_the_image_alone(site, tmp_path):
    stage = "stage=[{train='uncertainty', steps=25, learning_rate=[0.02, 0.02]}]"
    settings, options = (
        [stage, "network.uncertainty_width=4", "weight_decay=0.1", "checkpoint_every=99"],
        {"cache": site.cache, "device": "cpu"},
    )
    recipe = adapt_recipe(read_recipe(site.compact), settings=settings)
    with pytest.raises(PetganError, match="needs a trained generator"):
        train(recipe, tmp_path / "head", **options)
    log = train(adapt_recipe(recipe, start_from=site.run), tmp_path / "head", **options).log
    assert log[-1]["likelihood"] < log[1]["likelihood"] - 0.5
    begun = train(adapt_recipe(recipe, start_from=site.run, steps=1), tmp_path / "begun", **options).log
    assert log[-1]["validation_coverage"] > begun[-1]["validation_coverage"] + 0.1
    before, after = (load_weights(folder).generator.state_dict() for folder in (site.run, tmp_path / "head"))
    assert all(torch.equal(before[key], after[key]) for key in before)
    assert {key.split(".")[0] for key in after.keys() - before.keys()} == {"uncertainty"}
    further = adapt_recipe(read_recipe(site.compact), start_from=tmp_path / "head", steps=2)
    for name, changes in (("dropped", []), ("stale", ["network.uncertainty_width=4"])):
        weights = train(adapt_recipe(further, settings=changes), tmp_path / name, **options).weights
        assert load_weights(weights).generator.uncertainty is None  # it described the earlier image


@pytest.mark.parametrize("fully_3d", [False, True])
def test_an_example_has_its_truth_and_its_lesions_where_the_scan_shows_them(fully_3d, monkeypatch):
    centre_mm = np.array([4.0, -18.0, 26.0])

    def ball_in_a_body(axes, rng):
        z, y, x = np.meshgrid(*axes, indexing="ij")
        body = (np.hypot(y, x) < 50).astype(np.float32)
        ball = np.linalg.norm(np.stack([z, y, x], -1) - centre_mm, axis=-1) < 7
        return phantoms.Phantom(body * np.float32(1) + np.float32(5) * ball, body, [(centre_mm, 7.0)])

    monkeypatch.setattr(scans, "_trues", lambda *_, **__: 1e7)
    setup = scans.Setup(SinogramGeometry(11, 42, 64, 4.0, 4.0), 4.0, 6.0, fully_3d)
    example = scans.simulate_example(setup, ball_in_a_body, np.random.default_rng(3))
    marks, _, middle, *_, truth = (volume[:11] for volume in example.volumes)
    assert marks.sum() == pytest.approx(7 / 4)
    for image in (middle, truth):
        assert np.abs(np.argwhere(image > image.max() / 2).mean(0) - np.argwhere(marks)[0]).max() < 0.6
    assert middle.sum() == pytest.approx(truth.sum(), rel=0.03)
    assert (example.conditions[-1] > 0.5) == fully_3d


def test_the_lesion_loss_changes_the_step(site):
    recipes = [adapt_recipe(read_recipe(site.compact), settings=[f"stage.1.lesion_share={n}"]) for n in (0, 1)]
    target = torch.ones(1, 1, 8, 16, 16)
    batch = Batch(target.repeat(1, 5, 1, 1, 1), torch.zeros(1, 9), target.clone(), target, 0 * target)
    batch.target[..., 3:6, 7:10, 7:10], batch.lesions[..., 4, 8, 8] = 3, 1.8
    plain, heedful = (Trainer(recipe).advance(batch) for recipe in recipes)
    assert heedful["lesion"] > 2 * heedful["pixel"]
    assert heedful["gradient"] > 2 * plain["gradient"]


def test_a_run_is_not_replaced_or_bent_by_accident(site):
    before = state(site.run)
    for options, cause in (
        ([], "Add --resume"),
        (["--resume", "--overwrite"], "one of them"),
        (["--resume", "--set", "network.unets=2"], "cannot change"),
        (["--overwrite", "--start-from", site.run], "would replace the weights"),
        (["--overwrite", "--images", site.run / "none"], "no such folder"),
        (["--overwrite", "--set", "vgg=./none"], "no such file"),
        (["--overwrite", "--set", "network.widths=[4096, 4096, 4096]"], "limit"),
    ):
        result = petgan(site.compact, "-o", site.run, *options)
        assert (result.exit_code, cause in result.output) == (1, True), result.output
    assert state(site.run) == before


def test_weights_and_checkpoints_hold_no_name_of_the_users_and_the_run_still_resumes(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_vgg(tmp_path / "Smith_vgg")
    shutil.copytree(site.run, "Smith_start")
    shutil.copy(site.compact, "Smith.toml")
    (tmp_path / "Smith_John").mkdir()
    Picture.new("L", (9, 9), 200).save("Smith_John/Smith.png")
    options = ["--images", "Smith_John", "--start-from", "Smith_start", "--set", "vgg=Smith_vgg", "--steps", 2]
    assert petgan("Smith.toml", "-o", "Smith_run", *options).exit_code == 0
    shutil.rmtree("Smith_start")
    assert "Finished" in petgan("-o", "Smith_run", "--resume", "--steps", 3).output
    run = tmp_path / "Smith_run"
    assert [file.name for file in run.rglob("*.*") if b"Smith" in file.read_bytes()] == ["run.json"]
    (run / "run.json").unlink()
    assert "Give --images or vgg again" in petgan("-o", run, "--resume", "--steps", 4).output


@pytest.mark.parametrize("name", ["log.csv", "last.safetensors", "checkpoint.safetensors", "curves.png", "run.json"])
@pytest.mark.parametrize("option", ["--overwrite", "--resume"])
def test_a_users_file_with_a_runs_name_is_never_lost(site, tmp_path, name, option):
    (tmp_path / name).write_text("mine")
    assert petgan(site.compact, "-o", tmp_path, "--cache", site.cache, option).exit_code == 1
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}


def test_overwrite_replaces_a_run_alone_and_not_while_it_trains(site, tmp_path):
    shutil.copytree(site.run, tmp_path, dirs_exist_ok=True)
    (tmp_path / "notes.csv").write_text("mine")
    command, rivals = [site.compact, "-o", tmp_path, "--cache", site.cache, "--overwrite"], []
    recipe = adapt_recipe(read_recipe(site.compact), steps=2)
    train(recipe, tmp_path, overwrite=True, cache=site.cache, progress=lambda _: rivals.append(petgan(*command).output))
    assert "another run is training here" in rivals[-1]
    assert (load_weights(tmp_path).training["step"], (tmp_path / "notes.csv").read_text()) == (2, "mine")
    assert not (tmp_path / "curves.png").exists()


def test_a_gradient_that_is_not_finite_changes_nothing_and_soon_stops_the_run(site):
    trainer = Trainer(adapt_recipe(read_recipe(site.compact), settings=["stage.1.steps=99"]))
    before, ones = tensors_sha256(trainer.generator.state_dict()), torch.ones(1, 1, 2, 8, 8)
    with pytest.raises(PetganError, match="diverged"):
        for _ in range(20):
            trainer.advance(Batch(ones.repeat(1, 5, 1, 1, 1), torch.zeros(1, 9), ones * torch.nan, ones))
    assert tensors_sha256(trainer.generator.state_dict()) == before


def test_an_example_that_was_cut_short_is_simulated_again(tmp_path):
    path = tmp_path / "example.npy"
    cached(path, lambda: np.arange(99))
    assert cached(path, lambda: np.zeros(99))[-1] == 98
    for length in (0, 200):
        path.write_bytes(path.read_bytes()[:length])
        assert cached(path, lambda: np.arange(99))[-1] == 98
    assert list(tmp_path.iterdir()) == [path]

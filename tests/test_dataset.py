"""`petgan dataset`, its measures, and folders of users' images."""

import csv
import json
from itertools import product

import nibabel
import numpy as np
import pytest
from PIL import Image as Picture
from scipy import ndimage
from typer.testing import CliRunner

from petgan.cli.main import app
from petgan.core.errors import PetganError
from petgan.core.geometry import centres_mm
from petgan.io.images.folder import open_image_folder
from petgan.training import dataset as measures
from petgan.training import phantoms
from petgan.training.dataset import build_dataset

RAMP = np.tile(np.arange(256, dtype=np.float32) / 255, (256, 1))


def test_measures_of_images_with_known_values():
    assert measures.entropy_bits(RAMP) == pytest.approx(8)
    assert measures.entropy_bits(RAMP.round()) == pytest.approx(1)
    assert measures.contrast(RAMP.round()) == pytest.approx(0.5)
    assert measures.symmetry(RAMP) == pytest.approx(1)
    assert measures.symmetry((RAMP + RAMP.T) / 2) == pytest.approx(0, abs=1e-5)
    assert measures.fractal_dimension(RAMP) == pytest.approx(2, abs=0.01)
    assert measures.fractal_dimension(np.indices((256, 256)).sum(0) % 2) == pytest.approx(3)


def drawn(source, seed):
    axes = [centres_mm(count, 3.0) for count in (12, 80, 70)]
    return source(axes, np.random.default_rng(seed))


def test_tracers_have_their_own_contrast_on_the_same_anatomy():
    axes, ratios = [centres_mm(count, 3.0) for count in (12, 80, 70)], {}
    for source, seed in product((phantoms.brain, phantoms.amyloid, phantoms.tau), range(3)):
        labels, activity = (
            phantoms._posed_head(axes, np.random.default_rng(seed))[0].numpy(),
            drawn(source, seed).activity,
        )
        ratios.setdefault(source, []).append(np.median(activity[labels == 2]) / np.median(activity[labels == 3]))
    assert np.median(ratios[phantoms.brain]) > 2.5
    assert 0.3 < np.median(ratios[phantoms.amyloid]) < 1.4
    assert 0.6 < np.median(ratios[phantoms.tau]) < 2


@pytest.mark.parametrize(
    ("name", "contrast", "spots"), [("striatal", 2.5, 1), ("vessels", 4, 3), ("torso", 4, 1), ("lesions", 1.6, 12)]
)
def test_hot_structures_are_small_and_stand_out(name, contrast, spots):
    counts = []
    for seed in range(3):
        phantom = drawn(phantoms.GENERATORS[name], seed)
        inside = phantom.activity[phantom.density > 0]
        hot = phantom.activity > contrast * np.median(inside)
        assert hot.sum() < 0.3 * inside.size
        counts.append(ndimage.label(hot)[1])
    assert np.median(counts) >= spots


def test_a_set_is_seeded_and_its_table_describes_its_files(tmp_path):
    result = CliRunner().invoke(app, ["dataset", "-o", str(tmp_path / "a"), "--count", "4"])
    assert [line.split()[0] for line in result.output.splitlines()[1:6]] == [
        *("fractal", "sheets", "shapes", "inserts", "all")
    ]
    with (tmp_path / "a/measures.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(open_image_folder(tmp_path / "a").readers) == 4
    for row in rows:
        with Picture.open(tmp_path / "a/images" / row["image"]) as picture:
            assert np.std(np.asarray(picture) / 65535) == pytest.approx(float(row["contrast"]), abs=1e-3)
    first = "images/fractal-000000.png"
    for seed in (0, 1):
        build_dataset(tmp_path / "b", 1, seed=seed, overwrite=True)
        assert ((tmp_path / "a" / first).read_bytes() == (tmp_path / "b" / first).read_bytes()) == (seed == 0)


@pytest.mark.parametrize("listed", [True, False], ids=["with a list", "as version 0.1 wrote it"])
def test_overwrite_removes_the_earlier_sets_files_alone(tmp_path, listed):
    build_dataset(tmp_path, 3, generators=["inserts", "points"])
    if not listed:
        record = json.loads((tmp_path / "dataset.json").read_text())
        (tmp_path / "dataset.json").write_text(json.dumps({key: record[key] for key in record.keys() - {"Files"}}))
    (tmp_path / "images/inserts-000007.png").write_text("mine")
    build_dataset(tmp_path, 1, generators="inserts", overwrite=True)
    assert sorted(p.name for p in (tmp_path / "images").iterdir()) == ["inserts-000000.png", "inserts-000007.png"]
    (tmp_path / "dataset.json").unlink()
    with pytest.raises(PetganError, match="in the result's way"):
        build_dataset(tmp_path, 1, generators="inserts", overwrite=True)


def test_pictures_and_volumes_as_users_keep_them(tmp_path):
    own = tmp_path / "own"
    (own / "more").mkdir(parents=True)
    grey = Picture.fromarray((255 * RAMP[:100]).astype(np.uint8))
    grey.convert("RGB").save(own / "PHOTO.JPG")
    Picture.fromarray((60000 * RAMP).astype(np.uint16)).save(own / "more/deep.tif")
    nibabel.save(nibabel.Nifti1Image(np.stack(3 * [RAMP[::8, ::8]], -1), np.diag([4, 4, 4, 1])), own / "pet.nii.gz")
    Picture.new("L", (9, 9)).save(own / "blank.png")
    for name in ("notes.txt", "._PHOTO.JPG", "Thumbs.db"):
        (own / name).write_text("not an image")
    folder = open_image_folder(own)
    assert len(folder.readers) == 3
    summary = build_dataset(tmp_path / "set", 6, images=own)
    assert list(summary) == ["own", "all"]
    assert summary["own"]["entropy_bits"][0] > 1
    grey.save(own / "PHOTO.JPG", quality=5)
    assert open_image_folder(own).fingerprint != folder.fingerprint


def test_bad_folders_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(PetganError, match="holds no image"):
        build_dataset(tmp_path / "set", images=tmp_path)
    (tmp_path / "broken.png").write_bytes(b"\x89PNG\r\n")
    with pytest.raises(PetganError, match=r"broken\.png: is not a readable picture"):
        build_dataset(tmp_path / "set", images=tmp_path)
    assert not (tmp_path / "set").exists()

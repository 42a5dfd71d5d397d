"""What surrounds the `paper` preset and its rivals: the training pairs, the orientation and the scale."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from analytic import disc, stack

from petgan.core.errors import PetganError
from petgan.core.geometry import Grid, SinogramGeometry
from petgan.core.sinogram import Sinogram
from petgan.networks.presets import build_generator, network_config
from petgan.networks.weights import save_weights
from petgan.recon.methods import Gan
from petgan.recon.run import reconstruct
from petgan.training.plane_data import PlaneData, PlaneDataConfig

GRID = Grid(64, 4.0)
BODY, SPOT = ((10, -5), (85, 65), 200.0), ((45, 20), (16, 16), 600.0)


def perfect_network(inputs, *_):
    """A plain filtered back-projection of the whole turn, scaled as a network's image is."""
    frequencies, axis = np.fft.rfftfreq(2048), np.arange(256) - 127.5
    filtered = np.fft.irfft(np.fft.rfft(inputs[0, 0, 0].numpy() + 1, 2048) * frequencies)[:, :256]
    image = sum(
        np.interp(axis * np.cos(angle) + axis[:, None] * np.sin(angle), np.arange(256) - 128, view, 0, 0)
        for angle, view in zip(np.arange(0, 256, 3) * np.pi / 128, filtered[::3], strict=True)
    ) * (np.hypot(axis, axis[:, None]) < 125)
    return 2 * [torch.from_numpy(2 * image / image.max() - 1).float()[None, None, None]]


def test_training_pairs_match_however_they_are_mirrored(tmp_path):
    geometry = SinogramGeometry(1, 64, 101, 2.0, 3.0, first_view_rad=0.7)
    config = PlaneDataConfig(mix={"inserts": 1}, examples=32, batch=8, noise_free_share=1, geometry=geometry)
    batch = PlaneData(config, tmp_path, lambda step: False).batch(0)
    for sinogram, target in zip(batch.inputs, batch.target[:, 0, 0].numpy(), strict=True):
        assert (target.min(), target.max(), sinogram.max()) == (-1, 1, 1)
        image = perfect_network(sinogram[None])[0][0, 0, 0].numpy()
        turns = [np.rot90(plane, turn) for plane in (image, image.T) for turn in range(4)]
        likeness = [np.corrcoef(turn.ravel(), target.ravel())[0, 1] for turn in turns]
        assert likeness[0] == max(likeness) > 0.9


@pytest.mark.parametrize(("first_view_rad", "arc_radius_mm"), [(0.0, None), (0.6, 200.0)])
def test_a_perfect_network_gives_the_right_place_and_true_units(first_view_rad, arc_radius_mm):
    geometry = SinogramGeometry(1, 90, 120, 3.0, 2.5, first_view_rad, arc_radius_mm)
    model = SimpleNamespace(generator=perfect_network, config=SimpleNamespace(latent=1))
    image = reconstruct(Sinogram(stack(geometry, BODY, SPOT), geometry), GRID, Gan(network=model)).values[0]
    assert image[disc(64, 4, (45, 20), 10)].mean() == pytest.approx(800, rel=0.06)
    for mirrored in ((-45, 20), (45, -20), (-45, -20)):
        assert image[disc(64, 4, mirrored, 10)].mean() == pytest.approx(200, rel=0.08)
    excess = np.maximum(image - 400, 0)
    centre = [np.average(GRID.axis_mm, weights=excess.sum(axis)) for axis in (0, 1)]
    assert centre == pytest.approx((45, 20), abs=0.5)


def test_any_weights_keep_each_planes_total(tmp_path):
    torch.manual_seed(0)
    save_weights(tmp_path / "w", build_generator(network_config("paper", {"width": 1})))
    geometry, levels = SinogramGeometry(3, 40, 100, 3.0, 3.0), np.float32([1, 0, 0.01])
    sinogram = Sinogram(stack(geometry, BODY) * levels[:, None, None], geometry)
    image = reconstruct(sinogram, GRID, Gan(weights=str(tmp_path / "w"))).values
    assert image.sum((1, 2)) * GRID.pixel_mm**2 == pytest.approx(levels * 200 * np.pi * 85 * 65, rel=0.01)


def test_an_empty_image_of_an_active_plane_is_refused(tmp_path):
    generator, geometry = build_generator(network_config("deeppet", {"width": 1})), SinogramGeometry(1, 40, 100, 3, 3)
    torch.nn.init.constant_(generator.module1[-1].bias, -9)
    save_weights(tmp_path / "w", generator)
    with pytest.raises(PetganError, match="Train them for longer"):
        reconstruct(Sinogram(stack(geometry, BODY), geometry), GRID, Gan(weights=str(tmp_path / "w")))

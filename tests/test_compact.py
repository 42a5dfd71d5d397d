import numpy as np
import pytest
import torch

from petgan.core.geometry import centres_mm
from petgan.networks.compact import CHANNELS, CONDITIONS, CompactConfig, CompactGenerator
from petgan.networks.weights import load_weights
from petgan.training.phantoms import GENERATORS

AXES = [centres_mm(6, 2.0), centres_mm(96, 2.4), centres_mm(84, 2.4)]


@pytest.mark.parametrize("name", GENERATORS)
def test_training_objects_follow_their_seed_and_are_not_negative(name):
    first, again, other = (GENERATORS[name](AXES, np.random.default_rng(seed)).activity for seed in (1, 1, 2))
    assert first.shape == (6, 96, 84)
    assert first.min() >= 0 < first.max()
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_the_generator_is_scale_equivariant_and_batches_agree_with_single_examples():
    torch.manual_seed(0)
    generator = CompactGenerator(CompactConfig((8, 8, 8), style_width=8))
    inputs, conditions, latent = torch.rand(2, CHANNELS, 4, 16, 24), torch.rand(2, CONDITIONS), torch.randn(2, 1024)
    image = generator(inputs, conditions, latent)[1]
    torch.testing.assert_close(generator(1000 * inputs, conditions, latent)[1] / 1000, image)
    torch.testing.assert_close(generator(inputs[1:], conditions[1:], latent[1:])[1], image[1:])


def test_the_shipped_weights_make_nothing_from_nothing():
    generator = load_weights().generator
    assert not generator(torch.zeros(1, CHANNELS, 8, 16, 16), torch.ones(1, CONDITIONS), torch.ones(1, 1024))[1].any()

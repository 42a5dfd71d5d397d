"""The networks against section 2.1 of the paper, and the losses against its equations."""

import math

import numpy as np
import pytest
import torch
from skimage.metrics import structural_similarity
from tiny_training import write_vgg
from torch import nn

from petgan.core.errors import PetganError
from petgan.networks.deeppet import DeepPet, DeepPetConfig
from petgan.networks.paper import AdaIN, PaperConfig, PaperGenerator, PatchDiscriminator
from petgan.networks.vgg import VggFeatures
from petgan.training import losses
from petgan.training.data import Batch

DOWN, UP, LEVEL = (nn.Conv2d, 4, 2), (nn.ConvTranspose2d, 4, 2), (nn.Conv2d, 4, 1)


def trace(network, *inputs):
    """Each convolution as it runs: ((kind, kernel, stride), inputs, filters, side of its output)."""
    seen = []

    def note(layer, given, output):
        seen.append(((type(layer), layer.kernel_size[0], layer.stride[0]), given[0].shape[1], *output.shape[1:3]))

    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.register_forward_hook(note)
    with torch.no_grad():
        network(*inputs)
    return seen


def kinds(block):
    return [type(layer) for layer in block if not isinstance(layer, nn.Identity)]


def empty(*shape):
    """A tensor without values, which gives the shapes of a full-width network at no cost."""
    return torch.empty(1, *shape, device="meta")


@pytest.fixture(scope="module")
def full():
    with torch.device("meta"):
        return PaperGenerator(PaperConfig())


def test_module_1_is_three_u_nets_of_eight_levels(full):
    encoder = [(3, 64, 128), (64, 128, 64), (128, 256, 32), (256, 512, 16), *((512, 512, n) for n in (8, 4, 2, 1))]
    decoder = [(512, 512, 2), *((1024, 512, n) for n in (4, 8, 16)), (1024, 256, 32), (512, 128, 64), (256, 64, 128)]
    unet = [(DOWN, *layer) for layer in encoder] + [(UP, *layer) for layer in [*decoder, (128, 3, 256)]]
    assert trace(full.module1, empty(3, 256, 256)) == 3 * unet
    first = full.module1[0]
    assert all(kinds(layer) == [nn.Conv2d, nn.GroupNorm, nn.LeakyReLU] for layer in first.encoder)
    assert kinds(first.bottleneck) == [nn.Conv2d, nn.ReLU]
    assert kinds(first.output) == [nn.ConvTranspose2d, nn.Tanh]
    assert all(n.num_groups == n.num_channels for n in full.modules() if isinstance(n, nn.GroupNorm))


def test_module_2_has_the_papers_layers(full):
    encoder = [(LEVEL, 3, 64, 256), (DOWN, 64, 128, 128), (DOWN, 128, 256, 64), (DOWN, 256, 512, 32)]
    encoder += [(DOWN, 512, 512, 16)]
    residual = [(LEVEL, inputs, 512, 16) for inputs in (512, 512, 1024, 512, 1024, 512)]
    adain = [(LEVEL, 1024, 512, 16), (LEVEL, 512, 512, 16), ((nn.Conv2d, 1, 1), 1024, 512, 16)]
    adain += 4 * [(LEVEL, 512, 512, 16)]
    decoder = [(UP, 512, 512, 32), (UP, 512, 256, 64), (UP, 256, 128, 128), (UP, 128, 64, 256), (LEVEL, 64, 3, 256)]
    assert trace(full.module2, empty(3, 256, 256), empty(1024)) == encoder + residual + adain + decoder
    mapping = [layer for layer in full.module2.mapping if isinstance(layer, nn.Linear)]
    assert [(layer.in_features, layer.out_features) for layer in mapping] == [(1024, 512), (512, 512), (512, 512)]
    assert [kinds(layer)[1:] for layer in full.module2.decoder] == [
        *3 * [[nn.GroupNorm, nn.Dropout, nn.ReLU]],
        [nn.GroupNorm, nn.ReLU],
        [nn.Tanh],
    ]


@pytest.mark.parametrize("style", [True, False])
def test_the_latent_acts_through_the_style_embedding_alone(style):
    torch.manual_seed(0)
    generator = PaperGenerator(PaperConfig(width=1, unets=1, style=style)).eval().requires_grad_(False)
    sinogram = torch.rand(1, 1, 1, 256, 256)
    (coarse, refined), (same, other) = (generator(sinogram, None, torch.randn(1, 1024)) for _ in range(2))
    assert torch.equal(coarse, same)
    assert torch.equal(refined, other) != style


def test_adain_gives_each_channel_the_styles_mean_and_deviation():
    layer = AdaIN(2, 4)
    layer.load_state_dict({"affine.weight": torch.eye(4), "affine.bias": torch.zeros(4)})
    output = layer(7 + 5 * torch.randn(1, 2, 30, 30), torch.tensor([[1.0, 2, -3, 4]]))[0].detach()
    assert output.mean((1, 2)).tolist() == pytest.approx([-3, 4], abs=1e-4)
    assert output.std((1, 2)).tolist() == pytest.approx([2, 3], rel=1e-2)


def test_the_papers_discriminator():
    with torch.device("meta"):
        layers = trace(PatchDiscriminator(), empty(1, 256, 256), empty(1, 256, 256))
    assert layers == [(DOWN, 2, 64, 128), (DOWN, 64, 128, 64), ((nn.Conv2d, 1, 1), 128, 1, 64)]


@pytest.mark.parametrize("field", [10, 16, 70])
def test_one_verdict_sees_its_receptive_field(field):
    torch.manual_seed(0)
    critic, image = PatchDiscriminator(field, 2), torch.rand(1, 1, 128, 128, requires_grad=True)
    for layer in critic.hidden:
        layer[1] = nn.Identity()  # the normalisation's statistics span the image, and are not counted
    logits = critic(torch.zeros_like(image), image)[0][0, 0]
    logits[len(logits) // 2, len(logits) // 2].backward()
    seen = image.grad[0, 0] != 0
    assert (seen.any(0).sum(), seen.any(1).sum()) == (field, field)


def test_deeppet_has_31_convolutions_and_a_bottleneck_of_1024():
    with torch.device("meta"):
        layers = trace(DeepPet(DeepPetConfig()).eval(), empty(1, 1, 256, 256), None, None)
    assert len(layers) == 31
    assert layers[0] == ((nn.Conv2d, 7, 1), 1, 32, 256)
    assert max(layer[2:] for layer in layers) == (1024, 16)
    assert layers[-1][2:] == (1, 256)


def test_ssim_agrees_with_scikit_image():
    rng = np.random.default_rng(0)
    first = rng.random((40, 50))
    second = 0.7 * first + 0.2 * rng.random((40, 50))
    expected = structural_similarity(first, second, data_range=1, gaussian_weights=True, use_sample_covariance=False)
    found = losses.ssim(*(torch.from_numpy(2 * plane - 1).float()[None, None] for plane in (first, second)))
    assert float(found) == pytest.approx(expected, abs=1e-4)


def test_losses_against_sums_by_hand():
    ones, zeros = torch.ones(1, 2, 3, 3), torch.zeros(1, 2, 3, 3)
    assert losses.pixel_loss(3 * ones, zeros, 2 * ones) == 18
    assert losses.pixel_loss(3 * ones, zeros, 2 * ones, norm=1) == 6
    assert losses.feature_loss([ones, 3 * ones], [zeros, zeros]) == (1 + 3) / 2
    assert losses.content_loss([ones, 3 * ones], [zeros, zeros]) == 1 + 9
    assert losses.style_loss(5 * [2 * ones], 5 * [zeros]) == 4 * 4**2 / (4 * 2**2)  # a 2 x 2 Gram matrix of fours
    logit = ones * math.log(0.8 / 0.2)
    assert float(losses.adversarial_loss(logit)) == pytest.approx(-math.log(0.8))
    assert float(losses.discriminator_loss(logit, logit)) == pytest.approx(-(math.log(0.8) + math.log(0.2)) / 2)


@pytest.mark.parametrize("noise", [0.0, 2.0])
def test_overshoot_is_measured_from_the_highest_neighbour(noise):
    torch.manual_seed(0)
    output, target, weight = torch.rand(3, 2, 1, 4, 5, 6)
    ceiling = nn.functional.max_pool3d(target, 3, 1, 1)
    expected = weight * (2 * output - 1.04 * ceiling).relu() ** 2 / (1 + noise**2 / (ceiling**2 + 0.01))
    torch.testing.assert_close(losses.overshoot_loss(2 * output, target, weight, noise), expected.mean())
    assert losses.overshoot_loss(1.03 * ceiling, target, weight, noise) == 0


def test_the_lesion_loss_sees_a_lesions_mean_total_and_maximum_and_false_spots():
    flat, marks = torch.ones(1, 1, 9, 30, 30), torch.zeros(1, 1, 9, 30, 30)
    target, marks[..., 4, 6, 6] = flat.clone(), 1.8  # a radius that takes in 3 x 3 x 3 voxels
    target[..., 3:6, 5:8, 5:8] = 4
    batch = Batch(flat.repeat(1, 5, 1, 1, 1), torch.zeros(1, 9), target, flat, marks)

    def loss(*changes):
        output = target.clone()
        for place, change in changes:
            output[0, 0][place] += change
        return float(losses.lesion_loss(output, batch)) * flat.numel() / 450

    assert loss() == 0
    assert loss((np.s_[3:6, 5:8, 5:8], -3)) == pytest.approx(4 * 0.75**4 + 0.75**2 * (1 / 4 + 1 / 8 + 1 / 8))
    assert loss(((4, 6, 9), -1)) == pytest.approx((1 / 27 / 4) ** 2 / 8)  # beside it: the total alone
    assert loss(((4, 6, 6), 2), ((4, 6, 5), -2)) == pytest.approx(0.5**2 / 8 + 3 * 0.5**2 + (2 / 6) ** 2 / 2)
    assert loss(((4, 20, 20), 3), ((4, 25, 5), -1)) == pytest.approx(1 / 2)  # a false hot spot; not a cold one


def test_the_likelihood_is_best_where_the_deviation_is_the_rms_error():
    error, level = torch.tensor([1.0, -7.0, 99.0]), torch.tensor([3.0, 3.0, 0.0])
    for guess, sign in ((4.0, -1), (5.0, 0), (6.0, 1)):
        deviation = torch.tensor(guess, requires_grad=True)
        losses.likelihood_loss(error, deviation.expand(3), level).backward()
        assert np.sign(round(float(deviation.grad), 5)) == sign


@pytest.mark.parametrize(
    ("layers", "taps"), [((2, 2, 4, 4, 4), (1, 6, 11, 20, 29)), ((2, 2, 3, 3, 3), (1, 6, 11, 18, 25))], ids=["19", "16"]
)
def test_vgg_gives_the_first_activation_of_each_block(tmp_path, layers, taps):
    reference, planes = write_vgg(tmp_path, layers), 2 * torch.rand(2, 1, 32, 32) - 1
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    for found, tap in zip(VggFeatures(str(tmp_path), 5)(planes), taps, strict=True):
        torch.testing.assert_close(found, reference[: tap + 1](((planes + 1) / 2 - mean) / deviation))


def test_a_folder_without_a_vgg_is_refused(tmp_path):
    with pytest.raises(PetganError, match="no such file"):
        VggFeatures(str(tmp_path), 5)
    write_vgg(tmp_path, (2, 2))
    with pytest.raises(PetganError, match="2 of the 5 blocks"):
        VggFeatures(str(tmp_path), 5)

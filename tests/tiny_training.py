"""Recipes and a stand-in VGG that are small enough to train in a test."""

import torch
from safetensors.torch import save_file
from torch import nn

SCANNER = "geometry = { planes = 8, views = 28, bins = 65, plane_mm = 4.0, bin_mm = 4.0 }"
ALL_LOSSES = "{ pixel = 1, adversarial = 0.01, feature = 0.1, style = 0.3, content = 0.01, ssim = 0.3 }"


def write_vgg(folder, layers=(2, 2, 4, 4, 4)):
    """VGG-19's layout, narrow and random, saved as timm saves it. Returns the network itself."""
    torch.manual_seed(0)
    features, channels = nn.Sequential(), 3
    for count in layers:
        for _ in range(count):
            features.extend([nn.Conv2d(channels, 4, 3, padding=1), nn.ReLU()])
            channels = 4
        features.append(nn.MaxPool2d(2))
    folder.mkdir(exist_ok=True)
    save_file({f"features.{key}": value for key, value in features.state_dict().items()}, folder / "model.safetensors")
    return features


def compact_recipe(vgg):
    return f"""
preset = "compact"
optimiser = "muon"
precision = "float32"
discriminator_width = 4
planes_per_step = 1
vgg = '{vgg}'
vgg_depth = 2
log_every = 2
checkpoint_every = 4

[network]
widths = [8, 8, 8]
unets = 1
style_width = 4
style_blocks = 1
latent = 8

[data]
mix = {{ inserts = 1 }}
batch_voxels = 1
first_examples = 2
steps_per_example = 1000
validation_examples = 1
psf_fwhm_mm = 5
{SCANNER}

[[stage]]
steps = 2
learning_rate = [5e-3, 5e-3]
coarse_share = 0.1
losses = {{ pixel = 1 }}

[[stage]]
steps = 10
learning_rate = [5e-3, 0]
coarse_share = 0.1
losses = {ALL_LOSSES}
"""


def paper_recipe(vgg):
    return f"""
preset = "paper"
betas = [0.5, 0.99]
precision = "float32"
discriminator_width = 2
planes_per_step = 1
vgg = '{vgg}'

[network]
width = 4
unets = 1
adain_blocks = 1

[data]
mix = {{ inserts = 1 }}
brain_share = 0
examples = 4
batch = 1
validation_examples = 1
{SCANNER}

[[stage]]
train = "module1"
steps = 10
learning_rate = [0.03, 0.03]
losses = {ALL_LOSSES}

[[stage]]
train = "module2"
steps = 10
learning_rate = [0.03, 0.03]
losses = {ALL_LOSSES}
"""

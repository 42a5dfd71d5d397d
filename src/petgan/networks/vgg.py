"""VGG features for the style and content losses. Only training needs them."""

from __future__ import annotations

import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from petgan.core.errors import PetganError

PUBLIC_VGGS = ("timm/vgg19.tv_in1k", "timm/vgg16.tv_in1k")
_FILE = "model.safetensors"
_REMEDY = f"Set vgg in the recipe to {', '.join(PUBLIC_VGGS)}, or a folder with their {_FILE}."
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class VggFeatures(nn.Module):
    """The first activation of each of the first `depth` blocks, of any VGG without batch normalisation."""

    def __init__(self, source: str, depth: int) -> None:
        super().__init__()
        path = _locate(source)
        try:
            self.blocks = nn.ModuleList(nn.ModuleList(block) for block in _read_blocks(path, depth))
        except (SafetensorError, ValueError, RuntimeError) as error:
            raise PetganError(f"{path}: does not hold a VGG's weights ({error!s:.200}). {_REMEDY}") from None
        self.statistics = nn.Parameter(torch.tensor([_IMAGENET_MEAN, _IMAGENET_DEVIATION])[..., None, None])
        self.requires_grad_(False)

    def forward(self, planes: Tensor) -> list[Tensor]:
        """`planes` is (n, 1, y, x), from -1 to 1."""
        mean, deviation = self.statistics
        features = (((planes + 1) / 2 - mean) / deviation).contiguous(memory_format=torch.channels_last)
        found: list[Tensor] = []
        for block in self.blocks:
            if found:
                features = max_pool2d(features, 2, ceil_mode=True)
            for number, layer in enumerate(block.children()):
                features = layer(features).relu_()
                if number == 0:
                    found.append(features)
        return found


def _locate(source: str) -> Path:
    path = Path(source) / _FILE if Path(source).is_dir() else Path(source)
    if path.is_file():
        return path
    if Path(source).exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise PetganError(f"{path}: no such file. {_REMEDY}")
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(source, _FILE)
        return Path(cached if isinstance(cached, str) else hf_hub_download(source, _FILE))
    except ImportError:
        raise PetganError(f"{source}: fetching it needs huggingface_hub. Run: pip install huggingface_hub") from None
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise PetganError(f"{source}: Hugging Face did not give it ({type(error).__name__}). {_REMEDY}") from None


def _read_blocks(path: Path, depth: int) -> list[list[nn.Conv2d]]:
    """Layers are numbered as torchvision and timm do: a step of three, not two, means a pooling layer between."""
    blocks: list[list[nn.Conv2d]] = []
    with safe_open(path, "pt") as file:
        matches = (re.fullmatch(r"features\.(\d+)\.weight", key) for key in file.keys())  # noqa: SIM118
        numbers, channels = sorted(int(match[1]) for match in matches if match), 3
        for number in numbers:
            state = {name: file.get_tensor(f"features.{number}.{name}") for name in ("weight", "bias")}
            layer = nn.Conv2d(channels, len(state["bias"]), 3, padding=1)
            layer.load_state_dict(state)
            channels = layer.out_channels
            if number - 2 not in numbers:
                blocks.append([])
            blocks[-1].append(layer)
            if len(blocks) == depth:
                return blocks
    raise ValueError(f"it has {len(blocks)} of the {depth} blocks wanted")

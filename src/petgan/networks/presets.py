"""The generators, by name. Each maps (inputs, conditions, latent) to the images of Modules 1 and 2."""

from __future__ import annotations

from typing import Any

from petgan.networks.compact import CompactConfig, CompactGenerator
from petgan.networks.configuration import from_table, require
from petgan.networks.deeppet import DeepPet, DeepPetConfig
from petgan.networks.paper import PaperConfig, PaperGenerator

Generator = CompactGenerator | PaperGenerator | DeepPet
NetworkConfig = CompactConfig | PaperConfig | DeepPetConfig

PRESETS: dict[str, tuple[Any, Any]] = {
    "compact": (CompactConfig, CompactGenerator),
    "paper": (PaperConfig, PaperGenerator),
    "deeppet": (DeepPetConfig, DeepPet),
}


def network_config(preset: object, table: object) -> NetworkConfig:
    """Raises ValueError, naming the key."""
    if not isinstance(preset, str) or preset not in PRESETS:
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r:.40}")
    config: NetworkConfig = from_table(PRESETS[preset][0], table, "network")
    require(config, 1, 4096, *(name for name, value in vars(config).items() if type(value) in (int, tuple)))
    require(config, 1, 32, *(name for name in vars(config) if name.endswith(("unets", "blocks"))))
    require(config, 1, 2, "modules")
    return config


def preset_of(config: NetworkConfig) -> str:
    return next(name for name, (kind, _) in PRESETS.items() if isinstance(config, kind))


def build_generator(config: NetworkConfig) -> Generator:
    generator: Generator = PRESETS[preset_of(config)][1](config)
    return generator

"""The generators, by name. Each maps (inputs, conditions, latent) to the images of Modules 1 and 2."""

from __future__ import annotations

from typing import Any, Literal

from petgan.networks.compact import CompactConfig, CompactGenerator
from petgan.networks.configuration import from_table
from petgan.networks.deeppet import DeepPet, DeepPetConfig
from petgan.networks.paper import PaperConfig, PaperGenerator

Generator = CompactGenerator | PaperGenerator | DeepPet
NetworkConfig = CompactConfig | PaperConfig | DeepPetConfig
Preset = Literal["compact", "paper", "deeppet"]

PRESETS: dict[str, tuple[Any, Any]] = {
    "compact": (CompactConfig, CompactGenerator),
    "paper": (PaperConfig, PaperGenerator),
    "deeppet": (DeepPetConfig, DeepPet),
}
# Of what `recon` hands to each network. Raise it with any change there that trained weights would notice.
INPUT_VERSIONS = {"compact": 1, "paper": 1, "deeppet": 1}


def network_config(preset: str, table: dict[str, Any]) -> NetworkConfig:
    """Raises ValueError, naming the key."""
    if preset == "deeppet":  # stored files state these two, which are fixed
        table = {key: value for key, value in table.items() if (key, value) not in (("modules", 1), ("latent", 1))}
    config: NetworkConfig = from_table(PRESETS[preset][0], table, "network")
    return config


def preset_of(config: NetworkConfig) -> str:
    return next(name for name, (kind, _) in PRESETS.items() if isinstance(config, kind))


def build_generator(config: NetworkConfig) -> Generator:
    generator: Generator = PRESETS[preset_of(config)][1](config)
    return generator

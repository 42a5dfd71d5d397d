"""The options of `paper`. Importing this imports nothing heavy."""

from dataclasses import dataclass
from pathlib import Path

from petgan.core.device import device_option
from petgan.core.options import Options, option


@dataclass(frozen=True, kw_only=True)
class PaperOptions(Options):
    brainweb: Path | None = option(None, "--brainweb", "BrainWeb label maps as NIfTI, not atlas brains.", "FOLDER")
    weights: str | None = option(None, "--weights", "Default: the shipped weights.", "NAME|FILE|URL")
    sha256: str | None = option(None, "--sha256", "The checksum of weights from a URL.", "HEX")
    seed: int = option(0, "--seed", "Chooses the brains, the lesions and the noise.", low=0)
    quick: bool = option(False, "--quick", "Two coarse brains: tries the command, proves nothing.")
    device: str = device_option()

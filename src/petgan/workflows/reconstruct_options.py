"""Everything that `petgan reconstruct` can be asked. Importing this imports nothing heavy."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from petgan.core.errors import PetganError
from petgan.corrections.settings import CorrectionOptions
from petgan.io.scans.options import LoadOptions
from petgan.recon.settings import Filter, Method, Settings

# Field: its flag, and the lowest and highest values that make sense.
_RANGES = {
    "psf_fwhm_mm": ("--psf-fwhm", 0, 30),
    "pixel_mm": ("--pixel-size", 0.05, 50),
    "matrix": ("--matrix", 2, 2048),
    "iterations": ("--iterations", 1, 10_000),
    "subsets": ("--subsets", 1, 10_000),
    "cutoff": ("--cutoff", 0.01, 1),
    "post_filter_mm": ("--post-filter", 0, 100),
    "modules": ("--modules", 1, 2),
    "seed": ("--seed", 0, 2**63 - 1),
}
# The fields that only some methods use, with their flags.
_OSEM, _GAN, _FBP = (Method.OSEM, Method.OSEM_PSF), (Method.GAN,), (Method.FBP,)
_USERS = {
    "psf_fwhm_mm": ("--psf-fwhm", (Method.GAN, Method.OSEM_PSF)),
    "iterations": ("--iterations", _OSEM),
    "subsets": ("--subsets", _OSEM),
    "filter": ("--filter", _FBP),
    "cutoff": ("--cutoff", _FBP),
    "weights": ("--weights", _GAN),
    "modules": ("--modules", _GAN),
    "seed": ("--seed", _GAN),
}


def uses(method: Method, name: str) -> bool:
    """Whether the option of this name has any effect on the method."""
    return name not in _USERS or method in _USERS[name][1]


@dataclass(frozen=True, kw_only=True)
class ReconstructOptions:
    """The fields are the command's options, with units in their names."""

    method: Method = Method.GAN
    psf_fwhm_mm: float | None = None  # None: the scanner's, or 1.5 bins
    pixel_mm: float | None = None  # None: the bin size, or more if the object needs it
    matrix: int | None = None  # None: 256
    iterations: int = Settings.iterations
    subsets: int = Settings.subsets
    filter: Filter = Settings.filter
    cutoff: float = Settings.cutoff
    post_filter_mm: float = Settings.post_filter_mm
    modules: int = Settings.modules
    seed: int = Settings.seed
    weights: str | None = None  # None: the shipped weights
    weights_sha256: str | None = None
    device: str = "auto"
    subject: str | None = None  # None: from the input's name
    label: str | None = None  # the method's name in tables; None: `method`
    like: Path | None = None
    like_frame: bool = False
    load: LoadOptions = field(default_factory=LoadOptions)
    correct: CorrectionOptions = field(default_factory=CorrectionOptions)

    def __post_init__(self) -> None:
        for name, kind in (("method", Method), ("filter", Filter)):
            try:
                object.__setattr__(self, name, kind(getattr(self, name).strip().lower()))
            except ValueError:
                raise PetganError(f"--{name}: '{getattr(self, name)}' is unknown. Use {', '.join(kind)}.") from None
        if self.like is not None:
            object.__setattr__(self, "like", Path(self.like))
        if self.weights is not None:
            object.__setattr__(self, "weights", os.fspath(self.weights))
        for name, (flag, low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise PetganError(f"{flag}: {value} is out of range. Give a value from {low} to {high}.")
        if self.like_frame and not self.like:
            raise PetganError("--like-frame: there is no image to take it from. Add --like.")
        for flag, text in (("--subject", self.subject), ("--label", self.label)):
            if text is not None and not text.strip():
                raise PetganError(f"{flag}: is empty. Give a name, or leave it out.")

    def unused_flags(self, methods: Collection[str]) -> list[str]:
        """The options that were given though none of `methods` uses them."""
        given = (entry for name, entry in _USERS.items() if getattr(self, name) != getattr(ReconstructOptions, name))
        return [flag for flag, users in given if not set(users) & set(methods)]

    @property
    def method_name(self) -> str:
        """What the result is called in tables and folder names."""
        return self.label or ("gan-module-1" if (self.method, self.modules) == (Method.GAN, 1) else self.method.value)

    @property
    def input_files(self) -> list[Path]:
        """The files and folders that the options name."""
        named = [self.like, *vars(self.load).values()]
        return [Path(path) for path in named if isinstance(path, Path)] + ([Path(self.weights)] if self.weights else [])

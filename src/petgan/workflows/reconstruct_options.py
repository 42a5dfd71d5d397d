"""Everything that `petgan reconstruct` can be asked. Importing this imports nothing heavy."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from petgan.core.device import device_option
from petgan.core.errors import PetganError
from petgan.core.options import option
from petgan.corrections.settings import CorrectionOptions
from petgan.io.scans.options import LoadOptions
from petgan.recon.methods import Method, MethodOptions, uses

_filing = partial(option, panel="Patient and study")


@dataclass(frozen=True, kw_only=True)
class ReconstructOptions(MethodOptions):
    """The fields are the command's options, with units in their names. The methods declare their own."""

    method: Method = option(Method.GAN, "--method", "How to reconstruct.")
    pixel_mm: float | None = option(
        None, "--pixel-size", "Default: the bin size, or more if the object needs it.", "MM", low=0.05, high=50
    )
    matrix: int | None = option(None, "--matrix", "Pixels along each side. Default: 256.", "N", low=2, high=2048)
    device: str = device_option()
    subject: str | None = _filing(None, "--subject", "The name in tables and DICOM. Default: the input's.", "NAME")
    label: str | None = _filing(None, "--label", "The method's name in tables and DICOM.", "NAME")
    weight_kg: float | None = _filing(None, "--weight", "The patient's weight, for SUV.", "KG", positive=True, high=700)
    like: Path | None = _filing(None, "--like", "Join the patient and study of this file or folder.", "DICOM")
    like_frame: bool = _filing(False, "--like-frame", "Take its frame of reference too. Check the alignment first.")
    correct: CorrectionOptions = field(default_factory=CorrectionOptions)
    load: LoadOptions = field(default_factory=LoadOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.like_frame and not self.like:
            raise PetganError("`like_frame`: there is no image to take it from. Add `like`.")
        for name, text in (("subject", self.subject), ("label", self.label)):
            if text is not None and not text.strip():
                raise PetganError(f"`{name}`: is empty. Give a name, or leave it out.")

    def unused(self, methods: Collection[Method]) -> list[str]:
        """The options that were given though none of `methods` uses them."""
        return [name for name in self.given() if not any(uses(method, name) for method in methods)]

    @property
    def method_name(self) -> str:
        """What the result is called in tables and folder names."""
        return self.label or self.reconstructor(self.method).name

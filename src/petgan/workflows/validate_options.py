"""Everything that `petgan validate` can be asked. Importing this imports nothing heavy."""

from __future__ import annotations

from dataclasses import dataclass

from petgan.core.errors import PetganError
from petgan.core.options import option
from petgan.workflows.reconstruct_options import ReconstructOptions

_IDLE = ("method", "subsets", "filter", "cutoff", "label", "weight_kg", "like", "like_frame")


@dataclass(frozen=True, kw_only=True)
class ValidateOptions(ReconstructOptions):
    """`iterations` is for clinical OSEM-PSF, and `post_filter_mm` for the GAN."""

    frame: int | None = option(None, "--frame", "The frame to judge. Default: one of typical length.", "N", low=1)
    bed: int | None = option(None, "--bed", "The bed position to judge. Default: the middle one.", "N", low=1)
    split_seed: int = option(0, "--split-seed", "Chooses the parts of the counts, and the lesions.", "N", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.correct.given():
            raise PetganError(
                f"`{name}`: corrected frames are no longer the counts as measured, so they cannot be split. "
                "Leave it out, and choose a still part of the scan with `frames`."
            )

    def idle(self) -> list[str]:
        """The options that were given, and that only `reconstruct` uses."""
        return [name for name in self.given() if name in _IDLE]

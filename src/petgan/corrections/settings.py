"""What `--correct` is asked to do. Importing this imports nothing heavy."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from enum import StrEnum

from petgan.core.errors import PetganError

MOTION_FRAME_S = 20.0  # list mode is cut into frames this long when motion is corrected and no frames are given


class Artefact(StrEnum):
    MOTION = "motion"
    ATTENUATION = "attenuation"


@dataclass(frozen=True)
class Turn:
    """A share of the scan spent turned about the scanner's axis and shifted, from +x toward +y on scanner axes."""

    degrees: float
    share: float
    shift_xy_mm: tuple[float, float] = (0.0, 0.0)

    def __post_init__(self) -> None:
        if not (abs(self.degrees) <= 180 and 0 < self.share < 1 and math.hypot(*self.shift_xy_mm) <= 100):
            raise PetganError(
                "--turn: out of range. Give up to 180 degrees, a share between 0 and 1 (or 30%), and up to 100 mm."
            )


def parse_turn(text: str) -> Turn:
    """From `DEGREES,SHARE` or `DEGREES,SHARE,X,Y`. The share may be a percentage."""
    words = re.sub("[,;:\u00b0]", " ", text).replace("\u2212", "-").replace(" %", "%").split()
    try:
        degrees, share, *shift = (float(word.removesuffix("%")) / (100 if "%" in word else 1) for word in words)
        x, y = shift or (0.0, 0.0)
    except ValueError:
        raise PetganError(
            f"--turn: cannot read '{text}'. Give the degrees and the share of the scan, such as --turn 10,0.3."
        ) from None
    return Turn(degrees, share, (x, y))


@dataclass(frozen=True)
class CorrectionOptions:
    """The default corrects nothing."""

    motion: bool = False
    attenuation: bool = False
    skull: bool | None = None  # None: model a skull where the emission data show the cold layer that it leaves
    turns: tuple[Turn, ...] = ()  # known motion within one sinogram; with none it is estimated
    reference_frame: int | None = None  # counted from 1; None takes the pose that was held longest

    def __post_init__(self) -> None:
        if (self.turns or self.reference_frame is not None) and not self.motion:
            raise PetganError("--turn and --reference-frame belong to --correct motion. Add it, or leave them out.")
        if self.skull is not None and not self.attenuation:
            raise PetganError("--skull and --no-skull belong to --correct attenuation. Add it, or leave them out.")
        if sum(turn.share for turn in self.turns) >= 1:
            raise PetganError("--turn: the shares leave no time at the reference pose. They must add up to under 1.")

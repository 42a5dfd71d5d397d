"""The corrections that need no anatomical image, as they are asked for. Importing this imports nothing heavy."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import partial

from petgan.core.errors import PetganError
from petgan.core.options import Options, option

MOTION_FRAME_S = 20.0  # list mode is cut into frames this long when motion is corrected and no frames are given
SCALP_AND_SKULL_MM = 17  # from an adult's brain to the skin
_option = partial(option, panel="Artefacts")


@dataclass(frozen=True)
class Turn:
    """A share of the scan spent rotated about the scanner's axis, from +x toward +y on scanner axes, and shifted."""

    degrees: float
    share: float
    shift_xy_mm: tuple[float, float] = (0.0, 0.0)

    def __post_init__(self) -> None:
        if not (abs(self.degrees) <= 180 and 0 < self.share < 1 and math.hypot(*self.shift_xy_mm) <= 100):
            raise PetganError(
                "`turns`: out of range. Give up to 180 degrees, a share between 0 and 1 (or 30%), and up to 100 mm."
            )


def parse_turn(text: str) -> Turn:
    """From `DEGREES,SHARE` or `DEGREES,SHARE,X,Y`. The share may be a percentage."""
    words = re.sub("[,;:\u00b0]", " ", text).replace("\u2212", "-").replace(" %", "%").split()
    try:
        degrees, share, *shift = (float(word.removesuffix("%")) / (100 if "%" in word else 1) for word in words)
        x, y = shift or (0.0, 0.0)
    except ValueError:
        raise PetganError(
            f"`turns`: cannot read '{text}'. Give the degrees and the share of the scan, such as 10,0.3."
        ) from None
    return Turn(degrees, share, (x, y))


@dataclass(frozen=True)
class CorrectionOptions(Options):
    """The default corrects nothing."""

    motion: bool = _option(False, "--correct motion", "undo head motion, found in the emission data.")
    attenuation: bool = _option(False, "--correct attenuation", "estimate the map from them. Give one, or both.")
    skull: bool | None = _option(
        None, "--skull/--no-skull", "Whether the estimated map is a head's or a phantom's. Default: as the data show."
    )
    turns: tuple[Turn, ...] = _option(
        (),
        "--turn",
        "A known rotation about the axis, the share of the scan spent there, and any shift in mm. Positive is "
        "clockwise as seen from the bed. Repeat for more poses. Default: estimate it.",
        "DEGREES,SHARE[,X,Y]",
        parse=parse_turn,
    )
    reference_frame: int | None = _option(
        None, "--reference-frame", "Bring all frames to this one's pose, from 1. Default: the pose held longest.", "N"
    )
    align_frames: bool = _option(False, "--align-frames", "Keep the frames, each brought to the reference pose.")
    cold_rim_mm: float | None = _option(
        None,
        "--cold-rim",
        f"Matter round the activity, for the estimated map: {SCALP_AND_SKULL_MM} for a scalp and skull without "
        "uptake, or a phantom's wall.",
        "MM",
        low=0,
        high=50,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        owned = {"motion": {"turns", "reference_frame", "align_frames"}, "attenuation": {"skull", "cold_rim_mm"}}
        for owner, names in owned.items():
            if not getattr(self, owner) and (stray := sorted(names & self.given().keys())):
                raise PetganError(f"`{stray[0]}` belongs to `{owner}`. Add that, or leave it out.")
        if self.align_frames and self.turns:
            raise PetganError("`turns` describes one sinogram, and `align_frames` needs several. Give one of them.")
        if sum(turn.share for turn in self.turns) >= 1:
            raise PetganError("`turns`: the shares leave no time at the reference pose. They must add up to under 1.")

"""What `--correct` is asked to do. Importing this imports nothing heavy."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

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


@dataclass(frozen=True)
class CorrectionOptions:
    """The default corrects nothing."""

    motion: bool = False
    attenuation: bool = False
    skull: bool | None = None  # None: model a skull where the emission data show the cold layer that it leaves
    turns: tuple[Turn, ...] = ()  # known motion within one sinogram; with none it is estimated
    reference_frame: int | None = None  # counted from 1; None takes the pose that was held longest

"""One case of `simulate-artefacts`: what is asked, and what comes of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from petgan.core.geometry import Array
from petgan.core.image import Image
from petgan.core.sinogram import Correction, ScanInfo, Sinogram
from petgan.operators.rigid import Move

SCAN_S = 600.0  # the length given to a scan that is cut into frames and states none


@dataclass(frozen=True)
class Case:
    counts: float | None
    moves: tuple[Move, ...]  # the reference pose, then the turns, then the rigid moves
    shares: tuple[float, ...]
    turns: int
    cavities: int
    wedge_deg: float


@dataclass(frozen=True, eq=False)
class Outcome:
    frames: Iterable[Sinogram]
    facts: dict[str, Any]  # complete once `frames` has been read
    truth: Image | None = None  # at the reference pose
    moved: Image | None = None  # the mean over the poses
    raw: Sequence[Sinogram] = ()  # once `frames` has been read: the counts of a lone frame, before their corrections


def in_counts(counts: Array, count_size: float, like: Sinogram, info: ScanInfo) -> Sinogram:
    """Counts and what each is worth. The file keeps them apart."""
    return Sinogram(counts, like.geometry, info, np.full((1, 1, 1), count_size, np.float32))


def as_frame(info: ScanInfo, shares: tuple[float, ...], number: int) -> ScanInfo:
    whole_s = info.duration_s or SCAN_S
    return replace(
        info,
        frame_start_s=round((info.frame_start_s or 0) + whole_s * sum(shares[:number]), 3),
        duration_s=round(whole_s * shares[number], 3),
        corrections=info.corrections | {Correction.FRAME_LENGTH, Correction.DECAY},
    )

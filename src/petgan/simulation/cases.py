"""The cases of an artefact sweep: what each is asked to show, and what comes of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from petgan.core.image import Image
from petgan.core.sinogram import Correction, ScanInfo, Sinogram
from petgan.operators.rigid import Move
from petgan.simulation.settings import ArtefactOptions

USUAL_MOTION_SHARE = 0.3
SCAN_S = 600.0  # the length given to a scan that is cut into frames and states none


@dataclass(frozen=True)
class Case:
    folder: str  # named after the values that differ between cases
    counts: float | None
    moves: tuple[Move, ...]  # the reference pose, then the rotations about the axis, then the rigid moves
    shares: tuple[float, ...]
    cavities: int
    wedge_deg: float

    def frame_info(self, whole: ScanInfo, pose: int) -> ScanInfo:
        """The facts of the frame that is spent in one pose."""
        whole_s = whole.duration_s or SCAN_S
        return replace(
            whole,
            frame_start_s=round((whole.frame_start_s or 0) + whole_s * sum(self.shares[:pose]), 3),
            duration_s=round(whole_s * self.shares[pose], 3),
            corrections=whole.corrections | {Correction.FRAME_LENGTH, Correction.DECAY},
        )


@dataclass(frozen=True, eq=False)
class Outcome:
    frames: Iterable[Sinogram]
    facts: dict[str, Any]  # complete once `frames` has been read
    truth: Image | None = None  # at the reference pose
    moved: Image | None = None  # the mean over the poses
    raw: Sequence[Sinogram] = ()  # once `frames` has been read: the counts of a lone frame, before their corrections


def sweep(options: ArtefactOptions) -> Iterator[Case]:
    lists = {name: dict.fromkeys(getattr(options, name)) for name in ("counts", "motion", "cavities", "wedge")}
    for values in itertools.product(*(list(listed) or [None] for listed in lists.values())):
        counts, rotations, cavities, wedge = values
        moves = [Move((0.0, 0.0, degrees)) for degrees in rotations or () if degrees]
        moves += map(Move.of, options.rigid)
        away = options.motion_share or (len(moves) / (len(moves) + 1) if options.as_frames else USUAL_MOTION_SHARE)
        shares = (1 - away, *[away / len(moves)] * len(moves)) if moves else (1.0,)
        varied = [(name, np.ravel(value)) for name, value in zip(lists, values, strict=True) if len(lists[name]) > 1]
        folder = "_".join(f"{name}_" + "+".join(f"{number:.14g}" for number in numbers) for name, numbers in varied)
        yield Case(folder or ".", counts, (Move(), *moves), shares, cavities or 0, wedge or 0)

"""Lesions that are added to the counts: where they go, and what each method shows of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, product

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import avg_pool3d, max_pool1d

from petgan.operators.blur import smooth

DIAMETERS_MM, RATIOS = (7.0, 10.0, 14.0), (2.0, 4.0)
FALSE_POSITIVES = 0.05  # the share of places without a lesion that the reader calls one
READERS_MM = (0.0, 5.0, 10.0)  # the further smoothing that a reader may choose
_LEVEL_MM = 16.0
_BODY = 0.25  # of the typical activity
_SPACING_MM, _END_MM = 24.0, 9.0  # between lesions, and from the first and last planes
_DEPTH = 0.9  # the share of a lesion's surroundings that must be body
_SEARCH_MM = 4.0  # how far from its place a spot may be seen
_MOST, _CANDIDATES = 120, 4000
_SAMPLES = 5  # along each side of a voxel

Voxel = tuple[float, float, float]


def body_of(volume: Tensor, voxel_mm: Voxel) -> tuple[Tensor, Tensor]:
    """The local activity, and 1 where that is body. A few hot organs do not set the threshold."""
    level = smooth(volume, _LEVEL_MM, voxel_mm)
    active = level[level >= level.mean()]
    return level, (level > _BODY * active.median()).to(level)


@dataclass(frozen=True, eq=False)
class Lesion:
    centre: tuple[int, int, int]  # a voxel
    diameter_mm: float
    ratio: float  # over the local activity
    level: float
    window: tuple[slice, ...]
    filled: Tensor  # the share of each voxel in the window that it fills

    @property
    def excess(self) -> Tensor:
        return self.filled * ((self.ratio - 1) * self.level)

    @property
    def core(self) -> Tensor:
        return self.filled >= self.filled.max() / 2

    def recovery(self, change: Tensor) -> float:
        """The share of the added activity that shows within the lesion."""
        return float(change[self.window][self.core].sum() / self.excess[self.core].sum())

    def peak(self, change: Tensor) -> float:
        """Its maximum on an even background, over the true one."""
        return float((change[self.window][self.core].max() + self.level) / (self.excess.max() + self.level))


@dataclass(frozen=True, eq=False)
class View:
    """What a reader has of one method. Its image of half the counts is the `normal` anatomy, so folds are no spots."""

    normal: Tensor
    plain: Tensor  # at full dose
    marked: Tensor  # the same with the lesions


class Lesions:
    """Balls of every size and ratio in turn, at random places in the body of `volume`, on the `allowed` voxels."""

    def __init__(self, volume: Tensor, allowed: Tensor, voxel_mm: Voxel, rng: Generator) -> None:
        self._voxel_mm, (level, body) = voxel_mm, body_of(volume, voxel_mm)
        self._level, self._places = level, (smooth(body * allowed, _LEVEL_MM, voxel_mm) > _DEPTH) & (body > 0)
        ends = min(round(_END_MM / voxel_mm[0]), (len(volume) - 1) // 2)
        self._places[:ends] = self._places[len(volume) - ends :] = False
        places = self._places.nonzero().cpu().numpy()
        left = places[rng.permutation(len(places))[:_CANDIDATES]]
        left, centres = left[np.argsort(-abs(2 * left[:, 0] - len(volume) + 1), kind="stable")], []  # they pack best so
        while len(left):
            centres.append(tuple(left[0].tolist()))
            left = left[np.linalg.norm((left - left[0]) * voxel_mm, axis=1) >= _SPACING_MM]
        chosen = (centres[n] for n in rng.permutation(len(centres))[:_MOST])
        kinds = cycle(product(DIAMETERS_MM, RATIOS))
        self.all = [self._ball(centre, *kind, level) for centre, kind in zip(chosen, kinds, strict=False)]
        self.activity = torch.zeros_like(volume)
        for lesion in self.all:
            self.activity[lesion.window] += lesion.excess

    def _ball(self, centre: tuple[int, int, int], diameter_mm: float, ratio: float, level: Tensor) -> Lesion:
        window, squares = [], []
        for at, mm, count in zip(centre, self._voxel_mm, level.shape, strict=True):
            reach = int(diameter_mm / 2 / mm + 0.5)
            window.append(slice(max(at - reach, 0), min(at + reach + 1, count)))
            steps = torch.arange(window[-1].start * _SAMPLES, window[-1].stop * _SAMPLES)
            squares.append((((steps + 0.5) / _SAMPLES - 0.5 - at) * mm) ** 2)
        inside = squares[0][:, None, None] + squares[1][:, None] + squares[2] <= (diameter_mm / 2) ** 2
        filled = avg_pool3d(inside[None].to(level), _SAMPLES)[0]
        return Lesion(centre, diameter_mm, ratio, float(level[centre]), tuple(window), filled)

    def found(self, views: Sequence[View]) -> list[bool]:
        """Which lesions stand out, in the view and with the smoothing that finds most."""
        return max((self._read(view, mm) for view in views for mm in READERS_MM), key=sum) if self.all else []

    def _read(self, view: View, reader_mm: float) -> list[bool]:
        false, spots = (self._spots(image - view.normal, reader_mm) for image in (view.plain, view.marked))
        threshold = float(np.quantile(false[self._places].cpu().numpy(), 1 - FALSE_POSITIVES))
        return [float(spots[lesion.centre]) > threshold for lesion in self.all]

    def _spots(self, difference: Tensor, reader_mm: float) -> Tensor:
        """The highest value near each voxel, on a scale on which Poisson noise is even."""
        contrast = smooth(difference, reader_mm, self._voxel_mm) / self._level.clamp_min(1e-30).sqrt()
        for mm in self._voxel_mm[::-1]:
            reach = round(_SEARCH_MM / mm)
            contrast = max_pool1d(contrast, 2 * reach + 1, 1, reach).permute(2, 0, 1).contiguous()
        return contrast

    def coverage(self, change: Tensor, deviation: Tensor) -> float:
        """The share of the lesions' voxels in which the change is within two deviations of the added activity."""
        covered = (change - self.activity).abs() <= 2 * deviation
        return float(torch.cat([covered[lesion.window][lesion.core] for lesion in self.all]).float().mean())

"""Heads with crisp tissue, made from the ICBM152 probability maps."""

from __future__ import annotations

from enum import IntEnum
from functools import cache
from importlib.resources import files
from typing import Any

import nibabel as nib
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from petgan.core.geometry import Coordinates
from petgan.operators.blur import separable, smoothing_matrices
from petgan.simulation.fields import Axes, open_grid, random_field

BRAIN_CENTRE_LPS_MM = (0.0, 18.0, 12.0)  # in the atlas
_PADDING = 24  # room for the scalp, in the atlas's 1 mm voxels
_FIRST_VOXEL_RAS_MM = np.array([-98.0, -134.0, -72.0]) - _PADDING


class Tissue(IntEnum):
    """Numbered as in BrainWeb's label maps."""

    AIR = 0
    CSF = 1
    GREY = 2
    WHITE = 3
    SOFT = 6
    SKULL = 7
    VESSEL = 8


@cache
def _atlas() -> tuple[Tensor, Tensor]:
    """Grey and white probabilities at 1 mm; and at 2 mm, the signed distances from the brain and from the face."""
    from scipy import ndimage

    folder = files("petgan") / "data" / "atlas"
    images: list[Any] = [nib.load(str(folder / f"icbm152_{name}.nii.gz")) for name in ("grey", "white")]
    maps = [image.dataobj.get_unscaled() for image in images]
    tissue = np.zeros((2, *(n + 2 * _PADDING for n in maps[0].shape[::-1])), np.float32)
    for padded, values in zip(tissue, maps, strict=True):
        np.divide(values.T, np.float32(255), out=padded[(slice(_PADDING, -_PADDING),) * 3])
    brain = ndimage.gaussian_filter(tissue[:, ::2, ::2, ::2].sum(0), 1.5) > 0.3
    brain = ndimage.binary_fill_holes(ndimage.maximum_filter(brain, 5))
    brain = ndimage.minimum_filter(brain, 5)
    # Averaging leaves a false grey lining on the ventricles, between white matter and fluid.
    deep = ndimage.minimum_filter(brain, 15)
    box = [slice(side.start - 1, side.stop + 1) for side in ndimage.find_objects(deep.astype(np.uint8))[0]]
    grey, white = tissue[:, *(slice(2 * side.start, 2 * side.stop) for side in box)]
    deep = deep[*box].repeat(2, 0).repeat(2, 1).repeat(2, 2)
    lining = grey * deep * np.clip((0.45 - ndimage.uniform_filter(grey, 5)) / 0.12, 0, 1)
    grey -= lining
    white += 0.6 * lining
    outside_mm = ndimage.gaussian_filter(
        2 * ndimage.distance_transform_edt(~brain) - 2 * ndimage.distance_transform_edt(brain), 1
    )
    z, y, x = np.ix_(
        *(first + 2.0 * np.arange(n) for first, n in zip(_FIRST_VOXEL_RAS_MM[::-1], brain.shape, strict=True))
    )
    face_mm = 70 * (np.sqrt((x / 70) ** 2 + ((y + 5) / 88) ** 2 + (np.maximum(z + 35, 0) / 50) ** 2) - 1)
    return torch.from_numpy(tissue), torch.from_numpy(np.stack([outside_mm, face_mm]).astype(np.float32))


def head(
    axes: Axes,
    rng: np.random.Generator,
    turn: Coordinates | None = None,
    centre_lps_mm: tuple[float, float, float] = BRAIN_CENTRE_LPS_MM,
    warp: float = 1.0,
) -> NDArray[np.uint8]:
    """`Tissue` labels of shape (z, y, x), for voxels of about 1 mm or less.

    The voxel at (x, y, z) shows the atlas at `centre_lps_mm + turn @ (x, y, z)`, in LPS, moved by random warps
    of about `2 * warp` mm. Fine noise then breaks the atlas's averaged tissue into individual folds.
    """
    tissue, distances = _atlas()
    matrix = np.diag([-1.0, -1.0, 1.0]) @ (np.eye(3) if turn is None else turn)
    origin = np.array(centre_lps_mm) * (-1, -1, 1) - _FIRST_VOXEL_RAS_MM
    z, y, x = open_grid(axes)
    positions = torch.empty(len(z), len(y), len(x), 3)
    extent = torch.tensor(tissue.shape[:0:-1]) - 1
    for k in range(3):
        position = random_field(axes, 24, rng).mul_(2 * warp).add_(matrix[k, 0] * x + matrix[k, 1] * y)
        positions[..., k] = position.add_(matrix[k, 2] * z + origin[k]).mul_(2 / extent[k]).sub_(1)
    coarse = grid_sample(distances[None], positions[None, ::2, ::2, ::2], padding_mode="border", align_corners=True)
    outside_mm, face_mm = interpolate(coarse, positions.shape[:3], mode="trilinear")[0]
    freedom = (0.3 - outside_mm / 4).clamp_(0.3, 1)  # the skull keeps the brain's surface smooth
    for k in range(3):
        positions[..., k].addcmul_(random_field(axes, 6, rng), freedom, value=float(2.8 * warp / extent[k]))
    # grid_sample shares out only the batch among threads, so each slice is one item.
    sampled = grid_sample(tissue.expand(len(z), *tissue.shape), positions[:, None], align_corners=True)
    grey, white = sampled[:, :, 0].unbind(1)
    del positions, freedom
    return _labels(axes, rng, grey, white, outside_mm, face_mm)


def _labels(
    axes: Axes, rng: np.random.Generator, grey: Tensor, white: Tensor, outside_mm: Tensor, face_mm: Tensor
) -> NDArray[np.uint8]:
    folds, sulci, grain = (random_field(axes, rng.uniform(*mm), rng) for mm in ((2.2, 3.2), (2.2, 3.2), (1.0, 1.4)))
    fluid = 1 - grey - white
    # Noise acts where the atlas is unsure, which is where its subjects differ.
    white = white + (white * (1 - white)).clamp_min_(0).sqrt_() * (rng.uniform(0.2, 0.45) * folds + 0.06 * grain)
    is_white = white > rng.uniform(0.33, 0.5)
    # Cortex is a few mm thick, so a sulcus opens wherever there is no white matter near.
    sigmas = [2.2 / (abs(axis[-1] - axis[0]) / max(len(axis) - 1, 1) or 1) for axis in axes]
    near_white = separable(smoothing_matrices(grey.shape, sigmas), is_white.float())
    unsure = (fluid * (1 - fluid)).clamp_min_(0).sqrt_()
    fluid.addcmul_(unsure, near_white.mul_(-8).exp_().sub_(0.3), value=rng.uniform(0.3, 0.8))
    fluid.addcmul_(unsure, rng.uniform(0.05, 0.2) * sulci + 0.08 * grain)
    gap_mm, bone_mm, scalp_mm = rng.uniform(1, 4), rng.uniform(4, 8), rng.uniform(4, 9)
    labels = torch.zeros(grey.shape, dtype=torch.uint8)
    for region, label in (
        ((outside_mm < gap_mm + bone_mm + scalp_mm) | (face_mm < 0), Tissue.SOFT),
        (outside_mm < gap_mm + bone_mm, Tissue.SKULL),
        (outside_mm < gap_mm, Tissue.CSF),
        ((outside_mm.abs() < gap_mm + 1) & (grain.abs() < 0.2) & (sulci > 0.5), Tissue.VESSEL),
        (fluid < rng.uniform(0.35, 0.58), Tissue.GREY),
        (is_white, Tissue.WHITE),
    ):
        labels.masked_fill_(region, int(label))
    return labels.numpy()

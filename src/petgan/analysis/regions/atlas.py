"""The paper's brain regions on the bundled atlas, and the tissue maps that a PET is registered to."""

from __future__ import annotations

import csv
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from petgan.analysis.points import index_of, points_of, smooth, voxel_values
from petgan.analysis.regions.measure import BACKGROUND
from petgan.analysis.regions.registration import Template
from petgan.core.geometry import Coordinates
from petgan.core.image import Image
from petgan.io.images.labels import Labels
from petgan.io.images.registry import read_image
from petgan.operators.resampling import coarsened

REGIONS = ("caudate", "lentiform", "cerebellum", "parietal", "frontal", "temporal")

# CerebrA has no corpus callosum. The background is two tubes that follow its fibres through the middle of the genu
# and the splenium, in the white matter map. Each bows away from the ventricles.
_CALLOSUM_PS_MM = ((-27.0, 3.0), (36.0, 16.0))  # where they cross the midline
_CALLOSUM_RADIUS_MM, _CALLOSUM_HALF_LENGTH_MM, _CALLOSUM_BOW_PER_MM = 3, 12, 0.04
_FOLDER = Path(__file__).parents[2] / "data" / "atlas"
_TEMPLATE_MM = 3.0
_LEFT = 51  # added to a label of the right hemisphere
# Anterior and posterior cingulate, insula, thalamus, occipital lobe, and the medial temporal lobe with the brainstem.
_OTHER_GREY = ((8, 30), (33, 47), (23,), (40,), (6, 12, 34, 43), (11, 19, 25, 26, 48))


@cache
def _cerebra() -> Image:
    labels = read_image(_FOLDER / "cerebra_1mm.nii.gz")
    return replace(labels, values=labels.values.astype(np.uint8))


def _sided_regions() -> NDArray[np.uint8]:
    """By CerebrA label: 2k + 1 for the left side of region k, 2k + 2 for its right side, else 0."""
    lookup = np.zeros(256, np.uint8)
    with (_FOLDER / "cerebra_labels.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            if row["roi_group"]:
                lookup[int(row["label"])] = 2 * REGIONS.index(row["roi_group"]) + (1 if row["hemisphere"] == "L" else 2)
    return lookup


def atlas_labels(sides: bool = False) -> Labels:
    """The six regions and the background, in the template's space. With `sides`, left and right are kept apart."""
    cerebra, lookup = _cerebra(), _sided_regions()
    values: np.ndarray = np.take(lookup if sides else (lookup + 1) // 2, cerebra.values.astype(np.uint8, copy=False))
    names = [f"{region}_{side}" for region in REGIONS for side in ("left", "right")] if sides else list(REGIONS)
    values[tuple(np.rint(index_of(cerebra, _callosum())).astype(int))] = len(names) + 1
    return Labels((replace(cerebra, values=values),), dict(enumerate([*names, BACKGROUND], start=1)))


def _callosum() -> Coordinates:
    reach = np.array([[_CALLOSUM_HALF_LENGTH_MM], [_CALLOSUM_RADIUS_MM], [_CALLOSUM_RADIUS_MM]])
    box = np.indices(2 * reach[:, 0] + 1).reshape(3, -1) - reach
    x, y, z = box[:, np.hypot(box[1], box[2]) <= _CALLOSUM_RADIUS_MM]
    return np.hstack([(x, p + y + np.sign(p) * _CALLOSUM_BOW_PER_MM * x**2, s + z) for p, s in _CALLOSUM_PS_MM])


@cache
def atlas_template() -> Template:
    """FDG-like uptake, split into the parts whose levels differ between people, diseases and simulations."""
    grey, white = (_coarse(read_image(_FOLDER / f"icbm152_{tissue}.nii.gz")) for tissue in ("grey", "white"))
    points, shape = points_of(grey), grey.values.shape
    lookup = _sided_regions()
    for part, labels in enumerate(_OTHER_GREY, start=lookup.max() + 1):
        lookup[[*labels, *np.add(labels, _LEFT)]] = part
    owner = lookup[np.nan_to_num(voxel_values(_cerebra(), points)).astype(int)].reshape(shape)
    owner = np.where(owner > 0, owner, ndimage.maximum_filter(owner, 3))
    brain = ndimage.binary_fill_holes(smooth(replace(grey, values=grey.values + white.values), 10).values > 0.35)
    outside_mm = np.where(brain, np.inf, ndimage.distance_transform_edt(~brain, sampling=_TEMPLATE_MM))
    beneath = np.clip(-(points[2].reshape(shape) + 5) / 25, 0, 1)  # the scalp gives way to the face and neck
    tissues = [grey.values * (owner == part) for part in range(lookup.max() + 1)]
    tissues += [0.25 * white.values, 0.1 * (outside_mm < 15) * (1 - beneath), 0.15 * (outside_mm < 30) * beneath]
    return Template(np.array(tissues, np.float32), brain, grey.affine_lps)


def _coarse(tissue: Image) -> Image:
    """Probabilities on the template's grid, which has room under the cerebellum."""
    small = coarsened(tissue, _TEMPLATE_MM)
    affine = small.affine_lps.copy()
    affine[:3, 3] -= 3 * affine[:3, 2]
    return Image(np.pad(small.values[:-5] / 255, ((3, 0), (0, 0), (0, 0))), affine)

"""The brain regions of the bundled atlas, and the tissue maps that a PET is registered to."""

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
from petgan.analysis.regions.registration import BRIGHTEST, HEAD_FWHM_MM, Template
from petgan.core.errors import PetganError
from petgan.core.geometry import Coordinates
from petgan.core.image import Image
from petgan.io.images.labels import Labels
from petgan.io.images.registry import read_image
from petgan.operators.resampling import coarsened, resample

REGIONS = ("caudate", "lentiform", "cerebellum", "parietal", "frontal", "temporal")  # the paper's
# By CerebrA's labels of the right hemisphere. They have their own layer, as the putamen is part of the lentiform.
_MORE_REGIONS = {
    "occipital": (6, 12, 34, 43),
    "cingulate": (8, 30, 33, 47),
    "thalamus": (40,),
    "putamen": (21,),
    "hippocampus": (48,),
}
_BRAINSTEM = 11
_PONS_S_MM, _PONS_HALF_WIDTH_MM = (-44, -24), 16  # the part of the brainstem between medulla, midbrain and peduncles

# CerebrA has no corpus callosum. The background is two tubes that follow its fibres through the middle of the genu
# and the splenium, in the white matter map. Each bows away from the ventricles.
_CALLOSUM_PS_MM = ((-27.0, 3.0), (36.0, 16.0))  # where they cross the midline
_CALLOSUM_RADIUS_MM, _CALLOSUM_HALF_LENGTH_MM, _CALLOSUM_BOW_PER_MM = 3, 12, 0.04
_FOLDER = Path(__file__).parents[2] / "data" / "atlas"
_TEMPLATE_MM = 3.0
_LEFT = 51  # added to a label of the right hemisphere
# Anterior and posterior cingulate, insula, thalamus, occipital lobe, and the medial temporal lobe with the brainstem.
_OTHER_GREY = ((8, 30), (33, 47), (23,), (40,), (6, 12, 34, 43), (11, 19, 25, 26, 48))
_SKULL_MM, _SCALP_MM, _NECK_MM = 9, 18, 30  # how far each reaches from the brain
_COVERED = 0.9
_GREY, _STRIATUM, _WHITE, _FLUID, _SKULL, _SCALP = range(6)
# Rough levels of those tissues, from which a fit starts. The usual one comes first.
_CONTRASTS = {
    "grey matter": (1, 1, 0.25, 0, 0.1, 0.1),  # FDG
    "white matter": (0.5, 0.5, 1, 0, 0.2, 0.35),  # amyloid, negative; T1-weighted MRI
    "even uptake": (1, 1, 1, 0, 0.2, 0.35),  # amyloid, positive
    "bright meninges": (0.7, 0.7, 0.7, 0.1, 1, 0.5),  # tau, off target
    "striatum": (0.8, 4, 0.7, 0, 0.2, 0.3),  # dopamine
    "bright fluid": (0.5, 0.5, 0.35, 1.3, 0.2, 0.4),  # T2-weighted MRI
}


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


@cache
def atlas_labels(sides: bool = False) -> Labels:
    """In the template's space. With `sides`, left and right are kept apart, except in the background and the pons."""
    cerebra, more = _cerebra(), np.zeros(256, np.uint8)
    for number, labels in enumerate(_MORE_REGIONS.values(), start=len(REGIONS)):
        more[np.add(labels, _LEFT)], more[list(labels)] = 2 * number + 1, 2 * number + 2
    lookups: list[np.ndarray] = [_sided_regions(), more]
    numbers = cerebra.values.astype(np.uint8, copy=False)
    first, second = (np.take(lookup if sides else (lookup + 1) // 2, numbers) for lookup in lookups)
    names = [
        region + side for region in (*REGIONS, *_MORE_REGIONS) for side in (("_left", "_right") if sides else [""])
    ]
    stem = points_of(cerebra, (numbers == _BRAINSTEM) | (numbers == _BRAINSTEM + _LEFT))
    pons = stem[:, (stem[2] >= _PONS_S_MM[0]) & (stem[2] <= _PONS_S_MM[1]) & (np.abs(stem[0]) <= _PONS_HALF_WIDTH_MM)]
    for name, points in (("pons", pons), (BACKGROUND, _callosum())):
        names.append(name)
        first[tuple(np.rint(index_of(cerebra, points)).astype(int))] = len(names)
    return Labels((replace(cerebra, values=first), replace(cerebra, values=second)), dict(enumerate(names, start=1)))


def _callosum() -> Coordinates:
    reach = np.array([[_CALLOSUM_HALF_LENGTH_MM], [_CALLOSUM_RADIUS_MM], [_CALLOSUM_RADIUS_MM]])
    box = np.indices(2 * reach[:, 0] + 1).reshape(3, -1) - reach
    x, y, z = box[:, np.hypot(box[1], box[2]) <= _CALLOSUM_RADIUS_MM]
    return np.hstack([(x, p + y + np.sign(p) * _CALLOSUM_BOW_PER_MM * x**2, s + z) for p, s in _CALLOSUM_PS_MM])


@cache
def atlas_template() -> Template:
    """The head in parts whose levels differ between tracers, people and diseases."""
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
    parts = [(_STRIATUM if 0 < n <= 4 else _GREY, grey.values * (owner == n)) for n in range(lookup.max() + 1)]
    parts += [
        (_WHITE, white.values),
        (_FLUID, brain * (1 - grey.values - white.values).clip(0)),
        (_SKULL, (outside_mm < _SKULL_MM) * 1.0),
        (_SCALP, (outside_mm >= _SKULL_MM) * (outside_mm < _SCALP_MM) * (1 - beneath)),
        (_SCALP, (outside_mm >= _SKULL_MM) * (outside_mm < _NECK_MM) * beneath),
    ]
    kinds, tissues = zip(*parts, strict=True)
    contrasts = {name: np.take(levels, kinds) for name, levels in _CONTRASTS.items()}
    return Template(np.array(tissues, np.float32), contrasts, brain, grey.affine_lps)


def own_template(image: Image) -> Template:
    """A user's mean image of a tracer, in MNI space."""
    atlas = atlas_template()
    values = resample(image, atlas.brain.shape, atlas.affine_lps, fill=np.nan).values
    if np.isfinite(values[atlas.brain]).mean() < _COVERED or not np.nanmean(values[atlas.brain]) > 0:
        raise PetganError("this template does not cover the brain in MNI space. Give one that lies in that space.")
    values = np.nan_to_num(values / np.nanpercentile(values[atlas.surroundings], 90)).clip(0, BRIGHTEST)
    return Template(values[None], {"the given template": np.ones(1)}, atlas.brain, atlas.affine_lps, HEAD_FWHM_MM)


def _coarse(tissue: Image) -> Image:
    """Probabilities on the template's grid, which has room under the cerebellum."""
    small = coarsened(tissue, _TEMPLATE_MM)
    affine = small.affine_lps.copy()
    affine[:3, 3] -= 3 * affine[:3, 2]
    return Image(np.pad(small.values[:-5] / 255, ((3, 0), (0, 0), (0, 0))), affine)

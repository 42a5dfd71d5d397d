"""Reading regions: a label image or a segmentation, with their names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.image import Image
from petgan.io.images.registry import frames_of, open_image
from petgan.io.tables import read_label_names

MAX_LABELS = 5000
_MAX_ABSENT = 20  # a name table with more labels that the image lacks is a general one, such as FreeSurfer's
_MAX_LABEL = 2**24 - 1  # images are read as float32, which merges larger whole numbers


@dataclass(frozen=True, eq=False)
class Labels:
    """Images of whole numbers on one grid, 0 for none. Labels that share a name make one region."""

    layers: tuple[Image, ...]  # labels that overlap lie in different layers
    names: Mapping[int, str]
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    oriented: bool = True  # whether the file says which side is the patient's left


def read_labels(path: Path, names_file: Path | None = None) -> Labels:
    """A label's name comes from `names_file`, else from the segmentation, else it is its number."""
    stored, layers, present = open_image(path, modality="SEG"), [], set[int]()
    if stored.frames > 1 and not stored.segments:
        raise PetganError(f"{path}: holds {stored.frames} volumes. Give one label image, or a segmentation.")
    for image in frames_of(path, stored):
        values = np.rint(image.values)
        if values.min() < 0 or values.max() > _MAX_LABEL or np.abs(values - image.values).max() > 0.01:
            raise PetganError(
                f"{path}: labels must be whole numbers from 0 to {_MAX_LABEL:,}. "
                "Resample label images by nearest neighbour, and renumber larger labels."
            )
        layers.append(replace(image, values=values))
        present.update(map(int, np.unique(values[values > 0])))
    if not 0 < len(present) <= MAX_LABELS:
        raise PetganError(f"{path}: holds {len(present)} labels besides 0. Give an image of 1 to {MAX_LABELS} labels.")
    uses = Counter(stored.segments.values())
    names = {number: str(number) for number in sorted(present)}
    names |= {number: f"{name} {number}" if uses[name] > 1 else name for number, name in stored.segments.items()}
    listed = read_label_names(names_file) if names_file else {}
    lookup = len(listed.keys() - names.keys()) > _MAX_ABSENT
    names |= {number: name for number, name in listed.items() if number in names or not lookup}
    names.pop(0, None)
    return Labels(tuple(layers), names, (*stored.files, names_file or path), stored.facts.notes, stored.facts.oriented)

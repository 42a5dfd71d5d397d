"""Reading MetaImage and NRRD, with the layers and names of a 3D Slicer segmentation."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

import numpy as np
import SimpleITK

from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.io.images.stored import UNKNOWN_UNITS, ImageFacts, StoredImage, check_size

_DATA_SUFFIXES = ".raw", ".zraw", ".raw.gz"  # beside a .mhd or .nhdr header


def read_itk(path: Path, *_: object) -> StoredImage:
    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    keys = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    found = sorted({int(named[1]) for key in keys if (named := re.match(r"Segment(\d+)_", key))})
    # Older files give each segment a layer, and every layer numbers its segments from 1.
    places = [(int(keys.get(f"Segment{n}_Layer", n)), int(keys.get(f"Segment{n}_LabelValue", 1))) for n in found]
    values = [value for _, value in places]
    numbers = values if len(set(values)) == len(values) else [n + 1 for n in found]
    names = {number: keys.get(f"Segment{n}_Name") or str(number) for n, number in zip(found, numbers, strict=True)}
    size, layers, axes = reader.GetSize(), reader.GetNumberOfComponents(), reader.GetDimension()
    if axes not in (3, 4) or (layers > 1 and (axes > 3 or not names)):
        raise PetganError(f"{path}: is not a volume of numbers, nor a segmentation. Export one volume, or NIfTI.")
    check_size(path, (*size, layers))
    affine = np.eye(4)
    affine[:3, :3] = (np.reshape(reader.GetDirection(), (axes, axes)) * reader.GetSpacing())[:3, :3]
    affine[:3, 3] = reader.GetOrigin()[:3]
    whole = cache(lambda: SimpleITK.GetArrayFromImage(reader.Execute()))

    def load(frame: int) -> Array:
        stored = whole()[..., frame] if layers > 1 else whole()[frame] if axes > 3 else whole()
        volume = np.array(stored, np.float32)
        for (layer, value), number in zip(places, numbers, strict=True):
            if layer == frame and value != number:
                volume[stored == value] = number
        return volume

    facts = ImageFacts(oriented="NRRD_space" in keys or path.suffix.lower() in (".mha", ".mhd"))
    files = path, *(path.with_suffix(suffix) for suffix in _DATA_SUFFIXES if path.with_suffix(suffix).is_file())
    return StoredImage(load, size[3] if axes > 3 else layers, affine, UNKNOWN_UNITS, facts, files, segments=names)

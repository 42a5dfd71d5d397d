"""A folder of pictures and volumes to train on."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from PIL import Image as Picture
from PIL import ImageOps

from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.image import Image
from petgan.io.cohort import IMAGE
from petgan.io.images.registry import ALL_FRAMES, FORMATS, read_image
from petgan.io.images.stored import is_dicom

_PICTURES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif")
_VOLUMES = tuple(suffix for known in FORMATS if known.name != "DICOM" for suffix in known.suffixes)
_LONGEST_SIDE = 512  # pictures are shrunk to this


@dataclass(frozen=True)
class ImageFolder:
    readers: tuple[Callable[[], Array | Image], ...]
    files: tuple[Path, ...]
    fingerprint: str  # changes when the files do


def open_image_folder(folder: Path) -> ImageFolder:
    """Finds the images, in subfolders too, and reads each once, so that none can stop a long run later."""
    if not folder.is_dir():
        raise PetganError(f"{folder}: no such folder. Give a folder of images.")
    files = [p for p in sorted(folder.rglob("*")) if not any(n.startswith(".") for n in p.relative_to(folder).parts)]
    results = {p.parent for p in files if p.name == IMAGE}  # their previews and DICOM are not further images
    previews = {p.with_name("preview.png") for p in files if p.name == "dataset.json"}
    files = [p for p in files if p.name == IMAGE or (results.isdisjoint(p.parents) and p not in previews)]
    files = [p for p in files if p.is_file() and (_is_whole(p) or (is_dicom(p) and p.name.upper() != "DICOMDIR"))]
    readers, digest = [], hashlib.sha256()
    for path in dict.fromkeys(p if _is_whole(p) else p.parent for p in files):
        reader = partial(_read, path, path.stat().st_mtime_ns)
        image = reader()
        values = image.values if isinstance(image, Image) else image
        if values.max() > 0:
            readers.append(reader)
            digest.update(values.tobytes())
    if not readers:
        raise PetganError(
            f"{folder}: holds no image with anything in it. Put in pictures (PNG, JPEG, TIFF) or volumes "
            f"({', '.join(known.name for known in FORMATS)})."
        )
    return ImageFolder(tuple(readers), tuple(files), digest.hexdigest()[:12])


def _is_whole(path: Path) -> bool:
    """Whether the file is an image by itself, and not one slice of a series."""
    return path.name.lower().endswith(_PICTURES + _VOLUMES)


@lru_cache(maxsize=4)
def _read(path: Path, _changed: int) -> Array | Image:
    if path.is_dir() or not path.name.lower().endswith(_PICTURES):
        return read_image(path, frame=ALL_FRAMES)
    try:
        with Picture.open(path) as opened:
            opened.draft(None, (_LONGEST_SIDE, _LONGEST_SIDE))
            picture = ImageOps.exif_transpose(opened)
        if not picture.mode.startswith(("I", "F")):  # what is transparent holds no activity
            picture = Picture.alpha_composite(Picture.new("RGBA", picture.size, "black"), picture.convert("RGBA"))
        grey = Picture.fromarray(np.nan_to_num(np.asarray(picture.convert("F")), posinf=0, neginf=0))
        shrink = max(max(grey.size) / _LONGEST_SIDE, 1)
        width, height = (max(round(side / shrink), 1) for side in grey.size)
        return np.array(grey.resize((width, height), Picture.Resampling.BOX), np.float32)
    except (OSError, ValueError, SyntaxError, Picture.DecompressionBombError) as error:
        raise PetganError(f"{path}: is not a readable picture ({error}). Save it again, or remove it.") from None

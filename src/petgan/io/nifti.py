"""Writing NIfTI-1: float32, RAS, one volume or a series of frames."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from nibabel.nifti1 import Nifti1Header

from petgan import __version__
from petgan.core.image import LPS_RAS, Image

_GZIP = 31  # zlib's window size with a gzip wrapper


class NiftiWriter:
    """Takes the frames one at a time, so that a long series is never in memory at once."""

    def __init__(self, file: BinaryIO, compressed: bool, frames: int, step_s: float) -> None:
        self._file, self._compressed, self._frames, self._step_s = file, compressed, frames, step_s
        self._packer: Any = None

    def add(self, image: Image) -> None:
        if not self._packer and not self._file.tell():
            self._packer = _packer(image) if self._compressed else None
            self._write(self._header(image))
        self._write(np.ascontiguousarray(image.values, "<f4").data)

    def finish(self) -> None:
        if self._packer:
            self._file.write(self._packer.flush())

    def _write(self, data: bytes | memoryview) -> None:
        self._file.write(self._packer.compress(data) if self._packer else data)

    def _header(self, image: Image) -> bytes:
        header, affine = Nifti1Header(endianness="<"), LPS_RAS @ image.affine_lps
        header.set_data_dtype(np.float32)
        header.set_data_shape(image.values.shape[::-1] + ((self._frames,) if self._frames > 1 else ()))
        header.set_qform(affine, "scanner")
        header.set_sform(affine, "scanner")
        header.set_xyzt_units("mm", "sec")
        header.set_slope_inter(1, 0)
        header["pixdim"][4] = self._step_s
        header["descrip"] = f"petgan {__version__}; {image.units}".encode("ascii", "replace")
        header["vox_offset"] = header.single_vox_offset
        return header.binaryblock.ljust(header.single_vox_offset, b"\0")


def _packer(image: Image) -> Any:
    """Noisy floats hardly compress, so only runs of zeros are sought, and a full field is stored as it is."""
    sample = image.values[:, ::4]
    level = int(np.count_nonzero(sample) < sample.size / 2)
    return zlib.compressobj(level, wbits=_GZIP, memLevel=9, strategy=zlib.Z_RLE)


@contextmanager
def nifti_series(path: Path, frames: int, step_s: float = 0.0) -> Iterator[NiftiWriter]:
    """A `.nii` or `.nii.gz` file for `frames` images on one grid. It has a time axis if there are several."""
    with path.open("wb") as file:
        writer = NiftiWriter(file, path.suffix.lower() == ".gz", frames, step_s)
        yield writer
        writer.finish()


def write_nifti(path: Path, image: Image) -> None:
    with nifti_series(path, 1) as writer:
        writer.add(image)

"""Opening petgan's HDF5 file, and the arrays in it."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from petgan.core.errors import PetganError

FORMAT, VERSION = "petgan sinogram", 2
_CHUNK = 1 << 18  # numbers of a list


def _deflated(chunk: np.ndarray) -> bytes:
    """What HDF5's shuffle and gzip filters would store. Coding only runs is faster, and suits sinograms."""
    packer = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return packer.compress(chunk.ravel().view(np.uint8).reshape(-1, chunk.itemsize).T.tobytes()) + packer.flush()


def store(group: Any, name: str, values: np.ndarray) -> None:
    """Planes are compressed one by one, and a list in runs."""
    shape: tuple[int, ...]
    if values.ndim == 1:
        length = min(len(values), _CHUNK)
        chunks, shape = np.pad(values, (0, -len(values) % length)).reshape(-1, length), (length,)
    elif values.ndim == 3 and values[0].size > 1:
        chunks, shape = values, (1, *values.shape[1:])
    else:
        group[name] = values
        return
    dataset = group.create_dataset(name, values.shape, values.dtype, chunks=shape, compression="gzip", shuffle=True)
    with ThreadPoolExecutor(4) as pool:
        for index, packed in enumerate(pool.map(_deflated, chunks)):
            dataset.id.write_direct_chunk((index * shape[0], 0, 0)[: values.ndim], packed)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            if str(file.attrs.get("format")) != FORMAT:
                raise PetganError(f"{path}: petgan did not write this HDF5 file. Save the array as .npy and import it.")
            if file.attrs["version"] not in range(1, VERSION + 1):
                raise PetganError(f"{path}: its format is version {file.attrs['version']}. Update petgan.")
            yield file
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise PetganError(f"{path}: this HDF5 file is damaged ({error}). Import the scan again.") from None


def member(group: Any, *names: str) -> Any:
    """Only what lies in this file: links and external storage could bring in any other."""
    import h5py

    for name in names:
        held = "/" not in name and isinstance(group.get(name, getlink=True), h5py.HardLink)
        group = group[name] if held else None
        if group is None or getattr(group, "external", None) or getattr(group, "is_virtual", False):
            raise KeyError(f"'{name}' is not stored in it")
    return group

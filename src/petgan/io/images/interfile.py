"""Reading Interfile images: STIR's `.hv`, Siemens' `.v.hdr` and `.mhdr`, and the Interfile 3.3 of other programs."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from petgan.core.geometry import Array, Coordinates
from petgan.core.image import scanner_to_lps
from petgan.io.images.stored import ImageFacts, StoredImage, check_size, known_units
from petgan.io.interfile import Header, existing, read_header


def read_interfile(path: Path) -> StoredImage:
    header = read_header(path)
    if "data set [1]" not in header or "matrix size [1]" in header:
        return _read_one(header)
    parts = [_read_one(part) for part in _subheaders(header)]
    if any(not np.allclose(part.affine_lps, parts[0].affine_lps, atol=0.01) for part in parts):
        raise header.error("its images lie in different places. Give the .v.hdr of one of them.")
    durations = [duration for part in parts for duration in part.durations_s or ()]
    return replace(
        parts[0],
        load=lambda frame: parts[frame].load(0),
        frames=len(parts),
        files=(path, *(file for part in parts for file in part.files)),
        durations_s=durations if len(durations) == len(parts) else None,
    )


def _subheaders(main: Header) -> list[Header]:
    headers: list[Header] = []
    while items := main.items(f"data set [{len(headers) + 1}]"):
        name = PureWindowsPath(items[min(1, len(items) - 1)]).name
        if not (found := existing(main.path.parent / name)):
            raise main.error(f"it lists '{name}', which is missing. Put that file beside it.")
        headers.append(read_header(found))
    return headers


def _read_one(header: Header) -> StoredImage:
    kind = header.word("PET data type", "image")
    if kind != "image" or header.word("matrix axis label [1]", "x") != "x" or "number of segments" in header:
        raise header.error("this is not an image but projection data. Run petgan reconstruct on it first.")
    planes = header.first("matrix size [3]", "number of slices", "total number of images")
    shape = header.integer(planes), header.integer("matrix size [2]"), header.integer("matrix size [1]")
    check_size(header.path, shape[::-1])
    frames = 1 if header.is_siemens else max(header.integer("number of time frames", 1), 1)
    data, dtype, size = header.data_path(), header.dtype, math.prod(shape)
    start, found = header.integer("data offset in bytes", 0), data.stat().st_size

    def offset(frame: int) -> int:
        return header.integer(f"data offset in bytes [{frame + 1}]", start + frame * size * dtype.itemsize)

    if found != (needed := offset(frames - 1) + size * dtype.itemsize) or offset(0) < 0:
        raise header.error(
            f"it describes {needed:,} bytes, but {data.name} holds {found:,}. "
            "Copy the data again, or correct the matrix size and number format."
        )

    def load(frame: int) -> Array:
        values = np.fromfile(data, dtype, size, offset=offset(frame)).reshape(shape).astype(np.float32, copy=False)
        key = header.first(f"image scaling factor [{frame + 1}]", "image slope", "data rescale slope", "rescale slope")
        slopes = np.array(header.numbers(key) if key in header else [1], np.float32)
        if len(slopes) not in (1, len(values)):
            raise header.error(f"'{key}' has {len(slopes)} values for {len(values)} planes. Correct the header.")
        values *= slopes[:, None, None]
        values += header.number(header.first("image intercept", "data rescale offset", "rescale intercept"), 0)
        return values

    keys = [header.first(f"image duration (sec) [{n + 1}]", "image duration (sec)") for n in range(frames)]
    durations = [header.number(key, 0) for key in keys]
    units = known_units(header.text("quantification units", ""))
    files = header.path, data
    return StoredImage(
        load, frames, _affine(header, shape), units, _facts(header), files, durations if all(durations) else None
    )


def _voxel_mm(header: Header) -> Coordinates:
    """Along x, y and z."""
    keys = [header.first(f"scaling factor (mm/pixel) [{n}]", f"scale factor (mm/pixel) [{n}]") for n in (1, 2, 3)]
    x, y = header.number(keys[0]), header.number(keys[1])
    in_pixels = header.first("centre-centre slice separation (pixels)", "slice thickness (pixels)")
    z = header.number(in_pixels) * x if in_pixels in header and keys[2] not in header else header.number(keys[2])
    if min(x, y, z) <= 0:
        raise header.error(f"the voxel size is {x:g} x {y:g} x {z:g} mm. Correct the scaling factors.")
    return np.array([x, y, z])


def _affine(header: Header, shape: tuple[int, int, int]) -> Coordinates:
    """Both writers store the array on scanner axes, and differ in where its first voxel lies."""
    counts, voxel_mm = np.array(shape[::-1]), _voxel_mm(header)
    first = -(counts // 2) * voxel_mm
    first[2] = -(counts[2] - 1) / 2 * voxel_mm[2]
    if header.is_siemens:
        first[:2] = -counts[:2] / 2 * voxel_mm[:2] - [header.number(f"gantry offset (mm) [{n}]", 0) for n in (1, 2)]
        first[1] -= header.number("start vertical bed position (mm)", 0)
        if (bed := header.number("start horizontal bed position (mm)", None)) is not None:
            descends = header.number("end horizontal bed position (mm)", bed) < bed
            first[2] = -bed if descends else -bed - (counts[2] - 1) * voxel_mm[2]
    else:
        stated = [header.number(f"first pixel offset (mm) [{n}]", 0) for n in (1, 2, 3)]
        first[2] += stated[2]  # STIR puts the middle plane at the scanner's centre when this is 0
        if any(stated[:2]):
            first[:2] = stated[:2]
    affine, axes = np.eye(4), scanner_to_lps(header.patient_position or "HFS")
    affine[:3, :3], affine[:3, 3] = axes * voxel_mm, axes @ first
    return affine


def _facts(header: Header) -> ImageFacts:
    return ImageFacts(
        scanner=header.text("originating system", None),
        reconstruction=header.text("method of reconstruction", None),
        half_life_s=header.number("isotope gamma halflife (sec)", None),
    )

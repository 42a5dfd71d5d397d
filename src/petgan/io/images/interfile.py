"""Reading Interfile images: STIR's `.hv`, Siemens' `.v.hdr` and `.mhdr`, and the Interfile 3.3 of other programs."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from petgan.core.geometry import Array, Coordinates
from petgan.core.image import PATIENT_POSITIONS, scanner_to_lps
from petgan.io.images.stored import ImageFacts, StoredImage, check_size, finite, known_units, per_frame
from petgan.io.interfile import Header, existing, header_beside, plain, read_header

_FRAME_KEYS = "image relative start time (sec)", "image duration (sec)"
_SLOPE_KEYS = "image slope", "data rescale slope", "rescale slope", "NUD/rescale slope"
_INTERCEPT_KEYS = "image intercept", "data rescale offset", "rescale intercept", "NUD/rescale intercept"


def read_interfile(path: Path, *_: object) -> StoredImage:
    header = read_header(header_beside(path) or path)
    if "data set [1]" not in header or "matrix size [1]" in header:
        return _read_one(header)
    paths = {name: existing(header.path.parent / name) for name in header.member_names()}
    if absent := [name for name, found in paths.items() if not found]:
        raise header.error(f"it lists '{absent[0]}', which is missing. Put that file beside it.")
    parts = [_read_one(read_header(found)) for found in filter(None, paths.values())]
    if any(not np.allclose(part.affine_lps, parts[0].affine_lps, atol=0.01) for part in parts):
        raise header.error("its images lie in different places. Give the .v.hdr of one of them.")
    return replace(
        parts[0],
        load=lambda frame: parts[frame].load(0),
        frames=len(parts),
        files=(header.path, *(file for part in parts for file in part.files)),
        starts_s=per_frame([start for part in parts for start in part.starts_s or ()], len(parts)),
        durations_s=per_frame([duration for part in parts for duration in part.durations_s or ()], len(parts)),
    )


def _read_one(header: Header) -> StoredImage:
    kind = header.word("PET data type", "image")
    if kind != "image" or header.word("matrix axis label [1]", "x") != "x" or "number of segments" in header:
        raise header.error("this is not an image but projection data. Run petgan reconstruct on it first.")
    planes = header.first("matrix size [3]", "number of slices", "total number of images")
    shape = header.integer(planes), header.integer("matrix size [2]"), header.integer("matrix size [1]")
    check_size(header.path, shape[::-1])
    stacks = header.integer("total number of images", 0) // shape[0]
    frames = 1 if header.is_siemens else max(header.integer("number of time frames", stacks), 1)
    data, dtype, size = header.data_path(), header.dtype, math.prod(shape)
    if "image data byte order" not in header and (
        "data format" in header or "hrrt" in header.word("originating system")
    ):
        dtype = dtype.newbyteorder("<")  # the HRRT's programs depart from Interfile's default
    start, found = header.integer("data offset in bytes", 0), data.stat().st_size

    def offset(frame: int) -> int:
        return header.integer(f"data offset in bytes [{frame + 1}]", start + frame * size * dtype.itemsize)

    if found != (needed := offset(frames - 1) + size * dtype.itemsize) or offset(0) < 0:
        raise header.error(
            f"it describes {needed:,} bytes, but {data.name} holds {found:,}. "
            "Copy the data again, or correct the matrix size and number format."
        )

    units = header.entries.get(plain("quantification units"), [""])[0]
    slope_keys: tuple[str, ...] = _SLOPE_KEYS
    if finite(units) is not None:  # STIR and XMedCon write the slope there
        units, slope_keys = "", (*_SLOPE_KEYS, "quantification units")

    def by_plane(key: str, frame: int, default: float) -> Array:
        """One value, a list, or the key once for each image."""
        items = [item for text in header.entries.get(plain(key), ()) for item in text.strip("{} ").split(",")]
        values = np.array([default] if not items else items[:1] if len(set(items)) == 1 else items, np.float32)
        if len(values) not in (1, shape[0], shape[0] * frames):
            raise header.error(f"'{key}' has {len(values)} values for {shape[0]} planes. Correct the header.")
        return (values.reshape(frames, -1)[frame] if len(values) > shape[0] else values)[:, None, None]

    def load(frame: int) -> Array:
        values = np.fromfile(data, dtype, size, offset=offset(frame)).reshape(shape).astype(np.float32, copy=False)
        values *= by_plane(header.first(f"image scaling factor [{frame + 1}]", *slope_keys), frame, 1)
        values += by_plane(header.first(*_INTERCEPT_KEYS), frame, 0)
        return values

    starts, durations = (
        [header.number(header.first(f"{key} [{n + 1}]", key, key.removesuffix(" (sec)")), None) for n in range(frames)]
        for key in _FRAME_KEYS
    )
    times = per_frame(starts, frames), per_frame(durations, frames, above=0)
    files = header.path, data
    return StoredImage(load, frames, _affine(header, shape), known_units(units), _facts(header), files, *times)


def _voxel_mm(header: Header) -> Coordinates:
    """Along x, y and z."""
    keys = [header.voxel_key(axis) for axis in (1, 2, 3)]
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
    affine, axes = np.eye(4), scanner_to_lps(_stored_position(header))
    affine[:3, :3], affine[:3, 3] = axes * voxel_mm, axes @ first
    return affine


def _stored_position(header: Header) -> str:
    """Siemens can store a feet-first scan head first. Only the directions of the rows and columns tell."""
    if "image orientation" in header and len(stated := header.numbers("image orientation")) == 6:
        for position in PATIENT_POSITIONS:
            if np.allclose(scanner_to_lps(position)[:, :2].T.ravel(), stated, atol=0.1):
                return position
    return header.patient_position or "HFS"


def _facts(header: Header) -> ImageFacts:
    unsure = header.is_siemens and "image orientation" not in header and _stored_position(header).startswith("FF")
    return ImageFacts(
        scanner=header.text("originating system", None),
        reconstruction=header.text("method of reconstruction", None),
        half_life_s=header.number("isotope gamma halflife (sec)", None),
        decay_corrected="decay" in header.word("applied corrections") if "applied corrections" in header else None,
        notes=("Feet first, with no image orientation: left and right may be exchanged.",) * unsure,
    )

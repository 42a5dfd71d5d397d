"""Siemens' normalisation in components: a `.n` file, with its header, without one, or in a DICOM wrapper."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from petgan.core.crystals import fits_ring
from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.scanners import known_scanner
from petgan.core.segments import Layout, siemens_segments
from petgan.core.source import PlaneSums, Source
from petgan.io.interfile import Header, Payload, plain

_FLOAT = np.dtype("<f4")
_FACTOR = "scanner quantification factor (Bq*s/ECAT counts)"
# In the order of the file. Siemens' own software uses neither of the last two.
_COMPONENTS = (
    "geometric effects",
    "crystal interference",
    "crystal efficiencies",
    "axial effects",
    "paralyzing ring DT parameters",
    "non-paralyzing ring DT parameters",
    "TX crystal DT parameter",
    "additional axial effects",
)
_USED, _NEEDED = 6, 4
_LARGEST = 1e12


@dataclass(frozen=True, eq=False)
class ComponentNorm:
    path: Path
    layout: Layout  # that of `axial`
    geometric: Array  # (direct planes, bins)
    interference: Array  # (bins, crystals in a block)
    crystals: Array  # (rings, crystals); the last of each block is a gap, and holds a filler
    axial: Array  # divides each stored plane
    linear_s: Array  # for each ring, the dead time's terms in the singles rate of a block
    quadratic_s2: Array
    factor: float | None  # Bq s/mL for a count, over a line of one radial bin
    bin_mm: float | None  # that bin, if the header says


def facts(header: Header) -> dict[str, object]:
    """For `info`."""
    known = known_scanner(header.text("originating system", ""))
    shapes = {plain(name): shape for name, (_, shape) in _stated(header).items()}
    rings, crystals = (*shapes.get(plain(_COMPONENTS[2]), ()), None, None)[:2]
    return {
        "scanner": known.name if known else header.text("originating system", None),
        "components": list(_stated(header)),
        "rings": rings,
        "crystals_per_ring": crystals,
        "span": header.integer("axial compression", None),
        "max_ring_difference": header.integer("maximum ring difference", None),
        "calibration_factor": header.number(_FACTOR, None),
        "cross_calibration": header.number("cross calibration factor", None),
        "calibration_date": header.text("calibration date (yyyy:mm:dd)", "").replace(":", "-") or None,
    }


def _stated(header: Header) -> dict[str, tuple[int, tuple[int, ...]]]:
    """Each component's offset and shape."""
    count, found, end = header.integer("number of normalization components"), {}, 0
    for number in range(1, count + 1):
        name, shape = header.text(f"normalization component [{number}]"), header.integers(f"matrix size [{number}]")
        offset = header.integer(f"data offset in bytes [{number}]", end)
        found[name], end = (offset, tuple(shape[::-1])), offset + _FLOAT.itemsize * math.prod(shape)
    return found


def _check_scan(path: Path, header: Header | None, scan: Source) -> None:
    own = known_scanner(header.text("originating system", "")) if header else None
    if own and scan.scanner and own.key != scan.scanner.key:
        raise PetganError(
            f"{path}: this norm is of a {own.name}, and the scan of a {scan.scanner.name}. Give the scan's own norm."
        )
    layout = scan.layout
    rebinned = scan.plane_sums == PlaneSums.REBINNED or (scan.plane_sums == PlaneSums.EVEN and not layout.is_3d)
    if not layout.geometry.arc_radius_mm or rebinned or layout.geometry.planes != 2 * layout.rings - 1:
        raise PetganError(
            f"{path}: a norm in components fits only the bins that the scanner recorded, and this scan is "
            "arc-corrected or rebinned. Give the raw sinogram or list mode, or an expanded norm with the scan's bins."
        )


def _axial_layout(path: Path, header: Header | None, scan: Source) -> Layout:
    layout, table = scan.layout, scan.scanner
    span, reach = table.span if table else scan.span, table.max_difference if table else layout.max_difference
    reach = min(max(reach, layout.max_difference), layout.rings - 1)
    if header:
        span, reach = header.integer("axial compression", span), header.integer("maximum ring difference", reach)
    if span < 1 or span % 2 == 0 or not layout.max_difference <= reach < layout.rings:
        raise PetganError(
            f"{path}: its span of {span} and ring difference of {reach} do not fit the scan's {layout.rings} rings and "
            f"ring difference of {layout.max_difference}. Give the scan's own norm."
        )
    return replace(layout, segments=siemens_segments(layout.rings, span, reach), tof=None)


def _shapes(layout: Layout, crystals: int, period: int) -> list[tuple[int, ...]]:
    rings, (direct, _, bins) = layout.rings, layout.geometry.shape
    planes = (layout.planes,)
    return [(direct, bins), (bins, period), (rings, crystals), planes, (rings,), (rings,), (period,), planes]


def _headerless(payload: Payload, layout: Layout, scan: Source) -> dict[str, tuple[int, tuple[int, ...]]]:
    """The usual components in the usual order, if they fill the file."""
    shapes = _shapes(layout, scan.scanner.crystals, scan.scanner.gap_period or 1) if scan.scanner else []
    starts = (_FLOAT.itemsize * np.cumsum([0, *map(math.prod, shapes)])).tolist()
    if not shapes or payload.size not in starts[-2:]:
        raise PetganError(
            f"{payload.path}: no header lies beside it, and its size is not that of this scanner's norm. "
            f"Put {payload.path.name}.hdr in the same folder."
        )
    return dict(zip(_COMPONENTS[:_USED], zip(starts, shapes, strict=False), strict=False))


def _values(payload: Payload, name: str, offset: int, shape: tuple[int, ...]) -> Array:
    if not 0 <= offset <= payload.size - _FLOAT.itemsize * math.prod(shape):
        raise PetganError(f"{payload.path}: too short for its {name}. Copy or export the norm again.")
    values = np.array(payload.map(_FLOAT, offset, math.prod(shape)), np.float32).reshape(shape)
    signed = "DT" in name
    if not (np.abs(values) < _LARGEST).all() or not (signed or (values.min() >= 0 and np.median(values) > 1e-6)):
        raise PetganError(f"{payload.path}: its {name} are negative, blank or no numbers. Export the norm again.")
    return values


def read_norm(path: Path, header: Header | None, scan: Source) -> ComponentNorm:
    """The norm, checked against the scan's sizes."""
    _check_scan(path, header, scan)
    payload, layout = header.payload() if header else Payload.whole(path), _axial_layout(path, header, scan)
    stated, known = _stated(header) if header else _headerless(payload, layout, scan), list(map(plain, _COMPONENTS))
    if unknown := [name for name in stated if plain(name) not in known]:
        raise PetganError(
            f"{path}: its component '{unknown[0]}' is unknown to petgan. Expand the norm with e7-tools' -d, and "
            "give norm3d_00.a."
        )
    found = {known.index(plain(name)): place for name, place in stated.items()}
    if absent := [name for index, name in enumerate(_COMPONENTS[:_NEEDED]) if index not in found]:
        raise PetganError(f"{path}: it has no {absent[0]}. Export the norm again.")
    period, crystals = ((0, *found[index][1])[-1] for index in (1, 2))
    if scan.scanner and scan.scanner.verified:  # else the norm knows better than the table
        period, crystals = scan.scanner.gap_period or period, scan.scanner.crystals
    parts = []
    for index, (name, shape) in enumerate(zip(_COMPONENTS[:_USED], _shapes(layout, crystals, period), strict=False)):
        offset, own = found.get(index, (None, shape))
        if own != shape or min(shape) < 1:
            sizes = [" x ".join(map(str, sizes)) for sizes in (own, shape)]
            raise PetganError(
                f"{path}: its {name} are {sizes[0]}, where the scan needs {sizes[1]}. Give the scan's own norm."
            )
        parts.append(np.zeros(shape, np.float32) if offset is None else _values(payload, name, offset, shape))
    if not fits_ring(layout.geometry, crystals):
        raise PetganError(f"{path}: its {crystals} crystals do not fit the scan's views. Give the scan's own norm.")
    factor = header.number(_FACTOR, 0) if header else 0
    bin_mm = header.numbers("scale factor [1]")[:1] if header and "scale factor [1]" in header else []
    geometric, interference, efficiencies, axial, linear_s, quadratic_s2 = parts
    calibration = factor if factor > 0 else None, next((mm for mm in bin_mm if mm > 0), None)
    return ComponentNorm(
        path, layout, geometric, interference, efficiencies, axial, linear_s, quadratic_s2, *calibration
    )

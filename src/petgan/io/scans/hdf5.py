"""petgan's own sinogram file. docs/formats.md describes it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, fields, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from petgan.core.data import BACKGROUND, Additive, ProjectionData
from petgan.core.dead_bins import reciprocal
from petgan.core.errors import PetganError
from petgan.core.geometry import Array, SinogramGeometry
from petgan.core.image import PATIENT_POSITIONS
from petgan.core.overrides import Overrides
from petgan.core.reorganisation import Reorganised, fold, folded_geometry
from petgan.core.segments import Layout
from petgan.core.sinogram import ScanInfo, Sinogram, Statistics
from petgan.core.source import Counts, ScanFile, Source, Sources
from petgan.io.images.stored import starts_with
from petgan.io.scans import keys as scan_keys
from petgan.io.scans.blocks import Blocks, check_sizes, check_values
from petgan.io.scans.hdf5_arrays import FORMAT, VERSION, member, opened, store
from petgan.io.scans.hdf5_counts import CountsReader, CountsWriter

_TERMS = ("multiplier", "background")
_PER_PLANE = "_per_plane"
Record = TypeVar("Record")
_MOMENTS = ("scan_start", "injection_time")


def claims(path: Path) -> bool:
    return path.is_file() and (starts_with(path, b"\x89HDF\r\n\x1a\n") or path.suffix.lower() in (".h5", ".hdf5"))


def _attributes(geometry: SinogramGeometry, info: ScanInfo) -> dict[str, Any]:
    values = asdict(geometry) | {
        field.name: getattr(info, field.name) for field in fields(info) if field.name != "scatter"
    }
    values |= {name: values[name].isoformat() for name in _MOMENTS if values[name]}
    return values | {"corrections": json.dumps(sorted(info.corrections)), "notes": json.dumps(info.notes)}


def _factors(values: Array) -> tuple[Array, Array] | None:
    """One pattern and a factor for each plane, if their product is the array. Raw scans' terms mostly are."""
    totals = values.sum((1, 2), dtype=np.float64, keepdims=True)
    if len(values) == 1 or values[0].size == 1 or totals.max() <= 0:
        return None
    pattern, per_plane = values[totals.argmax()], (totals / totals.max()).astype(np.float32)
    for plane, factor in zip(values, per_plane, strict=True):
        if (np.abs(plane - factor * pattern) > 1e-6 * np.abs(plane)).any():
            return None
    return pattern[None], per_plane


def _store(group: Any, name: str, array: Array) -> None:
    values = np.asarray(array, "<f4").reshape((1,) * (3 - np.ndim(array)) + np.shape(array))
    if name in _TERMS and (factors := _factors(values)):
        values, group[name + _PER_PLANE] = factors
    store(group, name, values)


class Writer:
    """Takes one stack at a time, so that a long scan need not fit in memory."""

    def __init__(self, file: Any) -> None:
        self._file, self._counts = file, CountsWriter(file)

    def _group(self, frame: int, bed: int, arrays: Mapping[str, Array | None], attributes: Mapping[str, Any]) -> Any:
        group = self._file.create_group(f"stacks/{frame:04d}_{bed:02d}")
        group.attrs.update(
            {name: value for name, value in attributes.items() if value is not None}, frame=frame, bed=bed
        )
        for name, values in arrays.items():
            if values is not None:
                _store(group, name, values)
        if "sinogram" in group and "sinogram" not in self._file:
            self._file["sinogram"] = group["sinogram"]
        return group

    def add_counts(self, frame: int, bed: int, data: ProjectionData, scatter_correction: bool) -> None:
        self._counts.add(self._group(frame, bed, {}, _attributes(data.geometry, data.info)), data, scatter_correction)

    def add(self, frame: int, bed: int, stack: Sinogram) -> None:
        arrays = {"sinogram": stack.values, "multiplier": stack.multiplier, "background": stack.background}
        facts = {"statistics": str(stack.statistics)} | (asdict(stack.totals) if stack.totals else {})
        self._group(frame, bed, arrays, _attributes(stack.geometry, stack.info) | facts)

    def add_reorganised(self, frame: int, bed: int, square: Reorganised, info: ScanInfo) -> None:
        scale = {"half_width_mm": square.half_width_mm, "low": square.low, "high": square.high}
        self._group(frame, bed, {"sinogram": square.values}, _attributes(square.source, info) | scale)


@contextmanager
def writer(path: Path, gated: bool, provenance: Mapping[str, Any]) -> Iterator[Writer]:
    import h5py

    with h5py.File(path, "w") as file:
        text = json.dumps(provenance, default=str)
        file.attrs.update({"format": FORMAT, "version": VERSION, "gated": gated, "provenance": text})
        yield Writer(file)


def _array(path: Path, key: str, name: str, shape: tuple[int, ...]) -> Array | None:
    with opened(path) as file:
        group = member(file, "stacks", key)
        if name in _TERMS and name not in group:
            return None
        factors = [member(group, name)]
        if name in _TERMS and name + _PER_PLANE in group:
            factors.append(member(group, name + _PER_PLANE))
        shapes = [factor.shape for factor in factors]
        if (np.broadcast_shapes(*shapes, shape) if name in _TERMS else shapes[0]) != shape:
            raise ValueError(f"'{name}' has the shape {shapes[0]}")
        values = reduce(np.multiply, (np.asarray(factor[...], np.float32) for factor in factors))
    check_values(path, values)
    return values


@dataclass(frozen=True)
class _Scale:
    half_width_mm: float
    low: float
    high: float

    def __post_init__(self) -> None:
        if self.half_width_mm <= 0:
            raise ValueError("its width is not positive")


def _record(kind: type[Record], attributes: Mapping[str, Any]) -> Record:
    """The attributes that `kind` has fields for, checked against its types. JSON has no NaN, so none gets in."""
    import msgspec

    values = {name: np.asarray(value).tolist() for name, value in attributes.items()}
    values |= {name: json.loads(values[name]) for name in ("corrections", "notes")}
    return msgspec.json.decode(json.dumps(values), type=kind)


def _geometry(path: Path, attributes: Mapping[str, Any]) -> SinogramGeometry:
    geometry = _record(SinogramGeometry, attributes)
    check_sizes(path, *geometry.shape)
    if min(geometry.plane_mm, geometry.bin_mm, geometry.mashing) <= 0 or attributes.get("arc_radius_mm", 1) <= 0:
        raise ValueError("a length is not positive")
    return geometry


def _info(attributes: Mapping[str, Any], overrides: Overrides) -> ScanInfo:
    info = _record(ScanInfo, attributes)
    if info.patient_position not in PATIENT_POSITIONS:
        raise ValueError(f"the patient position is {info.patient_position}")
    position = scan_keys.stated_position(overrides) or info.patient_position
    corrections = info.corrections | scan_keys.stated_corrections(overrides)
    return replace(info, patient_position=position, corrections=corrections)


def _source(path: Path, key: str, group: Any, overrides: Overrides, counts: CountsReader) -> Source:
    attributes = dict(group.attrs)
    stored = geometry = _geometry(path, attributes)
    if "counts" in attributes:
        return counts.source(key, attributes["counts"], geometry, _info(attributes, overrides))
    scale, shape = None, stored.shape
    if "half_width_mm" in attributes:
        scale = astuple(_record(_Scale, attributes))
        size = member(group, "sinogram").shape[-1]
        geometry, shape = folded_geometry(stored, scale[0], size), (stored.planes, size, size)
        check_sizes(path, *shape)
        check_sizes(path, *geometry.shape)

    def read(target: Layout) -> Counts:
        values = _array(path, key, "sinogram", shape)
        assert values is not None
        stack = fold(Reorganised(values, stored, *scale))[0] if scale else values
        counts = Blocks.in_memory(path, target, stack).counts(target)
        if not has_terms:
            return counts
        multiplier, background = (_array(path, key, name, shape) for name in _TERMS)
        efficiency = None if multiplier is None else reciprocal(multiplier)
        return replace(
            counts,
            # The first files did not declare this, and were taken for counts unless a value was negative.
            statistics=declared or (Statistics.POISSON if stack.min() >= 0 else Statistics.PRECORRECTED),
            factors={} if efficiency is None else {"imported": lambda segment: efficiency},
            additive={} if background is None else {BACKGROUND: Additive(lambda segment: background)},
        )

    has_terms = any(name in group for name in _TERMS)
    declared = Statistics(attributes["statistics"]) if "statistics" in attributes else None
    layout, info = Layout.of_stack(geometry), _info(attributes, overrides)
    return Source(path, layout, info, read, imported=True, has_terms=has_terms)


def _describe(path: Path, overrides: Overrides) -> Sources:
    if Overrides.declared().keys() & overrides.given().keys() - {"patient_position", "already_corrected"}:
        raise PetganError(f"{path}: its geometry was settled on import. Give geometry options to petgan import.")
    listed: list[Source] = []
    frames: dict[int, list[int]] = {}
    with opened(path) as file:
        stacks, counts = member(file, "stacks"), CountsReader(path)
        for key in sorted(stacks):
            group = member(stacks, key)
            frames.setdefault(int(group.attrs["frame"]), []).append(len(listed))
            listed.append(_source(path, key, group, overrides, counts))
        if len({len(beds) for beds in frames.values()}) != 1:
            raise ValueError("stacks are missing")
        return Sources(listed, [frames[index] for index in sorted(frames)], bool(file.attrs["gated"]))


def provenance(path: Path) -> dict[str, Any]:
    with opened(path) as file:
        return dict(json.loads(file.attrs["provenance"]))


def open_file(path: Path) -> ScanFile:
    return ScanFile("petgan sinogram", (path,), partial(_describe, path), lambda: {"provenance": provenance(path)})

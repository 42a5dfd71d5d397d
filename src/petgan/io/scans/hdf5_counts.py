"""The part of petgan's HDF5 file that holds counts with their segments, TOF bins and named terms."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from petgan.core.crystals import PairSums, fits_ring, lines_of
from petgan.core.data import Additive, AttenuationMap, Events, Product, ProjectionData, Summable, Uniform
from petgan.core.errors import PetganError
from petgan.core.geometry import Array, SinogramGeometry
from petgan.core.scanners import known_scanner
from petgan.core.segments import Layout, Reader, Segment, TimeOfFlight
from petgan.core.sinogram import Correction, ScanInfo, Statistics
from petgan.core.source import Counts, Source, Thinning
from petgan.io.scans.blocks import MAX_SIDE, NOT_COUNTS, are_counts, check_values, listed_counts, moved
from petgan.io.scans.hdf5_arrays import member, opened, store

_BATCH = 1 << 23  # events that are sorted together; their steps are then mostly one byte
_ALL = Thinning()
_OF_PAIRS = ("crystals", "of_rings", "of_lines", "of_bins")


@dataclass(frozen=True)
class _Contents:
    """A group's attribute `counts`. Terms are products of members of the file's `terms`, which frames share."""

    segments: tuple[Segment, ...]
    rings: int
    radius_mm: float | None
    tof: TimeOfFlight | None
    scanner: str | None
    factors: dict[str, list[str]]
    additive: dict[str, list[str]]
    in_tof_bins: dict[str, str]
    mu_map: str | None
    mu_pixel_mm: float | None
    scatter_correction: bool
    delayeds: float | None


def _parts(read: Reader) -> list[Reader]:
    if isinstance(read, Product):
        return [part for whole in read.parts for part in _parts(whole)]
    return _parts(read.read) if isinstance(read, Summable) else [read]


def _batches(events: Iterable[Events]) -> Iterator[list[Events]]:
    batch: list[Events] = []
    for part in events:
        batch += [part] * bool(len(part.addresses))
        if sum(len(one.addresses) for one in batch) >= _BATCH:
            yield batch
            batch = []
    yield from [batch] * bool(batch)


def _tallied(batch: list[Events], bins: int) -> tuple[np.ndarray, np.ndarray]:
    """The steps from each address to the next, in order, and their counts. TOF bins past `bins` fall together."""
    addresses = np.concatenate([part.addresses for part in batch])
    addresses = (addresses % bins if addresses.max() >= bins else addresses).astype(np.min_scalar_type(bins))
    if batch[0].counts is None:
        addresses, counts = np.unique(addresses, return_counts=True)
    else:
        order = np.argsort(addresses, kind="stable")
        addresses, counts = addresses[order], np.concatenate([np.asarray(part.counts) for part in batch])[order]
    counts = counts.astype(np.min_scalar_type(int(counts.max()))) if are_counts(counts) else counts
    return np.diff(addresses, prepend=addresses.dtype.type(0)), counts


class CountsWriter:
    def __init__(self, file: Any) -> None:
        self._file, self._names = file, WeakKeyDictionary[Any, str]()

    def _term(self, term: Any, arrays: Callable[[], Iterable[tuple[object, np.ndarray]]]) -> str:
        if term not in self._names:
            terms = self._file.require_group("terms")
            self._names[term] = f"{len(terms):05d}"
            group = terms.create_group(self._names[term])
            for name, values in arrays():
                store(group, str(name), np.asarray(values, "<f4"))
        return self._names[term]

    def _product(self, layout: Layout, read: Reader) -> list[str]:
        def arrays(part: Reader) -> Iterable[tuple[object, np.ndarray]]:
            if isinstance(part, PairSums):
                return ((name, getattr(part, name)) for name in _OF_PAIRS)
            return [("values", part.values)] if isinstance(part, Uniform) else enumerate(map(part, layout.segments))

        return [self._term(part, partial(arrays, part)) for part in _parts(read)]

    def add(self, group: Any, data: ProjectionData, scatter_correction: bool) -> None:
        assert data.events
        layout, mu_map, events = data.layout, data.mu_map, group.create_group("events")
        tof_bins = range(len(layout.tof.centres_mm) if layout.tof else 1)
        bins = len(tof_bins) * layout.planes * data.geometry.views * data.geometry.bins
        for number, batch in enumerate(_batches(data.events())):
            for name, values in zip(("steps", "counts"), _tallied(batch, bins), strict=True):
                store(events, f"{number:05d}/{name}", values)
        factors = {name: read for name, read in data.factors.items() if not (mu_map and name == Correction.ATTENUATION)}
        timed = {name: term.in_tof_bin for name, term in data.additive.items() if term.in_tof_bin and layout.tof}
        contents = _Contents(
            layout.segments,
            layout.rings,
            layout.radius_mm,
            layout.tof,
            data.scanner.key if data.scanner else None,
            {name: self._product(layout, read) for name, read in factors.items()},
            {name: self._product(layout, term.read) for name, term in data.additive.items()},
            {name: self._term(read, partial(enumerate, map(read, tof_bins))) for name, read in timed.items()},
            self._term(mu_map, lambda: [("mu_per_mm", mu_map.mu_per_mm)]) if mu_map else None,
            mu_map.pixel_mm if mu_map else None,
            scatter_correction,
            data.totals().delayeds if data.totals else None,
        )
        group.attrs["counts"] = json.dumps(asdict(contents))


class CountsReader:
    """A term is one object for as long as any frame uses it."""

    def __init__(self, path: Path) -> None:
        self._path, self._terms = path, WeakValueDictionary[str, Any]()

    def _array(self, term: str, name: object, within: tuple[int, ...] = (MAX_SIDE,) * 3, whole: bool = False) -> Array:
        with opened(self._path) as file:
            dataset = member(file, "terms", term, str(name))
            allowed = (range(1, most) if most == MAX_SIDE else (most, most if whole else 1) for most in within)
            if not all(size in sizes for size, sizes in zip(dataset.shape, allowed, strict=True)):
                raise ValueError(f"a term has the shape {dataset.shape}")
            values = np.asarray(dataset[...], np.float32)
        check_values(self._path, values)
        return values

    def _part(self, layout: Layout, term: str) -> Reader:
        with opened(self._path) as file:
            names, read = set(member(file, "terms", term)), partial(self._array, term)
            if "values" in names:
                return Uniform(read("values", (1, *layout.geometry.shape[1:])))
            if "crystals" not in names:
                return layout.cached(lambda segment: read(layout.segments.index(segment), layout.shape(segment)))
            count, (planes, _, bins) = member(file, "terms", term, "crystals").shape[1], layout.geometry.shape
            if not fits_ring(layout.geometry, count) or planes != 2 * layout.rings - 1:
                raise ValueError("its crystals do not fit its bins")
        crystals, of_rings = read("crystals", (layout.rings, count), True), read("of_rings", (layout.rings,) * 2, True)
        of_lines = read("of_lines", lines_of(layout.geometry, count).first.shape)
        return PairSums(layout, crystals, of_rings, of_lines, read("of_bins", (planes, bins)))

    def _shared(self, term: str, make: Callable[[str], Any]) -> Any:
        found = self._terms.get(term)
        self._terms[term] = found = make(term) if found is None else found
        return found

    def _events(self, key: str, layout: Layout, thinning: Thinning, target: Layout) -> Iterator[Events]:
        rows = np.arange(layout.planes * (len(layout.tof.centres_mm) if layout.tof else 1) + 1)
        edges = rows * layout.geometry.views * layout.geometry.bins
        homes = layout.plane_map(target)[rows[:-1] % layout.planes]
        homes = (homes + (rows[:-1] // layout.planes * target.planes if target.tof else 0)) * edges[1]
        with opened(self._path) as file:
            names = sorted(member(file, "stacks", key, "events"))
        for number, name in enumerate(names):
            with opened(self._path) as file:
                steps, counts = (member(file, "stacks", key, "events", name, part) for part in ("steps", "counts"))
                if steps.shape != counts.shape or steps.ndim != 1 or not 0 < len(steps) <= 4 * _BATCH:
                    raise ValueError("its events are incomplete")
                steps, counts = steps[...], counts[...]
                addresses = np.cumsum(steps, dtype=np.int64)
                if steps.min() < 0 or addresses.max() >= edges[-1] or addresses.min() < 0 or counts.min() < 0:
                    raise ValueError("its events lie outside its sinogram")
            check_values(self._path, counts)
            if thinning.share < 1:
                if not are_counts(counts):
                    raise PetganError(f"{self._path}: {NOT_COUNTS}")
                counts = thinning.of(counts, number)
                addresses, counts = addresses[counts > 0], counts[counts > 0]
            yield Events(moved(addresses, edges, homes)[0], counts.astype(np.float32))

    def source(self, key: str, text: str, geometry: SinogramGeometry, info: ScanInfo) -> Source:
        import msgspec

        own = msgspec.json.decode(text, type=_Contents)
        layout = Layout(geometry, own.segments, own.rings, own.radius_mm, own.tof)
        lengths = [own.radius_mm or int(not layout.is_3d), own.mu_pixel_mm or int(not own.mu_map)]
        lengths += [own.tof.bin_mm, own.tof.fwhm_mm, len(own.tof.centres_mm)] if own.tof else []
        if not (own.segments and 0 < own.rings <= MAX_SIDE and layout.is_consistent and min(lengths) > 0):
            raise ValueError("its segments do not fit its rings")
        tof_bins = len(own.tof.centres_mm) if own.tof else 1

        def read(target: Layout, thinning: Thinning = _ALL) -> Counts:
            if target.segments != layout.segments and (own.factors or own.additive):
                raise PetganError(f"{self._path}: its span was settled on import. Give that option to petgan import.")

            def product(terms: list[str]) -> Reader:
                parts = tuple(self._shared(term, partial(self._part, layout)) for term in terms)
                return parts[0] if len(parts) == 1 else Product(parts)

            timed = {name: partial(self._array, term) for name, term in own.in_tof_bins.items()}
            return replace(
                listed_counts(self._path, target, partial(self._events, key, layout, thinning)),
                blocks=tof_bins,
                statistics=Statistics.POISSON,
                factors={name: product(terms) for name, terms in own.factors.items()},
                additive={name: Additive(product(terms), timed.get(name)) for name, terms in own.additive.items()},
                delayed_total=own.delayeds,
                thinned=partial(read, target),
            )

        def mu_map(term: str) -> AttenuationMap:
            values = self._array(term, "mu_per_mm", (geometry.planes, MAX_SIDE, MAX_SIDE))
            return AttenuationMap(values, own.mu_pixel_mm or 0)

        return Source(
            self._path,
            layout,
            info,
            read,
            known_scanner(own.scanner) if own.scanner else None,
            tof_bins,
            imported=True,
            has_terms=Correction.NORMALISATION in own.factors,
            mu_map=partial(self._shared, own.mu_map, mu_map) if own.mu_map else None,
            scatter_correction=own.scatter_correction,
        )

"""Siemens 32-bit PETLINK list mode: time tags and bin addresses, histogrammed in bounded memory."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
from numpy.typing import NDArray

from petgan.core.crystals import fan_count, fan_places
from petgan.core.data import Events
from petgan.core.errors import PetganError
from petgan.core.geometry import Coordinates
from petgan.core.progress import Progress
from petgan.core.segments import Layout
from petgan.core.sinogram import noted
from petgan.core.source import Counts, Delayeds, Source, Thinning
from petgan.io.interfile import Header, Payload
from petgan.io.scans.blocks import listed_counts, moved
from petgan.io.scans.frames import parse_frames

_WORD = np.dtype("<u4")
_PROMPT, _TAG = 1 << 30, 1 << 31  # top bits 00 delayed, 01 prompt, 100 time, 101 singles; other tags are skipped
_RATE_BITS, _BUCKETS = 19, 1 << 10  # of a singles tag
_REAL_BUCKETS = 768  # higher numbers mark tallies of lost events
_POLLING_MS = 2000  # every bucket reports this often
_CHUNK_WORDS = 1 << 21
_KEPT_WORDS = 1 << 26  # a frame of up to 256 MiB is read once, and kept
_LEAST_BLANK = 1024  # zero words that are no events
_MOST_STRAYS = 1e-4  # of the words, with an address outside the sinogram


@dataclass(frozen=True)
class Stream:
    """The words of one file. An event belongs to the millisecond of the time tag before it."""

    payload: Payload
    buckets: int = 0  # that report their singles; 0 if the header does not say
    singles_scale: float = 1.0

    def __len__(self) -> int:
        return self.payload.size // _WORD.itemsize

    def words(self, start: int, stop: int) -> NDArray[np.uint32]:
        return self.payload.map(_WORD, start * _WORD.itemsize, stop - start)

    def _tags(self, start: int, stop: int) -> list[tuple[int, int]]:
        words = self.words(start, stop)
        at = np.flatnonzero(words >> 29 == 0b100)
        return [(start + int(index), int(words[index]) - _TAG) for index in at[[0, -1]]] if len(at) else []

    def next_tag(self, start: int) -> tuple[int, int] | None:
        """The position and millisecond of the first time tag from word `start` on."""
        size = 1 << 12
        while start < len(self):
            if tags := self._tags(start, min(start + size, len(self))):
                return tags[0]
            start, size = start + size, min(4 * size, _CHUNK_WORDS)
        return None

    @cached_property
    def span_ms(self) -> tuple[int, int]:
        """The first time tag, and the time from it to the end of the last one's millisecond."""
        if not (first := self.next_tag(0)):
            raise PetganError(f"{self.payload.path}: it holds no time tags. Check that this is 32-bit list mode.")
        stop, step = len(self), 1 << 16
        while not (tags := self._tags(max(stop - step, 0), stop)):
            stop -= step
        if tags[-1][1] < first[1]:
            raise PetganError(f"{self.payload.path}: its time tags run backwards. Export the list mode again.")
        return first[1], tags[-1][1] + 1 - first[1]

    def position(self, time_ms: int) -> int:
        """The first time tag at or after `time_ms`, by bisection: a late frame costs no more than an early one."""
        low, high = 0, len(self)
        while low < high:
            middle = (low + high) // 2
            tag = self.next_tag(middle)
            low, high = (low, middle) if tag is None or tag[1] >= time_ms else (tag[0] + 1, high)
        tag = self.next_tag(low)
        return tag[0] if tag else len(self)


def _thinned(words: NDArray[np.uint32], start: int, thinning: Thinning) -> NDArray[np.uint32]:
    """Each word has its own random number, so an event's fate does not depend on the frames. Tags all stay."""
    bits = np.random.PCG64([thinning.seed, _PROMPT])  # not the stream of a simulation with the same seed
    chosen = np.random.Generator(bits.advance(start)).random(len(words)) < thinning.keep
    return words[(chosen != thinning.rest) | (words >= _TAG)]


def _singles(words: NDArray[np.uint32]) -> Coordinates:
    """For each bucket, the sum of the rates that it reported, and their number."""
    tags = words[words >> 29 == 0b101]
    buckets = ((tags >> _RATE_BITS) % _BUCKETS).astype(np.intp)
    return np.stack([np.bincount(buckets, weights, _BUCKETS) for weights in (tags % (1 << _RATE_BITS), None)])


def _sorted_chunks(stream: Stream, words: range, thinning: Thinning) -> Iterator[tuple[NDArray[np.uint32], float]]:
    """Each chunk, and the fraction done with it. A thread sorts the next while the caller counts this one."""

    def prepare(start: int) -> tuple[NDArray[np.uint32], float]:
        stop = min(start + _CHUNK_WORDS, words.stop)
        chunk = stream.words(start, stop)
        chunk = _thinned(chunk, start, thinning) if thinning.share < 1 else chunk
        return np.sort(chunk), (stop - words.start) / len(words)

    with ThreadPoolExecutor(1) as pool:
        pending = [pool.submit(prepare, start) for start in words[:1]]
        for start in words[_CHUNK_WORDS::_CHUNK_WORDS]:
            pending.append(pool.submit(prepare, start))
            yield pending.pop(0).result()
        yield from (last.result() for last in pending)


@dataclass(eq=False)
class _Frame:
    """A stretch of list mode. Sorting a chunk parts delayeds, prompts and tags, and groups the planes."""

    stream: Stream
    source: Source
    words: range
    window_ms: tuple[int, int]  # on the clock of the time tags
    thinning: Thinning
    progress: Progress | None
    _kept: list[NDArray[np.uint32]] | None = None  # the prompts, once read
    _delayeds: Delayeds | None = None
    _reports: Coordinates | None = None  # of singles

    def __post_init__(self) -> None:
        layout, tof_bins = self.source.layout, self.source.tof_bins
        self._size = layout.geometry.views * layout.geometry.bins
        planes = min(layout.planes * (tof_bins + (tof_bins > 1)), _PROMPT // self._size)  # delayeds follow the TOF bins
        self._edges = (np.arange(planes + 1) * self._size).astype(np.uint32)
        self._timed = min(tof_bins * layout.planes, planes)

    def _prompts(self) -> Iterator[NDArray[np.uint32]]:
        """Sorted words. The first pass also counts the delayeds and the singles."""
        if self._kept is not None:
            yield from self._kept
            return
        edges, layout, kept, strays = self._edges, self.source.layout, [], 0
        pattern, per_plane = np.zeros(self._size, np.int64), np.zeros(len(edges) - 1, np.int64)
        places, width = fan_places(layout.geometry).reshape(2, -1), fan_count(layout.geometry)
        fans, reports = np.zeros((2, layout.planes * width), np.float32), np.zeros((2, _BUCKETS))
        marks = np.array([edges[-1], _PROMPT, _PROMPT + edges[self._timed], _TAG], np.uint32)
        for chunk, done in _sorted_chunks(self.stream, self.words, self.thinning):
            delayed_end, prompt_start, prompt_end, tag_start = np.searchsorted(chunk, marks)
            strays += prompt_start - delayed_end + tag_start - prompt_end
            if strays > _MOST_STRAYS * len(self.words):
                raise PetganError(
                    f"{self.stream.payload.path}: its events lie outside the sinogram that the header describes. "
                    "Check the span, the ring difference and the sizes, and that this is 32-bit list mode."
                )
            if np.searchsorted(chunk, np.uint32(1)) > _LEAST_BLANK + 20 * delayed_end / (layout.planes * self._size):
                raise PetganError(f"{self.stream.payload.path}: a stretch of it is blank. Copy the list mode again.")
            addresses, found = moved(chunk[:delayed_end], edges, np.zeros_like(per_plane))
            addresses = addresses.astype(np.intp)
            np.add.at(pattern, addresses, 1)
            per_plane += found
            rows = np.repeat(np.arange(len(found)) % layout.planes * width, found)
            for side, place in zip(fans, places, strict=True):
                np.add.at(side, place.take(addresses) + rows, np.float32(1))
            reports += _singles(chunk[tag_start:])
            yield chunk[prompt_start:prompt_end]
            if len(self.words) <= _KEPT_WORDS:
                kept.append(chunk[prompt_start:prompt_end])
            if self.progress:
                self.progress(done)
        totals = np.bincount(np.arange(len(per_plane)) % layout.planes, per_plane, layout.planes).astype(np.float64)
        lines = pattern.reshape(layout.geometry.shape[1:]).astype(np.float64)
        self._delayeds = Delayeds(totals, lines, fans.reshape(2, -1, width) if layout.is_3d else None)
        self._kept, self._reports = kept or None, reports

    def events(self, target: Layout) -> Iterator[Events]:
        layout, index = self.source.layout, np.arange(self._timed)
        planes = layout.plane_map(target)[index % layout.planes]
        planes += index // layout.planes * target.planes if target.tof else 0
        for words in self._prompts():
            yield Events(moved(words, self._edges[: self._timed + 1] + _PROMPT, planes * self._size)[0])

    def _read_once(self) -> None:
        if self._delayeds is None:
            deque(self._prompts(), 0)

    def delayeds(self, target: Layout) -> Delayeds:
        self._read_once()
        assert self._delayeds
        return self._delayeds.summed(self.source.layout, target)

    def singles(self) -> Coordinates | None:
        """A frame that may fall between two pollings takes its neighbours' too. A silent bucket gets the mean."""
        self._read_once()
        stream, reports, (start_ms, stop_ms) = self.stream, self._reports, self.window_ms
        assert reports is not None
        if stop_ms - start_ms < _POLLING_MS:
            near = range(stream.position(start_ms - _POLLING_MS), stream.position(stop_ms + _POLLING_MS))
            chunks = (stream.words(start, min(start + _CHUNK_WORDS, near.stop)) for start in near[::_CHUNK_WORDS])
            reports = sum(map(_singles, chunks), np.zeros_like(reports))
        if not len(heard := np.flatnonzero(reports[1, : stream.buckets or _REAL_BUCKETS])):
            return None
        means = reports[0, heard] / reports[1, heard] * stream.singles_scale
        rates = np.full(max(stream.buckets, heard[-1] + 1), means.mean())
        rates[heard] = means
        return rates

    def counts(self, target: Layout) -> Counts:
        counts, delayeds = listed_counts(self.source.path, target, self.events), cache(partial(self.delayeds, target))
        return replace(counts, delayeds=delayeds, blocks=self.source.tof_bins, singles=cache(self.singles))


def open_stream(header: Header) -> Stream:
    payload, offset = header.payload(), header.integer("data offset in bytes", 0)
    if not 0 <= offset <= payload.size:
        raise header.error("its data offset lies outside the data file. Correct the header.")
    buckets = min(max(header.integer("total number of singles blocks", 0), 0), _BUCKETS)
    payload = Payload(payload.path, payload.offset + offset, payload.size - offset)
    stream = Stream(payload, buckets, header.number("singles scale factor", 8.0))
    end, step = len(stream), _LEAST_BLANK  # an interrupted copy leaves zeros, which would read as delayed events
    while end >= _LEAST_BLANK and not (tail := stream.words(max(end - step, 0), end)).any():
        end, step = end - len(tail), min(2 * step, _CHUNK_WORDS)
    if len(stream) > end >= _LEAST_BLANK:
        end -= int(np.argmax(tail[::-1] != 0))
    return replace(stream, payload=replace(payload, size=end * _WORD.itemsize))


def shortfall(header: Header, stream: Stream) -> tuple[str, ...]:
    """A note, if the file holds less than its header says. The time tags still give the right rate."""
    words, stated_s = header.number("total listmode word counts", 0), header.number("image duration (sec)", 0)
    found_s = stream.span_ms[1] / 1000
    if len(stream) < words:
        return (f"The list mode is cut short: {len(stream):,} of {words:,.0f} words, or {found_s:g} s, are there.",)
    if not words and found_s < stated_s - 1:
        return (f"The list mode is shorter than its header says: {found_s:g} of {stated_s:g} s are there.",)
    return ()


def _window(
    stream: Stream, source: Source, window_s: tuple[float, float], thinning: Thinning, progress: Progress | None
) -> Source:
    """The events between two times after the first time tag, up to the end of the recording."""
    first_ms, length_ms = stream.span_ms
    start_ms, stop_ms = (round(min(time_s * 1000, length_ms)) for time_s in window_s)
    if stop_ms <= start_ms:
        asked = f"{window_s[0]:g} to {window_s[1]:g} s"
        raise PetganError(f"{source.path}: it lasts {length_ms / 1000:g} s, so {asked} is empty. Check `frames`.")
    words = range(stream.position(first_ms + start_ms) if start_ms else 0, stream.position(first_ms + stop_ms))
    if math.isfinite(window_s[1]) and window_s[1] * 1000 > length_ms + 1:
        source = noted(
            source, f"The recording ends at {length_ms / 1000:g} s, before the frame would; the frame is cut there."
        )
    start_s = (source.info.frame_start_s or 0) + start_ms / 1000
    source = replace(source, info=replace(source.info, frame_start_s=start_s, duration_s=(stop_ms - start_ms) / 1000))
    frame = partial(_Frame, stream, source, words, (first_ms + start_ms, first_ms + stop_ms), thinning, progress)
    return replace(source, read=lambda target: frame().counts(target))


def frames(
    header: Header, source: Source, schedule: str | None, thinning: Thinning, progress: Progress | None
) -> list[Source]:
    """The time tags give the duration; the header's is not trusted."""
    stream = open_stream(header)
    windows = [(0.0, math.inf)] if schedule is None else parse_frames(schedule, stream.span_ms[1] / 1000)
    source = noted(replace(source, kept=thinning.share), *shortfall(header, stream), *thinning.notes)
    return [_window(stream, source, window, thinning, progress) for window in windows]

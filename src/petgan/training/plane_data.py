"""Pairs of a reorganised sinogram and a 256 x 256 image, for the direct networks. They are simulated once."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from numpy.random import Generator

from petgan.core.geometry import Array, SinogramGeometry, centres_mm
from petgan.core.reorganisation import SIZE
from petgan.networks.presets import INPUT_VERSIONS
from petgan.operators.blur import blur
from petgan.recon.direct import network_input
from petgan.simulation.acquisition import Protocol, acquire
from petgan.training.data import Batch, Count, DataConfig, Mix, Resolution, Share, cached, folder_for
from petgan.training.phantoms import HEADS, PhantomSource, brain, log_uniform

CACHE_VERSION = 1, INPUT_VERSIONS["paper"]
_OBJECTS, _BRAINS, _BATCHES, _VALIDATION = 0, 1, 2, 10
_GROUP = 32  # pairs that share a scanner, a field and a count level, and so one projector
_PLANES, _PLANE_MM = 4, 7.0  # cut from each object
NON_CLINICAL_MIX = {"fractal": 0.3, "sheets": 0.25, "shapes": 0.3, "inserts": 0.15}
_Trues = Annotated[float, Meta(ge=1, le=1e9)]


@dataclass(frozen=True, kw_only=True)
class PlaneDataConfig(DataConfig):
    mix: Mix = field(default_factory=NON_CLINICAL_MIX.copy)
    brain_share: Share = 0.5  # of atlas brains, in every stage that trains Module 2
    examples: Count = 13_000  # pairs from the mix; there are as many of brains
    batch: Annotated[int, Meta(ge=1, le=1024)] = 4
    trues_per_plane: tuple[_Trues, _Trues] = (1e5, 1e7)
    noise_free_share: Share = 0.2
    validation_examples: Annotated[int, Meta(ge=1, le=1024)] = 64
    psf_fwhm_mm: Resolution = 0.0


def cut_planes(source: PhantomSource, half_width_mm: float, rng: Generator) -> Array:
    """A few planes of one object, (n, 256, 256), from 0 to 1 and within the circle that every view covers."""
    pixel_mm, axis = 2 * half_width_mm / SIZE, centres_mm(SIZE, 2 / SIZE)
    # A head keeps its true size, and is cropped in a small field. Other objects fill a random part of the field.
    margins = [0, 0] if source in HEADS else rng.integers(SIZE // 32, SIZE // 8, 2).tolist()
    axes = [centres_mm(_PLANES, _PLANE_MM), *(centres_mm(SIZE - 2 * margin, pixel_mm) for margin in margins)]
    planes = np.pad(source(axes, rng).activity, [(0, 0), *((margin, margin) for margin in margins)])
    planes = np.maximum(planes, 0) * (np.hypot(axis, axis[:, None]) < 0.97)
    peaks = planes.max((1, 2))
    return np.asarray(planes[peaks > 0] / peaks[peaks > 0, None, None], np.float32)


class PlaneData:
    """`trains_module2` tells from the step whether brains join the non-clinical images, as in the paper."""

    def __init__(
        self,
        config: PlaneDataConfig,
        cache_folder: Path,
        trains_module2: Callable[[int], bool],
        own: PhantomSource | None = None,
    ) -> None:
        self._config, self._trains_module2, self._own = config, trains_module2, own
        simulated = ("seed", "mix", "trues_per_plane", "noise_free_share", "geometry", "psf_fwhm_mm")
        identity = CACHE_VERSION, [getattr(config, name) for name in simulated], own and config.extra_share
        self._folder = cache_folder / f"planes-{folder_for(identity)}"

    def batch(self, step: int, rank: int = 0) -> Batch:
        config, pairs = self._config, []
        rng = np.random.default_rng((config.seed, _BATCHES, step, rank))
        for _ in range(config.batch):
            part = _BRAINS if rng.random() < config.brain_share and self._trains_module2(step) else _OBJECTS
            group, index = divmod(int(rng.integers(config.examples)), _GROUP)
            sinogram, image = self._group(part, group)[index]
            pairs.append(mirror(sinogram, image, *(rng.random(3) < 0.5)))
        return _collate(np.array(pairs, np.float32))

    def validation(self) -> list[Batch]:
        """Pairs that training never sees: from the mix and of brains in turn, or else all of the user's objects."""
        kinds = 1 if self._own else 2
        places = (divmod(number, kinds) for number in range(self._config.validation_examples))
        pairs = [self._group(_VALIDATION + part, number // _GROUP)[number % _GROUP] for number, part in places]
        return [_collate(np.array([pair], np.float32)) for pair in pairs]

    def _group(self, part: int, number: int) -> Array:
        return cached(self._folder / f"{part}-{number:06}.npy", lambda: self._simulate(part, number))

    def _simulate(self, part: int, number: int) -> np.ndarray:
        rng, brains = np.random.default_rng((self._config.seed, part, number)), part % _VALIDATION == _BRAINS
        config, half_width_mm = self._config, rng.uniform(100, 140) if rng.random() < 0.9 else rng.uniform(70, 100)
        pixel_mm, planes = 2 * half_width_mm / SIZE, list[Array]()
        while len(planes) < _GROUP:
            source = brain if brains else config.source(config.mix, self._own, rng)
            planes += list(cut_planes(source, half_width_mm, rng))
        images = np.stack(planes)[rng.permutation(len(planes))[:_GROUP]]
        bin_mm = pixel_mm * rng.uniform(1, 2.2)
        geometry = config.geometry or SinogramGeometry(1, int(rng.integers(128, 200)), int(290 / bin_mm), 1, bin_mm)
        geometry = replace(geometry, planes=_GROUP, first_view_rad=0.0)
        noisy = rng.random() >= config.noise_free_share
        trues = _GROUP * log_uniform(rng, *sorted(config.trues_per_plane)) if noisy else None
        blurred = blur(images, config.psf_fwhm_mm, (math.inf, pixel_mm, pixel_mm))
        lines = acquire(blurred, pixel_mm, Protocol(geometry, trues=trues), rng).sinogram.corrected
        return np.stack([network_input(lines, geometry, half_width_mm), 2 * images - 1], 1, dtype=np.float16)


def mirror(sinogram: Array, image: Array, across: bool, down: bool, diagonal: bool) -> tuple[Array, Array]:
    """Mirroring an image only reorders the angles of its 360-degree sinogram."""
    for wanted, angle, flip in (
        (across, SIZE // 2, np.fliplr),
        (down, 0, np.flipud),
        (diagonal, SIZE // 4, np.transpose),
    ):
        if wanted:
            sinogram, image = sinogram[(angle - np.arange(SIZE)) % SIZE], flip(image)
    return sinogram, image


def _collate(pairs: Array) -> Batch:
    inputs, target = torch.from_numpy(pairs)[:, :, None].split(1, 1)
    return Batch(inputs, torch.empty(len(pairs), 0), target, torch.ones_like(target))

"""Batches of patches for the compact preset, from examples that are simulated once and kept on disk."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from numpy.random import Generator

from petgan.core.geometry import Array
from petgan.networks.presets import INPUT_VERSIONS
from petgan.training.data import Batch, Count, DataConfig, Mix, Resolution, Share, cached, folder_for
from petgan.training.phantoms import PhantomSource
from petgan.training.scans import Setup, level_weight, random_3d_setup, random_setup, simulate_example

CACHE_VERSION = 2, INPUT_VERSIONS["compact"]
_VALIDATION, _TRAINING, _BATCHES, _KINDS = range(4)
# (planes, side, chance): deep and wide patches show the generator the context that whole volumes have.
_PATCHES = ((16, 56, 0.58), (22, 48, 0.2), (16, 88, 0.1), (8, 64, 0.12))
_MIX = {"brain": 0.65, "inserts": 0.16, "shapes": 0.08, "fractal": 0.03, "sheets": 0.02, "sources": 0.06}


@dataclass(frozen=True, kw_only=True)
class CompactDataConfig(DataConfig):
    mix: Mix = field(default_factory=_MIX.copy)
    later_mix: Mix | None = None  # takes its place from example number `later_from`
    later_from: Annotated[int, Meta(ge=0, le=10**8)] = 0
    share_3d: Share = 0.0  # of fully 3D scans, mostly with time of flight
    batch_voxels: Annotated[int, Meta(ge=1, le=20_000_000)] = 150_000
    first_examples: Count = 60  # in use at the first step
    steps_per_example: Annotated[float, Meta(ge=1e-3, le=1e9)] = 16  # how often another joins them
    window: Count = 500  # batches come from this many of the newest
    validation_examples: Annotated[int, Meta(ge=1, le=1024)] = 24
    psf_fwhm_mm: Resolution | None = None


class CompactData:
    """Each example is a function of the seed and its number, and each batch of the seed, step and rank."""

    def __init__(self, config: CompactDataConfig, cache_folder: Path, own: PhantomSource | None = None) -> None:
        self._config, self._own = config, own
        identity = (
            CACHE_VERSION,
            config.seed,
            sorted(config.mix.items()),
            config.geometry,
            config.psf_fwhm_mm,
            config.share_3d,
        )
        extra = own and config.extra_share
        self._folder = cache_folder / folder_for((identity, extra))
        self._later_folder = cache_folder / folder_for((identity, extra, config.later_mix))

    def batch(self, step: int, rank: int = 0) -> Batch:
        config = self._config
        rng = np.random.default_rng((config.seed, _BATCHES, step, rank))
        planes, side, _ = _PATCHES[rng.choice(len(_PATCHES), p=[patch[2] for patch in _PATCHES])]
        stop = config.first_examples + int(step / config.steps_per_example)
        count = max(round(config.batch_voxels / (planes * side**2)), 1)
        numbers = rng.integers(max(stop - config.window, 0), stop, 8 * count).tolist()
        # Thin stacks fit only the shallowest patches, so they go first there; elsewhere they go last.
        numbers.sort(
            key=lambda n: (self._setup(_TRAINING, n)[0].geometry.planes < max(planes, 16) - 1) != (planes == 8)
        )
        examples = [self._load(_TRAINING, number) for number in numbers[:count]]
        planes = min(planes, *(example["volumes"].shape[1] for example in examples))
        return _collate(examples, [_patch(example["volumes"], planes, side, rng) for example in examples])

    def validation(self) -> list[Batch]:
        """Whole examples that training never sees."""
        examples = (self._load(_VALIDATION, number) for number in range(self._config.validation_examples))
        return [_collate([example], [example["volumes"].astype(np.float32)]) for example in examples]

    def _setup(self, part: int, number: int) -> tuple[Setup, Generator]:
        config, rng = self._config, np.random.default_rng((self._config.seed, part, number))
        fully_3d = np.random.default_rng((config.seed, _KINDS, part, number)).random() < config.share_3d
        setup = random_3d_setup(rng) if fully_3d and config.geometry is None else random_setup(rng)
        if config.geometry is not None:
            geometry = replace(config.geometry, planes=min(config.geometry.planes, setup.geometry.planes))
            setup = replace(setup, geometry=geometry, pixel_mm=geometry.bin_mm * rng.choice((1, rng.uniform(1, 1.5))))
        return setup if config.psf_fwhm_mm is None else replace(setup, psf_fwhm_mm=config.psf_fwhm_mm), rng

    def _load(self, part: int, number: int) -> np.void:
        config, folder, mix = self._config, self._folder, self._config.mix
        if config.later_mix and part == _TRAINING and number >= config.later_from:
            folder, mix = self._later_folder, config.later_mix
        return cached(folder / f"{part}-{number:06}.npy", lambda: self._simulate(part, number, mix))[0]

    def _simulate(self, part: int, number: int, mix: Mix) -> np.ndarray:
        setup, rng = self._setup(part, number)
        with torch.autocast("cpu", enabled=False):
            example = simulate_example(setup, self._config.source(mix, self._own, rng), rng)
        layout = [
            ("volumes", "f2", example.volumes.shape),
            ("conditions", "f4", example.conditions.shape),
            ("difficulty", "f4"),
        ]
        return np.array([(np.minimum(example.volumes, 6e4), example.conditions, example.difficulty)], layout)


def _patch(volumes: Array, planes: int, side: int, rng: Generator) -> Array:
    """A flipped and transposed patch around a random active voxel."""
    shape, size = np.array(volumes.shape[1:]), np.array([planes, side, side])
    tries = rng.integers(shape, size=(30, 3))
    active = volumes[-1][tuple(tries.T)] > 0.1
    candidates = tries[active] if active.any() else np.argwhere(volumes[-1] >= min(volumes[-1].max(), 0.1))
    centre = rng.choice(candidates)
    z, y, x = np.clip(centre - size // 2, 0, np.maximum(shape - size, 0))
    patch = torch.from_numpy(np.array(volumes[:, z : z + planes, y : y + side, x : x + side])).float()
    patch = torch.nn.functional.pad(patch, (0, side - patch.shape[3], 0, side - patch.shape[2]))
    patch = patch.flip([axis for axis in (1, 2, 3) if rng.random() < 0.5])
    return (patch.transpose(2, 3) if rng.random() < 0.5 else patch).numpy()


def _collate(examples: list[np.void], patches: list[Array]) -> Batch:
    """Each example is weighted so that its best plain image has a loss of about 1, or less where it is easy."""
    volumes = np.stack(patches)
    difficulty = np.array([example["difficulty"] for example in examples], np.float32).reshape(-1, 1, 1, 1, 1)
    weight = level_weight(volumes[:, -2:-1]) / (difficulty + np.float32(0.01))
    conditions = np.stack([example["conditions"] for example in examples])
    return Batch(*map(torch.from_numpy, (volumes[:, 1:-1], conditions, volumes[:, -1:], weight, volumes[:, :1])))

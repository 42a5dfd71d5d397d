"""Batches of patches for the compact preset, from examples that are simulated once and kept on disk."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator

from petgan.core.errors import PetganError
from petgan.core.geometry import Array, SinogramGeometry
from petgan.training.batch import Batch
from petgan.training.cache import cached, folder_for
from petgan.training.phantoms import check_mix, choose
from petgan.training.scans import PhantomSource, Setup, level_weight, random_setup, simulate_example

CACHE_VERSION = 1
_VALIDATION, _TRAINING, _BATCHES = range(3)
# (planes, side, chance): deep and wide patches show the generator the context that whole volumes have.
_PATCHES = ((16, 56, 0.58), (22, 48, 0.2), (16, 88, 0.1), (8, 64, 0.12))


def _default_mix() -> dict[str, float]:
    return {"brain": 0.65, "inserts": 0.16, "shapes": 0.08, "fractal": 0.03, "sheets": 0.02, "sources": 0.06}


@dataclass(frozen=True)
class CompactDataConfig:
    seed: int = 0
    mix: dict[str, float] = field(default_factory=_default_mix)  # the share of each generator
    later_mix: dict[str, float] | None = None  # takes its place from example number `later_from`
    later_from: int = 0
    batch_voxels: int = 150_000
    first_examples: int = 60  # in use at the first step
    steps_per_example: float = 16  # how often another joins them
    window: int = 500  # batches come from this many of the newest
    validation_examples: int = 24
    geometry: SinogramGeometry | None = None  # these two fix the scanner
    psf_fwhm_mm: float | None = None
    extra: PhantomSource | None = None  # a user's own objects
    extra_share: float = 0.3

    def __post_init__(self) -> None:
        check_mix("mix", self.mix)
        if self.later_mix is not None:
            check_mix("later_mix", self.later_mix)
        if (
            min(self.batch_voxels, self.first_examples, self.steps_per_example, self.window, self.validation_examples)
            <= 0
        ):
            raise PetganError("The sizes and counts under [data] must be positive.")


class CompactData:
    """Each example is a function of the seed and its number, and each batch of the seed, step and rank."""

    def __init__(self, config: CompactDataConfig, cache_folder: Path) -> None:
        self._config = config
        identity = (CACHE_VERSION, config.seed, sorted(config.mix.items()), config.geometry, config.psf_fwhm_mm)
        extra = None if config.extra is None else config.extra_share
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
        setup = random_setup(rng)
        if config.geometry is not None:
            geometry = replace(config.geometry, planes=min(config.geometry.planes, setup.geometry.planes))
            setup = replace(setup, geometry=geometry, pixel_mm=geometry.bin_mm * rng.choice((1, rng.uniform(1, 1.5))))
        return setup if config.psf_fwhm_mm is None else replace(setup, psf_fwhm_mm=config.psf_fwhm_mm), rng

    def _load(self, part: int, number: int) -> np.void:
        config, folder, mix = self._config, self._folder, self._config.mix
        if config.later_mix and part == _TRAINING and number >= config.later_from:
            folder, mix = self._later_folder, config.later_mix
        return cached(folder / f"{part}-{number:06}.npy", lambda: self._simulate(part, number, mix))[0]

    def _simulate(self, part: int, number: int, mix: dict[str, float]) -> np.ndarray:
        config, (setup, rng) = self._config, self._setup(part, number)
        source = choose(mix, rng)
        if config.extra is not None and rng.random() < config.extra_share:
            source = config.extra
        with torch.autocast("cpu", enabled=False):
            example = simulate_example(setup, source, rng)
        layout = [
            ("volumes", "f2", example.volumes.shape),
            ("conditions", "f4", example.conditions.shape),
            ("difficulty", "f4"),
        ]
        return np.array([(np.minimum(example.volumes, 6e4), example.conditions, example.difficulty)], layout)


def _patch(volumes: Array, planes: int, side: int, rng: Generator) -> Array:
    """A flipped and turned patch around a random active voxel."""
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
    return Batch(*map(torch.from_numpy, (volumes[:, :-1], conditions, volumes[:, -1:], weight)))

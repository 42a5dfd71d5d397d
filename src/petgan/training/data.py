"""What every preset's training data share: their settings, the batch, and the cache of simulated examples."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Protocol

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from petgan.core.errors import PetganError
from petgan.core.geometry import SinogramGeometry
from petgan.networks.configuration import from_table
from petgan.training.options import MOST_STEPS
from petgan.training.phantoms import GENERATORS, PhantomSource

Seed = Annotated[int, Meta(ge=0, le=2**32)]
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=MOST_STEPS)]
Mix = dict[str, Annotated[float, Meta(ge=0, le=1e9)]]  # the share of each generator
Resolution = Annotated[float, Meta(ge=0, le=30)]


@dataclass(frozen=True, eq=False)
class Batch:
    inputs: Tensor  # (batch, channels, z, y, x); the discriminator of Module 1 sees the first channel
    conditions: Tensor  # (batch, conditions)
    target: Tensor  # (batch, 1, z, y, x)
    weight: Tensor  # of each voxel's error; no loss sees a voxel of weight 0
    lesions: Tensor = field(default_factory=lambda: torch.zeros(0))  # each one's radius in pixels, at its centre

    def to(self, device: str) -> Batch:
        return Batch(*(tensor.to(device) for tensor in vars(self).values()))


class Data(Protocol):
    def batch(self, step: int, rank: int = 0) -> Batch:
        """A pure function of the seed, the step and the process, which is what makes resumption exact."""

    def validation(self) -> list[Batch]: ...


@dataclass(frozen=True)
class _Simulable:
    """The scanners that training can simulate."""

    planes: Annotated[int, Meta(ge=1, le=4096)]
    views: Annotated[int, Meta(ge=4, le=1024)]
    bins: Annotated[int, Meta(ge=16, le=1024)]
    plane_mm: Annotated[float, Meta(ge=0.1, le=30)]
    bin_mm: Annotated[float, Meta(ge=0.1, le=30)]
    first_view_rad: Annotated[float, Meta(ge=-7, le=7)]
    arc_radius_mm: Annotated[float, Meta(ge=10, le=10_000)] | None
    mashing: Annotated[int, Meta(ge=1, le=64)]


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    mix: Mix
    seed: Seed = 0
    geometry: SinogramGeometry | None = None  # None for random scanners
    extra_share: Share = 0.3  # of a user's own objects

    def __post_init__(self) -> None:
        for name, mix in vars(self).items():
            if isinstance(mix, dict) and (mix.keys() - GENERATORS.keys() or not any(mix.values())):
                raise ValueError(f"{name} must give positive shares to some of: {', '.join(GENERATORS)}")
        if self.geometry is not None:
            sizes = {key: value for key, value in asdict(self.geometry).items() if key in _Simulable.__annotations__}
            from_table(_Simulable, sizes, "geometry")

    def source(self, mix: Mix, own: PhantomSource | None, rng: np.random.Generator) -> PhantomSource:
        shares = np.array(list(mix.values()))
        chosen = GENERATORS[str(rng.choice(list(mix), p=shares / shares.sum()))]
        return own if own is not None and rng.random() < self.extra_share else chosen


def folder_for(identity: object) -> str:
    """A name for the examples of these settings."""
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


def cached(path: Path, simulate: Callable[[], np.ndarray]) -> np.ndarray:
    """The array in `path`, memory-mapped. It is simulated first if the file is missing, or was cut short by a crash."""
    try:
        return np.load(path, mmap_mode="r")
    except (FileNotFoundError, ValueError, EOFError):
        example = simulate()
    partial = path.with_name(f".{uuid.uuid4().hex}.npy")  # rivals write the same values, so either may win
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(partial, example)
        partial.replace(path)
    except OSError as error:
        if not path.exists():  # Windows refuses to replace a file that a rival has mapped
            raise PetganError(
                f"{path.parent}: cannot keep the simulated examples ({error.strerror or error}). "
                "Free some space, or give another folder with `cache`."
            ) from None
    finally:
        partial.unlink(missing_ok=True)
    return example

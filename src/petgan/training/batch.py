"""What a data set hands to the training loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Batch:
    inputs: Tensor  # (batch, channels, z, y, x); the discriminator of Module 1 sees the first channel
    conditions: Tensor  # (batch, conditions)
    target: Tensor  # (batch, 1, z, y, x)
    weight: Tensor  # of each voxel's error; no loss sees a voxel of weight 0

    def to(self, device: str) -> Batch:
        return Batch(*(tensor.to(device) for tensor in (self.inputs, self.conditions, self.target, self.weight)))


class Data(Protocol):
    def batch(self, step: int, rank: int = 0) -> Batch:
        """A pure function of the seed, the step and the process, which is what makes resumption exact."""

    def validation(self) -> list[Batch]: ...

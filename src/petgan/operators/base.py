"""What every projector and acquisition model offers. Images are (pixels, planes) on a `Lattice`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from petgan.operators.support import Lattice


class Operator(Protocol):
    """A linear map and its exact transpose. Callers may overwrite the results."""

    def forward(self, values: Tensor, /) -> Tensor: ...

    def adjoint(self, values: Tensor, /) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Chain:
    """One operator after another."""

    first: Operator
    second: Operator

    def forward(self, values: Tensor) -> Tensor:
        return self.second.forward(self.first.forward(values))

    def adjoint(self, values: Tensor) -> Tensor:
        return self.first.adjoint(self.second.adjoint(values))


@dataclass(frozen=True, eq=False)
class Subset:
    """Some views of the data, as a Poisson likelihood with every factor divided out.

    With `expected = operator.forward(image)`, the gradient of the log-likelihood is
    `operator.adjoint(counts / (expected + offset)) - sensitivity`. Bins without counts add nothing to the first
    term, so the operator may leave them out.
    """

    operator: Operator  # blur and projection
    counts: Tensor
    offset: Tensor  # the additive term over the factors; above zero
    sensitivity: Tensor  # the adjoint of the factors of all bins, the empty ones too

    def back_projected_ratio(self, image: Tensor) -> Tensor:
        """The gradient's first term."""
        expected = self.operator.forward(image).add_(self.offset)
        return self.operator.adjoint(torch.div(self.counts, expected, out=expected))


class AcquisitionModel(Protocol):
    """Data whose mean is `factors * project(blur(image)) + additive`: all that an iterative method may know of them."""

    @property
    def lattice(self) -> Lattice:
        """Its geometry gives the views, the bin size and the plane spacing."""

    @property
    def planes(self) -> int: ...

    @property
    def device(self) -> str: ...

    @property
    def unit(self) -> float:
        """The activity that 1 stands for in the images, which keeps their values far from float32's limits."""

    @property
    def psf_fwhm_mm(self) -> float: ...

    @property
    def timing_fwhm_mm(self) -> float:
        """Of the time of flight, along the line; infinite without it."""

    @property
    def correlation(self) -> tuple[float, float]:
        """Of the noise in neighbouring bins, and in neighbouring planes."""

    @property
    def subsets(self) -> Sequence[Subset]:
        """In the order of their use."""

    def start_image(self) -> Tensor:
        """A new, flat image of about the data's level."""

    def noise_image(self) -> Tensor:
        """In proportion to the noise that an unsmoothed linear reconstruction would have in each voxel."""

    def balanced(self, image: Tensor) -> Tensor:
        """An EM image, with any bias from few counts taken out. It may be the same tensor."""

    def misfit(self, image: Tensor) -> float:
        """RMS of the data minus their mean, over the RMS noise: near 1 when the image fits."""


def boxed(image: Tensor, lattice: Lattice) -> Tensor:
    """A (pixels, planes) image as (planes, rows, columns) on the lattice's box."""
    box = image.new_zeros(lattice.mask.size, image.shape[1])
    box.index_copy_(0, torch.from_numpy(lattice.indices).to(image.device), image)
    return box.T.contiguous().view(-1, *lattice.mask.shape)


def unboxed(box: Tensor, lattice: Lattice) -> Tensor:
    return box.flatten(1).T.contiguous().index_select(0, torch.from_numpy(lattice.indices).to(box.device))

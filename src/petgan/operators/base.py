"""What every projector and blur offers. Images are (pixels, planes) on a `Lattice`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Operator(Protocol):
    """A linear map and its exact transpose."""

    def forward(self, values: Tensor, /) -> Tensor: ...

    def adjoint(self, values: Tensor, /) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Subset:
    """Some views of the data, as a Poisson likelihood with every factor divided out.

    With `expected = operator.forward(image)`, the gradient of the log-likelihood is
    `operator.adjoint(counts / (expected + offset)) - sensitivity`. Bins without counts add nothing to the first
    term, so the operator may leave them out.
    """

    operator: Operator  # blur and projection
    counts: Tensor
    offset: Tensor  # the additive term over the factors
    sensitivity: Tensor  # the adjoint of the factors of all bins, the empty ones too

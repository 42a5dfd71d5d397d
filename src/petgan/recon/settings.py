"""Goes when its callers have moved to `recon.methods`."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from petgan.recon.methods import METHODS, Filter, Method, uses

__all__ = ["Filter", "Method", "Settings"]


@dataclass(frozen=True)
class Settings:
    method: Method = Method.GAN
    psf_fwhm_mm: float = 0.0
    iterations: int = 4
    subsets: int = 14
    filter: Filter = Filter.RAMP
    cutoff: float = 1.0
    post_filter_mm: float = 0.0
    modules: int = 2
    seed: int = 0
    device: str = "cpu"

    def reconstructor(self, model: Any = None) -> Any:
        own = {f.name: getattr(self, f.name) for f in fields(self)[1:-1] if uses(self.method, f.name)}
        made: Any = METHODS[self.method](**own)
        return replace(made, network=model) if self.method == Method.GAN else made

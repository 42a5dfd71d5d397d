"""OSEM-PSF at the iterations and filter that held-out counts choose."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from torch import Tensor

from petgan.analysis.validation.error import Candidate, HeldOutError
from petgan.operators.base import AcquisitionModel, boxed
from petgan.operators.blur import smooth
from petgan.recon.em import iterate
from petgan.recon.tuning import descend

ITERATIONS = (1, 2, 3, 4, 6, 8, 12, 16)
FILTERS_MM = (0.0, 2.0, 3.0, 3.5, 4.0, 5.0, 6.0, 7.0, 8.0, 10.0, 12.0, 16.0, 20.0)


@dataclass(frozen=True)
class Setting:
    iterations: int
    filter_mm: float

    def __str__(self) -> str:
        plural = "s" * (self.iterations > 1)
        return f"{self.iterations} iteration{plural}, " + (f"{self.filter_mm:g} mm" if self.filter_mm else "no filter")


class OsemRun:
    """OSEM of one model, which goes only as far as it is asked to, and gives the image of any setting."""

    def __init__(self, model: AcquisitionModel) -> None:
        self.model, self._image = model, model.start_image()
        self._iterates: list[Tensor] = []
        self._balanced: dict[int, Tensor] = {}

    def __call__(self, setting: Setting) -> Tensor:
        model, number = self.model, setting.iterations
        while len(self._iterates) < number:
            iterate(self._image, model.subsets)
            self._iterates.append(self._image.clone())
        if number not in self._balanced:
            self._balanced[number] = boxed(model.balanced(self._iterates[number - 1]), model.lattice) * model.unit
        return smooth(self._balanced[number], setting.filter_mm, model.lattice.voxel_mm)


def best_filter(score: Callable[[Setting], float], start: Setting) -> tuple[Setting, float]:
    """The setting of these iterations with the lowest score, and that score."""
    settings = [replace(start, filter_mm=mm) for mm in FILTERS_MM]
    step, lowest = descend(lambda n: score(settings[n]), settings.index(start), len(settings))
    return settings[step], lowest


def best_setting(score: Callable[[Setting], float], start: Setting) -> Setting:
    """Downhill from `start`. The next iterations are run only while the last ones have helped."""

    @cache
    def filtered(step: int) -> tuple[Setting, float]:
        return best_filter(score, replace(start, iterations=ITERATIONS[step]))

    step, _ = descend(lambda n: filtered(n)[1], ITERATIONS.index(start.iterations), len(ITERATIONS))
    return filtered(step)[0]


def tune(
    run: OsemRun, twin: OsemRun, error: HeldOutError, start: Setting, credit: Callable[[Setting], float] = lambda _: 0
) -> Setting:
    """The setting near `start` whose error, less its `credit`, is lowest. `twin` is of the held-out counts."""
    anchor = error.anchor(twin.model, run(start))
    return best_setting(lambda one: error.near(Candidate(run(one), twin(one)), anchor) - credit(one), start)

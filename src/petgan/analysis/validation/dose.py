"""The dose ladder: a half, a quarter and an eighth of the counts, each judged by the other half."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from torch import Tensor

from petgan.analysis.validation.baseline import OsemRun, Setting, best_filter, tune
from petgan.analysis.validation.error import Candidate, Excess, HeldOutError, block_sums, floored
from petgan.analysis.validation.findings import CLINICAL, GAN, TUNED, Dose, Match
from petgan.analysis.validation.lesions import body_of
from petgan.core.geometry import Coordinates
from petgan.recon.em import equivalent_counts
from petgan.recon.thinning import Counts, in_model

FRACTIONS = (0.125, 0.25, 0.5)
FEWEST_COUNTS = 500  # noise-equivalent, in a plane. With fewer, neither method's figures mean much
_START = Setting(4, 5.0)
_CONVERGED = Setting(8, 0.0)  # for regional means
_RESAMPLES, _INTERVAL = 1000, (5, 95)
_OCTAVES = np.arange(-4.0, 2.0)  # of the full dose: the parts, the whole, and one more at each end


@dataclass(frozen=True, eq=False)
class Ladder:
    images: Mapping[float, Mapping[str, Tensor]]  # by fraction and method
    doses: Mapping[str, list[Dose]]  # by method
    deviances: Mapping[str, float]  # of the held-out half, from each method's image of the other
    half: OsemRun
    full: Setting  # OSEM-PSF's best for all counts
    match: Match


def climb(counts: Counts, gan: Callable[[Counts], Tensor], clinical: Setting, rng: Generator) -> Ladder:
    half, held_out = counts.halves(rng)
    parts = dict(reversed(list(_thinned(half, rng))))
    run, twin = OsemRun(half.model), OsemRun(held_out.model)
    error = HeldOutError(held_out.model, run(replace(_START, filter_mm=0)), rng)
    setting, settings, images = _START, {}, {}
    for fraction, part in parts.items():
        own = run if part is half else OsemRun(part.model)
        setting = settings[fraction] = tune(own, twin, error, setting)
        images[fraction] = {GAN: gan(part), TUNED: own(setting), CLINICAL: own(clinical)}

    # OSEM is nearly linear, so its image of all counts has the bias of a half's, and half of its noise power.
    def spared(setting: Setting) -> float:
        return error.power(run(setting) - twin(setting)) / 4

    def above_full_dose(image: Candidate, own: OsemRun = run, other: OsemRun = twin) -> Excess:
        excess = error.excess(other.model, image, Candidate(own(full), other(full)))
        return replace(excess, value=excess.value + spared(full))

    full = tune(run, twin, error, setting, spared)
    curves = {
        GAN: [above_full_dose(Candidate(images[f][GAN])) for f in FRACTIONS],
        TUNED: [above_full_dose(Candidate(images[f][TUNED], twin(settings[f]))) for f in FRACTIONS],
    }
    # The halves change roles for the part that decides the dose factor, which halves its variance.
    step = int(np.argmin([abs(excess.value) for excess in curves[GAN]]))
    other = next(part for fraction, part in _thinned(held_out, rng) if fraction == FRACTIONS[step])
    first, second = curves[GAN][step], above_full_dose(Candidate(gan(other)), twin, run)
    values = np.array([[excess.value for excess in curve] for curve in curves.values()])
    noise = np.array([[excess.noise for excess in curve] for curve in curves.values()])
    signs = rng.choice([-1.0, 1.0], (2, len(first.noise), _RESAMPLES))
    samples = values[..., None] + noise @ signs[0]
    samples[0] += (second.value + second.noise @ signs[1] - samples[0, step]) / 2
    values[0] += (second.value - first.value) / 2

    typical = images[0.5][TUNED]
    regions, percent = _Regions(run(_CONVERGED), twin(_CONVERGED), error), 100 / (error.power(typical) or 1)
    excesses = dict(zip(curves, (values * percent).tolist(), strict=True))
    few = [equivalent_counts(in_model(typical, part.model), part.model) < FEWEST_COUNTS for part in parts.values()]
    doses = {
        name: [
            Dose(
                fraction,
                round(parts[fraction].prompts),
                few[n],
                {TUNED: settings[fraction], CLINICAL: clinical}.get(name),
                excesses[name][n] if name in excesses else None,
                *regions.compare(images[fraction][name]),
            )
            for n, fraction in enumerate(FRACTIONS)
        ]
        for name in images[0.5]
    }
    deviances = {name: held_out.deviance(floored(images[0.5][name])) for name in (GAN, CLINICAL)}
    best = best_filter(lambda one: held_out.deviance(floored(run(one))), setting)[1]
    deviances[TUNED] = min(best, deviances[CLINICAL])
    return Ladder(images, doses, deviances, run, full, _match(values, samples, few))


def _thinned(half: Counts, rng: Generator) -> Iterator[tuple[float, Counts]]:
    """Each part lies within the one before."""
    for fraction in reversed(FRACTIONS):
        half = half if fraction == FRACTIONS[-1] else half.halves(rng)[0]
        yield fraction, half


def matching_octave(gan: Coordinates, tuned: Coordinates) -> float:
    """Where the GAN's error meets OSEM-PSF's at full dose, as the base-2 logarithm of the dose.

    Both give their error at each part, less the one to be met. Beyond the parts, the curves are taken to be parallel.
    """
    curve = np.array([gan[0] + tuned[0] - tuned[1], *gan, gan[-1] - tuned[-1], gan[-1] - 2 * tuned[-1]])
    return float(np.interp(0, np.maximum.accumulate(curve[::-1]), _OCTAVES[::-1]))


def _match(values: Coordinates, samples: Coordinates, few: list[bool]) -> Match:
    """`values` are (GAN and OSEM-PSF, parts), and `samples` the same with a last axis of draws of their noise."""
    dose = 2 ** matching_octave(*values)
    if few[max(int(np.searchsorted(FRACTIONS, dose, "right")) - 1, 0)]:
        return Match(reason="the parts that would give it have too few counts")
    if np.percentile(samples[1, 0] - samples[1, -1], _INTERVAL[0]) <= 0 or values[1, -1] <= 0:
        return Match(reason="OSEM-PSF's error does not fall measurably as the counts rise")
    low, high = np.percentile([2 ** -matching_octave(*sample) for sample in np.moveaxis(samples, -1, 0)], _INTERVAL)
    return Match(1 / dose, (float(low), float(high)), not FRACTIONS[0] <= dose <= FRACTIONS[-1])


class _Regions:
    """Cubes within the body, with their activity in OSEM-PSF's image of the held-out half."""

    def __init__(self, own: Tensor, held_out: Tensor, error: HeldOutError) -> None:
        self._voxel_mm, both = error.voxel_mm, (own + held_out) / 2
        self._body = body_of(both, self._voxel_mm)[1] * (error.window > 0.5)
        voxels = block_sums(self._body, self._voxel_mm)
        self._chosen = voxels >= voxels.max() / 2
        self._reference, level = self._sums(held_out), self._sums(both).clip(1e-30)
        self._level, self._thirds = level, np.array_split(np.argsort(level / voxels[self._chosen].clip(1)), 3)
        self._own_variance = np.var((self._sums(own) - self._reference) / level) / 2

    def _sums(self, volume: Tensor) -> Coordinates:
        return block_sums(volume * self._body, self._voxel_mm)[self._chosen]

    def compare(self, volume: Tensor) -> tuple[float, tuple[float, ...], float]:
        """In percent: the bias of all regions and of each third by uptake, and the regions' spread about it."""
        difference = self._sums(volume) - self._reference
        thirds = (difference[at].sum() / self._level[at].sum() if len(at) else np.nan for at in self._thirds)
        variance = max(np.var(difference / self._level) - self._own_variance, 0)
        bias = difference.sum() / self._level.sum()
        return 100 * float(bias), tuple(100 * float(third) for third in thirds), 100 * float(variance) ** 0.5

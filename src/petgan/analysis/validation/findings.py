"""What a validation found, and the verdict that follows. docs/validate.md defines each figure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import median
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from petgan.analysis.validation.baseline import Setting

GAN, TUNED, CLINICAL = "gan", "osem-psf", "osem-psf-clinical"
FEWEST_LESIONS = 12
MOST_HALVED = 0.1  # of the lesions that the reader finds with OSEM-PSF
MOST_FADED, MOST_OVERSTATED = 1 / 3, 0.15  # of all lesions
HIGHEST_FACTOR, LOWEST_FACTOR = 16, 0.5  # the ends of the dose ladder
HIGHEST_PEAK = 1.25  # of the true maximum
MOST_BIAS_PERCENT = 5.0
_SIGNIFICANT = 2.326  # standard deviations: 1 %, one-sided


@dataclass(frozen=True)
class Dose:
    """One method's image of one part of the counts."""

    fraction: float
    prompts: int
    too_few_counts: bool
    setting: Setting | None
    excess_error_percent: float | None  # squared error less tuned OSEM-PSF's at full dose, over the image's power
    bias_percent: float
    bias_by_uptake_percent: tuple[float, ...]  # the lowest, middle and highest third of the regions
    noise_percent: float


@dataclass(frozen=True)
class Match:
    """How many times fewer counts the GAN needs for the error that tuned OSEM-PSF has at full dose."""

    factor: float | None = None
    interval: tuple[float, float] | None = None
    extrapolated: bool = False
    reason: str | None = None  # why there is no factor


@dataclass(frozen=True)
class Recovery:
    """One lesion in one method's image."""

    diameter_mm: float
    ratio: float
    centre_lps_mm: tuple[float, ...]
    recovery: float
    peak: float
    detected: bool


@dataclass(frozen=True)
class MethodFindings:
    setting: Setting | None  # at full dose
    held_out_deviance: float
    doses: Sequence[Dose]
    lesions: Sequence[Recovery]
    uncertainty_coverage: float | None = None


class Outcome(StrEnum):
    """From the worst to the best. The first that applies is the verdict."""

    ERASES = "erases lesions"
    OVERSTATES = "overstates lesions"
    BIASED = "biased"
    INCONCLUSIVE = "inconclusive"
    WORSE = "worse"
    NO_GAIN = "no gain"
    BETTER = "better"


_HEADLINES = {
    Outcome.ERASES: "The GAN erases lesions that OSEM-PSF shows. Use OSEM-PSF for scans like this, whatever the noise.",
    Outcome.OVERSTATES: "The GAN overstates lesions. Use OSEM-PSF for scans like this, whatever the noise.",
    Outcome.BIASED: "The GAN's regional values are biased. Use OSEM-PSF for scans like this, whatever the noise.",
    Outcome.INCONCLUSIVE: "This scan cannot settle which method is better. Try one with more counts or a larger body.",
    Outcome.WORSE: "The GAN keeps the lesions, but its error is above OSEM-PSF's.",
    Outcome.NO_GAIN: "The GAN keeps the lesions, but its error is not clearly below OSEM-PSF's.",
    Outcome.BETTER: "The GAN keeps the lesions, and has a lower error than OSEM-PSF at its best.",
}


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    headline: str
    erases_lesions: bool
    overstates_lesions: bool
    reasons: tuple[str, ...]


def judge(methods: Mapping[str, MethodFindings], match: Match) -> Verdict:
    """Lesions outrank bias, and bias outranks noise."""
    erases, overstates, about_lesions = _lesions(methods)
    half, rival = methods[GAN].doses[-1], methods[TUNED].doses[-1]
    bias, rival_bias = (float(np.nanmax(np.abs(dose.bias_by_uptake_percent))) for dose in (half, rival))
    low, high = match.interval or (1, 1)
    applies = {
        Outcome.ERASES: erases,
        Outcome.OVERSTATES: overstates,
        Outcome.BIASED: bias > rival_bias + MOST_BIAS_PERCENT and not half.too_few_counts,
        Outcome.INCONCLUSIVE: match.factor is None or len(methods[GAN].lesions) < FEWEST_LESIONS,
        Outcome.WORSE: high < 1,
        Outcome.NO_GAIN: low <= 1,
        Outcome.BETTER: True,
    }
    outcome = next(outcome for outcome, holds in applies.items() if holds)
    gain = methods[TUNED].held_out_deviance - methods[GAN].held_out_deviance
    reasons = (
        *about_lesions,
        f"At half dose, its regional bias reaches {bias:.1f} %, and OSEM-PSF's {rival_bias:.1f} %.",
        _dose(match),
        f"It predicts held-out counts {'better' if gain > 0 else 'worse'}, by {abs(gain):,.0f} in deviance.",
    )
    return Verdict(outcome, _HEADLINES[outcome], erases, overstates, reasons)


def _lesions(methods: Mapping[str, MethodFindings]) -> tuple[bool, bool, list[str]]:
    ours, tuned, clinical = (methods[name].lesions for name in (GAN, TUNED, CLINICAL))
    count = len(ours)
    if not count:
        return False, False, ["The body has no room for lesions, so they were not tested."]
    trios = list(zip(ours, tuned, clinical, strict=True))
    faded = [own.recovery < c.recovery / 2 for own, _, c in trios]
    high = sum(own.peak > max(HIGHEST_PEAK, t.peak, c.peak) for own, t, c in trios)
    rival = max(tuned, clinical, key=lambda lesions: sum(lesion.detected for lesion in lesions))
    pairs = [(own.detected, other.detected) for own, other in zip(ours, rival, strict=True)]
    lost, won = pairs.count((False, True)), pairs.count((True, False))
    shown = [fades for fades, lesion in zip(faded, rival, strict=True) if lesion.detected]
    erases = (
        lost - won > _SIGNIFICANT * (lost + won) ** 0.5
        or sum(shown) > max(MOST_HALVED * len(shown), 1)
        or sum(faded) > max(MOST_FADED * count, 1)
    )
    kept = [median(lesion.recovery for lesion in lesions) for lesions in (ours, tuned, clinical)]
    reasons = [
        f"Of {count} added lesions, a model reader finds {len(shown) + won - lost} with the GAN and {len(shown)} with "
        "OSEM-PSF.",
        f"The GAN gives {sum(faded)} of them under half of clinical OSEM-PSF's contrast, {sum(shown)} among those "
        f"found with OSEM-PSF. It overstates the maximum of {high} by more than {100 * HIGHEST_PEAK - 100:.0f} %.",
        "The median recovery is {:.2f} with the GAN, {:.2f} with tuned and {:.2f} with clinical OSEM-PSF.".format(
            *kept
        ),
    ]
    reasons += [f"So few lesions cannot clear it; that takes {FEWEST_LESIONS}."] * (count < FEWEST_LESIONS)
    return erases, high > max(MOST_OVERSTATED * count, 1), reasons


def _dose(match: Match) -> str:
    if match.factor is None or match.interval is None:
        return f"There is no dose factor: {match.reason}."
    if not LOWEST_FACTOR < match.factor < HIGHEST_FACTOR:
        return (
            f"The dose factor is beyond the ladder's end: {match.factor:g} or {'more' if match.factor > 1 else 'less'}."
        )
    return (
        f"The GAN needs {100 / match.factor:.0f} % of the counts to match the error of OSEM-PSF at full dose: a dose "
        f"factor of {match.factor:.1f} (90 % interval {match.interval[0]:.1f} to {match.interval[1]:.1f}"
        f"{', extrapolated' * match.extrapolated})."
    )

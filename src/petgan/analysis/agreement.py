"""Whether two methods give the same values. Each function takes (subjects, 2) pairs, with the reference last."""

from __future__ import annotations

import math

import numpy as np
from scipy import special

from petgan.core.geometry import Coordinates

LIMIT_DEVIATIONS = 1.96


def bias_percent(pairs: Coordinates) -> float:
    """The mean difference over the size of the reference's mean."""
    return 100 * float((pairs[:, 0] - pairs[:, 1]).mean()) / (abs(float(pairs[:, 1].mean())) or math.nan)


def limits_of_agreement(pairs: Coordinates) -> tuple[float, float]:
    """Bland and Altman's, which hold 95 % of the differences."""
    differences = pairs[:, 0] - pairs[:, 1]
    mean, reach = float(differences.mean()), LIMIT_DEVIATIONS * float(differences.std(ddof=1))
    return mean - reach, mean + reach


def icc(pairs: Coordinates) -> float:
    """Shrout and Fleiss's ICC(2,1): absolute agreement of single measurements, from a two-way analysis of variance."""
    n, differences = len(pairs), pairs[:, 0] - pairs[:, 1]
    subjects, methods = 2 * pairs.mean(axis=1).var(ddof=1), n * differences.mean() ** 2 / 2
    error = differences.var(ddof=1) / 2
    return float(subjects - error) / (float(subjects + error + 2 * (methods - error) / n) or math.nan)


def p_equivalence(pairs: Coordinates, margin_percent: float) -> float:
    """Two one-sided t-tests of whether the mean difference lies within this share of the reference's mean."""
    differences = pairs[:, 0] - pairs[:, 1]
    room = float(margin_percent / 100 * abs(pairs[:, 1].mean()) - abs(differences.mean()))
    error = float(np.std(differences, ddof=1)) / math.sqrt(len(pairs))
    return float(special.stdtr(len(pairs) - 1, -room / error)) if error else float(room <= 0)

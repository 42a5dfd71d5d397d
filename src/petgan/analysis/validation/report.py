"""The result of a validation, and its two files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from petgan import __version__
from petgan.analysis.validation import findings
from petgan.analysis.validation.findings import CLINICAL, GAN, TUNED, Match, MethodFindings, Recovery, Verdict, judge
from petgan.core.image import Image
from petgan.io.report import COLOURS, figure_uri, pixels_uri, write_json, write_report

VERSION = 1
RECORD = "validate.json"
_NAMES = {GAN: "GAN", TUNED: "OSEM-PSF, tuned", CLINICAL: "OSEM-PSF, clinical"}
_TOP_PERCENTILE, _HEADROOM = 99.5, 1.5


@dataclass(frozen=True, eq=False)
class Pictures:
    """Axial slices, by method."""

    doses: Mapping[float, Mapping[str, Image]]
    marked: Mapping[str, Image]  # with the lesions
    changes: Mapping[str, Image]  # what the lesions changed
    added: Image


@dataclass(frozen=True, eq=False, kw_only=True)
class Validation:
    subject: str
    kind: str  # the data as the methods took them
    prompts: int
    units: str
    psf_fwhm_mm: float
    weights: Mapping[str, str]
    split_seed: int
    methods: Mapping[str, MethodFindings]
    match: Match
    notes: tuple[str, ...]
    pictures: Pictures = field(repr=False)

    @property
    def dose_factor(self) -> float | None:
        """How many times fewer counts the GAN needs than tuned OSEM-PSF. None if the counts cannot tell."""
        return self.match.factor

    @cached_property
    def verdict(self) -> Verdict:
        return judge(self.methods, self.match)


def share(fraction: float) -> str:
    return "full" if fraction == 1 else f"1/{1 / fraction:.0f}"


def write_validation(folder: Path, result: Validation) -> None:
    match = result.match
    document = {
        "version": VERSION,
        "petgan": __version__,
        "verdict": result.verdict,
        "dose_factor": match.factor,
        "dose_factor_interval": match.interval,
        "dose_factor_extrapolated": match.extrapolated,
        "matching_dose": 1 / match.factor if match.factor else None,
        **{name: value for name, value in vars(result).items() if name not in ("match", "pictures", "verdict")},
    }
    write_json(folder / RECORD, document)
    pictures = result.pictures
    top = _HEADROOM * float(np.percentile(pictures.doses[1.0][TUNED].values, _TOP_PERCENTILE)) or 1.0
    write_report(
        folder / "report.html",
        "validate.html",
        result=result,
        names=_NAMES,
        rules=findings,
        share=share,
        top=top,
        picture=lambda image, top: pixels_uri(np.rint(255 * (1 - image.values[0] / top).clip(0, 1)).astype(np.uint8)),
        kinds=_by_kind(result.methods),
        ladder=figure_uri(_plot_ladder(result)),
    )


def _by_kind(methods: Mapping[str, MethodFindings]) -> dict[tuple[float, float], dict[str, Any]]:
    def summary(lesions: Sequence[Recovery]) -> dict[str, float]:
        return {
            "count": len(lesions),
            "recovery": fmean(lesion.recovery for lesion in lesions),
            "least": min(lesion.recovery for lesion in lesions),
            "peak": max(lesion.peak for lesion in lesions),
            "found": sum(lesion.detected for lesion in lesions),
        }

    return {
        kind: {
            name: summary([lesion for lesion in method.lesions if (lesion.diameter_mm, lesion.ratio) == kind])
            for name, method in methods.items()
        }
        for kind in sorted({(lesion.diameter_mm, lesion.ratio) for lesion in methods[GAN].lesions})
    }


def _plot_ladder(result: Validation) -> Figure:
    figure = Figure(figsize=(6.5, 2.6))
    axes = figure.add_axes((0.1, 0.18, 0.88, 0.79))
    fractions = [dose.fraction for dose in result.methods[GAN].doses]
    for colour, name in zip(COLOURS, (GAN, TUNED), strict=False):
        points = [(dose.fraction, dose.excess_error_percent) for dose in result.methods[name].doses]
        x, y = np.array(points + [(1, 0)] * (name == TUNED)).T
        axes.plot(np.log2(x), y, "o-", color=colour, label=_NAMES[name])
    axes.axhline(0, color="#777", linewidth=0.8)
    if result.dose_factor:
        axes.plot(-np.log2(result.dose_factor), 0, "kx", markersize=9, label="Equal error")
    axes.set_xticks(np.log2([*fractions, 1]), [share(fraction) for fraction in (*fractions, 1)])
    axes.set(xlabel="Dose", ylabel="Excess error, %")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)
    return figure

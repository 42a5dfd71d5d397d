"""The options of `petgan train` and `petgan dataset`. Importing this does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from petgan.core.options import Options, option

MOST_STEPS, MOST_IMAGES = 10**8, 100_000
_GENERATORS = (
    "fractal, sheets, shapes, inserts (the default four), brain, diffuse, amyloid, tau, striatal, vessels, torso, "
    "lesions, sources, points, edges or imaged."
)


@dataclass(frozen=True, kw_only=True)
class _OwnImages(Options):
    images: Path | None = option(None, "--images", "Your own pictures or volumes, as a source.", "FOLDER")


@dataclass(frozen=True, kw_only=True)
class RecipeChanges(_OwnImages):
    scanner: str | None = option(None, "--scanner", "Simulate only the scanner that made this scan.", "FILE|NAME")
    psf_fwhm_mm: float | None = option(None, "--psf-fwhm", "That scanner's resolution.", "MM", low=0, high=30)
    start_from: str | None = option(None, "--start-from", "Weights to begin with.", "WEIGHTS")
    steps: int | None = option(None, "--steps", "Scale the stages to N steps in all.", "N", low=1, high=MOST_STEPS)
    settings: tuple[str, ...] = option((), "--set", "Change a setting, as in network.width=16.", "KEY=VALUE")


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(_OwnImages):
    count: int = option(200, "--count", "How many images.", "N", low=1, high=MOST_IMAGES)
    generators: tuple[str, ...] = option((), "--generator", _GENERATORS, "NAME")
    seed: int = option(0, "--seed", "The same seed gives the same set.", "N", low=0)

"""The regions that `stats roi` measures: the bundled atlas's or the user's, and the roles that they play."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from petgan.analysis.options import RegionOptions, Space
from petgan.analysis.regions.measure import BACKGROUND, OWN_METRICS, Labels
from petgan.core.errors import PetganError
from petgan.io.images.registry import read_labelled
from petgan.io.tables import read_label_names

MAX_LABELS = 5000
_MAX_LABEL = 2**24 - 1  # images are read as float32, which merges larger whole numbers


@dataclass(frozen=True)
class Plan:
    labels: Labels
    atlas: bool
    registered: bool
    reference: str | None  # the ratio's denominator
    background: str | None  # of CNR
    files: tuple[Path, ...] = ()

    @property
    def metrics(self) -> list[str]:
        return [*OWN_METRICS, *["ratio"] * bool(self.reference), *["cnr"] * bool(self.background)]


def plan_regions(options: RegionOptions) -> Plan:
    if options.labels and options.sides:
        raise PetganError("`sides`: applies to the bundled atlas only. With `labels`, give each side its own number.")
    if options.label_names and not options.labels:
        raise PetganError("`label_names`: names the regions of `labels`, which was not given. Give both, or neither.")
    if options.labels:
        plan = _own_plan(options.labels, options.label_names, options.label_space)
    else:
        from petgan.analysis.regions.atlas import atlas_labels

        plan = Plan(atlas_labels(options.sides), True, True, "cerebellum", BACKGROUND)
    reference, background = options.reference_region, options.background_region
    return replace(
        plan,
        reference=_region(plan.labels, "`reference_region`", reference) if reference else plan.reference,
        background=_region(plan.labels, "`background_region`", background) if background else plan.background,
    )


def _own_plan(path: Path, names_file: Path | None, space: Space) -> Plan:
    stored = read_labelled(path)
    values = np.rint(stored.image.values)
    if values.min() < 0 or values.max() > _MAX_LABEL or np.abs(values - stored.image.values).max() > 0.01:
        raise PetganError(
            f"{path}: labels must be whole numbers from 0 to {_MAX_LABEL:,}. "
            "Resample label images by nearest neighbour, and renumber larger labels."
        )
    present = np.unique(values[values > 0])
    if not 0 < len(present) <= MAX_LABELS:
        raise PetganError(f"{path}: holds {len(present)} labels besides 0. Give an image of 1 to {MAX_LABELS} labels.")
    names = {int(number): str(int(number)) for number in present}
    names |= read_label_names(names_file) if names_file else {}
    names.pop(0, None)
    background = next((name for name in names.values() if name.casefold() == BACKGROUND), None)
    labels, files = Labels(replace(stored.image, values=values), names), (*stored.files, names_file or path)
    return Plan(labels, False, space == Space.MNI, None, background, files)


def _region(labels: Labels, option: str, wanted: str) -> str:
    known = {str(number): name for number, name in labels.names.items()}
    known |= {side.casefold(): side for name in labels.names.values() for side in (name.removesuffix("_left"), name)}
    if wanted.casefold() not in known:
        choices = ", ".join(list(dict.fromkeys(labels.names.values()))[:30])
        raise PetganError(f"{option}: there is no region '{wanted}'. Choose from {choices}.")
    return known[wanted.casefold()]

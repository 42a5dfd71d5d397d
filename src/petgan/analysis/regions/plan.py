"""The regions that `stats roi` measures: the bundled atlas's or the user's, and the roles that they play."""

from __future__ import annotations

from dataclasses import dataclass, replace

from petgan.analysis.options import RegionOptions, Space
from petgan.analysis.regions.measure import BACKGROUND, LESION_METRICS, OWN_METRICS
from petgan.core.errors import PetganError
from petgan.io.images.labels import Labels, read_labels


@dataclass(frozen=True)
class Plan:
    labels: Labels
    atlas: bool
    registered: bool
    reference: str | None  # the ratio's denominator
    background: str | None  # of CNR

    @property
    def metrics(self) -> list[str]:
        return [*OWN_METRICS, *["ratio"] * bool(self.reference), *["cnr"] * bool(self.background), *LESION_METRICS]


def plan_regions(options: RegionOptions) -> Plan:
    if options.labels and options.sides:
        raise PetganError("`sides`: applies to the bundled atlas only. With `labels`, give each side its own number.")
    if options.label_names and not options.labels:
        raise PetganError("`label_names`: names the regions of `labels`, which was not given. Give both, or neither.")
    if options.labels and options.label_space == Space.IMAGE and (options.mri or options.template):
        raise PetganError("`mri` and `template` serve a registration. Leave them out, or set `label_space` to mni.")
    if options.labels:
        labels = read_labels(options.labels, options.label_names)
        named = next((name for name in labels.names.values() if name.casefold() == BACKGROUND), None)
        plan = Plan(labels, False, options.label_space == Space.MNI, None, named)
    else:
        from petgan.analysis.regions.atlas import atlas_labels

        plan = Plan(atlas_labels(options.sides), True, True, "cerebellum", BACKGROUND)
    reference, background = options.reference_region, options.background_region
    return replace(
        plan,
        reference=_region(plan.labels, "`reference_region`", reference) if reference else plan.reference,
        background=_region(plan.labels, "`background_region`", background) if background else plan.background,
    )


def _region(labels: Labels, option: str, wanted: str) -> str:
    known = {str(number): name for number, name in labels.names.items()}
    known |= {side.casefold(): side for name in labels.names.values() for side in (name.removesuffix("_left"), name)}
    if wanted.casefold() not in known:
        choices = ", ".join(list(dict.fromkeys(labels.names.values()))[:30])
        raise PetganError(f"{option}: there is no region '{wanted}'. Choose from {choices}.")
    return known[wanted.casefold()]

"""The reconstructions of a validation: three parts of the counts, all of them, and all of them with lesions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from numpy.random import Generator
from torch import Tensor

from petgan.analysis.validation.baseline import ITERATIONS, OsemRun, Setting
from petgan.analysis.validation.dose import FEWEST_COUNTS, Ladder, climb
from petgan.analysis.validation.findings import CLINICAL, GAN, TUNED, Match, MethodFindings, Recovery
from petgan.analysis.validation.lesions import Lesions, View
from petgan.analysis.validation.report import Pictures, share
from petgan.core.geometry import Coordinates
from petgan.core.image import Image, ascending
from petgan.core.progress import Progress, part
from petgan.operators.base import boxed
from petgan.operators.blur import smooth
from petgan.recon.methods import UNCERTAINTY, Gan
from petgan.recon.thinning import Counts

CLINICAL_FILTER_MM = 4.0
_GAN_RUNS = 6
_EARLY = Setting(2, 0.0)  # a reader finds faint lesions best before EM has converged


@dataclass(frozen=True, eq=False)
class Examination:
    methods: Mapping[str, MethodFindings]
    match: Match
    notes: tuple[str, ...]
    pictures: Pictures


class _GanRuns:
    def __init__(self, method: Gan, progress: Progress | None) -> None:
        self._method, self._progress = method, progress
        self.notes: list[tuple[str, ...]] = []  # of each run
        self.deviation: Tensor | None = None  # of the last run

    def __call__(self, counts: Counts, uncertainty: bool = False) -> Tensor:
        model, method = counts.model, self._method
        told = part(self._progress, *((len(self.notes) + n) / _GAN_RUNS for n in (0, 1)))
        solution = method.updated({"uncertainty": uncertainty}).run(model, lambda iterate: told(iterate.done))
        self.notes.append(solution.notes)
        self.deviation = boxed(solution.maps[UNCERTAINTY], model.lattice) * model.unit if uncertainty else None
        return smooth(boxed(solution.image, model.lattice) * model.unit, method.post_filter_mm, model.lattice.voxel_mm)


def examine(
    counts: Counts, method: Gan, iterations: int, affine_lps: Coordinates, rng: Generator, progress: Progress | None
) -> Examination:
    """`iterations` are clinical OSEM-PSF's, and `affine_lps` places the lattice's box."""
    lattice, gan, clinical = counts.model.lattice, _GanRuns(method, progress), Setting(iterations, CLINICAL_FILTER_MM)
    ladder = climb(counts, gan, clinical, rng)
    settings, run = {TUNED: ladder.full, CLINICAL: clinical}, OsemRun(counts.model)
    plain = {GAN: gan(counts)} | {name: run(setting) for name, setting in settings.items()}

    allowed = torch.from_numpy(lattice.mask & lattice.in_field).to(plain[TUNED])
    lesions = Lesions(plain[TUNED], allowed, lattice.voxel_mm, rng)
    more = counts.with_activity(lesions.activity, rng)
    has_map = getattr(method.loaded().generator, UNCERTAINTY, None) is not None
    again = OsemRun(more.model)
    marked = {GAN: gan(more, has_map)} | {name: again(setting) for name, setting in settings.items()}

    def view(setting: Setting) -> View:
        return View(ladder.half(setting), run(setting), again(setting))

    methods, views = {}, {GAN: [View(ladder.images[0.5][GAN], plain[GAN], marked[GAN])]}
    views |= {TUNED: [view(ladder.full), view(_EARLY)], CLINICAL: [view(clinical)]}
    for name, image in marked.items():
        change = image - plain[name]
        recoveries = [
            Recovery(
                lesion.diameter_mm,
                lesion.ratio,
                tuple((affine_lps @ (*lesion.centre[::-1], 1))[:3].round(1).tolist()),
                lesion.recovery(change),
                lesion.peak(change),
                detected,
            )
            for lesion, detected in zip(lesions.all, lesions.found(views[name]), strict=True)
        ]
        methods[name] = MethodFindings(settings.get(name), ladder.deviances[name], ladder.doses[name], recoveries)
    if gan.deviation is not None and lesions.all:
        coverage = lesions.coverage(marked[GAN] - plain[GAN], gan.deviation)
        methods[GAN] = replace(methods[GAN], uncertainty_coverage=coverage)

    def axial(volumes: Mapping[str, Tensor], plane: int) -> dict[str, Image]:
        slices = {name: volume[plane : plane + 1].cpu().numpy() for name, volume in volumes.items()}
        return {name: ascending(Image(values, affine_lps)) for name, values in slices.items()}

    planes = [lesion.centre[0] for lesion in lesions.all]
    middle = sum(planes) // len(planes) if planes else counts.model.planes // 2
    marked_plane = max(planes, key=planes.count, default=middle)
    pictures = Pictures(
        {fraction: axial(volumes, middle) for fraction, volumes in {**ladder.images, 1.0: plain}.items()},
        axial(marked, marked_plane),
        axial({name: marked[name] - plain[name] for name in marked}, marked_plane),
        axial({"": lesions.activity}, marked_plane)[""],
    )
    notes = (*_shortfalls(ladder, has_map), *gan.notes[-2])
    return Examination(methods, ladder.match, notes, pictures)


def _shortfalls(ladder: Ladder, has_map: bool) -> Iterator[str]:
    if few := [share(dose.fraction) for dose in ladder.doses[GAN] if dose.too_few_counts]:
        yield (
            f"Too few counts at {', '.join(few)} dose: under {FEWEST_COUNTS} noise-equivalent counts in a plane. "
            "Those figures are given, but mean little."
        )
    if ladder.full.iterations == ITERATIONS[-1]:
        yield f"The search for OSEM-PSF's best setting ended at its limit of {ITERATIONS[-1]} iterations."
    if not has_map:
        yield "These weights give no uncertainty map, so its coverage was not tested."

"""`stats roi`: regional values of brain images, on the bundled atlas or the user's labels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from petgan.analysis.choices import Space
from petgan.analysis.overlay import ATLAS_CUTS, Cut, draw_overlay, region_colours
from petgan.analysis.regions import BACKGROUND, MIN_IN_VIEW, Labels, Region, measure, place, without_padding
from petgan.errors import PetganError
from petgan.io.atomic import output_file
from petgan.io.images import LabelledImage, read_labelled
from petgan.io.report import pixels_uri, write_report
from petgan.io.tables import Row, read_label_names, write_table
from petgan.recon.settings import Progress
from petgan.workflows.stats_inputs import Reading, image_paths, read_study

if TYPE_CHECKING:
    from petgan.analysis.registration import Head, Registration

MAX_LABELS = 5000


@dataclass(frozen=True)
class RoiResult:
    rows: list[Row]
    warnings: list[str]
    failures: list[str]  # of registrations; their rows are kept, with no values
    report: Path


@dataclass(frozen=True)
class _Plan:
    labels: Labels
    registered: bool
    reference: str | None
    background: str | None
    cuts: Sequence[Cut] | None = None


@dataclass
class _Group:
    """Images of one subject in one position, which share their regions. Also one section of the report."""

    subject: str
    paths: dict[str, Path]  # by method
    heads: list[Head] = field(default_factory=list)
    failure: str = ""
    match: float | None = None
    overlay: str = ""
    units: dict[str, str] = field(default_factory=dict)
    results: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)  # by method, region and metric
    warnings: list[str] = field(default_factory=list)


def measure_regions(
    images: Sequence[Path | str],
    output: Path | str,
    *,
    labels: Path | str | None = None,
    label_names: Path | str | None = None,
    label_space: Space = Space.IMAGE,
    sides: bool = False,
    reference_region: str | None = None,
    background_region: str | None = None,
    reading: Reading | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> RoiResult:
    """Write each region's mean, SD, volume, ratio and CNR to the table `output`, and overlays to a report beside it.

    Without `labels`, the bundled atlas is registered to each subject. If that fails for all, nothing is written.
    """
    paths, output, reading = image_paths(images), Path(output), reading or Reading()
    report, inputs = output.with_name(f"{output.stem}_report.html"), [Path(label_names)] if label_names else []
    with output_file(output, overwrite, inputs=inputs) as table:
        plan = _own_plan(Path(labels), label_names, Space(label_space), sides, inputs) if labels else None
        plan = _with_roles(plan or _atlas_plan(label_names, sides), reference_region, background_region)
        groups, last = _gather(paths, reading, plan, inputs)
        for done, group in enumerate(groups, start=1):
            scans = (last if path is paths[-1] else reading.read(path, math.nan) for path in group.paths.values())
            _measure_group(group, scans, plan)
            if progress:
                progress(done / len(groups))
        failures = [group.failure for group in groups if group.failure]
        if len(failures) == len(groups):
            raise PetganError(failures[0])
        rows = [row for group in groups for row in _rows(group)]
        write_table(table, rows)
        write_report(
            table.with_name(report.name), "roi.html", groups=groups, plan=plan, key=region_colours(plan.labels)
        )
    return RoiResult(rows, [f"{g.subject}: {text}" for g in groups for text in g.warnings], failures, report)


def _atlas_plan(label_names: Path | str | None, sides: bool) -> _Plan:
    from petgan.analysis.atlas import atlas_labels

    if label_names:
        raise PetganError("--names: names the regions of --labels, which was not given. Give both, or neither.")
    return _Plan(atlas_labels(sides), True, "cerebellum", BACKGROUND, ATLAS_CUTS)


def _own_plan(path: Path, label_names: Path | str | None, space: Space, sides: bool, inputs: list[Path]) -> _Plan:
    if sides:
        raise PetganError("--sides: applies to the bundled atlas only. With --labels, give each side its own number.")
    stored = read_labelled(path)
    inputs += stored.files
    values = np.rint(stored.image.values)
    if values.min() < 0 or np.abs(values - stored.image.values).max() > 0.01:
        raise PetganError(f"{path}: labels must be whole numbers from 0. Resample label images by nearest neighbour.")
    present = np.unique(values[values > 0])
    if not 0 < len(present) <= MAX_LABELS:
        raise PetganError(f"{path}: holds {len(present)} labels besides 0. Give an image of 1 to {MAX_LABELS} labels.")
    names = {int(number): str(int(number)) for number in present}
    names |= read_label_names(Path(label_names)) if label_names else {}
    names.pop(0, None)
    background = next((name for name in names.values() if name.casefold() == BACKGROUND), None)
    return _Plan(Labels(replace(stored.image, values=values), names), space == Space.MNI, None, background)


def _with_roles(plan: _Plan, reference: str | None, background: str | None) -> _Plan:
    """Find the regions that the user means, by name or by label."""
    known = {str(number): name for number, name in plan.labels.names.items()}
    known |= {side: side for name in plan.labels.names.values() for side in (name, name.removesuffix("_left"))}
    known = {key.casefold(): name for key, name in known.items()}
    for option, wanted in (("--reference-region", reference), ("--background-region", background)):
        if wanted and wanted.casefold() not in known:
            choices = ", ".join(list(dict.fromkeys(plan.labels.names.values()))[:30])
            raise PetganError(f"{option}: there is no region '{wanted}'. Choose from {choices}.")
    return replace(
        plan,
        reference=known[reference.casefold()] if reference else plan.reference,
        background=known[background.casefold()] if background else plan.background,
    )


def _gather(paths: list[Path], reading: Reading, plan: _Plan, inputs: list[Path]) -> tuple[list[_Group], LabelledImage]:
    """Group the images, keeping only a small copy of each, so that memory does not grow with the study."""
    groups: list[_Group] = []
    for path, scan in zip(paths, read_study(paths, reading, math.nan), strict=True):
        inputs += scan.files
        group, same = _Group(scan.subject, {}), [g for g in groups if g.subject.casefold() == scan.subject.casefold()]
        if plan.registered:
            group = _group_by_position(group, [g for g in same if g.heads], scan, path)
        elif same:
            group = same[0]
        if not group.paths:
            groups.append(group)
        group.paths[scan.method], group.units[scan.method] = path, scan.image.units
        group.warnings += [f"{scan.method}: {note}" for note in scan.facts.notes]
    return groups, scan


def _group_by_position(new: _Group, others: list[_Group], scan: LabelledImage, path: Path) -> _Group:
    from petgan.analysis.registration import RegistrationError, find_head, in_same_place

    try:
        head = find_head(without_padding(scan.image))
    except RegistrationError as error:
        return replace(new, failure=_failure(path, error))
    group = next((other for other in others if in_same_place(other.heads[0], head)), new)
    group.heads.append(head)
    if others and group is new:
        new.warnings.append(
            f"{scan.method} lies elsewhere than this subject's other images, so it is registered apart."
        )
    return group


def _failure(path: Path, error: Exception) -> str:
    return (
        f"{path}: registration to the brain atlas failed: {error}. "
        "Check that it is a brain with FDG-like uptake, or give your own regions with --labels."
    )


def _register(group: _Group) -> Registration | None:
    from petgan.analysis.atlas import atlas_template
    from petgan.analysis.registration import RegistrationError, mean_head, register

    try:
        registration = register(mean_head(group.heads), atlas_template())
    except RegistrationError as error:
        group.failure = _failure(next(iter(group.paths.values())), error)
        return None
    group.match, group.heads = registration.match, []
    return registration


def _measure_group(group: _Group, scans: Iterator[LabelledImage], plan: _Plan) -> None:
    registration = _register(group) if group.heads else None
    regions: dict[str, Region] = {}
    for (method, path), scan in zip(group.paths.items(), scans, strict=True):
        image = without_padding(scan.image) if plan.registered else scan.image
        if group.failure:
            regions = dict.fromkeys(plan.labels.names.values(), Region(np.empty((3, 0)), np.empty(0)))
        elif not (regions and registration):
            regions = place(plan.labels, image, registration)
        results = group.results[method] = measure(image, regions, plan.reference, plan.background)
        if group.failure:
            group.results[method] = {name: dict.fromkeys(metrics, math.nan) for name, metrics in results.items()}
            continue
        if not any(metrics["in_view"] for metrics in results.values()):
            raise PetganError(
                f"{path}: none of the labels lies in this image. Labels are matched in patient coordinates; "
                "if they are in MNI space, add --label-space mni."
            )
        group.overlay = group.overlay or pixels_uri(draw_overlay(image, plan.labels, registration, plan.cuts))
        group.warnings += [text for text in _doubts(results, plan) if text not in group.warnings]


def _doubts(results: dict[str, dict[str, float]], plan: _Plan) -> Iterator[str]:
    if absent := [name for name, metrics in results.items() if metrics["in_view"] < MIN_IN_VIEW]:
        yield f"Empty or out of view, so left blank: {', '.join(absent)}."
    if partial := [f"{name} ({m['in_view']:.0%})" for name, m in results.items() if MIN_IN_VIEW <= m["in_view"] < 0.95]:
        yield f"Only partly in view: {', '.join(partial)}."
    if plan.background and all(math.isnan(metrics["cnr"]) for metrics in results.values()):
        yield f"CNR is left blank: '{plan.background}' is out of view or has no noise."


def _rows(group: _Group) -> Iterator[Row]:
    for method, regions in group.results.items():
        for region, metrics in regions.items():
            yield from (Row(group.subject, method, region, metric, value) for metric, value in metrics.items())

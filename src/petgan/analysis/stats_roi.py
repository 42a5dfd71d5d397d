"""`stats roi`: regional values of brain images, on the bundled atlas or the user's labels."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from petgan.analysis.choices import Space
from petgan.analysis.inputs import Entry, Paths, Reading, for_subject, name_study
from petgan.analysis.labels import Plan, plan_regions
from petgan.analysis.overlay import ATLAS_CUTS, draw_overlay, region_colours
from petgan.analysis.points import smooth
from petgan.analysis.regions import MIN_IN_VIEW, Results, graininess, measure, place, without_padding
from petgan.core.errors import PetganError
from petgan.core.image import Image
from petgan.core.progress import Progress
from petgan.io.atomic import output_file
from petgan.io.images.registry import LabelledImage
from petgan.io.report import pixels_uri, write_report
from petgan.io.tables import Row, write_table

if TYPE_CHECKING:
    from petgan.analysis.registration import Head, Registration

_TOO_GRAINY = 0.42  # SD over mean in grey matter: past it, noise hides the anatomy
_DISPLAY_FWHM_MM = 6.0


@dataclass(frozen=True)
class RoiResult:
    rows: list[Row]
    warnings: list[str]
    failures: list[str]  # of registrations; their rows are kept, with no values
    report: Path


@dataclass
class _Section:
    """One part of the report: images of one subject in one position, which share their regions."""

    subject: str
    paths: dict[str, Path] = field(default_factory=dict)  # by method, like the next two
    units: dict[str, str] = field(default_factory=dict)
    results: dict[str, Results] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    failure: str = ""
    match: float | None = None
    overlay: str = ""
    shown: str = ""  # what lies under the overlay
    key: dict[str, str] = field(default_factory=dict)


_Scan = tuple[Entry, LabelledImage]


def measure_regions(
    images: Paths,
    output: Path | str,
    *,
    labels: Path | str | None = None,
    label_names: Path | str | None = None,
    label_space: Space | str = Space.IMAGE,
    sides: bool = False,
    reference_region: str | None = None,
    background_region: str | None = None,
    reading: Reading | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> RoiResult:
    """Write each region's mean, SD, volume, ratio and CNR to the table `output`, and overlays to a report beside it.

    Without `labels`, the bundled atlas is registered to each subject. If that fails for all, nothing is written.
    In `labels`, `{subject}` stands for each subject's name.
    """
    output, chosen = Path(output), reading or Reading()
    report = output.with_name(f"{output.stem}_report.html")
    inputs: list[Path] = []
    sections: list[_Section] = []

    @lru_cache(1)
    def plan_for(path: Path | None) -> Plan:
        return plan_regions(path, label_names, Space(label_space), sides, reference_region, background_region)

    def read(entry: Entry) -> _Scan:
        scan = chosen.read(entry.path, math.nan)
        inputs.extend(scan.files)
        return entry, scan

    with output_file(output, overwrite, inputs=inputs) as table:
        entries, warnings = name_study(images, chosen)
        subjects = defaultdict(list)
        for entry in entries:
            subjects[entry.subject.casefold()].append(entry)
        for done, own in enumerate(subjects.values(), start=1):
            plan, scans = plan_for(for_subject(labels, own[0].subject) if labels else None), map(read, own)
            inputs += plan.files
            sections += _register(scans, plan) if plan.registered else [_measure(scans, plan, None)]
            if progress:
                progress(done / len(subjects))
        failures = [section.failure for section in sections if section.failure]
        if len(failures) == len(sections):
            raise PetganError(failures[0])
        rows = [row for section in sections for row in _rows(section)]
        write_table(table, rows)
        write_report(table.with_name(report.name), "roi.html", sections=sections, plan=plan, warnings=warnings)
    warnings += [f"{section.subject}: {text}" for section in sections for text in section.warnings]
    return RoiResult(rows, warnings, failures, report)


def _register(scans: Iterable[_Scan], plan: Plan) -> Iterator[_Section]:
    """One registration for all of a subject's images, unless the head lies elsewhere in some."""
    from petgan.analysis import registration
    from petgan.analysis.atlas import atlas_template

    places: list[tuple[list[Head], list[_Scan]]] = []
    for entry, scan in scans:
        image = without_padding(scan.image)
        try:
            head = registration.find_head(image)
        except registration.RegistrationError as error:
            yield _failed([(entry, scan)], plan, error)
            continue
        same = next((p for p in places if registration.in_same_place(p[0][0], head)), None)
        if same is None:
            places.append(same := ([], []))
        same[0].append(head)
        same[1].append((entry, replace(scan, image=head.cut_from(image))))
    for number, (heads, members) in enumerate(places):
        try:
            fit = registration.register(registration.mean_head(heads), atlas_template())
        except registration.RegistrationError as error:
            yield _failed(members, plan, error)
            continue
        section = _measure(members, plan, fit)
        if number:
            section.warnings.append(
                f"The head lies elsewhere in {', '.join(section.paths)} than in this subject's other images, "
                "so it is registered apart."
            )
        yield section


def _failed(scans: Sequence[_Scan], plan: Plan, error: Exception) -> _Section:
    first = scans[0][0]
    blank = {name: dict.fromkeys(plan.metrics, math.nan) for name in plan.labels.names.values()}
    failure = (
        f"{first.path}: registration to the brain atlas failed: {error}. "
        "Check that it is a brain with FDG-like uptake, or give your own regions with --labels."
    )
    return _Section(first.subject, results={entry.method: blank for entry, _ in scans}, failure=failure)


def _measure(scans: Iterable[_Scan], plan: Plan, registration: Registration | None) -> _Section:
    section = _Section("", match=registration.match if registration else None, key=region_colours(plan.labels))
    regions, clearest = None, None
    for entry, scan in scans:
        image, method = scan.image, entry.method
        if regions is None or registration is None:
            regions = place(plan.labels, image, registration)
        results = section.results[method] = measure(image, regions, plan.reference, plan.background)
        if not any(metrics["in_view"] for metrics in results.values()):
            raise PetganError(
                f"{entry.path}: none of the labels lies in this image. Labels are matched in patient coordinates; "
                "if they are in MNI space, add --label-space mni."
            )
        section.subject = section.subject or entry.subject
        section.paths[method], section.units[method] = entry.path, image.units
        section.warnings += [f"{method}: {note}" for note in scan.facts.notes]
        section.warnings += [text for text in _doubts(results, plan) if text not in section.warnings]
        if clearest is None or graininess(results) < clearest[0]:
            clearest = graininess(results), method, image
    if len(set(section.units.values())) > 1:
        units = ", ".join(f"{method}: {unit}" for method, unit in section.units.items())
        section.warnings.append(f"The units differ ({units}). Compare ratio and CNR, not mean and SD.")
    assert clearest is not None
    _illustrate(section, *clearest, plan, registration)
    return section


def _illustrate(
    section: _Section, grain: float, method: str, image: Image, plan: Plan, registration: Registration | None
) -> None:
    section.shown = method
    if plan.atlas and grain > _TOO_GRAINY:
        image = smooth(replace(image, values=np.nan_to_num(image.values)), _DISPLAY_FWHM_MM)
        section.shown += f", smoothed by {_DISPLAY_FWHM_MM:g} mm for this picture"
    section.overlay = pixels_uri(draw_overlay(image, plan.labels, registration, ATLAS_CUTS if plan.atlas else None))


def _doubts(results: Results, plan: Plan) -> Iterator[str]:
    if absent := [name for name, metrics in results.items() if metrics["in_view"] < MIN_IN_VIEW]:
        yield f"Empty or out of view, so left blank: {', '.join(absent)}."
    if partial := [f"{name} ({m['in_view']:.0%})" for name, m in results.items() if MIN_IN_VIEW <= m["in_view"] < 0.95]:
        yield f"Only partly in view: {', '.join(partial)}."
    if plan.reference and all(math.isnan(metrics["ratio"]) for metrics in results.values()):
        yield f"The ratio is left blank: '{plan.reference}' is out of view or cold. Choose a --reference-region."
    if plan.background and all(math.isnan(metrics["cnr"]) for metrics in results.values()):
        yield f"CNR is left blank: '{plan.background}' is out of view or has no noise."


def _rows(section: _Section) -> Iterator[Row]:
    for method, regions in section.results.items():
        for region, metrics in regions.items():
            yield from (Row(section.subject, method, region, metric, value) for metric, value in metrics.items())

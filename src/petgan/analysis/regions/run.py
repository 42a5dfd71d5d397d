"""`stats roi`: regional values of brain images, on the bundled atlas or the user's labels."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from petgan.analysis.options import EVERY_FRAME, Reading, RegionOptions
from petgan.analysis.points import smooth
from petgan.analysis.regions.curves import Curves, measure_curves, write_curves
from petgan.analysis.regions.measure import MIN_IN_VIEW, Results, graininess, measure, place, without_padding
from petgan.analysis.regions.overlay import ATLAS_CUTS, draw_overlay, region_colours
from petgan.analysis.regions.plan import Plan, plan_regions
from petgan.analysis.study import Entry, Paths, Study, blaming, cnr_caveat, open_study
from petgan.core.errors import PetganError
from petgan.core.naming import folder_name
from petgan.core.progress import Progress
from petgan.io.atomic import output_file
from petgan.io.images.labels import Labels
from petgan.io.images.registry import ALL_FRAMES, LabelledImage, read_series
from petgan.io.report import figure_uri, pixels_uri, write_report
from petgan.io.tables import Row, write_table

if TYPE_CHECKING:
    from petgan.analysis.regions.registration import Head, Registration, Template

REMEDY = "Check that each shows a brain. For an unusual tracer give `mri` or `template`, or your own `labels`."
_TOO_GRAINY = 0.42  # SD over mean in grey matter: past it, noise hides the anatomy
_DISPLAY_FWHM_MM = 6.0


@dataclass(frozen=True)
class RoiResult:
    rows: list[Row]
    warnings: list[str]
    failures: list[str]  # of registrations; their rows are kept, with no values
    report: Path
    curves: list[Path]  # the `*_tacs.tsv` files


@dataclass
class _Section:
    """One part of the report: images of one subject in one position, which share their regions."""

    subject: str
    results: dict[Entry, Results] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)  # by method
    warnings: list[str] = field(default_factory=list)
    failure: str = ""
    registration: tuple[float, str] | None = None  # its match and contrast
    curves: dict[Entry, Curves] = field(default_factory=dict)
    overlay: str = ""
    shown: str = ""  # what lies under the overlay
    key: dict[str, str] = field(default_factory=dict)


_Scan = tuple[Entry, LabelledImage]


@dataclass(frozen=True)
class _Job:
    """What one subject's images are measured with."""

    study: Study
    plan: Plan
    template: Template | None  # None: the labels lie with the images
    mri: Path | None
    dynamic: bool

    @cached_property
    def anatomy(self) -> tuple[Registration, Head]:
        """The head in the subject's MRI, after its registration."""
        from petgan.analysis.regions.registration import RegistrationError, find_head, register

        assert self.mri and self.template
        try:
            image = self.study.read_aid(self.mri, "MR")
            with blaming(self.mri):
                return register(head := find_head(image), self.template), head
        except PetganError as error:  # one subject's missing MRI must not stop the others
            raise RegistrationError(str(error).rstrip(".")) from error


def measure_regions(
    images: Paths,
    output: Path | str,
    *,
    reading: Reading | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **choices: Any,
) -> RoiResult:
    """Write each region's figures to the table `output`, and overlays to a report beside it.

    The other keywords are the fields of `RegionOptions`. Without `labels`, the bundled atlas is registered to each
    subject. If that fails for all, nothing is written. If the `frame` of `reading` is "all", the table is of the mean
    over time, and each image's time-activity curves are written beside it.
    """
    options, output, reading = RegionOptions(**choices), Path(output), reading or Reading()
    dynamic = str(reading.frame).strip().lower() == EVERY_FRAME
    study = open_study(images, replace(reading, frame=ALL_FRAMES) if dynamic else reading)
    report, plan_for = output.with_name(f"{output.stem}_report.html"), lru_cache(1)(plan_regions)
    sections: list[_Section] = []
    subjects, template = defaultdict(list), None
    for entry in study.entries:
        subjects[entry.subject.casefold()].append(entry)
    with output_file(output, overwrite, inputs=study.files) as table:
        for done, own in enumerate(subjects.values(), start=1):
            plan = plan_for(replace(options, labels=options.labels and own[0].own(options.labels)))
            study.files.extend(plan.labels.files)
            template = template or (_template(study, options.template) if plan.registered else None)
            job = _Job(study, plan, template, options.mri and own[0].own(options.mri), dynamic)
            scans = ((entry, study.read(entry.path, math.nan)) for entry in own)
            sections += _register(scans, job) if template else [_measure(scans, job, None)]
            if progress:
                progress(done / len(subjects))
        failures = [section.failure for section in sections if section.failure]
        if len(failures) == len(sections):
            raise PetganError("\n".join([*failures, REMEDY]))
        rows = [row for section in sections for entry, found in section.results.items() for row in entry.rows(found)]
        write_table(table, rows)
        files, plots = _write_curves(table, sections)
        context = dict(sections=sections, plan=plan, warnings=study.warnings, options=options, plots=plots)
        write_report(table.with_name(report.name), "roi.html", **context)
    warnings = study.warnings + [f"{section.subject}: {text}" for section in sections for text in section.warnings]
    return RoiResult(rows, warnings, failures, report, [output.with_name(name) for name in files])


def _template(study: Study, path: Path | None) -> Template:
    from petgan.analysis.regions.atlas import atlas_template, own_template

    if path is None:
        return atlas_template()
    image = study.read_aid(path)
    with blaming(path):
        return own_template(image)


def _write_curves(table: Path, sections: Sequence[_Section]) -> tuple[list[str], dict[Entry, str]]:
    """The files' names, and each image's plot."""
    files, plots = list[str](), {}
    for section in sections:
        for entry, curves in section.curves.items():
            from petgan.analysis.plots import plot_curves

            name = folder_name(f"{table.stem}_{entry.subject}_{entry.method}")
            if f"{name}_tacs.tsv".casefold() in map(str.casefold, files):  # alike as names of files
                name += f"_{len(files) + 1}"
            files.append((path := table.with_name(f"{name}_tacs.tsv")).name)
            write_curves(path, curves)
            figure = plot_curves((curves.starts_s + curves.ends_s) / 2, curves.means, curves.units)
            plots[entry] = figure_uri(figure, path.with_suffix(".png"))
    return files, plots


def _register(scans: Iterable[_Scan], job: _Job) -> Iterator[_Section]:
    """One registration for all of a subject's images, unless the head lies elsewhere in some."""
    from petgan.analysis.regions import registration

    places: list[tuple[list[Head], list[_Scan]]] = []
    for entry, scan in scans:
        image = without_padding(scan.image)
        try:
            head = registration.find_head(image)
        except registration.RegistrationError as error:
            yield _failed([(entry, scan)], job.plan, error)
            continue
        same = next((p for p in places if registration.in_same_place(p[0][0], head)), None)
        if same is None:
            places.append(same := ([], []))
        same[0].append(head)
        same[1].append((entry, replace(scan, image=head.cut_from(image))))
    for number, (heads, members) in enumerate(places):
        try:
            fit = _fit(registration.mean_head(heads), job)
        except registration.RegistrationError as error:
            yield _failed(members, job.plan, error)
            continue
        section = _measure(members, job, fit)
        if number:
            section.warnings.append(
                f"The head lies elsewhere in {', '.join(section.units)} than in this subject's other images, "
                "so it is registered apart."
            )
        yield section


def _fit(head: Head, job: _Job) -> Registration:
    from petgan.analysis.regions.atlas import atlas_template
    from petgan.analysis.regions.registration import carried_over, register

    assert job.template
    return carried_over(*job.anatomy, head, atlas_template()) if job.mri else register(head, job.template)


def _failed(scans: Sequence[_Scan], plan: Plan, error: Exception) -> _Section:
    first = scans[0][0]
    blank = {name: dict.fromkeys(plan.metrics, math.nan) for name in plan.labels.names.values()}
    failure = f"{first.path}: registration of subject '{first.subject}' to the brain atlas failed: {error}."
    return _Section(first.subject, results={entry: blank for entry, _ in scans}, failure=failure)


def _measure(scans: Iterable[_Scan], job: _Job, registration: Registration | None) -> _Section:
    plan, regions, clearest = job.plan, None, None
    section = _Section("", key=region_colours(plan.labels))
    section.registration = (registration.match, registration.contrast) if registration else None
    section.warnings += plan.labels.notes
    for entry, scan in scans:
        image, method = scan.image, entry.method
        if registration is None:
            _check_orientation(plan.labels, entry, scan)
        if regions is None or registration is None:
            regions = place(plan.labels, image, registration)
        results = section.results[entry] = measure(image, regions, plan.reference, plan.background)
        if not any(metrics["in_view"] for metrics in results.values()):
            raise PetganError(
                f"{entry.path}: none of the labels lies in this image. Labels are matched in patient coordinates; "
                "if they are in MNI space, set `label_space` to mni."
            )
        if job.dynamic:
            frames = read_series(
                entry.path, series=job.study.reading.series, suv=job.study.reading.suv, missing=math.nan
            )
            with blaming(entry.path):
                section.curves[entry] = measure_curves(frames, scan.facts, image, regions)
        section.subject = section.subject or entry.subject
        section.units[method] = image.units
        notes = *scan.facts.notes, *(cnr_caveat(entry, scan) if plan.background else ())
        section.warnings += [f"{method}: {note}" for note in notes]
        section.warnings += [text for text in _doubts(results, plan) if text not in section.warnings]
        if clearest is None or graininess(results) < clearest[0]:
            clearest = graininess(results), method, image
    if len(set(section.units.values())) > 1:
        units = ", ".join(f"{method}: {unit}" for method, unit in section.units.items())
        section.warnings.append(f"The units differ ({units}). Compare ratio and CNR, not mean and SD.")
    assert clearest is not None
    grain, section.shown, image = clearest
    if plan.atlas and grain > _TOO_GRAINY:
        image = smooth(replace(image, values=np.nan_to_num(image.values)), _DISPLAY_FWHM_MM)
        section.shown += f", smoothed by {_DISPLAY_FWHM_MM:g} mm for this picture"
    section.overlay = pixels_uri(draw_overlay(image, plan.labels, registration, ATLAS_CUTS if plan.atlas else None))
    return section


def _check_orientation(labels: Labels, entry: Entry, scan: LabelledImage) -> None:
    if labels.oriented != scan.facts.oriented:
        bare, other = (entry.path, labels.files[0]) if labels.oriented else (labels.files[0], entry.path)
        raise PetganError(
            f"{bare}: records no orientation, so left and right could be exchanged. Save it with that of {other}."
        )


def _doubts(results: Results, plan: Plan) -> Iterator[str]:
    if absent := [name for name, metrics in results.items() if metrics["in_view"] < MIN_IN_VIEW]:
        yield f"Empty or out of view, so left blank: {', '.join(absent)}."
    if partial := [f"{name} ({m['in_view']:.0%})" for name, m in results.items() if MIN_IN_VIEW <= m["in_view"] < 0.95]:
        yield f"Only partly in view: {', '.join(partial)}."
    if plan.reference and all(math.isnan(metrics["ratio"]) for metrics in results.values()):
        yield f"The ratio is left blank: '{plan.reference}' is out of view or cold. Choose a `reference_region`."
    if plan.background and all(math.isnan(metrics["cnr"]) for metrics in results.values()):
        yield f"CNR is left blank: '{plan.background}' is out of view or has no noise."

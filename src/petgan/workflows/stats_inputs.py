"""The images of a study, each with the subject and method that name its rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from petgan.errors import PetganError
from petgan.io.images import LabelledImage, expand_cohorts, read_labelled

T = TypeVar("T")


@dataclass(frozen=True)
class Reading:
    """How images are read and named. Give `subjects` and `methods` once for all images, or once for each."""

    subjects: Sequence[str] = ()
    methods: Sequence[str] = ()
    frame: str | None = None
    series: str | None = None
    suv: bool = False

    def read(self, path: Path, missing: float = 0.0) -> LabelledImage:
        return read_labelled(path, frame=self.frame, series=self.series, suv=self.suv)


def image_paths(images: Sequence[Path | str]) -> list[Path]:
    if not images:
        raise PetganError("No image was given. Give at least one.")
    return expand_cohorts(map(Path, images))


def one_each(option: str, given: Sequence[T], count: int) -> list[T]:
    if len(given) not in (1, count):
        raise PetganError(f"{option}: given {len(given)} times for {count} image(s). Give it once, or once for each.")
    return list(given) * (count // len(given))


def read_study(paths: Sequence[Path], reading: Reading, missing: float = 0.0) -> Iterator[LabelledImage]:
    """One image at a time. Two with the same subject and method are refused, since their rows could not be paired."""
    subjects = one_each("--subject", reading.subjects or [""], len(paths))
    methods = one_each("--method", reading.methods or [""], len(paths))
    seen: dict[tuple[str, str], Path] = {}
    for path, subject, method in zip(paths, subjects, methods, strict=True):
        scan = reading.read(path, missing)
        scan = replace(scan, subject=subject.strip() or scan.subject, method=method.strip() or scan.method)
        key = scan.subject.casefold(), scan.method.casefold()
        if key in seen:
            raise PetganError(
                f"{path}: is subject '{scan.subject}' by method '{scan.method}', and so is {seen[key]}. "
                "Tell them apart by giving --subject or --method once for each image."
            )
        seen[key] = path
        yield scan

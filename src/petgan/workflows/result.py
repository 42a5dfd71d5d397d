"""A reconstructed scan, and the folder that holds it: NIfTI, sidecar, DICOM and preview."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydicom import Dataset

from petgan import __version__
from petgan.core.image import Image
from petgan.core.sinogram import ScanInfo
from petgan.corrections.scan import Totals
from petgan.corrections.timing import missing
from petgan.io.atomic import output_folder
from petgan.io.dicom import FILE_PATTERN, SeriesLabel, write_dicom
from petgan.io.nifti import nifti_series
from petgan.io.preview import write_preview
from petgan.io.sidecar import write_sidecar
from petgan.recon.settings import Method, Settings
from petgan.workflows.reconstruct_options import ReconstructOptions, uses

if TYPE_CHECKING:
    from petgan.corrections.artefacts import Corrected

# What an earlier result may have left that this one does not replace by name.
_STALE = (f"dicom/{FILE_PATTERN}", "attenuation_map.nii.gz", "attenuation_map.png", "motion.csv", "motion.png")


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """`images`, `infos` and `misfits` have one item for each frame or gate."""

    images: Sequence[Image]
    infos: tuple[ScanInfo, ...]
    misfits: tuple[float, ...]  # RMS of data minus projected image, over the data's noise
    notes: tuple[str, ...]  # steps taken and assumptions made
    source: Path
    subject: str
    options: ReconstructOptions  # as asked
    settings: Settings  # as run
    weights: dict[str, str] | None
    beds: int
    gated: bool
    study: Dataset
    corrected: Corrected | None
    totals: tuple[Totals, ...]  # of each frame and bed that was read

    @property
    def image(self) -> Image:
        """The image of a static scan, or the mean over time of a series."""
        first = self.images[0]
        if len(self.images) == 1:
            return first
        durations = np.array([info.duration_s or 1 for info in self.infos], np.float32)
        mean = np.zeros_like(first.values)
        for image, share in zip(self.images, durations / durations.sum(), strict=True):
            mean += share * image.values
        return replace(first, values=mean)

    @property
    def summary(self) -> dict[str, Any]:
        """petgan's own keys in `image.json`."""
        first, info = self.images[0], self.infos[0]
        raw = all(total.delayeds is not None for total in self.totals)
        return {
            "Subject": self.subject,
            "Method": self.options.method_name,
            "Software": f"petgan {__version__}",
            "IntendedUse": "Research output, not for clinical use",
            "Source": self.source.name,
            "Matrix": first.values.shape[::-1],
            "VoxelSize": [round(mm, 6) for mm in first.voxel_mm[::-1]],
            "Units": first.units,
            "Frames": len(self.images),
            "Beds": self.beds,
            "AcquisitionMode": "gated" if self.gated else "dynamic" if len(self.images) > 1 else "static",
            "Prompts": round(sum(total.prompts for total in self.totals)) if raw else None,
            "Delayeds": round(sum(total.delayeds or 0 for total in self.totals)) if raw else None,
            "CorrectionsApplied": sorted(map(str, info.corrections)),
            "CorrectionsMissing": list(missing(info)),
            "DataMisfit": round(float(np.sqrt(np.mean(np.square(self.misfits)))), 4),
            "FrameDataMisfit": [round(misfit, 4) for misfit in self.misfits],
            "Notes": self.notes,
            "Weights": self.weights,
            "Settings": {
                name: value for name, value in asdict(self.settings).items() if uses(self.settings.method, name)
            },
            "InputOptions": _given(self.options.load),
            "CorrectionOptions": _given(self.options.correct),
        }

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False, stamp: str | None = None) -> None:
        """Write the folder whole or not at all. `stamp` is kept in the sidecar, for a rerun to recognise."""
        named = (self.source, *self.options.input_files)
        inputs = (file for path in named for file in (path.rglob("*") if path.is_dir() else [path]))
        with output_folder(Path(folder), overwrite, record="image.json", inputs=inputs) as staging:
            with ThreadPoolExecutor(1) as pool:  # compression needs no interpreter lock
                nifti = pool.submit(self._write_nifti, staging / "image.nii.gz")
                write_dicom(staging / "dicom", self.images, self.infos, self.study, self._label())
                over_time = f", mean of {len(self.images)} frames" * (len(self.images) > 1)
                title = f"{self.subject}, {self.options.method_name}{over_time}"
                write_preview(staging / "preview.png", self.image, title)
                nifti.result()
            if self.corrected:
                self.corrected.write(staging)
            write_sidecar(staging / "image.json", self.infos, self.settings, self.summary | {"Stamp": stamp})

    def _write_nifti(self, path: Path) -> None:
        steps_s = set(np.diff([info.frame_start_s or 0 for info in self.infos]).round(3))
        with nifti_series(path, len(self.images), steps_s.pop() if len(steps_s) == 1 else 0.0) as writer:
            for image in self.images:
                writer.add(image)

    def _label(self) -> SeriesLabel:
        settings = self.settings
        passes = f"{settings.iterations}i{settings.subsets}s"
        method = {
            Method.GAN: "Modular GAN" + " Module 1" * (settings.modules == 1),
            Method.FBP: f"FBP {settings.filter}",
            Method.OSEM: f"OSEM2D {passes}",
            Method.OSEM_PSF: f"OSEM2D PSF {passes}",
        }[settings.method]
        absent = ", ".join(missing(self.infos[0]))
        return SeriesLabel(
            method=method + " gated" * self.gated,
            name=self.options.label,
            kernel=f"XYZ Gauss{settings.post_filter_mm:.2f}" if settings.post_filter_mm else "All-pass",
            number=901 + list(Method).index(settings.method),
            whole_body=self.beds > 1,
            comment=f"Corrections missing: {absent}." if absent else "",
        )


def _given(options: Any) -> dict[str, Any]:
    """The fields that differ from their defaults. Files go by name alone, as folders are often named for patients."""
    defaults = asdict(type(options)())
    given = {name: value for name, value in asdict(options).items() if value != defaults[name]}
    return {name: value.name if isinstance(value, Path) else value for name, value in given.items()}

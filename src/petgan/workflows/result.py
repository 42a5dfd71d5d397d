"""A reconstructed scan, and the folder that holds it: NIfTI, sidecar, DICOM and preview."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydicom import Dataset

from petgan import __version__
from petgan.core.image import Image, ImageSeries
from petgan.core.naming import UNNAMED, without_names
from petgan.core.options import Options, spelled
from petgan.core.sinogram import ScanInfo, Totals, missing
from petgan.io.atomic import output_folder
from petgan.io.cohort import IMAGE, SIDECAR
from petgan.io.dicom import SeriesLabel, write_dicom
from petgan.io.nifti import nifti_series
from petgan.io.preview import write_preview
from petgan.io.scatter_plot import write_scatter_plot
from petgan.io.sidecar import unlisted_files, write_sidecar
from petgan.recon.methods import UNCERTAINTY, UNKNOWN_PSF_BINS, Reconstructor, uses
from petgan.workflows.jobs import input_files
from petgan.workflows.reconstruct_options import ReconstructOptions

if TYPE_CHECKING:
    from petgan.corrections.artefacts import Corrected
    from petgan.recon.run import Estimate

_MAP_SERIES = 50  # how far a map's series number lies beyond its image's


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """`images`, `infos` and `misfits` have one item for each frame or gate."""

    images: ImageSeries
    maps: Mapping[str, ImageSeries] = field(default_factory=dict)  # "uncertainty" and "difference", if asked for
    infos: tuple[ScanInfo, ...]
    estimates: Sequence[Sequence[Estimate]]  # by frame and bed, less their volumes
    source: Path
    subject: str
    options: ReconstructOptions  # as asked
    device: str
    gated: bool
    study: Dataset
    corrected: Corrected | None
    totals: tuple[Totals, ...]  # of each frame and bed that was read
    kind: str  # "2D", "3D" or "3D TOF": the data as the method took them

    @property
    def image(self) -> Image:
        """The image of a static scan, or the mean over time of a series."""
        return self.images[0] if len(self.images) == 1 else self.images.mean()

    @property
    def method(self) -> Reconstructor:
        """As it ran."""
        return self.estimates[0][0].method

    @property
    def misfits(self) -> tuple[float, ...]:
        """RMS of data minus projected image, over the data's noise."""
        return tuple(_rms([bed.misfit for bed in frame]) for frame in self.estimates)

    @property
    def notes(self) -> tuple[str, ...]:
        """Steps taken and assumptions made."""
        notes = [note for info in self.infos for note in info.notes]
        notes += [note for frame in self.estimates for bed in frame for note in bed.notes]
        stated = (self.options.psf_fwhm_mm, self.infos[0].resolution_fwhm_mm)
        if stated == (None, None) and uses(self.options.method, "psf_fwhm_mm"):
            notes.append(
                f"The scanner's resolution is unknown, so a cautious {UNKNOWN_PSF_BINS:g} bins "
                f"({self.method.blur_mm:.2f} mm) was assumed. Give it with `psf_fwhm_mm`."
            )
        if self.gated:
            notes.append("The gates are stored, in order, as the time slices of a dynamic series.")
        start = self.infos[0].scan_start
        if self.options.like and start and start.tzinfo and "TimezoneOffsetFromUTC" not in self.study:
            notes.append("The study states no time zone, so its own time stays local, and the scan's as in the header.")
        return tuple(self._coded(spelled(note)) for note in dict.fromkeys(notes))

    @cached_property
    def summary(self) -> dict[str, Any]:
        """petgan's own keys in `image.json`. If the subject was given, they name no input."""
        first, info, own = self.images[0], self.infos[0], self.method.sidecar(self.kind)
        raw = self.totals and all(total.delayeds is not None for total in self.totals)
        beds = [bed for frame in self.estimates for bed in frame]
        fits = [info.scatter for info in self.infos]
        if "Weights" in own:
            own["Weights"]["Name"] = self._coded(own["Weights"]["Name"])
        return {
            "Subject": self.subject,
            "Method": self.options.method_name,
            "Software": f"petgan {__version__}",
            "IntendedUse": "Research output, not for clinical use",
            "Source": None if self.options.subject else self.source.name,
            "Matrix": first.values.shape[::-1],
            "VoxelSize": [round(mm, 6) for mm in first.voxel_mm[::-1]],
            "Units": first.units,
            "Frames": len(self.images),
            "Beds": len(self.estimates[0]),
            "AcquisitionMode": "gated" if self.gated else "dynamic" if len(self.images) > 1 else "static",
            "Prompts": round(sum(total.prompts for total in self.totals)) if raw else None,
            "Delayeds": round(sum(total.delayeds or 0 for total in self.totals)) if raw else None,
            "CorrectionsApplied": sorted(map(str, info.corrections)),
            "CorrectionsMissing": missing(info),
            "CalibrationFactor": info.calibration if first.units == "Bq/mL" else None,
            "ScatterFraction": [round(100 * fit.fraction, 2) for fit in fits if fit] if all(fits) else None,
            "ScatterScale": [round(fit.scale, 3) for fit in fits if fit] if all(fits) else None,
            "DataMisfit": round(_rms(self.misfits), 4),
            "FrameDataMisfit": [round(misfit, 4) for misfit in self.misfits],
            **{
                key: round(float(np.mean([bed.facts[key] for bed in beds if key in bed.facts])), 6)
                for key in dict.fromkeys(key for bed in beds for key in bed.facts)
            },
            "Notes": self.notes,
            "Weights": None,
            **own,
            "Settings": own["Settings"] | {"device": self.device},
            "InputOptions": self._given(self.options.load),
            "CorrectionOptions": self._given(self.options.correct),
        }

    def save(
        self, folder: str | os.PathLike[str], overwrite: bool = False, more: Mapping[str, Any] | None = None
    ) -> None:
        """Write the folder whole or not at all. `more` holds further keys for the sidecar."""
        inputs = self._inputs
        with output_folder(Path(folder), overwrite, record=SIDECAR, inputs=inputs, unlisted=unlisted_files) as staging:
            with ThreadPoolExecutor(1) as pool:  # compression needs no interpreter lock
                named = {IMAGE: self.images} | {f"{name}.nii.gz": series for name, series in self.maps.items()}
                niftis = [pool.submit(self._write_nifti, staging / name, series) for name, series in named.items()]
                write_dicom(staging / "dicom", self.images, self.infos, self.study, self._label())
                over_time, below = f", mean of {len(self.images)} frames" * (len(self.images) > 1), {}
                if deviations := self.maps.get(UNCERTAINTY):
                    write_dicom(staging / "dicom-uncertainty", deviations, self.infos, self.study, self._map_label())
                    below = {f"Uncertainty, one standard deviation{over_time}": deviations.mean()}
                title = f"{self.subject}, {self.options.method_name}{over_time}"
                write_preview(staging / "preview.png", self.image, title, below)
                for nifti in niftis:
                    nifti.result()
            if fit := max(self.infos, key=lambda info: info.duration_s or 0).scatter:
                write_scatter_plot(staging / "scatter.png", fit)
            if self.corrected:
                self.corrected.write(staging)
            write_sidecar(staging / SIDECAR, self.infos, self.study, {**self.summary, **(more or {})})

    @cached_property
    def _inputs(self) -> list[Path]:
        weights = Path(self.options.weights or "")
        local = [weights, weights.resolve()] if self.options.weights and os.path.exists(weights) else []  # noqa: PTH110
        named = [value for value in self.options.given().values() if isinstance(value, Path)]
        return [self.source, *named, *local, *input_files(self.source, self.options)]

    def _coded(self, text: str) -> str:
        return without_names(text, self._inputs) if self.options.subject else text

    def _given(self, options: Options) -> dict[str, Any]:
        """Files go by name alone, as folders are often named for patients."""
        given = options.given()
        files = (name for name, value in given.items() if isinstance(value, Path))
        return given | {name: UNNAMED if self.options.subject else given[name].name for name in files}

    def _write_nifti(self, path: Path, series: ImageSeries) -> None:
        steps_s = set(np.diff([info.frame_start_s or 0 for info in self.infos]).round(3))
        with nifti_series(path, len(self.images), steps_s.pop() if len(steps_s) == 1 else 0.0) as writer:
            for image in series:
                writer.add(image)

    def _label(self) -> SeriesLabel:
        method, absent, weights = self.method, ", ".join(missing(self.infos[0])), self.summary["Weights"]
        comments = [f"Corrections missing: {absent}."] * bool(absent)
        if weights:
            comments.append(f"Weights: {weights['Name']}, SHA-256 {weights['SHA256']}.")
        return SeriesLabel(
            method=method.series_label(self.kind) + " gated" * self.gated,
            name=self.options.label,
            kernel=f"XYZ Gauss{method.post_filter_mm:.2f}" if method.post_filter_mm else "All-pass",
            number=method.series_number,
            whole_body=self.summary["Beds"] > 1,
            comment=" ".join(comments),
        )

    def _map_label(self) -> SeriesLabel:
        label = self._label()
        comment = f"Not an image of activity: one standard deviation of each voxel's error. {label.comment}"
        name = f"UNCERTAINTY of {label.name or label.method}"
        return replace(label, name=name, number=label.number + _MAP_SERIES, comment=comment, derived=True)


def _rms(values: Sequence[float]) -> float:
    return float(np.sqrt(np.mean(np.square(values))))

"""Noise, motion, cold regions and attenuation, for every case of a sweep. An image is changed and then scanned."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from petgan.core.data import SCALE
from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.image import Image, to_patient
from petgan.core.progress import Progress, part
from petgan.core.sinogram import Correction, ScanInfo, Sinogram, Statistics
from petgan.io.atomic import check_folder, output_folder
from petgan.io.images.registry import is_image
from petgan.io.nifti import write_nifti
from petgan.io.preview import write_preview
from petgan.io.scans.stir import write_stir
from petgan.recon.grid import choose_grid
from petgan.simulation.acquisition import Protocol
from petgan.simulation.cases import Case, Outcome, sweep
from petgan.simulation.defects import cut_cavities, cut_wedge
from petgan.simulation.degrade import SinogramSource, poisson
from petgan.simulation.files import PREVIEW, SINOGRAM, TRUTH, write_raw, write_record
from petgan.simulation.scenes import built_in, open_scene
from petgan.simulation.settings import ArtefactOptions, SimulateOptions
from petgan.simulation.subjects import from_images

_RECORD = "manifest.json"


def simulate_artefacts(
    source: str | Path,
    out: str | Path,
    options: ArtefactOptions,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """`source` is an image, a sinogram, "brain" or "nema". Returns what `manifest.json` holds."""
    out, path, cases, entries = Path(out), Path(source), list(sweep(options)), []
    check_folder(out, overwrite)
    if (path / SINOGRAM).is_file() and not built_in(source):
        path /= SINOGRAM
    maker = _ImageSource(source, options) if built_in(source) or is_image(path) else SinogramSource(path, options)
    with output_folder(out, overwrite, record=_RECORD, inputs=maker.files) as staging:
        for number, case in enumerate(cases, 1):
            outcome = maker.make(case)
            _write(staging / case.folder, outcome)
            poses = [{"share": round(s, 6), **vars(move)} for move, s in zip(case.moves, case.shares, strict=True)]
            asked = {"counts": case.counts, "poses": poses, "as_frames": options.as_frames}
            entries.append({"folder": case.folder, **asked, "attenuated": options.attenuate, **outcome.facts})
            part(progress, 0, 1)(number / len(cases))
        return write_record(staging / _RECORD, path, options.subject, maker.notes, seed=options.seed, cases=entries)


def _write(folder: Path, outcome: Outcome) -> None:
    scales: list[float] = []

    def stored(frame: Sinogram) -> Sinogram:
        """The file holds the counts themselves, and its header what each is worth."""
        scales.append(1.0 if frame.multiplier is None else frame.multiplier.item())
        return replace(frame, multiplier=None)

    folder.mkdir(exist_ok=True)
    write_stir(folder / SINOGRAM, map(stored, outcome.frames), scales)
    for raw in outcome.raw:
        write_raw(folder, raw, background=raw.background, norm=raw.multiplier)
    if outcome.truth is not None:
        write_nifti(folder / TRUTH, outcome.truth)
        write_preview(folder / PREVIEW, outcome.moved or outcome.truth, "The activity over the scan")
    if outcome.moved is not None:
        write_nifti(folder / "moved.nii.gz", outcome.moved)


class _ImageSource:
    def __init__(self, source: str | Path, options: ArtefactOptions) -> None:
        shared = {name: getattr(options, name) for name in ("scanner", "mu_map", "frame", "seed")}
        scene = open_scene(source, SimulateOptions(**shared, attenuation=options.attenuate), bool(options.rigid))
        self.activity, self.mu = scene.images or scene.subject(None).images()
        if not options.attenuate:
            self.mu = replace(self.mu, values=0 * self.mu.values)
        self.options, self.scene, self.files, self.notes = options, scene, scene.files, scene.notes

    def make(self, case: Case) -> Outcome:
        attenuate, geometry, info = self.options.attenuate, self.scene.geometry, self.scene.info
        _, noise_rng, cavity_rng, wedge_rng = np.random.default_rng(self.options.seed).spawn(4)
        activity, facts = self._with_defects(case, cavity_rng, wedge_rng)
        subjects = from_images(activity, self.mu, geometry, case.moves)
        unmoved = next(subjects)
        expected, mean = [], np.zeros_like(unmoved.activity)
        for subject, share in zip(chain([unmoved], subjects), case.shares, strict=True):
            scan = subject.scan(Protocol(geometry, self.scene.psf_fwhm_mm), noise_rng, attenuate)
            expected.append(scan.expected_trues)
            mean += share * subject.activity
        if attenuate:
            info = replace(info, corrections=info.corrections - {Correction.ATTENUATION})
        frames = list(self._frames(case, expected, info, noise_rng))
        if case.counts:
            facts |= {"noise": "poisson", "counts_written": round(sum(f.values.sum(dtype=np.float64) for f in frames))}
        grid = choose_grid(frames[:1])
        truth, moved = (
            to_patient(unmoved.on_grid(grid, volume), grid.pixel_mm, geometry.plane_mm, info)
            for volume in (unmoved.activity, mean)
        )
        return Outcome(frames, facts, truth, moved if len(case.moves) > 1 else None)

    def _frames(self, case: Case, expected: list[Array], info: ScanInfo, rng: Generator) -> Iterator[Sinogram]:
        """A frame for each pose's noise-free scan, or one for their weighted sum, with any noise."""
        geometry, shares = self.scene.geometry, case.shares
        mixed = np.tensordot(np.array(shares, np.float32), expected, 1)
        if not (total := float(mixed.sum(dtype=np.float64))) > 0:
            raise PetganError("No activity is left in the scanner's field. Give smaller moves or more `planes`.")
        if not self.options.as_frames:
            expected, shares = [mixed], (1.0,)
        for pose, (lines, share) in enumerate(zip(expected, shares, strict=True)):
            frame = Sinogram(lines, geometry, case.frame_info(info, pose) if self.options.as_frames else info)
            if scale := share * (case.counts or 0) / total:
                frame = replace(frame, values=poisson(lines, scale, rng), statistics=Statistics.POISSON)
            yield frame.scaled(1 / scale, SCALE) if scale else frame

    def _with_defects(self, case: Case, cavity_rng: Generator, wedge_rng: Generator) -> tuple[Image, dict[str, Any]]:
        activity, geometry = self.activity, self.scene.geometry
        facts: dict[str, Any] = {}
        half_length_mm, centre = geometry.planes * geometry.plane_mm / 2, np.array(self.scene.info.centre_lps_mm)
        if case.wedge_deg:
            activity, wedge = cut_wedge(activity, case.wedge_deg, half_length_mm, wedge_rng)
            facts["wedge"] = vars(wedge) | {"apex_lp_mm": (centre[:2] + wedge.apex_lp_mm).round(2).tolist()}
        if case.cavities:
            activity, balls = cut_cavities(activity, case.cavities, self.options.cavity_mm, half_length_mm, cavity_rng)
            places = [(centre + ball.centre_lps_mm).round(2).tolist() for ball in balls]
            facts["cavities"] = [{"centre_lps_mm": place, "diameter_mm": self.options.cavity_mm} for place in places]
        return activity, facts

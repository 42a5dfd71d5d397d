"""Noise, motion, cold regions and attenuation, for every case of a sweep. An image is changed and then scanned."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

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
from petgan.simulation.brain import brain
from petgan.simulation.cases import Case, Outcome, sweep
from petgan.simulation.defects import cut_cavities, cut_wedge
from petgan.simulation.degrade import SinogramSource, poisson
from petgan.simulation.files import PREVIEW, SINOGRAM, TRUTH, write_raw, write_record
from petgan.simulation.settings import ArtefactOptions
from petgan.simulation.sources import Placed, built_in, place_image, set_up_for
from petgan.simulation.subjects import ROOM_MM, from_images, nema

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
        self.options = options
        if name := built_in(source):
            self.placed = self._built_in(name)
        else:
            self.placed = place_image(Path(source), options, options.attenuate)
        self.files, self.notes = self.placed.files, self.placed.notes

    def _built_in(self, name: str) -> Placed:
        if self.options.mu_map:
            raise PetganError(f"`mu_map`: '{name}' has its own attenuation map. Leave it out.")
        setup = set_up_for(name, self.options.scanner)
        extra = 2 * math.ceil(ROOM_MM / setup.geometry.plane_mm) * bool(self.options.rigid)
        longer = replace(setup.geometry, planes=setup.geometry.planes + extra)
        anatomy_rng = np.random.default_rng(self.options.seed).spawn(1)[0]
        activity, mu = (nema(longer) if name == "nema" else brain(longer, anatomy_rng).subject()).images()
        return Placed(activity, mu if self.options.attenuate else replace(mu, values=0 * mu.values), setup)

    def make(self, case: Case) -> Outcome:
        placed, attenuate, geometry = self.placed, self.options.attenuate, self.placed.setup.geometry
        _, noise_rng, cavity_rng, wedge_rng = np.random.default_rng(self.options.seed).spawn(4)
        activity, facts = self._with_defects(case, cavity_rng, wedge_rng)
        subjects = from_images(activity, placed.mu_per_mm, geometry, case.moves)
        unmoved = next(subjects)
        expected, mean = [], np.zeros_like(unmoved.activity)
        for subject, share in zip(chain([unmoved], subjects), case.shares, strict=True):
            scan = subject.scan(Protocol(geometry, placed.setup.psf_fwhm_mm), noise_rng, attenuate)
            expected.append(scan.expected_trues)
            mean += share * subject.activity
        info = placed.setup.describe(scan.sinogram.info, placed.centre_lps_mm)
        if attenuate:
            info = replace(info, corrections=info.corrections - {Correction.ATTENUATION})
        frames = self._frames(case, expected, info, noise_rng)
        if case.counts:
            facts |= {"noise": "poisson", "counts_written": round(sum(f.values.sum(dtype=np.float64) for f in frames))}
        grid = choose_grid(frames[:1])
        truth, moved = (
            to_patient(unmoved.on_grid(grid, volume), grid.pixel_mm, geometry.plane_mm, info)
            for volume in (unmoved.activity, mean)
        )
        return Outcome(frames, facts, truth, moved if len(case.moves) > 1 else None)

    def _frames(self, case: Case, expected: list[Array], info: ScanInfo, rng: np.random.Generator) -> list[Sinogram]:
        """A frame for each pose's noise-free scan, or one for their weighted sum, with any noise."""
        geometry, shares = self.placed.setup.geometry, case.shares
        mixed = np.tensordot(np.array(shares, np.float32), expected, 1)
        if not (total := float(mixed.sum(dtype=np.float64))) > 0:
            raise PetganError("No activity is left in the scanner's field. Give smaller moves or more `planes`.")
        if self.options.as_frames:
            frames = [Sinogram(lines, geometry, case.frame_info(info, n)) for n, lines in enumerate(expected)]
        else:
            frames, shares = [Sinogram(mixed, geometry, info)], (1.0,)
        if case.counts is None:
            return frames
        scales = [share * case.counts / total for share in shares]
        return [
            replace(frame, values=poisson(frame.values, scale, rng), statistics=Statistics.POISSON).scaled(
                1 / scale, SCALE
            )
            for frame, scale in zip(frames, scales, strict=True)
        ]

    def _with_defects(
        self, case: Case, cavity_rng: np.random.Generator, wedge_rng: np.random.Generator
    ) -> tuple[Image, dict[str, Any]]:
        activity, geometry = self.placed.activity, self.placed.setup.geometry
        facts: dict[str, Any] = {}
        half_length_mm, centre = geometry.planes * geometry.plane_mm / 2, np.array(self.placed.centre_lps_mm)
        if case.wedge_deg:
            activity, wedge = cut_wedge(activity, case.wedge_deg, half_length_mm, wedge_rng)
            facts["wedge"] = vars(wedge) | {"apex_lp_mm": (centre[:2] + wedge.apex_lp_mm).round(2).tolist()}
        if case.cavities:
            activity, balls = cut_cavities(activity, case.cavities, self.options.cavity_mm, half_length_mm, cavity_rng)
            facts["cavities"] = [
                vars(b) | {"centre_lps_mm": (centre + b.centre_lps_mm).round(2).tolist()} for b in balls
            ]
        return activity, facts

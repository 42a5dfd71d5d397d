"""Artefacts made by changing an image and then scanning it."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.image import Image, to_patient
from petgan.core.sinogram import Correction, ScanInfo, Sinogram
from petgan.recon.methods import choose_grid
from petgan.simulation import degrade
from petgan.simulation.acquisition import Protocol
from petgan.simulation.artefact_cases import Case, Outcome, as_frame, in_counts
from petgan.simulation.brain import brain
from petgan.simulation.defects import cut_cavities, cut_wedge
from petgan.simulation.settings import ArtefactOptions
from petgan.simulation.sources import Placed, built_in, place_image, set_up_for
from petgan.simulation.subjects import from_images, nema

_ROOM_MM = 40  # of anatomy past each end of the stack, for a move to bring in


class ImageSource:
    def __init__(self, source: str | Path, options: ArtefactOptions) -> None:
        self.options = options
        if name := built_in(source):
            self.placed = self._built_in(name)
        else:
            self.placed = place_image(Path(source), options.frame, options.mu_map, options.attenuate, options.scanner)
        self.files, self.notes = self.placed.files, self.placed.notes

    def _built_in(self, name: str) -> Placed:
        if self.options.mu_map:
            raise PetganError(f"--mu-map: '{name}' has its own attenuation map. Leave it out.")
        setup = set_up_for(name, self.options.scanner)
        extra = 2 * math.ceil(_ROOM_MM / setup.geometry.plane_mm) * bool(self.options.rigid)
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
            raise PetganError("No activity is left in the scanner's field. Give smaller moves or more --planes.")
        if self.options.as_frames:
            frames = [Sinogram(lines, geometry, as_frame(info, shares, n)) for n, lines in enumerate(expected)]
        else:
            frames, shares = [Sinogram(mixed, geometry, info)], (1.0,)
        if case.counts is None:
            return frames
        scales = [share * case.counts / total for share in shares]
        return [
            in_counts(degrade.poisson(frame.values, scale, rng), 1 / scale, frame, frame.info)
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

"""Artefacts made by changing an image and then scanning it."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from petgan.errors import PetganError
from petgan.image import Image, to_patient
from petgan.recon.methods import choose_grid
from petgan.simulation import degrade
from petgan.simulation.acquisition import Protocol
from petgan.simulation.brain import brain
from petgan.simulation.defects import cut_cavities, cut_wedge
from petgan.simulation.settings import ArtefactOptions
from petgan.simulation.subjects import Subject, from_images, nema
from petgan.sinogram import Correction, Sinogram
from petgan.workflows.artefact_cases import Case, Outcome, as_frame, in_counts
from petgan.workflows.simulate_sources import Placed, built_in, place_image, set_up_for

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
        options, placed, geometry = self.options, self.placed, self.placed.setup.geometry
        _, noise_rng, cavity_rng, wedge_rng = np.random.default_rng(options.seed).spawn(4)
        activity, facts = self._with_defects(case, cavity_rng, wedge_rng)
        frames, first, mean = [], None, None
        subjects = from_images(activity, placed.mu_per_mm, geometry, case.moves)
        for subject, share in zip(subjects, case.shares, strict=True):
            first, mean = first or subject, share * subject.activity + (0 if mean is None else mean)
            frames.append(self._expected(subject))
        assert first is not None and mean is not None
        info = placed.setup.describe(frames[0].info, placed.centre_lps_mm)
        if options.attenuate:
            info = replace(info, corrections=info.corrections - {Correction.ATTENUATION})
        shares = case.shares if options.as_frames else (1.0,)
        values = [frame.values for frame in frames]
        if not options.as_frames:
            values = [sum(np.float32(share) * part for share, part in zip(case.shares, values, strict=True))]
        total = sum(share * float(part.sum(dtype=np.float64)) for share, part in zip(shares, values, strict=True))
        if not total > 0:
            raise PetganError("No activity is left in the scanner's field. Give smaller moves or more --planes.")
        written = []
        for number, (share, part) in enumerate(zip(shares, values, strict=True)):
            frame_info = as_frame(info, shares, number) if options.as_frames else info
            if case.counts is None:
                written.append(Sinogram(part, geometry, frame_info))
            else:
                scale = share * case.counts / total
                written.append(in_counts(degrade.poisson(part, scale, noise_rng), 1 / scale, frames[0], frame_info))
        if case.counts:
            facts |= {"noise": "poisson", "counts_written": round(sum(f.values.sum(dtype=np.float64) for f in written))}
        grid = choose_grid(written[:1])
        truth, moved = (
            to_patient(first.on_grid(grid, volume), grid.pixel_mm, geometry.plane_mm, info)
            for volume in (first.activity, mean)
        )
        return Outcome(written, facts, truth, moved if len(case.moves) > 1 else None)

    def _expected(self, subject: Subject) -> Sinogram:
        """The noise-free scan, with its attenuation left in."""
        protocol = Protocol(subject.geometry, self.placed.setup.psf_fwhm_mm)
        scan = subject.scan(protocol, np.random.default_rng(0), self.options.attenuate)
        return Sinogram(scan.expected_trues, subject.geometry, scan.sinogram.info)

    def _with_defects(
        self, case: Case, cavity_rng: np.random.Generator, wedge_rng: np.random.Generator
    ) -> tuple[Image, dict[str, Any]]:
        activity, geometry, facts = self.placed.activity, self.placed.setup.geometry, {}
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

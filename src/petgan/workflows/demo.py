"""A simulated brain scan, written as Interfile, reconstructed by every method and compared with the truth."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from petgan.analysis.comparison import draw_comparison
from petgan.geometry import Array
from petgan.image import Image
from petgan.io.atomic import output_folder
from petgan.io.nifti import write_nifti
from petgan.io.stir import write_stir
from petgan.physics.blur import blur
from petgan.recon.settings import Filter, Method, Progress
from petgan.scanners import find_scanner
from petgan.simulation.acquisition import Protocol
from petgan.simulation.brain import brain
from petgan.simulation.settings import BrainSettings
from petgan.simulation.subjects import Subject
from petgan.workflows.progress import part
from petgan.workflows.reconstruct import engine, prepare, solve
from petgan.workflows.reconstruct_options import ReconstructOptions

PLANES = 21
TRUES_PER_PLANE = 300_000
_FILTERS_MM = (0, 2, 3, 4, 5, 6, 7, 8, 10)
_NAMES = {Method.FBP: "FBP", Method.OSEM: "OSEM", Method.OSEM_PSF: "OSEM-PSF", Method.GAN: "Modular GAN"}


@dataclass(frozen=True)
class DemoScore:
    method: Method
    settings: str
    error: float  # RMS of image minus truth, over the truth's RMS
    misfit: float


def demo(
    out: str | os.PathLike[str], overwrite: bool = False, device: str = "auto", progress: Progress | None = None
) -> list[DemoScore]:
    """Write the scan, its truth, a result folder for each method and `comparison.png`.

    The other methods get the Gaussian filter that suits them best, chosen with the truth in hand.
    """
    common = ReconstructOptions(device=device, subject="demo", matrix=128, filter=Filter.RAMP)
    with output_folder(Path(out), overwrite) as folder:
        engine(common)
        subject = _simulate(folder / "scan.hs")
        scan = prepare(folder / "scan.hs", common)
        truth = subject.truth(scan.grid)
        write_nifti(folder / "truth.nii.gz", truth)
        scores, panels = [], []
        for number, (method, name) in enumerate(_NAMES.items(), 1):
            options, told = replace(common, method=method), part(progress, number / 5, (number + 1) / 5)
            result, settings = solve(scan, options, told), "nothing tuned"
            if method != Method.GAN:
                fwhm_mm = _best_filter_mm(result.image, truth)
                result = solve(scan, replace(options, post_filter_mm=fwhm_mm))
                passes = "ramp" if method == Method.FBP else f"{options.subsets} x {options.iterations}"
                settings = f"{passes}, {fwhm_mm:g} mm filter"
            result.save(folder / method)
            scores.append(DemoScore(method, settings, _error(result.image.values, truth), result.misfits[0]))
            panels.append((f"{name}\n{settings}", f"error {scores[-1].error:.1%}", result.image))
        draw_comparison(folder / "comparison.png", truth, panels)
    return scores


def _simulate(header: Path) -> Subject:
    scanner, rng = find_scanner("horizon"), np.random.default_rng(0)
    geometry = replace(scanner.geometry(), planes=PLANES)
    subject = brain(geometry, rng, BrainSettings()).subject()
    protocol = Protocol(geometry, scanner.resolution_fwhm_mm, TRUES_PER_PLANE * PLANES, 0.3, 0.2)
    write_stir(header, subject.scan(protocol, rng).corrected)
    return subject


def _error(values: Array, truth: Image) -> float:
    return float(np.linalg.norm(values - truth.values) / np.linalg.norm(truth.values))


def _best_filter_mm(image: Image, truth: Image) -> float:
    return min(_FILTERS_MM, key=lambda fwhm_mm: _error(blur(image.values, fwhm_mm, image.voxel_mm), truth))

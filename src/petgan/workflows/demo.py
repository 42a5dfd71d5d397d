"""A simulated brain scan, written as Interfile, reconstructed by every method and compared with the truth."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from petgan.analysis.plots import draw_comparison
from petgan.core.geometry import Array
from petgan.core.image import Image
from petgan.core.progress import Progress, part
from petgan.core.scanners import find_scanner
from petgan.io.atomic import output_folder, read_json
from petgan.io.nifti import write_nifti
from petgan.io.scans.stir import write_stir
from petgan.io.sidecar import unlisted_files
from petgan.recon.methods import Fbp, Method, Osem
from petgan.recon.tuning import tune
from petgan.simulation.acquisition import Protocol
from petgan.simulation.brain import brain
from petgan.simulation.subjects import Subject
from petgan.workflows.reconstruct import engine, prepare, solve
from petgan.workflows.reconstruct_options import ReconstructOptions

PLANES = 81
TRUES_PER_PLANE = 300_000
_NAMES = {Method.FBP: "FBP", Method.OSEM: "OSEM", Method.OSEM_PSF: "OSEM-PSF", Method.GAN: "Modular GAN"}


@dataclass(frozen=True)
class DemoScore:
    """How one method did on the simulated scan."""

    method: Method
    settings: str
    error: float  # RMS of image minus truth, over the truth's RMS
    misfit: float


def demo(
    out: str | os.PathLike[str], overwrite: bool = False, device: str = "auto", progress: Progress | None = None
) -> list[DemoScore]:
    """Write the scan, its truth, a result folder for each method and `comparison.png`.

    The other methods get the iterations and filters that suit them best, chosen with the truth in hand.
    """
    common = ReconstructOptions(device=device, subject="demo", matrix=128)
    with output_folder(Path(out), overwrite, record="demo.json", unlisted=_unlisted) as folder:
        device, _ = engine(common)
        subject = _simulate(folder / "scan.hs")
        scan = prepare(folder / "scan.hs", common, methods=list(_NAMES))
        truth = subject.truth(scan.grid)
        write_nifti(folder / "truth.nii.gz", truth)
        scores, panels = [], []
        for number, (method, name) in enumerate(_NAMES.items(), 1):
            options, told = replace(common, method=method), part(progress, number / 5, (number + 1) / 5)
            settings = "nothing tuned"
            if isinstance(start := options.reconstructor(method), Fbp | Osem):
                best, _ = tune(
                    scan.frames.bed(0), scan.grid, start, truth.values[::-1], device
                )  # planes count footward
                options = options.updated(vars(best))
                passes = best.filter if method == Method.FBP else f"{best.subsets} x {best.iterations}"
                settings = f"{passes}, {f'{best.post_filter_mm:g} mm' if best.post_filter_mm else 'no'} filter"
            result = solve(scan, options, told)
            result.save(folder / method)
            scores.append(DemoScore(method, settings, _error(result.image.values, truth), result.misfits[0]))
            panels.append((f"{name}\n{settings}", f"error {scores[-1].error:.1%}", result.image))
        draw_comparison(folder / "comparison.png", truth, panels)
    return scores


def _unlisted(folder: Path) -> list[str]:
    if read_json(folder / "gan/image.json").get("Subject") != "demo":
        return []
    results = [f"{method}/{name}" for method in _NAMES for name in unlisted_files(folder / method)]
    return [*results, "scan.hs", "scan.s", "truth.nii.gz", "comparison.png"]


def _simulate(header: Path) -> Subject:
    scanner, rng = find_scanner("horizon"), np.random.default_rng(0)
    geometry = replace(scanner.geometry(), planes=PLANES)
    subject = brain(geometry, rng).subject()
    protocol = Protocol(geometry, scanner.resolution_fwhm_mm, TRUES_PER_PLANE * PLANES, 0.3, 0.2)
    write_stir(header, subject.scan(protocol, rng).corrected)
    return subject


def _error(values: Array, truth: Image) -> float:
    return float(np.linalg.norm(values - truth.values) / np.linalg.norm(truth.values))

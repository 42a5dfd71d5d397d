"""A simulated brain, as a scanner's raw export, reconstructed by every method and compared with the truth."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from petgan.analysis.plots import draw_comparison
from petgan.core.data import ProjectionData
from petgan.core.geometry import Array
from petgan.core.image import Image, ascending, scanner_affine
from petgan.core.progress import Progress, part
from petgan.io.atomic import output_folder, read_json
from petgan.io.images.registry import read_image
from petgan.io.nifti import write_nifti
from petgan.io.scans.options import LoadOptions
from petgan.io.sidecar import unlisted_files
from petgan.operators.resampling import resample
from petgan.recon.methods import Fbp, Method, Osem
from petgan.recon.tuning import tune
from petgan.simulation.run import simulate
from petgan.simulation.settings import ScannerSettings, SimulateOptions
from petgan.workflows.reconstruct import engine, prepare, solve
from petgan.workflows.reconstruct_options import ReconstructOptions

PLANES, TRUES = 31, 1_200_000  # a short mCT, so that the photons take seconds to follow
_BINS = 160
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
    """Write the raw scan, its truth, a result folder for each method and `comparison.png`.

    The other methods get the iterations and filters that suit them best, chosen with the truth in hand.
    """
    with output_folder(Path(out), overwrite, record="demo.json", unlisted=_unlisted) as folder:
        raw = folder / "raw"
        load = LoadOptions(norm=raw / "scan.n", mu_map=raw / "mu_map.nii.gz")
        common = ReconstructOptions(device=device, subject="demo", matrix=128, load=load)
        device, _ = engine(common)
        scanner = ScannerSettings("mct", planes=PLANES, bins=_BINS)
        simulate(
            "brain",
            raw,
            SimulateOptions(list_mode=True, counts=TRUES, scanner=scanner),
            progress=part(progress, 0, 0.2),
        )
        scan = prepare(raw / "scan.l", common, methods=list(_NAMES))
        first = scan.frames.bed(0)
        assert isinstance(first, ProjectionData)
        shape = first.geometry.planes, scan.grid.matrix, scan.grid.matrix
        affine = scanner_affine(shape, scan.grid.pixel_mm, first.geometry.plane_mm, first.info)
        on_scanner_axes = resample(read_image(raw / "truth.nii.gz"), shape, affine)
        truth = ascending(on_scanner_axes)
        write_nifti(folder / "truth.nii.gz", truth)
        scores, panels = [], []
        for number, (method, name) in enumerate(_NAMES.items(), 1):
            options, told = replace(common, method=method), part(progress, number / 5, (number + 1) / 5)
            settings = "nothing tuned"
            if isinstance(start := options.reconstructor(method), Fbp | Osem):
                data = scan.frames.scan.rebinned(first) if start.needs_stack else first
                best, _ = tune(data, scan.grid, start, on_scanner_axes.values, device)
                options = options.updated(vars(best))
                passes = best.filter if isinstance(best, Fbp) else f"{best.subsets} x {best.iterations}"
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


def _error(values: Array, truth: Image) -> float:
    return float(np.linalg.norm(values - truth.values) / np.linalg.norm(truth.values))

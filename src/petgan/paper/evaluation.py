"""`petgan paper`: run the experiments and write their report."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from petgan import __version__
from petgan.analysis.paired import arrange, pair_by_region, write_comparisons
from petgan.analysis.plots import plot_metric
from petgan.analysis.regions.atlas import REGIONS
from petgan.core.device import choose_device
from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.image import Image
from petgan.core.progress import Progress
from petgan.io.atomic import check_folder, output_folder
from petgan.io.images.registry import read_image
from petgan.io.report import figure_uri, pixels_uri, write_json, write_report
from petgan.io.tables import write_table
from petgan.networks.weights import load_weights
from petgan.paper import experiments, tables
from petgan.paper.experiments import FULL, QUICK, TRUTH, Bench, Outcome
from petgan.paper.options import PaperOptions
from petgan.paper.tables import Table
from petgan.recon.methods import Reconstructor
from petgan.simulation.anatomy import Tissue

FORMAT_VERSION = 1
_LAST_BRAINWEB_LABEL = 11
_EXPERIMENTS = {
    "table1": (experiments.brains, tables.table_1),
    "figure5": (experiments.artefacts, tables.figure_5),
    "table2": (experiments.phantom, tables.table_2),
    "table3": (experiments.heads, tables.table_3),
}


@dataclass(frozen=True)
class Section:
    tables: list[Table]
    tuned: Table
    gallery: dict[str, dict[str, str]]  # pictures by scan, then method


def evaluate_paper(
    output: Path | str, *, overwrite: bool = False, progress: Progress | None = None, **choices: Any
) -> dict[str, Section]:
    """Redo the paper's Tables 1 to 3 and Figures 5 and 8 on simulated scans, and write the report to `output`.

    The other keywords are the fields of `PaperOptions`. Of `brainweb`, the first label maps by name are taken.
    """
    options, output = PaperOptions(**choices), Path(output)
    design, device = QUICK if options.quick else FULL, choose_device(options.device)
    check_folder(output, overwrite)
    files = _label_files(options.brainweb)[: design.subjects] if options.brainweb else []
    if files:
        design = replace(design, brains=min(design.brains, len(files)), subjects=len(files))
    model, maps = load_weights(options.weights, options.sha256, device), [_label_map(file) for file in files]
    scans = design.brains + len(design.noise_levels) + 2 * len(design.turns_deg) + 1 + design.subjects
    done, report = itertools.count(1), progress or (lambda _: None)
    bench = Bench(design, model, device, options.seed, maps, lambda: report(next(done) / scans))
    outcomes, sections = {}, {}
    with output_folder(output, overwrite, record="paper.json") as folder:
        for name, (run, tabulate) in _EXPERIMENTS.items():
            outcomes[name] = outcome = run(bench)
            gallery = {scan: _pictures(slices) for scan, slices in outcome.pictures.items()}
            sections[name] = Section(tabulate(outcome.rows), tables.tuned_settings(outcome), gallery)
        _write(folder, bench, [file.name for file in files], outcomes, sections)
    return sections


def _label_files(folder: Path) -> list[Path]:
    names = (".nii", ".nii.gz")
    files = sorted(p for p in folder.glob("[!.]*") if p.name.lower().endswith(names))
    if len(files) < 2:
        raise PetganError(
            f"{folder}: holds {len(files)} NIfTI file(s), and paired tests need at least 2 brains. "
            "Give `brainweb` a folder of BrainWeb's discrete anatomical models, converted to NIfTI."
        )
    return files


def _label_map(path: Path) -> Image:
    image = read_image(path)
    labels: np.ndarray = image.values.clip(0, _LAST_BRAINWEB_LABEL).astype(np.uint8)  # a quarter of the memory
    if not (np.array_equal(labels, image.values) and (labels == Tissue.GREY).any() and (labels == Tissue.WHITE).any()):
        raise PetganError(
            f"{path}: is not a BrainWeb label map, with whole numbers from 0 to {_LAST_BRAINWEB_LABEL}, "
            "grey matter as 2 and white matter as 3. Move it out of the folder."
        )
    return replace(image, values=labels)


def _settings(methods: dict[str, Reconstructor]) -> dict[str, object]:
    return {name: {"method": m.method} | {key: getattr(m, key) for key in m.declared()} for name, m in methods.items()}


def _pictures(slices: dict[str, Array]) -> dict[str, str]:
    """One square crop and one scale for all methods, with activity dark."""
    truth = slices[TRUTH]
    half = min(int(np.abs(np.argwhere(truth > 0) - len(truth) / 2).max()) + 3, len(truth) // 2)
    box = (slice(len(truth) // 2 - half, len(truth) // 2 + half),) * 2
    top = 1.5 * np.percentile(truth[truth > 0], 90)
    return {name: pixels_uri((255 * (1 - s[box] / top).clip(0, 1)).astype(np.uint8)) for name, s in slices.items()}


def _write(
    folder: Path, bench: Bench, brainweb: list[str], outcomes: dict[str, Outcome], sections: dict[str, Section]
) -> None:
    for name, outcome in outcomes.items():
        write_table(folder / f"{name}.csv", outcome.rows)
        if name != "figure5":
            paired = pair_by_region(outcome.rows) if name == "table2" else outcome.rows
            write_comparisons(folder / f"{name}_tests.csv", tables.one_tailed(paired))
    record = {
        "version": FORMAT_VERSION,
        "petgan": __version__,
        "simulated": True,
        "weights": {"name": bench.model.name, "preset": bench.model.preset, "sha256": bench.model.sha256},
        "seed": bench.seed,
        "brainweb": brainweb,
        "design": bench.design,
        "settings": {name: {scan: _settings(m) for scan, m in o.settings.items()} for name, o in outcomes.items()},
    }
    write_json(folder / "paper.json", record)
    regional = outcomes["table3"]
    assert regional.overlay is not None
    write_report(
        folder / "report.html",
        "paper.html",
        **sections,
        bench=bench,
        quick=bench.design.slab == QUICK.slab,
        brainweb=brainweb,
        constants=experiments,
        figure8=figure_uri(plot_metric(arrange(regional.rows), "cnr", REGIONS)),
        overlay=pixels_uri(regional.overlay),
    )

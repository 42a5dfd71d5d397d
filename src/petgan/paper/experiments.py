"""The four experiments: each simulates scans, reconstructs them by every method, and measures the images."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from petgan.analysis.nema.measure import analyse
from petgan.analysis.nema.spheres import locate
from petgan.analysis.points import crop
from petgan.analysis.quality import METRICS, match, slice_quality
from petgan.analysis.regions import measure as regions
from petgan.analysis.regions.atlas import REGIONS, atlas_labels, atlas_template
from petgan.analysis.regions.overlay import ATLAS_CUTS, draw_overlay
from petgan.analysis.regions.registration import RegistrationError, find_head, mean_head, register
from petgan.core.errors import PetganError
from petgan.core.geometry import STILL, Array, Grid, Pose, SinogramGeometry
from petgan.core.image import Image, to_patient
from petgan.core.scanners import find_scanner
from petgan.core.sinogram import Sinogram
from petgan.corrections.motion.turn import undo_poses
from petgan.io.tables import WHOLE, Row
from petgan.networks.weights import Model
from petgan.recon.methods import Fbp, Gan, Osem, OsemPsf, Reconstructor
from petgan.recon.run import reconstruct
from petgan.recon.tuning import tune
from petgan.simulation.acquisition import Protocol
from petgan.simulation.brain import brain
from petgan.simulation.settings import BrainSettings, Orientation
from petgan.simulation.subjects import Subject, nema

GAN, MODULE_1, TRUTH, TUNED, KNOWN_TURN = "Modular GAN", "Module 1", "Truth", " tuned", ", turn known"
NEMA_RATIO = 8.0
RANDOMS_FRACTION, SCATTER_FRACTION = 0.4, 0.3
CLINICAL_FILTER_MM = 4.0
_METHODS: dict[str, Fbp | Osem | Gan] = {
    "FBP": Fbp(post_filter_mm=CLINICAL_FILTER_MM),
    "OSEM": Osem(iterations=4, subsets=14, post_filter_mm=CLINICAL_FILTER_MM),
    "OSEM-PSF": OsemPsf(iterations=4, subsets=14, post_filter_mm=CLINICAL_FILTER_MM),
    MODULE_1: Gan(modules=1),
    GAN: Gan(),
}
_BRAINS = (
    BrainSettings(lesions=2, level_mm=0),
    BrainSettings(lesions=2, level_mm=30),
    BrainSettings(lesions=2, orientation=Orientation.CORONAL),
    BrainSettings(lesions=2, orientation=Orientation.SAGITTAL, level_mm=20),
)
_HORIZON = find_scanner("horizon")


@dataclass(frozen=True)
class Design:
    """The size of the evaluation. Counts are trues in each plane."""

    slab: SinogramGeometry  # the paper's simulation
    scanner: SinogramGeometry
    psf_fwhm_mm: float
    brains: int = 4
    slab_counts: float = 3e5
    noise_levels: tuple[float | None, ...] = (None, 3e6, 3e4)
    turns_deg: tuple[float, ...] = (2, 5, 10)
    phantom_counts: float = 1e6
    subjects: int = 5
    head_counts: float = 4e5


FULL = Design(SinogramGeometry(9, 252, 256, 1.0, 1.0), _HORIZON.geometry(), _HORIZON.resolution_fwhm_mm)
QUICK = Design(
    slab=SinogramGeometry(3, 70, 64, 4.0, 4.0),
    scanner=SinogramGeometry(32, 56, 100, 5.0, 4.0),
    psf_fwhm_mm=6.0,
    brains=2,
    slab_counts=1e5,
    noise_levels=(None,),
    turns_deg=(10,),
    subjects=2,
)


@dataclass
class Outcome:
    rows: list[Row] = field(default_factory=list)
    settings: dict[str, dict[str, Reconstructor]] = field(default_factory=dict)  # by scan, then method
    pictures: dict[str, dict[str, Array]] = field(default_factory=dict)  # the middle slice, likewise
    overlay: np.ndarray | None = None


@dataclass(frozen=True)
class Bench:
    design: Design
    model: Model
    device: str
    seed: int
    label_maps: Sequence[Image]  # none: the brains come from the atlas
    scan_done: Callable[[], None]

    def rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream])

    def brain(self, number: int, geometry: SinogramGeometry, settings: BrainSettings) -> Subject:
        label_map = self.label_maps[number] if self.label_maps else None
        return brain(geometry, self.rng(0, number), settings, label_map).subject()

    def clinical(self, geometry: SinogramGeometry, counts: float) -> Protocol:
        return Protocol(geometry, self.design.psf_fwhm_mm, counts * geometry.planes, RANDOMS_FRACTION, SCATTER_FRACTION)

    def run(
        self, outcome: Outcome, scan: str, subject: Subject, sinogram: Sinogram, width_mm: float, methods: Sequence[str]
    ) -> dict[str, Image]:
        """The truth and every method's image. Classical methods come twice: clinical, and tuned on this scan."""
        geometry, chosen = sinogram.geometry, outcome.settings.setdefault(scan, {})
        grid = Grid(2 * math.ceil(width_mm / geometry.bin_mm / 2), geometry.bin_mm)
        volumes = {TRUTH: subject.on_grid(grid)}
        psf_fwhm_mm, told = sinogram.info.resolution_fwhm_mm or 0.0, "" if sinogram.poses == STILL else KNOWN_TURN
        for name in methods:
            method, data = _METHODS[name].updated({"psf_fwhm_mm": psf_fwhm_mm}), sinogram
            chosen[name + told] = method
            if isinstance(method, Gan):
                method = replace(method, network=self.model)
                if told:  # as `--correct motion` does; OSEM models the rotation exactly
                    data = undo_poses(replace(sinogram, poses=STILL), sinogram.poses, psf_fwhm_mm)
            volumes[name + told] = reconstruct(data, grid, method, self.device).values
            if not isinstance(method, Gan):
                tuned = name + TUNED + told
                chosen[tuned], volumes[tuned] = tune(sinogram, grid, method, volumes[TRUTH], self.device)
        images = {name: to_patient(v, grid.pixel_mm, geometry.plane_mm, sinogram.info) for name, v in volumes.items()}
        middles = {name: image.values[geometry.planes // 2].copy() for name, image in images.items()}
        outcome.pictures.setdefault(scan, {}).update(middles)
        self.scan_done()
        return images


def _slice_rows(subject: str, region: str, images: dict[str, Image]) -> list[Row]:
    """The paper scores single slices. These are means over the middle third of the slab."""
    third = len(images[TRUTH].values) // 3
    truth, rows = crop(images[TRUTH], (slice(third, -third), slice(None), slice(None))), []
    for method, image in images.items():
        if method != TRUTH:
            slices = slice_quality(match(image, truth))
            rows += [Row(subject, method, region, m, float(np.mean([s[m] for s in slices]))) for m in METRICS]
    return rows


def brains(bench: Bench) -> Outcome:
    """Table 1: slices of brains with lesions, with Poisson noise and no blur or attenuation."""
    outcome, geometry = Outcome(), bench.design.slab
    protocol = Protocol(geometry, trues=bench.design.slab_counts * geometry.planes)
    for number, settings in enumerate(_BRAINS[: bench.design.brains]):
        subject, name = bench.brain(number, geometry, settings), f"b{number + 1}"
        sinogram = subject.scan(protocol, bench.rng(1, number), attenuating=False).sinogram
        images = bench.run(outcome, name, subject, sinogram, 256, ("FBP", "OSEM", MODULE_1, GAN))
        outcome.rows += _slice_rows(name, WHOLE, images)
    return outcome


def artefacts(bench: Bench) -> Outcome:
    """Figure 5: the first brain at other count levels, and with the head turned for half of the scan."""
    outcome, design = Outcome(), bench.design
    subject = bench.brain(0, design.slab, _BRAINS[0])
    cases: dict[str, tuple[float | None, tuple[Pose, ...]]]
    cases = {f"{n:,.0f} trues a slice" if n else "no noise": (n, STILL) for n in design.noise_levels}
    for turn in design.turns_deg:
        cases[f"turn of {turn:g} degrees"] = design.slab_counts, (Pose(0.5), Pose(0.5, math.radians(turn)))
    for number, (name, (counts, poses)) in enumerate(cases.items()):
        protocol = Protocol(design.slab, trues=counts and counts * design.slab.planes, poses=poses)
        sinogram = subject.scan(protocol, bench.rng(2, number), attenuating=False).sinogram
        images = bench.run(outcome, name, subject, sinogram, 256, ("FBP", "OSEM", MODULE_1, GAN))
        if poses != STILL:
            images |= bench.run(outcome, name, subject, replace(sinogram, poses=poses), 256, ("OSEM", GAN))
        outcome.rows += _slice_rows("b1", name, images)
    return outcome


def phantom(bench: Bench) -> Outcome:
    """Table 2: the NEMA body phantom with four hot and two cold spheres. All methods share the regions."""
    outcome, scanner = Outcome(), bench.design.scanner
    geometry = replace(scanner, planes=2 * math.ceil(28 / scanner.plane_mm) + 1)
    subject = nema(geometry, (NEMA_RATIO,) * 4 + (0, 0))
    sinogram = subject.scan(bench.clinical(geometry, bench.design.phantom_counts), bench.rng(3)).sinogram
    images = bench.run(outcome, "NEMA", subject, sinogram, 328, ("OSEM", "OSEM-PSF", GAN))
    placement = locate(images.pop(TRUTH))
    for method, image in images.items():
        for sphere in analyse(image, NEMA_RATIO, placement, edition=2012).spheres:
            figures = {"contrast_percent": sphere.contrast_percent, "variability_percent": sphere.variability_percent}
            figures |= {"cnr": sphere.cnr} if sphere.hot else {}
            outcome.rows += [Row("NEMA", method, f"{sphere.diameter_mm:g} mm", *item) for item in figures.items()]
    return outcome


def heads(bench: Bench) -> Outcome:
    """Table 3 and Figure 8: regions of whole heads, registered to the atlas as `stats roi` does it."""
    outcome, geometry, labels = Outcome(), bench.design.scanner, atlas_labels()
    protocol = bench.clinical(geometry, bench.design.head_counts)
    for number in range(bench.design.subjects):
        subject, name = bench.brain(number, geometry, BrainSettings()), f"P{number + 1}"
        sinogram = subject.scan(protocol, bench.rng(4, number)).sinogram
        images = bench.run(outcome, name, subject, sinogram, 240, ("FBP", "OSEM", "OSEM-PSF", GAN))
        truth = images.pop(TRUTH)
        try:
            registration = register(mean_head([find_head(image) for image in images.values()]), atlas_template())
        except RegistrationError as error:
            raise PetganError(
                f"Subject {name} could not be registered to the atlas: {error}. "
                "Check that `brainweb` holds whole brains, and that `weights` reconstruct one."
            ) from error
        placed = regions.place(labels, truth, registration)
        placed = {name: placed[name] for name in (*REGIONS, regions.BACKGROUND)}
        true = regions.measure(truth, placed, None, None)
        for method, image in images.items():
            results = regions.measure(image, placed, None, regions.BACKGROUND)
            for region in REGIONS:
                bias = 100 * (results[region]["mean"] / true[region]["mean"] - 1)
                outcome.rows += [Row(name, method, region, "cnr", results[region]["cnr"])]
                outcome.rows += [Row(name, method, region, "bias_percent", bias)]
            rrmse = np.linalg.norm(image.values - truth.values) / np.linalg.norm(truth.values)
            outcome.rows.append(Row(name, method, WHOLE, "rrmse", float(rrmse)))
        if outcome.overlay is None:
            outcome.overlay = draw_overlay(images[GAN], labels, registration, ATLAS_CUTS)
    return outcome

"""How well the artefact corrections work, on simulated brains. Prints Markdown tables.

    python benchmarks/artefacts.py turns given frames attenuation cold raw --labels subject04.nii.gz
    python benchmarks/artefacts.py figures -o docs/images

Without --labels the brain comes from the atlas, on which the GAN was trained. Errors are relative RMS against the
truth at the reference pose, in absolute units, without the three planes at each end.
"""

import argparse
import math
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from artefact_figures import Column, draw
from harness import heading, row

import petgan
from petgan.core.data import ProjectionData
from petgan.core.geometry import Grid, Pose
from petgan.core.scanners import find_scanner
from petgan.core.segments import Layout
from petgan.core.sinogram import Correction, Sinogram
from petgan.corrections.artefacts import correct
from petgan.corrections.motion.blind import find_turn
from petgan.corrections.motion.moving import Moving
from petgan.corrections.rebinning import rebin
from petgan.corrections.settings import CorrectionOptions, Turn
from petgan.io.images.registry import read_image
from petgan.operators.blur import blur
from petgan.operators.rigid import Move
from petgan.recon.methods import METHODS, Gan, Method, OsemPsf
from petgan.recon.run import reconstruct
from petgan.recon.tuning import tune
from petgan.simulation.acquisition import Protocol
from petgan.simulation.brain import ball_depth, brain
from petgan.simulation.defects import cut_cavities, cut_wedge
from petgan.simulation.subjects import from_images

SCANNER = find_scanner("horizon")
PSF_MM = SCANNER.resolution_fwhm_mm
GRID = Grid(128, 2.0)
MOTION, ATTENUATION = CorrectionOptions(motion=True), CorrectionOptions(attenuation=True)


class Bench:
    def __init__(self, labels, seed):
        self.labels, self.label_map = labels, read_image(labels) if labels else None
        self.seed, self.rng = seed, np.random.default_rng(seed)
        self.head = cache(self._head)

    def _head(self, planes):
        geometry = replace(SCANNER.geometry(), planes=planes, bins=200)
        return brain(geometry, np.random.default_rng(self.seed), label_map=self.label_map).subject()

    def scan(self, subject, trues_per_plane, degrees=0.0, share=0.3):
        poses = (Pose(1 - share), Pose(share, math.radians(degrees))) if degrees else (Pose(),)
        protocol = Protocol(subject.geometry, PSF_MM, trues_per_plane * subject.geometry.planes, 0.3, 0.25, poses)
        return subject.scan(protocol, self.rng.spawn(1)[0])

    def image(self, sinogram, method="GAN", subject=None):
        """A classical method gets the settings that bring it nearest to `subject`."""
        if method == "GAN":
            return reconstruct(sinogram, GRID, Gan(psf_fwhm_mm=PSF_MM)).values
        rival = OsemPsf(psf_fwhm_mm=PSF_MM) if method == "OSEM-PSF" else METHODS[Method(method.lower())]()
        return tune(sinogram, GRID, rival, subject.on_grid(GRID))[1]

    def error(self, sinogram, subject):
        truth = subject.on_grid(GRID)[3:-3]
        return float(np.linalg.norm(self.image(sinogram)[3:-3] - truth) / np.linalg.norm(truth))

    def frames(self, planes, moves, trues_per_plane, seconds=None):
        """A frame at each pose, corrected for its own attenuation, and the subject at the first."""
        seconds = seconds or [60.0] * len(moves)
        geometry = self.head(planes).geometry
        subjects = list(from_images(*self.head(planes + 36).images(), geometry, moves))
        frames = []
        for n, subject in enumerate(subjects):
            frame = self.scan(subject, trues_per_plane * seconds[n] / sum(seconds)).corrected
            corrections = frame.info.corrections | {Correction.FRAME_LENGTH}
            info = replace(frame.info, frame_start_s=sum(seconds[:n]), duration_s=seconds[n], corrections=corrections)
            frames.append(replace(frame, info=info))
        return frames, subjects[0]


def fixed(frames, options):
    data = [ProjectionData(Layout.of_stack(f.geometry), f.info, f.statistics, lambda _, f=f: f.values) for f in frames]
    flat = partial(rebin, fore=False)
    found = correct(data, options, PSF_MM, flat)
    return replace(found, frames=[one.stack(flat) if isinstance(one, Moving) else flat(one) for one in found.frames])


def mean_of(frames):
    values = np.average([frame.values for frame in frames], 0, [frame.info.duration_s for frame in frames])
    return replace(frames[0], values=values.astype(np.float32))


def uncorrected(scan):
    values = (scan.prompts - scan.background) / np.float32(scan.sensitivity)
    return Sinogram(values, scan.protocol.geometry)


def turns(bench, _):
    """Twenty random turns in one sinogram, estimated blind."""
    subject, rng, ratios = bench.head(25), np.random.default_rng([bench.seed, 1]), []
    heading("Trues a plane", "Turn", "Share", "Found", "Error after / before")
    for trues in np.repeat([1e5, 4e5, 8e5, 3e6], 5):
        degrees, share = rng.uniform(2, 15) * rng.choice([-1, 1]), rng.uniform(0.1, 0.45)
        moved = bench.scan(subject, trues, degrees, share).corrected
        evidence = find_turn(moved.values, moved.geometry)
        found, ratio = "nothing", 1.0
        if evidence.convincing:
            found = f"{math.degrees(evidence.pose.turn_rad):.1f}, {evidence.pose.share:.0%}"
            ratio = bench.error(fixed([moved], MOTION).frames[0], subject) / bench.error(moved, subject)
            ratios.append(ratio)
        row(f"{trues:.0e}", f"{degrees:.1f}", f"{share:.0%}", found, f"{ratio:.3f}")
    low, high = min(ratios, default=1), max(ratios, default=1)
    print(f"\nCorrected {len(ratios)} of 20. Their error after / before: {low:.3f} to {high:.3f}.")


def given(bench, _):
    """One sinogram with the turn given, and estimated blind."""
    subject = bench.head(25)
    heading("Trues a plane", "Rotation, for 30 % of the scan", "Still", "Moved", "Added error removed: given", "Blind")
    for trues in (2e5, 8e5):
        still = bench.error(bench.scan(subject, trues).corrected, subject)
        for degrees in (5, -10, 15):
            moved = bench.scan(subject, trues, degrees).corrected
            before, removed = bench.error(moved, subject), []
            for options in (replace(MOTION, turns=(Turn(degrees, 0.3),)), MOTION):
                (result,) = fixed([moved], options).frames
                after = before if np.array_equal(result.values, moved.values) else bench.error(result, subject)
                removed.append(f"{(before - after) / (before - still):.0%}")
            row(f"{trues:.0e}", degrees, f"{still:.3f}", f"{before:.3f}", *removed)


def raw(bench, _):
    """List mode of a still head and of one with three poses, from the export to Bq/mL."""
    scanner = petgan.ScannerSettings("mct", planes=39, views=84, bins=128)
    still = petgan.SimulateOptions(scanner=scanner, labels=bench.labels, list_mode=True, counts=1.5e6, duration_s=120)
    heading("Head", "Map", "Motion corrected", "Total / true", "Error")
    with TemporaryDirectory() as home:
        for head, moves in (("still", ()), ("moving", ("4,-3,8,5,-4,3", "-5,2,-6,-3,6,-4"))):
            scan = Path(home, head)
            petgan.simulate("brain", scan, replace(still, rigid=moves))
            truth = read_image(scan / "truth.nii.gz").values[5:-5, 64:-64, 64:-64]
            for estimated, motion in [(False, False)] * bool(moves) + [(False, bool(moves)), (True, bool(moves))]:
                mu_map = None if estimated else scan / "mu_map.nii.gz"
                load = petgan.LoadOptions(norm=scan / "scan.n", mu_map=mu_map, mu_check=motion or not moves)
                options = petgan.ReconstructOptions(matrix=128, load=load, correct=CorrectionOptions(motion, estimated))
                image = petgan.reconstruct(scan / "scan.l", options).image.values[5:-5]
                figures = image.sum() / truth.sum(), np.linalg.norm(image - truth) / np.linalg.norm(truth)
                row(
                    head,
                    "estimated" if estimated else "true",
                    "yes" if motion else "no",
                    *(f"{x:.3f}" for x in figures),
                )


def frames(bench, _):
    """Six equal frames: one still, and five at random poses within 10 degrees and 10 mm on every axis."""
    heading(
        "Trues a plane, all frames",
        "Worst rotation error",
        "Worst shift error",
        "Still",
        "Moved",
        "Corrected",
        "Removed",
    )
    for trues in (1e5, 8e5):
        draws = np.random.default_rng([bench.seed, int(trues)]).uniform(-10, 10, (5, 2, 3))
        moves = [Move(), *(Move(tuple(degrees), tuple(shift)) for degrees, shift in draws)]
        series, subject = bench.frames(45, moves, trues)
        result = fixed(series, MOTION)
        misses = np.abs(np.array([line[4:10] for line in result.trace[1:]]).reshape(draws.shape) - draws).max((0, 2))
        scans = (bench.scan(subject, trues).corrected, mean_of(series), result.frames[0])
        still, before, after = (bench.error(scan, subject) for scan in scans)
        errors = (f"{error:.3f}" for error in (still, before, after))
        row(
            f"{trues:.0e}",
            f"{misses[0]:.2f} deg",
            f"{misses[1]:.2f} mm",
            *errors,
            f"{(before - after) / (before - still):.0%}",
        )


def attenuation(bench, _):
    """Regional bias is the 99th percentile over the brain, after a 24 mm blur of image and truth."""
    heading("Planes", "Attenuation", "Mean bias", "Regional bias", "Error")
    for planes in (25, 81):
        subject = bench.head(planes)
        scan, truth = bench.scan(subject, 4e5), subject.on_grid(GRID)
        voxel_mm = (subject.geometry.plane_mm, GRID.pixel_mm, GRID.pixel_mm)
        for name, options in (
            ("true", None),
            ("estimated", ATTENUATION),
            ("--no-skull", replace(ATTENUATION, skull=False)),
        ):
            image = bench.image(fixed([uncorrected(scan)], options).frames[0] if options else scan.corrected)
            coarse, true = (blur(volume, 24, voxel_mm) for volume in (image, truth))
            bias = coarse[true > 0.4] / true[true > 0.4] - 1
            error = np.linalg.norm((image - truth)[3:-3]) / np.linalg.norm(truth[3:-3])
            row(str(planes), name, f"{bias.mean():+.1%}", f"{np.percentile(np.abs(bias), 99):.1%}", f"{error:.3f}")


def with_defects(bench, planes):
    """The brain with cavities of 8, 12 and 16 mm and a wedge, and the inside of each, on the reconstruction's grid."""
    healthy, rng = bench.head(planes), np.random.default_rng([bench.seed, 2])
    (activity, _), regions = healthy.images(), {}
    cut, _ = cut_wedge(activity, 25, 10, rng)
    regions["wedge of 25 degrees"] = (cut.values == 0) & (activity.values > 0)
    for diameter in (16, 12, 8):
        cut, balls = cut_cavities(cut, 2, diameter, 10, rng)
        inside = regions[f"cavities of {diameter} mm"] = np.zeros(cut.values.shape, bool)
        for ball in balls:
            box, depth_mm = ball_depth(replace(ball, diameter_mm=0.6 * diameter), inside.shape, cut.affine_lps)
            inside[box] |= depth_mm > 0
    weights = {name: healthy.on_grid(GRID, region.astype(np.float32)) for name, region in regions.items()}
    return healthy, replace(healthy, activity=cut.values), weights


def cold(bench, _):
    """What is left in a cold region, as a share of the activity that was cut out. Cavities: their inner 60 %."""
    healthy, ill, weights = with_defects(bench, 17)
    heading("Trues a plane", "Method", *weights)
    for trues in (1e5, 8e5):
        scan = bench.scan(ill, trues).corrected
        for method in ("GAN", "OSEM-PSF"):
            image, truth = bench.image(scan, method, ill), healthy.on_grid(GRID)
            row(f"{trues:.0e}", method, *(f"{(image * w).sum() / (truth * w).sum():.0%}" for w in weights.values()))


def _column(bench, title, subject, sinogram, methods, corrected=None):
    images = {method: bench.image(sinogram, method, subject) for method in methods}
    if corrected:
        images["GAN, corrected"] = bench.image(corrected.frames[0])
    return Column(title, subject.on_grid(GRID), images)


def _clinical_columns(bench, per_minute=1e5):
    """Six still minutes, and then one in which the head takes three other poses."""
    moves = [Move(), Move((3, 0, 7), (4, 0, 2)), Move((-2, 3, -8), (-6, 2, 0)), Move((4, -2, 10), (7, -3, -3))]
    whole, subject = bench.frames(25, moves, 7 * per_minute, [360.0, 20.0, 20.0, 20.0])
    brief = bench.frames(25, moves, per_minute, [15.0] * 4)[0]
    raw, methods = uncorrected(bench.scan(subject, 6 * per_minute)), ("OSEM-PSF", "GAN")
    return [
        _column(bench, "A  6 min", subject, whole[0], methods),
        _column(bench, "A  1 min", subject, bench.scan(subject, per_minute).corrected, methods),
        _column(bench, "B  1 min, moving", subject, mean_of(brief), methods, fixed(brief, MOTION)),
        _column(bench, "B  7 min, 1 moving", subject, mean_of(whole), methods, fixed(whole, MOTION)),
        _column(bench, "C  attenuated", subject, raw, methods, fixed([raw], ATTENUATION)),
    ]


def _simulated_columns(bench):
    (healthy, ill, _), methods, columns = with_defects(bench, 17), ("FBP", "OSEM", "GAN"), []
    for title, trues in (("A  800k", 8e5), ("A  200k", 2e5), ("B  50k", 5e4)):
        columns.append(_column(bench, f"{title} trues", healthy, bench.scan(healthy, trues).corrected, methods))
    for degrees in (2, 5, 10):
        moved = bench.scan(healthy, 8e5, degrees).corrected
        undone = fixed([moved], replace(MOTION, turns=(Turn(degrees, 0.3),)))
        columns.append(_column(bench, f"C  {degrees} degrees", healthy, moved, methods, undone))
    return [*columns, _column(bench, "D  cavities, wedge", ill, bench.scan(ill, 8e5).corrected, methods)]


def figures(bench, out):
    """The paper's Figures 2 and 4."""
    out.mkdir(parents=True, exist_ok=True)
    draw(_clinical_columns(bench), out / "artefacts-figure-2.png")
    draw(_simulated_columns(bench), out / "artefacts-figure-4.png")


STUDIES = {study.__name__: study for study in (turns, given, frames, attenuation, cold, raw, figures)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--labels", type=Path, help="a BrainWeb label map with every tissue")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--out", type=Path, default=Path(), help="the folder for the figures")
    asked = parser.parse_args()
    bench = Bench(asked.labels, asked.seed)
    for name in asked.studies:
        print(f"\n## {name}\n\n{STUDIES[name].__doc__}")
        bench.rng = np.random.default_rng(asked.seed)
        STUDIES[name](bench, asked.out)


if __name__ == "__main__":
    main()

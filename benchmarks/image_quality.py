"""The GAN's error beside OSEM's, on simulated scans of objects that it was never trained on.

    python benchmarks/image_quality.py dose dose_3d --brainweb LABELS.nii.gz...
    python benchmarks/image_quality.py paper --brainweb LABELS.nii.gz...
    python benchmarks/image_quality.py unseen --images IMAGE...
    python benchmarks/image_quality.py ringing lesions maxima
    python benchmarks/image_quality.py uncertainty [--brainweb LABELS.nii.gz...]

The error is the RMS difference from the truth over the truth's RMS. The GAN gets only the corrected sinogram.
Tuned rivals get the raw counts with their exact corrections, and their best iteration count and Gaussian filter.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from harness import heading, row
from held_out import SEED as HELD_OUT_SEED
from scipy.ndimage import maximum_filter
from skimage.measure import block_reduce

from petgan.core.geometry import Grid, SinogramGeometry, centres_mm
from petgan.core.image import Image
from petgan.io.images.registry import read_image
from petgan.networks.weights import load_weights
from petgan.operators.base import boxed
from petgan.operators.blur import blur
from petgan.operators.resampling import resample
from petgan.recon.em import iterate
from petgan.recon.methods import Gan, Method, OsemPsf
from petgan.recon.run import reconstruct, solve
from petgan.recon.tuning import tune
from petgan.recon.volume import VolumeModel
from petgan.simulation.acquisition import Protocol, acquire
from petgan.simulation.subjects import water_map
from petgan.training.phantoms import GENERATORS
from petgan.training.volume_scans import scan_volume

# By BrainWeb label: air, fluid, grey, white, fat, muscle, skin, skull, vessels, around fat, dura, marrow.
BRAINWEB_UPTAKE = np.float32([0, 0, 4, 1, 0.2, 0.5, 0.5, 0.1, 0.6, 0.2, 0.2, 0.2])


@dataclass(frozen=True)
class Bench:
    """A scanner and its grid. Objects have voxels of half the size."""

    geometry: SinogramGeometry
    grid: Grid
    psf_fwhm_mm: float
    attenuated: bool

    @property
    def fine_mm(self):
        return np.array([self.geometry.plane_mm, self.grid.pixel_mm, self.grid.pixel_mm]) / 2

    @property
    def fine_shape(self):
        return 2 * self.geometry.planes, 2 * self.grid.matrix, 2 * self.grid.matrix

    def place(self, image):
        """The slab around the image's centre of activity, or around its hot spots if it has any."""
        smooth = blur(image.values, 12, image.voxel_mm)
        hot = smooth > 3 * np.percentile(smooth, 99)
        profiles = image.values.sum((0, 1)), image.values.sum((0, 2)), (hot if hot.any() else smooth).sum((1, 2))
        centre = image.affine_lps @ [*(np.average(np.arange(len(p)), weights=p) for p in profiles), 1]
        affine = np.diag([*self.fine_mm[::-1], 1])
        affine[:3, 3] = centre[:3] - (self.fine_mm * (np.array(self.fine_shape) - 1) / 2)[::-1]
        return resample(image, self.fine_shape, affine).values.clip(0)

    def distance_mm(self, centre_mm, axes=(0, 1, 2)):
        grid = np.ix_(*map(centres_mm, self.fine_shape, self.fine_mm))
        return np.broadcast_to(np.sqrt(sum((grid[a] - centre_mm[a]) ** 2 for a in axes)), self.fine_shape)

    def scan(self, activity, trues_per_plane, seed=0):
        """The acquisition and the truth."""
        trues = trues_per_plane and trues_per_plane * self.geometry.planes
        protocol = Protocol(self.geometry, self.psf_fwhm_mm, trues, 0.4 * self.attenuated)
        mu = water_map(Image(activity, np.diag([*self.fine_mm[::-1], 1]))).values if self.attenuated else None
        truth = activity.reshape(self.geometry.planes, 2, self.grid.matrix, 2, self.grid.matrix, 2).mean((1, 3, 5))
        return acquire(activity, self.fine_mm[2], protocol, np.random.default_rng(seed), mu), truth

    def image(self, scan, method, model=None, misstated_mm=0.0):
        chosen = Gan(network=model) if method == Method.GAN else OsemPsf()
        chosen = replace(chosen, psf_fwhm_mm=self.psf_fwhm_mm + misstated_mm)
        return reconstruct(scan.corrected, self.grid, chosen).values

    def tuned_error(self, scan, truth):
        return error(tune(scan.sinogram, self.grid, OsemPsf(psf_fwhm_mm=self.psf_fwhm_mm), truth)[1], truth)


CLINICAL = Bench(SinogramGeometry(24, 168, 200, 2.03, 2.0), Grid(176, 2.0), 4.4, True)
PAPER = Bench(SinogramGeometry(16, 252, 256, 1.0, 1.0), Grid(256, 1.0), 0.0, False)


def error(image, truth):
    return float(np.linalg.norm(image - truth) / np.linalg.norm(truth))


def brains(bench, paths):
    for path in paths:
        labels = read_image(path)
        yield path.name.split(".")[0], bench.place(replace(labels, values=BRAINWEB_UPTAKE[labels.values.astype("u1")]))


def dose(options, model):
    """How many times the counts tuned OSEM-PSF needs to match the GAN."""
    ladder, factors = 5e4 * 2.0 ** np.arange(9), []
    heading("Brain", "Trues a plane", "GAN", "Tuned OSEM-PSF", "Dose factor")
    for name, activity in brains(CLINICAL, options.brainweb):
        scans = [CLINICAL.scan(activity, counts) for counts in ladder]
        rival = np.array([CLINICAL.tuned_error(*pair) for pair in scans])
        for rung in (0, 2, 4):
            ours = error(CLINICAL.image(scans[rung][0], Method.GAN, model), scans[rung][1])
            factors.append(np.exp(np.interp(-ours, -rival, np.log(ladder))) / ladder[rung])
            row(name, f"{ladder[rung]:,.0f}", f"{ours:.3f}", f"{rival[rung]:.3f}", f"{factors[-1]:.1f}")
    print(f"\nDose factor: geometric mean {np.exp(np.log(factors).mean()):.2f}, lowest {min(factors):.2f}")


def dose_3d(options, model):
    """The same on a short 3D scanner with time of flight, whose corrections are exact. Both methods get its counts."""
    bench = replace(CLINICAL, geometry=replace(CLINICAL.geometry, planes=25), grid=Grid(120, 2.0))
    ladder, factors, voxel_mm = 2e4 * 4.0 ** np.arange(4), [], 2 * bench.fine_mm
    heading("Brain", "Timing, mm", "Trues a plane", "GAN", "Tuned OSEM-PSF", "Dose factor")
    for name, activity in brains(bench, options.brainweb):
        mu = water_map(Image(activity, np.diag([*bench.fine_mm[::-1], 1]))).values
        volumes = (activity, blur(activity, bench.psf_fwhm_mm, bench.fine_mm), mu)
        truth, seen, mu = (block_reduce(volume, 2, np.mean) for volume in volumes)
        ours, rival = [], []
        for counts in ladder:
            protocol = Protocol(bench.geometry, bench.psf_fwhm_mm, 2 * counts * bench.geometry.planes, 0.8)
            data, lattice = scan_volume(seen, mu, bench.grid, protocol, np.random.default_rng(HELD_OUT_SEED))
            scan, errors = VolumeModel(data, lattice, 14, bench.psf_fwhm_mm), []
            ours.append(error(solve(scan, Gan(network=model, psf_fwhm_mm=bench.psf_fwhm_mm)).values, truth))
            image = scan.start_image()
            while len(errors) < 3 or min(errors[-2:]) == min(errors):
                iterate(image, scan.subsets)
                values = lattice.on_grid(boxed(image, lattice).numpy() * scan.unit)
                errors.append(min(error(blur(values, mm, voxel_mm), truth) for mm in (0, 2, 2.5, 3, 3.5, 4, 5, 6)))
            rival.append(min(errors))
        for rung in (0, 1):
            factors.append(np.exp(np.interp(-ours[rung], -np.array(rival), np.log(ladder))) / ladder[rung])
            figures = f"{ours[rung]:.3f}", f"{rival[rung]:.3f}", f"{factors[-1]:.1f}"
            row(name, f"{scan.timing_fwhm_mm:.0f}", f"{ladder[rung]:,.0f}", *figures)
    print(f"\nDose factor: geometric mean {np.exp(np.log(factors).mean()):.2f}, lowest {min(factors):.2f}")


def paper(options, model):
    """The paper's simulation: 1 mm, with no blur and no attenuation."""
    heading("Brain", "Trues a plane", "GAN", "Tuned OSEM", "Ratio")
    for name, activity in brains(PAPER, options.brainweb):
        for counts in (2e5, 1e6):
            scan, truth = PAPER.scan(activity, counts)
            ours, rival = error(PAPER.image(scan, Method.GAN, model), truth), PAPER.tuned_error(scan, truth)
            row(name, f"{counts:,.0f}", f"{ours:.3f}", f"{rival:.3f}", f"{ours / rival:.2f}")


def unseen(options, model):
    """Both methods at their default settings. The first image also serves as a single plane."""
    images = {path.name.split(".")[0]: read_image(path) for path in options.images}
    objects = [(name, CLINICAL, CLINICAL.place(image)) for name, image in images.items()]
    objects.append(("point source", CLINICAL, np.float32(CLINICAL.distance_mm((3.5, 31.5, -48.5)) < 0.9)))
    single = replace(CLINICAL, geometry=replace(CLINICAL.geometry, planes=1))
    objects += [(f"{name}, one plane", single, single.place(image)) for name, image in list(images.items())[:1]]
    levels = {"20,000 trues a plane": 2e4, "200,000": 2e5, "5,000,000": 5e6, "No noise": None}
    heading("GAN / OSEM-PSF", *levels)
    for name, bench, activity in objects:
        cells = []
        for counts in levels.values():
            scan, truth = bench.scan(activity, counts)
            errors = (error(bench.image(scan, method, model), truth) for method in (Method.GAN, Method.OSEM_PSF))
            cells.append(" / ".join(f"{value:.3f}" for value in errors))
        row(name, *cells)


def lesions(_, model):
    """Faint 8 mm spheres in a body: the share that outshines all but two false spots a scan, and the contrast kept.

    OSEM-PSF gets the raw counts. For detection it gets its best iteration count, and each method its best smoothing.
    """
    bench, repeats = CLINICAL, 6
    voxel_mm, body = 2 * bench.fine_mm, np.float32(bench.distance_mm((0, 0, 0), (1, 2)) < 135)
    rings = [(r, a) for r, n in ((35, 5), (70, 10), (103, 14)) for a in np.arange(n) * 2 * np.pi / n]
    centres = [(9.0 * (-1) ** n, r * np.sin(a), r * np.cos(a)) for n, (r, a) in enumerate(rings)]
    nearest_mm = np.min([bench.distance_mm(centre) for centre in centres], 0)
    axes = np.ix_(*map(centres_mm, np.array(bench.fine_shape) // 2, voxel_mm))
    distances_mm = [np.sqrt(sum((a - c) ** 2 for a, c in zip(axes, centre, strict=True))) for centre in centres]
    cores = [distance_mm <= 4 for distance_mm in distances_mm]
    empty = (np.min(distances_mm, 0) > 12) & (np.hypot(*axes[1:]) < 120) & (np.abs(axes[0]) < 18)

    def found(images, fwhm_mm):
        smoothed = [blur(image, fwhm_mm, voxel_mm) for image in images]
        false = np.concatenate([image[empty & (image == maximum_filter(image, 5))] for image in smoothed])
        return np.mean([image[core].max() for image in smoothed for core in cores] > np.sort(false)[-2 * repeats - 1])

    heading("Trues a plane", "Ratio", "Found: GAN", "OSEM-PSF", "Contrast: GAN", "OSEM-PSF, 4 mm filter", "Unfiltered")
    for counts, ratio in ((1.5e5, 4), (6e5, 2.5)):
        scans = [bench.scan(body + np.float32(ratio - 1) * (nearest_mm < 4), counts, n)[0] for n in range(repeats)]
        ours = [bench.image(scan, Method.GAN, model) for scan in scans]
        methods = (OsemPsf(psf_fwhm_mm=bench.psf_fwhm_mm, iterations=n) for n in (1, 2, 4))
        rivals = [[reconstruct(scan.sinogram, bench.grid, method).values for scan in scans] for method in methods]
        shares = [max(found(i, mm) for i in runs for mm in (0, 4, 6, 8)) for runs in ([ours], rivals)]
        shown = (ours, [blur(image, 4, voxel_mm) for image in rivals[-1]], rivals[-1])
        kept = [np.median([image[core].mean() - 1 for image in i for core in cores]) / (ratio - 1) for i in shown]
        row(f"{counts:,.0f}", ratio, *(f"{100 * share:.0f} %" for share in shares), *(f"{k:.2f}" for k in kept))


def maxima(_, model):
    """The highest voxel in 3:1 spheres of 10 to 14 mm, over the true value, and its change between repeated scans."""
    bench, repeats, ratio = CLINICAL, 4, 3
    centres = [(0.7 * n - 7, r * np.sin(0.7 * n), r * np.cos(0.7 * n)) for r in (55, 100) for n in range(9)]
    spheres = [bench.distance_mm(centre) < 5 + n % 3 for n, centre in enumerate(centres)]
    activity = np.float32(bench.distance_mm((0, 0, 0), (1, 2)) < 135) + np.float32((ratio - 1) * sum(spheres))
    scans = [bench.scan(activity, 3e5, seed)[0] for seed in range(repeats)]
    heading("Method", "Median", "97th percentile", "Change between scans")
    for method, filter_mm in ((Method.GAN, 0), (Method.OSEM_PSF, 0), (Method.OSEM_PSF, 4)):
        images = [blur(bench.image(scan, method, model), filter_mm, 2 * bench.fine_mm) for scan in scans]
        peaks = np.array([[image[sphere[::2, ::2, ::2]].max() / ratio for sphere in spheres] for image in images])
        change = np.sqrt(np.log(peaks).var(0, ddof=1).mean())
        row(f"{method}, {filter_mm} mm filter", *(f"{p:.2f}" for p in np.percentile(peaks, (50, 97))), f"{change:.0%}")


def uncertainty(options, model):
    """Within the object: how often the error is within two deviations, and how much larger it is where they are."""
    bench, objects = replace(CLINICAL, grid=Grid(128, 2.0)), {}
    axes = list(map(centres_mm, bench.fine_shape, bench.fine_mm))
    for number, name in enumerate(("brain", "amyloid", "tau", "torso", "lesions", "inserts")):
        objects[name] = GENERATORS[name](axes, np.random.default_rng((HELD_OUT_SEED, number))).activity
    levels = (2e4, 2e5, 2e6)
    heading("Within two deviations / error in the least over the most certain quarter", *(f"{n:,.0f}" for n in levels))
    for name, activity in (objects | dict(brains(bench, options.brainweb))).items():
        cells = []
        for scan, truth in (bench.scan(activity, counts) for counts in levels):
            method = Gan(network=model, psf_fwhm_mm=bench.psf_fwhm_mm, uncertainty=True)
            estimate = reconstruct(scan.corrected, bench.grid, method)
            inside = blur(truth, 8, 2 * bench.fine_mm) > 0.2 * np.median(truth[truth > 0])
            errors, deviations = np.abs(estimate.values - truth)[inside], estimate.maps["uncertainty"][inside]
            sure, _, _, unsure = (np.sqrt(np.mean(e**2)) for e in np.array_split(errors[deviations.argsort()], 4))
            cells.append(f"{np.mean(errors < 2 * deviations):.1%} / {unsure / sure:.1f}")
        row(name, *cells)


def ringing(_, model):
    """The highest voxel in a cylinder and in its 4:1 spheres, over the true value, with the resolution misstated."""
    radius_mm, diameters_mm = CLINICAL.distance_mm((0, 3, -5), (1, 2)), (13, 17, 22, 28, 37)
    centres = [(0, 55 * np.sin(1.256 * k), 55 * np.cos(1.256 * k)) for k in range(5)]
    spheres = [CLINICAL.distance_mm(centre) < d / 2 for centre, d in zip(centres, diameters_mm, strict=True)]
    activity = np.float32(radius_mm < 105) + 3 * np.float32(sum(spheres))
    regions = [(radius_mm > 85, 1), *((sphere, 4) for sphere in spheres)]
    heading("Trues a plane", "Stated - true, mm", "Method", "Rim", *(f"{d} mm" for d in diameters_mm))
    for counts in (1e6, None):
        scan, _ = CLINICAL.scan(activity, counts)
        for misstated_mm in (-1, 0, 1):
            for method in (Method.GAN, Method.OSEM_PSF)[: 1 if counts else 2]:
                image = CLINICAL.image(scan, method, model, misstated_mm)
                excess = (image[region[::2, ::2, ::2]].max() / value - 1 for region, value in regions)
                level = f"{counts:,.0f}" if counts else "No noise"
                row(level, f"{misstated_mm:+}", method, *(f"{100 * e:+.0f} %" for e in excess))


if __name__ == "__main__":
    tables = {table.__name__: table for table in (dose, dose_3d, paper, unseen, ringing, lesions, maxima, uncertainty)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--brainweb", nargs="+", type=Path, default=[], help="label maps")
    parser.add_argument("--images", nargs="+", type=Path, default=[], help="activity images")
    parser.add_argument("--weights", help="the default is the shipped weights")
    arguments = parser.parse_args()
    for chosen in arguments.tables:
        tables[chosen](arguments, load_weights(arguments.weights))

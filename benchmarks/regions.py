"""How well `stats roi` places its regions: on a real FDG image that is moved or dimmed, and on BrainWeb's anatomy.

python benchmarks/regions.py --fdg FDG_IN_MNI_SPACE.nii.gz --brainweb FOLDER --tracers FOLDER
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from petgan.analysis.points import smooth
from petgan.analysis.regions.atlas import atlas_labels, atlas_template
from petgan.analysis.regions.measure import BACKGROUND, measure, place
from petgan.analysis.regions.registration import find_head, register
from petgan.core.image import Image
from petgan.io.images.registry import read_image
from petgan.operators.resampling import coarsened, resample, resample_like

SHAPE, VOXEL_MM = (100, 120, 120), 2.05
MIDDLE_LPS_MM = np.array([0, 18, 10])
LOBES = ("frontal", "parietal", "temporal", "cerebellum")
# By BrainWeb's tissues: none, fluid, grey, white, fat, muscle, skin, skull, vessels, connective, dura and marrow.
TRACERS = {
    "amyloid, negative": (0, 0, 0.5, 1, 0.3, 0.4, 0.4, 0.1, 0.4, 0.3, 0.3, 0.4),
    "amyloid, positive": (0, 0, 1.1, 1, 0.3, 0.4, 0.4, 0.1, 0.4, 0.3, 0.3, 0.4),
    "tau, off target": (0, 0.1, 0.6, 0.55, 0.4, 0.4, 0.4, 0.9, 0.5, 0.4, 1.5, 1.2),
    "striatal": (0, 0, 1, 0.8, 0.3, 0.4, 0.4, 0.1, 0.4, 0.3, 0.3, 0.4),
}


def scanned(image, angles_deg):
    """On an upright grid, with the head turned and the bed moved by 800 mm."""
    move, grid = np.eye(4), np.diag([VOXEL_MM] * 3 + [1])
    move[:3, :3] = Rotation.from_euler("xyz", angles_deg, degrees=True).as_matrix()
    move[:3, 3] = (0, 0, 800) - move[:3, :3] @ MIDDLE_LPS_MM
    grid[:3, 3] = (0, 0, 800) - VOXEL_MM * np.array(SHAPE[::-1]) / 2
    return resample(replace(image, affine_lps=move @ image.affine_lps), SHAPE, grid)


def means(image, measured=None):
    """The means of `measured`, or else of `image`, in the regions that are registered to `image`."""
    regions = place(atlas_labels(), image, register(find_head(image), atlas_template()))
    return {name: metrics["mean"] for name, metrics in measure(measured or image, regions, None, None).items()}


def stability(fdg):
    labels, plain = atlas_labels(), means(fdg)

    def changes(image):
        return {name: 100 * (mean / plain[name] - 1) for name, mean in means(image).items()}

    for axis, angles in zip("LPS", 15 * np.eye(3), strict=True):
        worst = max(map(abs, changes(scanned(fdg, angles)).values()))
        print(f"rotated 15 degrees about {axis} and moved: largest change {worst:.1f} %")
    numbers = np.max([resample_like(layer, fdg, labels=True).values for layer in labels.layers], axis=0)
    distance_mm, nearest = ndimage.distance_transform_edt(numbers == 0, fdg.voxel_mm, return_indices=True)
    widened = np.where(distance_mm <= 4, numbers[tuple(nearest)], 0)
    for number, lobe in labels.names.items():
        if lobe in LOBES:
            change = changes(replace(fdg, values=np.where(widened == number, 0.7 * fdg.values, fdg.values)))
            own = change.pop(lobe)
            worst = sorted(change, key=lambda name: -abs(change[name]))[:3]
            print(f"{lobe} dimmed by 30 %: {own:+.1f} %; then " + ", ".join(f"{n} {change[n]:+.1f} %" for n in worst))


def purity(folder):
    rng = np.random.default_rng(0)
    for path in sorted(folder.glob("*.nii*")):
        tissue, angles = read_image(path), rng.uniform(-1, 1, 3) * (30, 15, 20)
        tissue = Image(tissue.values[::2, ::2, ::2], tissue.affine_lps * (2, 2, 2, 1))  # 1 mm is fine enough
        grey, white = (scanned(replace(tissue, values=np.float32(tissue.values == n)), angles) for n in (2, 3))
        image = smooth(replace(grey, values=grey.values + white.values / 4), 5.0)
        noisy = replace(image, values=np.float32(rng.poisson(10 * image.values.clip(0))))
        print(f"{path.name}: the background is {means(noisy, white)[BACKGROUND]:.0%} white matter")


def tracers(folder):
    """The striatum is the grey matter in and beside the atlas's."""
    for path in sorted(folder.glob("*.nii*")):
        tissue = read_image(path)
        tissue = Image(tissue.values[::2, ::2, ::2].astype(int), tissue.affine_lps * (2, 2, 2, 1))
        atlas = resample_like(atlas_labels().layers[0], tissue, labels=True).values
        striatum = ndimage.binary_dilation(np.isin(atlas, (1, 2)), iterations=2) & (tissue.values == 2)
        for name, levels in TRACERS.items():
            values = np.float32(levels)[tissue.values]
            values[striatum] *= 6 if name == "striatal" else 1
            head, found = coarsened(smooth(replace(tissue, values=values), 5.0), 2.0), []
            for seed, angles in enumerate([(0, 0, 0), (15, -8, 20)]):
                image = scanned(head, angles)
                counts = np.random.default_rng(seed).poisson(20 * image.values.clip(0))
                found.append(np.array(list(means(replace(image, values=np.float32(counts)), image).values())))
            print(f"{path.name}, {name}: rotation changes a mean by {np.abs(found[1] / found[0] - 1).max():.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fdg", type=Path, help="an FDG image in MNI space")
    parser.add_argument("--brainweb", type=Path, help="a folder of BrainWeb label maps, as NIfTI")
    parser.add_argument("--tracers", type=Path, help="such a folder, to try four other tracers on")
    arguments = parser.parse_args()
    if arguments.fdg:
        stability(read_image(arguments.fdg))
    if arguments.brainweb:
        purity(arguments.brainweb)
    if arguments.tracers:
        tracers(arguments.tracers)

"""Time and memory for whole TOF sinograms of an mCT and a Vision, as 16-bit counts with their delayeds.

Each holds the prompts from a body 340 mm wide. A halo like uncorrected scatter fills the field, so that no
voxel and no bin is skipped: the worst case. The files take 2.6 GB, and are read from the page cache.
"""

import sys
from pathlib import Path

from harness import PETGAN, heading, measure, parser, row, run, workspace
from scanner_data import braces, write_header

DISTINCT_PLANES = 60  # the object is the same in every plane, so the noise may repeat
# The model number, bins, views, bin size, ring radius, segment table, TOF bins, their width and the timing's deviation.
SCANNERS = {
    "mCT": (1104, 400, 168, 2.036, 434.3, [109, 97, 97, 75, 75, 53, 53, 31, 31], 13, 46.84, 36.9),
    "Vision": (1208, 520, 50, 1.65, 417.0, [159, 139, 139, 101, 101, 63, 63, 25, 25], 33, 21.47, 13.6),
}


def make(work, name, prompts):
    import numpy as np
    from scipy.special import ndtr

    model, bins, views, bin_mm, radius_mm, table, tof_bins, tof_mm, sigma_mm = SCANNERS[name]
    randoms = 0.35 * prompts
    s_mm, along_mm = radius_mm * np.sin((np.arange(bins) - bins // 2) * bin_mm / radius_mm), np.arange(-340, 341, 4.0)
    distance_mm = np.hypot(s_mm[:, None], along_mm)
    activity = (distance_mm < 170) + 0.1 * np.exp(-0.5 * (distance_mm / 200) ** 2)
    index, planes, random = np.arange(tof_bins), sum(table), np.random.default_rng(0)
    gap_mm = np.where(index % 2, (index + 1) // 2, -index // 2)[:, None] * tof_mm - along_mm
    trues = (ndtr((gap_mm + tof_mm / 2) / sigma_mm) - ndtr((gap_mm - tof_mm / 2) / sigma_mm)) @ activity.T
    means = ((prompts - randoms) * trues / trues.sum() + randoms / trues.size) / (planes * views)
    with (work / f"{name}-{prompts:.0f}.s").open("wb") as file:
        for mean in (*means, np.full(bins, randoms / (planes * views * bins))):
            distinct = random.poisson(mean, (DISTINCT_PLANES, views, bins)).astype("<i2")
            distinct[np.arange(planes) % DISTINCT_PLANES].tofile(file)
    keys = {
        "!originating system": model,
        "%SMS-MI header name space": "sinogram subheader",
        "number format": "signed integer",
        "!number of bytes per pixel": 2,
        **{f"matrix size[{axis}]": size for axis, size in enumerate((bins, views, planes), 1)},
        "%segment table": braces(table),
        "%number of TOF time bins": tof_bins,
        "number of scan data types": 2,
        "scan data type description[1]": "prompts",
        "scan data type description[2]": "randoms",
        "data offset in bytes[2]": 2 * tof_bins * planes * views * bins,
    }
    write_header(work / f"{name}-{prompts:.0f}.s.hdr", keys)


def main():
    arguments = parser(__doc__, 1)
    arguments.add_argument("--methods", default="gan,osem-psf")
    arguments.add_argument("--prompts", type=float, default=6e7)
    given = arguments.parse_args()
    prompts = given.prompts
    with workspace(given.work) as work:
        heading("Sinogram", "Method", "Seconds", "CPU seconds", "Peak MB")
        for name in SCANNERS:
            if not (work / f"{name}-{prompts:.0f}.s.hdr").exists():
                run([sys.executable, Path(__file__).resolve(), "--make", name, prompts], work)
            for method in given.methods.split(","):
                command = [
                    *PETGAN,
                    "reconstruct",
                    f"{name}-{prompts:.0f}.s",
                    "-o",
                    "out",
                    "--method",
                    method,
                    "--device",
                    "cpu",
                ]
                row(name, method, *measure(command, work, given.repeats).cells)


if __name__ == "__main__":
    make(Path(), sys.argv[2], float(sys.argv[3])) if sys.argv[1:2] == ["--make"] else main()

"""Write the benchmarks' scans: make_scans.py FOLDER head|body PLANES FRAMES LAST_SEED.

They are attenuated, with randoms and scatter, and then corrected, as e7-tools would write them. A stack of more than
81 planes repeats the object along the axis. Each seed gives other noise and, for heads, one of four individuals.
"""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from harness import PSF_FWHM_MM

from petgan.core.geometry import SinogramGeometry
from petgan.core.sinogram import Sinogram
from petgan.io.scans.stir import write_stir
from petgan.simulation.acquisition import Protocol
from petgan.simulation.brain import brain
from petgan.simulation.subjects import nema

FULL = SinogramGeometry(planes=81, views=140, bins=360, plane_mm=2.025, bin_mm=2.05)
TRUES_PER_PLANE = 400_000


@cache
def expected(kind, planes, individual):
    """The mean counts, at one count a plane, with their corrections."""
    geometry, rng = replace(FULL, planes=planes), np.random.default_rng(individual)
    subject = nema(geometry, fine_mm=2) if kind == "body" else brain(geometry, rng, fine_mm=2).subject()
    return subject.scan(Protocol(geometry, PSF_FWHM_MM, None, 0.3, 0.2), rng).sinogram


def noisy(kind, planes, seed, rng):
    mean = expected(kind, min(planes, FULL.planes), seed % 4 * (kind == "head"))
    scale = TRUES_PER_PLANE * mean.geometry.planes / (mean.values - mean.background).sum()
    parts = [
        replace(mean, values=(rng.poisson(scale * mean.values.clip(0)) / scale).astype(np.float32)).corrected
        for _ in range(0, planes, FULL.planes)
    ]
    return Sinogram(np.concatenate(parts)[:planes], replace(FULL, planes=planes), mean.info)


def write(header, kind, planes, frames, seed):
    rng = np.random.default_rng(seed)
    write_stir(header, noisy(kind, planes, seed, rng))
    if frames > 1:
        with header.with_suffix(".s").open("ab") as file:
            for _ in range(1, frames):
                noisy(kind, planes, seed, rng).values.tofile(file)
        keys = [f"number of time frames := {frames}"]
        for n in range(frames):
            keys += [f"image relative start time (sec)[{n + 1}] := {60 * n}", f"image duration (sec)[{n + 1}] := 60"]
        text = header.read_text(encoding="utf-8")
        header.write_text(text.replace("number of time frames := 1", "\n".join(keys)), encoding="utf-8")


if __name__ == "__main__":
    folder, kind, (planes, frames, last_seed) = Path(sys.argv[1]), sys.argv[2], map(int, sys.argv[3:])
    for seed in range(last_seed + 1):
        if not (header := folder / f"{kind}-{planes}x{frames}-{seed}.hs").exists():
            write(header, kind, planes, frames, seed)

"""The full job as whole processes, beside STIR and beside ASTRA's matrix with a SciPy loop.

A noisy scan of 81 planes x 140 views x 360 bins goes to 256 x 256 x 81, with OSEM at 14 subsets x 4 iterations.
petgan writes DICOM, NIfTI, the sidecar and the preview; the peers write one raw volume. The peers' times do not depend
on the object, so they run on the head only. A peer that is not installed is left out.
"""

import subprocess
import sys

import stir_peer
from harness import CORES, HERE, METHODS, PSF_FWHM_MM, heading, measure, parser, reconstruct, row, scan, workspace

BIN_MM = 2.05


def peer_commands(asked, header):
    """(peer, method, command, environment) for each run."""
    if "stir" in asked.parts:
        if stir := stir_peer.find(asked.stir):
            for method in ("fbp", "osem", "osem-psf"):
                yield "STIR", method, *stir_peer.command(stir, method, header, BIN_MM / asked.pixel_size)
        else:
            print("STIR is not on PATH; give --stir.", file=sys.stderr)
    if "astra" in asked.parts:
        if subprocess.run([asked.astra_python, "-c", "import astra"], capture_output=True, check=False).returncode:
            print("astra-toolbox cannot be imported; give --astra-python.", file=sys.stderr)
            return
        script = [asked.astra_python, HERE / "astra_osem.py", header.with_suffix(".s"), asked.planes, asked.pixel_size]
        for threads in sorted({1, CORES}):
            for method, fwhm_mm in (("osem", 0), ("osem-psf", PSF_FWHM_MM)):
                name = "ASTRA + SciPy" + f", {threads} threads" * (threads > 1)
                yield name, method, [*script, fwhm_mm, threads, f"astra-{method}.v"], {}


def compare(ours, peers):
    """Each peer's time over petgan's. The GAN stands beside their OSEM and OSEM-PSF."""
    names = list(dict.fromkeys(name for name, _ in peers))
    heading("petgan", "Against", *(f"{name} / petgan" for name in names))
    for (kind, method), timing in ours.items():
        for rival in ("osem", "osem-psf") if method == "gan" else (method,):
            theirs = (peers.get((name, rival)) for name in names)
            row(f"{method}, {kind}", rival, *(f"{t.wall_s / timing.wall_s:.1f}" if t else "" for t in theirs))


def main():
    arguments, parts = parser(__doc__, repeats=3), ("head", "body", "stir", "astra")
    arguments.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments.add_argument("--peer-repeats", type=int, default=1, help="but STIR's FBP follows --repeats")
    arguments.add_argument("--planes", type=int, default=81, help="an odd number; fewer make a quick trial")
    arguments.add_argument("--pixel-size", type=float, default=BIN_MM, help="mm, for every program")
    arguments.add_argument("--stir", help="STIR's installation folder, if its programs are not on PATH")
    arguments.add_argument("--astra-python", default=sys.executable, help="a Python that has astra-toolbox")
    asked, ours, peers = arguments.parse_args(), {}, {}
    with workspace(asked.work) as work:
        heading("Program", "Method", "Object", "Wall, s", "CPU, s", "Peak memory, MB")
        row(
            "import torch",
            "",
            "",
            *measure([sys.executable, "-c", "import os, torch; os._exit(0)"], work, asked.repeats).cells,
        )
        for kind in (part for part in asked.parts if part in parts[:2]):
            for method in asked.methods:
                command = [*reconstruct(method, scan(work, kind, asked.planes)), "--pixel-size", asked.pixel_size]
                ours[kind, method] = measure(command, work, asked.repeats)
                row("petgan", method, kind, *ours[kind, method].cells)
        for name, method, command, env in peer_commands(asked, scan(work, "head", asked.planes)):
            if method in asked.methods or (method != "fbp" and "gan" in asked.methods):
                peers[name, method] = measure(
                    command, work, asked.repeats if method == "fbp" else asked.peer_repeats, env
                )
                row(name, method, "head", *peers[name, method].cells)
    if ours and peers:
        compare(ours, peers)


if __name__ == "__main__":
    main()

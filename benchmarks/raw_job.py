"""The raw job: mCT list mode, a .n norm and an attenuation map to DICOM, with scatter.

It times the whole process for each method, then one OSEM iteration beside parallelproj's and STIR's, and compares
the two projectors on a smooth object. Both peers come from conda-forge (`libparallelproj` and `stir`).
"""

import statistics
import subprocess
import time

import parallelproj_peer
import stir_peer
from harness import HERE, PETGAN, heading, measure, parser, row, run, workspace

PEER_EVENTS = 500_000  # parallelproj's time is in proportion to the events, so a sample of whole views is scaled


def raw_scan(work, kind, trues):
    folder = work / f"raw-{kind}-{trues}"
    if not folder.exists():
        run([*PETGAN, "simulate", kind, "-o", folder, "--list-mode", "--scanner", "mct", "--counts", trues], work)
    return folder


def whole_processes(work, scans, repeats):
    heading("Scan", "Method", "Seconds", "CPU seconds", "Peak MB")
    for name, folder in scans.items():
        files = folder / "scan.l", "--norm", folder / "scan.n", "--mu-map", folder / "mu_map.nii.gz"
        for method in ("gan", "osem-psf", "fbp"):
            command = [*PETGAN, "reconstruct", *files, "-o", "out", "--method", method, "--device", "cpu"]
            row(name, method, *measure(command, work, repeats).cells)


def iterations(name, folder, library, repeats):
    import numpy as np
    import torch

    import petgan
    from petgan.core.geometry import Grid
    from petgan.operators.base import boxed
    from petgan.recon.em import iterate
    from petgan.recon.volume import VolumeModel, lattice_of, system_for

    options = petgan.LoadOptions(norm=folder / "scan.n", mu_map=folder / "mu_map.nii.gz")
    data = petgan.open_scan(folder / "scan.l", options).data()
    layout, geometry = data.layout, data.geometry
    lattice = lattice_of(data, Grid(256, 2.0))
    model, system = VolumeModel(data, lattice, 14, 4.4), system_for(layout, lattice, 14, "cpu", False)
    image, ours = model.start_image(), []
    for _ in range(repeats):
        start = time.perf_counter()
        iterate(image, model.subsets)
        ours.append(time.perf_counter() - start)
    if not library:
        return row(name, f"{statistics.median(ours):.2f}", "", "", "")

    # The peer gets the same box of voxels, and only the non-empty bins that can see it, in the order that suits it.
    listed = sum(len(subset.counts) for subset in model.subsets)
    addresses = np.unique(np.concatenate([part.addresses for part in data.events()]))
    timing, plane, view, radial = np.unravel_index(
        addresses, (len(layout.tof.centres_mm), layout.planes, *geometry.shape[1:])
    )
    seen = np.isin(timing, system.tof_bins) & (radial >= system.bins.start) & (radial < system.bins.stop)
    seen &= np.isin(view, np.arange(geometry.views)[:: max(listed // PEER_EVENTS, 1)])
    chosen = np.flatnonzero(seen)[np.lexsort((plane[seen], radial[seen], view[seen]))]
    timing, plane, view, radial = (index[chosen] for index in (timing, plane, view, radial))
    ends = parallelproj_peer.end_points(
        layout, system.planes.difference[plane], system.planes.middle[plane], view, radial
    )
    middle_mm = [(np.mean(r) - (lattice.grid.matrix - 1) / 2) * 2.0 for r in lattice.box[::-1]]
    ends = [end - np.float32([*middle_mm, 0]) for end in ends]
    peer = parallelproj_peer.ListMode(library, layout, lattice.voxel_mm[::-1], ends, timing)

    z_mm = (np.arange(geometry.planes) - (geometry.planes - 1) / 2) * geometry.plane_mm
    squares = ((lattice.xy_mm - (12, -8)) ** 2).sum(1)[:, None] + (z_mm - 15) ** 2
    smooth = torch.from_numpy(np.exp(-squares / (2 * 25**2)).astype("f4"))
    volume, theirs = np.ascontiguousarray(boxed(smooth, lattice).numpy().T), []
    for _ in range(repeats):
        start = time.perf_counter()
        wanted = peer.forward(volume)
        peer.back(wanted + 1, volume.shape)
        theirs.append((time.perf_counter() - start) * listed / len(chosen))
    found, rows = np.zeros_like(wanted), np.searchsorted(system.tof_bins, timing)
    for projector in system.subsets:
        own = view % system.count == projector.views.start
        if own.any():
            lines = projector.forward(smooth).numpy()
            found[own] = lines[rows[own], plane[own], view[own] // system.count, radial[own] - system.bins.start]
    ours, theirs = statistics.median(ours), statistics.median(theirs)
    difference = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    return row(name, f"{ours:.2f}", f"{theirs:.1f}", f"{theirs / ours:.0f}x", f"{difference:.2%}")


def main():
    arguments = parser(__doc__, 3)
    arguments.add_argument("--peers", help="the conda environment that holds STIR and libparallelproj")
    arguments.add_argument("--trues", default="10M")
    arguments.add_argument("--parts", default="processes,iterations,stir")
    given = arguments.parse_args()
    with workspace(given.work) as work:
        scans = {name: raw_scan(work, kind, given.trues) for name, kind in (("Head", "brain"), ("Body", "nema"))}
        if "processes" in given.parts:
            whole_processes(work, scans, given.repeats)
        if "iterations" in given.parts:
            heading("One OSEM iteration", "petgan, s", "parallelproj, s", "Ratio", "RMS difference of the projectors")
            for name, folder in scans.items():
                iterations(name, folder, parallelproj_peer.find(given.peers), given.repeats)
        if "stir" in given.parts and (stir := stir_peer.find(given.peers)):
            config = {"STIR_CONFIG_DIR": str(next(stir.glob("share/STIR-*/config")))}
            printed = subprocess.check_output([stir / "bin/python", HERE / "stir_tof.py"], env=config, text=True)
            print(f"\nSTIR, one iteration on the head's grid: {float(printed.split()[-1]):.0f} s")


if __name__ == "__main__":
    main()

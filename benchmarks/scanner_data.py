"""Full-size scanner data as whole processes: an mCT TOF sinogram, mMR list mode, and FORE beside STIR's.

    python benchmarks/scanner_data.py --stir STIR_FOLDER

The scans are simulated balls, and take 3 GB of disk. They are read from the page cache.
"""

import sys
from pathlib import Path

import stir_peer
from harness import PETGAN, heading, measure, parser, row, run, workspace

EVENTS = 300_000_000  # about those of a 15-minute brain scan
MCT_SEGMENTS = [(-5, 5), *((sign * low, sign * (low + 10))[::sign] for low in (6, 17, 28, 39) for sign in (-1, 1))]
MCT_PLANES = [109, 97, 97, 75, 75, 53, 53, 31, 31]
BALLS = (((0, 10, 0), 95, 1.0), ((50, -20, 30), 12, 4.0), ((-40, 45, -25), 8, 4.0))
HALO = ((0, 0, 0), 300, 0.02)  # in place of scatter, which fills the field of a real raw scan
FORE_PARAMETERS = """Rebin projdata Parameters :=
rebinning type := FORE
FORE Parameters :=
input file := mct.hs
output filename prefix := stir-fore
Smallest angular frequency := 2
Smallest transaxial frequency := 2
Index for consistency := 2
Delta max for small omega := 5
maximum absolute segment number to process := 4
End FORE Parameters :=
End :=
"""


def write_header(path, keys):
    path.write_text("".join(f"{key} := {value}\n" for key, value in {"!INTERFILE": "", **keys}.items()), "utf-8")


def braces(values):
    return "{" + ",".join(map(str, values)) + "}"


def mct_segment(low, high, planes):
    """Line integrals of the balls, and each plane's pairs of real rings."""
    import numpy as np

    s = np.float32(434.3 * np.sin(np.pi * (np.arange(400) - 200) / 672))
    phi = np.float32(np.arange(168) * np.pi / 168 + np.pi / 672)[:, None]
    middle = np.float32(np.arange(planes) - planes // 2)[:, None, None] * 2.027
    slope, total = (low + high) / 2 * 2.027 / np.sqrt(434.3**2 - s**2), 0
    for (x, y, z), radius, value in (*BALLS, HALO):
        across, along = s - x * np.cos(phi) - y * np.sin(phi), x * np.sin(phi) - y * np.cos(phi)
        miss = across**2 + (middle - z - slope * along) ** 2 / (1 + slope**2)
        total += 2 * value * np.sqrt(np.maximum(radius**2 - miss, 0))
    real = [ring for ring in range(55) if ring % 14 != 13]
    pairs = np.bincount([a + b for a in real for b in real if low <= b - a <= high], minlength=109)
    return np.float32(total), pairs[54 - planes // 2 : 55 + planes // 2, None, None]


def mct_gaps():
    """The share of each bin's two crystal pairs that are real."""
    import numpy as np

    view, t = np.arange(336)[:, None], np.arange(400) - 200
    real = ((view + t // 2) % 14 != 13) & ((view - (t + 1) // 2) % 14 != 13)
    return np.float32(real.reshape(168, 2, 400).mean(1))


def make_mct(work):
    """13 TOF blocks and a randoms block under a Siemens header, and the exact line integrals under STIR's."""
    import numpy as np

    random = np.random.default_rng(0)
    exact, pairs = map(
        np.concatenate, zip(*(mct_segment(*d, n) for d, n in zip(MCT_SEGMENTS, MCT_PLANES, strict=True)), strict=True)
    )
    exact.tofile(work / "mct.s")
    efficiency = np.float32(pairs) * mct_gaps()
    prompts = np.int16(random.poisson((0.006 * exact + 0.05) * efficiency))
    tof = random.integers(13, size=exact.shape, dtype="u1")
    with (work / "tof.s").open("wb") as file:
        for index in range(13):
            (prompts * (tof == index)).tofile(file)
        np.int16(random.poisson(0.05 * efficiency)).tofile(file)
    keys = {
        "!originating system": 1104,
        "%SMS-MI header name space": "sinogram subheader",
        "number format": "signed integer",
        "!number of bytes per pixel": 2,
        **{f"matrix size[{axis}]": size for axis, size in enumerate((400, 168, 621), 1)},
        "%segment table": braces(MCT_PLANES),
        "%number of TOF time bins": 13,
        "number of scan data types": 14,
        **{f"scan data type description[{n}]": "prompts" if n < 14 else "randoms" for n in range(1, 15)},
    }
    write_header(work / "tof.s.hdr", keys)
    axes = ("tangential coordinate", 400), ("view", 168), ("axial coordinate", braces(MCT_PLANES)), ("segment", 9)
    keys = {
        "!imaging modality": "PT",
        "name of data file": "mct.s",
        "originating system": "Siemens mCT",
        "!type of data": "PET",
        "imagedata byte order": "LITTLEENDIAN",
        "!PET data type": "Emission",
        "applied corrections": "{None}",
        "!number format": "float",
        "!number of bytes per pixel": 4,
        "number of dimensions": 4,
        **{f"matrix axis label [{n}]": label for n, (label, _) in enumerate(axes, 1)},
        **{f"!matrix size [{n}]": size for n, (_, size) in enumerate(axes, 1)},
        "minimum ring difference per segment": braces(low for low, _ in MCT_SEGMENTS),
        "maximum ring difference per segment": braces(high for _, high in MCT_SEGMENTS),
        "!END OF INTERFILE": "",
    }
    write_header(work / "mct.hs", keys)


def make_list_mode(work):
    """Events spread evenly over all 354 million addresses, the worst case for the cache. One in five is delayed."""
    import numpy as np

    random, per_ms = np.random.default_rng(0), 500
    with (work / "mmr.l").open("wb") as file:
        for second in range(EVENTS // per_ms // 1000):
            words = random.integers(4084 * 252 * 344, size=(1000, per_ms + 1), dtype="<u4")
            words[:, 1 + per_ms // 5 :] += 1 << 30
            words[:, 0] = (1 << 31) + 1000 * second + np.arange(1000)
            words.tofile(file)
    keys = {"!originating system": 2008, "%SMS-MI header name space": "PETLINK bin address", "%axial compression": 1}
    write_header(work / "mmr.l.hdr", keys | {"%number of projections": 344, "%number of views": 252})


def main():
    arguments = parser(__doc__, repeats=1)
    arguments.add_argument("--stir", help="STIR's installation folder, if its programs are not on PATH")
    options = arguments.parse_args()
    with workspace(options.work) as work:
        if not (work / "mmr.l.hdr").exists():
            run([sys.executable, Path(__file__).resolve(), "make"], work)

        def petgan(*words):
            return measure([*PETGAN, *words, "--overwrite"], work, options.repeats)

        heading("mCT TOF sinogram, 14 x 621 x 168 x 400, to DICOM", "Wall, s", "CPU, s", "Peak, MB")
        for method in ("gan", "osem"):
            row(method, *petgan("reconstruct", "tof.s", "-o", "out", "--method", method, "--device", "cpu").cells)

        heading(f"{EVENTS:,} list-mode events, imported", "Wall, s", "CPU, s", "Peak, MB", "Million events a second")
        for way in ("ssrb", "fore"):
            timing = petgan("import", "mmr.l", "-o", "imported.h5", "--rebin", way)
            row(f"--rebin {way}", *timing.cells, f"{EVENTS / timing.wall_s / 1e6:.0f}")

        heading("FORE of 621 x 168 x 400, file to file", "Wall, s", "CPU, s", "Peak, MB")
        row("petgan", *petgan("import", "mct.hs", "-o", "fore.hs", "--rebin", "fore").cells)
        if stir := stir_peer.find(options.stir):
            (work / "fore.par").write_text(FORE_PARAMETERS, encoding="utf-8")
            env = {"STIR_CONFIG_DIR": str(next(stir.glob("share/STIR-*/config"), ""))}
            row("STIR", *measure([stir / "bin/rebin_projdata", "fore.par"], work, 1, env).cells)


if __name__ == "__main__":
    if sys.argv[1:] == ["make"]:  # in a process of its own, since a child's peak memory starts from its parent's
        make_mct(Path.cwd())
        make_list_mode(Path.cwd())
    else:
        main()

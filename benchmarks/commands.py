"""Every command and API call on a small input, a usual one and one ten times that size, as whole processes.

The shapes are not the full job's. Each cell gives the process's wall seconds, then in brackets the seconds inside the
API function that does the work, then the peak memory.

    small     15 planes x 96 views x 128 bins of 3 mm, or one image of 4 mm voxels
    usual     an mCT's 109 x 168 x 400, not arc-corrected, or one image on that grid
    tenfold   ten such frames, or ten such images

Commands that take neither a scan nor an image name their three sizes.
"""

import random
import shutil
import sys

from harness import HERE, METHODS, PETGAN, heading, measure, parser, row, run, workspace

SIZES = ("small", "usual", "tenfold")
SMALL = "--planes 15 --views 96 --bins 128 --bin-size 3 --plane-spacing 3"
USUAL = "--scanner mct --not-arc-corrected"
SHAPES = (SMALL, USUAL, f"{USUAL} --frames 10x5min")
WHOLE = ("--planes 45 --views 96 --bins 128 --bin-size 4 --plane-spacing 4", USUAL)  # analyses need the whole object
FEW_EXAMPLES = "--set data.first_examples=2 --set data.validation_examples=1"

# Label: the API function, and the command for each size. {scan}, {brains}, {truth}, {phantoms} and {table} are inputs.
JOBS = {
    "--help": (None, [None, "petgan --help", None]),
    "demo": ("demo", [None, "petgan demo -o out", None]),
    "info": ("describe_file", ["petgan info {scan}"] * 3),
    **{
        f"reconstruct, {method}": ("reconstruct_cohort", [f"petgan reconstruct {{scan}} -o out --method {method}"] * 3)
        for method in METHODS
    },
    "import": ("import_scan", ["petgan import {scan} -o out/scan.h5"] * 3),
    "reorganise": ("reorganise_scan", ["petgan reorganise {scan} -o out/scan.h5"] * 3),
    "simulate brain": ("simulate", [f"petgan simulate brain -o out {shape}" for shape in SHAPES]),
    "simulate-artefacts (tenfold: ten cases)": (
        "simulate_artefacts",
        [
            f"petgan simulate-artefacts {{truth}} -o out {cases} --counts 20M"
            for cases in (f"{SMALL} --motion 8", f"{USUAL} --motion 8", f"{USUAL} --motion 1,2,3,4,5,6,7,8,9,10")
        ],
    ),
    "nema analyse": ("analyse_nema", ["petgan nema analyse {phantoms} --ratio 8 -o out"] * 3),
    "stats roi": ("measure_regions", ["petgan stats roi {brains} -o out/table.csv"] * 3),
    "stats quality": ("measure_quality", ["petgan stats quality {brains} --truth {truth} -o out/table.csv"] * 3),
    "stats compare (5, 50, 500 subjects)": (
        "compare_methods",
        ["petgan stats compare {table} --reference osem -o out"] * 3,
    ),
    "paper (small: --quick)": ("evaluate_paper", ["petgan paper -o out --quick", "petgan paper -o out", None]),
    "dataset (5, 50, 500 images)": ("build_dataset", [f"petgan dataset -o out --count {n}" for n in (5, 50, 500)]),
    "train, from 3 examples (2, 5, 50 steps)": (
        "train",
        [f"petgan train fine-tune -o out --steps {n} {FEW_EXAMPLES}" for n in (2, 5, 50)],
    ),
    "weights verify": ("load_weights", [None, "petgan weights verify compact", None]),
    "petgan.reconstruct, in memory": ("reconstruct", ["{scan}"] * 3),
    "petgan.load_scan, one frame": ("load_scan", ["{scan}"] * 3),
    "petgan.read_image": ("read_image", ["{truth}", "{truth}", None]),
}
SLOW = ("paper (small: --quick)", "usual")  # minutes, so only with --only


class Inputs:
    """What the braces in a command stand for, made when first needed."""

    def __init__(self, work, size):
        self.work, self.size = work, SIZES.index(size)

    def __getitem__(self, name):
        return getattr(self, name)()

    def scan(self):
        return f"{self._made(f'scan-{self.size}', f'simulate brain {SHAPES[self.size]}')}/sinogram.hs"

    def truth(self):
        return f"{self._whole('brain')}/truth.nii.gz"

    def brains(self):
        return self._images("brain")

    def phantoms(self):
        return self._images("nema")

    def table(self):
        rng, name = random.Random(0), f"table-{self.size}.csv"
        lines = (
            f"s{subject},{method},region {region},{metric},{rng.gauss(10, 1)}\n"
            for subject in range(5 * 10**self.size)
            for method in METHODS
            for region in range(7)
            for metric in ("mean", "cnr")
        )
        (self.work / name).write_text("subject,method,region,metric,value\n" + "".join(lines), encoding="utf-8")
        return name

    def _whole(self, kind):
        return self._made(f"{kind}-{min(self.size, 1)}", f"simulate {kind} {WHOLE[min(self.size, 1)]}")

    def _images(self, kind):
        scan = self._whole(kind)
        image = self._made(f"{scan}-osem", f"reconstruct {scan}/sinogram.hs --method osem --post-filter 4")
        names = [f"{scan}-copy-{n}.nii.gz" for n in range(10 if self.size == 2 else 1)]
        for name in names:
            shutil.copy(self.work / image / "image.nii.gz", self.work / name)
        return " ".join(names)

    def _made(self, folder, command):
        if not (self.work / folder).exists():
            run([*PETGAN, *command.split(), "-o", folder], self.work)
        return folder


def cell(function, command, work, repeats):
    words, note = command.split(), work / "call-time.txt"
    note.unlink(missing_ok=True)
    process = [sys.executable, HERE / "timed_call.py", function, *words] if function else [*PETGAN, *words[1:]]
    try:
        timing = measure(process, work, repeats)
    except RuntimeError as error:  # the other rows are still worth having
        print(error, file=sys.stderr)
        return "failed"
    inside = f" ({note.read_text(encoding='utf-8')})" if note.exists() else ""
    return f"{timing.wall_s:.2f} s{inside}, {timing.peak_mb:.0f} MB"


def main():
    arguments = parser(__doc__, repeats=1)
    arguments.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    arguments.add_argument("--only", nargs="+", metavar="START", help="only the rows whose labels start like this")
    asked = arguments.parse_args()
    with workspace(asked.work) as work:
        heading("Command", "API function", *map(str.title, asked.sizes))
        for label, (function, commands) in JOBS.items():
            if asked.only and not label.startswith(tuple(asked.only)):
                continue
            cells = []
            for size in asked.sizes:
                command = commands[SIZES.index(size)] if asked.only or (label, size) != SLOW else None
                cells.append(command and cell(function, command.format_map(Inputs(work, size)), work, asked.repeats))
            if any(cells):
                row(label, f"`{function}`" if function else "", *(text or "" for text in cells))


if __name__ == "__main__":
    main()

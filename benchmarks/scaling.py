"""How time and memory grow: a cohort, ten times the planes, and ten times the frames, from the full job's head."""

from harness import METHODS, heading, measure, parser, reconstruct, row, scan, workspace


def cohort(asked, work):
    scan(work, "head", asked.planes, seed=asked.scans - 1)
    scans = [scan(work, "head", asked.planes, seed=seed) for seed in range(asked.scans)]
    counts = (1, min(5, asked.scans), asked.scans)
    heading(
        "Method", *(f"{n} scans, s" for n in counts), "Each further scan, s", *(f"Peak for {n}, MB" for n in counts)
    )
    for method in asked.methods:
        timings = [measure(reconstruct(method, *scans[:count]), work, asked.repeats) for count in counts]
        further_s = (timings[-1].wall_s - timings[0].wall_s) / (asked.scans - 1)
        row(method, *(t.cells[0] for t in timings), f"{further_s:.2f}", *(t.cells[2] for t in timings))


def tenfold(asked, work, what, planes, frames):
    heading("Method", "Usual, s", f"Ten times the {what}, s", "Ratio", "Usual peak, MB", "Tenfold peak, MB")
    scans = scan(work, "head", asked.planes), scan(work, "head", planes, frames)
    for method in asked.methods:
        usual, large = (measure(reconstruct(method, header), work, asked.repeats) for header in scans)
        row(
            method, usual.cells[0], large.cells[0], f"{large.wall_s / usual.wall_s:.1f}", usual.cells[2], large.cells[2]
        )


def main():
    arguments, parts = parser(__doc__, repeats=1), ("cohort", "planes", "frames")
    arguments.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=("gan", "fbp"))
    arguments.add_argument("--planes", type=int, default=81, help="fewer make a quick trial")
    arguments.add_argument("--scans", type=int, default=20, help="in the cohort")
    asked = arguments.parse_args()
    with workspace(asked.work) as work:
        if "cohort" in asked.parts:
            cohort(asked, work)
        if "planes" in asked.parts:
            tenfold(asked, work, "planes", 10 * asked.planes, 1)
        if "frames" in asked.parts:
            tenfold(asked, work, "frames", asked.planes, 10)


if __name__ == "__main__":
    main()

"""The time to simulate a full brain, and what the corrections add to its reconstruction. Whole processes."""

from harness import PETGAN, heading, measure, parser, reconstruct, row, run, workspace

CASES = {
    "attenuation": "--counts 65M --attenuate",
    "motion": "--counts 65M --motion 12",  # plain enough to be found blind, and so to be undone
}


def main():
    asked = parser(__doc__, repeats=3).parse_args()
    with workspace(asked.work) as work:
        heading("Job, 81 x 140 x 360", "Wall s", "CPU s", "Peak MB", "Wall time over no correction's")
        row("`simulate brain`", *measure([*PETGAN, "simulate", "brain", "-o", "out"], work, asked.repeats).cells, "")
        for artefact, options in CASES.items():
            run([*PETGAN, "simulate-artefacts", "brain", *options.split(), "-o", artefact, "--overwrite"], work)
            command = reconstruct("gan", f"{artefact}/sinogram.hs")
            plain, corrected = (measure(command + more, work, asked.repeats) for more in ([], ["--correct", artefact]))
            row("`reconstruct`", *plain.cells, "")
            row(f"`reconstruct --correct {artefact}`", *corrected.cells, f"{corrected.wall_s / plain.wall_s:.2f}")


if __name__ == "__main__":
    main()

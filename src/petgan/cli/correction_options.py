"""The flags of `--correct`."""

from __future__ import annotations

from typing import Annotated

import typer

from petgan.corrections.settings import Artefact, CorrectionOptions, parse_turn

_PANEL = "Artefacts"

CorrectOption = Annotated[
    list[Artefact] | None,
    typer.Option(
        "--correct",
        case_sensitive=False,
        help="Correct this from the emission data alone. May be given twice.",
        rich_help_panel=_PANEL,
    ),
]
SkullOption = Annotated[
    bool | None,
    typer.Option(
        "--skull/--no-skull",
        help="For --correct attenuation; --no-skull is for phantoms. Default: wherever the data show a skull.",
        rich_help_panel=_PANEL,
    ),
]
TurnOption = Annotated[
    list[str] | None,
    typer.Option(
        "--turn",
        metavar="DEGREES,SHARE[,X,Y]",
        help="For --correct motion: a known turn about the axis, the share of the scan spent there, and any shift "
        "in mm. Positive is clockwise as seen from the bed. Repeat for more poses. Default: estimate it.",
        rich_help_panel=_PANEL,
    ),
]
ReferenceFrameOption = Annotated[
    int | None,
    typer.Option(
        "--reference-frame",
        metavar="N",
        help="For --correct motion: bring all frames to this one's pose, counting from 1. Default: the pose held "
        "longest, or of equals the first.",
        rich_help_panel=_PANEL,
    ),
]


def correction_options(
    correct: list[Artefact] | None, skull: bool | None, turn: list[str] | None, reference_frame: int | None
) -> CorrectionOptions:
    asked = set(correct or ())
    turns = tuple(map(parse_turn, turn or ()))
    return CorrectionOptions(Artefact.MOTION in asked, Artefact.ATTENUATION in asked, skull, turns, reference_frame)

"""The `petgan` command: gathers the command groups and turns refusals into messages."""

from __future__ import annotations

import atexit
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

from petgan import __version__
from petgan.cli import startup
from petgan.cli.options import Command

# Modules of `petgan.cli` with a `register(app)`, in the order of the help page.
GROUPS: tuple[str, ...] = (
    "demo",
    "reconstruct",
    "validate",
    "simulate",
    "scans",
    "nema",
    "stats",
    "paper",
    "train",
    "weights",
)


app = typer.Typer(
    name="petgan",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"petgan {__version__}")
        raise typer.Exit


@app.callback()
def _petgan(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """PET reconstruction from sinogram to DICOM with a Modular GAN, beside FBP, OSEM and OSEM-PSF.

    Research software, not a medical device. Start with: petgan demo
    """


for _group in GROUPS:
    import_module(f"petgan.cli.{_group}").register(app)
for _typer in (app, *(group.typer_instance for group in app.registered_groups)):
    for _command in _typer.registered_commands if _typer else ():
        _command.cls = Command


def main() -> None:
    """Run as a process. Tests and other programs call `app` instead."""
    startup.prepare(sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `kill` tidies up as Ctrl-C does
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError):
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status: list[int] = []
    atexit.register(startup.leave, status)  # registered first, so it runs last
    try:
        app()
    except SystemExit as end:
        if isinstance(end.code, int):
            status.append(end.code)
        raise

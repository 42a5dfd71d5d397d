"""The `petgan` command: gathers the command groups and turns refusals into messages."""

from __future__ import annotations

import atexit
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from petgan import __version__
from petgan.cli import startup
from petgan.cli.common import PanelledCommand
from petgan.core.errors import PetganError
from petgan.workflows.failures import explain

# Modules of `petgan.cli` with a `register(app)`, in the order of the help page.
GROUPS: tuple[str, ...] = (
    "demo",
    "reconstruct",
    "simulate",
    "scans",
    "nema",
    "stats",
    "paper",
    "train",
    "weights",
)


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (PetganError, OSError, MemoryError) as error:
            typer.echo(f"Error: {explain(error)}", err=True)
            raise typer.Exit(1) from None


app = typer.Typer(
    name="petgan",
    cls=_Commands,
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
for _command in app.registered_commands:
    _command.cls = PanelledCommand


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

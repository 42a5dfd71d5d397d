"""What the commands share: the console, progress bars and common options."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperCommand

# Markup is off, so users' text stays text. Style with `style=` or `rich.text.Text`.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


class DeviceName(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an earlier result. Other files in its folder are kept.")
]
Device = Annotated[
    DeviceName, typer.Option("--device", help="Where to compute. auto takes a CUDA GPU if there is one.")
]


class PanelledCommand(TyperCommand):
    """Plain help with the options under their `rich_help_panel` titles. Rich's own help takes twice as long to show."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        panels: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or f"{parameter.param_type_name.title()}s"
            if record := parameter.get_help_record(ctx):
                panels.setdefault(title, []).append(record)
        for title, records in panels.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


@contextmanager
def progress(description: str) -> Iterator[Callable[[float], None]]:
    """A bar on a terminal, nothing in a log. Call what it yields with the fraction done."""
    if not console.is_terminal:
        yield lambda fraction: None
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=5) as bar:
        task = bar.add_task(description, total=None)
        yield lambda fraction: bar.update(task, total=1.0, completed=fraction)

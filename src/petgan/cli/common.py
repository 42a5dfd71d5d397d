"""What the commands share: the console, progress bars and common options."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from petgan.core import device
from petgan.core.options import spelled


class _Console(Console):
    def print(self, *objects: Any, **style: Any) -> None:
        super().print(*(spelled(item) if isinstance(item, str) else item for item in objects), **style)


# Markup is off, so users' text stays text. Style with `style=` or `rich.text.Text`.
console = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


Out = Annotated[Path, typer.Option("-o", "--out", "--output", metavar="OUT", help="The folder to write.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an earlier result. Other files in its folder are kept.")
]
Device = Annotated[str, typer.Option("--device", metavar="DEVICE", help=device.HELP)]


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

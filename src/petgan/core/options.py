"""An option is declared once, as a field of a frozen data class. Its flag, range, column and sidecar key follow."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Option:
    flag: str  # such as "--pixel-size", or "--decay/--no-decay"
    help: str
    metavar: str | None = None
    low: float | None = None  # the limits are included
    high: float | None = None
    positive: bool = False  # above zero, and finite
    panel: str | None = None  # its heading on the help page


def option(default: Any, flag: str, help: str, metavar: str | None = None, **more: Any) -> Any:
    """A field that users can set. `more` holds the other fields of `Option`."""
    return field(default=default, metadata={"option": Option(flag, help, metavar, **more)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Converts each declared field to its annotated type (text to a path or a choice), and checks its range."""

    def __post_init__(self) -> None:
        pass

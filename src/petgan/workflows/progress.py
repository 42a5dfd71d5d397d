"""Dividing a progress bar among the steps of a job."""

from __future__ import annotations

from collections.abc import Callable


def part(progress: Callable[[float], None] | None, start: float, stop: float) -> Callable[[float], None]:
    """A callback whose 0 to 1 covers `start` to `stop` of `progress`."""
    return lambda fraction: progress(start + fraction * (stop - start)) if progress else None

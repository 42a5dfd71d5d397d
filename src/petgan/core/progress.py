"""Dividing a progress bar among the steps of a job."""

from __future__ import annotations

from collections.abc import Callable

Progress = Callable[[float], None]  # called with the fraction done


def part(progress: Progress | None, start: float, stop: float) -> Progress:
    """A callback whose 0 to 1 covers `start` to `stop` of `progress`."""
    return lambda fraction: progress(start + fraction * (stop - start)) if progress else None

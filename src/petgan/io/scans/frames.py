"""The `frames` schedule: windows such as `47-59min`, runs such as `6x10s`, and `every 30s`."""

from __future__ import annotations

import math
import re

from petgan.core.errors import PetganError

MAX_FRAMES = 10_000
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_TIME = r"(\d+\.?\d*|\.\d+) *(ms|seconds?|secs?|s|minutes?|mins?|m|hours?|h)?"
_WINDOW = re.compile(rf"{_TIME} *(?:[-\u2013]|to) *{_TIME}")
_RUN = re.compile(rf"(?:(\d{{1,9}}) *[x*\u00d7]|(every))? *{_TIME}")


def _refusal(spec: str, cause: str) -> PetganError:
    return PetganError(f"`frames`: '{spec}' {cause}. Write windows like 47-59min, or runs like 6x10s,4x5min.")


def _seconds(number: str, unit: str | None) -> float:
    return float(number) * _SECONDS[unit if unit in _SECONDS else (unit or "s ")[:-1]]


def parse_frames(spec: str, recorded_s: float) -> list[tuple[float, float]]:
    """Start and end of each frame in seconds. A run begins where the item before it ends."""
    frames: list[tuple[float, float]] = []
    for item in filter(None, (part.strip() for part in re.split("[,;]", spec.lower()))):
        now = frames[-1][1] if frames else 0.0
        if window := _WINDOW.fullmatch(item):
            frames.append((_seconds(window[1], window[2] or window[4]), _seconds(window[3], window[4] or window[2])))
        elif (run := _RUN.fullmatch(item)) and (length := _seconds(run[3], run[4])) >= 0.001:
            count = math.ceil((recorded_s - now) / length - 1e-6) if run[2] else int(run[1] or 1)
            if run[2] and count > 1 and recorded_s - now - (count - 1) * length < 0.05 * length:
                count -= 1  # scans overrun their preset by a few ms
            frames += [(now + n * length, now + (n + 1) * length) for n in range(min(count, MAX_FRAMES + 1))]
        else:
            raise _refusal(item, "is neither a window nor a run of frames")
        if len(frames) > MAX_FRAMES:
            raise _refusal(spec, f"makes over {MAX_FRAMES:,} frames")
    if not frames or any(not start < end < math.inf for start, end in frames):
        raise _refusal(spec, "has no frame, or one that does not end after it starts")
    return sorted(frames)

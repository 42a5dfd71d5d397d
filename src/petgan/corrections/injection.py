"""What a user says of the injection, for SUV. It wins over the header."""

from __future__ import annotations

import re
from dataclasses import replace
from datetime import datetime, timedelta

from petgan.core.errors import PetganError
from petgan.core.source import Source
from petgan.io.scans.options import LoadOptions

_MOST_HALF_LIVES = 12  # from the injection to the scan
_NOTE = "The injection is"
_LATEST_S = 600.0  # a dynamic scan may start so long before the injection
_DAY = timedelta(days=1)


def _moment(name: str, text: str, start: datetime | None) -> datetime:
    """Without a zone it is on the scan's clock, and without a date it is the last such time before the scan."""
    text = re.sub(r"^(\d{4}):(\d\d):", r"\1-\2-", text.strip().upper())
    text = re.sub(r"(^|[ T])(\d:\d\d)", r"\g<1>0\2", text)
    dated = not re.match(r"\d\d:", text)
    try:
        if not re.search(r"\d\d:\d\d", text) or not (dated or start):
            raise ValueError
        moment = datetime.fromisoformat(text if dated else f"{start:%Y-%m-%d} {text}")
    except ValueError:
        forms = "yyyy-mm-dd hh:mm:ss" + " or hh:mm" * bool(start)
        raise PetganError(
            f"`{name}`: '{text}' is unclear. Write {forms}, with a zone such as +01:00 if need be."
        ) from None
    if start is None:
        return moment
    if moment.tzinfo and not start.tzinfo:
        raise PetganError(f"`{name}`: the scan's own time has no zone. Give this one on the same clock, without one.")
    moment = moment.replace(tzinfo=moment.tzinfo or start.tzinfo)
    return moment if dated else moment + (start + timedelta(seconds=_LATEST_S) - moment) // _DAY * _DAY


def with_injection(source: Source, options: LoadOptions) -> Source:
    info = source.info
    if options.scan_start:
        if info.scan_start:
            raise PetganError(f"{source.path}: its header gives the scan's start. Leave out `scan_start`.")
        info = replace(info, scan_start=_moment("scan_start", options.scan_start, None))
    info = replace(info, injected_bq=options.dose_mbq * 1e6) if options.dose_mbq else info
    if options.injection_time is None and options.uptake_min is None:
        return source if info is source.info else replace(source, info=info)
    if not (start := info.scan_start):
        raise PetganError(f"{source.path}: the injection's time needs the scan's, which it lacks. Give `scan_start`.")
    injected = start - timedelta(minutes=options.uptake_min or 0)
    injected = _moment("injection_time", options.injection_time, start) if options.injection_time else injected
    delay_s = (start - injected).total_seconds()
    when = f"{delay_s / 60:.1f} min before the scan, whose header starts it at {start:%H:%M:%S %Z}".strip()
    if not -_LATEST_S <= delay_s <= _MOST_HALF_LIVES * (info.half_life_s or _DAY.total_seconds()):
        raise PetganError(f"{source.path}: an injection {when}, cannot be right. Add its zone, or give `uptake_min`.")
    notes = tuple(note for note in info.notes if not note.startswith(_NOTE))  # an imported file may bring its own
    return replace(source, info=replace(info, injection_time=injected, notes=(*notes, f"{_NOTE} {when}.")))

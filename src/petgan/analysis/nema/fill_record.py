"""The record of a phantom's filling: assays, times and volumes in a TOML file, and the concentrations they give."""

from __future__ import annotations

import math
import re
import tomllib
from dataclasses import dataclass
from datetime import date, datetime, time
from pathlib import Path
from typing import Any

from petgan.core.errors import PetganError
from petgan.io.images.stored import HALF_LIVES_S, finite, half_life_of

MAX_RECORD_BYTES = 100_000
Moment = datetime | time

_BQ = {"mbq": 1e6, "mci": 3.7e7}
_DAY_S = 86_400
_EARLIEST_S = -6 * 3600  # a time without a date lies in the day that starts this long before the spheres' assay
_LONGEST_UNDATED_HALF_LIFE_S = 3 * 3600
_ASSAY_KEYS = ("time", "residual_time", *(f"{name}_{unit}" for name in ("activity", "residual") for unit in _BQ))
_KEYS = {
    "": ("version", "nuclide", "half_life_min", "scan_time", "note", "spheres", "background"),
    "spheres": (*_ASSAY_KEYS, "volume_ml"),
    "background": (*_ASSAY_KEYS, "volume_ml", "sphere_solution_ml"),
}


@dataclass(frozen=True)
class Fill:
    """Concentrations at the time `assayed`."""

    spheres_bq_ml: float
    background_bq_ml: float
    assayed: Moment
    half_life_s: float
    scan_time: Moment | None  # the moment to which the image is corrected for decay, if the record gives it

    @property
    def ratio(self) -> float:
        return self.spheres_bq_ml / self.background_bq_ml

    def spheres_at(self, moment: Moment) -> float | None:
        """The spheres' Bq/mL then, or None if that moment cannot belong to this filling."""
        left = _left(self.assayed, moment, self.half_life_s)
        return left and self.spheres_bq_ml * left


def read_fill(path: Path) -> Fill:
    """Read a record with the tables `[spheres]` and `[background]`; docs/nema.md lists their keys."""
    try:
        if path.stat().st_size > MAX_RECORD_BYTES:
            raise PetganError("is too large for a fill record. Give the TOML file of activities, times and volumes.")
        return _fill(_Table("", tomllib.loads(path.read_text(encoding="utf-8-sig"))))
    except OSError as error:
        raise PetganError(f"{path}: {error.strerror}. Give the path of a fill record.") from error
    except UnicodeDecodeError as error:
        raise PetganError(f"{path}: this is not UTF-8 text. Save it again as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise PetganError(
            f"{path}: this is not valid TOML: {error}. "
            'Write lines such as activity_mbq = 20.5 and time = "10:05", with a decimal point and no units.'
        ) from error
    except PetganError as error:
        raise PetganError(f"{path}: {error}") from error


class _Table:
    """One table of the record, with keys in any letter case."""

    def __init__(self, name: str, entries: Any) -> None:
        if not isinstance(entries, dict):
            raise PetganError(f"there must be one [{name}] table, with activity_mbq, time and volume_ml.")
        self.where = f" under [{name}]" if name else ""
        self.entries = {key.lower(): value for key, value in entries.items()}
        if len(self.entries) < len(entries):
            raise PetganError(f"a key is given twice{self.where}, in different letter case. Remove one.")
        if unknown := [key for key in self.entries if key not in _KEYS[name]]:
            raise PetganError(f"'{unknown[0]}' is not a key{self.where}. Use {', '.join(_KEYS[name])}.")

    def wrong(self, key: str, wanted: str) -> PetganError:
        found = f"is '{self.entries[key]}'" if key in self.entries else "is missing"
        return PetganError(f"{key}{self.where} {found}. Give {wanted}.")

    def number(self, key: str, default: float | None = None) -> float:
        """A key that has a default may be 0."""
        value = finite(str(self.entries.get(key, default)))
        if value is None or not 0 <= value < 1e12 or (value == 0 and default is None):
            raise self.wrong(key, "a positive number, with a decimal point and no units")
        return value

    def moment(self, key: str) -> Moment:
        value = self.entries.get(key)
        if isinstance(value, datetime | time):
            return value.replace(tzinfo=None)  # scanners and dose calibrators both show the local clock
        if found := re.fullmatch(r"(?:(\d{4}-\d\d-\d\d)[ T]+)?(\d\d?):(\d\d)(?::(\d\d))?", str(value).strip()):
            try:
                clock = time(int(found[2]), int(found[3]), int(found[4] or 0))
                return datetime.combine(date.fromisoformat(found[1]), clock) if found[1] else clock
            except ValueError:
                pass
        raise self.wrong(key, 'a 24-hour time such as "14:05", or with the year first "2026-03-17 14:05"')

    def becquerels(self, name: str) -> float:
        given = {key: bq for unit, bq in _BQ.items() if (key := f"{name}_{unit}") in self.entries}
        if len(given) > 1:
            raise PetganError(f"{' and '.join(given)} are both given{self.where}. Keep one.")
        return sum(self.number(key, 0) * bq for key, bq in given.items())


def _fill(record: _Table) -> Fill:
    if record.entries.get("version", 1) != 1:
        raise record.wrong("version", "1, or use a newer petgan")
    spheres, background = (_Table(name, record.entries.get(name)) for name in ("spheres", "background"))
    half_life_s, assayed = _half_life_s(record), spheres.moment("time")

    def left(table: _Table, key: str) -> float:
        if not (part := _left(assayed, table.moment(key), half_life_s)):
            raise table.wrong(key, "a time near the spheres' assay, with its date if the half-life is over 3 hours")
        return part

    def net_bq(table: _Table) -> float:
        drawn, residual = table.becquerels("activity"), table.becquerels("residual")
        if not drawn:
            raise table.wrong("activity_mbq", "the activity that was drawn up")
        if "residual_time" in table.entries and not {f"residual_{unit}" for unit in _BQ} & table.entries.keys():
            raise table.wrong("residual_mbq", "what was left in the syringe, or remove residual_time")
        net = drawn / left(table, "time") - (residual and residual / left(table, "residual_time"))
        if net <= 0:
            raise PetganError(f"the residual{table.where} is no less than the activity drawn up. Check both assays.")
        return net

    solution_bq_ml = net_bq(spheres) / spheres.number("volume_ml")
    poured_ml = background.number("sphere_solution_ml", 0)
    if poured_ml > spheres.number("volume_ml"):
        raise background.wrong("sphere_solution_ml", "no more than the volume_ml of the spheres' solution")
    added_bq = net_bq(background) if not poured_ml or background.entries.keys() & set(_ASSAY_KEYS) else 0
    scan_time = record.moment("scan_time") if "scan_time" in record.entries and left(record, "scan_time") else None
    background_bq_ml = (added_bq + poured_ml * solution_bq_ml) / background.number("volume_ml")
    if solution_bq_ml <= background_bq_ml:
        raise PetganError(
            f"the spheres hold {solution_bq_ml / background_bq_ml:.3g} times the background's concentration, "
            "so they are not hot. Check the activities and the volumes."
        )
    return Fill(solution_bq_ml, background_bq_ml, assayed, half_life_s, scan_time)


def _half_life_s(record: _Table) -> float:
    known_s = half_life_of(str(record.entries.get("nuclide")))
    if "half_life_min" in record.entries:
        given_s = 60 * record.number("half_life_min")
        if known_s and abs(given_s / known_s - 1) > 0.02:
            raise PetganError(
                f"half_life_min does not fit the nuclide's {known_s / 60:.1f} minutes. Keep the right one."
            )
        return given_s
    if known_s:
        return known_s
    raise record.wrong("nuclide", f"one of {', '.join(HALF_LIVES_S)} above the first table, or else half_life_min")


def _left(start: Moment, end: Moment, half_life_s: float) -> float | None:
    """The part of the activity at `start` that is there at `end`; None if they are far apart, or may be days."""
    if isinstance(start, datetime) and isinstance(end, datetime):
        elapsed_s = (end - start).total_seconds()
    elif half_life_s > _LONGEST_UNDATED_HALF_LIFE_S:
        return None
    else:
        clock_s = 3600 * (end.hour - start.hour) + 60 * (end.minute - start.minute) + end.second - start.second
        elapsed_s = (clock_s - _EARLIEST_S) % _DAY_S + _EARLIEST_S
    return math.exp2(-elapsed_s / half_life_s) if abs(elapsed_s) < 20 * half_life_s else None

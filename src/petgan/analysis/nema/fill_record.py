"""The record of a phantom's filling: assays, times and volumes in a TOML file, and the concentrations they give."""

from __future__ import annotations

import math
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from pathlib import Path
from typing import Annotated, Any

import msgspec

from petgan.core.errors import PetganError
from petgan.core.isotopes import ISOTOPES, LONGEST_UNDATED_HALF_LIFE_S, Moment, clock_difference_s, find_isotope
from petgan.io.tables import read_text

MAX_RECORD_BYTES = 100_000
_MBQ_PER_MCI = 37
_MAX_HALF_LIVES = 20  # between two moments of one filling
_Amount = Annotated[float, msgspec.Meta(ge=0, lt=1e12)]
_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e12)]


class _Solution(msgspec.Struct, forbid_unknown_fields=True):
    volume_ml: _Positive
    activity_mbq: _Positive | None = None
    activity_mci: _Positive | None = None
    time: Any = None
    residual_mbq: _Amount | None = None
    residual_mci: _Amount | None = None
    residual_time: Any = None


class _Background(_Solution):
    sphere_solution_ml: _Amount = 0


class _Record(msgspec.Struct, forbid_unknown_fields=True):
    spheres: _Solution
    background: _Background
    nuclide: str | None = None
    half_life_min: _Positive | None = None
    scan_time: Any = None
    note: Any = None
    version: int = 1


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
        """The spheres' Bq/mL then, or None if that moment cannot be matched to the record's clock."""
        if moment.tzinfo and not self.assayed.tzinfo and moment is not self.scan_time:
            return None
        left = _left(self.assayed, moment, self.half_life_s)
        return left and self.spheres_bq_ml * left


def read_fill(path: Path) -> Fill:
    """Read a record with the tables `[spheres]` and `[background]`; docs/nema.md lists their keys."""
    text = read_text(path, MAX_RECORD_BYTES)
    try:
        if (entries := _lower_case(tomllib.loads(text))).get("version", 1) != 1:
            raise PetganError(f"this is version {entries['version']}, not 1. Use a newer petgan.")
        return _fill(msgspec.convert(entries, _Record, strict=False))
    except tomllib.TOMLDecodeError as error:
        raise PetganError(
            f"{path}: this is not valid TOML: {error}. "
            'Write lines such as activity_mbq = 20.5 and time = "10:05", with a decimal point and no units.'
        ) from error
    except msgspec.ValidationError as error:
        cause = re.sub(r"`|\$\.| \| null|^Object ", "", str(error))
        raise PetganError(
            f"{path}: {cause}. [spheres] and [background] take {', '.join(_Solution.__struct_fields__)}. "
            "Give each amount as a positive number, with a decimal point and no units."
        ) from error
    except PetganError as error:
        raise PetganError(f"{path}: {error}") from error


def _lower_case(table: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): _lower_case(value) if isinstance(value, dict) else value for key, value in table.items()}
    if len(lowered) < len(table):
        raise PetganError("a key is given twice, in different letter case. Remove one.")
    return lowered


def _moment(key: str, value: Any) -> Moment:
    if found := re.fullmatch(r"(?:(\d{4}-\d\d-\d\d)[ T]+)?(\d\d?)(:\d\d[\d:.]*) ?(Z|[+-][\d:]+)?", str(value).strip()):
        clock = f"{found[2]:0>2}{found[3]}{found[4] or ''}"
        with suppress(ValueError):
            return datetime.fromisoformat(f"{found[1]} {clock}") if found[1] else time.fromisoformat(clock)
    raise PetganError(
        f"{key} is {'missing' if value is None else repr(str(value))}. "
        'Give a 24-hour time such as "14:05", or with the year first "2026-03-17 14:05".'
    )


def _fill(record: _Record) -> Fill:
    spheres, background = record.spheres, record.background
    half_life_s, assayed = _half_life_s(record), _moment("spheres.time", spheres.time)

    def left(key: str, value: Any) -> float:
        if not (part := _left(assayed, _moment(key, value), half_life_s)):
            raise PetganError(f"{key} must be near the spheres' assay, with its date if the half-life is over 3 hours.")
        return part

    def assay_bq(key: str, mbq: float | None, mci: float | None, time_key: str, at: Any) -> float:
        if mbq is not None and mci is not None:
            raise PetganError(f"{key}_mbq and {key}_mci are both given. Keep one.")
        if mbq is mci is None and at is not None:
            raise PetganError(f"{key}_mbq is missing. Give it, or remove {time_key}.")
        amount = mbq or _MBQ_PER_MCI * (mci or 0)
        return amount and 1e6 * amount / left(time_key, at)

    def net_bq(name: str, s: _Solution, needed: bool) -> float:
        drawn = assay_bq(f"{name}.activity", s.activity_mbq, s.activity_mci, f"{name}.time", s.time)
        rest = assay_bq(f"{name}.residual", s.residual_mbq, s.residual_mci, f"{name}.residual_time", s.residual_time)
        if needed and not drawn:
            raise PetganError(f"{name}.activity_mbq is missing. Give the activity that was drawn up.")
        if rest and rest >= drawn:
            raise PetganError(f"the residual under [{name}] is no less than the activity drawn up. Check both assays.")
        return drawn - rest

    solution_bq_ml, poured_ml = net_bq("spheres", spheres, True) / spheres.volume_ml, background.sphere_solution_ml
    if poured_ml > spheres.volume_ml:
        raise PetganError("sphere_solution_ml is more than the volume_ml of the spheres' solution. Check both.")
    added_bq = net_bq("background", background, not poured_ml)
    background_bq_ml = (added_bq + poured_ml * solution_bq_ml) / background.volume_ml
    if solution_bq_ml <= background_bq_ml:
        raise PetganError(
            f"the spheres hold {solution_bq_ml / background_bq_ml:.3g} times the background's concentration, "
            "so they are not hot. Check the activities and the volumes."
        )
    timed = record.scan_time is not None and left("scan_time", record.scan_time)
    scan_time = _moment("scan_time", record.scan_time) if timed else None
    return Fill(solution_bq_ml, background_bq_ml, assayed, half_life_s, scan_time)


def _half_life_s(record: _Record) -> float:
    isotope, given_s = find_isotope(record.nuclide), 60 * (record.half_life_min or 0)
    if isotope and given_s and abs(given_s / isotope.half_life_s - 1) > 0.02:
        raise PetganError(
            f"half_life_min does not fit the nuclide's {isotope.half_life_s / 60:.1f}. Keep the right one."
        )
    if not (half_life_s := given_s or (isotope and isotope.half_life_s)):
        names = ", ".join(known.name for known in ISOTOPES)
        raise PetganError(
            f"nuclide is {record.nuclide or 'missing'}. At the top, give half_life_min or one of {names}."
        )
    return half_life_s


def _left(start: Moment, end: Moment, half_life_s: float) -> float | None:
    """The part of the activity at `start` that is there at `end`; None if they are far apart, or may be days."""
    here, there = start.utcoffset(), end.utcoffset()
    ahead_s = 0 if here is None or there is None else (there - here).total_seconds()
    if isinstance(start, datetime) and isinstance(end, datetime):
        elapsed_s = (end.replace(tzinfo=None) - start.replace(tzinfo=None)).total_seconds() - ahead_s
    elif half_life_s > LONGEST_UNDATED_HALF_LIFE_S:
        return None
    else:
        elapsed_s = clock_difference_s(start, end, ahead_s)
    return math.exp2(-elapsed_s / half_life_s) if abs(elapsed_s) < _MAX_HALF_LIVES * half_life_s else None

"""Frozen dataclasses from the tables of a recipe or of a weights file, with every key and type checked."""

from __future__ import annotations

import difflib
import math
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

Config = TypeVar("Config")
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text in quotes",
    dict: "a table",
}


def from_table(kind: type[Config], table: object, where: str = "") -> Config:
    """Raises ValueError, naming the key. `where` is the table's own name."""
    prefix = f"{where}." if where else ""
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be a table")
    hints, known = get_type_hints(kind), {field.name: field for field in fields(kind)}  # type: ignore[arg-type]
    for key in sorted(table.keys() - known.keys()):
        near = difflib.get_close_matches(key.lower(), known, 1)
        advice = f"did you mean {near[0]}?" if near else f"the settings are {', '.join(known)}"
        raise ValueError(f"{prefix}{key} is not a setting ({advice})")
    for key, field in known.items():
        if key not in table and field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{prefix}{key} is missing")
    values = {key: _checked(hints[key], value, prefix + key) for key, value in table.items()}
    try:
        return kind(**values)
    except ValueError as error:
        raise ValueError(f"{prefix}{error}") from None


def require(config: object, low: float, high: float, *names: str) -> None:
    """For `__post_init__`: the named fields lie from `low` to `high`."""
    for name in names:
        value = getattr(config, name)
        if not all(low <= item <= high for item in (value if isinstance(value, tuple) else [value])):
            limits = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise ValueError(f"{name} must be {limits}, not {value}")


def _checked(hint: Any, value: Any, key: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return None if value is None and NoneType in arguments else _checked(arguments[0], value, key)
    if origin is Literal:
        value = value.lower() if isinstance(value, str) else value
        if not any(value == choice and type(value) is type(choice) for choice in arguments):
            raise ValueError(f"{key} must be one of {', '.join(map(str, arguments))}, not {value!r:.40}")
        return value
    if origin is tuple:
        any_length = arguments[-1] is ...
        if not isinstance(value, list | tuple) or not (any_length or len(value) == len(arguments)):
            form = f"tables, each under [[{key}]]" if any_length else f"{len(arguments)} values in [brackets]"
            raise ValueError(f"{key} must be a list of {form}")
        return tuple(_checked(arguments[0 if any_length else n], v, f"{key}[{n + 1}]") for n, v in enumerate(value))
    if isinstance(hint, type) and is_dataclass(hint):
        return from_table(hint, value, key)
    if origin is dict and arguments[1] is not Any and isinstance(value, dict):
        return {name: _checked(arguments[1], item, f"{key}.{name}") for name, item in value.items()}
    kind = origin or hint
    if kind is float and type(value) is int and abs(value) < 1e300:
        value = float(value)
    elif kind is int and type(value) is float and value.is_integer() and abs(value) < 2**53:
        value = int(value)  # as in steps = 1e5
    if type(value) is not kind or (kind is float and not math.isfinite(value)):
        raise ValueError(f"{key} must be {_KINDS.get(kind, 'left out')}, not {value!r:.40}")
    return value

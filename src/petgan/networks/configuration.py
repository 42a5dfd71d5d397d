"""Frozen data classes from the tables of a recipe or of a weights file. msgspec checks their types and ranges."""

from __future__ import annotations

import difflib
import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, inspect

Config = TypeVar("Config")
Width = Annotated[int, Meta(ge=1, le=4096)]
Depth = Annotated[int, Meta(ge=1, le=32)]


def from_table(kind: type[Config], table: object, where: str = "") -> Config:
    """Raises ValueError, naming the key as in stage.2.steps. `where` is the table's own name."""
    try:
        return msgspec.convert(_as_typed(inspect.type_info(kind), table, where), kind, strict=False)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).replace("`", "").partition(" - at $")
        key = where + re.sub(r"\[(\d+)\]", lambda item: f".{int(item[1]) + 1}", path)
        raise ValueError(f"{key.lstrip('.')}: {cause[0].lower()}{cause[1:]}".removeprefix(": ")) from None


def _as_typed(kind: inspect.Type, value: Any, key: str) -> Any:
    """What msgspec leaves to us: misspelt keys, which it would ignore, and choices in any letter case."""
    match kind, value:
        case inspect.UnionType(), _ if value is not None:
            return _as_typed(kind.types[0], value, key)
        case inspect.LiteralType(), _:
            if (choice := value.lower() if isinstance(value, str) else value) in kind.values:
                return choice
            raise ValueError(f"{key} must be one of {', '.join(map(str, kind.values))}, not {value!r:.40}")
        case inspect.VarTupleType(), dict():
            raise ValueError(f"{key} must be a list of tables, each under [[{key}]]")
        case inspect.VarTupleType(), list():
            return [_as_typed(kind.item_type, item, f"{key}.{n}") for n, item in enumerate(value, 1)]
        case inspect.DataclassType(), dict():
            known, prefix = {field.name: field.type for field in kind.fields}, key and f"{key}."
            for name in sorted(value.keys() - known.keys()):
                near = difflib.get_close_matches(name.lower(), known, 1)
                advice = f"did you mean {near[0]}?" if near else f"the settings are {', '.join(known)}"
                raise ValueError(f"{prefix}{name} is not a setting ({advice})")
            return {name: _as_typed(known[name], item, prefix + name) for name, item in value.items()}
    return value

"""An option is declared once, as a field of a frozen data class. Its flag, range, column and sidecar key follow."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Self, Union, get_args, get_origin, get_type_hints

from petgan.core.errors import PetganError

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}
_flags: dict[str, str] = {}  # of the running command, by parameter


@dataclass(frozen=True)
class Option:
    flag: str  # "--pixel-size", "--decay/--no-decay", or "--correct motion" for switches that share a flag
    help: str
    metavar: str | None = None
    low: float | None = None  # the limits are included
    high: float | None = None
    positive: bool = False
    panel: str | None = None  # its heading on the help page
    parse: Callable[[str], Any] | None = None  # reads text. For a repeatable flag, it gives one item or a tuple of them


def option(default: Any, flag: str, help: str, metavar: str | None = None, **more: Any) -> Any:
    """A field that users can set. `more` holds the other fields of `Option`."""
    return field(default=default, metadata={"option": Option(flag, help, metavar, **more)})


@dataclass(frozen=True)
class Declared:
    option: Option
    kind: Any  # the annotated type, less None
    value: Any


@dataclass(frozen=True, kw_only=True)
class Options:
    """Converts each declared field to its annotated type (text to a path or a choice), and checks its range.

    A field that holds other `Options` is nested: its options count as this one's.
    """

    def __post_init__(self) -> None:
        for name, (declaration, kind, optional) in _fields(type(self)).items():
            value = getattr(self, name)
            if declaration and not (value is None and optional):
                object.__setattr__(self, name, _convert(name, _parsed(value, kind, declaration), kind, declaration))

    @classmethod
    def declared(cls, values: Options | None = None) -> dict[str, Declared]:
        """Every option by name, nested ones too, with its default or else its value in `values`."""
        found: dict[str, Declared] = {}
        for name, (declaration, kind, _) in _fields(cls).items():
            value = getattr(values or cls, name, ...)  # the ellipsis stands for no default
            if declaration:
                found[name] = Declared(declaration, kind, value)
            elif _is_nested(kind):
                found |= kind.declared(value if isinstance(value, Options) else None)
        return found

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From values by name, nested options' too. Other names are passed over."""
        return cls(**_arguments(cls, values, lambda _, kind: kind.of(values)))

    def updated(self, values: Mapping[str, Any]) -> Self:
        """A copy with these values, nested options' too."""
        return replace(self, **_arguments(type(self), values, lambda name, _: getattr(self, name).updated(values)))

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        defaults = self.declared()
        return {name: own.value for name, own in self.declared(self).items() if own.value != defaults[name].value}


def spelled(text: str) -> str:
    """While a command runs, turns `pixel_mm` into --pixel-size, `device="cpu"` into --device cpu, and so on."""

    def flag(found: re.Match[str]) -> str:
        name, value = found.groups()
        on, _, off = _flags.get(name, "").partition("/")
        if not on or (value == "False" and not off):
            return found[0]
        return off if value == "False" else on if value in (None, "True") else on + " " + value.strip("\"'")

    return re.sub(r"`(\w+)(?:=([^`]+))?`", flag, text)


@contextmanager
def spelling(flags: Mapping[str, str]) -> Iterator[None]:
    """Have `spelled` use these flags, in every thread."""
    _flags.update(flags)
    try:
        yield
    finally:
        _flags.clear()


def _read_fields(cls: type) -> dict[str, tuple[Option | None, Any, bool]]:
    """Each field's declaration, its type less None, and whether it may be None."""
    hints, found = get_type_hints(cls), {}
    for entry in fields(cls):
        hint = hints[entry.name]
        kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        found[entry.name] = entry.metadata.get("option"), kinds[0], NoneType in kinds
    return found


_fields: Callable[[type], dict[str, tuple[Option | None, Any, bool]]] = cache(_read_fields)


def _is_nested(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Options)


def _arguments(cls: type, values: Mapping[str, Any], nested: Callable[[str, Any], Options]) -> dict[str, Any]:
    found = {}
    for name, (declaration, kind, _) in _fields(cls).items():
        if declaration and name in values:
            found[name] = values[name]
        elif not declaration and _is_nested(kind):
            found[name] = nested(name, kind)
    return found


def _parsed(value: Any, kind: Any, declaration: Option) -> Any:
    if not declaration.parse:
        return value
    if get_args(kind)[-1:] != (...,):
        return declaration.parse(value) if isinstance(value, str) else value
    groups = (declaration.parse(item) if isinstance(item, str) else (item,) for item in _items(value))
    return [item for group in groups for item in (group if isinstance(group, tuple) else (group,))]


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _convert(name: str, value: Any, kind: Any, declaration: Option) -> Any:
    if get_origin(kind) is tuple:
        kinds, items = get_args(kind), _items(value)
        if kinds[-1] is ...:
            kinds = kinds[:1] * len(items)
        elif isinstance(value, str):
            items = re.split(r"[\s;]+", value.strip())
        if len(items) != len(kinds):
            raise PetganError(f"`{name}`: {value!r} is not {len(kinds)} values. Give {len(kinds)}.")
        return tuple(_convert(name, item, own, declaration) for item, own in zip(items, kinds, strict=True))
    if isinstance(kind, type) and issubclass(kind, Enum):
        choices = {str(member.value).lower(): member for member in kind}
        if (word := str(getattr(value, "value", value)).strip().lower()) not in choices:
            raise PetganError(f"`{name}`: '{value}' is unknown. Choose from {', '.join(choices)}.")
        return choices[word]
    if kind not in _WANTED:
        return value
    try:
        value = _plain(value, kind)
    except (TypeError, ValueError, KeyError, OverflowError):
        raise PetganError(f"`{name}`: {value!r} is not {_WANTED[kind]}. Give {_WANTED[kind]}.") from None
    if kind in (int, float):
        _check_range(name, value, declaration)
    return value


def _plain(value: Any, kind: type) -> Any:
    if kind is bool:
        return _TRUTH[str(value).strip().lower()]
    if kind is int:
        with suppress(TypeError, ValueError):
            return int(value) if isinstance(value, str) else operator.index(value)
        if not float(value).is_integer():
            raise ValueError(value)
        return int(float(value))
    return os.fspath(value) if kind is str else kind(value)


def _check_range(name: str, value: float, declaration: Option) -> None:
    low, high, positive = declaration.low, declaration.high, declaration.positive
    above = (low is None or value >= low) and (value > 0 or not positive)
    if above and (high is None or value <= high) and abs(value) < math.inf:
        return
    limits = ["above 0"] if positive else [] if low is None else [f"of at least {low}"]
    limits += [] if high is None else [f"up to {high}"]
    wanted = f"from {low} to {high}" if low is not None and high is not None else " and ".join(limits)
    cause = "is not a positive number" if positive and not value > 0 else "is out of range"
    raise PetganError(f"`{name}`: {value} {cause}. Give a value {wanted or 'that is finite'}.")

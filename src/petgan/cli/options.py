"""Commands whose flags follow from `Options` classes, and whose messages name those flags."""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Callable
from enum import Enum, StrEnum
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from typer.core import TyperCommand

from petgan.core.errors import PetganError, explain, out_of_memory
from petgan.core.options import Declared, Options, spelled, spelling


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Put flags in the place of each parameter that is annotated with an `Options` class.

    A field that has the name of one of the command's own parameters gets no flag, and keeps its default.
    """
    own = inspect.signature(command, eval_str=True).parameters
    classes = {
        name: kind for name, p in own.items() if isinstance(kind := p.annotation, type) and issubclass(kind, Options)
    }
    declared = {name: entry for kind in classes.values() for name, entry in kind.declared().items() if name not in own}
    shared: dict[str, dict[str, str]] = {}  # "--correct": {"motion": the field that it switches on}
    for name, entry in declared.items():
        flag, _, word = entry.option.flag.partition(" ")
        if word:
            shared.setdefault(flag, {})[word] = name
    parameters = {}
    for name, entry in declared.items():
        flag = entry.option.flag.partition(" ")[0]
        if flag not in parameters:
            parameters[flag] = _words(flag, shared[flag], declared) if flag in shared else _flag(name, entry)

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        values = {p.name: value for p in parameters.values() if (value := arguments.pop(p.name)) is not None}
        for flag, words in shared.items():
            values |= {words[word]: True for word in values.pop(parameters[flag].name, ())}
        command(**arguments, **{name: kind.of(values) for name, kind in classes.items()})

    kept = [p.replace(kind=p.KEYWORD_ONLY) for name, p in own.items() if name not in classes]
    run.__dict__["__signature__"] = inspect.Signature([*kept, *parameters.values()])
    run.__dict__["flags"] = {name: entry.option.flag for name, entry in declared.items()}
    run.__annotations__ = {p.name: p.annotation for p in (*kept, *parameters.values())}
    return run


def _flag(name: str, entry: Declared) -> inspect.Parameter:
    option, kind, default = entry.option, entry.kind, entry.value
    repeated = get_args(kind)[-1:] == (...,)
    if repeated:
        kind, default = get_args(kind)[0], list(default or ()) or None
    choice = isinstance(kind, type) and issubclass(kind, Enum)
    if option.parse or not (choice or kind in (bool, int, float, Path) or get_origin(kind) is tuple):
        kind = str
    flag = typer.Option(
        option.flag, help=option.help, metavar=option.metavar, case_sensitive=False, rich_help_panel=option.panel
    )
    return _parameter(name, Annotated[(list[kind] if repeated else kind) | None, flag], default)  # type: ignore[valid-type]


def _words(flag: str, words: dict[str, str], declared: dict[str, Declared]) -> inspect.Parameter:
    options = {word: declared[name].option for word, name in words.items()}
    text = " ".join(f"{word}: {option.help}" for word, option in options.items())
    choices = StrEnum("Choices", {word: word for word in words})  # type: ignore[misc]
    panel = next(iter(options.values())).panel
    shared = typer.Option(flag, help=text, metavar="|".join(words), case_sensitive=False, rich_help_panel=panel)
    return _parameter(flag.replace("-", "_"), Annotated[list[choices] | None, shared], None)


def _parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    default = inspect.Parameter.empty if default is ... else default
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


class Command(TyperCommand):
    """Every command is one of these."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse an option that takes one value and is given twice, as the first would be dropped unseen."""
        for parameter, count in Counter(self.make_parser(ctx).parse_args(args=list(args))[2]).items():
            harmless = getattr(parameter, "is_flag", False) and not parameter.secondary_opts
            if count > 1 and not (parameter.multiple or harmless):
                ctx.fail(f"{_spelling(parameter)} is given {count} times, but takes one value. Give it once.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        flags = {p.name: _spelling(p) for p in self.params if p.name and p.param_type_name == "option"}
        with spelling({"out": "-o", "output": "-o"} | flags | getattr(self.callback, "flags", {})):
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except Exception as error:
                if not (isinstance(error, PetganError | OSError) or out_of_memory(error)):
                    raise
                typer.echo(f"Error: {spelled(explain(error))}", err=True)
                raise typer.Exit(1) from None

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Plain help with the options under their `rich_help_panel` titles. Rich's own takes twice as long to show."""
        panels: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or f"{parameter.param_type_name.title()}s"
            if record := parameter.get_help_record(ctx):
                panels.setdefault(title, []).append(record)
        for title, records in panels.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def _spelling(parameter: Any) -> str:
    return "/".join(parameter.opts[:1] + parameter.secondary_opts[:1])

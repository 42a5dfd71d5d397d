"""One declaration gives the conversion, the range, the flag and the words of a message."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from petgan.cli.main import app
from petgan.cli.options import Command, with_options
from petgan.core.device import choose_device, device_option
from petgan.core.errors import PetganError, explain
from petgan.core.options import Options, option


class Colour(StrEnum):
    RED = "red"
    BLUE = "blue"


@dataclass(frozen=True)
class Inner(Options):
    motion: bool = option(False, "--correct motion", "Motion.")
    blur: bool = option(False, "--correct blur", "Blur.")
    shift_mm: tuple[float, float] | None = option(None, "--shift", "Shift.")
    names: tuple[str, ...] = option((), "--name", "Names.", parse=str.upper)


@dataclass(frozen=True, kw_only=True)
class Outer(Options):
    pixel_mm: float | None = option(None, "--pixel-size", "Size.", "MM", positive=True, high=50)
    count: int = option(4, "--count", "Count.", low=1)
    colour: Colour = option(Colour.RED, "--colour", "Colour.")
    norm: Path | None = option(None, "--norm", "Norm.")
    decay: bool | None = option(None, "--decay/--no-decay", "Decay.")
    device: str = device_option()
    inner: Inner = field(default_factory=Inner)


def run(line, failure=None):
    got, own = [], typer.Typer()

    @own.command(cls=Command)
    @with_options
    def command(options: Outer) -> None:
        got.append(options)
        if failure:
            raise failure

    result = CliRunner().invoke(own, line.split())
    return got[0] if result.exit_code == 0 else result.output


def test_flags_give_what_python_gives():
    line = "--pixel-size 2 --colour BLUE --norm n --no-decay --correct blur --shift 1 -2 --name a --name b"
    inner = Inner(False, True, (1.0, -2.0), ("A", "B"))
    assert run(line) == Outer(pixel_mm=2.0, colour=Colour.BLUE, norm=Path("n"), decay=False, inner=inner)
    assert run("") == Outer()
    assert run("--device CUDA:1").device == "cuda:1"


def test_text_is_converted_in_nested_options_too():
    options = Outer().updated({"count": "7", "decay": "No", "norm": "n", "shift_mm": "1 2", "colour": " Blue"})
    assert options.given() == {"count": 7, "colour": "blue", "norm": Path("n"), "decay": False, "shift_mm": (1, 2)}


@pytest.mark.parametrize(
    ("name", "value"),
    [("pixel_mm", bad) for bad in (0, 51, float("nan"), "x")]
    + [("count", bad) for bad in (0, 1.5, None, float("inf"))]
    + [("colour", "green"), ("decay", "maybe"), ("norm", 3), ("shift_mm", (1,)), ("device", "cuda:x")],
)
def test_python_errors_name_the_parameter(name, value):
    with pytest.raises(PetganError, match=f"^`{name}`: "):
        Outer.of({name: value})


def test_commands_name_their_flags():
    assert "Error: --pixel-size: 60.0 is out of range" in run("--pixel-size 60")
    said = run("", PetganError('`motion`, `decay=False`, `device="cpu"`, `other`'))
    assert "--correct motion, --no-decay, --device cpu, `other`" in said


@pytest.mark.parametrize(
    "line",
    ["reconstruct a -o b --norm c --norm=d", "reconstruct a -o b --decay --no-decay", "stats roi a -o b --output c"],
)
def test_a_repeated_option_is_refused(line):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == 2
    assert "is given 2 times" in result.output


def test_a_gpu_is_chosen_by_number(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert choose_device("cuda:1") == "cuda:1"
    with pytest.raises(PetganError, match="The last is cuda:1"):
        choose_device("cuda:2")


def test_a_full_gpu_gets_its_true_reason():
    import torch

    assert "GPU is out of memory" in (said := run("", torch.OutOfMemoryError("CUDA out of memory.")))
    assert "--device cpu" in said
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert explain(caught.value).startswith("out of memory")

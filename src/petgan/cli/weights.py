"""`petgan weights`: list, fetch, verify and describe."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from petgan.cli.common import console, progress
from petgan.core.errors import PetganError
from petgan.io.downloads import cache_folder, is_remote
from petgan.networks.sources import DEFAULT, cached_weights, name_download, name_record, shipped_weights

if TYPE_CHECKING:
    from petgan.networks.weights import Model

weights = typer.Typer(no_args_is_help=True, help="List, fetch, verify and describe the networks' weights.")
Spec = Annotated[
    str | None, typer.Argument(metavar="[WEIGHTS]", help="A name, file, run folder, URL or DOI. Default: compact.")
]
Sha256 = Annotated[str | None, typer.Option("--sha256", help="The file's SHA-256. A download needs it.")]


@weights.command("list")
def list_weights() -> None:
    """Show the shipped and the downloaded weights."""
    rows = [(name, path, "default" if name == DEFAULT else "shipped") for name, path in shipped_weights().items()]
    rows += [(", ".join(names) or "(no name)", path, "downloaded") for path, names in cached_weights()]
    for name, path, origin in rows:
        console.print(f"{name:<16} {origin:<11} {path.stat().st_size / 1e6:7.1f} MB  {path}")
    console.print(f"Downloads are kept in {cache_folder()}. Set PETGAN_CACHE to change that.")


@weights.command()
def fetch(
    url: Annotated[str, typer.Argument(help="A URL, or doi:DOI/FILE on Zenodo, figshare or Dataverse.")],
    sha256: Sha256 = None,
    name: Annotated[str | None, typer.Option(help="A name for --weights to take from now on.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Take the name from other weights.")] = False,
) -> None:
    """Download weights into the cache, and check them."""
    if not is_remote(url):
        raise PetganError(f"{url}: is not a URL or a DOI. Weights on this computer need no fetching: use --weights.")
    if name is not None:
        name_record(name)
    model = _load(url, sha256)
    if name is not None:
        name_download(name, model.sha256, overwrite)
    console.print(f"{model.name}: {model.preset} weights, checked and cached.")
    spec = name or f"URL --sha256 {model.sha256}"
    console.print(f"Use them with: petgan reconstruct INPUT -o OUT --weights {spec}")


@weights.command()
def verify(spec: Spec = None, sha256: Sha256 = None) -> None:
    """Check the tensors' checksum, shapes and values, and the file's SHA-256 if one is given."""
    model = _load(spec, sha256)
    console.print(f"{model.name}: sound {model.preset} weights, with SHA-256 {model.sha256}")


@weights.command()
def describe(
    spec: Spec = None,
    sha256: Sha256 = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the whole recipe.")] = False,
) -> None:
    """Show the network, and how it was trained."""
    model = _load(spec, sha256)
    facts: dict[str, Any] = {
        "name": model.name,
        "preset": model.preset,
        "sha256": model.sha256,
        "parameters": sum(parameter.numel() for parameter in model.generator.parameters()),
        "network": asdict(model.config),
        "training": dict(model.training),
    }
    if as_json:
        typer.echo(json.dumps(facts, indent=2))
        return
    facts |= facts.pop("network") | facts.pop("training")
    facts = {key: value for key, value in facts.items() if not isinstance(value, dict)}  # the recipes
    for key, value in facts.items():
        console.print(f"{key:<18} {value}")


def _load(spec: str | None, sha256: str | None) -> Model:
    from petgan.networks.weights import load_weights

    with progress("Fetching the weights") as advance:
        return load_weights(spec, sha256, progress=advance)


def register(app: typer.Typer) -> None:
    app.add_typer(weights, name="weights")

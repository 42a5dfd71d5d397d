"""Reading a recipe, changing it from the command line, and opening the data that it describes."""

from __future__ import annotations

import json
import tomllib
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from petgan.core.errors import PetganError
from petgan.core.scanners import SCANNERS, known_scanner
from petgan.io.images.folder import open_image_folder
from petgan.io.scans.sinogram_files import describe
from petgan.networks.configuration import from_table, require
from petgan.training.batch import Data
from petgan.training.compact_data import CompactData, CompactDataConfig
from petgan.training.plane_data import PlaneData, PlaneDataConfig
from petgan.training.recipe import Recipe
from petgan.training.user_images import UserImages

_PACKAGE = Path(__file__).resolve().parents[1]
_FOLDERS = (_PACKAGE / "data" / "recipes", _PACKAGE.parents[1] / "recipes")  # in a wheel, and in a checkout
_MOST_BYTES = 10**6


def shipped_recipes() -> dict[str, Path]:
    folder = next((folder for folder in _FOLDERS if folder.is_dir()), _FOLDERS[0])
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_recipe(source: str | Path) -> Recipe:
    """From a TOML file, or by a shipped recipe's name."""
    path = Path(source) if Path(source).is_file() else shipped_recipes().get(str(source).lower())
    if path is None:
        raise PetganError(f"{source}: no such recipe. Give a TOML file, or one of: {', '.join(shipped_recipes())}.")
    if path.stat().st_size > _MOST_BYTES:
        raise PetganError(f"{path}: is too large to be a recipe. Give a TOML file.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise PetganError(f"{path}: is not UTF-8 text. Save the recipe as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PetganError(
            f"{path}: is not valid TOML: {error}. Text needs quotes, and Windows paths 'single' ones."
        ) from None
    return parse_recipe(table, str(path))


def parse_recipe(table: object, source: str) -> Recipe:
    try:
        recipe = from_table(Recipe, table)
        _data_config(recipe)
    except (ValueError, PetganError) as error:
        raise PetganError(
            f"{source}: {str(error).rstrip('.')}. Correct it; docs/training.md lists the settings."
        ) from None
    return recipe


def as_table(recipe: Recipe) -> dict[str, Any]:
    table: dict[str, Any] = json.loads(json.dumps(asdict(recipe)))
    return table


def adapt_recipe(
    recipe: Recipe,
    *,
    settings: Sequence[str] = (),
    scanner: str | Path | None = None,
    psf_fwhm_mm: float | None = None,
    images: str | Path | None = None,
    start_from: str | Path | None = None,
    steps: int | None = None,
) -> Recipe:
    """The recipe with the options of `petgan train` applied. None leaves a part as it is."""
    recipe = _with_scanner(_with_settings(recipe, settings), str(scanner) if scanner else None, psf_fwhm_mm)
    recipe = replace(recipe, images=str(images)) if images else recipe
    recipe = replace(recipe, start_from=str(start_from)) if start_from else recipe
    return recipe if steps is None else _with_steps(recipe, steps)


def _with_settings(recipe: Recipe, settings: Sequence[str]) -> Recipe:
    """Each setting is KEY=VALUE, such as network.width=16 or stage.2.losses.ssim=0. Stages count from 1."""
    table = as_table(recipe)
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        *parents, last = key.split(".")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = {"true": True, "false": False}.get(text.lower(), text)  # text needs no quotes
        place: Any = table
        for name in parents:
            numbered = {str(n): item for n, item in enumerate(place, 1)} if isinstance(place, list) else place
            place = numbered.get(name) if isinstance(numbered, dict) else None
        if not equals or not isinstance(place, dict):
            raise PetganError(f"--set {setting}: names no setting. Write as in network.width=16 or stage.1.steps=500.")
        place[last] = value
    return parse_recipe(table, "--set")


def _with_steps(recipe: Recipe, steps: int) -> Recipe:
    """Stretch or shrink all stages alike, to `steps` in all. Each keeps at least one."""
    if steps < 1:
        raise PetganError(f"--steps {steps}: give at least 1.")
    stages, planned, given = [], 0, 0
    for later, stage in zip(reversed(range(len(recipe.stage))), recipe.stage, strict=True):
        planned += stage.steps
        end = max(min(planned * steps // recipe.steps, steps - later), given + 1)
        stages.append(replace(stage, steps=end - given))
        given = end
    return replace(recipe, stage=tuple(stages))


def _with_scanner(recipe: Recipe, scanner: str | None, psf_fwhm_mm: float | None = None) -> Recipe:
    """Simulate one scanner only, given by its name or by any header of its scans."""
    data, known_mm = dict(recipe.data), None
    if scanner is not None:
        if not Path(scanner).is_file() and (known := known_scanner(scanner)):
            geometry, known_mm = known.geometry(), known.resolution_fwhm_mm
        elif Path(scanner).is_file() or Path(scanner).suffix:
            source = describe(Path(scanner))
            geometry, known_mm = source.layout.geometry, source.info.resolution_fwhm_mm
        else:
            names = ", ".join(known.key for known in SCANNERS)
            raise PetganError(f"--scanner {scanner}: no such file or scanner. Give a header, or one of: {names}.")
        data["geometry"] = asdict(geometry)
    if psf_fwhm_mm is not None and not 0 <= psf_fwhm_mm <= 30:
        raise PetganError(f"--psf-fwhm {psf_fwhm_mm}: give the resolution in mm, from 0 to 30.")
    if psf_fwhm_mm is not None:
        data["psf_fwhm_mm"] = psf_fwhm_mm
    elif known_mm is not None:
        data.setdefault("psf_fwhm_mm", known_mm)
    return parse_recipe(as_table(replace(recipe, data=data)), "--scanner")


def open_data(recipe: Recipe, cache: Path) -> Data:
    config = _data_config(recipe)
    if recipe.images is not None:
        folder = open_image_folder(Path(recipe.images))
        config, cache = replace(config, extra=UserImages(folder.readers)), cache / folder.fingerprint
    if isinstance(config, CompactDataConfig):
        return CompactData(config, cache)
    return PlaneData(config, cache, lambda step: recipe.config.modules == 2 and recipe.at(step)[1].train != "module1")


def _data_config(recipe: Recipe) -> CompactDataConfig | PlaneDataConfig:
    config = (
        from_table(CompactDataConfig, recipe.data, "data")
        if recipe.preset == "compact"
        else from_table(PlaneDataConfig, recipe.data, "data")
    )
    require(config, 0, 2**32, "seed")
    require(config, 0, 1, "extra_share")
    if config.psf_fwhm_mm is not None:
        require(config, 0, 30, "psf_fwhm_mm")
    if config.geometry is not None:
        require(config.geometry, 1, 4096, "planes", "views", "bins")
        require(config.geometry, 0.1, 30, "plane_mm", "bin_mm")
    return config

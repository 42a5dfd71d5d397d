"""A recipe: the network, the data and the schedule of one training run."""

from __future__ import annotations

import json
import math
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from petgan.core.errors import PetganError
from petgan.core.scanners import SCANNERS, known_scanner
from petgan.io.images.folder import open_image_folder
from petgan.io.scans.registry import describe
from petgan.io.tables import read_text
from petgan.networks.configuration import from_table
from petgan.networks.paper import ReceptiveField
from petgan.networks.presets import NetworkConfig, Preset, network_config
from petgan.networks.vgg import PUBLIC_VGGS
from petgan.training.compact_data import CompactData, CompactDataConfig
from petgan.training.data import Batch, Count, Data, DataConfig, Seed, Share
from petgan.training.options import RecipeChanges
from petgan.training.phantoms import UserImages
from petgan.training.plane_data import PlaneData, PlaneDataConfig

_PACKAGE = Path(__file__).resolve().parents[1]
_FOLDERS = (_PACKAGE / "data" / "recipes", _PACKAGE.parents[1] / "recipes")  # in a wheel, and in a checkout
_MOST_BYTES = 10**6
_HELD_OUT_EVERY, _MOST_HELD_OUT = 5, 24  # of a user's images
_Weight = Annotated[float, Meta(ge=0, le=1e9)]
_Multiple = Annotated[float, Meta(ge=0, le=100)]
_Decay = Annotated[float, Meta(ge=0, le=0.999999)]


@dataclass(frozen=True)
class LossWeights:
    adversarial: _Weight = 0.0
    pixel: _Weight = 0.0
    feature: _Weight = 0.0  # the discriminator's hidden layers
    style: _Weight = 0.0  # VGG
    content: _Weight = 0.0  # VGG
    ssim: _Weight = 0.0

    def __post_init__(self) -> None:
        if not any(vars(self).values()):
            raise ValueError("pixel, or another loss, must have a weight above 0")

    @property
    def need_discriminator(self) -> bool:
        return bool(self.adversarial or self.feature)

    @property
    def need_vgg(self) -> bool:
        return bool(self.style or self.content)


LOSSES: tuple[str, ...] = tuple(loss.name for loss in fields(LossWeights))
PAPER_LOSSES = LossWeights(adversarial=1, pixel=1, feature=10, style=1e-4, content=1e-4, ssim=5)


@dataclass(frozen=True)
class Stage:
    steps: Count
    learning_rate: tuple[Share, Share] = (2e-4, 2e-4)  # at the stage's start and at its end
    losses: LossWeights = PAPER_LOSSES  # on the last module that is trained
    train: Literal["both", "module1", "module2", "uncertainty"] = "both"
    coarse_share: Share = 0.0  # of the pixel loss, on Module 1's image, when both are trained
    overshoot_share: _Multiple = 0.0  # of the pixel loss, added for ringing and false spots; compact only
    overshoot_fade: _Multiple = 0.0  # that share is halved where the signal is this many times the noise
    lesion_share: _Multiple = 0.0  # of the pixel loss, added for lesions' means and maxima; compact only
    discriminator_learning_rate: Share = 2e-4

    def trains(self, part: str) -> bool:
        """Whether this part of the generator moves. The uncertainty head moves alone, by its likelihood alone."""
        owner = part if part in ("module2", "uncertainty") else "module1"
        return self.train == owner or (self.train == "both" and owner != "uncertainty")

    @property
    def needs_vgg(self) -> bool:
        return self.losses.need_vgg and self.train != "uncertainty"


@dataclass(frozen=True)
class Recipe:
    preset: Preset
    stage: Annotated[tuple[Stage, ...], Meta(max_length=1000)]
    version: Literal[1] = 1
    network: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    seed: Seed = 0  # of the first weights, the latents and the planes drawn; the data have their own
    start_from: str | None = None  # weights: a name or a file
    images: str | None = None  # a folder of the user's own
    optimiser: Literal["adamw", "muon"] = "adamw"
    betas: tuple[_Decay, _Decay] = (0.9, 0.99)  # AdamW's
    momentum: _Decay = 0.95  # Muon's
    weight_decay: _Weight = 0.0
    clip_norm: _Weight = 1.0  # of the generator's gradient; 0 for none
    average_decay: _Decay = 0.999  # of the moving average, which is what is validated and exported
    precision: Literal["mixed", "float32"] = "mixed"
    storage: Literal["float32", "float16"] = "float32"
    pixel_norm: Literal[1, 2] = 2
    planes_per_step: Annotated[int, Meta(ge=1, le=4096)] = 4  # that all losses but the pixel loss see
    receptive_field: ReceptiveField = 10
    discriminator_width: Annotated[int, Meta(ge=1, le=512)] = 64
    vgg: str = PUBLIC_VGGS[0]
    vgg_depth: Literal[1, 2, 3, 4, 5] = 5
    log_every: Count = 20
    checkpoint_every: Count = 500  # validation comes with it

    def __post_init__(self) -> None:
        if self.config.modules == 1:  # so that any recipe can train Module 1 alone
            object.__setattr__(self, "stage", tuple(stage for stage in self.stage if stage.trains("module1")))
        if not self.stage:
            raise ValueError("no stage trains this network")
        _ = self.data_config
        extras = any(stage.overshoot_share or stage.lesion_share for stage in self.stage)
        if self.preset != "compact" and (self.optimiser == "muon" or extras):
            raise ValueError('overshoot_share, lesion_share and optimiser = "muon" are for the compact preset only')
        heads = [stage.train == "uncertainty" for stage in self.stage]
        if heads != sorted(heads) or (any(heads) and not self.network.get("uncertainty_width")):
            raise ValueError('stages with train = "uncertainty" come last, and need network.uncertainty_width')

    @property
    def config(self) -> NetworkConfig:
        return network_config(self.preset, self.network)

    @property
    def data_config(self) -> DataConfig:
        kind: type[DataConfig] = CompactDataConfig if self.preset == "compact" else PlaneDataConfig
        return from_table(kind, self.data, "data")

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stage)

    def at(self, step: int) -> tuple[int, Stage, float]:
        """The number, from 1, of the stage that holds `step`, from 0; the stage; and the learning rate."""
        for number, stage in enumerate(self.stage, 1):
            if step < stage.steps:
                first, last = stage.learning_rate
                return number, stage, first + (last - first) * (step + 0.5) / stage.steps
            step -= stage.steps
        raise IndexError("past the last stage")


def shipped_recipes() -> dict[str, Path]:
    folder = next((folder for folder in _FOLDERS if folder.is_dir()), _FOLDERS[0])
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_recipe(source: str | Path) -> Recipe:
    """From a TOML file, or by a shipped recipe's name."""
    path = Path(source) if Path(source).is_file() else shipped_recipes().get(str(source).lower())
    if path is None:
        raise PetganError(f"{source}: no such recipe. Give a TOML file, or one of: {', '.join(shipped_recipes())}.")
    try:
        table = tomllib.loads(read_text(path, _MOST_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        advice = "Text needs quotes, and Windows paths 'single' ones."
        raise PetganError(f"{path}: is not valid TOML: {error}. {advice}") from None
    return parse_recipe(table, str(path))


def parse_recipe(table: object, source: str) -> Recipe:
    try:
        return from_table(Recipe, table)
    except ValueError as error:
        raise PetganError(f"{source}: {error}. Correct it; docs/training.md lists the settings and limits.") from None


def as_table(recipe: Recipe) -> dict[str, Any]:
    table: dict[str, Any] = json.loads(json.dumps(asdict(recipe)))
    return table


def changed(recipe: Recipe, source: object, **settings: Any) -> Recipe:
    """With other settings, checked. `source` is what a refusal blames."""
    return parse_recipe(as_table(recipe) | settings, str(source))


def adapt_recipe(recipe: Recipe, **changes: Any) -> Recipe:
    """The recipe with the keywords of `RecipeChanges` applied."""
    asked = RecipeChanges(**changes)
    recipe = _with_scanner(_with_settings(recipe, asked.settings), asked.scanner, asked.psf_fwhm_mm)
    images, start_from = str(asked.images) if asked.images else recipe.images, asked.start_from or recipe.start_from
    recipe = replace(recipe, images=images, start_from=start_from)
    return recipe if asked.steps is None else _with_steps(recipe, asked.steps)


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
            raise PetganError(
                f"`settings` {setting}: names no setting. Write as in network.width=16 or stage.1.steps=500."
            )
        place[last] = value
    return parse_recipe(table, "`settings`")


def _with_steps(recipe: Recipe, steps: int) -> Recipe:
    """Stretch or shrink all stages alike, to `steps` in all. Each keeps at least one."""
    stages, planned, given = [], 0, 0
    for later, stage in zip(reversed(range(len(recipe.stage))), recipe.stage, strict=True):
        planned += stage.steps
        end = max(min(planned * steps // recipe.steps, steps - later), given + 1)
        stages.append(replace(stage, steps=end - given))
        given = end
    return replace(recipe, stage=tuple(stages))


def _with_scanner(recipe: Recipe, scanner: str | Path | None, psf_fwhm_mm: float | None) -> Recipe:
    """Simulate one scanner only, given by its name or by any header of its scans."""
    data, known_mm = dict(recipe.data), None
    if scanner:
        if not Path(scanner).is_file() and (known := known_scanner(str(scanner))):
            geometry, known_mm = known.geometry(), known.resolution_fwhm_mm
        elif Path(scanner).is_file() or Path(scanner).suffix:
            source = describe(Path(scanner))
            geometry, known_mm = source.layout.geometry, source.info.resolution_fwhm_mm
        else:
            names = ", ".join(known.key for known in SCANNERS)
            raise PetganError(f"`scanner` {scanner}: no such file or scanner. Give a header, or one of: {names}.")
        if math.isnan(geometry.bin_mm + geometry.plane_mm):
            raise PetganError(f"{scanner}: states no bin size or plane spacing. Add them with: petgan import")
        data["geometry"] = asdict(geometry)
    if psf_fwhm_mm is not None:
        data["psf_fwhm_mm"] = psf_fwhm_mm
    elif known_mm is not None:
        data.setdefault("psf_fwhm_mm", known_mm)
    return changed(recipe, "`scanner`", data=data)


@dataclass(frozen=True)
class Examples:
    """What a run learns from, and what it is scored on."""

    batch: Callable[..., Batch]  # as `Data.batch`
    validation: Callable[[], list[Batch]]  # scans of our generators' objects
    own_validation: Callable[[], list[Batch]] | None = None  # scans of the user's images
    note: str = ""


def open_data(recipe: Recipe, cache: Path) -> Examples:
    simulated = _data(recipe, cache)
    if recipe.images is None:
        return Examples(simulated.batch, simulated.validation)
    folder = open_image_folder(Path(recipe.images))
    readers, cache = list(folder.readers), cache / folder.fingerprint
    held_out = readers[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY][:_MOST_HELD_OUT]
    note = f"Loaded {len(readers)} image{'s' * (len(readers) > 1)} of yours. " + (
        f"{len(held_out)} of them will be kept out of training, for its scores."
        if held_out
        else f"With fewer than {_HELD_OUT_EVERY}, none is kept out of training, so their scores will flatter it."
    )
    mixed = _data(recipe, cache / "trained", UserImages([reader for reader in readers if reader not in held_out]))
    only = replace(recipe, data=recipe.data | {"extra_share": 1})
    scored = _data(only, cache / "scored", UserImages(held_out or readers))
    return Examples(mixed.batch, simulated.validation, scored.validation, note)


def _data(recipe: Recipe, cache: Path, own: UserImages | None = None) -> Data:
    config = recipe.data_config
    if isinstance(config, CompactDataConfig):
        return CompactData(config, cache, own)
    assert isinstance(config, PlaneDataConfig)
    refined = recipe.config.modules == 2
    return PlaneData(config, cache, lambda step: refined and recipe.at(step)[1].train != "module1", own)

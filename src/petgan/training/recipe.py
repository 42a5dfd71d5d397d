"""A recipe: the network, the data and the schedule of one training run."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from petgan.networks.configuration import require
from petgan.networks.discriminator import ReceptiveField
from petgan.networks.presets import NetworkConfig, network_config


@dataclass(frozen=True)
class LossWeights:
    adversarial: float = 0.0
    pixel: float = 0.0
    feature: float = 0.0  # the discriminator's hidden layers
    style: float = 0.0  # VGG
    content: float = 0.0  # VGG
    ssim: float = 0.0

    def __post_init__(self) -> None:
        require(self, 0, math.inf, *LOSSES)
        if not any(vars(self).values()):
            raise ValueError("pixel, or another loss, must have a weight above 0")

    @property
    def need_discriminator(self) -> bool:
        return bool(self.adversarial or self.feature)

    @property
    def need_vgg(self) -> bool:
        return bool(self.style or self.content)


LOSSES = tuple(loss.name for loss in fields(LossWeights))
PAPER_LOSSES = LossWeights(adversarial=1, pixel=1, feature=10, style=1e-4, content=1e-4, ssim=5)


@dataclass(frozen=True)
class Stage:
    steps: int
    learning_rate: tuple[float, float] = (2e-4, 2e-4)  # at the stage's start and at its end
    losses: LossWeights = PAPER_LOSSES  # on the last module that is trained
    train: Literal["both", "module1", "module2"] = "both"
    coarse_share: float = 0.0  # of the pixel loss, on Module 1's image, when both are trained
    overshoot_share: float = 0.0  # of the pixel loss, added for ringing and false spots; compact only
    overshoot_fade: float = 0.0  # that share is halved where the signal is this many times the noise
    discriminator_learning_rate: float = 2e-4

    def __post_init__(self) -> None:
        require(self, 1, math.inf, "steps")
        require(self, 0, 100, "overshoot_share", "overshoot_fade")
        require(self, 0, 1, "learning_rate", "coarse_share", "discriminator_learning_rate")


@dataclass(frozen=True)
class Recipe:
    preset: Literal["compact", "paper", "deeppet"]
    stage: tuple[Stage, ...]
    version: Literal[1] = 1
    network: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    seed: int = 0  # of the first weights, the latents and the planes drawn; the data have their own
    start_from: str | None = None  # weights: a name or a file
    images: str | None = None  # a folder of the user's own
    optimiser: Literal["adamw", "muon"] = "adamw"
    betas: tuple[float, float] = (0.9, 0.99)  # AdamW's
    momentum: float = 0.95  # Muon's
    weight_decay: float = 0.0
    clip_norm: float = 1.0  # of the generator's gradient; 0 for none
    average_decay: float = 0.999  # of the moving average, which is what is validated and exported
    precision: Literal["mixed", "float32"] = "mixed"
    storage: Literal["float32", "float16"] = "float32"
    pixel_norm: Literal[1, 2] = 2
    planes_per_step: int = 4  # that all losses but the pixel loss see
    receptive_field: ReceptiveField = 10
    discriminator_width: int = 64
    vgg: str = "timm/vgg19.tv_in1k"
    vgg_depth: int = 5
    log_every: int = 20
    checkpoint_every: int = 500  # validation comes with it

    def __post_init__(self) -> None:
        if self.config.modules == 1:  # so that any recipe can train Module 1 alone
            object.__setattr__(self, "stage", tuple(stage for stage in self.stage if stage.train != "module2"))
        if not self.stage:
            raise ValueError("no stage trains this network")
        require(self, 0, 2**32, "seed")
        require(self, 0, math.inf, "weight_decay", "clip_norm")
        require(self, 0, 0.999999, "betas", "momentum", "average_decay")
        require(self, 1, math.inf, "planes_per_step", "log_every", "checkpoint_every")
        require(self, 1, 512, "discriminator_width")
        require(self, 1, 5, "vgg_depth")
        if self.preset != "compact" and any(stage.overshoot_share for stage in self.stage):
            raise ValueError("overshoot_share is for the compact preset only")
        if self.optimiser == "muon" and self.preset != "compact":
            raise ValueError('optimiser = "muon" is for the compact preset only')

    @property
    def config(self) -> NetworkConfig:
        return network_config(self.preset, self.network)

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

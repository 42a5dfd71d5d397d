"""One step of training, for every preset, on one process or many."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer

from petgan.core.errors import PetganError
from petgan.networks.compact import LEVEL_CHANNEL, NOISE_CHANNEL, fixed_latent
from petgan.networks.paper import PaperGenerator, PatchDiscriminator
from petgan.networks.presets import Generator, build_generator
from petgan.networks.vgg import VggFeatures
from petgan.training import losses, processes
from petgan.training.data import Batch
from petgan.training.recipes import LossWeights, Recipe, Stage

_MOST_FAILURES = 20  # steps in a row with a gradient that is not finite
_ACTIVE = 0.2  # of the activity nearby: what lies within the object
_UNTRAINED = "untrained/module2"
_Critic = tuple[PatchDiscriminator, Optimizer]


class Trainer:
    """A step depends on the recipe, the step's number, the batch and `state()` alone, so resumption is exact."""

    def __init__(self, recipe: Recipe, device: str = "cpu") -> None:
        self.recipe, self.device, self.step, self.failures = recipe, device, 0, 0
        self.rank = processes.rank()
        self.mixed = recipe.precision == "mixed" and has_bfloat16(device)
        torch.manual_seed(recipe.seed)
        self.generator = build_generator(recipe.config).to(device)
        self.average = copy.deepcopy(self.generator).eval().requires_grad_(False)
        self.module2_trained = False  # until it is, its image is noise
        self.optimisers = _optimisers(self.generator, recipe)
        self.discriminators: dict[str, _Critic] = {}

    @cached_property
    def vgg(self) -> VggFeatures:
        return VggFeatures(self.recipe.vgg, self.recipe.vgg_depth).to(self.device)

    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        """The weights may have parts that this network lacks. An optional part that they lack starts afresh."""
        state, given = self.generator.state_dict(), {key.partition(".")[0] for key in weights}
        for key, tensor in state.items():
            if key.partition(".")[0] not in {"module2", "timing", "uncertainty"} - given:
                if key not in weights or weights[key].shape != tensor.shape:
                    raise ValueError(f"does not fit the recipe's network, at {key}")
                state[key] = weights[key]
        self.generator.load_state_dict(state)
        self.average.load_state_dict(state)
        self.module2_trained = "module2" in given

    @property
    def untrained(self) -> list[str]:
        """The parts that are neither validated nor exported. The head fits only the generator that it last saw."""
        fitted = 0 < self.step <= self.recipe.steps and self.recipe.at(self.step - 1)[1].train == "uncertainty"
        return ["module2"] * (not self.module2_trained) + ["uncertainty"] * (not fitted)

    def advance(self, batch: Batch) -> dict[str, float]:
        """Take one step. Returns the unweighted losses that were in use, and the gradient's norm."""
        _, stage, rate = self.recipe.at(self.step)
        for name, part in self.generator.named_children():
            part.requires_grad_(stage.trains(name))
        trained = [parameter for parameter in self.generator.parameters() if parameter.requires_grad]
        backward = self._head_gradient if stage.train == "uncertainty" else self._image_gradient
        try:
            terms = backward(batch.to(self.device), stage, trained)
            norm = _descend(trained, self.optimisers.values(), rate, self.recipe.clip_norm)
        except (torch.OutOfMemoryError, MemoryError):
            raise PetganError(
                f"{self.device}: out of memory. Lower data.batch (data.batch_voxels for compact) or planes_per_step."
            ) from None
        self._conclude(norm)
        return {name: term.item() for name, term in terms.items()} | {"gradient": norm}

    def _head_gradient(self, batch: Batch, stage: Stage, trained: list[nn.Parameter]) -> dict[str, Tensor]:
        loss = losses.likelihood_loss(*self._error(self.generator, batch))
        loss.backward(inputs=trained)
        return {"likelihood": loss}

    def _image_gradient(self, batch: Batch, stage: Stage, trained: list[nn.Parameter]) -> dict[str, Tensor]:
        """The discriminator takes its step here too."""
        module = 1 if stage.train == "module1" else self.generator.config.modules
        discriminator = self._discriminator(f"discriminator{module}") if stage.losses.need_discriminator else None
        vgg = self.vgg if stage.losses.need_vgg else None
        torch.manual_seed(int(np.random.SeedSequence([self.recipe.seed, self.step, self.rank]).generate_state(1)[0]))
        coarse, output = self._generate(batch, stage)
        terms = {"pixel": losses.pixel_loss(output, batch.target, batch.weight, self.recipe.pixel_norm)}
        if discriminator or vgg or stage.losses.ssim:
            source = batch.inputs[:, :1] if module == 1 else coarse.detach()
            terms |= self._plane_losses(*self._planes(batch, source, output), stage.losses, discriminator, vgg)
        total = torch.stack([weight * terms[name] for name, weight in vars(stage.losses).items() if weight]).sum()
        if stage.overshoot_share:
            noise = stage.overshoot_fade * batch.inputs[:, NOISE_CHANNEL, None]
            terms["overshoot"] = losses.overshoot_loss(output, batch.target, batch.weight, noise)
            total = total + stage.overshoot_share * stage.losses.pixel * terms["overshoot"]
        if stage.lesion_share:
            terms["lesion"] = losses.lesion_loss(output, batch)
            total = total + stage.lesion_share * stage.losses.pixel * terms["lesion"]
        if stage.coarse_share and stage.train == "both" and module == 2:
            terms["coarse"] = losses.pixel_loss(coarse, batch.target, batch.weight, self.recipe.pixel_norm)
            total = total + stage.coarse_share * stage.losses.pixel * terms["coarse"]
        total.backward(inputs=trained, retain_graph=discriminator is not None)
        if discriminator:
            critic, optimiser = discriminator
            terms["discriminator"].backward(inputs=list(critic.parameters()))
            _descend(critic.parameters(), [optimiser], stage.discriminator_learning_rate, 0)
        self.module2_trained |= module == 2
        return terms

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """The averaged generator's pixel loss after each module, its SSIM, and the share within two deviations."""
        scores = []
        for batch in batches:
            batch = batch.to(self.device)
            images = self.predict(batch)
            _, fake, real = self._planes(batch, images[0], images[1], every=True)
            coarse, pixel = (losses.pixel_loss(image, batch.target, batch.weight) for image in images)
            scores.append({"coarse": coarse, "pixel": pixel, "ssim": losses.ssim(fake, real)})
            if "uncertainty" not in self.untrained:
                error, deviation, level = self._error(self.average, batch)
                active = batch.inputs[:, :1] > _ACTIVE * level
                scores[-1]["coverage"] = (active & (error.abs() < 2 * deviation)).sum() / active.sum().clamp_min(1)
        return {name: fmean(float(score[name]) for score in scores) for name in scores[0]}

    @torch.no_grad()
    def predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The averaged generator's images."""
        with self._autocast():
            coarse, refined = self.average(batch.inputs, batch.conditions, self._fixed_latent(batch))
        return coarse.float(), (refined if self.module2_trained else coarse).float()

    def _error(self, generator: Generator, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Of the image that reconstruction would give; its predicted deviation; and the activity nearby."""
        with self._autocast():
            _, image, deviation = generator(batch.inputs, batch.conditions, self._fixed_latent(batch), deviation=True)
        return image.float().clamp_min(0) - batch.target, deviation, batch.inputs[:, LEVEL_CHANNEL, None]

    def _fixed_latent(self, batch: Batch) -> Tensor:
        """The one that reconstruction uses."""
        return fixed_latent(self.generator.config.latent, seed=0).to(self.device).expand(len(batch.inputs), -1)

    def state(self) -> dict[str, Tensor]:
        """Every tensor that the next step depends on."""
        networks, optimisers = self._parts()
        state = {f"{name}/{key}": t for name, net in networks.items() for key, t in net.state_dict().items()}
        for name, optimiser in optimisers.items():
            for index, slots in optimiser.state_dict()["state"].items():
                state |= {f"{name}/{index}.{slot}": tensor for slot, tensor in slots.items()}
        if not self.module2_trained:
            state[_UNTRAINED] = torch.ones(1)
        return {key: tensor.cpu().contiguous() for key, tensor in state.items()}

    def restore(self, step: int, state: Mapping[str, Tensor]) -> None:
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in state.items():
            name, _, rest = key.partition("/")
            parts[name][rest] = tensor.clone()
        for name in parts.keys() & {"discriminator1", "discriminator2"}:
            self._discriminator(name)
        networks, optimisers = self._parts()
        for name, network in networks.items():
            network.load_state_dict(parts[name])
        for name, optimiser in optimisers.items():
            slots: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, tensor in parts[name].items():
                index, _, slot = key.partition(".")
                slots[int(index)][slot] = tensor
            optimiser.load_state_dict(optimiser.state_dict() | {"state": dict(slots)})
        self.step, self.module2_trained = step, _UNTRAINED not in state

    def _parts(self) -> tuple[dict[str, nn.Module], dict[str, Optimizer]]:
        networks: dict[str, nn.Module] = {"generator": self.generator, "average": self.average}
        optimisers = dict(self.optimisers)
        for name, pair in self.discriminators.items():
            networks[name], optimisers[f"{name}_adam"] = pair
        return networks, optimisers

    def _discriminator(self, name: str) -> _Critic:
        if name not in self.discriminators:
            torch.manual_seed(self.recipe.seed + int(name[-1]))
            net = PatchDiscriminator(self.recipe.receptive_field, self.recipe.discriminator_width).to(self.device)
            self.discriminators[name] = net, AdamW(net.parameters(), betas=(0.5, 0.999), weight_decay=0, fused=True)
        return self.discriminators[name]

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(torch.device(self.device).type, torch.bfloat16, enabled=self.mixed)

    def _generate(self, batch: Batch, stage: Stage) -> tuple[Tensor, Tensor]:
        """Module 1's image, and the image that the stage is judged on."""
        latent = torch.randn(len(batch.inputs), self.generator.config.latent, device=self.device)
        with self._autocast():
            if stage.train == "module1" and isinstance(self.generator, PaperGenerator):
                return self.generator(batch.inputs, batch.conditions, None)
            coarse, refined = self.generator(batch.inputs, batch.conditions, latent)
        return coarse.float(), (coarse if stage.train == "module1" else refined).float()

    def _planes(
        self, batch: Batch, source: Tensor, output: Tensor, every: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The module's input, its output and the truth on a few planes, from -1 to 1."""
        counted = (batch.weight > 0).flatten(0, 2)
        odds = counted.flatten(1).float().mean(1)
        if every:
            chosen = odds.nonzero()[:, 0]
        else:
            chosen = torch.multinomial(odds + 1e-9, min(self.recipe.planes_per_step, len(odds)))
        given, fake, real = (volume.flatten(0, 2)[chosen] for volume in (source, output, batch.target))
        planes = [plane[:, None] for plane in (given, torch.where(counted[chosen], fake, real), real)]
        given, fake, real = map(losses.squash, planes) if self.recipe.preset == "compact" else planes
        return given, fake, real

    def _plane_losses(
        self,
        source: Tensor,
        fake: Tensor,
        real: Tensor,
        weights: LossWeights,
        discriminator: _Critic | None,
        vgg: VggFeatures | None,
    ) -> dict[str, Tensor]:
        terms = {"ssim": 1 - losses.ssim(fake, real)} if weights.ssim else {}
        if discriminator:  # one pass serves both players, who then move at once
            with self._autocast():
                (fake_logits, fakes), (real_logits, reals) = (discriminator[0](source, x) for x in (fake, real))
            terms["discriminator"] = losses.discriminator_loss(real_logits, fake_logits)
            if weights.adversarial:
                terms["adversarial"] = losses.adversarial_loss(fake_logits)
            if weights.feature:
                terms["feature"] = losses.feature_loss(fakes, reals)
        if vgg:
            with self._autocast():
                fakes, reals = vgg(fake), vgg(real)
            if weights.style:
                terms["style"] = losses.style_loss(fakes, reals)
            if weights.content:
                terms["content"] = losses.content_loss(fakes, reals)
        return terms

    @torch.no_grad()
    def _conclude(self, gradient_norm: float) -> None:
        self.failures = 0 if math.isfinite(gradient_norm) else self.failures + 1
        if self.failures >= _MOST_FAILURES:
            raise PetganError(f"Step {self.step} diverged: the gradient is not finite. Lower the learning rate.")
        self.step += 1
        decay = min(self.recipe.average_decay, self.step / (self.step + 9))  # so that the first weights fade early
        averages, currents = ([*net.parameters(), *net.buffers()] for net in (self.average, self.generator))
        for average, current in zip(averages, currents, strict=True):
            if average.is_floating_point():
                average.lerp_(current, 1 - decay)


def has_bfloat16(device: str) -> bool:
    """Whether the device computes in bfloat16 natively; emulating it is slower than float32."""
    if device.startswith("cuda"):
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _optimisers(generator: Generator, recipe: Recipe) -> dict[str, Optimizer]:
    matrices = generator.matrix_parameters() if recipe.optimiser == "muon" else []  # type: ignore[operator]
    rest = [parameter for parameter in generator.parameters() if all(parameter is not m for m in matrices)]
    adamw = AdamW(rest, betas=recipe.betas, weight_decay=recipe.weight_decay, fused=True)
    if not matrices:
        return {"adamw": adamw}
    muon = Muon(matrices, weight_decay=recipe.weight_decay, momentum=recipe.momentum, adjust_lr_fn="match_rms_adamw")
    return {"adamw": adamw, "muon": muon}


def _descend(
    parameters: Iterable[nn.Parameter], optimisers: Iterable[Optimizer], rate: float, clip_norm: float
) -> float:
    """Average the gradient over the processes, clip it and step, unless it is not finite. Returns its norm."""
    moved = [parameter for parameter in parameters if parameter.grad is not None]
    processes.average([parameter.grad for parameter in moved if parameter.grad is not None])
    norm = nn.utils.clip_grad_norm_(moved, clip_norm or math.inf, foreach=True)
    for optimiser in optimisers:
        if norm.isfinite():
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
        optimiser.zero_grad()
    return float(norm)

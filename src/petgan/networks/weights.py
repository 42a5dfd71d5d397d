"""Weights files: safetensors that carry their own configuration."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from petgan.core.errors import PetganError
from petgan.core.progress import Progress
from petgan.networks.presets import (
    INPUT_VERSIONS,
    PRESETS,
    Generator,
    NetworkConfig,
    build_generator,
    network_config,
    preset_of,
)
from petgan.networks.sources import locate

FORMAT_VERSION = 1
_KEY = "petgan weights"
_WITHOUT = {"module2": {"modules": 1}, "uncertainty": {"uncertainty_width": 0}}  # the parts that a network may lack
_STORED = torch.float16, torch.float32
_REMEDY = "Fetch or copy it again, or give other weights."


@dataclass(frozen=True, eq=False)
class Model:
    generator: Generator  # in evaluation mode, without gradients
    preset: str
    config: NetworkConfig
    name: str
    sha256: str
    training: Mapping[str, Any] = field(default_factory=dict)  # the recipe, steps and compute, as the file has them


def load_weights(
    spec: str | Path | None = None, sha256: str | None = None, device: str = "cpu", progress: Progress | None = None
) -> Model:
    """`spec` is a name, a file, a run folder, or a URL or DOI with its `sha256`. None means the shipped weights."""
    path, name, digest = locate(spec, sha256, progress)
    header, tensors = read_tensors(path, _KEY, FORMAT_VERSION)
    preset, network = str(header.get("preset")), header.get("network")
    try:
        if preset not in PRESETS or not isinstance(network, dict):
            raise ValueError(f"preset must be one of {', '.join(PRESETS)}, with a network")
        check_input_version(path, header, preset)
        generator = outline(network_config(preset, network))
        if not all(t.dtype in _STORED and t.sum(dtype=torch.float32).isfinite() for t in tensors.values()):
            raise ValueError("a tensor holds values that are not finite floating-point numbers")
        if tensors_sha256(tensors) != header.get("tensors_sha256"):
            raise ValueError("the tensors do not match the checksum that was saved with them")
        if {key: t.shape for key, t in tensors.items()} != {key: t.shape for key, t in generator.state_dict().items()}:
            raise ValueError("a tensor does not fit the network that the file describes")
    except ValueError as error:
        raise PetganError(f"{path}: the weights are damaged: {error}. {_REMEDY}") from None
    generator.load_state_dict({key: t.to(device, torch.float32, copy=True) for key, t in tensors.items()}, assign=True)
    generator.eval().requires_grad_(False)
    training = header.get("training")
    return Model(generator, preset, generator.config, name, digest, training if isinstance(training, dict) else {})


def outline(config: NetworkConfig) -> Generator:
    """The network's shapes alone: no memory and no random numbers, however large a file claims it to be."""
    with torch.device("meta"):
        return build_generator(config)


def check_input_version(path: Path, header: Mapping[str, Any], preset: str) -> None:
    """A network gives a plausible but wrong image from an input that it was not trained on."""
    if (trained := header.get("input_version", 1)) != INPUT_VERSIONS[preset]:
        raise PetganError(
            f"{path}: was trained on version {trained!r:.20} of the network's input, and this petgan makes version "
            f"{INPUT_VERSIONS[preset]}. Use the petgan that trained it, or train again with this one."
        )


def save_weights(
    path: Path,
    generator: Generator,
    training: Mapping[str, Any] | None = None,
    half: bool = False,
    untrained: Collection[str] = (),
) -> None:
    """`half` stores float16. The file holds a network without the `untrained` parts. The caller stages it."""
    tensors = {key: tensor.to("cpu", torch.float32).contiguous() for key, tensor in generator.state_dict().items()}
    if half:
        tensors |= {key: tensors[key].half() for key, _ in generator.named_parameters()}
    network = asdict(generator.config)
    for part in untrained:
        if getattr(generator, part, None) is not None:
            network |= _WITHOUT[part]
            tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(f"{part}.")}
    header = {
        "preset": preset_of(generator.config),
        "input_version": INPUT_VERSIONS[preset_of(generator.config)],
        "network": network,
        "training": dict(training or {}),
    }
    write_tensors(path, _KEY, FORMAT_VERSION, header, tensors)


def write_tensors(path: Path, kind: str, version: int, header: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    """The file is on the disk when this returns, so that a power cut cannot leave a name without its contents."""
    path.touch()
    mode = path.stat().st_mode
    header = {"version": version, **header, "tensors_sha256": tensors_sha256(tensors)}
    try:
        save_file(tensors, path, {kind: json.dumps(header)})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)  # safetensors makes its files private
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def read_tensors(path: Path, kind: str, version: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The JSON header that is stored under the key `kind`, and the tensors."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if kind not in metadata:
                held = next((f"a {key}" for key in metadata if key.startswith("petgan ")), "another program's tensors")
                raise PetganError(f"{path}: holds {held:.40}, not {kind}. Give a file that petgan train wrote as such.")
            header = json.loads(metadata[kind])
            if header["version"] != version:
                raise PetganError(
                    f"{path}: is in format {header['version']!r:.20}, and this petgan reads format {version}. "
                    "Use the petgan that wrote it."
                )
            return header, {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise PetganError(f"{path}: is damaged, or is not a safetensors file ({error!s:.200}). {_REMEDY}") from None


def tensors_sha256(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(tensors[key].numpy().data)
    return digest.hexdigest()

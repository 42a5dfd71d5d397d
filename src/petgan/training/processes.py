"""Several processes under torchrun, each with its own batches. With one process, all of this does nothing."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

from petgan.core.errors import PetganError


@contextmanager
def joined(device: str) -> Iterator[str]:
    """Join the processes that torchrun started, if it did. Yields this one's device."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ or count() > 1:
        yield device
        return
    if device != "cpu":
        number = int(os.environ.get("LOCAL_RANK", "0"))
        if number >= torch.cuda.device_count():
            raise PetganError(f"torchrun started more processes than the {number} GPUs here. Lower --nproc-per-node.")
        device = f"cuda:{number}"
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device != "cpu" and distributed.is_nccl_available() else "gloo")
    try:
        yield device
    finally:
        distributed.destroy_process_group()


def count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if count() > 1 else 0


def average(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its mean over the processes."""
    if count() > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape)).div_(count())


def highest(value: int, device: str) -> int:
    """The greatest of the processes' values. Each waits here for the others."""
    if count() == 1:
        return value
    shared = torch.tensor(value, device=device)
    distributed.all_reduce(shared, distributed.ReduceOp.MAX)
    return int(shared)

"""Choosing where torch computes."""

from __future__ import annotations

from petgan.core.errors import PetganError


def choose_device(name: str = "auto") -> str:
    """Turn "auto", "cpu" or "cuda" into the name of a torch device that exists."""
    if name not in ("auto", "cpu", "cuda"):
        raise PetganError(f"--device {name}: no such device. Use auto, cpu or cuda.")
    if name == "cpu":
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if name == "cuda":
        cause = "finds no CUDA GPU" if torch.version.cuda else "was built without CUDA"
        raise PetganError(f"--device cuda: this torch {cause}. Use --device cpu, or a CUDA build of torch and a GPU.")
    return "cpu"

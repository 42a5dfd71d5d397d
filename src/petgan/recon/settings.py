"""What a reconstruction is asked to do, and what it gives back. Importing this does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from petgan.core.geometry import Array


class Method(StrEnum):
    GAN = "gan"
    FBP = "fbp"
    OSEM = "osem"
    OSEM_PSF = "osem-psf"


class Filter(StrEnum):
    RAMP = "ramp"
    SHEPP_LOGAN = "shepp-logan"
    COSINE = "cosine"
    HAMMING = "hamming"
    HANN = "hann"


@dataclass(frozen=True)
class Settings:
    method: Method = Method.GAN
    psf_fwhm_mm: float = 0.0  # gan and osem-psf
    iterations: int = 4  # osem and osem-psf
    subsets: int = 14
    filter: Filter = Filter.RAMP  # fbp
    cutoff: float = 1.0  # fbp, as a fraction of the Nyquist frequency
    post_filter_mm: float = 0.0  # FWHM of a final 3D Gaussian
    modules: int = 2  # gan: 1 stops after Module 1
    seed: int = 0  # gan: chooses the latent
    device: str = "cpu"


@dataclass(frozen=True, eq=False)
class Reconstruction:
    values: Array  # (planes, y, x) on scanner axes; `image.to_patient` places it
    misfit: float  # RMS of data minus projected image, over the data's noise: near 1 when it fits

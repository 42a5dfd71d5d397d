"""The methods, as frozen objects that own their options and names. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, Self

from petgan.core.errors import PetganError
from petgan.core.options import Options, option

if TYPE_CHECKING:
    from torch import Tensor

    from petgan.core.geometry import SinogramGeometry
    from petgan.core.sinogram import ScanInfo
    from petgan.networks.weights import Model
    from petgan.operators.base import AcquisitionModel

UNKNOWN_PSF_BINS = 1.5  # cautious, as too wide a kernel rings
EVIDENCE_SUBSETS = 14  # the weights are trained on iterates with this many
UNCERTAINTY, DIFFERENCE = "uncertainty", "difference"  # the maps that `Gan.uncertainty` adds
Parameter = tuple[str, str, float]  # as BIDS lists them: label, unit and value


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


@dataclass(frozen=True, eq=False)
class Iterate:
    """The (pixels, planes) image after an EM iteration. The next iteration overwrites it."""

    number: int
    done: float  # the share of the method's work
    image: Tensor


OnIterate = Callable[[Iterate], bool | None]  # True ends OSEM early


@dataclass(frozen=True, eq=False)
class Solution:
    """What a method makes of one model. The image and the maps are (pixels, planes), in the model's unit."""

    image: Tensor
    notes: tuple[str, ...] = ()
    facts: Mapping[str, float] = field(default_factory=dict)  # sidecar keys, whose values can be averaged over planes
    maps: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class _CommonOptions(Options):
    post_filter_mm: float = option(0.0, "--post-filter", "FWHM of a final 3D Gaussian.", "MM", low=0, high=100)


@dataclass(frozen=True, kw_only=True)
class _FbpOptions(_CommonOptions):
    filter: Filter = option(Filter.RAMP, "--filter", "For fbp.")
    cutoff: float = option(1.0, "--cutoff", "For fbp: of the Nyquist frequency.", "FRACTION", low=0.01, high=1)


@dataclass(frozen=True, kw_only=True)
class _OsemOptions(_CommonOptions):
    iterations: int = option(4, "--iterations", "For osem and osem-psf.", "N", low=1, high=10_000)
    subsets: int = option(14, "--subsets", "For osem and osem-psf.", "N", low=1, high=10_000)


@dataclass(frozen=True, kw_only=True)
class _PsfOptions(_CommonOptions):
    psf_fwhm_mm: float | None = option(
        None, "--psf-fwhm", "Resolution, for gan and osem-psf. 0: none. Default: the scanner's.", "MM", low=0, high=30
    )


@dataclass(frozen=True, kw_only=True)
class _GanOptions(_PsfOptions):
    weights: str | None = option(None, "--weights", "For gan. Default: the weights in the package.", "NAME|FILE|URL")
    weights_sha256: str | None = option(None, "--sha256", "Of the weights. A URL or DOI needs it.", "HASH")
    modules: int = option(2, "--modules", "For gan. 1 stops after Module 1.", "1|2", low=1, high=2)
    seed: int = option(0, "--seed", "For gan: chooses the latent.", "N", low=0, high=2**63 - 1)
    uncertainty: bool = option(False, "--uncertainty", "For gan: also write each voxel's standard deviation.")


def resolution_mm(given_mm: float | None, info: ScanInfo, geometry: SinogramGeometry) -> float:
    """The user's figure, or else the scanner's, or else a cautious guess."""
    choices = (given_mm, info.resolution_fwhm_mm, UNKNOWN_PSF_BINS * geometry.bin_mm)
    return next(mm for mm in choices if mm is not None)


@dataclass(frozen=True, kw_only=True)
class Reconstructor(_CommonOptions):
    """A method with its options. `kind` is "2D" or "3D", with " TOF" if the data kept their time of flight."""

    method: ClassVar[Method]
    series_number: ClassVar[int]
    context_planes: ClassVar[int] = 0  # how far one plane affects another, beyond the resolution

    def run(self, model: AcquisitionModel, on_iterate: OnIterate = lambda _: None) -> Solution:
        """`model` has `subset_count` subsets and a resolution of `blur_mm`."""
        raise NotImplementedError

    def series_label(self, kind: str = "2D") -> str:
        """DICOM's Reconstruction Method."""
        raise NotImplementedError

    def description(self, kind: str = "2D") -> tuple[str, list[Parameter]]:
        """The name and parameters for BIDS."""
        raise NotImplementedError

    def ready(self, info: ScanInfo, geometry: SinogramGeometry, device: str = "cpu") -> Self:
        """As it will run on this scan: with no option left to a default that depends on the data."""
        if isinstance(self, _PsfOptions):
            return replace(self, psf_fwhm_mm=resolution_mm(self.psf_fwhm_mm, info, geometry))
        return self

    @property
    def map_names(self) -> tuple[str, ...]:
        """Of the volumes that it gives beside the image."""
        return ()

    @property
    def blur_mm(self) -> float:
        return (self.psf_fwhm_mm or 0.0) if isinstance(self, _PsfOptions) else 0.0

    @property
    def subset_count(self) -> int:
        return EVIDENCE_SUBSETS

    @property
    def needs_stack(self) -> bool:
        """Whether it takes only a `StackModel`, so that 3D data must be rebinned. Ask once it is `ready`."""
        return False

    @property
    def name(self) -> str:
        """What the result is called in tables and folder names."""
        return self.method.value

    def sidecar(self, kind: str = "2D") -> dict[str, Any]:
        """Its keys in `image.json`. None stands for a key to leave out."""
        name, parameters = self.description(kind)
        labels, units, values = zip(*parameters, strict=True)
        stated = {name: getattr(self, name) for name in self.declared() if not name.startswith("weights")}  # a path
        return {
            "Settings": {"method": self.method, **stated},
            "ReconMethodName": name,
            "ReconMethodParameterLabels": labels,
            "ReconMethodParameterUnits": units,
            "ReconMethodParameterValues": values,
            "ReconFilterType": "Gaussian" if self.post_filter_mm else "none",
            "ReconFilterSize": self.post_filter_mm or None,
        }


@dataclass(frozen=True, kw_only=True)
class Fbp(Reconstructor, _FbpOptions):
    method, series_number, needs_stack = Method.FBP, 902, True

    def run(self, model: AcquisitionModel, on_iterate: OnIterate = lambda _: None) -> Solution:
        from petgan.recon.stack import StackModel

        assert isinstance(model, StackModel)
        return Solution(model.back_projected(self.filter, self.cutoff))

    def series_label(self, kind: str = "2D") -> str:
        return f"FBP {self.filter}"

    def description(self, kind: str = "2D") -> tuple[str, list[Parameter]]:
        return f"2D FBP, {self.filter} filter", [("cutoff", "Nyquist", self.cutoff)]


@dataclass(frozen=True, kw_only=True)
class Osem(Reconstructor, _OsemOptions):
    method, series_number = Method.OSEM, 903

    def run(self, model: AcquisitionModel, on_iterate: OnIterate = lambda _: None) -> Solution:
        from petgan.recon.em import iterate

        image = model.start_image()
        for number in range(1, self.iterations + 1):
            iterate(image, model.subsets)
            if on_iterate(Iterate(number, number / self.iterations, image)):
                break
        return Solution(model.balanced(image))

    def series_label(self, kind: str = "2D") -> str:
        return f"OSEM{kind}{' PSF' * isinstance(self, _PsfOptions)} {self.iterations}i{self.subsets}s"

    def description(self, kind: str = "2D") -> tuple[str, list[Parameter]]:
        return f"{kind} OSEM", [("iterations", "none", self.iterations), ("subsets", "none", self.subsets)]

    def ready(self, info: ScanInfo, geometry: SinogramGeometry, device: str = "cpu") -> Self:
        return replace(super().ready(info, geometry), subsets=min(self.subsets, geometry.views))

    @property
    def subset_count(self) -> int:
        return self.subsets


@dataclass(frozen=True, kw_only=True)
class OsemPsf(Osem, _PsfOptions):
    method, series_number = Method.OSEM_PSF, 904

    def description(self, kind: str = "2D") -> tuple[str, list[Parameter]]:
        name, parameters = super().description(kind)
        return f"{name}-PSF", [*parameters, ("psf_fwhm", "mm", self.blur_mm)]


@dataclass(frozen=True, kw_only=True)
class Gan(Reconstructor, _GanOptions):
    method, series_number, context_planes = Method.GAN, 901, 8
    network: Any = field(default=None, repr=False)  # a loaded `Model`, which `ready` takes from `weights`

    def run(self, model: AcquisitionModel, on_iterate: OnIterate = lambda _: None) -> Solution:
        from petgan.recon.gan import reconstruct_gan

        return reconstruct_gan(model, self, on_iterate)

    def loaded(self, device: str = "cpu") -> Model:
        from petgan.networks.weights import load_weights

        network = self.network or load_weights(self.weights, self.weights_sha256, device)
        if self.uncertainty and getattr(network.generator, "uncertainty", None) is None:
            raise PetganError(
                f"{network.name}: these weights have no uncertainty head. Leave out `uncertainty`, or add one to "
                "compact weights with: petgan train uncertainty --start-from WEIGHTS -o RUN"
            )
        return network

    def series_label(self, kind: str = "2D") -> str:
        return "Modular GAN" + " Module 1" * (self.modules == 1) + f" {kind}" * (kind != "2D")

    def description(self, kind: str = "2D") -> tuple[str, list[Parameter]]:
        parameters = [("psf_fwhm", "mm", self.blur_mm), ("modules", "none", self.modules), ("seed", "none", self.seed)]
        return f"{kind} " * (kind != "2D") + "Modular GAN", parameters

    def ready(self, info: ScanInfo, geometry: SinogramGeometry, device: str = "cpu") -> Self:
        return replace(super().ready(info, geometry), network=self.loaded(device))

    def sidecar(self, kind: str = "2D") -> dict[str, Any]:
        return super().sidecar(kind) | {"Weights": {"Name": self.loaded().name, "SHA256": self.loaded().sha256}}

    @property
    def needs_stack(self) -> bool:
        return self.loaded().preset != "compact"

    @property
    def map_names(self) -> tuple[str, ...]:
        return (UNCERTAINTY, DIFFERENCE) * self.uncertainty

    @property
    def name(self) -> str:
        return "gan-module-1" if self.modules == 1 else super().name


METHODS: dict[Method, type[Reconstructor]] = {kind.method: kind for kind in (Gan, Fbp, Osem, OsemPsf)}


@dataclass(frozen=True, kw_only=True)
class MethodOptions(_GanOptions, _FbpOptions, _OsemOptions):
    """The options of all methods together, as the command takes them."""

    def reconstructor(self, method: Method) -> Reconstructor:
        """That method, with its own of these options."""
        return METHODS[method].of(vars(self))


def uses(method: Method, name: str) -> bool:
    """Whether the option of this name can have an effect on the method. Only a method's own options cannot."""
    return name not in MethodOptions.__dataclass_fields__ or name in METHODS[method].__dataclass_fields__

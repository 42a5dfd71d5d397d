"""The acquisition model of counts as the scanner recorded them: every segment and TOF bin, and Poisson noise."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, one_hot, pad

from petgan.core.data import BACKGROUND, Additive, AttenuationMap, ProjectionData, direct_sum, parts_of
from petgan.core.device import memory_bytes, release_memory
from petgan.core.errors import PetganError
from petgan.core.geometry import FWHM_PER_SIGMA, Grid, centres_mm
from petgan.core.progress import Progress
from petgan.core.segments import Layout, Reader
from petgan.core.sinogram import Correction, Sinogram
from petgan.operators.base import Chain, Operator, Subset, boxed, unboxed
from petgan.operators.blur import smooth
from petgan.operators.cylindrical import CylindricalProjector, CylindricalSystem, VolumeBlur
from petgan.operators.listed import MOST_BINS, ListedProjector, Tally, tally
from petgan.operators.support import Lattice, Support, find_support, whole_field
from petgan.recon.grid import lattice_for
from petgan.recon.methods import Reconstructor
from petgan.recon.run import Estimate, solve

_MU_PIXEL_MM = 4.0  # about the detector's own resolution
_SHARE_CELL_MM, _SHARE_VIEWS = 8.0, 42  # how finely an additive term's shares of the TOF bins are kept
_MODEL_ERROR = 0.03  # of the signal: what sampling and inexact corrections leave unexplained
_MISFIT_SUBSETS, _MISFIT_SLAB_MM, _MISFIT_STRIP_MM = 2, 28.0, 20.0
_NOISE_SUBSETS, _NOISE_FWHM_MM = 3, 24.0
_SCATTER_DOUBT, _RANDOMS_DOUBT = 0.25, 0.02  # how far too low each estimate may be, outside the body
_LEAST_TRUES = 0.05  # of the prompts, for the first image
_LARGE_SUBSET = 2_000_000  # listed bins
_MEMORY_SHARE = 0.8
_LEAST_OFFSET = 1e-6
_FEWEST_LINES = 1.5  # of trues through an average voxel, in a subset
_FEWEST_SUBSETS = 4
_SPARSE = 0.15  # prompts in a voxel; so few resolve nothing that longer nodes would blur


@lru_cache(maxsize=1)
def system_for(layout: Layout, lattice: Lattice, subsets: int, device: str, rough: bool = False) -> CylindricalSystem:
    """Built once for the frames and methods of a scan."""
    geometry, pixel_mm = layout.geometry, lattice.grid.pixel_mm
    radius_mm = np.hypot(*lattice.xy_mm.T).max(initial=0) + pixel_mm + geometry.bin_mm
    reached = np.flatnonzero(np.abs(geometry.s_mm) <= radius_mm)
    bins = slice(int(reached[0]), int(reached[-1]) + 1)
    return CylindricalSystem(layout, lattice.xy_mm, pixel_mm, bins, subsets, device, rough)


def support_of(data: ProjectionData) -> Support | None:
    """The outline of the activity. What is left of an inexact scatter estimate must not count as activity."""
    background = np.zeros((1, 1, 1), np.float32)
    for kind, term in data.additive.items():
        doubt = _SCATTER_DOUBT if kind in (Correction.SCATTER, BACKGROUND) else _RANDOMS_DOUBT
        background = background + direct_sum(data.layout, term.read) * np.float32(1 + doubt)
    return find_support(Sinogram(direct_sum(data.layout, data.prompts), data.geometry, background=background))


def lattice_of(data: ProjectionData, grid: Grid, support: Support | None = None) -> Lattice:
    stack = Sinogram(direct_sum(data.layout, data.prompts), data.geometry)
    return lattice_for(stack, grid, support or support_of(data) or whole_field(data.geometry))


def reconstruct_volume(
    data: ProjectionData,
    grid: Grid,
    method: Reconstructor,
    device: str = "cpu",
    progress: Progress | None = None,
    support: Support | None = None,
    model_of: Callable[[Lattice, int, float, str], VolumeModel] | None = None,
) -> Estimate:
    """Reconstruct counts with all their segments and TOF bins. `support` saves the search for it.

    `model_of` builds a model that holds more than `data`, such as the other poses of a head.
    """
    method = method.ready(data.info, data.geometry, device)
    lattice = lattice_of(data, grid, support)
    with torch.inference_mode():
        model = (model_of or partial(VolumeModel, data))(lattice, method.subset_count, method.blur_mm, device)
    estimate = solve(model, method, progress)
    joined = ("The counts are too few for so many subsets, so fewer were used.",) * model.joined
    return replace(estimate, notes=estimate.notes + joined)


def _check_size(data: ProjectionData, system: CylindricalSystem) -> None:
    lines = data.layout.planes * data.geometry.views * (system.bins.stop - system.bins.start)
    bins = lines * len(system.tof_bins)
    filled = min(bins, data.totals().prompts / data.count_size) if data.totals else 0
    needed = 16 * filled + 4 * lines * (3 + len(data.additive))
    if bins >= MOST_BINS or needed > _MEMORY_SHARE * memory_bytes():
        raise PetganError(
            f"A fully 3D reconstruction of these {bins:,} bins needs {needed / 1e9:.0f} GB, which is over this "
            f'machine\'s memory or the limit of {MOST_BINS:,} bins. Give `tof=False`, or `rebinning="fore"`.'
        )


@dataclass(frozen=True, eq=False)
class _Views:
    """What a subset keeps of all its bins, the empty ones too."""

    listed: ListedProjector
    factors: Tensor  # (stored planes, views, bins)
    background: Tensor  # counts in the misfit's cells


@dataclass(frozen=True, eq=False)
class _Joined:
    """Operators whose results are laid end to end."""

    operators: tuple[Operator, ...]
    sizes: tuple[int, ...]

    def forward(self, image: Tensor) -> Tensor:
        return torch.cat([operator.forward(image) for operator in self.operators])

    def adjoint(self, values: Tensor) -> Tensor:
        parts = zip(self.operators, values.split(self.sizes), strict=True)
        return reduce(Tensor.add_, (operator.adjoint(part) for operator, part in parts))


def together(parts: list[Subset]) -> Subset:
    operators, sizes = tuple(part.operator for part in parts), tuple(len(part.counts) for part in parts)
    operator: Operator = _Joined(operators, sizes)
    chains = [one for one in operators if isinstance(one, Chain)]
    if len(chains) == len(parts) and all(chain.first is chains[0].first for chain in chains):  # one blur serves all
        operator = Chain(chains[0].first, _Joined(tuple(chain.second for chain in chains), sizes))
    counts, offset = torch.cat([part.counts for part in parts]), torch.cat([part.offset for part in parts])
    return Subset(operator, counts, offset, torch.stack([part.sensitivity for part in parts]).sum(0))


class VolumeModel:
    """An `AcquisitionModel` that holds only the non-empty bins. The factors are the same in every TOF bin."""

    correlation = (0.0, 0.0)

    def __init__(
        self, data: ProjectionData, lattice: Lattice, subsets: int, psf_fwhm_mm: float = 0.0, device: str = "cpu"
    ) -> None:
        assert data.events
        self.lattice, self.psf_fwhm_mm, self.device = lattice, psf_fwhm_mm, device
        self.planes, self._count_size = data.geometry.planes, data.count_size
        self.timing_fwhm_mm = data.layout.tof.fwhm_mm if data.layout.tof else math.inf
        prompts = data.totals().prompts / data.count_size if data.totals else math.inf
        sparse = prompts < _SPARSE * len(lattice.indices) * self.planes
        self._system = system = system_for(data.layout, lattice, subsets, device, sparse)
        _check_size(data, system)
        self._blur = VolumeBlur(lattice, self.planes, psf_fwhm_mm, device)
        self._middle = torch.from_numpy(system.planes.middle).to(device)
        tallies, factors = tally(system, data.events()), self._factors(data)
        additive = [(self._by_subset(self._lines([term.read])), self._shares(term)) for term in data.additive.values()]

        # The unit is the level of a flat image with as many trues.
        ones = torch.ones(len(lattice.indices), self.planes, device=device)
        flat = float((system.subsets[0].forward(ones).sum(0) * factors[0]).sum(dtype=torch.float64))
        prompts = sum(float(counts.sum(dtype=np.float64)) for bands in tallies for _, counts in bands)
        seen = len(system.tof_bins) / len(data.layout.tof.centres_mm) if data.layout.tof else 1
        background = seen * sum(float(part.sum()) for parts, _ in additive for part in parts)
        trues = max(prompts - background, _LEAST_TRUES * prompts)
        self.unit = trues / system.count / flat if trues > 0 < flat else 1.0

        self._parts: list[Subset] = []
        self._views: list[_Views] = []
        for projector in system.subsets:  # what a subset has used is freed
            terms = [(parts.pop(0).div_(self._count_size), shares) for parts, shares in additive]
            self._add_subset(projector, tallies.pop(0), factors.pop(0).mul_(self.unit / self._count_size), terms)
            if len(self._parts[-1].counts) > _LARGE_SUBSET:
                release_memory()
        self.trues = trues / self._count_size
        self.subsets = self._enough_counts(self.trues)

    def _enough_counts(self, trues: float) -> list[Subset]:
        """A voxel that a subset's few lines all miss would die, so sparse subsets are joined."""
        tof, pixels = self._system.layout.tof, len(self.lattice.indices)
        length = min(math.hypot(tof.fwhm_mm, tof.bin_mm) / self.lattice.grid.pixel_mm if tof else math.inf, pixels**0.5)
        most = trues * length / (pixels * self.planes * _FEWEST_LINES)
        count = max(2 * int(most / 2), _FEWEST_SUBSETS)  # in pairs, whose difference shows the noise
        if count >= len(self._parts):
            return self._parts
        return [together(self._parts[first::count]) for first in range(count)]

    def _lines(self, readers: Iterable[Reader]) -> Tensor:
        """The product of the readers on the system's run of bins: (stored planes, views, bins)."""
        layout, bins, readers = self._system.layout, self._system.bins, list(parts_of(readers))
        product = np.ones((layout.planes, layout.geometry.views, bins.stop - bins.start), np.float32)
        for segment in layout.segments:
            for read in readers:
                product[layout.stored(segment)] *= np.broadcast_to(read(segment), layout.shape(segment))[..., bins]
        return torch.from_numpy(product).to(self.device)

    def _by_subset(self, lines: Tensor) -> list[Tensor]:
        return [lines[:, projector.views].contiguous() for projector in self._system.subsets]

    def _factors(self, data: ProjectionData) -> list[Tensor]:
        factors = self._lines(data.detection)
        if data.mu_map:
            system = self._system
            factors *= _survival(data.mu_map, system.layout, system.bins.start, system.bins.stop, self.device)
        return self._by_subset(factors)

    def _shares(self, term: Additive) -> Tensor | None:
        """Each TOF bin's share of the term, in coarse cells: (TOF bins, planes, views, bins). None if they are even."""
        geometry, tof = self._system.layout.geometry, self._system.layout.tof
        if tof is None or term.in_tof_bin is None:
            return None
        spans = (geometry.planes * geometry.plane_mm, geometry.bins * geometry.bin_mm)
        planes, bins = (math.ceil(mm / _SHARE_CELL_MM) for mm in spans)
        parts = (torch.from_numpy(np.array(term.in_tof_bin(n), np.float32)) for n in range(len(tof.centres_mm)))
        sizes = planes, _SHARE_VIEWS, bins
        cells = torch.cat(
            [interpolate(p[None, None], np.minimum(p.shape, sizes).tolist(), mode="area")[0] for p in parts]
        )
        cells = cells.clamp_min_(0) + 1e-6 * float(cells.mean()) + 1e-30
        return (cells / cells.sum(0))[self._system.tof_bins].to(self.device)

    def _background(
        self, projector: CylindricalProjector, additive: list[tuple[Tensor, Tensor | None]]
    ) -> Iterator[Tensor]:
        """The additive terms' counts, band by band."""
        system, geometry = self._system, self._system.layout.geometry
        tof_bins = len(system.layout.tof.centres_mm) if system.layout.tof else 1
        for band, shape in zip(system.bands, projector.shapes, strict=True):
            bins = slice(band.bins.start - system.bins.start, band.bins.stop - system.bins.start)
            total = torch.zeros(1, *shape[1:], device=self.device)
            for counts, shares in sorted(additive, key=lambda term: term[1] is not None):
                counts = counts[..., bins]
                if shares is None:
                    total += counts / tof_bins
                    continue
                for axis, at in ((2, projector.views), (3, band.bins), (1, self._middle)):
                    size = geometry.shape[axis - 1]
                    cell = (torch.arange(size, device=self.device)[at] * 2 + 1) * shares.shape[axis] // (2 * size)
                    shares = shares.index_select(axis, cell)
                total = shares.mul_(counts).add_(total)
            yield total.expand(shape).contiguous()

    def _add_subset(
        self,
        projector: CylindricalProjector,
        tallies: list[Tally],
        factors: Tensor,
        additive: list[tuple[Tensor, Tensor | None]],
    ) -> None:
        by_band = [part.contiguous() for part in factors.split([band.width for band in self._system.bands], -1)]
        places, counts, offsets, cells = [], [], [], []
        backgrounds = self._background(projector, additive)
        for (at, tallied), factor, background in zip(tallies, by_band, backgrounds, strict=True):
            places.append(torch.from_numpy(at).to(self.device))
            live = factor > 0
            cells += [self._cells(background * live)] if len(self._parts) < _MISFIT_SUBSETS else []
            offset = background.clamp_min_(0).div_(factor).view(-1).index_select(0, places[-1])
            offsets.append(offset.nan_to_num(1, 1).add_(_LEAST_OFFSET))
            counts.append(torch.from_numpy(tallied).to(self.device).div_(self._count_size).mul_(offset < math.inf))
        listed = ListedProjector(projector, tuple(places))
        sensitivity = self._blur.adjoint(projector.back_project(part[None] for part in by_band))
        found, offset = torch.cat(counts), torch.cat(offsets)
        if len(found) > _LARGE_SUBSET:  # 16 bits hold small counts exactly, and round an offset by 0.1 % either way
            found, offset = found.bfloat16() if found.max() <= 256 else found, offset.bfloat16()
        self._parts.append(Subset(Chain(self._blur, listed), found, offset, sensitivity))
        if cells:
            self._views.append(_Views(listed, factors, torch.stack(cells)))

    def _cells(self, band: Tensor) -> Tensor:
        """Sums over a band's bins and over slabs of planes, which hold enough counts to show a bias."""
        slab = self._middle // math.ceil(_MISFIT_SLAB_MM / self.lattice.geometry.plane_mm)
        sums = band.sum(3)
        return sums.new_zeros(len(sums), int(slab.max()) + 1, sums.shape[2]).index_add_(1, slab, sums)

    @property
    def joined(self) -> bool:
        return self.subsets is not self._parts

    def start_image(self) -> Tensor:
        return (self._sensitivity > 0).float()

    @cached_property
    def _sensitivity(self) -> Tensor:
        return sum((subset.sensitivity for subset in self._parts[1:]), self._parts[0].sensitivity)

    def noise_image(self) -> Tensor:
        """The planar model's measure. Timing makes a count tell of fewer voxels, and keeps others' counts away."""
        pixel_mm, tof = self.lattice.grid.pixel_mm, self._system.layout.tof
        chosen = self._parts[: None if self.joined else _NOISE_SUBSETS]
        counts = sum(subset.operator.adjoint(subset.counts.float()) for subset in chosen)
        sensitivity = sum(subset.sensitivity for subset in chosen)
        assert isinstance(counts, Tensor) and isinstance(sensitivity, Tensor)
        voxel_mm = self.lattice.voxel_mm
        above, below = (smooth(boxed(v, self.lattice), _NOISE_FWHM_MM, voxel_mm) for v in (counts, sensitivity))
        line_integral = unboxed(above / below.clamp_min(1e-30), self.lattice)
        if tof:
            sigma_mm = math.hypot(tof.fwhm_mm / FWHM_PER_SIGMA, tof.bin_mm / math.sqrt(12))
            line_integral *= 2 * math.sqrt(math.pi) * sigma_mm / tof.bin_mm
        variance = line_integral / self._sensitivity.clamp_min(1e-3 * float(self._sensitivity.mean()) + 1e-30)
        return (variance / pixel_mm).sqrt() / 2

    def balanced(self, image: Tensor) -> Tensor:
        """EM keeps the counts by itself, as long as no subset is too sparse."""
        return image

    def misfit(self, image: Tensor) -> float:
        """Over cells of a TOF bin, a strip and a slab: in each view, or summed over views if that shows more."""
        blurred, means, counts = self._blur.forward(image), [], []
        for views, subset in zip(self._views, self._parts, strict=False):
            factors = views.factors.split([band.width for band in self._system.bands], -1)
            bands = zip(views.listed.projector.project(blurred), factors, strict=True)
            means.append(torch.stack([self._cells(band * factor) for band, factor in bands]).add_(views.background))
            counts.append(torch.stack([self._cells(band) for band in views.listed.spread(subset.counts.float())]))
        starts_mm = [band.bins.start * self.lattice.geometry.bin_mm for band in self._system.bands]
        strips = one_hot(torch.tensor(starts_mm).div(_MISFIT_STRIP_MM).long()).T.to(self.device, torch.float64)
        mean, found = (torch.tensordot(strips, torch.cat(cells, -1).double(), 1) for cells in (means, counts))
        return max(_misfit(found, mean), _misfit(found.sum(-1), mean.sum(-1)))


def _misfit(found: Tensor, mean: Tensor) -> float:
    """Each cell is set against its own noise, so that faint ones count too."""
    variance = mean.clamp_min(0).maximum((_MODEL_ERROR * mean) ** 2)
    weight = 1 / (variance + 1 + _MODEL_ERROR**2 * variance.mean())
    return math.sqrt(((found - mean).square() * weight).sum() / (variance * weight).sum().clamp_min(1e-12))


@lru_cache(maxsize=1)
def _survival(mu_map: AttenuationMap, layout: Layout, first_bin: int, stop_bin: int, device: str) -> Tensor:
    """The chance that both photons leave the body, along each oblique line. Frames share it."""
    mu, merged = torch.from_numpy(mu_map.mu_per_mm), max(round(_MU_PIXEL_MM / mu_map.pixel_mm), 1)
    spare = [-count % merged for count in mu.shape[:0:-1]]
    mu = avg_pool2d(pad(mu, (0, spare[0], 0, spare[1])), merged)
    rows, columns = np.nonzero(mu.amax(0).numpy())
    x_mm, y_mm = (
        centres_mm(count, merged * mu_map.pixel_mm) + extra * mu_map.pixel_mm / 2
        for count, extra in zip(mu.shape[:0:-1], spare, strict=True)
    )
    survival = torch.ones(layout.planes, layout.geometry.views, stop_bin - first_bin, device=device)
    if len(rows):
        xy_mm, image = np.stack([x_mm[columns], y_mm[rows]], 1), mu[:, rows, columns].T.contiguous().to(device)
        untimed, bins = replace(layout, tof=None), slice(first_bin, stop_bin)
        for projector in CylindricalSystem(untimed, xy_mm, merged * mu_map.pixel_mm, bins, 14, device).subsets:
            survival[:, projector.views] = projector.forward(image)[0].neg_().exp_()
    return survival

"""Single-scatter simulation (Watson, IEEE Trans Nucl Sci 47:1587, 2000), with time of flight (54:1679, 2007).

The result is scatter over the detector's efficiency, in the units of an attenuated line integral, with no free
constant. Double scatter is added in the same sum. Scatter is smooth, so it is worked out for a few direct planes of a
ring of few detectors, and interpolated.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d, pad

from petgan.core.geometry import FWHM_PER_SIGMA, Coordinates, centres_mm
from petgan.core.segments import TimeOfFlight
from petgan.operators.blur import separable, smoothing_matrices

DETECTORS = 48  # in a ring
_MOST_POINTS = 1500
_MOST_SAMPLES = 28  # along each path from a scatter point
_LEAST_MU_PER_MM = 3e-4
_TABLE = 2048  # steps in the cosine of the scattering angle
_PAIR_STEPS = 32  # in each angle of a double scattering
_MOST_HARMONICS = 10
_KEV = 511.0


@dataclass(frozen=True)
class Ring:
    radius_mm: float
    field_radius_mm: float
    heights_mm: tuple[float, ...]  # of the direct planes to simulate
    window_kev: tuple[float, float]
    energy_resolution: float  # the FWHM at 511 keV, as a share of it


@dataclass(frozen=True, eq=False)
class Scatter:
    """Values of shape (TOF bins, heights, first detectors, radial steps), over a whole turn."""

    values: Tensor
    ring: Ring

    @property
    def steps(self) -> Coordinates:
        """How many detectors each pair is short of being opposite."""
        return centres_mm(self.values.shape[-1], 1)

    @property
    def s_mm(self) -> Coordinates:
        return self.ring.radius_mm * np.sin(np.pi * self.steps / DETECTORS)

    def on_lines(self, angles_rad: Coordinates, s_mm: Coordinates) -> Tensor:
        """(TOF bins, heights, views, bins). The root is interpolated, which follows the falling tails."""
        detector = angles_rad[:, None] * DETECTORS / (2 * np.pi) + self.steps / 2
        turning = _cubic((detector[..., None] - np.arange(DETECTORS) + DETECTORS / 2) % DETECTORS - DETECTORS / 2)
        step = np.arcsin(np.clip(s_mm / self.ring.radius_mm, -1, 1)) * DETECTORS / np.pi
        radial = _cubic(np.clip(step, self.steps[1], self.steps[-2])[:, None] - self.steps)
        turned = torch.einsum("khdt,vtd->khvt", self.values.clamp_min(0).sqrt(), turning)
        return (turned @ radial.T).clamp_min_(0).square_()

    def spread(self, fwhm_mm: float) -> Scatter:
        """Blurred across the lines, as by a further scattering."""
        widths_mm = np.gradient(self.s_mm)
        sigma_mm = fwhm_mm / FWHM_PER_SIGMA
        kernel = np.exp(-0.5 * (np.subtract.outer(self.s_mm, self.s_mm) / sigma_mm) ** 2) * widths_mm
        # Lines of one angle belong to different first detectors, so the blur is made on a common set of angles.
        harmonics = torch.fft.rfft(self.values, dim=2)
        phase = torch.from_numpy(np.exp(1j * np.pi / DETECTORS * np.outer(np.arange(harmonics.shape[2]), self.steps)))
        blurred = (harmonics * phase) @ torch.from_numpy(kernel.T / (sigma_mm * math.sqrt(2 * np.pi)) + 0j) / phase
        return replace(self, values=torch.fft.irfft(blurred, DETECTORS, dim=2).float())


def _cubic(distance: Coordinates) -> Tensor:
    """Keys' interpolation kernel."""
    d = np.abs(distance)
    near, far = (1.5 * d - 2.5) * d**2 + 1, ((-0.5 * d + 2.5) * d - 4) * d + 2
    return torch.from_numpy(np.where(d < 1, near, far * (d < 2)).astype(np.float32))


def _compton_total(energy: Tensor) -> Tensor:
    """The Klein-Nishina cross-section over 2 pi r_e^2, for an energy in units of 511 keV."""
    log = torch.log1p(2 * energy)
    first = (1 + energy) / energy**2 * (2 * (1 + energy) / (1 + 2 * energy) - log / energy)
    return first + log / (2 * energy) - (1 + 3 * energy) / (1 + 2 * energy) ** 2


def _compton(energy: Tensor, cos: Tensor) -> tuple[Tensor, Tensor]:
    """The energy left, and the chance in a steradian for each unit of optical depth at 511 keV."""
    ratio = 1 / (1 + energy * (1 - cos))
    return energy * ratio, ratio**2 * (ratio + 1 / ratio - 1 + cos**2) / (4 * np.pi * _compton_total(torch.ones(1)))


def _accepted(energy: Tensor, ring: Ring) -> Tensor:
    sigma = ring.energy_resolution / FWHM_PER_SIGMA * energy.sqrt()
    low, high = (torch.special.ndtr((kev / _KEV - energy) / sigma) for kev in ring.window_kev)
    return high - low


def _compton_tables(ring: Ring) -> tuple[Tensor, Tensor, Tensor]:
    """By the angle's cosine, from 1 down: the counted share of one scattering and of two, and the relative mu after.

    Two scatterings are taken as one, through their net angle. In two cases out of three they befall the same photon.
    """
    one = torch.ones(1, dtype=torch.float64)
    cos, unscattered = 1 - 2 * (torch.arange(_TABLE + 1) + 0.5 * one) / _TABLE, _accepted(one, ring)
    energy, chance = _compton(one, cos)
    once = chance * _accepted(energy, ring) / unscattered

    steps = (torch.arange(_PAIR_STEPS) + 0.5 * one) / _PAIR_STEPS
    net, first, around = torch.meshgrid(steps * 2 * np.pi / 3, steps * np.pi / 2, steps * np.pi, indexing="ij")
    second = net.cos() * first.cos() + net.sin() * first.sin() * around.cos()
    between, first_chance = _compton(one, first.cos())
    (after, same_chance), (other, other_chance) = _compton(between, second), _compton(one, second)
    same = same_chance * _accepted(after, ring)
    apart = other_chance * _accepted(between, ring) * _accepted(other, ring) / unscattered
    twice = (first_chance * (2 * same + apart) / 3 * first.sin()).mean((1, 2)) * np.pi**2 / unscattered
    twice = torch.from_numpy(np.interp(cos.arccos(), net[:, 0, 0], twice))
    counted = (torch.threshold(share, 1e-9, 0).float() for share in (once, twice))
    return *counted, (_compton_total(energy) / _compton_total(one)).float()  # type: ignore[return-value]


class SingleScatter:
    """All that depends on the attenuation alone. Volumes are centred (planes, y, x), with voxels of about 8 mm."""

    def __init__(
        self, mu_per_mm: Tensor, voxel_mm: tuple[float, float, float], ring: Ring, double: bool = True
    ) -> None:
        self._ring, size_mm = ring, torch.tensor(voxel_mm)
        axes = [torch.from_numpy(centres_mm(n, mm)).float() for n, mm in zip(mu_per_mm.shape, voxel_mm, strict=True)]
        points_mm, mass, cell = _scatter_points(mu_per_mm, axes)
        self._smoothing = smoothing_matrices(mu_per_mm.shape, [0.8 * cell / FWHM_PER_SIGMA] * 3)
        across_mm = 2 * float(points_mm[:, 1:].norm(dim=1).max()) + cell * max(voxel_mm)
        self._step_mm = max(across_mm / _MOST_SAMPLES, min(voxel_mm))
        self._along_mm = (torch.arange(math.ceil(across_mm / self._step_mm)) + 0.5) * self._step_mm
        widest = math.asin(min(ring.field_radius_mm / ring.radius_mm, 1)) * DETECTORS / np.pi
        self._reach = min(math.ceil(widest) + 1, DETECTORS // 2 - 2)

        turn = torch.arange(DETECTORS) * (2 * np.pi / DETECTORS)
        outward = torch.stack([0 * turn, -turn.cos(), turn.sin()], 1)
        shape, (once, twice, relative_mu) = torch.tensor(mu_per_mm.shape) + 2, _compton_tables(ring)
        start, padded_mu = points_mm / size_mm + shape / 2, pad(mu_per_mm, (1,) * 6).ravel()
        self._planes = []
        for height_mm in ring.heights_mm:
            path_mm = ring.radius_mm * outward + torch.tensor([height_mm, 0, 0]) - points_mm[:, None]
            length_mm = path_mm.norm(dim=2)
            toward = path_mm / length_mm[..., None]
            voxels = torch.zeros(*length_mm.shape, len(self._along_mm), dtype=torch.int32)
            for axis, count in enumerate(shape.tolist()):
                at = torch.addcmul(start[:, axis, None, None], toward[..., axis, None], self._along_mm / size_mm[axis])
                voxels.mul_(count).add_(at.clamp_(0, count - 1).int())
            absorbed = _sampled(padded_mu, voxels).sum(2) * self._step_mm
            solid_angle = (toward * outward).sum(2).clamp_min(0) / length_mm.square() * (2 * ring.radius_mm)
            cos = sum(part[..., None] * self._partners(part) for part in toward.unbind(2))
            index = ((1 + cos) * (_TABLE / 2)).clamp_(0, _TABLE).int()  # type: ignore[attr-defined]
            kernel = _sampled(relative_mu, index).mul_(self._partners(-absorbed)).clamp_min_(-30).exp_()
            depth = absorbed * (double / 2)  # where a further scattering can lie; each pair of them comes up twice
            counted = _sampled(once, index).addcmul_(_sampled(twice, index), depth[..., None] + self._partners(depth))
            kernel.mul_(counted).mul_(self._partners(solid_angle))
            kernel *= (solid_angle * absorbed.neg().exp() * (mass * math.prod(voxel_mm))[:, None])[..., None]
            self._planes.append((voxels, length_mm, kernel))

    def _partners(self, values: Tensor) -> Tensor:
        """From (points, detectors) to the values at each detector's partners: (points, detectors, steps)."""
        index = (torch.arange(DETECTORS + 2 * self._reach) + DETECTORS // 2 - self._reach) % DETECTORS
        return values[:, index].unfold(1, 2 * self._reach + 1, 1)

    def __call__(self, activity: Tensor, tof: TimeOfFlight | None = None) -> Scatter:
        """A decay x from a scatter point shows at x plus half the difference of its paths: one phase for each part."""
        padded = pad(separable(self._smoothing, activity), (1,) * 6).ravel() * self._step_mm
        per_mm, to_bins = _harmonics(tof, len(self._along_mm) * self._step_mm)
        waves = torch.view_as_real(_phase(torch.outer(self._along_mm, per_mm))).flatten(1)
        halves = []
        for voxels, length_mm, kernel in self._planes:
            emitted = torch.view_as_complex((_sampled(padded, voxels) @ waves).unflatten(2, (-1, 2)))
            sums = [(kernel * emitted[..., :1].real).sum(0).to(torch.complex64)]
            for harmonic in range(1, len(per_mm)):
                delay = _phase(length_mm * (per_mm[harmonic] / 2))
                early = emitted[..., harmonic] * delay.conj()
                sums.append((self._partners(delay) * early[..., None]).mul_(kernel).sum(0))
            halves.append(torch.stack(sums).flip(2))
        half = torch.stack(halves, 1)  # for decays between the scatter point and the first detector
        steps = torch.arange(-self._reach, self._reach + 1)
        second = (torch.arange(DETECTORS)[:, None] - steps - DETECTORS // 2) % DETECTORS
        whole = half + half[:, :, second, self._reach - steps].conj()
        return Scatter(torch.tensordot(to_bins, whole, 1).real.contiguous(), self._ring)


def _sampled(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.ravel()).view(index.shape)


def _phase(angle_rad: Tensor) -> Tensor:
    return torch.complex(angle_rad.cos(), angle_rad.sin())


def _scatter_points(mu_per_mm: Tensor, axes_mm: list[Tensor]) -> tuple[Tensor, Tensor, int]:
    """The centres of mass and the summed mu of cubic cells, and a cell's side in voxels."""
    moments = torch.stack([mu_per_mm, *(mu_per_mm * axis for axis in torch.meshgrid(*axes_mm, indexing="ij"))])
    for cell in range(2, 9):
        ends = [side for count in mu_per_mm.shape[::-1] for side in (-count % cell // 2, (-count % cell + 1) // 2)]
        sums = avg_pool3d(pad(moments, ends), cell).flatten(1)
        sums = sums[:, sums[0] > min(_LEAST_MU_PER_MM, float(sums[0].max()) / 2)]
        if sums.shape[1] <= _MOST_POINTS:
            break
    return (sums[1:] / sums[0]).T, sums[0] * cell**3, cell


def _harmonics(tof: TimeOfFlight | None, across_mm: float) -> tuple[Tensor, Tensor]:
    """The frequencies of a Fourier series along the line, and the matrix from its terms to the TOF bins."""
    if tof is None:
        return torch.zeros(1), torch.ones(1, 1, dtype=torch.complex64)
    period_mm = 1.5 * across_mm + 3 * tof.fwhm_mm
    # Scatter has no fine detail along the line, so sharp timing is blurred to what the series can hold.
    sigma_mm = max(tof.fwhm_mm / FWHM_PER_SIGMA, 2.7 * period_mm / (2 * np.pi * _MOST_HARMONICS))
    per_mm = 2 * np.pi / period_mm * np.arange(round(2.7 * period_mm / (2 * np.pi * sigma_mm)) + 1)
    edges_mm = np.clip(np.add.outer(tof.centres_mm, (-tof.bin_mm / 2, tof.bin_mm / 2)), -period_mm / 2, period_mm / 2)
    centres, widths = edges_mm.mean(1)[:, None], np.diff(edges_mm)
    gains = np.where(per_mm > 0, 2, 1) * np.exp(-0.5 * (per_mm * sigma_mm) ** 2) / period_mm
    matrix = gains * widths * np.sinc(per_mm * widths / (2 * np.pi)) * np.exp(-1j * per_mm * centres)
    return torch.from_numpy(per_mm).float(), torch.from_numpy(matrix.astype(np.complex64))

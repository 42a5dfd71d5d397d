"""Find a head turn within one sinogram, or decline to.

A share f of the scan spent turned by theta multiplies angular harmonic k of the 360 degree sinogram by
H(k) = (1 - f) + f exp(-i k theta). The ripple that |H| leaves in the power spectrum gives |theta| and f.
The spectrum cannot give the sign, since both signs have the same |H|. That comes from the image: undoing
the right turn restores two-level tissue and sparse edges, and undoing the wrong one adds a second echo.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from numpy.typing import NDArray
from scipy import fft, ndimage, special

from petgan.core.geometry import Array, Coordinates, Pose, SinogramGeometry
from petgan.corrections.outline import bright

Spectrum = NDArray[np.complex64]

TURNS_RAD = np.radians(np.arange(2, 25.05, 0.1))
SHARES = np.arange(0.025, 0.48, 0.025)
MIN_RIPPLE = 15.0  # log-likelihood ratio for 50 mm of head; still heads give about 5
MIN_DIRECTION = 3.0  # standard errors
MIN_TURN_RAD = math.radians(4.5)  # a smaller turn's ripple is a slow fall, which a still head's shape can give
_USUAL_MISFIT, _WORST_MISFIT = 3.0, 12.0  # brains stay under the first; phantoms' regular shapes go far past it
_HARMONICS = 80
_BAND_RAD_MM = (0.25, 0.85)  # below it the head's own shape rules the spectrum, above it noise
_AXIAL_BANDS_PER_MM = (0.0, 0.02, 0.04, 0.07, 0.11, 0.15)
_MIN_RADIUS_MM, _MAX_RADIUS_MM = 40.0, 170.0
_MIN_VIEWS, _MAX_BIN_MM = 48, 5.5
_BRAIN_SHARE = 0.25  # of the brightest plane, or line
_OFF_CENTRE_MM = 8  # a head nearer the axis is taken to rotate about it
_USUAL_LENGTH_MM = 50
_MAX_REACH = 0.85  # of the radius: harmonics from further out are ruled by the head's edge
_VETO = 1.5  # standard errors


@dataclass(frozen=True)
class Evidence:
    """The likeliest turn, and how strongly the data back it."""

    pose: Pose  # the pose held for the smaller share of the scan
    ripple: float  # log-likelihood ratio against a still head, lowered for a long stack or a poor fit
    direction: float  # how far the chosen sign beats the other, in standard errors

    @property
    def convincing(self) -> bool:
        return self.ripple >= MIN_RIPPLE and self.direction >= MIN_DIRECTION

    def __str__(self) -> str:
        scores = f"evidence for a rotation {self.ripple:.1f} and for its direction {self.direction:.1f}"
        return f"{scores}, where {MIN_RIPPLE:g} and {MIN_DIRECTION:g} are needed"


NO_EVIDENCE = Evidence(Pose(share=0.0), 0.0, 0.0)


@dataclass(frozen=True, eq=False)
class _Harmonics:
    """The sinogram's Fourier transform about a pivot, of shape (planes, harmonic, radial frequency)."""

    values: Spectrum
    rad_mm: Coordinates
    radius_mm: float  # of the activity, about the pivot
    plane_mm: float


def find_turn(corrected: Array, geometry: SinogramGeometry) -> Evidence:
    """Weigh a turn about the scanner's axis, and one about the head's centre, and return the likelier."""
    totals = corrected.sum((1, 2))
    if not totals.max() > 0:
        return NO_EVIDENCE
    active = np.flatnonzero(bright(totals, _BRAIN_SHARE))
    slab = corrected[active[0] : active[-1] + 1] / np.float32(corrected.mean())
    brain = bright(ndimage.gaussian_filter(slab.mean(0), 1.0), _BRAIN_SHARE)
    normals = np.stack([np.cos(geometry.angles_rad), np.sin(geometry.angles_rad)], 1)
    centre = np.linalg.lstsq(normals, brain @ geometry.s_mm / np.maximum(brain.sum(1), 1), rcond=None)[0]
    pivots = [np.zeros(2), centre] if np.hypot(*centre) > _OFF_CENTRE_MM else [np.zeros(2)]
    spectra = [(pivot, _harmonics(slab, brain, geometry, normals @ pivot)) for pivot in pivots]
    fits = [(_fit_ripple(spectrum), pivot, spectrum) for pivot, spectrum in spectra if spectrum is not None]
    if not fits:
        return NO_EVIDENCE
    (ripple, turn_rad, share, misfit), pivot, spectrum = max(fits, key=lambda fit: fit[0][0])
    if ripple <= 0 or turn_rad < MIN_TURN_RAD or misfit > _WORST_MISFIT:
        return NO_EVIDENCE
    direction = _direction(spectrum, turn_rad, share)
    turn_rad = math.copysign(turn_rad, direction)
    shift = complex(*pivot) * (1 - np.exp(1j * turn_rad))
    ripple /= max(1.0, len(slab) * geometry.plane_mm / _USUAL_LENGTH_MM, misfit / _USUAL_MISFIT)
    return Evidence(Pose(share, turn_rad, (float(shift.real), float(shift.imag))), ripple, abs(direction))


def _harmonics(slab: Array, brain: np.ndarray, geometry: SinogramGeometry, offset: Coordinates) -> _Harmonics | None:
    """About a pivot that lies at `offset` in each view. None if no head, or too coarse to show a ripple."""
    distance = np.abs(geometry.s_mm - offset[:, None])
    radius = float((distance * brain).max())
    if not _MIN_RADIUS_MM < radius < _MAX_RADIUS_MM or geometry.views < _MIN_VIEWS or geometry.bin_mm > _MAX_BIN_MM:
        return None
    rad_mm = np.arange(0.02, min(1.1, np.pi / geometry.bin_mm), 1.9 / radius)
    kernel = np.exp(-1j * np.outer(geometry.s_mm, rad_mm)) * np.diff(geometry.edges_mm)[:, None]
    inside = slab * (distance < radius + 12)
    half = (inside @ kernel.astype(np.complex64).view(np.float32)).view(np.complex64)
    half *= np.exp(1j * np.outer(offset, rad_mm)).astype(np.complex64)
    whole = fft.fft(np.concatenate([half, half.conj()], 1), axis=1)
    return _Harmonics(whole[:, : geometry.views], rad_mm, radius, geometry.plane_mm)


def _fit_ripple(spectrum: _Harmonics) -> tuple[float, float, float, float]:
    """Maximise the Whittle likelihood. Returns its log ratio against no turn, the turn, the share, and the misfit.

    At radial frequency w, harmonic k comes from the distance k / w along the line of response. A still head's log
    power is therefore smooth in w and in k / w, and nearly their sum. A ripple in k alone does not fit that form.
    The misfit is the chi-squared, per degree of freedom, of the ripple that the best turn leaves.
    """
    k, w = np.meshgrid(np.arange(spectrum.values.shape[1]), spectrum.rad_mm, indexing="ij")
    reach = k / (w * spectrum.radius_mm)
    silent = k > 1.15 * w * spectrum.radius_mm + 8
    used = (reach < _MAX_REACH) & (k >= 4) & (k < min(_HARMONICS, 0.9 * len(k)))
    used &= (w > _BAND_RAD_MM[0]) & (w < _BAND_RAD_MM[1])
    root = np.sqrt(w[used])
    radial = chebvander(2 * (root - root.min()) / np.ptp(root) - 1, 5)
    along = chebvander(reach[used] / _MAX_REACH, 10)[:, 2::2]
    basis = np.hstack([radial, along, radial[:, 1:2] * along[:, :2]])

    power = np.abs(fft.dct(spectrum.values, axis=0, norm="ortho")).astype(np.float64) ** 2
    band = np.digitize(np.arange(len(power)) / (2 * len(power) * spectrum.plane_mm), _AXIAL_BANDS_PER_MM)
    groups = [power[band == b] for b in np.unique(band) if b < len(_AXIAL_BANDS_PER_MM)]
    fits = [_Band(g.mean(0)[used], float(g[:, silent].mean()), len(g), basis) for g in groups if g.any()]

    depth = 2 * SHARES * (1 - SHARES)
    ripples = np.log1p(-depth[:, None] * (1 - np.cos(TURNS_RAD[:, None, None] * np.arange(_HARMONICS))))
    ripples = np.vstack([np.zeros(_HARMONICS), ripples.reshape(-1, _HARMONICS)])
    harmonic = np.eye(_HARMONICS)[k[used]]
    best = 0
    for _ in range(3):  # expand the likelihood about the best ripple so far
        score, information = np.zeros(_HARMONICS), np.zeros((_HARMONICS, _HARMONICS))
        for fit in fits:
            band_score, band_information = fit.profile(harmonic, ripples[best])
            score, information = score + band_score, information + band_information
        change = ripples - ripples[best]
        likelihood = change @ score - 0.5 * ((change @ information) * change).sum(1)
        best = int(likelihood.argmax())
    left, damped = score - information @ change[best], np.linalg.inv(information + np.eye(_HARMONICS))
    misfit = float(left @ damped @ left / max(np.trace(damped @ information), 1))
    turn, share = divmod(max(best - 1, 0), len(SHARES))
    return float(likelihood[best] - likelihood[0]), float(TURNS_RAD[turn]), float(SHARES[share]), misfit


class _Band:
    """The mean power of `count` axial frequencies, as a smooth spectrum times a ripple, plus white noise."""

    def __init__(self, power: Coordinates, noise: float, count: int, basis: Coordinates) -> None:
        self.power, self.count, self.basis = power, count, basis
        self.noise = max(noise, 1e-9 * float(power.mean()))
        start = np.log(np.maximum(power - self.noise, 0.1 * self.noise))
        self.smooth = np.linalg.lstsq(basis, start, rcond=None)[0]

    def profile(self, harmonic: Coordinates, ripple: Coordinates) -> tuple[Coordinates, Coordinates]:
        """Refit the smooth part by Fisher scoring. Returns the score and information of the log ripple, given it."""
        for _ in range(3):
            signal = np.exp(self.basis @ self.smooth + harmonic @ ripple)
            weight = self.count * (signal / (signal + self.noise)) ** 2
            residual = weight * (self.power - signal - self.noise) / signal
            weighted = self.basis * weight[:, None]
            normal = self.basis.T @ weighted + 0.1 * np.eye(len(self.smooth))
            step = np.linalg.solve(normal, self.basis.T @ residual)
            self.smooth += step / max(1.0, np.abs(self.basis @ step).max() / 2)
        shared = harmonic.T @ weighted
        information = np.diag(weight @ harmonic) - shared @ np.linalg.solve(normal, shared.T)
        return residual @ harmonic - shared @ step, information


def _direction(spectrum: _Harmonics, turn_rad: float, share: float) -> float:
    """Evidence for +turn over -turn, in standard errors. Both candidates have the same power spectrum.

    Two witnesses speak. Cortex is a two-level pattern, so its band-passed values shun zero. Edges are sparse, so
    tangential gradients gather in few places. The first is the stronger in an FDG brain, but a pattern of hot spots
    misleads it, so the second can overrule or veto it.
    """
    radii = np.arange(12.0, spectrum.radius_mm + 2, 2.5)
    k = np.arange(min(_HARMONICS, spectrum.values.shape[1]))
    stride = max(1, round(4 / spectrum.plane_mm))
    planes = ndimage.gaussian_filter1d(spectrum.values[:, : len(k)], 2.5 / spectrum.plane_mm, axis=0)
    planes = planes[min(stride // 2, len(planes) - 1) :: stride].transpose(1, 0, 2)
    w = spectrum.rad_mm
    bessel = special.jv(k[:, None, None], np.outer(w, radii)) * (1j**k)[:, None, None]

    def candidates(response: Coordinates, angular: NDArray[np.generic]) -> list[Array]:
        """The filtered image on (planes, radii, angles) with each turn undone, at unit RMS."""
        rings = ((planes * (w * response)) @ bessel).transpose(1, 2, 0) * angular
        echo = 1 - share + share * np.exp(-1j * k * turn_rad)
        pair = [fft.irfft((rings * h / (np.abs(h) ** 2 + 0.05)).astype(np.complex64), 192) for h in (echo.conj(), echo)]
        rms = np.sqrt(np.average((pair[0] ** 2).mean((0, 2)), weights=radii))
        return [image / np.float32(rms) for image in pair]

    def standard_errors(plus: Array, minus: Array) -> float:
        # Whole rings are summed, so that a symmetric head cancels. Blocks of about 12 mm are nearly independent.
        gain = (plus - minus).sum(2) * radii
        for axis, size in enumerate((3, 4)):
            gain = np.add.reduceat(gain, np.arange(0, gain.shape[axis], size), axis)
        if gain.size < 6:
            return 0.0
        return float(gain.mean() / (gain.std(ddof=1) + 1e-30) * np.sqrt(gain.size))

    texture = candidates(w**1.5 * np.exp(-0.5 * (3.1 * w) ** 2), np.ones(1))
    two_level = standard_errors(*(np.minimum(np.sqrt(x**2 + 0.05), 3) for x in texture))
    slopes = candidates(np.exp(-0.5 * (2.7 * w) ** 2), 1j * k / radii[:, None])
    modes = ("reflect", "reflect", "wrap")
    sparse = standard_errors(*(-np.log(ndimage.uniform_filter(x**2, (3, 3, 5), mode=modes) + 0.1) for x in slopes))
    if two_level * sparse < 0 and abs(sparse) > _VETO:
        return 0.0
    return (two_level + 0.5 * sparse) / math.sqrt(1.25)

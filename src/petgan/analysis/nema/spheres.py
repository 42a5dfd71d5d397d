"""Finding the six spheres: first as one rigid pattern, then each one that stands clear of the noise by itself."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import fft, ndimage
from scipy.optimize import least_squares
from scipy.special import expit

from petgan.analysis.nema.body import CHECK_SIZE, Body, Frame, NotThePhantomError, find_body, with_slices_along
from petgan.core import nema_phantom as phantom
from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates
from petgan.core.image import Image
from petgan.operators.resampling import coarsened, cropped, resample, to_index, to_lps

MAX_VOXEL_MM = 12.0
_DIAMETERS = np.array(phantom.SPHERE_DIAMETERS_MM)
_STEP_MM = 3.5
_ACROSS = _STEP_MM * np.arange(-40, 40)  # u and v of the search volume
_EVEN_SNR = 8.0  # at which noise moves a fitted centre as far as a bent stem moves a true one
_LEAD = 1.0  # in score, over any other ring
_LEAST_NOISE = 0.25  # stands for what the search does not model: walls, stems and an uneven background
_MAX_SHIFT_MM = 8.0
_SAME_SCAN_MM = 5.0
_LONGEST_MM = 260.0  # phantoms are some 180 to 200 mm long inside
_NO_RING = "no ring of six spheres stands clear of the noise"
_BY_HAND = "If it is that phantom, give the spheres' positions with `centres`."


@dataclass(frozen=True, eq=False)
class Placement:
    """Where the phantom lies in patient coordinates. It serves every image of the same scan."""

    body: Body  # with its origin in the plane of the spheres
    centres_lps_mm: Coordinates  # (6, 3), from small to large
    hot: tuple[bool, ...]
    ends_mm: tuple[float, float]  # w at the ends of the background
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class _Search:
    """The phantom, straightened to (w, v, u), and how much each ball stands out at every point."""

    frame: Frame
    w_mm: Coordinates
    excess: list[Array]  # for each diameter: the mean over the ball / background - 1
    snr: list[Array]
    quietness: float  # how far the image's own noise lies below `_LEAST_NOISE`, which `snr` assumes
    ends_mm: tuple[float | None, float | None]

    def sample(self, maps: list[Array], uvw: Coordinates) -> Coordinates:
        """Each sphere's map at its own points: (6, ..., 3) to (6, ...)."""
        index = (uvw[..., ::-1] - (self.w_mm[0], _ACROSS[0], _ACROSS[0])) / _STEP_MM
        points = index.reshape(6, -1, 3)
        found = [ndimage.map_coordinates(m, at.T, order=1, mode="nearest") for m, at in zip(maps, points, strict=True)]
        return np.reshape(found, uvw.shape[:-1])


def locate(image: Image, centres_lps_mm: Mapping[float, Sequence[float]] | None = None) -> Placement:
    """Find the phantom at any rotation, mirror, tilt or offset. Centres given by diameter are taken as they are."""
    for diameter, centre in (centres_lps_mm or {}).items():
        if diameter not in phantom.SPHERE_DIAMETERS_MM:
            raise PetganError(f"`centres`: there is no {diameter:g} mm sphere, only {spheres_named(_DIAMETERS)}.")
        if len(centre) != 3 or not np.isfinite(centre).all():
            raise PetganError(f"`centres`: the {diameter:g} mm sphere needs three numbers: x, y and z in LPS mm.")
    if max(image.voxel_mm) > MAX_VOXEL_MM:
        size = " x ".join(f"{mm:.3g}" for mm in image.voxel_mm[::-1])
        raise PetganError(f"voxels of {size} mm cannot show the spheres. Use at most {MAX_VOXEL_MM:g} mm.")
    refusals = []
    for axis in range(3):  # a header may put the phantom's axis along any of the three
        view = with_slices_along(image, axis)
        if min(np.multiply(view.values.shape, view.voxel_mm)[1:]) > 180:
            try:
                return _place(view, find_body(view), centres_lps_mm or {})
            except NotThePhantomError as refusal:
                refusals.append(refusal)
    extent = " x ".join(f"{mm:.0f}" for mm in np.multiply(image.values.shape, image.voxel_mm)[::-1])
    raise refusals[0] if refusals else NotThePhantomError(f"an image of {extent} mm cannot hold it", CHECK_SIZE)


def confirm(image: Image, placement: Placement) -> Placement:
    """A placement from another image, unless this one shows the phantom elsewhere or not at all."""
    try:
        own = locate(image)
        apart_mm = np.linalg.norm(own.centres_lps_mm - placement.centres_lps_mm, axis=1)[4:].max()
    except NotThePhantomError:  # too noisy to show its spheres, which is what another image's placement is for
        own = locate(image, dict(zip(_DIAMETERS, placement.centres_lps_mm.tolist(), strict=True)))
        apart_mm = np.linalg.norm(placement.body.frame.to_own(own.body.frame.origin_lps))
    if apart_mm > _SAME_SCAN_MM:
        raise PetganError(
            f"the phantom lies {apart_mm:.0f} mm from where it is in the image of `regions_from`. "
            "Share regions only between reconstructions of one scan."
        )
    return placement


def _place(image: Image, body: Body, given: Mapping[float, Sequence[float]]) -> Placement:
    search = _search(image, body)
    centres, seen = _refine(image, search, _pattern(search)) if len(given) < 6 else (np.zeros((6, 3)), np.ones(6, bool))
    for diameter, centre_lps in given.items():
        n = phantom.SPHERE_DIAMETERS_MM.index(diameter)
        centres[n], seen[n] = body.frame.to_own(centre_lps), True
    if given:
        _check_given(image, body, centres)
    notes = tuple(_doubts(body, search, centres, seen))
    plane_mm = centres[:, 2].mean()
    placed = replace(body, frame=body.frame.moved([0, 0, plane_mm]))
    (u0, v0), (u1, v1) = centres[-2:, :2]
    if u0 * v1 < u1 * v0:  # mirror the frame with the spheres, so that a mirrored image gets the same regions
        frame = replace(placed.frame, axes_lps=placed.frame.axes_lps * [[-1], [1], [1]])
        placed = replace(placed, frame=frame, outline_mm=placed.outline_mm[(179 - np.arange(360)) % 360] * (-1, 1))
    return Placement(placed, body.frame.to_lps(centres), _hot(search, centres), _ends(search, plane_mm), notes)


def spheres_named(diameters_mm: Iterable[float]) -> str:
    """Such as "the 10 and 13 mm spheres"."""
    *others, last = (f"{diameter:g}" for diameter in diameters_mm)
    return f"the {', '.join(others)} and {last} mm spheres" if others else f"the {last} mm sphere"


def _doubts(body: Body, search: _Search, centres: Coordinates, seen: np.ndarray) -> Iterator[str]:
    if not seen.all():
        yield f"Too faint to be found alone, so placed from the others: {spheres_named(_DIAMETERS[~seen])}."
    if not body.standard:
        yield "The outline is not the standard's shape; the background regions keep inside the one that is seen."
    if not body.has_lung:
        yield "No cold lung insert is seen; the lung residual is measured where it belongs."
    ring_mm, usual_mm = np.linalg.norm(centres[:3] - centres[3:], axis=1).mean(), 2 * phantom.RING_RADIUS_MM
    if abs(ring_mm / usual_mm - 1) > 0.03:
        yield f"The ring of spheres is {ring_mm:.0f} mm across, not {usual_mm:.0f}. Check the pixel size."
    low, high = search.ends_mm
    if (search.w_mm[-1] if high is None else high) - (search.w_mm[0] if low is None else low) > _LONGEST_MM:
        yield f"The phantom is over {_LONGEST_MM:.0f} mm long in this image. Check the slice spacing."


def _straightened(image: Image, frame: Frame) -> tuple[Array, Coordinates]:
    """The image on the search grid, NaN where it is out of view, and the w of each plane."""
    corners = frame.to_lps([(u, v, w) for u in (-140, 140) for v in (-140, 140) for w in (-160, 160)])
    source = coarsened(cropped(image, corners, 0), _STEP_MM)
    w_mm = _STEP_MM * np.arange(-45, 46)
    w_mm = w_mm[_in_view(source, frame.to_lps(np.outer(w_mm, (0, 0, 1))))]
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = frame.axes_lps.T * _STEP_MM, frame.to_lps([_ACROSS[0], _ACROSS[0], w_mm[0]])
    return resample(source, (len(w_mm), len(_ACROSS), len(_ACROSS)), affine, fill=np.nan).values, w_mm


def _in_view(image: Image, points_lps: Coordinates) -> np.ndarray:
    half = np.array(image.values.shape) / 2
    return (np.abs(to_index(image, points_lps) + 0.5 - half) <= half).all(axis=-1)


def _search(image: Image, body: Body) -> _Search:
    values, w_mm = _straightened(image, body.frame)
    radius = np.hypot(_ACROSS, _ACROSS[:, None])
    degrees = np.degrees(np.arctan2(_ACROSS[:, None], _ACROSS)).astype(int)
    water = (radius > 30) & (radius < np.linalg.norm(body.outline_mm, axis=1)[degrees] - 12)
    with warnings.catch_warnings(action="ignore"):  # planes that a tilt takes out of view
        # Means of small tiles, because the median of noisy voxels lies below their mean.
        tiles = np.where(water & (radius < 100), values, np.nan).reshape(len(values), 20, 4, 20, 4).mean(axis=(2, 4))
        levels = np.nan_to_num(np.nanmedian(tiles, axis=(1, 2)))
        level = float(np.median(levels[np.abs(w_mm) <= 45]))
        if level <= 0:
            raise NotThePhantomError("its background holds no activity")
        filled, ends_mm = _length(ndimage.median_filter(levels, 3, mode="nearest") > level / 2, w_mm)
        # Spheres cover much of their own planes, so the level may follow only slow changes along the axis.
        levels = np.maximum(ndimage.median_filter(levels, 27, mode="mirror"), level / 2)
        known = np.isfinite(values) & water & filled[:, None, None]
        means, voxels = _ball_means(np.where(known, values / levels[:, None, None] - 1, 0).astype(np.float32), known)
        # The noise of one voxel, were it white: from detail between two ball sizes, outside the ring.
        detail = np.where(known & (radius > 95), (means[1] - means[4]) * np.sqrt(voxels[1]), np.nan)
        noise = 1.7 * np.nanmedian(np.abs(detail), axis=(1, 2))
        usual = float(np.fmax(np.nanmedian(noise), 0.01))
        # The scanner's end planes are far noisier than the rest.
        noise = np.fmax(noise / 1.3, max(usual, _LEAST_NOISE))[:, None, None]
    weight = filled[:, None, None] / noise
    snr = [mean * np.sqrt(count) * weight for mean, count in zip(means, voxels, strict=True)]
    return _Search(body.frame, w_mm, means, snr, max(_LEAST_NOISE / usual, 1), ends_mm)


def _length(active: np.ndarray, w_mm: Coordinates) -> tuple[np.ndarray, tuple[float | None, float | None]]:
    """The planes well inside the phantom, and its ends where they are in view."""
    below, above = w_mm[~active & (w_mm < 0)], w_mm[~active & (w_mm > 0)]
    low = float(below.max()) + _STEP_MM / 2 if below.size else None
    high = float(above.min()) - _STEP_MM / 2 if above.size else None
    filled = (w_mm > (-np.inf if low is None else low + 6)) & (w_mm < (np.inf if high is None else high - 6))
    return filled, (low, high)


def _ball_means(excess: Array, seen: np.ndarray) -> tuple[list[Array], list[Array]]:
    """For each sphere, the mean over a soft-edged ball at every point, and the effective voxels in that mean."""
    shape = (fft.next_fast_len(len(excess) + 7), *excess.shape[1:])
    w, v, u = np.ix_(*(fft.fftfreq(count, 1 / count).astype(np.float32) * _STEP_MM for count in shape))
    distance = np.sqrt(w**2 + v**2 + u**2)
    spectra = fft.rfftn(np.stack([excess, seen.astype(np.float32)]), shape, axes=(1, 2, 3))
    means, voxels = [], []
    for diameter in phantom.SPHERE_DIAMETERS_MM:
        ball = expit((diameter / 2 - distance) / 1.3)
        total, count = fft.irfftn(spectra * fft.rfftn(ball), shape, axes=(1, 2, 3))[:, : len(excess)]
        count = np.maximum(count, 1)
        means.append(total / count)
        voxels.append(count * (ball.sum() / (ball**2).sum()))
    return means, voxels


def _score(snr: Coordinates) -> Coordinates:
    """The first term wants all six spheres, so that no one bright object decides. The second wants their sizes in
    proportion, among the four that are always hot and among the two that may be cold."""
    small, large = (d**2 / np.linalg.norm(d**2) for d in (_DIAMETERS[:4], _DIAMETERS[4:]))
    energy = (small @ snr[:4]) ** 2 + (large @ np.abs(snr[4:])) ** 2
    return np.log1p((snr / 3) ** 2).sum(axis=0) + 4 * np.log1p(energy / 9)


def _pattern(search: _Search) -> Coordinates:
    """(u, v, w) of the six spheres in the rigid ring that fits best."""
    rings = np.array([phantom.sphere_centres_mm(turn, mirror) for mirror in (False, True) for turn in range(0, 360, 3)])
    placed = np.empty((6, len(rings), len(search.w_mm), 3))
    placed[..., :2], placed[..., 2] = rings.swapaxes(0, 1)[:, :, None], search.w_mm
    trials = placed.reshape(6, -1, 3)
    scores = _score(search.sample(search.snr, trials))
    best = trials[:, scores.argmax()]
    rivals = np.linalg.norm(trials[4:] - best[4:, None], axis=-1).max(axis=0) > 30
    if scores.max() < scores[rivals].max() + _LEAD:
        raise NotThePhantomError(_NO_RING, _BY_HAND)
    shifts = np.stack(np.meshgrid(*[np.arange(-3.0, 3.1, 0.75)] * 3), axis=-1).reshape(-1, 3)
    shifts = shifts[np.abs(best[0, 2] + shifts[:, 2] - search.w_mm.mean()) <= np.ptp(search.w_mm) / 2 + 1e-6]
    return best + shifts[_score(search.sample(search.snr, best[:, None] + shifts)).argmax()]


def _refine(image: Image, search: _Search, pattern: Coordinates) -> tuple[Coordinates, np.ndarray]:
    """The centres, and which spheres are seen. Each moves from the pattern as far as its own signal warrants."""
    snr, excess = np.abs(search.sample(search.snr, pattern)), search.sample(search.excess, pattern)
    if snr[5] < 5 or snr[4] < 3 or np.sum(snr[:4] ** 2) < 6 or np.abs(excess[4:]).min() < 0.08:
        raise NotThePhantomError(_NO_RING, _BY_HAND)
    seen = (snr * search.quietness > 4) & (np.abs(excess) > 0.07)
    centres, sizes, signals = pattern.copy(), _DIAMETERS.copy(), np.zeros(6)
    for n in np.flatnonzero(seen):
        centre_lps, sizes[n], signals[n] = _fit_sphere(image, search.frame.to_lps(pattern[n]), _DIAMETERS[n])
        centres[n] = search.frame.to_own(centre_lps)
    seen &= np.linalg.norm(centres - pattern, axis=1) < _MAX_SHIFT_MM
    sure = snr > 15
    if (wrong := sure & (~seen | (np.abs(sizes - _DIAMETERS) > 5 + 80 / snr.clip(1)))).any():
        diameter = _DIAMETERS[wrong][-1]
        raise NotThePhantomError(f"the {diameter:g} mm sphere has another size or is out of place", _BY_HAND)
    if (np.diff(signals[sure & (excess > 0)]) < 0).any():
        raise NotThePhantomError("the spheres do not stand in order of size", _BY_HAND)
    trust = seen * (1 - 1 / (1 + (snr * search.quietness / _EVEN_SNR) ** 2))
    if seen.sum() >= 3:
        pattern = _laid_over(pattern, centres, trust)
    return pattern + trust[:, None] * (centres - pattern), seen


def _laid_over(pattern: Coordinates, centres: Coordinates, weights: Coordinates) -> Coordinates:
    """The pattern, turned in its plane and shifted onto the fitted centres."""
    share = weights / weights.sum()
    old, new = (points[:, 0] + 1j * points[:, 1] for points in (pattern, centres))
    old -= share @ old
    moved = old * np.exp(1j * np.angle(np.vdot(share * old, new))) + share @ new
    return np.column_stack([moved.real, moved.imag, np.full(6, share @ centres[:, 2])])


def _fit_sphere(image: Image, start_lps: Coordinates, diameter_mm: float) -> tuple[Coordinates, float, float]:
    """Centre, diameter and total signal of the blurred ball that fits best. A ball's shape ignores a filled stem."""
    reach_mm = diameter_mm / 2 + 9
    patch = coarsened(cropped(image, start_lps[None], reach_mm), max(diameter_mm / 16, 1.5))
    offsets = to_lps(patch, np.moveaxis(np.indices(patch.values.shape), 0, -1)) - start_lps
    near = np.linalg.norm(offsets, axis=-1) < reach_mm
    offsets, values = offsets[near], patch.values[near].astype(np.float64)
    spread = values.std() or 1
    values = (values - values.mean()) / spread

    def ball(p: Coordinates) -> tuple[Coordinates, float]:
        shape = expit((p[3] / 2 - np.linalg.norm(offsets - p[:3], axis=1)) / p[4])
        centred = shape - shape.mean()
        return shape, centred @ values / max(centred @ centred, 1e-9)

    def residuals(p: Coordinates) -> Coordinates:
        shape, height = ball(p)
        # The last terms hold the ball in place along a direction that a thin slab leaves open.
        return np.concatenate([height * (shape - shape.mean()) - values, 0.1 * p[:3]])

    sharpest = max(min(patch.voxel_mm) / 4, 0.5)
    bounds = [-10, -10, -10, 0.6 * diameter_mm, sharpest], [10, 10, 10, diameter_mm + 12, 5]
    fit = least_squares(
        residuals, [0, 0, 0, diameter_mm, sharpest + 1], bounds=bounds, xtol=1e-3, ftol=1e-4, max_nfev=20
    )
    shape, height = ball(fit.x)
    signal = height * shape.sum() * spread * np.prod(patch.voxel_mm)
    return start_lps + fit.x[:3], float(fit.x[3]), float(signal)


def _check_given(image: Image, body: Body, centres: Coordinates) -> None:
    for diameter, lps, (u, v, _) in zip(_DIAMETERS, body.frame.to_lps(centres), centres, strict=True):
        if not _in_view(image, lps) or abs(np.hypot(u, v) - phantom.RING_RADIUS_MM) > 20:
            axis = ", ".join(f"{mm:.0f}" for mm in body.frame.origin_lps)
            raise PetganError(
                f"the centre given for the {diameter:g} mm sphere is not on the ring of spheres, which lies "
                f"{phantom.RING_RADIUS_MM:.0f} mm from the axis through ({axis}). Give DICOM (LPS) millimetres."
            )
    if np.sort(np.linalg.norm(centres - centres[:, None], axis=-1))[:, 1].min() < 25:
        raise PetganError("two of the given centres lie in the same sphere. Give each once, from small to large.")


def _hot(search: _Search, centres: Coordinates) -> tuple[bool, ...]:
    """A small sphere that is faint, as its wall can make it, is filled like the next larger one."""
    excess, snr = search.sample(search.excess, centres), search.sample(search.snr, centres)
    hot = excess > 0
    for n in (3, 2, 1, 0):
        if abs(excess[n]) < 0.2 or abs(snr[n]) < 4:
            hot[n] = n == 3 or hot[n + 1]
    return tuple(hot.tolist())


def _ends(search: _Search, plane_mm: float) -> tuple[float, float]:
    """An end that is out of view is put as near as the phantom's dimensions allow."""
    low, high = search.ends_mm
    lid, length = phantom.SPHERE_PLANE_TO_LID_MM, phantom.BODY_LENGTH_MM
    bottom = min(search.w_mm[0], plane_mm - lid, np.inf if high is None else high - length) if low is None else low
    top = max(search.w_mm[-1], plane_mm + lid, -np.inf if low is None else low + length) if high is None else high
    return float(bottom - plane_mm), float(top - plane_mm)

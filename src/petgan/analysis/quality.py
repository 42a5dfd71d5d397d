"""SSIM, PSNR and relative RMS error against a known truth."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from skimage.metrics import structural_similarity

from petgan.analysis.choices import Normalisation
from petgan.analysis.points import Mask, crop
from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.image import Image
from petgan.operators.resampling import resample_like

METRICS = ("ssim", "psnr", "rrmse", "rrmse_mean")
SSIM_WINDOW = 7
_SLAB = 32  # planes at a time, which bounds SSIM's memory


@dataclass(frozen=True, eq=False)
class Matched:
    """An image and its truth on the image's grid, cropped to where both exist."""

    values: Array  # after scaling
    truth: Array
    mask: Mask
    scale: float
    data_range: float
    first_plane: int  # of the image
    truth_in_view: float  # the share of the truth's total that the image covers


def match(
    image: Image,
    truth: Image,
    mask: Image | None = None,
    threshold: float | None = None,
    normalisation: Normalisation = Normalisation.NONE,
    data_range: float | None = None,
) -> Matched:
    """Voxels count where `mask` is not 0 and the truth exceeds `threshold` times its maximum.

    The data range is by default the truth's maximum minus its minimum, whatever the mask.
    """
    moved = resample_like(truth, image, fill=np.nan)
    shared = np.isfinite(moved.values)
    if not shared.any():
        raise PetganError("the two do not overlap in patient coordinates. Check that the truth belongs to this scan.")
    box = ndimage.find_objects(shared.view(np.uint8))[0]
    image, chosen, true = crop(image, box), shared[box], np.nan_to_num(moved.values[box])
    if mask is not None:
        chosen = chosen & (resample_like(mask, image, labels=True).values != 0)
    if threshold is not None:
        chosen = chosen & (true > threshold * true.max())
    data_range = data_range or float(np.ptp(true))
    if not true[chosen].any():
        raise PetganError("the truth is empty where the image and the mask lie. Check that they belong together.")
    if data_range == 0:
        raise PetganError("the truth is uniform, so it gives no data range. Give one with --data-range.")
    scale = _scale(image.values[chosen].astype(np.float64), true[chosen].astype(np.float64), normalisation)
    seen = float(np.abs(true).sum(dtype=float) * np.prod(image.voxel_mm))
    whole = float(np.abs(truth.values).sum(dtype=float) * np.prod(truth.voxel_mm))
    values = np.where(shared[box], image.values * np.float32(scale), 0)
    return Matched(values, true, chosen, scale, data_range, box[0].start, min(seen / whole, 1.0))


def _scale(values: np.ndarray, truth: np.ndarray, normalisation: Normalisation) -> float:
    if normalisation == Normalisation.NONE:
        return 1.0
    weights = values if normalisation == Normalisation.FIT else np.ones_like(values)
    if not weights @ values > 0:
        raise PetganError("the image holds no activity where it is compared, so it cannot be normalised. Check it.")
    return float(weights @ truth / (weights @ values))


def volume_quality(pair: Matched) -> dict[str, float]:
    """SSIM's window is a cube, or a square when there are too few planes for one."""
    if len(pair.truth) < SSIM_WINDOW:
        maps = [_ssim_values(pair, plane) for plane in range(len(pair.truth))]
    else:
        starts = range(0, len(pair.truth) - SSIM_WINDOW + 1, _SLAB)
        maps = [_ssim_values(pair, slice(start, start + _SLAB + SSIM_WINDOW - 1)) for start in starts]
    return _metrics(pair, slice(None), np.concatenate(maps))


def slice_quality(pair: Matched) -> list[dict[str, float]]:
    """For each transverse plane, with the whole volume's data range and scale."""
    return [_metrics(pair, plane, _ssim_values(pair, plane)) for plane in range(len(pair.truth))]


def _ssim_values(pair: Matched, planes: int | slice) -> np.ndarray:
    """SSIM at the chosen voxels whose whole window lies in the image."""
    truth, values = pair.truth[planes], pair.values[planes]
    if min(truth.shape) < SSIM_WINDOW:
        return np.empty(0)
    local = np.ones(truth.shape, np.float32)  # as in the air, where both are 0, which is most of a head's matrix
    for filled in ndimage.find_objects(((truth != 0) | (values != 0)).view(np.uint8)):
        box = tuple(slice(max(side.start - SSIM_WINDOW, 0), side.stop + SSIM_WINDOW) for side in filled)
        scaled = (v[box].astype(np.float64) / pair.data_range for v in (truth, values))
        _, local[box] = structural_similarity(*scaled, win_size=SSIM_WINDOW, data_range=1.0, full=True)
    inner = (slice(SSIM_WINDOW // 2, -(SSIM_WINDOW // 2)),) * truth.ndim
    return local[inner][pair.mask[planes][inner]]


def _metrics(pair: Matched, planes: int | slice, ssim: np.ndarray) -> dict[str, float]:
    truth, values = (v[planes][pair.mask[planes]].astype(np.float64) for v in (pair.truth, pair.values))
    if not truth.size:
        return dict.fromkeys(METRICS, math.nan)
    error, rms, mean = math.sqrt(np.mean((values - truth) ** 2)), math.sqrt(np.mean(truth**2)), float(truth.mean())
    return {
        "ssim": float(ssim.mean(dtype=float)) if ssim.size else math.nan,
        "psnr": 20 * math.log10(pair.data_range / error) if error else math.inf,
        "rrmse": error / rms if rms else math.nan,
        "rrmse_mean": error / mean if mean > 0 else math.nan,
    }

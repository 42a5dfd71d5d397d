"""Fit a template to a brain PET of any tracer in any position, directly or through the subject's MRI.

A search over poses starts a similarity, then an affine, then a smooth non-rigid fit. Between the steps the template
takes on the image's uptake in each tissue and lobe, so that neither the tracer nor a dim lobe pulls on the anatomy.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from petgan.analysis.points import Mask, index_of, interpolate, points_of, smooth, transform
from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates
from petgan.core.image import Image
from petgan.operators.resampling import coarsened, cropped, resample_like

MIN_MATCH = 0.5
MIN_MRI_MATCH = 0.35  # lower, as it only confirms that the PET shows a brain there
SURE_MATCH = 0.6  # no other contrast need be tried, unless it fits the same pose better
HEAD_FWHM_MM = 6.0
BRIGHTEST = 1.8  # of a head whose brain is near 1, so that no hot spot rules the fit
MIN_IN_VIEW = 0.25
SIZE_RANGE = (0.65, 1.25)  # of the brain along any direction, against the template
SAME_PLACE_MM = 2.5
MIN_THICKNESS_MM, MAX_VOXEL_MM = 30.0, 20.0

_HEAD_REACH_MM = 140.0
_BRIGHT_ML = 700.0  # more than a bladder or a heart holds, less than a brain
_ADULT_SIZE = 0.92  # the template is larger than most brains
_GAIN_FWHM_MM = 55.0
_WARP_SIGMA_MM = 6.0
_WARP_STEPS = 20

_Kind = sitk.Euler3DTransform | sitk.Similarity3DTransform | sitk.AffineTransform


class RegistrationError(PetganError):
    """The image does not look like the template."""


@dataclass(frozen=True, eq=False)
class Template:
    tissues: Array  # (tissue, z, y, x): parts whose levels are fitted apart
    contrasts: Mapping[str, Coordinates]  # sets of levels from which a fit can start
    brain: Mask
    affine_lps: Coordinates
    fwhm_mm: float = 9.0  # that makes it as smooth as a `Head`

    @cached_property
    def blurred(self) -> Array:
        return np.array([smooth(self.image(tissue), self.fwhm_mm).values for tissue in self.tissues])

    def uptake(self, levels: Coordinates) -> Image:
        return self.image(np.tensordot(levels.astype(np.float32), self.blurred, 1).clip(0, BRIGHTEST))

    @cached_property
    def points(self) -> Coordinates:
        return points_of(self.image(self.brain))

    @cached_property
    def surroundings(self) -> Mask:
        """The brain and a rim that shows its edge."""
        return ndimage.binary_dilation(self.brain, iterations=3)

    @cached_property
    def core(self) -> Mask:
        return ndimage.binary_erosion(self.brain, iterations=3)

    def image(self, values: np.ndarray) -> Image:
        return Image(values.astype(np.float32, copy=False), self.affine_lps)

    def view(self, head: Image, affine: Coordinates) -> Array:
        """`head` on this grid; NaN where it is out of view."""
        return interpolate(head, transform(affine, self.points)).reshape(self.brain.shape)


@dataclass(frozen=True, eq=False)
class Registration:
    """Takes the template's points to the image: first by the warp's displacement, then by the affine."""

    affine: Coordinates
    warp_mm: tuple[Image, ...]  # along L, P and S
    match: float  # correlation with the template's inner anatomy, before the warp
    contrast: str  # the one that fitted

    def to_image(self, points: Coordinates) -> Coordinates:
        index = index_of(self.warp_mm[0], points)
        return transform(
            self.affine, points + [ndimage.map_coordinates(p.values, index, order=1) for p in self.warp_mm]
        )

    def volume_scale(self, points: Coordinates) -> Coordinates:
        """The image's volume for each unit of the template's."""
        return np.linalg.det(self.affine) * interpolate(self._stretch, points, 1.0).clip(0)

    @cached_property
    def _stretch(self) -> Image:
        grid = self.warp_mm[0]
        slopes = np.stack([np.stack(list(np.gradient(part.values))[::-1], axis=-1) for part in self.warp_mm], axis=-2)
        stretch = np.linalg.det(np.eye(3) + slopes @ np.linalg.inv(grid.affine_lps[:3, :3])).astype(np.float32)
        return replace(grid, values=stretch)


@dataclass(frozen=True, eq=False)
class Head:
    """The part of an image round the brain: small, smooth, and with grey matter near 1."""

    image: Image
    centre_lps_mm: Coordinates

    def cut_from(self, whole: Image) -> Image:
        """A copy of the same part of the image in which the head was found, with its own voxels."""
        part = cropped(whole, self.centre_lps_mm[None], _HEAD_REACH_MM)
        return replace(part, values=part.values.copy())


def find_head(image: Image) -> Head:
    if min(np.array(image.values.shape) * image.voxel_mm) < MIN_THICKNESS_MM:
        raise RegistrationError(f"the image is under {MIN_THICKNESS_MM:g} mm thick, too thin to register")
    if max(image.voxel_mm) > MAX_VOXEL_MM:
        raise RegistrationError(f"its header gives voxels of {max(image.voxel_mm):.3g} mm, over {MAX_VOXEL_MM:g}")
    values = np.nan_to_num(image.values, posinf=0, neginf=0)
    values /= 2.0 ** (np.frexp(np.abs(values).max())[1] - 1)  # so that no sum overflows
    small = coarsened(replace(image, values=values), 3.0)
    centre, level = _brightest_organ(smooth(coarsened(small, 8.0), 10.0))
    head = smooth(cropped(small, centre[None], _HEAD_REACH_MM), HEAD_FWHM_MM)
    return Head(replace(head, values=np.minimum(head.values / level, BRIGHTEST)), centre)


def _brightest_organ(image: Image) -> tuple[Coordinates, float]:
    """Centre and level of the bright thing that holds most activity. A ceiling keeps a hot bladder from winning."""
    values, points = image.values.clip(0), points_of(image)
    ceiling = np.quantile(values, max(0.5, 1 - _BRIGHT_ML * 1000 / np.prod(image.voxel_mm) / values.size))
    organs = ndimage.label(values > ceiling / 2)[0].ravel()
    bulk = np.bincount(organs, np.minimum(values, ceiling).ravel() * (organs > 0))
    centre = points[:, organs == bulk.argmax()].mean(axis=1)
    for _ in range(3):
        near = np.linalg.norm(points.T - centre, axis=1) < 100
        level = float(np.percentile(values.ravel()[near], 90))
        if not level > 0:
            raise RegistrationError("the image holds nothing of a brain's size")
        centre = points[:, near & (values.ravel() > level / 2)].mean(axis=1)
    return centre, level


def in_same_place(first: Head, second: Head) -> bool:
    """Whether two images show the head in one position, as reconstructions of one scan do."""
    if np.linalg.norm(first.centre_lps_mm - second.centre_lps_mm) > 30:
        return False
    fixed, moving = smooth(coarsened(first.image, 4.5), 8.0), smooth(second.image, 8.0)
    mask = ndimage.binary_dilation(fixed.values > 0.4, iterations=2)
    move = _fit(moving, fixed, mask, np.eye(4), sitk.Euler3DTransform(), quick=True)
    return bool(np.linalg.norm(transform(move - np.eye(4), points_of(fixed, mask)), axis=0).mean() < SAME_PLACE_MM)


def mean_head(heads: Sequence[Head]) -> Head:
    """The mean of images in one place, on the grid that covers most, so that no method is favoured."""
    widest = max(heads, key=lambda head: head.image.values.size * np.prod(head.image.voxel_mm))
    others = [interpolate(head.image, points_of(widest.image)) for head in heads if head is not widest]
    mean = np.nanmean([widest.image.values.ravel(), *others], axis=0).reshape(widest.image.values.shape)
    return replace(widest, image=replace(widest.image, values=mean))


def register(head: Head, template: Template) -> Registration:
    """Raises `RegistrationError` unless the result is a brain of human size that matches the template."""
    affine, contrast = _best_pose(head, template)
    levels = template.contrasts[contrast]
    for _ in range(3):
        seen = template.view(head.image, affine)
        in_view = float(np.isfinite(seen[template.brain]).mean())
        if in_view < MIN_IN_VIEW:
            raise RegistrationError(f"at the best fit only {in_view:.0%} of the brain is in view")
        # A slab does not show how tall the brain is.
        kind = sitk.AffineTransform(3) if in_view > 0.6 else sitk.Similarity3DTransform()
        affine = _fit(head.image, _imitate(seen, template, levels), template.surroundings, affine, kind)
    seen = template.view(head.image, affine)
    match, sizes = _matcher(seen, template)(template.uptake(levels)), np.linalg.svd(affine[:3, :3], compute_uv=False)
    if not match >= MIN_MATCH:
        raise RegistrationError(f"its correlation with the template's anatomy is {match:.2f}, under {MIN_MATCH}")
    if sizes.min() < SIZE_RANGE[0] or sizes.max() > SIZE_RANGE[1]:
        raise RegistrationError(f"the best fit scales the template by {sizes.min():.2f} to {sizes.max():.2f}")
    return Registration(affine, _warp(seen, _imitate(seen, template, levels)), match, contrast)


def carried_over(registration: Registration, mri: Head, pet: Head, template: Template) -> Registration:
    """The `registration` of a subject's MRI, followed by the rigid move from that to their PET."""
    middle = transform(registration.affine, template.points[:, template.brain.ravel()].mean(axis=1, keepdims=True))
    starts = [np.eye(4) for _ in range(3)]  # as the headers have it, centred, and as the PET's own pose suggests
    starts[1][:3, 3] = pet.centre_lps_mm - mri.centre_lps_mm
    own = _best_pose(pet, template)[0] @ np.linalg.inv(registration.affine)
    left, _, right = np.linalg.svd(own[:3, :3])
    starts[2][:3, :3], starts[2][:3, 3:] = left @ right, transform(own, middle) - left @ right @ middle
    around = Image(template.surroundings.astype(np.float32), registration.affine @ template.affine_lps)
    mask, fits = resample_like(around, mri.image, labels=True).values > 0, []
    for start in starts:
        affine = _fit(pet.image, mri.image, mask, start, sitk.Euler3DTransform(), mutual=True) @ registration.affine
        seen = template.view(pet.image, affine)
        if np.isfinite(seen[template.brain]).mean() >= MIN_IN_VIEW:
            matcher = _matcher(seen, template)
            fits += [(matcher(template.uptake(levels)), affine) for levels in template.contrasts.values()]
    match, affine = max(fits, key=lambda fit: fit[0], default=(0.0, np.eye(4)))
    if not match >= MIN_MRI_MATCH:
        raise RegistrationError(f"its correlation with the MRI's anatomy is {match:.2f}, under {MIN_MRI_MATCH}")
    return replace(registration, affine=affine, match=match, contrast="the MRI")


def _best_pose(head: Head, template: Template) -> tuple[Coordinates, str]:
    """And the contrast that gives it. Each pose that is found shows which contrast to try next."""
    uptakes = {name: template.uptake(levels) for name, levels in template.contrasts.items()}
    moving, mask = smooth(head.image, 10.0), coarsened(template.image(template.surroundings), 6.0)
    untried, poses, search = list(uptakes), [], _searcher(moving, head.centre_lps_mm, mask)
    while untried:
        name = untried.pop(0)
        fixed, found = smooth(coarsened(uptakes[name], 6.0), 8.0), []
        for start in search(fixed):
            affine = _fit(moving, fixed, mask.values > 0.5, start, sitk.Similarity3DTransform(), quick=True)
            matcher = _matcher(template.view(head.image, affine), template)
            found.append((matcher(uptakes[name]), affine, matcher))
        match, affine, matcher = max(found, key=lambda fit: fit[0])
        poses.append((match, affine, name))
        rivals = {other: matcher(uptakes[other]) for other in untried}
        if match >= max([SURE_MATCH, *rivals.values()]):
            break
        untried.sort(key=rivals.__getitem__, reverse=True)
    return max(poses, key=lambda pose: pose[0])[1:]


def _searcher(moving: Image, centre: Coordinates, mask: Image) -> Callable[[Image], list[Coordinates]]:
    """For any uptake on the mask's grid, the best few distinct poses.

    It tries all rotations about the body's axis, nods to 45 degrees, and three heights.
    """
    inside = mask.values > 0.5
    chosen = np.random.default_rng(0).choice(inside.sum(), 600, replace=False)
    points = points_of(mask, inside)[:, chosen]
    angles = list(itertools.product(range(-45, 46, 15), (-20, 0, 20, 180), range(0, 360, 20)))
    turns = _ADULT_SIZE * Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    poses = np.tile(np.eye(4), (3 * len(turns), 1, 1))
    poses[:, :3, :3] = np.tile(turns, (3, 1, 1))
    poses[:, :3, 3] = centre - poses[:, :3, :3] @ points.mean(axis=1)
    poses[:, 2, 3] += np.repeat([-25.0, 0.0, 25.0], len(turns))
    placed = poses[:, :3, :3] @ points + poses[:, :3, 3:]
    seen = interpolate(moving, np.concatenate(placed, axis=1)).reshape(len(poses), -1)

    def search(fixed: Image) -> list[Coordinates]:
        distinct: list[int] = []
        for pose in np.argsort(-_correlation(seen, fixed.values[inside][chosen]))[:200]:
            if all(np.linalg.norm(placed[pose] - placed[other], axis=0).mean() > 22 for other in distinct):
                distinct.append(pose)
        return list(poses[distinct[:6]])

    return search


def _correlation(seen: Array, expected: Array) -> Array:
    """Along the last axis, over the points in view; 0 when a tenth or less of them are."""
    inside = np.isfinite(seen)
    a, b = (np.where(inside, values, 0) for values in (seen, expected))
    a, b = ((v - v.sum(-1, keepdims=True) / inside.sum(-1, keepdims=True).clip(1)) * inside for v in (a, b))
    return (a * b).sum(-1) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1) + 1e-12) * (inside.mean(-1) > 0.1)


def _gain(seen: Array, expected: Image) -> Array:
    """The slowly varying factor between the two."""
    weight = np.isfinite(seen) * expected.values**2
    above, below = (
        smooth(replace(expected, values=values * weight), _GAIN_FWHM_MM).values + 1e-4
        for values in (np.nan_to_num(seen).clip(0), expected.values)
    )
    return above / below


def _matcher(seen: Array, template: Template) -> Callable[[Image], float]:
    """Correlation of the detail well inside the brain, where a blob of the right outline has nothing to show."""
    inner = template.core & np.isfinite(seen)
    if inner.sum() <= 1000:
        return lambda _: 0.0
    box = ndimage.find_objects(inner.view(np.uint8))[0]
    box = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)  # with an empty edge
    inner = inner[box]

    def totals(values: Array) -> Array:
        kept = template.image(np.where(inner, values[box], 0))
        return np.array([smooth(kept, fwhm_mm).values[inner] for fwhm_mm in (8.0, 40.0)])

    def detail(values: Array) -> Array:
        fine, coarse = totals(values) / weights
        return fine / coarse.clip(1e-3)

    weights = totals(np.ones_like(seen))
    own = detail(seen)
    return lambda expected: float(_correlation(own, detail(expected.values)))


def _imitate(seen: Array, template: Template, start: Coordinates) -> Image:
    """The template with the image's level in each tissue, and then any slow trend."""
    used = template.surroundings & np.isfinite(seen)
    design = template.blurred[:, used].astype(np.float64)
    usual = start * seen[used].sum() / (start @ design).sum()
    # The small ridge holds a tissue that is out of view at its usual level.
    levels = np.linalg.solve(design @ design.T + np.eye(len(design)), design @ seen[used] + usual)
    expected = template.uptake(levels.clip(0))
    return template.image(expected.values * _gain(seen, expected))


def _itk(image: Image) -> sitk.Image:
    converted, spacing = sitk.GetImageFromArray(image.values), image.voxel_mm[::-1]
    converted.SetSpacing(spacing)
    converted.SetOrigin(image.affine_lps[:3, 3].tolist())
    converted.SetDirection((image.affine_lps[:3, :3] / spacing).ravel().tolist())
    return converted


def _fit(
    moving: Image, fixed: Image, mask: Mask, affine: Coordinates, kind: _Kind, quick: bool = False, mutual: bool = False
) -> Coordinates:
    """Improve `affine`, which takes `fixed` to `moving`, by a transform of the given kind.

    It maximises their correlation, or with `mutual` their mutual information, for images of unlike contrast.
    """
    samples, precision_mm = (2000, 0.2) if quick else (15000, 0.03)
    kind.SetCenter(points_of(fixed, mask).mean(axis=1).tolist())
    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfWorkUnits(1)  # sums in one order, so that results repeat
    if mutual:
        method.SetMetricAsMattesMutualInformation(32)
    else:
        method.SetMetricAsCorrelation()
    method.SetMetricFixedMask(_itk(replace(fixed, values=mask.astype(np.uint8))))
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(1.0, samples / mask.sum()), seed=1)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(3.0, precision_mm, 40, 0.6, 1e-9)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetInitialTransform(kind, inPlace=True)
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    try:
        method.Execute(_itk(fixed), _itk(replace(moving, affine_lps=np.linalg.inv(affine) @ moving.affine_lps)))
    except RuntimeError:  # it left the image, and the caller's checks will judge the start instead
        return affine
    step = np.eye(4)
    step[:3, :3], step[:3, 3] = np.reshape(kind.GetMatrix(), (3, 3)), kind.TransformPoint((0.0, 0.0, 0.0))
    return affine @ step


def _warp(seen: Array, expected: Image) -> tuple[Image, ...]:
    demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
    demons.SetNumberOfIterations(_WARP_STEPS)
    demons.SetStandardDeviations(_WARP_SIGMA_MM / expected.voxel_mm[0])
    filled = replace(expected, values=np.where(np.isfinite(seen), seen, expected.values))
    field = sitk.GetArrayFromImage(demons.Execute(_itk(expected), _itk(filled))).astype(np.float32)
    return tuple(replace(expected, values=np.ascontiguousarray(field[..., axis])) for axis in range(3))

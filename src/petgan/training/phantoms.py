"""Seeded training objects. None of our own comes from a patient or from test data.

Each generator takes voxel centres and a random generator, and gives a `Phantom` whose typical bright tissue is about 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import grid_sample

from petgan.core.geometry import Array, Coordinates
from petgan.core.image import Image
from petgan.operators.blur import blur
from petgan.simulation.anatomy import BRAIN_CENTRE_LPS_MM, Tissue, head
from petgan.simulation.fields import Axes, open_grid, random_field, random_turn

Lesion = tuple[Coordinates, float]  # the centre (z, y, x) and the radius, in mm
_LARGEST_LESION_MM = 12  # in radius
_STRIATUM_LPS_MM = ((13, -10, 10), (26, -1, 1))  # the caudate and the putamen
# The organs at each level of a torso: y, x and radii as shares of the half-width, the range of uptake, the density,
# and the share of the radius that is a pool of blood.
_SPINE = (0.55, 0, (9, 0.16, 0.12), (0.5, 1.5), 1.3, 0)
_LUNGS = [(0, x, (1, 0.55, 0.3), (0.1, 0.3), 0.3, 0) for x in (-0.45, 0.45)]
_KIDNEYS = [(0.4, x, (0.35, 0.22, 0.15), (1.5, 12), 1, 0.4) for x in (-0.4, 0.4)]
_HEART, _LIVER = (-0.2, 0.15, (0.3, 0.36, 0.25), (0.8, 12), 1, 0.7), (-0.1, -0.4, (0.5, 0.55, 0.38), (1, 4), 1, 0)
_SPLEEN, _BLADDER = (0.1, 0.62, (0.3, 0.3, 0.14), (0.8, 5), 1, 0), (-0.25, 0, (0.2, 0.28, 0.22), (5, 100), 1, 0)
_LEVELS = ([*_LUNGS, _HEART, _SPINE], [_LIVER, _SPLEEN, *_KIDNEYS, _SPINE], [_BLADDER, _SPINE])


@dataclass(frozen=True, eq=False)
class Phantom:
    activity: Array  # (z, y, x)
    density: Array  # attenuation relative to water
    lesions: Sequence[Lesion] = ()  # the hot ones


PhantomSource = Callable[[Axes, Generator], Phantom]


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _posed_head(axes: Axes, rng: Generator) -> tuple[Tensor, list[Tensor]]:
    """The atlas's tissue labels, flipped, rotated, scaled and warped; and each voxel's LPS position in the atlas."""
    upright = rng.random() < 0.65
    rotation = random_turn(rng, 10 if upright else 120) * rng.uniform(0.92, 1.16, 3) * (rng.choice((-1, 1)), 1, 1)
    offset_mm = rotation @ (*rng.normal(0, 3, 2), np.clip(rng.normal(0, 24), -70, 62))
    x, y, z = centre_mm = BRAIN_CENTRE_LPS_MM + offset_mm
    labels = torch.from_numpy(head(axes, rng, rotation, (x, y, z), warp=rng.uniform(0.5, 1.3))).long()
    z, y, x = open_grid(axes)
    return labels, [a * x + b * y + c * z + at for (a, b, c), at in zip(rotation, centre_mm, strict=True)]


def _head_density(labels: Tensor) -> Array:
    return torch.where(labels == Tissue.SKULL, 1.45, (labels != Tissue.AIR).float()).numpy()


def brain(axes: Axes, rng: Generator) -> Phantom:
    """A head with uptake like FDG's, lesions and sometimes blur."""
    labels, uptake = _posed_head(axes, rng)[0], torch.zeros(12)
    outer = rng.uniform(0.04, 0.25) * (rng.random() < 0.7)
    uptake[[Tissue.SOFT, Tissue.SKULL]] = torch.tensor([outer, outer * rng.uniform(0, 0.5)]).float()
    uptake[[Tissue.CSF, Tissue.VESSEL]] = torch.tensor([0.08 * rng.random() ** 6, rng.uniform(0, 0.3)]).float()
    white = 0.26 * np.exp(rng.normal(0, 0.14)) if rng.random() < 0.88 else log_uniform(rng, 0.1, 2)
    uptake[[Tissue.GREY, Tissue.WHITE]] = torch.tensor([1, white]).float() / max(white, 1)
    activity = uptake[labels]
    activity *= random_field(axes, log_uniform(rng, 10, 40), rng).mul_(0.2 * rng.random() ** 2).exp_()
    tissue = (labels == Tissue.GREY) | (labels == Tissue.WHITE)
    found = _add_lesions(activity, tissue, axes, rng) if rng.random() < 0.65 else []
    if rng.random() < 0.03:  # printed and stacked phantoms repeat one slice over several mm
        step = int(rng.integers(3, 9))
        activity = activity[torch.arange(len(activity)) // step * step]
    return Phantom(_sometimes_blurred(activity, axes, rng, 0.07), _head_density(labels), found)


def _tracer(axes: Axes, rng: Generator, labels: Tensor, grey: Tensor | float, white: float, outer: float) -> Phantom:
    """A head with this uptake, and with off-target uptake that differs among the tissues around the brain."""
    uptake = torch.from_numpy(outer * np.exp(rng.normal(0, 0.5, 12))).float()
    uptake[[Tissue.AIR, Tissue.CSF, Tissue.WHITE]] = torch.tensor([0, 0.5 * outer * rng.random() ** 3, white]).float()
    activity = torch.where(labels == Tissue.GREY, grey, uptake[labels])
    activity *= random_field(axes, log_uniform(rng, 6, 40), rng).mul_(0.3 * rng.random() ** 2).exp_()
    return Phantom(_sometimes_blurred(activity, axes, rng, 0.15), _head_density(labels))


def diffuse(axes: Axes, rng: Generator) -> Phantom:
    """FDG in a brain whose folds do not show, or whose uptake is patchy, lest folds be drawn where there are none."""
    fdg = brain(axes, rng)
    if rng.random() < 0.5:
        return Phantom(blur(fdg.activity, rng.uniform(5, 13), _voxel_mm(axes)) * (fdg.density > 0), fdg.density)
    patches = random_field(axes, log_uniform(rng, 5, 16), rng).mul_(rng.uniform(0.12, 0.35)).exp_()
    return Phantom(fdg.activity * patches.numpy(), fdg.density, fdg.lesions)


def amyloid(axes: Axes, rng: Generator) -> Phantom:
    """Bright white matter, under a cortex that is anything from clear of plaques to brighter still."""
    grey = rng.uniform(0.35, 1.3) * random_field(axes, 40, rng).mul_(0.2 * rng.random()).exp_()
    return _tracer(axes, rng, _posed_head(axes, rng)[0], grey, 1, rng.uniform(0.1, 0.5))


def tau(axes: Axes, rng: Generator) -> Phantom:
    """A flat brain with patches of bright cortex, in a head that can outshine it."""
    patches = random_field(axes, rng.uniform(15, 35), rng).sub_(rng.uniform(0, 2)).clamp_(0, 1)
    grey = rng.uniform(0.5, 0.8) + rng.uniform(0.3, 2) * patches
    return _tracer(axes, rng, _posed_head(axes, rng)[0], grey, rng.uniform(0.45, 0.8), rng.uniform(0.25, 0.8))


def striatal(axes: Axes, rng: Generator) -> Phantom:
    """A dopaminergic tracer: hot caudates and putamina, which may fade toward the back as in Parkinson's disease."""
    labels, (x, y, z) = _posed_head(axes, rng)
    nuclei = [((x.abs() - a) / 8) ** 2 + ((y - b) / 19) ** 2 + ((z - c) / 12) ** 2 < 1 for a, b, c in _STRIATUM_LPS_MM]
    fading = 1 - rng.random() * ((y + 10) / 25).clamp_(0, 1)
    grey = 1 + log_uniform(rng, 1.5, 8) * (nuclei[0] | nuclei[1]) * fading
    return _tracer(axes, rng, labels, grey, rng.uniform(0.6, 1), rng.uniform(0.2, 0.7))


def vessels(axes: Axes, rng: Generator) -> Phantom:
    """An early frame: the bolus fills the vessels, and has hardly reached the tissue."""
    labels, blood = _posed_head(axes, rng)[0], log_uniform(rng, 3, 40)
    tissue = _tracer(axes, rng, labels, 1.0, rng.uniform(0.25, 0.5), rng.uniform(0.05, 0.3))
    activity = torch.from_numpy(tissue.activity).masked_fill_(labels == Tissue.VESSEL, blood * rng.random())
    for _ in range(rng.integers(3, 9)):
        radii_mm = np.array([rng.uniform(15, 45), *[rng.uniform(1.2, 4.5)] * 2])
        box, distance = _solid(axes, _point_in(labels != Tissue.AIR, axes, rng), radii_mm, rng)
        activity[box].masked_fill_((distance < 1) & (labels[box] != Tissue.AIR), blood * rng.uniform(0.6, 1))
    return Phantom(activity.numpy(), tissue.density)


def torso(axes: Axes, rng: Generator) -> Phantom:
    """The chest, the abdomen or the pelvis, with its organs, a hot heart, kidneys or bladder, and lesions."""
    body, half_mm = _body(axes, rng), np.array([axes[2].max(), axes[1].max(), axes[2].max()])
    activity, density, lumps = body * rng.uniform(0.3, 0.7), body.float(), 0.06 * random_field(axes, 25, rng)
    for y, x, radii, uptake, relative_density, core in _LEVELS[rng.integers(len(_LEVELS))]:
        centre_mm = half_mm * (np.array([0, y, x]) + rng.normal(0, (0.08, 0.03, 0.03)))
        box, distance = _solid(axes, centre_mm, half_mm * radii * rng.uniform(0.8, 1.2, 3), None)
        distance += lumps[box]
        activity[box].masked_fill_(distance < 1, log_uniform(rng, *uptake)).masked_fill_(distance < core, 0.8)
        density[box].masked_fill_(distance < 1, relative_density)
    activity *= _octaves(axes, rng).mul_(0.2 * rng.random()).exp_()
    found = _add_faint_lesions(activity, body, axes, rng, int(rng.integers(0, 25)))
    return Phantom(_sometimes_blurred(activity * body, axes, rng, 0.2), (density * body).numpy(), found)


def lesions(axes: Axes, rng: Generator) -> Phantom:
    """A lumpy organ with dozens of lesions near the limit of detection."""
    body = _body(axes, rng)
    activity = random_field(axes, log_uniform(rng, 8, 40), rng).mul_(0.25 * rng.random()).exp_()
    found = _add_faint_lesions(activity, body, axes, rng, int(rng.integers(15, 60)))
    return Phantom((activity * body).numpy(), body.float().numpy(), found)


def _add_faint_lesions(activity: Tensor, tissue: Tensor, axes: Axes, rng: Generator, count: int) -> list[Lesion]:
    """The smaller they are, the higher their contrast, so that most are about as hard to see. A few are very hot."""
    found = [(_point_in(tissue, axes, rng), log_uniform(rng, 2.8, 9)) for _ in range(count)]
    for centre_mm, radius_mm in found:
        box, distance = _solid(axes, centre_mm, radius_mm * rng.uniform(0.85, 1.18, 3), rng)
        contrast = log_uniform(rng, *((0.5, 4) if rng.random() < 0.97 else (4, 60))) * 5 / radius_mm
        activity[box] *= 1 + (distance < 1) * contrast
    return found


def _add_lesions(activity: Tensor, tissue: Tensor, axes: Axes, rng: Generator) -> list[Lesion]:
    found = []
    for _ in range(rng.integers(1, 8)):
        kind, centre_mm = rng.choice(("hot", "cold", "dim"), p=(0.5, 0.25, 0.25)), _point_in(tissue, axes, rng)
        diameter_mm = log_uniform(rng, *{"hot": (4, 24), "cold": (6, 32), "dim": (14, 60)}[kind])
        box, distance = _solid(axes, centre_mm, diameter_mm / 2 * rng.uniform(0.8, 1.25, 3), rng)
        if kind == "dim":
            activity[box] *= torch.where(distance < 1, rng.uniform(0.45, 0.85) if rng.random() < 0.8 else 1.4, 1)
        else:
            hot = log_uniform(rng, 1.3, 4 if rng.random() < 0.9 else 20)
            activity[box].masked_fill_(distance < 1, hot if kind == "hot" else 0.2 * rng.random() ** 4)
            found += [(centre_mm, diameter_mm / 2)] * (kind == "hot")
    return found


def inserts(axes: Axes, rng: Generator, blurred_share: float = 0.14) -> Phantom:
    """A uniform body, plain or with spheres and rods, some of them with walls."""
    body = _body(axes, rng)
    activity = body.float()
    strongest, found = log_uniform(rng, 3, 16), []
    for _ in range(0 if rng.random() < 0.15 else rng.integers(2, 22)):
        kind = rng.choice(("hot", "cold", "rod"), p=(0.72, 0.18, 0.1))
        radius_mm = log_uniform(rng, 3 if kind == "hot" else 6, 22)
        radii_mm = np.array([500 if kind == "rod" else radius_mm, radius_mm, radius_mm])
        box, distance = _solid(axes, centre_mm := _point_in(body, axes, rng), radii_mm, None)
        found += [(centre_mm, radius_mm)] * (kind == "hot" and radius_mm < _LARGEST_LESION_MM)
        value = strongest * rng.uniform(0.5, 1) if kind == "hot" or (kind == "rod" and rng.random() < 0.3) else 0
        activity[box].masked_fill_(distance < 1, 0 if rng.random() < 0.5 else value)
        activity[box].masked_fill_(distance < 1 - 1 / radius_mm, value)
    return Phantom(_sometimes_blurred(activity * body, axes, rng, blurred_share), body.float().numpy(), found)


def shapes(axes: Axes, rng: Generator) -> Phantom:
    """Overlapping, textured organs in a body, with a few hot spots."""
    body = _body(axes, rng)
    activity, density = body * rng.uniform(0.1, 0.7), body.float()
    for _ in range(rng.integers(4, 30)):
        size_mm = log_uniform(rng, 3, 60)
        box, distance = _solid(axes, _point_in(body, axes, rng), size_mm * np.exp(rng.normal(0, 0.35, 3)), rng)
        value = log_uniform(rng, 0.1, 3) if size_mm > 15 else log_uniform(rng, 0.5, 8 if rng.random() < 0.9 else 50)
        inside = ((1 - distance) * size_mm / log_uniform(rng, 0.3, 6)).clamp_(0, 1)
        activity[box] += inside * (value - activity[box])
        density[box].masked_fill_((distance < 1) & (value < 0.2), 0.3)
    activity *= _octaves(axes, rng).mul_(0.3 * rng.random()).exp_()
    return Phantom(_sometimes_blurred(activity * body, axes, rng, 0.3), (density * body).numpy())


def fractal(axes: Axes, rng: Generator) -> Phantom:
    """Fractional Brownian texture, continuous or cut into a few levels."""
    body, field = _body(axes, rng), _octaves(axes, rng)
    if rng.random() < 0.5:
        activity = field.mul_(rng.uniform(0.15, 0.8)).exp_() * 0.7
    else:
        cuts = torch.from_numpy(np.sort(rng.normal(0, 0.7, rng.integers(1, 4)))).float()
        levels = np.r_[1, rng.random(len(cuts)) ** 2]
        activity = torch.from_numpy(rng.permutation(levels)).float()[torch.bucketize(field, cuts)]
    return Phantom((activity * body).numpy(), body.float().numpy())


def sheets(axes: Axes, rng: Generator) -> Phantom:
    """A bright folded sheet, with different uptake on its two sides."""
    body, scale_mm = _body(axes, rng), log_uniform(rng, 4, 14)
    field = random_field(axes, scale_mm, rng).add_(random_field(axes, scale_mm / 2, rng), alpha=0.3)
    sides = torch.where(field > 0, rng.uniform(0.1, 0.5), 0.3 * rng.random() ** 3)
    activity = sides.masked_fill_((field + rng.uniform(0, 0.8)).abs() < rng.uniform(1.2, 3.5) / scale_mm, 1)
    return Phantom(_sometimes_blurred(activity * body, axes, rng, 0.15), body.float().numpy())


def sources(axes: Axes, rng: Generator) -> Phantom:
    """Points and lines, in air or in a faint body."""
    body = _body(axes, rng)
    faint = log_uniform(rng, 1e-3, 0.05) * (rng.random() < 0.5)
    activity, smallest_mm = body * faint, 0.9 * max(_voxel_mm(axes))
    for _ in range(int(log_uniform(rng, 1, 25))):
        radius_mm = smallest_mm * log_uniform(rng, 1, 4)
        radii_mm = np.array([500 if rng.random() < 0.15 else radius_mm, radius_mm, radius_mm])
        box, distance = _solid(axes, _point_in(body, axes, rng), radii_mm, None)
        activity[box].masked_fill_(distance < 1, rng.uniform(0.5, 2))
    return Phantom(activity.numpy(), (body * float(faint > 0)).numpy())


def points(axes: Axes, rng: Generator) -> Phantom:
    """A few sources in air, down to a single voxel, as in a measurement of resolution."""
    body = _body(axes, rng)
    activity, voxel_mm = torch.zeros(body.shape), max(_voxel_mm(axes))
    for _ in range(int(log_uniform(rng, 1, 7))):
        radii_mm = np.full(3, voxel_mm * log_uniform(rng, 0.6, 2.5))
        box, distance = _solid(axes, _point_in(body, axes, rng), radii_mm, None)
        activity[box].masked_fill_(distance < 1, rng.uniform(0.5, 2) * (voxel_mm / radii_mm[0]) ** 2)
    return Phantom(activity.numpy(), np.zeros(body.shape, np.float32))


def edges(axes: Axes, rng: Generator) -> Phantom:
    """Inserts that are always sharp. The compact preset scans these with so many counts that ringing would show."""
    return inserts(axes, rng, blurred_share=0)


def imaged(axes: Axes, rng: Generator) -> Phantom:
    """Inserts as a scanner's image shows them, a little soft and grainy. These too are scanned with many counts."""
    sharp = edges(axes, rng)
    activity = _softened(sharp.activity, axes, rng, log_uniform(rng, 3, 8), rng.uniform(0, 0.22))
    return Phantom(activity, sharp.density)


@dataclass(frozen=True, eq=False)
class UserImages:
    """A user's own objects. Each reader gives a (y, x) picture or a volume, with something in it."""

    readers: Sequence[Callable[[], Array | Image]]

    def __call__(self, axes: Axes, rng: Generator) -> Phantom:
        image = self.readers[int(rng.integers(len(self.readers)))]()
        _, y, x = open_grid(axes)
        body = (y / y.max()).square() + (x / x.max()).square() < 0.95
        drawn = _from_volume(image, axes, rng) if isinstance(image, Image) else _from_picture(image, axes, rng)
        activity = (drawn.clamp_min(0) * body).numpy()
        if activity.any():
            activity /= np.percentile(activity[activity > 0.1 * activity.mean()], 90)
        return Phantom(np.minimum(activity, 50), (activity > 0.02).astype(np.float32))


def _from_picture(picture: Array, axes: Axes, rng: Generator) -> Tensor:
    """Flipped, rotated and cropped to the field. It drifts and warps from plane to plane, to stand for a volume."""
    z, y, x = open_grid(axes)
    angle, half_mm = rng.uniform(0, 2 * np.pi), float(max(y.max(), x.max())) * rng.uniform(1, 1.3)
    x, y = (a + rng.normal(0, 0.3) * z + 2 * random_field(axes, 20, rng) for a in (x * int(rng.choice((-1, 1))), y))
    points = torch.stack([np.cos(angle) * x - np.sin(angle) * y, np.sin(angle) * x + np.cos(angle) * y], -1)
    points *= min(picture.shape) / half_mm / torch.tensor(picture.shape[::-1])
    values = torch.from_numpy(picture)[None, None]
    return grid_sample(values, points.flatten(0, 1)[None], "bilinear", "reflection", False).view(x.shape)


def _from_volume(image: Image, axes: Axes, rng: Generator) -> Tensor:
    """At about its true size, flipped and rotated, around an active place in a random plane."""
    active = np.maximum(image.values[:, ::2, ::2], 0).astype(np.float64)
    active = active if active.any() else np.ones_like(active)
    plane = rng.choice(len(active), p=active.sum((1, 2)) / active.sum())
    row, column = (2 * np.average(np.arange(len(p)), weights=p) for p in (active[plane].sum(1), active[plane].sum(0)))
    rotation = random_turn(rng, 15) * rng.uniform(0.9, 1.1) * (rng.choice((-1, 1)), 1, 1)
    points_mm = torch.stack(torch.broadcast_tensors(*open_grid(axes)[::-1]), -1) @ torch.from_numpy(rotation.T).float()
    index = points_mm / torch.tensor(image.voxel_mm[::-1]) + torch.tensor([column, row, plane]).float()
    points = (2 * index + 1) / torch.tensor(image.values.shape[::-1]) - 1
    points[..., 2].clamp_(1 / len(active) - 1, 1 - 1 / len(active))  # a thin slab continues past its ends
    return grid_sample(torch.from_numpy(image.values)[None, None], points[None], align_corners=False)[0, 0]


HEADS = (brain, diffuse, amyloid, tau, striatal, vessels)  # these keep their true size
GENERATORS: dict[str, PhantomSource] = {
    generator.__name__: generator
    for generator in (*HEADS, torso, lesions, inserts, shapes, fractal, sheets, sources, points, edges, imaged)
}


def _body(axes: Axes, rng: Generator) -> Tensor:
    """An upright cylinder with a rounded outline that nearly fills the axes, and sometimes ends within them."""
    z, y, x = open_grid(axes)
    power, (half_y, half_x) = rng.choice((2, 2, rng.uniform(2, 4))), (axis.max() for axis in axes[1:])
    share = rng.uniform(0.8, 0.95)
    shift_y, shift_x = rng.uniform(-1, 1, 2) * (0.97 - share)
    outline = ((y / half_y - shift_y) / share).abs() ** power + ((x / half_x - shift_x) / share).abs() ** power
    end_mm = rng.uniform(0.2, 1) * axes[0].max() + 1 if rng.random() < 0.3 else np.inf
    return (outline < 1) & (z * int(rng.choice((-1, 1))) <= end_mm)


def _point_in(region: Tensor, axes: Axes, rng: Generator) -> Coordinates:
    for _ in range(50):
        index = tuple(int(rng.integers(n)) for n in region.shape)
        if region[index]:
            break
    return np.array([axis[i] for axis, i in zip(axes, index, strict=True)]) + rng.uniform(-0.2, 0.2, 3)


def _solid(
    axes: Axes, centre_mm: Coordinates, radii_mm: Coordinates, rng: Generator | None
) -> tuple[tuple[slice, ...], Tensor]:
    """A box around an ellipsoid, and the distance in it, 1 on the surface. With `rng` it is rotated and lumpy."""
    reach_mm = radii_mm + 3 if rng is None else np.full(3, 1.4 * radii_mm.max() + 3)
    box = tuple(slice(*np.searchsorted(a, (c - r, c + r))) for a, c, r in zip(axes, centre_mm, reach_mm, strict=True))
    local = [axis[part] - centre for axis, part, centre in zip(axes, box, centre_mm, strict=True)]
    z, y, x = open_grid(local)
    matrix = (np.eye(3) if rng is None else random_turn(rng, 120)) / radii_mm[:, None]
    distance = torch.stack([(b * y + c * x + a * z).square_() for a, b, c in matrix]).sum(0).sqrt_()
    if rng is not None:
        distance += random_field(local, max(0.7 * radii_mm.mean(), 2), rng) * (0.15 * rng.random() ** 2)
    return box, distance


def _octaves(axes: Axes, rng: Generator) -> Tensor:
    scales_mm = log_uniform(rng, 2, 5) * 2.0 ** np.arange(4)
    gains = scales_mm ** rng.uniform(0.2, 1.2)
    parts = (random_field(axes, s, rng) * g for s, g in zip(scales_mm, gains / np.linalg.norm(gains), strict=True))
    return sum(parts, torch.zeros(()))


def _voxel_mm(axes: Axes) -> list[float]:
    return [float(axis[1] - axis[0]) if len(axis) > 1 else 1.0 for axis in axes]


def _sometimes_blurred(activity: Tensor, axes: Axes, rng: Generator, chance: float) -> Array:
    if rng.random() >= chance:
        return activity.numpy()
    return _softened(activity.numpy(), axes, rng, rng.uniform(2, 12), max(rng.uniform(-0.12, 0.25), 0))


def _softened(activity: Array, axes: Axes, rng: Generator, fwhm_mm: float, graininess: float) -> Array:
    """Soft edges and a fine grain: real uptake has both, and so have images that users project again."""
    soft = blur(activity, fwhm_mm, _voxel_mm(axes))
    grain = random_field(axes, log_uniform(rng, 1.6, 4), rng).numpy() * graininess
    return np.maximum(soft + grain * np.sqrt(soft), 0)

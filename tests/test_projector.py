import numpy as np
import pytest
import torch
from analytic import assert_adjoint, disc, ellipse_sinogram, stack

from petgan.core.geometry import Grid, Pose, SinogramGeometry
from petgan.core.sinogram import Sinogram
from petgan.operators.base import Chain
from petgan.operators.blur import blur
from petgan.operators.planar import Resolution, System, project
from petgan.operators.support import Lattice, find_support, whole_field


def random_geometry(rng, planes=1):
    radius_mm = rng.uniform(200, 400) if rng.random() < 0.5 else None
    views, bins = int(rng.integers(20, 90)), int(rng.integers(90, 120))
    return SinogramGeometry(planes, views, bins, 2.0, rng.uniform(2.2, 3), rng.uniform(-0.2, 0.2), radius_mm)


@pytest.mark.parametrize("seed", range(6))
def test_projection_matches_exact_line_integrals(seed):
    rng = np.random.default_rng(seed)
    geometry, centre = random_geometry(rng), rng.uniform(-40, 40, 2)
    found = project(disc(220, 0.8, centre, 35)[None].astype(np.float32), 0.8, geometry)[0]
    exact = ellipse_sinogram(geometry, centre, (35, 35))
    assert np.linalg.norm(found - exact) < 0.01 * np.linalg.norm(exact)


def test_a_pose_turns_from_x_toward_y_and_then_shifts():
    geometry = SinogramGeometry(1, 40, 100, 2.0, 2.0)
    poses = (Pose(0.7), Pose(0.3, np.pi / 2, (5, -8)))
    found = project(disc(160, 1.0, (40, 0), 25)[None].astype(np.float32), 1.0, geometry, poses)
    exact = stack(geometry, ((40, 0), (25, 25), 0.7), ((5, 32), (25, 25), 0.3))
    assert np.linalg.norm(found - exact) < 0.015 * np.linalg.norm(exact)


@pytest.mark.parametrize("seed", range(6))
def test_back_projection_is_the_adjoint(seed):
    rng = np.random.default_rng(seed)
    geometry = random_geometry(rng, planes=5)
    lattice = Lattice(Grid(int(rng.integers(40, 70)), rng.uniform(2, 7)), whole_field(geometry), geometry)
    system = System(lattice, int(rng.integers(1, 9)), (Pose(0.6), Pose(0.4, 0.1, (2, 1))), "cpu")
    for operator in (system, Chain(system.subsets[0], Resolution(system, 5, rng.uniform(0, 8)))):
        assert_adjoint(operator, torch.empty(len(lattice.xy_mm), 5), seed)


def test_blur_has_the_stated_width_and_keeps_the_total():
    volume = np.zeros((21, 31, 31), np.float32)
    volume[10, 15, 15] = 1
    blurred = blur(volume, 6.0, (2.0, 1.0, 1.0))
    assert blurred.sum() == pytest.approx(1, abs=1e-5)
    assert blurred[10, 15, 18] / blurred[10, 15, 15] == pytest.approx(0.5, abs=1e-3)


def covers(sinogram, point_xy):
    lattice = Lattice(Grid(256, 2.0), find_support(sinogram), sinogram.geometry)
    return np.hypot(*(lattice.xy_mm - point_xy).T).min() < 2


@pytest.mark.parametrize("seed", range(4))
def test_support_skips_noise_but_keeps_a_faint_source_in_one_plane(seed):
    rng, geometry = np.random.default_rng(seed), SinogramGeometry(24, 120, 240, 2.0, 2.0)
    angle = rng.uniform(0, 2 * np.pi)
    far = 180 * np.array([np.cos(angle), np.sin(angle)])
    head = 0.1 * stack(geometry, ((5, -10), (70, 90)))
    alone = Sinogram((rng.poisson(head + 1) - 1).astype(np.float32), geometry)
    assert covers(alone, (5, -100))
    assert not covers(alone, far)
    head[7] += ellipse_sinogram(geometry, far, (3, 3), 0.5)
    assert covers(Sinogram((rng.poisson(head + 1) - 1).astype(np.float32), geometry), far)


def test_support_keeps_a_faint_body_around_a_hot_organ():
    rng, geometry = np.random.default_rng(0), SinogramGeometry(8, 120, 240, 2.0, 2.0)
    expected = stack(geometry, ((0, 20), (20, 20), 2.0), ((0, 0), (190, 120), 0.001))
    sinogram = Sinogram((rng.poisson(expected + 1) - 1).astype(np.float32), geometry)
    assert all(covers(sinogram, point) for point in ((185, 0), (-185, 0), (0, -115), (0, 115)))

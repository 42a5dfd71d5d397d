import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from petgan.core.image import Image
from petgan.operators.resampling import coarsened, cropped, resample, to_index, to_lps


def grid(voxel_mm, shape, rotation=None):
    """An image centred on the origin, whose values are linear in position."""
    affine = np.eye(4)
    affine[:3, :3] = (np.eye(3) if rotation is None else rotation) * voxel_mm
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape[::-1]) - 1) / 2
    z, y, x = np.indices(shape)
    return Image(np.tensordot((1, 2, -3) @ affine[:3], [x, y, z, 1 + 0 * x], 1).astype(np.float32), affine)


@pytest.mark.parametrize("seed", range(8))
def test_values_stay_in_place(seed):
    rng = np.random.default_rng(seed)
    permuted = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3)
    rotation = Rotation.random(random_state=seed).as_matrix() if seed % 2 else permuted
    target = grid(rng.uniform(1, 5, 3), (4, 5, 6), rotation)
    moved = resample(grid((2, 1.5, 2.5), (24, 36, 30)), target.values.shape, target.affine_lps)
    assert moved.values == pytest.approx(target.values, abs=(2 + 3 + 7.5) / 8)  # an eighth of a voxel along each axis


def test_coarser_voxels_keep_the_total():
    image = Image(np.zeros((9, 20, 21), np.float32), np.eye(4))
    image.values[4, 7, 11] = 1
    coarse = coarsened(image, 3.3)
    assert coarse.values.sum() * np.prod(coarse.voxel_mm) == pytest.approx(1)


def test_labels_are_never_blended_and_the_outside_is_filled():
    labels = Image(
        np.random.default_rng(0).choice([0, 10], (6, 6, 6)).astype(np.float32), grid(2, (6, 6, 6)).affine_lps
    )
    for rotation in (None, Rotation.from_euler("z", 20, degrees=True).as_matrix()):
        moved = resample(labels, (9, 9, 9), grid(1.7, (9, 9, 9), rotation).affine_lps, labels=True, fill=-1)
        assert set(np.unique(moved.values)) == {-1, 0, 10}


def test_a_crop_keeps_its_coordinates():
    image, point = grid((2, 3, 4), (20, 20, 20)), np.array([[5.0, -7, 9]])
    part = cropped(image, point, 6)
    assert to_lps(part, to_index(part, point)) == pytest.approx(point)
    assert part.values[0, 0, 0] == pytest.approx(part.affine_lps[:3, 3] @ (1, 2, -3))
    assert part.values.size < image.values.size / 8

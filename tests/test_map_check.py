"""An attenuation map is checked against the emission data. Ellipsoids give exact line integrals."""

import re

import nibabel as nib
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from siemens_scan import Sampling, write_sinogram

from petgan.core.errors import PetganError
from petgan.corrections.mu_map import ct_to_per_cm
from petgan.corrections.scan import LoadOptions, open_scan

STACK = Sampling(rings=40, views=56, bins=112, bin_mm=4.5, stack=True)
# Centre and half axes on scanner axes, and value.
HEAD = [((4, -12, -5), (76, 96, 80), 1.0), ((4, 5, 150), (52, 56, 130), 1.0)]
JAW = [((4, -12, 60), (76, 96, 110), 1.0)]
BRAIN = [((4, -12, -12), (64, 83, 60), 1.0)]
TRUNK = [((0, 10, 0), (170, 115, 2000), 1.0)]
BED = [((0, 135, 0), (200, 9, 2000), 0.5)]
SPOTS = [((160, 10, 20), (9, 9, 9), 50.0), ((-40, 100, -30), (7, 7, 7), 80.0), ((0, -60, 0), (10, 10, 10), 30.0)]
LIVER = [((-65, 0, 0), (80, 75, 70), 20.0)]
LOWER_TRUNK = [((0, 10, 600), (170, 115, 380), 1.0)]


def project(parts):
    (x, y, z), (dx, dy, _) = STACK.lines()
    total = 0
    for (cx, cy, cz), (a, b, c), value in parts:
        u, v, square = (x - cx) / a, (y - cy) / b, (dx / a) ** 2 + (dy / b) ** 2
        reach = (u * dx / a + v * dy / b) ** 2 - square * (u**2 + v**2 + ((z - cz) / c) ** 2 - 1)
        total = total + value * 2 * np.sqrt(np.maximum(reach, 0)) / square
    return total


def write_map(path, parts, shift_lps=(0, 0, 0), length=60, hounsfield=False):
    x, y = np.meshgrid(*[(np.arange(112) - 55.5) * 4] * 2, indexing="ij")
    mu = np.zeros((112, 112, length), np.float32)
    for (cx, cy, cz), (a, b, c), value in parts:
        inside = (((x - cx) / a) ** 2 + ((y - cy) / b) ** 2)[..., None] + (
            (np.arange(length) * 4 - 118 - cz) / c
        ) ** 2 < 1
        mu[inside] = 0.096 * value
    origin = np.array([222, 222, 118]) + np.multiply(shift_lps, (-1, -1, 1))
    values = mu / 0.096 * 1000 - 1000 if hounsfield else mu
    nib.Nifti1Image(values, nib.affines.from_matvec(-4 * np.eye(3), origin)).to_filename(path)
    return path


def write_scan(folder, activity, matter, counts=3e6, dirty=True, keys=None):
    """With `dirty`, the data hold 40 % of scatter and as many randoms as trues, and nothing says so."""
    trues = project(activity) * np.exp(-0.0096 * project(matter))
    scatter = gaussian_filter(trues, (10, 2, 14), mode="nearest")
    mean = trues + dirty * (0.67 * scatter + trues.mean())
    prompts = np.random.default_rng(0).poisson(mean * counts / trues.sum())
    return write_sinogram(folder / "a.s", STACK, np.float32(prompts), keys=keys)


def refusal(header, mu_map, **options):
    try:
        open_scan(header, LoadOptions(mu_map=mu_map, ring_pairs=False, **options)).data()
    except PetganError as error:
        return str(error)
    return None


def advice(message):
    return tuple(map(float, re.search(r"`mu_shift_mm` (\S+) (\S+) (\S+),", message).groups()))


@pytest.mark.parametrize(
    ("activity", "matter"),
    [
        (HEAD, HEAD),
        (BRAIN, HEAD + BED),
        (TRUNK, TRUNK + BED),
        (SPOTS, TRUNK + BED),
        (TRUNK + SPOTS, TRUNK),
        (TRUNK + LIVER, TRUNK + BED),
        (LIVER, TRUNK),
    ],
)
def test_a_right_map_is_never_refused(tmp_path, activity, matter):
    mu_map = write_map(tmp_path / "mu.nii", matter)
    for counts, dirty in ((300, True), (2e4, True), (3e5, True), (1e8, True), (1e8, False)):
        assert refusal(write_scan(tmp_path, activity, matter, counts, dirty), mu_map) is None, (counts, dirty)


@pytest.mark.parametrize(
    ("activity", "matter", "shift", "counts"),
    [
        (HEAD, HEAD, (20, 0, 0), 3e6),
        (HEAD, HEAD, (0, 0, -30), 3e6),
        (HEAD, HEAD, (0, 0, 30), 3e6),
        (BRAIN, HEAD + BED, (0, -30, 0), 3e5),
        (BRAIN, HEAD + BED, (0, 30, 0), 3e6),
        (BRAIN, HEAD, (0, 0, -35), 3e6),
        (BRAIN, HEAD + JAW + BED, (0, 0, 30), 3e6),
        (BRAIN, HEAD, (300, 0, 754), 3e6),
        (TRUNK + SPOTS, TRUNK + BED, (-18, 22, 0), 3e7),
    ],
)
def test_a_shifted_map_is_refused_with_the_shift_that_mends_it(tmp_path, activity, matter, shift, counts):
    header, mu_map = write_scan(tmp_path, activity, matter, counts), write_map(tmp_path / "mu.nii", matter, shift)
    found = advice(refusal(header, mu_map))
    assert found == pytest.approx(np.negative(shift), abs=8 if activity is BRAIN else 4)
    assert refusal(header, mu_map, mu_shift_mm=found) is None
    assert refusal(header, mu_map, mu_check=False) is None


def test_the_map_of_another_body_is_refused(tmp_path):
    for activity, matter, other in ((BRAIN, HEAD, TRUNK + BED), (HEAD, HEAD, TRUNK), (TRUNK, TRUNK, HEAD)):
        assert "No shift" in refusal(write_scan(tmp_path, activity, matter), write_map(tmp_path / "mu.nii", other))
    ball, drum = ([((0, 0, 0), (radius, radius, 2000), 1.0)] for radius in (80, 150))
    assert "larger body" in refusal(write_scan(tmp_path, ball, ball, dirty=False), write_map(tmp_path / "mu.nii", drum))


def test_a_whole_body_ct_is_placed_only_with_the_gantry_offset(tmp_path):
    header = write_scan(tmp_path, HEAD, HEAD, keys={"start horizontal bed position (mm)": 200})
    ct = write_map(tmp_path / "ct.nii", HEAD + LOWER_TRUNK, (0, 0, 200 + 600 - 39 * 2.027), 260, hounsfield=True)
    assert "`gantry_offset_mm`" in refusal(header, ct)
    assert refusal(header, ct, gantry_offset_mm=(0, 0, -600)) is None
    assert advice(refusal(header, ct, gantry_offset_mm=(0, 0, 0))) == pytest.approx((0, 0, -600), abs=5)


def test_bone_follows_the_tube_voltage():
    hu = np.float32([-1000, 0, 1000])
    assert ct_to_per_cm(hu) == pytest.approx([0, 0.096, 0.149], abs=1e-3)
    assert ct_to_per_cm(hu, 80) == pytest.approx([0, 0.096, 0.135], abs=1e-3)

"""Running the simulation commands, and reading what they write without petgan's readers."""

import json
import re

import nibabel as nib
import numpy as np
from analytic import disc
from siemens_scan import petgan

from petgan.core.geometry import SinogramGeometry

SMALL = ("--planes", 3, "--views", 60, "--bins", 90, "--bin-size", 4, "--plane-spacing", 4)
GEOMETRY = SinogramGeometry(3, 60, 90, 4.0, 4.0)
DISCS = (((-6, 9), 70, 1.0), ((30, -22), 14, 3.0))  # centre in L and P, radius, value


def run(*arguments):
    result = petgan(*arguments)
    assert result.exit_code == 0, result.output
    return result.output


def refusal(*arguments):
    """The message, on one line. Nothing may have been written."""
    result = petgan(*arguments)
    assert result.exit_code != 0
    assert not arguments[arguments.index("-o") + 1].exists()
    return " ".join(result.output.split())


def record(path):
    return json.loads(path.read_text(encoding="utf-8"))


def stored(header, scaled=False):
    """The (frames, planes, views, bins) values of a STIR file."""
    text = header.read_text(encoding="utf-8")
    shape = [int(re.search(rf"matrix size \[{axis}\] := \{{? ?(\d+)", text)[1]) for axis in (3, 2, 1)]
    values = np.fromfile(header.with_suffix(".s"), "<f4").reshape(-1, *shape)
    scales = re.findall(r"scaling factor\[\d+\] := (.*)", text) if scaled else []
    return values * np.float32(scales or [1])[:, None, None, None]


def in_lps(path):
    """A NIfTI's values, and the L, P and S of each voxel."""
    image = nib.load(path)
    index = np.moveaxis(np.indices(image.shape[:3]), 0, -1)
    return image.get_fdata(dtype="f4"), nib.affines.apply_affine(image.affine, index) * (-1, -1, 1)


def write_discs(path, discs=DISCS, matrix=200):
    """A RAS image of cylinders, in 1 mm pixels."""
    plane = sum(value * disc(matrix, 1.0, centre, radius) for centre, radius, value in discs)
    affine = np.diag([1.0, 1, 4, 1])
    affine[:3, 3] = (1 - matrix) / 2, (1 - matrix) / 2, -4
    nib.save(nib.Nifti1Image(np.repeat(np.float32(plane)[::-1, ::-1].T[..., None], 3, 2), affine), path)
    return path


def as_ellipses(discs=DISCS, degrees=0.0, shift=(0, 0)):
    """For `analytic.stack`: turned from L toward P, then shifted."""
    moved = [complex(*centre) * np.exp(1j * np.radians(degrees)) + complex(*shift) for centre, *_ in discs]
    return [((c.real, c.imag), (r, r), value) for c, (_, r, value) in zip(moved, discs, strict=True)]


def misfit(values, truth):
    return np.linalg.norm(values - truth) / np.linalg.norm(truth)

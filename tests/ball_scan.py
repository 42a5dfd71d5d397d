"""Exact sinograms of a cylinder with a hot ball, under a STIR header written by hand: no petgan code is involved."""

import nibabel as nib
import numpy as np
from typer.testing import CliRunner

from petgan.cli.main import app

BALL_LPS_MM = (20.0, -12.0, 4.0)
SMALL = ("--matrix", 48, "--pixel-size", 4)
_HEADER = """!INTERFILE :=
name of data file := {name}.s
originating system := userdefined
!type of data := PET
patient orientation := head_in
patient rotation := supine
imagedata byte order := LITTLEENDIAN
!PET data type := Emission
applied corrections := {{arc correction}}
!number format := float
!number of bytes per pixel := 4
number of dimensions := 4
matrix axis label [4] := segment
!matrix size [4] := 1
matrix axis label [3] := axial coordinate
!matrix size [3] := {{ 9}}
matrix axis label [2] := view
!matrix size [2] := 42
matrix axis label [1] := tangential coordinate
!matrix size [1] := 48
minimum ring difference per segment := {{ -1}}
maximum ring difference per segment := {{ 1}}
Scanner parameters :=
Number of rings := 5
Number of detectors per ring := 84
Inner ring diameter (cm) := 80
Average depth of interaction (cm) := 0
Distance between rings (cm) := 0.8
Default bin size (cm) := 0.4
View offset (degrees) := 0
End scanner parameters :=
effective central bin size (cm) := 0.4
{more}
!END OF INTERFILE :=
"""


def line_integrals():
    """A cylinder of activity 1 and radius 60 mm, plus 3 in a ball of radius 10 mm. Planes count toward the feet."""
    z, phi, s = np.ogrid[16:-17:-4.0, 0 : np.pi : np.pi / 42, -96:96:4.0]
    x, y, centre_z = BALL_LPS_MM
    ball = 100 - (z - centre_z) ** 2 - (s - x * np.cos(phi) - y * np.sin(phi)) ** 2
    return (2 * np.sqrt(np.clip(3600 - s**2, 0, None)) + 6 * np.sqrt(np.clip(ball, 0, None))).astype("<f4")


def write_scan(header, scales=(1.0,), timing=""):
    """One frame for each scale."""
    header.parent.mkdir(parents=True, exist_ok=True)
    more = f"number of time frames := {len(scales)}\n{timing}"
    header.write_text(_HEADER.format(name=header.stem, more=more), encoding="utf-8")
    np.stack([line_integrals() * np.float32(scale) for scale in scales]).tofile(header.with_suffix(".s"))
    return header


def petgan(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def ball_and_level(path, frame=0):
    """The ball's centre in LPS and the cylinder's level, as nibabel reads them."""
    image = nib.load(path)
    values = image.get_fdata().reshape(*image.shape[:3], -1)[..., frame].ravel()
    lps = nib.affines.apply_affine(image.affine, np.argwhere(np.ones(image.shape[:3]))) * (-1, -1, 1)
    level = values[np.hypot(lps[:, 0] + 20, lps[:, 1] - 12) < 20].mean()
    return np.average(
        lps, 0, np.clip(values - 2 * level, 0, None) * (np.linalg.norm(lps - BALL_LPS_MM, axis=1) < 25)
    ), level

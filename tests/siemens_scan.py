"""Exact line integrals of balls on a short mCT-like scanner, and Siemens files of them. No petgan code is involved."""

from dataclasses import dataclass, replace

import numpy as np
from typer.testing import CliRunner

from petgan.cli.main import app

RADIUS_MM, CRYSTALS, RING_MM = 434.3, 672, 4.054
# Centre on scanner axes (x, y, toward the bed), radius and value.
BODY = ((-5, 8, 0), 90, 1.0)
SPOTS = (((52, -25, 11), 9, 4.0), ((-30, 48, -14), 8, 5.0))


@dataclass(frozen=True)
class Sampling:
    rings: int = 20
    span: int = 11
    reach: int = 16
    views: int = 56
    bins: int = 112
    bin_mm: float | None = None  # None when not arc-corrected
    stack: bool = False  # rebinned to direct planes

    @property
    def segments(self):
        """The ring differences of each segment, in the order 0, -1, +1, ..."""
        half = self.span // 2
        groups = [range(-half, half + 1)]
        for low in [] if self.stack else range(half + 1, self.reach + 1, self.span):
            high = min(low + self.span - 1, self.reach)
            groups += [range(-high, -low + 1), range(low, high + 1)]
        return groups

    def sums(self, differences):
        """The sum of the two ring numbers in each plane of a segment."""
        least = min(map(abs, differences))
        return np.arange(least, 2 * self.rings - 1 - least, 2 if self.span == 1 else 1)

    @property
    def table(self):
        return [len(self.sums(differences)) for differences in self.segments]

    def lines(self):
        """A point on each line and its direction, as (planes, views, bins) arrays for x, y and z."""
        t = np.arange(self.bins) - self.bins // 2
        s = t * self.bin_mm if self.bin_mm else RADIUS_MM * np.sin(np.pi * t / CRYSTALS)
        phi = (np.arange(self.views) * np.pi / self.views + (CRYSTALS / 2 / self.views - 1) * np.pi / CRYSTALS)[:, None]
        middle = np.concatenate([self.sums(d) - self.rings + 1 for d in self.segments])[:, None, None] * RING_MM / 2
        difference = np.repeat([np.mean(d) for d in self.segments], self.table)[:, None, None]
        slope = difference * RING_MM / 2 / np.sqrt(RADIUS_MM**2 - s**2)
        return (s * np.cos(phi), s * np.sin(phi), middle), (np.sin(phi), -np.cos(phi), -slope)

    def project(self, balls):
        point, direction = ([np.float32(part) for part in parts] for parts in self.lines())
        length, total = np.sqrt(1 + direction[2] ** 2), 0
        for centre, radius, value in balls:
            offset = [p - c for p, c in zip(point, centre, strict=True)]
            along = sum(o * d for o, d in zip(offset, direction, strict=True)) / length
            total += 2 * value * np.sqrt(np.maximum(radius**2 - sum(o**2 for o in offset) + along**2, 0))
        return np.float32(total)

    def ring_pairs(self):
        """Rings 13, 27, ... are gaps between blocks."""
        real = [ring for ring in range(self.rings) if ring % 14 != 13]
        pairs = [
            sum(total - a in real and total - 2 * a in d for a in real) for d in self.segments for total in self.sums(d)
        ]
        return np.float32(pairs)[:, None, None]

    def gaps(self, virtual=13):
        view, t = np.arange(CRYSTALS // 2)[:, None], np.arange(self.bins) - self.bins // 2
        live = ((view + t // 2) % 14 != virtual) & ((view - (t + 1) // 2 + CRYSTALS // 2) % 14 != virtual)
        return np.float32(live.reshape(self.views, -1, self.bins).mean(1))

    def keys(self):
        return {
            "!originating system": 1104,
            "%SMS-MI header name space": "sinogram subheader",
            "%study date (yyyy:mm:dd)": "2024:03:02",
            "%study time (hh:mm:ss GMT+00:00)": "00:30:00",
            "%patient orientation": "HFS",
            "image data byte order": "LITTLEENDIAN",
            "number of dimensions": 3,
            "matrix axis label[1]": "sinogram projections",
            "matrix axis label[2]": "sinogram views",
            "matrix axis label[3]": "number of sinograms",
            "matrix size[1]": self.bins,
            "matrix size[2]": self.views,
            "matrix size[3]": sum(self.table),
            "scale factor (mm/pixel) [1]": round(self.bin_mm * 427.6 / RADIUS_MM, 5) if self.bin_mm else 2.005,
            "scale factor (mm/pixel) [3]": RING_MM / 2,
            "%axial compression": self.span,
            "%maximum ring difference": self.reach,
            "number of rings": self.rings,
            "%number of segments": len(self.table),
            "%segment table": "{" + ",".join(map(str, self.table)) + "}",
        }


SPAN_11 = Sampling()
STACK = replace(SPAN_11, stack=True)
CORRECTED = {
    "applied corrections": "{normalization,measured attenuation correction,3d scatter correction,randoms subtraction}"
}
F18 = {"isotope name": "F-18", "isotope gamma halflife (sec)": 6586.2, "isotope branching factor": 0.9673}


def header_text(keys):
    return "!INTERFILE:=\r\n" + "".join(f"{key}:={value}\r\n" for key, value in keys.items() if value is not None)


def write_sinogram(path, sampling, prompts, randoms=None, keys=None):
    """`prompts` is one array, or a list of TOF bins. Returns the header."""
    blocks = [("prompts", block) for block in (prompts if isinstance(prompts, list) else [prompts])]
    first, own = (
        blocks[0][1],
        {"!name of data file": f"C:\\scans\\{path.name}", "%number of TOF time bins": len(blocks)},
    )
    blocks += [("randoms", randoms.astype(first.dtype))] if randoms is not None else []
    own |= {"number format": "float" if first.dtype.kind == "f" else "signed integer"}
    own |= {"!number of bytes per pixel": first.itemsize, "number of scan data types": len(blocks)}
    for index, (name, _) in enumerate(blocks):
        own |= {f"scan data type description[{index + 1}]": name}
        own |= {f"data offset in bytes[{index + 1}]": index * first.nbytes}
    path.write_bytes(b"".join(block.tobytes() for _, block in blocks))
    header = path.with_name(path.name + ".hdr")
    header.write_bytes(header_text(sampling.keys() | own | (keys or {})).encode())
    return header


def write_set(path, headers, keys=None):
    listed = {f"%data set[{n + 1}]": f"{{{n},{header.name},{header.stem}}}" for n, header in enumerate(headers)}
    own = {"%SMS-MI header name space": "sinogram main header", "!total number of data sets": len(headers)}
    path.write_bytes(header_text(own | listed | (keys or {})).encode())
    return path


def listmode_keys(sampling, name, tof_bins=1):
    kept = {key: value for key, value in sampling.keys().items() if "matrix" not in key and "scale" not in key}
    return kept | {
        "%SMS-MI header name space": "PETLINK bin address",
        "name of data file": name,
        "%LM event and tag words format (bits)": 32,
        "%number of projections": sampling.bins,
        "%number of views": sampling.views,
        "%number of TOF time bins": tof_bins,
        "image duration (sec)": 900,
    }


def centroid(image, centre_lps, floor, radius=16):
    """Of what lies above `floor` near `centre_lps`, in patient coordinates."""
    index = np.indices(image.values.shape)[::-1].reshape(3, -1)
    lps = (image.affine_lps[:3, :3] @ index).T + image.affine_lps[:3, 3]
    weight = np.maximum(image.values.ravel() - floor, 0) * (np.linalg.norm(lps - centre_lps, axis=1) < radius)
    return weight @ lps / weight.sum()


def whole(data, read):
    return np.concatenate([np.broadcast_to(read(s), data.layout.shape(s)) for s in data.layout.segments])


def petgan(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def fbp(stack, matrix=96, pixel_mm=2.0):
    from petgan.core.geometry import Grid
    from petgan.core.image import to_patient
    from petgan.recon.methods import Fbp
    from petgan.recon.run import reconstruct

    values = reconstruct(stack, Grid(matrix, pixel_mm), Fbp()).values
    return to_patient(values, pixel_mm, stack.geometry.plane_mm, stack.info)


def middle_mean(image, radius_mm=20):
    planes, rows, columns = image.values.shape
    y, x = ((np.arange(n) - (n - 1) / 2) * image.voxel_mm[1] for n in (rows, columns))
    return image.values[planes // 4 : planes - planes // 4, np.hypot(y[:, None], x) < radius_mm].mean()

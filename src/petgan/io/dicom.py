"""Writing a series of PET Image Storage files (DICOM PS3.3 A.21), one for each slice and frame."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element
from pydicom.uid import ExplicitVRLittleEndian, PositronEmissionTomographyImageStorage, generate_uid

from petgan import __version__
from petgan.core.errors import PetganError
from petgan.core.image import Image, ImageSeries
from petgan.core.isotopes import find_isotope
from petgan.core.sinogram import Correction, ScanInfo
from petgan.io.dicom_study import dicom_text

MAX_IMAGES = 65535  # Image Index is 16 bits
FILE_PATTERN = "petgan-[0-9][0-9][0-9][0-9][0-9].dcm"

_IMPLEMENTATION_UID = "2.25.112904716234559020183367402918455310773"
_UNKNOWN_START = datetime(1900, 1, 1)  # Series Date must have a value; no reader takes this one for a real scan
_SMALLEST_SLOPE = 1e-37  # that float32 holds
_DISTINCT_SLOPES = 1e-6  # dcm2niix takes slopes that are closer than this to be equal, so they are made equal
_CORRECTED = {
    Correction.DECAY: "DECY",
    Correction.ATTENUATION: "ATTN",
    Correction.SCATTER: "SCAT",
    Correction.DEAD_TIME: "DTIM",
    Correction.RANDOMS: "RAN",
    Correction.NORMALISATION: "NORM",
    Correction.CALIBRATION: "DCAL",
    Correction.MOTION: "MOTN",
}
# SNOMED CT codes from PS3.16, context groups 20 and 21.
_LYING = {
    "S": ("40199007", "supine"),
    "P": ("1240000", "prone"),
    "DL": ("102536004", "left lateral decubitus"),
    "DR": ("102535000", "right lateral decubitus"),
}
_END_FIRST = {"HF": ("102540008", "headfirst"), "FF": ("102541007", "feet-first")}


@dataclass(frozen=True)
class SeriesLabel:
    method: str  # such as "OSEM2D 4i14s"
    kernel: str  # such as "XYZ Gauss4.00"
    number: int
    name: str | None = None  # the user's own name for the method
    whole_body: bool = False
    comment: str = ""
    derived: bool = False  # a map about the image, and not the image


def check_size(planes: int, frames: int, source: object) -> None:
    if planes * frames > MAX_IMAGES:
        raise PetganError(
            f"{source}: {frames} frames of {planes} planes exceed the {MAX_IMAGES} images that a DICOM series can "
            "number. Ask for fewer frames with `frames`."
        )


def write_dicom(
    folder: Path, images: ImageSeries, infos: Sequence[ScanInfo], study: Dataset, label: SeriesLabel
) -> None:
    """Write the frames, which share one grid whose axes ascend in LPS, as one series in a new folder."""
    folder.mkdir()
    series_uid = generate_uid(None)
    series = _encode(**{e.keyword: e.value for e in study}, SeriesInstanceUID=series_uid)
    series |= _encode(**_series(infos, label), **_grid(images[0]), **_tracer(infos[0]))
    meta = _encode(
        FileMetaInformationVersion=b"\0\1",
        MediaStorageSOPClassUID=PositronEmissionTomographyImageStorage,
        TransferSyntaxUID=ExplicitVRLittleEndian,
        ImplementationClassUID=_IMPLEMENTATION_UID,
    )
    index = 0
    for image, info, slopes, at_ms in zip(images, infos, _slopes(images), _reference_times_ms(infos), strict=True):
        frame = series | _encode(FrameReferenceTime=_decimal(at_ms), **_timing(info))
        for plane, (values, slope) in enumerate(zip(image.values, slopes, strict=True)):
            index += 1
            uid, corner = f"{series_uid}.{index}", image.affine_lps[:3] @ (0, 0, plane, 1)
            own = _encode(
                SOPInstanceUID=uid,
                RescaleSlope=_decimal(slope),
                InstanceNumber=index,
                ImageIndex=index,
                ImagePositionPatient=[_decimal(mm) for mm in corner],
                SliceLocation=_decimal(corner[2]),
            )
            pixels = np.rint(values / np.float32(slope)).astype("<i2")
            header = _file_header(meta | _encode(MediaStorageSOPInstanceUID=uid), frame | own, pixels.nbytes)
            (folder / f"petgan-{index:05d}.dcm").write_bytes(header + pixels.tobytes())


def _encode(**attributes: Any) -> dict[int, bytes]:
    """Encoded elements by tag. What the slices share is encoded once: 81 take 0.03 CPU s, and 0.12 with `dcmwrite`."""
    encoded = {}
    for element in _item(**attributes):
        buffer = DicomBytesIO()
        buffer.is_little_endian, buffer.is_implicit_VR = True, False
        write_data_element(buffer, element, "ISO_IR 192")
        encoded[int(element.tag)] = buffer.getvalue()
    return encoded


def _file_header(meta: dict[int, bytes], body: dict[int, bytes], pixel_bytes: int) -> bytes:
    """Everything before the pixels: the preamble, the meta group with its length, the data set, the pixels' tag."""
    group, elements = (b"".join(part[tag] for tag in sorted(part)) for part in (meta, body))
    start = struct.pack("<128x4sHH2sHI", b"DICM", 0x0002, 0x0000, b"UL", 4, len(group))
    return start + group + elements + struct.pack("<HH2s2xI", 0x7FE0, 0x0010, b"OW", pixel_bytes)


def _item(**attributes: Any) -> Dataset:
    """A data set of the attributes that are not None. An empty attribute is written as ""."""
    item = Dataset()
    for keyword, value in attributes.items():
        if value is not None:
            setattr(item, keyword, value)
    return item


def _code(value: str, meaning: str, **more: Any) -> list[Dataset]:
    return [_item(CodeValue=value, CodingSchemeDesignator="SCT", CodeMeaning=meaning, **more)]


def _decimal(number: float | None) -> str | None:
    return None if number is None else f"{number + 0.0:.9g}"  # at most the 16 characters that a DS allows


def _slopes(images: ImageSeries) -> list[list[float]]:
    """A slope for each frame and slice, as written, so that a faint slice keeps its digits beside a hot one."""
    peaks = [np.maximum(image.values.max((1, 2)), -image.values.min((1, 2))) for image in images]
    slopes = np.array(peaks, np.float64) / 32766
    largest = slopes.max() if slopes.max() >= _SMALLEST_SLOPE else 0.001
    slopes[slopes < _SMALLEST_SLOPE] = largest
    if np.ptp(slopes) < _DISTINCT_SLOPES:
        slopes[:] = largest
    return [[float(f"{slope:.7g}") for slope in frame] for frame in slopes]


def _reference_times_ms(infos: Sequence[ScanInfo]) -> list[float]:
    """Mid-frame times. Readers need them to rise, so gates and frames of unknown time are set 1 ms apart."""
    times: list[float] = []
    for info in infos:
        middle = 1000 * ((info.frame_start_s or 0) + (info.duration_s or 0) / 2)
        times.append(max(middle, times[-1] + 1) if times else middle)
    return times


def _series(infos: Sequence[ScanInfo], label: SeriesLabel) -> dict[str, Any]:
    info, dynamic = infos[0], len(infos) > 1
    start, position = info.scan_start or _UNKNOWN_START, info.patient_position
    undated = "" if info.scan_start else "The scan's date is unknown. "
    per_second = Correction.FRAME_LENGTH in info.corrections
    return dict(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=PositronEmissionTomographyImageStorage,
        ImageType=["DERIVED" if label.derived else "ORIGINAL", "PRIMARY"],
        Modality="PT",
        Manufacturer="petgan",
        ManufacturerModelName=dicom_text(info.scanner, 64) if info.scanner else None,
        SoftwareVersions=f"petgan {__version__}",
        SeriesDescription=dicom_text(f"RESEARCH petgan {label.name or label.method}", 64),
        ProtocolName="petgan",
        ImageComments=dicom_text(f"Research output, not for clinical use. {undated}{label.comment}", 10240),
        SeriesNumber=label.number,
        SeriesDate=f"{start:%Y%m%d}",
        SeriesTime=f"{start:%H%M%S}",
        TimezoneOffsetFromUTC=f"{start:%z}" or None,
        SeriesType=["DYNAMIC" if dynamic else "WHOLE BODY" if label.whole_body else "STATIC", "IMAGE"],
        NumberOfTimeSlices=len(infos) if dynamic else None,
        Laterality="",
        PositionReferenceIndicator="",
        Units="BQML" if info.units == "Bq/mL" else "PROPCPS" if per_second else "PROPCNTS",
        CountsSource="EMISSION",
        CollimatorType="NONE",
        CorrectedImage=[term for done, term in _CORRECTED.items() if done in info.corrections],
        DecayCorrection="START" if Correction.DECAY in info.corrections else "NONE",
        ReconstructionMethod=dicom_text(label.method, 64),
        ConvolutionKernel=dicom_text(label.kernel, 16),
        PatientOrientationCodeSequence=_code(
            "102538003", "recumbent", PatientOrientationModifierCodeSequence=_code(*_LYING[position[2:]])
        ),
        PatientGantryRelationshipCodeSequence=_code(*_END_FIRST[position[:2]]),
    )


def _grid(image: Image) -> dict[str, Any]:
    (planes, rows, columns), (dz, dy, dx) = image.values.shape, image.voxel_mm
    directions = (image.affine_lps[:3, :2] / (dx, dy)).T.ravel()
    return dict(
        NumberOfSlices=planes,
        Rows=rows,
        Columns=columns,
        PixelSpacing=[_decimal(dy), _decimal(dx)],
        SliceThickness=_decimal(dz),
        ImageOrientationPatient=[_decimal(cosine) for cosine in directions],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=16,
        BitsStored=16,
        HighBit=15,
        PixelRepresentation=1,
        RescaleIntercept="0",
    )


def _tracer(info: ScanInfo) -> dict[str, Any]:
    isotope = find_isotope(info.isotope)
    injected = info.injection_time if info.scan_start else None  # beside a stand-in date it would give a false SUV
    item = _item(
        RadionuclideCodeSequence=_code(isotope.snomed_code, isotope.dicom_meaning) if isotope else [],
        Radiopharmaceutical=dicom_text(info.tracer, 64) if info.tracer else None,
        RadionuclideTotalDose=_decimal(info.injected_bq),
        RadionuclideHalfLife=_decimal(info.half_life_s),
        RadionuclidePositronFraction=_decimal(info.branching_fraction),
        RadiopharmaceuticalStartTime=f"{injected:%H%M%S}" if injected else None,
        RadiopharmaceuticalStartDateTime=f"{injected:%Y%m%d%H%M%S}" if injected else None,
    )
    return {"RadiopharmaceuticalInformationSequence": [item] if isotope or len(item) > 1 else []}


def _timing(info: ScanInfo) -> dict[str, Any]:
    start = info.scan_start + timedelta(seconds=info.frame_start_s or 0) if info.scan_start else None
    return dict(
        AcquisitionDate=f"{start:%Y%m%d}" if start else "",
        AcquisitionTime=f"{start:%H%M%S.%f}" if start else "",
        ActualFrameDuration=round(1000 * info.duration_s) if info.duration_s else "",
        DecayFactor=_decimal(info.decay_factor or 1) if Correction.DECAY in info.corrections else None,
    )

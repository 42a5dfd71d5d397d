"""The patient and study that a DICOM series is filed under: a new one, or that of an existing image."""

from __future__ import annotations

import hashlib
import re
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta, tzinfo
from pathlib import Path

from pydicom import Dataset, dcmread
from pydicom.valuerep import DA, TM

from petgan.core.errors import PetganError
from petgan.core.sinogram import ScanInfo

_ALWAYS = (
    "PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyDate", "StudyTime",
    "StudyID", "AccessionNumber", "ReferringPhysicianName",
)  # fmt: skip
_IF_KNOWN = ("IssuerOfPatientID", "PatientAge", "PatientWeight", "PatientSize", "StudyDescription")
_SAME_VISIT = timedelta(hours=12)  # a study may run past midnight
# How far a study's local time can lie from the scan's in UTC: zones span -12 to +14 h, and a study begins earlier.
_IN_SOME_ZONE = (timedelta(hours=-18), timedelta(hours=17))
_ZONE = "TimezoneOffsetFromUTC"


def dicom_text(text: str, limit: int) -> str:
    """Text that stays one DICOM value of at most `limit` bytes."""
    plain = "".join(" " if unicodedata.category(c) in ("Cc", "Cs") else c for c in text).replace("\\", "/")
    return plain.encode()[:limit].decode(errors="ignore").strip()


def new_study(subject: str, start: datetime | None, identity: bytes) -> Dataset:
    """A study whose UIDs follow from `identity`, so that the methods of one scan are filed and fused together."""
    study = Dataset()
    for keyword in _ALWAYS:
        setattr(study, keyword, "")
    study.PatientID = dicom_text(subject, 64)
    study.PatientName = dicom_text(subject.replace("^", " ").replace("=", " "), 63) + "^"
    study.StudyInstanceUID = _hashed_uid(b"study", subject, start, identity)
    study.FrameOfReferenceUID = _hashed_uid(b"frame", subject, start, identity)
    study.StudyID = "1"
    if start:
        study.StudyDate, study.StudyTime = f"{start:%Y%m%d}", f"{start:%H%M%S}"
    return study


def join_study(own: Dataset, like: Path, start: datetime | None, same_frame: bool = False) -> Dataset:
    """Take the patient and study from a DICOM file or folder, and its frame of reference only if asked."""
    with warnings.catch_warnings(action="ignore"):  # pydicom warns of every irregular value in the other system's file
        source = _one_study(like)
        _check_date(like, source, start)
        study = Dataset()
        for keyword in _ALWAYS + tuple(k for k in _IF_KNOWN if source.get(k)):
            value = source.get(keyword)
            setattr(study, keyword, "" if value is None else str(value))
        if _zone(source):
            study.TimezoneOffsetFromUTC = source.TimezoneOffsetFromUTC.strip()
    if same_frame and not source.get("FrameOfReferenceUID"):
        raise PetganError(f"{like}: has no Frame of Reference UID. Leave out `like_frame`.")
    study.FrameOfReferenceUID = (source if same_frame else own).FrameOfReferenceUID
    return study


def in_study_zone(info: ScanInfo, study: Dataset) -> ScanInfo:
    """The times on one clock: the study's if both zones are known, or else the scan's own."""
    if not (start := info.scan_start):
        return info
    zone, injected = _zone(study) or start.tzinfo, info.injection_time
    return replace(info, scan_start=_in(zone, start), injection_time=injected and _in(zone, injected))


def _in(zone: tzinfo | None, moment: datetime) -> datetime:
    """A time without a zone is taken to be on that clock already."""
    return moment.astimezone(zone) if zone and moment.tzinfo else moment.replace(tzinfo=zone)


def _zone(study: Dataset) -> tzinfo | None:
    offset = str(study.get(_ZONE)).strip()
    return datetime.strptime(offset, "%z").tzinfo if re.fullmatch(r"[+-](0\d|1[0-4])[0-5]\d", offset) else None


def _hashed_uid(purpose: bytes, subject: str, start: datetime | None, identity: bytes) -> str:
    digest = hashlib.sha256(purpose + ascii((subject, start)).encode() + identity).digest()
    return f"2.25.{int.from_bytes(digest[:16])}"


def _one_study(like: Path) -> Dataset:
    if not like.exists():
        raise PetganError(f"{like}: no such file or folder. Give `like` a DICOM image of the study, or its folder.")
    studies = {(header.StudyInstanceUID, str(header.get("PatientID"))): header for header in _headers(like)}
    if not studies:
        raise PetganError(f"{like}: holds no DICOM image with a study. Give `like` a DICOM image, or its folder.")
    if len(studies) > 1:
        raise PetganError(f"{like}: holds {len(studies)} studies. Give `like` one file of the right study.")
    return next(iter(studies.values()))


def _headers(like: Path) -> Iterator[Dataset]:
    tags = [*_ALWAYS, *_IF_KNOWN, _ZONE, "FrameOfReferenceUID", "SeriesDate", "AcquisitionDate"]
    for path in sorted(like.rglob("*")) if like.is_dir() else [like]:
        try:
            header = dcmread(path, stop_before_pixels=True, specific_tags=tags)
            header.decode()
        except Exception:  # folders hold other files too, and pydicom fails on damaged ones in many ways
            continue
        if header.get("StudyInstanceUID"):
            yield header


def _check_date(like: Path, source: Dataset, start: datetime | None) -> None:
    text = source.get("StudyDate") or source.get("SeriesDate") or source.get("AcquisitionDate")
    if not (start and text):
        return
    try:
        day, time = DA(text), TM(source.get("StudyTime") or "")
    except ValueError as error:
        raise PetganError(f"{like}: its study date or time is unreadable. Give `like` another file.") from error
    zone = _zone(source)
    earliest, latest = _IN_SOME_ZONE if start.tzinfo and not zone else (-_SAME_VISIT, _SAME_VISIT)
    unzoned, start = bool(start.tzinfo and not zone), _in(zone or start.tzinfo, start).replace(tzinfo=None)
    if time:
        near = earliest <= datetime.combine(day, time) - start <= latest
    else:
        near = unzoned and (start + earliest).date() <= day <= (start + latest).date()
    if day != start.date() and not near:
        raise PetganError(
            f"{like}: its study date, {day:%Y-%m-%d}, is not the scan's, {start:%Y-%m-%d}, so it may be another "
            "visit or patient. Give `like` an image of this scan's study, or leave it out."
        )

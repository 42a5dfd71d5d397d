"""What a DICOM series says about its units, times and dose, in each vendor's way."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta

from pydicom import Dataset
from pydicom.valuerep import DA, DT, TM

from petgan.core.isotopes import ISOTOPES, LONGEST_UNDATED_HALF_LIFE_S, clock_difference_s, find_isotope, mean_decay_s
from petgan.io.images.dicom_files import Slice
from petgan.io.images.stored import ImageFacts, known_units
from petgan.io.images.suv import BQ_PER_ML, MAX_HALF_LIVES, Dosing

_DECAY_TIME_TAGS = {"SIEMENS": 0x00711022, "GE": 0x0009100D}
_PHILIPS_FACTORS = {"SUV": 0x70531000, "Bq/mL": 0x70531009}
_NO_DATE = date(1900, 1, 2)
_MAX_MBQ = 1e4  # a larger dose is in Bq, whichever unit the standard asks for
_LEAST_MBQ_PER_KG = 0.4  # a smaller dose that is not in Bq may as well be in mCi


def value_mapping(item: Slice) -> Dataset | None:
    """The Real World Value Mapping, where it gives the units. Of several, that to activity is taken."""
    if item.text("Units") and "PerFrameFunctionalGroupsSequence" not in item.header:
        return None
    mappings = [m for m in item.get("RealWorldValueMappingSequence") or () if m.get("MeasurementUnitsCodeSequence")]
    return max(mappings, key=lambda mapping: _mapped_units(mapping) in BQ_PER_ML, default=None)


def _mapped_units(mapping: Dataset) -> str:
    code = mapping.MeasurementUnitsCodeSequence[0]
    return known_units(str(code.get("CodeValue") or code.get("LongCodeValue") or ""))


def units_of(item: Slice) -> str:
    if item.text("Modality") == "CT":
        return "HU"
    if mapping := value_mapping(item):
        return _mapped_units(mapping)
    units = known_units(item.text("Units") or item.text("RescaleType").removeprefix("US"))
    return f"SUV ({kind})" if units == "SUV" and (kind := item.text("SUVType")) not in ("", "BW") else units


def duration_s(item: Slice) -> float:
    return (item.number("ActualFrameDuration") or item.number("FrameAcquisitionDuration") or 0) / 1000


class Timing:
    """The moments of a series, all on the clock of its Series Time."""

    def __init__(self, frames: list[list[Slice]]) -> None:
        self.frames, self.notes = frames, list[str]()
        self.first = first = min(frames[0], key=lambda item: item.time_key[-3:])
        self.drug = Slice(first.file, (first.get("RadiopharmaceuticalInformationSequence") or [Dataset()])[0], 0)
        self.zone = None
        with suppress(ValueError):
            self.zone = datetime.strptime(first.text("TimezoneOffsetFromUTC"), "%z").tzinfo
        code = (self.drug.get("RadionuclideCodeSequence") or [Dataset()])[0]
        isotope = next((i for i in ISOTOPES if i.snomed_code == code.get("CodeValue")), None)
        isotope = isotope or find_isotope(code.get("CodeMeaning"))
        self.half_life_s = self.drug.number("RadionuclideHalfLife") or (isotope.half_life_s if isotope else None)
        self.correction = first.text("DecayCorrection") or {"NO": "NONE"}.get(first.text("DecayCorrected"), "")
        self.start = self._start()
        self.injection, self.dated = self._injection()
        stated = self._stamp(first.text("DecayCorrectionDateTime"))
        self.reference = {"START": self.start, "ADMIN": self.injection, "NONE": None}.get(self.correction, stated)

    def _stamp(self, text: str) -> datetime | None:
        with suppress(ValueError):
            if text[:12].isdecimal() and len(text) >= 12:
                stamp = datetime.combine((read := DT(text)).date(), read.timetz())
                return (stamp.astimezone(self.zone) if stamp.tzinfo and self.zone else stamp).replace(tzinfo=None)
        return None

    def _moment(self, item: Slice, clock: str, day: str = "") -> datetime | None:
        """With a missing date taken from its neighbours."""
        days = (item.text(day) if day else "", *map(self.first.text, ("AcquisitionDate", "SeriesDate", "StudyDate")))
        with suppress(TypeError, ValueError):
            return datetime.combine(DA(next(filter(None, days), "")) or _NO_DATE, TM(item.text(clock).replace(":", "")))
        return None

    def acquired(self, item: Slice) -> datetime | None:
        own = self._stamp(item.text("FrameAcquisitionDateTime"))
        return own or self._moment(item, "AcquisitionTime", "AcquisitionDate")

    def _mean_decay_s(self, item: Slice) -> float:
        return mean_decay_s(duration_s(item), self.half_life_s) if self.half_life_s else duration_s(item) / 2

    def _start(self) -> datetime | None:
        """A later reconstruction can move Series Time past the scan, and can leave out the scan's first frames."""
        first, maker = self.first, self.first.text("Manufacturer").upper()
        series, acquired = self._moment(first, "SeriesTime", "SeriesDate"), self.acquired(first)
        stamps = (self._stamp(first.text(tag)) for name, tag in _DECAY_TIME_TAGS.items() if _is_of(name, first, tag))
        if private := next(filter(None, stamps), None):  # anonymisers shift every date but this one
            return _nearest(private, acquired or series or private)
        if not acquired or (series and timedelta(0) <= acquired - series < timedelta(hours=18)):
            return series
        offset_s = (first.number("FrameReferenceTime") or 0) / 1000  # GE's runs to the frame's start
        offset_s -= 0 if maker.startswith("GE") else self._mean_decay_s(first)
        return acquired - timedelta(seconds=offset_s if 0 < offset_s < 86_400 else 0)

    def _injection(self) -> tuple[datetime | None, bool]:
        """And whether its date and the scan's are both known."""
        text = self.drug.text("RadiopharmaceuticalStartDateTime")
        stamp, clock = self._stamp(text), self._moment(self.drug, "RadiopharmaceuticalStartTime")
        if clock and not stamp:
            stamp = self._stamp(f"{text[:8]}{clock:%H%M%S}")  # a date without its time
        elif stamp and text.endswith(("+0000", "-0000")) and not self.zone:
            if clock and clock_difference_s(stamp, clock):  # which is on the local clock
                stamp = _nearest(clock, stamp + timedelta(hours=6))
            else:
                self.notes.append("The injection's time is in UTC. The scan's has no time zone, and is taken as UTC.")
        dated = bool(stamp and self.start and self.start.year > _NO_DATE.year)
        return stamp or (clock and _nearest(clock, self.start or clock)), dated

    def starts_s(self) -> list[float | None]:
        starts = [min(filter(None, map(self.acquired, frame)), default=None) for frame in self.frames]
        if len(set(starts)) < len(starts) and "DYNAMIC" in self.first.text("SeriesType"):  # all give the scan's time
            middles = [(frame[0].number("FrameReferenceTime"), duration_s(frame[0])) for frame in self.frames]
            to_middle = 0.5 * bool(middles[0][0])
            return [None if at_ms is None else max(at_ms / 1000 - to_middle * length, 0) for at_ms, length in middles]
        return [(at - self.start).total_seconds() if at and self.start else None for at in starts]

    def dosing(self, item: Slice) -> Dosing:
        dose, weight_kg = self.drug.number("RadionuclideTotalDose") or 0, item.number("PatientWeight")
        dose_bq = dose if dose > _MAX_MBQ else dose * 1e6
        dosing = Dosing(weight_kg, item.number("PatientSize"), item.text("PatientSex"), dose_bq, self.half_life_s)
        if units_of(item) == "counts" and _is_of("PHILIPS", item, _PHILIPS_FACTORS["SUV"]):
            scales = ((factor, units) for units, tag in _PHILIPS_FACTORS.items() if (factor := item.number(tag)))
            dosing = replace(dosing, scale=next(scales, None))
        dosing = replace(dosing, attenuation_corrected=not _lacks_attenuation(item))
        if dose < _LEAST_MBQ_PER_KG * min(weight_kg or 0, 100) and "DecayCorrected" not in item.header:
            return replace(dosing, obstacle=f"its dose, {dose:g}, is not in Bq, and could be in MBq or mCi")
        held = self.reference
        if self.correction == "NONE" and (held := self.acquired(item) if duration_s(item) else None):
            held += timedelta(seconds=self._mean_decay_s(item))
        if self.correction == "ADMIN":
            return replace(dosing, delay_s=0)
        return self._delayed(dosing, held, self.injection) if held and self.injection else dosing

    def _delayed(self, dosing: Dosing, held: datetime, injection: datetime) -> Dosing:
        delay_s, notes, half_life_s = (held - injection).total_seconds(), self.notes, self.half_life_s or 0
        if half_life_s > LONGEST_UNDATED_HALF_LIFE_S:
            if not self.dated:
                return replace(dosing, obstacle="with this half-life, the dates of injection and scan are needed")
        elif abs(delay_s) > max(MAX_HALF_LIVES * half_life_s, 18 * 3600):
            delay_s = clock_difference_s(injection, held)
            notes = [*notes, "The dates of injection and scan do not fit, so SUV uses their times of day."] * self.dated
        last = self.frames[-1][0]
        left_s = ((self.acquired(last) or held) - held).total_seconds() + duration_s(last)
        return replace(dosing, delay_s=delay_s, scan_left_s=max(left_s, dosing.scan_left_s), notes=tuple(notes))

    def facts(self) -> ImageFacts:
        first, reference, slices = self.first, self.reference, len(self.frames[0])
        notes = ["The header says that the image is not corrected for attenuation."] * _lacks_attenuation(first)
        if slices < (expected := first.number("NumberOfSlices") or 0):
            notes.append(f"The folder holds {slices} slices of the series' {expected:.0f}.")

        def joined(*keywords: str) -> str | None:
            return " ".join(filter(None, map(first.text, keywords))) or None

        moment = reference.replace(tzinfo=UTC if self.zone == UTC else None) if reference else None
        return ImageFacts(
            subject=joined("PatientID"),
            method=joined("SeriesDescription") or joined("ReconstructionMethod"),
            scanner=joined("Manufacturer", "ManufacturerModelName"),
            reconstruction=joined("ReconstructionMethod", "ConvolutionKernel"),
            reference_time=moment.timetz() if moment and moment.year <= _NO_DATE.year else moment,
            decay_corrected=self.correction != "NONE" if self.correction or reference else None,
            half_life_s=self.half_life_s,
            kvp=first.number("KVP"),
            notes=tuple(notes),
        )


def _is_of(maker: str, item: Slice, tag: int) -> bool:
    """Whether a private tag is this maker's. Anonymisers and converters may lose its creator, or the manufacturer."""
    names = item.text(tag & 0xFFFF0000 | 0x0010), item.text("Manufacturer")
    return any(re.search(rf"\b{maker}", name.upper()) for name in names)


def _nearest(clock: datetime, anchor: datetime) -> datetime:
    """That time of day, from 18 hours before `anchor` to 6 hours after."""
    return anchor.replace(microsecond=clock.microsecond) - timedelta(seconds=clock_difference_s(clock, anchor))


def _lacks_attenuation(item: Slice) -> bool:
    return "ATTN" not in (item.get("CorrectedImage") or "ATTN") or item.text("AttenuationCorrected") == "NO"

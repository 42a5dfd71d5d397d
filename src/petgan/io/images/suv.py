"""Body-weight SUV from activity concentration, or from any other kind of SUV."""

from __future__ import annotations

import math
from dataclasses import dataclass

from petgan.core.errors import PetganError

BQ_PER_ML = {"Bq/mL": 1.0, "kBq/mL": 1e3, "MBq/mL": 1e6, "nCi/mL": 37.0, "uCi/mL": 3.7e4}
# What stands for the weight, in kg, for men and for women of w kg and h cm (DICOM PS3.16, CID 85).
SUV_TYPES = {
    "LBM": lambda w, h: (1.10 * w - 120 * (w / h) ** 2, 1.07 * w - 148 * (w / h) ** 2),
    "LBMJAMES128": lambda w, h: (1.10 * w - 128 * (w / h) ** 2, 1.07 * w - 148 * (w / h) ** 2),
    "LBMJANMA": lambda w, h: (9270 * w / (6680 + 216e4 * w / h**2), 9270 * w / (8780 + 244e4 * w / h**2)),
    "IBW": lambda w, h: (48 + 1.06 * (h - 152), 45.5 + 0.91 * (h - 152)),
    "BSA": lambda w, h: (0.07184 * w**0.425 * h**0.725,) * 2,  # in units of 1000 cm2
}
MAX_HALF_LIVES = 12  # from injection to scan
_MAX_KG, _MAX_HEIGHT_M = 1000, 3  # larger numbers are grams and centimetres
_LEAST_BQ_PER_KG = 2e4  # a smaller dose was more likely typed in kBq


@dataclass(frozen=True)
class Dosing:
    """What a file records towards SUV. None means that it does not say."""

    weight_kg: float | None = None
    height_m: float | None = None
    sex: str = ""  # M, F or O
    dose_bq: float | None = None
    half_life_s: float | None = None
    delay_s: float | None = None  # from the injection to the moment at which the values hold
    scan_left_s: float = 300  # after that moment: a dynamic scan starts before the injection
    scale: tuple[float, str] | None = None  # a vendor's factor from the values to these units
    attenuation_corrected: bool = True
    obstacle: str = ""  # why the dose or its times cannot be used
    notes: tuple[str, ...] = ()  # what it had to assume

    def suv_factor(self, units: str) -> float:
        """From values in `units` to body-weight SUV. The error gives the reason why there is none."""
        scale, units = self.scale or (1.0, units)
        if not self.attenuation_corrected:
            raise PetganError("it is not corrected for attenuation")
        if units == "SUV":
            return scale
        kind = units.removeprefix("SUV (").removesuffix(")")
        if units not in BQ_PER_ML and kind not in SUV_TYPES:
            raise PetganError(f"its units are {units}, not Bq/mL")
        weight_kg = _recorded(self.weight_kg, "body weight")
        weight_kg /= 1000 if weight_kg > _MAX_KG else 1
        if kind in SUV_TYPES:
            return scale * weight_kg / self._normalising_kg(kind, weight_kg)
        dose_bq, half_life_s = _recorded(self.dose_bq, "injected activity"), _recorded(self.half_life_s, "half-life")
        if self.obstacle or self.delay_s is None:
            raise PetganError(self.obstacle or "the time of injection or of decay correction is not recorded")
        if not -min(self.scan_left_s, 2 * half_life_s + 300) <= self.delay_s < MAX_HALF_LIVES * half_life_s:
            raise PetganError(f"the scan is {self.delay_s / 60:.0f} minutes after the injection, which cannot be right")
        if dose_bq < _LEAST_BQ_PER_KG * weight_kg:
            raise PetganError(f"a dose of {dose_bq:g} Bq for {weight_kg:g} kg cannot be right; check its unit")
        return scale * 1000 * BQ_PER_ML[units] * weight_kg / dose_bq * math.exp2(self.delay_s / half_life_s)

    def _normalising_kg(self, kind: str, weight_kg: float) -> float:
        height = _recorded(self.height_m, "height")
        male, female = SUV_TYPES[kind](weight_kg, height if height > _MAX_HEIGHT_M else 100 * height)
        by_sex = {"M": male, "F": female, "O": (male + female) / 2}
        return _recorded(male if male == female else by_sex.get(self.sex), f"sex, or a height that suits {kind},")


def _recorded(value: float | None, name: str) -> float:
    if value is None or value <= 0:
        raise PetganError(f"the {name} is not recorded")
    return value

from datetime import UTC, datetime, time

import numpy as np
import pytest

from petgan.analysis.nema.fill_record import read_fill
from petgan.core.errors import PetganError

# With a half-life of an hour, 40 - 2 x 2 = 36 MBq went into the spheres' litre and 2 x 22.5 MBq into the body.
RECORD = """half_life_min = 60
[spheres]
activity_mbq = 40
time = "09:00"
residual_mbq = 2
residual_time = "10:00"
volume_ml = 1000
[background]
activity_mbq = 22.5
time = "10:00"
volume_ml = 10000
"""


@pytest.fixture
def read(tmp_path):
    def write_and_read(text):
        (tmp_path / "fill.toml").write_bytes(text.encode())
        return read_fill(tmp_path / "fill.toml")

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        RECORD,
        "\ufeff" + RECORD.replace("\n", "\r\n"),
        RECORD.upper(),
        RECORD.replace("22.5", '"22.5"'),
        RECORD.replace('"09:00"', "09:00:00").replace('"10:00"', '"10:00:00"'),
        RECORD.replace("09:00", "23:30").replace("10:00", "0:30"),
        RECORD.replace("09:00", "2026-03-17 23:30").replace('"10:00"', "2026-03-18T00:30:00"),
        RECORD.replace("activity_mbq = 40", f"activity_mci = {40 / 37}"),
        RECORD.replace('22.5\ntime = "10:00"', '90\ntime = "8:00"'),
    ],
    ids=["plain", "notepad", "capitals", "quotes", "toml times", "midnight", "dates", "mCi", "background first"],
)
def test_each_assay_is_decayed_to_one_time(read, text):
    fill = read(text)
    assert (fill.spheres_bq_ml, fill.background_bq_ml, fill.ratio) == pytest.approx((36_000, 4500, 8))


def test_the_spheres_solution_may_be_poured_into_the_body(read):
    assert read(RECORD + "sphere_solution_ml = 750").background_bq_ml == pytest.approx(4500 + 2700)
    topped_up = RECORD.partition("[background]")[0] + "[background]\nsphere_solution_ml = 1000\nvolume_ml = 4000"
    assert read(topped_up).ratio == pytest.approx(4)


def test_concentration_at_the_time_of_the_scan(read):
    assert read(RECORD).spheres_at(datetime(2026, 3, 17, 11)) == pytest.approx(9000)
    dated = RECORD.replace('= "', '= "2026-03-17 ')
    assert read(dated).spheres_at(datetime(2026, 3, 19, 11)) is None
    lasting = read(dated.replace("half_life_min = 60", 'nuclide = "89Zr"'))
    assert lasting.spheres_at(datetime(2026, 3, 20, 15, 25)) == pytest.approx(lasting.spheres_bq_ml / 2, rel=1e-3)
    assert lasting.spheres_at(time(15, 25)) is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("22.5", "22,5", "not valid TOML.*line 9"),
        ("22.5", '"22.5 MBq"', "background.activity_mbq.*no units"),
        ("22.5", "nan", "positive number"),
        ("22.5", "2250", "not hot"),
        ("volume_ml = 1000\n", "volume_ml = 0\n", "volume_ml"),
        ("residual_mbq", "residue_mbq", "unknown field residue_mbq"),
        ("residual_mbq = 2", "residual_mbq = 30", "no less than"),
        ("residual_mbq = 2\n", "", "residual_mbq.*is missing"),
        ('residual_time = "10:00"\n', "", "residual_time.*is missing"),
        ('"09:00"', '"9:00 PM"', "24-hour"),
        ('"09:00"', '"01/02/2026 09:00"', "24-hour"),
        ("half_life_min = 60", "", "nuclide is missing"),
        ("half_life_min = 60", 'nuclide = "Zr-89"', "with its date"),
        ("half_life_min = 60", 'half_life_min = 60\nnuclide = "F-18"', "does not fit"),
        ("half_life_min", "version = 2\nhalf_life_min", "newer petgan"),
    ],
)
def test_unclear_records_are_refused(read, old, new, message):
    with pytest.raises(PetganError, match=f"fill.toml: .*{message}"):
        read(RECORD.replace(old, new))


def test_damage_gives_a_message_or_a_usable_fill(read):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(300):
        text = list(RECORD)
        text[rng.integers(len(text))] = rng.choice(["", "0", "9", "-", ".", "e9", '"', "[", "\n", "#", "="])
        try:
            assert 1 < read("".join(text)).ratio < np.inf
        except PetganError:
            refused += 1
    assert refused > 150


def test_a_scan_in_utc_needs_the_records_zone(read):
    assert read(RECORD).spheres_at(time(11, tzinfo=UTC)) is None
    brisbane = RECORD.replace(':00"', ':00+10:00"')
    assert read(brisbane).spheres_at(time(1, tzinfo=UTC)) == pytest.approx(9000)
    dated = read(brisbane.replace('= "', '= "2026-03-17 '))
    assert dated.spheres_at(datetime(2026, 3, 17, 1, tzinfo=UTC)) == pytest.approx(9000)
    assert dated.spheres_at(datetime(2026, 3, 17, 11)) == pytest.approx(9000)

"""Header syntax, and what `petgan info` makes of real headers."""

import json
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from siemens_scan import CORRECTED, F18, SPAN_11, STACK, header_text, listmode_keys, petgan, write_sinogram

from petgan.core.errors import PetganError
from petgan.core.overrides import Overrides
from petgan.core.scanners import SCANNERS, find_scanner
from petgan.core.segments import siemens_segments
from petgan.core.sinogram import Correction, Sinogram
from petgan.io.interfile import find_header, parse_header
from petgan.io.scans.interfile_scans import from_header
from petgan.io.scans.registry import describe
from petgan.io.scans.stir import write_stir

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
PATH = Path("scan.s.hdr")
KEYS = SPAN_11.keys() | F18 | CORRECTED | {"number format": "float", "!number of bytes per pixel": 4}


def source(keys, **overrides):
    return from_header(parse_header(header_text(keys), PATH)).describe(Overrides(**overrides))[0][0]


@seeded
@given(st.randoms(use_true_random=True), st.sampled_from(["\n", "\r\n", "\r\r\n", "\r"]))
def test_spelling_order_and_line_ends_do_not_matter(random, end):
    lines = []
    for key, value in KEYS.items():
        key = random.choice(["", "!", "%", "  "]) + key.lstrip("!%").replace(" ", random.choice([" ", "_", "  ", "\t"]))
        key = random.choice([str.upper, str.lower, str.title])(key).replace("[", random.choice(["[", " [ "]))
        value = str(value).replace(",", random.choice([",", " , ", ",\\\n"]))
        value = random.choice(["{}", '"{}"', "\x1b[1m{}\x1b[0m"]).format(value)
        separator = random.choice([":=", " := ", *[" = ", " : = "] * ("\n" not in value)])
        lines += [f"{key}{separator}{value}{random.choice(['', '  ', ' ; a remark', ' # a remark'])}"]
        lines += random.choice([[], [""], [f"; {key} := 1"], ["%comment:=a := b"], [f"{key}:="]])
    random.shuffle(lines)
    found, clean = from_header(parse_header(end.join(lines), PATH)).describe(Overrides())[0][0], source(KEYS)
    assert (found.layout, found.info) == (clean.layout, clean.info)


ODD_VALUES = st.one_of(
    st.sampled_from([None, "", "{}", "{,}", "-1", "0", "1e400", "nan", "2,5", "9" * 30, "{1,2}", "1e-300", "\u0663"]),
    st.integers(-3, 5000),
    st.text(max_size=6),
)


@pytest.fixture(scope="module")
def clean_headers(tmp_path_factory):
    path, stack = tmp_path_factory.mktemp("stir") / "a.hs", source(KEYS | STACK.keys())
    write_stir(path, Sinogram(np.zeros(stack.layout.geometry.shape, "f4"), stack.layout.geometry, stack.info))
    stir = dict(line.split(":=") for line in path.read_text(encoding="utf-8").splitlines())
    return [KEYS, listmode_keys(SPAN_11, "a.l"), stir]


@settings(seeded, max_examples=400)
@given(st.data())
def test_a_damaged_header_is_understood_or_refused(clean_headers, data):
    keys = data.draw(st.sampled_from(clean_headers))
    changes = data.draw(st.dictionaries(st.sampled_from(list(keys)), ODD_VALUES, min_size=1, max_size=3))
    try:
        geometry = source(keys | changes).usable().layout.geometry
    except PetganError as error:
        assert str(error).startswith("scan.s.hdr: ")
    else:
        assert geometry.plane_mm > 0
        assert (np.diff(geometry.s_mm) > 0).all()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"scale factor (mm/pixel) [1]": "2,005"}, "not a number"),
        ({"matrix size[2]": 10**9}, "outside the range"),
        ({"%segment table": "{39,27,28}", "matrix size[3]": 94}, "segment table does not fit"),
        ({"%study date (yyyy:mm:dd)": "02/03/2024"}, "unclear"),
        ({"%patient orientation": "sitting"}, "no patient position"),
        ({"matrix size [1]": 113}, "both"),
        ({"%compression": "on"}, "intfcompr"),
        ({"horizontal bed translation": "continuous"}, "continuously"),
        ({"!originating system": 9999}, "`ring_radius_mm`"),
        ({"%SMS-MI header name space": "normalization header"}, "Give it as `norm`"),
        ({"!PET data type": "image"}, "image, not a sinogram"),
        ({"!type of data": "Tomographic"}, "SPECT"),
    ],
)
def test_refusals_name_their_cause(changes, cause):
    with pytest.raises(PetganError, match=cause):
        source(KEYS | changes).usable()


@pytest.mark.parametrize(
    "injection",
    [
        {"date (yyyy:mm:dd)": "2024:03:01", "time (hh:mm:ss GMT+00:00)": "23:30:00"},
        {"date (yyyy:mm:dd)": "2024:03:02", "time (hh:mm:ss GMT+00:00)": "23:30:00"},
        {"time (hh:mm:ss GMT+00:00)": "23:30:00"},
        {"date (yyyy:mm:dd)": "2024:03:01", "time (hh:mm:ss GMT-05:00)": "18:30:00"},
    ],
)
def test_an_injection_before_midnight_is_an_hour_before_the_scan(injection):
    info = source(KEYS | {f"%tracer injection {key}": value for key, value in injection.items()}).info
    assert info.scan_start - info.injection_time == timedelta(seconds=3600)


def test_the_header_wins_over_the_table_and_the_user_over_both():
    assert source(KEYS | {"scale factor (mm/pixel) [1]": None}).layout.geometry.bin_mm == pytest.approx(2.0364, 1e-4)
    assert source(KEYS | {"scale factor (mm/pixel) [1]": 4.01}).layout.geometry.bin_mm == pytest.approx(4.0728, 1e-4)
    given = {"bin_mm": 3, "plane_mm": 5, "first_view_deg": 90, "arc_corrected": True, "patient_position": "ffp"}
    found = source(KEYS, **given, already_corrected=("decay, frame-length",))
    geometry = found.layout.geometry
    assert (geometry.bin_mm, geometry.plane_mm, geometry.first_view_rad, geometry.arc_radius_mm) == (
        3,
        5,
        np.pi / 2,
        None,
    )
    assert found.info.patient_position == "FFP"
    assert {Correction.DECAY, Correction.FRAME_LENGTH} <= found.info.corrections


def test_the_table_gives_the_published_plane_counts():
    totals = {s.key: sum(p.planes for p in siemens_segments(s.rings, s.span, s.max_difference)) for s in SCANNERS}
    assert totals.items() >= {"mmr": 837, "mct": 621, "vision": 815, "quadra": 5189, "truev": 559}.items()
    assert find_scanner("Siemens Biograph Horizon").geometry().shape == (81, 140, 360)


def test_either_name_finds_the_pair_in_any_letter_case(tmp_path):
    header = write_sinogram(tmp_path / "a.s", STACK, np.zeros((39, 56, 112), "f4")).rename(tmp_path / "A.S.HDR")
    assert find_header(tmp_path / "a.s").samefile(header)
    assert describe(header).read(describe(header).layout).prompts(describe(header).layout.segments[0]).shape[0] == 39


REAL = {
    "CylinderPET-LM-00-0.s.hdr": (168, 400, 621, 13, False),
    "mMR_sinogram.s.hdr": (252, 344, 4084, 1, False),
    "pet_listmode.l.hdr": (252, 344, 4084, 1, False),
    "PET_TOF_Interfile_header_Signa_PETMR.hs": (224, 357, 1981, 27, False),
    "1104_span11.hs": (168, 400, 621, 1, False),
    "ECAT_931_projdata_template.hs": (64, 48, 64, 1, True),
    "Utahscat600k_ca_seg4.hs": (96, 128, 124, 1, True),
    "muppet.hs": (90, 160, 256, 1, False),
}


def test_info_explains_every_real_header(shared):
    paths = sorted((shared / "headers").glob("*/*"))
    assert {path.name for path in paths} >= REAL.keys()
    for path in paths:
        facts = json.loads(petgan("info", path, "--json").stdout)
        sizes = tuple(facts[key] for key in ("views", "bins", "planes", "tof_bins", "arc_corrected"))
        assert sizes == REAL.get(path.name, sizes)
        assert facts["obstacles"]  # none comes with its data
    assert "not cylindrical" in petgan("info", shared / "headers/stir-other/muppet.hs").stdout

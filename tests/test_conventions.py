"""The TOF sign, the time offset and the segments' sign are taken from the data where they contradict the header."""

from dataclasses import replace

import analytic_3d as exact
import numpy as np
import pytest
from test_volume import LAYOUT, error, integrals, osem

from petgan.core.sinogram import Correction
from petgan.corrections.coarse import Coarse
from petgan.corrections.conventions import Conventions, check_conventions

WATER_MM, PER_UNIT, RANDOMS = 85.0, 2.0, 0.2
REVERSED = [0, 2, 1, 4, 3, 6, 5, 8, 7]
SWAPPED = np.concatenate([np.arange(LAYOUT.planes)[LAYOUT.stored(s.opposite)] for s in LAYOUT.segments])


@pytest.fixture(scope="module")
def counts():
    return np.random.default_rng(0).poisson(PER_UNIT * integrals(WATER_MM) + RANDOMS)


def checked(counts, layout=LAYOUT, **changes):
    data = replace(exact.as_data(layout, counts, PER_UNIT, RANDOMS, exact.water(WATER_MM)), **changes)
    found = check_conventions(Coarse(data))
    return found, found(data)


def test_a_right_scan_is_left_alone_and_the_outcome_is_recorded(counts):
    found, data = checked(counts)
    assert replace(found, notes=()) == Conventions()
    assert sum("agrees with the data" in note for note in data.info.notes) == 2


@pytest.mark.parametrize(("tof", "segments"), [(True, False), (False, True), (True, True)])
def test_reversed_tof_bins_and_swapped_segments_are_corrected(counts, tof, segments):
    wrong = counts[REVERSED if tof else slice(None)][:, SWAPPED if segments else slice(None)]
    found, data = checked(np.ascontiguousarray(wrong))
    assert (found.tof_centres_mm is not None, found.swapped) == (tof, segments)
    assert error(osem(data, 1).values, osem(checked(counts)[1], 1).values) < 0.02


def test_a_wrong_time_offset_is_replaced(counts):
    late = replace(exact.TOF, centres_mm=tuple(mm - 9 for mm in exact.TOF.centres_mm))
    found, data = checked(counts, replace(LAYOUT, tof=late))
    assert data.layout.tof.centres_mm == pytest.approx(exact.TOF.centres_mm, abs=0.7)
    assert any("replaces the stated" in note for note in found.notes)


def test_a_symmetric_object_shows_no_sign_and_changes_nothing():
    lines = exact.line_integrals(LAYOUT, ((0, 0, 0, 30, 1),), WATER_MM)
    found, _ = checked(np.random.default_rng(1).poisson(0.3 * PER_UNIT * lines + RANDOMS))
    assert replace(found, notes=()) == Conventions()


@pytest.mark.parametrize("norm_too", [False, True])
def test_the_norm_is_swapped_only_if_it_follows_the_prompts(norm_too):
    rng = np.random.default_rng(2)
    norm = rng.uniform(1, 3, integrals().shape[1:]).astype("f4")
    wrong = np.ascontiguousarray(rng.poisson(norm * integrals(WATER_MM) + RANDOMS)[:, SWAPPED])
    given = norm[SWAPPED] if norm_too else norm
    found, data = checked(wrong, factors={Correction.NORMALISATION: lambda segment: given[LAYOUT.stored(segment)]})
    assert (found.swapped, found.files_swapped) == (True, norm_too)
    steep = LAYOUT.segments[-1]
    assert np.array_equal(data.factors[Correction.NORMALISATION](steep), norm[LAYOUT.stored(steep)])

"""Scatter, against a published formula's reference values, and the tail fit under hard conditions."""

from dataclasses import replace

import analytic_3d as exact
import numpy as np
import pytest
import torch
from test_volume import LAYOUT, TRUTH, integrals, osem

from petgan.core.data import Additive, direct_sum, parts_of
from petgan.core.segments import TimeOfFlight
from petgan.core.sinogram import Correction
from petgan.corrections.scatter import with_scatter, with_timed_scatter
from petgan.corrections.single_scatter import Ring, SingleScatter

# A water cylinder of activity 1, 200 mm wide and 160 mm long, by Watson's formula and confirmed by Monte Carlo.
S_MM = np.array([0, 42.6, 84.7, 126.1, 166.2, 204.7])
REFERENCE = np.array([7.08, 6.54, 5.12, 3.28, 1.44, 0.240])
MCT = TimeOfFlight(tuple(46.84 * k + 5.86 for k in range(-6, 7)), 46.84, 87.0)


@pytest.fixture(scope="module")
def cylinder():
    axis = np.arange(240) - 119.5
    disc = (np.hypot(axis, axis[:, None]) < 100).reshape(30, 8, 30, 8).mean((1, 3))
    activity = torch.tensor(np.pad(np.repeat(disc[None], 20, 0), ((2, 2), (0, 0), (0, 0)))).float()
    ring = Ring(434.3, 350.0, (9.29,), (435.0, 650.0), 0.12)
    return activity, *(SingleScatter(0.0096 * activity, (8.0, 8.0, 8.0), ring, double) for double in (False, True))


def test_single_scatter_matches_the_reference_case(cylinder):
    activity, single, double = cylinder
    found = single(activity).on_lines(np.array([0, 0.4, 2.0]), S_MM)[0, 0].numpy()
    assert found == pytest.approx(np.tile(REFERENCE, (3, 1)), rel=0.03)
    assert 1.08 < float(double(activity).values.sum() / single(activity).values.sum()) < 1.2


def test_tof_bins_add_up_and_follow_the_source(cylinder):
    activity, single, _ = cylinder
    assert torch.allclose(single(activity, MCT).values.sum(0), single(activity).values[0], atol=2e-3)
    source = torch.zeros_like(activity)
    source[12, 8, 15] = 1  # at y = -52 mm: toward the first crystal of view 0
    profile = single(source, MCT).on_lines(np.zeros(1), np.zeros(1))[:, 0, 0, 0].numpy()
    assert np.average(MCT.centres_mm, weights=profile) == pytest.approx(52, abs=6)


@pytest.fixture(scope="module")
def scatter():
    """In counts for one unit, by TOF bin: the simulation's own shape on its own scale, which tails of air leave."""
    data = exact.as_data(LAYOUT, integrals(85.0), mu_map=exact.water(85.0))
    data = with_scatter(replace(data, factors={Correction.NORMALISATION: _only_within(80.0)}))
    term = data.additive[Correction.SCATTER]
    total = np.concatenate([np.broadcast_to(next(parts_of([term.read]))(s), LAYOUT.shape(s)) for s in LAYOUT.segments])
    shares = np.array([term.in_tof_bin(n).mean() for n in range(9)])
    return (shares / shares.sum())[:, None, None, None].astype("f4") * total


def _only_within(radius_mm):
    live = (np.abs(LAYOUT.geometry.s_mm) < radius_mm).astype("f4")[None, None]
    return lambda segment: live


def scan(scatter, scale, per_unit=2.0, further=0.0):
    counts = np.random.default_rng(0).poisson(per_unit * (integrals(85.0) + scale * scatter + further + 0.1))
    return exact.as_data(LAYOUT, counts, per_unit, 0.1 * per_unit, exact.water(85.0))


def estimated(data):
    term = with_scatter(data).additive.get(Correction.SCATTER)
    return float(direct_sum(LAYOUT, term.read).sum()) if term else 0.0


@pytest.mark.parametrize(("scale", "per_unit"), [(0.5, 2.0), (1.0, 2.0), (1.7, 2.0), (1.3, 0.02)])
def test_thin_tails_set_the_scale_to_within_its_stated_error(scatter, scale, per_unit):
    data = scan(scatter, scale, per_unit)
    error = with_scatter(data).info.scatter.scale_error
    assert estimated(data) / (per_unit * scatter.sum()) == pytest.approx(scale, abs=2 * error)
    assert error < (max(0.2 * scale, 0.15) if per_unit > 1 else 0.4)


def test_the_misfit_shows_missing_scatter(scatter):
    data = scan(scatter, 1.0)
    assert osem(with_scatter(data), 2).misfit < 1.3
    assert osem(data, 2).misfit > 1.5  # which the summary points out


def test_data_without_scatter_get_none(scatter):
    data = with_scatter(scan(scatter, 0.0))
    assert Correction.SCATTER in data.info.corrections
    assert Correction.SCATTER not in data.additive


def test_without_tails_the_formula_sets_the_scale(scatter):
    data = scan(scatter, 1.0, 1.0)
    data = with_scatter(replace(data, factors={Correction.NORMALISATION: _only_within(80.0)}))
    assert data.info.scatter.scale == pytest.approx(1, abs=0.01)
    assert "its own scale" in data.info.notes[-1]


def test_a_source_outside_the_map_does_not_inflate_the_scatter(scatter):
    outside = exact.line_integrals(LAYOUT, ((104, 0, 0, 4, 3),))
    assert estimated(scan(scatter, 1.0, further=outside)) == pytest.approx(2 * scatter.sum(), rel=0.12)


def test_scatter_given_without_tof_bins_is_not_spread_evenly(scatter):
    data, total = scan(scatter, 3.0), 6 * scatter.sum(0)
    given = Additive(lambda segment: total[LAYOUT.stored(segment)])
    data = replace(data, additive={**data.additive, Correction.SCATTER: given})
    even, timed = (abs(osem(d, 2).values.sum() / TRUTH.sum() - 1) for d in (data, with_timed_scatter(data)))
    assert timed < 0.4 * even

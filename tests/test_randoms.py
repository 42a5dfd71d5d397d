"""Randoms against the products of known singles, and the thinning of counts."""

from dataclasses import replace

import numpy as np
import pytest
from siemens_scan import CORRECTED, CRYSTALS, Sampling, header_text, listmode_keys, petgan, whole, write_sinogram

from petgan.core.data import direct_sum
from petgan.core.errors import PetganError
from petgan.corrections import randoms
from petgan.corrections.scan import LoadOptions, identify, open_scan

MASHED = Sampling(rings=20, reach=16, views=168, bins=120)


def rates(sampling, dead_block=False):
    """Uneven crystals, with gaps, that see a source beside the field."""
    ring, crystal = np.indices((sampling.rings, CRYSTALS))
    singles = np.random.default_rng(1).uniform(0.88, 1.12, ring.shape) * (ring % 14 != 13) * (crystal % 14 > 0)
    singles *= (1 + 0.02 * ring) * (1 + 0.2 * np.sin(2 * np.pi * crystal / CRYSTALS))
    singles[:13, 140:154] *= not dead_block
    view, t = np.arange(336)[:, None], np.arange(sampling.bins) - sampling.bins // 2
    first, second = singles[:, (view + t // 2) % CRYSTALS], singles[:, (view - (t + 1) // 2 + 336) % CRYSTALS]
    rings = range(sampling.rings)
    planes = [
        sum(first[a] * second[total - a] for a in rings if total - a in rings and total - 2 * a in differences)
        for differences in sampling.segments
        for total in sampling.sums(differences)
    ]
    return np.reshape(planes, (len(planes), sampling.views, -1, sampling.bins)).sum(2) / np.sum(planes)


def written(folder, sampling, mean, list_mode=False):
    prompts, delayeds = np.random.default_rng(2).poisson([mean / mean.sum() * 1e6, mean]).astype(np.int16)
    if not list_mode:
        return write_sinogram(folder / "a.s", sampling, prompts, delayeds)
    events = [np.repeat(np.arange(mean.size), counts.ravel()) for counts in (prompts, delayeds)]
    np.concatenate([[1 << 31], events[0] + (1 << 30), events[1], [1 << 31 | 999]]).astype("<u4").tofile(folder / "a.l")
    (folder / "a.l.hdr").write_text(header_text(listmode_keys(sampling, "a.l")), encoding="utf-8")
    return folder / "a.l"


@pytest.mark.parametrize(
    ("sampling", "total", "dead_block", "list_mode", "most"),
    [
        (MASHED, 2e3, False, False, 0.7),
        (MASHED, 3e4, False, True, 0.9),
        (MASHED, 5e6, True, True, 0.6),
        (replace(MASHED, views=112, bins=121), 3e7, True, False, 0.6),
        (replace(MASHED, rings=10, span=1, reach=4, views=336, bins=122), 1e7, False, False, 0.6),
    ],
)
def test_singles_beat_smoothing_at_any_count(tmp_path, sampling, total, dead_block, list_mode, most):
    mean = total * rates(sampling, dead_block)
    path = written(tmp_path, sampling, mean, list_mode)
    data = (scan := open_scan(path)).measured()
    assert "crystal singles" in " ".join(data.info.notes)
    fitted = whole(data, data.additive["randoms"].read)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(randoms, "from_singles", lambda *arguments: None)
        smoothed = whole(data, scan.measured().additive["randoms"].read)
    assert np.linalg.norm(fitted - mean) < most * np.linalg.norm(smoothed - mean)
    assert fitted.sum(dtype="f8") == pytest.approx(data.totals().delayeds, rel=5e-3)
    assert direct_sum(data.layout, data.additive["randoms"].read).sum() == pytest.approx(fitted.sum(), rel=1e-4)


@pytest.mark.parametrize("radial", [0, 0.5])
def test_delayeds_that_follow_no_crystals_are_still_followed(tmp_path, radial):
    mean = np.ones((sum(MASHED.table), 168, 120)) * (1 + radial * np.cos(np.arange(120) / 20))
    data = open_scan(written(tmp_path, MASHED, mean)).measured()
    assert np.sqrt(np.mean((whole(data, data.additive["randoms"].read) / mean - 1) ** 2)) < 0.03


@pytest.mark.parametrize("kind", ["sinogram", "list mode", "imported"])
def test_kept_counts_and_the_rest_are_independent_and_add_up(tmp_path, kind):
    path = written(tmp_path, MASHED, 1e6 * rates(MASHED), kind == "list mode")
    if kind == "imported":
        petgan("import", path, "-o", path := tmp_path / "a.h5")
        assert identify(path).describe(LoadOptions())[0][0].layout.is_3d
    ways = ({}, {"keep": 0.3}, {"keep": 0.3, "keep_rest": True})
    scans = [open_scan(path, LoadOptions(**way)).data(bare=True) for way in ways]
    everything, kept, rest = (whole(data, data.prompts) for data in scans)
    assert np.array_equal(kept + rest, everything)
    assert np.var(kept - 0.3 * everything) == pytest.approx(0.21 * everything.mean(), rel=0.01)
    for data, counts, share in zip(scans[1:], (kept, rest), (0.3, 0.7), strict=True):
        listed = np.zeros(counts.size)
        for part in data.events():
            np.add.at(listed, part.addresses, 1 if part.counts is None else part.counts)
        assert np.array_equal(listed, counts.ravel())
        assert whole(data, data.additive["randoms"].read).sum() == pytest.approx(share * 1e6, rel=0.01)
        assert data.factors["kept fraction"](data.layout.segments[0]).item() == pytest.approx(share)


@pytest.mark.parametrize(("value", "keys"), [(1.5, {}), (2, CORRECTED)])
def test_only_counts_are_thinned(tmp_path, value, keys):
    path = write_sinogram(tmp_path / "a.s", MASHED, np.full((sum(MASHED.table), 168, 120), value, "f4"), keys=keys)
    with pytest.raises(PetganError, match="cannot be thinned"):
        open_scan(path, LoadOptions(keep=0.5))

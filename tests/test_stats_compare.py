import csv
import math

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

from petgan.analysis.options import Alternative
from petgan.analysis.paired import arrange, compare, holm, pair_by_region
from petgan.cli.main import app
from petgan.io.tables import Row, write_table


def rows_of(**columns):
    return [Row(f"s{n}", method, "all", "x", v) for method, values in columns.items() for n, v in enumerate(values)]


def one(method, reference, alternative=Alternative.TWO_SIDED):
    return compare(arrange(rows_of(a=method, b=reference)), "b", alternative)[0]


def run(tmp_path, rows, *options):
    write_table(tmp_path / "t.csv", rows)
    return CliRunner().invoke(app, ["stats", "compare", str(tmp_path / "t.csv"), "-o", str(tmp_path / "out"), *options])


@pytest.mark.parametrize(
    ("method", "reference", "printed"),
    [
        ((1.15, 1.42, 1.76, 1.44), (0.48, 0.72, 0.85, 0.74), "0.0004"),
        ((0.70, 0.89, 1.14, 0.91), (0.48, 0.72, 0.85, 0.74), "0.002"),
        ((39, 48, 73, 79, 63, 71), (31, 47, 70, 74, 62, 67), "0.01"),
        ((54, 92, 87, 118), (43, 71, 74, 104), "0.003"),
    ],
)
def test_the_papers_p_values(method, reference, printed):
    p = one(method, reference, Alternative.GREATER).p_t
    assert f"{p:.1g}" == printed
    assert one(method, reference).p_t == pytest.approx(2 * p)
    assert one(method, reference, Alternative.LESS).p_t == pytest.approx(1 - p)


def test_students_sleep_data():
    result = one(
        (0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0, 2), (1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4)
    )
    assert (result.t, result.p_t) == pytest.approx((-4.0621, 0.002833), rel=1e-3)
    assert (result.difference_low, result.difference_high) == pytest.approx((-2.4599, -0.7001), abs=1e-4)
    assert result.p_shapiro == pytest.approx(0.0333, abs=1e-4) and "Wilcoxon" in result.note
    assert result.effect_size == pytest.approx(-1.58 / 1.23, abs=1e-3)
    bounds = np.array([result.effect_size_low, result.effect_size_high]) * math.sqrt(10)
    assert stats.nct.cdf(result.t, 9, bounds) == pytest.approx([0.975, 0.025])


def test_the_effect_sizes_interval_holds_it_at_any_size():
    rng = np.random.default_rng(0)
    for n in (2, 3, 30):
        for shift in (0, 1, -20, 100, -1e4):
            result = one(shift + rng.normal(size=n), np.zeros(n))
            assert result.effect_size_low < result.effect_size < result.effect_size_high


def test_wilcoxons_ties_survive_rounding():
    a, b = np.array([3, 1, 8, 14, 22, 9, 57, 3]), np.array([2, 2, 7, 12, 24, 6, 53, 3])
    exact = stats.wilcoxon(a - b).pvalue
    assert stats.wilcoxon(a / 10 - b / 10).pvalue != exact
    assert [one(a * scale, b * scale).p_wilcoxon for scale in (0.1, 1e-20)] + [one(a / 10, b / 10).p_wilcoxon] == [
        exact
    ] * 3


@pytest.mark.parametrize("alternative", Alternative)
def test_wilcoxon_is_scipys_with_ties_and_zeros(alternative):
    rng = np.random.default_rng(1)
    for n in (3, 5, 6, 8, 14, 60):
        differences = rng.normal(1, 3, n).round()
        expected = stats.wilcoxon(differences, alternative=alternative).pvalue
        assert one(differences, np.zeros(n), alternative).p_wilcoxon == pytest.approx(expected)


@pytest.mark.parametrize(
    ("differences", "p"),
    [([1] * 12 + [-1] * 4, 0.0455), ([*range(-1, -5, -1), *range(5, 17)], 2 * 43 / 2**16)],
    ids=["ties: normal, z = 2", "no ties: exact, 43 sets of ranks sum to 10 or less"],
)
def test_wilcoxons_method_does_not_depend_on_scipys_default(differences, p):
    assert one(differences, np.zeros(16)).p_wilcoxon == pytest.approx(p, rel=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1e-300, 1e160, 1.7e307])
def test_values_of_any_size_give_the_same_tests(tmp_path, scale):
    a, b = np.array([9, 7, 10, 8, 6.5]), np.array([-9, 5, 2, 8.5, 1])
    usual, scaled = one(a, b), one(a * scale, b * scale)
    for name in ("p_t", "p_shapiro", "p_wilcoxon", "effect_size_low", "icc", "bias_percent"):
        assert getattr(scaled, name) == pytest.approx(getattr(usual, name))
    assert scaled.difference_low / scale == pytest.approx(usual.difference_low)
    assert run(tmp_path, rows_of(a=(a * scale).tolist(), b=(b * scale).tolist()), "--reference", "b").exit_code == 0


def test_overwriting_removes_the_old_plots_and_keeps_the_users(tmp_path):
    rows = rows_of(a=(2, 4, 7), b=(1, 2, 3))
    for metric in ("x", "y", "z"):
        assert not run(tmp_path, [r._replace(metric=metric) for r in rows], "--reference", "b", "--overwrite").exit_code
        (tmp_path / "out" / "plot_07_mine.png").write_text("the user's own")
        assert {p.name for p in (tmp_path / "out").glob("plot*.png")} == {f"plot_01_{metric}.png", "plot_07_mine.png"}
        if metric == "x":
            for file in (tmp_path / "out").iterdir():  # as version 0.1 left it
                if file.suffix in (".json", ".svg") or file.name.startswith("agreement"):
                    file.unlink()


@pytest.mark.parametrize(("margin", "p"), [(5, 0.3995664964677969), (10, 0.009023299073317097)])
def test_agreement_matches_pingouin_and_statsmodels(tmp_path, margin, p):
    """Recorded from pingouin 0.7.0 (ICC(A,1), plot_blandaltman, tost) and statsmodels 0.15.0 (ttost_paired)."""
    a, b = (2.31, 3.85, 2.94, 4.72, 1.66, 5.40, 3.12, 2.08), (2.20, 3.91, 2.71, 4.41, 1.70, 5.02, 3.05, 1.95)
    assert "p_equivalence" in run(tmp_path, rows_of(a=a, b=b), "--reference", "b", "--margin", str(margin)).stdout
    with (tmp_path / "out" / "compare.csv").open(encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    found = [float(row[name]) for name in ("icc", "agreement_low", "agreement_high", "p_equivalence", "bias_percent")]
    assert found == pytest.approx([0.987044765, -0.16677704426722, 0.44927704426722, p, 100 * 1.13 / 24.95])


def test_equal_or_shifted_columns_still_get_their_agreement():
    same, shifted = (
        compare(arrange(rows_of(a=a, b=(1, 2, 3))), "b", margin_percent=5)[0] for a in ((1, 2, 3), (2, 3, 4))
    )
    assert (same.icc, same.agreement_high, same.p_equivalence) == (1, 0, 0)
    assert (shifted.icc, shifted.agreement_low, shifted.p_equivalence) == pytest.approx((2 / 3, 1, 1))


def test_the_table_of_p_values_holds_every_region(tmp_path):
    rows = [row._replace(region=f"r{n}") for n in range(9) for row in rows_of(a=(2, 4, 7 + n), b=(1, 2, 3))]
    run(tmp_path, rows, "--reference", "b")
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    last = page.partition("<th>r7</th><th>r8</th>")[2].partition("</table>")[0]
    assert f"<td>{one((2, 4, 15), (1, 2, 3)).p_t:.2g}</td></tr>" in last


def test_holm():
    assert holm([0.01, math.nan, 0.04, 0.03, 0.6]) == pytest.approx([0.04, math.nan, 0.09, 0.09, 0.6], nan_ok=True)


def test_pairs_are_found_by_name_and_missing_ones_are_named():
    rows = rows_of(a=(5, 7, 11, 100, 3), b=(4, 5, 7, math.nan))
    shuffled = [row._replace(subject=row.subject.upper(), method="B") for row in rows[:4:-1]] + rows[:5]
    (result,) = compare(arrange(shuffled), "b")
    assert (result.n, result.mean_difference) == (3, pytest.approx(7 / 3))
    assert "Missing pairs, left out: S3, s4." in result.note


def test_spheres_can_be_the_pairs():
    rows = [row._replace(subject="phantom", region=row.subject) for row in rows_of(a=(5, 7, 11), b=(4, 5, 7))]
    assert compare(arrange(pair_by_region(rows)), "b")[0].p_t == one((5, 7, 11), (4, 5, 7)).p_t


def test_degenerate_columns_get_a_reason_instead_of_a_p_value():
    same, shifted = one((0.1 + 0.2, 2, 3), (0.3, 2, 3)), one((0.3, 1.2, 7.9), (0.2, 1.1, 7.8))
    assert math.isnan(same.p_t) and "identical" in same.note
    assert math.isnan(shifted.p_t) and "same difference" in shifted.note


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (rows_of(a=(1, 2), b=(2, 4)) + rows_of(a=(3,)), "duplicate rows for subject 's0'"),
        (rows_of(a=(1,), b=(2, 4)), "too few pairs"),
        (rows_of(a=(1, 2), c=(2, 4)), "no method 'b'. Give one of these as --reference: a, c"),
        (rows_of(b=(1, 2)), "only method"),
    ],
)
def test_refusals_leave_nothing(tmp_path, rows, cause):
    result = run(tmp_path, rows, "--reference", "b")
    assert result.exit_code == 1 and cause in result.stderr and "t.csv" in result.stderr
    assert not (tmp_path / "out").exists()


def test_the_command_keeps_names_as_text(tmp_path):
    rows = rows_of(**{"=1+1": (2, 4, 7), "<b>$\\x$[/red]": (1, 2, 3), "_same": (1, 2, 3)})
    result = run(tmp_path, [row._replace(metric="../<i>") for row in rows], "--reference", "<b>$\\x$[/red]")
    assert result.exit_code == 0 and "[/red]" in result.stdout and "identical" in result.stdout
    with (tmp_path / "out" / "compare.csv").open(encoding="utf-8") as file:
        first, second = csv.DictReader(file)
    assert ",".join(first).startswith(
        "method,region,metric,n,mean_difference,p_t,p_shapiro,p_wilcoxon,"
        "bias_percent,agreement_low,agreement_high,icc,p_equivalence,"
    )
    assert (first["method"], float(first["mean_difference"]), second["p_t"]) == ("'=1+1", pytest.approx(7 / 3), "")
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;$" in page and "<b>$" not in page and "<i>" not in page and "data:image/png" in page
    plots = {path.name for path in (tmp_path / "out").glob("*_01_*")}
    assert plots == {f"{kind}_01__i_.{form}" for kind in ("plot", "agreement") for form in ("png", "svg")}
    assert "<b>" not in (tmp_path / "out" / "agreement_01__i_.svg").read_text(encoding="utf-8")

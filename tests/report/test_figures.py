import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import aipw_theory as at
from aipw_theory import plots
from benchmarks.studies.base import draw_continuous_study
from tests.inference.cases import estimate, make_study

SIGNATURES = {".png": b"\x89PNG", ".pdf": b"%PDF", ".svg": b"<?xml"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "suffix"),
    [
        ("curve --kappa 0.01:0.6:30 --gamma 0,1", ".png"),
        ("curve --ridge 0.01:10:9 --kappa 0.2 --gamma 1 --result decomposition", ".svg"),
        ("curve --folds 2:6:5 --p-over-n 0.05 --gamma 1 --result within_pair", ".pdf"),
        ("phase-diagram --kappa 0.9 --gamma 4", ".pdf"),
        ("variance --kappa 0.1 --gamma 1 --folds 30", ".png"),
        ("tune --kappa 0.1 --gamma 0 --folds 5", ".svg"),
        ("tune --p 50 --n 2000 --gamma 2 --nonlinearity 0.3", ".png"),
        ("simulate --p 5 --n 200 --gamma 1 --replicates 9", ".png"),
        ("dependent folds --n 500 --degree 30 --p 5", ".svg"),
    ],
)
def test_out_writes_the_format_of_its_extension(run, tmp_path, command, suffix):
    path = tmp_path / f"figure{suffix}"
    assert run(command, "--out", path).exit_code == 0
    assert path.read_bytes().startswith(SIGNATURES[suffix])
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("plot", "make"),
    [
        (plots.plot_curve, lambda: at.curve(kappa="0.01:0.3:9", gamma="0.1,1")),
        (plots.plot_decomposition, lambda: at.curve(kappa="0.01:0.3:9", gamma=1, result="decomposition")),
        (plots.plot_covariance, lambda: at.variance(kappa=0.2, gamma=1)),
        (plots.plot_phase_diagram, lambda: at.phase_diagram(kappa=0.2, gamma=1)),
        (plots.plot_tuning, lambda: at.tune(kappa=0.2, gamma=1)),
        (plots.plot_training_size, lambda: at.dependent.folds(n=100, degree=2)),
    ],
)
def test_plot_uses_given_axes_and_preserves_rcparams(plot, make):
    ax, before = Figure().add_subplot(), matplotlib.rcParams.copy()
    assert plot(make(), ax) is ax
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    assert dict.items(matplotlib.rcParams) == dict.items(before)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: plots.plot_curve(at.curve(kappa="0.05:0.6:6", gamma="0,0.5,1,1.5,2,2.5,3,4")),
        lambda: plots.plot_phase_diagram(at.phase_diagram(kappa=0.2, gamma=1)),
        lambda: plots.plot_estimate(estimate(make_study(), linear=True)),
    ],
    ids=["curve", "phase_diagram", "estimate"],
)
@pytest.mark.slow
def test_legend_overlaps_neither_axes_nor_title(draw):
    figure = draw().figure
    figure.draw_without_rendering()
    for ax in figure.axes:
        legend = ax.get_legend().get_window_extent()
        assert ax.bbox.y1 <= legend.y0 < legend.y1 <= figure.bbox.y1
        assert 0 <= legend.x0 < legend.x1 <= figure.bbox.x1
        assert legend.height < ax.bbox.height / 3
        assert not (ax.get_title() and legend.overlaps(ax.title.get_window_extent()))


def test_coverage_axis_spans_at_least_ten_points_and_every_value():
    flat = at.curve(n="20000:80000:4", p=2, gamma=0.1, folds=5, result="plug_in_coverage")
    assert np.ptp(flat.lines[0].values) < 1e-3
    assert plots.plot_curve(flat).get_ylim() == pytest.approx((0.9, 1), abs=0.01)
    falling = at.curve(kappa="0.01:0.2:4", gamma=1, result="classical_coverage")
    assert plots.plot_curve(falling).get_ylim()[0] < falling.lines[0].values.min() < 0.5


def test_plot_curve_varies_linestyle_and_chooses_log_scale():
    ax = plots.plot_curve(at.curve(kappa="0.01:0.3:30", gamma="0.1,0.5,1"))
    assert len({line.get_linestyle() for line in ax.lines[:3]}) == 3
    assert ax.get_yscale() == "log"
    assert plots.plot_curve(at.curve(kappa="0.01:0.1:30", gamma=0.1)).get_yscale() == "linear"


@pytest.mark.slow
def test_plotting_does_not_load_pyplot(python, tmp_path):
    code = (
        f"import sys, aipw_theory as at; at.tune(kappa=0.2, gamma=1, out={str(tmp_path / 'a.png')!r}); "
        "print('matplotlib.pyplot' in sys.modules)"
    )
    assert python("-c", code).stdout == "False\n"


def get_line(ax, label):
    (line,) = (line for line in ax.lines if line.get_label().startswith(label))
    return line


def get_vertices(ax, label):
    (region,) = (region for region in ax.collections if region.get_label() == label)
    return np.concatenate([path.vertices for path in region.get_paths()])


def test_plot_curve_draws_each_variance_and_the_existence_threshold():
    kappas = np.linspace(0.05, 0.3, 6)
    ax = plots.plot_curve(at.curve(kappa="0.05:0.3:6", gamma="0.1,1", result="variance"))
    for line, gamma in zip(ax.lines, (0.1, 1), strict=True):
        assert_allclose(line.get_xydata().T, [kappas, at.variance(kappa=kappas, gamma=gamma).variance])
    curve = at.curve(kappa="0.05:0.6:6", gamma=1)
    assert plots.plot_curve(curve).lines[1].get_xdata()[0] == curve.lines[0].limits[0].at


def test_plot_decomposition_draws_each_part_and_shades_by_sign():
    curve = at.curve(kappa="0.01:0.3:9", gamma=1, result="decomposition")
    ax, expected = plots.plot_decomposition(curve), at.variance(kappa=curve.x, gamma=1)
    assert_allclose([line.get_ydata() for line in ax.lines[:-1]], [line.values for line in curve.lines])
    assert_allclose(get_line(ax, "between-pair").get_ydata(), expected.between_pair)
    assert get_vertices(ax, "between-pair is negative")[:, 1].min() == pytest.approx(
        expected.between_pair.min()
    )


def test_plot_covariance_draws_and_annotates_the_matrix():
    result = at.variance(kappa=0.2, gamma=1)
    ax = plots.plot_covariance(result)
    assert_allclose(ax.images[0].get_array(), result.covariance)
    assert len(ax.texts) == result.covariance.size
    for text in ax.texts:
        value = float(text.get_text().replace("\N{MINUS SIGN}", "-"))
        assert value == pytest.approx(result.covariance[text.get_position()[::-1]], rel=0.01)


def test_plot_phase_diagram_draws_both_thresholds_and_the_design():
    diagram = at.phase_diagram(p_over_n=0.05, gamma=1)
    ax = plots.plot_phase_diagram(diagram)
    mle, least_squares, design = ax.lines
    assert_allclose(mle.get_xydata().T, [diagram.gammas, diagram.mle_limits])
    assert mle.get_ydata()[0] == pytest.approx(0.5 / 3)  # Cover's threshold, on a third of the rows
    assert_allclose(least_squares.get_ydata(), diagram.least_squares_limit)
    assert_allclose(design.get_xydata(), [[1, 0.05]])
    assert get_vertices(ax, "both exist")[:, 1].max() == pytest.approx(0.5 / 3)


def test_plot_tuning_draws_the_variance_the_imbalance_and_the_optimum():
    tuning = at.tune(kappa=0.2, gamma=1)
    ax, right_ax = plots.plot_tuning(tuning).figure.axes
    ridges, variances = ax.lines[0].get_data()
    expected = at.variance(kappa=0.2, gamma=1, ridge=ridges)
    assert_allclose(variances, expected.variance, rtol=1e-6)
    assert_allclose(right_ax.lines[0].get_xydata().T, [ridges, tuning.trade_off.imbalance.sum(axis=1)])
    assert_allclose(get_line(ax, "best").get_xydata(), [[min(tuning.ridge, ridges[-1]), tuning.variance]])


def test_plot_power_draws_true_and_classical_power():
    sizes = [400, 800, 1600]
    plans = [at.plan(n=n, p=20, gamma=1, effect=0.3, limit_only=True) for n in sizes]
    true, classical = plots.plot_power(plans).lines
    assert_allclose(true.get_xydata().T, [sizes, [plan.power for plan in plans]])
    assert_allclose(classical.get_xydata().T, [sizes, [plan.classical_answer for plan in plans]])


def test_plot_qq_draws_sorted_errors_against_normal_quantiles():
    simulation = at.simulate(p=5, n=200, gamma=1, replicates=10)
    ax = plots.plot_qq(simulation)
    for line, variance in zip(ax.lines, (simulation.theory, simulation.classical_variance), strict=False):
        quantiles = stats.norm(scale=variance**0.5).ppf(np.linspace(0.05, 0.95, 10))
        assert_allclose(line.get_xydata().T, [quantiles, sorted(simulation.errors)])


def test_plot_training_size_passes_through_the_design():
    result = at.dependent.folds(n=100, degree=2, folds=5)
    ax = plots.plot_training_size(result)
    degrees, sizes = get_line(ax, "5 folds").get_data()
    assert sizes[0] == pytest.approx(80)
    assert np.interp(2, degrees, sizes) == pytest.approx(result.training_size, rel=1e-3)
    assert_allclose(get_line(ax, "this design").get_xydata(), [[2, result.training_size]])


def test_plot_estimate_draws_propensities_weights_and_balance():
    result = estimate(make_study(), linear=True)
    overlap_ax, weights_ax, balance_ax = plots.plot_estimate(result).figure.axes
    for arm in (0, 1):
        rows = result.rows[result.rows.treated == arm]
        for ax, values in ((overlap_ax, rows.propensity), (weights_ax, rows.weight * len(rows))):
            shares, edges, _ = ax.patches[arm].get_data()
            assert_allclose(shares * len(rows), np.histogram(values.round(9), edges)[0])
            assert shares.sum() == pytest.approx(1)
    by_name = {balance.column: balance for balance in result.balance}
    ordered = [by_name[label.get_text()] for label in balance_ax.get_yticklabels()]
    for line, field in zip(balance_ax.lines, ("before", "propensity_only", "after"), strict=False):
        assert_allclose(line.get_xdata(), [getattr(balance, field) for balance in ordered])


def test_plot_estimate_draws_continuous_treatment_and_its_slope():
    table = draw_continuous_study(np.random.default_rng(0), 600, 3)
    result = estimate(table, score="partially-linear", linear=True)
    fit_ax, weights_ax, response_ax = plots.plot_estimate(result).figure.axes
    assert_allclose(fit_ax.lines[0].get_xydata().T, [result.rows.dose_prediction, table.a])
    assert_allclose([patch.get_data().values.sum() for patch in weights_ax.patches], 1)
    group_means, slope = (np.polyfit(*line.get_data(), 1)[0] for line in response_ax.lines)
    assert group_means == pytest.approx(result.ate, abs=0.05)
    assert slope == pytest.approx(result.ate)

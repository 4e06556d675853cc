import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.sparse.csgraph import shortest_path
from sklearn.linear_model import LinearRegression, LogisticRegression

import aipw_theory as at
from aipw_theory import dependent
from aipw_theory.estimator.cross_fit import LinearScore
from aipw_theory.network import neighbourhoods
from aipw_theory.network.cross_fit import draw_folds
from aipw_theory.network.estimate import solve_over_pairs
from aipw_theory.network.experiment import draw_network
from aipw_theory.network.neighbourhoods import GraphNeighbourhoods, draw_random_graph
from benchmarks.studies import designs
from benchmarks.studies.base import measure_coverage
from tests.inference.cases import is_near, make_case
from tests.reference_values import PUBLISHED

LINEAR = dict(outcome_learner=LinearRegression(), propensity_learner=LogisticRegression())


def make_network(seed=0, n=400, degree=3):
    draw = draw_network("emmenegger", n, degree, np.random.default_rng(seed))
    table = pd.DataFrame(draw.features, columns=["c", "x"]).assign(
        w=draw.treated, y=draw.outcome, name=[f"u{i}" for i in range(n)]
    )
    first, second = sparse.triu(draw.adjacency).nonzero()
    return (
        draw,
        table,
        pd.DataFrame({"source": table.name[first].to_numpy(), "target": table.name[second].to_numpy()}),
    )


def test_draw_folds_excludes_neighbours_from_training():
    adjacency = draw_random_graph(200, 2, np.random.default_rng(7))
    distances = shortest_path(adjacency.astype(float).toarray(), unweighted=True)
    order = np.random.default_rng(1).permutation(200)
    distances = distances[np.ix_(order, order)]
    parts = draw_folds(GraphNeighbourhoods(adjacency, 2), order, 5, np.random.default_rng(0))
    assert (sum(part.test for part in parts) == 1).all()
    for part in parts:
        assert (part.train == (distances[part.test].min(axis=0) > 2)).all()


@pytest.mark.slow
def test_estimate_equals_mean_aipw_score_for_each_graph_input(run_json, tmp_path):
    draw, table, edges = make_network()
    columns = dict(treatment="w", outcome="y")
    result = dependent.estimate(table, graph=edges, unit="name", **columns, **LINEAR)
    x, w, y = table[["c", "x"]], table.w.to_numpy(), table.y.to_numpy()
    control, treated = (LinearRegression().fit(x[w == arm], y[w == arm]).predict(x) for arm in (0, 1))
    propensity = LogisticRegression().fit(x, w).predict_proba(x)[:, 1]
    scores = treated - control + w * (y - treated) / propensity - ~w * (y - control) / (1 - propensity)
    assert (result.ate, result.iid_std_error) == pytest.approx((scores.mean(), scores.std() / 20))
    for frame, graph in ((table.set_index("name"), edges), (table.drop(columns="name"), draw.adjacency)):
        assert dependent.estimate(frame, graph=graph, **columns, **LINEAR).std_error == pytest.approx(
            result.std_error
        )
    table.to_csv(tmp_path / "units.csv", index=False)
    edges.to_csv(tmp_path / "edges.csv", index=False)
    printed = run_json(
        "dependent estimate",
        tmp_path / "units.csv",
        "--graph",
        tmp_path / "edges.csv",
        "--unit name --treatment w --outcome y --trees 9 --cross-fit",
    )
    assert printed["ate"] == pytest.approx(
        dependent.estimate(table, graph=edges, unit="name", trees=9, folds=5, **columns).ate
    )
    assert abs(printed["ate"] - draw.truth) < 4 * printed["std_error"]


def test_iv_score_equals_two_stage_least_squares():
    rng, n = np.random.default_rng(8), 500
    x, v, hidden = rng.standard_normal((3, n))
    dose = v + x + hidden
    table = pd.DataFrame(dict(x=x, v=v, w=dose, y=2 * dose + x + 3 * hidden, t=np.arange(n)))
    result = dependent.estimate(
        table,
        coordinates=["t"],
        radius=2,
        treatment="w",
        outcome="y",
        instrument="v",
        outcome_learner=LinearRegression(),
    )
    instruments, regressors = (np.column_stack([first, x, np.ones(n)]) for first in (v, dose))
    assert result.ate == pytest.approx(
        np.linalg.solve(instruments.T @ regressors, instruments.T @ table.y)[0]
    )
    assert (result.score, result.covariates) == ("iv", ("x",))


@pytest.mark.slow
def test_interval_covers_where_iid_interval_does_not():
    rng, solutions = np.random.default_rng(9), []
    for _ in range(600):
        draw = draw_network("table-1", 1500, 3, rng)
        solution = solve_over_pairs(
            draw.oracle_score, GraphNeighbourhoods(draw.adjacency, 2), np.arange(1500)
        )
        solutions.append(
            [solution.estimate - draw.truth, solution.error.std_error, solution.if_independent.std_error]
        )
    errors, ours, iid = np.transpose(solutions)
    assert np.mean(np.abs(errors) < 1.96 * ours) == pytest.approx(0.95, abs=0.025)
    assert np.mean(np.abs(errors) < 1.96 * iid) < 0.925


def test_solve_over_pairs_floors_negative_sum():
    line = neighbourhoods.PointNeighbourhoods(np.arange(200.0)[:, None], 1)
    solution = solve_over_pairs(
        LinearScore(level=np.tile([1.0, -1.0], 100), slope=np.ones(200)), line, np.arange(200)
    )
    assert solution.floored
    assert solution.error.std_error == pytest.approx(solution.if_independent.std_error)


def make_shared_noise_network():
    draw, table, edges = make_network()
    own = np.random.default_rng(1).standard_normal(400)
    return draw, table.assign(y=table.y + 5 * table.w * (own + draw.adjacency @ own)), edges


def compute_naive_error(table, adjacency, kept):
    """Apply the manual's formula to a dense matrix of distances, for the `kept` units of the graph."""
    x, w, y = table[["c", "x"]], table.w.to_numpy(), table.y.to_numpy()
    control, treated = (LinearRegression().fit(x[w == arm], y[w == arm]).predict(x) for arm in (0, 1))
    propensity = LogisticRegression().fit(x, w).predict_proba(x)[:, 1]
    scores = pd.Series(
        treated - control + w * (y - treated) / propensity - ~w * (y - control) / (1 - propensity)
    )
    near = (shortest_path(adjacency.astype(float).toarray(), unweighted=True) <= 2)[np.ix_(kept, kept)]
    degrees, groups, start = adjacency.sum(axis=1)[kept], np.zeros(len(y)), 0
    for degree in np.unique(degrees):
        if min(np.sum((degrees >= start) & (degrees < degree)), np.sum(degrees >= degree)) >= 30:
            groups, start = groups + (degrees >= degree), degree
    centred = (scores - scores.groupby(groups).transform("mean")).to_numpy()
    return (centred @ near @ centred / (1 - near.mean() - groups.max() / len(y))) ** 0.5 / len(y)


def test_std_error_equals_naive_sum_over_pairs():
    draw, table, edges = make_shared_noise_network()
    result = dependent.estimate(table, graph=edges, unit="name", treatment="w", outcome="y", **LINEAR)
    assert not result.floored
    assert result.std_error == pytest.approx(compute_naive_error(table, draw.adjacency, np.arange(400)))


def test_dropped_units_stay_in_the_graph():
    draw, table, edges = make_shared_noise_network()
    holed, kept = table.assign(y=table.y.mask(table.index < 60)), np.arange(60, 400)
    result = dependent.estimate(
        holed, graph=edges, unit="name", treatment="w", outcome="y", drop_missing=True, **LINEAR
    )
    assert result.n == 340
    assert result.std_error == pytest.approx(compute_naive_error(table[60:], draw.adjacency, kept))
    without_them = compute_naive_error(table[60:], draw.adjacency[60:, 60:], np.arange(340))
    assert result.std_error != pytest.approx(without_them, rel=1e-3)


@pytest.mark.parametrize("options", [{"folds": 10}, {"trees": 5}, {"instrument": "z", "folds": 10}])
@pytest.mark.slow
def test_estimate_is_invariant_to_unit_order(options):
    _, table, edges = make_network()
    table = table.assign(z=table.w + np.sin(table.index)) if "instrument" in options else table
    one, other = (
        dependent.estimate(rows, graph=edges, unit="name", treatment="w", outcome="y", **options)
        for rows in (table, table.sample(frac=1, random_state=0))
    )
    assert one.ci == pytest.approx(other.ci)


@pytest.mark.slow
def test_estimation_errors_name_their_cause():
    _, table, edges = make_network()
    options = dict(unit="name", treatment="w", outcome="y", **LINEAR)
    with pytest.raises(at.InputError, match="an edge to 'u0', which is not a unit"):
        dependent.estimate(
            table[1:], graph=pd.concat([edges, pd.DataFrame({"source": ["u0"], "target": ["u1"]})]), **options
        )
    with pytest.raises(at.InputError, match="'u3' has more than one row"):
        dependent.estimate(pd.concat([table, table[3:4]]), graph=edges, **options)
    with pytest.raises(at.NoAnswerError, match="no training units"):
        dependent.estimate(table, graph=make_network(degree=20)[2], cross_fit=True, **options)
    with pytest.raises(at.NoAnswerError, match="all in the control arm"):
        dependent.estimate(table.assign(w=table.index == 0), graph=edges, cross_fit=True, **options)
    with pytest.raises(at.NoAnswerError, match="too few independent pairs"):
        dependent.estimate(table, graph=edges, radius=9, **options)


@pytest.mark.slow
def test_simulate_matches_first_cell_of_table_1(pool):
    cell = PUBLISHED["network_estimator"]["rows"][0]
    run = dependent.simulate(n=cell["n"], trees=20, replicates=40, executor=pool)
    assert run.truth == pytest.approx(0.3155, abs=0.01)
    assert abs(run.bias) < cell["bias"] + 3 * run.bias_std_error < 0.01
    assert abs(run.sd - cell["sd"]) < 3 * run.sd_std_error < 0.01


@pytest.mark.parametrize("options", [{}, {"estimand": "att", "outcome_model": "pooled"}, {"linear": True}])
def test_default_estimate_equals_iid_estimate(options):
    case = make_case(designs.draw_published_network)
    result, alone = case.estimate(**options), at.estimate(case.table, treatment="a", outcome="y", **options)
    assert (result.ate, result.iid_std_error, *result.iid_ci) == (alone.ate, alone.std_error, *alone.ci)
    assert result.std_error > alone.std_error


@pytest.mark.slow
def test_default_intervals_cover(pool):
    draws = designs.draw_linear_network, designs.draw_published_network, designs.draw_instrumented_network
    coverages = [measure_coverage(draw, 80, pool, seed).coverage for seed, draw in enumerate(draws)]
    assert np.mean(coverages) == pytest.approx(0.95, abs=3 * (0.95 * 0.05 / 240) ** 0.5)


@pytest.mark.parametrize(
    ("draw", "options"),
    [
        (designs.draw_published_network, {"folds": 10}),
        (designs.draw_published_network, {"propensity_covariates": ["x0"]}),
        (
            designs.draw_linear_network,
            {"folds": 10, "propensity_covariates": ["x3", "x0"], "estimand": "atc"},
        ),
        (designs.draw_instrumented_network, {"folds": 10}),
    ],
)
def test_default_estimate_accepts_folds_and_propensity_covariates(draw, options):
    case = make_case(draw, 1)
    result, plain = case.estimate(**options), case.estimate()
    assert is_near(result, case.truth)
    assert result.ate != plain.ate
    assert result.std_error < 2 * plain.std_error


@pytest.mark.parametrize("options", [{}, {"trees": 20}])
def test_estimate_is_invariant_to_covariate_scale(options):
    case = make_case(designs.draw_published_network)
    expected = case.estimate(**options)
    rescaled = case.table.assign(
        x0=case.table.x0 * 1e-6, x1=1.7e9 + 50 * case.table.x1, y=case.table.y * 1e-9
    )
    result = case._replace(table=rescaled).estimate(**options)
    assert 1e9 * result.ate == pytest.approx(expected.ate, abs=0.02 * expected.std_error)


def test_iv_estimate_needs_nonlinear_step_and_strong_instrument():
    case = make_case(designs.draw_instrumented_network)
    result, linear = case.estimate(), case.estimate(linear=True)
    assert is_near(result, 1)
    assert not is_near(linear, 1)
    assert result.nonlinear_shift == pytest.approx(result.ate - linear.ate)
    noise = np.random.default_rng(1).standard_normal(1000)
    with pytest.raises(at.NoAnswerError, match="The instrument is weak"):
        case._replace(table=case.table.assign(z=noise)).estimate()
    with pytest.raises(at.InputError, match="`instrument` and `estimand` conflict"):
        case.estimate(estimand="att")

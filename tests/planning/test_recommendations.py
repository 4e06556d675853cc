"""Invariants of every recommendation: it is not dominated, changes the setting, and leads to no cycle."""

import math

import numpy as np
import pytest

import aipw_theory as at
from aipw_theory.planning.alternatives import find_improvement

CONTINUOUS = dict(n=2000, p=200, gamma=1, score="partially-linear", treatment_sd=1)
MAX_STEP_COUNT = 8


def draw_design(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([600, 2000, 10_000]))
    return dict(
        n=row_count,
        p=round(row_count * rng.uniform(0.01, 0.2)),
        gamma=float(np.exp(rng.uniform(math.log(0.05), math.log(2)))),
        treated_share=rng.uniform(0.35, 0.5),
        folds=int(rng.choice([3, 5, 10])),
        like=["doubleml", "r-aipw", None][seed % 3],
    )


def find_dominating(candidates, chosen, error_tolerance=0.997):
    """Return a mask of the (variance, coverage, imbalance) candidates that beat `chosen` at no cost."""
    (variance, coverage, imbalance), (own_variance, own_coverage, own_imbalance) = candidates, chosen
    return (
        (variance < error_tolerance * own_variance)
        & (coverage >= min(own_coverage, 0.94))
        & (imbalance <= own_imbalance)
    )


def get_metrics(result):
    return result.variance, result.plug_in_coverage, np.max(result.imbalance, axis=-1)


def test_tune_recommends_the_best_ridge_for_the_papers_example():
    assert at.tune(kappa=0.21, gamma=0.1).advice.options == {"ridge": 0.523}


@pytest.mark.parametrize("seed", range(12))
def test_tune_ridge_is_not_dominated(seed):
    design = draw_design(seed)
    chosen = at.variance(**design, **at.tune(**design).advice.options)
    grid = at.variance(**design, ridge=[*np.geomspace(1e-3, 1e3, 61), math.inf])
    assert not find_dominating(get_metrics(grid), get_metrics(chosen)).any()


def test_tune_does_not_replace_cross_validation_with_itself():
    tuning = at.tune(n=2000, p=200, gamma=0, folds=5)
    assert tuning.recommended_ridge == tuning.cv_ridge == math.inf
    assert "in place of" not in str(tuning)


@pytest.mark.parametrize("seed", range(8))
def test_compare_scheme_is_not_dominated_and_is_a_fixed_point(seed):
    design = draw_design(seed) | dict(ridge=[0.05, 1][seed % 2])
    comparison = at.compare(**design)
    (chosen,) = (row for row in comparison.rows if row.scheme == comparison.recommended)
    rivals = [row for row in comparison.rows if row.kind == "scheme" and row.reliability in ("close", "low")]
    assert not any(find_dominating(get_metrics(row), get_metrics(chosen), 1) for row in rivals)
    assert (comparison.advice is None) == chosen.is_given
    repeated = at.compare(**design | chosen.change.options)
    assert (repeated.recommended, repeated.advice) == (comparison.recommended, None)


@pytest.mark.parametrize(
    "design",
    [
        dict(n=600, p=250, gamma=1, like="doubleml", folds=20),
        dict(n=600, p=250, gamma=1, ridge=0.5, folds=20),
        dict(n=600, p=250, gamma=0.1, like="doubleml", scheme="none"),
        CONTINUOUS,
        *map(draw_design, range(100, 105)),
    ],
    ids=str,
)
@pytest.mark.slow
def test_find_improvement_is_not_dominated_and_terminates(design):
    visited = [at.variance(**design).variance]
    while advice := find_improvement(design)[0]:
        schemes = [row for row in at.compare(**design).rows if row.kind == "scheme" and row.merits]
        design = design | advice.options
        chosen = at.variance(**design)
        rivals = [row for row in schemes if row.reliability != "unreliable"]
        assert not any(find_dominating(get_metrics(row), get_metrics(chosen), 1) for row in rivals)
        assert chosen.variance not in visited
        visited.append(chosen.variance)
        assert len(visited) <= MAX_STEP_COUNT


@pytest.mark.parametrize(
    "design",
    [CONTINUOUS, CONTINUOUS | dict(folds=5), dict(n=2000, p=200, gamma=1, score="partially-linear", folds=5)],
    ids=["three-way", "five folds", "logistic treatment model"],
)
@pytest.mark.slow
def test_recommendations_have_no_shrinkage_when_no_effect_is_given(design):
    comparison = at.compare(**design)
    suggestions = [
        comparison.advice,
        *comparison.ways_out,
        at.tune(**design).advice,
        find_improvement(design)[0],
    ]
    suggestions = [suggestion for suggestion in suggestions if suggestion]
    assert len(suggestions) >= 2
    for suggestion in suggestions:
        assert at.variance(**design | suggestion.options, effect=1).bias == pytest.approx(0, abs=5e-4)


@pytest.mark.slow
def test_compare_changes_the_model_when_every_scheme_shrinks():
    design = CONTINUOUS | dict(ridge=1, outcome_ridge=0.01, outcome_sd=1, confounding=0.5)
    comparison = at.compare(**design)
    assert comparison.recommended is None
    assert "Every scheme has a bias in proportion to the effect" in str(comparison)
    for suggestion in (*comparison.ways_out, find_improvement(design)[0]):
        biases = [at.variance(**design | suggestion.options, effect=effect).bias for effect in (0, 1)]
        assert biases[0] == pytest.approx(biases[1], abs=5e-4)

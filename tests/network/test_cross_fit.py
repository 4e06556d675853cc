import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.sparse.csgraph import shortest_path

import aipw_theory as at
from aipw_theory import dependent
from aipw_theory.network import neighbourhoods
from aipw_theory.network.neighbourhoods import GraphNeighbourhoods, draw_random_graph
from tests.reference_values import PUBLISHED


def compute_brute_force_size(distances, radius, m):
    return np.mean(
        [
            (distances[list(fold)].min(axis=0) > radius).sum()
            for fold in combinations(range(len(distances)), m)
        ]
    )


@pytest.mark.parametrize("row", PUBLISHED["training_sizes"]["rows"], ids=str)
def test_training_size_reproduces_table_2(row):
    size = dependent.folds(n=row["n"], degree=row["degree"], folds=row["folds"]).training_size
    # The paper's figure is a rounded mean of 5,000 counts, each with a variance of about twice its mean.
    assert size == pytest.approx(row["training_size"], abs=0.005 + 3 * math.sqrt(2 * size / 5000))


@pytest.mark.parametrize("radius", [0, 1, 2, 3])
def test_folds_on_graph_matches_brute_force(radius):
    adjacency = draw_random_graph(14, 1.7, np.random.default_rng(1))
    distances = shortest_path(adjacency.astype(float).toarray(), unweighted=True)
    result = dependent.folds(graph=adjacency, folds=4, radius=radius)
    assert result.training_size == pytest.approx(
        (compute_brute_force_size(distances, radius, 3) + compute_brute_force_size(distances, radius, 4)) / 2
    )
    sizes = (distances <= radius).sum(axis=1)
    assert (result.mean_neighbourhood, result.largest_neighbourhood) == (sizes.mean(), sizes.max())


def test_folds_on_points_and_dates_matches_brute_force():
    points = np.random.default_rng(2).random((12, 2))
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    assert dependent.folds(coordinates=points, radius=0.3, folds=4).training_size == pytest.approx(
        compute_brute_force_size(distances, 0.3, 3)
    )
    days = np.array([0, 1, 1, 3, 4, 8, 9, 20])
    dates = np.datetime64("2024-02-27") + days.astype("timedelta64[D]")
    expected = compute_brute_force_size(np.abs(days[:, None] - days), 2, 2)
    for layout in (
        dict(table=pd.DataFrame({"t": dates.astype(str)}), coordinates="t"),
        dict(coordinates=dates),
    ):
        assert dependent.folds(radius=2, folds=4, **layout).training_size == pytest.approx(expected)
    assert dependent.folds(coordinates=days / 10, radius=0.2, folds=4).training_size == pytest.approx(
        expected
    )


@pytest.mark.parametrize("radius", [1, 2])
@pytest.mark.slow
def test_folds_formula_equals_mean_over_random_graphs(radius):
    rng = np.random.default_rng(3)
    drawn = [dependent.folds(graph=draw_random_graph(52, 2.5, rng), radius=radius) for _ in range(400)]
    formula = dependent.folds(n=52, degree=2.5, radius=radius)
    for name in ("training_size", "mean_neighbourhood"):
        values = [getattr(one, name) for one in drawn]
        assert np.mean(values) == pytest.approx(getattr(formula, name), abs=3.5 * np.std(values) / 20)


def test_folds_compares_size_with_existence_thresholds():
    assert dependent.folds(n=500, degree=3, p=30).feasible
    assert not dependent.folds(n=500, degree=3, p=30, gamma=2).feasible
    assert not dependent.folds(n=500, degree=3, p=20, treated_share=0.25).feasible


def test_neighbourhoods_ignore_block_size_and_reject_huge_hub(monkeypatch):
    adjacency = draw_random_graph(300, 4, np.random.default_rng(4))
    whole = GraphNeighbourhoods(adjacency, 3).sizes
    monkeypatch.setattr(neighbourhoods, "_BLOCK_PAIRS", 500)
    assert len(list(GraphNeighbourhoods(adjacency, 3).iter_blocks())) > 10
    assert (GraphNeighbourhoods(adjacency, 3).sizes == whole).all()
    with pytest.raises(at.InputError, match="the limit is 2e"):
        dependent.folds(graph=np.column_stack([np.zeros(100_000, int), np.arange(100_000)]))

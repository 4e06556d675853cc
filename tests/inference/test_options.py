"""No option is dropped: beside any method, each one changes the result or is refused."""

import inspect

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

import aipw_theory as at
from tests.inference.cases import make_study

RNG = np.random.default_rng(0)
TABLE = make_study(0, 190, 3, gamma=2).assign(
    y=lambda t: t.y + 2 * t.x0**2,
    z=lambda t: t.a + RNG.normal(0, 0.3, 190),
    code=RNG.integers(4, size=190),
    site=np.arange(190) % 19,
    size=RNG.integers(1, 4, 190),
    chance=RNG.uniform(0.2, 0.8, 190),
    name=[f"u{i}" for i in range(190)],
    place=np.arange(190.0),
    dose=lambda t: t.z.round(1),
)
EDGES = pd.DataFrame({"source": TABLE.name[:-1].to_numpy(), "target": TABLE.name[1:].to_numpy()})
PARTIALLY_LINEAR, LINEAR = "partially-linear", "linear"
COLUMNS = dict(
    treatment="z", outcome="x2", treated_value=0, event_value=1, covariates=["x0"], exclude=["x1"],
    categorical=["code"], numeric=["code"], interactions=True, separator=";",
    skip_rows=2, sheet="first", missing=["0"], estimand="att", outcome_model="pooled",
    level=0.9, linear=True, clip=0.3, folds=3,
)  # fmt: skip
FOR_ROWS = COLUMNS | dict(
    cluster="site", cluster_dummies=True, weights="size", frequency="size", like="r-aipw", scheme="cyclic",
    repeats=2, fold_sizes=[1, 2], normalize=True, ridge=1, propensity="chance", fold_column="code",
    score=PARTIALLY_LINEAR, treatment_model=LINEAR, multiway=True, imputation="code", replicate_weights="x",
    adjustment="spectral",
)  # fmt: skip
FOR_UNITS = COLUMNS | dict(
    graph=EDGES[:90], header=False, coordinates=["x2"], distance="great-circle", unit="code", radius=5,
    cross_fit=True, propensity_covariates=["x1"], instrument="chance", trees=4, sampling="subsample",
    outcome_learner=Ridge(50), propensity_learner=LogisticRegression(alpha=100),
)  # fmt: skip
# These say what to do with something that this table does not have, and have tests of their own.
IDLE = {"control_value", "drop_missing", "missing_as_level", "decimal", "thousands", "encoding"}
IDLE |= {"frame", "out", "seed", "independent", "details", "missing_outcomes"}
ON_A_GRAPH, ON_A_LINE = dict(graph=EDGES, unit="name"), dict(coordinates=["place"], radius=2)


def try_estimate(function, **options):
    try:
        result = function(TABLE, **{"treatment": "a", "outcome": "y", "covariates": ["x0", "x1"], **options})
    except at.AipwTheoryError:
        return None
    return result.ate, *result.ci


def list_ignored_options(function, method, values):
    assert inspect.signature(function).parameters.keys() - IDLE == values.keys()
    plain = try_estimate(function, **method)
    assert plain is not None
    others = {name: value for name, value in values.items() if method.get(name) is not value}
    return [
        name for name, value in others.items() if try_estimate(function, **method | {name: value}) == plain
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        {},
        {"like": "doubleml", "linear": False},
        {"propensity": "given"},
        {"fold_column": "half"},
        {"cluster": "pair", "weights": "given"},
        {"score": PARTIALLY_LINEAR},
        {"score": PARTIALLY_LINEAR, "treatment": "dose", "treatment_model": LINEAR},
    ],
    ids=str,
)
def test_estimate_obeys_or_refuses_each_option(method, monkeypatch):
    more = dict(given=1 / (1 + np.exp(-TABLE.x0)), half=TABLE.index % 2, pair=TABLE.index // 2)
    monkeypatch.setitem(globals(), "TABLE", TABLE.assign(**more))
    assert list_ignored_options(at.estimate, method, FOR_ROWS) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        ON_A_GRAPH,
        ON_A_LINE,
        ON_A_LINE | {"trees": 3},
        ON_A_LINE | {"outcome_learner": Ridge(), "propensity_learner": LogisticRegression()},
        ON_A_LINE | {"instrument": "z"},
        ON_A_LINE | {"instrument": "z", "outcome_learner": Ridge()},
    ],
    ids=lambda method: " ".join(method),
)
def test_dependent_estimate_obeys_or_refuses_each_option(method, monkeypatch):
    monkeypatch.setattr("aipw_theory.network.learners.PAPER_TREES", 5)
    assert list_ignored_options(at.dependent.estimate, method, FOR_UNITS) == []

"""`curve` and `phase_diagram`."""

import csv
import json
import math

import numpy as np
import pytest

import aipw_theory as at
from aipw_theory.utils.files import replace_atomically

AUTO_LASSO = dict(
    gamma=1, outcome_sd=1, confounding=1, nonzero=10, folds=5, lasso="auto", outcome_lasso="auto"
)
PARTIALLY_LINEAR = dict(score="partially-linear", treatment_sd=1, gamma=1)
BIASED = dict(gamma=1, folds=5, outcome_sd=1, confounding=0.5, correlation=0.5)


@pytest.mark.slow
def test_curve_stops_at_existence_threshold():
    curve = at.curve(kappa="0.1:0.49:40", gamma="1,3", clip=0.05)
    for line, gamma in zip(curve.lines, (1, 3), strict=True):
        (limit,) = line.limits
        assert (limit.model, limit.at) == (
            "the MLE",
            pytest.approx(at.threshold(gamma=gamma).threshold, rel=1e-8),
        )
        assert (np.isnan(line.values) == (curve.x > limit.at)).all()
        assert line.values[3] == pytest.approx(
            at.variance(kappa=curve.x[3], gamma=gamma, clip=0.05).inflation
        )


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("ridge", "0.01:1:3", [0.01, 0.1, 1]),
        ("folds", "2:4:9", [2, 3, 4]),
        ("clip", [0.1, 0], [0, 0.1]),
        ("treated_share", "0.3:0.5:2", [0.3, 0.5]),
    ],
)
def test_curve_sweeps_any_numeric_option(name, values, expected):
    curve = at.curve(p_over_n=0.03, gamma=1, result="plug-in-coverage", **{name: values})
    assert curve.x == pytest.approx(expected)
    assert curve.lines[0].values == pytest.approx(
        [at.variance(p_over_n=0.03, gamma=1, **{name: x}).plug_in_coverage for x in expected]
    )


def test_curve_writes_csv_and_json(run, tmp_path):
    for name in ("table.csv", "table.JSON"):
        assert (
            run(
                "curve --p-over-n 0.1:0.2:2 --gamma 1 --scheme three-way,k-fold --out", tmp_path / name
            ).exit_code
            == 0
        )
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    lines = json.loads((tmp_path / "table.JSON").read_text())["lines"]
    assert [float(row["inflation"]) if row["inflation"] else None for row in rows] == lines[0][
        "values"
    ] + lines[1]["values"]
    assert (rows[1]["line"], rows[1]["status"]) == ("three-way", "too few rows in an arm for least squares")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--kappa 0.1 --gamma 1", "START:STOP:COUNT"),
        ("--kappa 0.1:0.2 --gamma 1", "not a range"),
        ("--kappa 0.2:0.1:5 --gamma 1", "START must be below STOP"),
        ("--kappa 0.1:0.2:2.5 --gamma 1", "whole number"),
        ("--kappa 0.1:0.2:1000000000 --gamma 1", "from 2 to 20,000"),
        ("--kappa -1:0.2:5 --gamma 1", "kappa must be at least"),
        ("--kappa 0.1:0.2:5 --gamma 1,x", "must be a number"),
        ("--kappa 0.1:0.2:5 --gamma 0:1:5", "one range"),
        ("--kappa 0.1 --gamma 1 --ridge 0:1:5", "log-spaced"),
        ("--kappa 0.1 --gamma 1 --folds 2:5:4", "Give --p-over-n"),
        ("--kappa 0.1:0.2:5 --gamma 1 --result std_error", "needs --n"),
        ("--kappa 0.1:0.2:5 --gamma 1 --out a.bmp", "extension must be"),
        ("--kappa 0.1:0.2:5 --gamma 1 --out no/such/folder/a.png", "Cannot write"),
    ],
)
def test_curve_rejects_invalid_options_before_solving(run, monkeypatch, arguments, message):
    monkeypatch.setattr("aipw_theory.planning.curve.compute_variance", pytest.fail)
    result = run("curve", arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_replace_atomically_keeps_old_file_on_failure(tmp_path):
    def write_half():
        with replace_atomically(path) as draft:
            draft.write_text("half")
            raise KeyboardInterrupt

    path = tmp_path / "figure.png"
    path.write_text("whole")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("figure.png", "whole")]


@pytest.mark.parametrize(
    ("name", "values"),
    [("nonzero", [1, 30]), ("decay", [0, 2]), ("lasso", [0.02, 0.1]), ("outcome_lasso", [0.05, math.inf])],
)
def test_curve_sweeps_lasso_options(name, values):
    design = dict(AUTO_LASSO, n=500, p=200)
    assert at.curve(**design | {name: values}, result="rmse").lines[0].values == pytest.approx(
        [at.variance(**design | {name: value}).rmse for value in values]
    )


def test_curve_stops_at_max_nonzero_and_max_p():
    (line,) = at.curve(**AUTO_LASSO | dict(nonzero=[150, 250]), n=500, p=200).lines
    assert (np.isnan(line.values).tolist(), line.status[1]) == (
        [False, True],
        "more non-zero slopes than covariates",
    )
    (line,) = at.curve(**PARTIALLY_LINEAR, folds=5, n=500, p="100:600:6").lines
    assert [limit.at for limit in line.limits] == [400]
    assert at.phase_diagram(**PARTIALLY_LINEAR, folds=4, p_over_n=0.1).mle_limits == pytest.approx(0.75)


@pytest.mark.slow
def test_curve_along_nonzero_matches_variance_with_decay():
    design = dict(AUTO_LASSO, n=500, p=200, decay=1, confounding=0.5)
    line = at.curve(**design | {"nonzero": [1, 7, 100, 101]}, result="rmse").lines[0]
    alone = [at.variance(**design | {"nonzero": count}).rmse for count in (1, 7, 100)]
    assert line.values[:3] == pytest.approx(alone, rel=1e-6)
    assert line.status[3] == "more non-zero slopes than covariates"


def test_curve_sweeps_outcome_ridge_and_correlation():
    design = dict(BIASED, p_over_n=0.6, ridge=0.2, n=500)
    curve = at.curve(**design | dict(outcome_ridge="0.01:1:3", correlation="0,0.8"), result="rmse")
    assert curve.lines[1].values[1] == pytest.approx(
        at.variance(**design | dict(outcome_ridge=0.1, correlation=0.8)).rmse
    )
    (limit,) = (
        at.curve(p_over_n="0.1:0.9:9", gamma=1, folds=5, ridge="auto", outcome_model="pooled").lines[0].limits
    )
    assert (limit.at, limit.model) == (pytest.approx(0.8), "least squares")


@pytest.mark.parametrize(
    ("swept", "fixed"),
    [
        (dict(gamma="0.5:6:5"), dict(kappa=0.2, treated_share=0.4)),
        (dict(gamma="0.5:6:5"), dict(kappa=0.2, intercept=-0.5)),
        (dict(treated_share="0.05:0.5:5"), dict(kappa=0.2, gamma=1)),
        (dict(intercept="0:3:5"), dict(kappa=0.2, gamma=1)),
        (dict(n="100:2000:5"), dict(p=50, gamma=1)),
        (dict(p="10:400:5"), dict(n=1000, gamma=1)),
        (dict(folds="2:30:3"), dict(p_over_n=0.37, gamma=1)),
    ],
    ids=str,
)
def test_curve_finds_existence_threshold_along_any_option(swept, fixed):
    (name,), (limit,) = swept, at.curve(**swept, **fixed, clip=0.1).lines[0].limits
    step = 1 if isinstance(limit.at, int) else 1e-6
    missing = [at.phase_diagram(**fixed, **{name: limit.at + side * step}).missing_model for side in (-1, 1)]
    assert set(missing) == {None, limit.model}


def test_phase_diagram_needs_no_design(run, tmp_path):
    bare, marked = at.phase_diagram(folds=5), at.phase_diagram(folds=5, p_over_n=0.1, gamma=1)
    assert (bare.mle_limits == marked.mle_limits).all()
    assert bare.to_dict()["p_over_n"] is None
    assert "Least squares needs p/n below 0.1667" in run("phase-diagram --out", tmp_path / "phase.png").stdout


def test_curve_reports_shrinkage_when_no_effect_is_given():
    design = dict(n=2000, p_over_n="0.05:0.1:2", gamma=1, score="partially-linear", treatment_sd=1)
    # The three-way scheme loses kappa, which is 3 p/n.
    assert at.curve(**design, result="shrinkage").lines[0].values == pytest.approx([0.15, 0.3])
    assert "Give `effect`" in " ".join(str(at.curve(**design, result="plug_in_coverage")).split())
    assert not at.curve(**design, result="plug_in_coverage", effect=0.3).has_unknown_bias


def test_curve_lines_compare_by_value():
    options = dict(kappa="0.1:0.49:5", gamma="1,3")  # Both lines end in NaN.
    first, second = at.curve(**options).lines
    assert (first, second) == at.curve(**options).lines
    assert first != second

"""Each suggestion and each piece of advice gives what it states when it is applied."""

import json
import math
import re
import subprocess
import sys

import numpy as np
import pytest

import aipw_theory as at
from aipw_theory.planning.alternatives import find_improvement

SPARSE = dict(n=500, p=200, gamma=1, outcome_sd=1, confounding=1, nonzero=10, like="doubleml")
AUTO = dict(lasso="auto", outcome_lasso="auto")
SCHEMES = ["", "--folds 3", "--like doubleml", "--scheme cyclic", "--fold-sizes 1,2,2", "--scheme none"]
MODELS = [
    "",
    "--treated-share 0.1",
    "--treated-share 0.8 --ridge 0.5",
    "--outcome-sd 1 --confounding 0.5 --correlation 0.5",
    "--outcome-sd 1 --confounding 0.5 --nonzero 5 --outcome-lasso auto",
    "--score partially-linear --effect 0.5",
    "--score partially-linear --treatment-sd 1 --outcome-sd 1 --confounding 1 --outcome-ridge 0.2",
]
LASSO = "--gamma 1 --outcome-sd 1 --confounding 1 --nonzero 10 --folds 5"


def parse_suggestions(text):
    return re.findall(r"\((--[^)]*)\)", " ".join(text.split()))


def draw_infeasible_design(seed):
    rng, n = np.random.default_rng(seed), 600
    ratio = round(10 ** rng.uniform(-0.35, 0.4), 2)
    size = [f"--p {round(n * ratio)}", f"--p-over-n {ratio}", f"--kappa {1.3 * ratio:.2f}"][rng.integers(3)]
    scheme, model = rng.choice(SCHEMES), MODELS[seed % len(MODELS)]
    if "--treatment-sd" in model:  # least squares for a continuous treatment fails only from p = n
        size = "--p 700"
    return f"--n {n} {size} --gamma {rng.choice([1, 2, 5])} {scheme} {model}"


@pytest.mark.parametrize(
    "design",
    [
        dict(n=2000, p=150, gamma=0.1, like="doubleml"),
        dict(n=2000, p=150, gamma=1, like="doubleml", fold_sizes=(0.6, 0.3, 0.1)),
        dict(n=2000, p=50, gamma=2, treated_share=0.1, like="doubleml"),
        SPARSE | AUTO,
    ],
    ids=str,
)
@pytest.mark.slow
def test_find_improvement_reports_actual_gain_and_cost(design):
    before, (advice, *_) = at.variance(**design), find_improvement(design)
    after = at.variance(**design | advice.options)
    assert f"from {before.rmse:.3g} to {after.rmse:.3g}" in advice.gain + advice.cost
    coverage = after.coverage if advice.options.get("like") == "estimate" else after.plug_in_coverage
    assert ("widen" in advice.cost) == (coverage < 0.94)


def test_find_improvement_names_rejected_penalty_with_lower_error():
    design = dict(n=2000, p=150, gamma=1, like="doubleml")
    least = min(at.variance(**design, ridge=ridge).rmse for ridge in (0.3, 3, math.inf))
    assert (
        f"A constant propensity gives a standard error of {least:.3g}, at a cost"
        in find_improvement(design)[1]
    )
    assert "No penalty was tried" in find_improvement(design, lambda changes: "ridge" not in changes)[1]


@pytest.mark.parametrize("seed", range(21))
@pytest.mark.slow
def test_suggestions_give_their_stated_error(run, seed):
    design = draw_infeasible_design(seed)
    failure = run("variance", design)
    assert failure.exit_code == 1
    suggestions = parse_suggestions(failure.stderr)
    stated = re.findall(r"error of ([\d.]+)", failure.stderr)
    assert len(suggestions) == len(stated) == failure.stderr.count(" for a ") > 0
    for suggestion, error in zip(suggestions, stated, strict=True):
        result = json.loads(run("variance", design, suggestion, "--json").stdout)
        assert result["rmse"] == pytest.approx(float(error), rel=0.006)
        # The variance of a randomised trial with these arms.
        share = result["treated_share"] or 0.5
        assert result["variance"] < 60 / (share * (1 - share))


def test_suggestions_include_pairs_of_changes(run):
    suggestions = parse_suggestions(run("variance --n 600 --p 250 --gamma 1").stderr)
    assert "--ridge auto --scheme none" in suggestions
    assert {"--p", "--n"} <= {suggestion.split()[0] for suggestion in suggestions}


def test_error_quotes_threshold_beside_ratio(run):
    assert "kappa = 1.25 must be below 0.4389" in run("variance --n 600 --p 250 --gamma 1").stderr


@pytest.mark.parametrize(
    "command",
    [
        "variance --kappa 0.45 --gamma 1",
        "variance --kappa 0.438 --gamma 1",
        "fixed-point --kappa 0.6 --gamma 1",
        "tune --kappa 0.6 --gamma 1",
        f"tune --n 500 --p 300 {LASSO} --lasso auto --outcome-lasso 0",
        "curve --n 500 --p 300:400:3 --gamma 1",
        "plan --n 300 --p 200 --gamma 1 --power 0.8 --limit-only",
        "plan --n 100 --effect 0.01 --gamma 1 --power 0.8 --limit-only",
        "plan --p 10 --effect 1e-9 --gamma 1 --power 0.8 --limit-only",
        "plan --n 30 --p 1 --risk 0.5 --gamma 1 --power 0.99 --limit-only",
        f"plan --n 500 --p 200 {LASSO} --lasso auto --outcome-lasso auto --effect 0.3 --limit-only",
        f"plan --p 200 {LASSO} --lasso 0.03 --outcome-lasso 0.08 --effect 0.1 --power 0.8 --limit-only",
        f"plan --p 200 {LASSO} --lasso 0.03 --outcome-lasso 0.08 --coverage 0.94 --limit-only",
    ],
)
@pytest.mark.slow
def test_suggestions_of_other_commands_succeed(run, command):
    failure = run(command)
    assert failure.exit_code == 1
    assert (suggestions := parse_suggestions(failure.stderr))
    assert [run(command, suggestion).exit_code for suggestion in suggestions] == [0] * len(suggestions)


def test_compare_suggests_other_changes_when_no_scheme_is_usable(run, run_json):
    command = "compare --n 600 --p 280 --gamma 1"
    assert run_json(command)["recommended"] is None
    assert (suggestions := parse_suggestions(run(command).stdout))
    assert all(run_json(command, suggestion)["recommended"] for suggestion in suggestions)


@pytest.mark.slow
def test_variance_loads_no_other_planning_module():
    script = "import sys, aipw_theory as at; str(at.variance(n=2000, p=100, gamma=1)); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    loaded = {name.rpartition(".")[2] for name in modules if name.startswith("aipw_theory.planning.")}
    assert loaded == {"alternatives", "recommendations"}

"""The page's fields and figures, without a browser."""

import itertools
from pathlib import Path

import pytest

import aipw_theory as at
from aipw_theory.model.options import DESIGN_OPTIONS, PAPER_EFFECT_OPTIONS
from aipw_theory.model.parse_design import resolve_design
from aipw_theory.web.app import build_initial_fields
from aipw_theory.web.fields import FIELDS
from aipw_theory.web.form import (
    apply_changes,
    complete_changes,
    find_default_inputs,
    parse_fields,
    resolve_fields,
    select_design_options,
)
from aipw_theory.web.views import draw_power

STORED = Path(__file__).parent.parent / "stored"


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("2,000", 2000),
        ("1 234 567", 1_234_567),
        ("1,500.5", 1500.5),
        ("30%", 0.3),
        ("7.1 %", 0.071),
        ("0,300", 0.3),
        ("−0,5", -0.5),
        (" Auto ", "auto"),
        ("Inf", float("inf")),
        ("1,2,3", "1,2,3"),
        ("%", "%"),
    ],
)
def test_parse_fields_reads_localized_numbers(typed, value):
    assert parse_fields({"ridge": typed}) == {"ridge": value}


def test_parse_fields_splits_list_at_commas():
    assert parse_fields({"fold_sizes": "600,300, 10%"}) == {"fold_sizes": [600, 300, 0.1]}


def test_fields_cover_every_design_option():
    turned = {"design", "kappa", "p_over_n", "intercept", "fit_intercept", *PAPER_EFFECT_OPTIONS}
    assert DESIGN_OPTIONS.keys() - FIELDS.keys() == turned


def resolve_texts(texts):
    return resolve_fields(parse_fields(texts))


def test_resolve_fields_gives_valid_design_for_supported_selects():
    typed = dict(p=20, treated_share=0.3, sigma1=2, effect=0.1, clip=0.1, estimand="att", decay=1, risk=0.4)
    names = "treatment_kind", "outcome_kind", "score", "adjustment", "like"
    for values in itertools.product(*(FIELDS[name].choices for name in names)):
        treatment, outcome, score, adjustment, _ = values
        if treatment == "continuous" and (outcome == "binary" or not score):
            continue
        options = resolve_texts(typed | dict(zip(names, values, strict=True)))
        design = resolve_design(select_design_options(options))
        assert bool(design.population.treatment.sd) == (treatment == "continuous")
        assert design.population.outcome.risk == (0.4 if outcome == "binary" else None)
        assert design.estimator.score.has_arms == (not score)
        assert design.estimator.has_lasso == (adjustment == "lasso")


@pytest.mark.parametrize(
    ("texts", "changes"),
    [
        (dict(score="partially-linear", clip=0.1, estimand="att"), dict(score="aipw")),
        (dict(clip=0.1, treatment_model="linear"), dict(score="partially-linear", clip=None)),
        (dict(adjustment="lasso"), dict(outcome_lasso=None)),
        (dict(adjustment="lasso", lasso=0.1), dict(lasso=None, ridge=1)),
        (dict(adjustment="lasso", outcome_sd=2, confounding=0.5), dict(lasso=None, outcome_lasso=None)),
        (dict(adjustment="lasso", risk=0.2), dict(lasso=None, outcome_lasso=None)),
        (dict(adjustment="all", outcome_lasso=0.2, decay=1), dict(lasso="auto", nonzero=3)),
    ],
    ids=str,
)
def test_button_gives_the_design_that_its_changes_describe(texts, changes):
    options = resolve_texts(texts)
    expected = {name: value for name, value in (select_design_options(options) | changes).items() if value}
    actual = select_design_options(apply_changes(options, complete_changes(options, changes)))
    assert resolve_design(actual).estimator == resolve_design(expected).estimator
    assert (
        resolve_design(actual).population.outcome.sigma0 == resolve_design(expected).population.outcome.sigma0
    )
    assert "decay" not in actual


def test_default_inputs_are_the_empty_fields_that_apply():
    texts = dict(n=500, p=12, gamma=0.1, sigma0=2, outcome_kind="binary", adjustment="lasso", confounding=0.5)
    assert find_default_inputs(resolve_texts(texts)) == dict(
        correlation="0", treated_share="0.5", risk="0.2", effect="0", nonzero="4", outcome_sd="0.2"
    )
    assert {"n", "p", "gamma"} & find_default_inputs(
        resolve_texts(build_initial_fields({"p": 5}))
    ).keys() == {"n", "gamma"}


@pytest.mark.parametrize(
    "given",
    [
        dict(design=STORED / "design-v2.json", folds=3),
        dict(design=STORED / "design-v1.json"),
        dict(design=STORED / "design-v3.json"),
        dict(p=30, n=900, gamma=1, risk=0.1, effect=0.1, design_effect=2, intercept=1, fit_intercept=False),
        dict(kappa=0.15, gamma=1, intercept=-0.5, normalize=True, fold_sizes=[1.0, 2.0, 2.0], n=6000),
        dict(p=30, n=900, gamma=1, sigma0_beta=1, sigma1_beta=2, rho01=0),
        dict(p=30, n=900, gamma=1, lasso=0.05, nonzero=3),
        dict(p=30, n=900, gamma=1, score="partially-linear", treatment_sd=2),
    ],
    ids=str,
)
def test_initial_fields_match_options_or_design_file(given):
    shown = select_design_options(resolve_texts(build_initial_fields(given)))
    assert at.variance(**shown).variance == pytest.approx(at.variance(**given).variance, rel=1e-5)


@pytest.mark.slow
def test_draw_power_counts_clusters_of_design_file():
    stored = STORED / "design-v3.json"
    view = draw_power(resolve_texts(build_initial_fields(dict(design=stored, effect=0.1))))
    n, shown, _ = view.rows[1]
    assert shown == pytest.approx(at.plan(design=stored, effect=0.1, n=n, limit_only=True).power, rel=1e-4)


@pytest.mark.parametrize("n", [60, 500, 10_000_000])
@pytest.mark.slow
def test_draw_power_marks_target_power_at_any_n(n):
    design = dict(p=50, gamma=0.5, folds=5, effect=0.05, power=0.9)
    needed, view = at.plan(**design, limit_only=True).n, draw_power(resolve_texts(design | {"n": n}))
    powers = {size: result for size, result, _ in view.rows[1:]}
    assert min(size for size, result in powers.items() if result >= 0.9) == needed < max(powers)
    marks = {line.get_label(): line.get_xdata()[0] for line in view.axes.lines}
    assert marks[f"needed: n = {needed:,}"] == needed
    assert marks["this design (no answer)" if n == 60 else "this design"] == n

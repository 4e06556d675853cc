"""The page's buttons and sample sizes, from its markup and without a browser."""

import json
import re
import subprocess
import sys
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import aipw_theory as at
from aipw_theory.web.app import build_initial_fields
from aipw_theory.web.components import render_button
from aipw_theory.web.form import parse_fields
from aipw_theory.web.views import render_part

CLUSTERED_PILOT = Path(__file__).parent.parent / "stored" / "design-v3.json"
LASSO = dict(lasso="auto", outcome_lasso="auto", nonzero=10, outcome_sd=1, confounding=1)
PROMISED_ERROR = re.compile(
    r"(standard error|squared error) (?:of|(?:falls|rises) from \S+ to) ([\d.e+-]*\d)"
)


def render_fields(part, fields):
    return render_part(part, parse_fields(fields), 600)


def get_text(rendered):
    return " ".join(unescape(re.sub(r"<[^>]*>", "", rendered)).split())


def get_buttons(rendered):
    """Return each button's changes, and the text from its label to the end of its element."""
    matches = re.findall(r'data-changes="([^"]*)"[^>]*>(.*?)(?=</li>|</div>|<img|<button)', rendered, re.S)
    return [(json.loads(unescape(changes)), get_text(text)) for changes, text in matches]


def assert_matches_plan(fields, **plan_options):
    expected, text = (
        at.plan(**plan_options, power=0.8, limit_only=True),
        get_text(render_fields("power", fields)),
    )
    if expected.solved_for == "n":
        assert f"You need {expected.n:,} rows" in text
    else:
        assert f"detect an effect of {expected.effect:.3g} " in text
    displayed = re.search(r"uncertainty \(95%\), that is (\S+) to (\S+)\. ", text)
    pilot_range = [float(end.replace(",", "")) for end in displayed.groups()] if displayed else []
    assert pilot_range == pytest.approx(expected.pilot_range or [], rel=1e-3)


def calibrate_pilot(score):
    rng = np.random.default_rng(0)
    covariates = rng.normal(size=(400, 4))
    treatment = covariates[:, 0] + rng.logistic(size=400)
    treatment = treatment > 0.5 if score == "aipw" else treatment
    outcome = covariates[:, 0] + 0.3 * treatment + 2 * rng.normal(size=400)
    table = pd.DataFrame(covariates, columns=list("abcd")).assign(t=treatment, y=outcome)
    return at.calibrate(table, treatment="t", outcome="y", score=score)


@pytest.mark.parametrize("score", ["aipw", "partially-linear"])
@pytest.mark.slow
def test_sample_size_and_pilot_range_match_plan(score):
    pilot = calibrate_pilot(score)
    fields = build_initial_fields({"design": pilot})
    assert_matches_plan(fields | {"effect": 0.4}, design=pilot, effect=0.4)
    assert_matches_plan(fields | {"effect": 0.4, "sigma0": 3}, design=pilot, effect=0.4, sigma0=3)


@pytest.mark.slow
def test_lasso_selected_later_takes_the_sparsity_of_the_pilot():
    pilot = calibrate_pilot("aipw")
    fields = build_initial_fields({"design": pilot, "like": "doubleml", "p": 12, "correlation": 0})
    assert "--nonzero" not in render_fields("calls", fields)
    assert f"--nonzero {pilot.nonzero} " in render_fields("calls", fields | {"adjustment": "lasso"})


@pytest.mark.slow
def test_pilot_effect_is_not_the_effect_to_detect():
    assert_matches_plan(build_initial_fields({"design": CLUSTERED_PILOT}), design=CLUSTERED_PILOT)


@pytest.mark.slow
def test_changed_cluster_size_requires_its_own_design_effect():
    fields = build_initial_fields({"design": CLUSTERED_PILOT, "effect": 0.1})
    assert_matches_plan(fields, design=CLUSTERED_PILOT, effect=0.1)
    for cluster_size in (100, 200):  # the second change invalidates the design effect from the button
        fields |= {"cluster_size": cluster_size}
        rendered = render_fields("power", fields)
        assert "Give “Design effect” for that size" in get_text(rendered)
        ((changes, _),) = get_buttons(rendered)
        fields |= changes
        design_effect = float(changes["design_effect"])
        assert design_effect == pytest.approx(1 + (cluster_size - 1) * 0.39941 / 19, rel=1e-3)
    assert_matches_plan(
        fields, design=CLUSTERED_PILOT, effect=0.1, cluster_size=200, design_effect=design_effect
    )


@pytest.mark.slow
def test_empty_treated_noise_follows_outcome_noise():
    design = dict(p=20, gamma=0.5, folds=5, effect=2, sigma0=15)
    assert_matches_plan(design | {"n": 1000}, **design, sigma1=15)
    assert_matches_plan(build_initial_fields(design | {"n": 1000}), **design)


@pytest.mark.slow
def test_power_retunes_penalties_from_a_button_and_holds_typed_ones():
    design = dict(p=200, gamma=1, like="doubleml", effect=0.3, **LASSO)
    fields = design | {"n": 500}
    ((changes, _),) = get_buttons(f"<li>{render_button('', dict(lasso=0.03, outcome_lasso=0.05))}</li>")
    expected = at.plan(**design, power=0.8, limit_only=True)
    rendered = render_fields("power", fields | changes)
    assert f"You need {expected.n:,} rows" in get_text(rendered)
    ((resize, _),) = get_buttons(rendered)
    assert parse_fields(fields | changes | resize) == design | {"n": expected.n}
    typed = dict(p=20, gamma=1, folds=5, effect=0.3, ridge=0.001)
    assert_matches_plan(typed | {"n": 500, "tuned_ridge": 0.5}, **typed)


@pytest.mark.parametrize(
    "fields",
    [
        dict(n=600, p=250, gamma=1, like="doubleml"),
        dict(n=600, p=250, gamma=0.1, ridge=0.001),
        dict(n=2000, p=150, gamma=1, folds=5, sigma0=3),
    ],
    ids=str,
)
@pytest.mark.slow
def test_buttons_give_stated_error(fields):
    for part in ("advice", "penalty"):
        promises = [
            (changes, PROMISED_ERROR.search(text))
            for changes, text in get_buttons(render_fields(part, fields))
        ]
        assert any(promise for _, promise in promises)
        for changes, promise in promises:
            if promise:
                answer = get_text(render_fields("answer", fields | changes))
                assert re.search(rf"{promise[1]} (is|of) {re.escape(promise[2])}\. ", answer)


def test_headline_leads_with_shrinkage_until_an_effect_is_given():
    fields = dict(n=2000, p=200, gamma=1, score="partially-linear", treatment_sd=1)
    answer = get_text(render_fields("answer", fields))
    assert answer.startswith("This design shrinks the estimate by 30.0%")  # kappa, for the three-way scheme
    assert "covers" not in answer
    assert "a bias of -0.09," in get_text(render_fields("answer", fields | {"effect": 0.3}))
    ((changes, text),) = get_buttons(render_fields("advice", fields))
    answer = get_text(render_fields("answer", fields | changes | {"effect": 0.3}))
    assert "bias" not in answer
    assert PROMISED_ERROR.search(text)[2] in get_text(render_fields("answer", fields | changes))


@pytest.mark.parametrize(
    ("fields", "forbidden"),
    [
        (dict(n=600, p=60, gamma=1, like="teffects"), ["ridge", "clip", "folds"]),
        (dict(n=600, p=290, gamma=1, like="teffects"), ["ridge", "clip", "outcome_model", "adjustment"]),
        (dict(n=600, p=400, gamma=1, like="estimate"), ["outcome_ridge", "adjustment"]),
        (dict(n=600, p=250, gamma=1, like="doubleml"), ["outcome_model"]),
    ],
    ids=str,
)
@pytest.mark.slow
def test_buttons_offer_no_option_that_the_software_lacks(fields, forbidden):
    def list_offered_options(texts):
        buttons = get_buttons(render_fields("advice", texts) + render_fields("penalty", texts))
        return {name for changes, _ in buttons for name, text in changes.items() if text}

    assert list_offered_options(fields).isdisjoint(forbidden)
    assert list_offered_options(fields | {"like": ""}).intersection(forbidden)


@pytest.mark.parametrize(("part", "adjustment"), [("advice", "all"), ("schemes", "lasso")])
@pytest.mark.slow
def test_wide_design_offers_and_describes_the_spectral_method(part, adjustment):
    size = dict(n=300, p=600, gamma=1)
    fields = size | {"like": "doubleml", "adjustment": adjustment}
    (changes,) = (changes for changes, text in get_buttons(render_fields(part, fields)) if "spectral" in text)
    expected = at.variance(**size, like="estimate", score="partially-linear", outcome_sd=1, confounding=1)
    width = re.search(r"Width of the 95% interval +(\S+)", str(expected))[1]
    answer = get_text(render_fields("answer", fields | changes))
    assert f"spectral method's 95% interval is {width} wide, and covers {expected.coverage:.1%}" in answer
    assert "Outcome signal: 1" in answer


def test_unsupported_settings_and_schemes_are_named():
    fields = dict(n=2000, p=100, gamma=1, like="teffects")
    assert "support" not in render_fields("answer", fields | {"ridge": 0})
    answer = get_text(render_fields("answer", fields | {"ridge": 1, "folds": 5}))
    assert "teffects aipw” does not support “Folds: 5” or “Treatment ridge: 1”" in answer
    rows = map(get_text, re.findall(r'<th scope="row">.*?</th>', render_fields("schemes", fields), re.S))
    supported = [row.split()[0] for row in rows if "not in this software" not in row]
    assert supported == ["no", "regression"]


@pytest.mark.parametrize(
    ("part", "design", "caveats"),
    [
        ("advice", dict(n=600, p=100, gamma=2), ["gives up double robustness", "imbalance is at most"]),
        ("penalty", dict(n=500, p=200, gamma=1, **LASSO), ["biases that cancel", "not a published theorem"]),
    ],
    ids=["ridge", "lasso"],
)
@pytest.mark.slow
def test_penalty_advice_has_the_learners_and_caveats_of_tune(part, design, caveats):
    printed = str(at.tune(**design, like="doubleml"))
    learners = re.findall(r"\w+_model = .*", printed)
    assert len(learners) >= 2
    for text in map(get_text, (printed, render_fields(part, design | {"like": "doubleml"}))):
        assert [phrase for phrase in (*learners, *caveats, "glmnet's lambda") if phrase not in text] == []


@pytest.mark.parametrize("record", ["1", "1,x,2", "1,2,3,4"])
def test_malformed_pilot_record_is_an_input_error(record):
    fields = dict(n=1000, p=10, gamma=1, pilot_gamma=record)
    assert "The design's interval for gamma" in get_text(render_fields("power", fields))


@pytest.mark.slow
def test_views_load_neither_matplotlib_nor_shiny_for_text_parts():
    script = (
        "import sys; from aipw_theory.web.views import render_part; "
        "[render_part(part, dict(n=2000, p=50, gamma=1), 0) for part in ('answer', 'schemes', 'advice')]; "
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"matplotlib", "shiny"}.isdisjoint(modules)


@pytest.mark.slow
def test_page_answers_for_a_lasso_on_correlated_covariates():
    design = dict(
        n=200, p=12, gamma=1, folds=2, correlation=0.5, lasso_grid="sklearn", **LASSO | dict(nonzero=2)
    )
    assert f"{at.variance(**design).plug_in_coverage:.1%}" in get_text(render_fields("answer", design))
    five_fold = next(row for row in at.compare(**design).rows if row.scheme == "5-fold")
    assert f"{five_fold.plug_in_coverage:.1%}" in get_text(render_fields("schemes", design))

"""The page, in a real browser."""

import csv
import json
import re
import shlex
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import aipw_theory as at
from aipw_theory.planning.alternatives import find_improvement
from aipw_theory.web.app import build_initial_fields
from aipw_theory.web.form import format_fields

pytestmark = pytest.mark.slow
STORED = Path(__file__).parent.parent / "stored"
PAPER = dict(n=10_000, p=700, gamma=0.1)
BIASED = dict(n=2000, p=150, gamma=1, folds=5, outcome_ridge=0.1, outcome_sd=1, confounding=0.5)


def open_page(page, **texts):
    page.goto(f"/?{urlencode(texts)}")


def locate_field(page, name):
    return page.locator(f"[data-field={name}]:not([type=range])").first


def assert_std_error(page, **design):
    expect(page.locator("#answer strong").first).to_have_text(f"{at.variance(**design).std_error:.3g}")


def open_tab(page, title):
    page.get_by_role("tab", name=title).click()
    expect(page.locator(f"#{title.lower()}[aria-busy=false] img")).to_be_visible()


def test_page_opens_on_published_example(page):
    open_page(page)
    for phrase in ("The true standard error is 0.054.", "really covers 97.9%", "its interval covers 53.2%"):
        expect(page.locator("#answer")).to_contain_text(phrase)
    expect(page.locator("#schemes .own")).to_contain_text("29.189")
    for name in ("ridge", "risk", "nonzero", "treatment_sd"):
        expect(locate_field(page, name)).to_be_hidden()
    for title in ("Inflation", "Coverage", "Penalty", "Power"):
        open_tab(page, title)


def test_page_calls_reproduce_results_and_url_keeps_fields(page, run):
    open_page(page, **PAPER, like="r-aipw")
    page.get_by_text("More options").click()
    for name, text in dict(ridge="Inf", clip="Auto", n="3,000", treated_share="30%").items():
        locate_field(page, name).fill(text)
    design = dict(PAPER, n=3000, like="r-aipw", ridge=float("inf"), clip="auto", treated_share=0.3)
    page.wait_for_url("**treated_share=30%25**")
    assert_std_error(page, **design)
    expect(page.get_by_label("Sample size (n) (slider)")).to_have_value("3000")
    command, call = page.locator("#calls code").all_inner_texts()[:2]
    assert json.loads(run(*shlex.split(command)[1:], "--json").stdout) == at.variance(**design).to_dict()
    assert eval(call, {"aipw_theory": at}) == at.variance(**design)
    page.reload()
    assert_std_error(page, **design)


def test_page_shows_error_and_suggestion_that_keeps_focus(page):
    open_page(page, **PAPER | {"p": 2000})
    expect(page.locator("#answer")).to_contain_text("Least squares has too few rows in each arm")
    suggestion = page.locator("#advice[aria-busy=false] button").first
    promised = re.search(r"standard error of ([\d.]+)", suggestion.inner_text())[1]
    suggestion.press("Enter")
    expect(page.locator("#answer strong").first).to_have_text(promised)
    expect(page.locator("#advice")).to_contain_text("Tried")
    expect(page.locator("#advice")).to_be_focused()
    for text, message in (("1", "“Sample size (n)” must be"), ("1e", "“Sample size (n)” must be a number")):
        locate_field(page, "n").fill(text)
        expect(page.locator("#answer")).to_contain_text(message)
        expect(page.locator("#inflation")).to_contain_text(message)


def test_advice_button_gives_stated_error(page):
    study = dict(n=2000, p=150, gamma=1, like="doubleml")
    open_page(page, **study, fold_sizes="2,1,1")
    first, *_ = find_improvement(study | {"fold_sizes": [2, 1, 1]})
    expect(page.locator("#advice")).to_contain_text(f"Gain: {first.gain}. Cost: {first.cost}.")
    page.locator("#advice button").first.click()
    promised = re.search(r"falls from \S+ to ([\d.]*\d)", first.gain)[1]
    expect(page.locator("#answer strong").first).to_have_text(promised)
    open_page(page, **study)
    open_tab(page, "Penalty")
    page.locator("#penalty button").click()
    assert_std_error(page, **study, ridge=at.tune(**study).recommended_ridge)


def test_collapsed_settings_are_listed_and_removable(page):
    study = dict(n=2000, p=150, gamma=0.1, treated_share=0.3)
    open_page(page, **study, like="doubleml", fold_sizes="0.6,0.3,0.1", effect_sd=2, normalize="true")
    expect(page.locator("summary")).to_have_text("More options (3 set)", use_inner_text=True)
    for name in ("Effect sd: 2", "Normalised weights: yes"):
        page.get_by_role("button", name=f"Remove {name}").click()
    expect(page.locator("#answer strong").first).to_have_text("0.359")
    expect(page.locator("#schemes .own")).to_contain_text("0.3587")  # and not the line of three equal folds


def test_typed_values_survive_arrow_keys_in_every_select(page):
    typed = dict(n=2000, p=50, gamma=1, treated_share=0.3, sigma0=2, sigma1=3, effect=0.1, folds=4, clip=0.05)
    open_page(page, **typed)
    assert_std_error(page, **typed)
    url = page.url
    for name in ("treatment_kind", "outcome_kind", "like", "score", "adjustment"):
        select = locate_field(page, name)
        for key in ("ArrowDown", "ArrowUp"):
            for _ in range(select.locator("option").count() - 1):
                select.press(key)
            expect(page.locator("#answer")).to_have_attribute("aria-busy", "false")
            assert (select.evaluate("(select) => select.selectedIndex") == 0) == (key == "ArrowUp")
            assert {name: locate_field(page, name).input_value() for name in typed} == format_fields(typed)
    expect(page).to_have_url(url)
    assert_std_error(page, **typed)


def test_advised_settings_apply_only_to_their_software(page):
    open_page(page, **PAPER)
    page.get_by_role("button", name="Use no cross-fitting").click()
    locate_field(page, "like").select_option("r-aipw")
    assert_std_error(page, **PAPER, like="r-aipw")
    expect(locate_field(page, "folds")).to_have_attribute("placeholder", "10")
    locate_field(page, "like").select_option("")
    assert_std_error(page, **PAPER, scheme="none")


def test_unsupported_pair_is_named_and_not_switched(page):
    study = dict(n=500, p=100, gamma=1, like="doubleml")
    open_page(page, **study, clip=0.1)
    locate_field(page, "outcome_kind").select_option("binary")
    expect(locate_field(page, "risk")).to_be_visible()
    assert_std_error(page, **study, clip=0.1, risk=0.2)
    locate_field(page, "treatment_kind").select_option("continuous")
    expect(page.locator("#answer")).to_contain_text("treatment with a binary outcome is unsupported")
    expect(locate_field(page, "outcome_kind")).to_have_value("binary")
    for name in ("a continuous outcome", "the partially linear model"):
        page.locator("#answer[aria-busy=false]").get_by_role("button", name=name).click()
    assert_std_error(page, **study, score="partially-linear", treatment_sd=1)
    expect(locate_field(page, "treated_share")).to_be_hidden()


def test_defaults_are_marked_until_typed(page):
    page.set_viewport_size({"width": 390, "height": 500})
    open_page(page, n=500, p=200, like="doubleml", adjustment="lasso")
    page.locator(".defaults").get_by_text("Treatment signal (gamma): 0.1").click()
    expect(locate_field(page, "gamma")).to_be_in_viewport()
    page.keyboard.type("0.1")
    expect(page.locator(".defaults")).not_to_contain_text("gamma")
    expect(page.locator(".defaults")).to_contain_text("Confounders (sparsity): 10")


def test_back_and_reload_keep_the_open_tab(page):
    open_page(page, **PAPER)
    page.get_by_role("tab", name="Power").click()
    locate_field(page, "like").select_option("doubleml")
    page.wait_for_url("**like=doubleml**tab=power")
    page.reload()
    expect(page.locator("#power")).to_be_visible()
    page.get_by_role("tab", name="Coverage").click()
    page.go_back()
    expect(locate_field(page, "like")).to_have_value("")
    expect(page.locator("#power")).to_be_visible()
    assert_std_error(page, **PAPER)


def test_correlated_lasso_follows_its_grid(page):
    study = dict(n=200, p=12, gamma=1, folds=2, correlation=0.5, nonzero=2, outcome_sd=1, confounding=1)
    result = at.variance(**study, lasso="auto", outcome_lasso="auto")
    fine, coarse = (f"{item.plug_in_coverage:.1%}" for item in (result, result.other_grid))
    assert fine != coarse
    open_page(page, **study, adjustment="lasso")
    expect(page.locator("#answer strong").last).to_have_text(fine)
    expect(page.locator("#answer")).to_contain_text("Monte Carlo error")
    locate_field(page, "lasso_grid").select_option(index=1)
    expect(page.locator("#answer strong").last).to_have_text(coarse)
    expect(page.locator("#grid strong")).to_have_text(fine)


def test_lasso_is_selectable_and_suggested_and_leads_with_bias(page):
    study = dict(n=500, p=200, gamma=1, like="doubleml")
    lasso = dict(lasso="auto", outcome_lasso="auto", nonzero=10, outcome_sd=1, confounding=1)
    result = at.variance(**study, **lasso)
    lead = [f"{result.bias:.3g}", f"{result.rmse:.3g}", f"{result.plug_in_coverage:.1%}"]
    open_page(page, **study)
    page.get_by_role("button", name="the lasso").click()
    expect(page.locator("#answer strong")).to_have_text(lead)
    expect(page.locator("#schemes .own")).to_contain_text(lead[2])
    expect(locate_field(page, "nonzero")).to_be_visible()
    open_tab(page, "Coverage")
    expect(page.locator("#coverage")).to_contain_text("true confounders")


def test_power_tab_states_rows_for_target_power(page):
    study = dict(p=250, gamma=1, like="doubleml")
    open_page(page, n=600, **study)
    page.get_by_role("tab", name="Power").click()
    shown, tab = page.locator("#power"), page.get_by_role("tabpanel")
    expect(shown).to_contain_text("Give an effect")
    tab.get_by_label("Effect to detect").fill("0.1")
    tab.get_by_label("Target power").fill("banana")
    expect(shown).to_contain_text("“Target power” must be a number")
    tab.get_by_label("Target power").fill("90%")
    needed = at.plan(**study, effect=0.1, power=0.9, limit_only=True).n
    expect(shown).to_contain_text(f"You need {needed:,} rows to detect an effect of 0.1 with 90% power.")
    expect(shown).to_contain_text("Your 600 are too few")
    shown.get_by_role("button").click()
    expect(shown).to_contain_text(f"Your {needed:,} give 90.0%.")


def test_design_effect_is_checked_against_cluster_size_after_reload(page):
    stored = STORED / "design-v3.json"
    open_page(page, **build_initial_fields({"design": stored}))
    page.get_by_role("tab", name="Power").click()
    result, tab = page.locator("#power"), page.get_by_role("tabpanel")
    expect(result).to_contain_text("Give an effect")
    tab.get_by_label("Effect to detect").fill("0.05")
    tab.get_by_label("Cluster size").fill("100")
    expect(result).to_contain_text("is for clusters of 20 rows, and “Cluster size” is 100")
    page.locator("#power[aria-busy=false] button").click()
    options = dict(effect=0.05, power=0.8, cluster_size=100, design_effect=3.081, limit_only=True)
    expect(result).to_contain_text(f"You need {at.plan(design=stored, **options).n:,} rows")
    page.reload()
    tab.get_by_label("Cluster size").fill("200")
    expect(result).to_contain_text("is for clusters of 100 rows")


def test_page_keeps_correlation_check_of_design_version_1(page):
    stored = json.loads((STORED / "design-v1.json").read_text("utf-8")) | {"correlated": True}
    open_page(page, **build_initial_fields({"design": stored}))
    assert_std_error(page, design=stored)
    expect(page.locator("#advice")).to_contain_text("No penalty was tried")
    page.get_by_role("tab", name="Penalty").click()
    guard = "A penalty depends on how the covariates are correlated"
    expect(page.locator("#penalty")).to_contain_text(guard)
    locate_field(page, "like").select_option("estimate")
    expect(page.locator("#answer")).to_contain_text(guard)
    locate_field(page, "correlation").fill("0.5")
    assert_std_error(page, design=stored, like="estimate", correlation=0.5)


def test_page_warns_of_unreliable_asymptotics(page):
    open_page(page, n=400, p=40, gamma=1)
    for part in ("#answer", "#schemes", "#inflation"):
        expect(page.locator(part)).to_contain_text("do not trust the asymptotic variance")


def test_url_values_stay_text_and_name_no_file(page, tmp_path):
    markup, out = '"><b id="injected">', tmp_path / "written.png"
    open_page(
        page, n=1000, p=10, gamma=markup, like=markup, clip=markup, design=STORED / "design-v1.json", out=out
    )
    expect(page.locator("#answer")).to_contain_text(markup)
    expect(locate_field(page, "gamma")).to_have_value(markup)
    assert page.locator("#injected").count() == 0
    assert "design" not in page.locator("#calls").inner_text()
    assert not out.exists()


def test_downloads_are_complete_and_record_design(page, run_json):
    def download_file(name):
        with page.expect_download() as download:
            page.locator(f"#{name}").click()
        return Path(download.value.path())

    def download_rows(name):
        return list(csv.DictReader(download_file(name).read_text("utf-8").splitlines()))

    open_page(page, **BIASED)
    open_tab(page, "Penalty")
    row = download_rows("penalty_csv")[60]
    assert float(row["mse"]) == pytest.approx(at.variance(**BIASED, ridge=float(row["ridge"])).rmse ** 2)
    assert run_json(row["design"].removeprefix("aipw-theory")) == at.variance(**BIASED).to_dict()
    with Image.open(download_file("penalty_png")) as picture:
        assert row["design"] in picture.info["Description"]
        inked = np.asarray(picture.convert("L")) < 255
    assert inked.any()
    assert inked.sum() == inked[1:-1, 1:-1].sum()  # nothing runs off an edge
    (own,) = (item for item in download_rows("schemes_csv") if item["scheme"] == "5-fold")
    assert (float(own["rmse"]), own["design"]) == (pytest.approx(at.variance(**BIASED).rmse), row["design"])


def test_page_works_by_keyboard_in_narrow_window(page):
    page.set_viewport_size({"width": 320, "height": 700})
    open_page(page, **BIASED)
    expect(page.locator("#inflation img")).to_be_visible()
    expect(page.locator("#schemes .own")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    is_cut = "(cell) => cell.scrollWidth > cell.clientWidth || cell.getBoundingClientRect().right > 320"
    assert not page.locator("#schemes td").evaluate_all(f"(cells) => cells.some({is_cut})")
    for key in ("Tab", "Tab", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator("#calls")).to_contain_text("--n 1900")
    page.get_by_role("tab", name="Inflation").press("ArrowRight")
    expect(page.locator("#coverage img")).to_be_visible()
    page.get_by_text("More options").click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


@pytest.mark.parametrize(
    ("label", "texts"), [("Covariates (p)", ["4000", "50"]), ("Target power", ["x", "0.9"])]
)
def test_focused_field_does_not_move_in_narrow_window(page, label, texts):
    def wait_until_rendered():
        expect(
            page.locator("main > .part[aria-busy=true], #schemes[aria-busy=true], #power[aria-busy=true]")
        ).to_have_count(0)

    page.set_viewport_size({"width": 390, "height": 700})
    open_page(page, **PAPER, tab="power")
    wait_until_rendered()
    field = page.get_by_role("textbox", name=label)
    field.evaluate("(field) => field.scrollIntoView({block: 'center'})")
    field.focus()
    top = field.bounding_box()["y"]
    for text in texts:
        field.fill(text)
        wait_until_rendered()
        assert field.bounding_box()["y"] == pytest.approx(top, abs=1)

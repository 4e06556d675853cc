"""Ordinary columns that resemble a data error are accepted, and the errors that they resemble are not."""

import numpy as np
import pandas as pd
import pyarrow
import pytest

from aipw_theory.io.text_reader import MAX_FIXED_EFFECTS

ROWS = np.arange(120)


@pytest.mark.parametrize("name", ["x", "y"])
@pytest.mark.parametrize(
    "levels",
    [
        (9, 19, 29, 49, 99),
        (9, 19, 29, 99),
        (199, 299, 499, 999),
        (99, 199, 249),
        (4.99, 9.99, 19.99, 99.99),
        (10, 25, 50, 99),
        (-1, 0, 1),
        (-2, -1, 0, 1),
    ],
)
def test_discrete_levels_are_not_missing_codes(study, read, name, levels):
    values = np.random.default_rng(0).choice(levels, 120)
    assert read(study.assign(**{name: values}))[name] == values.tolist()


@pytest.mark.parametrize(
    ("levels", "code"), [((1, 2, 3, 4, 5), 9), ((10, 25, 50), 999), ((9, 19, 29), 9999), ((9, 19, 29), -9)]
)
def test_missing_code_among_discrete_levels_raises(study, get_suggestions, levels, code):
    values = np.where(ROWS < 6, code, np.random.default_rng(0).choice(levels, 120))
    get_suggestions(study.assign(x=values), f"'x' has {code} in 6")


@pytest.mark.parametrize("name", ["x", "y"])
@pytest.mark.parametrize("mean", [0.1, 0.3, 1])
def test_count_with_one_outlier_is_accepted(study, read, name, mean):
    for seed in range(5):
        values = np.append(8, np.random.default_rng(seed).poisson(mean, 119))
        assert read(study.assign(**{name: values}))[name] == values.tolist()


@pytest.mark.parametrize(
    "labels",
    [
        ("1", "1a", "2", "2b"),
        ("1a", "2a", "1b", "2b"),
        ("0", "1", "2", "3+"),
        ("0", "1", "2", "3-5"),
        ("9", "10", "11", "other"),
        ("<1", "1", "2", "3 or more"),
        ("<9years", "12years", "13-15years", "16years"),
        ("5 mg", "10 mg", "20 mg", "40 mg"),
        ("Jan-2018", "Feb-2018", "Mar-2018", "Apr-2018"),
    ],
)
def test_few_labels_with_digits_are_categories(study, read, labels):
    values = np.array(labels)[ROWS % 4]
    columns = read(study.assign(site=values))
    assert columns[f"site={max(labels)}"] == (values == max(labels)).tolist()
    assert len(columns) == 7


@pytest.mark.parametrize("word", ["unknown", "Refused", "don't know", "n.a.", "?", "#DIV/0!"])
def test_missing_value_word_among_few_numbers_raises(study, get_suggestions, word):
    assert "missing" in get_suggestions(
        study.assign(x=np.array(["1", "2", "3", word])[ROWS % 4]), "plain numbers"
    )


def test_labels_that_start_with_a_number_have_no_unit(study, read):
    plots = [f"{1988 + i % 3}{'FPQ'[i % 15 // 5]}{i % 5}" for i in ROWS]
    assert len(read(study.assign(site=plots))) == 4 + 14


def test_few_numbers_in_scientific_notation_stay_numeric(study, read):
    assert read(study.assign(x=np.array(["1e-3", "2E5", "4"])[ROWS % 3]))["x"][:3] == [0.001, 200_000, 4]


@pytest.mark.parametrize("arrow_type", [pyarrow.string(), pyarrow.large_string()])
def test_arrow_backed_text_is_categorical(study, read, arrow_type):
    site = pd.arrays.ArrowExtensionArray(pyarrow.array(study.site.tolist(), arrow_type))
    assert read(study.assign(site=site)) == read(study)


@pytest.mark.slow
def test_category_named_total_keeps_its_rows(study, read):
    assert len(read(study.assign(site=[*["Shell", "BP"] * 59, "BP", "Total"]))["y"]) == 120
    for seed in range(25):
        rng = np.random.default_rng(seed)
        site = rng.choice(["Total", "average", "partial"], 120)
        assert len(read(study[["a"]].assign(site=site, y=rng.normal(size=120).round(1)))["y"]) == 120


def test_unverifiable_total_in_last_row_raises(study, get_suggestions):
    total = pd.DataFrame([dict(age=9000, site="Total", x=50, a=1, y=70)])
    get_suggestions(pd.concat([study, total], ignore_index=True), "row 120 looks like totals")


@pytest.mark.parametrize(("name", "values"), [("year", 1900 + ROWS), ("t", ROWS), ("population", ROWS**2)])
def test_time_and_sorted_measurement_are_not_row_numbers(study, read, name, values):
    assert read(study.assign(**{name: values}))[name] == values.tolist()


def test_very_many_levels_are_not_suggested_as_dummies(study, get_suggestions):
    table = pd.concat([study] * 20, ignore_index=True)
    for level_count, is_suggested in ((MAX_FIXED_EFFECTS, True), (MAX_FIXED_EFFECTS + 1, False)):
        firms = [f"f{i % level_count}" for i in table.index]
        assert (
            "categorical" in get_suggestions(table.assign(firm=firms), "different values")
        ) == is_suggested

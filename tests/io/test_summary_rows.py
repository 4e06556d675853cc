"""Totals, means and further headers never count as observations."""

import numpy as np
import pandas as pd
import pytest

from aipw_theory.exceptions import InputError


@pytest.fixture
def sheet(study):
    return study.sort_values(["a", "site"]).assign(id=[f"p{i}" for i in range(120)]).reset_index(drop=True)


def add_summary_rows(sheet, by, statistic, label, where="below"):
    """Return the sheet with a row of `statistic` for each group."""
    parts, last = [], []
    for _, rows in sheet.groupby(by):
        row = {**rows[["age", "x", "y"]].agg(statistic).round(2), "a": rows.a.iloc[0], "id": label}
        summary = pd.DataFrame([row | {"site": rows.site.iloc[0]}])
        parts += {"below": [rows, summary], "above": [summary, rows], "last": [rows]}[where]
        last += [summary] if where == "last" else []
    return pd.concat(parts + last, ignore_index=True)[list(sheet)]


LAYOUTS = [
    (["a"], "below"),
    (["a"], "above"),
    (["a"], "last"),
    (["a", "site"], "below"),
    (["a", "site"], "above"),
]


@pytest.mark.parametrize(("by", "where"), LAYOUTS)
@pytest.mark.parametrize(
    ("statistic", "label"), [("sum", "Subtotal"), ("mean", "Group average:"), ("median", "Median")]
)
def test_reader_drops_labelled_summary_rows(sheet, read, tmp_path, by, where, statistic, label):
    add_summary_rows(sheet, by, statistic, label, where).to_csv(tmp_path / "t.csv", index=False)
    assert read(tmp_path / "t.csv") == read(sheet)


@pytest.mark.parametrize(
    ("by", "where", "statistic"),
    [*((*layout, how) for layout in LAYOUTS[:3] for how in ("sum", "mean")), (*LAYOUTS[3], "sum")],
)
def test_reader_raises_for_unlabelled_summary_rows(sheet, read, by, where, statistic):
    with pytest.raises(InputError, match="looks like totals"):
        read(add_summary_rows(sheet, by, statistic, "", where).drop(columns="id"))


def test_reader_raises_for_unverifiable_summary(sheet, read):
    rows = [sheet[["age", "x", "a", "y"]].agg(how).to_frame().T.assign(id=how) for how in ("mean", "std")]
    with pytest.raises(InputError, match="row 121 looks like totals"):
        read(pd.concat([sheet, *rows], ignore_index=True))


@pytest.mark.slow
def test_reader_keeps_observations_with_summary_labels(study, read):
    for names in (["poor", "average", "good"], ["total knee", "partial knee", "hip"], ["ND", "SD", "MN"]):
        for seed in range(10):
            sites = np.random.default_rng(seed).choice(names, 120)
            assert len(read(study.assign(site=sites))["y"]) == 120


@pytest.mark.parametrize(
    "further",
    [
        [
            '"Your age,\nin years",Town?,Score 1,Arm,Rating',
            ",".join(f'"{{""ImportId"":""QID{i}""}}"' for i in range(5)),
        ],
        ["Open-Ended Response,Response,Open-Ended Response,,Response"],
        ["(years),,mg/l,,kg"],
    ],
)
def test_reader_drops_extra_headers(study, read, tmp_path, further):
    header, *rows = study.to_csv(index=False).splitlines()
    (path := tmp_path / "t.csv").write_text(
        "\n".join([header, *further, *rows[:60], header, *rows[60:]]), "utf-8"
    )
    assert read(path) == read(pd.read_csv(path)) == read(study)


def test_reader_keeps_first_observation_without_numbers(study, get_suggestions):
    worded = study.assign(a=np.where(study.a, "yes", "no")).astype(object)
    worded.loc[0, ["age", "x", "y"]] = "refused"
    get_suggestions(worded, "'refused' at row 0")


def test_reader_keeps_state_labelled_sd(study, read):
    middle = study[["age", "x", "y"]].mean().round(2).to_frame().T.assign(a=1, site="SD")
    assert len(read(pd.concat([study[:60], middle, study[60:]]))["y"]) == 121

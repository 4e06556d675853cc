"""Which rows are kept, and where they were in the input."""

import numpy as np
import pandas as pd
import pytest

from aipw_theory.exceptions import InputError
from aipw_theory.io.table_config import parse_table_options
from aipw_theory.preprocessing import selection

ROLES = dict(treatment="a", outcome="y")
TRIAL = pd.DataFrame(
    dict(
        a=["low", "high", None, "none", "high", "none", "low"],
        y=["Yes", "no", None, "No", "yes", "yes", None],
        x=[0.5, 1.5, None, 2.5, None, 3.5, 4.5],
    ),
    index=list("pqrstuv"),
)


def select_table(source, given):
    return selection.select_data(source, parse_table_options(given, ("cluster", "weights", "frequency")))


def test_select_drops_other_arms_and_keeps_positions():
    result = select_table(TRIAL, ROLES | dict(treated_value="High", control_value="none", drop_missing=True))
    assert (result.other_arms, len(result.incomplete), result.missing) == (2, 1, {"x": 1})
    assert result.index[result.positions].tolist() == ["q", "s", "u"]
    assert result.assignment.treated.tolist() == [True, False, False]
    assert np.array_equal(result.get_outcome(), [0, 0, 1])
    assert result.list_unit_labels(None) == ["q", "s", "u", "t", "p", "v"]


def test_select_suggests_contrast_among_several_arms():
    given = ROLES | dict(treated_value="low", drop_missing=True)
    with pytest.raises(InputError, match="control_value") as caught:
        _ = select_table(TRIAL, given).assignment
    assert select_table(TRIAL, given | caught.value.ways_out[0].options).assignment.treated_value == "low"


@pytest.mark.parametrize("option", ["categorical", "covariates", "numeric"])
def test_select_keeps_declared_cluster_as_covariate(study, read, tmp_path, option):
    written = np.array(["1", "01", "2", "3"])[study.index % 4]
    study.assign(town=written).to_csv(path := tmp_path / "t.csv", index=False)
    assert read(path, cluster="town") == read(study)
    given = {"cluster": ["town", "site"], option: ["town"]}
    columns = read(path, **given)
    if option == "categorical":
        assert columns["town=1"] == (written == "1").tolist()
    else:
        assert columns["town"] == written.astype(float).tolist()
    groups = select_table(path, ROLES | given).encode_groups(["town", "site"])
    assert groups.tolist() == study.groupby([written, "site"]).ngroup().tolist()


def test_select_applies_or_rejects_each_column_option(study, read):
    assert read(study, covariates=["x"], categorical=["site"], numeric=["age"]) == read(study)
    for option, column, beside in [
        ("categorical", "site", dict(exclude=["site"])),
        ("numeric", "age", dict(exclude=["age"])),
        ("categorical", "a", {}),
        ("categorical", "y", {}),
        ("categorical", "age", dict(weights="age")),
    ]:
        with pytest.raises(InputError, match=f"'{column}'.*`{option}`"):
            read(study, **{option: [column]}, **beside)


def test_suggestions_keep_options_and_remove_conflicts(study, read, get_suggestions):
    grouped = study.assign(school_id=study.index % 9 + 9 * study.a)
    assert get_suggestions(grouped, "school_id", cluster="site")["cluster"] == {
        "cluster": ["site", "school_id"]
    }
    with pytest.raises(InputError, match="firm_id") as caught:
        read(study.assign(firm_id=study.index % 9))
    assert caught.value.ways_out[0].options == {"cluster": ["firm_id"], "categorical": ["firm_id"]}
    copied = study.assign(again=study.a + 1)
    suggestions = get_suggestions(
        copied, "'again' is the treatment", categorical=["site", "again"], exclude=["x"]
    )
    assert read(copied, **suggestions["exclude"]) == read(study, exclude=["x"])
    with pytest.raises(InputError, match="frequency='fweight'"):
        select_table(study.assign(fweight=study.age), ROLES)


def test_take_rows_drops_and_repeats():
    given = ROLES | dict(treated_value="high", control_value="none", drop_missing=True, cluster="g")
    result = select_table(TRIAL.assign(g=list("ABCDEFG")), given).take_rows(np.array([2, 2, 0]))
    assert result.index[result.positions].tolist() == ["u", "u", "q"]
    assert (result.get_outcome().tolist(), result.encode_groups(["g"]).tolist()) == ([1, 1, 0], [1, 1, 0])


def test_encode_groups_accepts_duplicate_rows(study):
    result = select_table(pd.concat([study, study]), ROLES | dict(cluster=list(study), covariates=["x"]))
    first, second = result.encode_groups(list(study)).reshape(2, -1)
    assert (result.covariate_columns, len(set(first)), first.tolist()) == (["x"], 120, second.tolist())

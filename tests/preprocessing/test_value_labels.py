"""A labelled column keeps its codes, and a label that is an ID stays exact."""

import numpy as np
import pandas as pd
import polars
import pyarrow
import pyreadstat
import pytest

from aipw_theory.exceptions import InputError
from aipw_theory.io.table_config import parse_table_options
from aipw_theory.preprocessing.selection import select_data

ROWS = np.arange(120)


@pytest.fixture(params=["sav", "dta"])
def saved(request, tmp_path):
    def write_file(frame, **labels):
        path = tmp_path / f"t.{request.param}"
        getattr(pyreadstat, f"write_{request.param}")(frame, path, variable_value_labels=labels)
        return path

    return write_file


def select_table(source, **options):
    return select_data(source, parse_table_options(dict(treatment="a", outcome="y") | options))


def test_value_labels_keep_codes_distinct(study, read, saved):
    coded = study.assign(site=ROWS % 6)
    path = saved(coded, site={0: "EU", 1: "NA", 2: "other", 3: "other", 4: " ", 5: "0"})
    result = read(path)
    assert list(result.values()) == list(read(coded, categorical=["site"]).values())
    assert list(result)[1:6] == ["site=NA", "site=other (2)", "site=other (3)", "site=(4)", "site=0 (5)"]
    assert select_table(path, cluster="site").encode_groups(["site"]).tolist() == coded.site.tolist()


def test_options_take_a_code_or_a_label(study, read, saved):
    coded = study.assign(a=study.a + 1, age=study.age.mask(ROWS < 3, 98))
    path = saved(coded, a={1: "usual care", 2: "drug"}, age={98: "Refused"})
    for treated, missing in (("drug", "refused"), (2, "98"), ("2.0", "age=Refused")):
        assert read(path, treated_value=treated, missing=[missing], drop_missing=True) == read(study[3:])
    assert select_table(path, treated_value=2, numeric=["age"]).assignment.treated_value == "drug"


def test_value_labels_identify_treated_unless_codes_disagree(study, read, get_suggestions, saved):
    assert read(saved(study.assign(a=2 - study.a), a={1: "Yes", 2: "No"})) == read(study)
    path = saved(study.assign(a=1 - study.a), a={0: "treated", 1: "control"})
    get_suggestions(path, "Say which is treated")
    assert read(path, treated_value="treated") == read(study)
    path = saved(study, a={0: "1", 1: "2"})
    get_suggestions(path, "fits several codes", treated_value=1)
    assert read(path, treated_value="1 (0)") == read(study.assign(a=1 - study.a))


def test_value_labels_encode_outcome(study, read, read_with_suggestion, saved):
    died = study.assign(y=(study.y > 0).astype(int))
    assert read(saved(died, y={0: "yes", 1: "no"}), outcome="Y") == read(died)
    assert read(saved(died.assign(y=2 - died.y), y={1: "yes", 2: "no"})) == read(died)
    assert read_with_suggestion(
        saved(died.assign(y=1 + died.y), y={1: "alive", 2: "dead"}), "the event"
    ) == read(died)
    unsure = died.assign(y=(2 - died.y).mask(ROWS < 4, 3))
    assert read_with_suggestion(saved(unsure, y={1: "yes", 2: "no", 3: "unsure"}), "more than two") == read(
        died[4:]
    )


@pytest.mark.parametrize("name", ["x", "y"])
@pytest.mark.parametrize(
    ("values", "labels", "unanswered"),
    [
        (1 + ROWS % 5, {1: "not at all", 5: "very much"}, []),
        (1 + ROWS % 9, {1: "left", 5: "centre", 9: "right"}, []),
        (ROWS % 7 - 3, {-3: "much worse", 3: "much better"}, []),
        (np.minimum(20 + ROWS * 7 % 80, 89), {89: "89 or older"}, []),
        (np.r_[98, 99, np.minimum(20 + ROWS[2:] * 7 % 80, 89)], {89: "89+", 98: "DK", 99: "NA"}, [0, 1]),
        (np.r_[8, -1, 1 + ROWS[2:] % 5], {1: "low", 5: "high", 8: "DK", -1: "skipped"}, [0, 1]),
    ],
)
def test_first_suggestion_keeps_scale_ends(
    study, read, read_with_suggestion, saved, name, values, labels, unanswered
):
    scaled = study.assign(**{name: values})
    assert read_with_suggestion(saved(scaled, **{name: labels}), "labelled codes") == read(
        scaled.drop(unanswered)
    )


def test_long_ids_stay_exact_beside_a_missing_one(study, tmp_path):
    ids = [None, *(2**60 + int(i) % 40 for i in ROWS[1:])]
    arrow = pyarrow.Table.from_pandas(study).append_column("town", pyarrow.array(ids))
    polars.from_arrow(arrow).write_parquet(tmp_path / "t.parquet")
    polars.from_arrow(arrow).write_csv(tmp_path / "t.csv")
    frames = [study.assign(town=pd.array(ids, dtype)) for dtype in ("Int64", "int64[pyarrow]", object)]
    coded = study.assign(town=[-1, *ids[1:]])
    for source in (arrow, polars.from_arrow(arrow), *tmp_path.iterdir(), *frames, coded):
        result = select_table(source, cluster="town", drop_missing=True, missing=["town=-1"])
        assert result.encode_groups(["town"]).tolist() == (ROWS[1:] % 40).tolist()
    for rounded in (np.array(ids, dtype=float), [f"1.1529{i % 4}E+18" for i in ROWS]):
        with pytest.raises(InputError, match="stored rounded"):
            select_table(study.assign(town=rounded), cluster="town", drop_missing=True)

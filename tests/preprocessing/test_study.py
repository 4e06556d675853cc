import numpy as np
import pandas as pd
import pytest

from aipw_theory.inference.config import resolve_analysis_config
from aipw_theory.inference.loading import load_study
from aipw_theory.io.table_config import parse_table_options
from tests.inference.cases import estimate, flatten_report, is_near, make_study


def test_build_study_keeps_difference_of_near_collinear_times():
    rng = np.random.default_rng(0)
    start, length = np.rint(rng.normal(1.7e9, 3e7, 2000)), rng.integers(25, 71, 2000)
    table = make_study(0, 2000, 2).assign(start=start, end=start + length, minutes=start / 60)
    table["a"] = rng.logistic(size=2000) < (length - 47) / 13
    table["y"] = length / 10 + rng.standard_normal(2000)
    result = estimate(table, numeric=["start", "end", "minutes"])
    assert result.dropped_columns == {"minutes": "collinear"}
    assert is_near(result, 0)
    with_length = estimate(table.assign(length=length), numeric=["start", "end", "minutes"])
    assert set(with_length.dropped_columns) in ({"minutes", "end"}, {"minutes", "start"})
    assert with_length.ate == pytest.approx(result.ate, abs=1e-3)


def test_build_study_keeps_more_covariates_than_rows():
    loaded = load_study(
        make_study(0, 30, 50).assign(one=1.0),
        parse_table_options(dict(treatment="a", outcome="y")),
        resolve_analysis_config({}),
    )
    assert (len(loaded.names), loaded.fields["dropped_columns"]) == (50, {"one": "constant"})


def test_estimate_drops_and_counts_subtotal_in_long_table():
    table = make_study(0, 3000, 3).assign(y=lambda t: t.y + 5, note="ok")
    subtotal = table[:1500].sum(numeric_only=True).to_frame().T.assign(note="Subtotal")
    result = estimate(pd.concat([table[:1500], subtotal, table[1500:]], ignore_index=True), exclude="note")
    assert result.ate == pytest.approx(estimate(table, exclude="note").ate)
    assert "Left out 1 rows of totals" in flatten_report(result)


def test_report_describes_imputed_covariates():
    table = make_study()
    result = estimate(table.assign(x1=table.x1.mask(table.index < 70)), missing_as_level=True)
    assert (result.n, result.filled) == (600, {"x1": 70})
    assert "x1 70" in flatten_report(result)
    assert "did not also drive the treatment" in flatten_report(result)

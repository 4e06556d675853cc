import csv

import pandas as pd
import pytest

import aipw_theory as at
from aipw_theory import plots
from tests.inference.cases import estimate, make_study


def test_write_rows_escapes_formula_labels(tmp_path):
    labels = ["=1+1", "@sum", "-x", 'a,"b"\nc', *(f"r{i}" for i in range(596))]
    result = estimate(make_study().set_axis(pd.Index(labels, name="+id")), out=tmp_path / "rows.csv")
    with open(tmp_path / "rows.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header[:4] == ["'+id", "treated", "propensity", "weight"]
    assert [row[0] for row in rows[:5]] == ["'=1+1", "'@sum", "'-x", labels[3], "r0"]
    assert [float(row[3]) for row in rows] == result.rows.weight.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"estimand": "att", "ridge": float("inf")}, {"scheme": "single-split"}]
)
def test_plot_estimate_shows_column_names_verbatim(tmp_path, options):
    name = r"$\bad{$ <b>&"
    result = estimate(make_study().rename(columns={"x0": name}), out=tmp_path / "work.svg", **options)
    assert "<b>" not in (tmp_path / "work.svg").read_text()
    panels = plots.plot_estimate(result).figure.axes
    assert [ax.get_title() for ax in panels] == ["Overlap", "Weights", "Balance"]
    assert name in [label.get_text() for label in panels[2].get_yticklabels()]


def test_out_does_not_overwrite_input(tmp_path):
    make_study().to_csv(path := tmp_path / "study.csv", index=False)
    with pytest.raises(at.InputError, match="the input itself"):
        estimate(path, out=path)

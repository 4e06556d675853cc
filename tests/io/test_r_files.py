"""R's files give the numbers that were saved in them."""

from pathlib import Path

import numpy as np
import pytest
import rdata

import aipw_theory as at
from aipw_theory.options import parse_parameter_docs


@pytest.mark.parametrize("name", ["t.rds", "t.rda", "t.RData"])
def test_r_file_round_trip(study, read, tmp_path, name):
    table = study.astype({"site": "category"}).set_axis(range(1, 121))
    table.columns = table.columns.astype(object)
    if name == "t.rds":
        rdata.write_rds(tmp_path / name, table)
    else:
        rdata.write_rda(tmp_path / name, {"study": table, "seed": 1})
    assert read(tmp_path / name) == read(study)


def test_sheet_selects_among_data_frames(study, read, get_suggestions, tmp_path):
    table = study.astype({"site": "category"})
    rdata.write_rda(path := tmp_path / "t.rda", {"all": table, "pilot": table[:50]})
    get_suggestions(path, "it has 'all', 'pilot'")
    assert read(path, sheet="pilot") == read(study[:50])


def test_sheet_help_mentions_r_data_frames():
    assert "data frame of an R file" in parse_parameter_docs(at.estimate)["sheet"]


def test_r_file_without_data_frame_raises(get_suggestions, tmp_path):
    rdata.write_rds(tmp_path / "t.rds", np.arange(3))
    get_suggestions(tmp_path / "t.rds", "holds no table")
    (tmp_path / "t.rda").write_text("a,y,x\n")
    get_suggestions(tmp_path / "t.rda", "Cannot read")


def test_workspace_written_by_r(read, read_with_suggestion):
    """The expected values are the formulas of data/write_workspace.R."""
    i = np.arange(1, 25)
    columns = read_with_suggestion(
        Path(__file__).parent / "data/workspace.RData", "'visit' holds dates", drop_missing=True
    )
    i = i[i % 3 != 2]
    expected = {
        **{"a": i % 2, "y": np.sin(i), "site=Genève": i % 3 == 0, "visit": i**2 - 1},
        **{"region=north": i < 9, "region=west": i >= 18, "basis[0]": np.cos(i), "basis[1]": np.cos(2 * i)},
    }
    assert columns == {name: pytest.approx(values * 1.0, abs=1e-8) for name, values in expected.items()}

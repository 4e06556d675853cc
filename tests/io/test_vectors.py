"""A column of vectors equals the same numbers in separate columns."""

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest

VECTORS = np.random.default_rng(0).normal(size=(120, 3)).round(4)


@pytest.fixture
def expanded(study):
    return study.assign(**{f"v[{i}]": VECTORS[:, i] for i in range(3)})


@pytest.mark.parametrize(
    "convert",
    [np.array, list, tuple, str, lambda v: str(v.tolist()), lambda v: str(tuple(v.tolist()))],
)
def test_vector_cells_are_expanded(study, expanded, read, convert):
    assert read(study.assign(v=[convert(vector) for vector in VECTORS])) == read(expanded)


def test_list_columns_of_files_and_other_libraries_are_expanded(study, expanded, read, tmp_path):
    table = study.assign(v=VECTORS.tolist())
    table.to_parquet(tmp_path / "t.parquet")
    table.to_csv(tmp_path / "t.csv", index=False)
    arrow = pyarrow.Table.from_pandas(table)
    fixed_size = polars.from_pandas(study).with_columns(v=polars.Series(VECTORS))
    arrow_backed = arrow.to_pandas(types_mapper=pd.ArrowDtype)
    for source in (tmp_path / "t.parquet", tmp_path / "t.csv", arrow, arrow_backed, fixed_size):
        assert read(source) == read(expanded)


def test_options_name_the_vector_or_its_elements(study, expanded, read):
    table = study.assign(v=list(VECTORS))
    assert read(table, exclude=["v"]) == read(study)
    assert read(table, covariates=["v"]) == read(expanded, covariates=["v[0]", "v[1]", "v[2]"])
    for options in (dict(exclude=["v[1]"]), dict(covariates=["v[1]", "x"]), dict(covariates=["x"])):
        assert read(table, **options) == read(expanded, **options)


def test_vector_named_like_an_identifier_is_a_covariate(study, read):
    assert read(study.assign(user_id=list(VECTORS)))["user_id[2]"] == VECTORS[:, 2].tolist()


def test_missing_vector_is_a_missing_value(study, expanded, read, read_with_suggestion):
    assert read_with_suggestion(study.assign(v=[None, *VECTORS[1:]]), "1 of 120 rows") == read(expanded[1:])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*VECTORS[:7], [1.0], *VECTORS[8:]], "vectors of lengths 1 to 3.*row 7"),
        ([["red", "blue"]] * 120, "vectors that are not all numbers"),
        ([{"height": i} for i in range(120)], "vectors that are not all numbers"),
        ([f"[{i} 2 ... 4]" for i in range(120)], "vectors that are not all numbers"),
    ],
)
def test_unusable_vectors_are_named(study, read, read_with_suggestion, cells, message):
    assert read_with_suggestion(study.assign(v=cells), f"'v' holds {message}") == read(study)


@pytest.mark.parametrize("options", [dict(outcome="v"), dict(cluster="v"), dict(categorical=["v"])])
def test_vector_in_a_scalar_role_raises(study, get_suggestions, options):
    get_suggestions(study.assign(v=list(VECTORS)), "'v' holds vectors", **options)


def test_intervals_stay_categorical(study, read):
    assert "site=[6,10]" in read(study.assign(site=["[0,5]", "[6,10]"] * 60))

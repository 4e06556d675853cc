import numpy as np
import pandas as pd
import pytest

import aipw_theory as at
from benchmarks.studies.base import draw_study

COLUMNS = dict(treatment="a", outcome="y")


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return (
        draw_study(rng, 200, 2)
        .round(4)
        .assign(income=rng.integers(900, 90_000, 200), région=rng.choice(["None", "east", "north, far"], 200))
    )


def estimate_effect(source, **options):
    result = at.estimate(source, **COLUMNS, **options)
    return pytest.approx((result.ate, result.std_error, result.n, result.p), rel=1e-9)


def format_csv(table, **options):
    return table.to_csv(**{"index": False, "lineterminator": "\n", **options})


SAVED_AS = {
    "clean": format_csv,
    "tabs": lambda t: format_csv(t, sep="\t"),
    "semicolons": lambda t: format_csv(t, sep=";"),
    "decimal commas": lambda t: format_csv(t, sep=";", decimal=","),
    "quoted decimal commas": lambda t: format_csv(t, decimal=","),
    "byte-order mark": lambda t: "\ufeff" + format_csv(t),
    "CRLF": lambda t: format_csv(t, lineterminator="\r\n"),
    "CR": lambda t: format_csv(t, lineterminator="\r"),
    "title": lambda t: (
        'The effect of a on y in 12" pots\nExported 2024-01-31;;;\n\n' + format_csv(t, sep=";", decimal=",")
    ),
    "Excel's separator line": lambda t: "sep=;\n" + format_csv(t, sep=";"),
    "empty rows": lambda t: format_csv(t).replace("\n", "\n\n,,,,,\n  \n", 3) + "\n\n",
    "trailing separators": lambda t: format_csv(t).replace("\n", ",,\n"),
    "spaces": lambda t: format_csv(t.assign(région=t.région + " "), sep=";").replace(";", " ; "),
    "header in capitals": lambda t: format_csv(t.rename(columns=str.upper)),
    "typographic minus": lambda t: format_csv(t).replace("-", "\N{MINUS SIGN}"),
    "full-width letters": lambda t: format_csv(t).replace("east", "\uff45ast", 1),
    "all quoted": lambda t: format_csv(t, quoting=1),
    "row numbers": lambda t: format_csv(t, index=True),
    "row names without a header": lambda t: format_csv(t, index=True, index_label=False),
    "R's write.table": lambda t: format_csv(t, sep=" ", index=True, index_label=False, quoting=2),
    "a name over two lines": lambda t: format_csv(t.rename(columns={"x0": "x0\n(kg)"})),
    "digits grouped by spaces": lambda t: format_csv(
        t.assign(income=[f"{v:_}".replace("_", "\u202f") for v in t.income])
    ),
    "a row of totals": lambda t: format_csv(t) + ",".join(["", "", "", "", str(t.income.sum()), "Total"]),
    "WAHR and FALSCH": lambda t: format_csv(t.assign(a=np.where(t.a, "WAHR", "FALSCH"))),
    "Control and Treatment": lambda t: format_csv(t.assign(a=np.where(t.a, "Treatment", "Control"))),
    "an ID": lambda t: format_csv(t.assign(patient_id=[f"P{i:04}" for i in range(200)])),
    "yes and no": lambda t: format_csv(t.assign(a=np.where(t.a, ["Yes", "yes "] * 100, "NO"))),
    "true and false": lambda t: format_csv(t.assign(a=t.a == 1)),
    "1.0 and 0.0": lambda t: format_csv(t.assign(a=t.a * 1.0)),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_estimate_is_invariant_to_csv_dialect(table, tmp_path, form):
    path = tmp_path / "study.csv"
    path.write_bytes(SAVED_AS[form](table).encode())
    assert estimate_effect(path).expected == estimate_effect(table)


@pytest.mark.slow
def test_estimate_is_invariant_to_column_types(table, tmp_path):
    table.to_parquet(tmp_path / "study.parquet")
    for source in (
        tmp_path / "study.parquet",
        table.convert_dtypes(),
        table.astype({"région": "category"}),
        table.astype(object),
    ):
        assert estimate_effect(source).expected == estimate_effect(table)


@pytest.mark.parametrize(
    ("save", "message", "options"),
    [
        (
            lambda t: format_csv(t.assign(income=t.income.map("{:,}".format))).encode(),
            "(?s)'income'.*thousands",
            dict(thousands=","),
        ),
        (
            lambda t: format_csv(
                t.assign(income=t.income.map("{:_}".format).str.replace("_", ".")), sep=";", decimal=","
            ).encode(),
            "(?s)'income'.*thousands",
            dict(thousands="."),
        ),
        (
            lambda t: format_csv(t.assign(a=np.where(t.a, "drug", "placebo"))).encode(),
            "treated_value",
            dict(treated_value="drug"),
        ),
        (lambda t: format_csv(t.assign(a=t.a + 1)).encode(), "treated_value", dict(treated_value="2")),
        (
            lambda t: format_csv(t.assign(note=[f"seen by {i}x" for i in range(200)])).encode(),
            "'note'.*row identifier",
            dict(exclude=["note"]),
        ),
    ],
)
def test_reader_suggests_option_for_ambiguous_file(table, tmp_path, save, message, options):
    path = tmp_path / "study.csv"
    path.write_bytes(save(table))
    with pytest.raises(at.InputError, match=message):
        at.estimate(path, **COLUMNS)
    assert estimate_effect(path, **options).expected == estimate_effect(table)


def test_reader_raises_for_ambiguous_decimal_mark(tmp_path):
    (tmp_path / "study.csv").write_text("a;y;x\n" + "1;1,234;3\n0;2,500;4\n" * 9)
    with pytest.raises(at.InputError, match="decimal mark or a thousands mark"):
        at.estimate(tmp_path / "study.csv", **COLUMNS)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda t: format_csv(t.assign(x0=t.x0.astype(object).mask(t.index == 4, "unknown"))),
            "'x0'.*'unknown' at line 6",
        ),
        (
            lambda t: format_csv(t.assign(x0=t.x0.mask(t.index == 4)), sep=";", decimal=",", na_rep="?"),
            r"'x0'.*'\?' at line 6",
        ),
        (lambda t: format_csv(t.assign(x0=t.x0.mask(t.index == 4, np.inf))), "'x0'.*'inf' at line 6"),
        (lambda t: format_csv(t.assign(x0=t.x0.map("{:.1%}".format))), "'x0'.*with a unit"),
        (lambda t: format_csv(t.assign(a=np.arange(200) % 3)), "must have two values, but has 3"),
        (lambda t: format_csv(t.rename(columns={"x1": "x0"})), "more than one column named 'x0'"),
        (lambda t: format_csv(t.rename(columns={"y": "y1"})), "no column 'y'. Did you mean 'y1'"),
        (lambda t: format_csv(t).replace("east", "East", 1), "both 'East' and 'east'"),
        (lambda t: format_csv(t).replace("east", "east,x", 1), "more fields than its header"),
        (lambda t: format_csv(t) + "1,2,3,4,5,6,7,8\n", "Line 202.*more fields"),
        (lambda t: format_csv(t.head(0)), "no rows"),
        (lambda t: "", "empty"),
    ],
)
def test_reader_names_cause_of_malformed_file(table, tmp_path, damage, message):
    (tmp_path / "study.csv").write_text(damage(table), "utf-8")
    with pytest.raises(at.InputError, match=message):
        at.estimate(tmp_path / "study.csv", **COLUMNS)


def test_missing_values_are_counted_and_dropped_only_on_request(table):
    holed = table.assign(
        x0=table.x0.mask(table.index < 3), région=table.région.mask(table.index.isin([2, 9]), " ")
    )
    with pytest.raises(at.InputError, match=r"(?s)4 of 200 rows.*x0 3, région 2.*drop_missing"):
        at.estimate(holed, **COLUMNS)
    dropped = at.estimate(holed, drop_missing=True, **COLUMNS)
    assert (dropped.dropped_rows, dropped.missing) == (4, {"x0": 3, "région": 2})
    assert dropped.ate == at.estimate(table.drop([0, 1, 2, 9]), **COLUMNS).ate


def test_redundant_columns_are_dropped_by_name(table):
    padded = table.assign(one=0.1, site="x", total=table.x0 + 2 * table.x1, id=np.arange(200) * 7)
    result = at.estimate(padded, **COLUMNS)
    assert result.dropped_columns == {
        "id": "a row identifier",
        "one": "constant",
        "site=x": "constant",
        "total": "collinear",
    }
    assert estimate_effect(padded).expected == estimate_effect(table)
    assert "Left out as collinear: total." in str(result)


def test_column_options_choose_and_expand(table):
    coded = table.assign(région=table.région.factorize()[0])
    assert estimate_effect(coded, categorical=["région"]).expected == estimate_effect(table)
    assert estimate_effect(table, covariates=["x0", "x1"]).expected == estimate_effect(
        table, exclude=["income", "région"]
    )


def test_interactions_are_products_of_centred_columns(table, read):
    result = read(table, covariates=["x0", "x1"], interactions=True)
    u, v = ((column - column.mean()) / np.ptp(column) for column in (table.x0, table.x1))
    for name, expected in {"x0^2": u * u, "x0*x1": u * v, "x1^2": v * v}.items():
        assert result[name] == pytest.approx(expected.tolist(), abs=1e-9)


def test_encoding_rejects_too_many_columns():
    wide = pd.DataFrame(np.random.default_rng(0).random((20, 120))).assign(a=[0, 1] * 10, y=np.arange(20) / 3)
    with pytest.raises(at.InputError, match="limits are 5,000 columns"):
        at.estimate(wide, interactions=True, **COLUMNS)


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", " "])
@pytest.mark.parametrize("small_rows", [0, 3000])
def test_reader_does_not_guess_thousands_mark(read, read_with_suggestion, tmp_path, separator, small_rows):
    rng, n = np.random.default_rng(0), small_rows + 100
    costs = pd.DataFrame(
        dict(a=rng.integers(0, 2, n), x=rng.integers(20, 60, n), y=rng.integers(100, 900, n))
    )
    costs.loc[small_rows + 20 :, "y"] *= 13
    written = costs.assign(y=costs.y.map("{:,}".format).str.replace(",", "."))
    written.to_csv(path := tmp_path / "t.txt", sep=separator, index=False)
    assert (
        read_with_suggestion(path, "thousands mark")
        == read_with_suggestion(written, "thousands mark")
        == read(costs)
    )


def test_reader_rejects_duplicate_name_only_if_used(study, read, read_with_suggestion, tmp_path):
    twice = pd.concat([study, study.age.rename("done"), study.site.rename("done")], axis=1)
    twice.to_csv(path := tmp_path / "t.csv", index=False)
    for source in (twice, path):
        assert (
            read(source, covariates=["age", "site", "x"])
            == read_with_suggestion(source, "named 'done'")
            == read(study)
        )

"""Every format gives the numbers that were saved in it."""

import gzip
import io
import os
import threading
import warnings

import numpy as np
import pandas as pd
import polars
import pyarrow
import pyreadstat
import pytest
from pyarrow import feather

from aipw_theory.exceptions import InputError
from aipw_theory.io import text_reader


def to_csv(table, path, **options):
    table.to_csv(path, index=False, **options)


def to_zstd(table, path):
    with pyarrow.output_stream(path) as stream:
        stream.write(table.to_csv(index=False).encode())


def build_workbook(table):
    table.to_excel(saved := io.BytesIO(), index=False)
    return saved.getvalue()


WRITERS = {
    **dict.fromkeys(["t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.csv.zip"], to_csv),
    "t.csv.zst": to_zstd,
    "windows.csv": lambda t, path: to_csv(t, path, encoding="cp1252", sep=";", decimal=","),
    "unicode.txt": lambda t, path: to_csv(t, path, encoding="utf-16", sep="\t", lineterminator="\r\n"),
    "t.xlsx": lambda t, path: t.to_excel(path, startrow=2, startcol=1),
    "t.dta": lambda t, path: t.astype({"site": "category"}).to_stata(path, version=118),
    "t.dta.gz": lambda t, path: t.to_stata(path, write_index=False),
    "t.sav": lambda t, path: pyreadstat.write_sav(t, path),
    "t.xpt": lambda t, path: pyreadstat.write_xport(t, path),
    "t.feather": lambda t, path: t.to_feather(path),
    "version 1.feather": lambda t, path: feather.write_feather(t, path, version=1),
    "stream.arrow": lambda t, path: polars.from_pandas(t).write_ipc_stream(path),
    "workbook.csv": lambda t, path: path.write_bytes(build_workbook(t)),
    "t.parquet": lambda t, path: t.set_axis(t.index * 3).to_parquet(path),
}


@pytest.mark.filterwarnings("ignore:Feather V1:DeprecationWarning")
@pytest.mark.parametrize("name", WRITERS)
def test_reader_round_trips_each_format(study, read, tmp_path, name):
    WRITERS[name](study, tmp_path / name)
    assert read(tmp_path / name) == read(study)


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.endswith((".csv", ".txt"))])
def test_reader_raises_for_corrupt_file(read, tmp_path, name):
    (tmp_path / name).write_text("a,y,x\n" * 99)
    with pytest.raises(InputError, match="Cannot read"):
        read(tmp_path / name)


def test_reader_accepts_other_frame_libraries(study, read):
    coded = study.astype({"site": "category"})
    arrow = pyarrow.Table.from_pandas(coded)
    for source in (arrow, arrow.to_pandas(types_mapper=pd.ArrowDtype), polars.from_pandas(coded)):
        assert read(source) == read(study)


def test_reader_accepts_arrow_string_views(study, read):
    expected = study.assign(a=np.where(study.a, "yes", "no"))
    table = pyarrow.Table.from_pandas(expected)
    views = pyarrow.schema(
        [x.with_type(pyarrow.string_view()) if x.name in ("a", "site") else x for x in table.schema]
    )
    frame = table.cast(views).to_pandas(types_mapper=pd.ArrowDtype)
    assert read(frame) == read(expected)
    assert frame.site.dtype.pyarrow_dtype == "string_view"


def test_reader_keeps_categories_and_value_labels(study, read, get_suggestions, tmp_path):
    coded = study.assign(site=study.site.map({"España": 1, "Genève": 2, "Malmö": 3}))
    coded.astype({"site": "category"}).to_parquet(tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet") == read(coded, categorical=["site"])
    labels = {"site": {1: "España", 2: "Genève", 3: "Malmö"}, "age": {99: "refused"}}
    coded.to_stata(path := tmp_path / "t.dta", value_labels=labels, version=118)
    assert read(path) == read(study)
    assert read(path, numeric=["site"]) == read(coded)
    coded.assign(age=coded.age.mask(coded.index == 3, 99)).to_stata(path, value_labels=labels, version=118)
    assert read(path, **get_suggestions(path, "'age'.*99 'refused'")["missing"]) == read(study.drop(3))


def test_reader_requires_sheet_among_several(study, read, get_suggestions, tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        study.to_excel(book, sheet_name="all", index=False)
        study[:50].to_excel(book, sheet_name="pilot", index=False)
    assert get_suggestions(path, "which sheet") == {"sheet": {"sheet": "all"}}
    assert read(path, sheet="pilot") == read(study[:50])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.slow
def test_reader_accepts_pipe_and_standard_input(study, read, tmp_path, monkeypatch):
    long = pd.concat([study] * 500)
    data = long.to_csv(index=False).encode()
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(data,), daemon=True).start()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert read(pipe) == read("-") == read(long)


@pytest.mark.slow
def test_size_limit_applies_after_decompression(study, read, tmp_path, monkeypatch):
    monkeypatch.setattr(text_reader, "MAX_FILE_BYTES", 50_000)
    long = pd.concat([study.head(1)] * 2000, ignore_index=True)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"0" * 60_000))
    long.to_parquet(tmp_path / "t.parquet")
    long.to_excel(tmp_path / "t.xlsx", index=False)
    long.to_csv(tmp_path / "t.zip")
    for path in tmp_path.iterdir():
        assert path.stat().st_size < 50_000
        with pytest.raises(InputError, match="limit"):
            read(path)


@pytest.mark.parametrize(("opens", "closes"), [(5, 6), (5, 90), (5, None), (119, None)])
def test_quote_error_names_line(study, read, tmp_path, opens, closes):
    notes = [{opens: '"big', closes: '5 ft 10"'}.get(i, "ok") for i in range(len(study))]
    study.assign(note=notes).to_csv(path := tmp_path / "t.tsv", sep="\t", index=False, quoting=3)
    with pytest.raises(InputError, match=f"quote opens at line {opens + 2} "):
        read(path, exclude=["note"])


def test_line_numbers_count_multiline_fields(study, read, get_suggestions, tmp_path):
    noted = study.assign(
        note=["one, two, three, four, five, six\nand, so, on, and, so, forth\n"] + [""] * 119
    )
    to_csv(noted, path := tmp_path / "t.csv")
    assert read(path, exclude=["note"]) == read(study)
    path.write_text(
        "Title\n\n" + noted.assign(x=noted.x.mask(noted.index == 10)).to_csv(index=False), "utf-8"
    )
    get_suggestions(path, "first at line 16 ", exclude=["note"])


@pytest.mark.parametrize("note", ["", "one\ntwo\nthree\nfour"])
def test_read_rows_is_invariant_to_segment_size(study, read, tmp_path, monkeypatch, note):
    monkeypatch.setattr(text_reader, "_SEGMENT_BYTES", 1)
    long = pd.concat([study] * 300).assign(note=note)
    to_csv(long, path := tmp_path / "t.csv", encoding="utf-8-sig", lineterminator="\r\n")
    assert read(path, exclude=["note"]) == read(long, exclude=["note"])


def test_read_rows_keeps_codes_distinct_across_chunks(study, read, tmp_path, monkeypatch):
    monkeypatch.setattr(text_reader, "_CHUNK_FIELDS", 1)
    long = pd.concat([study] * 50)
    long["site"] = ["01", "1", "250.0", "250.00"] * 500 + ["01", "A", "B", "C"] * 1000
    to_csv(long, path := tmp_path / "t.csv")
    with warnings.catch_warnings(action="error"):
        before = list(warnings.filters)
        result = read(path, categorical=["site"])
        assert warnings.filters == before
    assert np.sum([result[f"site={code}"] for code in ("1", "250.0", "250.00")], axis=1).tolist() == [500] * 3
    long["site"] = ["01", "02"] * 1000 + ["01", "A", "B", "C"] * 1000
    to_csv(long.assign(site=long.site.where(np.arange(6000) < 2000, ["01", *"ABCDEFG"] * 750)), path)
    assert sum(read(path)["site=02"]) == 1000


def test_reader_accepts_parquet_directory(study, read, tmp_path):
    study.to_parquet(tmp_path / "t.parquet", partition_cols=["site"], index=False)
    (tmp_path / "t.parquet" / "_SUCCESS").touch()
    assert read(tmp_path / "t.parquet") == read(study.sort_values("site", kind="stable"))


@pytest.mark.parametrize("encoding", ["latin-1", "latin_1", "cp1252", "ISO-8859-15"])
def test_stata_reader_accepts_python_encoding_names(study, read, tmp_path, encoding):
    study.to_stata(tmp_path / "t.dta", write_index=False, version=114)
    assert read(tmp_path / "t.dta", encoding=encoding) == read(study)


def test_binary_file_error_omits_encoding(study, read, tmp_path):
    study.to_pickle(tmp_path / "t.csv")
    with pytest.raises(InputError, match="is not text"):
        read(tmp_path / "t.csv")


@pytest.mark.parametrize("option", [dict(sheet="all"), dict(skip_rows=2), dict(separator=";")])
def test_reader_rejects_inapplicable_option(study, read, option):
    with pytest.raises(InputError, match=f"`{next(iter(option))}` does not apply"):
        read(study, **option)

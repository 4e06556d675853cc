"""An output file never replaces an input."""

import pytest

from aipw_theory.exceptions import InputError
from aipw_theory.utils.files import check_output


def test_check_output_rejects_an_input_under_any_name(tmp_path, monkeypatch):
    table, other = tmp_path / "in.csv", tmp_path / "other.csv"
    for path in (table, other):
        path.write_text("a,y\n")
    (tmp_path / "hard.csv").hardlink_to(table)
    (tmp_path / "soft.csv").symlink_to(table)
    monkeypatch.chdir(tmp_path)
    with table.open() as redirected:
        monkeypatch.setattr("sys.stdin", redirected)
        for source in ("-", table, "in.csv", "hard.csv", "soft.csv"):
            for out in ("in.csv", "hard.csv", "soft.csv"):
                with pytest.raises(InputError, match="the input itself"):
                    check_output(out, [".csv"], inputs=[None, source])
            assert check_output(other, [".csv"], inputs=[source, [1, 2], "absent.csv"]) == other

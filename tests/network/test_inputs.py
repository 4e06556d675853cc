"""Arrays need no pandas, and tables name the extra that provides it."""

import subprocess
import sys

import pytest

WITHOUT_PANDAS = """
import sys
sys.modules["pandas"] = None
import aipw_theory as at
import pytest

assert "training size" in str(at.dependent.folds(coordinates=[0.0, 1, 2, 5, 9], radius=1, folds=2))
assert "radius" in str(at.dependent.check(coordinates=[0.0, 1, 2, 5, 9], mixing="m-dependent", rate=1))
roles = {"treatment": "a", "outcome": "y"}
for call in (
    lambda: at.estimate("study.csv", **roles),
    lambda: at.calibrate("study.csv", **roles),
    lambda: at.dependent.folds(graph="edges.csv"),
    lambda: at.dependent.folds(table="study.csv", coordinates="x", radius=1),
    lambda: at.dependent.estimate("study.csv", graph="edges.csv", unit="id", **roles),
):
    with pytest.raises(at.MissingExtraError, match="data"):
        call()
"""


@pytest.mark.slow
def test_dependent_commands_need_pandas_only_for_tables():
    process = subprocess.run([sys.executable, "-c", WITHOUT_PANDAS], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
def test_folds_on_random_graph_does_not_import_pandas():
    script = "import sys, aipw_theory as at; at.dependent.folds(n=50, degree=2); print(*sys.modules)"
    assert "pandas" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()

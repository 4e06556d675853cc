"""The time to read a large table and make its matrix of covariates, beside pandas' time to read it alone.

python -m benchmarks speed reading
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from aipw_theory.io.table_config import parse_table_options
from aipw_theory.preprocessing.selection import select_data
from benchmarks.tables import describe_machine, format_markdown_table, publish_block

ROWS, COLUMNS, RUNS = 1_000_000, 20, 5


def prepare_table(source: Any) -> None:
    """Do everything that `estimate` does with a table before it fits."""
    selection = select_data(source, parse_table_options({"treatment": "a", "outcome": "y"}))
    selection.encode_covariates(np.arange(len(selection.frame)))


def time_call(task: Callable[[], object]) -> str:
    """Return the best of a few runs."""
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        task()
        times.append(time.perf_counter() - start)
    return f"{min(times):.2f}"


def main() -> None:
    """Write the table in docs/evidence/performance.md."""
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.normal(size=(ROWS, COLUMNS - 1)).round(6)).add_prefix("x")
    frame = numbers.rename(columns={"x0": "y"}).assign(a=rng.integers(0, 2, ROWS))
    rows = [("a data frame", time_call(partial(prepare_table, frame)), "")]
    with tempfile.TemporaryDirectory() as directory:
        text, parquet = Path(directory, "table.csv"), Path(directory, "table.parquet")
        frame.to_csv(text, index=False)
        frame.to_parquet(parquet)
        for name, path, read in (("CSV", text, pd.read_csv), ("Parquet", parquet, pd.read_parquet)):
            rows.append((name, time_call(partial(prepare_table, path)), time_call(partial(read, path))))
    table = format_markdown_table(
        ("source", "read, checked and encoded (s)", "pandas' reading alone (s)"), rows
    )
    publish_block("reading", f"{table}\n\n{describe_machine()}, pandas {pd.__version__}.")

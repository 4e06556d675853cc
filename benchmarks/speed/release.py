"""Times of this checkout and of the last release, side by side.

It needs the git history, and lazy_loader, which that release imports.

python -m benchmarks speed release
"""

import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path
from statistics import median

from benchmarks.speed.calculator import format_duration
from benchmarks.tables import describe_machine, format_markdown_table, publish_block

RELEASE, COMMIT = "0.3.0", "751eb4f"
ROOT = Path(__file__).parents[2]

TIMED_CALLS = """
import sys, time, numpy as np, pandas as pd, aipw_theory as at
rng = np.random.default_rng(0)
def design(size=None):
    return dict(kappa=rng.uniform(0.02, 0.25, size), gamma=rng.uniform(0.05, 1.5, size))
def table(n, p, values=None):
    x = rng.integers(values, size=(p, n)) if values else rng.standard_normal((p, n))
    index = x[:9].sum(axis=0)
    index = (index - index.mean()) / index.std()
    a = rng.logistic(size=n) < index
    columns = dict(zip(map(str, range(p)), x), a=a, y=index + a + rng.standard_normal(n))
    return dict(frame=pd.DataFrame(columns), treatment="a", outcome="y")
at.estimate(**table(500, 3))
for _ in sys.stdin:
    options, start = {arguments}, time.perf_counter()
    at.{function}(**options)
    print(time.perf_counter() - start, flush=True)
"""
# Each job's function, its arguments, which are drawn afresh for each call, and the calls to time.
CALLS = {
    "`variance`, three-way": ("variance", "design()", 301),
    "`variance` on 20,000 designs": ("variance", "design(20_000)", 3),
    **{
        f"`estimate`, {n:,} × {p}, {kind}": ("estimate", f"table({n}, {p}, {values})", count)
        for n, p, count in ((1500, 105, 61), (100_000, 200, 3))
        for kind, values in (("continuous", None), ("5 values each", 5))
    },
}
COMMAND = "variance --kappa 0.21 --gamma 0.1"


def time_calls(directories: Sequence[Path], function: str, arguments: str, count: int) -> list[list[float]]:
    """Time `count` calls in an interpreter for each of `directories`, which take turns at every call."""
    command = [sys.executable, "-c", TIMED_CALLS.format(function=function, arguments=arguments)]
    with ExitStack() as stack:
        options = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        processes = [
            stack.enter_context(subprocess.Popen(command, cwd=path, **options)) for path in directories
        ]

        def time_call(process: subprocess.Popen) -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        return [list(map(time_call, processes)) for _ in range(1 + count)][1:]  # The first call warms up.


def time_command(directory: Path) -> float:
    """Time the whole process."""
    start = time.perf_counter()
    subprocess.check_output([sys.executable, "-m", "aipw_theory", *COMMAND.split()], cwd=directory)
    return time.perf_counter() - start


def format_row(job: str, rounds: list[list[float]]) -> list[str]:
    """Format the medians of `rounds`, each a time for the release and one for this checkout."""
    before, now = map(median, zip(*rounds, strict=True))
    return [job, format_duration(before), format_duration(now), f"{now / before:.2f}"]


def main() -> None:
    """Rebuild the table."""
    archive = subprocess.check_output(["git", "archive", COMMIT, "aipw_theory"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as unpacked:
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(unpacked, filter="data")
        directories = Path(unpacked), ROOT
        subprocess.run(
            [sys.executable, "-m", "compileall", "-q", *(each / "aipw_theory" for each in directories)]
        )
        rows = [
            format_row(f"the command `{COMMAND}`", [list(map(time_command, directories)) for _ in range(21)])
        ]
        rows += [format_row(job, time_calls(directories, *call)) for job, call in CALLS.items()]
    table = format_markdown_table(["job", RELEASE, "now", "ratio"], rows)
    publish_block(
        "release",
        f"{table}\n\nEach is a median, over calls in which the two take turns. On {describe_machine()}.",
    )

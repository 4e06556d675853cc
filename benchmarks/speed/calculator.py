"""The calculator's timings on the performance page. Designs are drawn at random, and no answer is cached.

    python -m benchmarks speed calculator [calculator | corners | commands | scale ...]

The last part reads memory from /proc, so it needs Linux.
"""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

import aipw_theory as at
from aipw_theory.network.experiment import draw_network
from aipw_theory.network.neighbourhoods import draw_random_graph
from benchmarks import baseline
from benchmarks.studies.base import draw_study
from benchmarks.tables import describe_machine, format_markdown_table, format_options, publish_block

RNG = np.random.default_rng(2027)
COLUMNS = dict(treatment="a", outcome="y")
_SPARSE = (
    "--p 200 --nonzero 10 --gamma 1 --outcome-sd 1 --confounding 1 --like doubleml "
    "--lasso auto --outcome-lasso auto"
)
PEAK = (
    "import atexit; atexit.register(lambda: "
    "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))"
)


def time_call(call: Callable[[], object]) -> float:
    """Return one call's time."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_median(calls: Iterable[Callable[[], object]]) -> float:
    """Return the median over the calls, after the first has warmed up."""
    return float(np.median([time_call(call) for call in calls][1:]))


def format_duration(value: float) -> str:
    """Format seconds, in a readable unit."""
    return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def draw_typical_designs(count: int | None = None) -> dict[str, Any]:
    """Draw κ in [0.02, 0.25] and γ in [0.05, 1.5]."""
    return dict(kappa=RNG.uniform(0.02, 0.25, count), gamma=RNG.uniform(0.05, 1.5, count))


def measure_process(code: str, *words: object) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of a new interpreter."""
    start = time.perf_counter()
    command = [sys.executable, "-c", f"{PEAK}\n{code}", *map(str, words)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - start, int(output.split()[-1]) / 1024


def measure_command(words: str, runs: int = 3) -> tuple[float, float]:
    """Return the median seconds and megabytes of a whole command."""
    timings = [
        measure_process("from aipw_theory.cli import main; main()", *words.split()) for _ in range(runs)
    ]
    return float(np.median([t for t, _ in timings])), max(memory for _, memory in timings)


def time_calculator() -> None:
    """Time warm calls from Python."""

    def draw_sized_design() -> dict[str, Any]:
        return dict(
            p=int(RNG.integers(20, 500)),
            gamma=draw_typical_designs()["gamma"],
            effect=RNG.uniform(0.05, 0.3),
            power=0.8,
        )

    def draw_whole_sample_design() -> dict[str, Any]:
        return dict(p_over_n=draw_typical_designs()["kappa"] / 3, gamma=draw_typical_designs()["gamma"])

    def draw_penalised_design() -> dict[str, Any]:
        return dict(
            n=1000,
            p=int(RNG.integers(100, 1500)),
            gamma=draw_typical_designs()["gamma"],
            outcome_sd=1,
            confounding=0.5,
        )

    both = partial(at.tune, outcome_ridge="auto", folds=5)
    cases: list[tuple[str, Any, Callable[[], dict[str, Any]], int]] = [
        ("`threshold`", at.threshold, lambda: dict(gamma=draw_typical_designs()["gamma"]), 1000),
        ("`fixed_point`", at.fixed_point, draw_typical_designs, 1000),
        ("`variance`, three-way", at.variance, draw_typical_designs, 500),
        ("`variance`, 1,000 designs in one call", at.variance, partial(draw_typical_designs, 1000), 12),
        ("`variance --like doubleml`", partial(at.variance, like="doubleml"), draw_typical_designs, 200),
        ("`compare`", at.compare, draw_whole_sample_design, 30),
        ("`tune`, three-way", at.tune, draw_typical_designs, 40),
        (
            "`tune`, two ridges, clipped and correlated",
            partial(both, clip=0.01, correlation=0.6, treated_share=0.3),
            draw_penalised_design,
            10,
        ),
        ("`plan --limit-only`", partial(at.plan, limit_only=True), draw_sized_design, 40),
    ]
    times = {
        name: time_median([partial(call, **draw()) for _ in range(count)])
        for name, call, draw, count in cases
    }
    rows = [[name, format_duration(taken)] for name, taken in times.items()]
    publish_block(
        "calculator",
        f"{format_markdown_table(['call', 'median'], rows)}\n\nOn {describe_machine()}.",
    )

    designs = [draw_typical_designs() for _ in range(12)]
    ours = [times["`threshold`"], times["`fixed_point`"]]
    plain = [
        time_median(partial(baseline.solve_threshold, design["gamma"]) for design in designs),
        time_median(partial(baseline.solve_fixed_point, **design) for design in designs),
    ]
    gap = max(
        abs(baseline.solve_fixed_point(**design) / at.fixed_point(**design).alpha - 1) for design in designs
    )
    rows = [
        ["`threshold`", "SciPy baseline", format_duration(plain[0]), f"{plain[0] / ours[0]:,.0f}×"],
        [
            "`fixed_point`",
            f"SciPy baseline (same α to {gap:.0e})",
            format_duration(plain[1]),
            f"{plain[1] / ours[1]:,.0f}×",
        ],
    ]
    publish_block(
        "peers",
        format_markdown_table(["call", "other solver", "its time", "we are faster by"], rows),
    )


def time_corners() -> None:
    """Time the hardest feasible designs, against the median of their scheme."""

    def draw_near_threshold(share: float, **model: float) -> dict[str, float]:
        return dict(kappa=round(share * at.threshold(**model).threshold, 7), **model)

    hard: list[dict[str, Any]] = [
        draw_near_threshold(0.98, gamma=1),
        {**draw_near_threshold(0.999, gamma=1), "clip": 0.01},
        {**draw_near_threshold(0.999, gamma=20), "clip": 0.01},
        dict(kappa=0.4999, gamma=1, ridge=0.1),
        dict(kappa=0.4, gamma=5, ridge=1e-6, clip=0.01),
        dict(kappa=0.01, gamma=20),
        dict(kappa=0.008, gamma=2, treated_share=0.01, clip=0.01),
    ]
    ratios = {}
    for scheme in (dict(scheme="three-way"), dict(folds=5), dict(folds=100), dict(scheme="none")):
        usual = time_median([partial(at.variance, **draw_typical_designs(), **scheme) for _ in range(100)])
        for design in hard:
            duration = time_median([partial(at.variance, **design, **scheme)] * 4)
            ratios[format_options(design | scheme)] = duration / usual
    print(format_markdown_table(["design", "time over its scheme's median"], ratios.items()), end="\n\n")
    unequal_folds = time_median(
        partial(at.variance, **draw_typical_designs(), clip=0.01, scheme="k-fold", fold_sizes=fold_sizes)
        for fold_sizes in RNG.uniform(1, 1.5, (15, 1000))
    )
    slowest = max(ratios, key=ratios.__getitem__)
    publish_block(
        "corners",
        f"The slowest of {len(ratios)} designs near an existence threshold, {slowest}, takes "
        f"{ratios[slowest]:.1f} times its scheme's median. "
        f"A thousand folds of different sizes take {format_duration(unequal_folds)}.",
    )


def time_commands() -> None:
    """Time whole processes."""
    compileall.compile_dir(Path(at.__file__).parent, quiet=1)  # as pip does when it installs
    example = "variance --kappa 0.21 --gamma 0.1"
    pairs = [
        (measure_process("import numpy, scipy.special, click")[0], *measure_command(example, 1))
        for _ in range(21)
    ]
    imports, whole, memory = np.median(pairs, axis=0)
    rows = [
        [f"`{example}`", f"{format_duration(whole)}, {whole / imports:.2f} × the imports", f"{memory:.0f} MB"]
    ]
    with tempfile.TemporaryDirectory() as directory:
        draw_study(RNG, 1500, 105).to_csv(Path(directory, "study.csv"), index=False)
        draw = draw_network("table-1", 2000, 3, RNG)
        pd.DataFrame(draw.features).assign(id=range(2000), a=draw.treated, y=draw.outcome).to_csv(
            Path(directory, "units.csv"), index=False
        )
        _write_edges(draw.adjacency, Path(directory, "edges.csv"))
        for words in (
            "variance --n 400 --p 30 --gamma 0.6 --folds 5 --finite",
            "curve --kappa 0.01:0.3:200 --gamma 0.1,0.5,1 --out @inflation.png",
            "plan --p 30 --effect 0.6 --power 0.9 --gamma 1 --like doubleml",
            "simulate --n 2000 --p 140 --gamma 0.1 --folds 5",
            f"variance --n 500 {_SPARSE}",
            f"tune --n 500 {_SPARSE}",
            f"plan --effect 0.5 --power 0.8 {_SPARSE}",
            f"simulate --n 500 {_SPARSE}",
            "calibrate @study.csv --treatment a --outcome y",
            "estimate @study.csv --treatment a --outcome y",
            "dependent estimate @units.csv --graph @edges.csv --unit id --treatment a --outcome y",
        ):
            taken, memory = measure_command(words.replace("@", directory + os.sep))
            shown = words.replace("@", "").replace(_SPARSE, "LASSOS")
            rows.append([f"`{shown}`", format_duration(taken), f"{memory:.0f} MB"])
    table = format_markdown_table(["command", "time", "memory"], rows)
    publish_block("commands", f"{table}\n\n`LASSOS` is `{_SPARSE}`.")


def time_large_inputs() -> None:
    """Time the largest inputs, each in its own process."""
    designs = (
        "import numpy as np, aipw_theory as at; rng = np.random.default_rng(0)\n"
        "at.variance(kappa=rng.uniform(0.02, 0.25, 10**6), gamma=rng.uniform(0.05, 1.5, 10**6)).covariance"
    )
    rows = [("`variance` on a million designs, with their covariance matrices", measure_process(designs))]
    with tempfile.TemporaryDirectory() as directory:
        _write_edges(draw_random_graph(10**6, 8, RNG), path := Path(directory, "edges.csv"))
        name = "`dependent folds --graph` on a file of a million units with mean degree 8"
        rows.append((name, measure_command(f"dependent folds --graph {path}", 1)))
    body = [[name, format_duration(taken), f"{memory:,.0f} MB"] for name, (taken, memory) in rows]
    publish_block("scale", format_markdown_table(["whole process", "time", "peak memory"], body))


def _write_edges(adjacency: Any, path: Path) -> None:
    pd.DataFrame(dict(zip(("source", "target"), sparse.triu(adjacency).nonzero(), strict=True))).to_csv(
        path, index=False
    )


def main() -> None:
    """Rebuild the tables that the arguments name, or all."""
    tables = dict(
        calculator=time_calculator,
        corners=time_corners,
        commands=time_commands,
        scale=time_large_inputs,
    )
    for name in sys.argv[1:] or tables:
        tables[name]()

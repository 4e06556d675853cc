"""`estimate` beside DoubleML, the cost of its options, and its memory.

python -m benchmarks speed estimation [dose]
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from doubleml import DoubleMLData
from threadpoolctl import threadpool_limits

import aipw_theory as at
from benchmarks.peers import make_boosted_irm, make_boosted_plr, make_irm, make_plr
from benchmarks.speed.calculator import format_duration, measure_process, time_call
from benchmarks.studies.base import draw_continuous_study, draw_study
from benchmarks.tables import format_markdown_table, publish_block

RNG = np.random.default_rng(2027)
estimate = partial(at.estimate, treatment="a", outcome="y")
Analysis = Callable[[pd.DataFrame], object]

_PEERS = {
    "aipw": (draw_study, make_boosted_irm, make_irm, "DoubleMLIRM"),
    "partially-linear": (draw_continuous_study, make_boosted_plr, make_plr, "DoubleMLPLR"),
}

MILLION_ROWS = """
import numpy as np, pandas as pd, aipw_theory as at
rng = np.random.default_rng(0)
t = pd.DataFrame(rng.standard_normal((200, 10**6)).T, copy=False)
t["a"] = rng.logistic(size=10**6) < t[0] + abs(t[2])
t["y"] = t[0] ** 2 + t[1] + t.a + rng.standard_normal(10**6)
at.estimate(t, treatment="a", outcome="y")
"""


def measure_median_times(analyses: list[Analysis], tables: list[pd.DataFrame]) -> np.ndarray:
    """Return each analysis's median time. Each runs alone, so that another's threads do not slow it."""
    medians = []
    for analysis in analyses:
        analysis(tables[0].head(1500))
        medians.append(np.median([time_call(partial(analysis, table)) for table in tables]))
    return np.array(medians)


def compare_with_doubleml(score: str) -> str:
    """Compare the default against boosting, and `like="doubleml"` against the same models."""
    draw, boosted_peer, linear_peer, peer = _PEERS[score]
    boosted = [
        partial(estimate, score=score),
        lambda table: boosted_peer(DoubleMLData(table, "y", "a")).fit(),
    ]
    linear = [
        partial(estimate, score=score, like="doubleml"),
        lambda table: linear_peer(DoubleMLData(table, "y", "a"), 5).fit(),
    ]
    rows = []
    for n, p, runs in ((1500, 105, 30), (100_000, 200, 2)):
        tables = [draw(RNG, n, p) for _ in range(runs)]
        for name, analyses, threads, some in (
            ("the default, and boosting", boosted, None, tables[: max(runs // 10, 1)]),
            ("the same linear models, one thread", linear, 1, tables),
        ):
            with threadpool_limits(threads), warnings.catch_warnings(action="ignore"):
                ours, theirs = measure_median_times(analyses, some)
            rows.append(
                [
                    f"{n:,} × {p}",
                    name,
                    format_duration(ours),
                    format_duration(theirs),
                    f"{theirs / ours:.1f}×",
                ]
            )
    return format_markdown_table(["table", "settings", "`estimate`", f"`{peer}`", "faster by"], rows)


def time_options() -> str:
    """Time each option's time, as a multiple of the default's."""
    settings = {
        "`--outcome-model pooled`": {"outcome_model": "pooled"},
        "`--cluster`, with 10,000": {"cluster": "site"},
        "`--weights`": {"weights": "weight"},
        "a 0/1 outcome": {"outcome": "event"},
    }
    columns = []
    for p, runs in ((10, 15), (200, 3)):
        table = draw_study(RNG, 100_000, p)
        roles = dict(site=RNG.integers(10_000, size=len(table)), weight=RNG.uniform(1, 3, len(table)))
        table = pd.concat([table, pd.DataFrame(roles | {"event": table.y > 0})], axis=1)
        names = [f"x{j}" for j in range(p)]
        analyses = [partial(estimate, covariates=names, **each) for each in ({}, *settings.values())]
        default, *others = measure_median_times(analyses, [table] * runs)
        columns.append([format_duration(default), *(f"{taken / default:.2f}×" for taken in others)])
    return format_markdown_table(
        ["100,000 rows", "p = 10", "p = 200"], zip(["the default", *settings], *columns, strict=True)
    )


def main() -> None:
    """Rebuild the block of the partially linear score, or else AIPW's."""
    if sys.argv[1:] == ["dose"]:
        publish_block("dose", compare_with_doubleml("partially-linear"))
        return
    taken, peak = measure_process(MILLION_ROWS)
    size = 8 * 200 * 10**6 / 2**20
    notes = (
        "The pooled model and the 0/1 outcome are slower because they find nonlinear terms. "
        f"A process that draws a table of 1,000,000 × 200 ({size:,.0f} MB) with both models nonlinear, "
        f"and runs the default on it, takes {format_duration(taken)} and peaks at {peak:,.0f} MB, "
        f"or {peak / size:.1f} times the data."
    )
    publish_block("estimate", "\n\n".join([compare_with_doubleml("aipw"), time_options(), notes]))

"""The coverage of `estimate`: each study's figures in coverage.tsv, and their summary in coverage.md.

python -m benchmarks coverage estimate [--runs 1000] [GROUP ...]
"""

import argparse
import math
from concurrent.futures import Executor
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

import aipw_theory as at
from aipw_theory.simulation.runner import open_executor, run_replicates
from benchmarks.studies import boundaries, continuous, designs, hard, ordinary
from benchmarks.studies.base import EFFECT, KINDS, Case, Draw, draw_study, measure_coverage
from benchmarks.tables import DOCS, format_markdown_table, publish_block

RESULTS_PATH = DOCS / "evidence" / "coverage.tsv"
# A study below either bound gets a row of its own on the page.
MIN_COVERAGE, MIN_ANSWER_RATE = 0.93, 0.99
LINEAR_SETTINGS = {
    "default": {},
    "2 folds": {"like": "doubleml", "folds": 2},
    "5 folds": {"like": "doubleml"},
}


class StudyGroup(NamedTuple):
    """Studies by their descriptions. With `compare`, `like="doubleml"` runs on the same draws."""

    title: str
    studies: dict[str, Draw]
    compare: bool = False


def index_by_docstring(*draws: Draw) -> dict[str, Draw]:
    """Index the studies by their docstrings."""
    return {str(draw.__doc__): draw for draw in draws}


RISK_RATIO_STUDIES: dict[str, Draw] = {
    "the risk ratio: n = 1,500, about 290 events": designs.draw_risk_ratio,
    "the risk ratio: n = 600, about 37 events": partial(designs.draw_risk_ratio, n=600, base=-3.5),
}
OPTION_STUDIES: dict[str, Draw] = {
    **index_by_docstring(
        designs.draw_att_study, designs.draw_small_arm, designs.draw_survey, designs.draw_known_propensity
    ),
    **{
        f"`cluster`: {count} clusters, treated by {unit}": partial(
            designs.draw_clustered_study, count=count, by_cluster=unit == "cluster"
        )
        for count, unit in product((20, 50), ("row", "cluster"))
    },
    **RISK_RATIO_STUDIES,
}
NETWORK_STUDIES: dict[str, Draw] = {
    **{
        f"Cao and Leung's design, n = {n:,}": partial(designs.draw_published_network, n=n)
        for n in (500, 1000)
    },
    **index_by_docstring(designs.draw_linear_network, designs.draw_instrumented_network),
}
HELD_OUT = "The same, held out"
GROUPS = {
    "ordinary": StudyGroup(
        "Nonlinear models, small arms, rare events", index_by_docstring(*ordinary.STUDIES), compare=True
    ),
    "further": StudyGroup(HELD_OUT, index_by_docstring(*ordinary.FURTHER_STUDIES), compare=True),
    "boundaries": StudyGroup("Jumps along a boundary", index_by_docstring(*boundaries.STUDIES)),
    "held-out-boundaries": StudyGroup(HELD_OUT, index_by_docstring(*boundaries.HELD_OUT)),
    "designs": StudyGroup("Estimands, weights, clusters, risk ratios", OPTION_STUDIES),
    "field": StudyGroup(
        "Missing outcomes, imputations, multiway clusters, replicate weights", designs.STUDIES
    ),
    "hard": StudyGroup("Undeclared clusters, heavy tails, poor overlap", index_by_docstring(*hard.STUDIES)),
    "held-out": StudyGroup(HELD_OUT, index_by_docstring(*hard.HELD_OUT)),
    "two-waves": StudyGroup("Two-wave panels with 5% treated", index_by_docstring(*hard.TWO_WAVES)),
    "doses": StudyGroup("Continuous treatments, overlap weights", index_by_docstring(*continuous.STUDIES)),
    "hard-doses": StudyGroup("The same, skewed or nonlinear", index_by_docstring(*continuous.HARDER)),
    "held-out-doses": StudyGroup(HELD_OUT, index_by_docstring(*continuous.HELD_OUT)),
    "networks": StudyGroup("Networks, by `dependent estimate`", NETWORK_STUDIES),
}


def measure_group(name: str, runs: int, pool: Executor) -> pd.DataFrame:
    """Return a row of `RESULTS_PATH` for each study of a group."""
    records = []
    for study, draw in GROUPS[name].studies.items():
        summary = measure_coverage(draw, runs, pool, ratio=study in RISK_RATIO_STUDIES)
        record = dict(group=name, study=study, release=at.__version__, runs=runs, **summary._asdict())
        if GROUPS[name].compare:
            peer = measure_coverage(draw, runs, pool, like="doubleml")
            record |= dict(like_doubleml_coverage=peer.coverage, like_doubleml_rmse=peer.rmse)
        records.append(record)
    return pd.DataFrame(records)


def format_summary(results: pd.DataFrame) -> str:
    """Format each group's range of coverage, over the studies that are answered in most runs."""
    answered = results[results.answer_rate > 0.5]
    rows = []
    for name, group in GROUPS.items():
        own = answered[answered.group == name]
        coverage_range = f"{own.coverage.min():.1%} to {own.coverage.max():.1%}"
        first = own.iloc[0]
        rows.append([f"`{name}`", group.title, len(own), coverage_range, f"{first.runs:,}", first.release])
    table = format_markdown_table(["group", "subject", "studies", "coverage", "runs each", "release"], rows)
    compared = answered.dropna(subset="like_doubleml_coverage")
    return (
        f"{table}\n\nOn the {len(compared)} studies of the first two groups, the linear models of "
        f"`--like doubleml` cover under 90% in {(compared.like_doubleml_coverage < 0.9).sum()}, and have "
        f"a larger root mean squared error in {(compared.like_doubleml_rmse > compared.rmse).sum()}."
    )


def format_weakest_studies(results: pd.DataFrame) -> str:
    """Format the studies under `MIN_COVERAGE` or `MIN_ANSWER_RATE`."""
    weakest = results[(results.coverage < MIN_COVERAGE) | (results.answer_rate < MIN_ANSWER_RATE)]
    rows = []
    for row in weakest.sort_values(["answer_rate", "coverage"], ascending=[False, True]).itertuples():
        figures = [f"{row.coverage:.1%}", f"{row.bias:+.3f}"] if row.answer_rate else ["-", "-"]
        rows.append([row.study, f"{row.answer_rate:.1%}", *figures])
    return format_markdown_table(["study", "answered", "coverage", "bias"], rows)


def publish_results(results: pd.DataFrame) -> None:
    """Write `RESULTS_PATH` in the order of `GROUPS`, and the two blocks that summarise it."""
    ordered = pd.concat(results[results.group == name] for name in GROUPS)
    ordered.to_csv(RESULTS_PATH, sep="\t", index=False, float_format="%.4g")
    publish_block("coverage-summary", format_summary(ordered))
    publish_block("weakest-studies", format_weakest_studies(ordered))


def check_intervals(kind: str, varying_noise: bool, rng: np.random.Generator) -> list[bool]:
    """Return whether our interval and the plug-in one hold the truth, under each of the settings."""
    case = Case(draw_study(rng, 1000, 70, kind, varying_noise=varying_noise), EFFECT)
    results = [case.estimate(seed=int(rng.integers(2**32)), **each) for each in LINEAR_SETTINGS.values()]
    return [low <= EFFECT <= high for result in results for low, high in (result.ci, result.plug_in_ci)]


def tabulate_linear_studies(runs: int, pool: Executor) -> str:
    """Our interval beside the plug-in one, where both models are right."""
    rows = []
    for seed, (kind, varying) in enumerate(product(KINDS, (False, True))):
        hits = np.mean(
            run_replicates(partial(check_intervals, kind, varying), runs, seed, pool).results, axis=0
        )
        cells = [f"{ours:.1%} ({plug_in:.1%})" for ours, plug_in in hits.reshape(-1, 2)]
        rows.append([kind, "varying" if varying else "constant", *cells])
    return format_markdown_table(["covariates", "noise", *LINEAR_SETTINGS], rows)


def main() -> None:
    """Rerun the groups that are named, or all. The other groups keep their stored results."""
    names = ["linear", *GROUPS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--runs", type=int, default=1000)
    arguments = parser.parse_args()
    runs = arguments.runs
    with open_executor() as pool:
        for name in arguments.groups:
            if name == "linear":
                note = (
                    f"{runs:,} runs each, so a coverage has an error of {math.sqrt(0.95 * 0.05 / runs):.1%}."
                )
                publish_block(name, f"{tabulate_linear_studies(runs, pool)}\n\n{note}")
                continue
            measured = measure_group(name, runs, pool)
            print(measured.to_string(index=False), end="\n\n")
            stored = pd.read_csv(RESULTS_PATH, sep="\t")
            publish_results(pd.concat([stored[stored.group != name], measured]))

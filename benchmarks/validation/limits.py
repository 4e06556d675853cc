"""The asymptotic variance against simulation, and the calibration of the tail share.

python -m benchmarks validation limits
"""

import math
from concurrent.futures import Executor
from itertools import pairwise
from typing import Any

import numpy as np

import aipw_theory as at
from aipw_theory.simulation.runner import open_executor
from aipw_theory.theory.limits import MAX_CLOSE_TAIL_SHARE, MIN_UNRELIABLE_TAIL_SHARE
from benchmarks.tables import format_markdown_table, format_options, publish_block

# The smaller of the two sample sizes, and the design.
DESIGNS: list[tuple[int, dict[str, Any]]] = [
    (2000, dict(p_over_n=0.07, gamma=0.1)),
    (2000, dict(p_over_n=0.03, gamma=1)),
    (1000, dict(p_over_n=0.07, gamma=1, ridge=0.3)),
    (1000, dict(p_over_n=0.04, gamma=0.5, sigma0=0.5, sigma1=2, effect_sd=1)),
    (2000, dict(p_over_n=0.015, gamma=0.5, fold_sizes=(2, 9, 9))),
    (1000, dict(p_over_n=0.05, gamma=1, intercept=-0.5, ridge=0.02, clip=0.02)),
    (1000, dict(p_over_n=0.05, gamma=0.5, ridge=0.1, covariates="uniform")),
    (1000, dict(p_over_n=0.05, gamma=0.5, clip=0.05, covariates="genotype")),
    (1000, dict(p_over_n=0.05, gamma=0.5, scheme="single-split", ridge=0.1)),
    (1000, dict(p_over_n=0.05, gamma=0.5, scheme="cyclic", ridge=0.1, normalize=True)),
    (500, dict(p_over_n=0.07, gamma=0.1, scheme="none")),
    (500, dict(p_over_n=0.1, gamma=1, scheme="none", intercept=-1, ridge=0.02)),
    (500, dict(p_over_n=0.2, gamma=2, scheme="none", clip=0.1)),
    (1000, dict(p_over_n=0.07, gamma=1, folds=2, ridge=0.1)),
    (1000, dict(p_over_n=0.07, gamma=1, folds=2, ridge=0.1, repeats=2)),
    (500, dict(p_over_n=0.06, gamma=1, folds=3, clip=0.05, repeats=3)),
    (1000, dict(p_over_n=0.07, gamma=0.1, folds=5)),
    (1000, dict(p_over_n=0.1, gamma=1, folds=5, intercept=-1, clip=0.05)),
    (1000, dict(p_over_n=0.1, gamma=1.5, folds=3, intercept=0.7, ridge=0.05, normalize=True)),
    (500, dict(p_over_n=0.08, gamma=0.5, folds=20)),
    (1000, dict(p_over_n=0.05, gamma=0.8, folds=4, fold_sizes=(1, 3, 6, 10), clip=0.02)),
    (1000, dict(p_over_n=0.02, gamma=0.5, folds=5, treated_share=0.1, clip=0.02)),
    (1000, dict(p_over_n=0.05, gamma=1, folds=5, intercept=-0.7, no_fit_intercept=True, ridge=0.05)),
    (500, dict(p_over_n=0.1, gamma=3, folds=5, ridge=math.inf)),
]
# fmt: off
WIDER_DESIGNS: list[tuple[int, dict[str, Any]]] = [
    (600, dict(p_over_n=0.15, gamma=1.5, folds=3, ridge=0.1, correlation=0.8, alignment=0)),
    (1000, dict(p_over_n=0.06, gamma=1, ridge=0.2, eigenvalues=(0.5, 5.5), eigenvalue_shares=(9, 1))),
    (600, dict(p_over_n=0.1, gamma=1, like="estimate", correlation=0.6, alignment=2)),
    (800, dict(p_over_n=0.1, gamma=1, folds=5, estimand="att", treated_share=0.2, ridge=0.1, effect_sd=1)),
    (1000, dict(p_over_n=0.04, gamma=0.5, estimand="atc", ridge=0.2, normalize=True, sigma1=2)),
    (500, dict(p_over_n=0.1, gamma=0.8, like="r-aipw", effect_sd=1)),
    (300, dict(p_over_n=0.4, gamma=1, folds=3, outcome_model="pooled", estimand="att", ridge=1)),
    (600, dict(p_over_n=0.1, gamma=1, folds=3, ridge=0.1, outcome_ridge=0.3, outcome_sd=2, confounding=0)),
    (600, dict(p_over_n=0.1, gamma=1, folds=5, ridge=0.2, correlation=0.7, outcome_ridge=0.5, outcome_sd=1,
               confounding=0.5)),
    (150, dict(p_over_n=1.2, gamma=1, folds=2, ridge=2, outcome_ridge=1, outcome_sd=1, confounding=0.3,
               effect_sd=0.5)),
    (120, dict(p_over_n=2, gamma=1.5, scheme="none", ridge=1, correlation=0.8, outcome_model="pooled",
               outcome_ridge=2, outcome_sd=1, confounding=-0.4)),
    (400, dict(p_over_n=0.3, gamma=1, folds=3, estimand="att", ridge=0.5, outcome_ridge=0.3, outcome_sd=2,
               confounding=1)),
]
CONFOUNDED, PARTIAL = dict(gamma=1, outcome_sd=1, confounding=1), dict(score="partially-linear")
SPARSE_DESIGNS: list[tuple[int, dict[str, Any]]] = [
    (300, dict(p_over_n=0.4, like="doubleml", lasso=0.04, outcome_lasso=0.13, nonzero=6)),
    (150, dict(p_over_n=2, folds=2, lasso=0.08, outcome_lasso=0.3, nonzero=3, normalize=True)),
    (450, dict(p_over_n=0.2, lasso=0.07, outcome_lasso=0.2, nonzero=4, confounding=0.6, effect_sd=1)),
    (450, dict(p_over_n=0.2, scheme="cyclic", lasso=0.04, ridge=0.1, outcome_lasso=0.1, outcome_ridge=0.3,
               nonzero=10)),
    (300, dict(p_over_n=0.3, folds=2, repeats=3, lasso=0.06, outcome_lasso=0.2, nonzero=5, sigma1=2)),
    (400, dict(p_over_n=0.3, folds=3, fold_sizes=(1, 2, 4), lasso=0.04, outcome_lasso=0.1, nonzero=5,
               estimand="att", treated_share=0.3, effect_sd=1)),
    (300, dict(p_over_n=0.5, folds=3, lasso=0.04, clip=0.2, outcome_lasso=0.1, nonzero=5,
               outcome_model="pooled", effect_sd=1)),
    (150, dict(p_over_n=1.5, scheme="none", lasso=0.05, outcome_lasso=0.15, nonzero=3, estimand="atc",
               normalize=True)),
    (400, dict(p_over_n=0.1, folds=3, lasso=0.03, nonzero=4)),
    (300, dict(p_over_n=0.4, folds=5, **PARTIAL, lasso=0.04, outcome_lasso=0.1, nonzero=6, effect=0.5,
               effect_sd=1)),
    (150, dict(p_over_n=3, folds=2, **PARTIAL, treatment_sd=1, lasso=0.25, outcome_lasso=0.3, nonzero=3,
               effect=0.5)),
    (300, dict(p_over_n=0.3, **PARTIAL, treatment_sd=0.7, lasso=0.1, ridge=0.1, outcome_lasso=0.2, nonzero=4,
               effect=-1, effect_sd=0.7)),
    (400, dict(p_over_n=0.1, folds=2, repeats=2, **PARTIAL, treated_share=0.3, effect=2)),
    (200, dict(p_over_n=1.2, folds=3, fold_sizes=(1, 2, 3), **PARTIAL, treatment_model="linear", ridge=1,
               outcome_ridge=0.5, correlation=0.6, effect=1)),
    (400, dict(p_over_n=0.1, scheme="cyclic", **PARTIAL, treatment_sd=1, effect_sd=1)),
    (300, dict(p_over_n=0.2, like="estimate", **PARTIAL, gamma=2, sigma1=2, effect=1, effect_sd=1)),
]
# fmt: on
HEAVY_TAILED = dict(kappa=0.21, gamma=1, n=10_000)
REPLICATES, SPARSE_REPLICATES = (500, 125), (1200, 400)
HEADER = ["worst designs", "asymptotic variance", "n", "gap at n", "gap at 4n", "z"]

Pair = tuple[at.Simulation, at.Simulation]


def compute_gap(run: at.Simulation) -> float:
    """Return how far the simulated variance lies above the asymptotic one."""
    return run.variance / run.theory - 1


def enlarge_design(design: dict[str, Any]) -> dict[str, Any]:
    """Return the design at 4n with the same asymptotic values: more confounders, and a smaller lasso."""
    factors = {"nonzero": 4, "lasso": 0.5, "outcome_lasso": 0.5}
    return design | {name: design[name] * factor for name, factor in factors.items() if name in design}


def simulate_pairs(
    designs: list[tuple[int, dict[str, Any]]], first_seed: int, replicates: tuple[int, int], pool: Executor
) -> list[Pair]:
    """Return each design at n and at 4n."""
    return [
        (
            at.simulate(n=n, replicates=replicates[0], seed=2 * seed, executor=pool, **design),
            at.simulate(
                n=4 * n, replicates=replicates[1], seed=2 * seed + 1, executor=pool, **enlarge_design(design)
            ),
        )
        for seed, (n, design) in enumerate(designs, first_seed)
    ]


def compute_z_score(small: at.Simulation, large: at.Simulation) -> float:
    """Weights are exponentials, so it is the log of the ratio that has a term in 1/n. This removes it."""
    extrapolated = 4 * math.log1p(compute_gap(large)) - math.log1p(compute_gap(small))
    return extrapolated / math.hypot(4 * large.std_error / large.variance, small.std_error / small.variance)


def format_variance_cells(design: dict[str, Any], pair: Pair) -> list[str]:
    """Format the cells under `HEADER`."""
    small, large = pair
    gaps = (f"{compute_gap(run):+.1%} ± {run.std_error / run.theory:.1%}" for run in pair)
    return [
        format_options(design),
        f"{large.theory:.4g}",
        f"{small.n:,}",
        *gaps,
        f"{compute_z_score(*pair):+.1f}",
    ]


def summarize_pairs(pairs: list[Pair]) -> str:
    """Summarise the z-scores, and the largest errors at 4n of the bias and the plug-in variance."""
    scores = np.array([compute_z_score(*pair) for pair in pairs])
    shrinking = sum(abs(compute_gap(large)) < abs(compute_gap(small)) for small, large in pairs)
    failed = sum(run.separated + run.singular for pair in pairs for run in pair)
    summary = (
        f"The gap shrinks in {shrinking} of the {len(pairs)} designs. "
        f"{np.sum(np.abs(scores) < 2)} of their z are within ±2, and the root mean square is "
        f"{np.sqrt(np.mean(scores**2)):.2f}. {failed} replicates failed."
    )
    if not (bias_errors := [abs(large.bias - large.theory_bias) for _, large in pairs if large.biased]):
        return summary
    plug_in_gap = max(abs(large.plug_in_variance / large.theory_plug_in_variance - 1) for _, large in pairs)
    return (
        f"{summary} At 4n, every bias is within {max(bias_errors):.3f} of its asymptotic value, "
        f"and every plug-in variance within {plug_in_gap:.1%}."
    )


def publish_designs(block: str, designs: list[tuple[int, dict[str, Any]]], pairs: list[Pair]) -> None:
    """Print every design. Publish the one with the largest gap at 4n, and the three with the largest |z|."""
    rows = [format_variance_cells(design, pair) for (_, design), pair in zip(designs, pairs, strict=True)]
    print(format_markdown_table(HEADER, rows), end="\n\n")
    largest_gap = np.argmax([abs(compute_gap(large)) for _, large in pairs])
    largest_scores = np.argsort([abs(compute_z_score(*pair)) for pair in pairs])[-3:]
    worst_rows = [rows[index] for index in sorted({largest_gap, *largest_scores})]
    publish_block(block, f"{summarize_pairs(pairs)}\n\n{format_markdown_table(HEADER, worst_rows)}")


def publish_tail_shares(runs: list[at.Simulation], pool: Executor) -> None:
    """Publish the gap and the spread between data sets, by tail share."""
    heavy = at.simulate(replicates=100, executor=pool, **HEAVY_TAILED)
    rows = []
    for low, high in pairwise((0, MAX_CLOSE_TAIL_SHARE, 0.15, MIN_UNRELIABLE_TAIL_SHARE, 1)):
        group = [run for run in runs if low <= run.tail_share < high]
        gaps, spreads = (
            [compute_gap(run) for run in group],
            [run.quartiles[2] / run.quartiles[0] for run in group],
        )
        ranges = f"{min(gaps):+.1%} to {max(gaps):+.1%}", f"{min(spreads):.2f} to {max(spreads):.2f}"
        rows.append([f"{low:.0%} to {high:.0%}", len(group), f"{np.median(gaps):+.1%}", *ranges])
    header = ["tail share", "runs", "median gap", "range of gaps", "upper quartile / lower quartile"]
    example = (
        f"At {format_options(HEAVY_TAILED)} the tail share is {heavy.tail_share:.0%}. "
        f"The asymptotic variance is {heavy.theory:.0f}; "
        f"{heavy.replicates} data sets gave quartiles {', '.join(f'{q:,.0f}' for q in heavy.quartiles)} "
        f"and a mean of {heavy.variance:,.0f}."
    )
    publish_block("tails", f"{format_markdown_table(header, rows)}\n\n{example}")


def main() -> None:
    """Rebuild the four tables."""
    with open_executor() as pool:
        first = simulate_pairs(DESIGNS, 0, REPLICATES, pool)
        publish_designs("limit", DESIGNS, first)
        wider = simulate_pairs(WIDER_DESIGNS, len(DESIGNS), REPLICATES, pool)
        publish_designs("wider", WIDER_DESIGNS, wider)
        designs = [(n, CONFOUNDED | design) for n, design in SPARSE_DESIGNS]
        sparse = simulate_pairs(designs, len(first + wider), SPARSE_REPLICATES, pool)
        publish_designs("sparse", SPARSE_DESIGNS, sparse)
        publish_tail_shares([run for pair in first + wider + sparse for run in pair], pool)

"""Random designs over the whole accepted domain, each against a quadrature twice as fine.

python -m benchmarks validation stress [COUNT]
"""

import math
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import aipw_theory as at
from aipw_theory.model.estimator import AIPW_ONLY, Penalty
from aipw_theory.model.parse_design import SPECTRUM_OPTIONS, resolve_design
from aipw_theory.model.scheme import resolve_scheme
from aipw_theory.numerics.quadrature import FINE, use_precision
from aipw_theory.simulation.runner import open_executor, run_replicates
from aipw_theory.theory.variance import compute_variance
from benchmarks.tables import format_markdown_table, publish_block

# The kinds of design. The last four are calls of `variance` too.
ACCURACY = {
    "threshold": 1e-12,
    "fixed_point": 1e-9,
    "variance": 1e-9,
    "ridge outcome": 1e-7,
    "partially linear": 1e-7,
    "lasso": 2e-3,
    "correlated lasso": 2e-2,
}
LASSO_BIAS_ACCURACY = 1e-6
_MAX_SAMPLED_PS, _MIN_SAMPLED_ARM_SIZE = (40, 40, 40, 150), 25
_DESIGNS_PER_CORRELATED_LASSO = 100
_VARIANCES = ("variance", "own", "within_pair", "between_pair")
CAUSES = ("does not exist here", "too unstable", "too few rows", "too large for a float")


class Outcome(NamedTuple):
    """What one design gave. `verdict` is "answer", a cause of refusal, or the text of a fault."""

    kind: str
    verdict: str
    error: float
    design: dict[str, Any]


def _draw_choice(rng: np.random.Generator, *options: Any) -> Any:
    return options[rng.integers(len(options))]


def _draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def draw_design(rng: np.random.Generator) -> tuple[str, dict[str, Any]]:
    """Draw a kind and its options. Edges of the domain are drawn far more often than their size."""
    kind, design = _draw_aipw_design(rng)
    if kind != "variance":
        return kind, design
    if rng.random() < 0.25:
        kind, design = "partially linear", _draw_partially_linear(rng, design)
    if rng.random() < 0.25:
        return "lasso", _add_lasso(rng, design)
    return "ridge outcome" if kind == "variance" and "outcome_ridge" in design else kind, design


def _draw_partially_linear(rng: np.random.Generator, aipw: dict[str, Any]) -> dict[str, Any]:
    pick, log_uniform = partial(_draw_choice, rng), partial(_draw_log_uniform, rng)
    design = {name: value for name, value in aipw.items() if name not in AIPW_ONLY}
    design |= {"score": "partially-linear", "effect": pick(0, rng.uniform(-2, 2), log_uniform(1e-3, 1e3))}
    design["p_over_n"] *= pick(1, 1, 2)
    if rng.random() < 0.6:
        design |= {"treatment_model": "linear", "fit_intercept": True}
        if rng.random() < 0.6:
            del design["treated_share"]
            design["treatment_sd"] = pick(1, log_uniform(0.1, 10), log_uniform(1e-3, 1e3))
            design["gamma"] *= design["treatment_sd"]
            design["effect"] *= design["sigma1"] / design["treatment_sd"]  # which keeps it within its limit
    return design | pick({}, {}, {}, {"like": "estimate"})


def _add_lasso(rng: np.random.Generator, dense: dict[str, Any]) -> dict[str, Any]:
    pick, log_uniform = partial(_draw_choice, rng), partial(_draw_log_uniform, rng)
    design = {name: value for name, value in dense.items() if name not in (*SPECTRUM_OPTIONS, "p_over_n")}
    n, fits = (
        round(log_uniform(50, 1e6)),
        pick(["lasso"], ["outcome_lasso"], *[["lasso", "outcome_lasso"]] * 4),
    )
    wide = pick(rng.uniform(0, 1), log_uniform(1e-3, 10), rng.uniform(1, 3), 50)
    p = max(round(n * (wide if len(fits) == 2 else min(dense["p_over_n"], 50))), 3)
    design |= {"n": n, "p": p, "outcome_sd": pick(1, log_uniform(0.1, 10), log_uniform(1e-3, 1e3))}
    design["confounding"] = pick(1, 1, 0, rng.uniform(-1, 1))
    max_count = min(p // (1 + (design["confounding"] != 1) + bool(design["effect_sd"])), 10**5)
    design["nonzero"] = pick(1, max_count, min(10, max_count), round(log_uniform(1, max_count)))
    design["decay"] = pick(0, 0, 0, 1, 2, rng.uniform(0, 10))
    for name in fits:
        usual = log_uniform(0.1, 5) / math.sqrt(n)
        design[name] = pick(
            *[usual] * 4, "auto", "auto", log_uniform(1e-6, 1e3), pick(math.inf, log_uniform(1e-12, 1e-4))
        )
        if rng.random() < 0.7:
            design.pop(name.replace("lasso", "ridge"), None)
    return design | {"lasso_grid": pick("fine", "sklearn")}


def _draw_spectrum(rng: np.random.Generator) -> dict[str, Any]:
    pick = partial(_draw_choice, rng)
    count, decades = pick(1, 2, 3, 30), pick(1, 1, 2, 4)
    listed = {
        "eigenvalues": (10 ** rng.uniform(-decades, decades, count)).tolist(),
        "eigenvalue_shares": (1e-3 + rng.random(count) ** 3).tolist(),
    }
    spectrum = pick(listed, {"correlation": pick(rng.uniform(-0.9, 0.9), 0.99, 0.999)})
    return spectrum | {"alignment": pick(1, rng.uniform(-1, 4), rng.uniform(-10, 10))}


def _draw_aipw_design(rng: np.random.Generator) -> tuple[str, dict[str, Any]]:
    pick, log_uniform = partial(_draw_choice, rng), partial(_draw_log_uniform, rng)
    gamma = pick(rng.uniform(0, 2), rng.uniform(0, 5), rng.uniform(0, 20), pick(0, 20, log_uniform(1e-6, 50)))
    share = pick(0.5, rng.uniform(0.01, 0.99), rng.uniform(0.01, 0.99), pick(0.001, 0.01, 0.99, 0.999))
    design = {"gamma": gamma, "treated_share": share, "fit_intercept": bool(rng.random() < 0.85)}
    function = pick("threshold", *["fixed_point"] * 3, *["variance"] * 6)
    if function == "threshold":
        return function, design
    threshold = at.threshold(**design).threshold
    ridge = pick(0, 0, log_uniform(1e-8, 1), log_uniform(1e-3, 1e3), pick(math.inf, log_uniform(1e-12, 1e40)))
    nearness = pick(
        rng.random(), rng.random(), log_uniform(1e-8, 1), 1 - log_uniform(4e-4, 1), rng.uniform(0.9, 1.1)
    )
    design["ridge"] = ridge
    if rng.random() < 0.4:
        design |= _draw_spectrum(rng)
    if function == "fixed_point":
        kappa = pick(nearness * threshold, log_uniform(1e-6, 1000)) if ridge else nearness * threshold
        return function, {**design, "kappa": max(kappa, 1e-12)}

    options: dict[str, Any] = {
        "scheme": pick("three-way", "three-way", "cyclic", "single-split", "none", *["k-fold"] * 3)
    }
    cells = {"none": 1, "k-fold": pick(2, 3, 5, 10, int(log_uniform(2, 1001)))}.get(options["scheme"], 3)
    if options["scheme"] == "k-fold":
        options |= {"folds": cells, "repeats": pick(1, 1, 1, 2, 100)}
    if rng.random() < (0.25 if cells <= 3 else 0.02):
        options["fold_sizes"] = (1 + pick(1, 3, 100) * rng.random(cells) ** 2).tolist()
    scheme = resolve_scheme(**options)
    estimand, model = pick("ate", "ate", "att", "atc"), pick("separate", "separate", "pooled")
    options |= {"estimand": estimand, "outcome_model": model}
    arm = {"ate": min(share, 1 - share), "att": 1 - share, "atc": share}[estimand]
    least_squares = scheme.shares[1].min() * (1 if model == "pooled" else arm)
    if rng.random() < 0.3:
        options["outcome_ridge"] = pick(
            log_uniform(1e-3, 1e3), log_uniform(1e-3, 10), log_uniform(1e-8, 1), math.inf
        )
        options |= {"outcome_sd": log_uniform(0.1, 10), "confounding": pick(0, 1, rng.uniform(-1, 1))}
        least_squares *= pick(1, 3, log_uniform(1, 1000))
    limit = least_squares if ridge else min(least_squares, threshold * scheme.shares[0].min())
    return function, {
        **design,
        **options,
        "p_over_n": max(nearness * limit, 1e-12),
        "clip": pick(0, 0, 0.01, pick(rng.uniform(0, 0.5), log_uniform(1e-12, 0.1))),
        "normalize": bool(rng.random() < 0.25),
        "sigma1": pick(1, log_uniform(0.01, 100)),
        "effect_sd": pick(0, rng.uniform(0, 3)),
    }


def check_random_design(rng: np.random.Generator) -> Outcome:
    """Solve one random design twice."""
    name, design = draw_design(rng)
    function = partial(
        getattr(at, name) if name in ("threshold", "fixed_point") else _compute_variance, **design
    )
    try:
        with warnings.catch_warnings(action="error"):
            result = function()
            again = partial(function, tuned=result) if "auto" in design.values() else function
            with use_precision(FINE):
                return Outcome(name, "answer", _compute_max_error(name, result, again), design)
    except at.NoAnswerError as error:
        return Outcome(name, next((cause for cause in CAUSES if cause in str(error)), str(error)), 0, design)
    except Exception as error:
        return Outcome(name, repr(error), 0, design)


def draw_correlated_lasso(rng: np.random.Generator) -> tuple[dict[str, Any], dict[str, Any]]:
    """Draw a lasso design that is small enough to sample quickly, and a spectrum for it."""
    kind, design = draw_design(rng)
    while kind != "lasso" or len(design.get("fold_sizes", ())) > 3:
        kind, design = draw_design(rng)
    max_p = _draw_choice(rng, *_MAX_SAMPLED_PS)
    shrinkage = min(max_p / design["p"], 1)
    share = design.get("treated_share", 0.5)
    min_n = _MIN_SAMPLED_ARM_SIZE / min(share, 1 - share)
    n, p = round(max(design["n"] * shrinkage, min_n)), min(design["p"], max_p)
    lassos = {name: design[name] for name in ("lasso", "outcome_lasso") if design.get(name, "auto") != "auto"}
    design |= {name: value * math.sqrt(design["n"] / n) for name, value in lassos.items()}
    return design | {"n": n, "p": p, "nonzero": min(design["nonzero"], p // 3)}, _draw_spectrum(rng)


def check_correlated_lasso(rng: np.random.Generator) -> Outcome:
    """Solve a random design with its spectrum, and compare a negligible correlation with none.

    The error is the part of that difference beyond four Monte Carlo standard errors.
    """
    (design, spectrum), kind = draw_correlated_lasso(rng), "correlated lasso"
    try:
        with warnings.catch_warnings(action="error"):
            result = _compute_variance(**design, **spectrum)
            if not (result.variance > 0 and math.isfinite(result.bias + result.plug_in_variance)):
                return Outcome(kind, "no positive variance", 0, design | spectrum)
            exact, sampled = (_compute_variance(result, **design, correlation=rho) for rho in (0, 1e-9))
    except at.NoAnswerError as error:
        cause = next((cause for cause in CAUSES if cause in str(error)), str(error))
        return Outcome(kind, cause, 0, design | spectrum)
    except Exception as error:
        return Outcome(kind, repr(error), 0, design | spectrum)
    scales = dict(bias=exact.rmse, variance=exact.variance, plug_in_variance=exact.plug_in_variance)
    errors = (
        (abs(getattr(sampled, name) - getattr(exact, name)) - 4 * getattr(sampled.monte_carlo_error, name))
        / scale
        for name, scale in scales.items()
    )
    return Outcome(kind, "answer", max(0, *errors), design | spectrum)


def _compute_variance(tuned: Any = None, **options: Any) -> Any:
    """Return `variance` without an error's slow search for suggestions, at the penalties of `tuned`."""
    design = resolve_design(options)
    if tuned is not None:
        treatment, outcome = design.estimator.penalties
        if treatment.is_tuned:
            treatment = Penalty(ridge=tuned.ridge, lasso=tuned.lasso)
        lassos = dict(lasso=tuned.outcome_lasso, treated_lasso=tuned.treated_outcome_lasso)
        design = design.with_penalties(treatment, Penalty(ridge=outcome.ridge, **lassos))
    return compute_variance(design)


def is_fault(outcome: Outcome) -> bool:
    """Return False only for an accurate answer, or an error with a known cause."""
    return outcome.verdict not in ("answer", *CAUSES) or not outcome.error <= ACCURACY[outcome.kind]


def _compute_max_error(name: str, result: Any, again: Callable[..., Any]) -> float:
    """Return the largest error over the fields, each on the scale that docs/evidence/accuracy.md states."""
    finer = again()
    if name == "threshold":
        scales = {"threshold": finer.threshold}
    elif name == "fixed_point":
        scales = {field: getattr(finer, field) or 1 for field in ("alpha", "sigma", "prox_step")}
        scales["fitted_intercept"] = 1 + abs(finer.fitted_intercept)
    else:
        scales = dict.fromkeys(("own", "within_pair", "between_pair"), max(finer.variance, finer.own))
        scales |= {"variance": finer.variance, "plug_in_variance": finer.plug_in_variance, "clipped_share": 1}
        scales["imbalance"] = 1 + np.array(finer.imbalance) + math.sqrt(finer.own) / max(1, finer.sigma1)
        scales["bias"] = (finer.outcome_sd or 1) * scales["imbalance"].max()
        if finer.score == "partially-linear":
            del scales["imbalance"], scales["clipped_share"]
            scales["bias"] = abs(finer.effect) + abs(finer.bias) + math.sqrt(finer.own)
        if name == "lasso":
            scales["bias"] *= LASSO_BIAS_ACCURACY / ACCURACY[name]
        if _is_constant_on_the_clip(finer, again):  # these figures then have a step
            stepped = _VARIANCES if finer.outcome_ridge or finer.outcome_lasso else ()
            scales = {field: scales[field] for field in scales if field not in ("clipped_share", *stepped)}
    errors = (
        np.abs(np.subtract(getattr(result, field), getattr(finer, field))) / scale
        for field, scale in scales.items()
    )
    return float(np.max([np.max(error) for error in errors]))


def _is_constant_on_the_clip(result: Any, again: Callable[..., Any]) -> bool:
    if not math.isclose(min(result.treated_share, 1 - result.treated_share), result.clip):
        return False
    has_no_slope = result.lasso and math.isclose(
        result.plug_in_variance, again(lasso=math.inf).plug_in_variance, rel_tol=1e-6
    )
    return bool(has_no_slope or result.ridge > 100 or result.gamma + result.kappa < 1e-5)


def main() -> None:
    """Run the designs, list any faults, and rewrite the table."""
    count = int(sys.argv[1]) if sys.argv[1:] else 100_000
    with open_executor() as pool:
        outcomes = run_replicates(check_random_design, count, 1, pool).results
        sampled_count = max(count // _DESIGNS_PER_CORRELATED_LASSO, 10)
        outcomes += run_replicates(check_correlated_lasso, sampled_count, 2, pool).results
    by_kind = defaultdict(list)
    for outcome in outcomes:
        by_kind[outcome.kind].append(outcome)
        if is_fault(outcome):
            print("FAULT", outcome)
    rows = []
    for name, bound in ACCURACY.items():
        group = by_kind[name]
        verdicts, errors = (
            Counter(o.verdict for o in group),
            [o.error for o in group if o.verdict == "answer"],
        )
        refusals = "; ".join(f"{verdicts[cause]:,} {cause}" for cause in CAUSES if verdicts[cause]) or "none"
        spread = (
            f"{error:.0e}" for error in (np.median(errors), np.quantile(errors, 0.999), max(errors), bound)
        )
        rows.append(
            [
                f"`{name}`" if hasattr(at, name) else name,
                f"{len(errors):,}",
                *spread,
                refusals,
                sum(map(is_fault, group)),
            ]
        )
    header = ["kind", "answers", "median error", "99.9%", "largest", "bound", "refusals", "faults"]
    publish_block("stress", f"{len(outcomes):,} designs:\n\n{format_markdown_table(header, rows)}")

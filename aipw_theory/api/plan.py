"""The public `plan`: parse its options into a `PlanProblem`, and solve it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, TypedDict, Unpack

from aipw_theory.api.options import DistributedOptions, LevelOption
from aipw_theory.exceptions import InputError, NoAnswerError, WayOut
from aipw_theory.model import design_file, parse_design
from aipw_theory.model.design import Population, Treatment
from aipw_theory.model.estimator import get_score
from aipw_theory.model.options import MAX_SCALE, ScalarDesignOptions
from aipw_theory.numerics.intervals import resolve_level
from aipw_theory.options import option, public
from aipw_theory.planning.alternatives import Options, attach_suggestions
from aipw_theory.planning.curve import PENALTY_OPTIONS
from aipw_theory.planning.plan import Plan, solve_plan
from aipw_theory.planning.power import MAX_N, MIN_PLAN_CLUSTERS, Clustering, PowerModel
from aipw_theory.planning.sample_size import FiniteSampleCorrector, PlanProblem, find_n_for_coverage
from aipw_theory.utils.formatting import format_percent
from aipw_theory.utils.validation import check_bool, check_integer, check_number, quote_option
lazy from aipw_theory.simulation.runner import open_executor

_DEFAULT_POWER = 0.8
_CLUSTER_SIZE_RANGE = (1, MAX_N / MIN_PLAN_CLUSTERS)
_GAUSSIAN_KURTOSIS = 3


class PowerOptions(TypedDict, total=False):
    """The options of `plan` that are not part of a design."""

    power: Annotated[float | None, option("The probability of detecting the effect.")]
    cluster_size: Annotated[
        float | None,
        option(
            "The mean number of rows in a cluster. It gives the clusters needed, and Student's test on "
            "them. It goes with `design_effect`.",
            section="Clusters and weights",
        ),
    ]
    cluster_freedom: Annotated[
        float | None,
        option(
            "The degrees of freedom that a cluster adds, at most 1. By default, that of equal clusters "
            "that are each in one arm, or each have one value of a continuous treatment.",
            section="Clusters and weights",
        ),
    ]


class _PlanOptions(ScalarDesignOptions, PowerOptions, LevelOption, DistributedOptions):
    pass


@public
def plan(*, coverage: float | None = None, limit_only: bool = False, **options: Unpack[_PlanOptions]) -> Plan:
    """Solve for the one of `n`, `p`, `effect` and `power` that is left out.

    The test is two-sided, on the true variance: the z-test, Student's with clusters, or Newcombe's interval
    for a 0/1 outcome. A short seeded simulation corrects the asymptotic variance where it is too low.

    >>> plan(p=100, effect=0.1, power=0.8, gamma=0.5, folds=5, limit_only=True).n
    3685

    Args:
        effect: The effect to detect. With `risk` it is a difference of risks, and its sign matters.
        coverage: In place of `n`: the n from which the 95% plug-in interval covers this share.
        limit_only: Skip the simulation that corrects small or heavy-tailed studies.
    """
    given: dict[str, Any] = dict(options)
    pilot = None
    if "design" in given:
        # The pilot's estimated effect is not the effect to detect.
        pilot = given["design"] = {**design_file.read_design(given["design"]), "effect": None}
        given = _resolve_cluster_size(pilot, given)
    merged, coverage_n = _merge_sizes(given), None
    if coverage is not None:
        coverage = check_number("coverage", coverage, 0, 0.95, above=True, below=True)
        if "n" not in given and not merged.keys() >= {"effect", "power"}:
            merged = merged if "effect" in merged else {"power": _DEFAULT_POWER} | merged
            coverage_n = merged["n"] = _solve_coverage(merged, coverage)
    problem, seed = _parse_problem(merged), options["seed"]
    intervals = design_file.read_pilot_intervals(pilot, given) if pilot else {}
    if "design_effect" in intervals:  # Its interval is the whole variance's, so it includes the others.
        intervals = {name: ends for name, ends in intervals.items() if name in ("design_effect", "risk")}
    bounds = [_parse_populations(problem, merged, name, ends) for name, ends in intervals.items()]
    solve = partial(solve_plan, problem, bounds, merged.get("like"), coverage, coverage_n, seed)
    with attach_suggestions(given, design_file.parse_design):
        if check_bool("limit_only", limit_only):
            return solve(None)
        with open_executor(options.get("jobs"), options.get("executor")) as pool:
            return solve(FiniteSampleCorrector(problem, pool, seed))


def _resolve_cluster_size(pilot: Options, given: dict[str, Any]) -> dict[str, Any]:
    """Return `given`, or raise if its `cluster_size` invalidates the design effect that `pilot` stores."""
    stored = design_file.select_stored_options(pilot, {})
    if "cluster_size" not in given or "design_effect" in given or stored.get("design_effect") is None:
        return given
    size = check_number("cluster_size", given["cluster_size"], *_CLUSTER_SIZE_RANGE)
    if size == stored["cluster_size"]:
        return {name: value for name, value in given.items() if name != "cluster_size"}
    design_effect = check_number("design_effect", stored["design_effect"])
    measured_on, suggestions = "unclustered rows", []
    if stored["cluster_size"] is not None:
        pilot_size = check_number("cluster_size", stored["cluster_size"], *_CLUSTER_SIZE_RANGE)
        measured_on = f"clusters of {pilot_size:.4g} rows"
        if pilot_size > 1 and design_effect >= 1:
            # Kish's formula, 1 + (size - 1) * correlation, at the correlation that the pilot implies.
            scaled = 1 + (size - 1) * (design_effect - 1) / (pilot_size - 1)
            label = "the same within-cluster correlation, if clustering is all of the design effect"
            suggestions.append(WayOut(label, {"design_effect": float(f"{scaled:.4g}")}))
    raise InputError(
        f"The design effect of {design_effect:.4g} is for {measured_on}, and `cluster_size` is {size:g}. "
        "Give `design_effect` for that size.",
        suggestions,
    )


def _solve_coverage(options: Options, coverage: float) -> int:
    """Return the n from which the plug-in interval has this `coverage`, or raise."""
    if "p" not in options:
        raise InputError("`coverage` asks for the n that a given number of covariates needs. Give `p`.")
    problem = _parse_problem({**options, "n": MAX_N})
    if problem.unknown == "effect" and problem.model.design.estimator.score.depends_on_effect:
        raise InputError("The partially linear score's coverage depends on the true effect. Give `effect`.")
    assert problem.p is not None
    if n := find_n_for_coverage(problem.model, problem.p, coverage):
        return n
    fixed = [name for name in (*PENALTY_OPTIONS, "clip") if options.get(name) not in (None, 0, "auto")]
    changes = {name: "auto" if name.endswith("lasso") else 0 for name in fixed}
    if "like" in options and get_score(options).has_weights:
        changes["clip"] = 0
    raise NoAnswerError(
        f"At no n does the plug-in interval cover {format_percent(coverage)}: "
        "a penalty or a clip that is a fixed number leaves an error that does not shrink with n.",
        [WayOut("ones that vanish", changes)] if changes else [],
    )


def _merge_sizes(given: Options) -> dict[str, Any]:
    """Merge `given` with its design file, with p in place of a ratio and without the size to solve for."""
    options = design_file.merge_design_file(given)
    if {"design", "effect", "power"} <= given.keys():
        # A stored design holds both n and p, so the first that was not given again is the unknown.
        options.pop(next((name for name in ("n", "p") if name not in given), ""), None)
    if options.keys() & {"kappa", "p_over_n"}:
        if "n" not in options:
            raise InputError("plan holds p fixed while n changes, so a ratio does not describe it. Give `p`.")
        design = parse_design.resolve_design(options)
        options["p"] = max(round(design.p_over_n * design.n), 1)
    return {name: value for name, value in options.items() if name not in ("kappa", "p_over_n")}


def _parse_problem(options: Options) -> PlanProblem:
    unknown = [name for name in ("n", "p", "effect", "power") if name not in options]
    if len(unknown) != 1:
        cause = f"{' and '.join(map(quote_option, unknown))} are missing" if unknown else "all four are given"
        raise InputError(f"Give all but one of `n`, `p`, `effect` and `power`; {cause}.")
    level, design = resolve_level(options["level"]), parse_design.resolve_unsized_design(options)
    parse_design.require_single_design(design)
    if "effect" in options and abs(design.population.outcome.effect) < 1 / MAX_SCALE:
        raise InputError("`effect` must not be 0: no study has power against no effect.")
    n = check_integer("n", options["n"], 2, MAX_N) if "n" in options else None
    if p := check_integer("p", options["p"], 1, MAX_N) if "p" in options else None:
        parse_design.check_covariate_count(design.with_size(n or p, p))
    if (power := options.get("power")) is not None:
        power = check_number("power", power, 1 - level, 1, above=True, below=True)
    clustering = _parse_clustering(options, design.population.treatment, n)
    model = PowerModel(design=design, level=level, clustering=clustering)
    return PlanProblem(unknown=unknown[0], n=n, p=p, power=power, model=model)


def _parse_clustering(options: Options, treatment: Treatment, n: int | None) -> Clustering | None:
    if "cluster_size" not in options:
        if "cluster_freedom" in options:
            raise InputError("`cluster_freedom` describes clusters. Give their `cluster_size`.")
        return None
    if "design_effect" not in options:
        raise InputError(
            "Clusters change the variance. Give `design_effect` beside `cluster_size`: for whole clusters in "
            "one arm it is about 1 + (size - 1) * the correlation of two outcomes in a cluster."
        )
    # Satterthwaite's degrees of freedom per cluster, for equal clusters with one treatment each, are the
    # reciprocal of the treatment's kurtosis. For two arms that is Welch's formula.
    default = 1 / _GAUSSIAN_KURTOSIS
    if not treatment.is_continuous:
        control, treated = treatment.arm_shares
        default = float(control * treated / (control**3 + treated**3))
    size = check_number("cluster_size", options["cluster_size"], *_CLUSTER_SIZE_RANGE)
    per_cluster = check_number("cluster_freedom", options.get("cluster_freedom", default), 0, 1, above=True)
    clustering = Clustering(size=size, degrees_of_freedom=per_cluster)
    if n and clustering.count_clusters(n) < MIN_PLAN_CLUSTERS:
        min_n = clustering.count_rows(MIN_PLAN_CLUSTERS)
        raise InputError(
            f"n = {n:,} makes fewer than {MIN_PLAN_CLUSTERS} clusters of {size:.4g} rows, "
            "too few to estimate a standard error.",
            [WayOut("more rows", {"n": min_n})],
            min_n,
        )
    return clustering


def _parse_populations(
    problem: PlanProblem, options: Options, name: str, values: Sequence[float]
) -> list[Population]:
    """Return the population at each of the `values` of the option `name`, at the observed treated share."""
    treatment, populations = problem.model.design.population.treatment, []
    fixed = {key: value for key, value in options.items() if key not in ("intercept", "effect")}
    fixed |= {} if treatment.is_continuous else {"treated_share": treatment.treated_share}
    for value in values:
        with suppress(InputError):  # An interval may reach an invalid value, such as a risk of 0.
            populations.append(parse_design.resolve_unsized_design(fixed | {name: value}).population)
    return populations

"""Network and spatial data: what cross-fitting costs, and estimation without it (Cao and Leung, 2025)."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypedDict, Unpack

from aipw_theory.api.options import (
    CrossFitOptions,
    DistributedOptions,
    FileOptions,
    LevelOption,
    LocationOptions,
    NonlinearOptions,
    SeedOption,
    TableInputOptions,
    write_output,
)
from aipw_theory.exceptions import InputError
from aipw_theory.model.estimator import Auto
from aipw_theory.model.options import TargetOptions
from aipw_theory.model.parse_design import resolve_treatment
from aipw_theory.model.scheme import MAX_FOLDS
from aipw_theory.network import conditions, cross_fit
from aipw_theory.network.conditions import Conditions, Growth, Mixing
from aipw_theory.network.cross_fit import NuisanceRequirements, TrainingSize
from aipw_theory.network.inputs import build_neighbourhoods, has_layout, read_layout, read_problem
from aipw_theory.network.learners import PAPER_TREES, Learners, Sampling
from aipw_theory.network.neighbourhoods import DEFAULT_RADIUS
from aipw_theory.options import Interval, option, public
from aipw_theory.utils.files import PathLike, check_output
from aipw_theory.utils.validation import check_choice, check_integer, check_number
lazy from aipw_theory.network.estimate import DependentEstimate, estimate_dependent
lazy from aipw_theory.network.experiment import LOW_TREATED_OUTCOME, Experiment, run_experiment
lazy from aipw_theory.report.figures.data import plot_training_size
lazy from aipw_theory.simulation.runner import MAX_REPLICATES, open_executor
lazy from aipw_theory.theory.existence import build_threshold_result

__all__ = [
    "Conditions",
    "DependentEstimate",
    "Experiment",
    "TrainingSize",
    "check",
    "estimate",
    "folds",
    "simulate",
]

_SCALE = Interval(1e-50, 1e50)  # A bound multiplies several constants, and must fit in a float.
_SECTION = "Network or map"
_UNIT_COUNT = "The number of units. With a graph, those that it does not name are isolated."
_RADIUS = option(
    "Units further apart than this are independent. On a graph it is 2 unless given.", section=_SECTION
)


class LayoutOptions(LocationOptions, FileOptions, total=False):
    """Where the units are, when there is no study to go with them."""

    table: Annotated[Any, option("The table that holds the `coordinates`.")]


class _ConditionOptions(TypedDict, total=False):
    mixing: Annotated[
        Literal["exponential", "polynomial", "m-dependent"] | None,
        option("How dependence fades with distance."),
    ]
    rate: Annotated[
        float | None,
        option("The mixing coefficient at distance r is exp(-rate r), r^-rate, or 0 beyond r = rate."),
    ]
    n: Annotated[int | None, option(_UNIT_COUNT, bounds=Interval(2))]
    growth: Annotated[
        Literal["exponential", "polynomial"] | None, option("How neighbourhoods grow with their radius.")
    ]
    growth_rate: Annotated[
        float | None, option("A neighbourhood holds C exp(growth_rate r) or C r^growth_rate units.")
    ]
    growth_constant: Annotated[float, option("That C.", default=1.0, bounds=Interval(0, open_low=True))]
    slack: Annotated[
        float, option("The radius makes n times the mixing coefficient n^(1 - slack).", default=1.01)
    ]
    penalty: Annotated[float | None, option("M-estimator: lambda. By default 1/sqrt(n).", bounds=_SCALE)]
    lipschitz: Annotated[
        float, option("M-estimator and SGD: the loss's Lipschitz constant.", default=1.0, bounds=_SCALE)
    ]
    kernel_bound: Annotated[
        float, option("M-estimator: the largest kernel(z, z).", default=1.0, bounds=_SCALE)
    ]
    step_exponent: Annotated[
        float, option("SGD: step t has size t^-step_exponent / smoothness.", default=0.7)
    ]
    smoothness: Annotated[
        float, option("SGD: the gradient's Lipschitz constant.", default=1.0, bounds=_SCALE)
    ]
    convexity: Annotated[float | None, option("SGD: the strong convexity. By default, the smoothness.")]
    feature_bound: Annotated[float, option("SGD: the largest norm of x.", default=1.0, bounds=_SCALE)]
    subsample: Annotated[int | None, option("Bagging: the units in a bag. By default 10 n^(1/3).")]
    bags: Annotated[int, option("Bagging: the number of bags.", default=500, bounds=Interval(1))]
    span: Annotated[float, option("Bagging: the range of one bag's predictions.", default=1.0, bounds=_SCALE)]


class _CheckKeywords(_ConditionOptions, LayoutOptions):
    pass


class _DependentEstimateOptions(
    TableInputOptions,
    LocationOptions,
    TargetOptions,
    NonlinearOptions,
    CrossFitOptions,
    LevelOption,
    SeedOption,
    total=False,
):
    unit: Annotated[
        str | None,
        option(
            "The column of the labels that the graph uses. By default, a data frame's index.",
            section=_SECTION,
        ),
    ]
    radius: Annotated[float | None, _RADIUS]
    propensity_covariates: Annotated[
        Sequence[str] | None, option("The only covariates that the propensity may use.")
    ]
    instrument: Annotated[
        str | None, option("The instrument column. It selects the partially linear IV score.")
    ]
    trees: Annotated[int | None, option("Use the paper's forests, with this many trees. The paper has 500.")]
    sampling: Annotated[
        Sampling | None,
        option("Use the paper's forests, with each tree on a bootstrap sample or a subsample."),
    ]
    outcome_learner: Annotated[Any, option("In Python, a scikit-learn regressor to use for the outcome.")]
    propensity_learner: Annotated[
        Any, option("In Python, a scikit-learn classifier to use for the propensity.")
    ]
    clip: Annotated[
        float | Auto | None,
        option("Keep propensities this far from 0 and 1. By default auto, or 0.01 with forests or learners."),
    ]


class _FoldOptions(TypedDict, total=False):
    n: Annotated[int | None, option(_UNIT_COUNT, bounds=Interval(1))]
    degree: Annotated[float | None, option("The mean degree of an Erdos-Renyi graph.")]
    folds: Annotated[int, option("The number of folds.", default=5, bounds=Interval(2, MAX_FOLDS))]
    p: Annotated[
        int | None, option("The number of covariates, to compare with the training size.", bounds=Interval(1))
    ]
    gamma: Annotated[
        float,
        option("With `p`: the standard deviation of the true log-odds. 0 is the easiest case.", default=0.0),
    ]
    treated_share: Annotated[float, option("With `p`: the share of units that are treated.", default=0.5)]
    out: Annotated[
        PathLike | None, option("A PNG, SVG or PDF file, for a plot of the size against the degree.")
    ]
    radius: Annotated[float | None, _RADIUS]


class _FoldKeywords(_FoldOptions, LayoutOptions):
    pass


class _ExperimentOptions(CrossFitOptions, DistributedOptions):
    pass


@public
def check(**options: Unpack[_CheckKeywords]) -> Conditions:
    """Evaluate the conditions for leaving out cross-fitting, as ratios.

    They are the radius, the neighbourhood sizes and the stability bounds of Cao and Leung (2025). The sizes
    follow a formula (`growth`), or are measured on a `graph` or at `coordinates`.
    """
    if (kind := options.get("mixing")) is None or "rate" not in options:
        raise InputError("Give `mixing` (exponential, polynomial, m-dependent) and its `rate`.")
    rate = check_number("rate", options["rate"], 0, 1e9, above=kind != "m-dependent")
    mixing = Mixing(kind=kind, rate=rate, slack=check_number("slack", options["slack"], 1, 10, above=True))
    growth, smoothness = _resolve_growth(options, mixing), options["smoothness"]
    subsample = options.get("subsample", conditions.compute_subsample_size(growth.n))
    constants = {
        "penalty": growth.n**-0.5,
        **options,
        "step_exponent": check_number("step_exponent", options["step_exponent"], 0, 0.999, above=True),
        "convexity": check_number("convexity", options.get("convexity", smoothness), _SCALE.low, smoothness),
        "subsample": check_integer("subsample", subsample, 1, growth.n),
    }
    return conditions.evaluate_conditions(mixing, growth, constants)


@public  # The return type is quoted, so that reading the signature does not import pandas.
def estimate(frame: Any, **options: Unpack[_DependentEstimateOptions]) -> "DependentEstimate":  # noqa: UP037
    """Estimate an effect from units on a network or a map, which depend on each other within a radius.

    The estimator is that of `estimate`, with Cao and Leung's allowance for dependence. `trees`, `sampling`
    or a learner selects their forests instead.

    Args:
        frame: A data frame, or the path of a file; - is standard input.
    """
    return estimate_dependent(read_problem(frame, options))


@public
def folds(**options: Unpack[_FoldKeywords]) -> TrainingSize:
    """Compute how many units neighbourhood cross-fitting leaves to train on.

    The expectation is exact: on a random graph (`n`, `degree`), on a `graph`, or at `coordinates`.

    >>> round(folds(n=500, degree=3).training_size, 3)
    74.119
    """
    path = check_output(options.get("out"), inputs=[options.get("graph"), options.get("table")])
    n, degree, count = options.get("n"), options.get("degree"), options["folds"]
    treatment = {"gamma": check_number("gamma", options["gamma"]), "treated_share": options["treated_share"]}
    mle = build_threshold_result(resolve_treatment(treatment))
    models = NuisanceRequirements(
        p=options.get("p"), gamma=mle.gamma, treated_share=mle.treated_share, threshold=mle.threshold
    )
    if has_layout(options):
        if degree is not None:
            raise InputError("`degree` is for a random graph, and conflicts with `graph` or `coordinates`.")
        balls = build_neighbourhoods(options, options.get("radius"), n)
        result = cross_fit.compute_layout_training(balls, count, models)
    elif n is None or degree is None:
        raise InputError(
            "Give `n` with `degree` for a random graph, `graph`, or `coordinates` with `radius`."
        )
    else:
        radius = check_integer("`radius`, on a random graph,", options.get("radius", DEFAULT_RADIUS), 0, 2)
        degree = check_number("degree", degree, 0, n, below=True)
        result = cross_fit.compute_random_graph_training(n, degree, radius, count, models)
    write_output(path, lambda: plot_training_size(result))
    return result


@public  # The return type is quoted, so that reading the signature does not import the estimator.
def simulate(
    *,
    n: int = 500,
    degree: float = 3,
    design: Literal["table-1", "emmenegger"] = "table-1",
    trees: int = PAPER_TREES,
    sampling: Sampling = "bootstrap",
    replicates: int = 200,
    scheduler: str | None = None,
    **options: Unpack[_ExperimentOptions],
) -> "Experiment":  # noqa: UP037
    """Run the experiment of Cao and Leung (2025), section 5, on Erdos-Renyi graphs.

    Args:
        n: The number of units.
        degree: The mean degree.
        design: table-1 reproduces the paper's table; emmenegger is the design that it cites.
        trees: The trees in each forest.
        sampling: Grow each tree on a bootstrap sample or on a subsample.
        replicates: The number of graphs to draw.
        scheduler: The address of a Dask scheduler to run replicates on.
    """
    n, name = check_integer("n", n, 50, 1_000_000), check_choice("design", design, LOW_TREATED_OUTCOME)
    degree = check_number("degree", degree, 0, min(30, math.sqrt(n) / 2))
    count, seed = check_integer("replicates", replicates, 2, MAX_REPLICATES), options["seed"]
    folds = cross_fit.resolve_folds(options["cross_fit"], options.get("folds"))
    learners = Learners(trees=trees, sampling=sampling)
    memory = n * (20 * trees + 100 * degree) + 3e8  # bytes for the forests, the graph and the interpreter
    with open_executor(options.get("jobs"), options.get("executor"), scheduler, memory=memory) as pool:
        return run_experiment(n, degree, name, folds, learners, count, seed, pool)


def _resolve_growth(options: _CheckKeywords, mixing: Mixing) -> Growth:
    n, kind = options.get("n"), options.get("growth")
    if has_layout(options):
        if kind is not None or "growth_rate" in options:
            raise InputError("`growth` is a formula, and conflicts with measuring `graph` or `coordinates`.")
        return conditions.measure_growth(mixing, read_layout(options, n))
    if n is None or kind is None or "growth_rate" not in options:
        raise InputError("Give `n` with `growth` and `growth_rate`, or a `graph`, or `coordinates`.")
    rate = check_number("growth_rate", options["growth_rate"], 0, 1e9, above=True)
    return conditions.compute_growth(mixing, n, kind, rate, options["growth_constant"])

"""The public functions for one design: `variance`, `threshold`, `fixed_point` and `simulate`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Annotated, Any, Never, Unpack, overload

from aipw_theory.api.options import (
    CheckOption,
    DistributedOptions,
    FiniteSampleOptions,
    open_finite_simulator,
    write_output,
)
from aipw_theory.exceptions import InputError, NoAnswerError, WayOut
from aipw_theory.model.design import CovariateKind, broadcast_shape
from aipw_theory.model.design_file import merge_design_file, parse_design, read_design, read_pilot_intervals
from aipw_theory.model.estimator import SCORES
from aipw_theory.model.options import (
    DesignOptions,
    KappaOption,
    LassoOption,
    Numbers,
    PenaltyOptions,
    ScalarDesignOptions,
    SparsityOptions,
    SpectrumOptions,
    TreatmentOptions,
)
from aipw_theory.model.parse_design import resolve_design, resolve_fit_intercept, resolve_treatment
from aipw_theory.options import option, public
from aipw_theory.results import defer_call
from aipw_theory.theory.auto_penalties import resolve_auto_parameters
from aipw_theory.theory.existence import Threshold, build_threshold_result
from aipw_theory.theory.fixed_point import FixedPoint, compute_fixed_point
from aipw_theory.theory.result_fields import is_check_requested
from aipw_theory.theory.variance import (
    MIN_SHRINKAGE,
    Alternative,
    Variance,
    compute_pilot_range,
    compute_variance,
    is_papers_estimator,
)
from aipw_theory.utils.arrays import Array
from aipw_theory.utils.files import PathLike, check_output
from aipw_theory.utils.validation import check_integer
lazy from aipw_theory.planning.alternatives import (
    attach_suggestions,
    find_five_fold_alternative,
    find_other_grid_alternative,
    find_unshrunk_alternative,
)
lazy from aipw_theory.report.figures.data import plot_qq
lazy from aipw_theory.report.figures.theory import plot_covariance
lazy from aipw_theory.simulation.data_generation import DataGenerator, compute_covariate_count
lazy from aipw_theory.simulation.finite_sample import estimate_replicate_memory
lazy from aipw_theory.simulation.runner import MAX_REPLICATES, open_executor
lazy from aipw_theory.simulation.simulate import Simulation, resolve_with_theory, run_simulation
lazy from aipw_theory.theory.mpmath_variance import check_fixed_point, check_threshold, check_variance

_SCHEME_OPTIONS = ("scheme", "folds", "repeats", "fold_sizes", "like")


class _VarianceOptions[Broadcast](
    DesignOptions[Broadcast, Never], CheckOption, FiniteSampleOptions, total=False
):
    out: Annotated[PathLike | None, option("Plot the terms' covariance matrix in this PNG, SVG or PDF file.")]


class _ThresholdOptions[Broadcast](TreatmentOptions[Broadcast, Never], CheckOption):
    pass


class _FixedPointOptions[Broadcast](
    KappaOption[Broadcast],
    TreatmentOptions[Broadcast, Never],
    SpectrumOptions[Never],
    PenaltyOptions[Broadcast],
    LassoOption[Broadcast],
    SparsityOptions[Broadcast, Never],
    CheckOption,
    total=False,
):
    n: Annotated[int | None, option("The number of training rows, which a lasso needs.")]
    p: Annotated[int | None, option("The number of covariates. With `n` it replaces `kappa`.")]


class _SimulateOptions(ScalarDesignOptions, DistributedOptions, total=False):
    covariates: Annotated[CovariateKind, option("gaussian, uniform or genotype.", default="gaussian")]


@overload
def variance(**options: Unpack[_VarianceOptions[Never]]) -> Variance[float]: ...
@overload
def variance(**options: Unpack[_VarianceOptions[Numbers]]) -> Variance[Array]: ...
@public
def variance(**options: Unpack[_VarianceOptions[Numbers]]) -> Variance[Any]:
    """Compute the variance of √n(estimate − truth) for cross-fit AIPW, as n and p grow in proportion.

    The model: Gaussian x, A ~ Bernoulli(s(b₀ + xᵀβ)) with Var(xᵀβ) = γ², and an outcome linear in x in each
    arm. The propensity is fitted by logistic regression, and the outcome by linear regression.

    The ratio, `gamma`, `nonzero` and the penalties broadcast. An array call gives NaN, and a `status`, where
    a scalar call raises.

    >>> round(variance(kappa=0.21, gamma=0.1).variance, 6)
    29.189128
    """
    pilot = {"design": read_design(options["design"])} if "design" in options else {}
    merged_options = merge_design_file({**options, **pilot})
    design = resolve_design(merged_options, arrays="out" not in options and not options["finite"])
    path = check_output(options.get("out"), inputs=[options.get("design")])
    if is_check_requested(options["check"], design.shape) and not is_papers_estimator(design):
        raise InputError(
            "`check` supports the three-way scheme only, for the average effect with least squares in each "
            "arm and no correlation. Leave it out here."
        )
    with _suggest_on_error(options), open_finite_simulator(design, options) as simulate_variance:
        result = compute_variance(design)
        if simulate_variance:
            result = result.replace(finite=simulate_variance(design))
    if not design.shape:
        result = _attach_alternatives(result, merged_options)
        if pilot and design.estimator.outcome.penalty.is_active:
            intervals = read_pilot_intervals(pilot["design"], options)
            result = result.replace(
                pilot_range=defer_call(compute_pilot_range, result, deepcopy(merged_options), intervals)
            )
    if options["check"]:
        check = check_variance(resolve_auto_parameters(design), result.variance / result.design_effect)
        result = result.replace(check=check)
    write_output(path, lambda: plot_covariance(result))
    return result


@overload
def threshold(**options: Unpack[_ThresholdOptions[Never]]) -> Threshold[float]: ...
@overload
def threshold(**options: Unpack[_ThresholdOptions[Numbers]]) -> Threshold[Array]: ...
@public
def threshold(**options: Unpack[_ThresholdOptions[Numbers]]) -> Threshold[Any]:
    """Compute the existence threshold h of the logistic MLE (Candès and Sur, 2020). `gamma` may be an array.

    >>> round(threshold(gamma=1).threshold, 6)
    0.438939
    """
    treatment, fit_intercept = resolve_treatment(options), resolve_fit_intercept(options)
    should_check = is_check_requested(options["check"], broadcast_shape(treatment.gamma))
    result = build_threshold_result(treatment, fit_intercept)
    if not should_check:
        return result
    return result.replace(check=check_threshold(treatment, fit_intercept, result.threshold))


@overload
def fixed_point(**options: Unpack[_FixedPointOptions[Never]]) -> FixedPoint[float]: ...
@overload
def fixed_point(**options: Unpack[_FixedPointOptions[Numbers]]) -> FixedPoint[Array]: ...
@public
def fixed_point(**options: Unpack[_FixedPointOptions[Numbers]]) -> FixedPoint[Any]:
    """Solve the state evolution of one logistic fit with `kappa` covariates per training row.

    `kappa`, `gamma`, `nonzero` and the penalties broadcast. An array call gives NaN, and a `status`, where a
    scalar call raises.

    >>> round(fixed_point(kappa=0.2, gamma=5**0.5).alpha, 4)
    1.4994
    """
    if "kappa" not in options and not ("n" in options and "p" in options):
        raise InputError("Give `kappa`, the number of covariates divided by the number of training rows.")
    design = resolve_design({**options, "scheme": "none"}, arrays=True)
    should_check, population = is_check_requested(options["check"], design.shape), design.population
    if should_check and (population.spectrum.correlation != 0 or design.estimator.has_lasso):
        raise InputError("`check` supports uncorrelated covariates and no lasso only. Leave it out here.")
    if design.is_sampled:
        raise InputError("fixed_point takes a lasso only at `correlation=0`. variance takes any.")
    result = compute_fixed_point(resolve_auto_parameters(design))
    if not should_check:
        return result
    constants = result.fitted_intercept, result.alpha, result.sigma, result.prox_step
    check = check_fixed_point(
        population.treatment, result.fit_intercept, result.kappa, result.ridge, constants
    )
    return result.replace(check=check)


@public
def simulate(
    *,
    replicates: int = 200,
    scheduler: str | None = None,
    out: PathLike | None = None,
    **options: Unpack[_SimulateOptions],
) -> "Simulation":  # noqa: UP037  # `public` evaluates annotations, which would import the simulator.
    """Run the estimator on simulated data of size `n`, and compare it with the asymptotic theory.

    Where the estimate is a weighted sum of outcomes, each replicate gives its exact mean and variance given
    (X, A). Control variates then remove most of the noise between data sets. A lasso is solved by
    scikit-learn, which comes with the `data` extra, and an automatic one is cross-validated in each fit.

    Args:
        replicates: The number of data sets.
        scheduler: The address of a Dask scheduler to run replicates on, in place of `jobs`.
        out: Draw the Q-Q plot of the estimates in this PNG, SVG or PDF file.
    """
    design, path = parse_design(options), check_output(out, inputs=[options.get("design")])
    if design.n is None:
        raise InputError("Give `n`, the sample size to simulate.")
    if design.population.design_effect != 1:
        raise InputError(
            "simulate draws independent rows of equal weight, so it cannot show a `design_effect`.",
            [
                WayOut("such rows", {"design_effect": 1}),
                WayOut("variance, whose finite option allows for it"),
            ],
        )
    if design.is_spectral:
        raise InputError("simulate does not run the spectral method, which `like='estimate'` is at this p/n.")
    if design.estimator.propensity.tuning_grid == "sklearn":
        raise InputError("simulate cross-validates on a fine grid. Leave out `lasso_grid`, or give `lasso`.")
    replicates = check_integer("replicates", replicates, 2, MAX_REPLICATES)
    n, p = design.n, compute_covariate_count(design)
    with _suggest_on_error(options):  # a design with no answer fails before a cluster is contacted
        resolved, theory = resolve_with_theory(design.with_size(n, p))
    memory = estimate_replicate_memory(design, n, p)
    with open_executor(options.get("jobs"), options.get("executor"), scheduler, memory) as executor:
        generator = DataGenerator(resolved, options["covariates"])
        result = run_simulation(generator, theory, replicates, options["seed"], executor)
    write_output(path, lambda: plot_qq(result))
    return result


@contextmanager
def _suggest_on_error(options: Mapping[str, Any]) -> Iterator[None]:
    """Apply `attach_suggestions` only after an error, so that a successful call does not import it."""
    try:
        yield
    except NoAnswerError:
        with attach_suggestions(options, parse_design):
            raise


def _attach_alternatives(result: Variance[float], options: Mapping[str, Any]) -> Variance[float]:
    """Set each `Alternative` field that applies. Each is solved when it is first read."""
    fields = {}
    # The copies keep a later change to a caller's list or array out of the deferred solve.
    if result.n and options.keys().isdisjoint(_SCHEME_OPTIONS):
        fields["five_fold"] = defer_call(find_five_fold_alternative, deepcopy(options), parse_design)
    if result.lasso_is_auto and result.treatment_model == "logistic":
        fields["other_grid"] = defer_call(find_other_grid_alternative, deepcopy(options), parse_design)
    if SCORES[result.score].depends_on_effect:
        fields["without_shrinkage"] = defer_call(_find_alternative_if_shrunk, result, deepcopy(options))
    return result.replace(**fields) if fields else result


def _find_alternative_if_shrunk(result: Variance[float], options: Mapping[str, Any]) -> Alternative | None:
    is_shrunk = abs(result.shrinkage) >= MIN_SHRINKAGE
    return find_unshrunk_alternative(options, parse_design) if is_shrunk else None

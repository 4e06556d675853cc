"""Sweep an option: any result along it, or the existence thresholds along γ."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from aipw_theory.exceptions import InputError, WayOut, format_option
from aipw_theory.model.design import Treatment, UnresolvedDesign
from aipw_theory.model.options import DESIGN_OPTIONS, MIN_SHARE
from aipw_theory.model.parse_design import MAX_GAMMA, make_treatment_with_share
from aipw_theory.model.scheme import resolve_scheme
from aipw_theory.numerics.logistic_integrals import compute_treated_share
from aipw_theory.planning.penalty_search import list_tuned_penalties
from aipw_theory.results import Result, result_class, result_field, to_builtin
from aipw_theory.theory import existence
from aipw_theory.theory.auto_penalties import resolve_auto_parameters
from aipw_theory.theory.result_fields import DesignResult, get_design_fields
from aipw_theory.theory.variance import FIELDS_REQUIRING_N, Variance, compute_variance
from aipw_theory.utils.arrays import Array, map_in_threads
from aipw_theory.utils.formatting import count_progress
from aipw_theory.utils.validation import check_integer, check_number, check_numbers, quote_option

PENALTY_OPTIONS = ("ridge", "outcome_ridge", "lasso", "outcome_lasso")
MAX_LINES = 12  # More cannot be distinguished in a figure.
MAX_POINTS, MAX_SEPARATE_POINTS = 20_000, 1000  # A few seconds per line, with and without broadcasting.
_BISECTION_COUNT = 34  # These resolve ten digits of a step of the axis.
_IMBALANCES = ("imbalance_control", "imbalance_treated")
_COVERAGES = ("coverage", "classical_coverage", "plug_in_coverage")
_DECOMPOSITION = ("variance", "own", "within_pair", "between_pair")

CurveResult = Literal[
    "inflation", "variance", "own", "within_pair", "between_pair", "decomposition", "classical_variance",
    "std_error_ratio", "coverage", "classical_coverage", "plug_in_variance", "plug_in_coverage", "bias",
    "between_same_propensity", "between_same_outcome", "between_other", "imbalance", "imbalance_control",
    "imbalance_treated", "clipped_share", "threshold", "mle_limit", "least_squares_limit", "std_error",
    "classical_std_error", "rmse", "tail_share", "shrinkage",
]  # fmt: skip


@dataclass(frozen=True)
class Sweep:
    """An option and the values that it takes."""

    name: str
    values: list[Any]


@dataclass(frozen=True, kw_only=True)
class Crossing:
    """The x `at` which a line crosses the existence threshold of a `model`."""

    at: float
    model: str


@dataclass(frozen=True, kw_only=True)
class Line:
    """The result's `values` at each x: NaN, with a `status` that says why, where there is none."""

    label: str
    values: Array
    status: Any
    limits: tuple[Crossing, ...]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Line) and to_builtin(self) == to_builtin(other)


@result_class
class Curve(Result):
    """A result of `variance` along one option."""

    report_function = "compare:format_curve_report"

    result: str = result_field("The name of that result.")
    x_name: str = result_field("The name of the option.")
    x: Array = result_field("Its values.")
    lines: tuple[Line, ...] = result_field(
        "Each has a `label`, its `values`, their `status`, and the existence `limits` it crosses."
    )
    uses_ridge: bool = result_field("Whether any propensity fit is penalised.")
    assumes_uncorrelated: bool = result_field("Whether that is for uncorrelated covariates.")
    has_automatic_lasso: bool = result_field("Whether a lasso stands for cross-validation's.")
    has_unknown_bias: bool = result_field("Whether the result depends on an effect that was not given.")
    out: str | None = result_field("The file that was written, if any.")


@result_class
class PhaseDiagram(DesignResult[float]):
    """The two existence thresholds on p/n against γ, at one treated share and scheme.

    The other fields repeat the design. Its γ and its ratios are NaN if none was given.
    """

    report_function = "compare:format_phase_report"

    missing_model: str | None = result_field("The model that does not exist for the design, if there is one.")
    gammas: Array = result_field("The values of γ.")
    mle_limits: Array = result_field("At each, the p/n from which the MLE does not exist.")
    least_squares_limit: float = result_field("The p/n from which least squares does not exist.")

    @property
    def treatment_fit(self) -> str:
        """The name of the fit that `mle_limits` are for."""
        return "the treatment's least squares" if self.treatment_model == "linear" else "the MLE"


def parse_sweeps(options: Mapping[str, Any]) -> tuple[Sweep, Sweep | None, dict[str, Any]]:
    """Split `options` into the axis, the option that gives the lines, and the fixed options.

    The axis is the option given as START:STOP:COUNT, or else the longer of the sequences.
    """
    ranges, lists, fixed = [], [], {}
    for name, value in options.items():
        option, is_text = DESIGN_OPTIONS.get(name), isinstance(value, str)
        is_sequence = isinstance(value, list | tuple | range) or (
            isinstance(value, np.ndarray) and value.ndim
        )
        is_list = "," in value if is_text else is_sequence
        if option and option.is_numeric and is_text and ":" in value:
            ranges.append(Sweep(name, _parse_range(name, value)))
        elif option and (option.broadcasts or option.is_sweepable) and is_list:
            values = [part.strip() for part in value.split(",")] if is_text else list(value)
            lists.append(Sweep(name, _parse_list(name, values)))
        else:
            fixed[name] = value
    sweeps = ranges + sorted(lists, key=lambda sweep: (sweep.name == "scheme", -len(sweep.values)))
    if not sweeps or sweeps[0].name == "scheme":
        raise InputError(
            "Give one numeric option as a range START:STOP:COUNT, such as `kappa='0.01:0.3:200'`."
        )
    if len(ranges) > 1 or len(sweeps) > 2:
        names = ", ".join(quote_option(sweep.name) for sweep in sweeps)
        raise InputError(f"A curve takes one range and at most one list, but {names} all vary.")
    axis, series = sweeps[0], sweeps[1] if len(sweeps) > 1 else None
    check_integer(f"The number of values of {axis.name}", len(axis.values), 2, _get_max_points(axis.name))
    if series:
        check_integer(f"The number of values of {series.name}", len(series.values), 1, MAX_LINES)
    return Sweep(axis.name, sorted(set(axis.values))), series, fixed


def build_sweep_designs(
    axis: Sweep, fixed: Mapping[str, Any], parse: Callable[..., UnresolvedDesign]
) -> list[UnresolvedDesign]:
    """Return array designs that cover `axis`: one if its option broadcasts, else one for each value."""

    def parse_values(values: list[Any]) -> UnresolvedDesign:
        return parse({**fixed, axis.name: values}, arrays=True)

    if not DESIGN_OPTIONS[axis.name].broadcasts:
        # As an array, a `nonzero` above p is a gap in the line, and not an error.
        sparsity = {"nonzero": [fixed["nonzero"]]} if "nonzero" in fixed else {}
        designs = (parse({**fixed, **sparsity, axis.name: value}, arrays=True) for value in axis.values)
        return [design.replace(p_over_n=np.atleast_1d(design.p_over_n)) for design in designs]
    if axis.name == "gamma" and parse_values(axis.values[:1]).population.outcome.risk is not None:
        return [parse_values([value]) for value in axis.values]  # A 0/1 outcome's noise may depend on gamma.
    return [parse_values(axis.values)]


def compute_curve(
    name: str, axis: Sweep, series: Mapping[str | None, Sequence[UnresolvedDesign]], out: str | None
) -> Curve:
    """Compute the result `name`. `series` maps each line's label, or None for a lone line, to its designs."""
    all_designs = [design for designs in series.values() for design in designs]
    if name in FIELDS_REQUIRING_N and all_designs[0].n is None:
        raise InputError(f"The result {name} needs `n`.")
    lines, has_unknown_bias = [], False
    is_sampled = any(design.is_sampled for design in all_designs)
    for label, designs in series.items():
        # Threads help only if a design's time is in large array operations.
        with count_progress(label or "Designs", len(axis.values), shown=is_sampled):
            results = list((map_in_threads if is_sampled else map)(compute_variance, designs))
        if name in (*_COVERAGES, "bias", "rmse"):
            has_unknown_bias |= any(result.has_unknown_bias for result in results)
        status = np.concatenate([result.status for result in results])
        crossings = _find_crossings(axis, designs, results)
        for field in _DECOMPOSITION if name == "decomposition" else (name,):
            values = np.concatenate([_get_values(result, field) for result in results])
            lines.append(Line(label=label or field, values=values, status=status, limits=crossings))
    if all(np.isnan(line.values).all() for line in lines):
        if all((line.status != "ok").all() for line in lines):
            cause = f"No point of this curve has an answer: {lines[0].status[0]}."
            raise existence.NoLimitError(cause, [WayOut("another range")])
        if name not in _COVERAGES:
            raise InputError(f"This score or treatment model has no {name}. Choose another `result`.")
        raise InputError("What a biased interval covers depends on the sample size. Give `n`.")
    uses_ridge = any(np.any(design.estimator.propensity.penalty.is_active) for design in all_designs)
    correlations = (design.population.spectrum.correlation for design in all_designs)
    return Curve(
        result=name,
        x_name=axis.name,
        x=np.array(axis.values),
        lines=tuple(lines),
        out=out,
        uses_ridge=uses_ridge,
        has_unknown_bias=has_unknown_bias,
        has_automatic_lasso=any(option.endswith("lasso") for option in list_tuned_penalties(all_designs[0])),
        assumes_uncorrelated=uses_ridge and all(correlation == 0 for correlation in correlations),
    )


def compute_phase_diagram(design: UnresolvedDesign, *, marked: bool) -> PhaseDiagram:
    """Compute the thresholds for `design`, feasible or not. Its γ and p/n are ignored unless `marked`."""
    treatment, propensity = design.population.treatment, design.estimator.propensity
    gammas = np.linspace(0, min(max(5, 1.5 * treatment.gamma), MAX_GAMMA * (treatment.sd or 1)), 101)
    threshold = np.ones(len(gammas))
    if propensity.model != "linear":
        share = float(np.clip(treatment.treated_share, MIN_SHARE, 1 - MIN_SHARE))
        treatments = make_treatment_with_share(gammas, share)
        threshold = existence.compute_thresholds(treatments, propensity.fit_intercept)
    fields = get_design_fields(resolve_auto_parameters(design))
    if not marked:
        fields |= dict.fromkeys(("gamma", "intercept", "kappa", "p_over_n"), math.nan)
    return PhaseDiagram(
        **fields,
        missing_model=existence.find_nonexistent_model(design) if marked else None,
        gammas=gammas,
        mle_limits=design.scale_mle_threshold(threshold),
        least_squares_limit=float(design.least_squares_threshold),
    )


def _parse_list(name: str, values: list[Any]) -> list[Any]:
    if name == "scheme":
        return values
    if (numbers := check_numbers(name, values, infinite=True)).ndim != 1:
        raise InputError(f"{quote_option(name)} must be a flat list here; it has {numbers.ndim} axes.")
    is_integer = DESIGN_OPTIONS[name].is_integer
    return [check_integer(name, value) for value in numbers] if is_integer else numbers.tolist()


def _parse_range(name: str, text: str) -> list[Any]:
    """Return the evenly spaced values of START:STOP:COUNT, or log-spaced ones for a penalty."""
    option = format_option(name, text)
    if len(parts := text.split(":")) != 3:
        raise InputError(f"{option} is not a range. Write START:STOP:COUNT, such as 0.01:0.3:200.")
    start, stop = (check_number(f"Each end of the range of {name}", end, -1e100, 1e100) for end in parts[:2])
    count = check_integer(f"The COUNT in the range of {name}", parts[2], 2, _get_max_points(name))
    if start >= stop:
        raise InputError(f"In {option}, START must be below STOP.")
    if name in PENALTY_OPTIONS and start <= 0:
        raise InputError(f"In {option}, START must be above 0, since a range of penalties is log-spaced.")
    values = np.geomspace(start, stop, count) if name in PENALTY_OPTIONS else np.linspace(start, stop, count)
    return [round(value) for value in values] if DESIGN_OPTIONS[name].is_integer else values.tolist()


def _get_max_points(name: str) -> int:
    return MAX_POINTS if DESIGN_OPTIONS[name].broadcasts else MAX_SEPARATE_POINTS


def _get_values(result: Variance[Array], field: str) -> Array:
    imbalance = np.asarray(result.imbalance)
    if field in _IMBALANCES:
        return imbalance[:, _IMBALANCES.index(field)]
    return np.asarray(imbalance.max(axis=1) if field == "imbalance" else getattr(result, field))


def _find_crossings(
    axis: Sweep, designs: Sequence[UnresolvedDesign], results: Sequence[Variance[Array]]
) -> tuple[Crossing, ...]:
    """Bisect between each two neighbouring points of which one is past an existence threshold."""
    exists, models, crossings, is_integer = [], [], [], DESIGN_OPTIONS[axis.name].is_integer
    for design, result in zip(designs, results, strict=True):
        limit = existence.find_existence_limit(design, result.threshold)
        exists += (result.p_over_n < limit.p_over_n).tolist()
        models += np.broadcast_to(limit.model, result.p_over_n.shape).tolist()
    for index in np.flatnonzero(np.diff(exists)).tolist():
        inside, outside = axis.values[index : index + 2][:: 1 if exists[index] else -1]
        model, design = str(models[index + exists[index]]), designs[min(index, len(designs) - 1)]
        for _ in range(0 if axis.name in PENALTY_OPTIONS else _BISECTION_COUNT):
            middle = (inside + outside) // 2 if is_integer else (inside + outside) / 2
            if crossed := existence.find_nonexistent_model(_replace_option(design, axis.name, middle)):
                outside, model = middle, crossed
            else:
                inside = middle
        crossings.append(Crossing(at=outside, model=model))
    return tuple(crossings)


def _replace_option(design: UnresolvedDesign, name: str, value: Any) -> UnresolvedDesign:
    """Return a scalar design at another `value` of the option `name`, which moves an existence threshold."""
    scheme, treatment = design.estimator.scheme, design.population.treatment
    ratio = float(np.ravel(design.p_over_n)[0])
    if name == "folds":
        return design.with_estimator(scheme=resolve_scheme(folds=value)).replace(p_over_n=ratio)
    if name in ("kappa", "p_over_n"):
        return design.replace(p_over_n=value * scheme.mean_training_share if name == "kappa" else value)
    if DESIGN_OPTIONS[name].is_integer:
        assert design.n is not None
        n, p = (design.n, value) if name == "p" else (value, round(ratio * design.n))
        return design.with_size(n, p)
    gamma, share = value if name == "gamma" else treatment.gamma, treatment.treated_share
    # Along gamma, whichever of the intercept and the share was given is the one that is not an array.
    if name == "treated_share" or (name == "gamma" and not np.ndim(share)):
        treatment = make_treatment_with_share(gamma, value if name == "treated_share" else share)
    else:
        intercept = value if name == "intercept" else treatment.intercept
        share = float(compute_treated_share(intercept, gamma))
        treatment = Treatment(gamma=gamma, intercept=intercept, treated_share=share)
    return design.replace(population=replace(design.population, treatment=treatment), p_over_n=ratio)

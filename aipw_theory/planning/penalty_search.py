"""Search for the penalties of lowest error, without and with constraints on bias and coverage."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from aipw_theory.exceptions import NoAnswerError, WayOut
from aipw_theory.model.design import Design, UnresolvedDesign
from aipw_theory.model.estimator import Penalty, TunedPenalty
from aipw_theory.numerics import search
from aipw_theory.numerics.quadrature import Precision, current_precision, use_precision
from aipw_theory.planning.recommendations import MAX_VARIANCE_RATIO, MIN_COVERAGE
from aipw_theory.theory.auto_penalties import compute_test_loss, resolve_auto_parameters
from aipw_theory.theory.influence.design_batch import get_solver_settings
from aipw_theory.theory.limits import compute_coverage, solve_asymptotics, solve_bias
from aipw_theory.theory.variance import MIN_SHRINKAGE, compute_shrinkage
from aipw_theory.utils.arrays import Array, FloatOrArray

MIN_RETAINED_GAIN = 0.5  # Of cross-validation's gain over a constant model.
NEAR_BEST_RATIO = 1.01  # To the minimum error: a loss that no study would detect.
_TIE_RATIO = 1.0001  # To the minimum error.
_LOSS_TOLERANCE = 1e-11  # Relative; about the accuracy of the test loss.
_LOG_STEPS = 200  # Per unit of log penalty.
_MAX_LOG_STEPS = 32 * _LOG_STEPS  # From cross-validation's penalty; beyond it the fit no longer changes.
_RIDGE_GRID_SIZE = 21  # For a single ridge, whose trials are cheap.
# Decaying coefficients make a lasso's quadrature slow, so its trials use this one. It errs by about 5e-4 in a
# variance, for which the margin on their coverage allows.
_TRIAL_PRECISION, _TRIAL_COVERAGE_MARGIN = Precision(decay=20.0, order=11), 3e-4
_MIN_IMBALANCE = 1e-6  # Below this, differences are numerical error.
_PREFIXES = ("", "outcome_")  # Of the options for the treatment's and the outcome's penalty.
# The columns of a trial's metrics. Variances are logs. `_CONSTRAINED` is the worse arm's imbalance or the
# unknown shrinkage. `_BIAS` is at the design's effect, and is followed by the bias at each other effect.
_VARIANCE, _REPORTED_VARIANCE, _TOTAL_IMBALANCE, _CONSTRAINED, _BIAS = range(5)


@dataclass(frozen=True, kw_only=True)
class TuningObjective:
    """The variance if `n` is None, and else the mean squared error under the worst `nonlinearity` of that sd.

    `plug_in` says which interval has to cover. A recommendation must also hold at the `other_effects`, and
    have no shrinkage if `avoids_shrinkage`.
    """

    n: int | None
    nonlinearity: float
    plug_in: bool
    is_biased: bool
    other_effects: tuple[float, ...]
    avoids_shrinkage: bool

    def compute_error(self, variance: Array, bias: Array, imbalance: Array) -> Array:
        """Evaluate the objective elementwise. `imbalance` is the sum over the arms."""
        if self.n is None:
            return variance
        max_bias = np.abs(bias) + self.nonlinearity * imbalance if self.nonlinearity else bias
        with np.errstate(over="ignore"):
            return variance / self.n + max_bias**2


class PenaltySearch:
    """A search over the penalties `names`, starting from cross-validation's in `cv_design`.

    Without a lasso the treatment's ridge is minimized to many digits; a `SplineSearch` does the rest.
    `best` is the design with the lowest error so far. If it has no answer, no other has.
    """

    def __init__(self, cv_design: Design, names: list[str], objective: TuningObjective) -> None:
        self._cv_design, self._names, self._objective = cv_design, names, objective
        self._full_box = np.array([[0.0], [math.inf]]).repeat(len(names), axis=1)
        axes, settings = [self._build_axis(name) for name in names], get_solver_settings(cv_design)
        self._trials = search.SplineSearch(axes, self._compute_metrics, settings.search_tolerance)
        has_lasso, penalties = cv_design.estimator.has_lasso, self._get_penalties(cv_design)
        sparsity = cv_design.population.sparsity
        self._has_rough_trials = bool(has_lasso and sparsity and sparsity.decay)
        self._is_single_ridge = len(names) == 1 and not has_lasso
        self.near_best: tuple[float, float] | None = None
        if not self._is_single_ridge:
            self._trials.scan(self._full_box, settings.scan_sizes[len(names) - 1])
            self._trials.evaluate(penalties[None])
            if (minimizer := self._trials.minimize(self._full_box, self._compute_error)) is not None:
                # A penalty that leaves almost no coefficient is clearer as an infinite one.
                constant = np.array([math.inf, *minimizer[1:]])
                self._trials.evaluate(constant[None])
                is_tie = self._get_trial_error(constant) <= _TIE_RATIO * self._get_trial_error(minimizer)
                penalties = constant if is_tie else minimizer
        values = penalties.tolist()
        self.best = self._build_design(*values) if has_lasso else self._minimize_ridge(*values[1:])

    @cached_property
    def max_imbalance(self) -> float:
        """The imbalance that keeps `MIN_RETAINED_GAIN` of cross-validation's reduction from a constant's.

        It is the worse arm's, at least cross-validation's own, and infinite for a score without weights.
        """
        name = self._cv_design.penalty.option_name
        designs = self._cv_design, replace_penalty_strengths(self._cv_design, {name: math.inf})
        cv, constant = (float(solve_asymptotics(design).output.imbalance.max()) for design in designs)
        if math.isnan(cv):
            return math.inf
        return max(cv, constant - MIN_RETAINED_GAIN * (constant - cv), _MIN_IMBALANCE)

    def find_recommended_design(self) -> Design:
        """Minimize the error within the bound on imbalance or shrinkage, and if possible with coverage."""
        box, trials, best = self._full_box.copy(), self._trials, self._get_penalties(self.best)
        rounded = search.round_penalties(best[None])[0]
        trials.evaluate(rounded[None])
        if math.isnan(self._get_trial_error(rounded)):
            return self.best
        if not self._cv_design.estimator.score.has_weights:  # There is no imbalance to bound a penalty.
            box[1] = [find_max_predictive_penalty(self._cv_design, name) for name in self._names]
        metrics = trials.get_metrics(rounded)
        is_optimal = not self._objective.other_effects and self._compute_slack(metrics)[0] >= 0
        chosen = rounded if is_optimal else self._minimize_constrained(box)
        if chosen is None:
            return self.best
        design = self._build_design(*chosen.tolist())
        if not self._is_single_ridge:
            trials.evaluate(best[None])
            if self._get_trial_error(chosen) < self._get_trial_error(best):
                self.best = design
        return design

    def _minimize_constrained(self, box: Array) -> Array | None:
        """Return the penalties of lowest error in `box`, dropping each constraint that cannot be met."""
        trials, compute_error, compute_slack = self._trials, self._compute_max_error, self._compute_slack
        if self._is_single_ridge:
            trials.scan(box, _RIDGE_GRID_SIZE)
        # Cross-validation's penalties are within `max_imbalance`, but may not be once they are rounded up.
        trials.evaluate(search.round_penalties(np.outer([0.995, 1], self._get_penalties(self._cv_design))))
        best = trials.minimize(box, compute_error, self._compute_bias_slack)
        if best is None:
            best, compute_slack = trials.minimize(box, compute_error), self._compute_coverage_slack
        if best is None or compute_slack(metrics := trials.get_metrics(best))[0] >= 0:
            return best
        covering = trials.minimize(box, compute_error, compute_slack)
        max_error = MAX_VARIANCE_RATIO * compute_error(metrics)[0]
        return best if covering is None or self._get_trial_error(covering) > max_error else covering

    def _minimize_ridge(self, *outcome_ridge: float) -> Design:
        """Return the design with the best ridge for the treatment, holding any tuned `outcome_ridge`."""

        def compute_error(ridges: Array) -> Array:
            design = replace(self._build_design(ridges, *outcome_ridge), n=None)  # This skips the tail share.
            asymptotics = solve_asymptotics(design)
            variance, output = design.population.design_effect * asymptotics.variance, asymptotics.output
            return self._objective.compute_error(variance, output.bias, output.imbalance.sum(axis=1))

        optimum = search.minimize_penalty(compute_error, NEAR_BEST_RATIO)
        if optimum is None:
            return self._cv_design
        if math.isnan(optimum.penalty):
            raise NoAnswerError(
                "No penalty is best: the error keeps falling as ridge tends to 0, where there is no fit.",
                [WayOut("curve with `ridge='1e-6:100:60'` to see the whole line")],
            )
        self.near_best = optimum.interval
        return self._build_design(optimum.penalty, *outcome_ridge)

    def _compute_metrics(self, penalties: Array) -> Array:
        """Return a row of metrics for each row of `penalties`, of shape (trial count, len(names))."""
        design, objective = self._build_design(*penalties.T), self._objective
        population, other_biases = design.population, []
        with use_precision(_TRIAL_PRECISION if self._has_rough_trials else current_precision.get()):
            asymptotics = solve_asymptotics(design)
            for effect in objective.other_effects:
                other = replace(population, outcome=replace(population.outcome, effect=effect))
                other_biases.append(solve_bias(replace(design, population=other)))
        output, variance = asymptotics.output, asymptotics.variance
        variances = np.array([variance, output.plug_in if objective.plug_in else variance])
        log_variances = np.log(population.design_effect * variances)
        imbalance = output.imbalance.sum(axis=1) if objective.nonlinearity else np.zeros(len(penalties))
        if objective.avoids_shrinkage:
            constrained = np.ravel(compute_shrinkage(design, output.bias))
        else:
            constrained = np.nan_to_num(output.imbalance.max(axis=1))
        return np.column_stack([*log_variances, imbalance, constrained, output.bias, *other_biases])

    def _compute_error(self, metrics: Array) -> Array:
        variance = np.exp(metrics[:, _VARIANCE])
        return self._objective.compute_error(variance, metrics[:, _BIAS], metrics[:, _TOTAL_IMBALANCE])

    def _compute_max_error(self, metrics: Array) -> Array:
        variance, bias = np.exp(metrics[:, _VARIANCE]), np.abs(metrics[:, _BIAS:]).max(axis=1)
        return self._objective.compute_error(variance, bias, metrics[:, _TOTAL_IMBALANCE])

    def _compute_bias_slack(self, metrics: Array) -> Array:
        bound = MIN_SHRINKAGE if self._objective.avoids_shrinkage else self.max_imbalance
        return 1 - np.abs(metrics[:, _CONSTRAINED]) / bound

    def _compute_coverage_slack(self, metrics: Array) -> Array:
        true, reported = np.exp(metrics[:, _VARIANCE]), np.exp(metrics[:, _REPORTED_VARIANCE])
        shift = np.abs(metrics[:, _BIAS:]).max(axis=1) * math.sqrt(self._objective.n or 0)
        min_coverage = MIN_COVERAGE + _TRIAL_COVERAGE_MARGIN * self._has_rough_trials
        return compute_coverage(reported, true, shift) - min_coverage

    def _compute_slack(self, metrics: Array) -> Array:
        return np.minimum(self._compute_bias_slack(metrics), self._compute_coverage_slack(metrics))

    def _get_trial_error(self, penalties: Array) -> float:
        return float(self._compute_error(self._trials.get_metrics(penalties))[0])

    def _get_penalties(self, design: Design) -> Array:
        return np.array([get_penalty_strengths(design)[name] for name in self._names])

    def _build_design(self, *penalties: FloatOrArray) -> Design:
        return replace_penalty_strengths(self._cv_design, dict(zip(self._names, penalties, strict=True)))

    def _build_axis(self, name: str) -> search.PenaltyAxis:
        if name.endswith("ridge"):
            return search.PenaltyAxis(middle=0.3, power=3)
        cv, population = float(get_penalty_strengths(self._cv_design)[name]), self._cv_design.population
        # With no signal cross-validation zeroes every coefficient, and their noise sets the scale.
        noise = population.treatment.sd or 0.5 if name == "lasso" else population.outcome.sigma0 or 1.0
        scale = noise / math.sqrt(self._cv_design.n or 1)
        return search.PenaltyAxis(middle=max(cv, scale / 10) if cv < math.inf else scale, power=1.5)


def list_tuned_penalties(design: UnresolvedDesign) -> list[str]:
    """Return the names of the penalty options that are automatic in `design`, the treatment's first."""
    pairs = zip(_PREFIXES, design.estimator.penalties, strict=True)
    return [prefix + penalty.parameter for prefix, penalty in pairs if isinstance(penalty, TunedPenalty)]


def get_penalty_strengths(design: Design) -> dict[str, FloatOrArray]:
    """Return the four penalties of `design` by option name."""
    pairs = zip(_PREFIXES, (design.penalty, design.outcome_penalty), strict=True)
    return {prefix + kind: getattr(penalty, kind) for prefix, penalty in pairs for kind in ("ridge", "lasso")}


def replace_penalty_strengths(design: Design, strengths: Mapping[str, FloatOrArray]) -> Design:
    """Return `design` with the penalties that `strengths` names replaced."""
    values = get_penalty_strengths(design) | dict(strengths)
    penalties = (Penalty(ridge=values[f"{fit}ridge"], lasso=values[f"{fit}lasso"]) for fit in _PREFIXES)
    return resolve_auto_parameters(design.with_penalties(*penalties))


def find_max_predictive_penalty(cv_design: Design, name: str) -> float:
    """Return the largest penalty `name` that keeps `MIN_RETAINED_GAIN` of `cv_design`'s gain in test loss."""
    centre, model = float(get_penalty_strengths(cv_design)[name]), int(name.startswith("outcome_"))

    @cache
    def compute_loss(steps: float) -> float:
        penalty = centre * math.exp(steps / _LOG_STEPS) if steps < math.inf else math.inf
        return float(compute_test_loss(replace_penalty_strengths(cv_design, {name: penalty}), model)[0])

    def compute_slack(steps: int) -> float:
        # The loss is a parabola about its minimum, so this is nearly linear in `steps`.
        lost_share = max(compute_loss(steps) - compute_loss(0), 0) / gain
        return math.sqrt(1 - MIN_RETAINED_GAIN) - (math.sqrt(lost_share) if lost_share < 4 else 2.0)

    if math.isinf(centre):
        return math.inf
    gain = compute_loss(math.inf) - compute_loss(0)
    if not gain > _LOSS_TOLERANCE * compute_loss(0):
        return math.inf
    feasible, infeasible = 0, _LOG_STEPS
    while compute_slack(infeasible) >= 0:
        if infeasible >= _MAX_LOG_STEPS:
            return math.inf
        feasible, infeasible = infeasible, 2 * infeasible
    exact = centre * math.exp(search.find_integer_root(compute_slack, infeasible, feasible) / _LOG_STEPS)
    unit = 10.0 ** (math.floor(math.log10(exact)) - search.PENALTY_DIGITS + 1)
    return float(f"{math.floor(exact / unit) * unit:.{search.PENALTY_DIGITS}g}")  # Rounded down.

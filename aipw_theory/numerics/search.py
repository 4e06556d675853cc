"""Searches that need few calls of an expensive function: an integer root, and minima over penalties."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev

from aipw_theory.utils.arrays import Array, FloatOrArray, Index, sum_arrays

type RowFunction = Callable[[Array], Array]  # maps each row of its argument; NaN where it has no value

_STENCIL = 0.05 * np.arange(-2, 3)  # in log λ; the quartic errs by about the spacing's fourth power
_TO_QUARTIC = np.linalg.inv(np.vander(_STENCIL, increasing=True)).T
_FLAT_TOLERANCE = 1e-13  # over the stencil; a loss is known to about 1e-15
_MAX_LOG_STEP = 1.0  # a loss is not convex far from its minimum
_STEP_TOLERANCE = 0.02  # well inside the stencil, where the quartic is accurate
_MAX_STEPS = 60  # a guard; random designs over the whole domain take under 20

# Half a decade apart from 0.001 to 100, where minima lie, and wider in the flat ends.
_EXPONENTS = np.concatenate([[-12, -10], np.arange(-8, -3), np.arange(-3, 2, 0.5), np.arange(2, 9)])
_GRID = np.concatenate([[0], 10.0**_EXPONENTS, [np.inf]])
_TIE_TOLERANCE = 1e-11  # in the log of the objective; an endpoint wins a tie
_STENCIL_SCALES = 0.125 ** np.arange(6)  # a smooth minimum needs two; one at a kink of |bias| needs all
_NODES, _DENSE_NODES = chebyshev.chebpts1(7), np.linspace(-1, 1, 2001)

PENALTY_DIGITS = 3  # of a trial's penalty, so that it can be typed as it is printed
# By the number of penalties: the distance of a proposal's neighbours in each round, as a share of the box.
_RADII = {1: (0.03, 0, 0, 0), 2: (0.07, 0.03, 0.015, 0.006, 0, 0)}
_REPEAT_RATIO = 0.99  # a round that leaves less than this share of the error is repeated
_MAX_ROUNDS = 16
_SLACK_MARGIN = 1e-4  # a proposal exactly on a constraint would violate it half the time
_INFEASIBLE_COST = 1e200  # above every error
_MAX_PREDICTED_RATIO = 0.9999  # a proposal must predict less than this share of the minimum so far
_OUTLIER_RATIO = 1000.0  # to the minimum error; such a trial would distort the whole spline
_MESH_SIZE, _ZOOM_COUNT = 33, 3  # points per axis, and meshes of which each spans four steps of the last


@dataclass(frozen=True, kw_only=True)
class PenaltyOptimum:
    """A minimiser and the interval of nearly optimal penalties.

    All are NaN if the objective is still decreasing at the smallest penalty that has a value.
    """

    penalty: float
    interval: tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class PenaltyAxis:
    """A map from [0, ∞] onto [0, 1], with `middle` at ½. A larger `power` spans more decades."""

    middle: float
    power: float


class SplineSearch:
    """A search over one or two penalties, in which a spline through the trials so far proposes the next.

    `compute_metrics` maps rows of penalties to rows of metrics, which must be smooth or NaN. Only evaluated
    penalties are returned, so the spline's own error never reaches a result. A `box` has two rows: the
    minimum and the maximum penalties. A predicted relative gain under `tolerance` ends the search.
    """

    def __init__(
        self, axes: Sequence[PenaltyAxis], compute_metrics: RowFunction, tolerance: float = 0.0
    ) -> None:
        self._middle, self._power = np.array([(axis.middle, axis.power) for axis in axes]).T
        self._compute_metrics, self._tolerance = compute_metrics, tolerance
        self._trials: dict[tuple[float, ...], Array] = {}

    def evaluate(self, penalties: Array) -> None:
        """Evaluate the rows of `penalties` that are new."""
        if new := [row for row in dict.fromkeys(map(tuple, penalties.tolist())) if row not in self._trials]:
            self._trials.update(zip(new, self._compute_metrics(np.array(new)), strict=True))

    def scan(self, box: Array, point_count: int) -> None:
        """Evaluate a grid over `box`, with `point_count` points on each axis."""
        self.evaluate(self._to_penalties(_build_mesh(self._to_unit(box), point_count), box))

    def minimize(self, box: Array, error: RowFunction, slack: RowFunction | None = None) -> Array | None:
        """Return the penalties in `box` whose metrics minimise `error` subject to `slack` ≥ 0, if any do."""

        def compute_cost(metrics: Array, margin: float = _SLACK_MARGIN) -> Array:
            costs = error(metrics)
            if slack is not None:
                # Ordering the infeasible points by their violation leads a coarse mesh to a narrow region.
                violation = margin - slack(metrics)
                costs = np.where(violation <= 0, costs, _INFEASIBLE_COST * (1 + violation))
            return np.where(np.isfinite(metrics).all(axis=1) & ~np.isnan(costs), costs, np.inf)

        def find_best_trial() -> tuple[Array, float]:
            trials, metrics = self._stack_trials()
            in_box = (box[0] <= trials) & (trials <= box[1])
            costs = np.where(in_box.all(axis=1), compute_cost(metrics, margin=0.0), np.inf)
            return trials[costs.argmin()], float(costs.min())

        if np.isnan(self._stack_trials()[1]).any(axis=1).all():
            return None
        unit_box, radii = self._to_unit(box), list(_RADII[len(self._middle)])
        widths = np.diag(unit_box[1] - unit_box[0])
        steps = np.vstack([np.zeros(len(widths)), widths, -widths])
        for round_index in range(_MAX_ROUNDS):
            proposal, predicted = _minimize_on_mesh(self._fit_spline(error), compute_cost, unit_box)
            min_cost = find_best_trial()[1]
            has_no_gain = predicted > _MAX_PREDICTED_RATIO * min_cost
            is_close = round_index > 0 and 0 <= 1 - predicted / min_cost < self._tolerance
            if not radii or predicted >= _INFEASIBLE_COST or is_close or (not radii[0] and has_no_gain):
                break
            # The neighbours give the spline the local gradient, which distant trials cannot.
            self.evaluate(self._to_penalties(np.clip(proposal + radii[0] * steps, *unit_box), box))
            if find_best_trial()[1] >= _REPEAT_RATIO * min_cost:
                radii.pop(0)
        penalties, min_cost = find_best_trial()
        return penalties if min_cost < _INFEASIBLE_COST else None

    def get_metrics(self, penalties: Array) -> Array:
        """Return the metrics of the evaluated `penalties`, as one row."""
        return self._trials[tuple(penalties.tolist())][None]

    def _stack_trials(self) -> tuple[Array, Array]:
        return np.array(list(self._trials)), np.array(list(self._trials.values()))

    def _fit_spline(self, error: RowFunction) -> RowFunction:
        """Fit the cubic polyharmonic spline. It is NaN wherever the nearest trial is NaN or an outlier."""
        trials, metrics = self._stack_trials()
        errors, points = error(metrics), self._to_unit(trials)
        usable = errors <= _OUTLIER_RATIO * np.nanmin(errors)
        knots, term_count = points[usable], len(self._middle) + 1

        def build_basis(x: Array) -> Array:
            distances = _compute_distances(x, knots)
            return np.column_stack([distances * distances * distances, np.ones(len(x)), x])

        padding = (0, term_count), (0, 0)
        system = np.pad(build_basis(knots), padding)
        system[-term_count:, :-term_count] = system[:-term_count, -term_count:].T
        weights = np.linalg.lstsq(system, np.pad(metrics[usable], padding))[0]

        def predict_metrics(x: Array) -> Array:
            nearest = _compute_distances(x, points).argmin(axis=1)
            return np.where(usable[nearest, None], build_basis(x) @ weights, np.nan)

        return predict_metrics

    @np.errstate(divide="ignore")
    def _to_unit(self, penalties: Array) -> Array:
        return 1 / (1 + (self._middle / penalties) ** (1 / self._power))

    @np.errstate(divide="ignore")
    def _to_penalties(self, points: Array, box: Array) -> Array:
        return round_penalties(self._middle * (points / (1 - points)) ** self._power).clip(box[0], box[1])


def round_penalties(penalties: Array) -> Array:
    """Round rows of `penalties` to `PENALTY_DIGITS` significant digits."""
    return np.array([[float(f"{value:.{PENALTY_DIGITS}g}") for value in row] for row in penalties])


def find_integer_root(
    surplus: Callable[[int], float], infeasible: int, feasible: int, rtol: float = 0.0
) -> int:
    """Return the integer nearest to `infeasible` with `surplus` ≥ 0. The bracket may be in either order.

    The method is false position with the Illinois rule, which suits a nearly linear surplus. With `rtol`
    it stops once the bracket is that narrow, relative to the result.
    """
    deficit, excess, last_side = surplus(infeasible), surplus(feasible), 0
    while abs(feasible - infeasible) > (resolution := max(int(rtol * abs(feasible)), 1)):
        guess = infeasible + (feasible - infeasible) * deficit / (deficit - excess)
        low, high = sorted((infeasible, feasible))
        point = math.ceil(guess) if feasible > infeasible else math.floor(guess)
        point = min(max(point, low + resolution), high - resolution)
        if (value := surplus(point)) >= 0:
            feasible, excess, deficit, last_side = point, value, deficit / (1 + (last_side > 0)), 1
        else:
            infeasible, deficit, excess, last_side = point, value, excess / (1 + (last_side < 0)), -1
    return feasible


def refine_minimum(
    loss: Callable[[Index, Array], Array],
    start: Array,
    max_step: FloatOrArray = _MAX_LOG_STEP,
    tolerance: float = _STEP_TOLERANCE,
    scale: float = 1.0,
) -> Array:
    """Return the local minimiser from each penalty in `start`, by Newton's method in log λ on a quartic.

    `loss` takes indices into `start` and a row of penalties for each. An infinite start is kept, and a NaN
    loss gives NaN. `scale` is the unit of the stencil, of `max_step` and of `tolerance`.
    """
    penalty, max_step, last_step = start.copy(), np.full(len(start), max_step), np.zeros(len(start))
    active = np.flatnonzero(np.isfinite(start))
    for _ in range(_MAX_STEPS):
        if not len(active):
            break
        losses = loss(active, penalty[active, None] * np.exp(scale * _STENCIL))
        is_flat = np.ptp(losses, axis=1) <= _FLAT_TOLERANCE
        step = np.where(is_flat, 0, _compute_quartic_step(losses - losses[:, 2:3]))
        max_step[active] /= 1 + (step * last_step[active] < 0)  # prevents endless oscillation
        last_step[active] = step = np.clip(step, -max_step[active], max_step[active])
        penalty[active] *= np.exp(scale * step)
        active = active[np.abs(step) > tolerance]
    return penalty


def interpolate_minimum(grid: Array, losses: Array) -> Array:
    """Return the vertex of the parabola in log λ through three evenly spaced penalties on the first axis."""
    below, at, above = losses
    offset = (below - above) / (2 * (below - 2 * at + above) + 1e-300)
    return grid[1] * (grid[2] / grid[1]) ** np.nan_to_num(offset)


def minimize_penalty(objective: RowFunction, max_ratio: float) -> PenaltyOptimum | None:
    """Return the global minimum of a positive `objective` over [0, ∞], or None if it is NaN everywhere.

    The interval is where the objective is within `max_ratio` times its minimum.
    """

    def compute_logs(penalties: Array) -> Array:
        return np.log(objective(penalties.ravel())).reshape(penalties.shape)

    logs = np.fmin(compute_logs(_GRID), np.inf)  # NaN becomes ∞
    if np.isinf(logs).all():
        return None
    first = int(np.isfinite(logs).argmax())
    min_log, penalty = logs[-1] - 2 * _TIE_TOLERANCE, math.inf
    if logs[first] - _TIE_TOLERANCE < min_log:
        min_log, penalty = logs[first] - _TIE_TOLERANCE, math.nan if first else 0.0
    # Refine every local minimum of the grid that could be the global one.
    for index in range(max(first + 1, 2), len(_GRID) - 2):
        window = np.s_[index - 1 : index + 2]
        low, _, high = sorted(logs[window])
        if logs[index] == low < logs.min() + 1 and high > low + _TIE_TOLERANCE:
            start = interpolate_minimum(_GRID[window, None], np.minimum(logs[window, None], 1e3))
            min_log, penalty = min((min_log, penalty), _refine_by_scales(compute_logs, start))
    if math.isnan(penalty):
        return PenaltyOptimum(penalty=penalty, interval=(penalty, penalty))
    level = min_log + math.log(max_ratio)
    return PenaltyOptimum(penalty=penalty, interval=_find_crossings(compute_logs, level, penalty, logs))


def _refine_by_scales(function: RowFunction, penalty: Array) -> tuple[float, float]:
    """Return a local minimum of `function` and its penalty, from ever finer stencils until two agree."""
    stencils = []

    def record_values(_: Index, penalties: Array) -> Array:
        stencils.append(function(penalties))
        return stencils[-1]

    for scale in _STENCIL_SCALES:
        previous, penalty = penalty, refine_minimum(record_values, penalty, scale=scale)
        if scale < 1 and abs(penalty / previous - 1) < 1e-4 * scale:
            break
    return float(stencils[-1].min()), penalty.item()


def _find_crossings(
    function: RowFunction, level: float, centre: float, on_grid: Array
) -> tuple[float, float]:
    """Return the penalties on either side of `centre` at which `function` first exceeds `level`.

    `on_grid` brackets them. Each round of Chebyshev interpolation in log λ then takes one call. A smooth
    minimum needs two. A sharp one needs more, until a bracket is shorter than its distance from `centre`.
    """
    above = _GRID[on_grid > level]
    ends, brackets = [0.0, math.inf], {}
    for side, nearest in enumerate((above[above < centre][-1:], above[above > centre][:1])):
        for outside in nearest:
            neighbour = _GRID[np.searchsorted(_GRID, outside) + (-1 if side else 1)]
            inside = max(neighbour, centre) if side else min(neighbour, centre)
            ends[side] = float(inside)
            if 0 < outside < math.inf and 0 < inside < math.inf:
                brackets[side] = np.log([inside, outside])
    for round_index in range(_MAX_ROUNDS):
        if not brackets:
            break
        nodes = np.array([np.interp(_NODES, [-1, 1], bracket) for bracket in brackets.values()])
        for (side, bracket), values in zip(list(brackets.items()), function(np.exp(nodes)), strict=True):
            if np.isfinite(values).all():
                curve = chebyshev.chebval(_DENSE_NODES, chebyshev.chebfit(_NODES, values, len(_NODES) - 1))
            else:
                curve = np.interp(_DENSE_NODES, _NODES, np.fmin(values, 1e3))
            crossing = np.interp(_DENSE_NODES[np.append(curve[:-1] > level, True).argmax()], [-1, 1], bracket)
            ends[side], first_above = math.exp(crossing), np.append(~(values <= level), True).argmax()
            brackets[side] = np.interp(np.r_[-1, _NODES, 1][first_above : first_above + 2], [-1, 1], bracket)
            if round_index and np.ptp(bracket) * min(ends[side], centre) <= abs(ends[side] - centre):
                del brackets[side]
    return ends[0], ends[1]


def _compute_quartic_step(losses: Array) -> Array:
    """Return the step to the minimum of the quartic through each row if that is near, and else downhill."""
    _, slope, square, cube, fourth = (losses @ _TO_QUARTIC).T
    step = -slope / np.maximum(2 * square, np.abs(slope) / _MAX_LOG_STEP + 1e-300)
    for _ in range(2):
        curvature = 2 * square + step * (6 * cube + 12 * fourth * step)
        is_near = (np.abs(step) < _MAX_LOG_STEP / 2) & (curvature > 0)
        higher_order = 3 * cube + 4 * fourth * step
        gradient = slope + step * (2 * square + step * higher_order)
        step -= np.divide(gradient, curvature, out=np.zeros_like(step), where=is_near)
    return step


def _minimize_on_mesh(predict: RowFunction, compute_cost: RowFunction, box: Array) -> tuple[Array, float]:
    """Return the point in `box` whose predicted metrics have the minimum cost, and that cost."""
    window = box
    for _ in range(_ZOOM_COUNT):
        points = _build_mesh(window, _MESH_SIZE)
        costs = compute_cost(predict(points))
        best, radius = points[costs.argmin()], 2 * np.ptp(window, axis=0) / (_MESH_SIZE - 1)
        window = np.clip([best - radius, best + radius], box[0], box[1])
    return best, float(costs.min())


def _build_mesh(box: Array, point_count: int) -> Array:
    axes = np.linspace(box[0], box[1], point_count).T
    return np.column_stack([coordinate.ravel() for coordinate in np.meshgrid(*axes)])


def _compute_distances(points: Array, others: Array) -> Array:
    squares = (np.subtract.outer(x, y) ** 2 for x, y in zip(points.T, others.T, strict=True))
    return np.sqrt(sum_arrays(squares))

"""The threshold and the fixed point in mpmath, on plain product grids in (Z, ξ).

The fast solver supplies starting values and nothing else: every root is refined here until it stops moving.
`ctx` is mpmath's `mp`, or its `fp`, which runs the same code in floats for a starting value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mpmath import fp, mp

from aipw_theory.exceptions import NoAnswerError
from aipw_theory.theory.state_evolution.equations import solve_in_sample_residual

WORKING_DIGITS = 32
MAX_EVALUATIONS = 30_000  # of the functions of a row. With the sums, that is about five seconds.
_DECAY = 50.0  # the grids err by about exp(−50), which is 1e-22
_REACH = math.sqrt(2 * _DECAY)  # the sd beyond which the normal density is under that
_STEP_TOLERANCE = 1e-18  # a hundredth of a float's last digit
_FRACTION_BITS = 200  # sums of products are formed in integers, which are far quicker than mpmath's numbers
_PRODUCTS_PER_EVALUATION = 100  # that take the same time


@dataclass(frozen=True, kw_only=True)
class TrueModel:
    """A ~ Bernoulli(s(intercept + gamma·Z)), and whether the fit has an intercept."""

    gamma: float
    intercept: float
    fit_intercept: bool


@dataclass(frozen=True, kw_only=True)
class NormalGrid:
    """A trapezoid rule for a standard normal variable. It is symmetric about 0."""

    nodes: list[Any]
    weights: list[Any]


@dataclass(frozen=True, kw_only=True)
class PreciseFit:
    """A fixed point in mpmath numbers."""

    intercept: Any
    alpha: Any
    tau: Any
    prox_step: Any
    shifts: dict[int, list[Any]]  # a row's mean in-sample shift, by the sign of its arm and by node in Z


class _Equations:
    """The four equations of docs/reference/theory.md, "State evolution", for uncorrelated covariates."""

    def __init__(self, ctx: Any, model: TrueModel, kappa: Any, ridge: float, z: NormalGrid) -> None:
        self._ctx, self._model, self._kappa, self._ridge = ctx, model, ctx.mpf(kappa), ridge
        self._z, self._z_step = [ctx.mpf(node) for node in z.nodes], ctx.mpf(z.nodes[1] - z.nodes[0])
        by_arm = {sign: compute_arm_weights(model, sign, z) for sign in (-1, 1)}
        self._weights = {sign: list(map(ctx.mpf, weights)) for sign, weights in by_arm.items()}
        self._z_weights = {sign: np.multiply(self._z, weights) for sign, weights in self._weights.items()}
        self._slope_weights = list(map(ctx.mpf, np.multiply(by_arm[-1], by_arm[1]) / z.weights))  # of s'

    def evaluate_errors(self, unknowns: Sequence[Any]) -> tuple[list[Any], dict[int, list[Any]]]:
        """Return the equations' relative errors at `unknowns`, and `PreciseFit.shifts`."""
        ctx, model, kappa, ridge = self._ctx, self._model, self._kappa, self._ridge
        a, (alpha, tau, v) = unknowns[0], map(ctx.exp, unknowns[1:])
        has_intercept, m = model.fit_intercept and model.intercept, alpha * model.gamma
        lattice = _Lattice(m * self._z_step, len(self._z), tau)
        # A control's margin at Z is that of a treated row at −Z, but for the sign of a.
        treated = lattice.integrate_noise(ctx, a * bool(has_intercept) + m * self._z[0], v)
        control = lattice.integrate_noise(ctx, -a + m * self._z[0], v) if has_intercept else treated
        rho = z_rho = slope_rho = rho_squared = curvature = 0
        shifts = {}
        for sign, (size, square, damped) in ((-1, control[:, ::-1]), (1, treated)):
            rho += sign * ctx.fdot(self._weights[sign], size)
            z_rho += sign * ctx.fdot(self._z_weights[sign], size)
            slope_rho += ctx.fdot(self._slope_weights, size)
            rho_squared += ctx.fdot(self._weights[sign], square)
            curvature += ctx.fdot(self._weights[sign], damped)
            shifts[sign] = list(size * (sign * v))
        # 𝔼[Zρ] = λm cancels as γ tends to 0, where its form by Stein's lemma takes over.
        if model.gamma > 0.01:
            signal = z_rho / model.gamma - ridge * alpha
        else:
            signal = slope_rho - alpha * (ridge + curvature)
        errors = [
            rho if has_intercept else a,
            signal / slope_rho,
            v * v * rho_squared / (kappa * tau * tau) - 1,
            v * (ridge + curvature) / kappa - 1,
        ]
        return errors, shifts

    def estimate_jacobian(self, point: list[float]) -> Any:
        """Return central differences at `point`. Their error can slow the refinement, not move the root."""
        step = 1e-5  # the cube root of a float's rounding, which balances the two errors
        ahead, behind = (
            np.array([self.evaluate_errors((point + move).tolist())[0] for move in size * np.eye(len(point))])
            for size in (step, -step)
        )
        return mp.matrix(((ahead - behind).T / (2 * step)).tolist())


class _Lattice:
    """The margins centre + τξ, for evenly spaced centres and a trapezoid rule in ξ.

    One of the two steps is made a multiple of the other. The margins then repeat, and the functions of a row
    are needed at about as many points as the two grids have together, not at their product.
    """

    def __init__(self, centre_step: Any, count: int, tau: Any) -> None:
        self._count, self._centre_step, self._tau = count, centre_step, tau
        self.centres = count if centre_step else 1
        self._noise_step = longest = tau / _count_nodes_per_unit(float(tau))
        self._centres_are_finer = centre_step <= longest
        if not self._centres_are_finer:
            self._stride = math.ceil(centre_step / longest)
            self._noise_step = centre_step / self._stride
        elif centre_step * self.centres > longest:
            self._stride = math.floor(longest / centre_step)
            self._noise_step = centre_step * self._stride
        else:  # the centres all lie within one step of the noise, and nothing repeats
            self._stride = self.centres
        self.noises = 2 * math.ceil(_REACH * tau / self._noise_step) + 1
        fine, coarse = (self.centres, self.noises)[:: 1 if self._centres_are_finer else -1]
        self._stride = min(self._stride, fine)
        self.size = (coarse - 1) * self._stride + fine

    def integrate_noise(self, ctx: Any, first_centre: Any, prox_step: Any) -> Any:
        """Return the means over ξ of the three functions of a row, by function and centre."""
        half, stride = self.noises // 2, self._stride
        centre_stride, noise_stride = (1, stride) if self._centres_are_finer else (stride, 1)
        margins = []
        for index in range(self.size):
            noise, centre = divmod(index, stride)[:: 1 if self._centres_are_finer else -1]
            margins.append(first_centre + centre * self._centre_step + (noise - half) * self._noise_step)
        step = self._noise_step / self._tau
        weights = np.array([ctx.npdf(i * step) * step for i in range(-half, half + 1)])
        values = _evaluate_row_functions(ctx, margins, prox_step)
        if ctx is mp:
            to_integers = np.frompyfunc(lambda x: int(mp.ldexp(x, _FRACTION_BITS)), 1, 1)
            weights, values = to_integers(weights), to_integers(values)
        starts = range(0, self.centres * centre_stride, centre_stride)
        means = np.array([values[:, start::noise_stride][:, : self.noises] @ weights for start in starts]).T
        if ctx is mp:
            means = np.frompyfunc(lambda x: mp.ldexp(x, -2 * _FRACTION_BITS), 1, 1)(means)
        return np.broadcast_to(means, (3, self._count))


def build_normal_grid(steepness: float, widening: float = 0.0) -> NormalGrid:
    """Return the grid for a function of `steepness`·t that is analytic within π of the real line."""
    per_unit = _count_nodes_per_unit(steepness)
    count = math.ceil((_REACH + widening) * per_unit)
    check_evaluation_count(2 * count)
    nodes = [mp.mpf(i) / per_unit for i in range(-count, count + 1)]
    return NormalGrid(nodes=nodes, weights=[mp.npdf(node) / per_unit for node in nodes])


def compute_arm_weights(model: TrueModel, sign: int, z: NormalGrid) -> list[Any]:
    """Return the probability that a row is at each node of `z`, and in the arm with this `sign`."""
    return [
        weight * _expit(mp, sign * (model.intercept + model.gamma * node))
        for node, weight in zip(z.nodes, z.weights, strict=True)
    ]


def check_evaluation_count(evaluations: float) -> None:
    """Raise if a check needs more `evaluations` than `MAX_EVALUATIONS`."""
    if evaluations > MAX_EVALUATIONS:
        raise NoAnswerError(
            f"`check` would need about {evaluations:,.0f} high-precision evaluations for this design, "
            f"and the limit is {MAX_EVALUATIONS:,}.\n"
            "Leave out `check`, or check a design with a smaller gamma or further from the threshold."
        )


def solve_precise_threshold(model: TrueModel) -> Any:
    """Return h = min 𝔼[(u − ξ)₊²] with u = y(t₀ + t₁Z), by Newton's method in floats and then mpmath."""
    z = build_normal_grid(1.2 * model.gamma)  # the minimum has |t₁| under γ/2, and so adds little steepness
    arm_weights = compute_arm_weights(model, -1, z) + compute_arm_weights(model, 1, z)
    signs = [sign * model.fit_intercept for sign in (-1, 1) for _ in z.nodes]
    signed_z = [sign * node for sign in (-1, 1) for node in z.nodes]
    t = mp.matrix([0, 0])
    for ctx, last_step in ((fp, 1e-8), (mp, 1e-11)):  # t errs by the step, and h by its square
        weight, *rows = (np.array(list(map(ctx.mpf, values))) for values in (arm_weights, signs, signed_z))
        by_t = np.array(rows)
        for _ in range(100):
            u = by_t[0] * ctx.mpf(t[0]) + by_t[1] * ctx.mpf(t[1])
            below, density = (weight * np.array(list(map(function, u))) for function in (ctx.ncdf, ctx.npdf))
            slope = u * below + density
            hessian = mp.matrix(((by_t * below) @ by_t.T).tolist())
            hessian[0, 0] += int(not model.fit_intercept)
            step = mp.lu_solve(hessian, (by_t @ slope).tolist())
            t -= step
            if mp.norm(step) < last_step:
                break
        else:
            raise NoAnswerError("The high-precision threshold did not converge. Leave out `check`.")
    return (below + u * slope).sum()


def estimate_evaluation_count(model: TrueModel, start: Sequence[float], z: NormalGrid) -> float:
    """Return the approximate cost of `solve_precise_fit` from `start`, in evaluations."""
    _, alpha, tau, _ = start
    lattice = _Lattice(alpha * model.gamma * float(z.nodes[1] - z.nodes[0]), len(z.nodes), tau)
    products = lattice.centres * lattice.noises
    arms = 2 if model.fit_intercept and model.intercept else 1
    return float(arms * (lattice.size + products / _PRODUCTS_PER_EVALUATION) + len(z.nodes))


def solve_precise_fit(
    model: TrueModel, kappa: Any, ridge: float, start: Sequence[float], z: NormalGrid
) -> PreciseFit:
    """Return the fixed point next to `start` = (a, α, τ, V). The unknowns are a and the others' logs."""
    exact, in_floats = (_Equations(ctx, model, kappa, ridge, z) for ctx in (mp, fp))
    unknowns = mp.matrix([start[0], *map(mp.log, start[1:])])
    jacobian = in_floats.estimate_jacobian([float(x) for x in unknowns])
    for _ in range(12):  # each step gains the Jacobian's several digits, so two or three are usual
        errors, shifts = exact.evaluate_errors(list(unknowns))
        step = mp.lu_solve(jacobian, errors)
        if mp.norm(step) < _STEP_TOLERANCE * (1 + abs(unknowns[0])):
            alpha, tau, prox_step = map(mp.exp, unknowns[1:])
            return PreciseFit(intercept=unknowns[0], alpha=alpha, tau=tau, prox_step=prox_step, shifts=shifts)
        unknowns -= step
    raise NoAnswerError("The high-precision fixed point did not converge. Leave out `check`.")


def _evaluate_row_functions(ctx: Any, margins: list[Any], v: Any) -> Any:
    """Return ρ, ρ² and s'/(1 + V·s') at `margins`. One Newton step doubles the 14 digits of the start."""
    starts = solve_in_sample_residual(np.array(margins, float), np.array(float(v))).tolist()
    rows = []
    for margin, start in zip(margins, map(ctx.mpf, starts), strict=True):
        fitted = _expit(ctx, -margin - v * start)
        rho = start + (fitted - start) / (1 + v * fitted * (1 - fitted))
        slope = rho * (1 - rho)
        rows.append((rho, rho * rho, slope / (1 + v * slope)))
    return np.array(rows).T


def _count_nodes_per_unit(steepness: float) -> int:
    return math.ceil((_DECAY * steepness / math.pi + _REACH) / (2 * math.pi))


def _expit(ctx: Any, x: Any) -> Any:
    return 1 / (1 + ctx.exp(-x)) if x > 0 else (odds := ctx.exp(x)) / (1 + odds)

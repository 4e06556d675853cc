"""The moments of a row's variables, in one term or in two terms at once.

Given a row's arm and role, every function of the row is a quadratic in its variables: 1, the three indices,
the outcome's noise and each fit's η. A logistic fit adds its *curves*, which are functions of its margin (the
log-odds of the row's own arm), and then their derivatives in the margin. The curves are the in-sample
residual ρ, and the score's own for each way in which rows are scored: the odds against the row's arm for
AIPW, and the probability of the other arm for the partially linear score.

The *tabulated* variables are 1, Z, and with a logistic fit the two terms' standardised margins, the curves
and their derivatives. Every variable is a combination of those plus an independent Gaussian remainder.
"""

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from aipw_theory.numerics.logistic_integrals import compute_logistic_moments, expit
from aipw_theory.theory.influence.design_batch import ARM_SIGNS, MOMENT_COUNT, TreatmentLaw
from aipw_theory.theory.influence.scores import TermGroups
from aipw_theory.theory.state_evolution.joint_fits import (
    Margins,
    NoiseBlock,
    build_factor_grid,
    iter_noise_blocks,
)
from aipw_theory.theory.weight_moments import OddsTransform
from aipw_theory.utils.arrays import Array, Index, compute_powers

ONE, Z, NOISE, _FIRST_ORTHOGONAL = 0, 1, 4, 5
INDICES = slice(Z, NOISE)
_MARGINS = slice(2, 4)  # among the tabulated variables: this term's margin, and the other term's
_MIN_VARIANCE = 1e-12  # Two noises with a correlation above 1 minus this differ by rounding error only.
_SUM_AND_DIFFERENCE = np.array([[1.0, 1.0], [1.0, -1.0]])


@dataclass(frozen=True, kw_only=True)
class RowVariables:
    """The positions of a row's variables. `curve_count` is 0 without a logistic fit."""

    fit_count: int
    curve_count: int
    has_odds: bool

    @property
    def orthogonal(self) -> slice:
        """The positions of the fits' η."""
        return slice(_FIRST_ORTHOGONAL, self.first_curve)

    @property
    def first_curve(self) -> int:
        """The position of ρ."""
        return _FIRST_ORTHOGONAL + self.fit_count

    @property
    def count(self) -> int:
        """The number of variables."""
        return self.first_curve + 2 * self.curve_count


class RowMoments:
    """The law of a row's variables in each pair of terms. A mean over one arm counts the other arms as 0."""

    def __init__(
        self, terms: TermGroups, variables: RowVariables, arms: TreatmentLaw, table: Array | None
    ) -> None:
        """Start with every η at 0. `table` is from `compute_curve_moments`, if there is a logistic fit."""
        self.terms, self._variables, curve_count = terms, variables, variables.curve_count
        if table is None:
            table = (arms.probability[..., None] * arms.z_moments)[:, :, None]
        positions, is_tabulated = _locate_moments(variables)
        by_link = table.reshape(*table.shape[:3], -1)[..., positions] * is_tabulated
        # Of shape (design, pair, arm, two tabulated variables of t, two of u).
        self._fourth = by_link.swapaxes(1, 2)[:, terms.link_index % table.shape[2]]
        size = _MARGINS.stop + 2 * curve_count if curve_count else 2
        self._second = self._fourth[..., :size, :size]  # one variable of t and one of u
        # Each variable's coefficients on the tabulated ones, and the remainders' covariances between the two
        # terms and within t. All have shape (design, pair, arm, variable, ...).
        shape = len(table), len(terms.first), len(arms.noise_variance), variables.count
        self._coefficients, self._between = np.zeros((*shape, size)), np.zeros((*shape, variables.count))
        self._coefficients[..., ONE, ONE] = 1
        self._coefficients[..., Z, Z] = ARM_SIGNS if curve_count else 1  # The table is in the signed Z.
        self._coefficients[..., variables.first_curve :, _MARGINS.stop :] = np.eye(2 * curve_count)
        self._between[..., Z + 1, Z + 1] = self._between[..., Z + 2, Z + 2] = 1
        self._between[..., NOISE, NOISE] = arms.noise_variance
        self._within, self._exogenous = self._between.copy(), self._between.copy()

    def set_orthogonal_covariance(
        self, covariance: Array, loadings: Array, margins: Margins | None, correlation: Array
    ) -> None:
        """Set Cov(η, η′) to `covariance`, of shape (design, pair, fit, fit′).

        A logistic fit has `margins`, a constant + signal·Z + tau·ξ, where tau·ξ is its η plus its `loadings`
        on z₁ and z₂. `correlation` is that of ξ and ξ′.
        """
        terms, orthogonal = self.terms, self._variables.orthogonal
        between, within = covariance, covariance[:, terms.diagonal[terms.first]]
        self._between, self._within = self._exogenous.copy(), self._exogenous.copy()
        self._between[..., orthogonal, orthogonal] = between[:, :, None]
        self._within[..., orthogonal, orthogonal] = within[:, :, None]
        if not margins:
            return
        sides, gaussian = np.column_stack([terms.first, terms.second]), slice(Z + 1, orthogonal.stop)
        signal, tau = margins.signal[:, 0, sides, None], margins.tau[:, 0, sides, None]
        with_fits = np.stack([within[..., 0], between[..., 0]], axis=-2)
        with_noises = np.concatenate([loadings[:, sides, 0, 1:], 0 * tau, with_fits], axis=-1) / tau
        # That is by (ξ, ξ′) and variable. Their sum and difference are uncorrelated regressors.
        variances = 1 + correlation[..., None] * _SUM_AND_DIFFERENCE[1]
        inverse = (variances > _MIN_VARIANCE) / (2 * np.maximum(variances, _MIN_VARIANCE))
        on_noises = _SUM_AND_DIFFERENCE @ (inverse[..., None] * (_SUM_AND_DIFFERENCE @ with_noises))
        of_u = with_noises[:, terms.transposed, ::-1]
        self._within[..., gaussian, gaussian] -= (on_noises.mT @ with_noises)[:, :, None]
        self._between[..., gaussian, gaussian] -= (on_noises.mT @ of_u)[:, :, None]
        on_log_odds, signs = on_noises / tau, ARM_SIGNS[:, None]
        on_z, on_margins = (on_log_odds * signal).sum(axis=-2), on_log_odds * np.hypot(signal, tau)
        self._coefficients[..., gaussian, Z] = -on_z[:, :, None] * signs
        self._coefficients[..., gaussian, _MARGINS] = on_margins.mT[:, :, None] * signs[..., None]

    def compute_third_moments(self) -> Array:
        """Return one term's third moments, of shape (design, term, arm, variable, variable, variable).

        The first two variables must be ones whose product is tabulated.
        """
        diagonal, size = self.terms.diagonal, self._coefficients.shape[-1]
        coefficients, within = self._coefficients[:, diagonal], self._within[:, diagonal]
        cube = self._fourth[:, diagonal, :, :, :size] @ coefficients.mT
        cube = coefficients[..., None, :, :] @ cube.reshape(*cube.shape[:3], size, size, -1)
        cube = (coefficients @ flatten_matrices(cube)).reshape(*within.shape, -1)
        with_mean = within[..., None] * cube[..., None, None, ONE, ONE, :]
        return cube + with_mean + with_mean.swapaxes(-1, -2) + with_mean.swapaxes(-1, -3)

    def compute_linear_products(self, functions: Array) -> Array:
        """Return 𝔼[F·G′] over all rows, of shape (design, pair, t's function, u's function).

        `functions` are linear, of shape (design, term, role, arm, function, variable).
        """
        second = self._coefficients @ self._second @ self._coefficients[:, self.terms.transposed].mT
        second += self._between * self._second[..., :1, :1]
        of_t = functions[:, self.terms.first]
        return self._contract_terms(of_t @ second[:, :, None], of_t)

    def compute_quadratic_products(self, functions: Array) -> Array:
        """Return `compute_linear_products` for quadratic `functions`, symmetric in their last two axes."""
        quadratic = functions[:, self.terms.first]
        coefficients, between, within, second = (
            array[:, :, None, :, None]
            for array in (self._coefficients, self._between, self._within, self._second)
        )
        # A function has three uncorrelated parts: of degree 0, 1 and 2 in the remainders.
        linear = quadratic @ coefficients
        constant = flatten_matrices(coefficients.mT @ linear)
        constant[..., 0] += np.vecdot(flatten_matrices(quadratic), flatten_matrices(within))
        weighted = (
            constant @ self._fourth[:, :, None],
            4 * flatten_matrices(between.mT @ linear @ second),
            flatten_matrices(between.mT @ quadratic @ (2 * between * second[..., :1, :1])),
        )
        parts = constant, flatten_matrices(linear), flatten_matrices(quadratic)
        return self._contract_terms(np.concatenate(weighted, axis=-1), np.concatenate(parts, axis=-1))

    def _contract_terms(self, weighted: Array, unweighted: Array) -> Array:
        """Multiply t's `weighted` coefficients by u's `unweighted` ones, and sum over roles and arms."""
        of_u = unweighted[:, self.terms.transposed].reshape(*unweighted.shape[:3], -1)
        of_u = (self.terms.joint_shares @ of_u).reshape(unweighted.shape)
        return (weighted @ of_u.mT).sum(axis=(2, 3))


class TermMeans:
    """Means over the rows of one term, for functions of shape (design, term, role, arm, ...)."""

    def __init__(self, moments: RowMoments) -> None:
        self.moments, self.terms = moments, moments.terms
        self._third = moments.compute_third_moments()[:, :, None]

    def average_by_role(self, quadratic: Array) -> Array:
        """Return the mean of `quadratic` over the rows of each role."""
        return (quadratic * self._third[..., ONE]).sum(axis=(-3, -2, -1))

    def average_scored(self, quadratic: Array) -> Array:
        """Return the mean of `quadratic` over the scored rows, with axes that broadcast against it."""
        weighted = self.average_by_role(quadratic) * (self.terms.shares * self.terms.score_weights)
        return weighted.sum(axis=-1)[..., None, None, None, None]

    def average_linear(self, linear: Array) -> Array:
        """Return the mean of each fit's `linear` function times each variable."""
        return self.sum_over_rows(linear @ self._third[..., ONE])

    def average_with_variables(self, quadratic: Array) -> Array:
        """Return the mean of each fit's `quadratic` times each variable, by role and arm."""
        third = self._third.reshape(*self._third.shape[:-3], -1, self._third.shape[-1])
        return flatten_matrices(quadratic) @ third

    def average_with_variable_pairs(self, linear: Array) -> Array:
        """Return the mean of each fit's `linear` function times each two variables, by role and arm."""
        return (linear @ flatten_matrices(self._third)).reshape(*linear.shape, -1)

    def sum_over_rows(self, values: Array) -> Array:
        """Sum `values` over the arms and the roles, weighting each role by its share of the rows."""
        shares = self.terms.shares.reshape(*self.terms.shares.shape, *[1] * (values.ndim - 3))
        return (values * shares).sum(axis=(2, 3))


def flatten_matrices(matrices: Array) -> Array:
    """Merge the last two axes of `matrices`."""
    return matrices.reshape(*matrices.shape[:-2], -1)


def compute_curve_moments(
    pair: Margins,
    correlation: Array,
    variables: RowVariables,
    transform: OddsTransform,
    unweighted_arms: list[int],
) -> Array:
    """Return 𝔼[1{arm}·Zᵃ·F·Gᵇ·F′·G′ᶜ] for two logistic fits, whose standardised margins are G and G′.

    The shape is (design, arm, link, a, (F, b), (F′, c)). F runs over 1, the curves, their derivatives, the
    squared curves and those curves times their derivatives. The odds of `unweighted_arms` are set to 0.
    """
    singularities = partial(transform.locate_singularities, pair.prox_step)
    grid = build_factor_grid(pair, correlation, singularities, transform.tilt)
    # Given a node, Z and the two margins are independent, so each has its own moments.
    z, z_noise, gamma = grid.z[:, :, :, 0], grid.z_noise[..., 0], pair.gamma[..., 0]
    true_margin = pair.true_mean[..., :1] + gamma[..., None] * z
    z_moments = compute_logistic_moments(true_margin, gamma * z_noise, z, z_noise, MOMENT_COUNT)

    shape, noise, prox_step = grid.offset.shape, grid.noise.ravel(), pair.prox_step.ravel()
    offset, margin_sd = grid.offset.reshape(-1, shape[-1]), np.hypot(pair.signal, pair.tau).ravel()
    log_scale = np.broadcast_to(grid.log_weight / 2, shape).reshape(offset.shape)
    kinks = [kink for inside in transform.in_sample for kink in transform.locate_kinks(prox_step, inside)]
    mean, tilt, parts = pair.mean.reshape(-1, 1) + offset, min(transform.tilt, noise.max()), []
    for block in iter_noise_blocks(mean, noise, prox_step, kinks, tilt, transform.poles):
        rows = block.rows
        centred = offset[rows, :, None] + noise[rows, None, None] * block.rule.nodes
        powers = compute_powers(centred / margin_sd[rows, None, None], MOMENT_COUNT)
        log_weights = log_scale[rows, :, None] + block.rule.log_weights
        curves = _evaluate_curves(block, prox_step[rows, None, None], log_weights, variables, transform)
        parts.append(curves.transpose(1, 2, 0, 3) @ powers.transpose(1, 2, 3, 0))
    sides, curve_count = np.concatenate(parts).reshape(*shape, -1, MOMENT_COUNT), variables.curve_count
    for arm in unweighted_arms:
        sides[:, arm, ..., 2 : 1 + curve_count, :] = 0
        sides[:, arm, ..., 2 + curve_count : 1 + 2 * curve_count, :] = 0
    sides = flatten_matrices(sides)
    return (z_moments.mT[..., None] * sides[:, :, :, :1]).mT @ sides[:, :, :, -1:]


def _evaluate_curves(
    block: NoiseBlock, prox_step: Array, log_weights: Array, variables: RowVariables, transform: OddsTransform
) -> Array:
    """Return each F times the nodes' weights. Odds are weighted in the exponent, since they may overflow."""
    weights, residual = np.exp(log_weights), block.residual
    curvature = residual - residual * residual
    margin_slope = 1 / (1 + prox_step * curvature)  # the derivative of the in-sample margin
    bounded, odds = [(residual, -curvature * margin_slope)], []
    for inside in transform.in_sample:
        if variables.has_odds:
            margin = block.margin + prox_step * residual if inside else block.margin
            clipped = transform.clip_margin(margin)
            value = np.exp(log_weights - clipped)
            odds.append((value, value * ((clipped == margin) * (-margin_slope if inside else -1.0))))
        elif inside:
            bounded.append(bounded[0])
        else:
            probability = expit(-block.margin)
            bounded.append((probability, probability * probability - probability))
    curves = [(value * weights, slope * weights) for value, slope in bounded] + odds
    products = [
        curve[0] * factors[k] for k in (0, 1) for curve, factors in zip(curves, bounded, strict=False)
    ]
    return np.array([weights, *(curve[k] for k in (0, 1) for curve in curves), *products])


@lru_cache
def _locate_moments(variables: RowVariables) -> tuple[Index, Array]:
    """Return the table's index for two tabulated variables of t times two of u, and whether it has one."""
    curve_count = variables.curve_count
    if not curve_count:
        z_power = np.add.outer([0, 1], [0, 1]).ravel()
        return np.add.outer(z_power, z_power), np.ones(1)
    # Only bounded curves are multiplied by themselves and by their derivatives. Odds never are.
    bounded_count = 1 if variables.has_odds else curve_count
    # The table's F for each two of: 1, the curves, their derivatives. −1 marks a product that it lacks.
    size, bounded = 1 + 2 * curve_count, 1 + np.arange(bounded_count)
    function: Index = np.full((size, size), -1)
    function[0] = function[:, 0] = np.arange(size)
    function[bounded, bounded] = 2 * curve_count + bounded
    slopes = curve_count + bounded
    function[bounded, slopes] = function[slopes, bounded] = 2 * curve_count + bounded_count + bounded
    curve_index = np.append([0, 0, 0], np.arange(size))
    function = function[curve_index[:, None], curve_index].ravel()
    z, own, other = (np.add.outer(unit, unit).ravel() for unit in np.eye(len(curve_index), dtype=int)[1:4])
    width = MOMENT_COUNT * (size + 2 * bounded_count)
    side = MOMENT_COUNT * np.maximum(function, 0) + own
    positions = np.add.outer((z * width + side) * width + other, (z * width + other) * width + side)
    return positions, np.outer(function >= 0, function >= 0).astype(float)

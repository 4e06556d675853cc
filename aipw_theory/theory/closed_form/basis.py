"""A row's weight in one term, as a combination of atoms.

See docs/reference/theory.md, "The score" and "A linear fit".
An atom is a basis function on some of a term's cells. From here on, a number that belongs to a term is an
array *by term*, which is short for

    by side, arm, pair and design,

with length 1 on an axis along which it does not vary. A mean "over the arm" counts other rows as 0.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from aipw_theory.model.estimator import Estimator
from aipw_theory.theory import weight_moments as basis
from aipw_theory.theory.state_evolution.equations import SpectralShrinkage
from aipw_theory.theory.term_pairs import PairLayout
from aipw_theory.theory.weight_moments import SIGNS, SolvedBatch
from aipw_theory.utils.arrays import Array

ATOM_COUNT = 9
(
    SCORED,  # 1{E}/r_E, on the cells outside O
    SCORED_FITTED,  # the same on the cells in O, whose rows also train the outcome model
    ODDS,  # SCORED times the odds against the row's arm
    ODDS_FITTED,  # SCORED_FITTED times those odds
    FITTED,  # 1{O}
    FITTED_Z,  # 1{O}·Z
    FITTED_FIELD,  # 1{O}·η
    FITTED_SHIFT,  # 1{O}·b
    SHIFT,  # b, which is 0 outside P
) = range(ATOM_COUNT)

# The three means of a function F of a row: 𝔼[F], 𝔼[Z·F] and 𝔼[∂F]. They are its products with 1, Z and η.
PLAIN, TIMES_Z, DERIVATIVE = basis.ONE, basis.Z, basis.FIELD

# Indices into an array by term.
OTHER_SIDE = np.s_[::-1]
OTHER_ARM = np.s_[..., ::-1, :, :]

ARM_INDICATORS: dict[tuple[int, ...], Array] = {
    arms: np.array([0 in arms, 1 in arms], dtype=float)[:, None, None] for arms in ((0,), (1,), (0, 1))
}
# The controls' integrals are in their own margin, where Z and ∂ change sign. This turns the three means back.
_FROM_MARGIN = np.array([np.ones_like(SIGNS), SIGNS, SIGNS])[:, None]


class Atoms:
    """The atoms of a layout, for a batch of designs.

    Attributes:
        means: Over the arm; by atom, by the three means, and by term.
        basis_products: 𝔼[1{arm}·F·G'], by arm, pair, design, basis function F of t, and G of u.
    """

    def __init__(self, layout: PairLayout, fit_products: Array, link_products: Array) -> None:
        """Take the two tables of products by design, arm, fit or link, and two basis functions."""
        self._on_cells, self._over_cells = _expand_atoms(layout)
        # A product with 1, Z or η needs only the other factor's fit.
        # `own` is by term, then by those three, then by basis function.
        own = fit_products[..., : basis.SHIFT, :].swapaxes(0, 2)[layout.fit_indices].swapaxes(1, 2)
        means = own.reshape(*own.shape[:3], -1, own.shape[-1]) @ self._over_cells
        self.means = means.reshape(2, 2, *own.shape[2:-1], -1).transpose(5, 4, 0, 1, 2, 3) * _FROM_MARGIN
        by_link = link_products.transpose(1, 2, 0, 3, 4)
        self.basis_products = np.empty(own.shape[1:-2] + fit_products.shape[-2:])
        self.basis_products[..., : basis.SHIFT, :] = own[1]
        self.basis_products[..., : basis.SHIFT] = own[0].swapaxes(-1, -2)
        self.basis_products[..., basis.SHIFT :, basis.SHIFT :] = by_link[:, layout.links.pair_links]

    def create_coefficients(self, count: int) -> Array:
        """Return zero coefficients for `count` functions of a row: by function, by atom, and by term."""
        # The first two axes are last in memory, so that `on_cells` needs no copy.
        return np.zeros((*self.means.shape[2:], count, ATOM_COUNT)).transpose(4, 5, 0, 1, 2, 3)

    def expand_on_cells(self, functions: Array) -> Array:
        """Return `functions` on the basis: by term, by function, and by (cell, basis function)."""
        by_term = functions.transpose(2, 3, 4, 5, 0, 1)
        expanded = by_term.reshape(*by_term.shape[:3], -1, ATOM_COUNT) @ self._on_cells
        return expanded.reshape(*by_term.shape[:-1], -1)

    def average_over_cells(self, function: Array) -> Array:
        """Average one of t's functions over the cells: by arm, pair, design and basis function."""
        return function[:, 0].transpose(1, 2, 3, 0) @ self._over_cells[0].swapaxes(-1, -2)


@dataclass(frozen=True, kw_only=True)
class ScoreWeights:
    """A scored row's weights, as multiples of 1{E}/r_E.

    Its signed inverse-propensity weight ±I is split between the regressions that have to balance it.
    """

    target: Array  # T
    source: Array  # f, for the regression that trains on the row's arm: the part without the odds
    source_odds: Array  # and the multiple of the odds against the row's arm
    for_other_arm: Array  # f for the other arm's regression, which sees the row only as part of the target


class LeastSquaresLimit:
    """The least-squares fit that trains on each arm, whatever it fits. Pooled arms hold the same one.

    Attributes:
        needed: 1, or 0 for an arm whose regression the estimand does not use.
        damping: δ, the share of a training row's prediction error that is left in its residual.
        load: F: how far the coefficients move for a unit gradient.
        rows: 𝔼[oδ] over the arm.
        z_mean: The mean of Z in the arm.
        z_spread: 𝔼[oδ·(Z − z_mean)²] over the regression: what the data say of the slope on Z.
        shift_means: The three means of oδ·b over the arm.
    """

    def __init__(self, estimator: Estimator, batch: SolvedBatch, atoms: Atoms) -> None:
        self.spectrum, self.pooled = batch.truth.spectrum, estimator.outcome.model == "pooled"
        self.needed = ARM_INDICATORS[sum(estimator.outcome.get_arm_groups(estimator.estimand), ())]
        training = self.sum_arms(atoms.means[FITTED, PLAIN])  # 𝔼[o]
        self.damping = 1 - self.needed * batch.p_over_n / training
        self.load = 1 / (self.damping * training)
        self.rows, z_total, _ = atoms.means[FITTED] * self.damping
        self.z_mean = z_total / self.rows
        self.z_spread = self.sum_arms(atoms.means[FITTED_Z, TIMES_Z] * self.damping - z_total * self.z_mean)
        self.shift_means = atoms.means[FITTED_SHIFT] * self.damping

    def sum_arms(self, by_arm: Array) -> Array:
        """Sum `by_arm` over the arms that train the regression."""
        return by_arm + by_arm[OTHER_ARM] if self.pooled else by_arm


@dataclass(frozen=True, kw_only=True)
class WeightCorrection:
    """The constants of ψ = δ·(f − o·(level + slope·Z + coupling·b + η)) on the rows of each arm."""

    level: Array  # θ_A
    slope: Array  # θ₁
    coupling: Array  # C
    sensitivity: Array  # 𝔼[∂ψ] over the arm; over the regression it is J
    fixed: Array  # X, by eigenvalue: the part of η that is not noise
    shift_load: Array  # H, by eigenvalue: η's load on the noise of b


def compute_mean_products(on_cells: Array, other_on_cells: Array, basis_products: Array) -> Array:
    """Return 𝔼[1{arm}·F·G'] by function F of t, function G of u, arm, pair and design.

    The first two arguments are the two sides of `Atoms.on_cells`. η counts as having covariance 1 with the
    other side's log-odds and with its η, so the caller supplies the true covariances as factors.
    """
    inner = on_cells.reshape(*on_cells.shape[:3], -1, basis_products.shape[-1]) @ basis_products
    table = inner.reshape(on_cells.shape) @ other_on_cells.swapaxes(-1, -2)
    return table.transpose(3, 4, 0, 1, 2)


def compute_score_weights(estimator: Estimator, batch: SolvedBatch, atoms: Atoms) -> ScoreWeights:
    """Return the weights: a row counts once if its arm is in the target, and by its odds if the other is."""
    estimand, shares = estimator.estimand, batch.truth.shares
    target = once = ARM_INDICATORS[estimand.target] / estimand.sum_over_target((shares[:, 0], shares[:, -1]))
    by_odds = target[OTHER_ARM]
    if estimator.propensity.normalize:
        mean = atoms.means[:, PLAIN]
        scored, odds = mean[SCORED] + mean[SCORED_FITTED], mean[ODDS] + mean[ODDS_FITTED]
        mean_weight = once * scored + by_odds * odds
        once, by_odds = once / mean_weight, by_odds / mean_weight
    for_other_arm = target * (SIGNS if estimator.outcome.model == "separate" else 0)
    return ScoreWeights(
        target=target,
        source=SIGNS * once - for_other_arm,
        source_odds=SIGNS * by_odds,
        for_other_arm=for_other_arm,
    )


def solve_weight_correction(
    fit: LeastSquaresLimit, score: ScoreWeights, atoms: Atoms, propensity: SpectralShrinkage, p_over_n: Array
) -> WeightCorrection:
    """Solve for J and C, then for the slope θ₁ and the levels θ_A, in that order."""
    means = atoms.means
    # The three means, over the arm, of δ·f for its own regression and of f for the other arm's.
    source = score.source * (means[SCORED] + fit.damping * means[SCORED_FITTED])
    source += score.source_odds * (means[ODDS] + fit.damping * means[ODDS_FITTED])
    for_other_arm = score.for_other_arm * (means[SCORED] + means[SCORED_FITTED])

    feedback = 1 + fit.load * fit.sum_arms(fit.shift_means[DERIVATIVE])
    coupling = fit.load * fit.sum_arms(source[DERIVATIVE]) / feedback  # C = F·J
    uncorrected = source - coupling * fit.shift_means  # the three means of ψ without θ_A and θ₁

    # The level takes away whatever the arm's signed weights add up to beyond ±1.
    excess = uncorrected[PLAIN] + (for_other_arm[PLAIN] - SIGNS)
    # The slope takes away their trend in Z.
    trend = fit.sum_arms(uncorrected[TIMES_Z] - fit.z_mean * excess) + for_other_arm[TIMES_Z][OTHER_ARM]
    slope = trend / fit.z_spread
    return WeightCorrection(
        level=excess / fit.rows - slope * fit.z_mean,
        slope=slope,
        coupling=coupling,
        sensitivity=uncorrected[DERIVATIVE],
        fixed=coupling[..., None] * propensity.distortion,
        shift_load=(coupling / p_over_n)[..., None] * propensity.load,
    )


@lru_cache(maxsize=64)
def _expand_atoms(layout: PairLayout) -> tuple[Array, Array]:
    """Return each atom's coefficients on the basis, for any design. Both are by side, arm and pair.

    The first is then by atom and by (cell, basis function). Side t carries the cells' shares, so that a
    product of the two sides is a mean. The second is averaged over the cells, by basis function and atom.
    """
    unit = np.eye(basis.FIRST_ODDS + len(layout.scored_in_sample))
    in_p, in_o, in_e = layout.membership[..., None]
    evaluated = in_e / layout.evaluation_shares[..., None, None]
    scored, odds = evaluated * unit[basis.ONE], evaluated * np.where(in_p, unit[-1], unit[basis.FIRST_ODDS])
    shift = in_p * unit[basis.SHIFT]
    on_fitted = [in_o * unit[function] for function in (basis.ONE, basis.Z, basis.FIELD)]
    in_order = [scored * ~in_o, scored * in_o, odds * ~in_o, odds * in_o, *on_fitted, shift * in_o, shift]
    # The controls' basis is in their own margin, where Z, ∂ and b change sign.
    mirror = np.ones((2, 1, 1, 1, len(unit)))
    mirror[0, ..., basis.Z : basis.FIRST_ODDS] = -1
    atoms = np.stack(in_order, axis=2)[:, None] * mirror  # by side, arm, pair, atom, cell and basis function
    with_shares = atoms * layout.cell_shares[:, None, :, None]
    on_cells = np.array([with_shares[0], atoms[1]])
    return on_cells.reshape(*on_cells.shape[:4], -1), with_shares.sum(axis=4).swapaxes(-1, -2).copy()

"""An estimator as the engine represents it: its nuisance fits, its score and its groups of terms.

A score (docs/reference/theory.md, "A score") is a function of one row. A row's quantities are vectors of
coefficients on its variables, so they add and scale as usual, and `multiply_linear` multiplies two of them.
Every product must contain the treatment's fit, or at most one of the other fits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Protocol

import numpy as np

from aipw_theory.model.estimator import Estimator
from aipw_theory.theory.term_pairs import PairLayout, decode_roles, find_unique_rows
from aipw_theory.utils.arrays import Array, Index, Mask, sum_arrays

TREATMENT, OUTCOME, SCORED = range(3)  # The uses of a row: it trains one of the two models, or is scored.

type ScoredMean = Callable[[Array], Array]  # The mean of a product over the rows that a term scores.


@dataclass(frozen=True, kw_only=True)
class NuisanceFit:
    """One fit, which has the rows and the penalty of its `model` and predicts its `target`.

    A fit with `arms` is trained on those arms only.
    """

    model: int
    target: int
    logistic: bool = False
    has_intercept: bool = True
    arms: tuple[int, ...] = ()

    @property
    def pools_arms(self) -> bool:
        """Whether the treatment is an unpenalised column, whose coefficient is the fitted effect."""
        return len(self.arms) == 2


class Row(Protocol):
    """The quantities of a scored row that a score may use."""

    one: Array
    treatment: Array  # A, as a scalar factor
    outcome: Array
    prediction_error: Array  # each fit's target minus its fitted value, on the first axis
    odds: Array  # against the row's own arm, after clipping

    def predict_outcome(self, arm: int) -> Array:
        """Return the fitted outcome for the row under the treatment `arm`."""


@dataclass(frozen=True, kw_only=True)
class RowScore:
    """level − slope·θ, as products. Linearising a ratio inside the score adds `correction`, of mean 0."""

    level: Array
    slope: Array
    correction: Array | float = 0.0


@dataclass(frozen=True, kw_only=True)
class TermGroups:
    """The distinct terms of a scheme, and their pairs in both orders, with the layout's own pairs first.

    Terms form one group if each role has the same share of the rows. Pairs whose treatment fits are related
    in the same way form one *link*.
    """

    uses: Mask  # whether a role is in P, in O and in E, of shape (use, role)
    shares: Array  # of the rows, (term, role)
    weights: Array  # Σ ω, (term,)
    first: Index  # t, (pair,)
    second: Index  # u, (pair,)
    joint_shares: Array  # of the rows, (pair, role in t, role in u)
    transposed: Index  # the pair (u, t), (pair,)
    diagonal: Index  # the pair (t, t), (term,)
    has_same_rows: Mask  # whether both terms train a model on the same cells, (pair, model)
    link_terms: Index  # for each side, a term whose treatment fit has as many rows, (link, side)
    is_same_fit: Mask  # (link,)
    link_index: Index  # (pair,)
    overlap: Array  # the share of rows that train both treatment fits, (link,)

    @cached_property
    def used_shares(self) -> Array:
        """r_P, r_O and r_E, of shape (term, use)."""
        return self.shares @ self.uses.T

    @cached_property
    def score_weights(self) -> Array:
        """1{E}/r_E, of shape (term, role)."""
        return self.uses[SCORED] / self.used_shares[:, SCORED, None]


def multiply_linear(first: Array, second: Array) -> Array:
    """Multiply two linear functions of a row, (..., variable), into one (..., variable, variable)."""
    return first[..., :, None] * second[..., None, :]


def list_nuisance_fits(estimator: Estimator) -> tuple[NuisanceFit, ...]:
    """Return the fits of `estimator`, with the treatment's first."""
    treatment_fit = NuisanceFit(
        model=TREATMENT,
        target=TREATMENT,
        logistic=estimator.propensity.model == "logistic",
        has_intercept=estimator.propensity.fit_intercept,
    )
    if estimator.score.has_arms:
        groups = estimator.outcome.get_arm_groups(estimator.estimand)
        return treatment_fit, *(NuisanceFit(model=OUTCOME, target=OUTCOME, arms=arms) for arms in groups)
    # Partialling the covariates out of the instrument equals partialling them out of its two cofactors.
    balancing = (NuisanceFit(model=OUTCOME, target=TREATMENT),) if estimator.balanced else ()
    return treatment_fit, NuisanceFit(model=OUTCOME, target=OUTCOME), *balancing


def build_row_score(row: Row, estimator: Estimator, scored_mean: ScoredMean) -> RowScore:
    """Return the score of `estimator` as a function of `row`."""
    builders = {"aipw": _build_aipw_score, "partially-linear": _build_partially_linear_score}
    return builders[estimator.score.name](row, estimator, scored_mean)


@lru_cache(maxsize=64)
def group_terms(layout: PairLayout, bias_only: bool = False) -> TermGroups:
    """Find the distinct terms, ordered pairs and links of `layout`. A bias needs only the pairs (t, t)."""
    roles = np.unique(layout.roles[:, layout.cell_shares > 0])
    has_role: Mask = layout.roles[..., None] == roles  # (side, pair, cell, role)
    joint: Array = (has_role[0] * layout.cell_shares[..., None]).mT @ has_role[1]
    is_diagonal = ~(joint * ~np.eye(len(roles), dtype=bool)).any(axis=(1, 2))
    kept = is_diagonal | (not bias_only)
    joint, diagonal, pair_count = joint[kept], np.flatnonzero(is_diagonal[kept]), int(kept.sum())
    is_symmetric = np.isclose(joint, joint.mT, rtol=1e-13, atol=0).all(axis=(1, 2))
    asymmetric = np.flatnonzero(~is_symmetric)
    transposed = np.append(np.arange(pair_count), asymmetric)
    transposed[asymmetric] = pair_count + np.arange(len(asymmetric))
    joint = np.concatenate([joint, joint[asymmetric].mT])

    role_shares = joint.sum(axis=2)
    shares, uses = role_shares[diagonal], decode_roles(roles)
    distance = np.abs(role_shares[:, None] - shares)
    first = distance.sum(axis=2).argmin(axis=1)
    second = first[transposed]
    use_differs = uses[:SCORED, :, None] != uses[:SCORED, None]
    differing_shares = joint[:, None] * use_differs
    has_same_rows = ~differing_shares.any(axis=(2, 3))

    overlap = joint @ uses[TREATMENT] @ uses[TREATMENT]
    log_sizes = np.log(shares @ uses[TREATMENT])
    representatives, size_index = find_unique_rows(log_sizes[:, None])
    sides = representatives[size_index][np.column_stack([first, second])]
    links, link_index = find_unique_rows(np.column_stack([sides, overlap]))
    return TermGroups(
        uses=uses,
        shares=shares,
        weights=np.bincount(first[:pair_count], layout.term_weights[kept], len(diagonal)).astype(float),
        first=first,
        second=second,
        joint_shares=joint,
        transposed=transposed,
        diagonal=diagonal,
        has_same_rows=has_same_rows,
        link_terms=sides[links],
        is_same_fit=has_same_rows[links, TREATMENT],
        link_index=link_index,
        overlap=overlap[links],
    )


def _build_aipw_score(row: Row, estimator: Estimator, scored_mean: ScoredMean) -> RowScore:
    """Return the fitted effect over the target arms, corrected by each arm's weighted residuals."""
    target_arms, in_arm = estimator.estimand.target, (1 - row.treatment, row.treatment)
    target = sum_arrays(in_arm[arm] for arm in target_arms) * row.one
    size = multiply_linear(target, row.one)
    # An arm with no outcome model is its own target, and its prediction of 0 drops out.
    level = multiply_linear(target, row.predict_outcome(1) - row.predict_outcome(0))
    correction = 0 * level
    for arm, sign in enumerate((-1, 1)):
        # A row counts once if its arm is in the target, and by its odds if the other arm is.
        weight = in_arm[arm] * ((arm in target_arms) * row.one + (1 - arm in target_arms) * row.odds)
        weighted = multiply_linear(weight, row.outcome - row.predict_outcome(arm))
        if estimator.propensity.normalize:
            mean_size, weights = scored_mean(size), multiply_linear(weight, row.one)
            scale = mean_size / scored_mean(weights)
            weighted = scale * weighted
            correction = correction + sign * scored_mean(weighted) / mean_size * (size - scale * weights)
        level = level + sign * weighted
    return RowScore(level=level, slope=size, correction=correction)


def _build_partially_linear_score(row: Row, estimator: Estimator, scored_mean: ScoredMean) -> RowScore:
    """Regress the outcome's residual on the treatment's. With a third fit, the first is the instrument."""
    instrument, outcome, *others = row.prediction_error
    treatment = others[0] if others else instrument
    return RowScore(level=multiply_linear(instrument, outcome), slope=multiply_linear(instrument, treatment))

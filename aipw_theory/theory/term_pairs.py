"""The distinct pairs of terms of a scheme.

The covariance of two terms depends only on how their cells intersect. So each engine works on one pair of
each kind: five for the three-way scheme and two for k-fold, whatever K is.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import numpy as np

from aipw_theory.exceptions import InputError
from aipw_theory.model.scheme import KFold, Scheme
from aipw_theory.utils.arrays import Array, Index, Mask

MAX_PAIRS = 2500  # each may need a double integral of its own, so a call can take seconds by then
VARIANCE_PARTS = ("own", "within_pair", "between_same_propensity", "between_same_outcome", "between_other")

# A cell's role in a term is a sum of these.
_TRAINS_PROPENSITY, _TRAINS_OUTCOME, _EVALUATES = 1, 2, 4
_TRAINS_BOTH = _TRAINS_PROPENSITY + _TRAINS_OUTCOME
_ROLE_COUNT = 8
# By side, for the four cells of two folds: the rows in both, in t's alone, in u's alone, and in neither.
_K_FOLD_ROLES = np.array(
    [
        [_EVALUATES, _EVALUATES, _TRAINS_BOTH, _TRAINS_BOTH],
        [_EVALUATES, _TRAINS_BOTH, _EVALUATES, _TRAINS_BOTH],
    ]
)
# The numbers of fold sizes to interpolate from, each about 1.5 times the last. With the larger folds that are
# solved exactly, the last comes to over a thousand pairs.
_INTERPOLATION_NODES = (7, 10, 15, 22, 30)
MAX_EXACT_FOLD_SIZES = 2 * _INTERPOLATION_NODES[-1] + 2
_LARGE_FOLD = 0.45  # two folds of an interpolated size must fit in the sample


@dataclass(frozen=True, kw_only=True)
class FitLinks:
    """The relations between the two propensity fits of each pair: identical, disjoint or overlapping.

    `pair_links` counts through the fits themselves, then the disjoint links, then the overlapping ones.
    """

    pair_links: Index  # each pair's link
    disjoint: Index  # the fits, by link and side
    overlapping: Index  # the same, with one side if the two fits are alike in every link
    shared: Array  # the share of rows in both fits of an overlapping link
    disjoint_alike: bool  # whether the two fits are alike in every disjoint link


@dataclass(frozen=True, kw_only=True, eq=False)  # hashed by identity, as a key of caches
class PairLayout:
    """Pairs of terms, each over the few cells that its two sides tell apart.

    A pair's weight is the sum of ω_t·ω_u over the pairs of the scheme that it stands for.
    """

    cell_shares: Array  # r_c, by pair and cell
    roles: Index  # by side, pair and cell
    part_weights: Array  # by the parts of the variance, in VARIANCE_PARTS, and by pair
    score_weights: Array  # by pair, counting only terms of one partition that may score the same row
    term_weights: Array  # Σ ω_t by pair, which is 0 unless it is a term with itself
    expand: Callable[[Array], Array]  # from values by pair, on the last axis, to the matrix of the terms
    coarser_weights: Array | None = None  # `part_weights` two degrees lower, if they are interpolated

    @cached_property
    def membership(self) -> Mask:
        """Whether a cell is in P, in O and in E, each by side, pair and cell."""
        return decode_roles(self.roles) & (self.cell_shares > 0)

    @cached_property
    def evaluation_shares(self) -> Array:
        """r_E, by side and pair."""
        return np.vecdot(self.membership[2], self.cell_shares)

    @cached_property
    def fit_indices(self) -> Index:
        """The propensity fit, by side and pair. Fits on equal shares of the rows are one."""
        training = np.vecdot(self.membership[0], self.cell_shares)
        return find_unique_rows(np.log(training).reshape(-1, 1))[1].reshape(2, -1)

    @cached_property
    def training_shares(self) -> Array:
        """r_P, by fit."""
        _, first = np.unique(self.fit_indices, return_index=True)
        return np.vecdot(self.membership[0], self.cell_shares).ravel()[first]

    def arrange_by_term(self, values: Array) -> Array:
        """Rearrange `values` by design and fit into side, arm (of length 1), pair and design."""
        return values.swapaxes(0, 1)[self.fit_indices][:, None]

    @cached_property
    def links(self) -> FitLinks:
        """The distinct relations between two fits."""
        fits = self.fit_indices.T
        in_first, in_second = self.membership[0]
        shared = np.vecdot(in_first & in_second, self.cell_shares)
        same = (in_first == in_second).all(axis=1)
        pair_links, listed, examples = fits[:, 0].copy(), len(self.training_shares), []
        for kind in (~same & (shared == 0), ~same & (shared > 0)):
            first, index = find_unique_rows(np.column_stack([fits[kind], shared[kind]]))
            pair_links[kind] = listed + index
            listed += len(first)
            examples.append(np.flatnonzero(kind)[first])
        disjoint, overlapping = examples  # one pair for each link
        alike = fits[:, 0] == fits[:, 1]
        return FitLinks(
            pair_links=pair_links,
            disjoint=fits[disjoint],
            overlapping=fits[overlapping, : 1 if alike[overlapping].all() else 2],
            shared=shared[overlapping],
            disjoint_alike=bool(alike[disjoint].all()),
        )

    @cached_property
    def fit_weights(self) -> Array:
        """`term_weights`, by fit and pair."""
        fits = np.arange(len(self.training_shares))
        return (self.fit_indices[0] == fits[:, None]) * self.term_weights

    @cached_property
    def scored_shares(self) -> Array:
        """The share of the estimate that each fit scores, in each of the ways of `scored_in_sample`."""
        trains, _, evaluates = self.membership[:, 0]
        by_way = [
            np.vecdot(evaluates & (trains == inside), self.cell_shares) for inside in self.scored_in_sample
        ]
        return self.fit_weights @ (np.array(by_way) / self.evaluation_shares[0]).T

    @cached_property
    def mean_inflation(self) -> float:
        """Σ ω_t·ω_u·r_{E_t∩E_u}/(r_{E_t}·r_{E_u}): how much the unequal use of rows inflates a plain mean."""
        in_first, in_second = self.membership[2]
        by_pair = np.vecdot(in_first & in_second, self.cell_shares) / self.evaluation_shares.prod(axis=0)
        return float(self.part_weights.sum(axis=0) @ by_pair)

    @cached_property
    def scored_in_sample(self) -> tuple[bool, ...]:
        """The ways that rows are scored: by a propensity fit without them (False), or with them (True)."""
        trains, _, evaluates = self.membership
        return tuple(np.unique(trains[evaluates]).tolist())


def decode_roles(roles: Index) -> Mask:
    """Return whether each of `roles` is in P, in O and in E, on a new first axis."""
    return np.bitwise_and.outer([_TRAINS_PROPENSITY, _TRAINS_OUTCOME, _EVALUATES], roles).astype(bool)


def iter_layouts(scheme: Scheme) -> Iterator[PairLayout]:
    """Yield ever finer layouts of `scheme`.

    Only k-fold with many different fold sizes has inexact ones. Its covariances are smooth in the two sizes,
    so they are interpolated from a few sizes instead of being solved for K²/2 pairs.
    """
    for nodes in _INTERPOLATION_NODES:
        yield _build_layout(scheme, nodes)


def find_unique_rows(rows: Array) -> tuple[Index, Index]:
    """Return one index for each distinct row, in sorted order, and each row's index among those."""
    rounded = np.round(rows, 14)  # equal shares that were summed in another order differ in the last digits
    order = np.lexsort(rounded.T[::-1])
    starts = np.ones(len(rows), dtype=bool)
    starts[1:] = np.diff(rounded[order], axis=0).any(axis=1)
    inverse = np.empty(len(rows), dtype=np.intp)
    inverse[order] = np.cumsum(starts) - 1
    return order[starts], inverse


@lru_cache(maxsize=64)
def _build_layout(scheme: Scheme, nodes: int) -> PairLayout:
    if not isinstance(scheme, KFold):
        return _build_general_layout(scheme)
    sizes, bases = _build_fold_size_basis(scheme.cells, nodes)
    layout, *coarser = (_build_k_fold_layout(scheme, sizes, basis) for basis in bases)
    return replace(layout, coarser_weights=coarser[0].part_weights) if coarser else layout


def _build_general_layout(scheme: Scheme) -> PairLayout:
    """Merge the pairs of terms in which the same share of rows has each two roles."""
    count = len(scheme.weights)
    role = np.tensordot([_TRAINS_PROPENSITY, _TRAINS_OUTCOME, _EVALUATES], scheme.membership, 1)
    has_role = (role[:, None, :] == np.arange(_ROLE_COUNT)[:, None]).reshape(count * _ROLE_COUNT, -1)
    # The share of rows with two roles in two terms, by (t, u) and by (role in t, role in u).
    tables = ((has_role * scheme.cells) @ has_role.T).reshape(count, _ROLE_COUNT, count, _ROLE_COUNT)
    tables = tables.transpose(0, 2, 1, 3).reshape(count * count, -1)
    first, ordered = find_unique_rows(tables)
    ordered = ordered.reshape(count, count)
    kept, pair_of = np.unique(np.minimum(ordered, ordered.T), return_inverse=True)  # (u, t) is as (t, u)
    if len(kept) > MAX_PAIRS:
        raise InputError(
            f"This scheme has {len(kept):,} different pairs of terms, and the limit is {MAX_PAIRS:,}. "
            "Use fewer terms, or cells of equal size."
        )
    pair_of, table = pair_of.reshape(count, count), tables[first[kept]]
    # A pair's cells are the combinations of roles that some rows have.
    cells = np.argsort(-table, axis=1)[:, : np.count_nonzero(table, axis=1).max()]

    same_p, same_o, same_e = ((used[:, None] == used).all(axis=2) for used in scheme.membership)
    part = np.select([np.eye(count, dtype=bool), same_e, same_p, same_o], range(4), 4)
    part_weights = np.zeros((len(VARIANCE_PARTS), len(kept)))
    np.add.at(part_weights, (part, pair_of), np.outer(scheme.weights, scheme.weights))
    return PairLayout(
        cell_shares=np.take_along_axis(table, cells, axis=1),
        roles=np.array(np.divmod(cells, _ROLE_COUNT)),
        part_weights=part_weights,
        score_weights=part_weights.sum(axis=0),
        term_weights=np.bincount(pair_of.diagonal(), scheme.weights, len(kept)).astype(float),
        expand=partial(np.take, indices=pair_of, axis=-1),
    )


def _build_k_fold_layout(scheme: KFold, sizes: Array, basis: Array) -> PairLayout:
    """Pair a fold with itself (kind 0), with another of its partition (1), and with one of another (2).

    `basis` gives each fold as a combination of the `sizes` that are solved.
    """
    weight, repeats = scheme.weights, scheme.repeats
    totals = weight @ basis
    row, column = np.triu_indices(len(sizes))
    orders = 2.0 - (row == column)
    # Σ ω_t·ω_u for each two sizes: over all pairs of folds, and over pairs of different folds.
    everything = orders * totals[row] * totals[column]
    same_fold = (basis.T * weight**2) @ basis
    different = everything - orders * same_fold[row, column]
    # A size that only one fold has is never paired with itself inside a partition.
    others = (row != column) | (np.count_nonzero(basis, axis=0)[row] > 1)
    itself, across = np.arange(len(sizes)), np.full(len(row), repeats > 1)
    first, second = (np.concatenate([itself, side[others], side[across]]) for side in (row, column))
    kind = np.repeat([0, 1, 2], [len(sizes), others.sum(), across.sum()])

    left, right = sizes[first], sizes[second]
    both = np.choose(kind, [left, 0, left * right])
    other_folds, other_partition = (1 - left - right) * (len(weight) > 2), (1 - left) * (1 - right)
    neither = np.choose(kind, [1 - left, other_folds, other_partition])
    # A term's variance is about 1/r, so r times it is what is smooth enough to interpolate.
    own = totals * sizes
    by_kind = own / repeats, different[others] / repeats, everything[across] * (1 - 1 / repeats)
    pair_weights = np.concatenate(by_kind)
    part_weights = np.zeros((len(VARIANCE_PARTS), len(kind)))
    part_weights[0], part_weights[-1] = pair_weights * (kind == 0), pair_weights * (kind > 0)
    padding = (0, len(kind) - len(sizes))
    return PairLayout(
        cell_shares=np.column_stack([both, left - both, right - both, neither]),
        roles=np.repeat(_K_FOLD_ROLES[:, None], len(kind), axis=1),
        part_weights=part_weights,
        score_weights=np.pad(own, padding),
        term_weights=np.pad(totals, padding),
        expand=partial(_expand_k_fold, scheme, sizes, basis, np.array([kind, first, second])),
    )


def _expand_k_fold(scheme: KFold, sizes: Array, basis: Array, pairs: Index, values: Array) -> Array:
    """Return the terms' matrix from `values` by pair. `pairs` holds each one's kind and its two sizes.

    With repeats, term j is the mean over the partitions of their j-th terms.
    """
    kind, first, second = pairs
    by_size = np.zeros((*values.shape[:-1], 3, len(sizes), len(sizes)))
    by_size[..., kind, first, second] = by_size[..., kind, second, first] = values
    itself, others, across = np.moveaxis(by_size, -3, 0)
    share, folds = 1 / scheme.repeats, np.arange(len(basis))
    mixed = share * others + (1 - share) * across
    matrix = basis @ mixed @ basis.T
    own = (itself.diagonal(axis1=-2, axis2=-1) * sizes) @ basis.T / scheme.cells
    matrix[..., folds, folds] = share * own + (1 - share) * np.vecdot(basis @ across, basis)
    return matrix


def _build_fold_size_basis(cells: Array, nodes: int) -> tuple[Array, Array]:
    """Return the sizes to solve at, and each fold as a combination of them, by basis, fold and size.

    There is one basis if it is exact. Otherwise there are two: the polynomial in log size through the
    `nodes`, and the same without its last two degrees, to judge it by.
    """
    first, index = find_unique_rows(cells[:, None])
    sizes = cells[first]
    small = sizes < _LARGE_FOLD
    # The largest folds are the nearest to an existence threshold, so the finer layouts solve those exactly.
    small[max(len(sizes) - max(nodes - _INTERPOLATION_NODES[0], 0), 0) :] = False
    if small.sum() <= 2 * nodes + 2:  # too few for an interpolation, which may have to be redone, to pay
        return sizes, np.eye(len(sizes))[None, index]
    low, high = np.log(sizes[small][[0, -1]])
    chebyshev = np.polynomial.chebyshev
    points = chebyshev.chebpts1(nodes)
    position = (2 * np.log(sizes[small]) - low - high) / (high - low)
    values = chebyshev.chebvander(position, nodes - 1)
    to_series = np.linalg.inv(chebyshev.chebvander(points, nodes - 1))
    bases = np.zeros((2, len(sizes), nodes + (~small).sum()))
    bases[:, small, :nodes] = values @ to_series, values[:, :-2] @ to_series[:-2]
    bases[:, ~small, nodes:] = np.eye((~small).sum())
    log_sizes = (low + high + points * (high - low)) / 2
    return np.append(np.exp(log_sizes), sizes[~small]), bases[:, index]

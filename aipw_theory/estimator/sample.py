"""The rows of a sample, and their partition into cells and folds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from aipw_theory.estimator.linalg import compute_weighted_gram, split_row_chunks
from aipw_theory.exceptions import InputError
from aipw_theory.utils.arrays import Array, Index, Mask, sum_arrays
from aipw_theory.utils.validation import check_integer

MAX_SAMPLE_REPEATS = 1000  # the mean over repeats converges long before this
_MAX_CACHED_GRAMS = 20  # with more cells, each cell's Gram matrix is recomputed instead of cached


@dataclass(frozen=True, kw_only=True)
class Observations:
    """A design matrix. `columns` is (1 + p, n): ones, then the covariates on the penalty's scale."""

    columns: Array
    case_weights: Array | None = None  # positive, with mean 1
    clusters: Index | None = None  # numbered from 0
    absorbed: Index | None = None  # each row's level of a fixed effect that `LinearModel` projects out

    @property
    def row_count(self) -> int:
        """The number of rows, n."""
        return self.columns.shape[1]

    @property
    def sample_weight(self) -> Array:
        """The case weights, or ones."""
        return np.ones(self.row_count) if self.case_weights is None else self.case_weights

    def replace_columns(self, columns: Array) -> Self:
        """Return these rows with a different design matrix."""
        return replace(self, columns=columns)

    def compute_gram(self) -> Array:
        """Return Σ sample_weight·xxᵀ."""
        return compute_weighted_gram(self.columns, self.sample_weight)


@dataclass(frozen=True, kw_only=True)
class ResponseModel:
    """The weights with which rows that have an outcome represent those that lack one."""

    probability: Array  # that the outcome is observed
    calibrated_weights: Array  # reproduce each arm's total of every covariate over all enrolled rows


@dataclass(frozen=True, kw_only=True)
class Sample(Observations):
    """Observations with a treatment and an outcome.

    For a continuous treatment, `treated` marks the rows on one side of its mean, to stratify random draws.
    """

    treated: Mask
    outcome: Array
    continuous_treatment: Array | None = None  # centred
    propensity: Array | None = None  # if known; it replaces the fitted one
    has_cluster_fixed_effects: bool = False
    cluster_dimensions: tuple[Index, ...] = ()  # for multiway errors; `clusters` is the coarsest
    replicate_deviations: Array | None = None  # replicate weight / weight − 1, shape (replicates, n)
    response: ResponseModel | None = None  # if outcomes are missing; `case_weights` include 1/probability
    grams: Array | None = None  # the unweighted Σ xxᵀ of each arm, if already computed

    @property
    def treatment(self) -> Array:
        """The continuous treatment, or 1 for the treated and 0 for the controls."""
        return self.treated.astype(float) if self.continuous_treatment is None else self.continuous_treatment

    def replace_columns(self, columns: Array) -> Self:
        """Return these rows with a different design matrix."""
        return replace(self, columns=columns, grams=None)

    def merge_arms(self) -> Self:
        """Return these rows all as controls, for a regression that ignores the arms."""
        grams = None if self.grams is None else self.grams.sum(axis=0, keepdims=True)
        return replace(self, treated=np.zeros_like(self.treated), grams=grams)

    def compute_gram(self) -> Array:
        """Return Σ sample_weight·xxᵀ, from `grams` if they apply."""
        if self.grams is None or self.case_weights is not None:
            return super().compute_gram()
        return sum_arrays(self.grams)


@dataclass(frozen=True, kw_only=True)
class RowSubset:
    """Some `rows` of a sorted sample. `blocks` are views of its design matrix, one for each run of rows."""

    rows: Index
    blocks: list[Array]
    sample_weight: Array

    def predict(self, coefficients: Array) -> Array:
        """Return xᵀ·coefficients for each row. `coefficients` has shape (..., 1 + p)."""
        return np.concatenate([coefficients @ block for block in self.blocks], axis=-1)

    def sum_weighted_rows(self, weights: Array) -> Array:
        """Return Σ weightᵢ·xᵢ. `weights` has shape (..., rows)."""
        return sum_arrays(part @ block.T for block, part in self._split_by_block(weights))

    def compute_gram(self, weights: Array) -> Array:
        """Return Σ weightᵢ·xᵢxᵢᵀ, for non-negative `weights`."""
        return sum_arrays(compute_weighted_gram(*pair) for pair in self._split_by_block(weights))

    def compute_squared_norms(self, root: Array) -> Array:
        """Return ‖rootᵀ·xᵢ‖² for each row."""
        chunks = (
            root.T @ block[:, rows] for block in self.blocks for rows in split_row_chunks(block.shape[1])
        )
        return np.concatenate([np.einsum("ij,ij->j", chunk, chunk) for chunk in chunks])

    def _split_by_block(self, values: Array) -> list[tuple[Array, Array]]:
        pairs, start = [], 0
        for block in self.blocks:
            pairs.append((block, values[..., start : start + block.shape[1]]))
            start += block.shape[1]
        return pairs


class SortedSample:
    """A sample sorted by (arm, cell), so that a training set is a few slices and needs no copy."""

    def __init__(self, sample: Sample, cells: Index, cell_count: int) -> None:
        group = sample.treated * cell_count + cells
        self.order = group.argsort(kind="stable")  # the original index of each sorted row
        self.columns = sample.columns
        if (group[1:] < group[:-1]).any():
            self.columns = np.take(sample.columns, self.order, axis=1, mode="clip")  # skips the bounds check
        self.treated, self.outcome = sample.treated[self.order], sample.outcome[self.order]
        self.sample_weight = sample.sample_weight[self.order]
        self.propensity = None if sample.propensity is None else sample.propensity[self.order]
        self.clusters = None if sample.clusters is None else sample.clusters[self.order]
        self._is_weighted = sample.case_weights is not None
        self._cells = tuple(range(cell_count))
        self._starts = np.searchsorted(group[self.order], np.arange(2 * cell_count + 1))
        self._sizes: list[list[int]] = np.diff(self._starts).reshape(2, -1).tolist()
        self._grams: dict[tuple[int, tuple[int, ...]], Array] = {}
        if sample.grams is not None and not self._is_weighted:
            self._grams = {(arm, self._cells): gram for arm, gram in enumerate(sample.grams)}

    @classmethod
    def from_sample(cls, sample: Sample) -> Self:
        """Sort `sample` by arm alone, with every row in cell 0."""
        return cls(sample, np.zeros(len(sample.treated), dtype=np.intp), 1)

    def count_rows(self, arm: int, cells: Sequence[int]) -> int:
        """Count the rows of `arm` in `cells`."""
        return sum(self._sizes[arm][cell] for cell in cells)

    def select_rows(self, cells: Sequence[int], arms: Sequence[int] = (0, 1)) -> RowSubset:
        """Return the rows of `arms` in `cells`."""
        selected = np.zeros(2 * len(self._cells) + 2, dtype=bool)
        selected[1:-1].reshape(2, -1)[np.array(arms)[:, None], cells] = True
        spans = self._starts[np.flatnonzero(selected[1:] != selected[:-1])].reshape(-1, 2).tolist()
        rows = np.concatenate([np.arange(start, stop) for start, stop in spans])
        blocks = [self.columns[:, start:stop] for start, stop in spans]
        return RowSubset(rows=rows, blocks=blocks, sample_weight=self.sample_weight[rows])

    def compute_gram(self, arm: int, cells: tuple[int, ...]) -> Array:
        """Return Σ sample_weight·xxᵀ over `arm` in `cells`. A row enters a matrix product at most twice."""
        if (arm, cells) in self._grams:
            return self._grams[arm, cells]
        if len(cells) == len(self._cells) - 1 > 1:
            complement = tuple(set(self._cells).difference(cells))
            return self.compute_gram(arm, self._cells) - self.compute_gram(arm, complement)
        caches_cells = len(self._cells) <= _MAX_CACHED_GRAMS
        if caches_cells and len(cells) > 1:
            gram = sum_arrays(self.compute_gram(arm, (cell,)) for cell in cells)
        elif self._is_weighted:
            subset = self.select_rows(cells, (arm,))
            gram = subset.compute_gram(subset.sample_weight)
        else:
            gram = sum_arrays(block @ block.T for block in self.select_rows(cells, (arm,)).blocks)
        if cells == self._cells or (caches_cells and len(cells) == 1):
            self._grams[arm, cells] = gram
        return gram


@dataclass(frozen=True, kw_only=True)
class Fold:
    """The rows that train a model, and the rows that it predicts."""

    train: Mask
    test: Mask


def make_folds(cells: Index, fold_count: int) -> list[Fold]:
    """Return the k-fold splits of rows whose fold numbers are `cells`."""
    return [Fold(train=cells != cell, test=cells == cell) for cell in range(fold_count)]


def predict_out_of_fold(folds: Sequence[Fold], predict: Callable[[Fold], Array]) -> Array:
    """Assemble each `predict(fold)`, of shape (..., test rows), into one array of shape (..., n)."""
    parts = [predict(fold) for fold in folds]
    predictions = np.empty((*parts[0].shape[:-1], len(folds[0].test)))
    for fold, part in zip(folds, parts, strict=True):
        predictions[..., fold.test] = part
    return predictions


def check_repeats(repeats: int) -> None:
    """Bound `repeats` on data, where each is a full fit. The theory evaluates any number at one cost."""
    check_integer("repeats, on data,", repeats, 1, MAX_SAMPLE_REPEATS)


def compute_cell_sizes(fractions: Array, n: int) -> Index:
    """Round `fractions` of `n` rows to integers that sum to `n`."""
    sizes = np.diff(np.rint(np.cumsum(fractions) * n), prepend=0).astype(np.intp)
    if sizes.min() < 1:
        raise InputError(f"n = {n:,} rows leave one of the {len(sizes):,} folds empty. Use fewer folds.")
    return sizes


def assign_random_cells(
    fractions: Array, n: int, rng: np.random.Generator, strata: Mask | None = None
) -> Index:
    """Return a random cell for each of `n` rows, stratified by `strata` if given."""
    sizes = compute_cell_sizes(fractions, n)
    # Every contiguous range of `sequence` contains the cells in proportion to their sizes.
    position = np.concatenate([(np.arange(size) + 0.5) / size for size in sizes])
    sequence = np.repeat(np.arange(len(sizes)), sizes)[position.argsort(kind="stable")]
    order = rng.permutation(n)
    if strata is not None:
        order = order[strata[order].argsort(kind="stable")]
    cells = np.empty(n, dtype=np.intp)
    cells[order] = sequence
    return cells


def assign_cluster_cells(
    fractions: Array, clusters: Index, rng: np.random.Generator, strata: Mask | None = None
) -> Index:
    """Return a random cell for each row, constant within `clusters`. A cluster takes its majority stratum."""
    sizes = np.bincount(clusters)
    if len(sizes) < len(fractions):
        raise InputError(f"{len(sizes):,} clusters cannot fill {len(fractions):,} folds. Use fewer `folds`.")
    majority = None if strata is None else 2 * np.bincount(clusters, strata) > sizes
    return assign_random_cells(fractions, len(sizes), rng, majority)[clusters]

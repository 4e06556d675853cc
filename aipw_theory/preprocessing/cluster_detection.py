"""Find the columns that group rows with correlated residuals. Only the values decide, never a name.

Ignoring groups shrinks a standard error only if both the treatment's and the outcome's residuals are
correlated within them (Moulton, 1986). `residuals` has shape (2, n): those two, with unit variance.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from aipw_theory.estimator.linalg import LeastSquaresSolver, sum_by_cluster
from aipw_theory.io.columns import combine_groups, get_column_types, is_number_type, take_columns
from aipw_theory.preprocessing.study import Study
from aipw_theory.utils.arrays import Array, Index

MIN_GROUP_COUNT = 10  # with fewer, a curve that the nonlinear step would fit looks just like groups
Z_THRESHOLD = 3  # rare by chance, even among the dozens of groupings that a table offers
MAX_INFLATION = 1.1  # of the variance; a 95% interval that ignores it covers 93.8%
_MIN_CONCENTRATION = 0.6  # 1 if one row carries each group's treatment residual; 1/size if all rows share it
_MAX_GROUP_Z = 3  # that one group may add to the evidence, so that a jump or an outlier cannot decide

# Pairs of columns are too many to try. One of a pair must be among a few with many values that have dummies
# or that the outcome follows, as a school does; the other then tells its classes apart.
_MAX_ANCHORS, _MAX_PARTNERS = 3, 30
_MAX_PERIOD_COLUMNS = 10  # tried as the period of a shock, those with the fewest values first
_MIN_ANCHOR_LEVELS = 5  # a column with fewer is an attribute, such as sex, and not a site
_SAMPLED_ROWS = 15  # times √n. If a tenth of the rows have a twin, that shows about ten pairs
_NEARLY_ALL = 0.9  # of the rows, which a unit and a time tell apart in a panel with a few repeated records


@dataclass(frozen=True, kw_only=True)
class ClusterEvidence:
    """The z statistic for correlation in each residual, and the variance inflation that it implies."""

    treatment_z: float = 0.0
    outcome_z: float = 0.0
    treatment_correlation: float = 0.0
    outcome_correlation: float = 0.0
    inflation: float = 1.0
    is_serial: bool = False  # The correlation is between consecutive periods.

    @property
    def is_significant(self) -> bool:
        """Whether ignoring the groups would understate the variance.

        The more correlated one residual is, the more a miss costs, and the lower the other's threshold. Where
        whole groups are treated, the design is evidence enough.
        """
        min_treatment_z = Z_THRESHOLD * (1 - self.outcome_correlation / 2)
        min_outcome_z = Z_THRESHOLD * (1 - self.treatment_correlation)
        is_clear = self.treatment_z > min_treatment_z and self.outcome_z > min_outcome_z
        return is_clear and self.inflation > MAX_INFLATION

    @property
    def is_plausible(self) -> bool:
        """The weaker test for each of two crossed groupings, which corroborate each other."""
        return min(self.treatment_z, self.outcome_z) > 1 and self.inflation > MAX_INFLATION


@dataclass(frozen=True, kw_only=True)
class Grouping:
    """The columns whose combinations are the groups, and the evidence for them."""

    columns: tuple[str, ...]
    evidence: ClusterEvidence


class GroupSearch:
    """A search of all a table's columns, covariates or not, against the residuals of a linear fit."""

    def __init__(
        self, study: Study, passed_over: Sequence[str], rows: Index | slice, residuals: Array | None = None
    ) -> None:
        self._selection = selection = study.selection
        # Rows are taken in the table's order, which avoids a copy of each column.
        indices = study.order[rows]
        table_order = indices.argsort()
        has_all_rows = len(indices) == len(selection.frame)
        self._frame = selection.frame if has_all_rows else selection.frame.take(indices[table_order])
        self.treatment = study.sample.treatment[rows][table_order]
        self._residuals = np.ascontiguousarray(_compute_residuals(study, residuals)[:, rows][:, table_order])
        self.codes = cache(self._factorize_column)
        skipped = {selection.treatment, selection.outcome, *passed_over}
        # This draw only saves time, so it is the same for every seed.
        size = min(len(indices), round(_SAMPLED_ROWS * math.sqrt(len(indices))))
        sampled = selection.frame.take(np.random.default_rng(0).choice(indices, size, replace=False))
        names = [name for name in sampled.columns.tolist() if name not in skipped]
        self.distinct_counts = counts = _count_distinct(sampled, names)
        self.repeating = [name for name, count in counts.items() if 1 < count < size]
        self._many_valued = [name for name in self.repeating if counts[name] >= MIN_GROUP_COUNT]

    def find_groupings(self) -> list[Grouping]:
        """Return the significant columns and covariate pairs, or else any pairs, the clearest first."""
        null_max_z = math.sqrt(2 * math.log(max(len(self._many_valued), 1)))  # Of so many tests.
        by_column = {
            name: measure_intraclass_correlation(self._residuals, self.codes(name))
            for name in self._many_valued
            if compute_anova_z(self._residuals, self._factorize_column(name, False)).max() > null_max_z - 1
        }
        groupings = [
            Grouping(columns=(name,), evidence=evidence)
            for name, evidence in by_column.items()
            if evidence.is_significant
            or is_level_confounded(self._residuals, self.codes(name), evidence)
            or (evidence.is_plausible and self.find_crossed_column(name))
        ]
        categorical, covariates = set(self._selection.categorical), set(self._selection.covariate_columns)
        sites = [
            x for x in self.repeating if x in categorical and self.distinct_counts[x] >= _MIN_ANCHOR_LEVELS
        ]
        predictive = (x for x in by_column if by_column[x].outcome_z > null_max_z and x not in categorical)
        anchors = [*sites, *sorted(predictive, key=lambda name: -by_column[name].outcome_z)][:_MAX_ANCHORS]
        groupings += self._find_pairs(anchors, (name for name in self.repeating if name in covariates))
        unused = (x for x in self.repeating if x not in covariates and not self._is_treatment_proxy(x))
        groupings = groupings or self._find_pairs(anchors, unused)
        return sorted(groupings, key=lambda x: -x.evidence.treatment_z * max(x.evidence.outcome_z, 1))

    def find_coarser_column(self, inner: Sequence[str], strata: Sequence[str] = ()) -> str | None:
        """Return the coarsest column that nests the `inner` groups, and within which they are correlated.

        A shared mean is no evidence in the columns in `strata`.
        """
        groups = self.combine_columns(inner)
        nesting = [name for name in self._many_valued if _is_nested(groups, self.codes(name))]
        periods = [name for name in self.repeating if name not in nesting][-_MAX_PERIOD_COLUMNS:]
        for name in sorted(nesting, key=lambda name: self.codes(name).max())[:_MAX_ANCHORS]:
            if (outer := self.codes(name)).max() == groups.max():
                break
            means, rows = self._average_by(groups)
            if name not in strata and measure_intraclass_correlation(means, outer[rows]).is_significant:
                return name
            # A treatment that persists from one period to the next is assigned to the coarser group.
            for period in (self.codes(other)[rows] for other in inner if name in inner and other != name):
                demeaned = _scale_residuals(_center_groups(_center_groups(means, period), outer[rows]))
                if measure_serial_correlation(demeaned, outer[rows], period).treatment_z > Z_THRESHOLD:
                    return name
            for period in (self.codes(other) for other in periods if name not in inner):
                means, rows = self._average_by(combine_groups(groups, period))
                if _measure_cell_correlation(means, outer[rows], period[rows]).is_significant:
                    return name
        return None

    def find_crossed_column(self, name: str) -> str | None:
        """Return a column that is crossed with `name`, and has shocks of its own in both residuals."""
        groups = self.codes(name)
        residuals = _scale_residuals(_center_groups(self._residuals, groups))
        for other in self._many_valued:
            codes = self.codes(other)
            if _is_nested(codes, groups) or compute_anova_z(residuals, codes).min() <= Z_THRESHOLD:
                continue
            if measure_intraclass_correlation(residuals, codes).is_plausible:
                return other
        return None

    def has_multiway_shocks(self, columns: Sequence[str]) -> bool:
        """Return whether each column has shocks across combinations, and one has them in both residuals."""
        means, rows = self._average_by(self.combine_columns(columns))
        is_clear = np.array(
            [compute_anova_z(means, self.codes(name)[rows]) > Z_THRESHOLD for name in columns]
        )
        return bool(is_clear.any(axis=1).all() and is_clear.all(axis=1).any())

    def measure_pair(self, first: str, second: str) -> ClusterEvidence:
        """Test the cells of two columns or, in a panel, the rows of `first` in the order of `second`."""
        if (cells := self.combine_columns((first, second))).max() + 1 < _NEARLY_ALL * len(cells):
            return _measure_cell_correlation(self._residuals, self.codes(first), self.codes(second))
        if first not in self._selection.categorical:
            return ClusterEvidence()
        periods = self.codes(second)
        return measure_serial_correlation(
            _scale_residuals(_center_groups(self._residuals, periods)), self.codes(first), periods
        )

    def combine_columns(self, columns: Sequence[str]) -> Index:
        """Return each row's combination of `columns`."""
        return combine_groups(*map(self.codes, columns))

    def _find_pairs(self, anchors: list[str], partners: Iterable[str]) -> list[Grouping]:
        groupings, candidates = [], list(islice(partners, _MAX_PARTNERS)) if anchors else []
        for index, anchor in enumerate(anchors):
            for partner in (name for name in candidates if name not in anchors[: index + 1]):
                if (evidence := self.measure_pair(anchor, partner)).is_significant:
                    columns = (anchor,) if evidence.is_serial else (anchor, partner)
                    groupings.append(Grouping(columns=columns, evidence=evidence))
        return groupings

    def _average_by(self, groups: Index) -> tuple[Array, Index]:
        """Return each group's standardized mean residuals, and the index of one of its rows."""
        rows = np.empty(groups.max() + 1, dtype=np.intp)
        rows[groups] = np.arange(len(groups))
        return _scale_residuals(sum_by_cluster(self._residuals, groups) / np.bincount(groups)), rows

    def _is_treatment_proxy(self, name: str) -> bool:
        """Return whether `name` mostly determines the treatment, so that any pair with it looks assigned."""
        return bool(np.var(_center_groups(self._residuals, self.codes(name))[0]) < 0.5)

    def _factorize_column(self, name: str, sort: bool = True) -> Index:
        """Return each row's index among the values of column `name`."""
        column = self._frame[name]
        values: Any = (column.astype(str) if column.dtype == object else column).values
        return pd.factorize(values, sort=sort, use_na_sentinel=False)[0]


def compute_anova_z(residuals: Array, groups: Index) -> Array:
    """Return each residual's one-way ANOVA z: a quick screen for `measure_intraclass_correlation`."""
    sizes = np.bincount(groups)
    between = np.sum(sum_by_cluster(residuals, groups) ** 2 / sizes, axis=1)
    return (between - len(sizes)) / np.sqrt(2 * len(sizes) * (1 - len(sizes) / len(groups)) + 1)


def measure_intraclass_correlation(
    residuals: Array, groups: Index, runs: Index | None = None
) -> ClusterEvidence:
    """Contrast each of `groups`, coded from 0 in the order of their values, with its two neighbours.

    A smooth trend then does not count. Neighbours must be in the same run, if `runs` gives each group's.
    """
    sizes = np.bincount(groups)
    is_tested = sizes[1:-1] > 1
    if runs is not None:
        is_tested &= runs[:-2] == runs[2:]
    group = 1 + np.flatnonzero(is_tested)
    if len(group) < MIN_GROUP_COUNT - 2:
        return ClusterEvidence()
    means = sum_by_cluster(residuals, groups) / sizes
    squares = np.maximum(sum_by_cluster(residuals**2, groups) - sizes * means**2, 0)
    variances = squares / np.maximum(sizes - 1, 1)

    # Axes: the two residuals; the group before, the group itself and the one after; the tested groups.
    triples = group + np.array([[-1], [0], [1]])
    contrast = np.array([[-0.5], [1], [-0.5]])
    contrasts = np.sum(contrast * means[:, triples], axis=1)
    shares = contrast**2 / sizes[triples]
    imputed_variances = np.where(sizes[triples] > 1, variances[:, triples], variances[:, None, group])
    excess = contrasts**2 - np.sum(shares * imputed_variances, axis=1)

    null_variance = shares.sum(axis=0)  # the variance of a contrast of independent rows
    scores = np.clip(excess / (null_variance * np.sqrt(2)), -_MAX_GROUP_Z, _MAX_GROUP_Z)
    # Overlapping triples double the variance of the sum.
    z = scores.sum(axis=1) / np.sqrt(2 * len(group))
    correlations = np.clip(
        excess @ (1 / null_variance) / np.sum(1 / null_variance) / np.sum(contrast**2), 0, 1
    )
    if z.max() <= Z_THRESHOLD:  # neither is clear, so the inflation is taken as 1
        return ClusterEvidence(treatment_z=float(z[0]), outcome_z=float(z[1]))
    return ClusterEvidence(
        treatment_z=float(z[0]),
        outcome_z=float(z[1]),
        treatment_correlation=float(correlations[0]),
        outcome_correlation=float(correlations[1]),
        inflation=1 + _count_mean_peers(sizes) * float(correlations.prod()),
    )


def is_level_confounded(residuals: Array, groups: Index, evidence: ClusterEvidence) -> bool:
    """Test whether a row's treatment predicts the outcomes of its group's other rows (after Mundlak, 1978).

    This shows confounding where one row of a group is treated, so that the treatment cannot be correlated.
    The threshold falls as that design gets closer and the outcome more correlated, as a miss then costs more.
    """
    if evidence.outcome_z <= Z_THRESHOLD:
        return False
    treatment, outcome = residuals * (np.bincount(groups) > 1)[groups]
    others = np.bincount(groups, outcome)[groups] - outcome
    concentration = np.sum(treatment**4) / (np.sum(np.bincount(groups, treatment**2) ** 2) + 1e-300)
    threshold = Z_THRESHOLD * (1 - concentration * evidence.outcome_correlation)
    return bool(
        concentration > _MIN_CONCENTRATION and abs(treatment @ others) > threshold * np.linalg.norm(others)
    )


def measure_serial_correlation(residuals: Array, groups: Index, times: Index) -> ClusterEvidence:
    """Test consecutive `times` within `groups`: with fixed effects, only serial correlation remains."""
    order = np.lexsort((times, groups))
    is_same_group = np.diff(groups[order]) == 0
    ordered = residuals[:, order]
    # A group's residuals add up to 0, which alone makes the products of independent rows negative.
    others = np.maximum(np.bincount(groups) - 1, 1)[groups[order][1:]]
    products = ordered[:, 1:] * (ordered[:, :-1] + ordered[:, 1:] / others) * is_same_group
    totals = sum_by_cluster(products, groups[order][1:])
    if totals.shape[1] < MIN_GROUP_COUNT:
        return ClusterEvidence()
    z = totals.sum(axis=1) / np.sqrt(np.vecdot(products, products) + 1e-300)
    correlation = float(np.clip(totals.sum(axis=1) / max(int(is_same_group.sum()), 1), 0, 0.99).prod())
    return ClusterEvidence(
        treatment_z=float(z[0]),
        outcome_z=float(z[1]),
        inflation=(1 + correlation) / (1 - correlation),
        is_serial=True,
    )


def _count_mean_peers(sizes: Index) -> float:
    """Return the mean number of other rows in a row's group. A heap, as of zero earnings, is capped."""
    capped = np.minimum(sizes, np.quantile(sizes[sizes > 1], 0.9))
    return float(capped @ (capped - 1) / sizes.sum())


def _measure_cell_correlation(residuals: Array, first: Index, second: Index) -> ClusterEvidence:
    """Test for correlation within the combinations of two columns, net of the one with more values."""
    few, many = sorted((first, second), key=np.max)
    groups, combinations = pd.factorize(few * (many.max() + 1) + many, sort=True)
    return measure_intraclass_correlation(
        _center_groups(residuals, many), groups, combinations // (many.max() + 1)
    )


def _is_nested(inner: Index, outer: Index) -> bool:
    outer_by_inner = np.empty(inner.max() + 1, dtype=np.intp)
    outer_by_inner[inner] = outer
    return bool((outer_by_inner[inner] == outer).all())


def _center_groups(residuals: Array, groups: Index) -> Array:
    return residuals - (sum_by_cluster(residuals, groups) / np.bincount(groups))[:, groups]


def _count_distinct(rows: pd.DataFrame, names: list[str]) -> dict[str, int]:
    """Return the number of distinct values in each of `names`, in decreasing order."""
    types = get_column_types(rows)
    numeric = [name for name in names if is_number_type(types[name])]
    values = np.sort(take_columns(rows, numeric).to_numpy(float, na_value=np.inf).T)
    counts = dict(zip(numeric, (1 + (values[:, 1:] != values[:, :-1]).sum(axis=1)).tolist(), strict=True))
    counts |= {name: rows[name].astype(str).nunique(dropna=False) for name in names if name not in counts}
    return dict(sorted(counts.items(), key=lambda item: -item[1]))


def _compute_residuals(study: Study, residuals: Array | None) -> Array:
    """Scale the treatment's and outcome's `residuals`, by default of least squares, to a variance of 1."""
    responses = np.array([study.sample.treatment, study.sample.outcome])
    if residuals is None:
        solver = LeastSquaresSolver.from_gram(study.grams.sum(axis=0))
        residuals = solver.compute_residuals(study.sample.columns, responses)
    treatment, outcome = residuals = residuals / responses.std(axis=1, keepdims=True)
    residuals[1] -= treatment * (treatment @ outcome) / (treatment @ treatment + 1e-300)
    return _scale_residuals(residuals)


def _scale_residuals(residuals: Array) -> Array:
    sds = residuals.std(axis=1, keepdims=True)
    return residuals / np.where(sds > 1e-7, sds, np.inf)  # Rounding error is not a residual.

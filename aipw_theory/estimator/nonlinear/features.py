"""Nonlinear features, as products of basis functions of one column each. None depends on a column's units."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np
from scipy.special import ndtri

from aipw_theory.utils.arrays import Array, Index

type BasisKind = Literal["value", "rank", "normal", "median_step", "step", "hinge"]
type Feature = tuple[BasisFunction, ...]


@dataclass(frozen=True)
class BasisFunction:
    """A function of one column. A step jumps, and a hinge turns, where the column equals `knot`."""

    column: int
    kind: BasisKind
    knot: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ColumnLabel:
    """The name of a standardised column, with its original mean and sd if they are known."""

    name: str
    mean: float = 0.0
    sd: float | None = None

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, kw_only=True)
class FeatureName(ColumnLabel):
    """The label of a feature or a fitted index: its term, such as `age^2` or `max(income - 40, 0)`."""

    factors: tuple[str, ...]  # whose product, with each one centred, is the feature
    covariates: frozenset[int] = frozenset()  # the columns that it is built from
    uses_index: bool = False  # whether it is built from a fitted index


def list_column_features(column: int, sorted_values: Array, split: float) -> list[Feature]:
    """List the candidate features of one column: powers, hinges at quantiles, and a step at `split`."""
    bases = BasisFunction(column, "value"), BasisFunction(column, "rank"), BasisFunction(column, "normal")
    powers = [(basis,) * power for basis in bases for power in (1, 2, 3)]
    knots = np.quantile(sorted_values, [0.1, 0.25, 0.5, 0.75, 0.9]).tolist()
    hinges = [(BasisFunction(column, "hinge", knot),) for knot in knots]
    return [*powers[1:], *hinges, (BasisFunction(column, "step", split),)]


def list_pair_features(first: int, second: int) -> list[Feature]:
    """List the candidate interactions of two columns."""
    kinds: tuple[BasisKind, ...] = ("value", "normal", "median_step", "hinge")
    return [(BasisFunction(first, left), BasisFunction(second, right)) for left in kinds for right in kinds]


def evaluate_features(features: Sequence[Feature], columns: Sequence[Array], reference: Index) -> Array:
    """Return the standardised `features`, with shape (features, n). Ranks are among the `reference` rows."""
    bases = {basis for feature in features for basis in feature}
    ranked = {basis.column for basis in bases if basis.kind in ("rank", "normal", "median_step")}
    ranks = {
        index: compute_centred_ranks(columns[index], np.sort(columns[index][reference])) for index in ranked
    }

    def evaluate_basis(basis: BasisFunction) -> Array:
        match basis.kind:
            case "value":
                return columns[basis.column]
            case "rank":
                return ranks[basis.column]
            case "normal":
                return ndtri(0.5 + ranks[basis.column])
            case "median_step":
                return np.sign(ranks[basis.column])
            case "step":
                return np.sign(columns[basis.column] - basis.knot)
            case "hinge":
                return np.abs(columns[basis.column] - basis.knot)

    basis_values = {basis: evaluate_basis(basis) for basis in bases}
    values = np.ones((len(features), len(columns[0])))
    for product, feature in zip(values, features, strict=True):
        for basis in feature:
            product *= basis_values[basis]
    values -= values.mean(axis=1, keepdims=True)
    values /= np.maximum(np.sqrt(np.vecdot(values, values) / values.shape[1]), 1e-6)[:, None]
    return values.round(10, out=values)  # so that equal values are tied if they are ranked in turn


def compute_centred_ranks(values: Array, sorted_values: Array) -> Array:
    """Return the mid-ranks of `values` among `sorted_values`, scaled to lie strictly between −½ and ½."""
    order, rank_sums = values.argsort(), np.empty(len(values))
    keys = values[order]  # sorted keys make the searches much faster
    rank_sums[order] = sorted_values.searchsorted(keys, "left") + sorted_values.searchsorted(keys, "right")
    return (rank_sums - len(sorted_values)) / (2 * len(sorted_values) + 2)


def make_index_label(name: str) -> FeatureName:
    """Return the label of the fitted index `name`."""
    return FeatureName(name=name, factors=(name,), uses_index=True)


def filter_features(labels: Sequence[ColumnLabel]) -> list[FeatureName]:
    """Return the `labels` that are not those of covariates."""
    return [label for label in labels if isinstance(label, FeatureName)]


def rank_covariates(features: Sequence[FeatureName], coefficients: Array) -> list[int]:
    """List the columns of `features`, and then the other covariates by their size in `coefficients`."""
    predictors: list[int] = (1 + np.argsort(-np.abs(coefficients[1:]))).tolist()
    return list(dict.fromkeys(chain(*(sorted(feature.covariates) for feature in features), predictors)))


def format_feature_name(
    feature: Feature, columns: Sequence[Array], labels: Sequence[ColumnLabel]
) -> FeatureName:
    """Write `feature` as a term. `labels` are those of the `columns` after the intercept."""
    factors, covariates, uses_index = list[str](), frozenset[int](), False
    for basis in feature:
        label = labels[basis.column - 1]
        factors += _format_factors(basis, columns[basis.column], label)
        covariates |= label.covariates if isinstance(label, FeatureName) else {basis.column}
        uses_index |= isinstance(label, FeatureName) and label.uses_index
    # Beside the linear term |x − k| is equivalent to max(x − k, 0), but within a product it is not.
    if len(factors) == 1 and feature[0].kind == "hinge" and factors[0].startswith("abs("):
        name = f"max({factors[0][4:-1]}, 0)"
    else:
        name = _format_product(factors)
    return FeatureName(name=name, factors=tuple(factors), covariates=covariates, uses_index=uses_index)


def format_polynomial(coefficients: Mapping[tuple[int, ...], float], labels: Sequence[ColumnLabel]) -> str:
    """Write a polynomial in z-scores. Each key holds the columns of one term, with 0 for a factor of 1."""
    terms = (
        _format_product([f"{value:.4g}", *(f"z({labels[column - 1]})" for column in columns if column)])
        for columns, value in coefficients.items()
    )
    return " + ".join(terms).replace("+ -", "- ")


def _format_factors(basis: BasisFunction, values: Array, label: ColumnLabel) -> Sequence[str]:
    """Write `basis` as factors. A knot is in the column's units, or else in its z-score `z(name)`."""
    if isinstance(label, FeatureName):
        factors, name = label.factors, _format_product(label.factors)
    else:  # a name that is not one word is parenthesised
        name = label.name if re.fullmatch(r"[\w.]+", label.name) else f"({label.name})"
        factors = (name,)
    is_binary = ((values == values.min()) | (values == values.max())).all()
    if basis.kind == "value" or is_binary:  # every function of a dummy is equivalent to the dummy
        return factors
    argument = name if isinstance(label, FeatureName) else label.name
    if basis.kind in ("rank", "normal"):
        return [f"{'rank' if basis.kind == 'rank' else 'normal_score'}({argument})"]
    variable, sd = (f"z({argument})", 1.0) if label.sd is None else (name, label.sd)
    z_score = float(np.median(values)) if basis.kind == "median_step" else basis.knot
    knot = round(label.mean + sd * z_score, 2 - math.floor(math.log10(sd))) + 0.0  # to 1% of the sd; never −0
    if basis.kind != "hinge":
        return [f"({variable} > {knot:.15g})"]
    return [f"abs({variable} {'-' if knot > 0 else '+'} {abs(knot):.15g})" if knot else f"abs({variable})"]


def _format_product(factors: Sequence[str]) -> str:
    powers = Counter(factors).items()
    return " * ".join(factor if power == 1 else f"{factor}^{power}" for factor, power in powers)

"""Cross-fitting schemes as cells and terms (docs/reference/theory.md, "Model")."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import permutations
from typing import Any, Literal, NewType, get_args

import numpy as np

from aipw_theory.exceptions import InputError
from aipw_theory.utils.arrays import Array, Mask
from aipw_theory.utils.validation import check_choice, check_integer, check_number, check_numbers

MAX_FOLDS = 1000  # the covariance matrix of their terms has a million entries
MAX_TERMS = 200  # of a custom scheme, whose every pair of terms is examined
MIN_CELL_SHARE = 1e-6  # a smaller share costs the ninth digit
DEFAULT_SCHEME = "three-way"
DEFAULT_FOLDS = 5
_SUM_TOLERANCE = 0.02  # by which fractions may miss 1, as 0.33, 0.33, 0.33 does
# The (propensity, outcome, evaluation) cell of each equally weighted term.
_SINGLE_CELL_TERMS: dict[str, Sequence[tuple[int, ...]]] = {
    "three-way": tuple(permutations(range(3))),
    "cyclic": ((0, 1, 2), (1, 2, 0), (2, 0, 1)),
    "single-split": ((0, 1, 2),),
    "none": ((0, 0, 0),),
}

type SchemeName = Literal["three-way", "cyclic", "single-split", "k-fold", "none"]
SchemeLabel = NewType("SchemeLabel", str)  # a result's `scheme`, such as "5-fold"


@dataclass(frozen=True)
class Term:
    """One AIPW estimate: the cells that train each model, the cells it averages over, and its weight."""

    propensity: Sequence[int]
    outcome: Sequence[int]
    evaluation: Sequence[int]
    weight: float


class Scheme:
    """A partition of the rows into cells, numbered from 0, and a weighted sum of terms over them.

    `cells` are fractions or counts. `terms` are `Term`s or (propensity, outcome, evaluation, weight) tuples,
    and their weights add up to 1.
    """

    name = "custom"
    repeats = 1

    def __init__(self, cells: Sequence[float], terms: Iterable[Any]) -> None:
        self.cells = _check_fractions("cells", cells)
        self._terms = tuple(_check_term(term, len(self.cells)) for term in terms)
        if not 1 <= len(self._terms) <= MAX_TERMS:
            raise InputError(f"A scheme needs from 1 to {MAX_TERMS} terms; got {len(self._terms)}.")
        if not math.isclose(total := self.weights.sum(), 1, abs_tol=1e-9):
            raise InputError(f"The weights of the terms must add up to 1; got {total:.10g}.")

    @property
    def terms(self) -> tuple[Term, ...]:
        """The terms of one partition."""
        return self._terms

    @cached_property
    def weights(self) -> Array:
        """ω of each term."""
        return np.array([term.weight for term in self.terms])

    @cached_property
    def membership(self) -> Mask:
        """Whether a term uses a cell in a role, indexed by (propensity/outcome/evaluation, term, cell)."""
        is_used = np.zeros((3, len(self.terms), len(self.cells)), dtype=bool)
        for index, term in enumerate(self.terms):
            for role, cells in enumerate((term.propensity, term.outcome, term.evaluation)):
                is_used[role, index, list(cells)] = True
        return is_used

    @cached_property
    def shares(self) -> Array:
        """r_P, r_O and r_E of each term."""
        return self.membership @ self.cells

    @cached_property
    def mean_training_share(self) -> float:
        """The mean of r_P over the terms: p/n divided by this is kappa."""
        return float(self.shares[0].mean())

    @cached_property
    def min_propensity_share(self) -> float:
        """The smallest r_P, which decides whether the MLE exists."""
        return float(self.shares[0].min())

    @cached_property
    def min_outcome_share(self) -> float:
        """The smallest r_O, which decides whether least squares exists."""
        return float(self.shares[1].min())

    @property
    def label(self) -> SchemeLabel:
        """The scheme's name in a result."""
        return SchemeLabel(self.name)

    @property
    def has_equal_cells(self) -> bool:
        """Whether every cell holds the same share of the rows."""
        return bool(self.cells.max() == self.cells.min())

    def is_equivalent(self, other: Scheme) -> bool:
        """Return whether `other` has the same name, cell count and repeats, and both have equal cells."""
        same = (self.name, len(self.cells), self.repeats) == (other.name, len(other.cells), other.repeats)
        return same and self.has_equal_cells and other.has_equal_cells

    def __repr__(self) -> str:
        return f"<Scheme {self.label}: {len(self.cells)} cells, {len(self.weights)} terms>"


class KFold(Scheme):
    """Each fold is evaluated with both models trained on the others, in `repeats` random partitions."""

    name = "k-fold"

    def __init__(self, cells: Sequence[float], repeats: int = 1) -> None:
        self.cells = self.weights = _check_fractions("fold_sizes", cells)
        self.shares = np.array([1 - self.cells, 1 - self.cells, self.cells])
        self.repeats = repeats

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """The terms of one partition. They take K² space, so they are built only on request."""
        folds = tuple(range(len(self.cells)))
        others = (folds[:j] + folds[j + 1 :] for j in folds)
        return tuple(Term(rest, rest, (j,), float(self.cells[j])) for j, rest in enumerate(others))

    @property
    def label(self) -> SchemeLabel:
        """The scheme's name in a result."""
        repeats = f", {self.repeats} repeats" if self.repeats > 1 else ""
        return SchemeLabel(f"{len(self.cells)}-fold{repeats}")


def resolve_scheme(
    scheme: str | Scheme | None = None,
    folds: int | None = None,
    repeats: int | None = None,
    fold_sizes: Sequence[float] | None = None,
) -> Scheme:
    """Return the scheme that the four scheme options describe."""
    implies_k_fold = folds is not None or repeats is not None
    if isinstance(scheme, Scheme):
        if implies_k_fold or fold_sizes is not None:
            raise InputError("A Scheme fixes its own cells. Leave out `folds`, `repeats` and `fold_sizes`.")
        return scheme
    default_name = "k-fold" if implies_k_fold else DEFAULT_SCHEME
    name = check_choice("scheme", default_name if scheme is None else scheme, get_args(SchemeName.__value__))
    sizes = None if fold_sizes is None else tuple(_check_fractions("fold_sizes", fold_sizes).tolist())
    if name == "k-fold":
        default_count = len(sizes) if sizes else DEFAULT_FOLDS
        count = check_integer("folds", default_count if folds is None else folds, 2, MAX_FOLDS)
    elif implies_k_fold:
        raise InputError(f"`folds` and `repeats` conflict with `scheme={name!r}`: they belong to k-fold.")
    else:
        count = 1 + max(map(max, _SINGLE_CELL_TERMS[name]))
    if sizes and len(sizes) != count:
        raise InputError(
            f"`fold_sizes` has {len(sizes)} entries, but this {name} scheme has {count}. "
            "Give one size for each fold, or choose `scheme='k-fold'` without `folds`."
        )
    repeats = 1 if repeats is None else check_integer("repeats", repeats)
    return _make_named_scheme(name, sizes or (1.0,) * count, repeats)


@lru_cache(maxsize=64)
def _make_named_scheme(name: str, sizes: tuple[float, ...], repeats: int) -> Scheme:
    if name == "k-fold":
        return KFold(sizes, repeats)
    terms = _SINGLE_CELL_TERMS[name]
    scheme = Scheme(sizes, [(*cells, 1 / len(terms)) for cells in terms])
    scheme.name = name
    return scheme


def _check_fractions(name: str, value: Sequence[float]) -> Array:
    """Return the fractions or counts in `value` as read-only fractions that add up to 1."""
    sizes = check_numbers(name, value, 0, 1e15, above=True)
    if sizes.ndim != 1 or not 1 <= len(sizes) <= MAX_FOLDS:
        raise InputError(f"`{name}` must be a list of 1 to {MAX_FOLDS:,} fractions or counts.")
    total = sizes.sum()
    if sizes.max() < 1 and abs(total - 1) > _SUM_TOLERANCE:
        raise InputError(
            f"`{name}` must be counts, or fractions that add up to 1; these add up to {total:g}."
        )
    fractions = sizes / total
    if fractions.min() < MIN_CELL_SHARE:
        raise InputError(f"Each of `{name}` must hold at least {MIN_CELL_SHARE:g} of the rows.")
    fractions.flags.writeable = False  # named schemes are cached
    return fractions


def _check_term(term: Any, cell_count: int) -> Term:
    try:
        propensity, outcome, evaluation, weight = vars(term).values() if isinstance(term, Term) else term
    except TypeError, ValueError:
        raise InputError(
            f"A term must be (propensity cells, outcome cells, evaluation cells, weight); got {term!r:.60}."
        ) from None
    return Term(
        _check_cells(propensity, cell_count),
        _check_cells(outcome, cell_count),
        _check_cells(evaluation, cell_count),
        check_number("A term's weight", weight, 0, 1, above=True),
    )


def _check_cells(value: Any, cell_count: int) -> tuple[int, ...]:
    """Return the cell index or indices in `value`, sorted and without duplicates."""
    cells = list(value) if np.iterable(value) else [value]
    if not cells:
        raise InputError("A term needs at least one cell for each of propensity, outcome and evaluation.")
    return tuple(sorted({check_integer("A term's cell", cell, 0, cell_count - 1) for cell in cells}))

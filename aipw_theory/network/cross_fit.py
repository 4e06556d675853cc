"""Neighbourhood cross-fitting: folds that train on the units independent of them, and their sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from aipw_theory.estimator.sample import Fold, Sample, assign_random_cells
from aipw_theory.exceptions import InputError, NoAnswerError, WayOut
from aipw_theory.model.estimator import ARMS, Estimator
from aipw_theory.model.scheme import DEFAULT_FOLDS, MAX_FOLDS, Scheme
from aipw_theory.network.neighbourhoods import (
    DEFAULT_RADIUS,
    GraphNeighbourhoods,
    Neighbourhoods,
    draw_random_graph,
)
from aipw_theory.results import Result, result_class, result_field
from aipw_theory.utils.arrays import FloatOrArray, Index, Mask
from aipw_theory.utils.validation import check_integer
lazy from aipw_theory.estimator.cross_fit import CrossFit, mark_target_rows, run_cross_fit
lazy from aipw_theory.estimator.least_squares import SmallArmError

_TRAINING_SUGGESTIONS = (WayOut("more `folds`"), WayOut("a smaller `radius`"), WayOut("no cross-fitting"))


_MAX_PAIRS_DRAWN = 10_000_000  # more would take a noticeable part of a second


class TrainingFoldError(NoAnswerError):
    """Neighbourhood cross-fitting left a fold with too little to train on."""

    def __init__(
        self, cause: str, ways_out: tuple[WayOut, ...] = _TRAINING_SUGGESTIONS, limit: float | None = None
    ) -> None:
        super().__init__(cause, ways_out, limit)


class NeighbourhoodSplitting:
    """Each fold as a partition of its own: cell 0 is evaluated, cell 1 trains, and cell 2 is too near."""

    def __init__(self, folds: Sequence[Fold]) -> None:
        self._partitions = [np.select([fold.test, fold.train], [0, 1], 2) for fold in folds]
        sizes = [np.bincount(cells, minlength=3).clip(1).tolist() for cells in self._partitions]
        self.scheme = Scheme(min(sizes, key=lambda size: size[1]), [(1, 1, 0, 1)])

    def fit(self, sample: Sample, estimator: Estimator) -> CrossFit:
        """Cross-fit `estimator` on `sample`, weighting each fold by its share of the target."""
        target = mark_target_rows(sample.treated, estimator.estimand)
        shares = [np.mean(cells[target] == 0) for cells in self._partitions]
        try:
            return run_cross_fit(sample, estimator, self._partitions, shares)
        except SmallArmError as error:
            raise TrainingFoldError(error.cause) from error


@dataclass(frozen=True, kw_only=True)
class NuisanceRequirements:
    """The nuisance models to fit. `threshold` is the MLE's existence threshold for p per unit."""

    p: int | None
    gamma: float
    treated_share: float
    threshold: float


@result_class
class TrainingSize(Result):
    """The expected size of one training fold. Neighbourhoods count their own centre."""

    report_function = "network:format_training_size"

    layout: Literal["random graph", "graph", "points"] = result_field('"random graph", "graph" or "points".')
    n: int = result_field("The number of units.")
    degree: float = result_field("The mean number of links of a unit, or of other points within the radius.")
    radius: float = result_field("Training leaves out every unit this close to the evaluation fold.")
    folds: int = result_field("The number of folds.")
    training_size: float = result_field("The expected number of units left to train on.")
    independent_size: float = result_field("What it would be if the units were independent.")
    mean_neighbourhood: float = result_field("The mean number of units within the radius of one.")
    largest_neighbourhood: int | None = result_field(
        "The largest. On a random graph it is from one draw, or None if that is slow."
    )
    p: int | None = result_field("The number of covariates, if it was given.")
    gamma: float = result_field("The standard deviation of the true log-odds.")
    treated_share: float = result_field("The share of units that are treated.")
    mle_needs: float | None = result_field(
        "The logistic MLE needs more training units than this. None without `p`."
    )
    least_squares_needs: float | None = result_field("The same for least squares in the smaller arm.")
    feasible: bool | None = result_field("Whether the training size is enough for both. None without `p`.")

    def compute_random_graph_sizes(self, degrees: FloatOrArray, folds: int) -> FloatOrArray:
        """Return the size on random graphs of `degrees`: at this radius, or at 2 if that has no formula."""
        radius = self.radius if self.layout != "points" and self.radius < DEFAULT_RADIUS else DEFAULT_RADIUS
        return compute_random_graph_size(self.n, degrees, folds, int(radius))


def resolve_folds(cross_fit: bool, folds: int | None) -> int | None:
    """Return the number of folds, or None for no cross-fitting. Either option alone turns it on."""
    if not cross_fit and folds is None:
        return None
    return check_integer("folds", DEFAULT_FOLDS if folds is None else folds, 2, MAX_FOLDS)


def draw_folds(
    balls: Neighbourhoods, order: Index, count: int | None, rng: np.random.Generator
) -> list[Fold]:
    """Draw `count` folds of the units in `order`. If it is None, all units both train and are tested."""
    n = len(order)
    if count is None:
        return [Fold(train=np.ones(n, dtype=bool), test=np.ones(n, dtype=bool))]
    cells, folds, ranks = assign_random_cells(np.full(count, 1 / count), n, rng), [], order.argsort()
    for cell in range(count):
        train = balls.sum_values((cells[ranks] == cell).astype(float))[order] == 0
        if not train.any():
            raise TrainingFoldError(
                f"Fold {cell + 1} has no training units: all {n:,} are within {balls.radius:g} of it."
            )
        folds.append(Fold(train=train, test=cells == cell))
    return folds


def check_both_arms(folds: Sequence[Fold], treated: Mask) -> None:
    """Raise if the training units of one of `folds` are all in one arm."""
    for number, fold in enumerate(folds, 1):
        if len(arms := np.unique(treated[fold.train])) == 1:
            raise TrainingFoldError(
                f"The {fold.train.sum():,} training units of fold {number} are all in the "
                f"{ARMS[int(arms[0])]} arm."
            )


def compute_layout_training(balls: Neighbourhoods, folds: int, models: NuisanceRequirements) -> TrainingSize:
    """Return the training size on a given graph or given points."""
    size = compute_expected_size(balls.sizes, folds)
    return TrainingSize(
        layout="graph" if isinstance(balls, GraphNeighbourhoods) else "points",
        degree=float(balls.count_neighbours().mean()),
        radius=balls.radius,
        mean_neighbourhood=float(balls.sizes.mean()),
        largest_neighbourhood=int(balls.sizes.max()),
        **_assess_size(size, balls.n, folds, models),
    )


def compute_random_graph_training(
    n: int, degree: float, radius: int, folds: int, models: NuisanceRequirements
) -> TrainingSize:
    """Return the training size on an Erdős–Rényi graph.

    The mean neighbourhood is exact. The largest has no formula, so it is from one draw, if that is quick.
    """
    size, link = float(compute_random_graph_size(n, degree, folds, radius)), degree / n
    log_apart = (radius > 0) * math.log1p(-link) + (radius > 1) * (n - 2) * math.log1p(-link * link)
    largest = None
    if n * (1 + degree) ** 2 <= _MAX_PAIRS_DRAWN:
        graph = draw_random_graph(n, degree, np.random.default_rng(0))
        largest = int(GraphNeighbourhoods(graph, radius).sizes.max())
    return TrainingSize(
        layout="random graph",
        degree=degree,
        radius=radius,
        mean_neighbourhood=1 - (n - 1) * math.expm1(log_apart),
        largest_neighbourhood=largest,
        **_assess_size(size, n, folds, models),
    )


def compute_random_graph_size(n: int, degree: FloatOrArray, folds: int, radius: int) -> FloatOrArray:
    """Return (n − m)·(1 − π)^m·(1 − π(1 − (1 − π)^m))^(n − m − 1), for π = degree/n and m units a fold.

    The second factor rules out a link to the fold, and the third a link to a unit that has one.
    """
    edge_probability, size = degree / n, 0.0
    for m, share in _list_fold_sizes(n, folds):
        log_unlinked = m * np.log1p(-edge_probability)
        log_far = (n - m - 1) * np.log1p(edge_probability * np.expm1(log_unlinked))
        size += share * (n - m) * np.exp((radius > 0) * log_unlinked + (radius > 1) * log_far)
    return size


def compute_expected_size(ball_sizes: Index, folds: int) -> float:
    """Sum each unit's hypergeometric probability that a fold draws none of its ball."""
    n, units_by_size = len(ball_sizes), np.bincount(ball_sizes)[1:]
    remaining, size = n - np.arange(len(units_by_size)), 0.0
    for m, share in _list_fold_sizes(n, folds):
        probabilities = np.cumprod(np.maximum(1 - m / remaining, 0))
        size += float(share * units_by_size @ probabilities)
    return size


def _assess_size(size: float, n: int, folds: int, models: NuisanceRequirements) -> dict[str, Any]:
    """Return the fields of `TrainingSize` that compare `size` with what `models` require."""
    p, share = models.p, models.treated_share
    required = (p / models.threshold, (p + 1) / min(share, 1 - share)) if p else None
    return {
        "n": n,
        "folds": folds,
        "training_size": size,
        "independent_size": n - n / folds,
        "p": p,
        "gamma": models.gamma,
        "treated_share": share,
        "mle_needs": required[0] if required else None,
        "least_squares_needs": required[1] if required else None,
        "feasible": size > max(required) if required else None,
    }


def _list_fold_sizes(n: int, folds: int) -> list[tuple[int, float]]:
    """Return the two sizes of a fold if `folds` does not divide `n`, and the share of folds with each."""
    if folds > n:
        raise InputError(f"`folds` must be at most the number of units, {n:,}; got {folds}.", limit=n)
    size, larger = divmod(n, folds)
    return [(size, 1 - larger / folds), (size + 1, larger / folds)]

"""List the units within a radius of each unit, on a graph or among points, one block of rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
lazy from scipy.spatial import KDTree

from aipw_theory.exceptions import InputError, WayOut
from aipw_theory.utils.arrays import Array, Index

EARTH_RADIUS_KM = 6371.0088  # the mean radius
MAX_UNITS = 20_000_000  # their labels alone take over 1 GB
MAX_STEPS = 200  # each step is a product of sparse matrices, and few real graphs are a tenth as wide
MAX_PAIRS = 2_000_000_000  # so that a call ends within minutes
_BLOCK_PAIRS = 10_000_000  # so that a block takes about 100 MB
_PROBED_UNITS = 64  # enough for the order of magnitude of the work

DEFAULT_RADIUS = 2  # two units with a common neighbour are then dependent


class TooManyPairsError(InputError):
    """Listing every neighbourhood would take too long."""


class Neighbourhoods(ABC):
    """Balls of one radius around `n` units. A ball holds its own centre."""

    n: int
    radius: float

    @abstractmethod
    def _iter_balls(self, units: Index) -> Iterator[tuple[Any, float]]:
        """Yield sparse blocks with a row for each of `units`, and the pairs visited to find each block."""

    @abstractmethod
    def count_neighbours(self) -> Index:
        """Return each unit's degree, on which its mean score may depend."""

    def _measure_balls(self, units: Index) -> tuple[Index, float]:
        """Return the sizes of the balls of `units`, and the pairs visited to list them."""
        blocks = [(np.diff(block.indptr), work) for block, work in self._iter_balls(units)]
        return np.concatenate([sizes for sizes, _ in blocks]), sum(work for _, work in blocks)

    @cached_property
    def probe(self) -> tuple[Index, float]:
        """The ball sizes of a few random units, and from them the pairs that all the balls would visit."""
        units = np.random.default_rng(0).choice(self.n, min(self.n, _PROBED_UNITS), replace=False)
        sizes, work = self._measure_balls(units)
        return sizes, work * self.n / len(units)

    def iter_blocks(self) -> Iterator[Any]:
        """Yield every ball, in blocks of sparse boolean rows."""
        self._check_work(self.probe[1])
        total = 0.0
        for block, work in self._iter_balls(np.arange(self.n)):
            self._check_work(total := total + work)
            yield block

    @cached_property
    def sizes(self) -> Index:
        """The number of units in each ball."""
        return np.concatenate([np.diff(block.indptr) for block in self.iter_blocks()])

    def sum_values(self, values: Array) -> Array:
        """Sum `values` over each ball. Units past the end of `values` count as 0, and get no sum."""
        padded = np.zeros((self.n, *values.shape[1:]))
        padded[: len(values)] = values
        return np.concatenate([block @ padded for block in self.iter_blocks()])[: len(values)]

    def _check_work(self, pairs: float) -> None:
        if pairs > MAX_PAIRS:
            raise TooManyPairsError(
                f"The neighbourhoods of radius {self.radius:g} take about {pairs:.1e} pairs of units to "
                f"list, and the limit is {MAX_PAIRS:.0e}.",
                [WayOut("a smaller `radius`"), WayOut("a graph without its largest hubs")],
                MAX_PAIRS,
            )


class GraphNeighbourhoods(Neighbourhoods):
    """Distance is the length of the shortest path."""

    def __init__(self, adjacency: Any, radius: int) -> None:
        self.n, self.radius = adjacency.shape[0], radius
        self._step = (adjacency + sparse.eye_array(self.n, dtype=bool, format="csr")).tocsr()
        self._reach = np.diff(self._step.indptr).astype(float)

    def count_neighbours(self) -> Index:
        return np.asarray(self._reach - 1, dtype=np.intp)

    def iter_blocks(self) -> Iterator[Any]:
        # A hub is met by too few of the probed units to rely on them; its cost at radius 2 is known.
        self._check_work(self._reach @ self._reach if self.radius > 1 else 0)
        return super().iter_blocks()

    def _iter_balls(self, units: Index) -> Iterator[tuple[Any, float]]:
        centres = sparse.eye_array(self.n, dtype=bool, format="csr")[units]
        pending = [(centres, int(self.radius), 0.0)]
        while pending:
            block, steps, spent = pending.pop()
            if not steps:
                yield block, spent
                continue
            work = block @ self._reach
            if len(parts := _split_by_work(work)) > 1:
                pending += [(block[part], steps, spent / len(parts)) for part in reversed(parts)]
                continue
            grown = block @ self._step
            pending.append((grown, steps - 1 if grown.nnz > block.nnz else 0, spent + work.sum()))


class PointNeighbourhoods(Neighbourhoods):
    """Distance is Euclidean. `chord` is the straight length of a radius that is measured along an arc."""

    def __init__(self, points: Array, radius: float, chord: float | None = None) -> None:
        self.n, self.radius = len(points), radius
        self._tree = KDTree(points)
        # Points exactly one radius apart are neighbours, however their coordinates were rounded.
        rounding = 4 * np.spacing(np.abs(points).max())
        self._reach = float((radius if chord is None else chord) * (1 + 1e-12) + rounding)

    def count_neighbours(self) -> Index:
        return self.sizes - 1

    @cached_property
    def sizes(self) -> Index:
        self._check_work(self.probe[1])
        return self._measure_balls(np.arange(self.n))[0]

    def _measure_balls(self, units: Index) -> tuple[Index, float]:
        counts: Index = self._tree.query_ball_point(self._tree.data[units], self._reach, return_length=True)
        return counts, float(counts.sum())

    def _iter_balls(self, units: Index) -> Iterator[tuple[Any, float]]:
        for part in _split_by_work(self._measure_balls(units)[0]):
            centres = KDTree(self._tree.data[units[part]])
            pairs = centres.sparse_distance_matrix(self._tree, self._reach, output_type="ndarray")
            entries = np.ones(len(pairs), dtype=bool), (pairs["i"], pairs["j"])
            yield sparse.csr_array(entries, shape=(centres.n, self.n)), len(pairs)


@dataclass(frozen=True, kw_only=True)
class UnitLayout:
    """The positions of `n` units. `within` maps a radius to their neighbourhoods."""

    n: int
    on_graph: bool
    within: Callable[[Any], Neighbourhoods]


def build_spherical_neighbourhoods(degrees: Array, radius: float) -> PointNeighbourhoods:
    """Return balls of `radius` km, by their chords, from `degrees` of latitude and longitude."""
    if degrees.shape[1] != 2 or (np.abs(degrees).max(axis=0) > (90, 360)).any():
        raise InputError(
            "Great-circle distance needs two coordinates in degrees: a latitude within ±90, then a longitude."
        )
    latitude, longitude = np.radians(degrees).T
    points = np.column_stack(
        [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
    )
    return PointNeighbourhoods(points, radius, 2 * np.sin(min(radius / EARTH_RADIUS_KM, np.pi) / 2))


def build_adjacency_matrix(first: Index, second: Index, n: int) -> Any:
    """Return the symmetric boolean matrix of the edges (`first`, `second`), without loops or repeats."""
    if n > MAX_UNITS:
        raise InputError(f"The graph has {n:,} units, and the limit is {MAX_UNITS:,}.", limit=MAX_UNITS)
    is_edge = first != second
    ends = first[is_edge].astype(np.int32), second[is_edge].astype(np.int32)
    one_way = sparse.csr_array((np.ones(len(ends[0]), dtype=bool), ends), shape=(n, n))
    return one_way + one_way.T


def draw_random_graph(n: int, degree: float, rng: np.random.Generator) -> Any:
    """Draw an Erdős–Rényi graph with edge probability `degree`/`n`, in time proportional to its edges."""
    pairs = n * (n - 1) // 2
    chosen = rng.choice(pairs, rng.binomial(pairs, degree / n), replace=False, shuffle=False)
    # Pair (i, i + gap) of a circle lists each pair once, with gaps from 1 to n/2.
    gap, first = np.divmod(chosen, n)
    return build_adjacency_matrix(first, (first + gap + 1) % n, n)


def _split_by_work(work: Any) -> list[slice]:
    """Split the rows into slices whose `work` fits in a block. One row is never split."""
    total = np.cumsum(work)
    if total[-1] <= 2 * _BLOCK_PAIRS:
        return [slice(0, len(work))]
    starts = np.flatnonzero(np.diff(total // _BLOCK_PAIRS, prepend=-1))
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(work)], strict=True)]

"""Array types and operations, and the batching of array calls over threads."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from functools import reduce
from typing import Any
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

MAX_LINKS_PER_BATCH = 32  # unequal folds can have thousands of links, each with a grid of its own in memory
# These affect only time. A quadrature's nodes grow in proportion to γ, in each of two dimensions.
_LARGE_GAMMA = 2.0
_LARGE_COST_RATIO = 4  # so doubling γ makes four times the work
_MAX_THREADS = 8  # the code that holds the GIL leaves little to gain beyond this

type Array = NDArray[np.float64]
type Mask = NDArray[np.bool_]
type Index = NDArray[np.intp]
# A float from a scalar call and an array from an array call. A union would make every caller narrow it.
type FloatOrArray = Any


def sum_arrays(arrays: Iterable[Array]) -> Array:
    """Sum one or more `arrays`, without the copy that starting from 0 would make."""
    return reduce(np.add, arrays)


def clamp_values(values: Array, low: FloatOrArray, high: FloatOrArray) -> Array:
    """Bound `values` by `low` and `high`, with less overhead on small arrays than `np.clip`."""
    return np.minimum(np.maximum(values, low), high)


def compute_powers(values: Array, count: int) -> Array:
    """Return the powers of `values` from 0 to `count` − 1, on a new first axis."""
    table = np.empty((count, *values.shape))
    table[0], table[1] = 1, values
    for power in range(2, count):
        np.multiply(table[power - 1], values, out=table[power])
    return table


def unwrap_scalar(array: Array) -> FloatOrArray:
    """Return a zero-dimensional `array` as a float, and any other unchanged."""
    return array if array.ndim else float(array)


def broadcast_flat(shape: tuple[int, ...], *values: FloatOrArray) -> Array:
    """Broadcast each of `values` to `shape`, and return them flattened, one in each row."""
    rows = np.empty((len(values), *shape))
    for i, value in enumerate(values):
        rows[i] = value
    return rows.reshape(len(values), math.prod(shape))


def index_fields[T](record: T, index: Any) -> T:
    """Return a copy of the dataclass `record`, with `index` applied to each of its arrays."""
    return type(record)(**{name: array[index] for name, array in vars(record).items()})


def make_slices(count: int, size: int) -> list[slice]:
    """Split `count` items into consecutive slices of `size` items, or of one if `size` is smaller."""
    size = max(size, 1)
    return [slice(start, start + size) for start in range(0, count, size)]


def make_batches(size: int, cost: Array, is_large: Mask | None = None) -> list[Index]:
    """Return batches of at most `size` designs of similar `cost`, which share the costliest's quadrature.

    Designs marked `is_large` have so many nodes that they go in smaller batches, to stay in the cache.
    """
    small_size = size // _LARGE_COST_RATIO
    if is_large is not None and len(cost) > small_size and is_large.any():
        groups = (np.flatnonzero(~is_large), size), (np.flatnonzero(is_large), small_size)
        return [rows[batch] for rows, max_size in groups for batch in make_batches(max_size, cost[rows])]
    order = cost.argsort()
    return [order[batch] for batch in make_slices(len(order), size)]


def make_solver_batches(size: int, gamma: Array, ratio: Array) -> list[Index]:
    """Return batches for the solver, whose node count grows with `gamma` and with `ratio`, κ or p/n."""
    return make_batches(size, gamma + 10 * ratio, gamma > _LARGE_GAMMA)


def choose_batch_size(count: int) -> int:
    """Return a batch size for `count` fits: enough that threads seldom wait for the GIL, yet two batches."""
    return min(max(-(-count // 2), 512), 1024)


def raise_malloc_thresholds() -> None:
    """Stop glibc from returning each large temporary to the system, which costs a third of a batch's time.

    Freeing one mapped block raises its thresholds for that to the block's size (see mallopt(3)).
    """
    np.empty(4_000_000)


def get_thread_count() -> int:
    """Return the size of a thread pool: the CPUs that this process may use, up to a maximum."""
    return min(os.process_cpu_count() or 1, _MAX_THREADS)


def map_in_threads[T, R](function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
    """Map `function` over `tasks` in threads that keep the caller's quadrature and NumPy error settings."""
    if len(tasks) < 2:
        return [function(task) for task in tasks]
    context = copy_context()
    with ThreadPoolExecutor(get_thread_count()) as pool:
        return list(pool.map(lambda task: context.copy().run(function, task), tasks))

"""Running seeded replicates on local cores, an executor or a Dask cluster, within the available memory."""

import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue

import numpy as np
lazy import psutil

from aipw_theory.exceptions import InputError, NoAnswerError, WayOut
from aipw_theory.simulation import executors
from aipw_theory.simulation.executors import ManagedExecutor, WorkersLostError
from aipw_theory.utils.formatting import show_progress
from aipw_theory.utils.validation import check_exclusive, check_integer

MAX_REPLICATES = 1_000_000
CTRL_C = "Ctrl-C was pressed."
_POLL_SECONDS = 1.0  # after this long with no result, the pool's workers are checked
_CGROUP_ROOT, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_USABLE_MEMORY_SHARE = 0.7  # the rest is for the parent process, other programs and the estimate's error
_IDLE_WORKER_BYTES = 8e7  # Python, NumPy and SciPy

type Replicate[T] = Callable[[np.random.Generator], T]


@dataclass(frozen=True, kw_only=True)
class ReplicateRun[T]:
    """The replicates that finished, in the order of their seeds."""

    results: list[T]
    stopped_by: str | None = None  # why some are missing, as a sentence

    @property
    def interrupted(self) -> bool:
        """Whether fewer replicates finished than were requested."""
        return self.stopped_by is not None

    def require_all_results(self) -> list[T]:
        """Return the results, or raise if the run is incomplete."""
        if self.stopped_by is not None:
            raise KeyboardInterrupt if self.stopped_by == CTRL_C else NoAnswerError(self.stopped_by)
        return self.results


@contextmanager
def open_executor(
    jobs: int | None = None, executor: Executor | None = None, scheduler: str | None = None, memory: float = 0
) -> Iterator[Executor]:
    """Yield the executor that `jobs`, `executor` or `scheduler` selects, for replicates of `memory` bytes."""
    options = {"jobs": jobs, "executor": executor, "scheduler": scheduler}
    check_exclusive(options, *options)
    if scheduler is not None:
        with executors.connect_dask_cluster(scheduler) as cluster:
            yield cluster
        return
    max_workers = compute_max_workers(memory)
    if jobs is not None:
        max_workers = min(max_workers, check_integer("jobs", jobs, 1, 4096))
    if executor is None:
        with executors.open_local_pool(max_workers) as pool:
            yield pool
    elif isinstance(executor, Executor):
        yield executor
    else:
        raise InputError(f"`executor` must be a concurrent.futures executor; got {type(executor).__name__}.")


def run_replicates[T](replicate: Replicate[T], count: int, seed: int, pool: Executor) -> ReplicateRun[T]:
    """Call `replicate` with `count` generators, each determined by `seed` and its index alone.

    Ctrl-C, or the loss of the workers, ends the run with the replicates that have finished.
    """
    # About 50 tasks balance the workers' load, and short tasks lose little when a run is interrupted.
    size = min(25, 1 + count // 50)
    futures: list[Future[list[T]]] = []
    try:
        for start in range(0, count, size):
            futures.append(pool.submit(_run_chunk, replicate, seed, range(start, min(start + size, count))))
        _wait_for_results(futures, count, pool)
    except (KeyboardInterrupt, BrokenExecutor, CancelledError, WorkersLostError) as error:
        cause, results = _describe_interruption(error), _collect_results(futures)
        if results:
            return ReplicateRun(results=results, stopped_by=cause if len(results) < count else None)
        if isinstance(error, KeyboardInterrupt):
            raise
        raise NoAnswerError(f"No replicate finished. {cause}") from error
    finally:
        if not isinstance(pool, ManagedExecutor):  # a managed executor is stopped as a whole
            for future in futures:
                future.cancel()
    return ReplicateRun(results=_collect_results(futures))


def compute_max_workers(memory: float) -> int:
    """Return the number of workers whose replicates, of `memory` bytes each, fit in memory together."""
    usable = _USABLE_MEMORY_SHARE * get_memory_limit()
    if memory > usable:
        raise InputError(
            f"A replicate needs about {memory / 1e9:,.1f} GB of memory; the limit is {usable / 1e9:,.1f} GB.",
            [WayOut("a smaller `n`"), WayOut("a cluster (`scheduler`)")],
            limit=usable,
        )
    return max(1, int(usable / (memory + _IDLE_WORKER_BYTES)))


def get_memory_limit() -> int:
    """Return the bytes that this process and its children may use, on a machine, container or batch job."""
    return int(min([psutil.virtual_memory().total, *_iter_cgroup_limits(), *_iter_slurm_limits()]))


def _run_chunk[T](replicate: Replicate[T], seed: int, indices: range) -> list[T]:
    return [replicate(np.random.default_rng([seed, index])) for index in indices]


def _wait_for_results[T](futures: list[Future[list[T]]], remaining: int, pool: Executor) -> None:
    done = SimpleQueue[Future[list[T]]]()
    with executors.defer_interrupts():
        for future in futures:
            future.add_done_callback(done.put)
    with show_progress("Replicates", remaining) as advance:
        while remaining:
            try:
                future = done.get(timeout=_POLL_SECONDS)
            except Empty:
                if isinstance(pool, ManagedExecutor):
                    pool.check_workers()
            else:
                advance(finished := len(future.result()))
                remaining -= finished


def _collect_results[T](futures: list[Future[list[T]]]) -> list[T]:
    finished = (future for future in futures if future.done() and not future.cancelled())
    return [result for future in finished if not future.exception() for result in future.result()]


def _describe_interruption(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return CTRL_C
    if isinstance(error, CancelledError):
        return "The executor cancelled the remaining replicates."
    if isinstance(error, BrokenExecutor):
        return "A worker process died, most often for lack of memory. Use fewer `jobs`."
    return str(error)


def _iter_cgroup_limits() -> Iterator[int]:
    """Yield the limits of this process's control group and of its ancestors, in cgroup version 1 or 2."""
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        name, path = "memory.limit_in_bytes" if controllers else "memory.max", Path(group.lstrip("/"))
        for directory in (path, *path.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                yield int((_CGROUP_ROOT / controllers / directory / name).read_text())


def _iter_slurm_limits() -> Iterator[float]:
    """Yield the limits that SLURM may enforce by polling, with no control group. A limit of 0 means none."""
    for unit in ("NODE", "CPU", "GPU"):
        count = 1 if unit == "NODE" else _read_slurm_number(f"{unit}S_ON_NODE")
        if limit := 2**20 * _read_slurm_number(f"MEM_PER_{unit}") * count:
            yield limit


def _read_slurm_number(name: str) -> float:
    """Parse a count, or a size in MiB as sbatch accepts it: 4096 or 4G. Anything else is 0."""
    text = os.getenv(f"SLURM_{name}", "").strip().upper()
    match = re.fullmatch(r"(\d+(?:\.\d*)?) *(?:([KMGT])I?B?)?", text)
    return float(match[1]) * 1024.0 ** ("KMGT".index(match[2] or "M") - 1) if match else 0.0

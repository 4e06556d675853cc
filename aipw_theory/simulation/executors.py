"""The executors that this package manages: local worker processes, and a connection to a Dask cluster."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from multiprocessing import Pipe, resource_tracker
from pkgutil import resolve_name
from typing import Any

lazy from joblib.externals import loky

from aipw_theory import __version__
from aipw_theory.exceptions import InputError, NoAnswerError, import_extra

CONNECT_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 60  # for a cluster with no workers, or a scheduler that does not reply
_IDLE_TIMEOUT_SECONDS = 120  # how long local workers wait for another call
# With one BLAS thread each, the workers' results do not depend on their number.
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
# glibc otherwise returns each replicate's arrays to the system, and page-faults them in again for the next.
_MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}

_logger = logging.getLogger(__name__)
_idle_pools: dict[tuple[int, int], _LocalPool] = {}  # by process id and size; a fork cannot use its parent's


class WorkersLostError(Exception):
    """The remaining replicates cannot run, for the reason in the message."""


class ManagedExecutor(Executor):
    """An executor that this package starts and stops."""

    def check_workers(self) -> None:
        """Raise WorkersLostError if no task can finish. Most faults reach the futures without this check."""


class _LocalPool(ManagedExecutor):
    """loky's processes, which never import the user's script."""

    def __init__(self, max_workers: int) -> None:
        self._max_workers, self._start_lock = max_workers, threading.Lock()
        self._executor: Any = None  # started by the first task, since many calls have none
        self.pending: set[Future[Any]] = set()

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Queue a task."""
        with defer_interrupts(), self._start_lock:
            if self._executor is None:
                self._start_workers()
            future = self._executor.submit(function, *args, **kwargs)
            self.pending.add(future)
            future.add_done_callback(self.pending.discard)
        return future

    def is_responsive(self) -> bool:
        """Return False if a worker was killed since the last call."""
        try:
            with defer_interrupts():
                return self._executor is None or self._start_workers().result()
        except BrokenExecutor:
            return False

    def stop_workers(self) -> None:
        """End the workers now, without waiting for queued replicates."""
        if self._executor is not None:
            self._shutdown_pipe.send(None)  # loky's own kill_workers prints a traceback if tasks are queued
            self._executor.shutdown()

    def _start_workers(self) -> Future[bool]:
        """Start missing workers in a new thread, so that the caller's signal mask does not change."""
        with ThreadPoolExecutor(1) as starter:
            return starter.submit(self._submit_empty_task).result()

    def _submit_empty_task(self) -> Future[bool]:
        if self._executor is None:
            reader, self._shutdown_pipe = Pipe(duplex=False)
            self._executor = loky.ProcessPoolExecutor(
                min(self._max_workers, loky.cpu_count()),  # within a CPU quota and Windows's limit
                timeout=_IDLE_TIMEOUT_SECONDS,
                context=loky.backend.get_context("loky"),
                initializer=_initialize_worker,
                initargs=(reader,),
                env=_SINGLE_THREAD_ENVIRONMENT | _MALLOC_ENVIRONMENT,
            )
        # Workers inherit this thread's signal mask, which protects them until `_initialize_worker` runs.
        if hasattr(signal, "pthread_sigmask"):  # not on Windows
            resource_tracker.ensure_running()  # loky would start it later, and starting it clears the mask
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        return self._executor.submit(bool, 1)


class _DaskExecutor(ManagedExecutor):
    """A Dask client that reports the loss of its scheduler or its workers."""

    def __init__(self, client: Any, address: str, killed_worker_error: type[Exception]) -> None:
        self._client, self._killed_worker_error = client, killed_worker_error
        self._name = f"The Dask scheduler at {address}"
        self._tasks: set[Any] = set()  # Dask cancels a task that has no reference
        self._priorities = count(0, -1)  # first in, first out
        self.empty_since: float | None = None  # the time from which the cluster has had no workers

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Queue a task."""
        if self._client.status != "running":
            raise WorkersLostError(f"{self._name} was lost.")
        future = Future[T]()
        task = self._client.submit(function, *args, pure=False, priority=next(self._priorities), **kwargs)
        self._tasks.add(task)
        self._client.loop.add_callback(self._fetch_result, future, task)
        return future

    def check_workers(self) -> None:
        """Raise WorkersLostError if the scheduler is gone, or has had no workers for the timeout."""
        try:
            threads = self._client.nthreads(callback_timeout=WORKER_TIMEOUT_SECONDS)
        except (OSError, AttributeError) as error:  # a client that lost its scheduler holds None for it
            raise WorkersLostError(f"{self._name} was lost.") from error
        if threads:
            self.empty_since = None
        elif self.empty_since is None:
            self.empty_since = time.monotonic()
            _logger.warning("%s has no workers. Waiting %s s for one.", self._name, WORKER_TIMEOUT_SECONDS)
        elif time.monotonic() - self.empty_since > WORKER_TIMEOUT_SECONDS:
            raise WorkersLostError(f"{self._name} has no workers. Start some with dask worker.")

    async def _fetch_result(self, future: Future[Any], task: Any) -> None:
        """Fetch the result of `task` immediately, so that it outlives its worker.

        Dask's done callbacks share one thread in a process, which one lost result would block permanently.
        """
        try:
            future.set_result(await self._client.gather(task, asynchronous=True))
        except self._killed_worker_error:
            cause = "A task was killed with each Dask worker that ran it, most often for lack of memory."
            future.set_exception(WorkersLostError(cause))
        except CancelledError, OSError:
            future.set_exception(WorkersLostError(f"{self._name} was lost, or cancelled the replicates."))
        except Exception as error:
            future.set_exception(error)
        self._tasks.discard(task)


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Deliver Ctrl-C after the block. Inside a queue or a future, it could leave a lock held permanently."""
    handler, received = signal.getsignal(signal.SIGINT), list[int]()
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # Only a Python handler raises KeyboardInterrupt, and only in the main thread.
        return
    signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def open_local_pool(max_workers: int) -> Iterator[Executor]:
    """Yield up to `max_workers` processes for this caller alone. The next call reuses them if idle."""
    worker_count = min(max_workers, os.process_cpu_count() or 1)
    key = (os.getpid(), worker_count)
    pool = _idle_pools.pop(key, None)
    if pool is None or not pool.is_responsive():
        pool = _LocalPool(worker_count)
    try:
        yield pool
    finally:
        with defer_interrupts():
            is_busy = any(not future.done() for future in pool.pending.copy())
            if is_busy or _idle_pools.setdefault(key, pool) is not pool:
                pool.stop_workers()


@contextmanager
def connect_dask_cluster(address: str) -> Iterator[Executor]:
    """Yield the cluster whose scheduler is at `address`, once it has a worker."""
    distributed = import_extra("distributed", "dask")
    if not isinstance(address, str) or not address:
        raise InputError(f"`scheduler` must be an address such as tcp://host:8786; got {address!r:.60}.")
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Start one, or omit `scheduler`."
        ) from error
    try:
        cluster = _DaskExecutor(client, address, distributed.KilledWorker)
        cluster.check_workers()
        while cluster.empty_since is not None:
            time.sleep(0.2)
            cluster.check_workers()
        _check_cluster_version(client, address)
        yield cluster
    except WorkersLostError as error:
        raise NoAnswerError(str(error)) from error
    finally:
        client.close()


def _check_cluster_version(client: Any, address: str) -> None:
    """Require this package's version on the workers, and on the scheduler, which also unpickles each task."""
    name = "aipw_theory:__version__"
    try:
        versions = {client.run_on_scheduler(resolve_name, name), *client.run(resolve_name, name).values()}
    except ImportError:
        versions = set()
    if versions != {__version__}:
        raise InputError(
            f"Install aipw-theory {__version__} on the Dask scheduler at {address} and its workers."
        )


def _initialize_worker(shutdown_pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the process group, but is for the parent
    threading.Thread(target=_exit_on_shutdown, args=(shutdown_pipe,), daemon=True).start()


def _exit_on_shutdown(shutdown_pipe: Any) -> None:
    """Exit when the parent writes to `shutdown_pipe`, or closes it by being killed."""
    try:
        shutdown_pipe.poll(None)
    finally:
        os._exit(1)

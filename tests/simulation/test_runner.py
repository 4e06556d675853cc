import json
import os
import re
import select
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from joblib.externals import loky

from aipw_theory.exceptions import InputError, NoAnswerError
from aipw_theory.simulation import runner
from aipw_theory.simulation.runner import open_executor, run_replicates

PRELUDE = (
    "import os, sys, time; sys.path.insert(0, os.getcwd())\n"
    "from aipw_theory.simulation.runner import open_executor, run_replicates\n"
)


def draw_uniform(rng):
    return rng.random()


def list_draws(count, seed):
    return [np.random.default_rng([seed, number]).random() for number in range(count)]


def exit_at_value(value, rng):
    uniform = rng.random()
    if uniform == value:
        time.sleep(0.3)  # for the earlier results to be collected
        os._exit(1)
    return uniform


def run_locally(seed, jobs=None, replicate=draw_uniform):
    with open_executor(jobs) as pool:
        return run_replicates(replicate, 60, seed, pool)


def count_blas_threads(_):
    from threadpoolctl import threadpool_info

    return max(library["num_threads"] for library in threadpool_info())


@pytest.mark.slow
def test_workers_use_one_blas_thread(pool):
    assert run_replicates(count_blas_threads, 4, 0, pool).results == [1] * 4


@pytest.mark.slow
def test_pools_are_independent_across_threads():
    before = dict(os.environ), sys.modules["__main__"]
    with ThreadPoolExecutor(3) as threads:
        runs = list(threads.map(run_locally, range(6), [1, 2] * 3))
    assert [run.results for run in runs] == [list_draws(60, seed) for seed in range(6)]
    assert (dict(os.environ), sys.modules["__main__"]) == before


@pytest.mark.slow
def test_pool_reuses_live_workers():
    def get_worker_pid():
        return set(run_locally(0, 1, lambda _: os.getpid()).results).pop()

    first = get_worker_pid()
    assert get_worker_pid() == first != os.getpid()
    process = psutil.Process(first)
    process.kill()
    while process.is_running():
        time.sleep(0.05)
    assert get_worker_pid() != first


@pytest.mark.slow
def test_run_keeps_results_after_worker_death():
    expected = list_draws(60, 0)
    run = run_locally(0, 1, partial(exit_at_value, expected[40]))
    assert run.results == expected[:40]
    assert "worker process died" in run.stopped_by
    with pytest.raises(NoAnswerError, match=r"No replicate finished.*died"):
        run_locally(0, 1, partial(exit_at_value, expected[0]))


@pytest.mark.slow
def test_workers_never_run_the_main_script(python, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"{PRELUDE}import psutil; from joblib.externals import loky\n"
        "from aipw_theory.simulation import runner\n"
        "loky.cpu_count = os.process_cpu_count = lambda: 32; runner.get_memory_limit = lambda: 2**40\n"
        "print('ran')\n"
        "with open_executor() as pool:\n"
        "    print(len(run_replicates(lambda rng: rng.random(), 500, 0, pool).results))\n"
        "    print(len(psutil.Process().children()) >= 32)\n"
    )
    finished = python(str(script))
    assert (finished.stdout, finished.stderr) == ("ran\n500\nTrue\n", "")


@pytest.mark.slow
def test_pool_size_follows_process_cpu_count(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)

    def get_pid(_):
        time.sleep(0.005)  # long enough for a second worker to take tasks
        return os.getpid()

    assert len(set(run_locally(0, 2, get_pid).results)) == 1


def test_pool_has_at_most_61_workers_on_windows(monkeypatch):
    class Started(Exception):
        pass

    def start_executor(count, **_):
        raise Started(count)

    monkeypatch.setattr(loky, "ProcessPoolExecutor", start_executor)
    monkeypatch.setattr(runner, "get_memory_limit", lambda: 2**40)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 128)
    monkeypatch.setattr(loky.backend.context, "_cpu_count_user", lambda count: count)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(Started, match=r"^61$"), open_executor(100) as pool:
        pool.submit(int)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL"])
@pytest.mark.slow
def test_workers_exit_with_parent(ending):
    code = (
        f"{PRELUDE}with open_executor() as pool:\n"
        "    print(run_replicates(lambda _: 1, 1, 0, pool).results, flush=True)\n"
        "    run_replicates(lambda _: time.sleep(600), 10, 0, pool)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
    ) as process:
        assert process.stdout.readline() == b"[1]\n"
        assert psutil.Process(process.pid).children()
        process.send_signal(getattr(signal, ending))
        # Every child holds the pipe, so it closes only when they are all gone.
        assert process.communicate(timeout=60)[0] == b""


@contextmanager
def start_command(arguments):
    """Start a command in its own process group, with a terminal as its standard error."""
    reader, terminal = os.openpty()
    process = psutil.Popen(
        [sys.executable, "-m", "aipw_theory", *arguments.split(), "--jobs=2"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        text=True,
        cwd=Path(__file__).parents[2],
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )

    def read_terminal(wait=0):
        text = b""
        while select.select([reader], [], [], 0 if text else wait)[0]:
            text += os.read(reader, 4096)
        return text.decode()

    try:
        yield process, read_terminal
    finally:
        process.poll() is None and process.kill()
        os.close(reader), os.close(terminal)


def list_workers(process):
    return [child for child in process.children() if "--process-name" in child.cmdline()]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(
    ("arguments", "ctrl_c", "status"),
    [
        ("simulate --n 300 --p 10 --gamma 1 --folds 3 --replicates 20000", False, 1),
        ("simulate --n 300 --p 10 --gamma 1 --folds 3 --replicates 20000", True, 130),
        ("dependent simulate --n 60 --trees 2 --replicates 99", False, 1),
    ],
)
@pytest.mark.slow
def test_interrupted_run_prints_report_and_fails(arguments, ctrl_c, status):
    with start_command(f"{arguments} --json") as (process, read_terminal):
        while not re.search(r" [1-9]\d*/\d", read_terminal(wait=1)):
            assert process.poll() is None
        os.killpg(process.pid, signal.SIGINT) if ctrl_c else list_workers(process)[0].kill()
        report = json.loads(process.communicate(timeout=60)[0])
        assert (process.returncode, report["interrupted"]) == (status, True)
        assert f"incomplete: the report covers {report['replicates']:,} replicates" in read_terminal()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("delay", [0, 0.05])
@pytest.mark.slow
def test_ctrl_c_during_startup_prints_no_traceback(delay):
    with start_command("simulate --n 300 --p 10 --gamma 1 --replicates 20000") as (process, read_terminal):
        while not list_workers(process):
            assert process.poll() is None
            time.sleep(0.002)
        time.sleep(delay)
        os.killpg(process.pid, signal.SIGINT)
        printed = process.communicate(timeout=60)[0] + read_terminal()
        assert process.returncode == 130
        assert "Traceback" not in printed
        assert "Fatal" not in printed


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.slow
def test_ctrl_c_inside_queue_lock_does_not_deadlock(python):
    code = (
        f"{PRELUDE}import queue, signal, threading\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "enter = threading.Condition.__enter__\n"
        "def enter_and_interrupt(self):\n"
        "    enter(self)\n"
        "    is_put = sys._getframe(1).f_code is queue.Queue.put.__code__\n"
        "    if is_put and threading.current_thread() is threading.main_thread():\n"
        "        signal.raise_signal(signal.SIGINT)\n"
        "threading.Condition.__enter__ = enter_and_interrupt\n"
        "signal.alarm(60)\n"
        "try:\n"
        "    with open_executor(1) as pool:\n"
        "        run_replicates(lambda _: time.sleep(600), 10, 0, pool)\n"
        "except KeyboardInterrupt:\n"
        "    print('interrupted')"
    )
    assert python("-c", code).stdout == "interrupted\n"


@pytest.fixture
def limits(monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(runner, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    for name in ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU", "CPUS_ON_NODE", "GPUS_ON_NODE"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)
    return tmp_path


@pytest.mark.parametrize(
    "files",
    [
        {"membership": "0::/", "memory.max": "1000000000\n"},
        {"membership": "0::/job/step", "job/memory.max": "1000000000", "job/step/memory.max": "max"},
        {"membership": "5:cpu:/\n4:memory:/job\n0::/", "memory/job/memory.limit_in_bytes": "1000000000"},
        {"membership": "4:memory:/docker/outside", "memory/memory.limit_in_bytes": "1000000000"},
    ],
)
def test_memory_limit_follows_control_group(limits, files):
    for name, text in files.items():
        (limits / name).parent.mkdir(parents=True, exist_ok=True)
        (limits / name).write_text(text)
    assert runner.compute_max_workers(2.5e8) == 2
    with pytest.raises(InputError, match=r"0\.8 GB.*0\.7 GB"), open_executor(memory=8e8):
        pass


@pytest.mark.parametrize(
    "job",
    [
        *(
            {"MEM_PER_NODE": size}
            for size in (1024, "1G", "1gb", "1GiB", " 1024M ", "1048576K", "0.0009765625T")
        ),
        {"MEM_PER_CPU": 256, "CPUS_ON_NODE": 4},
        {"MEM_PER_CPU": "0.5G", "CPUS_ON_NODE": 2, "MEM_PER_NODE": "all"},
        {"MEM_PER_GPU": "512M", "GPUS_ON_NODE": 2},
    ],
)
def test_memory_limit_follows_slurm(limits, monkeypatch, job):
    assert runner.get_memory_limit() == psutil.virtual_memory().total
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert runner.get_memory_limit() == 2**30


@pytest.mark.parametrize("value", ["", "0", "0G", "-1", "lots", "4X", "nan", "1,5G", "9" * 400])
def test_memory_limit_ignores_invalid_slurm_values(limits, monkeypatch, value):
    for name in ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU", "CPUS_ON_NODE"):
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert runner.get_memory_limit() == psutil.virtual_memory().total

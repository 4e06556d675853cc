"""Faults of a Dask cluster, which each test starts on the loopback interface."""

import json
import os
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from aipw_theory.exceptions import InputError, NoAnswerError
from aipw_theory.simulation import executors
from aipw_theory.simulation.runner import open_executor, run_replicates
from tests.simulation.test_runner import draw_uniform, exit_at_value, list_draws

pytestmark = pytest.mark.slow

EXPECTED = list_draws(40, 0)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "WORKER_TIMEOUT_SECONDS", 3)
    monkeypatch.setattr(executors, "CONNECT_TIMEOUT_SECONDS", 3)
    file, started = tmp_path / "scheduler.json", []
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1",
    }

    def start_process(program, *options):
        common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *common, *options]
        started.append(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL, cwd=tmp_path))
        return started[-1]

    def add_workers(count):
        from distributed import Client

        added = [start_process("worker", address, "--no-nanny", "--nthreads", "1") for _ in range(count)]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(count, timeout=120)
        return added

    try:
        scheduler = start_process("scheduler", "--port", "0", "--scheduler-file", str(file))
        while scheduler.poll() is None and not (file.exists() and file.read_text().endswith("}")):
            time.sleep(0.05)
        address = json.loads(file.read_text())["address"]
        yield SimpleNamespace(address=address, scheduler=scheduler, add_workers=add_workers)
    finally:
        for process in started:
            process.kill()
            process.wait()


def run_on_cluster(cluster, replicate):
    with open_executor(scheduler=cluster.address) as pool:
        return run_replicates(replicate, 40, 0, pool)


def assert_partial(run, cause):
    assert cause in run.stopped_by
    assert 0 < len(run.results) < 40
    assert set(run.results) < set(EXPECTED)


def test_cluster_reports_missing_and_lost_workers(cluster, caplog):
    with pytest.raises(NoAnswerError, match="has no workers"):
        run_on_cluster(cluster, draw_uniform)
    assert "Waiting 3 s" in caplog.text
    cluster.add_workers(1)
    assert run_on_cluster(cluster, draw_uniform).results == EXPECTED
    assert_partial(run_on_cluster(cluster, partial(exit_at_value, EXPECTED[20])), "has no workers")
    cluster.add_workers(1)
    assert run_on_cluster(cluster, draw_uniform).results == EXPECTED


def test_cluster_rejects_other_version_and_survives_fatal_task(cluster, monkeypatch):
    cluster.add_workers(2)
    with monkeypatch.context() as patch:
        patch.setattr(executors, "__version__", "99")
        with pytest.raises(InputError, match="Install aipw-theory 99"):
            run_on_cluster(cluster, draw_uniform)
    assert_partial(run_on_cluster(cluster, partial(exit_at_value, EXPECTED[20])), "A task was killed")


def wait_at_value(value, flag, rng):
    uniform = rng.random()
    if uniform == value:
        time.sleep(1)  # for the earlier results to be collected
        flag.touch()
        time.sleep(600)
    return uniform


def test_cluster_keeps_results_after_losing_scheduler(cluster, tmp_path):
    def stop_scheduler():
        while not (tmp_path / "flag").exists():
            time.sleep(0.05)
        cluster.scheduler.kill()

    cluster.add_workers(1)
    threading.Thread(target=stop_scheduler, daemon=True).start()
    assert_partial(
        run_on_cluster(cluster, partial(wait_at_value, EXPECTED[20], tmp_path / "flag")), "was lost"
    )

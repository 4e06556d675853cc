"""`explore` as a program."""

import asyncio
import os
import signal
import socket
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import aipw_theory as at
from aipw_theory.web.app import BackgroundWorker
from benchmarks.browser import serve_page

pytestmark = pytest.mark.slow


def test_server_is_local_and_rejects_busy_port(address, run):
    local = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert local.open(address).status == 200
    with pytest.raises(urllib.error.HTTPError, match="400"):
        local.open(urllib.request.Request(address, headers={"Host": "example.org"}))
    port = urlsplit(address).port
    listening = [item.laddr.ip for item in psutil.net_connections() if item.laddr.port == port]
    assert set(listening) == {"127.0.0.1"}
    busy = run(f"explore --no-browser --port {port}")
    assert (busy.exit_code, "--port 0" in busy.stderr) == (2, True)


def test_websocket_accepts_only_same_origin(address):
    server = urlsplit(address)

    def open_websocket(origin):
        own = socket.create_connection((server.hostname, server.port))
        return connect(f"ws://{server.netloc}/websocket/", sock=own, origin=origin)

    with open_websocket(f"http://{server.netloc}") as websocket:
        assert "sessionId" in websocket.recv(timeout=30)
    for origin in (
        "http://elsewhere.invalid",
        "http://127.0.0.1:1",
        f"http://{server.netloc}.invalid",
        "null",
    ):
        with pytest.raises(InvalidStatus, match="403"):
            open_websocket(origin)


def test_explore_opens_browser_at_its_url(address, opener):
    noted, deadline = opener.with_suffix(".txt"), time.monotonic() + 30
    while not (noted.exists() and noted.read_text()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert noted.read_text() == f"{address}\n"


def test_answer_does_not_wait_for_workers_and_killed_worker_restarts(page, server):
    page.goto("/")
    for part in ("answer", "calls", "schemes", "advice", "inflation"):  # A first task sets a priority.
        expect(page.locator(f"#{part}")).to_have_attribute("aria-busy", "false")
    parent = psutil.Process(server[1].pid)
    workers = [child for child in parent.children() if child.nice() > parent.nice()]
    assert len(workers) == 3
    try:
        for worker in workers:
            worker.suspend()
        for rows in (20_000, 40_000):
            page.locator("[name=n]").fill(str(rows))
            error = at.variance(n=rows, p=700, gamma=0.1).std_error
            expect(page.locator("#answer strong").first).to_have_text(f"{error:.3g}")
            page.wait_for_url(f"**n={rows}**")
        expect(page.locator("#schemes")).to_have_attribute("aria-busy", "true")
    finally:
        for worker in workers:
            worker.kill()
    expect(page.locator("#schemes .own")).to_contain_text(f"{error:.4g}")


def run_endless_task(started_path):
    """Call this package's code in a loop, as a slow part does."""
    started_path.touch()
    while True:
        at.variance(kappa=[0.1] * 3, gamma=1)


def test_changed_input_interrupts_the_running_task(tmp_path):
    async def cancel_and_run(worker):
        process_id, started_path = await worker.run_function(os.getpid), tmp_path / "started"
        task = asyncio.create_task(worker.run_function(run_endless_task, started_path))
        async with asyncio.timeout(60):
            while not (started_path.exists() or task.done()):
                await asyncio.sleep(0.01)
            assert task.cancel()
            assert await worker.run_function(os.getpid) == process_id

    with ExitStack() as stack, ThreadPoolExecutor(1) as thread:  # Playwright has this thread's event loop.
        thread.submit(asyncio.run, cancel_and_run(BackgroundWorker(stack, "calls", niceness=0))).result()


def test_explore_shows_its_options_and_reports_shutdown(page):
    with serve_page("--like", "doubleml") as (url, process):
        page.goto(url)
        expect(page.locator("#calls")).to_contain_text("--like doubleml")
        expect(page.locator("#stopped")).to_be_hidden()
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=30), process.returncode) == (("", ""), 0)
        expect(page.locator("#stopped")).to_be_in_viewport()

"""The page in a real browser, for its tests and its benchmark."""

import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
# pytest's filters do not reach the server's process or its workers.
_WARNING_FILTERS = "error::DeprecationWarning,error::PendingDeprecationWarning,error::FutureWarning"
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@contextmanager
def serve_page(*words: str, opener: Path | None = None) -> Iterator[tuple[str, subprocess.Popen]]:
    """Yield the address of `aipw-theory explore` on a free port, and its process.

    It opens no browser, unless given a program as the `opener`.
    """
    opening = [] if opener else ["--no-browser"]
    with subprocess.Popen(
        [sys.executable, "-m", "aipw_theory", "explore", "--port", "0", *opening, *words],
        env={
            **os.environ,
            "PYTHONWARNINGS": _WARNING_FILTERS,
            **({"BROWSER": str(opener)} if opener else {}),
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=Path(__file__).parent.parent,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline() or process.stderr.read())[0], process
        finally:
            process.kill()


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    """Launch the system's Chromium, headless."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE)

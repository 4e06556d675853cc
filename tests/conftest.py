import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from aipw_theory.cli import main
from aipw_theory.simulation.runner import open_executor


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Each core runs tests of its own, so the numerical libraries' threads would only be in the way."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


@pytest.fixture(scope="session")
def pool():
    with open_executor() as executor:
        yield executor


@pytest.fixture
def run():
    """Run a command line in this process."""

    def run_command(*fragments):
        arguments = [
            part
            for fragment in fragments
            for part in (fragment.split() if isinstance(fragment, str) else [str(fragment)])
        ]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return run_command


@pytest.fixture
def run_json(run):
    def run_command(*fragments):
        result = run(*fragments, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout, parse_constant=pytest.fail)

    return run_command


@pytest.fixture
def python():
    """Run a new interpreter in the project's root."""

    def run_python(*arguments, **options):
        root = Path(__file__).parent.parent
        return subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, cwd=root, **options
        )

    return run_python

import math
import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aipw_theory as at
from benchmarks.validation.limits import CONFOUNDED, DESIGNS, SPARSE_DESIGNS, WIDER_DESIGNS

pytestmark = pytest.mark.slow

SMALL = dict(n=300, p=12, gamma=0.5, folds=3, replicates=12, seed=5)
NESTED = at.Scheme(
    [3, 3, 4], [([0], [0, 1], [1, 2], 0.5), ([0, 1, 2], [2, 1], [0, 1], 0.3), ([0, 1], [0, 2], [2], 0.2)]
)


@pytest.mark.parametrize(
    "design",
    [
        *(DESIGNS[i][1] for i in (2, 6, 9, 10, 12, 14, 16, 22, 23)),
        dict(p_over_n=0.05, gamma=0.7, ridge=0.03, clip=0.1, intercept=0.3, effect_sd=1, scheme=NESTED),
    ],
    ids=str,
)
def test_simulate_matches_theory(design, pool):
    run = at.simulate(n=2400, replicates=30, executor=pool, **design)
    # The term in 1/n is up to 1.5% for these designs at this n (docs/evidence/calculator.md).
    assert abs(run.variance - run.theory) < 0.015 * run.theory + 3 * run.std_error
    assert run.std_error < 0.01 * run.theory
    assert run.plug_in_variance == pytest.approx(run.theory_plug_in_variance, rel=0.05)


@pytest.mark.validation
@pytest.mark.parametrize("design", [WIDER_DESIGNS[i][1] for i in (0, 3, 4, 6, 7, 9)], ids=str)
def test_simulate_matches_theory_on_wider_designs(design, pool):
    run = at.simulate(n=min(2400, round(360 / design["p_over_n"])), replicates=30, executor=pool, **design)
    # The term in 1/n is up to 2% for these designs at this n (docs/evidence/calculator.md).
    assert abs(run.variance - run.theory) < 0.02 * run.theory + 3 * run.std_error
    assert abs(run.bias - run.theory_bias) <= 0.02 * abs(run.theory_bias) + 3 * run.bias_std_error + 1e-12
    assert run.std_error < 0.03 * run.theory


@pytest.mark.validation
@pytest.mark.parametrize(
    "options",
    [
        dict(p=12, sigma1=2),
        dict(p=12, outcome_model="pooled", estimand="atc", outcome_sd=50),
        dict(p=2, estimand="att", covariates="genotype", intercept=-1),
        dict(p=1, estimand="att"),
        dict(p=20, correlation=0.8, outcome_ridge=1, outcome_sd=5, confounding=0.8),
    ],
    ids=str,
)
def test_simulate_exact_moments_match_raw_estimates(options, pool):
    run = at.simulate(
        n=200, gamma=1, folds=2, ridge=0.2, effect_sd=3, **options, replicates=1200, executor=pool
    )
    assert abs(run.variance - run.spread_variance) < 3 * run.spread_std_error
    assert abs(run.errors.mean() - math.sqrt(200) * run.bias) < 3 * math.sqrt(run.variance / 1200)
    assert run.std_error < run.spread_std_error
    assert ("The estimate is biased" in str(run)) == ("outcome_ridge" in options) == (run.bias != 0)


def test_simulate_tunes_penalty_on_each_data_set(pool):
    options = dict(n=300, p=30, gamma=1, scheme="none", replicates=10, executor=pool)
    chosen = at.simulate(ridge="auto", **options)
    fixed = at.simulate(ridge=chosen.ridge, **options)
    assert chosen.ridge_is_auto
    assert chosen.theory == pytest.approx(fixed.theory)
    assert 1e-3 < np.abs(chosen.errors - fixed.errors).max() < 0.5


@pytest.mark.parametrize("scale", [1e-90, 1e90])
def test_simulate_scales_with_outcome_units(scale, pool):
    def simulate_in_unit(unit):
        sizes = dict.fromkeys(("sigma0", "sigma1", "effect_sd", "outcome_sd"), unit)
        options = SMALL | dict(replicates=30, outcome_ridge=0.2, confounding=0.5)
        result = at.simulate(**options, **sizes, executor=pool)
        return result.variance / unit**2, result.std_error / unit**2, result.bias / unit

    assert simulate_in_unit(scale) == pytest.approx(simulate_in_unit(1), rel=1e-6)


def test_simulate_seed_is_independent_of_executor():
    one, two = (at.simulate(**SMALL, jobs=jobs) for jobs in (1, 2))
    assert one == two
    with ThreadPoolExecutor(2) as threads:
        assert at.simulate(**SMALL, executor=threads).errors == pytest.approx(one.errors, rel=1e-9)
        assert at.simulate(**SMALL | dict(seed=6), executor=threads).variance != one.variance


def test_simulate_matches_on_dask_cluster(run_json, pool):
    from distributed import LocalCluster

    with LocalCluster(host="127.0.0.1", n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster:
        options = " ".join(f"--{name} {value}" for name, value in SMALL.items())
        result = run_json("simulate", options, "--scheduler", cluster.scheduler_address)
    assert result["errors"] == pytest.approx(at.simulate(**SMALL, executor=pool).errors, rel=1e-9)


def test_simulate_needs_no_main_guard(python, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, sys; sys.path.insert(0, os.getcwd()); before = dict(os.environ)\n"
        f"import aipw_theory as at; print(at.simulate(**{SMALL}).replicates, before == os.environ)"
    )
    finished = python(str(script))
    assert (finished.stdout, finished.stderr) == ("12 True\n", "")


def test_simulate_counts_failed_replicates(pool):
    run = at.simulate(n=120, p=16, gamma=1, replicates=60, clip=0.05, executor=pool)
    assert run.separated > 0
    assert run.singular > 0
    assert run.separated + run.singular + len(run.errors) == run.replicates == 60
    assert f"No estimate in {run.separated + run.singular} replicates" in str(run)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_simulate_shows_progress_and_reports_after_ctrl_c():
    reader, terminal = os.openpty()
    arguments = "-m aipw_theory simulate --n 600 --p 20 --gamma 1 --folds 3 --replicates 100000"
    process = subprocess.Popen(
        [sys.executable, *arguments.split()],
        stdout=subprocess.PIPE,
        stderr=terminal,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    output = b""
    while b"  50/100000" not in output and select.select([reader], [], [], 120)[0]:
        output += os.read(reader, 4096)
    os.killpg(process.pid, signal.SIGINT)
    report = process.communicate(timeout=60)[0]
    while select.select([reader], [], [], 0)[0]:
        output += os.read(reader, 4096)
    os.close(reader), os.close(terminal)
    assert "Interrupted after" in report
    assert "Ctrl-C" in report
    assert b"Traceback" not in output


def test_simulate_reports_stable_variance_near_separation(pool):
    options = dict(n=200, p=5, gamma=0.5)
    runs = [at.simulate(**options, seed=seed, executor=pool) for seed in range(4)]
    floor = at.variance(**options, scheme="none", ridge=math.inf).variance
    stable = [run.stable_variance for run in runs]
    assert np.ptp(stable) < min(4 * np.mean([run.stable_std_error for run in runs]), min(stable) / 2)
    for run in runs:
        assert run.variance > floor
        assert run.std_error <= run.plain_std_error
        assert "middle 95%" in str(run).split("truth):\n")[1].splitlines()[0]


@pytest.mark.parametrize(("n", "design"), [SPARSE_DESIGNS[i] for i in (0, 2, 6, 8, 9, 13, 15)], ids=str)
def test_simulate_matches_theory_for_lasso_and_partially_linear(n, design, pool):
    run = at.simulate(n=n, replicates=120, executor=pool, **CONFOUNDED | design)
    # The term in 1/n is up to 6% for these designs at this n (docs/evidence/calculator.md).
    assert abs(run.variance - run.theory) < 0.06 * run.theory + 3 * run.std_error
    assert abs(run.bias - run.theory_bias) <= 0.04 * abs(run.theory_bias) + 3 * run.bias_std_error + 1e-12
    assert run.std_error < 0.07 * run.theory
    assert run.plug_in_variance == pytest.approx(
        run.theory_plug_in_variance, rel=0.06 + 3 * 0.02
    )  # its own noise


@pytest.mark.parametrize(("ratio", "published"), [(0.1, 0.939), (0.2, 0.919), (0.3, 0.904), (0.4, 0.884)])
def test_simulate_matches_published_coverage(ratio, published, pool):
    """Cattaneo, Jansson and Newey (JASA 2018), supplement, Table 2, HC0, with dummies as covariates."""
    design = dict(n=700, p_over_n=ratio, gamma=0, treatment_sd=1, score="partially-linear", scheme="none")
    run = at.simulate(**design, replicates=25, executor=pool)
    simulated = math.erf(1.96 * math.sqrt(run.plug_in_variance / run.variance / 2))
    assert [at.variance(**design).plug_in_coverage, simulated] == pytest.approx([published] * 2, abs=0.015)

import dataclasses
import inspect
import os
import re
import subprocess
import sys

import click
import pytest

import aipw_theory as at
from aipw_theory.cli import main
from aipw_theory.model.options import DESIGN_OPTIONS
from aipw_theory.report.option_syntax import render_for_command_line

DESIGN = "--kappa 0.2 --gamma 1"


def list_commands(group=main, arguments=()):
    yield arguments
    for name, command in group.commands.items():
        yield from (
            list_commands(command, (*arguments, name))
            if isinstance(command, click.Group)
            else [(*arguments, name)]
        )


def test_variance_report_fits_one_screen(run):
    report = run("variance --kappa 0.21 --gamma 0.1").stdout
    for text in (
        "29.189128",
        "4.010025",
        "-22.181721",
        "p/n = 0.07",
        "kappa = 0.21",
        "sqrt(n) * (estimate - truth)",
        "53.2%",
    ):
        assert text in report
    assert len(report.splitlines()) <= 24
    assert max(map(len, report.splitlines())) <= 100


@pytest.mark.parametrize(
    ("arguments", "call"),
    [
        ("threshold --gamma 1 --treated-share 0.2", lambda: at.threshold(gamma=1, treated_share=0.2)),
        (f"fixed-point {DESIGN} --ridge inf", lambda: at.fixed_point(kappa=0.2, gamma=1, ridge=float("inf"))),
        (
            f"variance {DESIGN} --fold-sizes 3,4,5 --normalize",
            lambda: at.variance(kappa=0.2, gamma=1, fold_sizes=[3, 4, 5], normalize=True),
        ),
        (
            f"variance {DESIGN} --intercept 0.2 --no-fit-intercept",
            lambda: at.variance(kappa=0.2, gamma=1, intercept=0.2, fit_intercept=False),
        ),
        ("compare --p 300 --n 1000 --gamma 1", lambda: at.compare(p=300, n=1000, gamma=1)),
        (f"tune {DESIGN} --folds 5", lambda: at.tune(kappa=0.2, gamma=1, folds=5)),
        (f"phase-diagram {DESIGN}", lambda: at.phase_diagram(kappa=0.2, gamma=1)),
        ("curve --kappa 0.1:0.6:3 --gamma 1,2", lambda: at.curve(kappa=[0.1, 0.35, 0.6], gamma=(1, 2))),
        ("plan --n 9000 --p 9 --effect 0.1 --gamma 1", lambda: at.plan(n=9000, p=9, effect=0.1, gamma=1)),
        ("dependent folds --n 500 --degree 3 --p 9", lambda: at.dependent.folds(n=500, degree=3, p=9)),
    ],
)
def test_command_prints_what_its_function_returns(run, run_json, arguments, call):
    result, printed = call(), run_json(arguments)
    assert printed == result.to_dict()
    assert list(printed) == [field.name for field in dataclasses.fields(result)]
    known, typed = {*DESIGN_OPTIONS, "finite", "nonlinearity"}, re.findall(r"--(\w+)", arguments)
    assert run(arguments).stdout == render_for_command_line(result.report, known, typed) + "\n"


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("variance --kappa -1 --gamma 1", 2, "kappa must be at least 1e-12"),
        ("variance --kappa nan --gamma 1", 2, "kappa must be a finite number"),
        ("variance --kappa x --gamma 1", 2, "--kappa"),
        ("variance --kappa 0.1", 2, "Give --gamma"),
        ("variance --p 10 --gamma 1", 2, "--p with --n"),
        ("variance --kappa 0.1 --gamma 99", 2, "at most 50"),
        (f"variance {DESIGN} --bogus", 2, "--bogus"),
        (f"variance {DESIGN} --p-over-n 0.1", 2, "--kappa and --p-over-n conflict"),
        (f"variance {DESIGN} --intercept 1 --treated-share 0.3", 2, "conflict"),
        (f"variance {DESIGN} --intercept 30", 2, "less than 0.001 of the rows"),
        (f"variance {DESIGN} --effect-sd 1 --rho01 0", 2, "conflict"),
        (f"variance {DESIGN} --rho01 0", 2, "go together"),
        (f"variance {DESIGN} --scheme three-way --folds 5", 2, "belong to k-fold"),
        (f"variance {DESIGN} --scheme loo", 2, "one of three-way"),
        (f"variance {DESIGN} --fold-sizes 1,1", 2, "has 2 entries"),
        (f"variance {DESIGN} --fold-sizes 1,0,1", 2, "above 0"),
        (f"variance {DESIGN} --fold-sizes 0.2,0.2,0.2", 2, "add up to 0.6"),
        (f"variance {DESIGN} --folds 1001", 2, "from 2 to 1,000"),
        (f"variance {DESIGN} --clip 0.5", 2, "below 0.5"),
        (f"variance {DESIGN} --ridge nan", 2, "ridge must be"),
        (f"variance {DESIGN} --sigma0 0 --sigma1 0", 2, "all zero"),
        (f"variance {DESIGN} --folds 5 --check", 2, "three-way scheme only"),
        (f"compare {DESIGN}", 2, "Give --p-over-n"),
        (f"tune {DESIGN} --ridge 1", 2, "--ridge"),
        (f"tune {DESIGN} --nonlinearity 1", 2, "needs --n"),
        (f"simulate {DESIGN}", 2, "Give --n"),
        (f"simulate {DESIGN} --n 10000000", 2, "GB of memory"),
        ("variance --kappa 0.45 --gamma 1", 1, "kappa = 0.45 is above the threshold 0.4389 for gamma = 1."),
        ("variance --kappa 0.2 --gamma 1 --fold-sizes 1,4,4 --ridge 1", 1, "Least squares has too few rows"),
        ("variance --kappa 0.3 --gamma 1 --fold-sizes 2,3,4", 1, "0.45 in the smallest training set"),
        ("variance --kappa 0.438 --gamma 1", 1, "too large for a float"),
        (f"variance {DESIGN} --eigenvalues 1,0", 2, "--eigenvalues must be at least 1e-12"),
        (f"variance {DESIGN} --eigenvalues 1e-6,1e6", 2, "the limit is 1e+08"),
        (f"variance {DESIGN} --eigenvalues {','.join(['2'] * 5001)}", 2, "1 to 5,000 numbers"),
        (f"variance {DESIGN} --eigenvalues 1,2 --eigenvalue-shares 1", 2, "each of the 2 eigenvalues"),
        (f"variance {DESIGN} --eigenvalues 1,2 --correlation 0.5", 2, "conflict"),
        (f"variance {DESIGN} --signal-shares 1,2", 2, "Give --eigenvalues"),
        (f"variance {DESIGN} --correlation 1", 2, "--correlation must be at least -0.999 and at most 0.999"),
        (f"variance {DESIGN} --outcome-ridge 1", 2, "Give --outcome-sd and --confounding"),
        (f"variance {DESIGN} --outcome-ridge 1 --outcome-sd 1 --confounding 2", 2, "at most 1"),
        (f"variance {DESIGN} --like estimate", 2, "Give --n"),
        (f"variance {DESIGN} --like stata", 2, "one of doubleml"),
        (f"variance {DESIGN} --finite", 2, "Give --n"),
        (f"variance {DESIGN} --estimand att --check", 2, "average effect"),
        (f"tune {DESIGN} --outcome-ridge 1 --outcome-sd 1 --confounding 1", 2, "needs --n"),
        ("fixed-point --kappa 0.5 --gamma 0", 1, "is at the threshold 0.5"),
        ("fixed-point --kappa 0.49999 --gamma 0", 1, "too unstable"),
        ("tune --kappa 0.6 --gamma 1", 1, "Least squares"),
    ],
)
def test_command_error_names_its_cause(run, arguments, code, message):
    result = run(arguments)
    assert (result.exit_code, result.stdout) == (code, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) <= 2


def test_command_error_offers_only_valid_suggestions(run):
    assert "--ridge auto" in run("variance --kappa 0.45 --gamma 1").stderr
    rare_arm = run("variance --kappa 0.15 --gamma 1 --treated-share 0.1").stderr
    assert "treated arm" in rare_arm
    assert "--scheme none" in rare_arm
    assert "(--ridge auto)" not in rare_arm
    assert "k-fold" not in run("variance --p-over-n 0.45 --gamma 1").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(kapa=0.1), "Did you mean `kappa`"),
        (dict(kappa=[0.1, 0.2], ridge=[1, 2, 3]), "do not broadcast"),
        (dict(kappa=[0.1, -0.2]), "got -0.2"),
        (dict(kappa=True), "must be a number"),
        (dict(kappa=0.1, clip=[0, 0.1]), "single number"),
        (dict(kappa=0.1, normalize="no"), "True or False"),
        (dict(kappa=[0.1], check=True), "one design at a time"),
    ],
)
def test_variance_raises_input_error_in_python(options, message):
    with pytest.raises(at.InputError, match=message):
        at.variance(gamma=1, **options)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ([(0, 1, 2, 1)], "from 0 to 1"),
        ([(0, 1, 1, 0.5)], "add up to 1"),
        ([([], 1, 1, 1)], "at least one cell"),
        ([(0, 1)], "must be"),
    ],
)
def test_scheme_rejects_malformed_terms(terms, message):
    with pytest.raises(at.InputError, match=message):
        at.Scheme([1, 1], terms)


@pytest.mark.parametrize("arguments", list(list_commands()), ids=" ".join)
def test_help_has_an_example(run, arguments):
    assert (
        f"aipw-theory {' '.join(arguments)}".strip()
        in run(*arguments, "--help").stdout.partition("Example:")[2]
    )


@pytest.mark.slow
def test_variance_loads_no_heavy_library(python):
    process = python("-X", "importtime", "-m", "aipw_theory", "variance", *DESIGN.split())
    loaded = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0
    assert "numpy" in loaded
    packages = ("simulation", "estimator", "planning", "inference", "theory.influence")
    assert not loaded & {f"aipw_theory.{package}" for package in packages}
    assert not loaded & {"scipy.optimize", "scipy.stats", "matplotlib", "mpmath", "pandas"}


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("pandas", "estimate f.csv --treatment a --outcome y", "data"),
        ("pandas", "calibrate f.csv --treatment a --outcome y", "data"),
        ("sklearn", "dependent simulate", "data"),
        ("shiny", "explore", "page"),
        ("distributed", f"simulate {DESIGN} --n 300 --scheduler tcp://127.0.0.1:1", "dask"),
    ],
)
@pytest.mark.slow
def test_command_names_a_missing_extra_in_one_line(python, module, arguments, extra):
    process = python(
        "-c",
        f"import sys; sys.modules['{module}'] = None; from aipw_theory.cli import main; main()",
        *arguments.split(),
    )
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert f"pip install '.[{extra}]'" in process.stderr


def test_help_starts_with_an_example_and_lists_each_option_once_under_a_heading(run):
    help_text = run("estimate --help").stdout
    order = ["Example:", "Options:", "  --treatment ", "Columns:", "  --exclude ", "Estimator:", "  --score "]
    assert re.search(".*".join(order), help_text, re.DOTALL)
    flags = re.findall(r"^  (--[\w-]+)", help_text, re.MULTILINE)
    assert len(flags) == len(set(flags)) == len(inspect.signature(at.estimate).parameters)  # --json for FILE


def test_help_shows_the_defaults_that_python_applies(run):
    help_text, result = " ".join(run("plan --help").stdout.split()), at.plan(n=9000, p=9, effect=0.1, gamma=1)
    for name in ("sigma0", "clip", "scheme", "level", "seed", "estimand", "treated_share"):
        entry = help_text.partition(f" --{name.replace('_', '-')} ")[2]
        assert entry.partition("[default: ")[2].partition("]")[0] == str(getattr(result, name))


def test_json_preserves_an_infinite_ridge(run_json):
    printed = run_json("tune --p-over-n 0.07 --gamma 2 --folds 5")
    assert (printed["ridge"], printed["near_best"][1]) == ("inf", "inf")
    repeated = at.variance(p_over_n=0.07, gamma=2, folds=5, ridge=printed["ridge"])
    assert repeated.variance == pytest.approx(printed["variance"])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.slow
def test_command_reports_a_full_disk_in_one_line():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "aipw_theory", "variance", *DESIGN.split()]
        process = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr) == (
        1,
        "Cannot write the output: No space left on device.\n",
    )


@pytest.mark.parametrize("encoding", ["ascii", "latin-1"])
@pytest.mark.slow
def test_report_escapes_characters_that_stdout_cannot_encode(python, tmp_path, encoding):
    rows = "".join(f"{i % 2},{i * 7 % 11},{i * 5 % 13}\n" for i in range(60))
    (tmp_path / "t.csv").write_text(f"a,y,\u5e74\u9f62\n{rows}", "utf-8")
    arguments = ["-m", "aipw_theory", "calibrate", tmp_path / "t.csv", "--treatment", "a", "--outcome", "y"]
    process = python(*arguments, env={**os.environ, "PYTHONIOENCODING": encoding})
    assert (process.returncode, process.stderr) == (0, "")
    assert "gamma" in process.stdout

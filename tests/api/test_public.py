"""What a user can discover: signatures, docstrings, types and the data in errors."""

import dataclasses
import inspect
import pickle
import re
import tracemalloc
from pathlib import Path
from typing import get_origin, get_type_hints

import pytest
from mypy import api as mypy

import aipw_theory as at
from aipw_theory.model.options import DESIGN_OPTIONS, PAPER_EFFECT_OPTIONS
from aipw_theory.options import parse_parameter_docs

ROOT = Path(__file__).parent.parent.parent
FUNCTIONS = [
    getattr(module, name)
    for module in (at, at.dependent)
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__module__)
def test_public_function_documents_every_parameter_and_field(function):
    signature, descriptions = inspect.signature(function), parse_parameter_docs(function)
    for name, parameter in signature.parameters.items():
        assert parameter.kind is not parameter.VAR_KEYWORD
        assert descriptions[name], name
    annotation = get_type_hints(function)["return"]
    result_type = get_origin(annotation) or annotation
    assert result_type in (getattr(module, result_type.__name__, None) for module in (at, at.dependent))
    repeated = {
        *DESIGN_OPTIONS,
        *signature.parameters,
        "ridge_is_auto",
        "clip_is_auto",
        "lasso_is_auto",
        "outcome_lasso_is_auto",
    }
    documented = result_type.__doc__ + (at.Estimate.__doc__ if result_type is at.Calibration else "")
    for name in {field.name for field in dataclasses.fields(result_type)} - repeated:
        assert re.search(rf"\b({name}|{re.sub('^(cv|mle)_', '', name)})\b", documented), name


def test_signature_shows_the_accepted_types():
    def get_parameter(function, name):
        return inspect.signature(function).parameters[name]

    assert str(get_parameter(at.compare, "gamma")) == "gamma: float | None = None"
    assert str(get_parameter(at.plan, "level")) == "level: float = 0.95"
    assert str(get_parameter(at.calibrate, "treatment")) == "treatment: str"
    assert "Sequence" in str(get_parameter(at.variance, "gamma"))
    assert "Sequence" not in str(get_parameter(at.variance, "sigma0"))
    assert "Sequence" in str(get_parameter(at.curve, "sigma0"))
    assert parse_parameter_docs(at.variance)["sigma0"].endswith("[default: 1.0]")
    with pytest.raises(at.InputError, match="Give `outcome`"):
        at.calibrate("study.csv", treatment="a")


@pytest.mark.slow
def test_result_prints_its_report_in_a_fresh_process(tmp_path, python):
    results = [at.variance(kappa=0.2, gamma=1), at.tune(kappa=0.2, gamma=1), at.threshold(gamma=1)]
    (path := tmp_path / "results").write_bytes(pickle.dumps(results))
    script = "import pickle, sys; print(*pickle.load(open(sys.argv[1], 'rb')))"
    assert python("-c", script, str(path)).stdout == " ".join(result.report() for result in results) + "\n"


def test_dir_lists_the_exceptions_and_the_result_types():
    assert {"InputError", "NoAnswerError", "Variance", "Estimate", "variance", "dependent"} <= set(dir(at))


@pytest.mark.validation
def test_mypy_finds_every_planted_mistake_and_nothing_else(tmp_path, monkeypatch):
    text = (Path(__file__).parent / "planted_mistakes.txt").read_text("utf-8")
    (tmp_path / "script.py").write_text(text, "utf-8")
    monkeypatch.chdir(ROOT)
    report = mypy.run([str(tmp_path / "script.py"), "--follow-imports=silent"])[0]
    flagged = {int(line) for line in re.findall(r"script\.py:(\d+): error", report)}
    assert flagged == {
        number for number, line in enumerate(text.splitlines(), 1) if line.endswith("# mistake")
    }


@pytest.mark.parametrize(
    ("design", "limit", "offered"),
    [
        (dict(kappa=0.45, gamma=1), 0.438939, {"ridge", "scheme", "kappa"}),
        (
            dict(p=60, n=1000, gamma=1, treated_share=0.1, ridge=1),
            0.1 / 3,
            {"scheme", "outcome_model", "p", "n"},
        ),
        (
            dict(kappa=2, gamma=1, ridge=1, fold_sizes=(1, 2, 2), outcome_sd=1, confounding=0),
            0.1,
            {"outcome_ridge", "scheme", "kappa"},
        ),
        (dict(kappa=0.438, gamma=1), None, {"ridge", "scheme", "kappa"}),
    ],
)
def test_error_has_its_limit_and_valid_suggestions(design, limit, offered):
    with pytest.raises(at.NoAnswerError) as raised:
        at.variance(**design)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (str(error), error.limit) == (str(raised.value), limit and pytest.approx(limit, rel=1e-5))
    assert str(error).startswith(error.cause)
    assert {next(iter(suggestion.options)) for suggestion in error.ways_out if suggestion.options} == offered
    for suggestion in error.ways_out:
        assert not suggestion.options or at.variance(**design | dict(suggestion.options)).variance > 0


def test_error_message_uses_keywords_in_python_and_flags_in_the_cli(run):
    with pytest.raises(at.NoAnswerError, match=r"`scheme='none', kappa=0.15`.*`ridge='auto'`"):
        at.variance(kappa=0.45, gamma=1)
    assert "(--scheme none --kappa 0.15)" in run("variance --kappa 0.45 --gamma 1").stderr
    modules = [path for path in (ROOT / "aipw_theory").rglob("*.py") if path.name != "cli.py"]
    assert [path.name for path in modules if re.search(r"(?<![\w-])--[a-z]", path.read_text("utf-8"))] == []


def test_result_equality_and_to_dict_build_no_large_matrix():
    one, other = (at.variance(p_over_n=[0.07] * 200, gamma=1, folds=1000) for _ in range(2))
    tracemalloc.start()
    assert one == other
    assert one.to_dict()["covariance"] is None
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6
    assert len(at.variance(p_over_n=0.07, gamma=1, folds=10).to_dict()["covariance"]) == 10
    assert one != at.variance(p_over_n=[0.07] * 200, gamma=1, folds=999)


@pytest.mark.parametrize("function", [at.variance, at.compare, at.simulate])
@pytest.mark.parametrize("seed", [-3, 1.5, "x"])
def test_public_function_validates_a_seed_even_if_it_is_unused(function, seed):
    with pytest.raises(at.InputError, match="`seed` must be"):
        function(n=1000, p=10, gamma=1, seed=seed)


@pytest.mark.parametrize("name", [name for name, option in DESIGN_OPTIONS.items() if option.bounds])
def test_variance_enforces_every_declared_bound(name):
    design = dict(n=1000, p=10, gamma=1, nonzero=1)
    if name in PAPER_EFFECT_OPTIONS:
        design |= dict.fromkeys(PAPER_EFFECT_OPTIONS, 1)
    if name in ("kappa", "p_over_n"):
        del design["p"]
    if name == "treatment_sd":
        design["score"] = "partially-linear"
    with pytest.raises(at.InputError, match=f"`{name}` must be"):
        at.variance(**design | {name: -abs(DESIGN_OPTIONS[name].bounds.low) * 2 - 1})


@pytest.mark.parametrize(
    "names", [(name, other) for name, option in DESIGN_OPTIONS.items() for other in option.conflicts], ids=str
)
def test_variance_enforces_every_declared_conflict(names):
    with pytest.raises(at.InputError, match="conflict"):
        at.variance(**dict(kappa=0.1, gamma=1) | dict.fromkeys(names, 0.2))

"""A suggestion is data: param interface renders it from its options, and users' text stays text."""

import html
import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import aipw_theory as at
from aipw_theory.cli import main
from aipw_theory.report.option_syntax import format_command_options, format_option_references
from aipw_theory.web.form import format_fields, parse_fields
from aipw_theory.web.views import render_part

LABELS = ["info missing", "x=inf", "`gamma`", "a `ridge=inf` b", 'it\'s "so", `n`']


def run_command(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("command", "design"),
    [
        ("tune", dict(n=2000, p=200, gamma=0, folds=5)),
        ("tune", dict(n=2000, p=150, gamma=1, folds=5)),
        ("compare", dict(n=4000, p=280, gamma=0.1, folds=2, ridge=0.5)),
    ],
    ids=["infinite ridge", "finite ridge", "removed option"],
)
@pytest.mark.slow
def test_suggestion_gives_its_figure_through_every_interface(command, design):
    result = getattr(at, command)(**design)
    chosen = next(row for row in result.rows if command == "tune" or row.scheme == result.recommended)
    expected = pytest.approx(chosen.variance, rel=1e-9)
    assert at.variance(**design | result.advice.options).variance == expected

    arguments = shlex.split(format_command_options(design))
    from_json = json.loads(run_command(command, *arguments, "--json").stdout)["advice"]["options"]
    assert at.variance(**design | from_json).variance == expected

    report = " ".join(run_command(command, *arguments).stdout.split())
    removed, added = re.search(r"Recommended: [^(]*?(?:without --(\w+) )?\((.*?)\)", report).groups()
    kept = shlex.split(format_command_options({name: design[name] for name in design if name != removed}))
    assert (
        json.loads(run_command("variance", *kept, *shlex.split(added), "--json").stdout)["variance"]
        == expected
    )

    fields = format_fields(design) | format_fields(result.advice.options)
    assert at.variance(**parse_fields(fields)).variance == expected

    # The page's own button, against the standard error that is printed beside it.
    advice = html.unescape(render_part("advice", design, 600))
    changes = json.loads(re.search(r'data-changes="(\{.*?\})"', advice)[1])
    promised = re.search(r"standard error \w+ from [\d.]+ to ([\d.]+\d)", advice)[1]
    assert f"<strong>{promised}</strong>" in render_part(
        "answer", parse_fields(format_fields(design) | changes), 600
    )


def test_python_text_of_an_infinite_penalty_is_valid_source():
    source = re.search(r"`(.*?)`", str(at.tune(n=2000, p=200, gamma=0, folds=5).advice))[1]
    assert eval(f"dict({source})") == {"ridge": np.inf}


def test_json_writes_an_infinite_penalty_as_inf_in_nested_fields():
    assert at.compare(p_over_n=0.05, gamma=1).to_dict()["rows"][-1]["change"]["options"]["ridge"] == "inf"
    assert at.curve(p_over_n=0.05, gamma=1, ridge=[1, np.inf]).to_dict()["x"] == [1, "inf"]


@pytest.mark.parametrize("label", LABELS)
def test_label_survives_a_suggestion_and_a_report(label, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "study.csv"
    columns = {
        "arm": rng.choice([label, "other"], 200),
        "y": rng.normal(size=200),
        label: rng.normal(size=200),
    }
    pd.DataFrame(columns).to_csv(path, index=False)
    arguments = ["estimate", path, "--treatment", "arm", "--outcome", "y"]
    message = run_command(*arguments).stderr
    assert f"({shlex.join(['--treated-value', label])})" in message
    report = " ".join(run_command(*arguments, "--treated-value", "other").stdout.split())
    assert f"Covariates: {label}." in report
    assert f"= other against {label}," in report


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The model's `ridge` and the arms' `clip`.", "The model's --ridge and the arms' --clip."),
        ("Give `finite=True` or `scheme='k-fold'`.", "Give --finite or --scheme k-fold."),
        ("`scheme='x=inf `n`'` is wrong.", "--scheme 'x=inf `n`' is wrong."),
        ("Column 'a `ridge`' needs `clip`.", "Column 'a `ridge`' needs --clip."),
    ],
)
def test_references_are_restyled_outside_quoted_text(text, expected):
    assert format_option_references(text, {"ridge", "clip", "finite", "scheme", "n"}) == expected


def test_list_items_survive_the_command_line():
    _, value = shlex.split(format_command_options({"exclude": LABELS}))
    (parameter,) = (
        param for param in main.commands["estimate"].get_params(main.make_context("", ["estimate"]))
        if param.name == "exclude"
    )  # fmt: skip
    assert parameter.type.convert(value, None, None) == LABELS

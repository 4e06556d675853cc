"""The `aipw-theory` command. Each subcommand calls a public function, whose signature gives its options."""

import atexit
import gc
import inspect
import io
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any, Literal, NoReturn
lazy import csv

import click

from aipw_theory import __version__
from aipw_theory.exceptions import AipwTheoryError
lazy from aipw_theory.model.options import DESIGN_OPTIONS
lazy from aipw_theory.options import get_union_members, parse_parameter_docs
lazy from aipw_theory.report.option_syntax import (
    format_flag,
    format_option_references,
    render_for_command_line,
)
lazy from aipw_theory.simulation.runner import CTRL_C

_INTERRUPT_EXIT_CODE = 130  # the shell's convention: 128 + SIGINT
_PYTHON_ONLY_OPTIONS = ("executor", "fit_intercept", "outcome_learner", "propensity_learner")
_FILE_OPTIONS = ("out", "design", "graph", "table")
_OUTPUT_OPTIONS = ("scheduler", "out", "as_json")
# The fields of a result that hold column names or labels that the user did not type.
_USER_TEXT_FIELDS = ("covariates", "dropped_columns", "treated_value", "control_value")
# A short list of options has no sections. An option that is alone in its section joins the first one.
_MIN_OPTIONS_TO_GROUP = 12
_FIRST_SECTION, _LAST_SECTION = "Options", "Running and output"
_JSON_FLAG = click.Option(["--json", "as_json"], is_flag=True, help="Print strict JSON, not the report.")


class _CommaList(click.ParamType):  # type: ignore[type-arg]
    """Values separated by commas. One that holds a comma goes in double quotes."""

    name = "a,b,c"

    def __init__(self, item_type: click.ParamType) -> None:  # type: ignore[type-arg]
        self.item_type = item_type

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[Any]:
        return [self.item_type.convert(item.strip(), param, ctx) for item in next(csv.reader([value]), [])]


class _NumberOrAuto(click.ParamType):  # type: ignore[type-arg]
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if value == "auto" else click.FLOAT.convert(value, param, ctx)


class _CommandError(click.ClickException):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # type: ignore[misc]


class _Command(click.Command):
    """A subcommand that calls the function of its name in `module`, imported only when it is needed."""

    def __init__(self, command: str, description: str, example: str, module: str = "aipw_theory") -> None:
        name = command.split()[-1]
        super().__init__(
            name, help=_format_help(description, f"{command} {example}"), callback=self._call_function
        )
        self._function_name = f"{module}:{name.replace('-', '_')}"

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        if not self.params:
            self.params = _make_parameters(resolve_name(self._function_name))
        return super().get_params(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the options under the sections of their declarations, with references to options as flags."""
        records = {str(param.name): param.get_help_record(ctx) for param in self.get_params(ctx)}
        declarations = resolve_name(self._function_name).declarations
        headings = {name: option.section for name, option in DESIGN_OPTIONS.items()}
        headings |= {name: option.section for name, option in declarations.items() if option.section}
        headings |= dict.fromkeys(_OUTPUT_OPTIONS, _LAST_SECTION)
        counts = Counter(map(headings.get, records) if len(records) >= _MIN_OPTIONS_TO_GROUP else ())
        sections: dict[str, list[tuple[str, str]]] = {_FIRST_SECTION: []}
        for name, record in records.items():
            if record:
                heading = headings.get(name)
                rows = sections.setdefault(heading if heading and counts[heading] > 1 else _FIRST_SECTION, [])
                rows.append((record[0], format_option_references(record[1], records)))
        for heading in sorted(sections, key=lambda heading: heading == _LAST_SECTION):
            with formatter.section(heading):
                formatter.write_dl(sections[heading])

    def _call_function(self, as_json: bool = False, **values: Any) -> None:
        options = {name: value for name, value in values.items() if value is not None}
        plain_switches = [str(param.name) for param in self.params if not param.secondary_opts]

        def render_text(render: Callable[[], str], *labels: object) -> str:
            known, user_text = {*values, *DESIGN_OPTIONS}, [*options.values(), labels]
            return render_for_command_line(render, known, options, plain_switches, user_text)

        try:
            result = resolve_name(self._function_name)(**options)
            if result is not None:
                labels = [getattr(result, name, None) for name in _USER_TEXT_FIELDS]
                click.echo(result.to_json() if as_json else render_text(result.report, labels))
        except AipwTheoryError as error:
            labels = [value for suggestion in error.ways_out for value in suggestion.options.values()]
            raise _CommandError(render_text(error.__str__, labels), error.exit_code) from error
        if getattr(result, "interrupted", False):
            cause = result.stopped_by
            message = f"The run is incomplete: the report covers {result.replicates:,} replicates. {cause}"
            raise _CommandError(render_text(lambda: message), _INTERRUPT_EXIT_CODE if cause == CTRL_C else 1)


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of definition


class _Program(_Group):
    """The top-level group, which reports every expected failure in a line or two on standard error."""

    def main(self, *args: Any, **kwargs: Any) -> NoReturn:
        atexit.register(gc.freeze)  # the last collection would only traverse objects that exit frees anyway
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack a column name's letters
        try:
            sys.exit(super().main(*args, **{**kwargs, "standalone_mode": False}))
        except click.ClickException as error:
            message, exit_code = error.format_message(), error.exit_code
        except AipwTheoryError as error:
            message, exit_code = str(error), error.exit_code
        except click.Abort:
            message, exit_code = "Interrupted.", _INTERRUPT_EXIT_CODE
        except OSError as error:
            message, exit_code = f"Cannot write the output: {error.strerror or error}.", 1
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would flush again at exit
        click.echo(message, err=True)
        sys.exit(exit_code)


def _make_parameters(function: Callable[..., Any]) -> list[click.Parameter]:
    """Return the click parameters of `function`. They have no defaults, so that the function's apply."""
    descriptions, signature = parse_parameter_docs(function), inspect.signature(function)
    parameters: list[click.Parameter] = [
        _make_option(parameter, descriptions[name])
        if parameter.kind is parameter.KEYWORD_ONLY
        else click.Argument([name], metavar="FILE")
        for name, parameter in signature.parameters.items()
        if name not in _PYTHON_ONLY_OPTIONS
    ]
    return parameters if signature.return_annotation is None else [*parameters, _JSON_FLAG]


def _make_option(parameter: inspect.Parameter, description: str) -> click.Option:
    name, default, types = parameter.name, parameter.default, get_union_members(parameter.annotation)
    flag, required = format_flag(name), default is parameter.empty
    if bool in types:
        # A preset may turn on a switch whose default is None, so that needs a negative flag.
        if default is not False and not name.startswith("no_"):
            flag += f"/{format_flag(f'no_{name}')}"
        return click.Option([flag, name], is_flag=True, default=None, help=description)
    if default is not None and not required:
        description += f" [default: {default}]"
    metavar, click_type = "FILE" if name in _FILE_OPTIONS else None, _choose_type(name, types)
    return click.Option([flag, name], type=click_type, metavar=metavar, required=required, help=description)


def _choose_type(name: str, types: Sequence[Any]) -> click.ParamType:  # type: ignore[type-arg]
    if Sequence[str] in types or name == "coordinates":
        return _CommaList(click.STRING)
    if str in types:
        return click.STRING
    if float in types:
        return _NumberOrAuto() if Literal["auto"] in types else click.FLOAT
    if int in types:
        return click.INT
    return _CommaList(click.FLOAT) if Sequence[float] in types else click.STRING


def _format_help(description: str, example: str) -> str:
    """Return the start of a help page. The backspace stops click from rewrapping the `example`."""
    return f"{description}\n\n\b\nExample:\n  aipw-theory {example}"


_COMMANDS = [
    _Command(
        "variance",
        "The variance of sqrt(n) * (estimate - truth), beside the classical one.",
        "--kappa 0.21 --gamma 0.1",
    ),
    _Command("threshold", "The largest kappa at which the logistic MLE exists.", "--gamma 1"),
    _Command(
        "fixed-point",
        "The bias and the noise of one fit of the treatment, from state evolution.",
        "--kappa 0.2 --gamma 1",
    ),
    _Command("compare", "One design under every scheme, at the same p/n.", "--p-over-n 0.07 --gamma 0.1"),
    _Command(
        "curve",
        "A result against one option.\n\n"
        "Give that option as START:STOP:COUNT, and at most one other as a,b,c for the lines.",
        "--kappa 0.01:0.3:200 --gamma 0.1,0.5,1 --out inflation.png",
    ),
    _Command(
        "phase-diagram",
        "Where the MLE and least squares exist, with your design on it if you give one.",
        "--p-over-n 0.07 --gamma 1 --out phase.png",
    ),
    _Command(
        "tune",
        "Which penalty to use, and what it does to the error and the coverage.",
        "--p 700 --n 10000 --gamma 0.1",
    ),
    _Command(
        "plan",
        "Any one of --n, --p, --effect and --power from the other three.",
        "--p 100 --effect 0.1 --power 0.8 --gamma 0.5 --folds 5",
    ),
    _Command(
        "simulate",
        "The real estimator on simulated data, beside the asymptotic theory.",
        "--n 2000 --p 140 --gamma 0.1 --folds 5 --replicates 100",
    ),
    _Command(
        "calibrate",
        "Estimate the calculator's inputs from a table.",
        "study.csv --treatment a --outcome y --json > design.json",
    ),
    _Command(
        "estimate",
        "The effect of a binary or continuous treatment from a table, with its interval.",
        "study.csv --treatment a --outcome y",
    ),
    _Command(
        "explore", "The calculator as a page in your browser.", "--like doubleml", "aipw_theory.web.app"
    ),
]
_dependent_command = partial(_Command, module="aipw_theory.dependent")
_DEPENDENT_COMMANDS = [
    _dependent_command(
        "dependent folds",
        "How many units neighbourhood cross-fitting leaves to train on.",
        "--n 500 --degree 3 --folds 5",
    ),
    _dependent_command(
        "dependent check",
        "The conditions for leaving out cross-fitting, as ratios.",
        "--n 100000 --mixing exponential --rate 4 --growth exponential --growth-rate 1",
    ),
    _dependent_command(
        "dependent estimate",
        "An effect from a table and a graph, with an interval that allows for dependence.",
        "units.csv --graph edges.csv --unit id --treatment w --outcome y",
    ),
    _dependent_command(
        "dependent simulate",
        "Cao and Leung's experiment, with and without cross-fitting.",
        "--n 500 --trees 50 --replicates 20",
    ),
]
_dependent = _Group(
    "dependent",
    _DEPENDENT_COMMANDS,
    help=_format_help(
        "Network and spatial data: whether to cross-fit.", "dependent folds --n 500 --degree 3"
    ),
)
main = _Program(
    "aipw-theory",
    [*_COMMANDS, _dependent],
    help=_format_help(
        "The true variance and coverage of double machine learning (cross-fit AIPW) with many covariates.",
        "variance --n 2000 --p 200 --gamma 1 --like doubleml",
    ),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
click.version_option(__version__, prog_name="aipw-theory")(main)

"""The commands that analyse data: `estimate`, `calibrate` and `audit`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Never, Unpack

from aipw_theory.api.options import (
    LevelOption,
    NonlinearOptions,
    SamplingOptions,
    SeedOption,
    TableInputOptions,
    write_output,
)
from aipw_theory.exceptions import InputError, NoAnswerError, WayOut
from aipw_theory.inference.audit.audit import Audit, audit_fit
from aipw_theory.inference.calibration.calibrate import Calibration, calibrate_study
from aipw_theory.inference.config import Adjustment, resolve_analysis_config
from aipw_theory.inference.estimate import Estimate, estimate_effect
from aipw_theory.inference.loading import load_study
from aipw_theory.io.file_formats import load_source
from aipw_theory.io.table_config import SAMPLING_ROLES, parse_table_options
from aipw_theory.model.estimator import TreatmentModel
from aipw_theory.model.options import EstimatorOptions, PenaltyOptions, ScoreOption, TargetOptions
from aipw_theory.numerics.intervals import resolve_level
from aipw_theory.options import option, public
from aipw_theory.report.estimate import write_rows
from aipw_theory.utils.files import FIGURE_FORMATS, PathLike, check_output
lazy from aipw_theory.report.figures.data import plot_estimate

_MAX_ATTEMPTS = 4
_DESIGN_OPTIONS = {"cluster", "multiway", "frequency"}


class _EstimateOptions(
    TableInputOptions,
    SamplingOptions,
    ScoreOption,
    EstimatorOptions[Never],
    PenaltyOptions[Never],
    NonlinearOptions,
    LevelOption,
    SeedOption,
    total=False,
):
    propensity: Annotated[
        str | float | None,
        option(
            "The probability of treatment: one number, as in a trial, or a column, known by design or fitted "
            "by any learner.",
            section="Treatment model",
        ),
    ]
    treatment_model: Annotated[
        TreatmentModel | None,
        option("For the partially linear score: logistic, or linear, as for any continuous treatment."),
    ]
    adjustment: Annotated[
        Adjustment,
        option(
            "For the partially linear score: least-squares, or spectral. auto is spectral above p/n = 0.8.",
            default="auto",
        ),
    ]
    imputation: Annotated[
        str | None,
        option(
            "The column that numbers stacked imputations, which Rubin's rules then pool.",
            section="Missing values",
        ),
    ]
    replicate_weights: Annotated[
        str | None,
        option(
            "The prefix of the columns of replicate weights, for the standard error. It needs `weights`.",
            section="Clusters and weights",
        ),
    ]
    details: Annotated[
        bool,
        option("Also print the largest weights, the balance, other errors and the settings.", default=False),
    ]
    fold_column: Annotated[
        str | None, option("The column that gives each row's fold.", section="Cross-fitting")
    ]


@public
def estimate(frame: Any, *, out: PathLike | None = None, **options: Unpack[_EstimateOptions]) -> Estimate:
    """Estimate an effect from a table, by AIPW with exact balance.

    The propensity is ridge logistic, and least squares in each arm makes the weights balance every covariate.
    Nonlinear features and boosted trees are added where the data show the need. Poor overlap and undeclared
    clusters are errors. The partially linear score gives the slope on a continuous treatment, or for two
    arms the effect where they overlap. It also works with more covariates than rows.

    Args:
        frame: A data frame, or the path of a file; - is standard input.
        scheme: The cross-fitting scheme: k-fold, three-way, cyclic or single-split. By default there is none.
        ridge: The propensity's penalty, on standardised covariates; 0 is the MLE. The default, auto, is the
            one of least leave-one-out log-loss.
        outcome_model: separate (a fit in each arm) or pooled (one fit, with the treatment as a column). The
            default is separate, unless a given `propensity` makes pooled more precise.
        clip: Keep propensities this far from 0 and 1. The default, auto, shrinks as the smaller arm grows.
        out: A .png, .svg or .pdf file for a figure of overlap, weights and balance, or a .csv for the rows.
    """
    path = check_output(out, (*FIGURE_FORMATS, ".csv"), inputs=[frame])
    result = _run_on_table(_run_estimate, frame, options)
    write_output(path, lambda: plot_estimate(result), lambda file: write_rows(result.rows, file))
    return result


class _CalibrateOptions(TableInputOptions, SamplingOptions, ScoreOption, TargetOptions, SeedOption):
    pass


@public
def calibrate(frame: Any, **options: Unpack[_CalibrateOptions]) -> Calibration:
    """Estimate the calculator's inputs from a pilot study: the treatment, the outcome and the spectrum.

    For a 0/1 outcome it adds the risk, and with `cluster` or `weights` the design effect. A continuous
    treatment needs the partially linear score.

    Args:
        frame: A data frame, or the path of a file; - is standard input.
    """
    return _run_on_table(_run_calibration, frame, options)


@public
def audit(fitted: Any, **options: Unpack[LevelOption]) -> Audit:
    """Check the estimate and the interval of a fitted DoubleML model.

    Args:
        fitted: A DoubleMLIRM or a DoubleMLPLR with any learners, after its fit().
    """
    return audit_fit(fitted, resolve_level(options["level"]))


def _run_estimate(source: Any, options: Mapping[str, Any]) -> Estimate:
    table_options = parse_table_options(options, offers=(*SAMPLING_ROLES, "imputation", "replicate_weights"))
    return estimate_effect(source, table_options, resolve_analysis_config(options), options["details"])


def _run_calibration(source: Any, options: Mapping[str, Any]) -> Calibration:
    table_options = parse_table_options(options, offers=SAMPLING_ROLES)
    config = resolve_analysis_config(options)
    study = load_study(source, table_options, config, needs_covariates=True)
    return calibrate_study(study, table_options, config)


def _run_on_table[T](
    run: Callable[[Any, Mapping[str, Any]], T], source: Any, options: Mapping[str, Any]
) -> T:
    """Return `run(source, options)`. A suggested sampling design is run to a result before it is raised."""
    resolve_analysis_config(options)  # An invalid option is reported before any input is read.
    source = load_source(source, parse_table_options(options))  # A pipe can be read only once.
    try:
        return run(source, options)
    except InputError as error:
        if _has_design_suggestion(error):
            suggestion = _complete_suggestion(error, partial(run, source), options)
            error.ways_out = (suggestion, *error.ways_out[1:])
        raise


def _complete_suggestion(
    original: InputError, run: Callable[[Mapping[str, Any]], object], options: Mapping[str, Any]
) -> WayOut:
    """Return the first suggestion of `original`, with the further options that `run` needs to succeed."""
    suggestion = original.ways_out[0]
    for _ in range(_MAX_ATTEMPTS):
        merged = {**options, **suggestion.options}
        try:
            run({name: value for name, value in merged.items() if value is not None})
            break
        except (InputError, NoAnswerError) as error:
            if isinstance(error, InputError) and not _has_design_suggestion(error):
                break  # The input error is unrelated, and only the user can resolve it.
            if (further := next((other for other in error.ways_out if other.options), None)) is None:
                cause = f"{original.cause}\nThe first suggestion is not sufficient. {error.cause}"
                raise InputError(cause, original.ways_out, original.limit) from None
            changes = {**suggestion.options, **further.options}
            suggestion = WayOut(f"{suggestion.words}, then {further.words}", changes)
    return suggestion


def _has_design_suggestion(error: InputError) -> bool:
    return bool(error.ways_out and _DESIGN_OPTIONS & error.ways_out[0].options.keys())

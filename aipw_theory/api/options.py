"""The options that several public functions share, other than the design's, and the steps that apply them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from numpy.typing import ArrayLike

from aipw_theory.exceptions import InputError
from aipw_theory.model.design import UnresolvedDesign
from aipw_theory.options import Interval, option
from aipw_theory.utils.files import FIGURE_FORMATS, replace_atomically
lazy from aipw_theory.report.figures.style import save
lazy from aipw_theory.simulation.finite_sample import simulate_finite_variance
lazy from aipw_theory.simulation.runner import open_executor
lazy from aipw_theory.theory.limits import FiniteSampleVariance

_file_format = partial(option, section="File format")
_columns = partial(option, section="Columns")
_missing = partial(option, section="Missing values")
_sampling = partial(option, section="Clusters and weights")
_location = partial(option, section="Network or map")
_cross_fitting = partial(option, section="Cross-fitting")
_running = partial(option, section="Running and output")


class FileOptions(TypedDict, total=False):
    """The format of an input file."""

    missing: Annotated[
        Sequence[str] | None,
        _missing(
            "The codes that mean a missing value, in place of the usual ones. COLUMN=CODE adds a code "
            "or a label for one column. An empty field is always missing."
        ),
    ]
    separator: Annotated[
        str | None, _file_format("The character between fields, or tab or space. By default it is detected.")
    ]
    decimal: Annotated[str | None, _file_format("The decimal mark, where the numbers are ambiguous.")]
    thousands: Annotated[str | None, _file_format("The mark that groups digits, if there is one.")]
    encoding: Annotated[str | None, _file_format("A text file's encoding, where it is not recognised.")]
    skip_rows: Annotated[int | None, _file_format("Lines to skip. By default, those above the header.")]
    sheet: Annotated[str | None, _file_format("The sheet of a workbook, or the data frame of an R file.")]


class RequiredColumns(TypedDict):
    """The two columns that every study has."""

    treatment: Annotated[str, option("The treatment column.")]
    outcome: Annotated[str, option("The outcome column.")]


class ColumnOptions(RequiredColumns, total=False):
    """The role of each column."""

    treated_value: Annotated[
        Any, _columns("The code or label of the treated, unless it is 1, true, yes or the like.")
    ]
    control_value: Annotated[
        Any, _columns("The label of the controls, when there are several arms. Other arms' rows are dropped.")
    ]
    event_value: Annotated[
        Any, _columns("The code or label that counts as 1, in a two-valued outcome other than 0/1 or yes/no.")
    ]
    covariates: Annotated[
        Sequence[str] | None,
        _columns("The covariate columns. By default, all the others. A trial may have none."),
    ]
    exclude: Annotated[Sequence[str] | None, _columns("Columns to leave out.")]
    categorical: Annotated[
        Sequence[str] | None,
        _columns(
            "Columns of codes, to expand into dummies. Each is a covariate, even beside `covariates` or as "
            "a cluster."
        ),
    ]
    numeric: Annotated[
        Sequence[str] | None, _columns("Columns to use as the plain numbers that they hold, if ambiguous.")
    ]
    interactions: Annotated[bool, _columns("Add all products and squares of the covariates.", default=False)]
    drop_missing: Annotated[bool, _missing("Drop the rows that have a missing value.", default=False)]
    missing_as_level: Annotated[
        bool,
        _missing(
            "Keep rows that lack a covariate: a category gets a level for them, and a number its mean and "
            "an indicator.",
            default=False,
        ),
    ]


class TableInputOptions(ColumnOptions, FileOptions):
    """The options that read a study from a table."""


class SamplingOptions(TypedDict, total=False):
    """How the rows were sampled."""

    cluster: Annotated[
        str | Sequence[str] | None,
        _sampling(
            "The column of clusters, whose rows may depend on each other. With several columns, their "
            "combinations are the clusters."
        ),
    ]
    multiway: Annotated[
        bool,
        _sampling("The `cluster` columns are separate dimensions, such as customer and week.", default=False),
    ]
    missing_outcomes: Annotated[
        bool,
        _missing(
            "Rows that lack only the outcome stay in the target. This assumes that it is missing at random.",
            default=False,
        ),
    ]
    cluster_dummies: Annotated[
        bool,
        _sampling("Add cluster fixed effects, as for panel units that two columns identify.", default=False),
    ]
    weights: Annotated[str | None, _sampling("The column of sampling weights. Rows of weight 0 are dropped.")]
    frequency: Annotated[str | None, _sampling("The column that counts the identical rows of each row.")]
    independent: Annotated[
        bool,
        _sampling(
            "You know that the rows are independent, or the clusters if there are any. This skips the checks "
            "for groups, duplicates and counts.",
            default=False,
        ),
    ]


class LocationOptions(TypedDict, total=False):
    """Where the units are: on a graph, or at coordinates."""

    graph: Annotated[Any, _location("An edge list or an adjacency matrix, as a file or in memory.")]
    header: Annotated[bool | None, _location("Whether the edge list has a header, where that is ambiguous.")]
    coordinates: Annotated[
        Sequence[str] | ArrayLike | None,
        _location("Columns of coordinates, or one of dates. In Python also an array."),
    ]
    distance: Annotated[
        Literal["euclidean", "great-circle"] | None,
        _location("euclidean, or great-circle for latitude then longitude in degrees, with a radius in km."),
    ]


class NonlinearOptions(TypedDict, total=False):
    """The default estimator's nonlinear step."""

    linear: Annotated[bool | None, option("Skip the nonlinear step: add no nonlinear features and no trees.")]


class CrossFitOptions(TypedDict, total=False):
    """Cross-fitting for dependent units."""

    cross_fit: Annotated[bool, _cross_fitting("Use neighbourhood cross-fitting.", default=False)]
    folds: Annotated[int | None, _cross_fitting("Its number of folds, otherwise 5. It turns it on.")]


class LevelOption(TypedDict, total=False):
    """The level of an interval or a test."""

    level: Annotated[float, option("The confidence level, two-sided.", default=0.95)]


class CheckOption(TypedDict, total=False):
    """The independent recomputation of an asymptotic value."""

    check: Annotated[
        bool, option("Recompute independently with mpmath, and count the digits that agree.", default=False)
    ]


class SeedOption(TypedDict, total=False):
    """The seed of a randomised computation."""

    seed: Annotated[int, _running("The seed of the random numbers.", default=0, bounds=Interval(0))]


class ParallelOptions(SeedOption, total=False):
    """Replicates on this machine."""

    jobs: Annotated[int | None, _running("Cores to use, by default all. The result does not depend on it.")]


class DistributedOptions(ParallelOptions, total=False):
    """Replicates on any executor."""

    executor: Annotated[
        Executor | None, option("A concurrent.futures executor to run replicates on, in place of `jobs`.")
    ]


class FiniteSampleOptions(ParallelOptions, total=False):
    """A short simulation beside an asymptotic value."""

    finite: Annotated[
        bool, option("Add the variance at this `n`, by a few seconds of simulation.", default=False)
    ]


@contextmanager
def open_finite_simulator(
    design: UnresolvedDesign, options: FiniteSampleOptions
) -> Iterator[Callable[[UnresolvedDesign], FiniteSampleVariance] | None]:
    """Yield a function that simulates a variant of `design` at its n, or None if `finite` is off."""
    if not options["finite"]:
        yield None
        return
    if design.n is None:
        raise InputError("`finite` simulates a study of your size. Give `n`.")
    with open_executor(options.get("jobs")) as executor:
        yield lambda variant: simulate_finite_variance(variant, options["seed"], executor)


def write_output(
    path: Path | None, plot: Callable[[], Any], write_data: Callable[[Path], None] | None = None
) -> None:
    """Write a result to `path`, from `check_output`, unless it is None.

    A figure's extension saves the axes that `plot` returns. For any other, `write_data` fills a temporary
    file of the same name, which then replaces `path`.
    """
    if path is None:
        return
    if write_data is None or path.suffix.lower() in FIGURE_FORMATS:
        save(plot(), path)
    else:
        with replace_atomically(path) as temporary_path:
            write_data(temporary_path)

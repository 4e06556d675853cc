"""The design options, each declared once.

`Broadcast` is what an option takes besides one value in an array call or a curve, and `Swept` is what it
takes in a curve alone. A function that takes single values sets them to Never.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Never, TypedDict

from numpy.typing import NDArray

from aipw_theory.model.estimator import (
    Auto,
    EstimandName,
    LassoGrid,
    OutcomeModel,
    ScoreName,
    Software,
    TreatmentModel,
)
from aipw_theory.model.scheme import DEFAULT_FOLDS, DEFAULT_SCHEME, Scheme, SchemeLabel, SchemeName
from aipw_theory.options import Interval, get_declarations, option
from aipw_theory.results import Result
from aipw_theory.utils.files import PathLike

# The ranges that the stress test covers. Each is far beyond any real study.
MIN_SHARE = 1e-3  # of the rows, in the smaller arm
MIN_RATIO, MAX_RATIO = 1e-12, 1000.0  # the first is one covariate in the largest study that `plan` tries
TREATMENT_SD_RANGE = (1e-20, 1e20)  # with MAX_SCALE, the square of an effect is still a float
MAX_SCALE = 1e100  # its square, times any meaningful inflation, is still a float
MAX_DESIGN_EFFECT = 1e6  # as for clusters of a million identical rows
MAX_NONZERO = 10_000_000  # their coefficients take 80 MB
PAPER_EFFECT_OPTIONS = ("sigma0_beta", "sigma1_beta", "rho01")

type Numbers = Sequence[Any] | NDArray[Any]
type Shares = Sequence[float] | NDArray[Any]

_size = partial(option, section="Size")
_ratio = partial(_size, bounds=Interval(MIN_RATIO, MAX_RATIO))
_treatment = partial(option, section="True treatment")
_outcome = partial(option, section="True outcome")
_scale = partial(_outcome, bounds=Interval(0, MAX_SCALE))
_noise = partial(_scale, fallback=1.0, conflicts=("risk",))
_covariates = partial(option, section="Covariates")
_estimator = partial(option, section="Estimator")
_treatment_fit = partial(option, section="Treatment model")
_cross_fitting = partial(option, section="Cross-fitting")
_penalty = partial(_treatment_fit, fallback=0.0, bounds=Interval(0, allow_infinite=True))
_outcome_penalty = partial(_penalty, section="Outcome model")


class KappaOption[Broadcast](TypedDict, total=False):
    """The size of one fit."""

    kappa: Annotated[float | Broadcast | None, _ratio("p over the rows that train one propensity model.")]


class SizeOptions[Broadcast, Swept](KappaOption[Broadcast], total=False):
    """The size of a study."""

    p_over_n: Annotated[
        float | Broadcast | None,
        _ratio("p/n over the whole sample. Give this, `kappa`, or `p` with `n`.", conflicts=("kappa",)),
    ]
    n: Annotated[int | Swept | None, _size("The sample size.", bounds=Interval(2), label="Sample size (n)")]
    p: Annotated[
        int | Swept | None,
        _size(
            "The number of covariates.",
            bounds=Interval(1),
            conflicts=("kappa", "p_over_n"),
            label="Covariates (p)",
        ),
    ]
    design_effect: Annotated[
        float | Swept | None,
        option(
            "What clusters or sampling weights multiply the variance by.",
            fallback=1.0,
            bounds=Interval(1 / MAX_DESIGN_EFFECT, MAX_DESIGN_EFFECT),
            section="Clusters and weights",
            label="Design effect",
        ),
    ]


class TreatmentOptions[Broadcast, Swept](TypedDict, total=False):
    """The true model of treatment, and whether its fit has an intercept."""

    # The bounds of gamma scale with `treatment_sd`, so `resolve_treatment` checks them.
    gamma: Annotated[
        float | Broadcast | None,
        _treatment("The sd of the true log-odds of treatment.", label="Treatment signal (gamma)"),
    ]
    intercept: Annotated[
        float | Swept | None,
        _treatment(
            "The mean of the true log-odds.",
            fallback=0.0,
            bounds=Interval(-1000, 1000),
            conflicts=("treated_share",),
        ),
    ]
    treated_share: Annotated[
        float | Swept | None,
        _treatment(
            "P(A = 1), in place of `intercept`.",
            fallback=0.5,
            bounds=Interval(MIN_SHARE, 1 - MIN_SHARE),
            label="Treated share",
        ),
    ]
    fit_intercept: Annotated[
        bool | None,
        option(
            "Whether the propensity model has an intercept, as by default.", conflicts=("no_fit_intercept",)
        ),
    ]
    no_fit_intercept: Annotated[
        bool | None,
        _treatment_fit("The propensity model has no intercept, as in the paper.", label="No intercept"),
    ]


class SpectrumOptions[Swept](TypedDict, total=False):
    """How the covariates are correlated."""

    correlation: Annotated[
        float | Swept | None,
        _covariates(
            "Covariates i and j have this correlation to the power |i - j|. It matters only to a penalty.",
            fallback=0.0,
            bounds=Interval(-0.999, 0.999),  # there the eigenvalues have a ratio of 4e6
            label="Correlation",
        ),
    ]
    eigenvalues: Annotated[
        Shares | None,
        _covariates(
            "Those of the covariates' covariance, in place of `correlation`.",
            conflicts=("correlation",),
            label="Eigenvalues",
        ),
    ]
    eigenvalue_shares: Annotated[
        Shares | None,
        _covariates(
            "The share of the covariates with each eigenvalue, else equal.", label="Eigenvalue shares"
        ),
    ]
    alignment: Annotated[
        float | Swept | None,
        _covariates(
            "The log-odds lie along an eigenvector in proportion to its eigenvalue to this power.",
            fallback=1.0,
            bounds=Interval(-10, 10),  # there the signal lies along the extreme eigenvalue alone
            label="Alignment",
        ),
    ]
    signal_shares: Annotated[
        Shares | None,
        _covariates(
            "Each eigenvalue's share of the variance of the log-odds, in place of `alignment`.",
            conflicts=("alignment",),
            label="Signal shares",
        ),
    ]


class SparsityOptions[Broadcast, Swept](TypedDict, total=False):
    """How the signal is distributed over the covariates, which affects only a lasso."""

    nonzero: Annotated[
        int | Broadcast | None,
        _outcome(
            "The number of confounders, which a lasso needs. Unless `confounding` is 1 or -1, as many other "
            "covariates predict the outcome alone, and as many again carry `effect_sd`.",
            bounds=Interval(1, MAX_NONZERO),
            label="Confounders (sparsity)",
        ),
    ]
    decay: Annotated[
        float | Swept | None,
        _outcome(
            "The j-th nonzero coefficient is proportional to j to the power -decay.",
            fallback=0.0,
            bounds=Interval(0, 10),  # there the second coefficient is a thousandth of the first
            label="Coefficient decay",
        ),
    ]


class OutcomeOptions[Swept](TypedDict, total=False):
    """The true model of the outcome."""

    risk: Annotated[
        float | Swept | None,
        _outcome(
            "The controls' mean of a 0/1 outcome. With `effect` it sets each arm's noise.",
            bounds=Interval(0, 1, open_low=True, open_high=True),
            conflicts=("sigma0", "sigma1"),
            label="Baseline risk",
        ),
    ]
    effect: Annotated[
        float | Swept | None,
        _outcome(
            "The true effect. It matters to the partially linear score's bias, and to a 0/1 outcome's noise.",
            fallback=0.0,
            bounds=Interval(-MAX_SCALE, MAX_SCALE),
            label="Effect",
        ),
    ]
    sigma0: Annotated[float | Swept | None, _noise("The sd of the controls' noise.", label="Outcome noise")]
    sigma1: Annotated[float | Swept | None, _noise("The sd of the noise if treated.", label="Treated noise")]
    effect_sd: Annotated[
        float | Swept | None,
        _scale(
            "The sd of the effect over rows.", fallback=0.0, conflicts=PAPER_EFFECT_OPTIONS, label="Effect sd"
        ),
    ]
    sigma0_beta: Annotated[
        float | Swept | None, _scale("With `sigma1_beta` and `rho01`, the paper's form of `effect_sd`.")
    ]
    sigma1_beta: Annotated[float | Swept | None, _scale("See `sigma0_beta`.")]
    rho01: Annotated[float | Swept | None, _outcome("See `sigma0_beta`.", bounds=Interval(-1, 1))]
    outcome_sd: Annotated[
        float | Swept | None,
        _scale(
            "The sd of the outcome's linear part. An outcome penalty needs it, and `risk` uses it.",
            label="Outcome signal",
        ),
    ]
    confounding: Annotated[
        float | Swept | None,
        _outcome(
            "That part's correlation with the true log-odds. It goes with `outcome_sd`.",
            bounds=Interval(-1, 1),
            label="Confounding",
        ),
    ]


class TargetOptions(TypedDict, total=False):
    """The target population, and whether the effect may vary."""

    estimand: Annotated[
        EstimandName | None,
        _estimator("ate, att (on the treated) or atc (on the controls).", fallback="ate", label="Estimand"),
    ]
    outcome_model: Annotated[
        OutcomeModel | None,
        option(
            "separate (a fit in each arm) or pooled (one fit, with the treatment as a column).",
            fallback="separate",
            section="Outcome model",
            label="Outcome model",
        ),
    ]


class ScoreOption(TypedDict, total=False):
    """How the two fits become an estimate."""

    score: Annotated[
        ScoreName | None,
        _estimator(
            "aipw, or partially-linear: the regression of residual on residual, as in DoubleMLPLR.",
            fallback="aipw",
            label="Score",
        ),
    ]


class EstimatorOptions[Swept](TargetOptions, total=False):
    """The analyst's choices, except the penalties."""

    like: Annotated[
        Software | None,
        _estimator(
            "The settings of other software: doubleml, doubleml-r, r-aipw, teffects, or our estimate. "
            "Other options override them.",
            label="Software",
        ),
    ]
    scheme: Annotated[
        SchemeName | SchemeLabel | Scheme | Swept | None,
        _cross_fitting(
            "three-way, cyclic, single-split, k-fold, none, or a report's label such as 5-fold.",
            fallback=DEFAULT_SCHEME,
            label="Scheme",
        ),
    ]
    folds: Annotated[
        int | Swept | None,
        _cross_fitting("The number of folds; selects k-fold.", fallback=DEFAULT_FOLDS, label="Folds"),
    ]
    repeats: Annotated[
        int | Swept | None,
        _cross_fitting("Partitions to average; selects k-fold.", fallback=1, label="Repeats"),
    ]
    fold_sizes: Annotated[
        Shares | None, _cross_fitting("Fractions or counts. By default they are equal.", label="Fold sizes")
    ]
    clip: Annotated[
        float | Auto | Swept | None,
        _estimator(
            "Propensities are kept within [clip, 1 - clip]. auto is sqrt(smaller arm's share/n).",
            fallback=0.0,
            bounds=Interval(0, 0.5, open_high=True),
            label="Propensity clip",
        ),
    ]
    normalize: Annotated[
        bool | None, _estimator("Scale each fold's weights to mean 1 (Hajek).", label="Normalised weights")
    ]


class PenaltyOptions[Broadcast](TypedDict, total=False):
    """The treatment model's ridge."""

    ridge: Annotated[
        float | Auto | Broadcast | None,
        _penalty(
            "The treatment model's ridge. For a logistic one it is glmnet's ridge lambda, or "
            "LogisticRegression's alpha over the training rows. 0 is the MLE, inf a constant, and auto the "
            "penalty that predicts best.",
            label="Treatment ridge",
        ),
    ]


class LassoOption[Broadcast](TypedDict, total=False):
    """The treatment model's lasso."""

    lasso: Annotated[
        float | Auto | Broadcast | None,
        _penalty(
            "The treatment model's lasso: LogisticRegression's alpha over the training rows, or for a linear "
            "model Lasso's alpha. auto is the one that predicts best. It needs `n`, `p` and `nonzero`. With "
            "`ridge` it is the elastic net.",
            label="Treatment lasso",
        ),
    ]


class StudyOptions[Broadcast, Swept](
    SizeOptions[Broadcast, Swept],
    TreatmentOptions[Broadcast, Swept],
    SpectrumOptions[Swept],
    OutcomeOptions[Swept],
    SparsityOptions[Broadcast, Swept],
    ScoreOption,
    EstimatorOptions[Swept],
    total=False,
):
    """A design except its penalties, which `tune` chooses."""

    treatment_sd: Annotated[
        float | Swept | None,
        _treatment(
            "Makes the treatment continuous, with noise of this sd beside a linear part of sd `gamma`. "
            "It needs the partially linear score.",
            bounds=Interval(*TREATMENT_SD_RANGE),
            label="Treatment noise",
        ),
    ]
    treatment_model: Annotated[
        TreatmentModel | None,
        _treatment_fit(
            "logistic, or linear (as for a continuous treatment), which needs the partially linear score.",
            fallback="logistic",
            label="Treatment model",
        ),
    ]
    design: Annotated[
        PathLike | Result | Mapping[str, Any] | None,
        option("A design file, or in Python the result of calibrate. Other options override it."),
    ]


class DesignOptions[Broadcast, Swept](
    StudyOptions[Broadcast, Swept], PenaltyOptions[Broadcast], LassoOption[Broadcast], total=False
):
    """A whole design."""

    lasso_grid: Annotated[
        LassoGrid | None,
        _treatment_fit(
            "The penalties that an automatic logistic lasso chooses from: fine, or sklearn, the default "
            "ten of LogisticRegressionCV. Other fits ignore it.",
            fallback="fine",
            label="Lasso grid",
        ),
    ]
    outcome_ridge: Annotated[
        float | Broadcast | None,
        _outcome_penalty(
            "The outcome model's ridge. It allows any p, and biases the estimate.", label="Outcome ridge"
        ),
    ]
    outcome_lasso: Annotated[
        float | Auto | Broadcast | None,
        _outcome_penalty(
            "The outcome model's lasso: Lasso's alpha, or auto. See `lasso`.", label="Outcome lasso"
        ),
    ]


class ScalarDesignOptions(DesignOptions[Never, Never]):
    """A whole design, in single values."""


DESIGN_OPTIONS = get_declarations(DesignOptions)


def get_option_value(options: Mapping[str, Any], name: str) -> Any:
    """Return the validated value of the design option `name`, or its fallback if `options` omits it."""
    return DESIGN_OPTIONS[name].validate(options) if name in options else DESIGN_OPTIONS[name].fallback

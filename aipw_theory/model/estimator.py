"""The components of an estimator: penalties, estimand, score and nuisance fits, and software presets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, ClassVar, Literal

import numpy as np

from aipw_theory.exceptions import InputError
from aipw_theory.model.scheme import Scheme
from aipw_theory.utils.arrays import Array, FloatOrArray, Index
from aipw_theory.utils.validation import check_choice

ARMS = ("control", "treated")
AIPW_ONLY = ("clip", "normalize", "estimand", "outcome_model")
# An unpenalised fit amplifies rounding error by 1/(distance to its threshold). These three keep nine digits.
MAX_MLE_THRESHOLD_RATIO = 0.9995
MAX_LEAST_SQUARES_THRESHOLD_RATIO = 1 - 1e-5
MIN_RIDGE_PAST_THRESHOLD = 1e-8  # relative to the mean eigenvalue
MAX_LEAST_SQUARES_RATIO = 0.8  # of covariates to rows; above it, `adjustment="auto"` is spectral
MIN_SPECTRAL_DEGREES_OF_FREEDOM = 20
_MAX_RIDGE = 1e30  # shrinks a coefficient below rounding error, and cannot overflow when multiplied by n

type Auto = Literal["auto"]
type EstimandName = Literal["ate", "att", "atc"]
type LassoGrid = Literal["fine", "sklearn"]
type OutcomeModel = Literal["separate", "pooled"]
type ScoreName = Literal["aipw", "partially-linear"]
type Software = Literal["doubleml", "doubleml-r", "r-aipw", "teffects", "estimate"]
type TreatmentModel = Literal["logistic", "linear"]

SOFTWARE_PRESETS: dict[str, dict[str, Any]] = {
    "doubleml": dict(scheme="k-fold", folds=5, clip=0.01),
    "doubleml-r": dict(scheme="k-fold", folds=5, clip=1e-12, stratified=False),
    "r-aipw": dict(scheme="k-fold", folds=10, clip=0.025, outcome_model="pooled", stratified=False),
    "teffects": dict(scheme="none"),
    "estimate": dict(scheme="none", ridge="auto", clip="auto"),
}


class Status(IntEnum):
    """The result code of one design."""

    OK = 0
    NO_MLE = 1
    TOO_NEAR_THRESHOLD = 2
    NO_LEAST_SQUARES = 3
    OVERFLOW = 4
    NOT_CONVERGED = 5
    TOO_MANY_FOLD_SIZES = 6
    NO_LINEAR_TREATMENT_FIT = 7
    TOO_FEW_COVARIATES = 8


_STATUS_MESSAGES = (
    "ok",
    "the logistic MLE does not exist",
    "too near the existence threshold",
    "too few rows in an arm for least squares",
    "too large for a float",
    "not converged",
    "too many fold sizes this near an existence limit",
    "too few rows for the treatment's least squares",
    "more non-zero slopes than covariates",
)


def describe_status(codes: Index | int) -> Any:
    """Return the message of one `Status` code, or an object array of messages in the shape of `codes`."""
    return np.array(_STATUS_MESSAGES, dtype=object)[codes]


@dataclass(frozen=True, kw_only=True)
class Penalty:
    """lasso·Σ|β| + (ridge/2)·Σβ², added to a fit's mean loss. In the calculator either may be an array.

    `treated_lasso` replaces `lasso` in the treated arm's regression, if each arm's lasso was tuned.
    """

    is_tuned: ClassVar[bool] = False
    tunes_ridge: ClassVar[bool] = False
    tunes_lasso: ClassVar[bool] = False
    ridge: FloatOrArray = 0.0
    lasso: FloatOrArray = 0.0
    treated_lasso: FloatOrArray | None = None

    @property
    def strengths(self) -> tuple[FloatOrArray, ...]:
        """The parameters that an array call may vary."""
        return self.ridge, self.lasso

    @property
    def is_active(self) -> FloatOrArray:
        """Whether it is nonzero, in which case the fit exists with any number of covariates."""
        return (self.ridge > 0) | (self.lasso > 0)

    @property
    def has_lasso(self) -> bool:
        """Whether it sets some coefficients to 0, in any design of an array call."""
        return bool(np.count_nonzero(self.lasso))

    @property
    def option_name(self) -> str:
        """The option that sets its main strength."""
        return "lasso" if self.has_lasso else "ridge"

    @property
    def depends_on_correlation(self) -> bool:
        """Whether the fit depends on the covariates' correlation. A constant fit does not."""
        return bool(np.any(self.is_active & np.isfinite(self.ridge + self.lasso)))

    @property
    def is_infinite(self) -> bool:
        """Whether the fit is a constant."""
        return math.isinf(self.ridge + self.lasso)

    def get_lasso(self, arms: tuple[int, ...]) -> FloatOrArray:
        """Return the lasso of the regression on `arms`."""
        return self.treated_lasso if arms == (1,) and self.treated_lasso is not None else self.lasso

    def compute_curvature(self, rows: float = 1.0) -> float:
        """Return its contribution to the Hessian's diagonal, for a loss that is summed over `rows` rows."""
        return min(float(self.ridge), _MAX_RIDGE) * rows


@dataclass(frozen=True, kw_only=True)
class TunedPenalty:
    """A penalty whose `parameter` minimises the test loss. A tuned lasso may also have a fixed `ridge`."""

    is_tuned: ClassVar[bool] = True
    is_active: ClassVar[bool] = True
    depends_on_correlation: ClassVar[bool] = True
    parameter: Literal["ridge", "lasso"]
    ridge: FloatOrArray = 0.0

    @property
    def strengths(self) -> tuple[FloatOrArray, ...]:
        """The parameters that an array call may vary."""
        return (self.ridge,)

    @property
    def has_lasso(self) -> bool:
        """Whether it sets some coefficients to 0."""
        return self.tunes_lasso

    @property
    def option_name(self) -> str:
        """The option that sets its main strength."""
        return self.parameter

    @property
    def tunes_ridge(self) -> bool:
        """Whether the ridge is chosen automatically."""
        return self.parameter == "ridge"

    @property
    def tunes_lasso(self) -> bool:
        """Whether the lasso is chosen automatically."""
        return self.parameter == "lasso"


NO_PENALTY = Penalty()
TUNED_RIDGE = TunedPenalty(parameter="ridge")


@dataclass(frozen=True, kw_only=True)
class Estimand:
    """The mean effect over the rows of the `target` arms: 0 is the controls and 1 the treated."""

    name: EstimandName
    target: tuple[int, ...]
    description: str

    @property
    def reweighted_arms(self) -> tuple[int, ...]:
        """The arms that represent rows of the other arm, and so need weights and an outcome model."""
        return self.target if len(self.target) == 2 else (1 - self.target[0],)

    def sum_over_target(self, arm_sizes: Sequence[FloatOrArray]) -> FloatOrArray:
        """Sum `arm_sizes`, the two arms' row counts or shares, over the target arms."""
        return sum(arm_sizes[arm] for arm in self.target)

    def compute_auto_clip(self, treated_share: FloatOrArray, n: float) -> FloatOrArray:
        """Return the clip at which no row has over 1/√(the smaller arm's rows) of its arm's weight.

        For the average effect it is √(the smaller arm's share/n). It stays below a constant propensity.
        """
        shares = (1 - treated_share, treated_share)
        clip = np.sqrt(np.minimum(*shares) / n) / self.sum_over_target(shares)
        return clip if len(self.target) == 2 else np.minimum(clip, shares[self.reweighted_arms[0]] / 2)


ESTIMANDS: dict[str, Estimand] = {
    "ate": Estimand(name="ate", target=(0, 1), description="the average effect"),
    "att": Estimand(name="att", target=(1,), description="the effect on the treated"),
    "atc": Estimand(name="atc", target=(0,), description="the effect on the controls"),
}


@dataclass(frozen=True, kw_only=True)
class Score:
    """The estimating equation that combines the two nuisance fits.

    Attributes:
        has_weights: Whether it has inverse-propensity weights, and so a clip, an imbalance and a tail share.
        has_arms: Whether the outcome is regressed by arm. Otherwise one regression uses all rows without the
            treatment, and neither the estimand nor the outcome model applies.
        depends_on_effect: Whether the estimate's error depends on the true effect.
        unused_options: The options that do not apply to it.
    """

    name: ScoreName
    has_weights: bool
    has_arms: bool
    depends_on_effect: bool
    unused_options: tuple[str, ...] = ()


SCORES: dict[str, Score] = {
    "aipw": Score(name="aipw", has_weights=True, has_arms=True, depends_on_effect=False),
    "partially-linear": Score(
        name="partially-linear",
        has_weights=False,
        has_arms=False,
        depends_on_effect=True,
        unused_options=AIPW_ONLY,
    ),
}


def get_score(options: Mapping[str, Any]) -> Score:
    """Return the score that `options` select."""
    name = options.get("score")
    return SCORES[check_choice("score", "aipw" if name is None else name, SCORES)]


@dataclass(frozen=True, kw_only=True)
class PropensityFit:
    """The treatment's regression on the covariates, and how its probabilities become weights.

    A numeric clip bounds both arms' probabilities below. An automatic one bounds only those of the estimand's
    reweighted arms, since the others cannot make a weight large.
    """

    penalty: Penalty | TunedPenalty = NO_PENALTY
    clip: float | Auto = 0.0
    normalize: bool = False
    fit_intercept: bool = True
    model: TreatmentModel = "logistic"
    lasso_grid: LassoGrid = "fine"

    @property
    def tuning_grid(self) -> LassoGrid | None:
        """The `lasso_grid` if it applies, which is to an automatic logistic lasso, and otherwise None."""
        return self.lasso_grid if self.penalty.tunes_lasso and self.model == "logistic" else None

    @property
    def auto_clip(self) -> bool:
        """Whether the clip follows from the sizes of the arms."""
        return self.clip == "auto"

    def resolve_clip(self, estimand: Estimand, treated_share: FloatOrArray, n: int | None) -> FloatOrArray:
        """Return the numeric clip for `n` rows, of which `treated_share` are treated."""
        if not self.auto_clip:
            return self.clip
        if n is None:
            raise InputError("The automatic clip depends on the sample size. Give `n`, or a numeric `clip`.")
        return estimand.compute_auto_clip(treated_share, n)

    def get_clipped_arms(self, estimand: Estimand) -> tuple[int, ...]:
        """Return the arms whose fitted probability is bounded below by the clip."""
        return estimand.reweighted_arms if self.auto_clip else (0, 1)

    def get_existence_threshold(self, threshold: FloatOrArray) -> FloatOrArray:
        """Return the kappa from which this fit does not exist, given the MLE's `threshold`."""
        return np.where(self.penalty.is_active, math.inf, threshold)

    @staticmethod
    def compute_status(kappa: Array, threshold: Array, ridge: Array) -> Index:
        """Return each design's `Status`: whether the fit exists, and can be computed to nine digits."""
        is_unstable = (ridge < MIN_RIDGE_PAST_THRESHOLD) & ~(kappa <= MAX_MLE_THRESHOLD_RATIO * threshold)
        has_no_mle = (ridge == 0) & (kappa >= threshold * (1 - 1e-13))
        return np.where(has_no_mle, Status.NO_MLE.value, is_unstable * Status.TOO_NEAR_THRESHOLD.value)


@dataclass(frozen=True, kw_only=True)
class OutcomeFit:
    """Linear regression with an intercept for each arm, and separate or pooled coefficients."""

    model: OutcomeModel = "separate"
    penalty: Penalty | TunedPenalty = NO_PENALTY

    def get_arm_groups(self, estimand: Estimand) -> tuple[tuple[int, ...], ...]:
        """Return the arms whose rows train each regression that `estimand` needs."""
        return ((0, 1),) if self.model == "pooled" else tuple((arm,) for arm in estimand.reweighted_arms)

    def get_min_training_size(self, estimand: Estimand, arm_sizes: Sequence[FloatOrArray]) -> FloatOrArray:
        """Return the size of the smallest regression, in the units of `arm_sizes`: rows or shares."""
        if self.model == "pooled":
            return arm_sizes[0] + arm_sizes[1]
        return np.minimum(*arm_sizes) if len(estimand.target) == 2 else arm_sizes[estimand.reweighted_arms[0]]

    def get_existence_threshold(self, threshold: FloatOrArray) -> FloatOrArray:
        """Return the p/n from which this fit does not exist, given the least-squares `threshold`."""
        return np.where(self.penalty.is_active, math.inf, threshold)

    @staticmethod
    def compute_status(p_over_n: Array, threshold: Array, ridge: Array) -> Index:
        """Return each design's `Status`: whether the fit exists, and can be computed to nine digits."""
        is_singular = p_over_n > MAX_LEAST_SQUARES_THRESHOLD_RATIO * threshold
        return (is_singular & (ridge < MIN_RIDGE_PAST_THRESHOLD)) * Status.NO_LEAST_SQUARES.value


MLE, LEAST_SQUARES = PropensityFit(), OutcomeFit()


@dataclass(frozen=True, kw_only=True)
class Estimator:
    """Everything that an analyst chooses. On data, `stratified` folds divide each arm evenly.

    `balanced` selects the partially linear estimator of `estimate`: the treatment's residual is made
    orthogonal to the covariates, and then weights both the outcome and the treatment.
    """

    scheme: Scheme
    propensity: PropensityFit = MLE
    outcome: OutcomeFit = LEAST_SQUARES
    estimand: Estimand = ESTIMANDS["ate"]
    stratified: bool = True
    score: Score = SCORES["aipw"]
    balanced: bool = False
    allows_spectral: bool = True

    @property
    def estimand_name(self) -> EstimandName | None:
        """The estimand's name, if the score has one."""
        return self.estimand.name if self.score.has_arms else None

    @property
    def outcome_model_name(self) -> OutcomeModel | None:
        """The outcome model's name, if the score has a choice of them."""
        return self.outcome.model if self.score.has_arms else None

    @property
    def penalties(self) -> tuple[Penalty | TunedPenalty, Penalty | TunedPenalty]:
        """The propensity's penalty and the outcome's."""
        return self.propensity.penalty, self.outcome.penalty

    @property
    def has_lasso(self) -> bool:
        """Whether either fit has a lasso."""
        return self.propensity.penalty.has_lasso or self.outcome.penalty.has_lasso

    @property
    def penalty_name(self) -> str:
        """The name of the main penalty option: lasso if either fit has one, else ridge."""
        return "lasso" if self.has_lasso else "ridge"

    @property
    def can_be_biased(self) -> bool:
        """Whether the score or an outcome penalty can bias the estimate, in any design of an array call."""
        return self.score.depends_on_effect or bool(np.count_nonzero(self.outcome.penalty.is_active))

    @property
    def spectral_ratio(self) -> float:
        """The p/n above which `estimate` replaces this estimator by the spectral method, or infinity."""
        treatment, outcome = self.penalties
        is_default = treatment.tunes_ridge or (
            self.propensity.model == "linear" and not np.any(treatment.is_active)
        )
        is_default &= self.balanced and self.scheme.name == "none" and not np.any(outcome.is_active)
        return MAX_LEAST_SQUARES_RATIO if is_default and self.allows_spectral else math.inf

    def with_propensity(self, **changes: Any) -> Estimator:
        """Return a copy with `changes` applied to the propensity fit."""
        return replace(self, propensity=replace(self.propensity, **changes))

    def with_penalties(
        self, propensity: Penalty | TunedPenalty, outcome: Penalty | TunedPenalty
    ) -> Estimator:
        """Return a copy with these penalties on the two fits."""
        outcome_fit = replace(self.outcome, penalty=outcome)
        return replace(self.with_propensity(penalty=propensity), outcome=outcome_fit)

    def with_ridge(self, ridge: FloatOrArray) -> Estimator:
        """Return a copy with `ridge` as the propensity's only penalty."""
        return self.with_propensity(penalty=Penalty(ridge=ridge))


def apply_preset(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` merged over the settings of the software that `like` names."""
    if "like" not in options:
        return dict(options)
    software, score = check_choice("like", options["like"], SOFTWARE_PRESETS), get_score(options)
    preset = {
        name: value for name, value in SOFTWARE_PRESETS[software].items() if name not in score.unused_options
    }
    if options.get("scheme", "k-fold") != "k-fold" or "fold_sizes" in options:
        preset.pop("folds", None)
    if options.keys() & {"folds", "repeats", "fold_sizes"}:
        preset["scheme"] = "k-fold"
    if not score.has_arms:
        preset["balanced"] = software == "estimate"
        if software == "doubleml":
            preset["stratified"] = False  # DoubleMLIRM stratifies its folds, and DoubleMLPLR does not
    if "lasso" in options or "treatment_sd" in options or options.get("treatment_model") == "linear":
        preset.pop("ridge", None)  # the preset's ridge is for logistic regression without a lasso
    return preset | dict(options)

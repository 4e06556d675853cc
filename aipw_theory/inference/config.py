"""The validated options of an analysis of data."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from aipw_theory.estimator.sample import check_repeats
from aipw_theory.exceptions import InputError, WayOut
from aipw_theory.io.table_config import parse_column_name
from aipw_theory.model.estimator import AIPW_ONLY, MAX_LEAST_SQUARES_RATIO, Estimator
from aipw_theory.model.parse_design import is_auto, resolve_estimator
from aipw_theory.numerics.intervals import resolve_level
from aipw_theory.utils.validation import check_number, quote_option

DEFAULT_PRESET = "estimate"
_NOT_SPECTRAL = (
    *("propensity", "ridge", "scheme", "folds", "fold_sizes", "fold_column", "repeats", "frequency"),
    *("missing_outcomes", "imputation", "multiway", "replicate_weights"),
)

type Adjustment = Literal["auto", "least-squares", "spectral"]


@dataclass(frozen=True, kw_only=True)
class AnalysisConfig:
    """The estimator, and the options that apply only to data."""

    estimator: Estimator
    like: str
    linear: bool
    replicates_preset: bool  # True for other software's unpenalised estimator, which is run unchecked
    level: float
    seed: int
    independent: bool
    propensity: str | float | None  # a column name, or one probability for all rows
    fold_column: str | None
    infers_fold_count: bool  # True if the levels of `fold_column` set the number of folds
    has_score_option: bool  # True if the calling command accepts `score`
    _options: Mapping[str, Any]

    @property
    def propensity_column(self) -> str | None:
        """The column of known propensities, if any."""
        return self.propensity if isinstance(self.propensity, str) else None

    @property
    def auxiliary_columns(self) -> list[str]:
        """The columns of propensities and folds, which are read but are not covariates."""
        return [name for name in (self.propensity_column, self.fold_column) if name is not None]

    @property
    def selects_outcome_model(self) -> bool:
        """Whether neither `outcome_model` nor `like` fixes the outcome model."""
        return self.like == DEFAULT_PRESET and "outcome_model" not in self._options

    @property
    def spectral_conflicts(self) -> list[str]:
        """The options in use that the spectral method does not support."""
        neutral = {"like": DEFAULT_PRESET, "treatment_model": "linear", "scheme": "none", "repeats": 1}
        names = ("like", "treatment_model", *_NOT_SPECTRAL)
        values = {name: self._options.get(name) for name in names}
        return [
            name
            for name, value in values.items()
            if value is not False and value not in (None, neutral.get(name))
        ]

    @property
    def wide_ratio(self) -> float | None:
        """The p/n above which the spectral method runs, or None if it never does."""
        if self.estimator.score.has_weights or self.spectral_conflicts:
            return None
        return {"auto": MAX_LEAST_SQUARES_RATIO, "spectral": 0.0}.get(self._options.get("adjustment", "auto"))

    def suggest_spectral(self) -> WayOut:
        """Suggest the options under which a wide table gets the spectral method."""
        suggestion = self.suggest_partially_linear("the spectral method", self.spectral_conflicts)
        changes = {"adjustment": "spectral"} if self._options.get("adjustment") == "least-squares" else {}
        return WayOut(suggestion.words, {**suggestion.options, **changes})

    def with_options(self, **changes: Any) -> AnalysisConfig:
        """Resolve the user's options again with `changes`, in which None removes an option."""
        options = {name: value for name, value in {**self._options, **changes}.items() if value is not None}
        return resolve_analysis_config(options, has_score_option=self.has_score_option)

    def with_linear_treatment_model(self) -> AnalysisConfig:
        """Return the configuration for a continuous treatment."""
        if self._options.get("treatment_model") == "logistic":
            raise InputError(
                "A logistic model cannot fit a continuous treatment. Leave out `treatment_model`."
            )
        return self.with_options(treatment_model="linear")

    def suggest_partially_linear(self, description: str, unsupported: Sequence[str] = ()) -> WayOut:
        """Suggest the partially linear score, without `unsupported` options or those only AIPW accepts."""
        conflicts = [*unsupported, *(name for name in AIPW_ONLY if self._options.get(name))]
        if conflicts:
            description += f", without {' and '.join(map(quote_option, conflicts))}"
        return WayOut(description, {"score": "partially-linear", **dict.fromkeys(conflicts)})


def resolve_analysis_config(options: Mapping[str, Any], *, has_score_option: bool = True) -> AnalysisConfig:
    """Validate `options`. Those that are absent come from the preset `like`."""
    like = options.get("like", DEFAULT_PRESET)
    default_scheme = {"scheme": "k-fold"} if "fold_column" in options else {}
    if "ridge" in options and not is_auto(options["ridge"]):
        check_number("`ridge`, unless it is 'auto',", options["ridge"], 0, infinite=True)
    if "ridge" in options and "propensity" in options:
        raise InputError("`propensity` and `ridge` conflict: a given propensity is not fitted.")
    estimator = resolve_estimator({"like": like, **default_scheme, **options})
    propensity_fit, is_foreign = estimator.propensity, like != DEFAULT_PRESET
    for name in ("ridge", "propensity"):
        if name in options and propensity_fit.model == "linear":
            raise InputError(
                f"{quote_option(name)} applies to a logistic propensity. A continuous treatment, like any "
                "linear treatment model, is fitted by least squares. Leave it out."
            )
    check_repeats(estimator.scheme.repeats)
    if "fold_column" in options and (estimator.scheme.repeats > 1 or "fold_sizes" in options):
        raise InputError("`fold_column` fixes one partition. Leave out `repeats` and `fold_sizes`.")
    linear = options.get("linear", is_foreign)
    if not estimator.score.has_arms:
        # Its residuals come from one regression, with the treatment as a column.
        pooled = replace(estimator.outcome, model="pooled")
        estimator = replace(estimator, outcome=pooled, balanced=estimator.balanced or not linear)
    is_regularised = propensity_fit.penalty.is_active or propensity_fit.auto_clip
    config = AnalysisConfig(
        estimator=estimator,
        like=like,
        linear=linear,
        replicates_preset=is_foreign and linear and not is_regularised,
        level=resolve_level(options.get("level", 0.95)),
        seed=options.get("seed", 0),
        independent=options.get("independent", False),
        propensity=_parse_propensity(options["propensity"]) if "propensity" in options else None,
        fold_column=parse_column_name("fold_column", options["fold_column"])
        if "fold_column" in options
        else None,
        has_score_option=has_score_option,
        infers_fold_count=estimator.scheme.name == "k-fold" and "folds" not in options,
        _options=options,
    )
    if options.get("adjustment") == "spectral" and config.wide_ratio is None:
        names = " or ".join(map(quote_option, config.spectral_conflicts)) or "`score` 'aipw'"
        raise InputError(
            f"`adjustment` 'spectral' cannot be combined with {names}.", [config.suggest_spectral()]
        )
    return config


def _parse_propensity(value: Any) -> str | float:
    """Parse `value` as a probability if it has a decimal point, even as text, or else as a column name."""
    name = parse_column_name("propensity", value)
    with suppress(ValueError):
        value = float(name) if "." in name else value
    if isinstance(value, float):
        return check_number("propensity", value, 0, 1, above=True, below=True)
    return name

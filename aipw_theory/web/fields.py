"""The page's fields. Each holds the text of the option with its name."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from aipw_theory.api.plan import PowerOptions
from aipw_theory.model.options import DESIGN_OPTIONS
from aipw_theory.options import get_declarations
from aipw_theory.planning.curve import PENALTY_OPTIONS

EXAMPLE = {"n": 10_000, "p": 700, "gamma": 0.1}  # the study of Jiang, Mukherjee, Sen and Sur (2025)
DEFAULT_POWER = 0.8
OPTIONS = DESIGN_OPTIONS | get_declarations(PowerOptions)
LASSOS = ("lasso", "outcome_lasso")
# These selects are not options. They determine which other fields apply, and those fields' defaults.
SELECTOR_NAMES = ("treatment_kind", "outcome_kind", "adjustment")
PILOT_ESTIMATES = (
    "gamma", "treatment_sd", "sigma0", "sigma1", "effect_sd", "outcome_sd", "confounding", "risk",
    "design_effect", "nonzero",
)  # fmt: skip
# Hidden fields, which form.py writes and reads. A pilot's record is its estimate and then its interval.
HIDDEN_LISTS = ("design_effect_basis", *(f"pilot_{name}" for name in PILOT_ESTIMATES))
HIDDEN = (*HIDDEN_LISTS, "pilot_effect", *(f"tuned_{name}" for name in PENALTY_OPTIONS))
_SPLIT_SCHEMES = ("three-way", "cyclic", "single-split")
_UNSUPPORTED_BY_DOUBLEML = {"scheme": _SPLIT_SCHEMES, "outcome_model": ("pooled",)}
# For each software, the values that it lacks of each option. An empty tuple stands for every nonzero value.
UNSUPPORTED_VALUES: dict[str, dict[str, tuple[str, ...]]] = {
    "doubleml": _UNSUPPORTED_BY_DOUBLEML,
    "doubleml-r": _UNSUPPORTED_BY_DOUBLEML | {"normalize": ()},
    "r-aipw": {"scheme": _SPLIT_SCHEMES, "score": (), "normalize": ()},
    "teffects": {"scheme": (*_SPLIT_SCHEMES, "k-fold"), "outcome_model": ("pooled",)}
    | dict.fromkeys(("score", "folds", "repeats", "fold_sizes", "clip", "normalize", *PENALTY_OPTIONS), ()),
    "estimate": dict.fromkeys((*LASSOS, "outcome_ridge"), ()),
}
_BINARY_TREATMENT, _CONTINUOUS_OUTCOME = {"treatment_kind": "binary"}, {"outcome_kind": "continuous"}
_AIPW, _LASSO = {"score": ""}, {"adjustment": "lasso"}
_KINDS = {"binary": "Binary (0/1)", "continuous": "Continuous"}
_YES_NO = {"": "no", "true": "yes"}
_AS_SOFTWARE = {"": "as the software does"}


@dataclass(frozen=True)
class Field:
    """A form field. A `hint` of None is the option's description, and `title` overrides the option's label.

    `choices` maps values to their labels. `slider` is its minimum, maximum and step. Unless the selects have
    the values in `requires`, the field is hidden and ignored, but keeps its text. Without a value, it is
    shown only with one of the options in `shown_with`.
    """

    name: str
    hint: str | None = None
    _: KW_ONLY
    title: str | None = None
    choices: Mapping[str, str] | None = None
    slider: tuple[float, float, float] | None = None
    requires: Mapping[str, str] = frozendict()
    shown_with: tuple[str, ...] = ()
    shows_default: bool = True

    @property
    def label(self) -> str:
        """The text beside the control."""
        return self.title or (self.name in OPTIONS and OPTIONS[self.name].label) or self.name


VISIBLE_GROUPS = {
    "Your study": (
        Field("n", "", slider=(100, 20_000, 100)),
        Field("p", "", slider=(1, 2000, 1)),
        Field("correlation", "Between adjacent covariates, AR(1). It matters only to a penalty."),
        Field("treatment_kind", "", title="Treatment", choices=_KINDS),
        Field("treated_share", "", slider=(0.01, 0.99, 0.01), requires=_BINARY_TREATMENT),
        Field(
            "gamma",
            "The sd of the true log-odds of treatment: 0 is a randomised trial, and 1 an AUC of about 0.74.",
            slider=(0, 4, 0.05),
        ),
        Field(
            "treatment_sd",
            "The residual sd. For a continuous treatment, the signal is the sd of its linear predictor.",
            requires={"treatment_kind": "continuous"},
        ),
        Field("outcome_kind", "", title="Outcome", choices=dict(reversed(_KINDS.items()))),
        Field("sigma0", "The residual sd, given the covariates.", requires=_CONTINUOUS_OUTCOME),
        Field(
            "sigma1", "If it differs from the controls'.", requires=_BINARY_TREATMENT | _CONTINUOUS_OUTCOME
        ),
        Field("risk", "The mean outcome under control.", requires={"outcome_kind": "binary"}),
        Field("effect", "The true effect, in the outcome's units.", shown_with=("risk", "score")),
    ),
    "Your analysis": (
        Field(
            "like",
            "",
            choices={
                "": "None: a three-way split",
                "doubleml": "DoubleML for Python",
                "doubleml-r": "DoubleML for R",
                "r-aipw": "AIPW for R",
                "teffects": "Stata's teffects aipw",
                "estimate": "aipw-theory estimate",
            },
        ),
        Field(
            "score", "", choices={"": "AIPW (doubly robust)", "partially-linear": "Partially linear model"}
        ),
        Field("adjustment", "", title="Nuisance models", choices={"all": "All covariates", "lasso": "Lasso"}),
        Field(
            "lasso_grid",
            "The penalties that cross-validation of the propensity model chooses from.",
            choices={"": "Fine", "sklearn": "scikit-learn's default"},
            requires=_LASSO | _BINARY_TREATMENT,
        ),
        Field("nonzero", "Covariates that predict both treatment and outcome. Try several.", requires=_LASSO),
        Field("outcome_sd", "The sd of the outcome's linear predictor.", shown_with=("risk", "confounding")),
        Field(
            "confounding",
            "The correlation of the outcome's and the treatment's linear predictors, from -1 to 1.",
            shown_with=("risk", "outcome_sd"),
        ),
    ),
}
_COLLAPSED_FIELDS = {
    "Cross-fitting": (
        Field(
            "scheme",
            "Which rows train the models, and which are scored with them.",
            choices=_AS_SOFTWARE
            | {name: name for name in OPTIONS["scheme"].choices}
            | {"none": "no cross-fitting"},
        ),
    ),
    "Treatment model": (
        Field("ridge"),
        Field("lasso", "A number, or auto for cross-validation's.", requires=_LASSO),
        Field("clip", requires=_AIPW),
        Field("normalize", choices=_YES_NO, requires=_AIPW),
        Field("no_fit_intercept", "", choices=_YES_NO, requires=_BINARY_TREATMENT),
        Field(
            "treatment_model",
            "",
            choices={"": "logistic", "linear": "linear"},
            requires=_BINARY_TREATMENT | {"score": "partially-linear"},
        ),
    ),
    "Outcome model": (
        Field("estimand", choices={"": "ATE", "att": "ATT", "atc": "ATC"}, requires=_AIPW),
        Field(
            "outcome_model",
            "",
            choices=_AS_SOFTWARE | {"separate": "separate in each arm", "pooled": "pooled"},
            requires=_AIPW,
        ),
        Field("outcome_ridge"),
        Field("outcome_lasso", "The alpha of scikit-learn's Lasso, or auto.", requires=_LASSO),
    ),
    "True coefficients": (Field("effect_sd"), Field("decay", requires=_LASSO)),
    "Correlated covariates": (
        Field(
            "correlated",
            "All that an old design file says. A penalty then needs `correlation` or `eigenvalues`.",
            title="Correlated",
            choices=_YES_NO,
            shown_with=("correlated",),
        ),
        *map(Field, ("alignment", "eigenvalues")),
        Field("eigenvalue_shares", shown_with=("eigenvalues",)),
        Field("signal_shares", shown_with=("eigenvalues",)),
    ),
}
# Beside the power curve. The effect and the design effect are the same fields as above, shown twice.
POWER_FIELDS = (
    Field("effect", "", title="Effect to detect", shows_default=False),
    Field("power", "", title="Target power"),
    Field("cluster_size", "If the rows come in clusters.", title="Cluster size"),
    Field("design_effect", "What the clusters multiply the variance by.", shown_with=("cluster_size",)),
    Field("cluster_freedom", title="Degrees of freedom per cluster", shown_with=("cluster_size",)),
)


def _add_declared_fields(groups: Mapping[str, tuple[Field, ...]]) -> dict[str, tuple[Field, ...]]:
    """Add a plain field, under its help section, for each design option that has a label but no field."""
    names = {field.name for group in (*VISIBLE_GROUPS.values(), *groups.values()) for field in group}
    groups = dict(groups)
    for name, option in DESIGN_OPTIONS.items():
        if option.label and option.section and name not in names:
            groups[option.section] = (*groups.get(option.section, ()), Field(name))
    return groups


COLLAPSED_GROUPS = _add_declared_fields(_COLLAPSED_FIELDS)
FIELDS = {
    field.name: field for group in (*VISIBLE_GROUPS.values(), *COLLAPSED_GROUPS.values()) for field in group
}
FIELDS |= {field.name: field for field in (*POWER_FIELDS, *map(Field, HIDDEN)) if field.name not in FIELDS}

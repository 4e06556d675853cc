"""The form's state: field texts to options and back, defaults, and the changes that a button makes.

A select changes no other field, so typed values survive it. An empty field has its default.
The public functions validate the values. Hidden fields record which values came from a design file or a
button, since those hold only at the pilot's cluster size or the present n. A record applies for as long as
the visible field has the recorded value.
"""

import math
from contextlib import suppress
from decimal import Decimal
from typing import Any
from unicodedata import normalize

from aipw_theory.exceptions import InputError
from aipw_theory.model import design_file
from aipw_theory.model.estimator import MAX_LEAST_SQUARES_RATIO, apply_preset
from aipw_theory.model.options import DESIGN_OPTIONS
from aipw_theory.planning.alternatives import Options
from aipw_theory.planning.curve import PENALTY_OPTIONS
from aipw_theory.report.option_syntax import format_flag, format_option_references
from aipw_theory.utils.formatting import parse_number
from aipw_theory.web import fields
from aipw_theory.web.fields import FIELDS, LASSOS, OPTIONS, PILOT_ESTIMATES, SELECTOR_NAMES

_PER_EIGENVALUE_FIELDS = ("eigenvalue_shares", "signal_shares")
_LIST_FIELDS = ("fold_sizes", "eigenvalues", *_PER_EIGENVALUE_FIELDS, *fields.HIDDEN_LISTS)
_DEFAULT_RISK, _DEFAULT_NONZERO = 0.2, 10


def parse_fields(texts: Options) -> dict[str, Any]:
    """Return the options in the non-empty fields. Other names are dropped, so no value can name a file."""
    filled = {name: text for name in FIELDS if (text := format_field_value(name, texts.get(name)))}
    return {
        name: [*map(_parse_value, text.split(","))] if name in _LIST_FIELDS else _parse_value(text)
        for name, text in filled.items()
    }


def resolve_fields(values: Options) -> dict[str, Any]:
    """Return the parsed `values` that apply, over the defaults that are listed under "default_names"."""
    values = add_selectors(values)
    applicable = {name: value for name, value in values.items() if _is_applicable(name, values)}
    defaults = {name: value for name, value in _get_defaults(applicable).items() if name not in applicable}
    merged = defaults | applicable
    return {name: merged[name] for name in FIELDS if name in merged} | {"default_names": list(defaults)}


def add_selectors(options: Options) -> dict[str, Any]:
    """Return `options` with the value that they imply for each selector that they omit."""
    selectors = {
        "treatment_kind": "continuous" if "treatment_sd" in options else "binary",
        "outcome_kind": "binary" if "risk" in options else "continuous",
        "adjustment": "lasso" if uses_lasso(options) else "all",
    }
    # An omitted lasso is 0 as an option, but auto as a field.
    lassos = dict.fromkeys(LASSOS, 0) if uses_lasso(options) and "adjustment" not in options else {}
    return {**selectors, **lassos, **options}


def format_fields(options: Options) -> dict[str, str]:
    """Return the text of each option that has a field. None clears it, but p never yields to a ratio."""
    names = (name for name in options if name in FIELDS and (name, options[name]) != ("p", None))
    return {name: format_field_value(name, options[name]) for name in names}


def format_field_value(name: str, value: Any) -> str:
    """Return the text of the field `name` for `value`. A select shows its default as the empty entry."""
    rounded = float(f"{value:.6g}") if isinstance(value, float) else value
    text, choices = _format_value(rounded).strip(), FIELDS[name].choices
    is_default = choices and name in OPTIONS and text == OPTIONS[name].fallback and text not in choices
    return "" if is_default else text


def format_setting(name: str, value: Any) -> str:
    """Return "label: value" for the field `name`."""
    field, text = FIELDS[name], format_field_value(name, value)
    if isinstance(value, list) and len(value) > 5:
        text = f"{len(value):,} numbers"
    return f"{field.label}: {(field.choices or {}).get(text, text)}"


def substitute_labels(text: str) -> str:
    """Replace the option references in the message `text` with the page's labels."""
    return format_option_references(
        text,
        {*DESIGN_OPTIONS, *FIELDS, "nonlinearity"},
        lambda name: f"“{FIELDS[name].label}”" if name in FIELDS else format_flag(name),
        lambda options: ", ".join(format_setting(name, options[name]) for name in options if name in FIELDS),
    )


def select_design_options(options: Options, *excluded: str) -> dict[str, Any]:
    """Return the design's `options` other than `excluded`. An empty `effect` is the pilot's."""
    merged = {"effect": options["pilot_effect"], **options} if "pilot_effect" in options else options
    return {name: value for name, value in merged.items() if name in DESIGN_OPTIONS and name not in excluded}


def complete_changes(options: Options, changes: Options) -> dict[str, Any]:
    """Return the changes of the fields that add the design options `changes` to `options`, and nothing else.

    They set the selectors, clear the hidden fields that would start to apply, and keep a default that would
    lapse but still matters: `outcome_sd` sets the noise of a binary outcome.
    """
    if changes.keys() <= set(SELECTOR_NAMES):  # These are as a choice in the select itself.
        return dict(changes)
    merged = {**options, **changes, **dict.fromkeys(SELECTOR_NAMES)}
    target = add_selectors(parse_fields(merged))
    revealed = (name for name in FIELDS if _is_applicable(name, target) and not _is_applicable(name, options))
    implied = {name: value for name, value in target.items() if merged.get(name) is None}
    lapsed = {"outcome_sd", "confounding"} & set(options["default_names"]) - _get_defaults(target).keys()
    return {
        **dict.fromkeys(revealed),
        **{name: options[name] for name in lapsed if "risk" in options},
        **changes,
        **{name: value for name, value in implied.items() if value != options.get(name) or name in changes},
        **record_design_effect(changes, options),
    }


def apply_changes(options: Options, changes: Options) -> dict[str, Any]:
    """Return the resolved options after a button has written `changes` to the fields."""
    typed = {name: value for name, value in options.items() if name not in options["default_names"]}
    return resolve_fields(parse_fields({**typed, **format_fields(changes)}))


def find_unsupported_options(options: Options) -> list[str]:
    """Return the names of the `options` whose values the selected software lacks."""
    return [
        name
        for name, values in fields.UNSUPPORTED_VALUES.get(options.get("like", ""), {}).items()
        if options.get(name) and (not values or options[name] in values)
    ]


def uses_lasso(options: Options) -> bool:
    """Return whether either nuisance model has a lasso."""
    return any(options.get(name) for name in LASSOS)


def find_collapsed_settings(options: Options) -> dict[str, Options]:
    """Map each option that is set in the collapsed section to the changes that clear it."""
    implied = set(_PER_EIGENVALUE_FIELDS if "eigenvalues" in options else ())
    implied |= {name for name in LASSOS if options.get(name) == "auto"}  # "adjustment" shows these.
    names = (field.name for group in fields.COLLAPSED_GROUPS.values() for field in group)
    return {
        name: dict.fromkeys((name, *(_PER_EIGENVALUE_FIELDS if name == "eigenvalues" else ())))
        for name in names
        if name in options and name not in implied
    }


def find_default_inputs(options: Options) -> dict[str, str]:
    """Map each visible, empty field that describes the study to the text of its default."""
    state = build_form_state(options)
    return {
        field.name: text
        for group in fields.VISIBLE_GROUPS.values()
        for field in group
        if (text := state["placeholders"].get(field.name))
        and not (field.choices or field.name in state["hidden"] or field.name == "sigma1")
    }


def build_form_state(options: Options) -> dict[str, Any]:
    """Return the state that page.js needs to update the form for the resolved `options`."""
    values = {name: option.fallback for name, option in OPTIONS.items()} | {"power": fields.DEFAULT_POWER}
    if "risk" not in options:
        values["effect"] = None  # The effect is unknown, not 0.
    if "eigenvalues" in options:
        values["correlation"] = None
    with suppress(InputError):
        values |= apply_preset(options)
    values |= {**select_design_options(options), **options}
    if values["scheme"] != "k-fold" and options.keys().isdisjoint({"repeats", "fold_sizes"}):
        values |= {name: options.get(name) for name in ("folds", "repeats")}
    texts, typed = format_fields(values), options.keys() - options["default_names"]
    return {
        "hidden": [field.name for field in FIELDS.values() if _is_hidden(field, options)],
        "hiddenPower": [field.name for field in fields.POWER_FIELDS if _is_hidden(field, options)],
        "sliders": texts,
        "placeholders": {name: text for name, text in texts.items() if name not in typed},
        "collapsedCount": len(find_collapsed_settings(options)),
    }


def record_pilot(stored: Options, given: Options, options: Options) -> dict[str, Any]:
    """Return the changes to `options` that record what the design file `stored` supplied beside `given`."""
    # The file's `nonzero` is read only with a lasso, which the page may select later.
    intervals = design_file.read_pilot_intervals(stored, {**given, "lasso": "auto"})
    changes: dict[str, Any] = {
        f"pilot_{name}": [options[name], *intervals[name]] for name in PILOT_ESTIMATES if name in intervals
    }
    if "effect" not in given:
        changes |= {"effect": None, "pilot_effect": options.get("effect")}
    return changes | record_design_effect(options, options)


def record_design_effect(changes: Options, options: Options) -> dict[str, Any]:
    """Return the record that a design effect in `changes` is for the cluster size in `options`."""
    if "design_effect" not in changes:
        return {}
    cluster_size = [options["cluster_size"]] if "cluster_size" in options else []
    return {"design_effect_basis": [changes["design_effect"], *cluster_size]}


def record_penalties(changes: Options) -> dict[str, Any]:
    """Return the record of each finite positive penalty in a button's `changes`, and clear the others'."""
    return {
        f"tuned_{name}": value if isinstance(value, int | float) and 0 < value < math.inf else None
        for name, value in changes.items()
        if name in PENALTY_OPTIONS
    }


def get_retuning_changes(options: Options) -> dict[str, Any]:
    """Return the changes that make each penalty from a button follow n. `outcome_ridge` has no auto."""
    return {
        name: None if name == "outcome_ridge" else "auto"
        for name in PENALTY_OPTIONS
        if _is_unchanged(options, name, options.get(f"tuned_{name}"))
    }


def attach_pilot(plan_options: Options, options: Options) -> dict[str, Any]:
    """Return `plan_options` with the pilot's unchanged values moved into a `design` mapping.

    `plan` then validates the cluster size and computes `pilot_range` as it does for the design file itself.
    """
    stored: dict[str, Any] = {}
    intervals = {}
    for name in PILOT_ESTIMATES:
        if record := _get_matching_record(options, name, f"pilot_{name}"):
            stored[name], intervals[name] = options[name], record[1:]
    basis = _get_matching_record(options, "design_effect", "design_effect_basis")
    if not (stored or basis):
        return dict(plan_options)
    if "treatment_sd" in options:  # The design file's reader then ignores `intercept`.
        stored["treatment_sd"] = options["treatment_sd"]
    overrides = {name: value for name, value in plan_options.items() if name not in stored}
    if "design_effect" in stored or basis:
        stored["design_effect"] = options["design_effect"]
        overrides.pop("design_effect", None)
    if "cluster_size" in options and basis:
        stored["cluster_size"] = basis[1] if len(basis) > 1 else None
    required = {name: OPTIONS[name].fallback for name in ("intercept", "sigma0", "sigma1", "effect_sd")}
    required |= {name: options.get(name) for name in ("n", "p", "gamma")}
    header = {"format": design_file.FORMAT, "version": design_file.VERSION, "correlated": False}
    return overrides | {"design": header | required | stored | {"intervals": intervals}}


def _get_matching_record(options: Options, name: str, record_name: str) -> list[Any]:
    """Return the list in the field `record_name` if it starts with the value of `name`, or else []."""
    record = options.get(record_name, [None])
    return record if _is_unchanged(options, name, record[0]) else []


def _is_unchanged(options: Options, name: str, recorded_value: Any) -> bool:
    text, recorded_text = (format_field_value(name, value) for value in (options.get(name), recorded_value))
    return name in options and text == recorded_text


def _format_value(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "true" if value else ""
    if isinstance(value, list | tuple):
        return ",".join(map(_format_value, value))
    return value if isinstance(value, str) else str(value).removesuffix(".0")


def _parse_value(text: str) -> Any:
    """Parse a number such as 2,000, 30% or 0,3, or else return `text` in lower case."""
    word = normalize("NFKC", text).strip().lower()
    digits = word.replace("−", "-").removesuffix("%").strip()
    if math.isnan(number := parse_number(digits, thousands=",")):
        number = parse_number(digits, decimal=",")
    if math.isnan(number):
        return True if word == "true" else word
    if word.endswith("%"):
        number = float(Decimal(str(number)) / 100)  # Exact in decimal: 0.7% is 0.007.
    return int(number) if number.is_integer() and abs(number) < 1e15 else number


def _is_applicable(name: str, options: Options) -> bool:
    return all(options.get(select, "") == value for select, value in FIELDS[name].requires.items())


def _is_hidden(field: fields.Field, options: Options) -> bool:
    is_unused = bool(field.shown_with) and options.keys().isdisjoint((field.name, *field.shown_with))
    return is_unused or not _is_applicable(field.name, options)


def _get_defaults(options: Options) -> dict[str, Any]:
    """Return the page's defaults where an option has no fallback, or the page needs another."""
    defaults: dict[str, Any] = dict(fields.EXAMPLE)
    if options["treatment_kind"] == "continuous":
        defaults["treatment_sd"] = 1
    elif "sigma0" in options:
        defaults["sigma1"] = options["sigma0"]
    if options["outcome_kind"] == "binary":
        defaults["risk"] = _DEFAULT_RISK
    n, p, risk = (options.get(name, defaults.get(name)) for name in ("n", "p", "risk"))
    if options["adjustment"] == "lasso":
        max_nonzero = max(p // 3, 1) if isinstance(p, int) else _DEFAULT_NONZERO  # Three sets of covariates.
        defaults |= dict.fromkeys(LASSOS, "auto") | {"nonzero": min(_DEFAULT_NONZERO, max_nonzero)}
    # The spectral method needs the signal too. It is suggested for a wide design, and on `estimate`'s curves.
    is_wide = isinstance(n, int) and isinstance(p, int) and p > MAX_LEAST_SQUARES_RATIO * n
    has_spectral_curves = options.get("like") == "estimate" and "score" in options and not risk
    if options["adjustment"] == "lasso" or options.get("outcome_ridge") or is_wide or has_spectral_curves:
        # The signal is as strong as the default noise, or half of the sd of a binary outcome.
        is_risk = isinstance(risk, float) and 0 < risk < 1
        signal = float(f"{(risk * (1 - risk)) ** 0.5 / 2:.1g}") if is_risk else 1
        defaults |= {"outcome_sd": signal, "confounding": 1}
    return defaults

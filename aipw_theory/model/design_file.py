"""The design file that `calibrate` writes and the `design` option names."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from aipw_theory.exceptions import InputError, NoAnswerError
from aipw_theory.model.design import UnresolvedDesign
from aipw_theory.model.estimator import get_score
from aipw_theory.model.options import DESIGN_OPTIONS
from aipw_theory.model.parse_design import resolve_design, resolve_estimator
from aipw_theory.results import Result
from aipw_theory.utils.validation import check_bool, check_number, quote_option

FORMAT = "aipw-theory-design"
VERSION = 4
MAX_BYTES = 10_000_000  # a hundred times the file of a pilot with 5,000 covariates
MAX_PILOT_GAMMA = 20.0  # the largest that a pilot can distinguish from infinity

# The keys that each version added. effect_sd is null where an arm was too small to estimate it.
_REQUIRED_KEYS = ("n", "p", "gamma", "intercept", "sigma0", "sigma1", "effect_sd")
_KEYS_BY_VERSION = {
    1: _REQUIRED_KEYS,
    2: ("like", "eigenvalues", "eigenvalue_shares", "signal_shares", "outcome_sd", "confounding"),
    3: (
        "score", "treatment_sd", "estimand", "outcome_model", "risk", "effect", "design_effect",
        "cluster_size", "cluster_freedom",
    ),
    4: ("nonzero",),
}  # fmt: skip
# An option replaces the stored values that it conflicts with, and these, which were estimated given it.
_DEPENDENCIES = {
    "eigenvalue_shares": ("correlation", "eigenvalues"),
    "signal_shares": ("correlation", "eigenvalues"),
    "effect": ("risk", "sigma0", "sigma1"),
    "design_effect": ("cluster_size",),
}


def parse_design(options: Mapping[str, Any], *, arrays: bool = False) -> UnresolvedDesign:
    """Return the design that `options` describe, over the design file that they name, if any."""
    return resolve_design(merge_design_file(options), arrays=arrays)


def merge_design_file(options: Mapping[str, Any], *, penalised: bool = False) -> dict[str, Any]:
    """Return `options` with `design` replaced by its stored values, which the other options override.

    `penalised` states that the caller will apply a ridge penalty of its own.
    """
    if "design" not in options:
        return dict(options)
    stored = read_design(options["design"])
    selected = select_stored_options(stored, options)
    required = [name for name in _REQUIRED_KEYS if name in selected and name != "effect_sd"]
    if missing := [quote_option(name) for name in required if selected[name] is None]:
        raise InputError(f"The design has no value for {', '.join(missing)}. Give a value beside it.")
    merged = {name: value for name, value in {**selected, **options}.items() if value is not None}
    del merged["design"]
    if stored["correlated"]:
        check_spectrum_for_penalty(merged, penalised=penalised)
    return merged


def check_spectrum_for_penalty(options: Mapping[str, Any], *, penalised: bool = False) -> None:
    """Reject a penalty on covariates that are correlated with no known spectrum, as in a version 1 file."""
    if "correlation" in options or "eigenvalues" in options:
        return
    if penalised or any(penalty.depends_on_correlation for penalty in resolve_estimator(options).penalties):
        raise NoAnswerError(
            "A penalty depends on how the covariates are correlated, and this design says only that they "
            "are.\nRun calibrate again: it now stores their spectrum."
        )


def read_pilot_intervals(stored: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, list[float]]:
    """Return the two ends of the interval of each `stored` estimate that `options` do not override."""
    intervals, estimates = stored.get("intervals"), select_stored_options(stored, options)
    validated = {}
    for name, ends in intervals.items() if isinstance(intervals, Mapping) else ():
        # The intercept's interval is mostly gamma's, transformed by the observed treated share.
        if estimates.get(name) is not None and name != "intercept":
            subject = f"The design's interval for {name}"
            if not isinstance(ends, list | tuple) or len(ends) != 2:
                raise InputError(f"{subject} must be two numbers; got {ends!r:.60}.")
            values: Iterable[float] = (
                check_number(subject, MAX_PILOT_GAMMA if end is None else end) for end in ends
            )
            values = map(round, values) if name == "nonzero" else values
            validated[name] = [value if name == "confounding" else max(value, 0) for value in values]
    return validated


def read_design(source: Any) -> Mapping[str, Any]:
    """Return the stored design in `source`: a path, a result of `calibrate` or its dict."""
    if isinstance(source, Result):
        source = source.to_dict()
    subject = "The design" if isinstance(source, Mapping) else f"The design file {source}"
    stored = source if isinstance(source, Mapping) else _read_json(source, subject)
    if not isinstance(stored, Mapping) or stored.get("format") != FORMAT:
        raise InputError(f'{subject} lacks "format": "{FORMAT}". Make one with aipw-theory calibrate.')
    if (version := stored.get("version")) not in range(1, VERSION + 1):
        raise InputError(
            f"{subject} has version {version!r:.20}, and this release reads versions 1 to {VERSION}. "
            "Upgrade aipw-theory, or run calibrate again."
        )
    if missing := [key for key in (*_REQUIRED_KEYS, "correlated") if key not in stored]:
        raise InputError(f"{subject} has no value for {', '.join(missing)}. Run calibrate again.")
    check_bool(f"{subject}: correlated", stored["correlated"])
    return stored


def select_stored_options(stored: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `stored` values that apply and that `options` do not replace."""
    selected = {}
    for name in (*keys for version, keys in _KEYS_BY_VERSION.items() if version <= stored["version"]):
        conflicts = DESIGN_OPTIONS[name].conflicts if name in DESIGN_OPTIONS else ()
        if options.keys().isdisjoint({name, *conflicts, *_DEPENDENCIES.get(name, ())}):
            selected[name] = stored.get(name)
    unused = set(get_score(options).unused_options)
    if options.keys().isdisjoint(("lasso", "outcome_lasso", "decay")):
        unused.add("nonzero")  # It would limit p, and make `tune` search for lassos.
    if selected.get("risk") is not None:
        unused |= {"sigma0", "sigma1"}
    if stored.get("treatment_sd") is not None:  # a continuous treatment has no arms
        unused |= {"intercept", "sigma1"}
    return {name: value for name, value in selected.items() if name not in unused}


def _read_json(path: Any, subject: str) -> Any:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, TypeError) as error:
        raise InputError(f"{subject} cannot be read: {getattr(error, 'strerror', error)}.") from error
    if len(content) > MAX_BYTES:
        message = f"{subject} is over {MAX_BYTES:,} bytes, so calibrate did not write it."
        raise InputError(message, limit=MAX_BYTES)
    try:
        return json.loads(content)  # from bytes, json reads UTF-8 with a BOM and PowerShell's UTF-16
    except (ValueError, RecursionError) as error:
        raise InputError(f"{subject} is not JSON ({error}). Make one with aipw-theory calibrate.") from error

"""Parse and validate the options that describe a table."""

import codecs
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

from aipw_theory.exceptions import InputError, WayOut
from aipw_theory.io.columns import MISSING_CODES, parse_names
from aipw_theory.model.estimator import get_score
from aipw_theory.utils.validation import check_bool, check_choice, check_integer

SAMPLING_ROLES = ("cluster", "weights", "frequency", "missing_outcomes")
MAX_DIMENSIONS = 4
_ROLES = {
    "numeric": "it as a number",
    "categorical": "its values as categories",
    "exclude": "the rest without it",
    "cluster": "it for clusters",
    "weights": "it as the sampling weights",
    "frequency": "it as a count of rows",
}
_EXCLUSIVE = ("categorical", "numeric", "exclude")
_COLUMN_AND_CODE = re.compile(r"(.*?\w.*?)=(.+)").fullmatch
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """A file's format, and the role of each column. A graph's file uses only the format."""

    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    skip_rows: int = 0
    sheet: str | None = None
    missing: tuple[str, ...] | None = None  # codes, and entries of the form column=code

    treatment: str = ""
    outcome: str = ""
    treated_value: Any = None
    control_value: Any = None
    event_value: Any = None
    cluster: tuple[str, ...] = ()
    cluster_dummies: bool = False
    weights: str | None = None
    frequency: str | None = None
    multiway: bool = False
    imputation: str | None = None
    replicate_weights: str | None = None  # the prefix of the `replicate_columns`
    replicate_columns: tuple[str, ...] = ()
    missing_outcomes: bool = False
    covariates: tuple[str, ...] | None = None  # None for all the other columns
    exclude: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    interactions: bool = False
    drop_missing: bool = False
    missing_as_level: bool = False
    partially_linear: bool = False  # the treatment may then be continuous, and has a common effect
    offers: tuple[str, ...] = ()  # the sampling options that the command has

    @cached_property
    def missing_by_column(self) -> dict[str, list[str]]:
        """The missing-value codes that apply to single columns."""
        codes: dict[str, list[str]] = {}
        for match in filter(None, map(_COLUMN_AND_CODE, self.missing or ())):
            codes.setdefault(match[1].strip(), []).append(match[2].strip())
        return codes

    @cached_property
    def missing_everywhere(self) -> list[str] | None:
        """The codes that were given for every column, in place of the usual ones."""
        codes = [code for code in self.missing or () if not _COLUMN_AND_CODE(code)]
        return codes if codes or self.missing == () else None

    @property
    def missing_codes(self) -> tuple[str, ...]:
        """The texts that mean a missing value in every column."""
        return MISSING_CODES if self.missing_everywhere is None else ("", *self.missing_everywhere)

    @cached_property
    def declared(self) -> list[str]:
        """The columns that an option asks for as covariates."""
        named = dict.fromkeys((*(self.covariates or ()), *self.categorical, *self.numeric))
        return [name for name in named if name not in self.exclude]

    def build_role_options(self, name: str, *roles: str) -> dict[str, Any]:
        """Return the options that give column `name` these `roles`, and remove it from conflicting lists."""
        changes: dict[str, Any] = {}
        for role in roles:
            current = getattr(self, role)
            changes[role] = list(dict.fromkeys((*current, name))) if isinstance(current, tuple) else name
        for conflicting in _EXCLUSIVE:
            if conflicting not in roles and name in getattr(self, conflicting) and set(roles) != {"cluster"}:
                changes[conflicting] = [other for other in getattr(self, conflicting) if other != name]
        return changes

    def suggest_roles(self, name: str, *roles: str) -> list[WayOut]:
        """Return a suggestion for each of `roles` that the command has and column `name` can take."""
        return [
            WayOut(_ROLES[role], self.build_role_options(name, role))
            for role in roles
            if self._can_assign(role, name)
        ]

    def make_column_error(self, name: str, cause: str, *roles: str) -> InputError:
        """Return an error that states `cause` of column `name`, and suggests `roles` for it."""
        return InputError(f"Column {name!r} {cause}.", self.suggest_roles(name, *roles))

    def suggest_missing_codes(self, codes: Mapping[str, list[str]]) -> WayOut:
        """Suggest `codes` as missing, each in its own column only: elsewhere 8 may be a real value."""
        added = [f"{name}={code}" for name, column_codes in codes.items() for code in column_codes]
        current = () if self.missing is None else self.missing or ("",)
        return WayOut(
            "only the rows with no such code", {"missing": [*current, *added], "drop_missing": True}
        )

    def suggest_missing_words(self, name: str, words: list[str]) -> WayOut:
        """Suggest `words` as missing in every column, or only in `name` if the default codes are needed."""
        if self.missing is not None or self.drop_missing or self.missing_as_level or "=" in "".join(words):
            return self.suggest_missing_codes({name: words})
        return WayOut(
            "only the rows with no such word in any column", {"missing": words, "drop_missing": True}
        )

    def _can_assign(self, role: str, name: str) -> bool:
        if role in _EXCLUSIVE:
            return name not in getattr(self, role)
        taken = role != "cluster" and getattr(self, role) is not None
        return role in self.offers and not taken and name not in (*self.declared, *self.cluster)


def parse_table_options(keywords: Mapping[str, Any], offers: Collection[str] = ()) -> TableOptions:
    """Validate the table options in `keywords`, and ignore the rest. `offers` has the command's roles."""
    stated = {option: value for option, value in keywords.items() if value is not None}
    checked = {option: check(option, stated[option]) for option, check in _CHECKS.items() if option in stated}
    options = TableOptions(**checked, partially_linear=not get_score(stated).has_arms, offers=tuple(offers))
    if options.decimal is not None and options.decimal == options.thousands:
        raise InputError("`decimal` and `thousands` must differ.")
    if options.cluster_dummies and not options.cluster:
        raise InputError("`cluster_dummies` needs `cluster`, the columns that tell the clusters apart.")
    if options.multiway and (not 2 <= len(set(options.cluster)) <= MAX_DIMENSIONS or options.cluster_dummies):
        raise InputError(
            f"`multiway` needs 2 to {MAX_DIMENSIONS} columns in `cluster`, and no `cluster_dummies`. "
            "For fixed effects, list the columns in `categorical` too."
        )
    for one, other in combinations(_EXCLUSIVE, 2):
        if both := set(getattr(options, one)) & set(getattr(options, other)):
            raise InputError(f"Column {min(both)!r} is in both `{one}` and `{other}`. Take it out of one.")
    return options


def parse_column_name(option: str, name: Any) -> str:
    """Return `name`, which `option` must give as a single column's name."""
    if isinstance(name, Collection) and not isinstance(name, str):
        raise InputError(f"`{option}` must be the name of a column of the table.")
    return str(name).strip()


def _parse_column_names(option: str, names: Any) -> tuple[str, ...]:
    if hasattr(names, "dtype") and names.dtype.kind in "biuf":  # a column's values, in place of its name
        raise InputError(f"`{option}` must be the name of a column of the table, or a list of names.")
    return tuple(parse_names(option, names))


def _parse_encoding(option: str, name: Any) -> str:
    try:
        return codecs.lookup(str(name)).name
    except LookupError:
        raise InputError(f"`{option}` must name one, such as utf-8 or latin-1; got {name!r:.60}.") from None


def _parse_separator(option: str, separator: Any) -> str:
    mark = _SEPARATOR_NAMES.get(str(separator), separator)
    if not isinstance(mark, str) or len(mark) != 1 or mark in '"\r\n':
        raise InputError(f"`{option}` must be one character, tab or space; got {mark!r}.")
    return mark


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "separator": _parse_separator,
    "decimal": lambda option, mark: check_choice(option, mark, (",", ".")),
    "thousands": lambda option, mark: check_choice(option, mark, (",", ".", " ", "'")),
    "skip_rows": lambda option, count: check_integer(option, count, 0),
    "cluster": _parse_column_names,
    "encoding": _parse_encoding,
    "sheet": lambda _, name: str(name),
    **dict.fromkeys(("treated_value", "control_value", "event_value"), lambda _, label: label),
    **dict.fromkeys(("treatment", "outcome", "weights", "frequency"), parse_column_name),
    **dict.fromkeys(("imputation", "replicate_weights"), parse_column_name),
    **dict.fromkeys(
        ("missing", "covariates", "exclude", "categorical", "numeric"),
        lambda option, names: tuple(parse_names(option, names)),
    ),
    **dict.fromkeys(("cluster_dummies", "interactions", "drop_missing", "missing_as_level"), check_bool),
    **dict.fromkeys(("multiway", "missing_outcomes"), check_bool),
}

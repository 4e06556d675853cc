"""Parse the cells of one column as numbers, dates or labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from aipw_theory.exceptions import InputError
from aipw_theory.utils.arrays import Array, Index
from aipw_theory.utils.formatting import parse_number

_LEADING_UNIT = r"(?:[A-Z]{0,2}[$£¥฿₠-₿]|[A-Z]{3} |(?:USD|EUR|GBP|CHF|kr|Rs|Rp|Fr|[Aa]ged?:?)\.?)"
_MONTH = (
    r"(?i:jan|ene|f[eé][bv]|m[aä][ryi]|a[pvb]r|ju[nli]|a[uo][gû]|ago|sep|o[ck]t|nov|d[eéi][cz])[^\W\d]*\.?"
)
_ENGLISH_MONTH = (
    r"(?i:(jan|feb|mar|apr|may|ju[nl]|aug|sep|oct|nov|dec)(r?uary|ch|il|e|y|ust|t|t?ember|ober)?)\.?"
)
BARE_NUMBER = re.compile(r"[(<>≤≥+-]?\s*([\d.,'’ ]*\d\.?([eE][+-]?\d+)?[)-]?|(?i:inf(inity)?))").fullmatch
_DATE_FORMS = (
    r"\d{1,4}([-/.] ?)\d\d?\1\d{1,4}(?![\d.,]).*",  # 2024-01-31, 1/31/24, 31.1.2024, and any time after
    r"(19|20)\d\d[-/ ]?[-/QqWwMm]\d\d?|(\d\d?/|Q[1-4][- ]?)\d{4}",  # 2024-01, 2024Q1, 1/2024
    r"\d+:\d\d.*",
    rf"(\w+,? )?{_ENGLISH_MONTH}[-/ ](\d\d?\w*,? \d{{4}}.*|\d\d?\w*)",  # Jan 31, 2024 and Jan-24
    rf"(\w+,? )?\d+(st|nd|rd|th)?[-/. ]*(de )?{_MONTH}([-/, ]*(de )?\d.*)?",  # 31 Jan 2024, 31jan2024
)
_DATE = re.compile("|".join(_DATE_FORMS)).fullmatch
_AMOUNT = re.compile(r"([+-]?)(\D*?)([+-]?(?:(?<!\w)\.)?\d(?:[\d.,'’ ]*\d)?)(.*)").fullmatch
# What follows the first number of a band or an ordinal, such as 18-24, (18,24] or 9th. Those are categories.
_NOT_A_UNIT = re.compile(r"\D{0,3}(-|–|to|bis|à)\s*\D{0,3}\d.*|(st|nd|rd|th)\b.*|\]").fullmatch
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}").fullmatch
_FRACTION = re.compile(r"[+-]?(?:\d*|\d{1,3}(?:\W\d{3})+(?!\W\d{3}$))([.,])\d+(?:[eE][+-]?\d+)?").fullmatch
_OTHER_MARK = {",": ".", ".": ","}

type Column = pd.Series[Any]

MAX_MAGNITUDE = 1e50  # fourth powers must fit in a float
# Not pandas' longer list, in which the ordinary category "None" is missing too.
MISSING_CODES = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", ".")
MISSING_LEVEL = "(missing)"
MAX_SCALE_LEVELS = 12  # the longest rating scales in common use have 11 points
_INVISIBLE_AND_MINUS = str.maketrans("\N{MINUS SIGN}", "-", "\u200b\u200e\u200f\u2060\ufeff\xad")
_WHOLE_AS_FLOAT = re.compile(r"-?\d+\.0+|\d(\.\d+)?[eE]\+\d\d?").fullmatch


@dataclass(frozen=True, kw_only=True)
class NumberFormat:
    """How a table writes numbers. `known` says that an option or the cells determined the decimal mark."""

    decimal: str = "."
    thousands: str | None = None
    known: bool = False

    def parse_numbers(self, texts: list[str], units: bool) -> Array:
        """Parse `texts`, with NaN for a failure. `units` allows one unit throughout, or ISO dates as days."""
        values = np.array([parse_number(text, self.decimal, self.thousands) for text in texts])
        if units and np.isnan(values).any():
            if any(map(_DATE, texts)):
                return convert_to_days(pd.Series(texts, dtype=object))
            parts = [match.groups() if (match := _AMOUNT(text)) else ("",) * 4 for text in texts]
            affixes = {(part[1].strip(), re.sub(r"(?<=\w{3})s$", "", part[3].strip())) for part in parts}
            if len(affixes) != 1:
                return np.full(len(texts), np.nan)
            return self.parse_numbers([sign + digits for sign, _, digits, _ in parts], units=False)
        # 1.234 is not guessed if nothing else tells whether it is a fraction.
        has_mark = np.array(["." in text or "," in text for text in texts], dtype=bool)
        is_ambiguous = not self.known and all(_EITHER_MARK(texts[i]) for i in np.flatnonzero(has_mark))
        return np.where(has_mark & is_ambiguous, np.nan, values)

    def list_alternatives(self, texts: list[str]) -> list[dict[str, str]]:
        """Return the options to suggest for `texts` that this format does not parse."""
        if self.known:
            return [{"thousands": _OTHER_MARK[self.decimal]}]
        marks = [mark for mark in _OTHER_MARK if any(mark in text for text in texts)]
        return [{option: mark} for option in ("thousands", "decimal") for mark in marks]


def infer_number_format(
    decimal: str | None = None, thousands: str | None = None, cells: Iterable[str] = ()
) -> NumberFormat:
    """Return the given marks, or else the decimal mark of most `cells`. 1,234 counts for neither."""
    if decimal is not None or thousands in _OTHER_MARK:
        return NumberFormat(decimal=decimal or _OTHER_MARK[str(thousands)], thousands=thousands, known=True)
    marked = [cell.replace("\N{MINUS SIGN}", "-") for cell in cells if "." in cell or "," in cell]
    votes = Counter(match[1] for cell in marked if (match := _FRACTION(cell)) and not _EITHER_MARK(cell))
    return NumberFormat(
        decimal="," if votes[","] > votes["."] else ".", thousands=thousands, known=bool(votes)
    )


def convert_to_days(times: Column) -> Array:
    """Convert durations to days, and dates to days from the earliest. Text that is not ISO is NaN."""
    if times.dtype.kind != "m":
        # 01/02/2024 could be in either month, so no other form is read.
        times = pd.to_datetime(times, format="ISO8601", utc=True, errors="coerce")
        times = times - times.min()
    return np.asarray(times.to_numpy() / np.timedelta64(1, "D"))


def classify_text(column: Column) -> str | None:
    """Return "numbers", "dates" or "amounts" (with a unit) if most of `column` is such, or else None."""
    counts = column.value_counts(sort=False)
    counts = counts[counts > 0].iloc[:2000]
    texts = [str(text) for text in counts.index]
    if not any(letter.isdigit() for text in texts for letter in text):
        return None
    units = [_get_unit(text) for text in texts]
    # One unit stays as the number varies, which "1. Single, 2. Married" or a street address does not.
    unit, unit_count = Counter(units).most_common(1)[0]
    with_unit = [other is not None and other == unit and 2 * unit_count > len(units) > 1 for other in units]
    kinds = {"dates": map(_DATE, texts), "numbers": map(BARE_NUMBER, texts), "amounts": with_unit}
    for kind, matches in kinds.items():
        share = np.array([bool(match) for match in matches])
        if counts[share].sum() >= counts.sum() / 2 or (len(texts) > 10 and share.mean() >= 0.5):
            return kind
    return None


def is_number_type(dtype: Any) -> bool:
    """Return whether `dtype` holds real numbers or booleans."""
    return bool(dtype.kind in "biuf")


def get_column_types(frame: pd.DataFrame) -> dict[str, Any]:
    """Return each column's dtype, by name."""
    return dict(zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True))


def take_columns(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Return the columns `names`. They are taken by position, as pandas is slow to look up many names."""
    position = {name: i for i, name in enumerate(frame.columns.tolist())}
    return frame.take([position[name] for name in names], axis=1)


def format_location(column: Column, position: Any) -> str:
    """Describe `position` as a line of the file, or as a row of the frame."""
    return f"{'line' if column.index.name == 'line' else 'row'} {column.index[position]}"


def format_cell(column: Column, position: Any) -> str:
    """Describe the cell at `position` and its location, for a message."""
    return f"{str(column.iloc[position])[:40]!r} at {format_location(column, position)}"


def normalize_text(text: str) -> str:
    """Return `text` in NFKC form, without invisible characters and outer spaces."""
    text = text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_INVISIBLE_AND_MINUS)
    return text.strip()


def clean_column(column: Column, missing: Collection[str], exact: bool = False) -> Column:
    """Convert text to categories of normalised labels, and the `missing` codes to NA.

    With `exact`, integers become labels too, since a float cannot hold a long one beside NA.
    """
    if not (exact and pd.api.types.infer_dtype(column) == "integer"):
        if isinstance(column.dtype, pd.ArrowDtype):
            column = column.array.__arrow_array__().to_pandas().set_axis(column.index).rename(column.name)  # type: ignore[attr-defined]
        column = column.infer_objects()
        if column.dtype.kind in "mMc":
            return column
        if is_number_type(column.dtype):
            is_code = column.isin([code for code in map(parse_number, missing) if not np.isnan(code)])
            return column.astype(float).mask(is_code) if is_code.any() or column.hasnans else column
    codes, values = pd.factorize(column.astype("string") if column.dtype == object else column)
    texts = pd.Series([normalize_text(format_label(value)) for value in values.tolist()], dtype=object)
    is_missing = texts.isin([*missing, *(f"{code}.0" for code in missing if code)])
    label_codes, labels = pd.factorize(texts.mask(is_missing))
    categories = pd.Categorical.from_codes(np.append(label_codes, -1)[codes], labels)
    return pd.Series(categories, column.index, name=column.name)


def to_finite_floats(column: Column) -> Array:
    """Convert a complete `column` to finite floats, or raise at the first cell that is not one."""
    if column.dtype.kind in "mMc":
        raise InputError(f"Column {column.name!r} holds {column.dtype} values, not numbers.")
    if is_number_type(column.dtype):
        values: Array = column.to_numpy(float)
    else:
        codes, labels = factorize_labels(column)
        values = np.array([parse_number(label) for label in labels])[codes]
    if not (finite := np.isfinite(values)).all():
        cell = format_cell(column, finite.argmin())
        raise InputError(f"Column {column.name!r} should hold finite numbers, but has {cell}.")
    if np.abs(values).max(initial=0) >= MAX_MAGNITUDE:
        cause = f"Column {column.name!r} has values past the limit of {MAX_MAGNITUDE:g}. Rescale it."
        raise InputError(cause, limit=MAX_MAGNITUDE)
    return values


def format_label(value: Any) -> str:
    """Format a label so that 1, 1.0 and "1" are equal."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).strip()


def make_label_key(label: str) -> str:
    """Return a key that ignores the case of `label`, and the spelling of a number."""
    try:
        return format_label(float(label))
    except ValueError:
        return normalize_text(label).casefold()


def format_unit_label(value: Any) -> str:
    """Format a unit's label. 12.0 and 1e+05, from pandas and R, become 12 and 100000; 007 stays."""
    if isinstance(value, str) and value.isascii() and value.isdigit():
        return value
    text = normalize_text(format_label(value))
    return format_label(float(text)) if _WHOLE_AS_FLOAT(text) else text


def factorize_labels(column: Column) -> tuple[Index, list[str]]:
    """Return each row's code and the labels, which are sorted as text whatever the column's type."""
    codes, values = pd.factorize(column)
    missing_level = [MISSING_LEVEL] if (codes < 0).any() else []  # last, where the code −1 finds it
    texts = np.array([*map(format_label, values.tolist()), *missing_level], dtype=object)
    label_codes, labels = pd.factorize(texts, sort=True)
    return label_codes[codes], labels.tolist()


def combine_groups(*arrays: Any) -> Index:
    """Return each row's combination of the values in `arrays`, coded from 0 in sorted order."""
    groups = np.zeros(len(arrays[0]), dtype=np.intp)
    for array in arrays:
        codes, values = pd.factorize(array, sort=True)
        groups = pd.factorize(groups * len(values) + codes, sort=True)[0]
    return groups


def find_spelling_variants(labels: Iterable[str]) -> str | None:
    """Describe two `labels` that differ only in case, spacing or a final full stop, if any do."""
    spellings: dict[str, str] = {}
    for label in labels:
        if (other := spellings.setdefault(" ".join(label.casefold().rstrip(".").split()), label)) != label:
            return f"both {other!r} and {label!r}"
    return None


def parse_names(option: str, names: Any) -> list[str]:
    """Return the distinct column names or codes in `names`, which is a list or a single one."""
    if names is None:
        return []
    try:
        several = [names] if isinstance(names, str | int | float) else names
        return list(dict.fromkeys(str(name).strip() for name in several))
    except TypeError:
        raise InputError(f"`{option}` must be a list; got {names!r:.60}.") from None


def _get_unit(text: str) -> str | None:
    """Return the text around the number of an amount such as "$5" or "12 years", or else None."""
    if (match := _AMOUNT(text)) is None or _NOT_A_UNIT(match[4]):
        return None
    has_prefix = re.fullmatch(rf"[(<>≤≥~ ]*{_LEADING_UNIT}?[ (]*", match[2])
    is_amount = has_prefix or re.fullmatch(r".*\w \d+[.,]\d+", match[2] + match[3])
    return re.sub(r"\d+|s\b", "", f"{match[2]}#{match[4]}") if is_amount else None

"""Find the rows that are not observations: repeated headers, and totals or means of other rows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from aipw_theory.exceptions import InputError
from aipw_theory.io.columns import (
    BARE_NUMBER,
    MAX_MAGNITUDE,
    MISSING_CODES,
    Column,
    format_location,
    is_number_type,
    take_columns,
)
from aipw_theory.utils.arrays import Array, Index, Mask

_TOTALS = (
    r"(sub-?)?tota(ls?|le|ux|al)|sum|\w*summe|somme|suma|gesamt\w*|means?|average|avg|mittelwert|moyenne"
)
TOTAL = re.compile(rf"(?i)(.* )?({_TOTALS}):?").fullmatch
_SUMMARY = re.compile(rf"(?i)\b({_TOTALS}|median)\b").search
# These count only next to one of the above: alone, SD is South Dakota and Max is a name.
_SPREAD = re.compile(r"(?i)\b(s\.?d|st\.? ?d\w*|deviation|min(imum)?|max(imum)?|count)\b").search
_MAX_EXTRA_HEADERS = 3  # survey tools add two, and a line of units one
_END_ROWS = 500  # only so many rows at each end are searched for a label, to keep reading fast
_SPREADSHEET_ROWS = 20_000  # a longer table is searched less closely for totals with no name, for speed
_COLUMNS_COMPARED = 20  # more would add time, and no evidence
_ROUNDING = 0.01  # in standard deviations: how far a printed mean may be from the exact one
_MIN_SUMMED_ROWS = 5  # with fewer rows, an ordinary row could equal their sum by chance


def find_summary_rows(frame: pd.DataFrame, types: Mapping[str, Any], required: Sequence[str]) -> Mask:
    """Return the rows that are certainly not observations, and raise for an ambiguous one.

    The first two `required` columns are the treatment and the outcome, or else coordinates.
    """
    numeric_names = [name for name, dtype in types.items() if is_number_type(dtype)]
    extra = _find_header_rows(frame, required[0])
    if texts := [name for name, dtype in types.items() if dtype.kind in "OU"]:
        searched = np.arange(len(frame))
        if len(frame) > 2 * _END_ROWS:
            # A total in the middle of a table stands out by its outcome.
            sizes = [
                frame[name].to_numpy(float, na_value=0) for name in required[1:2] if name in numeric_names
            ]
            extremes = [int(np.abs(size).argmax()) for size in sizes]
            searched = np.array([*range(-_END_ROWS, _END_ROWS), *extremes])
        for name in texts:
            if _SUMMARY("\n".join(set(map(str, frame[name].array.take(searched).tolist())))):
                extra |= _find_named_summaries(frame, frame[name], numeric_names, required[0])
    if len(required) > 1 and required[1] in numeric_names and not extra.any():
        _check_unnamed_summaries(frame, numeric_names, required)
    return extra


def _find_header_rows(frame: pd.DataFrame, first: str) -> Mask:
    """Return repeats of the header, as in joined files, and top rows with text above columns of numbers."""
    column, is_header = frame[first], np.zeros(len(frame), dtype=bool)
    if column.dtype.kind not in "OU" and pd.notna(column.iloc[0]):
        return is_header
    if (has_name := column.isin([first]).to_numpy(bool)).any():
        equals_name = frame[has_name].astype(str).to_numpy() == frame.columns.to_numpy()
        is_header[has_name] = equals_name.mean(axis=1) > 0.5
    cells = frame.iloc[: _MAX_EXTRA_HEADERS + 1].to_numpy(object, na_value="")
    top = [[str(cell).strip() for cell in row] for row in cells]
    count = next((i for i, row in enumerate(top) if any(map(BARE_NUMBER, row))), 0)
    for i in range(count):
        has_text = any(BARE_NUMBER(x) and top[i][j] not in MISSING_CODES for j, x in enumerate(top[count]))
        is_in_arm = pd.notna(column.iloc[i]) and column.iloc[count:].isin([column.iloc[i]]).any()
        is_header[i] |= has_text and not is_in_arm
    return is_header


def _find_named_summaries(frame: pd.DataFrame, column: Column, numbers: list[str], arm: str) -> Mask:
    """Return the rows that `column` labels as summaries, if they all are. Raise if only some are."""
    codes, texts = pd.factorize(column.astype(str), use_na_sentinel=False)
    is_named, is_spread = (
        np.array([bool(matches(str(x))) for x in texts])[codes] for matches in (_SUMMARY, _SPREAD)
    )
    runs = np.cumsum(~(is_named | is_spread))
    is_labelled = is_named | (is_spread & np.isin(runs, runs[is_named]))
    rows, values = np.flatnonzero(is_labelled), take_columns(frame, numbers).to_numpy(float, na_value=np.nan)
    arms, bounds = pd.factorize(frame[arm])[0], np.concatenate([[-1], rows, [len(frame)]])

    def is_verified(i: int) -> bool:
        # A pivot table puts each subtotal above its rows.
        above, below = slice(bounds[i] + 1, rows[i]), slice(rows[i] + 1, bounds[i + 2])
        blocks = (above, below, ~is_labelled & (arms == arms[rows[i]]), ~is_labelled)
        return any(_is_summary(values[rows[i]], values[block], named=True) for block in blocks)

    # A few rows clear an ordinary category, such as "average", of which one or two may match by chance.
    named = np.flatnonzero(is_named[rows]).tolist()
    if (tested := {*named[:4], *named[-8:]}) and 2 * sum(map(is_verified, tested)) > len(tested):
        if (unverified := next((row for i, row in enumerate(rows) if not is_verified(i)), None)) is not None:
            raise _make_summary_error(column, int(unverified))
        return is_labelled
    # A last row that is complete and within the range of the others is an observation, whatever its label.
    is_outside = (values[:-1] < values[-1]).all(axis=0) | np.isnan(values[-1])
    is_unusual = arms[-1] not in arms[:-1] or not numbers or is_outside.mean() >= 0.5
    if is_unusual and TOTAL(str(column.iloc[-1]).strip()) and np.count_nonzero(codes == codes[-1]) == 1:
        raise _make_summary_error(column, -1)
    return np.zeros(len(frame), dtype=bool)


def _check_unnamed_summaries(frame: pd.DataFrame, numbers: list[str], required: Sequence[str]) -> None:
    """Raise for a row that summarises other rows. The outcome alone clears most tables."""
    outcome = frame[required[1]].to_numpy(float, na_value=np.nan)
    if not -MAX_MAGNITUDE < outcome.min() <= outcome.max() < MAX_MAGNITUDE:
        known = np.flatnonzero(np.abs(outcome) < MAX_MAGNITUDE)
        frame, outcome = frame.iloc[known], outcome[known]
    if len(outcome) <= _MIN_SUMMED_ROWS:
        return
    groups = [np.arange(len(outcome))]
    if len(outcome) <= _SPREADSHEET_ROWS:
        arms = pd.factorize(frame[required[0]])[0]
        groups += [np.flatnonzero(arms == arm) for arm in (0, 1)]
    for row, block in _iter_candidates(outcome, groups):
        rows = frame.iloc[: max(row, block[-1]) + 1]
        values = take_columns(rows, numbers[:_COLUMNS_COMPARED]).to_numpy(float, na_value=np.nan)
        if _is_summary(values[row], values[block], named=False):
            raise _make_summary_error(frame[required[0]], row)


def _iter_candidates(outcome: Array, groups: list[Index]) -> Iterator[tuple[int, Index]]:
    """Yield (row, block) if its outcome sums the rows above, or is the sum or mean of its group's rest."""
    top = outcome[:_SPREADSHEET_ROWS]
    sd, sums_above = float(top.std()), top[:-1].cumsum()
    tolerance, errors = _ROUNDING * sd, np.abs(top[1:] - sums_above)
    is_sum: Mask = (errors < tolerance) & (np.abs(sums_above) > sd)
    totals = 1 + np.flatnonzero(is_sum)
    yield from ((row, np.arange(row)) for row in totals[totals >= _MIN_SUMMED_ROWS][:2].tolist())
    for rows in (rows for rows in groups if len(rows) > _MIN_SUMMED_ROWS):
        total = float((outcome if len(rows) == len(outcome) else outcome[rows]).sum())
        for row, rest in ((rows[0], rows[1:]), (rows[-1], rows[:-1])):
            value = float(outcome[row])
            is_mean = len(outcome) <= _SPREADSHEET_ROWS and abs(value - total / len(rows)) < tolerance
            if is_mean or abs(2 * value - total) < tolerance:
                yield row, rest


def _is_summary(row: Array, block: Array, named: bool) -> bool:
    """Return whether `row` holds the sums, means or medians of `block`. Unless `named`, more must match."""
    rounding, min_matches, share = (5 * _ROUNDING, 1, 2 / 3) if named else (_ROUNDING, 2, 3 / 4)
    is_finite, has_value = np.abs(block) < MAX_MAGNITUDE, np.abs(row) < MAX_MAGNITUDE
    compared = has_value & (is_finite.sum(axis=0) > 1)
    if not compared.any():
        return False
    row, block = row[compared], np.where(is_finite, block, np.nan)[:, compared]
    sds = np.nanstd(block, axis=0)
    # A value with more decimals must be closer: within its last digit, up to the third.
    is_rounded = [row.round(decimals) == row for decimals in range(3)]
    last_digit = np.select(is_rounded, [1, 0.1, 0.01], 0.001)
    tolerance = np.minimum(rounding * sds, 0.51 * last_digit)
    # An ordinary row often equals a sum of mostly zeros, or a mean that is an integer.
    is_fraction, nonzero_counts = np.modf(row)[0] != 0, np.count_nonzero(np.nan_to_num(block), axis=0)
    statistics: dict[Any, Mask] = {np.nansum: nonzero_counts > 1, np.nanmean: is_fraction}
    for statistic, is_informative in (statistics | ({np.nanmedian: is_fraction} if named else {})).items():
        errors = np.abs(row - statistic(block, axis=0))
        matches = (sds > 0) & (errors <= tolerance)
        required = max(min_matches, share * int(np.count_nonzero(sds[is_informative])))
        if matches[is_informative].sum() >= required and matches.sum() >= share * int(np.count_nonzero(sds)):
            return True
    return False


def _make_summary_error(column: Column, row: int) -> InputError:
    cause = f"The table's {format_location(column, row)} looks like totals, means or another summary"
    return InputError(f"{cause} of other rows. Remove it, and any like it.")

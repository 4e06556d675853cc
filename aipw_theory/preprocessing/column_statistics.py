"""Tests for numeric columns that hold missing-value codes, or that copy another column."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from aipw_theory.io.columns import take_columns
from aipw_theory.utils.arrays import Array, Index, Mask

_SAMPLED_ROWS = 64  # an ordinary column all but never keeps to an order over so many
_BLOCK_ENTRIES = 1_000_000  # 8 MB, which stays in the processor's cache
_MIN_ROWS = 10  # with fewer, a matching order could be a coincidence
_MIN_GAP = 3  # counts often skip one value, and signs run from −1 to 1
_NINES = [10**digits - 1 for digits in range(1, 11)]
_POSITIVE_CODES = [
    *(code for nines in _NINES[1:] for code in (nines, nines - 1, nines - 2, nines // 9 * 8, nines // 9 * 7)),
    *(round(nines + fraction, 2) for nines in _NINES[1:] for fraction in (0.9, 0.99)),
]
_CODES = np.append(np.outer([1, -1], [7, 8, 9, *_POSITIVE_CODES]), -1)


@dataclass(frozen=True, kw_only=True)
class ColumnSummary:
    """The extremes and a few rows of numeric columns, which clear most of them.

    A column with a missing value has NaN as its extremes.
    """

    names: list[str]
    low: Array
    high: Array
    rows: Index
    sample: Array  # The values in `rows`.

    def select_names(self, mask: Mask) -> list[str]:
        """Return the names of the columns in `mask`."""
        return [self.names[i] for i in np.flatnonzero(mask)]

    def find_incomplete(self) -> list[str]:
        """Return the columns with a missing value, which the summary cannot clear."""
        return self.select_names(np.isnan(self.low))

    def find_code_candidates(self) -> list[str]:
        """Return the columns with an extreme such as −999, and no ordinary sampled value next to it."""
        ends = np.array([self.low, self.high])
        sides, columns = np.isin(ends, _CODES).nonzero()
        sample = self.sample[:, columns]
        is_near = (np.abs(sample - ends[sides, columns]) < _MIN_GAP) & ~np.isin(sample, _CODES)
        return [self.names[i] for i in np.unique(columns[~is_near.any(axis=0)])]

    def find_copy_candidates(self, target: Array) -> list[str]:
        """Return the columns that order the sampled rows as `target` does."""
        sampled = target[self.rows]
        varies = self.sample.min(axis=0) < self.sample.max(axis=0)
        return self.select_names(
            (varies == (sampled.min() < sampled.max())) & _is_monotone(self.sample, sampled)
        )


def summarize_columns(frame: pd.DataFrame, names: Sequence[str]) -> ColumnSummary:
    """Summarise the columns `names` in one pass, by blocks of rows, so that `frame` is not copied."""
    rows = np.linspace(0, len(frame) - 1, min(len(frame), _SAMPLED_ROWS)).astype(np.intp)
    step = max(_BLOCK_ENTRIES // max(frame.shape[1], 1), 2000)
    summaries = []
    for start in range(0, len(frame), step):
        block = take_columns(frame.iloc[start : start + step], names).to_numpy(float)
        sampled = rows[(rows >= start) & (rows < start + step)] - start
        summaries.append((block.min(axis=0), block.max(axis=0), block[sampled]))
    lows, highs, samples = zip(*summaries, strict=True)
    low, high = np.minimum.reduce(lows), np.maximum.reduce(highs)
    return ColumnSummary(names=list(names), low=low, high=high, rows=rows, sample=np.vstack(samples))


def find_sentinel_codes(values: Array) -> list[float]:
    """Return the codes, such as −999 or 99, that lie beyond a gap at either end of `values`."""
    distinct, counts = np.unique(values, return_counts=True)
    ordinary = np.flatnonzero(~np.isin(distinct, _CODES))
    if len(ordinary) < 2:
        return []
    low, high = distinct[ordinary[[0, -1]]]
    binary, rating = high - low == len(ordinary) - 1 == 1, low == 1 and high == len(ordinary)
    # Among levels such as 10, 25 and 50, or prices that all end in 9, the value 99 is one more level.
    spacing = np.quantile(np.diff(distinct[ordinary]), 0.5, method="higher")
    is_price_list = all(f"{value:g}".endswith("9") for value in distinct[ordinary])
    codes = []
    for outward in (range(ordinary[0] - 1, -1, -1), range(ordinary[-1] + 1, len(distinct))):
        for code, count in zip(distinct[outward].tolist(), counts[outward].tolist(), strict=True):
            gap, is_short = max(low - code, code - high), abs(code) < 100
            # A heavy tail has lone values far out, so a short code must repeat, unless 99 is beside 0 and 1.
            is_far = gap >= high - low and (count > 2 or not is_short or code < -9 or (binary and code > 9))
            # Nor does a tail pile up on one value: five rows there make a smaller gap enough.
            is_heaped = gap >= (high - low) / 4 and count >= 5 and (abs(code) > 9 or rating)
            is_negative = code < 0 <= low and (count > 1 or code <= -9 or gap >= (high - low) / 4)
            is_level = code > 0 and (gap < _MIN_GAP * spacing or (is_price_list and code < 50 * high))
            # 98 is no further from 95 than any other age would be, so the gap grows with the code.
            if gap >= max(_MIN_GAP, abs(code) / 10) and (is_far or is_heaped or is_negative) and not is_level:
                codes.append(code)
            elif gap <= 1:  # a scale that runs on through 7, 8 and 9
                low, high = min(low, code), max(high, code)
    return sorted(codes)


def find_stray_codes(outcome: Array) -> list[float]:
    """Return up to 3 other integers in a 0/1 outcome, unless it may be a count or a scale through −1."""
    other, (zeros, ones) = outcome[~np.isin(outcome, (0, 1))], (np.sum(outcome == i) for i in (0, 1))
    codes: list[float] = np.unique(other).tolist()
    if not zeros or not ones or len(other) > zeros + ones or len(codes) > 3 or np.modf(other)[0].any():
        return []
    # A Poisson count with these zeros and ones has ones² / (2 zeros) twos. Under 5, it may have none.
    is_count = 2 in codes or (ones**2 < 10 * zeros and (len(codes) == len(other) or 3 in codes))
    return [] if is_count or np.sum(other == -1) >= min(zeros, ones) / 2 else codes


def find_nonresponse_codes(labelled: list[float], values: Array) -> list[float]:
    """Return the `labelled` values that look like nonresponse codes, unlike scale ends and top codes."""
    ordinary = values[~np.isin(values, labelled)]
    ordinary = ordinary if len(ordinary) else values[~np.isin(values, _CODES)]
    low, high = ordinary.min(initial=np.inf), ordinary.max(initial=-np.inf)
    return [x for x in labelled if x < 0 <= low or (x in _CODES and not low - 1 <= x <= high + 1)]


def is_copy(values: Array, target: Array, ordered: bool = True) -> bool:
    """Return whether `values` duplicate `target`, up to a monotone map if they are `ordered`.

    If the target has two values, one label of the column must mark just the rows with one of them.
    """
    equals_first = target == target[0]
    if len(target) < _MIN_ROWS or equals_first.all() or values.min() == values.max():
        return False
    other = equals_first.argmin()
    if (equals_first | (target == target[other])).all():
        sides = ((equals_first, values[0]), (~equals_first, values[other]))
        return any(
            rows.sum() >= _MIN_ROWS / 2 and np.array_equal(values == label, rows) for rows, label in sides
        )
    varied = ordered and min(np.count_nonzero(x != np.median(x)) for x in (values, target)) >= _MIN_ROWS
    # The correlation is only a quick way to rule out most columns before sorting.
    return bool(
        varied and abs(np.corrcoef(values, target)[0, 1]) > 0.5 and _is_monotone(values[:, None], target)[0]
    )


def _is_monotone(columns: Array, target: Array) -> Mask:
    """Return which of `columns`, of shape (n, k), are monotone in `target`."""
    order = target.argsort()
    starts = np.flatnonzero(np.append(True, target[order[1:]] > target[order[:-1]]))
    low, high = (extreme.reduceat(columns[order], starts) for extreme in (np.minimum, np.maximum))
    return np.asarray((high[:-1] <= low[1:]).all(axis=0) | (low[:-1] >= high[1:]).all(axis=0))

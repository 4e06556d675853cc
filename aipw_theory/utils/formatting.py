"""Plain text: numbers, tables, paragraphs and the progress bar."""

import itertools
import math
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

lazy import click

WIDTH = 100
MIN_DISPLAYED_SHARE = 0.0005  # `format_percent` shows a smaller one as 0.0%
_advance = ContextVar[Callable[[int], None] | None]("advance", default=None)


def format_number(value: float | None, digits: int = 4) -> str:
    """Format `value` to `digits` significant digits, or as a dash if it is None or NaN."""
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e9 else f"{value:.{digits}g}"


def format_percent(share: float | None) -> str:
    """Format `share` as a percentage, or as a dash if it is None or NaN."""
    # Without the first rounding, floating-point error would decide a tie such as 799/2000 = 39.95%.
    return "-" if share is None or math.isnan(share) else f"{round(share, 10):z.1%}"


def format_table(rows: Iterable[Sequence[str]], align: str, indent: str = "  ") -> str:
    """Align `rows` in columns. `align` has an "l" or an "r" for each column; a row may stop early."""
    cells = [[*row, *[""] * (len(align) - len(row))] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pad = {"l": str.ljust, "r": str.rjust}
    lines = (
        "  ".join(pad[side](cell, width) for cell, side, width in zip(row, align, widths, strict=True))
        for row in cells
    )
    return "\n".join((indent + line).rstrip() for line in lines)


def wrap_paragraph(text: str) -> str:
    """Wrap `text` to the width of a report, without splitting an option's name."""
    return textwrap.fill(text, WIDTH, break_on_hyphens=False, break_long_words=False)


def wrap_paragraphs(notes: Iterable[str]) -> str:
    """Wrap each of `notes`, and start each on its own line."""
    return "\n".join(map(wrap_paragraph, notes))


def join_sections(*parts: str) -> str:
    """Join the non-empty `parts` of a report with blank lines."""
    return "\n\n".join(part for part in parts if part)


def format_list(items: Sequence[str], max_items: int = 12) -> str:
    """Join `items` with commas, with a count in place of those past `max_items`."""
    return ", ".join(items[:max_items]) + (
        f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    )


def format_columns(by_title: Mapping[str, Sequence[str] | None], indent: str = "  ") -> str:
    """Format a table of the columns that are not None. The first, and one without a title, align left."""
    shown = {title: cells for title, cells in by_title.items() if cells is not None}
    align = "".join("r" if index and title else "l" for index, title in enumerate(shown))
    return format_table([list(shown), *zip(*shown.values(), strict=True)], align, indent)


@contextmanager
def show_progress(label: str, steps: int | None, *, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Show a bar if standard error is a terminal, and yield a function that advances it by a step count."""
    hidden = not (shown and sys.stderr and sys.stderr.isatty())
    items = itertools.count() if steps is None else range(steps)
    with click.progressbar(items, label=label, show_pos=True, file=sys.stderr, hidden=hidden) as bar:
        yield bar.update


@contextmanager
def count_progress(label: str, steps: int | None = None, *, shown: bool) -> Iterator[None]:
    """Show a bar of the block's calls of `advance_progress`, unless an enclosing block shows one."""
    if not shown or _advance.get():
        yield
        return
    with show_progress(label, steps) as advance, _advance.set(advance):
        yield


def advance_progress(steps: int) -> None:
    """Advance the bar of the enclosing `count_progress`, if there is one."""
    if advance := _advance.get():
        advance(steps)


def parse_number(text: str, decimal: str = ".", thousands: str | None = None) -> float:
    """Parse `text` with these marks, or return NaN. Spaces and apostrophes may always group digits."""
    group = f"[ '’{thousands or ''}]"
    if re.match(rf"[+-]?[1-9]\d{{0,2}}({group}\d\d)*({group}\d{{3}})+(\{decimal}\d*)?$", text):
        text = re.sub(group, "", text)
    if "_" in text or ("," if decimal == "." else ".") in text:
        return math.nan
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan

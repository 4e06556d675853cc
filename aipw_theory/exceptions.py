"""The errors that the package raises. Each carries its cause, its limit and its suggestions.

Text names an option as Python spells it, between backticks: `gamma`, `ridge=0.1`, `scheme='k-fold'`.
The command line and the page restyle those references. They render a suggestion from its `options`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class WayOut:
    """A suggestion of what to use instead, such as "a penalty", and the keyword arguments that select it.

    An option that is None replaces one that would conflict.
    """

    words: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return SUGGESTION_FORMATTER.get()(self)


class AipwTheoryError(Exception):
    """Base of every error that the package raises on purpose.

    Attributes:
        cause: What is wrong.
        limit: The bound that was exceeded, where there is one.
        ways_out: Suggestions of what to use instead. Each has `words`, and the `options` to add to the call.
    """

    exit_code = 1

    def __init__(self, cause: str, ways_out: Sequence[WayOut] = (), limit: float | None = None) -> None:
        super().__init__(cause)
        self.cause, self.ways_out, self.limit = cause, tuple(ways_out), limit

    def __str__(self) -> str:
        return f"{self.cause}\n{format_suggestions(self.ways_out)}" if self.ways_out else self.cause


class InputError(AipwTheoryError, ValueError):
    """An option or a file cannot be used as given."""

    exit_code = 2


class NoAnswerError(AipwTheoryError):
    """The input is well formed, but the quantity asked for does not exist or cannot be computed."""


class MissingExtraError(AipwTheoryError, ImportError):
    """The feature needs an optional dependency that is not installed."""


def format_keywords(options: Mapping[str, Any]) -> str:
    """Return the `options` that are not None as the source of Python keyword arguments."""
    return ", ".join(
        f"{name}={_format_literal(value)}" for name, value in options.items() if value is not None
    )


def format_suggestions(suggestions: Sequence[WayOut]) -> str:
    """Return one or more `suggestions` as a sentence."""
    items = [str(suggestion) for suggestion in suggestions]
    text = " or ".join(items) if len(items) < 3 else f"{', '.join(items[:-1])}, or {items[-1]}"
    return f"Use {text}."


def format_option(name: str, value: Any) -> str:
    """Return a reference to the option `name` with this `value`, for a message."""
    return f"`{name}={value!r}`"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`, or raise an error that names its `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}: run pip install '.[{extra}]' in your copy of aipw-theory."
        ) from error


def _format_literal(value: Any) -> str:
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    return f"[{', '.join(map(_format_literal, value))}]" if isinstance(value, list) else repr(value)


def _format_for_python(suggestion: WayOut) -> str:
    keywords = format_keywords(suggestion.options)
    return f"{suggestion.words} (`{keywords}`)" if keywords else suggestion.words


# An interface sets this while it renders a report or an error, so that suggestions are in its own syntax.
SUGGESTION_FORMATTER: ContextVar[Callable[[WayOut], str]] = ContextVar(
    "suggestion_formatter", default=_format_for_python
)

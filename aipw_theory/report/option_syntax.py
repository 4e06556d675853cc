"""Options in the syntax of an interface.

A suggestion is rendered from its `options` mapping. Only references in our own prose are restyled.
"""

import io
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any
lazy import csv
lazy import shlex

from aipw_theory.exceptions import SUGGESTION_FORMATTER, WayOut

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_WORD = r"[\w.:+-]+"
# The first alternative consumes quoted text, which is the user's. An apostrophe opens no quotation.
_REFERENCE = re.compile(
    rf"(?<![\w`)])(?:{_QUOTED})|`(?P<name>\w+)(?:=(?:'?(?P<word>{_WORD})'?|(?P<quoted>{_QUOTED})))?`"
)


def format_flag(name: str) -> str:
    """Return the command-line flag of the keyword `name`."""
    return "--" + name.replace("_", "-")


def format_command_options(options: Mapping[str, Any]) -> str:
    """Return keyword arguments as they are typed in a shell. An option that is None is omitted."""
    arguments = []
    for name, value in options.items():
        if isinstance(value, bool):
            arguments.append(format_flag(name if value else f"no_{name}"))
        elif isinstance(value, list | tuple):
            csv.writer(buffer := io.StringIO()).writerow(value)
            arguments += [format_flag(name), buffer.getvalue().removesuffix("\r\n")]
        elif value is not None:
            arguments += [format_flag(name), str(value)]
    return shlex.join(arguments)


def format_option_references(
    text: str,
    known: Collection[str],
    format_name: Callable[[str], str] = format_flag,
    format_options: Callable[[Mapping[str, Any]], str] = format_command_options,
) -> str:
    """Restyle the references to `known` options in prose: `name`, `name=True` and `name='value'`.

    No value is evaluated: a single word is passed to `format_options` as text, and any other is copied.
    """

    def format_reference(match: re.Match[str]) -> str:
        name, word = match["name"], match["word"]
        if name not in known:
            return match[0]
        if word:
            return format_options({name: True if match[0].endswith("=True`") else word})
        return " ".join(filter(None, [format_name(name), match["quoted"]]))

    return _REFERENCE.sub(format_reference, text)


def render_for_command_line(
    render: Callable[[], str],
    known: Collection[str],
    given: Collection[str] = (),
    plain_switches: Collection[str] = (),
    user_text: object = (),
) -> str:
    """Return the text of `render`, with its suggestions and its references to `known` options as flags.

    Args:
        render: Makes a report or a message.
        known: The names of the options.
        given: The options on the command line, which a suggestion may remove.
        plain_switches: The switches that have no negative flag, and are turned off by removing them.
        user_text: Labels and column names, in any nesting. Nothing in them is taken for a reference.
    """

    def format_suggestion(suggestion: WayOut) -> str:
        removed = [
            name
            for name, value in suggestion.options.items()
            if value is None or (value is False and name in plain_switches)
        ]
        added = {name: value for name, value in suggestion.options.items() if name not in removed}
        unmentioned = [
            format_flag(name) for name in removed if name in given and f"`{name}`" not in suggestion.words
        ]
        removal = f", without {' and '.join(unmentioned)}" if unmentioned else ""
        return suggestion.words + removal + (f" ({format_command_options(added)})" if added else "")

    with SUGGESTION_FORMATTER.set(format_suggestion):
        text = render()
    literals = {name for string in _iterate_strings(user_text) for name in re.findall(r"`(\w+)", string)}
    return format_option_references(text, set(known) - literals)


def _iterate_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | Mapping):  # of a mapping, the keys
        for item in value:
            yield from _iterate_strings(item)

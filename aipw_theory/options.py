"""Option declarations, and the decorator that derives a public function's interface from them.

An option is a key of a TypedDict, annotated with its type and an `Option`. A public function takes
`**options: Unpack[...]` of such a class, which type checkers and editors read as its keywords. Validation,
the signature, the docstring, the command's flags and the page's fields all come from that declaration.
"""

import inspect
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, reduce, wraps
from inspect import Parameter
from types import NoneType
from typing import Any, Literal, Never, TypeAliasType, TypeVar, Union, get_args, get_origin
lazy import difflib

import numpy as np

from aipw_theory.exceptions import InputError, NoAnswerError
from aipw_theory.utils.arrays import unwrap_scalar
from aipw_theory.utils.validation import (
    MAX_INTEGER,
    check_bool,
    check_choice,
    check_exclusive,
    check_integer,
    check_number,
    check_numbers,
)

_DOCSTRING_ENTRY = re.compile(r"^    (\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Interval:
    """The range of a numeric option. It includes its finite ends unless they are open."""

    low: float = -math.inf
    high: float = math.inf
    _: KW_ONLY
    open_low: bool = False
    open_high: bool = False
    allow_infinite: bool = False


@dataclass(frozen=True, kw_only=True)
class Option:
    """An option's declaration. Its choices are the `Literal` members of its type.

    Attributes:
        default: The value when the option is omitted.
        fallback: The value when `like` and a design file give none either. The signature shows None for it.
        conflicts: The options that state the same quantity in another form.
        section: The heading under which the command's help lists it.
        label: The label of its field on the page.
        name, types: Its key and the members of its type, which `get_declarations` sets.
    """

    description: str
    default: Any = None
    fallback: Any = None
    bounds: Interval | None = None
    conflicts: tuple[str, ...] = ()
    section: str | None = None
    label: str | None = None
    name: str = ""
    types: tuple[Any, ...] = ()

    @cached_property
    def choices(self) -> list[str]:
        """The strings that it accepts."""
        return [word for member in self.types if get_origin(member) is Literal for word in get_args(member)]

    @cached_property
    def broadcasts(self) -> bool:
        """Whether an array call accepts an array of it."""
        return any(isinstance(member, TypeVar) and member.__name__ == "Broadcast" for member in self.types)

    @cached_property
    def is_sweepable(self) -> bool:
        """Whether a curve accepts a list of it."""
        return any(isinstance(member, TypeVar) for member in self.types)

    @property
    def is_integer(self) -> bool:
        """Whether its numbers are integers."""
        return int in self.types and float not in self.types

    @property
    def is_numeric(self) -> bool:
        """Whether it accepts a number."""
        return int in self.types or float in self.types

    def validate(self, options: Mapping[str, Any]) -> Any:
        """Check this option's conflicts, type, choices and bounds in `options`, and return its value."""
        name, value, bounds = self.name, options[self.name], self.bounds
        for other in self.conflicts:
            check_exclusive(options, other, name)
        if bounds is None:
            members = set(self.types) - {NoneType}
            if members == {bool}:
                return check_bool(name, value)
            is_enum = all(get_origin(member) is Literal for member in members)
            return check_choice(name, value, self.choices) if is_enum else value
        if isinstance(value, str) and value in self.choices:
            return value
        if self.is_integer:
            low, high = int(max(bounds.low, -MAX_INTEGER)), int(min(bounds.high, MAX_INTEGER))
            if not (self.broadcasts and isinstance(value, list | tuple | range | np.ndarray)):
                return check_integer(name, value, low, high)
            check_each = np.vectorize(lambda item: check_integer(name, item, low, high), otypes=[int])
            return check_each(np.array(value, dtype=object))
        ends = {"above": bounds.open_low, "below": bounds.open_high, "infinite": bounds.allow_infinite}
        if self.broadcasts:
            return unwrap_scalar(check_numbers(name, value, bounds.low, bounds.high, **ends))
        return check_number(name, value, bounds.low, bounds.high, **ends)


def option(description: str, **attributes: Any) -> Option:
    """Declare an option with this `description` and other `attributes` of `Option`."""
    return Option(description=description, **attributes)


def get_declarations(group: Any) -> dict[str, Option]:
    """Return the `Option` of each key of the TypedDict `group`."""
    annotations = {name: get_args(annotated) for name, annotated in group.__annotations__.items()}
    return {
        name: replace(declaration, name=name, types=get_union_members(annotation))
        for name, (annotation, declaration) in annotations.items()
    }


def public[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Expand the `**options: Unpack[...]` of `function` in its signature and docstring, and validate them.

    The function receives those options with their defaults, and without any that is None. Those that a curve
    can sweep are validated later, with the design. The docstring's closing "Args:" section describes the
    function's own parameters, and may reword a declared option.
    """
    signature = inspect.signature(function)
    *own_parameters, variadic = signature.parameters.values()
    (group,) = get_args(variadic.annotation)
    declarations = get_declarations(get_origin(group) or group)
    declared_parameters = [_make_parameter(declaration, group) for declaration in declarations.values()]
    parameters = sorted([*declared_parameters, *own_parameters], key=lambda parameter: parameter.kind)
    names = [parameter.name for parameter in parameters]
    defaults = {name: option.default for name, option in declarations.items() if option.default is not None}
    required = [parameter.name for parameter in declared_parameters if parameter.default is Parameter.empty]

    @wraps(function)
    def call_with_validation(*arguments: Any, **options: Any) -> R:
        for name in options.keys() - names:
            matches = difflib.get_close_matches(name, names, 1)
            hint = f" Did you mean `{matches[0]}`?" if matches else ""
            raise InputError(f"{function.__name__} has no option {name}.{hint}")
        options = {
            name: value for name, value in options.items() if value is not None or name not in declarations
        }
        for name in required:
            if name not in options:
                raise InputError(f"Give `{name}`.")
        for name in options:
            if name in declarations and not declarations[name].is_sweepable:
                options[name] = declarations[name].validate(options)
        try:
            return function(*arguments, **defaults | options)
        except MemoryError as error:
            raise NoAnswerError(f"{function.__name__} ran out of memory. {error}".strip()) from error

    descriptions = {
        name: option.description + ("" if option.fallback is None else f" [default: {option.fallback}]")
        for name, option in declarations.items()
    } | parse_parameter_docs(function)
    entries = "".join(f"\n    {name}: {descriptions[name]}" for name in names)
    summary = inspect.cleandoc(function.__doc__ or "").partition("\nArgs:")[0].rstrip()
    call_with_validation.__doc__ = f"{summary}\n\nArgs:{entries}"
    vars(call_with_validation).update(
        __signature__=signature.replace(parameters=parameters), declarations=declarations
    )
    return call_with_validation


def parse_parameter_docs(function: Callable[..., Any]) -> dict[str, str]:
    """Return the description of each parameter in the "Args:" section of the docstring of `function`."""
    section = inspect.cleandoc(function.__doc__ or "").partition("\nArgs:")[2]
    return {name: " ".join(text.split()) for name, text in _DOCSTRING_ENTRY.findall(section)}


def get_union_members(annotation: Any) -> tuple[Any, ...]:
    """Return the members of the union `annotation`, or the single type, with aliases expanded."""
    if isinstance(annotation, TypeAliasType):
        return get_union_members(annotation.__value__)
    if get_origin(annotation) is Union:
        return tuple(member for part in get_args(annotation) for member in get_union_members(part))
    return (annotation,)


def _make_parameter(declaration: Option, group: Any) -> Parameter:
    """Return the keyword parameter for `declaration`, with the type arguments of `group` substituted."""
    origin = get_origin(group) or group
    # Each class has type variables of its own, so they are matched by name. An unbound one is Never.
    names = [variable.__name__ for variable in getattr(origin, "__parameters__", ())]
    arguments = dict(zip(names, get_args(group), strict=True))
    types = [
        arguments.get(member.__name__, Never) if isinstance(member, TypeVar) else member
        for member in declaration.types
    ]
    members = [member for part in types if part is not Never for member in get_union_members(part)]
    default = Parameter.empty if declaration.name in origin.__required_keys__ else declaration.default
    return Parameter(
        declaration.name, Parameter.KEYWORD_ONLY, default=default, annotation=reduce(operator.or_, members)
    )

"""The base class of results: frozen, documented fields, with a text report and strict JSON."""

import dataclasses
import inspect
import json
import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np

MAX_JSON_ARRAY_SIZE = 100_000  # numbers in one field of the JSON: about 2 MB of text
_PENALTY_SUFFIXES = ("ridge", "lasso", "sklearn_alpha", "near_best")


class Result:
    """Base of the frozen dataclasses that the public functions return. The fields are the JSON keys."""

    # "module:function" in `report`. It is a name and not an import, because `report` is a later layer.
    report_function: ClassVar[str]
    field_descriptions: ClassVar[Mapping[str, str]] = {}

    def report(self) -> str:
        """Return the text that the command prints."""
        return resolve_name(f"aipw_theory.report.{self.report_function}")(self)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`. Unlike `dataclasses.replace`, it evaluates no deferred field."""
        return type(self)(**vars(self) | changes)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain values: "inf" for an infinite penalty, else None for NaN and infinity.

        A deferred field is None when it would be very large. Read it as an attribute.
        """
        return {
            name: None if _is_too_large(vars(self)[name]) else _convert_field(self, name)
            for name in _get_json_keys(self)
        }

    def to_json(self) -> str:
        """Return strict JSON, with one key on each line."""
        lines = (f'  "{key}": {json.dumps(value, allow_nan=False)}' for key, value in self.to_dict().items())
        return "{\n" + ",\n".join(lines) + "\n}"

    def __repr__(self) -> str:
        return self.report()

    def __eq__(self, other: object) -> bool:
        """Compare the fields. Deferred ones follow from the others, so they are not evaluated."""
        names = (name for name in _get_json_keys(self) if not isinstance(vars(self)[name], _DeferredCall))
        return isinstance(other, type(self)) and all(
            _convert_field(self, name) == _convert_field(other, name) for name in names
        )


class _DeferredCall:
    def __init__(self, function: Callable[[], Any], size: int) -> None:
        self.function, self.size = function, size

    @cached_property
    def value(self) -> Any:
        return self.function()


class _DeferredField:
    def __init__(self, description: str) -> None:
        self.metadata = {"description": description}

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self.name] = value

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            raise AttributeError(self.name)  # tells dataclasses that the field has no default
        stored = vars(instance)[self.name]
        return stored.value if isinstance(stored, _DeferredCall) else stored


def result_field(description: str, *, in_json: bool = True) -> Any:
    """Declare a field of a result, with its `description`."""
    return dataclasses.field(repr=in_json, metadata={"description": description})


def deferred_field(description: str) -> Any:
    """Declare a field whose value may come from `defer_call`, and is then evaluated on first use."""
    return _DeferredField(description)


def defer_call(function: Callable[..., Any], *arguments: Any, size: int = 0) -> Any:
    """Return a value for a `deferred_field`: `function(*arguments)`, which will hold `size` numbers."""
    return _DeferredCall(partial(function, *arguments), size)


@dataclass_transform(
    frozen_default=True, kw_only_default=True, field_specifiers=(result_field, deferred_field)
)
def result_class[R: Result](cls: type[R]) -> type[R]:
    """Make `cls` a frozen, keyword-only dataclass, and append its fields' descriptions to its docstring."""
    descriptions = {
        name: value.metadata.get("description", "")
        for name, value in vars(cls).items()
        if isinstance(value, dataclasses.Field | _DeferredField)
    }
    for base in cls.__bases__:
        for name, description in getattr(base, "field_descriptions", {}).items():
            descriptions.setdefault(name, description)
    cls.field_descriptions = descriptions
    entries = "".join(f"\n    {name}: {description}" for name, description in descriptions.items())
    cls.__doc__ = f"{inspect.cleandoc(cls.__doc__ or '')}\n\nAttributes:{entries}"
    return dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)(cls)


def to_builtin(value: Any, key: str = "") -> Any:
    """Convert `value`, which is stored under `key`, to dicts, lists, strings, numbers and None."""
    if isinstance(value, int | str):
        return value
    if isinstance(value, np.ndarray | np.generic | float):
        array = np.asarray(value)
        if array.dtype.kind != "f":
            return to_builtin(array.tolist())
        # An infinite penalty must not be null, which as an option means no penalty.
        infinity = np.array("inf" if key.endswith(_PENALTY_SUFFIXES) else None, dtype=object)
        substitutes = np.where(array == math.inf, infinity, np.array(None))
        return np.where(np.isfinite(array), array, substitutes).tolist()
    if dataclasses.is_dataclass(value):
        return {name: _convert_field(value, name) for name in _get_json_keys(value)}
    if isinstance(value, Mapping):
        return {str(name): to_builtin(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_builtin(item, key) for item in value]
    return value


def _get_json_keys(record: Any) -> list[str]:
    """Return the field names of the dataclass `record`. A field with `repr=False` is for Python only."""
    return [field.name for field in dataclasses.fields(record) if field.repr]


def _convert_field(record: Any, name: str) -> Any:
    # A curve's `x` holds the option that `x_name` names.
    return to_builtin(getattr(record, name), getattr(record, f"{name}_name", name))


def _is_too_large(value: Any) -> bool:
    return isinstance(value, _DeferredCall) and value.size > MAX_JSON_ARRAY_SIZE

"""Checking the values that an adapter asks for with an action."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fleet.actions.targets import Invalid
from fleet.providers.base import Param
from fleet.providers.text import clean


def check_params(declared: Sequence[Param], given: Mapping[str, Any], also: Collection[str] = ()) -> None:
    names = [param.name for param in declared]
    for name in given.keys() - {*names, *also}:
        raise Invalid(f"This action takes no '{clean(name, 40)}'. It takes: {', '.join([*names, *also]) or 'nothing'}.")
    for param in declared:
        value = given.get(param.name)
        if value is None and (param.type == "flag" or not param.required):
            continue
        if wanted := _wanted(param, value):
            raise Invalid(f"{param.label} ({param.name}): {wanted}")


def _wanted(param: Param, value: Any) -> str:
    """Empty if the value is good."""
    if param.type == "integer":
        good = type(value) is int and param.minimum <= value <= param.maximum
        return "" if good else f"give a whole number from {param.minimum:,} to {param.maximum:,}."
    if param.type == "choice":
        choices = [choice for choice, _ in param.choices]
        return "" if value in choices else f"choose one of {', '.join(choices[:20])}."
    if param.type == "typed":
        return "" if value == param.expected else f"type {param.expected} exactly."
    return "" if isinstance(value, bool) else "give true or false."

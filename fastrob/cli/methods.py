"""From --methods, --option and --budget to the `methods` and `options` of `compare`."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from fastrob.checks import one_of
from fastrob.cli import code
from fastrob.explainers import METHODS

_OPTION = re.compile(r"((?P<label>[^=]+)\.)?(?P<name>\w+)=(?P<value>.*)", re.DOTALL)


def listed_methods(listed: str) -> dict[str, str]:
    """By label: built-in names, and `file.py:function`."""
    methods: dict[str, str] = {}
    for entry in (one.strip() for one in listed.split(",")):
        for given in [entry] if code.is_code(entry) else entry.lower().split():
            label = code.name_in(given) if code.is_code(given) else one_of("method", given, METHODS)
            if methods.setdefault(label, given) != given:
                raise ValueError(f"{methods[label]} and {given} would both be labelled {label!r}; rename one")
    return methods


def loaded_methods(methods: dict[str, str]) -> dict[str, Any]:
    return {
        label: code.named("the method", one) if code.is_code(one) else one for label, one in methods.items()
    }


def options_of(
    methods: dict[str, str], given: Sequence[str], budget: int | None
) -> dict[str, dict[str, Any]]:
    """From entries METHOD.NAME=VALUE. Where there is one method, it need not be named."""
    options: dict[str, dict[str, Any]] = {label: {} for label in methods}
    if budget:
        if "greedy-as" not in methods.values():
            raise ValueError("--budget limits Greedy-AS, which is not among the methods")
        options["greedy-as"]["budget"] = budget
    for entry in given:
        found = _OPTION.fullmatch(entry)
        if found is None or (found["label"] is None and len(methods) != 1):
            raise ValueError(f"--option must be METHOD.NAME=VALUE, as in rise.samples=1000, not {entry!r}")
        label = one_of("method in --option", found["label"] or next(iter(methods)), methods)
        options[label][found["name"]] = (
            found["value"] if found["name"] == "layer" else _literal(found["value"])
        )
    return options


def _literal(value: str) -> Any:
    """A number, a tuple or the like as Python writes it, and otherwise the text itself."""
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return value

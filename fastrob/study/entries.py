"""From the `methods` and `options` of `compare` to contenders."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastrob.checks import one_of
from fastrob.criteria.ranking import POOLS
from fastrob.explainers import METHODS, Explanation
from fastrob.explainers.foreign import Foreign, name_of
from fastrob.explainers.options import Options
from fastrob.explainers.stand_in import is_captum
from fastrob.study.contenders import BuiltIn, Code, Contender, Made, Precomputed

MOST_METHODS = 32


def contenders_of(
    methods: Any, options: Mapping[str, Mapping[str, Any]] | None, pool: str | None
) -> dict[str, Contender]:
    """The methods by label, with Random among them."""
    labelled = _labelled(methods)
    if not any(isinstance(method, str) and method == "random" for method in labelled.values()):
        if "random" in labelled:
            raise ValueError("the label 'random' is kept for the random ranking; give yours another")
        labelled["random"] = "random"
    if not 2 <= len(labelled) <= MOST_METHODS:
        raise ValueError(
            f"methods must hold 1 to {MOST_METHODS - 1} besides 'random', not {len(labelled) - 1}"
        )
    options = {} if options is None else options
    if not isinstance(options, Mapping) or not all(isinstance(one, Mapping) for one in options.values()):
        raise TypeError("options must hold a dict for each method's label, as in {'ig': {'samples': 100}}")
    for label in options:
        one_of("label in options", label, labelled)
    return {
        label: contender_of(label, method, dict(options.get(label, {})), pool)
        for label, method in labelled.items()
    }


def _labelled(methods: Any) -> dict[str, Any]:
    if isinstance(methods, Mapping):
        for label in methods:
            if not isinstance(label, str) or not label.strip() or not label.isprintable():
                raise TypeError(f"a method's label must be a line of text, not {label!r}")
        return dict(methods)
    if isinstance(methods, set | frozenset):
        raise TypeError("methods must be a list or a dict: a set has another order in each process")
    labelled = {}
    for method in methods if isinstance(methods, Sequence) and not isinstance(methods, str) else [methods]:
        if (label := _name_of(method)) in labelled:
            raise ValueError(f"two methods would be labelled {label!r}; pass methods as {{label: method}}")
        labelled[label] = method
    return labelled


def _name_of(method: Any) -> str:
    if isinstance(method, str | Explanation):
        return method if isinstance(method, str) else method.method
    return name_of(method) if callable(method) or is_captum(method) else "scores"


def contender_of(label: str, method: Any, options: dict[str, Any], pool: str | None) -> Contender:
    if isinstance(method, str):
        known = METHODS[one_of("method", method, METHODS)]
        allowed = (*known.options, *["criterion"] * known.optimises)
        if unknown := [name for name in options if name not in allowed]:
            raise ValueError(
                f"{label!r} takes no {unknown[0]}; its options are {', '.join(allowed) or 'none'}"
            )
        options = {name: value for name, value in options.items() if value is not None}
        Options(**options)
        return BuiltIn(options, method)
    if (pool := options.pop("pool", pool)) is not None:
        one_of("pool", pool, POOLS)
    if callable(method) or is_captum(method):
        code = Foreign.of(method, options, pool)
        return Code(code.keywords, code)
    if options:
        raise ValueError(f"{label!r} is precomputed, so its only option is pool, not {next(iter(options))}")
    if isinstance(method, Made):
        return Precomputed({}, method.scores, None, method)
    if isinstance(method, Mapping) or not hasattr(method, "__getitem__") or getattr(method, "ndim", 1) == 0:
        raise TypeError(
            f"method {label!r} must be a name, a Captum object, a function, an Explanation or an array of "
            f"scores, not {type(method).__name__}"
        )
    return Precomputed({}, method, pool)

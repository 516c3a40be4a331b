"""The methods in a comparison: built-in ones, other code, and scores made elsewhere."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from fastrob.checks import as_tensor, one_of
from fastrob.criteria.ranking import POOLS
from fastrob.explainers import METHODS, Explanation
from fastrob.explainers.explain import explained
from fastrob.explainers.foreign import Foreign, given, name_of
from fastrob.explainers.options import Options
from fastrob.explainers.rows import pick
from fastrob.explainers.stand_in import is_captum
from fastrob.study.identity import described
from fastrob.study.runner import Part, Runner

MOST_METHODS = 32
# Insertion and sufficiency both keep the top features; deletion and necessity both take them away.
_OPTIMISED_FOR = {"deletion": "necessity", "insertion": "sufficiency"}


@dataclass(frozen=True, eq=False)
class Contender:
    options: dict[str, Any]

    @property
    def per_input(self) -> dict[str, Any]:
        """The values that may hold one row per input."""
        return {name: self.options[name] for name in self.options.keys() & {"reference"}}

    def optimised_for(self, criterion: str) -> str | None:
        """What the ranking that `criterion` judges is optimised for."""
        return None

    def prepared(self, runner: Runner) -> Self:
        """With whatever it must first learn from the data."""
        return self

    def explain(self, part: Part, criterion: str | None) -> Explanation:
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        raise NotImplementedError

    def _options_of(self, part: Part) -> dict[str, Any]:
        return self.options | {name: part.share_of(name, value) for name, value in self.per_input.items()}


@dataclass(frozen=True, eq=False)
class BuiltIn(Contender):
    name: str
    background: Any = None  # drawn from the inputs

    def optimised_for(self, criterion: str) -> str | None:
        usual = _OPTIMISED_FOR.get(criterion, criterion)
        return self.options.get("criterion", usual) if METHODS[self.name].optimises else None

    def prepared(self, runner: Runner) -> Self:
        draws = self.name == "eg" and "background" not in self.options
        return replace(self, background=runner.background()) if draws else self

    def explain(self, part: Part, criterion: str | None) -> Explanation:
        options = {
            "background": self.background,
            **self._options_of(part),
            "criterion": criterion or "necessity",
        }
        return explained(part.problem, self.name, Options(**options))

    def describe(self) -> dict[str, Any]:
        drawn = {} if self.background is None else {"background": f"{len(self.background)} of the inputs"}
        return {"kind": "built-in", "name": self.name, "options": described(self.options | drawn)}


@dataclass(frozen=True, eq=False)
class Code(Contender):
    """A Captum object or class, or a function."""

    code: Foreign
    seeded: bool = False  # whether it needs the global generators seeded

    @property
    def per_input(self) -> dict[str, Any]:
        return self.code.per_input

    def optimised_for(self, criterion: str) -> str | None:
        ours = name_of(self.code.method) == "GreedyAS"  # behind Captum's interface
        return getattr(self.code.method, "options", {}).get("criterion", "necessity") if ours else None

    def prepared(self, runner: Runner) -> Self:
        with runner.first(1) as part:
            return replace(self, seeded=self._code_of(part).draws_at_random(part.problem))

    def explain(self, part: Part, criterion: str | None) -> Explanation:
        return self._code_of(part).explain(part.problem, self.seeded)

    def describe(self) -> dict[str, Any]:
        method = self.code.method
        kind = "captum" if is_captum(method) else "function"
        return {
            "kind": kind,
            "name": name_of(method),
            "options": described(self.options),
            "pool": self.code.pool,
        }

    def _code_of(self, part: Part) -> Foreign:
        return replace(self.code, keywords=self._options_of(part))


@dataclass(frozen=True, eq=False)
class Precomputed(Contender):
    scores: Any  # one row per input
    pool: str | None
    made: Explanation | None = None  # where the scores come from, if fastrob made them

    @property
    def per_input(self) -> dict[str, Any]:
        return {"the scores": self.scores}

    def optimised_for(self, criterion: str) -> str | None:
        return None if self.made is None else self.made.criterion

    def rows_of(self, part: Part) -> Tensor:
        return as_tensor("scores", pick(self.scores, part.rows))

    def explain(self, part: Part, criterion: str | None) -> Explanation:
        made = self.made
        if made is not None:
            made.need_for(part.problem, part.rows)
        scores = self.rows_of(part)[:, : widths[1]] if (widths := self.widths(part)) else self.rows_of(part)
        return given(part.problem, scores, "given", self.pool, math.nan if made is None else made.gradients)

    def widths(self, part: Part) -> tuple[int, int] | None:
        """The length of a row of scores, and how much of it these inputs use, where inputs may differ in
        length as texts do. The scores are then padded to the longest input of all the parts."""
        space, row = part.problem.space, tuple(as_tensor("scores", pick(self.scores, range(1))).shape[1:])
        if part.problem.batch.groups is None:
            return None
        if len(row) == 1 == len(space.feature_shape) and row != space.input_shape:
            return row[0], space.features
        return (row[0], space.input_shape[0]) if len(row) == 2 and row[1:] == space.input_shape[1:] else None

    def describe(self) -> dict[str, Any]:
        return {"kind": "array", "name": "precomputed", "options": {}, "pool": self.pool}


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
        label: _contender(label, method, dict(options.get(label, {})), pool)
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


def _contender(label: str, method: Any, options: dict[str, Any], pool: str | None) -> Contender:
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
    if isinstance(method, Explanation):
        return Precomputed({}, method.scores, None, method)
    if isinstance(method, Mapping) or not hasattr(method, "__getitem__") or getattr(method, "ndim", 1) == 0:
        raise TypeError(
            f"method {label!r} must be a name, a Captum object, a function, an Explanation or an array of "
            f"scores, not {type(method).__name__}"
        )
    return Precomputed({}, method, pool)

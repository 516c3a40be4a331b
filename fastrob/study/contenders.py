"""The methods in a comparison: built-in ones, other code, and scores made elsewhere."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn

from fastrob.checks import as_tensor
from fastrob.criteria.maps import is_grid
from fastrob.domains.image.classifier import ImageClassifier
from fastrob.explainers import METHODS, Explanation
from fastrob.explainers.costs import Cost, cost_of
from fastrob.explainers.explain import explained
from fastrob.explainers.foreign import Foreign, given, name_of
from fastrob.explainers.options import Options
from fastrob.explainers.rows import pick
from fastrob.explainers.stand_in import is_captum
from fastrob.extras import require
from fastrob.model.modules import parts_of
from fastrob.solver import Problem
from fastrob.study.identity import digest, shown
from fastrob.study.runner import Part, Runner

# Insertion and sufficiency both keep the top features; deletion and necessity both take them away.
_OPTIMISED_FOR = {"deletion": "necessity", "insertion": "sufficiency"}


@runtime_checkable
class Made(Protocol):
    """Scores that know what they were made for: an `Explanation`, or one that was saved."""

    @property
    def scores(self) -> Any: ...

    @property
    def criterion(self) -> str | None: ...

    @property
    def gradients(self) -> float: ...

    @property
    def contrast(self) -> Tensor | None: ...

    @property
    def norm(self) -> float: ...

    def need_for(self, problem: Problem, rows: Sequence[int] | None = None) -> None: ...


@dataclass(frozen=True, eq=False)
class Contender:
    options: dict[str, Any]

    built_in: ClassVar[bool] = False

    @property
    def per_input(self) -> dict[str, Any]:
        """The values that may hold one row per input."""
        return {name: self.options[name] for name in self.options.keys() & {"reference"}}

    @property
    def searches(self) -> bool:
        """Whether it reads the norm."""
        return False

    def optimised_for(self, criterion: str) -> str | None:
        """What the ranking that `criterion` judges is optimised for."""
        return None

    def prepared(self, runner: Runner) -> Self:
        """With whatever it must first learn from the data."""
        return self

    def recipe(self, part: Part) -> str | None:
        """A digest of all that decides its scores, or None if only running it can tell what they are."""
        return None

    def explain(self, part: Part, criterion: str | None) -> tuple[Explanation, float]:
        """With the seconds that the method itself took, or NaN."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """For the manifest, so it holds nothing of the inputs."""
        raise NotImplementedError

    def cost(self, problem: Problem, criterion: str | None) -> Cost:
        """Per input."""
        return Cost()

    def is_smooth(self, problem: Problem) -> bool:
        """Whether it is known beforehand to need a control."""
        return False

    def _options_of(self, part: Part) -> dict[str, Any]:
        return self.options | {name: part.share_of(name, value) for name, value in self.per_input.items()}


@dataclass(frozen=True, eq=False)
class BuiltIn(Contender):
    name: str
    background: Any = None  # drawn from the inputs
    shared: str = ""  # the digest of the options that are the same for all parts

    built_in = True

    @property
    def searches(self) -> bool:
        return "solver" in METHODS[self.name].options

    def optimised_for(self, criterion: str) -> str | None:
        usual = _OPTIMISED_FOR.get(criterion, criterion)
        return self.options.get("criterion", usual) if METHODS[self.name].optimises else None

    def prepared(self, runner: Runner) -> Self:
        if METHODS[self.name].by_captum:
            require("captum.attr", "captum")
        background = runner.background() if self.name == "eg" and "background" not in self.options else None
        shared = {name: value for name, value in self.options.items() if name not in self.per_input}
        if isinstance(layer := shared.get("layer"), nn.Module):
            shared["layer"] = [module is layer for module in parts_of(runner.classifier.model)[0]]
        if isinstance(runner.classifier, ImageClassifier) and isinstance(
            shared.get("background"), list | tuple
        ):
            shared["background"] = [
                Path(one) if isinstance(one, str) else one for one in shared["background"]
            ]
        return replace(self, background=background, shared=digest(self.name, shared, background))

    def recipe(self, part: Part) -> str:
        return digest(self.shared, self._options_of(part).get("reference"))

    def explain(self, part: Part, criterion: str | None) -> tuple[Explanation, float]:
        problem, options = part.problem, self._settings(self._options_of(part), criterion)
        if self.searches:
            _ = problem.clearance  # Measured once for all who search, so it is no method's own cost.
        _wait_for(problem.space.device)
        started = problem.journal.clock()
        explanation = explained(problem, self.name, options)
        _wait_for(problem.space.device)
        return explanation, problem.journal.clock() - started

    def describe(self) -> dict[str, Any]:
        drawn = {} if self.background is None else {"background": "drawn from the inputs"}
        return {"kind": "built-in", "name": self.name, "options": shown(self.options) | drawn}

    def cost(self, problem: Problem, criterion: str | None) -> Cost:
        return cost_of(problem, self.name, self._settings(self.options, criterion))

    def is_smooth(self, problem: Problem) -> bool:
        return METHODS[self.name].smooth and is_grid(problem.space)

    def _settings(self, options: dict[str, Any], criterion: str | None) -> Options:
        return Options(**{"background": self.background, **options, "criterion": criterion or "necessity"})


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@dataclass(frozen=True, eq=False)
class Code(Contender):
    """A Captum object or class, or a function."""

    code: Foreign
    seeded: bool = False  # whether it needs the global generators seeded
    seconds: float = 0  # that one input took

    @property
    def per_input(self) -> dict[str, Any]:
        return self.code.per_input

    def optimised_for(self, criterion: str) -> str | None:
        ours = name_of(self.code.method) == "GreedyAS"  # behind Captum's interface
        return getattr(self.code.method, "options", {}).get("criterion", "necessity") if ours else None

    def prepared(self, runner: Runner) -> Self:
        with runner.first(1) as part:
            code = self._code_of(part)
            seeded = code.draws_at_random(part.problem)
            return replace(self, seeded=seeded, seconds=code.timed(part.problem, seeded=seeded)[1])

    def explain(self, part: Part, criterion: str | None) -> tuple[Explanation, float]:
        return self._code_of(part).timed(part.problem, seeded=self.seeded)

    def describe(self) -> dict[str, Any]:
        method = self.code.method
        return {
            "kind": "captum" if is_captum(method) else "function",
            "name": name_of(method),
            "options": shown(self.options),
            "pool": self.code.pool,
            "ignores_contrast": not self.code.sees_contrast,
        }

    def cost(self, problem: Problem, criterion: str | None) -> Cost:
        return Cost(seconds=self.seconds)

    def _code_of(self, part: Part) -> Foreign:
        return replace(self.code, keywords=self._options_of(part))


@dataclass(frozen=True, eq=False)
class Precomputed(Contender):
    scores: Any  # one row per input
    pool: str | None
    made: Made | None = None  # where the scores come from, if fastrob made them

    @property
    def per_input(self) -> dict[str, Any]:
        return {"the scores": self.scores}

    def optimised_for(self, criterion: str) -> str | None:
        return None if self.made is None else self.made.criterion

    def explain(self, part: Part, criterion: str | None) -> tuple[Explanation, float]:
        if self.made is not None:
            self.made.need_for(part.problem, part.rows)
        scores = as_tensor("scores", pick(self.scores, part.rows))
        if widths := self.widths(part):
            scores = scores[:, : widths[1]]
        gradients = math.nan if self.made is None else self.made.gradients
        return given(part.problem, scores, "given", self.pool, gradients), math.nan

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
        blind = self.made is not None and self.made.contrast is None
        return {
            "kind": "array",
            "name": "precomputed",
            "options": {},
            "pool": self.pool,
            "ignores_contrast": blind,
        }

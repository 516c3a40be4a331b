"""The settings that `explain` hands to a method."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fastrob.checks import one_of, whole_number
from fastrob.criteria.ranking import POOLS
from fastrob.solver import SolverSettings
from fastrob.solver.settings import checked_solver

CRITERIA = ("necessity", "sufficiency", "both")
ESTIMATORS = ("dual", "paired", "regression")


@dataclass(frozen=True, eq=False)
class Options:
    """None leaves a choice to the method. `explain` describes the fields."""

    criterion: str = "necessity"
    estimator: str | None = None
    budget: int | None = None
    rounds: int | None = None
    subsets: int | None = None
    solver: SolverSettings | None = None
    samples: int | None = None
    reference: Any = None
    background: Any = None
    pool: str | None = None
    layer: nn.Module | str | None = None
    window: int | None = None

    def __post_init__(self) -> None:
        one_of("criterion", self.criterion, CRITERIA)
        checked_solver(self.solver)
        for name, choices in (("estimator", ESTIMATORS), ("pool", tuple(POOLS))):
            if getattr(self, name) is not None:
                one_of(name, getattr(self, name), choices)
        for name in ("budget", "rounds", "subsets", "samples", "window"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), least=1)
        if not isinstance(self.layer, nn.Module | str | None):
            raise TypeError(f"layer must be a module of the model or its name, not {self.layer!r}")

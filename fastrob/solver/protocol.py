"""What a solver is asked, and what it answers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from torch import Tensor


class Status(IntEnum):
    """What became of a row. Epsilon is finite for SOLVED, 0 for ALREADY_CONTRAST, and otherwise inf."""

    SOLVED = 0
    NOT_FOUND = 1
    EMPTY_MASK = 2
    NONFINITE = 3
    UNVERIFIED = 4
    ALREADY_CONTRAST = 5
    CANNOT_FLIP = 6

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.SOLVED: "a verified witness flips the prediction",
    Status.NOT_FOUND: "no flip was found within the mask and bounds; free more features, or raise the effort",
    Status.EMPTY_MASK: "the mask leaves no element that can move",
    Status.NONFINITE: "the model returned NaN or infinity, and no flip was found; check the bounds",
    Status.UNVERIFIED: "a flip did not hold on a fresh pass; the model's outputs vary between batches",
    Status.ALREADY_CONTRAST: "the contrast class is already the prediction",
    Status.CANNOT_FLIP: "it is proved that no change within the mask and bounds flips the prediction",
}


@dataclass(frozen=True, eq=False)
class Jobs:
    """J rows to solve. Masks are built on demand, for a few job numbers (k,) at a time."""

    source: Tensor  # (J,) each job's input
    masks: Callable[[Tensor], Tensor]  # to (k, F), True where a feature may change
    salt: Tensor | None = (
        None  # (J,) jobs with different salt draw different noise, and restart against other rivals
    )
    effort: Tensor | None = None  # (J,) times the solver's own; with 0 a job only descends from its start

    def __len__(self) -> int:
        return len(self.source)


@dataclass(frozen=True, eq=False)
class Starts:
    """Where J jobs begin: at noise, else at a given perturbation that is not zero, else at x."""

    rival: Tensor  # (J,) the margin that each attacks, or -1 for the likeliest
    delta: Callable[[Tensor], Tensor] | None = None  # job numbers to (k, n) in units of scale; it gets masked
    spread: Tensor | None = None  # (J,) the root-mean-square element of the noise, or 0 for none


@dataclass(frozen=True, eq=False)
class Solved:
    """Verified answers for k jobs."""

    ids: Tensor  # (k,) job numbers
    epsilon: Tensor  # (k,)
    witness: Tensor  # (k, n) x itself where there is none
    reached: Tensor  # (k,) the witness's class
    rival: Tensor  # (k,) the margin that decides there, or -1
    status: Tensor  # (k,)
    gradients: Tensor  # (k,)


@dataclass(frozen=True, eq=False)
class Attacks:
    """Perturbations near the boundary, not verified. All are in units of scale."""

    delta: Tensor  # (..., n)
    prices: (
        Tensor  # (..., F) what each feature is worth to the attack, over the worth of those that were free
    )
    epsilon: Tensor  # (...) the norm at which the boundary is expected; inf if out of reach
    rival: Tensor  # (...)

    def map(self, change: Callable[..., Tensor], *others: "Attacks") -> "Attacks":
        """Applies `change` to each field, and to the same field of the others."""
        return Attacks(*map(change, *(vars(one).values() for one in (self, *others))))


class Solver(Protocol):
    def solve(self, jobs: Jobs, starts: Starts | None = None) -> Iterator[Solved]:
        """Yields every job once, in no set order. Memory depends on the chunk size, not on the jobs."""

    def prices(
        self, jobs: Jobs, starts: Starts, steps: int, *, settle: bool = False, reach: float = 2
    ) -> Attacks:
        """Spends `steps` gradients on each given start, and `SCOUT_STEPS` on the others.

        With `settle` the steps die away. Noise is `reach` times its spread.
        """

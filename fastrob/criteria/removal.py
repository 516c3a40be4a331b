"""Insertion and deletion: the class's score when features are replaced by a reference."""

from typing import Any

import torch
from torch import Tensor

from fastrob.checks import as_tensor, generator, one_of, refuse_inputs
from fastrob.model.space import flatten_like_input, rows_of
from fastrob.progress import progress
from fastrob.solver import Problem

OUTPUTS = ("logit", "probability")
_NAMED = ("uniform", "lower", "upper", "zero")


class Reference:
    """The values that stand for "removed": a name, or numbers that broadcast against x.

    By default it is the classifier's own choice, else uniform noise if the inputs are bounded, else zero.
    Every input and every method meets the same draws.
    """

    def __init__(self, problem: Problem, reference: Any, draws: int, seed: int) -> None:
        space = self._space = problem.space
        n, random = space.x.shape[1], generator(seed)
        bounded = bool(((space.upper - space.lower).isfinite() | ~space.movable).all())
        own = problem.classifier.references(problem.batch, draws, random) if reference is None else None
        self._shares: Tensor | None = None  # (draws, n) of the way from the lower bound to the upper
        if own is not None:
            self.name, self._values = "classifier", own.to(space.x).view(len(own), 1, n)
        elif reference is None or isinstance(reference, str):
            self.name = one_of("reference", reference or ("uniform" if bounded else "zero"), _NAMED)
            if self.name != "zero" and not bounded:
                raise ValueError(
                    f"reference {self.name!r} needs finite bounds; give 'zero', a number or a tensor"
                )
            fixed = {"lower": space.lower, "upper": space.upper}.get(self.name, space.x.new_zeros(1, n))
            self._values = fixed[None]
            if self.name == "uniform":
                self._shares = torch.rand(draws, n, generator=random).to(space.x)
        else:
            values = as_tensor("reference", reference).to(space.x)
            if not values.isfinite().all():
                raise ValueError("reference holds NaN or infinity")
            self.name = f"{float(values):g}" if values.numel() == 1 else "given"
            self._values = flatten_like_input("reference", values, space.input_shape, len(space))[None]
        self.draws = len(self._values if self._shares is None else self._shares)

    def __call__(self, source: Tensor, draw: Tensor) -> Tensor:
        """(k, n) for each row's input and draw; frozen elements keep their value."""
        space = self._space
        if self._shares is None:
            values = self._values[draw, source % self._values.shape[1]]
        else:
            values = rows_of(space.lower, source).lerp(rows_of(space.upper, source), self._shares[draw])
        return (
            values if space.movable.all() else values.where(rows_of(space.movable, source), space.x[source])
        )


def removal_values(
    problem: Problem, ranks: Tensor, counts: Tensor, criterion: str, reference: Reference, output: str
) -> Tensor:
    """(B, G) for ranks (B, F) and counts (B, G), averaged over the reference's draws."""
    space = problem.space
    inputs, points = counts.shape
    values = space.x.new_empty(inputs * points * reference.draws)
    ranks, counts = ranks.int(), counts.int()
    follow = problem.goal.probability if output == "probability" else problem.goal.score
    with progress(len(values), criterion) as advance:
        for rows in torch.arange(len(values), device=space.device).split(problem.model.chunk)[: len(values)]:
            pair, draw = rows // reference.draws, rows % reference.draws
            source, point = pair // points, pair % points
            on_top = space.spread(ranks[source] < counts[source, point, None], source)
            kept, removed = space.x[source], reference(source, draw)
            mixed = kept.where(on_top, removed) if criterion == "insertion" else removed.where(on_top, kept)
            values[rows] = follow(problem.logits(mixed, source), source)
            advance(len(rows))
    values = values.view(inputs, points, reference.draws).mean(2)
    refuse_inputs(
        ~values.isfinite(), f"makes the model return NaN or infinity at reference {reference.name!r}"
    )
    return values

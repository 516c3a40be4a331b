"""How small a change to a set of features flips the prediction."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrob.checks import as_flags
from fastrob.model import Batch, Classifier, Space
from fastrob.progress import progress
from fastrob.solver.choice import solver_for
from fastrob.solver.problem import open_problem
from fastrob.solver.protocol import Jobs, Solved, Status
from fastrob.solver.settings import SolverSettings, checked_solver

MOST_WITNESS_BYTES = 2**34


@dataclass(frozen=True, eq=False, repr=False)
class Robustness:
    """One answer per input, or shape (inputs, masks) when each input has many masks.

    Attributes:
        epsilon: the norm of the witness, an upper bound on the true minimum; inf where there is none.
        adversarial: the witness x + delta, and x itself where there is none. None with `witnesses=False`.
        label: (inputs,) the model's prediction for x, or -1 if its output is not finite. With
            `multi_label` or a tolerance, it is the output that stands for the prediction.
        adversarial_label: the prediction for `adversarial`. With `multi_label` or a tolerance, it is the
            output that has changed, or -1.
        status: values of `Status`.
        gradients: model gradients spent.
        lower: with `certify`, a proved lower bound on the true minimum; inf where nothing can flip.
    """

    epsilon: Tensor
    adversarial: Tensor | None
    label: Tensor
    adversarial_label: Tensor
    status: Tensor
    gradients: Tensor
    norm: float
    classifier: Classifier = field(kw_only=True)
    batch: Batch = field(kw_only=True)
    lower: Tensor | None = field(default=None, kw_only=True)

    @property
    def solved(self) -> Tensor:
        return self.epsilon.isfinite()

    def decoded(self) -> Any:
        """The witnesses in the caller's terms, such as rows of a table, input by input."""
        if self.adversarial is None:
            raise ValueError("this result has no witnesses; call robustness with witnesses=True")
        source = torch.arange(len(self.label), device=self.label.device)
        source = source.repeat_interleave(math.prod(self.epsilon.shape[1:]))
        return self.classifier.decode(self.batch, self.adversarial.flatten(0, self.epsilon.ndim - 1), source)

    def __repr__(self) -> str:
        counts = Counter(self.status.flatten().tolist())
        statuses = "".join(f", {Status(code).name.lower()}={count}" for code, count in sorted(counts.items()))
        mean = self.epsilon[self.solved].mean()
        lower = "" if self.lower is None else f", mean_solved_lower={self.lower[self.solved].mean():.4g}"
        return f"Robustness(norm={self.norm:g}, mean_solved_epsilon={mean:.4g}{lower}{statuses})"


def robustness(
    classifier: Classifier,
    x: Any,
    mask: Any = None,
    *,
    norm: float = 2,
    contrast: Any = None,
    solver: SolverSettings | None = None,
    seed: int = 0,
    chunk_size: int | None = None,
    witnesses: bool = True,
    certify: bool = False,
    time_limit: float | None = None,
) -> Robustness:
    """Finds the smallest change to the masked features, within bounds, that flips each prediction.

    Args:
        x: a batch of inputs, or a `Batch`.
        mask: True where a feature may change; None lets all change. With features of shape S, it has shape S
            (one mask for all), (inputs, *S), or (inputs or 1, masks, *S). With groups, S may also be the
            shape of one input.
        norm: 1, 2 or `math.inf`.
        contrast: the class that must come out on top, one for all or one per input; by default any other.
            With `multi_label` or a tolerance, it is the one output that must change.
        solver: `Search(effort)`, the default, or `BisectionPGD()`.
        chunk_size: rows per pass of the model; by default it suits the model and the device.
        witnesses: False drops each witness once verified, so that memory does not grow with the masks.
        certify: also proves a lower bound, for a ReLU network. A proof may run into a nearer witness.
        time_limit: seconds for the proof of each mask; 10 by default.
    """
    checked_solver(solver)
    if time_limit is not None and not certify:
        raise ValueError("time_limit is for proofs; pass certify=True, or leave it out")
    with open_problem(
        classifier, x, norm=norm, contrast=contrast, seed=seed, chunk_size=chunk_size
    ) as problem:
        space, label = problem.space, problem.goal.label
        shape, masks = _read_masks(mask, space)
        source = space.everyone.repeat_interleave(math.prod(shape[1:]))
        if witnesses and len(source) * space.x[:1].nbytes > max(MOST_WITNESS_BYTES, space.x.nbytes):
            raise ValueError(
                f"the witnesses of {len(source):,} masks would take more than the limit of "
                f"{MOST_WITNESS_BYTES // 2**30} GiB; pass witnesses=False, or fewer masks at a time"
            )
        if certify:
            # Proofs are built on the solver, so they cannot be imported before it.
            from fastrob.proofs.lower import lower_bounds, need_provable
            from fastrob.proofs.prover import checked_time_limit

            seconds = checked_time_limit(time_limit)
            need_provable(problem)
        epsilon, reached = space.x.new_zeros(len(source)), label[source]
        status, gradients = torch.full_like(source, Status.ALREADY_CONTRAST), torch.zeros_like(source)
        adversarial = space.x.to(space.dtype)[source] if witnesses else None
        asked = (~problem.goal.met[source]).nonzero()[:, 0]

        def keep(solved: Solved, only_nearer: bool = False) -> None:
            rows = asked[solved.ids]
            gradients[rows] += solved.gradients
            if only_nearer and not (solved.epsilon < epsilon[rows]).all():
                return
            epsilon[rows], reached[rows], status[rows] = solved.epsilon, solved.reached, solved.status
            if adversarial is not None:
                adversarial[rows] = solved.witness.to(space.dtype)

        jobs, lower = Jobs(source[asked], lambda ids: masks(asked[ids])), None
        with progress(len(asked), "robustness") as advance:
            for solved in solver_for(problem, solver, graded=False).solve(jobs):
                keep(solved)
                advance(len(solved.ids))
        if certify:
            lower = torch.zeros_like(epsilon)
            lower[asked] = lower_bounds(
                problem, jobs, epsilon[asked], seconds, partial(keep, only_nearer=True)
            )
            status[lower.isinf() & (status != Status.EMPTY_MASK)] = Status.CANNOT_FLIP
        return Robustness(
            epsilon.view(shape),
            None if adversarial is None else adversarial.view(*shape, *space.input_shape),
            label,
            reached.view(shape),
            status.view(shape),
            gradients.view(shape),
            problem.norm,
            classifier=classifier,
            batch=problem.batch,
            lower=None if lower is None else lower.view(shape),
        )


def _read_masks(mask: Any, space: Space) -> tuple[tuple[int, ...], Callable[[Tensor], Tensor]]:
    """The shape of the result, and a function from its flat indices (k,) to masks of features (k, F)."""
    inputs = len(space)
    if mask is None:
        return (inputs,), lambda rows: space.counted[rows]
    flags = as_flags("mask", mask)
    one = _shape_of_one_mask(tuple(flags.shape), space)
    leading = tuple(flags.shape[: flags.ndim - len(one)])
    count = leading[1] if len(leading) == 2 else 1
    table = flags.reshape(leading[0] if leading else 1, count, *one).expand(inputs, count, *one)

    def pick(rows: Tensor) -> Tensor:
        there = rows.to(table.device)
        return table[there // count, there % count].flatten(1).to(space.device)

    def whole_features(rows: Tensor) -> Tensor:
        elements, source = pick(rows), rows // count
        features = space.pool(elements.float(), source, "amax") > 0
        if (space.elements(features, source) & ~elements).any():
            raise ValueError(
                "mask has the shape of x, and so is about its elements, but it frees only part of a group. "
                "Free whole groups; or, if these are many masks of features, pass another number of them"
            )
        return features

    if one != space.feature_shape:
        for rows in torch.arange(inputs * count, device=space.device).split(max(1, 2**22 // math.prod(one))):
            whole_features(rows)
    return (inputs, *leading[1:]), pick if one == space.feature_shape else whole_features


def _shape_of_one_mask(given: tuple[int, ...], space: Space) -> tuple[int, ...]:
    inputs, features, elements = len(space), space.feature_shape, space.input_shape

    def fits(one: tuple[int, ...]) -> bool:
        leading = given[: len(given) - len(one)]
        return (
            given[len(leading) :] == one and len(leading) <= 2 and (not leading or leading[0] in (1, inputs))
        )

    # A mask shaped like x is about x's elements, although its channels could be read as many masks of pixels.
    for one in (
        (elements, features) if given in ((inputs, *elements), (1, *elements)) else (features, elements)
    ):
        if fits(one):
            return one
    raise ValueError(
        f"mask has shape {given}, but there are {inputs} inputs with features of shape {features}. Give "
        f"{features} for one mask, {(inputs, *features)} for one per input, "
        "or add an axis after the first for many"
    )

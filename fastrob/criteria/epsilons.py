"""Necessity and sufficiency: epsilon along rankings, searched hard enough not to flatter any of them."""

from collections.abc import Iterable

from torch import Tensor

from fastrob.criteria.cells import Cells
from fastrob.criteria.nearest import nearest_flips
from fastrob.criteria.walk import Walk
from fastrob.progress import progress
from fastrob.solver import Problem, Search, SolverSettings, solver_for
from fastrob.solver.robustness import MOST_WITNESS_BYTES

# Witnesses are held for one block of inputs at a time.
_BLOCK_ELEMENTS = 2**25


def epsilons(
    problem: Problem,
    ranks: Tensor,
    counts: Tensor,
    criterion: str,
    solver: SolverSettings,
    *,
    keep: bool,
    apart: bool,
) -> tuple[Tensor, Tensor, Iterable[Tensor | None]]:
    """For M rankings (M, B, F) and counts (B, G): epsilon (M, B, G), which is inf on failure, gradients
    (M, B), and with `keep` the witnesses (M, B, G, *input shape)."""
    space, methods, (inputs, points) = problem.space, len(ranks), counts.shape
    epsilon, gradients = space.x.new_empty(methods, inputs, points), counts.new_empty(methods, inputs)
    if keep and methods * points * space.x.nbytes > MOST_WITNESS_BYTES:
        raise ValueError(
            f"the witnesses would take more than the limit of {MOST_WITNESS_BYTES // 2**30} GiB; "
            "judge fewer inputs at a time"
        )
    kept = epsilon.new_empty(*epsilon.shape, *space.input_shape, dtype=space.dtype) if keep else None
    size = max(1, _BLOCK_ELEMENTS // (methods * points * problem.space.x.shape[1]))
    with progress(methods * inputs, criterion, "curve") as advance:
        nearest, shared = nearest_flips(problem, solver) if isinstance(solver, Search) else (None, 0)
        for owners in problem.space.everyone.split(size)[:inputs]:
            cells = Cells(problem, owners, ranks[:, owners], counts[owners], criterion == "necessity")
            if nearest is not None:
                cells.know(nearest)
                Walk(problem, cells, solver).search(advance)
            else:
                cells.search_each(solver_for(problem, solver))
                advance(len(cells.grid))
            (epsilon[:, owners], best), gradients[:, owners] = cells.least(apart), cells.gradients()
            if kept is not None:
                kept[:, owners] = cells.witness[best].unflatten(-1, space.input_shape).to(kept)
    return epsilon, gradients + shared // methods, [None] * methods if kept is None else kept

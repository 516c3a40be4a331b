"""Fits the constants of the search by CMA-ES on the tuning split, and prints them."""

import argparse
import math
from contextlib import ExitStack
from dataclasses import replace

import cma
import numpy as np
import torch
from torch import Tensor

import fastrob as fr
from benchmarks import solver, zoo
from fastrob.solver import Jobs, Problem, Status, open_problem
from fastrob.solver.policy import FITTED, Descent, Policy
from fastrob.solver.search import Found, search

DESCENTS = ("first", "restart", "refine")
FIELDS = ("steps", "rate_first", "rate_last", "momentum", "window")
SCALARS = (
    "noise",
    "slack",
    "patience",
    "hopeless",
    "caution",
    "inertia",
    "jitter",
    "trust",
    "floor",
    "ceiling",
)
STRIDES = ("stride", "first_stride")  # L2 has no use for them.
SHARES = {"rate_first", "rate_last", "momentum", "inertia", "trust", "floor"}
MOST_GRADIENTS = 64
WORST = 2  # The most that a row counts for, over its epsilon under a long search.


def varied(policy: Policy, names: list[tuple[str, ...]], logs: np.ndarray) -> Policy:
    """`policy`, with each named constant multiplied by the exponential of its entry in `logs`."""

    def scaled(record: Policy | Descent, name: str, log: float) -> Policy | Descent:
        value = getattr(record, name) * math.exp(log)
        value = min(value, 0.95) if name in SHARES else value
        return replace(record, **{name: max(3, round(value)) if name == "steps" else float(f"{value:.2g}")})

    for (name, *inner), log in zip(names, logs, strict=True):
        if inner:
            policy = replace(policy, **{name: scaled(getattr(policy, name), inner[0], log)})
        else:
            policy = scaled(policy, name, log)
    return policy


def solve(problem: Problem, mask: Tensor, policy: Policy, effort: int, salt: int) -> tuple[Tensor, float]:
    jobs = Jobs(problem.space.everyone, lambda ids: mask[ids], torch.full((len(mask),), salt))
    found = Found.joined(list(search(problem, jobs, None, replace(policy, budget=effort * policy.round))))
    epsilon = problem.space.distance(found.witness, found.ids, problem.norm)
    epsilon = epsilon.where(found.status == Status.UNVERIFIED, math.inf)
    return epsilon[found.ids.argsort()], float(found.gradients.float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("norm", type=float, choices=FITTED)
    parser.add_argument("--rows", type=int, default=60, help="digits for each model")
    parser.add_argument("--generations", type=int, default=30)
    args = parser.parse_args()
    start, x = FITTED[args.norm], zoo.digits("tune", args.rows)[0]
    names = [(name, field) for name in DESCENTS for field in FIELDS if getattr(getattr(start, name), field)]
    names += [(name,) for name in SCALARS + STRIDES * (args.norm != 2)]

    with ExitStack() as stack:
        cases = []
        for name in solver.DIGIT_MODELS:
            model = zoo.network(name, "tune")
            mask = solver.mixed_masks(model, x, 1000).flatten(1)
            problem = stack.enter_context(
                open_problem(fr.Classifier(model, bounds=(0, 1)), x, norm=args.norm)
            )
            cases.append((problem, mask, solve(problem, mask, start, 16, 0)[0]))

        def loss(policy: Policy, salt: int) -> float:
            """The mean log ratio to the long search, and 0.4 % for each gradient too many."""
            total = 0.0
            for problem, mask, long in cases:
                epsilon, gradients = solve(problem, mask, policy, 1, salt)
                ratios = (epsilon / long)[long.isfinite()].clamp(max=WORST)
                total += float(ratios.log().mean()) + 0.004 * max(0, gradients - MOST_GRADIENTS)
            return total / len(cases)

        strategy = cma.CMAEvolutionStrategy(np.zeros(len(names)), 0.25, {"seed": 1, "verbose": -9})
        for generation in range(args.generations):  # Each has its own noise, so that none is fitted to.
            trials = strategy.ask()
            strategy.tell(trials, [loss(varied(start, names, logs), 48 * generation) for logs in trials])
            fitted = varied(start, names, strategy.result.xfavorite)
            print(f"{loss(fitted, 0):.4f} from {loss(start, 0):.4f}: {fitted}", flush=True)


if __name__ == "__main__":
    main()

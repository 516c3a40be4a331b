"""Runs jobs through the model and the fused kernel, refilling the batch as rows finish."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fastrob.kernels import Kind, Phase
from fastrob.kernels._native import NONFINITE
from fastrob.kernels.backends import Records
from fastrob.solver.journal import State
from fastrob.solver.policy import Policy
from fastrob.solver.problem import Problem
from fastrob.solver.protocol import Jobs, Starts, Status

# The kernels write this or more for "none"; float32 rounds their 1e30 down a little.
_NONE = {torch.float32: 0.99e30, torch.float64: 0.99e200}


@dataclass(frozen=True, eq=False)
class Found:
    """What the search found for k finished jobs, not yet verified."""

    ids: Tensor  # (k,) job numbers
    status: Tensor  # (k,) UNVERIFIED where it flipped
    gradients: Tensor  # (k,)
    witness: Tensor  # (k, n) only valid where it flipped

    @staticmethod
    def joined(parts: list["Found"]) -> "Found":
        return Found(*map(torch.cat, zip(*(vars(one).values() for one in parts), strict=True)))

    def rows(self, start: int, stop: int) -> "Found":
        return Found(*(values[start:stop] for values in vars(self).values()))


@dataclass(frozen=True, eq=False)
class Incumbents:
    """The most promising perturbation of k finished jobs, flipped or not, in units of scale."""

    ids: Tensor
    delta: Tensor  # (k, n)
    slope: Tensor  # (k, n) the margin's gradient there, on all elements
    estimate: Tensor  # (k,) the norm at which it expects the boundary; inf if out of reach
    rival: Tensor  # (k,)


def search(problem: Problem, jobs: Jobs, starts: Starts | None, policy: Policy) -> Iterator[Found]:
    def found(ids: Tensor, lanes: Tensor, rows: Records) -> State:
        flipped = (rows["gradients"] > 0) & (rows["best"] < _NONE[problem.space.x.dtype])
        causes = [flipped, rows["marks"] & NONFINITE > 0, rows["movable"] == 0]
        status = np.select(causes, [Status.UNVERIFIED, Status.NONFINITE, Status.EMPTY_MASK], Status.NOT_FOUND)
        witness = problem.stepper.work.arrays["witness"].index_select(0, lanes)
        return ids, _beside(ids, status), _beside(ids, rows["gradients"]).long(), witness

    return starmap(Found, _finished(problem, jobs, starts, policy, found))


def search_incumbents(problem: Problem, jobs: Jobs, starts: Starts, policy: Policy) -> Iterator[Incumbents]:
    def incumbents(ids: Tensor, lanes: Tensor, rows: Records) -> State:
        none, arrays = _NONE[problem.space.x.dtype], problem.stepper.work.arrays
        estimate = np.where(rows["gradients"] > 0, rows["estimate"], np.inf)
        has_one = _beside(ids, estimate < none)[:, None]
        delta, slope = (
            arrays[name].index_select(0, lanes).where(has_one, 0) for name in ("incumbent", "incumbent_slope")
        )
        in_reach = np.where(estimate < math.sqrt(none), estimate, np.inf)
        return ids, delta, slope, _beside(ids, in_reach), _beside(ids, rows["incumbent_rival"]).long()

    return starmap(Incumbents, _finished(problem, jobs, starts, policy, incumbents))


@dataclass(eq=False)
class _Progress:
    """How far a search has come."""

    arrays: list[Tensor]  # the workspace's, with a row for each lane
    job_of: npt.NDArray[np.int64]  # each lane's job, or -1
    loaded: int = 0  # jobs so far
    results: list[State] = field(default_factory=list)  # only where the journal is kept

    @property
    def busy(self) -> npt.NDArray[np.intp]:
        return np.flatnonzero(self.job_of >= 0)

    def snapshot(self) -> State:
        lanes, results = [array[self.busy] for array in self.arrays], zip(*self.results, strict=True)
        return torch.tensor([self.loaded, *self.job_of]), *lanes, *map(torch.cat, results)

    def restore(self, state: State) -> None:
        self.loaded, *self.job_of[:] = state[0].tolist()
        for array, lanes in zip(self.arrays, state[1:], strict=False):
            array[self.busy] = lanes
        self.results = [results] if (results := state[1 + len(self.arrays) :]) else []


def _finished(
    problem: Problem,
    jobs: Jobs,
    starts: Starts | None,
    policy: Policy,
    read: Callable[[Tensor, Tensor, Records], State],
) -> Iterator[State]:
    """Yields `read` of the numbers, lanes and rows of jobs as they finish. The lanes are then loaded anew."""
    if len(jobs) == 0:
        return
    stepper, like = problem.stepper, jobs.source
    slots, fields = stepper.begin(problem, policy, len(jobs)), _row_fields(problem, jobs, starts, policy)
    # Lanes for twice the batch, so that each slot has its next row at hand.
    job_of = np.full(min(2 * slots, len(jobs)), -1)
    piece, so_far = problem.journal.piece(), _Progress(stepper.work.lane_arrays, job_of)
    if piece.stored:
        so_far.restore(piece.stored)
        yield from so_far.results
    while so_far.loaded < len(jobs) or len(so_far.busy):
        # The one wait for the device in a run of steps.
        rows = stepper.work.read_rows()[: len(job_of)].copy()
        if len(done := np.flatnonzero((job_of >= 0) & (rows["phase"] == Phase.DONE))):
            problem.model.gradients += int(rows["gradients"][done].sum())
            yield (result := read(_beside(like, job_of[done]), _beside(like, done), rows[done]))
            job_of[done] = -1
            if piece.is_kept:
                so_far.results.append(result)
        if len(free := np.flatnonzero(job_of < 0)[: len(jobs) - so_far.loaded]):
            job_of[free], so_far.loaded = so_far.loaded + np.arange(len(free)), so_far.loaded + len(free)
            rows[free] = stepper.work.blank_rows(len(free))
            for name, values in fields.items():
                rows[name][free] = values[job_of[free]]
            _load(problem, jobs, starts, _beside(like, job_of[free]), _beside(like, free), rows[free])
        piece.note(so_far.snapshot)
        if len(busy := so_far.busy) == 0:
            return
        # Rows under way keep their seats, and the others follow in the order of the jobs.
        order = busy[
            np.argsort(np.where(rows["phase"][busy] == Phase.RUNNING, -1, job_of[busy]), kind="stable")
        ]
        steps_left = policy.record["descents"]["steps"][rows["kind"][order]] - rows["step"][order]
        stepper.run(problem, order, slots, int(steps_left.max()), more_to_load=so_far.loaded < len(jobs))


def _row_fields(
    problem: Problem, jobs: Jobs, starts: Starts | None, policy: Policy
) -> dict[str, npt.NDArray[Any]]:
    """(J,) each field that starts a row in the kernel."""
    source, broken = jobs.source, problem.goal.label[jobs.source] < 0
    fields = {
        "source": source,
        "rival": torch.full_like(source, -1) if starts is None else starts.rival,
        "turn": jobs.salt,
        "budget": torch.full_like(source, policy.budget)
        if jobs.effort is None
        else (jobs.effort * policy.budget).long(),
        "spread": None if starts is None else starts.spread,
        "gap": problem.goal.decisive(problem.clean, problem.space.everyone)[0][source],
        "clearance": problem.clearance[source],
        "phase": broken * Phase.DONE,
        "marks": broken * NONFINITE,
    }
    found = {name: values.cpu().numpy() for name, values in fields.items() if values is not None}
    otherwise = Kind.FIRST if starts is None or starts.delta is None else Kind.GIVEN
    return found | {"kind": np.where(found.get("spread", np.zeros(len(jobs))) > 0, Kind.RESTART, otherwise)}


def _load(
    problem: Problem, jobs: Jobs, starts: Starts | None, ids: Tensor, lanes: Tensor, rows: Records
) -> None:
    work = problem.stepper.work
    work.write_rows(lanes, rows)
    work.mask.index_copy_(0, lanes, problem.space.elements(jobs.masks(ids), jobs.source[ids]))
    if starts is not None and starts.delta is not None:
        work.arrays["incumbent"].index_copy_(0, lanes, starts.delta(ids))


def _beside(tensor: Tensor, values: npt.NDArray[Any]) -> Tensor:
    """CUDA has staged pageable memory by the time such a copy returns, so it need not wait."""
    return torch.from_numpy(values.copy()).to(tensor.device, non_blocking=True)

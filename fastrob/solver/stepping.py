"""The inner loop: a model gradient, then one launch of the fused kernel."""

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
import torch

from fastrob.kernels import Method, Workspace
from fastrob.model.model import is_out_of_memory
from fastrob.model.modules import parts_of
from fastrob.solver.graphs import Graphs
from fastrob.solver.staging import Stage

if TYPE_CHECKING:
    from fastrob.solver.policy import Policy
    from fastrob.solver.problem import Problem

_METHODS = {1.0: Method.L1, 2.0: Method.L2, math.inf: Method.LINF}
# A GPU takes at most this many steps between two looks at which rows are done.
MOST_BLIND_STEPS = 8
# A GPU's batch shrinks to no less than this share of its slots: below that, a pass is hardly any quicker.
_LEAST_GPU_SHARE = 1 / 16
# On the CPU, looking is free; the batch is refilled once this share of its slots is idle.
_IDLE_SHARE = 1 / 32
# Its rows are seated anew after at most this many steps, since a search can be saved only between seatings.
_MOST_CPU_STEPS = 16
# Arrays the size of an input that each slot needs beside the workspace, while rows are loaded and verified.
_PASSING_ARRAYS = 14


class Stepper:
    """A workspace, and on a GPU its graphs. It serves one search at a time, of any problem of one model."""

    work: Workspace
    _stage: Stage

    def __init__(self, device: torch.device) -> None:
        self.graphs = Graphs(device) if device.type == "cuda" else None
        self._problem: Callable[[], Problem | None] | None = None  # the last one, which is not kept alive
        self._owns_stage = False
        self._weights: list[list[torch.Tensor]] = []

    def begin(self, problem: "Problem", policy: "Policy", jobs: int) -> int:
        """Sets the workspace up for a search, and returns the most rows of its passes."""
        model, method = problem.model, Method.BISECTION if policy.radius else _METHODS[problem.norm]
        if model.no_gradient is not None:
            raise model.no_gradient
        if self._problem is None or self._problem() is not problem:
            self._turn_to(problem)
        while not self._fits(method, slots := min(model.chunk, jobs)):
            self._clear()
            try:
                self.work = _workspace(self._stage, method, slots)
            except (RuntimeError, MemoryError) as error:
                if slots == 1 or not is_out_of_memory(error):
                    raise
                model.chunk = slots // 2
        self.work.write_policy(policy.record)
        return slots

    def _turn_to(self, problem: "Problem") -> None:
        """A first problem is read where it lies. On a GPU, later ones take turns in one copy."""
        stage = Stage.of(problem)
        if not (self._owns_stage and self._stage.take(stage)):
            self._clear()
            self._owns_stage = self.graphs is not None and self._problem is not None
            self._stage = stage.copied() if self._owns_stage else stage
        self._problem = weakref.ref(problem)

    def _clear(self) -> None:
        vars(self).pop("work", None)
        if self.graphs is not None:
            self.graphs.clear()
        self._weights.clear()

    def _fits(self, method: Method, slots: int) -> bool:
        work = vars(self).get("work")
        return work is not None and work.method == method and slots <= work.slots

    def run(
        self,
        problem: "Problem",
        order: npt.NDArray[np.intp],
        slots: int,
        steps_left: int,
        *,
        more_to_load: bool,
    ) -> None:
        """Seats the lanes in `order`, queues the rest behind them, and steps until it pays to seat anew."""
        least = 0 if self.graphs is None else int(_LEAST_GPU_SHARE * slots)
        work, width = self.work, min(self._padded(max(len(order), least)), slots)
        seats = np.full(2 * width, -1, np.int32)
        seats[: len(order)] = order
        work.active[:width].copy_(torch.from_numpy(seats[:width]), non_blocking=True)
        work.queued[:width].copy_(torch.from_numpy(seats[width:]), non_blocking=True)
        work.seat(width)
        if self.graphs is not None:
            # Looking would stall the GPU, so it runs blind. Some descent has `steps_left` to go.
            for _ in range(min(max(steps_left, 1), MOST_BLIND_STEPS)):
                self.graphs.run(width, partial(self.step, problem, width))
            return
        active, queued = work.active.numpy()[:width], work.queued.numpy()[:width]
        for _ in range(_MOST_CPU_STEPS):
            busy, can_refill = int(np.count_nonzero(active >= 0)), more_to_load or queued.max() >= 0
            if width - busy > _IDLE_SHARE * width if can_refill else self._padded(busy) < width:
                return
            self.step(problem, width)

    def step(self, problem: "Problem", width: int) -> None:
        work = self.work
        read: Problem | Stage = problem
        if self.graphs is not None and torch.cuda.is_current_stream_capturing():
            read = self._stage
            # A borrowed model runs on copies of its filters and buffers, which must last as the graph does.
            modules = parts_of(problem.model.forward)[0]
            self._weights.append(
                [one for part in modules for one in (*part.parameters(False), *part.buffers(False))]
            )
        source = work.sources[:width]
        weights = read.goal.logit_weights(work.weights[:width], source)
        logits, gradient = read.model.gradient(work.point[:width], read.batch_rows[source], weights)
        work.step(read.goal.margins(logits, source), gradient)

    def _padded(self, rows: int) -> int:
        """Keeps few significant bits, since the model's libraries plan anew for every batch size."""
        unit = 1 << max(0, rows.bit_length() - (3 if self.graphs is None else 2))
        return -(-rows // unit) * unit


def _workspace(stage: Stage, method: Method, slots: int) -> Workspace:
    goal, x = stage.goal, stage.arrays["x"]
    work = Workspace(
        **stage.arrays,
        method=method,
        margin_count=goal.margin_count,
        lanes=2 * slots,
        slots=slots,
        needs_all=goal.needs_all,
    )
    x.new_empty(_PASSING_ARRAYS * slots, x.shape[1])  # Runs out of memory now, while the batch can shrink.
    return work

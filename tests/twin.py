"""The L2 step of csrc/move.h in plain torch: the kernel's oracle, and its benchmark's unfused baseline."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from fastrob.kernels import Method, Workspace
from fastrob.solver.policy import FITTED, Descent

_HEADER = (Path(__file__).resolve().parent.parent / "csrc" / "move.h").read_text("utf-8")
SPARE, LEAST_TRUST = (
    float(re.search(rf"{name} = ([\d.]+)f", _HEADER)[1]) for name in ("kSpare", "kLeastTrust")
)
POLICY = FITTED[2]


def dot(a, b):
    return (a * b).sum(1, keepdim=True)


@dataclass
class Twin:
    """Rows of one descent at a constant rate. Scalars per row have shape (rows, 1)."""

    x: Tensor
    mask: Tensor
    rival: Tensor
    rate: float
    momentum: float
    passes: int  # of Newton's method on the push

    def __post_init__(self):
        self.low, self.high = -self.x * self.mask, (1 - self.x) * self.mask
        self.delta, self.base, self.slope = (torch.zeros_like(self.x) for _ in range(3))
        self.best, self.witness, self.point = torch.full_like(self.x[:, :1], torch.inf), self.x, self.x
        self.steps = 0

    def step(self, margins, gradient, noise):
        margin = margins.gather(1, self.rival)
        norm = self.delta.norm(dim=1, keepdim=True)
        better = (margins.amin(1, keepdim=True) < 0) & (norm < self.best)
        self.best, self.witness = norm.where(better, self.best), self.point.where(better, self.witness)

        slope = self.slope = self.slope.lerp(gradient, 1 - self.momentum if self.steps else 1)
        drop = -dot(slope, self.delta)
        room = torch.where(slope > 0, self.delta - self.low, self.high - self.delta)
        trust = min(max(2 * self.rate, LEAST_TRUST), POLICY.trust)
        needed = drop + margin.minimum(trust * dot(slope.abs(), room))
        wanted = needed.maximum((1 - SPARE) * drop).where(drop > 0, needed)

        kept, push = (1 - self.rate) * self.base, torch.zeros_like(norm)
        for _ in range(self.passes):
            free = kept - push * slope
            moving = torch.where(slope > 0, free > self.low, free < self.high)
            lack = wanted + dot(slope, free.clamp(self.low, self.high))
            push = (push + lack / dot(slope * moving, slope)).clamp(min=0)
        moved = (kept - push * slope).clamp(self.low, self.high)

        reach, reached = moved.norm(dim=1, keepdim=True), -dot(slope, moved)
        length = (reach * (needed / reached).clamp(0, 1)).maximum(norm * max(POLICY.floor, 0.98 - self.rate))
        moved = (moved * (length / reach)).clamp(self.low, self.high)
        inertia = POLICY.inertia * min(1, 3 * self.rate) if self.steps else 0
        jitter = POLICY.jitter * self.rate**2 * norm / self.mask.sum(1, keepdim=True).sqrt()
        self.base = moved + inertia * (moved - self.delta) + jitter * noise
        self.delta, self.steps = moved, self.steps + 1
        self.point = torch.where(self.mask, (self.x + moved).clamp(0, 1), self.x)


def answer(model, goal, point, blend):
    """The margins at `point`, and the gradient of their blend."""
    point, everyone = point.clone().requires_grad_(), torch.arange(len(point), device=point.device)
    logits = model(point)
    (gradient,) = torch.autograd.grad(logits, point, goal.logit_weights(blend, everyone))
    return goal.margins(logits.detach(), everyone), gradient


def seated_workspace(x, mask, rival, classes, rate, momentum, noise):
    """The kernel's side of the comparison: one lane for each row of x, about to take an endless descent."""
    rows, ones = len(x), torch.ones_like(x[:1])
    bounds = {"lower": 0 * ones, "upper": ones, "scale": ones[0]}
    sizes = {"margin_count": classes, "lanes": rows, "slots": rows}
    work = Workspace(x=x, noise=noise, rivals=rival.int(), method=Method.L2, **bounds, **sizes)
    work.write_policy(replace(POLICY, first=Descent(10**6, rate, rate, momentum)).record)
    table, lanes = work.blank_rows(rows), torch.arange(rows, device=x.device)
    table["source"], table["rival"], table["clearance"] = range(rows), -1, 1e-12
    work.write_rows(lanes, table)
    work.mask.copy_(mask)
    work.active.copy_(lanes)
    work.seat(rows)
    return work

"""Checks one real kernel call on each device against a closed form."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from fastrob.kernels._native import POLICY, Method
from fastrob.kernels.backends import backend_for
from fastrob.kernels.workspace import Workspace

# Long enough that a GPU shares the row between several blocks.
_LENGTH = 3 * 224 * 224
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Diagnosis:
    """How far one step moves a masked input to a linear boundary, by the closed form and by the kernel.

    Where no kernel ran, `found` is NaN and `reason` gives the cause.
    """

    device: str
    backend: str
    reason: str
    expected: float
    found: float

    @property
    def ok(self) -> bool:
        return math.isclose(self.found, self.expected, rel_tol=_TOLERANCE)


def diagnose() -> list[Diagnosis]:
    """One entry for the CPU and one for each GPU. A failure is reported, not raised."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [_diagnose(device) for device in [torch.device("cpu"), *gpus]]


def _diagnose(device: torch.device) -> Diagnosis:
    places = torch.arange(_LENGTH, dtype=torch.float32, device="cpu")
    weights, mask, margin = places.cos(), places % 3 > 0, 100.0
    expected = margin / float(weights[mask].double().norm())
    name = "none"
    try:
        backend = backend_for(device)
        name = backend.name
        found = _first_move(weights.to(device), mask.to(device), margin)
    except Exception as error:  # CuPy and torch each have their own kinds.
        return Diagnosis(str(device), name, str(error), expected, math.nan)
    return Diagnosis(str(device), name, backend.reason, expected, found)


def _first_move(weights: torch.Tensor, mask: torch.Tensor, margin: float) -> float:
    policy = np.zeros((), POLICY)
    # A rate of 1 solves the linearised problem exactly.
    policy["descents"]["rate_first"] = policy["descents"]["rate_last"] = 1
    policy["descents"]["steps"], policy["ceiling"] = 4, 1
    x = torch.zeros_like(weights)[None]
    work = Workspace(
        x=x,
        lower=x - 10,
        upper=x + 10,
        scale=x[0] + 1,
        noise=x[0],
        rivals=x.new_zeros((1, 1), dtype=torch.int32),
        method=Method.L2,
        margin_count=1,
        lanes=1,
        slots=1,
    )
    work.write_policy(policy)
    work.mask[0], work.active[0] = mask, 0
    work.seat(1)
    work.step(x.new_tensor([[margin]]), weights[None])
    return float(work.point.double().norm())

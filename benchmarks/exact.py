"""Exact masked L1 and L-infinity optima of a small ReLU network, by mixed-integer programming.

The encoding is that of Tjeng, Xiao and Tedrake, "Evaluating Robustness of Neural Networks with Mixed Integer
Programming" (2019): a binary variable per ReLU, between bounds on that ReLU's input.
"""

import math
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import Tensor, nn

RELATIVE_GAP = 1e-4
# A float32 witness can fall a rounding error short of the float64 boundary.
UPPER_SLACK = 1.001
_OPTIMAL, _INFEASIBLE = 0, 2

Layer = tuple[np.ndarray, np.ndarray]  # weight (out, in), bias (out,)


@dataclass(frozen=True)
class Optimum:
    """The distance to the decision boundary, and the point on it (the clean input if epsilon is inf).

    With `proven`, no move is smaller by more than RELATIVE_GAP, and inf means that none exists. Without,
    time ran out and epsilon is only an upper bound.
    """

    epsilon: float
    point: Tensor
    proven: bool


def _layers(model: nn.Sequential) -> list[Layer]:
    modules = [module for module in model if not isinstance(module, nn.Flatten)]
    kinds = [type(module) for module in modules]
    if len(kinds) < 3 or kinds != [nn.Linear, nn.ReLU] * (len(kinds) // 2) + [nn.Linear]:
        raise ValueError(f"model must alternate Linear and ReLU and end in Linear, but is {model}")
    return [(_array(linear.weight), _array(linear.bias)) for linear in modules[::2]]


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def _largest_gain(weight: np.ndarray, room: np.ndarray, norm: float, radius: float) -> np.ndarray:
    """The maximum of weight @ move, for each output, over 0 <= move <= room and ||move|| <= radius."""
    gain = weight.clip(min=0)
    if norm == math.inf:
        return gain @ room.clip(max=radius)
    # A fractional knapsack: spend the radius on the steepest moves first.
    order = np.argsort(-gain, axis=1)
    spent = np.diff(room[order].cumsum(1).clip(max=radius), axis=1, prepend=0)
    return (np.take_along_axis(gain, order, 1) * spent).sum(1)


@dataclass(frozen=True)
class _Program:
    """Variables, in order: epsilon, the moves, then each hidden layer's outputs and its binary switches."""

    top: np.ndarray  # upper bounds; every lower bound is 0
    integral: np.ndarray
    network: list[LinearConstraint]  # the ReLUs, and the change of class
    norm: LinearConstraint  # ||moves|| <= epsilon
    margin: np.ndarray  # coefficients of the rival's lead


def _encode(layers: list[Layer], room: np.ndarray, lead: np.ndarray, norm: float, radius: float) -> _Program:
    """Moves in [0, room], no longer than radius, with lead @ logits >= 0."""
    *hidden, (head, head_bias) = layers
    size = 1 + len(room) + 2 * sum(len(bias) for _, bias in hidden)
    pick = sparse.eye_array(size, format="csr")  # pick[a:b] selects variables a to b
    top, integral = np.ones(size), np.zeros(size)
    at = 1 + len(room)
    top[0], top[1:at] = radius, room.clip(max=radius)
    previous = pick[1:at]
    if norm == 1:
        within = LinearConstraint(previous.sum(0) - pick[[0]].toarray(), ub=0)
    else:
        within = LinearConstraint(previous - pick[[0] * len(room)], ub=0)

    weight, bias = hidden[0]
    low = bias - _largest_gain(-weight, room, norm, radius)
    high = bias + _largest_gain(weight, room, norm, radius)
    constraints = []
    for depth, (weight, bias) in enumerate(hidden):
        if depth:
            low, high = low.clip(min=0), high.clip(min=0)
            centre, spread = weight @ (high + low) / 2 + bias, abs(weight) @ (high - low) / 2
            low, high = centre - spread, centre + spread
        outputs, switches = slice(at, at + len(bias)), slice(at + len(bias), at + 2 * len(bias))
        below, above = low.clip(max=0), high.clip(min=0)
        excess = pick[outputs] - sparse.csr_array(weight) @ previous
        constraints += [
            LinearConstraint(excess, lb=bias),
            LinearConstraint(excess - sparse.diags_array(below) @ pick[switches], ub=bias - below),
            LinearConstraint(pick[outputs] - sparse.diags_array(above) @ pick[switches], ub=0),
        ]
        top[outputs], integral[switches] = above, (low < 0) & (high > 0)
        previous, at = pick[outputs], switches.stop
    leads = sparse.csr_array(lead @ head) @ previous
    constraints.append(LinearConstraint(leads, lb=-lead @ head_bias))
    return _Program(top, integral, constraints, within, leads.sum(0))


def _search(program: _Program, norm: float, deadline: float) -> tuple[np.ndarray | None, bool]:
    """A solution, if there is one, and whether that answer was reached in time.

    Under L-infinity the norm takes a constraint per move, which makes branching very slow. So there
    the switches are chosen for the largest margin in the whole box, and only then is the box shrunk.
    """
    options = {"time_limit": max(deadline - time.monotonic(), 0), "mip_rel_gap": RELATIVE_GAP}
    branch = partial(milp, integrality=program.integral, bounds=Bounds(0, program.top), options=options)
    epsilon, everything = np.eye(1, len(program.top))[0], [*program.network, program.norm]
    if norm == 1:
        result = branch(epsilon, constraints=everything)
        return result.x, result.status in (_OPTIMAL, _INFEASIBLE)
    result = branch(-program.margin, constraints=program.network)
    if result.x is None:
        return None, result.status == _INFEASIBLE
    switches = result.x.round() * program.integral
    top = np.where(program.integral, switches, program.top)
    shrunk = milp(epsilon, bounds=Bounds(switches, top), constraints=everything)
    # The only way to fail here is a margin of zero within the solver's tolerance: nothing smaller exists.
    return shrunk.x, result.status == _OPTIMAL and shrunk.status in (_OPTIMAL, _INFEASIBLE)


def _in_moves(
    model: nn.Sequential, x: Tensor, mask: Tensor
) -> tuple[list[Layer], np.ndarray, sparse.sparray]:
    """The layers as a function of moves; each move's room; and (elements, moves) what each move does to x.

    Each free element has a move up and a move down, both non-negative, which makes the norm linear.
    """
    (weight, bias), *rest = _layers(model)
    clean, free = _array(x).ravel(), mask.expand_as(x).flatten().cpu().numpy()
    rising, falling = np.flatnonzero(free & (clean < 1)), np.flatnonzero(free & (clean > 0))
    unit = sparse.eye_array(len(clean), format="csc")
    effects = sparse.hstack([unit[:, rising], -unit[:, falling]])
    room = np.concatenate([1 - clean[rising], clean[falling]])
    return [(weight @ effects, weight @ clean + bias), *rest], room, effects


def _leads(model: nn.Sequential, x: Tensor, contrast: int | None) -> list[np.ndarray]:
    """Ways to change the class, likeliest first. Each is rows of weights on the logits that must be >= 0."""
    with torch.no_grad():
        label, *rivals = model(x[None])[0].argsort(descending=True, stable=True).tolist()
    classes = np.eye(len(rivals) + 1)
    if contrast is None:
        return [classes[[rival]] - classes[label] for rival in rivals]
    return [classes[contrast] - classes]


def is_robust(model: nn.Sequential, x: Tensor, mask: Tensor, radius: float) -> bool:
    """Whether no move of up to `radius` in L-infinity changes the class: one plain `milp` for each rival."""
    layers, room, _ = _in_moves(model, x, mask)
    programs = (_encode(layers, room, lead, math.inf, radius) for lead in _leads(model, x, None))
    results = (
        milp(-one.margin, integrality=one.integral, bounds=Bounds(0, one.top), constraints=one.network)
        for one in programs
    )
    return all(result.status == _INFEASIBLE for result in results)


def optimum(
    model: nn.Sequential,
    x: Tensor,
    mask: Tensor,
    norm: float,
    *,
    contrast: int | None = None,
    upper: float = math.inf,
    time_limit: float = 60,
) -> Optimum:
    """The smallest move of one input x (no batch axis), within mask and [0, 1], that changes its class.

    `upper` is the norm of any known witness; it tightens the bounds, and so saves most of the time.
    `time_limit` is in seconds, for all rival classes together.
    """
    if norm not in (1, math.inf):
        raise ValueError(f"norm is {norm}, but only 1 and math.inf give a linear program")
    deadline = time.monotonic() + time_limit
    (layers, room, effects), clean = _in_moves(model, x, mask), _array(x).ravel()
    epsilon, delta, proven = math.inf, np.zeros_like(clean), True
    radius = upper * UPPER_SLACK
    for lead in _leads(model, x, contrast):
        while epsilon > 0:
            solution, in_time = _search(_encode(layers, room, lead, norm, radius), norm, deadline)
            proven &= in_time
            if solution is None:
                break
            epsilon = max(float(solution[0]), 0.0)
            delta = effects @ solution[1 : 1 + len(room)]
            radius = min(epsilon, radius) * (1 - RELATIVE_GAP)
            if norm == 1:  # already the optimum for this rival
                break
    if proven and epsilon > upper * UPPER_SLACK:
        raise ValueError(f"upper is {upper}, but no move that small changes the class: pass a witness's norm")
    return Optimum(epsilon, torch.from_numpy((clean + delta).clip(0, 1)).to(x).reshape_as(x), proven)

"""Which outputs move most readily, from forward passes alone: a gradient for each would cost too much."""

import torch
from torch import Tensor

from fastrob.checks import generator
from fastrob.model.model import Model
from fastrob.model.space import Space, rows_of

# This many random directions give the length of a gradient to within an eighth.
_DIRECTIONS = 32
# Of an input's typical element: large enough to show in half precision.
_NOISE_SHARE = 0.05


def sensitivity(model: Model, space: Space, rows: Tensor, clean: Tensor) -> Tensor:
    """(B, outputs) in proportion to the length of each output's gradient. `rows` are the model's own."""
    typical = (space.x / space.scale).where(space.movable, 0).square().sum(1) / space.movable.sum(1)
    sizes = _NOISE_SHARE * typical.sqrt().where(typical > 0, 1)
    noise = torch.randn(_DIRECTIONS, space.x.shape[1], generator=generator(0)).to(space.x) * space.scale
    squares = torch.zeros_like(clean)
    for source in space.everyone.split(max(1, model.chunk // _DIRECTIONS)):
        lower, upper, movable = (rows_of(one, source) for one in (space.lower, space.upper, space.movable))
        points = (space.x[source] + noise[:, None] * sizes[source, None] * movable).clamp(lower, upper)
        logits = model.logits(points.flatten(0, 1), rows[source].repeat(_DIRECTIONS))
        moves = logits.unflatten(0, (_DIRECTIONS, -1)) - clean[source]
        squares[source] = moves.nan_to_num(0, 0, 0).square().sum(0)
    return squares.sqrt()

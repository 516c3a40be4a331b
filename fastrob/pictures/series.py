"""A series as a line for each channel, over its scores."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool1d

from fastrob.pictures.colours import coloured
from fastrob.pictures.panel import Panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEAST_STEPS, _MOST_CHANNELS = 32, 16
# Each band shows the largest score of its steps, so that a single one in a long series is not lost.
_MOST_BANDS = 400


def fits(shape: Sequence[int]) -> bool:
    *others, steps = sorted([size for size in shape if size > 1] or [1])
    channels = others[0] if others else 1
    return len(others) < 2 and channels <= _MOST_CHANNELS and steps >= max(_LEAST_STEPS, 4 * channels)


def draw(axes: "Axes", panel: Panel) -> None:
    x, moves = _by_channel(panel.x), None if panel.moves is None else _by_channel(panel.moves)
    values, scale = coloured(panel, panel.scores[_by_channel(panel.features)], moves, ("lower", "higher"))
    channels, steps = x.shape
    strongest = adaptive_max_pool1d(values.abs(), min(steps, _MOST_BANDS), return_indices=True)[1]
    bands = scale.rgba(values.gather(1, strongest)).numpy()
    extent = (-0.5, steps - 0.5, channels - 0.5, -0.5)
    axes.imshow(bands, aspect="auto", interpolation="nearest", extent=extent)

    low, high = x.aminmax(dim=1, keepdim=True)
    heights = (x - (low + high) / 2) / (high - low).clamp(min=1e-12)
    axes.plot((torch.arange(channels)[:, None] - 0.85 * heights).T.numpy(), color="black", linewidth=0.8)
    ranges = zip(low[:, 0].tolist(), high[:, 0].tolist(), strict=True)
    axes.set_yticks(range(channels), [f"{least:.3g} to {most:.3g}" for least, most in ranges])
    axes.tick_params(labelsize=7)
    scale.draw(axes, (0.3, -0.22, 0.4, 0.05))


def _by_channel(values: Tensor) -> Tensor:
    """(channels, steps), of which the steps are the more."""
    return values.movedim(values.shape.index(max(values.shape)), -1).reshape(-1, max(values.shape))

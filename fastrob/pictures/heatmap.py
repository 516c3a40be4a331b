"""An image in grey, under its scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastrob.pictures.colours import coloured
from fastrob.pictures.panel import Panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Scores of single pixels in a longer image read as speckle, and are smoothed over this share of its side.
_MOST_SHARP_PIXELS, _SMOOTHING = 64, 0.015


def fits(shape: Sequence[int]) -> bool:
    return len(shape) in (2, 3) and min(sorted(shape)[-2:]) > 1


def draw(axes: "Axes", panel: Panel) -> None:
    from scipy.ndimage import gaussian_filter

    image, features = _channels_first(panel.x), _channels_first(panel.features)
    scores = panel.scores[features]
    # A feature that spans the channels counts once.
    scores = scores[0] if (features == features[0]).all() else scores.sum(0)
    by_pixel = len(features[0].unique()) == scores.numel()
    moves = _channels_first(panel.moves).sum(0) if panel.moves is not None and by_pixel else None
    if by_pixel and max(scores.shape) > _MOST_SHARP_PIXELS:
        smooth = torch.from_numpy(gaussian_filter(scores.numpy(), _SMOOTHING * max(scores.shape)))
        scores, moves = smooth, None  # Neighbours move in opposite ways.
        panel = replace(panel, meaning=f"{panel.meaning or 'share marked'}, smoothed")
    values, scale = coloured(panel, scores, moves, ("darker", "brighter"))

    grey = image.mean(0)
    if grey.min() < 0 or grey.max() > 1:
        grey = (grey - grey.min()) / (grey.max() - grey.min()).clamp(min=1e-12)
    # Light enough throughout that a faint colour shows on it.
    axes.imshow(grey.numpy(), cmap="gray", vmin=-0.9, vmax=1.05, interpolation="nearest")
    axes.imshow(scale.rgba(values).numpy(), interpolation="nearest")
    axes.set(xticks=[], yticks=[])
    scale.draw(axes, (0.1, -0.07, 0.8, 0.04))


def _channels_first(values: Tensor) -> Tensor:
    if values.ndim == 2:
        return values[None]
    return values.permute(2, 0, 1) if values.shape[2] < min(values.shape[:2]) else values

"""Maps over an image's height and width, as scores of its elements."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fastrob.model import Space


def is_grid(space: Space) -> bool:
    """Whether the features are an image's pixels or patches."""
    return len(space.input_shape) == 3 and len(space.feature_shape) > 1


def covers_image(space: Space, size: Sequence[int]) -> bool:
    """Whether a grid of this size can lie over the image: no larger than it, and in its proportions."""
    if len(space.input_shape) != 3 or len(size) != 2:
        return False
    (h, w), (height, width) = size, space.input_shape[1:]
    # Unpadded filters trim both sides alike, and strides round each.
    return 0 < h <= height and 0 < w <= width and abs(h * width - w * height) <= 2 * max(height, width)


def is_map(space: Space, shape: tuple[int, ...]) -> bool:
    """Whether scores of this shape are (B, h, w) or (B, 1, h, w), and not already one per feature."""
    if shape[:1] != (len(space),) or space.feature_shape in (shape[1:], shape[1:-1]):
        return False
    return covers_image(space, shape[2:] if shape[1:2] == (1,) and len(shape) == 4 else shape[1:])


def map_scores(space: Space, maps: Tensor, source: Tensor) -> Tensor:
    """(k, F) for maps (k, h, w): each feature's own cell if they have the same grid, else its mean."""
    if maps.shape[1:] == space.feature_shape:
        return maps.flatten(1)
    return space.pool(over_elements(space, maps), source, "mean")


def over_elements(space: Space, maps: Tensor) -> Tensor:
    """Maps (k, h, w) as (k, n): enlarged bilinearly between cell centres, and alike in each channel."""
    maps, size = maps[:, None], space.input_shape[1:]
    if maps.shape[2:] != size:
        maps = functional.interpolate(maps, size, mode="bilinear", align_corners=False)
    return torch.broadcast_to(maps, (len(maps), *space.input_shape)).flatten(1)

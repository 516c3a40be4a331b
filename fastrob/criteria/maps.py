"""Maps over an image's height and width, as scores of its elements."""

import torch
from torch import Tensor
from torch.nn import functional

from fastrob.model import Space


def over_elements(space: Space, maps: Tensor) -> Tensor:
    """Maps (k, h, w) as (k, n): enlarged bilinearly between cell centres, and alike in each channel."""
    size = space.input_shape[-2:]
    enlarged = functional.interpolate(maps[:, None], size, mode="bilinear", align_corners=False)
    return torch.broadcast_to(enlarged, (len(maps), *space.input_shape)).flatten(1)

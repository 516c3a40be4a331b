"""A photo with its relevant features marked."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastrob.checks import as_tensor
from fastrob.model import Batch
from fastrob.model.drawing import Painter

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKS = ((0.85, 0.0, 0.15), (1.0, 0.9, 0.1))  # the last and the first of the features shown


class ImagePainter(Painter):
    def draw(
        self, classifier: Any, axes: "Axes", batch: Batch, row: int, relevance: Tensor, features: Tensor
    ) -> None:
        image = as_tensor("x", batch.x[row]).cpu().float()
        image = image if len(image) == 3 else image.mean(0, keepdim=True).expand(3, -1, -1)
        marked = relevance.cpu().float().nan_to_num()[features.cpu()].amax(0)
        # The photo is greyed, so that the marks cannot be taken for its own colours.
        backdrop = 0.1 + 0.7 * image.lerp(image.mean(0), 0.75)
        last, first = torch.tensor(_MARKS)[..., None, None]
        colour = last.lerp(first, (2 * marked - 1).clamp(0, 1) ** 3)
        opacity = 0.9 if len(relevance) == marked.numel() else 0.5
        axes.imshow(backdrop.lerp(colour, opacity * (marked > 0)).clamp(0, 1).permute(1, 2, 0).numpy())
        axes.set_axis_off()

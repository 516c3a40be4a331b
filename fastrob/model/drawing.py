"""A picture of one input with its relevant features marked."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastrob.checks import as_tensor
from fastrob.model.batch import Batch

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MARK = (0.9, 0.1, 0.1)
_MOST_BARS = 15


class Painter:
    inches: tuple[float, float] = (2.6, 2.8)  # the width and height that `draw` needs

    def draw(
        self, classifier: Any, axes: "Axes", batch: Batch, row: int, relevance: Tensor, features: Tensor
    ) -> None:
        draw_input(axes, batch, row, relevance, features)

    def html(self, classifier: Any, batch: Batch, row: int, relevance: Tensor) -> str | None:
        return None


def draw_input(axes: "Axes", batch: Batch, row: int, relevance: Tensor, features: Tensor) -> None:
    x = as_tensor("x", batch.x[row]).float().cpu()
    relevance, features = relevance.float().cpu(), features.cpu()
    if x.ndim == 2:
        x, features = x[None], features[None]
    if x.ndim == 3 and len(x) not in (1, 3) and x.shape[-1] in (1, 3):
        x, features = x.permute(2, 0, 1), features.permute(2, 0, 1)
    if x.ndim == 3 and len(x) in (1, 3):
        _overlay(axes, x, relevance.nan_to_num()[features].amax(0))
    else:
        _bars(axes, relevance, None if batch.feature_names is None else list(batch.feature_names[row]))


def _overlay(axes: "Axes", image: Tensor, relevance: Tensor) -> None:
    if image.min() < 0 or image.max() > 1:
        image = (image - image.min()) / (image.max() - image.min()).clamp(min=1e-12)
    axes.imshow(image.expand(3, -1, -1).permute(1, 2, 0).numpy(), interpolation="nearest")
    marks = torch.cat([torch.tensor(MARK).expand(*relevance.shape, 3), 0.85 * relevance[..., None]], -1)
    axes.imshow(marks.numpy(), interpolation="nearest")
    axes.set(xticks=[], yticks=[])


def _bars(axes: "Axes", relevance: Tensor, names: list[str] | None) -> None:
    count = min(_MOST_BARS, int((relevance > 0).sum()))
    shown = relevance.nan_to_num().topk(count).indices.flip(0).tolist()
    axes.barh(range(count), relevance[shown].numpy(), color=MARK)
    axes.set_yticks(range(count), [names[i] if names else str(i) for i in shown], parse_math=False)
    axes.set(xlabel="relevance by rank", xticks=[])
    axes.spines[["top", "right"]].set_visible(False)
